"""A short version of the fault drill."""

import pytest

from benchmarks.drill import drill


@pytest.mark.parametrize(("task", "processes"), [("asr", 2), ("segmentation", 1)])
def test_killed_runs_end_bit_identical_to_unbroken_ones(task, processes):
    result = drill(task, processes, kills=2)
    assert result["identical"] and result["kills"] == 2
