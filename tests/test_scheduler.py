"""The scheduler, told the time. Times here are in microseconds."""

import random
from dataclasses import dataclass
from typing import Any

import pytest

from batchloom_server.batching.scheduler import Queue, Reason, Refusal, Scheduler, Slots


@dataclass(eq=False)
class Item:
    rows: int
    arrived: int
    limit: int
    deadline: int | None = None
    caller: Any = None
    length: int = 0
    is_whole: bool = True
    place: Any = None


class Bench:
    def __init__(self, limit=8, workers=100, timeout=500, **settings):
        self.scheduler, self.limit, self.workers = Scheduler(), limit, Slots(workers)
        self.queue = Queue("", (self.workers,), batch_timeout_micros=timeout, **settings)

    def add(self, rows, at=0, signature="a", low=False, queue=None, deadline=None, caller=None, length=0):
        item = Item(rows, at * 1000, self.limit, deadline and deadline * 1000, caller, length)
        self.refusal = self.scheduler.add(item, queue or self.queue, signature, low, at * 1000)
        return None if self.refusal else item

    def take(self, at=0):
        return self.scheduler.take(at * 1000)

    def sizes(self, at=0):
        return [departure.sizes for departure in iter(lambda: self.take(at), None)]


def test_a_partial_batch_leaves_on_its_first_requests_timeout_and_not_before():
    bench = Bench()
    bench.add(3, at=0)
    bench.add(1, at=400)
    assert bench.take(499) is None
    assert bench.scheduler.next_wakeup() == 500_000
    departure = bench.take(500)
    assert (departure.sizes, departure.reason) == ([3, 1], Reason.TIMEOUT)
    assert (bench.scheduler.lane_count(), bench.scheduler.next_wakeup()) == (0, None)


def test_a_full_batch_leaves_at_once_but_a_smaller_allowed_size_does_not_close_it():
    bench = Bench(allowed_batch_sizes=(4, 8))
    bench.add(4)
    assert bench.take() is None
    bench.add(4)
    assert bench.take().reason is Reason.FULL


def test_a_misfit_starts_the_next_batch_and_nobody_goes_back():
    bench = Bench()
    for rows in (7, 2, 1):
        bench.add(rows)
    assert bench.take().reason is Reason.OVERFLOW
    assert bench.sizes(500) == [[2, 1]]


def test_a_ready_batch_keeps_filling_until_a_worker_is_free():
    bench = Bench(workers=1, timeout=0)
    bench.add(1)
    running = bench.take()
    bench.add(2)
    assert bench.take(1000) is None
    bench.add(3, at=2000)
    bench.scheduler.release(running, None, 0)
    assert bench.sizes(2000) == [[2, 3]]


def test_capacity_counts_the_open_batch_and_each_lane_apart():
    bench = Bench(max_enqueued_batches=2)
    assert bench.add(8) and bench.add(6)
    assert not bench.add(3)
    assert bench.add(2)
    assert bench.add(3, signature="b")


def test_a_large_item_leaves_in_parts_and_takes_one_place_in_the_lane():
    bench = Bench(max_enqueued_batches=2)
    bench.add(20)
    assert bench.add(1)
    parts = [bench.take(500) for _ in range(3)]
    assert [(part.starts, part.sizes) for part in parts] == [([0], [8]), ([8], [8]), ([16, 0], [4, 1])]


def test_the_last_part_of_a_large_item_can_be_joined():
    bench = Bench()
    bench.add(11)
    bench.take()
    bench.add(5)
    departure = bench.take()
    assert (departure.starts, departure.sizes) == ([8, 0], [3, 5])


def test_removing_an_item_frees_its_rows_and_can_make_the_batch_wait_again():
    bench = Bench()
    _, leaving = bench.add(3), bench.add(5)
    bench.scheduler.remove(leaving, 0)
    assert bench.take(499) is None
    assert bench.sizes(500) == [[3]]


def test_a_deadline_brings_the_batch_forward():
    bench = Bench()
    bench.add(1)
    bench.add(1, at=10, deadline=390)
    assert bench.take(199) is None
    assert bench.take(200).reason is Reason.DEADLINE


def test_a_deadline_counts_when_a_full_batch_has_to_wait_again():
    bench = Bench()
    _, leaving, _ = bench.add(3), bench.add(5), bench.add(1, deadline=400)
    bench.scheduler.remove(leaving, 0)
    assert bench.take(200).reason is Reason.DEADLINE


def test_drain_releases_everything():
    bench = Bench()
    bench.add(1)
    bench.scheduler.drain(0)
    assert bench.take().reason is Reason.DRAIN


def test_queues_take_turns_however_many_lanes_they_have():
    bench = Bench(timeout=0)
    quiet = Queue("quiet", (bench.workers,))
    for signature in "abcd":
        bench.add(8, signature=signature)
        bench.add(8, queue=quiet)
    assert [bench.take().queue.name for _ in range(8)] == ["", "quiet"] * 4


def test_a_queue_at_its_share_of_the_workers_lets_others_pass():
    bench = Bench(timeout=0)
    capped = Queue("capped", (bench.workers, Slots(1)))
    for queue in (capped, capped, bench.queue, bench.queue):
        bench.add(8, queue=queue)
    assert [departure.queue.name for departure in iter(bench.take, None)] == ["capped", "", ""]


@pytest.mark.parametrize(
    ("rows", "batches"),
    [((2, 2, 1), [[2, 2], [1]]), ((3, 2), [[3, 2]]), ((1,), [[1]]), ((2, 2), [[2, 2]])],
    ids=["trimmed", "cut inside a request", "below every size", "already an allowed size"],
)
def test_batch_down(rows, batches):
    bench = Bench(allowed_batch_sizes=(2, 4, 8), batch_down=True)
    for each in rows:
        bench.add(each)
    assert bench.sizes(500) == batches


def test_what_batch_down_keeps_waits_only_for_its_own_timeout():
    bench = Bench(allowed_batch_sizes=(2, 8), batch_down=True)
    bench.add(2, at=0)
    bench.add(1, at=300)
    assert bench.sizes(500) == [[2]]
    assert bench.sizes(799) == []
    assert bench.sizes(800) == [[1]]


def test_low_priority_rides_only_in_padding():
    bench = Bench(allowed_batch_sizes=(4, 8))
    bench.add(1, low=True), bench.add(1, low=True), bench.add(1, low=True)
    bench.add(2, at=100)
    assert bench.take(599) is None
    assert bench.sizes(600) == [[2, 1, 1], [1]]


def test_low_priority_runs_after_every_urgent_batch():
    bench = Bench(timeout=0)
    bench.add(1, low=True)
    bench.add(2, signature="b")
    bench.add(3)
    assert bench.sizes() == [[2], [3], [1]]


@pytest.mark.parametrize("seed", range(40))
def test_every_row_leaves_exactly_once_unless_removed(seed):
    rng = random.Random(seed)
    allowed = rng.choice([(), (8,), (2, 5, 8)])
    sizing = {"allowed_batch_sizes": allowed, "batch_down": seed % 4 == 1} if seed % 2 else {"self_sizing": True}
    bench = Bench(workers=2, timeout=rng.choice([0, 30]), max_enqueued_batches=rng.choice([None, 10]), **sizing)
    sent, running = {}, []

    def take(now):
        while departure := bench.take(now):
            running.append(departure)
            assert 0 < sum(departure.sizes) <= 8
            assert departure.starts == [sent[item] for item in departure.items]
            assert len(set(departure.items)) == len(departure.items)
            for item, size in zip(departure.items, departure.sizes):
                sent[item] += size

    for now in range(0, 2000, 5):
        who = {"caller": rng.choice("xyz"), "length": rng.choice([1, 9, 10, 300])}
        if item := bench.add(rng.choice([1, 1, 2, 3, 8, 19]), now, rng.choice("ab"), rng.random() < 0.3, **who):
            sent[item] = 0
        if rng.random() < 0.2 and (waiting := [item for item in sent if item.place]):
            leaver = rng.choice(waiting)
            bench.scheduler.remove(leaver, now * 1000)
            del sent[leaver]
        while running and rng.random() < 0.5:
            bench.scheduler.release(running.pop(), rng.choice([None, 10**4, 10**6]), now * 1000)
        take(now)
        assert bench.scheduler.queued_rows() == sum(item.rows - rows for item, rows in sent.items())
    bench.workers.capacity = 10**6
    take(10**6)
    assert all(rows == item.rows for item, rows in sent.items())
    assert bench.scheduler.lane_count() == 0


def test_callers_take_turns_within_a_batch():
    bench = Bench(limit=4, timeout=0)
    for caller in "aaaaaaabbc":
        bench.add(1, caller=caller)
    assert ["".join(item.caller for item in batch.items) for batch in iter(bench.take, None)] == ["abca", "baaa", "aa"]


def test_an_in_order_queue_ignores_who_is_calling():
    bench = Bench(limit=4, timeout=0, in_order=True)
    for caller in "aaaaabbc":
        bench.add(1, caller=caller)
    assert ["".join(item.caller for item in batch.items) for batch in iter(bench.take, None)] == ["aaaa", "abbc"]


def test_a_caller_gains_no_turns_by_using_many_lanes():
    bench = Bench(timeout=0)
    for signature in "abcdef":
        bench.add(8, signature=signature, caller="many")
    bench.add(8, signature="z", caller="one")
    assert [bench.take().signature for _ in range(3)] == ["a", "z", "b"]


def test_room_in_a_lane_comes_back_as_batches_leave_or_items_are_removed():
    bench = Bench(max_enqueued_batches=2)
    bench.add(5), (second := bench.add(5))
    assert not bench.add(5) and bench.refusal is Refusal.FULL
    bench.scheduler.remove(second, 0)
    assert bench.add(5) and not bench.add(5)
    bench.take()
    assert bench.add(5)


def test_a_self_sizing_queue_that_cannot_split_keeps_items_whole():
    bench = Bench(limit=64, timeout=0, self_sizing=True, can_split=False)
    for rows in (3, 40, 2):
        bench.add(rows)
    assert sorted(size for sizes in bench.sizes() for size in sizes) == [2, 3, 40]


def measured(milliseconds_a_row, **settings):
    """A bench whose scheduler has seen batches of every size."""
    bench = Bench(timeout=0, **settings)
    for rows in [1, 2, 4, 8] * 4 + [1] * 3:
        bench.add(rows)
        bench.scheduler.release(bench.take(), rows * milliseconds_a_row * 10**6, 0)
    return bench


def test_a_batch_stops_growing_at_what_its_members_can_wait_for():
    bench = measured(10)
    bench.add(1, deadline=45_000)
    for _ in range(7):
        bench.add(1)
    departure = bench.take()
    assert (departure.sizes, departure.reason) == ([1, 1, 1], Reason.DEADLINE)


def test_what_cannot_finish_in_time_is_refused_or_dropped_unrun():
    bench = measured(10)
    assert not bench.add(1, deadline=5000) and bench.refusal is Refusal.TOO_LATE
    late, patient = bench.add(1, deadline=20_000), bench.add(1)
    assert bench.take(15_000).items == [patient]
    assert (bench.scheduler.pop_hopeless(), late.place, bench.scheduler.pop_hopeless()) == ([late], None, [])


def test_the_expected_wait_is_the_backlog_at_the_recent_pace():
    bench = measured(10, workers=2)
    bench.add(30)
    assert bench.scheduler.expected_wait(bench.queue) == 150 * 10**6


def test_low_priority_takes_the_last_worker_only_for_about_as_long_as_urgent_batches_do():
    bench = measured(10, workers=1)
    for _ in range(9):
        bench.add(1, low=True)
    short = bench.take()
    bench.scheduler.release(short, 10**7, 0)
    assert (short.sizes, bench.take(1_000_001).sizes) == ([1], [1] * 8)


def test_a_full_server_sheds_low_priority_first_and_then_from_the_heaviest_caller():
    bench = Bench()
    heavy = [bench.add(1, caller="heavy") for _ in range(10)]
    bench.add(1, caller="light")
    low = bench.add(1, caller="other", low=True)
    assert bench.scheduler.victim("heavy", low=False) is low
    assert bench.scheduler.victim("light", low=True) is None
    bench.scheduler.remove(low, 0)
    assert bench.scheduler.victim("light", low=False) is heavy[-1]
    assert bench.scheduler.victim("heavy", low=False) is None
