import jax
import numpy as np
import pytest
from PIL import Image

from common.data.batches import assemble
from segmentation.augment.crops import augment
from segmentation.data.batches import Padding, TrainingBatches
from segmentation.datasets import Sample

ROWS, COLUMNS = np.mgrid[:24, :30]


@pytest.mark.parametrize("seed", range(12))
def test_the_mask_stays_on_its_image(seed):
    """Each pixel's colour and its label both say where it came from."""
    image = np.stack([8 * ROWS, 8 * COLUMNS, 0 * ROWS], -1).astype(np.uint8)
    mask, rng = (100 * ROWS + COLUMNS).astype(np.int32), np.random.default_rng(seed)
    image, mask = augment(image, mask, (20, 26), rng, scales=(0.4, 3), flip=True, colour=0)
    assert image.shape[:2] == mask.shape and mask.shape <= (20, 26)
    offsets = image[..., :2] / 8 - np.stack(np.divmod(mask, 100), -1)
    assert np.abs(offsets).max() <= 0.5 + 1 / 8  # The nearest pixel, and the rounding of a colour.


def test_a_scaled_mask_equals_pillows():
    mask = (100 * ROWS + COLUMNS).astype(np.int32)
    options = dict(scales=(1.5, 1.5), flip=False, colour=0)
    _, scaled = augment(np.zeros((24, 30, 3), np.uint8), mask, (99, 99), np.random.default_rng(0), **options)
    expected = np.asarray(Image.fromarray(mask).resize((45, 36), Image.Resampling.NEAREST))
    # Every third centre lies on a border between two pixels, where either is right.
    clear = np.ix_(np.arange(36) % 3 != 1, np.arange(45) % 3 != 1)
    assert scaled.shape == expected.shape and (scaled[clear] == expected[clear]).all()


def test_flips_mirror_and_colour_changes_only_the_image():
    image, mask = np.full((24, 30, 3), (200, 90, 30), np.uint8), COLUMNS.astype(np.int32)
    options = dict(scales=(1, 1), flip=True, colour=0.25)
    results = [augment(image, mask, (24, 30), np.random.default_rng(seed), **options) for seed in range(20)]
    assert {tuple(mask[0]) for _, mask in results} == {tuple(range(30)), tuple(range(29, -1, -1))}
    colours = {tuple(image[0, 0]) for image, _ in results}
    assert len(colours) == 20 and all(red > green > blue for red, green, blue in colours)


def test_padding_is_ignored_and_has_the_mean_colour():
    pair = np.zeros((24, 30, 3), np.uint8), np.ones((24, 30), np.int32)
    changes = dict(crop_size=40, scales=(1, 1), flip=True, colour=0.2)
    batches = TrainingBatches(
        [Sample("a", "b", 24, 30)],
        lambda _: pair,
        Padding((0.2, 0.4, 0.6), 11),
        batch_size=2,
        augment=changes,
        seed=0,
    )
    rows = assemble(batches, 0, jax.devices()[:1]).batch.rows
    assert dict(zip(*np.unique(rows["mask"], return_counts=True), strict=True)) == {1: 720, 11: 1600 - 720}
    assert (rows["image"][rows["mask"] == 11] == (51, 102, 153)).all() and not rows["image"][rows["mask"] == 1].any()


def lonely(rng, **options):
    """Crops of a scene that is all class 0, but for a patch of class 1 beside an ignored band."""
    mask = np.zeros((60, 60), np.int32)
    mask[:, :5], mask[20:45, 30:55], mask[57, 8] = 255, 1, 2
    image = np.zeros((60, 60, 3), np.uint8)
    return [augment(image, mask, (20, 20), rng, scales=(1, 1.5), flip=True, colour=0, **options)[1] for _ in range(200)]


def test_crops_avoid_a_dominant_class_and_take_in_a_sought_one():
    def dominated(crops):
        return np.mean([np.bincount(crop[crop != 255]).max() > 0.75 * (crop != 255).sum() for crop in crops])

    rng = np.random.default_rng(0)
    assert dominated(lonely(rng, dominant=0.75)) < 0.1 < 0.5 < dominated(plain := lonely(rng))
    assert all(2 in crop for crop in lonely(rng, focus=2)) and np.mean([2 in crop for crop in plain]) < 0.1
