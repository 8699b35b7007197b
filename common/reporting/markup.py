"""Renders the Jinja templates in `templates/`, and offers their parts to a task's gallery.

Every string is escaped, unless it is `Html`.
"""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2
import markupsafe
import numpy as np
from PIL import Image

Html = markupsafe.Markup

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("common.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,  # A run must not pick up the templates of a checkout that has moved on.
)


def render(template: str, **values: Any) -> Html:
    return Html(_TEMPLATES.get_template(template).render(values))


def render_page(template: str, **values: Any) -> bytes:
    """A whole page, as the contents of its file."""
    return render(template, **values).encode(errors="backslashreplace")  # A file's name may not be UTF-8.


def macros() -> Any:
    """Those of `parts.html`, as attributes."""
    return _TEMPLATES.get_template("parts.html").module


def document(title: str, parts: Iterable[Html]) -> bytes:
    return render_page("page.html", title=title, parts=parts)


def join(parts: Iterable[Any]) -> Html:
    return Html().join(parts)


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """Any element. An attribute's underscores become hyphens, and one at its end is dropped, as in `class_`."""
    renamed = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    return macros().element(name, children, renamed)


def section(title: str, *children: Any) -> Html:
    return macros().section(title, children)


def file_heading(file: str, more: str = "") -> Html:
    """Shows the end of the path and then `more`. The whole path is its tooltip."""
    return macros().file_heading(file, more)


def note(text: str) -> Html:
    return macros().note(text)


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Html:
    return macros().table(header, rows)


def data_url(kind: str, contents: bytes) -> str:
    """`kind` is a media type, such as audio/wav."""
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"


def picture(pixels: np.ndarray, caption: str, kind: str = "png") -> Html:
    """From (height, width, 3) uint8 RGB."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return macros().picture(data_url(f"image/{kind}", file.getvalue()), caption)
