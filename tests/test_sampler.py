import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from gan_dist.data.dataset import Dataset, Summary
from gan_dist.data.feed import Feed
from gan_dist.data.sampler import Sampler, shard


def numbered(count):
    return Dataset(np.zeros((count, 1, 1, 1), np.uint8), np.arange(count), Summary("numbers"))


@given(
    st.integers(1, 60), st.integers(1, 5), st.integers(1, 8), st.integers(1, 8), st.integers(1, 3), st.integers(0, 99)
)
@example(13, 2, 4, 3, 1, 0)
def test_shards_are_disjoint_parts_of_one_stream(count, group, groups, workers, draws, seed):
    workers, batch = min(workers, groups), group * groups
    shards = [shard(groups, workers, worker) for worker in range(workers)]
    assert [g for part in shards for g in part] == list(range(groups))
    assert min(map(len, shards)) >= max(1, max(map(len, shards)) - 1)  # so every rank has work at every step
    feeds = [Feed([numbered(count)], seed, batch, 1, range(s.start * group, s.stop * group), draws) for s in shards]
    steps = 3 * count // (batch * draws) + 1
    stream = [feed.read(step)[draw].labels for step in range(steps) for draw in range(draws) for feed in feeds]
    stream = np.concatenate(stream)
    np.testing.assert_array_equal(stream, Sampler(count, seed).indices(0, steps * draws * batch))
    for epoch in stream[: 3 * count].reshape(3, count):
        assert sorted(epoch) == list(range(count))


def test_epochs_seeds_and_domains_have_orders_of_their_own():
    orders = [
        Sampler(50, seed, domain).indices(50 * epoch, 50) for seed in (0, 1) for domain in (0, 1) for epoch in (0, 1)
    ]
    assert len(np.unique(orders, axis=0)) == 8


def test_reading_ahead_gives_the_same_batches():
    feed = Feed([numbered(13)], 0, 4, 1, range(4))
    for step, reals in zip(range(5, 12), feed.stream(5), strict=False):
        np.testing.assert_array_equal(reals[0].labels, feed.read(step)[0].labels)
