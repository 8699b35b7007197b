"""A short version of the fault drill."""

import pytest

from benchmarks.drill import MOMENTS, drill


@pytest.mark.parametrize(
    ("task", "processes", "faults"),
    [("asr", 2, ["SIGKILL", "lost-data"]), ("segmentation", 1, ["SIGHUP", "closed-pipe", "full-disk"])],
)
def test_broken_runs_end_bit_identical_to_unbroken_ones(task, processes, faults):
    result = drill(task, processes, kills=len(faults), faults=faults)
    assert result["identical"] and result["faults"] == dict.fromkeys(faults, 1)
    assert result["kills"] == result["between"] + sum(result[moment] for moment in MOMENTS) == len(faults)
