"""Acoustic models, by name.

A model maps (features, frames, mode) to logits, and emits one frame for each `subsampling` that it
is given, rounding up. Its last layer is a Dense named `output`.
"""

from typing import Any, TypeVar

from flax import nnx

from asr.models.deepspeech2 import DeepSpeech2
from common.errors import choose

MODELS = {"deepspeech2": DeepSpeech2}

Frames = TypeVar("Frames", bound=Any)


def build_model(name: str, *, bins: int, symbols: int, rngs: nnx.Rngs, **options: Any) -> DeepSpeech2:
    return choose(MODELS, name, "model.name")(bins=bins, symbols=symbols, rngs=rngs, **options)


def output_frames(frames: Frames, subsampling: int) -> Frames:
    return -(-frames // subsampling)
