"""What can be wrong with an utterance: alone, for a given model, and beside the others."""

import dataclasses
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from asr.audio.files import CANCELLING
from asr.audio.scanning import survey
from asr.corpus import Utterance, on_channel, read_corpus
from asr.corpus.untranscribed import read_untranscribed
from asr.data import transcripts
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary, frames_needed
from common.data.findings import Finding
from common.io.errors import BadFile

SILENCE = 1e-4  # A peak under -80 dB of full scale: 3 steps of 16-bit audio.
# A transcript's limit, in characters. The fastest speech has about 30 a second.
MAX_CHARACTERS = 1000
MAX_CHARACTERS_A_SECOND = 100
_OVERLOAD = 100.0  # A peak that no gain explains: integer samples saved as floats without scaling.


def read_utterances(
    manifest: str,
    data: ConfigDict,
    normalize: Normalizer,
    warnings: list[Finding],
    *,
    training: bool,
    transcribed: bool = True,
) -> list[Utterance]:
    """Every entry of `manifest` with its text normalised and its audio measured, or with a `fault`.

    `data` is `config.data`. A wrong listed duration suggests the wrong audio, so it is a fault for `training`.
    A reference is scored all the same, with a warning. Unless it is `transcribed`, any text is dropped.
    """
    if transcribed:
        utterances = read_corpus(
            manifest,
            data.root,
            data.allow_commands,
            extra_fields=data.extra_fields if training else (),
            columns=data.columns,
            first_release=normalize.version == 1 and not data.ffmpeg,  # Only its runs have both.
        )
        warnings += transcripts.warnings(utterances, normalize)
    else:
        utterances = read_untranscribed(manifest, data.root, data.allow_commands, data.columns)
    utterances = on_channel(utterances, data.channel)
    measurements = iter(survey([utterance.clip for utterance in utterances if not utterance.fault]))
    tolerance = data.duration_tolerance

    def checked(listed: Utterance) -> Utterance:
        text = normalize(listed.text) if transcribed else ""
        if listed.fault:
            return dataclasses.replace(listed, text=text, duration=0.0)
        measurement: Any = next(measurements)
        if isinstance(measurement, BadFile):
            return dataclasses.replace(listed, text=text).failed(measurement.kind, measurement.reason)
        (seconds, rate, peak, digest), cancels, needs_ffmpeg = measurement
        found = dataclasses.replace(listed, text=text, duration=seconds, digest=digest)
        if needs_ffmpeg and not data.ffmpeg:
            return found.failed("needs FFmpeg", "this run leaves out such clips. To use it: --config.data.ffmpeg=True.")
        most = MAX_CHARACTERS + round(MAX_CHARACTERS_A_SECOND * seconds)
        if len(text) > most:
            reason = (
                f"its transcript has {len(text):,} characters, over the limit of {most:,} for {seconds:.2f} s of "
                "audio. Check that it is this clip's alone."
            )
            return found.failed("transcript too long", reason)
        if listed.duration and abs(listed.duration - seconds) > tolerance:
            reason = (
                f"the list states a duration of {listed.duration:g} s, but it lasts {seconds:.2f} s at "
                f"{rate:,} Hz. Mend the list, or if the audio is right: --config.data.duration_tolerance=inf."
            )
            if training:
                return found.failed("wrong duration", reason)
            warnings.append(found.finding("wrong duration", reason))
        warnings.extend([found.finding("channels that cancel", CANCELLING)] if cancels else _odd_level(found, peak))
        if transcribed and not text:
            why = f": nothing is left of {listed.text[:40]!r} once normalised" if listed.text.strip() else ""
            warnings.append(found.finding("empty transcript", f"its transcript is empty{why}."))
        return found

    for index, utterance in enumerate(utterances):  # In place, so a large corpus is never held twice.
        utterances[index] = checked(utterance)
    return utterances


def _odd_level(utterance: Utterance, peak: float) -> Iterator[Finding]:
    if peak < SILENCE:
        yield utterance.finding("silence", f"it is silent: its peak is {peak:.1g} of full scale.")
    elif peak > _OVERLOAD:
        reason = f"its peak is {peak:.3g} times full scale. Float samples should lie between -1 and 1."
        yield utterance.finding("unscaled audio", reason)


def too_few_frames(
    utterance: Utterance, split: Callable[[str], Sequence[str]], output_frames: Callable[[float], int], speed: float
) -> Finding | None:
    """A finding if CTC can't align the transcript when the clip is played at `speed`."""
    frames = output_frames(utterance.duration / speed)
    if frames > 4 * len(utterance.text):  # This spares most transcripts the tokeniser.
        return None
    tokens = split(utterance.text)
    needed = max(frames_needed(tokens), 1)
    if frames >= needed:
        return None
    if output_frames(utterance.duration) >= needed:
        advice = "It fits at its own speed: lower the fastest speed in config.augment."
    else:
        advice = "Check that the transcript is this clip's, or lower the subsampling in config.model."
    at_speed = "" if speed == 1 else f" at speed {speed:g}"
    return utterance.finding(
        "too few frames",
        f"the transcript needs {needed:,} frames ({len(tokens):,} labels, and a blank between repeats), "
        f"but {utterance.duration:.2f} s{at_speed} gives {frames:,}. {advice}",
    )


def unknown_characters(utterance: Utterance, vocabulary: Vocabulary, consequence: str) -> Finding | None:
    unknown = sorted(vocabulary.unknown(utterance.text))
    if not unknown:
        return None
    if all(character.upper() in vocabulary.symbols for character in unknown):
        consequence += " The vocabulary is in capitals: add --config.text.uppercase=True."
    shown = ", ".join(map(show_character, unknown[:8]))
    if len(unknown) > 8:
        shown += ", ..."
    return utterance.finding("characters outside the vocabulary", f"the vocabulary lacks {shown}. {consequence}")


def show_character(character: str) -> str:
    """Quoted, with its code point unless it is ASCII, since a look-alike is the usual surprise."""
    if character.isascii() or len(character) > 1:
        return repr(character)
    seat = "◌" if unicodedata.category(character)[0] == "M" else ""
    return f"{seat + character!r} (U+{ord(character):04X})"


def duplicates(utterances: Iterable[Utterance]) -> Iterator[Finding]:
    """Those that repeat the samples of an earlier one, under any name."""
    seen: dict[str, Utterance] = {}
    for utterance in utterances:
        first = seen.setdefault(utterance.digest, utterance)
        if utterance.digest and first is not utterance:
            note = "" if first.text == utterance.text else ", with another transcript"
            reason = f"it is a duplicate of {_name(first)}{note}."
            if note and first.file == utterance.file:
                reason += " If fields give its times or its channel, name them with --columns."
            yield utterance.finding("duplicate", reason)


def overlap(train: Iterable[Utterance], dev: list[Utterance]) -> Iterator[Finding]:
    """Those of `dev` that are also in training: as the same samples, or as part of a training segment."""
    dev_digests = {utterance.digest for utterance in dev}
    dev_files = {utterance.file for utterance in dev}
    copies: dict[str, Utterance] = {}
    neighbours: dict[str, list[Utterance]] = {}
    for utterance in train:
        if utterance.digest in dev_digests:
            copies.setdefault(utterance.digest, utterance)
        if utterance.file in dev_files:
            neighbours.setdefault(utterance.file, []).append(utterance)
    for utterance in dev:
        sharing = (other for other in neighbours.get(utterance.file, ()) if _share_time(utterance, other))
        other = copies.get(utterance.digest) or next(sharing, None)
        if other:
            reason = f"this dev clip overlaps training, as {_name(other)}, so its score will flatter."
            yield utterance.finding("train/dev overlap", reason)


def _share_time(one: Utterance, other: Utterance) -> bool:
    """Whether most of the shorter lies inside the longer. Neighbouring segments often touch."""
    shared = min(one.offset + one.duration, other.offset + other.duration) - max(one.offset, other.offset)
    return one.channel == other.channel and shared > min(one.duration, other.duration) / 2


def _name(utterance: Utterance) -> str:
    return f"{utterance.file} ({utterance.where})" if utterance.where else utterance.file
