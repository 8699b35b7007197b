import pickle
from typing import NamedTuple

import numpy as np
import pytest

from common import PaddedBatches, Refusal
from common.data.plans import shape_of


class Item(NamedTuple):
    file: str
    length: int


def encode(item):
    return {"ids": np.arange(item.length), "other": np.ones((item.length % 7, 2)), "none": [], "label": item.length}


ITEMS = [Item(f"line {length}", length) for length in range(1, 81)]


def epoch(batches, number):
    return [batches.plan(index) for index in range(number * len(batches), (number + 1) * len(batches))]


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_an_epoch_has_each_example_once_with_room_for_it_in_the_shapes_of_the_first(batch_size):
    batches = PaddedBatches(ITEMS, encode, batch_size, seed=0, by="ids", buckets=3)
    load = pickle.loads(pickle.dumps(batches.load))
    for number in range(3):
        plans = epoch(batches, number)
        assert sorted(item for plan in plans for item in plan.items) == sorted(ITEMS)
        assert set(map(shape_of, plans)) == set(map(shape_of, epoch(batches, 0)))
        for plan in plans:
            assert len(plan.items) <= plan.rows <= batch_size
            assert len(plan.blank["ids"]) == min(
                size for size in (20, 40, 80) if size >= max(i.length for i in plan.items)
            )
            assert plan.blank["none"].shape == (1,)
            for name, array in (pair for item in plan.items for pair in load(item, None).items()):
                assert array.dtype == plan.blank[name].dtype and array.ndim == plan.blank[name].ndim
                assert np.less_equal(array.shape, plan.blank[name].shape).all()


def test_the_order_is_a_function_of_the_seed_and_the_epoch():
    def order(seed, number):
        return [item for plan in epoch(PaddedBatches(ITEMS, encode, 8, seed), number) for item in plan.items]

    assert order(0, 1) == order(0, 1) != order(0, 0) != order(1, 0)
    assert order(None, 1) == ITEMS


def test_mistakes_are_refused():
    with pytest.raises(Refusal, match="needs some examples"):
        PaddedBatches([], encode, 8)
    with pytest.raises(Refusal, match="needs `by`"):
        PaddedBatches(ITEMS, encode, 8, buckets=2)
