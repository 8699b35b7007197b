import ast
import json
import re
from pathlib import Path

import pytest

import common
from common import Refusal, cli
from examples.paper_writer.data import Paper, read_papers
from examples.paper_writer.vocabulary import Vocabulary

ROOT = Path(__file__).parents[2]
GOOD = {"title": ["a", "b"], "terms": [], "abs": ["c"]}


def read(folder, *lines, encoding="utf-8"):
    texts = [line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines]
    (folder / "train.txt").write_text("\r\n".join(texts), encoding)
    return read_papers(str(folder), "train")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"title": ["a"', "not JSON"),
        ("[1]", "not a JSON object"),
        ("[" * 100_000, "recursion"),
        ({"title": ["a"], "abs": ["b"]}, "has no terms"),
        (GOOD | {"title": "a b"}, "title must be a list of words"),
        (GOOD | {"words": None}, "words must be a list of words"),
        (GOOD | {"abs": []}, "abs is empty"),
        (GOOD | {"title": []}, "title is empty"),
        (GOOD | {"terms": [80]}, "terms has 80"),
        (GOOD | {"abs": [" "]}, "abs has ' '"),
        (GOOD | {"abs": ["\x1b[2J"]}, r"abs has '\x1b[2J'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_named_and_the_others_are_kept(tmp_path, line, cause):
    papers, (problem,) = read(tmp_path, GOOD, "", line, GOOD)
    assert [paper.file for paper in papers] == [f"{tmp_path}/train.txt:{number}" for number in (1, 4)]
    assert str(problem).startswith(f"{tmp_path}/train.txt:3: ") and cause in problem.reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_word_is_the_same_however_it_was_saved(tmp_path, encoding):
    (paper,), _ = read(tmp_path, GOOD | {"terms": ["cafe\u0301", " caf\xe9\xa0"]}, encoding=encoding)
    assert paper.words == ["a", "b", "caf\xe9", "caf\xe9", "c"]


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"train\.txt is empty"):
        read(tmp_path, "")


def test_unknown_words_get_ids_only_if_they_can_be_copied():
    paper = Paper("", ["x", "a", "</s>"], ["y", "x"], ["y", "a", "z", "</s>"], ["a", "a", "y"])
    vocabulary = Vocabulary.from_papers([paper], min_count=2)
    row = {name: array.tolist() for name, array in vocabulary.encode(paper).items()}
    assert row == {"title": [3, 2, 4], "terms": [5, 3], "target": [5, 2, 1, 4, 0], "is_target": [True] * 5}
    assert vocabulary.decode(row["target"], paper) == ["y", "a", "<unk>", "</s>"]


def test_typed_text_is_split_as_the_data_is():
    text = "Is T-cell loss (0.5%) real?"
    assert Vocabulary(["is"]).split(text) == ["is", "t-cell", "loss", "(", "0.5", "%", ")", "real", "?"]
    assert Vocabulary(["Is"]).split(text)[:2] == ["Is", "T-cell"]
    assert Vocabulary(["heart rate"]).split(" Heart rate") == ["heart rate"]


def test_the_writer_imports_only_public_names_and_leaves_the_devices_to_the_engine():
    manual = (ROOT / "docs/research.md").read_text()
    public = {
        "common": [*common.__all__, "cli"],
        "common.cli": cli.__all__,
        "common.layers": re.findall(r"`(\w+)", manual.partition("| from `common.layers`")[2].partition("\n\n")[0]),
        "configs": ["base"],
    }
    used = set()
    for file in (ROOT / "examples/paper_writer").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Import):
                used |= {alias.name.rpartition(".")[::2] for alias in node.names}
            elif isinstance(node, ast.Attribute):
                used.add(({"cli": "common.cli"}.get(ast.unparse(node.value), ast.unparse(node.value)), node.attr))
    keels = {(home, name) for home, name in used if home.split(".")[0] in ("asr", "common", "configs", "segmentation")}
    assert len(keels) > 20
    assert not [(home, name) for home, name in keels if name not in public.get(home, ())]
    engines = {"jit", "pmap", "grad", "value_and_grad", "devices", "device_put", "sharding", "psum"}
    assert not [(home, name) for home, name in used if home.startswith(("jax", "nnx")) and name in engines]
    assert not {"asr", "segmentation", "optax", "orbax"} & {(home or name).split(".")[0] for home, name in used}
