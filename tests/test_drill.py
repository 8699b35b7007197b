"""A short version of the fault drill."""

import pytest

from benchmarks.drill import drill
from tests.segmentation import tiny


@pytest.mark.parametrize(
    ("task", "processes", "extra"), [("asr", 2, []), ("segmentation", 1, [f"--config={tiny.__file__}"])]
)
def test_killed_runs_end_bit_identical_to_unbroken_ones(task, processes, extra):
    result = drill(task, processes, kills=2, extra=extra)
    assert result["identical"] and result["kills"] == 2
