"""Acoustic models, by name. Each is an `Encoder`."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from asr.models.attention_decoder import AttentionDecoder
from asr.models.conformer import Conformer, FastConformer
from asr.models.deepspeech2 import DeepSpeech2
from asr.models.encoder import Encoder, emitted, margin_of, output_frames
from asr.models.streaming import StreamingConformer, StreamingDeepSpeech2
from asr.models.wav2vec2 import Wav2Vec2
from common.config.classes import build, load_piece
from common.config.pieces import Piece

__all__ = ["MODELS", "Encoder", "build_model", "emitted", "margin_of", "output_frames"]

MODELS: dict[str, Any] = {
    "deepspeech2": DeepSpeech2,
    "conformer": Conformer,
    "fastconformer": FastConformer,
    "wav2vec2": Wav2Vec2,
    "streaming_conformer": StreamingConformer,
    "streaming_deepspeech2": StreamingDeepSpeech2,
}

# The fields of `config.hybrid` that shape the attention decoder's weights.
DECODER_SIZES = ("width", "attention_width", "location_channels", "location_reach")


def build_model(
    name: str, *, bins: int, symbols: int, rngs: nnx.Rngs, hybrid: Mapping[str, Any] | None = None, **options: Any
) -> Encoder:
    """`options` are the fields of `config.model`, and `hybrid` is `config.hybrid`."""
    if isinstance(name, Piece):
        name = load_piece(name, "model.name", Encoder)
    model = build(MODELS, name, "model.name", bins=bins, symbols=symbols, rngs=rngs, **options)
    if hybrid and hybrid["attention"]:
        if isinstance(name, Piece) and not hasattr(model, "width"):
            raise name.mistake("must set `self.width`, that of its hidden frames, for the attention decoder.")
        fields = {field: hybrid[field] for field in (*DECODER_SIZES, "dropout")}
        model.speller = AttentionDecoder(model.width, symbols, **fields, rngs=rngs)
    return model
