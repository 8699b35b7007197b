import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.io.errors import Refusal
from segmentation.data.splits import load_split
from segmentation.datasets.class_lists import read_class_list
from tests.segmentation.files import load, masks_of, photo, settings, stripes, write

NAMES = ("background", "stem 2", "葉")


def labelled(folder, name, text, values=(0, 1, 2)):
    write(folder / "images/1.png", photo(0))
    write(folder / "masks/1.png", np.array([values], np.uint8).repeat(24, 0)[:, stripes(len(values))[0]])
    write(folder / name, text)
    return folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "background\r\nstem 2\r\n葉\r\n"),
        ("classes.txt", "stem 2\n葉\n"),
        ("classes.txt", "background,stem 2,葉"),
        ("labels.txt", "__ignore__\nbackground\nstem 2\n葉\n"),
        ("masks/classes.txt", "2: 葉\n1: stem 2\n"),
        ("classes.txt", "background=0\nstem 2=1\n葉=2\n"),
        ("classes.csv", 'Exported classes\n\nname;id\n葉;2\n"stem 2";1\nbackground;0\n;\n'),
        ("classes.csv", "class\nbackground\nstem 2\n葉\n"),
        ("classes.json", ["background", "stem 2", "葉"]),
        ("id2label.json", {"2": "葉", "0": "background", "1": "stem 2", "255": "void"}),
        ("dataset.json", {"name": "x", "labels": {"background": 0, "stem 2": 1, "葉": 2}}),
        ("data.yaml", "nc: 3\nnames: [background, 'stem 2', 葉]\n"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nstem 2:9,0,0::\n葉:0,9,0::\n"),
    ],
)
def test_the_lists_that_tools_export(tmp_path, name, text):
    data = load(labelled(tmp_path, name, text))
    assert data.labels.names == NAMES
    np.testing.assert_array_equal(masks_of(data)[0], stripes(3))


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("classes.csv", "0,background\n128,stem 2\n255,葉", (0, 128, 255)),
        ("classes.csv", "1,background\n2,stem 2\n3,葉", (1, 2, 3)),
        ("colors.txt", "background 0 0 0\nstem_2 2 2 2\n葉 1 1 1", (0, 2, 1)),
    ],
)
def test_a_list_says_which_value_is_which_class(tmp_path, name, text, values):
    np.testing.assert_array_equal(masks_of(load(labelled(tmp_path, name, text, values)))[0], stripes(3))


@pytest.mark.parametrize(
    ("text", "why"), [("background\nleaf", "values that it doesn't list"), ("a\x1b[2J\nb", "name")]
)
def test_a_list_that_is_not_the_masks_is_passed_over_aloud(tmp_path, text, why):
    data = load(labelled(tmp_path, "classes.txt", text))
    assert data.labels.names == ("0", "1", "2") and why in "".join(data.notes)


@pytest.mark.parametrize("rows", ["", "0,\n1,\n2,", "0.5,a\n1.5,b\n2.5,c"])
def test_a_table_without_its_names_or_numbers_is_not_taken_for_bare_names(tmp_path, rows):
    write(tmp_path / "_classes.csv", f"Pixel Value, Class\n{rows}")
    with pytest.raises(Refusal, match="lack a whole number or a name"):
        read_class_list(tmp_path / "_classes.csv")


def test_a_model_scores_masks_whose_list_has_another_order(tmp_path):
    labels = load(labelled(tmp_path / "a", "classes.txt", "background\nleaf\nstem")).labels
    other = labelled(tmp_path / "b", "classes.txt", "background\nstem\nleaf", (0, 2, 1))
    split = load_split(settings(other), "val", labels)
    np.testing.assert_array_equal(split.read(split.samples[0])[1], stripes(3))


@given(
    st.sampled_from(["a.txt", "a.csv", "a.json", "a.yaml"]),
    st.lists(st.sampled_from([*' \t\n,;:"#-[]{}=&*', "1", "0,", "255 ", "names", "void", "leaf"]), max_size=20),
)
def test_any_text_is_read_or_refused(tmp_path_factory, name, pieces):
    path = tmp_path_factory.getbasetemp() / name
    write(path, "".join(pieces))
    try:
        assert all(read_class_list(path).names.values())
    except Refusal as refusal:
        assert name in str(refusal)


@pytest.mark.parametrize("text", ["masks/1.png\nmasks/2.png\nmasks/3.png", "1.JPG ill\n2.JPG ill\n3.JPG well"])
def test_a_list_of_files_names_no_classes(tmp_path, text):
    assert load(labelled(tmp_path, "labels.txt", text)).labels.names == ("0", "1", "2")


@pytest.mark.parametrize(
    ("text", "trained_on", "scored_on", "fields"),
    [
        ("leaf\nstem\nbud", (0, 1, 2, 3), (0, 1, 2), {"ignore_index": 0}),
        ("background\nleaf\nstem", (0, 1, 2), (0, 1, 2), {"class_names": ("background", "stem", "leaf")}),
    ],
    ids=["the last class is absent", "class_names has another order"],
)
def test_scoring_reads_a_value_as_training_did(tmp_path, text, trained_on, scored_on, fields):
    labels = load(labelled(tmp_path, "classes.txt", text, trained_on), **fields).labels
    labelled(tmp_path, "classes.txt", text, scored_on)
    scored = load_split(settings(tmp_path, **fields), "val", labels).read.labels
    np.testing.assert_array_equal(scored.lookup(np.array(scored_on)), labels.lookup(np.array(scored_on)))
