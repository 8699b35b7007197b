import csv
import io
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.io.errors import Refusal
from segmentation.datasets.pair_lists import read_pair_list

PAIRS = [("img/a 1.jpg", "gt/a 1.png"), ("img/é.JPG", "gt/é.png")]


def read(folder, text, encoding="utf-8", **options):
    (folder / "list.txt").write_bytes(text.encode(encoding))
    return read_pair_list(folder / "list.txt", **options)


def pairs_of(listing, folder):
    return [tuple(str(Path(p).relative_to(folder)) for p in (s.image, s.mask)) for s in listing.samples]


@pytest.fixture
def folder(tmp_path):
    for name in (name for pair in PAIRS for name in pair):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "{0} {1}\n"),
        ("", "  {0}  \t {1} \r\n\r\n"),
        ("", '"{0}" "{1}"\n'),
        ("", "{0}, {1}\n"),
        ("", "{0} {1},,\n"),
        ("", "/{0} /{1}\n"),
        ("mask image\n", "{1} {0}\n"),
        ("Masks and images\n\n", "{0} {1}\n"),
        ("Segmentation pairs, May\n", "{0},{1}\n"),
        ("# img/old.jpg gt/old.png\n", "{0} {1}\n"),
        ("Batch 7;;\nID;Label_Path;IMAGE;Score\n", "1;{1};{0};0,5\n;;;\n"),
        ("depth\tImage\tnote\tMask\n", 'd.png\t{0}\t"5 inch\t{1}\n'),
    ],
)
def test_lists_as_people_save_them(folder, head, row, encoding):
    listing = read(folder, head + "".join(row.format(*pair) for pair in PAIRS), encoding)["all"]
    assert pairs_of(listing, folder) == PAIRS
    assert listing.problems == listing.warnings == []


def test_paths_from_another_machine(folder, tmp_path_factory):
    text = "".join(f"D:/scenes/{image} D:/scenes/{mask}\n" for image, mask in PAIRS).replace("/", "\\")
    listing = read(tmp_path_factory.mktemp("list"), unicodedata.normalize("NFD", text), data_root=str(folder))
    assert pairs_of(listing["all"], folder) == PAIRS


@pytest.mark.parametrize("header", ["image,mask,Split\n", ""])
def test_a_split_column_keeps_test_rows_apart(tmp_path, header):
    splits = read(tmp_path, header + "a.jpg,a.png,Training\nb.jpg,b.png,valid\nc.jpg,c.png,test\n")
    names = {split: [Path(s.image).stem for s in listing.samples] for split, listing in splits.items()}
    assert names == {"train": ["a"], "val": ["b"], "test": ["c"]}


def test_a_misspelt_split_is_reported(tmp_path):
    [warning] = read(tmp_path, "image,mask,split\na.jpg,a.png,train\nb.jpg,b.png,trian\n")["train"].warnings
    assert "'trian'" in warning.reason and warning.where.endswith(":3")


def test_no_line_is_dropped_silently(tmp_path):
    listing = read(tmp_path, "a.jpg a.png\n\nb.jpg\nc.npy c.npy\nd e\n")["all"]
    assert [finding.where[-2:] for finding in listing.problems + listing.warnings] == [":3", ":4", ":5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg depth.png a.png\n", r"list.txt:1 names 3 image files"),
        ("image,mask\n", "lists no images"),
        ("image,mask,split\na.jpg,a.png,\n", "list.txt:2 has no value in its `split` column"),
        ("a" * 200_000, "list.txt:1 is longer than 20,000"),
    ],
    ids=["three files", "header only", "no split", "long line"],
)
def test_ambiguous_lists_are_refused(tmp_path, text, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, text)


stems = st.text("ab1é道 ,;'-_()", min_size=1, max_size=8).map(lambda stem: f"x{stem}")


@given(st.lists(stems, min_size=1, max_size=4), st.sampled_from(",;\t| "), st.booleans(), st.booleans())
def test_whatever_csv_writes_is_read_back(tmp_path_factory, names, delimiter, quote_all, mask_first):
    folder, pairs = tmp_path_factory.getbasetemp(), [(f"{name}.jpg", f"{name}.png") for name in names]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([row[::-1] for row in [("image", "mask"), *pairs]] if mask_first else pairs)
    assert pairs_of(read(folder, text.getvalue())["all"], folder) == pairs


@given(st.lists(st.sampled_from([*" \t\n,;|\"'#/\\~é", "a.png", "mask", "image", "split", "val"]), max_size=20))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    try:
        splits = read(tmp_path_factory.getbasetemp(), "".join(pieces))
    except Refusal as refusal:
        assert "list.txt" in str(refusal)
    else:
        assert all(listing.samples or listing.problems for listing in splits.values())
