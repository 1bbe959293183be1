"""Batches that can be read in two ways: warnings, thresholds, and what settles them."""

import numpy as np
import pytest

from pytest_s3throughput.gate.outcome import check_thresholds
from pytest_s3throughput.results.errors import AuditError
from pytest_s3throughput.trainers.base import EmulatedTrainer

from ..support.results import result
from ..support.rig import Clock

PAIR = [np.arange(8 * 32).reshape(8, 32)] * 2
"""Inputs and labels of 8 samples, or 2 samples."""


def run(rig, batch, batches, rate=None, **options):
    clock = Clock()

    def paced():
        for _ in range(batches):
            clock.sleep(0.1)
            yield batch

    trainer = rate and EmulatedTrainer(rate, clock=clock, sleep=clock.sleep)
    return rig.meter(clock=clock).run(paced, trainer, **options)


def test_doubt_is_a_warning_with_the_candidates(rig):
    seen = run(rig, PAIR, 24)
    assert (seen.fewest_samples, seen.samples, seen.most_samples) == (48, 192, 192)
    (warning,) = seen.warnings
    assert "192 (len(batch[0])) or 48 (len(batch))" in warning and "count=" in warning
    told = run(rig, PAIR, 24, count=lambda batch: len(batch[0]))
    assert (told.fewest_samples, told.most_samples, told.warnings) == (192, 192, [])


@pytest.mark.parametrize(
    ("name", "holds_for_each", "holds_for_one"),
    [
        ("min_samples_per_second", 25, 26),
        ("max_requests_per_sample", 4, 3.9),
        ("min_gpu_utilization", 0.2, 0.21),
        ("max_data_wait", 0.81, 0.79),
    ],
)
def test_a_threshold_must_hold_for_each_candidate(name, holds_for_each, holds_for_one):
    figures = {"requests_per_sample": 1, "gpu_utilization": 0.8, "most_samples": 1000}
    sure, unsure = (
        result(fewest_samples=fewest, gpu_utilization_source="emulated", **figures)
        for fewest in (1000, 250)
    )
    assert check_thresholds(sure, {name: holds_for_one})[0].outcome == "passed"
    assert check_thresholds(unsure, {name: holds_for_each})[0].outcome == "passed"
    (failed,) = check_thresholds(unsure, {name: holds_for_one})
    assert failed.outcome == "failed" and "(250 to 1,000); pass count=" in failed.message


@pytest.mark.parametrize(("batch", "count"), [(PAIR, 2), ([np.arange(8)] * 2, 8)])
def test_a_settled_count_gives_the_figures_of_the_right_one(rig, batch, count):
    told = run(rig, batch, 24, rate=40, count=count)
    settled = run(rig, batch, 24, rate=40, expect=24 * count)
    for name in "samples fewest_samples most_samples samples_per_second data_wait".split():
        assert getattr(settled, name) == pytest.approx(getattr(told, name))
    assert settled.gpu_utilization == pytest.approx(told.gpu_utilization)
    assert (settled.settings, settled.warnings) == (told.settings, [])


def test_keys_and_the_datasets_length_settle_it(rig):
    batches = [[np.arange(n, n + 8)] * 2 for n in range(0, 48, 8)]
    assert rig.meter().run(batches).samples == 12
    assert rig.meter().run(batches, key=0).fewest_samples == 48
    rig.dataset()
    assert rig.meter().run(batches, cache="warm").fewest_samples == 48


@pytest.mark.parametrize("batch", [PAIR, np.zeros((128, 8)), np.zeros((1, 8, 5))])
def test_what_may_be_a_miscount_is_never_told_to_expect_it(rig, batch):
    rig.dataset()
    with pytest.raises(AuditError, match=r"miscounted.*count=") as raised:
        run(rig, batch, 5)
    assert "expect=" not in str(raised.value)
    with pytest.raises(AuditError, match="expect=20"):
        run(rig, batch, 5, count=4)
