"""A count that no fact confirms: its warning, thresholds and the gate, and what confirms it."""

import numpy as np
import pytest

from pytest_s3throughput.gate.outcome import failures
from pytest_s3throughput.results.errors import AuditError, SettingError
from pytest_s3throughput.trainers.base import EmulatedTrainer

from ..support.rig import Clock

PAIR = [np.arange(8 * 32).reshape(8, 32)] * 2
"""Inputs and labels of 8 samples, or 2 samples."""
TIME_MAJOR = np.zeros((200, 4, 16), "float32")


def paced(clock, batches, seconds=0.1):
    def loader():
        for batch in batches:
            clock.sleep(seconds)
            yield batch

    return loader


def run(rig, batch, batches, rate=None, thresholds=None, **options):
    clock = Clock()
    trainer = rate and EmulatedTrainer(rate, clock=clock, sleep=clock.sleep)
    meter = rig.meter(clock=clock, thresholds=thresholds or {})
    return meter.run(paced(clock, [batch] * batches), trainer, **options)


def test_a_warning_says_what_was_counted(rig):
    result = run(rig, TIME_MAJOR, 24)
    assert result.unconfirmed_count == "axis 0 of float32[200, 4, 16]"
    assert (result.fewest_samples, result.most_samples) == (None, None)
    (warning,) = result.warnings
    assert result.unconfirmed_count in warning
    assert "count=lambda batch: batch.shape[0]" in warning

    told = run(rig, TIME_MAJOR, 24, count=lambda batch: batch.shape[1])
    assert (told.fewest_samples, told.most_samples) == (96, 96)
    assert (told.unconfirmed_count, told.warnings) == (None, [])


def test_a_threshold_in_samples_fails_with_the_count_to_paste(rig):
    floor = {"min_samples_per_second": 10}
    (failure,) = failures(run(rig, TIME_MAJOR, 24, thresholds=floor))
    assert "axis 0 of float32[200, 4, 16]" in failure
    assert "count=lambda batch: batch.shape[0]" in failure
    assert not failures(run(rig, TIME_MAJOR, 24, thresholds=floor, count=4))


def test_other_thresholds_fail_only_if_the_accelerator_slept_by_the_count(rig):
    ceiling = {"max_data_wait": 1.0}
    assert not failures(run(rig, TIME_MAJOR, 24, thresholds=ceiling))
    (failure,) = failures(run(rig, TIME_MAJOR, 24, rate=40, thresholds=ceiling))
    assert "count=" in failure


def verdict(rig, before, after, slowdown=1.0, **options):
    """Compare two loaders of 192 samples, which take equally long but for `slowdown`."""
    clock = Clock()
    loaders = [
        paced(clock, batches, seconds / len(batches))
        for batches, seconds in ((before, 4.8), (after, 4.8 * slowdown))
    ]
    return rig.meter(clock=clock).compare(*loaders, **options).verdict


LAYOUTS = {
    "the same": [TIME_MAJOR] * 48,
    "batch-major": [np.zeros((4, 200, 16), "float32")] * 48,
    "larger batches": [np.zeros((200, 8, 16), "float32")] * 24,
    "labelled": [(np.zeros((4, 200, 16), "float32"), np.arange(4))] * 48,
    "micro-batches": [[np.zeros((2, 200, 16), "float32")] * 4] * 24,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_a_new_layout_raises_no_alarm_and_hides_no_loss(rig, layout):
    for before, after in [("the same", layout), (layout, "the same")]:
        assert verdict(rig, LAYOUTS[before], LAYOUTS[after]) == "unchanged"
        assert verdict(rig, LAYOUTS[before], LAYOUTS[after], slowdown=1.5) == "regressed"


def test_bounded_runs_are_compared_only_in_the_same_layout(rig):
    same = LAYOUTS["the same"]
    assert verdict(rig, same, same, batches=20) == "unchanged"
    assert verdict(rig, same, same, slowdown=1.5, batches=20) == "regressed"
    assert verdict(rig, same, LAYOUTS["larger batches"], batches=20) == "incomparable"


@pytest.mark.parametrize(("batch", "count"), [(PAIR, 2), (PAIR, 8), ([np.arange(8)] * 2, 8)])
def test_a_count_that_the_audit_confirms_gives_the_figures_of_the_right_one(rig, batch, count):
    told = run(rig, batch, 24, rate=40, count=count)
    audited = run(rig, batch, 24, rate=40, expect=24 * count)
    for name in "samples fewest_samples most_samples samples_per_second data_wait".split():
        assert getattr(audited, name) == pytest.approx(getattr(told, name))
    assert audited.gpu_utilization == pytest.approx(told.gpu_utilization)
    assert (audited.settings, audited.warnings) == (told.settings, [])


def test_keys_and_the_datasets_length_confirm_a_count(rig):
    batches = [[np.arange(n, n + 8)] * 2 for n in range(0, 48, 8)]
    assert rig.meter().run(batches).unconfirmed_count
    assert rig.meter().run(batches, key=0).fewest_samples == 48
    rig.dataset()
    assert rig.meter().run(batches, cache="warm").fewest_samples == 48


def test_keys_that_the_batch_cannot_hold_are_refused(rig):
    with pytest.raises(SettingError, match="key= gave 2 keys"):
        rig.meter().run([{"x": np.zeros((8, 5)), "y": np.zeros(8)}], key=list)
    with pytest.raises(SettingError, match="key= gave 8 keys for a batch of 4"):
        rig.meter().run([range(8)], key=list, count=4)


def test_the_audit_finds_the_samples_beside_a_time_axis_that_varies(rig):
    batches = [np.zeros((20 + number, 4)) for number in range(12)]
    result = rig.meter().run(batches, expect=48)
    assert (result.samples, result.unconfirmed_count) == (48, None)


def test_a_width_that_adds_up_hides_no_loss(rig):
    with pytest.raises(AuditError, match="24 of 48"):
        rig.meter().run([np.zeros((4, 8))] * 6, expect=48)


@pytest.mark.parametrize("batch", [PAIR, np.zeros((128, 8)), np.zeros((1, 8, 5))])
def test_what_may_be_a_miscount_is_never_told_to_expect_it(rig, batch):
    rig.dataset()
    with pytest.raises(AuditError, match=r"miscounted.*count=") as raised:
        run(rig, batch, 5)
    assert "expect=" not in str(raised.value)
    with pytest.raises(AuditError, match="expect=20"):
        run(rig, batch, 5, count=4)


@pytest.mark.parametrize(
    "dataset", [{}, {"shard_size": 50_000}, {"kind": "tokens", "sequence_length": 16}]
)
def test_the_built_in_loaders_count_needs_no_audit(rig, dataset):
    data = rig.dataset(**dataset)
    for size in (1, 3):
        for decode in ({}, {"decode": False}):
            result = rig.meter().run(data.loader(size, num_workers=0, **decode), batches=4)
            assert (result.samples, result.unconfirmed_count) == (4 * size, None)
