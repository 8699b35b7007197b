"""Plays a file or a pipe through a stream."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from asr.audio.files import Clip, stream_clip
from asr.audio.piped import Pcm
from asr.inference.transcripts import Transcript
from common.io.errors import BadFile

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer


def utterances_of(
    model: "Recognizer",
    audio: Clip | Pcm,
    chunk_ms: float | None = None,
    on_emissions: Callable[[np.ndarray], None] | None = None,
) -> Iterator[Transcript]:
    """Each as soon as it has ended, in bounded memory.

    Ctrl-C or a fault in the audio first gives the text that is left, with no times: live audio can't be played again.
    """
    if isinstance(audio, Clip):
        audio = Pcm(model.frontend.sample_rate, stream_clip(audio, model.frontend.sample_rate))
    stream = model.stream(chunk_ms, sample_rate=audio.sample_rate)
    stream.on_emissions = on_emissions
    try:
        for block in audio.blocks:
            stream.feed(block)
            yield from stream.take_utterances()
        stream.finish()
    except (KeyboardInterrupt, BadFile):
        if stream.text:
            yield Transcript(stream.text, [])
        raise
    yield from stream.take_utterances()
