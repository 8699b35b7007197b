"""A model with a class of one's own must open in another program."""

import runpy

import pytest
from flax import nnx
from ml_collections import ConfigDict

from common import Refusal, use
from common.config.classes import find_class
from common.runs.provenance import OwnClasses

CODE = """
from flax import nnx

class Mine(nnx.Module):
    def __call__(self, x):
        return x + 1
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "run").mkdir()
    return tmp_path / "mine.py"


def watching(name):
    return OwnClasses(ConfigDict({"model": {"name": name}}))


@pytest.mark.parametrize("change", [lambda file: file.unlink(), lambda file: file.write_text(CODE.replace("1", "2"))])
def test_a_class_that_goes_or_changes_during_a_run_is_refused_and_saved(file, change):
    own = watching(f"{file}:Mine")
    change(file)
    with pytest.raises(Refusal, match=r"Mine in .*mine.py has changed or gone"):
        own.require_unchanged(file.parent / "run")
    assert (file.parent / "run/code/mine.py").read_text() == CODE


def test_the_rest_of_its_file_may_change(file):
    own = watching(f"{file}:Mine")
    file.write_text(f"# A note.\n{CODE}\nclass Next: ...")
    own.require_unchanged(file.parent / "run")
    assert not (file.parent / "run/code").exists()


def test_a_class_inside_a_function_gets_a_warning_and_is_found_once_it_is_at_the_top(file, caplog):
    file.write_text(
        "from flax import nnx\ndef make():\n    class Mine(nnx.Module):\n        def f(self): ...\n    return Mine"
    )
    piece = use(runpy.run_path(str(file))["make"]())
    watching(piece)
    assert "not at the top level" in caplog.text
    file.write_text(CODE)
    assert find_class(piece, "model.name", nnx.Module)()(1) == 2


def test_a_script_with_no_main_guard_gives_its_class_and_does_not_train(file):
    file.write_text(f"{CODE}\nimport common\ncommon.fit(None, None)\nraise AssertionError")
    assert find_class(f"{file}:Mine", "model.name", nnx.Module)()(1) == 2
