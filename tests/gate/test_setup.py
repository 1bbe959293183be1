"""How far a loader got before its loop began is luck, and no change in its counts."""

from dataclasses import replace

import pytest

from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.results.metrics import with_ratios

from ..support.results import figures, result


def side(early, in_loop):
    times = {"setup_seconds": 1.0, "time_to_first_batch": 1.1, "steady": False}
    counted = {"samples": 200, "setup_requests": early, "requests": {"GET": in_loop}}
    measured = with_ratios(figures(100.0, **times, **counted))
    return replace(result(), **vars(measured), rounds=[measured] * 5)


@pytest.mark.parametrize(("in_loop", "verdict"), [(90, "unchanged"), (290, "regressed")])
def test_a_head_start_is_counted_with_its_loop(in_loop, verdict):
    judged = compare(side(130, 70), side(110, in_loop), {}, 20, Against.REVISION)
    assert judged.comparison.verdict == verdict
