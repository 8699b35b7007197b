import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score

from segmentation import evaluate
from segmentation.inference.segmenter import Segmenter
from tests.models import scenes_export
from tests.segmentation.files import photo, write


def blobs(seed, shape):
    return gaussian_filter(np.random.default_rng(seed).standard_normal((*shape, 3)), (7, 7, 0)).argmax(-1)


def band(mask, reach):
    """The pixels of the mask that have one outside it within reach, by looking at each."""
    padded = np.pad(mask, reach)
    side = 2 * reach + 1
    return mask & ~np.lib.stride_tricks.sliding_window_view(padded, (side, side)).all((2, 3))


def test_evaluate_gives_boundary_iou_as_brute_force_does_and_dice_as_f1(keel, tmp_path, monkeypatch):
    reaches = {(60, 80): 2, (90, 120): 3, (9, 5): 1}  # 2% of the diagonal.
    counts = np.zeros((2, 3))
    labelled = []
    for number, (shape, reach) in enumerate(reaches.items()):
        truth = np.roll(blobs(0, shape), 2, axis=1)
        truth[blobs(1, shape) == 0] = 255
        write(tmp_path / f"data/{number}.png", photo(number, shape))
        write(tmp_path / f"data/{number}_mask.png", truth.astype(np.uint8))
        predicted = np.where(truth == 255, 255, blobs(0, shape))
        labelled.append(np.stack([truth, predicted])[:, truth != 255])
        for one in range(3):
            true_band, predicted_band = band(truth == one, reach), band(predicted == one, reach)
            counts[:, one] += (true_band & predicted_band).sum(), (true_band | predicted_band).sum()
    monkeypatch.setattr(Segmenter, "_classify", lambda self, image: (blobs(0, image.shape[:2]), None))
    flags = f"--model={scenes_export(tmp_path / 'model')}", f"--dataset_path={tmp_path / 'data'}", "--split=all"
    scores = keel(evaluate, *flags, "--flip", "--json").json
    assert list(scores["boundary_iou"].values()) == pytest.approx(counts[0] / counts[1])
    assert scores["mboundary_iou"] == pytest.approx((counts[0] / counts[1]).mean())
    assert scores["mboundary_iou"] < scores["miou"]
    dice = f1_score(*np.hstack(labelled), average=None)
    assert list(scores["dice"].values()) == pytest.approx(dice) and scores["mdice"] == pytest.approx(dice.mean())
