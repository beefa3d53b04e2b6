"""Self-sizing, deadlines and turns, on simulated costs. Times here are in milliseconds."""

import random
import statistics
from collections import Counter

import pytest

from tests.simulator import CURVES, MS, Simulation, skewed


def longest_batch(simulation):
    batches = [batch for began, batch in simulation.batches if began >= simulation.since]
    return max(simulation.curve([batch.longest] * batch.rows) for batch in batches)


def usual_size(simulation):
    return Counter(simulation.sizes()).most_common(1)[0][0]


@pytest.mark.parametrize("callers", [2, 16, 256])
@pytest.mark.parametrize(
    ("curve", "rivals"),
    [
        ("flat", [64]),
        ("linear", [8]),
        ("worse than linear", []),
        ("best at 8", [8]),
        ("cliff past 12", [12]),
        ("step past 1", [64]),
        ("longest row", [2, 4]),
        ("total length", [64]),
    ],
)
def test_the_default_is_close_to_the_best_fixed_size_and_to_no_batching(curve, rivals, callers):
    def rate(size, wait=0):
        seconds = 60 if curve in ("longest row", "total length") else 4  # Lengths make a short run a matter of luck.
        return Simulation(curve, size, lengths=skewed, wait=wait).closed_loop(callers).run(3).run(seconds).rate()

    ours = rate(None)
    assert ours >= 0.95 * rate(1)
    # A fixed size that waits for every caller is the hardest to match.
    assert all(ours >= 0.9 * rate(min(size, callers), wait=2 * (size >= callers)) for size in rivals)


@pytest.mark.parametrize(("curve", "best"), [("worse than linear", 1), ("best at 8", 8), ("flat", 64)])
def test_it_finds_the_best_size_and_stays_there(curve, best):
    simulation = Simulation(curve).closed_loop(256).run(4).run(6)
    assert simulation.sizes().count(best) > 0.9 * len(simulation.sizes())
    assert simulation.batches[-1][1].target_size == best


@pytest.mark.parametrize(
    ("before", "after", "best"),
    [("flat", "worse than linear", 1), ("worse than linear", "flat", 64), ("flat", "best at 8", 8)],
)
def test_it_follows_a_change_of_cost(before, after, best):
    simulation = Simulation(before).closed_loop(256).run(3)
    simulation.curve = CURVES[after]
    assert usual_size(simulation.run(10).run(3)) == best


@pytest.mark.parametrize("seed", range(5))
def test_a_change_that_makes_batches_very_slow_is_followed_within_a_few_of_them(seed):
    simulation = Simulation("affine", noise=0.1, seed=seed).closed_loop(256).run(3)
    simulation.curve = CURVES["best at 8"]  # A full batch now takes a second.
    assert simulation.run(5).run(3).rate() > 0.85 * 250


@pytest.mark.parametrize("seed", range(5))
def test_one_unlucky_measurement_does_not_hide_the_best_size(seed):
    simulation = Simulation("cliff past 12", lengths=skewed, noise=0.1, seed=seed).closed_loop(256)
    assert usual_size(simulation.run(3).run(3)) == 12


def test_no_size_is_doubled_before_it_has_been_measured():
    simulation = Simulation(lambda lengths: 20 if len(lengths) <= 8 else len(lengths) ** 2, noise=0).closed_loop(256)
    assert max(simulation.run(5).sizes()) == 16


def test_a_slower_machine_is_not_blamed_on_the_size_in_use():
    simulation = Simulation("best at 8").closed_loop(64).run(3)
    before = simulation.run(3).rate()
    simulation.curve = lambda lengths: 1.6 * CURVES["best at 8"](lengths)
    assert simulation.run(5).rate() > 0.95 * before / 1.6


@pytest.mark.parametrize("seed", range(4))
def test_the_backlog_from_a_stall_is_still_sorted_by_length(seed):
    def p99(size):
        simulation = Simulation("longest row", size, lengths=skewed, seed=seed).open_loop(45).run(10)
        simulation.curve = lambda lengths: 5 * CURVES["longest row"](lengths)
        simulation.run(1).curve = CURVES["longest row"]
        return simulation.run(10).p99()

    assert p99(None) < 1.5 * p99(1)


@pytest.mark.parametrize("after", ["flat", "worse than linear", "best at 8"])
def test_it_follows_a_change_of_cost_after_which_length_no_longer_matters(after):
    simulation = Simulation("longest row", lengths=skewed).closed_loop(256).run(5)
    simulation.curve = CURVES[after]
    assert simulation.run(20).run(5).rate() > 0.9 * Simulation(after).closed_loop(256).run(5).run(5).rate()


def test_it_follows_a_change_of_load():
    simulation = Simulation("flat").closed_loop(1).run(3)
    assert usual_size(simulation.closed_loop(255).run(0.5).run(1)) == 64


def costly_past_one(lengths):
    return 13 if len(lengths) == 1 else 30 + 0.7 * len(lengths)


@pytest.mark.parametrize("seed", range(10))
def test_a_larger_batch_is_tried_as_soon_as_it_can_be_though_pairs_have_been_slow(seed):
    simulation = Simulation("step past 1", noise=0.1, seed=seed).closed_loop(2).run(10)
    assert max(simulation.closed_loop(6).run(0.2).sizes()) >= 6


@pytest.mark.parametrize("seed", range(3))
def test_sizes_that_were_first_measured_during_a_stall_get_a_second_chance(seed):
    def stalled_at_first(lengths):
        return costly_past_one(lengths) * (4 if len(simulation.batches) < 4 else 1)

    simulation = Simulation(stalled_at_first, seed=seed).closed_loop(16)
    assert usual_size(simulation.run(4).run(1)) == 16


def test_a_size_that_suited_short_rows_does_not_get_its_second_chance_with_long_ones():
    simulation = Simulation("longest row", noise=0)
    for lengths in ([250] * 40, [4] * 200, [10, 30, 100, 250] * 4):
        for length in lengths:
            simulation.send(length=length)
        simulation.run(5)
    simulation.closed_loop(1, length=30).run(2)
    for length in [30, 250] * 12:
        simulation.send(length=length)
    assert longest_batch(simulation.run(3)) < 400


@pytest.mark.parametrize("seed", range(12))
def test_once_rows_are_sorted_no_batch_is_padded_to_more_than_twice_what_has_been_measured(seed):
    simulation = Simulation("longest row", lengths=skewed, noise=0.15, seed=seed).closed_loop(256).run(4)
    padded = [batch.rows * batch.longest for _, batch in simulation.batches]
    for index, (_, batch) in enumerate(simulation.batches[8:], 8):  # The first few show that length matters.
        assert batch.rows == 1 or padded[index] <= 2 * max(padded[:index])


def test_a_slow_first_call_at_each_size_is_not_held_against_it():
    simulation, seen = Simulation("flat"), set()
    simulation.cold = lambda rows: 0 if rows in seen else seen.add(rows) or 300
    assert usual_size(simulation.closed_loop(256).run(5).run(1)) == 64


@pytest.mark.parametrize("padded", [False, True], ids=["strings", "padded inputs"])
def test_rows_of_skewed_length_come_close_to_the_rate_of_sorting_them_all(padded):
    simulation = Simulation("longest row", lengths=skewed, padded=padded).closed_loop(64).run(3).run(10)
    answered = simulation.answered()
    lengths = sorted(request.length for request in answered)
    sorted_ms = sum(CURVES["longest row"](lengths[start : start + 16]) for start in range(0, len(lengths), 16))
    assert sorted_ms / 10_000 > 0.85
    assert max(request.ended - request.arrived for request in answered) < 2000 * MS  # No length starves.


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_does_not_take_rows_that_the_next_one_needs(seed):
    def cost(lengths):  # As on an accelerator, where a call is dear and padding is not free.
        return 25 + 0.02 * len(lengths) * max(lengths)

    simulation = Simulation(cost, lengths=skewed, noise=0, seed=seed).closed_loop(64).run(3).run(5)
    lengths = sorted(request.length for request in simulation.answered())
    sorted_ms = sum(cost(lengths[start : start + 24]) for start in range(0, len(lengths), 24))
    assert sorted_ms / 5000 > 0.75


@pytest.mark.parametrize(("ms_a_byte", "is_sorted"), [(0.01, True), (0.00002, False)])
def test_rows_are_sorted_only_if_that_saves_more_than_it_takes(ms_a_byte, is_sorted):
    simulation = Simulation(lambda lengths: 0.2 + ms_a_byte * len(lengths) * max(lengths), lengths=skewed, noise=0)
    simulation.cold = lambda rows: 0
    simulation.closed_loop(256).run(0.5)
    left = [item.arrived for _, batch in simulation.batches[-10:] for item in batch.items]
    assert (left != sorted(left)) == is_sorted


def test_very_long_rows_that_the_function_truncates_do_not_mislead_it():
    def lengths(rng):
        return rng.randrange(1000, 100_000) if rng.random() < 0.1 else skewed(rng)

    ours, off = (Simulation("longest row", size, lengths=lengths).closed_loop(64).run(5).run(10) for size in (None, 1))
    assert ours.rate() > 1.3 * off.rate()


def test_the_trip_to_a_worker_counts_as_part_of_a_batchs_cost():
    simulation = Simulation("linear", noise=0)
    simulation.hand_off = 1.5
    assert simulation.closed_loop(64).run(3).run(3).rate() > 0.95 * 200


def test_workers_share_the_callers():
    ours, even = (Simulation("affine", size, workers=4).closed_loop(64).run(2).run(2) for size in (None, 16))
    assert ours.rate() > 0.9 * even.rate()


@pytest.mark.parametrize(
    "load", [lambda s: s.closed_loop(1), lambda s: s.open_loop(20)], ids=["in a loop", "at random"]
)
def test_a_request_that_finds_the_worker_free_does_not_wait(load):
    simulation = load(Simulation("flat")).run(10)
    ended = 0
    for began, batch in simulation.batches:
        assert began == max(batch.items[0].arrived, ended)
        ended = batch.items[0].ended


@pytest.mark.parametrize(
    ("curve", "most"), [("flat", 0.5), ("longest row", 0.9), ("linear", 0.97), ("worse than linear", 1.005)]
)
def test_below_capacity_the_slowest_wait_no_longer_than_with_no_batching(curve, most):
    def simulation(size, seed=0):
        simulation = Simulation(curve, size, lengths=skewed, noise=0, seed=seed)
        simulation.hand_off, simulation.cold = 0.5, lambda rows: 0  # The trip is all that a linear curve can save.
        return simulation

    capacity = simulation(1).closed_loop(4).run(1).run(5).rate()

    def p99(size, seed):
        return simulation(size, seed).open_loop(0.8 * capacity).run(4).run(8).p99()

    assert statistics.median(p99(None, seed) / p99(1, seed) for seed in range(5)) <= most


@pytest.mark.parametrize(("gap", "sizes"), [(3.5, [2, 1]), (0, [3])], ids=["spread out", "in a rush"])
def test_with_time_to_spare_a_small_gain_is_taken_only_if_the_longest_wait_gets_no_longer(gap, sizes):
    simulation = Simulation(lambda lengths: 1 + 7 * len(lengths), noise=0)
    simulation.cold = lambda rows: 0
    assert usual_size(simulation.open_loop(200, seconds=4).run(2).run(2)) > 1
    simulation.run(10).send()
    for index in range(3):  # These wait while the first runs.
        simulation.after(0.5 + index * gap, simulation.send)
    assert simulation.run(1).sizes() == [1, *sizes]


@pytest.mark.parametrize(
    ("curve", "size"), [("flat", None), ("linear", None), ("affine", None), ("longest row", None), ("affine", 64)]
)
def test_at_twice_capacity_most_of_the_peak_is_answered_in_time(curve, size):
    peak = Simulation(curve, size, lengths=skewed).closed_loop(256).run(3).run(3).rate()
    simulation = Simulation(curve, size, lengths=skewed).open_loop(2 * peak, timeout=150).run(2).run(2)
    assert simulation.rate() > 0.8 * peak
    ran = [request for request in simulation.requests if (request.ended or 0) > simulation.since]
    assert len(simulation.answered()) > 0.9 * len(ran)  # Little is spent on answers that come too late.


def test_under_overload_short_rows_get_more_turns_but_long_ones_are_not_shut_out():
    peak = Simulation("longest row", lengths=skewed).closed_loop(256).run(3).run(5).rate()
    simulation = Simulation("longest row", lengths=skewed).open_loop(2 * peak, timeout=150).run(2).run(8)
    assert simulation.rate() > 1.25 * peak
    long = [request for request in simulation.requests if request.length > 80 and request.arrived > simulation.since]
    assert sum(not request.failed for request in long) > 0.1 * len(long)


@pytest.mark.parametrize("callers", [1, 16])
@pytest.mark.parametrize(("curve", "timeout"), [("flat", 200), ("affine", 400), ("best at 8", 200)])
def test_with_no_time_to_serve_every_padded_length_most_of_the_peak_is_still_answered(curve, timeout, callers):
    peak = Simulation(curve, lengths=skewed, padded=True).closed_loop(256).run(3).run(3).rate()
    simulation = Simulation(curve, lengths=skewed, padded=True).open_loop(2 * peak, callers=callers, timeout=timeout)
    assert simulation.run(3).run(3).rate() > 0.8 * peak


@pytest.mark.parametrize(("caller", "timeout"), [("another", 150), (0, 2000), (0, None)])
def test_a_rare_length_is_not_passed_over_if_it_is_another_callers_or_has_time_to_wait(caller, timeout):
    simulation = Simulation("flat", lengths=skewed, padded=True, noise=0).open_loop(1500, timeout=150).run(3)
    rare = simulation.send(caller, length=5000, timeout=timeout)
    simulation.run(0.3)
    assert rare.ended and not rare.failed


@pytest.mark.parametrize("callers", [1, 8, 64])
@pytest.mark.parametrize(
    ("curve", "size", "mixed"),
    [("linear", 1, False), ("worse than linear", None, False), ("best at 8", None, True), ("longest row", None, True)],
)
def test_under_overload_requests_that_take_several_batches_are_finished_or_not_begun(curve, size, mixed, callers):
    peak = Simulation(curve, size, lengths=skewed).closed_loop(16, rows=8, mixed=mixed).run(3).run(5).rate()
    simulation = Simulation(curve, size, lengths=skewed)
    simulation.open_loop(2 * peak / 8, callers=callers, rows=8, mixed=mixed, timeout=800)
    assert simulation.run(4).run(5).rate() > 0.8 * peak


def test_at_twice_capacity_requests_of_a_few_rows_that_each_need_companions_keep_most_of_the_peak():
    def costly(lengths):
        return 1.5 * CURVES["longest row"](lengths) + 0.25 * len(lengths) * min(max(lengths), 256) + 12

    ask = {"rows": 4, "mixed": True}
    peak = Simulation(costly, lengths=skewed).closed_loop(64, **ask).run(10).run(60).rate()
    simulation = Simulation(costly, lengths=skewed).open_loop(2 * peak / 4, timeout=600, **ask)
    assert simulation.run(10).run(90).rate() > 0.92 * peak


def test_a_burst_that_just_fits_its_timeouts_is_answered_though_another_caller_keeps_running_out_of_time():
    simulation = Simulation("linear", 1, noise=0)
    simulation.cold = lambda rows: 0
    simulation.open_loop(40, seconds=2, rows=8, timeout=100).run(2)
    assert any(request.failed and request.has_begun for request in simulation.requests)
    burst = [simulation.send("patient", rows=8, timeout=2300) for _ in range(50)]
    simulation.run(3)
    assert not any(request.failed for request in burst)


@pytest.mark.parametrize("seed", range(3))
def test_a_caller_who_floods_and_runs_out_of_time_gets_no_other_refused_who_has_the_same_timeout(seed):
    simulation = Simulation("linear", 1, noise=0, seed=seed)
    simulation.cold = lambda rows: 0
    simulation.open_loop(60, rows=8, timeout=1000).run(3)
    assert any(request.failed and request.has_begun for request in simulation.requests)
    others = []
    for _ in range(5):
        others.append(simulation.send("another", rows=90, timeout=1000))  # In turns, it takes 0.92 of that.
        simulation.run(1)
    assert not any(request.failed for request in others)


def test_a_request_of_a_few_batches_keeps_its_turn_when_taking_turns_would_make_it_late():
    simulation = Simulation("linear", 1, noise=0)
    for caller in range(30):
        simulation.closed_loop(1, caller=caller)
    hurried = simulation.run(2).send("hurried", rows=8, timeout=400)
    simulation.run(1)
    assert not hurried.failed


def test_a_caller_in_a_hurry_gets_small_batches_among_patient_ones():
    simulation = Simulation(lambda lengths: 5 + len(lengths), noise=0).closed_loop(256, caller="bulk").run(3)
    hurried = simulation.send("hurried", timeout=100)
    simulation.run(1)
    assert hurried.ended <= hurried.deadline


def test_a_hopeless_request_is_refused_but_an_op_that_has_sped_up_is_not_locked_out():
    simulation = Simulation(lambda lengths: 200).open_loop(2, seconds=5).run(5).run(0.3)
    assert simulation.send(timeout=100).refused
    simulation.curve = lambda lengths: 10
    assert simulation.open_loop(20, timeout=100).run(3).run(3).rate() > 15
    assert not any(request.refused for request in simulation.requests if request.arrived > simulation.since)


def test_one_slow_batch_gets_nobody_refused():
    simulation = Simulation(lambda lengths: 10, noise=0).closed_loop(1, timeout=100).run(1)
    simulation.cold = lambda rows: setattr(simulation, "cold", lambda rows: 0) or 3000
    assert not any(request.refused for request in simulation.run(5).requests)


@pytest.mark.parametrize("size", [None, 64])
@pytest.mark.parametrize(
    "flood",
    [{"count": 10_000}, {"count": 1, "rows": 10_000}, {"count": 3000, "padded": True}],
    ids=["many calls", "one huge call", "many lanes"],
)
def test_a_flood_is_answered_and_holds_a_second_caller_up_for_three_batches_at_most(flood, size):
    simulation = Simulation(lambda lengths: 50, size, lengths=skewed, padded="padded" in flood, noise=0)
    simulation.cold = lambda rows: 0
    flooding = [simulation.send("flood", flood.get("rows", 1)) for _ in range(flood["count"])]
    simulation.closed_loop(1, caller="modest").run(12)
    assert all(request.ended for request in flooding)
    modest = [request for request in simulation.answered() if request.caller == "modest"]
    assert len(modest) > 50
    assert max(request.ended - request.arrived for request in modest) < 3 * 50 * MS


def test_a_large_request_is_cut_to_the_best_size():
    simulation = Simulation("best at 8").closed_loop(16).run(3)
    large = simulation.send(rows=100)
    assert max(batch.rows for _, batch in simulation.run(2).batches if large in batch.items) <= 16
    assert large.ended


@pytest.mark.parametrize("seed", range(5))
def test_costs_that_make_no_sense_stall_nothing(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        lambda lengths: rng.choice([0, 0.001, 1, 300]), lengths=lambda rng: rng.choice([0, 1, 50, 10**9]), workers=2
    )
    requests = [simulation.send(rng.randrange(3), rng.choice([1, 1, 5, 100])) for _ in range(50)]
    simulation.run(1000)
    assert all(request.ended for request in requests)


def test_rows_far_longer_than_any_seen_are_not_refused_on_a_guess():
    def cost(lengths):
        return 16 + 0.25 * len(lengths) ** 2 + 0.1 * sum(min(length, 256) for length in lengths)

    simulation = Simulation(cost, lengths=lambda rng: rng.randint(20, 60), noise=0).closed_loop(64).run(5)
    simulation.lengths = lambda rng: rng.randint(10_000, 100_000)
    documents = simulation.send("other", rows=8, mixed=True, timeout=3000)
    simulation.lengths = lambda rng: rng.randint(20, 60)
    simulation.run(3)
    assert documents.ended and not documents.failed


@pytest.mark.parametrize(("shapes", "pauses"), [(1, True), (25, False)])
def test_there_is_a_pause_only_for_callers_who_are_likely_to_fit_the_batch(shapes, pauses):
    def lengths(rng):
        return 2 ** rng.randrange(shapes)

    simulation = Simulation(lambda lengths: 50 + len(lengths), lengths=lengths, padded=True, noise=0)
    simulation.closed_loop(2, turnaround=4).run(10).run(10)
    busy_ms = sum(50 + size for size in simulation.sizes())
    assert (busy_ms < 0.98 * 10_000) == pauses


@pytest.mark.parametrize("callers", [4, 16])
def test_callers_who_come_back_late_only_while_the_model_has_their_cores_come_to_share_a_batch(callers):
    simulation = Simulation("flat")

    def call():
        simulation.send(then=lambda: simulation.after(0.2, come_back))

    def come_back():
        simulation.after(12 if simulation.queue.running_rows else 1, call)

    for caller in range(callers):
        simulation.after(caller, call)
    sizes = simulation.run(2).run(4).sizes()
    assert sizes.count(callers) > 0.8 * len(sizes)


def test_rows_of_other_padded_lengths_do_not_count_against_a_pause():
    def cost(lengths):
        return 80 + sum(lengths)

    def short(rng):
        return max(round(rng.lognormvariate(2.1, 0.97)), 1)

    simulation = Simulation(cost, lengths=short, padded=True).closed_loop(16).run(20).run(20)
    pairs = zip(simulation.batches[-100:], simulation.batches[-99:])
    assert sum(began > before.items[0].ended for (_, before), (began, _) in pairs) > 30


def test_a_pause_for_a_caller_who_has_left_is_short():
    simulation = Simulation(lambda lengths: 100, noise=0).closed_loop(1, turnaround=2).run(5)
    simulation.send = lambda **request: None  # The caller goes for good once it is answered.
    last = Simulation.send(simulation)
    simulation.run(1)
    (_, before), (began, _) = simulation.batches[-2:]
    assert last.ended and 0 < began - before.items[0].ended < 8 * MS


@pytest.mark.parametrize("callers", [1, 64])
@pytest.mark.parametrize(("curve", "size"), [("linear", None), ("worse than linear", None), ("linear", 1)])
def test_at_three_times_capacity_with_short_timeouts_requests_of_several_batches_are_finished(curve, size, callers):
    peak = Simulation(curve, size).closed_loop(16, rows=8).run(3).run(3).rate()
    simulation = Simulation(curve, size).open_loop(3 * peak / 8, callers=callers, rows=8, timeout=250)
    assert simulation.run(5).run(5).rate() > 0.8 * peak
