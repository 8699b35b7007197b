import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.lists import MAX_LINE, Resolver, read_lines
from common.io.errors import Refusal

TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff"), max_size=12)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("lists") / "list.txt"


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return str(path)


@given(
    lines=st.lists(TEXT | st.just("\ta\u2028b\t"), max_size=6),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_every_way_of_saving_gives_the_same_lines(scratch, lines, ending, encoding, pack):
    scratch.write_bytes(pack(("\ufeff" + ending.join(lines)).encode(encoding)))
    assert list(read_lines(scratch)) == [(n, line) for n, line in enumerate(lines, 1) if line.strip()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_no_mark_is_needed(scratch, encoding):
    scratch.write_bytes("a.wav 广州一\nb.wav é\n".encode(encoding))
    assert list(read_lines(scratch)) == [(1, "a.wav 广州一"), (2, "b.wav é")]


@given(st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b"]), st.binary(max_size=40))
def test_any_bytes_are_read_as_valid_text_or_refused(scratch, head, body):
    scratch.write_bytes(head + body)
    try:
        "".join(line for _, line in read_lines(scratch)).encode()
    except Refusal as refusal:
        assert str(scratch) in str(refusal)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", r"list.txt:2 is not UTF-8 \(byte 0xe9 at column 4\)"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00", "list.txt:1 holds binary data"),
        (b"a\n" + b"x" * (MAX_LINE + 1), "list.txt:2 is longer than 1,000,000"),
        (gzip.compress(b"a\n" * 99)[:-9], "damaged gzip"),
    ],
    ids=["latin-1", "spreadsheet", "long", "gzip"],
)
def test_a_refusal_names_the_line_and_the_cause(scratch, content, message):
    scratch.write_bytes(content)
    with pytest.raises(Refusal, match=message):
        list(read_lines(scratch))


def test_paths_resolve_against_the_list_then_the_working_folder_then_the_root(tmp_path, monkeypatch):
    paths = [tmp_path / place / "a b.wav" for place in ("list", "work", "root")]
    for path in paths:
        touch(path)
    monkeypatch.chdir(tmp_path / "work")
    for path in paths:
        assert Resolver(tmp_path / "list", str(tmp_path / "root"))("a b.wav") == str(path)
        path.unlink()
    assert Resolver(tmp_path / "list")("a b.wav") == str(paths[0])


@pytest.mark.parametrize("old", ["/mnt/old/", "C:\\data\\", "../far/away/"])
def test_rerooting_never_takes_a_namesake_for_a_missing_file(tmp_path, old):
    first = touch(tmp_path / "root/a/1.wav")
    touch(tmp_path / "root/1.wav")
    resolve = Resolver(tmp_path, str(tmp_path / "root"))
    assert resolve(old + "a/1.wav") == first
    assert resolve(old + "b/1.wav") == str(tmp_path / "root/b/1.wav")


@pytest.mark.parametrize(("on_disk", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_either_unicode_form_and_backslashes_find_the_file(tmp_path, on_disk, listed):
    path = tmp_path / unicodedata.normalize(on_disk, "été/ü.wav")
    touch(path)
    assert path.samefile(Resolver(tmp_path)(unicodedata.normalize(listed, "été\\ü.wav")))


def test_dot_dot_follows_a_linked_folder(tmp_path):
    clip = touch(tmp_path / "corpus/a.wav")
    (tmp_path / "corpus/lists").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "corpus/lists")
    assert Resolver(tmp_path / "link")("../a.wav") == clip
