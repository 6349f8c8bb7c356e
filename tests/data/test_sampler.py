import threading

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gan_dist.data.dataset import Decoded, Summary
from gan_dist.data.loading.feed import Feed
from gan_dist.data.loading.sampler import Sampler, shard
from gan_dist.data.spec import DataSpec, Domain


def feed_of(count, seed, batch, rows, draws=1, domains=1, paired=False):
    """Each image, and its label, is its number."""
    dataset = Decoded(np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1), np.arange(count), Summary("numbers"))
    spec = DataSpec((Domain("", 1, 1, 1),) * domains, paired=paired)
    return Feed(spec, [dataset] * domains, seed, batch, rows, draws)


@given(
    st.integers(1, 60), st.integers(1, 5), st.integers(1, 8), st.integers(1, 8), st.integers(1, 3), st.integers(0, 99)
)
@example(13, 2, 4, 3, 1, 0)
def test_shards_are_disjoint_parts_of_one_stream(count, group, groups, workers, draws, seed):
    workers, batch = min(workers, groups), group * groups
    shards = [shard(groups, workers, worker) for worker in range(workers)]
    assert [g for part in shards for g in part] == list(range(groups))
    assert min(map(len, shards)) >= max(1, max(map(len, shards)) - 1)  # so every rank has work at every step
    feeds = [feed_of(count, seed, batch, range(s.start * group, s.stop * group), draws) for s in shards]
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


def test_the_stream_gives_the_batches_of_its_steps_and_reads_the_next_unasked(monkeypatch):
    feed, plain, begun = (
        feed_of(13, 0, 4, range(4)),
        feed_of(13, 0, 4, range(4)),
        [threading.Event() for _ in range(200)],
    )
    monkeypatch.setattr(feed, "read", lambda step, replaced: begun[step].set() or plain.read(step))
    stream = feed.ahead(5, lambda reals: reals)
    for step in range(5, 75):
        (reals,) = next(stream)
        expected = Sampler(13, 0).indices(4 * step, 4).tolist()
        assert reals.labels.tolist() == reals.images[0].ravel().tolist() == expected
        assert begun[step + 1].wait(30)
    stream.close()


@pytest.mark.parametrize("paired", [False, True])
def test_only_paired_domains_share_their_order(paired):
    a, b = feed_of(50, 0, 50, range(50), domains=2, paired=paired).read(0)[0].images
    assert np.array_equal(a, b) == paired
