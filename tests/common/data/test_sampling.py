import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from common.data import sampling
from common.data.batches import padded_size
from common.hardware.sharding import row_grid


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(0, 5), st.integers(1, 40))
def test_an_epoch_holds_each_example_once_in_even_batches(sizes, epoch, batch_size):
    batches = sampling.deal(sampling.epoch_examples(sizes, (), 0, epoch), batch_size)
    assert sorted(np.concatenate(batches)) == list(range(sum(sizes)))
    lengths = [len(batch) for batch in batches]
    assert max(lengths) <= min(batch_size, min(lengths) + 1)
    assert len(batches) == -(-sum(sizes) // batch_size)


def test_the_order_follows_the_seed_and_the_epoch():
    orders = [tuple(sampling.epoch_examples([50], (), *key)) for key in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert orders[0] == orders[1] and len(set(orders)) == 3


def test_weighted_sets_get_their_shares_and_no_example_is_starved():
    epochs = [sampling.epoch_examples([90, 10], (1, 3), 0, epoch) for epoch in range(18)]
    assert all((epoch >= 90).sum() == 75 for epoch in epochs)
    assert np.bincount(np.concatenate(epochs)).tolist() == [5] * 90 + [135] * 10


def test_a_tiny_weight_still_draws_from_its_set():
    epoch = sampling.epoch_examples([40, 5], (1000, 1), 0, 0)
    assert len(epoch) == 45 and (epoch >= 40).sum() == 1


@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 5))
def test_every_row_has_one_place_and_its_micro_batch_ignores_the_devices(rows, devices, micro_batches):
    grid = row_grid(rows, devices, micro_batches)
    assert sorted(grid.ravel()) == list(range(grid.size)) and rows <= grid.size < rows + devices * micro_batches
    assert (grid % micro_batches == np.arange(micro_batches)[:, None]).all()


def test_padded_sizes_are_few_and_close():
    sizes = np.arange(64, 4097)
    padded = np.array([padded_size(int(size)) for size in sizes])
    assert (padded >= sizes).all() and (padded <= 1.25 * sizes).all() and len(set(padded)) == 25
