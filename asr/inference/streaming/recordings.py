"""Plays a file or a pipe through a stream."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from asr.audio.files import Clip, stream_clip
from asr.audio.piped import Pcm
from asr.inference.transcripts import Transcript

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer


def utterances_of(
    model: "Recognizer",
    audio: Clip | Pcm,
    chunk_ms: float | None = None,
    on_emissions: Callable[[np.ndarray], None] | None = None,
) -> Iterator[Transcript]:
    """Each as soon as it has ended, in bounded memory."""
    if isinstance(audio, Clip):
        audio = Pcm(model.frontend.sample_rate, stream_clip(audio, model.frontend.sample_rate))
    stream = model.stream(chunk_ms, sample_rate=audio.sample_rate)
    stream.on_emissions = on_emissions
    for block in audio.blocks:
        stream.feed(block)
        yield from stream.take_utterances()
    stream.finish()
    yield from stream.take_utterances()
