"""From a model's frames to symbols."""

import numpy as np


def greedy(best: np.ndarray, blank: int) -> list[int]:
    """Collapses each frame's likeliest symbol: merges runs, then drops blanks."""
    starts_run = np.diff(best, prepend=-1) != 0
    return best[starts_run & (best != blank)].tolist()
