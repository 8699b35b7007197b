"""DeepSpeech2 for a small corpus, from minutes to some hours of speech.

    python -m asr.train --config=configs/ds2.py    # the synthetic demo
    python -m asr.train --config=configs/ds2.py --train_manifest=M --workdir=runs/mine

`configs/ds2.py:large` is the full-size model, for hundreds of hours on accelerators. `:streaming` is the small one
with one direction, for live audio.
"""

from ml_collections import ConfigDict

from configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.for_task("asr", "deepspeech2")
    config.recipe = "configs/ds2.py"
    config.update(num_epoch=40, min_step=1200, learning_rate=3e-3, eval_every=250, checkpoint_every=250)
    return base.with_variant(config, variant, large=_large, streaming=_one_directional)


def make_streaming(config: ConfigDict) -> None:
    """Turns a DeepSpeech2 or Conformer recipe into one for streaming, of the same sizes."""
    sizes = config.model.to_dict()
    base.set_model(config, f"streaming_{sizes.pop('name')}")
    config.model.update(sizes)
    config.features.convention = "causal"
    config.augment.gain_db = (-10.0, 5.0)


def _one_directional(config: ConfigDict) -> None:
    make_streaming(config)
    config.model.rnn_width = 192  # For about as many weights as two directions have.


def _large(config: ConfigDict) -> None:
    config.update(batch_size=64, num_epoch=50, learning_rate=5e-4, eval_every=2000, checkpoint_every=1000)
    config.features.update(kind="linear", window_ms=20.0)
    config.model.update(conv_kernels=((11, 41), (11, 21)), conv_strides=((3, 2), (1, 2)), rnn_width=1024)
