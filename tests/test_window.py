"""The steady window, on a model of DataLoader whose true rate is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_s3throughput.meter.prefetch import Prefetch
from pytest_s3throughput.meter.timeline import MAX_ROWS, Timeline
from pytest_s3throughput.meter.window import find_window

BATCH = 10
HAND_OVER = 0.001


def simulate(workers, prefetch, batches, loader_rate, step_rate, late_start=0.0, first_step=0.0):
    """Batch n goes to worker n % workers, once batch n - workers * prefetch is delivered."""
    cost, depth = BATCH * workers / loader_rate, workers * prefetch
    free, done = [late_start] + [0.0] * (workers - 1), []

    def dispatch(now):
        if len(done) < batches:
            worker = len(done) % workers
            free[worker] = max(free[worker], now) + cost
            done.append(free[worker])

    for _ in range(depth):
        dispatch(0)
    line, now = Timeline(0.0), 0.0
    for number in range(batches):
        arrived = max(now, done[number]) + HAND_OVER
        dispatch(arrived)
        line.add(now, arrived, BATCH, backlog=sum(end > arrived for end in done[number:]))
        now = arrived + BATCH / step_rate + first_step * (number == 0)
        line.end(now)
    return find_window(line, Prefetch(workers, depth, has_backlog=True))


def test_the_prefetch_trap_is_not_fallen_into():
    window = simulate(16, 2, 64, loader_rate=290, step_rate=1e9, late_start=5)
    assert window.steady and window.rate == pytest.approx(290, rel=0.001)


def test_a_run_of_prefetched_batches_is_too_short_and_says_what_it_needs():
    short = simulate(16, 2, 32, loader_rate=290, step_rate=1e9, late_start=5)
    assert not short.steady and short.rate < 290
    assert simulate(16, 2, short.samples_needed // BATCH, 290, 1e9, late_start=5).steady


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


def test_a_million_batches_take_bounded_memory_and_keep_their_percentiles():
    line = Timeline(0.0)
    for number in range(1_000_000):
        line.add(number - (0.5 if number % 50 == 1 else 0.01), number, BATCH)
    line.end(1e6)
    assert len(line.arrived) <= MAX_ROWS
    assert find_window(line, Prefetch()).rate == pytest.approx(BATCH)
    assert (line.wait_at(0.5), line.wait_at(0.99)) == pytest.approx((0.01, 0.5), rel=0.02)
