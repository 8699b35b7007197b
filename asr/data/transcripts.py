"""Warnings about a corpus's transcripts as a whole: that they are something else, or need a setting."""

import collections
import re
from collections.abc import Iterator, Sequence

from asr.corpus import Utterance
from asr.text import apostrophes, markers
from asr.text.normalizer import Normalizer, split_words
from common.data.findings import Finding
from common.io.console import count

_SAY_WHICH = "If the speech is in another column, say so with --columns."
# What transcripts may be instead, if most match: (pattern, advice).
_LOOKALIKES = {
    "paths": (
        re.compile(r"(?=\S*[/\\])\S+|(\S+[/\\].*|\S+)\.[A-Za-z]\w{1,4}"),
        "If those files hold the transcripts, give their column the role text_file in --columns.",
    ),
    "counts or times": (re.compile(r"-?\d[\d.,:]*"), _SAY_WHICH),
    "ids": (re.compile(r"(?=.*[\d_])[\w.:#-]+", re.ASCII), _SAY_WHICH),
}
_LONGEST_LOOKALIKE = 300
_TURKISH = re.compile("[ıİğĞ]")
_MOST_MARKERS_SHOWN = 8
_MARKER_FATES = {
    "drop": "They are dropped. To have the model write each as one symbol, add --config.text.markers=keep.",
    "keep": "Each is one symbol.",
    "text": "They are read as if spoken. To drop them, add --config.text.markers=drop.",
}


def warnings(utterances: Sequence[Utterance], normalize: Normalizer) -> Iterator[Finding]:
    """For one list's utterances, with their text as it is listed. Each finding names the first that shows it."""
    written = [utterance for utterance in utterances if utterance.text.strip()]
    if written:
        yield from _lookalikes(written)
        yield from _markers(written, normalize)
        yield from _language(written, normalize)


def _lookalikes(utterances: Sequence[Utterance]) -> Iterator[Finding]:
    short = [one for one in utterances if len(one.text) <= _LONGEST_LOOKALIKE]
    for kind, (pattern, advice) in _LOOKALIKES.items():
        alike = [one for one in short if pattern.fullmatch(one.text.strip())]
        if 2 * len(alike) > len(utterances):
            share = f"{len(alike):,} of {count(len(utterances), 'transcript')}"
            reason = f"{share} look like {kind}, such as {alike[0].text[:60]!r}. {advice}"
            yield alike[0].finding(f"transcripts that look like {kind}", reason)
            return
    first = utterances[0]
    values = {one.text for one in utterances}
    if len(utterances) > 1 and len(values) == 1:
        reason = f"all {len(utterances):,} transcripts are {first.text[:60]!r}. {_SAY_WHICH}"
        yield first.finding("one transcript for every line", reason)
    elif 3 * len(values) <= 2 * len(utterances) and all(map(_is_label, values)):
        shown = ", ".join(repr(value[:40]) for value in sorted(values)[:5])
        reason = f"each transcript is one of {count(len(values), 'word')}, as speakers are: {shown}. {_SAY_WHICH}"
        yield first.finding("transcripts that look like labels", reason)


def _is_label(text: str) -> bool:
    return len(text) <= _LONGEST_LOOKALIKE and len(split_words(text)) == 1


def _markers(utterances: Sequence[Utterance], normalize: Normalizer) -> Iterator[Finding]:
    counts: collections.Counter[str] = collections.Counter()
    marked = []
    for utterance in utterances:
        found = markers.find(utterance.text)
        if found:
            counts.update(found)
            marked.append(utterance)
    if marked:
        shown = [f"{marker[:50]!r} x {times:,}" for marker, times in counts.most_common(_MOST_MARKERS_SHOWN)]
        if len(counts) > len(shown):
            shown.append(f"and {len(counts) - len(shown):,} more")
        reason = f"there are markers in {count(len(marked), 'transcript')}: {', '.join(shown)}."
        yield marked[0].finding("markers in the text", f"{reason} {_MARKER_FATES[normalize.markers]}")


def _language(utterances: Sequence[Utterance], normalize: Normalizer) -> Iterator[Finding]:
    if normalize.language:
        return
    foreign = [one for one in utterances if not one.text.isascii()]
    turkish = [one for one in foreign if _TURKISH.search(one.text)]
    if 10 * len(turkish) >= len(utterances) and (normalize.lowercase or normalize.uppercase):
        is_azerbaijani = any("ə" in one.text.lower() for one in turkish)
        name, code = ("Azerbaijani", "az") if is_azerbaijani else ("Turkish", "tr")
        reason = f"the text looks {name}, where I pairs with ı and İ with i. Add --config.text.language={code}."
        yield turkish[0].finding("language not set", reason)

    if any(apostrophes.TURNED_COMMA in one.text for one in foreign):
        mixed = next((one for one in utterances if "'" in normalize(one.text)), None)
        if mixed:
            reason = (
                f"the text has both ' and the letter {apostrophes.TURNED_COMMA} (U+02BB). If one is typed for the "
                f"other, set --config.text.language to one of {', '.join(apostrophes.LETTER_PLACES)}."
            )
            yield mixed.finding("language not set", reason)
