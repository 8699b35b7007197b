import numpy as np
import pytest

from segmentation.images.labels import Labels
from segmentation.inference import fonts
from segmentation.inference.predictions import overlay


def legend(name):
    return np.asarray(overlay(np.zeros((90, 120, 3), np.uint8), np.zeros((90, 120), int), Labels((name, "other"))))


@pytest.mark.parametrize("names", [("лес", "сад"), ("οδός", "νερό"), ("طريق", "سماء"), ("é", "è")])
def test_a_legend_draws_the_letters_of_other_scripts(names):
    if not any(file.name == "DejaVuSans.ttf" for file in fonts._installed(fonts.FOLDERS)):
        pytest.skip("the DejaVu fonts are not installed")
    first, second = map(legend, names)  # As many boxes for missing letters would look alike.
    assert (first != second).any() and (first != legend("0")).any()


def test_a_name_that_no_font_has_is_shown_as_its_id_with_one_warning(caplog):
    name = "road \U000f1234"  # A letter for private use.
    assert (legend(name) == legend("0")).all() and (legend(name) == legend("0")).all()
    assert sum("no installed font can draw" in message for message in caplog.messages) == 1
