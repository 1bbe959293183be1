"""A script's start is launched again only to confirm a loss, and fails only for a real one."""

import pytest

from pytest_s3throughput.gate import start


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
def test_rulings(before, after, verdict, needs_launch):
    ruling = start.ruling(before, after, 0.1)
    assert (ruling and ruling.decision.verdict) == verdict
    assert start.needs_launch(before, after, 0.1) == needs_launch
