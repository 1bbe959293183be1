"""The steady window, on models of pipelines whose true rate is known."""

import math
import multiprocessing
import time
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_s3throughput.meter.read_ahead import Prefetch, PrefetchObserver, Service
from pytest_s3throughput.meter.timeline import MAX_ROWS, Timeline
from pytest_s3throughput.meter.window import find_window

from ..support.pipelines import Pipeline, Run

BATCH = 10
HAND_OVER = 0.001


def simulate(
    workers,
    prefetch,
    batches,
    loader_rate,
    step_rate,
    late_start=0.0,
    first_step=0.0,
    late=(0,),
    is_map_style=True,
):
    """Batch n goes to worker n % workers, once batch n - workers * prefetch is delivered."""
    cost = BATCH * workers / loader_rate
    depth = workers * prefetch
    free = [late_start * (worker in late) for worker in range(workers)]
    done = []

    def dispatch(now):
        if len(done) < batches:
            worker = len(done) % workers
            free[worker] = max(free[worker], now) + cost
            done.append(free[worker])

    for _ in range(depth):
        dispatch(0)
    line = Timeline(0.0)
    now = 0.0
    for number in range(batches):
        arrived = max(now, done[number]) + HAND_OVER
        dispatch(arrived)
        line.add(now, arrived, BATCH, backlog=sum(end > arrived for end in done[number:]))
        now = arrived + BATCH / step_rate + first_step * (number == 0)
        line.end(now)
    arrivals = sorted(done[:workers])
    return find_window(line, Prefetch(workers, depth, True, is_map_style, first_arrivals=arrivals))


def test_the_prefetch_trap_is_not_fallen_into():
    window = simulate(16, 2, 64, loader_rate=290, step_rate=1e9, late_start=5)
    assert window.steady and window.rate == pytest.approx(290, rel=0.001)


def test_a_run_of_prefetched_batches_is_too_short_and_says_what_it_needs():
    short = simulate(16, 2, 32, loader_rate=290, step_rate=1e9, late_start=5)
    assert not short.steady and short.rate < 290
    assert simulate(16, 2, short.samples_needed // BATCH, 290, 1e9, late_start=5).steady


@pytest.mark.parametrize("is_map_style", [True, False])
@pytest.mark.parametrize("worker", [0, 3, 5])
def test_one_late_worker_is_start_up(worker, is_map_style):
    window = simulate(6, 2, 288, 480, 1e9, late_start=2, late=[worker], is_map_style=is_map_style)
    assert window.steady and window.rate == pytest.approx(480, rel=0.01)
    # The first worker's lateness shows as the time to the first batch.
    assert [finding.code for finding in window.findings] == (["stall"] if worker else [])


@pytest.mark.parametrize("late", [range(6), range(5), range(1, 6), [0, 3]])
def test_several_late_workers_may_have_been_downloading(late):
    window = simulate(6, 2, 288, 480, 1e9, late_start=2, late=late, is_map_style=False)
    assert not window.steady and window.rate < 360


def test_each_workers_first_batch_is_timed_when_it_comes():
    from torch.utils.data import DataLoader

    others_came = multiprocessing.Event()

    def clock():
        others_came.set()
        return time.monotonic()

    def start(worker):
        assert worker or others_came.wait(30)

    loader = DataLoader(range(8), None, num_workers=2, worker_init_fn=start)
    iterator = iter(loader)
    observer = PrefetchObserver()
    observer.follow(iterator, clock)
    assert next(iterator) == 0
    prefetch, _ = observer.observe(iterator, None, None, 0)
    assert len(prefetch.first_arrivals) == 2
    assert list(iterator) == list(range(1, 8)) and len(prefetch.first_arrivals) == 2


pipelines = {
    "workers": st.sampled_from([1, 2, 4, 8, 16, 32]),
    "prefetch": st.sampled_from([1, 2, 4, 8]),
    "step_rate": st.sampled_from([20, 70, 110, 130, 200, 1000, 1e6]),
    "late_start": st.sampled_from([0, 3, 50]),
    "first_step": st.sampled_from([0, 3, 50]),
}


@settings(max_examples=400)
@given(waves=st.integers(1, 14), **pipelines)
def test_no_run_is_overstated(waves, workers, prefetch, step_rate, late_start, first_step):
    batches = waves * max(workers, 4)
    window = simulate(workers, prefetch, batches, 100, step_rate, late_start, first_step)
    assert window.rate <= 1.03 * min(100, step_rate)


@settings(max_examples=30)
@given(**pipelines)
def test_a_long_run_is_right(workers, prefetch, step_rate, late_start, first_step):
    window = simulate(
        workers, prefetch, workers * 20 * (prefetch + 1), 100, step_rate, late_start, first_step
    )
    assert window.steady and window.rate == pytest.approx(min(100, step_rate), rel=0.03)


@st.composite
def shard_pipelines(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    pipeline = Pipeline(
        workers=one_of(0, 1, 2, 4, 8),
        prefetch=one_of(1, 2, 4),
        shards=draw(st.integers(1, 8)),
        size=one_of(3, 5, 10, 20),
        latency=one_of(0, 0.03, 0.3),
        transfer=one_of(0, 0.002, 0.02, 0.1),
        decode=one_of(0, 0.003, 0.03, 0.1),
        step=one_of(0, 0.01, 0.04, 0.1),
        ahead=one_of(0, 1, 3, math.inf),
        streams=draw(st.booleans()),
        start_up=one_of(0, 0.1, 3),
        first_step=one_of(0, 2),
        is_wrapped=draw(st.booleans()),
        sees_store=draw(st.booleans()),
    )
    # Only the store can show that a map-style dataset holds a shard.
    may_be_map_style = pipeline.sees_store and not (pipeline.ahead or pipeline.streams)
    return replace(pipeline, is_map_style=may_be_map_style and draw(st.booleans()))


@settings(max_examples=400)
@given(shard_pipelines())
@example(  # the window opens just after a shard does
    Pipeline(
        workers=0,
        prefetch=1,
        shards=3,
        size=20,
        latency=0.03,
        transfer=0.02,
        decode=0,
        step=0,
        streams=True,
        start_up=0,
        first_step=2,
        is_wrapped=True,
    )
)
@example(  # or in the middle of one
    Pipeline(
        shards=4,
        size=20,
        transfer=0.02,
        decode=0.003,
        ahead=1,
        streams=True,
        first_step=2,
        is_wrapped=True,
    )
)
def test_no_rate_is_above_the_truth_and_no_steady_one_far_below(pipeline):
    window = pipeline.measure()
    (lowest, truth) = pipeline.truth()
    assert window.rate <= 1.03 * truth
    assert not window.steady or window.rate >= 0.95 * lowest


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(shards=1, decode=0.01, sees_store=False),
        Pipeline(workers=8, shards=1, step=0.1),
        Pipeline(workers=8, shards=1, step=0.1, is_map_style=True),
        Pipeline(workers=2, shards=4, ahead=math.inf, first_step=9, step=0.01, is_wrapped=True),
    ],
    ids=["one-shard", "one-shard-each", "behind-an-index", "all-during-the-first-step"],
)
def test_work_before_the_window_gives_the_whole_epochs_rate(pipeline):
    window = pipeline.measure()
    assert (window.steady, window.start) == (False, 0)
    assert window.rate <= 1.001 * pipeline.truth()[1]


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(workers=2, shards=6, step=0.01, sees_store=False),
        Pipeline(workers=2, shards=6, step=0.01, start_up=5),
        Pipeline(workers=4, shards=20, size=1, transfer=0.002, step=0.1, start_up=5, first_step=5),
        Pipeline(shards=40, size=1, start_up=5, is_wrapped=True),
        Pipeline(workers=2, shards=1, size=60, streams=True, start_up=5),
    ],
    ids=["cycles", "cycles-after-start-up", "objects-fed", "objects-starved", "one-stream"],
)
def test_with_evidence_start_up_stays_out_of_the_rate(pipeline):
    window = pipeline.measure()
    assert window.steady and window.rate == pytest.approx(pipeline.truth()[1], rel=0.03)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hidden_queue_that_filled_in_a_slow_first_step_gains_nothing(workers):
    short = Pipeline(
        workers=workers,
        shards=8,
        size=1,
        latency=0,
        transfer=0.0002,
        decode=0.005,
        step=0.002,
        first_step=2,
        is_wrapped=True,
    )
    truth = workers * BATCH / (short.transfer + short.decode)
    assert not short.measure().steady
    longer = replace(short, shards=120).measure()
    assert longer.steady and longer.rate == pytest.approx(truth, rel=0.03)


READS_AHEAD = Pipeline(shards=3, ahead=1, step=0.03, is_wrapped=True)


@pytest.mark.parametrize(
    "pipeline",
    [
        READS_AHEAD,
        replace(READS_AHEAD, step=0.1),
        replace(READS_AHEAD, ahead=0),
        replace(READS_AHEAD, shards=12, step=0.1, first_step=2),
        Pipeline(workers=8, shards=2, transfer=0.01, step=0.01, start_up=3),
    ],
    ids=["store", "step", "in-turn", "slow-first-step", "two-shards-a-worker"],
)
def test_two_rounds_of_requests_give_the_slower_stages_rate(pipeline):
    window = pipeline.measure()
    assert window.steady and not window.findings
    assert window.rate == pytest.approx(pipeline.truth()[1], rel=0.03)


@pytest.mark.parametrize("seconds", [0.1, 0.2, 0.35])
@pytest.mark.parametrize("shards", [4, 8])
def test_one_hiccup_gives_no_steady_rate_below_that_of_its_whole_epoch(shards, seconds):
    calm = Pipeline(workers=2, shards=shards, transfer=0.016, step=0.0107)
    (_, truth) = calm.truth()
    length = 2 * shards * calm.size * BATCH / truth
    for twentieths in range(1, 20):
        window = replace(calm, hiccup=(length * twentieths / 20, seconds)).measure()
        assert window.rate <= 1.03 * truth
        assert not window.steady or window.rate >= truth * min(0.95, length / (length + seconds))


def test_a_footer_that_is_read_before_each_shard_is_no_hiccup():
    line = Timeline(0.0)
    points = [(0.0, 0, 0)]
    for shard in range(3):
        began = 1.4 * shard
        done = 1000 * shard
        points += [(began + 0.01, done + 1, done), (began + 0.03, done + 1, done + 1)]
        points += [(began + 0.25, done + 1000, done + 1)]
        points += [
            (began + 0.3 + 0.05 * part, done + 1000, done + 100 * part) for part in range(1, 11)
        ]
        for number in range(10):
            line.add(line.ended, began + 0.8 + 0.06 * number, BATCH)
            line.end(began + 0.86 + 0.06 * number)
    window = find_window(line, Prefetch(), Service(*zip(*points, strict=True)))
    assert window.steady and window.rate == pytest.approx(10 * BATCH / 1.4, rel=0.03)


def test_the_stages_hide_no_stall_after_the_last_batch():
    line, served = Run(READS_AHEAD).finish()
    line.add_last_wait(3)
    window = find_window(line, Prefetch(), served)
    assert not window.steady and window.findings[0].code == "stall"


def test_the_bytes_of_an_epoch_that_was_cut_short_give_no_rate():
    line, served = Run(READS_AHEAD).finish()
    assert not find_window(line, Prefetch(), served, is_complete=False).steady


@pytest.mark.parametrize("shards", [4, 16, 64, 200])
@pytest.mark.parametrize("streams", [False, True])
def test_looking_up_every_shard_first_counts_against_the_rate(shards, streams):
    pipeline = Pipeline(shards=shards, step=0.03, start_up=0.1 * shards, is_wrapped=True)
    line, served = Run(replace(pipeline, streams=streams)).finish()
    heads = [(0.05 * number, 0, 0) for number in range(2 * shards)]
    points = sorted([*heads, *zip(served.times, served.asked, served.sent, strict=True)])
    window = find_window(line, Prefetch(), Service(*zip(*points, strict=True)))
    assert window.steady and window.rate == pytest.approx(line.samples / line.seconds, rel=0.03)


def test_a_shuffle_buffer_that_drains_at_the_end_gains_nothing():
    line = Timeline(0.0)
    for number in range(100):
        arrived = 0.1 * min(number + 4, 100) + 0.001 * max(0, number - 96)
        line.add(line.ended, arrived, BATCH)
        line.end(arrived)
    totals = range(101)
    window = find_window(line, Prefetch(), Service([0.1 * n for n in totals], totals, totals))
    assert window.steady and window.rate == pytest.approx(100, rel=0.005)


def filling_a_cache(shards):
    """Like LitData, it fetches 16 shards at once, twice, and then one at a time."""
    points = [(0.0, 0, 0), (1.0, 16, 0), (3.6, 16, 16), (3.6, 32, 16), (6.2, 32, 32)]
    for shard in range(32, shards):
        done = points[-1][0]
        points += [(done + 0.04, shard + 1, shard), (done + 0.2, shard + 1, shard + 1)]
    served = Service(*zip(*points, strict=True), downloads=shards)
    line = Timeline(0.0)
    for number in range(10 * shards):
        arrived = max(line.ended, served.time_sent((number // 10 + 1) / shards))
        line.add(line.ended, arrived, BATCH)
        line.end(arrived + 0.012)
    return find_window(line, Prefetch(), served)


@pytest.mark.parametrize("shards", range(32, 129, 4))
def test_the_burst_that_fills_a_cache_is_no_steady_rate(shards):
    window = filling_a_cache(shards)
    assert not window.steady or window.rate == pytest.approx(10 * BATCH / 0.2, rel=0.03)


@pytest.mark.parametrize("shards", [128, 192])
def test_a_loop_that_has_caught_up_with_the_store_goes_at_its_pace(shards):
    window = filling_a_cache(shards)
    assert window.steady and window.rate == pytest.approx(10 * BATCH / 0.2, rel=0.03)


def in_groups(step_while_fed):
    """Like Ray Data, it hands 40 shards over at a time, and its first two groups come late."""
    shards = 256
    points = [(5.0 + 0.16 * shard, min(shard + 30, shards), shard) for shard in range(shards + 1)]
    served = Service(*zip((0.0, 0, 0), *points, strict=True))
    line = Timeline(0.0)
    for number in range(10 * shards):
        group = number // 400
        needed = min(40 * group + (88 if group == 0 else 124), shards)
        arrived = max(line.ended, served.time_sent(needed / shards))
        line.add(line.ended, arrived, BATCH)
        line.end(arrived + (step_while_fed if arrived < served.time_sent(1) else 0.01))
    return find_window(line, Prefetch(), served)


def test_a_long_first_cycle_does_not_hide_the_pace_of_the_store():
    window = in_groups(step_while_fed=0.01)
    assert window.steady and not window.findings
    assert window.rate == pytest.approx(BATCH / 0.016, rel=0.03)


@pytest.mark.parametrize("step", [0.017, 0.02, 0.03])
def test_a_loop_that_downloads_slow_down_is_not_given_the_pace_of_the_store(step):
    window = in_groups(step_while_fed=step)
    assert window.rate < 0.97 * BATCH / 0.016
    assert not window.steady or window.rate <= 1.03 * BATCH / step


def test_a_stall_in_the_middle_is_no_cycle():
    line = Timeline(0.0)
    points = [(0.0, 0, 0)]
    for number in range(40):
        arrived = line.ended + 0.05 + (number == 20)
        points += [(line.ended, number + 1, number), (arrived, number + 1, number + 1)]
        line.add(line.ended, arrived, BATCH)
        line.end(arrived)
    window = find_window(line, Prefetch(), Service(*zip(*points, strict=True)))
    assert not window.steady and window.findings[0].code == "stall"


def test_a_stall_at_each_edge_shows_but_three_shards_are_none():
    def findings(waits):
        line = Timeline(0.0)
        now = 0.0
        for wait in waits:
            line.add(now, now + wait, BATCH)
            now += wait
        line.end(now)
        return [finding.message for finding in find_window(line, Prefetch()).findings]

    (both,) = findings([0.01, 1.5, *[0.01] * 97, 1.2])
    assert "for batch 2 of 100, and 1.2 s for batch 100 of 100" in both
    assert not findings([1, *[0.01] * 30] * 3)


@pytest.mark.parametrize(
    ("wave", "core_wait", "steady"), [(0.04, 0, 1), (0.04, 0.4, 0), (0.4, 0.4, 1)]
)
def test_a_brief_window_is_not_trusted_while_the_loop_lacks_a_core(wave, core_wait, steady):
    line = Timeline(0.0)
    for number in range(10):
        line.add(wave * ((number + 1) // 2), wave * (number // 2 + 1), BATCH)
    line.end(5 * wave)
    window = find_window(line, Prefetch(2, 4, is_bounded=True), core_wait=core_wait)
    assert window.steady == steady


def test_a_million_batches_take_bounded_memory_and_keep_their_percentiles():
    line = Timeline(0.0)
    for number in range(1_000_000):
        line.add(number - (0.5 if number % 50 == 1 else 0.01), number, BATCH)
    line.end(1e6)
    assert len(line.arrived) <= MAX_ROWS
    assert find_window(line, Prefetch()).rate == pytest.approx(BATCH)
    assert (line.wait_at(0.5), line.wait_at(0.99)) == pytest.approx((0.01, 0.5), rel=0.02)
