import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segmentation.datasets.published import PUBLISHED
from segmentation.images.files import COLOUR
from segmentation.images.labels import UNKNOWN, VOID, Labels

tables = st.dictionaries(st.integers(-5, 300), st.integers(VOID, 2), min_size=1)


@given(tables, st.sampled_from([np.uint8, np.uint16, np.int32]))
def test_lookup_matches_a_dictionary(table, dtype):
    values = np.arange(-6, 306).astype(dtype).reshape(12, 26)
    expected = [[table.get(value, UNKNOWN) for value in row] for row in values.tolist()]
    assert Labels(("a", "b", "c"), table=table).lookup(values).tolist() == expected


@pytest.mark.parametrize(
    "labels",
    [
        *PUBLISHED.values(),
        Labels(("道", "b"), -100),
        Labels(("a", "b"), table={COLOUR: VOID, COLOUR | 255: 1}),
    ],
)
def test_json_round_trip(labels):
    assert Labels.from_json(json.loads(json.dumps(labels.to_json()))) == labels


def test_the_stored_form_stays_readable():
    stored = {"names": ["a", "b"], "ignore_index": 9, "table": {"#000000": None, "#0a0a0a": 0, "#ff0000": 1}}
    values = np.array([0, 10, COLOUR | 0xFF0000, 7])
    assert Labels.from_json(stored).lookup(values).tolist() == [VOID, 0, 1, UNKNOWN]


def test_default_colours_are_distinct_and_those_of_pascal_voc():
    colours = Labels(tuple(map(str, range(1000)))).colours
    assert colours[[1, 2, 15, 20]].tolist() == [[128, 0, 0], [0, 128, 0], [192, 128, 128], [0, 64, 128]]
    assert len(np.unique(colours, axis=0)) == 1000


def test_published_classes():
    counts = {name: len(set(labels.names)) for name, labels in PUBLISHED.items()}
    assert counts == {"cityscapes": 19, "cityscapes_train_ids": 19, "camvid": 11, "voc": 21, "ade20k": 150}
    assert all(labels.colours.shape == (len(labels.names), 3) for labels in PUBLISHED.values())


def test_cityscapes_ids_and_the_licence_plate():
    ids = np.arange(-1, 34)
    classes = PUBLISHED["cityscapes"].lookup(ids)
    assert ids[classes != VOID].tolist() == [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    assert classes[classes != VOID].tolist() == list(range(19))
