"""Streams a corpus, and measures how long each word takes to settle.

A word's delay is the audio from its end, as the stream times it, to the end of the chunk after which it and the words
before it never change. It leaves out the time to compute, and any lag of the model's word times behind the speech.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr.audio.files import stream_clip
from asr.corpus import Utterance
from asr.inference.streaming.stream import Stream, advance
from asr.inference.transcripts import Transcript
from asr.text.normalizer import join_words, split_words
from common.io.console import Progress
from common.io.errors import BadFile


class Streamed(NamedTuple):
    text: str = ""
    words: Sequence[dict[str, Any]] = ()  # Each has its `word`, and its `end` and `delay` in seconds.
    fault: BadFile | None = None


class Delays:
    """Follows one stream's text, chunk by chunk."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.words: list[dict[str, Any]] = []
        self._shown: list[tuple[str, float]] = []  # The open utterance's words, and since when each has stood.

    def observe(self, ended: Sequence[Transcript], partial: str, now: float) -> None:
        """`now` is the seconds of audio that the stream has run."""
        final = [word for utterance in ended for word in utterance.words]
        words = [*(word.word for word in final), *split_words(partial)]
        same = 0
        while same < min(len(words), len(self._shown)) and words[same] == self._shown[same][0]:
            same += 1
        shown = [*self._shown[:same], *((word, now) for word in words[same:])]
        for word, (_, since) in zip(final, shown, strict=False):
            # A word may be shown while its last token still lasts.
            self.words.append({"word": word.word, "end": word.end, "delay": round(max(since - word.end, 0), 3)})
        self._shown = shown[len(final) :]
        self.texts += [utterance.text for utterance in ended]


class _Playing(NamedTuple):
    stream: Stream
    blocks: Iterator[np.ndarray]
    delays: Delays


def stream_corpus(utterances: Sequence[Utterance], open_stream: Callable[[], Stream], at_once: int) -> list[Streamed]:
    """Each utterance as a stream of its own. One whose audio can't be read has no text."""
    results = [Streamed() for _ in utterances]
    waiting = [number for number, utterance in enumerate(utterances) if not utterance.fault]
    playing: dict[int, _Playing] = {}
    with Progress("utterance", len(waiting)) as progress:
        while waiting or playing:
            while waiting and len(playing) < at_once:
                number = waiting.pop()
                stream = open_stream()
                playing[number] = _Playing(stream, stream_clip(utterances[number].clip, stream.sample_rate), Delays())
            for number, (stream, blocks, delays) in list(playing.items()):
                try:
                    if _fill(stream, blocks):
                        continue
                    results[number] = Streamed(join_words(delays.texts), delays.words)
                except BadFile as fault:
                    results[number] = Streamed(fault=fault)
                del playing[number]
                progress.advance()
            advance(one.stream for one in playing.values())
            for stream, _, delays in playing.values():
                delays.observe(stream.take_utterances(), stream.partial, stream.seconds_heard)
    return results


def summarise(results: Sequence[Streamed]) -> dict[str, float | None]:
    """In seconds, over all the words that were written. None if there were none."""
    delays = [word["delay"] for result in results for word in result.words]
    shares = {"delay_median": 0.5, "delay_p95": 0.95}
    return {name: float(np.quantile(delays, share)) if delays else None for name, share in shares.items()}


def _fill(stream: Stream, blocks: Iterator[np.ndarray]) -> bool:
    """Reads on until a chunk waits. False once all the audio has been run."""
    while not stream.ready:
        block = next(blocks, None)
        if block is None:
            stream.close()
            return stream.ready
        stream.push(block)
    return True
