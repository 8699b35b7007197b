import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from common.data.scan import scan
from common.io.errors import BadFile


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("common.data.scan._BLOCK", 4)
    for number in range(10):
        (tmp_path / str(number)).write_text(str(number))
    return [str(tmp_path / str(number)) for number in range(10)]


def run(paths, name="test-1"):
    """The results, and the paths that had to be probed."""
    probed = []

    def probe(path):
        probed.append(path)
        text = Path(path).read_text()
        if text == "bad":
            raise BadFile(path, "bad file", "it says so")
        return int(text)

    return scan(paths, probe, files=lambda path: [path], cache_name=name, label="Scanning"), sorted(probed)


def test_only_what_changed_is_probed_again(paths):
    assert run(paths) == (list(range(10)), paths)
    assert run(paths[::-1]) == (list(range(10))[::-1], [])
    Path(paths[2]).write_text("7")
    os.utime(paths[2], ns=(1, 1))
    before = Path(paths[5]).stat()
    Path(paths[5]).write_text("55")
    os.utime(paths[5], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(paths) == ([0, 1, 7, 3, 4, 55, 6, 7, 8, 9], [paths[2], paths[5]])
    assert run(paths, name="test-2")[1] == paths


def test_a_fault_is_returned_in_place_and_looked_at_again(paths):
    Path(paths[3]).write_text("bad")
    run(paths)
    results, probed = run(paths)
    assert (results[2], results[3].kind, results[4], probed) == (2, "bad file", 4, [paths[3]])


def test_a_damaged_cache_is_rebuilt(paths, tmp_path):
    run(paths)
    (tmp_path / "cache/scans/test-1.sqlite").write_bytes(b"not a database" * 99)
    assert run(paths) == (list(range(10)), paths)
    assert run(paths)[1] == []


def test_a_cache_that_cannot_be_opened_is_done_without(paths, tmp_path):
    (tmp_path / "cache/scans/test-1.sqlite").mkdir(parents=True)
    assert run(paths)[0] == list(range(10))


def test_jobs_share_the_cache_at_the_same_time(paths):
    with ThreadPoolExecutor(4) as jobs:
        assert [results for results, _ in jobs.map(run, [paths] * 4)] == [list(range(10))] * 4
    assert run(paths)[1] == []
