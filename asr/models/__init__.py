"""Acoustic models, by name. Each is an `Encoder`."""

from typing import Any

from flax import nnx

from asr.models.conformer import Conformer
from asr.models.deepspeech2 import DeepSpeech2
from asr.models.encoder import Encoder, emitted, output_frames
from asr.models.wav2vec2 import Wav2Vec2
from common.errors import choose

__all__ = ["MODELS", "Encoder", "build_model", "emitted", "output_frames"]

MODELS: dict[str, Any] = {"deepspeech2": DeepSpeech2, "conformer": Conformer, "wav2vec2": Wav2Vec2}


def build_model(name: str, *, bins: int, symbols: int, rngs: nnx.Rngs, **options: Any) -> Encoder:
    return choose(MODELS, name, "model.name")(bins=bins, symbols=symbols, rngs=rngs, **options)
