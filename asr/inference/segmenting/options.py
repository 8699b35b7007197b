"""What a piece must meet. This is apart from the rest so that `--help` can show the defaults at once."""

from typing import NamedTuple


class Limits(NamedTuple):
    min_score: float = 0.7
    max_duration: float = 30.0  # Seconds.
