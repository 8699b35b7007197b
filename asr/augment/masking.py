"""SpecAugment. Speed perturbation is chosen with the batch, in `asr.data.batches`, since it sets the length."""

import numpy as np

SPEC_AUGMENT = ("frequency_masks", "frequency_width", "time_masks", "time_width")  # Its fields in `config.augment`.


def spec_augment(
    features: np.ndarray,
    seconds: float,
    rng: np.random.Generator,
    *,
    frequency_masks: int,
    frequency_width: float,
    time_masks: float,
    time_width: int,
) -> np.ndarray:
    """(frames, bins) with bands and spans set to 0, the mean. `time_masks` is for each second."""
    masked = features.copy()
    frames, bins = features.shape
    for _ in range(frequency_masks):
        masked[:, _span(bins, round(frequency_width * bins), rng)] = 0
    for _ in range(int(time_masks * seconds + rng.random())):
        masked[_span(frames, min(time_width, frames // 5), rng)] = 0
    return masked


def _span(size: int, widest: int, rng: np.random.Generator) -> slice:
    width = rng.integers(widest + 1)
    start = rng.integers(size - width + 1)
    return slice(start, start + width)
