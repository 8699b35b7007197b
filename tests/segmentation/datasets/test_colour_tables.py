import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.io.errors import Refusal
from segmentation.datasets.colour_tables import read_colour_table
from segmentation.images.files import pack
from segmentation.images.labels import VOID

FORMS = [
    ("", "{name} {r} {g} {b}\n"),
    ("", "{r} {g} {b}\t{name}\r\n"),
    ("", "{name} #{r:02x}{g:02X}{b:02x}\n"),
    ("", '{id},"{name}","({r}, {g}, {b})"\n'),
    ("# label:color_rgb:parts:actions\n", "{name}:{r},{g},{b}::\n"),
    ("name, r, g, b\n", "{name}, {r}, {g}, {b}\n"),
    ("Colours of batch 7\n\nBlue;Green;Red;Class;Note;ID\n", "{b};{g};{r};{name};seen 2 times;{id}\n;;;;;\n"),
]
# A last column that counted from 0 could be the class numbers, so blue starts above them.
colour = st.tuples(st.integers(0, 255), st.integers(0, 255), st.integers(4, 255))


def read(folder, text, name="table.txt", **options):
    (folder / name).write_text(text, encoding="utf-8")
    return read_colour_table(folder / name, **options)


@given(
    st.sampled_from(FORMS),
    st.lists(colour, min_size=2, max_size=4, unique=True),
)
def test_every_form_is_read_back(tmp_path_factory, form, colours):
    names = ("road", "traffic light", "café", "道")[: len(colours)]
    rows = [form[1].format(id=i, name=names[i], r=r, g=g, b=b) for i, (r, g, b) in enumerate(colours)]
    labels = read(tmp_path_factory.getbasetemp(), form[0] + "".join(rows))
    assert labels.names == names
    assert labels.colours.tolist() == list(map(list, colours))
    assert labels.lookup(pack(np.array(colours))).tolist() == list(range(len(colours)))


def test_json(tmp_path):
    labels = read(tmp_path, '{"zone 1": [1, 2, 3], "b": "#0a0b0c"}', "table.json")
    assert (labels.names, labels.colours.tolist()) == (("zone 1", "b"), [[1, 2, 3], [10, 11, 12]])


def test_void_and_repeated_names(tmp_path):
    text, colours = "Void 0 0 0\ncar 1 0 0\nroad 2 0 0\ncar 3 0 0\n", pack(np.arange(4)[:, None] * [1, 0, 0])
    assert read(tmp_path, text).lookup(colours).tolist() == [VOID, 0, 1, 0]
    assert read(tmp_path, text, num_classes=3).lookup(colours).tolist() == [0, 1, 2, 1]


def test_class_numbers_set_the_order(tmp_path):
    labels = read(tmp_path, "1 car 9 9 9\n255 edge 5 5 5\n0 road 7 7 7\n")
    assert labels.names == ("road", "car")
    assert labels.lookup(np.array([9, 5, 7])).tolist() == [1, VOID, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a n/a 0 0\nb 1 1 1\nc 2 2 2\n", ":1 can't be read"),
        ("r,g,b\n0.5,0.5,1\n", ":2 can't be read"),
        ("a 0 0 0\nb 1 1 300\n", r":2 has the colour \(1, 1, 300\)"),
        ("a 1 2 3\nb 1 2 3\n", ":2 gives b the colour"),
        ("a 9 0 0 255\nb 0 9 0 255\n", ":1 has four numbers"),
        ("road\ncar\n", "not a table"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, text)


@given(st.lists(st.sampled_from([*' \t\n,;:"#-', "1 ", "0,", "255 ", "#00ff00", "r,g,b\n", "void"]), max_size=25))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    try:
        labels = read(tmp_path_factory.getbasetemp(), "".join(pieces))
    except Refusal as refusal:
        assert "table.txt" in str(refusal)
    else:
        assert len(set(labels.names)) == len(labels.colours) > 1
