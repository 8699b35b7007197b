"""Data sets whose images are not all of one form."""

import numpy as np
import pytest

from tests.segmentation.files import geotiff, load, photo, stripes, write

GREY = photo(9)[..., :1].astype(np.uint16)


def data_set(folder, images):
    for number, image in enumerate(images):
        geotiff(folder / f"images/{number}.tif", image)
        write(folder / f"masks/{number}.png", stripes(2))
    return folder


def test_pictures_of_8_and_16_bits_are_all_read_as_rgb(tmp_path):
    data = load(data_set(tmp_path, [257 * GREY, 256 * GREY, photo(0)]))
    assert len(data.train) == 3 and "2 have 16 bits" in data.notes[0]
    np.testing.assert_array_equal(data.read(data.train[0])[0], GREY.repeat(3, 2))
    assert data.read.shown(data.train[0])["band_means"] == pytest.approx([257 * GREY.mean()] * 3)


def test_one_stray_picture_costs_the_others_no_depth(tmp_path):
    data = load(data_set(tmp_path, [257 * GREY, 256 * GREY, photo(0)]), max_unusable=0.4)
    assert len(data.train) == 2
    np.testing.assert_array_equal(data.read(data.train[0])[0], 257 * GREY)


@pytest.mark.parametrize("others", [[GREY, GREY + 1], [np.dstack([photo(1), stripes(3)])]], ids=["narrow", "4 bands"])
def test_a_mix_that_rgb_would_spoil_is_refused_with_a_flag_that_works(tmp_path, others):
    data_set(tmp_path, [photo(0), *others])
    assert "--config.data.rgb=true" in load(tmp_path).findings.refusals[0]
    assert len(load(tmp_path, rgb=True).train) == 1 + len(others)


def test_a_signed_image_among_pictures_is_found_before_training(tmp_path):
    data = load(data_set(tmp_path, [photo(0), photo(1), -GREY.astype(np.int16)]))
    assert len(data.train) == 2 and "values below 0" in data.findings.problems[0].reason


def test_an_empty_band_is_not_blamed_on_the_masks(tmp_path):
    data_set(tmp_path, [np.dstack([photo(0), np.full((24, 32), np.nan)])])
    assert "pick the others with --bands" in load(tmp_path).findings.refusals[0]
    assert load(tmp_path, bands=(1, 2, 3)).findings.refusals == []
