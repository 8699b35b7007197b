"""Acoustic models, by name. Each is an `Encoder`."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from asr.models.attention_decoder import Speller
from asr.models.conformer import Conformer
from asr.models.deepspeech2 import DeepSpeech2
from asr.models.encoder import Encoder, emitted, output_frames
from asr.models.wav2vec2 import Wav2Vec2
from common.config.classes import build

__all__ = ["MODELS", "Encoder", "build_model", "emitted", "output_frames"]

MODELS: dict[str, Any] = {"deepspeech2": DeepSpeech2, "conformer": Conformer, "wav2vec2": Wav2Vec2}


SPELLER_SIZES = ("width", "attention_width", "location_channels", "location_reach")  # Fields of `config.hybrid`.


def build_model(
    name: str, *, bins: int, symbols: int, rngs: nnx.Rngs, hybrid: Mapping[str, Any] | None = None, **options: Any
) -> Encoder:
    """`options` are the fields of `config.model`, and `hybrid` is `config.hybrid`."""
    model = build(MODELS, name, "model.name", bins=bins, symbols=symbols, rngs=rngs, **options)
    if hybrid and hybrid["attention"]:
        fields = {field: hybrid[field] for field in (*SPELLER_SIZES, "dropout")}
        model.speller = Speller(model.width, symbols, **fields, rngs=rngs)
    return model
