"""Markers: what a transcript holds besides speech, such as [noise], <unk>, {breath} and HTML."""

import html
import re
from collections.abc import Callable, Iterator, Sequence

# Each part has a longest length, so that a line of open brackets takes linear time.
_MARKER = re.compile(
    r"""(
        <\w{1,20}\s[^<>=]{1,40}=[^<>]{1,300}>  # An HTML tag with attributes.
      | <[^\s\d<>][^<>]{0,40}(?<!\s)>
      | \[\ ?[^\s'"\[\]][^\[\]]{0,40}]
      | \{[^\s'"{}]{1,40}}
      | \+\+\w{1,40}\+\+
    )""",
    re.VERBOSE,
)
_ENTITY = re.compile(r"&(?:amp;){0,3}(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z]\w{1,30});")
_INLINE_TAG = re.compile(r"</?(b|i|u|em|strong|span|font)(\s.*)?>", re.IGNORECASE)  # These may lie inside a word.
_ATTRIBUTES = re.compile(r"\s[^=]*=.*(?=>)", re.DOTALL)


def unescape(text: str) -> str:
    """HTML's entities as their characters. One that lacks its semicolon, as in R&D, is text."""
    return _ENTITY.sub(lambda found: html.unescape(f"&{found[1]};"), text)


def find(text: str) -> list[str]:
    """The markers and HTML entities in `text`."""
    entities = [found[0] for found in _ENTITY.finditer(text) if unescape(found[0]) != found[0]]
    return _MARKER.findall(text) + entities


def is_marker(symbol: str) -> bool:
    return bool(_MARKER.fullmatch(symbol))


def drop(text: str, gap: str) -> str:
    """With `gap` in the place of each marker that parts two words."""
    return _MARKER.sub(lambda found: "" if _INLINE_TAG.fullmatch(found[0]) else gap, text)


def as_word(marker: str) -> str:
    """One spelling, with no space in it: [ Door slam ] is [door_slam], and <font size=2> is <font>."""
    inside = _ATTRIBUTES.sub("", marker)[1:-1]
    return f"{marker[0]}{'_'.join(inside.split())}{marker[-1]}".lower()


def parts(text: str) -> Iterator[tuple[str, bool]]:
    """The markers and the text between them, in order, each with whether it is a marker."""
    for place, part in enumerate(_MARKER.split(text)):
        if part:
            yield part, place % 2 == 1


def split_around(split: Callable[[str], Sequence[str]], text: str) -> list[str]:
    """Each marker as one token, and the rest as `split` has it."""
    tokens: list[str] = []
    for part, marked in parts(text):
        tokens += [part] if marked else split(part)
    return tokens
