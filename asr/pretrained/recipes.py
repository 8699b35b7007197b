"""What the trainer knows of the packaged recipes. It imports no JAX, since the flags need it too."""

from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from common.io.errors import Refusal

RECIPE = "configs/ds2.py"  # The default.
# The recipe that suits each of Keel's models.
RECIPES = {
    "deepspeech2": RECIPE,
    "conformer": "configs/conformer.py",
    "fastconformer": "configs/parakeet.py",
    "wav2vec2": "configs/wav2vec2.py",
    "streaming_conformer": "configs/conformer.py:streaming",
    "streaming_deepspeech2": "configs/ds2.py:streaming",
}

# Fields that other settings can leave with nothing to do: when, and why.
IDLE: dict[str, tuple[Callable[[ConfigDict], bool], str]] = {
    "model.share_inputs": (
        lambda config: config.model.share_inputs and "rnn" not in config.model.get("cell", "rnn"),
        "Only a simple RNN shares.",
    ),
    "data.sortagrad": (
        lambda config: config.data.sortagrad and config.init_from_pretrained_model,
        "Pretrained weights turn it off.",
    ),
    "schedule.period": (lambda config: config.schedule.name != "staircase", "The schedule is not a staircase."),
}


def paddle_convolutions(layers: int) -> dict[str, Any]:
    """The fields of `config.model` for this many of Paddle's convolutions."""
    if not 1 <= layers <= 100:
        raise Refusal(f"--num_conv_layers must be from 1 to 100, not {layers}.")
    later = layers - 1
    return {"conv_kernels": ((11, 41), *[(11, 21)] * later), "conv_strides": ((3, 2), *[(1, 2)] * later)}
