"""Subword tokens, from SentencePiece. A model is kept as base64 text, so that JSON can hold it."""

import base64
import functools
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.io.errors import Refusal

SPACE = "▁"  # Starts a piece that starts a word.
UNKNOWN = "<unk>"

_MOST_SENTENCES = 1_000_000


def train(texts: Sequence[str], size: int) -> str:
    """A unigram model of at most `size` pieces, with every character. The same texts give the same model."""
    import sentencepiece

    characters = {SPACE, *"".join(map("".join, map(set, texts)))} - {" "}
    if size <= len(characters):
        raise Refusal(
            f"the transcripts have {len(characters):,} characters, and each needs a piece. "
            f"Raise --config.tokens.size from {size} to {len(characters) + 1} or more."
        )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts[:: -(-len(texts) // _MOST_SENTENCES)], *sorted(characters)]),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,  # A small corpus may not have so many.
        character_coverage=1.0,
        normalization_rule_name="identity",  # The text has been normalised.
        max_sentence_length=1 << 20,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return base64.b64encode(model.getvalue()).decode()


def read(path: Path) -> str:
    try:
        model = base64.b64encode(path.read_bytes()).decode()
        if symbols(model):
            return model
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}. Check the path.") from error
    except (RuntimeError, ValueError):
        pass
    raise Refusal(f"{path} is not a SentencePiece model. Name the .model file, or leave out --vocab_path to train one.")


def from_scores(scores: Mapping[str, float], *, bpe: bool) -> str:
    """The model that has these pieces. A unigram model's scores are log-probabilities, and BPE merges the highest."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    model = ModelProto(trainer_spec={"model_type": TrainerSpec.BPE if bpe else TrainerSpec.UNIGRAM})
    model.pieces.add(piece=UNKNOWN, type=ModelProto.SentencePiece.UNKNOWN)
    for piece, score in scores.items():
        model.pieces.add(piece=piece, score=score)
    return base64.b64encode(model.SerializeToString()).decode()


def to_scores(model: str) -> tuple[dict[str, float], bool]:
    """The arguments of `from_scores`."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    parsed = ModelProto.FromString(base64.b64decode(model))
    return {one.piece: one.score for one in parsed.pieces}, parsed.trainer_spec.model_type == TrainerSpec.BPE


def symbols(model: str) -> list[str]:
    processor = _processor(model)
    special = processor.is_control, processor.is_unknown
    return [processor.id_to_piece(n) for n in range(len(processor)) if not any(test(n) for test in special)]


def split(model: str, text: str) -> list[str]:
    """What the model can't spell is kept as it was written."""
    return _processor(model).encode(text, out_type=str)


@functools.lru_cache(maxsize=4)
def _processor(model: str) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(model))
