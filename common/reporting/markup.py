"""Builds HTML. Every string is escaped, unless it is `Html` that was built here."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_VOID = "img", "meta"


class Html(str):
    pass


def join(parts: Iterable[Any]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """An attribute's underscores become hyphens, and one at its end is dropped, as in `class_`."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{join([str(value)])}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>" + ("" if name in _VOID else f"{join(children)}</{name}>"))


def section(title: str, *children: Any) -> Html:
    return tag("section", tag("h2", title), *children)


def file_heading(file: str, more: str = "") -> Html:
    """The end of the path, and all of it under the pointer."""
    return tag("h3", "/".join(file.split("/")[-3:]) + more, title=file)


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Html:
    top = [tag("tr", *(tag("th", cell) for cell in header))] if header else []
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", *top, *lines), class_="wide")


def data_url(kind: str, contents: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"


def picture(pixels: np.ndarray, caption: str, kind: str = "png") -> Html:
    """From (height, width, 3) uint8 RGB."""
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return tag(
        "figure", tag("img", src=data_url(f"image/{kind}", file.getvalue()), alt=caption), tag("figcaption", caption)
    )


def document(title: str, parts: Iterable[Html]) -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Html(Path(__file__).parent.joinpath("templates/style.css").read_text())),
    )
    page = tag("html", head, tag("body", tag("h1", title), *parts), lang="en")
    return f"<!doctype html>\n{page}\n".encode(errors="backslashreplace")  # A file's name may not be UTF-8.
