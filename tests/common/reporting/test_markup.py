"""Text stays text, and only `Html` is markup."""

import html

from common.pages import markup as released

from common.reporting import markup
from common.reporting.charts import chart, key
from tests.common.reporting.test_report import HOSTILE


def test_every_part_escapes_its_text_once():
    parts = [
        markup.join([HOSTILE]),
        markup.tag("p", HOSTILE),
        markup.tag("p", title=HOSTILE),
        markup.section(HOSTILE),
        markup.file_heading(HOSTILE),
        markup.note(HOSTILE),
        markup.table([HOSTILE], []),
        markup.table([], [[HOSTILE]]),
        key(HOSTILE, "red"),
        chart(HOSTILE, {"curve": [(1, 1)]}),
    ]
    for part in parts:
        page = markup.document("title", [markup.section("outer", part)]).decode()
        assert "<script" not in page and 'onerror="' not in page and HOSTILE in html.unescape(page)


def test_the_released_html_is_still_added_to_as_plain_text_is():
    own = released.Html(released.tag("b", "<") + "<br>")
    assert isinstance(released.note("text"), released.Html)
    assert markup.tag("p", own, "<br>") == "<p><b>&lt;</b><br>&lt;br&gt;</p>"
    assert b"<b>&lt;</b><br>" in released.document("title", [own])
