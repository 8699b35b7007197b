"""A cache is only ever a speed-up. Root may write anywhere, so a place under a file stands for a read-only one."""

import os
import pwd
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from common.data.scan import scan
from common.io.cache import cached_arrays
from common.io.errors import Refusal
from common.io.files import cache_dir
from segmentation import demo
from tests.conftest import ROOT

NOWHERE = f"{os.devnull}/nowhere"


@pytest.fixture
def no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KEEL_CACHE", NOWHERE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_the_temporary_folder_stands_in_and_is_private(no_cache, tmp_path):
    folder = cache_dir("scans")
    assert folder == tmp_path / f"keel-cache-{os.getuid()}" / "scans"
    assert folder.parent.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_exists_but_takes_no_file_is_passed_over(no_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("KEEL_CACHE", "/")
    assert cache_dir("proc").is_relative_to(tmp_path)


def test_a_stand_in_that_others_could_have_filled_is_not_used(no_cache, tmp_path):
    planted = tmp_path / f"keel-cache-{os.getuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    folder = cache_dir("numba")
    assert folder.is_dir() and folder.is_relative_to(tmp_path) and not folder.is_relative_to(planted)


def test_a_user_without_a_home_has_a_cache(no_cache, monkeypatch, tmp_path):
    for name in "KEEL_CACHE", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert cache_dir("scans").is_relative_to(tmp_path)


def test_with_nowhere_to_write_the_work_is_still_done(no_cache, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", NOWHERE)
    assert cached_arrays("kind", "digest", lambda: {"x": np.arange(3)})["x"].tolist() == [0, 1, 2]
    assert scan([__file__], len, files=lambda file: [file], cache_name="sizes", label="") == [len(__file__)]
    with pytest.raises(Refusal, match="Set KEEL_CACHE"):
        demo.make_demo()


def test_the_demo_keeps_its_place_without_a_cache(no_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "SPLITS", {"train": 1})
    folder = demo.make_demo()
    assert folder.is_relative_to(tmp_path) and demo.is_demo(str(folder)) and demo.make_demo() == folder


def test_numba_compiles_with_a_damaged_cache_or_with_none(tmp_path):
    (tmp_path / "__pycache__").touch()  # As in a read-only install.
    (tmp_path / "fast.py").write_text(
        """
import os, pathlib, tempfile
import numba
from common.io import numba_cache

numba_cache.make_optional()

def double(x):
    return 2 * x

def report():
    compiled = numba.njit(cache=True)(double)
    print(compiled(21), sum(compiled.stats.cache_hits.values()))

report()
report()
for file in pathlib.Path("cache").rglob("*.nb?"):
    file.write_bytes(file.read_bytes()[:40])
report()
report()
os.environ["KEEL_CACHE"] = tempfile.tempdir = os.environ["HOME"]
report()
"""
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "NUMBA_"))}
    env |= {"HOME": NOWHERE, "KEEL_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, "fast.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.stdout.splitlines() == ["42 0", "42 1", "42 0", "42 1", "42 0"], ran.stderr


def test_librosa_loads_for_a_user_without_a_home(tmp_path):
    program = """
import pwd
pwd.getpwuid = {}.__getitem__
from asr.audio.features import Frontend
import numpy as np
print(Frontend("mel", 16000, 25, 10, 40)(np.ones(1600)).shape)
"""
    env = {"TMPDIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
    assert ran.stdout == "(11, 40)\n", ran.stderr


@pytest.mark.parametrize(
    "use", ["import asr.decoding.search", "import asr.decoding.alignment", "features.Frontend(*mel).filters"]
)
def test_whatever_brings_in_numba_makes_its_cache_optional_first(use):
    program = f"""
from numba.core import caching
from asr.audio import features
from common.io import numba_cache

def first_cache(self, function):
    raise SystemExit(40 + numba_cache.make_optional.cache_info().currsize)

caching.Cache.__init__ = first_cache
mel = "mel", 16000, 25, 10, 40
{use}
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 41
