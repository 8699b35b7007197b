"""The mean and deviation of each feature over a corpus: from Paddle's `mean_std.npz`, or measured."""

import contextlib
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from asr.audio.features import Frontend, Statistics
from asr.corpus import Utterance
from common.io.errors import BadFile, Refusal

_MEASURED_CLIPS = 200
_LEAST_STD = 1e-3  # Of a bin that never varies, as above the band of upsampled audio.


def read_statistics(path: str | Path, bins: int) -> Statistics:
    try:
        with Path(path).expanduser().open("rb") as file:
            arrays = np.lib.npyio.NpzFile(file)
            mean = np.ravel(arrays["mean"]).astype(float)
            std = np.ravel(arrays["std"]).astype(float)
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror or error}. Check the path.") from error
    except (KeyError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(f"{path} is not a whole .npz file of the arrays `mean` and `std`. Copy it again.") from error
    if not len(mean) == len(std) == bins:
        raise Refusal(
            f"{path} is for {len(mean)} features a frame, and these settings give {bins}. "
            "Check --specgram_type, or leave out --mean_std_path to have them measured."
        )
    if not (np.isfinite(mean + std).all() and (std > 0).all()):
        raise Refusal(f"{path} holds NaN, or a deviation of 0. Leave out --mean_std_path to have them measured.")
    return {"mean": mean.tolist(), "std": std.tolist()}


def measure_statistics(utterances: Sequence[Utterance], frontend: Frontend) -> Statistics:
    """Over clips from all through the corpus."""
    sums = np.zeros((3, frontend.bins))  # The count of frames, their sum, and the sum of their squares.
    for utterance in utterances[:: -(-len(utterances) // _MEASURED_CLIPS)]:
        with contextlib.suppress(BadFile):  # Training will report it.
            levels = frontend.levels(utterance.read(frontend.sample_rate))
            sums += [(levels**power).sum(0) for power in range(3)]
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    return {"mean": mean.tolist(), "std": np.sqrt(np.maximum(square - mean**2, _LEAST_STD**2)).tolist()}
