"""The order of samples, without any files."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardencode.training import mixing
from shardencode.training.mixing import Buckets, Grain
from shardencode.training.schedule import Leg, Schedule, Short


def batches_of(schedule, rank):
    """Each as a list of (shard, row)."""
    batches, sizes = defaultdict(list), {}
    for (stretches, rows, _), steps, batch_sizes in schedule.loads(rank):
        for step, *sample in zip(steps, schedule.mixing.piece_of[stretches].tolist(), rows.tolist(), strict=True):
            batches[step].append(tuple(sample))
        sizes |= zip(steps, batch_sizes, strict=True)
    assert sizes == {step: len(batch) for step, batch in batches.items()}
    return [batches[step] for step in range(schedule.steps - len(batches), schedule.steps)]


def plain(counts, legs, grain=Grain(16, False), seed=0, epoch=0):  # noqa: B008
    legs = [Leg(*leg, Short.SMALL_BUCKETS) for leg in legs]
    return Schedule(np.array(counts), Buckets([sum(counts)]), grain, seed, epoch, legs)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    counts=st.lists(st.integers(1, 120) | st.integers(1, 3), min_size=1, max_size=10),
    bucket_count=st.integers(1, 5),
    grain=st.builds(Grain, st.integers(1, 9), st.booleans()),
    legs=st.lists(
        st.tuples(st.integers(1, 5), st.integers(1, 9), st.floats(0, 1), st.sampled_from(Short)), min_size=1, max_size=4
    ),
    seed=st.integers(0, 99),
)
def test_any_changes_of_size_give_each_sample_once_or_leave_a_few(counts, bucket_count, grain, legs, seed):
    drawn = np.random.default_rng(seed).geometric(0.5, sum(counts)).clip(max=bucket_count)  # Some buckets are rare.
    _, numbers, sizes = np.unique(drawn, return_inverse=True, return_counts=True)
    by_shard = np.split(numbers, np.cumsum(counts)[:-1])
    seen, done = Counter(), []
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_CHUNKS_A_WINDOW": 3, "_GROUP_SAMPLES": 200, "_GROUP_SHARDS_IN_ORDER": 3}.items():
            patch.setattr(mixing, name, value)  # So that these sizes make several windows and groups.
        patch.setattr("shardencode.training.schedule._STEPS_AT_ONCE", 20)
        for at, (ranks, batch_size, share, short) in enumerate(legs, 1):

            def planned(steps, ranks=ranks, batch_size=batch_size, short=short, done=done):
                legs = [*done, Leg(ranks, batch_size, steps, short)]
                return Schedule(np.array(counts), Buckets(sizes.tolist(), by_shard), grain, seed, 0, legs)

            schedule, unseen = planned(0), sum(counts) - len(seen)
            by_rank = [batches_of(schedule, rank) for rank in range(ranks)]
            assert {len(batches) for batches in by_rank} == {schedule.steps}
            steps = schedule.steps if at == len(legs) else int(share * schedule.steps)
            resumed, given_now = planned(steps // 2), Counter()
            for rank, batches in enumerate(by_rank):
                for batch in batches:
                    (bucket,) = {by_shard[shard][row] for shard, row in batch}
                    may_be_short = short == Short.ANY or (short and sizes[bucket] < batch_size)
                    assert len(batch) == batch_size or (may_be_short and 0 < len(batch) < batch_size)
                assert batches_of(resumed, rank) == batches[steps // 2 :]
                given_now.update(sample for batch in batches[:steps] for sample in batch)
            # A sample comes twice only where there are fewer samples than batches, and then in the last step.
            lacking = max(ranks * steps - unseen, 0)
            assert given_now.total() - len(given_now) == lacking < ranks and not given_now.keys() & seen.keys()
            seen += given_now
            done += [Leg(ranks, batch_size, steps, short)] if steps else []
    assert all(0 <= row < counts[shard] for shard, row in seen)
    most = 0 if short == Short.ANY else (ranks - 1) * batch_size + len(sizes) * (batch_size - 1)
    assert sum(counts) - len(seen) == schedule.left_over <= most


@pytest.mark.parametrize(("sizes", "ranks"), [([4, 3, 3, 2], 1), ([4, 4, 4], 2), ([9, 1, 2], 3)])
def test_no_sample_of_a_small_set_is_left_out_of_every_epoch(sizes, ranks):
    buckets, seen, orders = Buckets(sizes, [np.repeat(range(len(sizes)), sizes)]), set(), set()
    for epoch in range(8):
        schedule = Schedule(np.array([12]), buckets, Grain(1, False), 0, epoch, [Leg(ranks, 4, 0, Short.SMALL_BUCKETS)])
        batches = [batch for rank in range(ranks) for batch in batches_of(schedule, rank)]
        seen |= {row for batch in batches for _, row in batch}
        orders.add(tuple(buckets.of(0, batch[0][1]) for batch in batches))
    assert seen == set(range(12)) and len(orders) > 2


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("counts", [[1000], [130] * 8])
def test_other_samples_are_left_over_in_each_epoch(counts, in_order):
    everything = {(shard, row) for shard, count in enumerate(counts) for row in range(count)}
    left = Counter()
    for epoch in range(10):
        schedule = plain(counts, [(3, 32, 0)], Grain(16, in_order), epoch=epoch)
        left.update(everything - {s for rank in range(3) for batch in batches_of(schedule, rank) for s in batch})
    assert left and max(left.values()) <= 5


@pytest.mark.parametrize(("ranks", "chunk_rows"), [(1, 256), (1, 16), (1, 1), (16, 256)])
def test_a_batch_draws_from_most_shards_whatever_the_size_of_a_sample(ranks, chunk_rows):
    batches = batches_of(plain([1300] * 40, [(ranks, 256, 0)], Grain(chunk_rows, False)), 0)
    assert np.median([len({shard for shard, _ in batch}) for batch in batches]) >= 35


def test_shards_that_cannot_seek_are_read_forwards_and_by_one_rank_but_for_the_ends():
    schedule, readers = plain([1300] * 200, [(3, 64, 0)], Grain(16, True)), Counter()
    for rank in range(3):
        last = {}
        for (stretches, rows, _), *_ in schedule.loads(rank):
            assert len(set(stretches)) <= 2 * 49
            for stretch in set(stretches):
                assert rows[stretches == stretch].min() > last.get(stretch, -1)
                last[stretch] = rows[stretches == stretch].max()
        readers.update(schedule.mixing.piece_of[list(last)])
    assert len(readers) == 200 and readers.total() <= 206


def test_700_million_samples_are_planned_a_window_at_a_time():
    schedule = plain([9400] * 74_752, [(64, 256, 40_000), (48, 256, 3000)])
    (stretches, rows, _), *_ = next(schedule.loads(47))
    assert 512 <= len(rows) < 4096 and len(set(stretches)) > 50 and schedule.left_over < 48 * 256
