"""A script's start is launched again only to confirm a loss, and fails only for a real one."""

from types import SimpleNamespace

import pytest

from pytest_s3throughput.gate import start


def launched(starts, cold_rate=100, others=0.0):
    return SimpleNamespace(
        starts=starts,
        cold_rates=[cold_rate] * len(starts),
        rounds=[SimpleNamespace(cpu_taken_by_others=others)],
    )


@pytest.mark.parametrize(
    ("before", "after", "verdict", "needs_launch"),
    [
        ([8.0], [8.9], None, False),
        ([60.0], [65.0], None, False),
        ([0.5], [1.3], None, False),
        ([8.0], [11.0], "inconclusive", True),
        ([8.0, 8.0], [11.0, 7.0], None, False),
        ([8.0], [20.0], "regressed", True),
        ([8.0, 8.1], [16.0, 16.5], "regressed", False),
        ([8.0, 8.1, 7.9], [10.0, 10.2, 9.9], "regressed", False),
        ([8.0] * 5, [7.0, 14.0, 8.0, 13.0, 8.0], "inconclusive", False),
    ],
)
def test_a_slower_start(before, after, verdict, needs_launch):
    sides = launched(before), launched(after)
    verdicts = [loss.decision.verdict for loss in start.losses(*sides, 0.1, has_cache=False)]
    assert verdicts == ([verdict] if verdict else [])
    assert start.needs_launch(*sides, 0.1, has_cache=False) == needs_launch


@pytest.mark.parametrize(("slowest", "fails"), [(14.0, False), (24.0, True)])
def test_an_unproven_loss_fails_only_if_it_is_large(slowest, fails):
    sides = launched([8.0] * 5), launched([7.0, slowest, 8.0, slowest, 8.0])
    (loss,) = start.losses(*sides, 0.1, has_cache=False)
    assert (loss.decision.verdict, loss.decision.is_suspect) == ("inconclusive", fails)


def test_a_busy_machine_takes_a_third_launch():
    sides = launched([8.0, 8.1]), launched([16.0, 16.5], others=0.5)
    assert start.needs_launch(*sides, 0.1, has_cache=False)


def test_only_a_large_loss_of_a_caching_loaders_cold_read_counts():
    assert not start.losses(launched([8.0], 100), launched([8.0], 75), 0.1, has_cache=True)
    sides = launched([8.0, 8.0], 100), launched([8.0, 8.0], 33)
    assert not start.losses(*sides, 0.1, has_cache=False)
    (loss,) = start.losses(*sides, 0.1, has_cache=True)
    assert loss.decision.has_regressed and loss.decision.ratio == pytest.approx(0.33)
