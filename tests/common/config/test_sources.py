"""A piece's hash is that of the code that runs."""

import importlib
import sys

import pytest

from common import Refusal, use

TERM = """
import helpers

def term(outputs, rows):
    return helpers.scale(outputs.mask.mean()) + 1
"""
HELPERS = "def scale(x):\n    return x * 2\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the two modules, and returns the term as a new program would import it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(term=TERM, helpers=HELPERS):
        (tmp_path / "mine.py").write_text(term)
        (tmp_path / "helpers.py").write_text(helpers)
        importlib.invalidate_caches()
        function = importlib.import_module("mine").term
        del sys.modules["mine"], sys.modules["helpers"]
        return function

    return write


def test_it_follows_a_helper_that_is_called_through_its_module(write):
    assert use(write()).sha256 != use(write(helpers=HELPERS.replace("2", "200"))).sha256


def test_other_lines_and_globals_that_share_an_attributes_name_leave_it_alone(write):
    assert use(write()).sha256 == use(write(f"mean = 0.3\nmask = 2\n{TERM}")).sha256


def test_editing_the_file_while_the_program_runs_changes_nothing(write, tmp_path):
    term = write()
    before = use(term).sha256
    (tmp_path / "mine.py").write_text("def term(:")
    assert use(term).sha256 == before


def test_code_that_was_imported_before_an_edit_is_not_taken_for_the_edited(write):
    stale = write()
    edited = write(TERM.replace("+ 1", "+ 100"))
    assert use(stale).sha256 != use(edited).sha256


def test_a_piece_as_an_argument_is_refused_since_its_own_arguments_would_be_lost(write):
    term = write()
    with pytest.raises(Refusal, match=r"mine.py:4: term is given another piece in inner"):
        use(term, inner=[use(term, gain=2)])
