"""A transcript with its word times, and the files that it is written as."""

import html
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from asr.text.normalizer import join_words

if TYPE_CHECKING:
    from asr.decoding.alignment import Word

# A subtitle cue's limits. A longer pause, in seconds, starts a new one.
_CUE_CHARACTERS = 42
_CUE_SECONDS = 6.0
_CUE_PAUSE = 0.8


class Transcript(NamedTuple):
    text: str
    words: Sequence["Word"]  # With times in seconds.
    nbest: Sequence[tuple[str, float]] = ()  # Texts and their scores, the best first, if several were asked for.

    def to_json(self) -> dict[str, Any]:
        confidence = round(sum(word.confidence for word in self.words) / len(self.words), 4) if self.words else None
        nbest = {"nbest": [{"text": text, "score": score} for text, score in self.nbest]} if self.nbest else {}
        return {"text": self.text, "confidence": confidence, "words": [word._asdict() for word in self.words], **nbest}


def joined(transcripts: Sequence[Transcript]) -> Transcript:
    """One after another."""
    words = [word for transcript in transcripts for word in transcript.words]
    return Transcript(join_words(transcript.text for transcript in transcripts), words)


def as_srt(transcript: Transcript) -> str:
    return "\n".join(f"{n}\n{_span(cue, ',')}\n{_text(cue)}\n" for n, cue in enumerate(cues_of(transcript.words), 1))


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{_span(cue, '.')}\n{html.escape(_text(cue), quote=False)}\n" for cue in cues_of(transcript.words))
    return "\n".join(["WEBVTT\n", *cues])


# By name: the suffix, and the contents.
FORMATS: dict[str, tuple[str, Callable[[Transcript], str]]] = {
    "text": (".txt", lambda transcript: transcript.text + "\n"),
    "json": (".json", lambda transcript: json.dumps(transcript.to_json(), ensure_ascii=False, indent=1) + "\n"),
    "srt": (".srt", as_srt),
    "vtt": (".vtt", as_vtt),
}


def cues_of(words: Sequence["Word"]) -> Iterator[list["Word"]]:
    """The words of each subtitle."""
    cue: list[Word] = []
    for word in words:
        full = cue and (len(_text([*cue, word])) > _CUE_CHARACTERS or word.end - cue[0].start > _CUE_SECONDS)
        if full or (cue and word.start - cue[-1].end > _CUE_PAUSE):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _text(cue: Sequence["Word"]) -> str:
    return join_words(word.word for word in cue)


def _span(cue: Sequence["Word"], point: str) -> str:
    return f"{_timestamp(cue[0].start, point)} --> {_timestamp(cue[-1].end, point)}"


def _timestamp(time: float, point: str) -> str:
    seconds, milliseconds = divmod(round(1000 * time), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{point}{milliseconds:03}"
