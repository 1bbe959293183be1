"""A slower loader that its step hides does not pass in silence."""

from dataclasses import replace

import pytest

from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.results.labels import Entry

from ..support.results import figures, result

COMPUTING = {Entry.COMPUTING: 0.004}


def side(cpu, store=None, wait=0.01, work=None):
    """Two workers on four cores feed a step that takes 100 samples a second."""
    times = {"worker_cpu_seconds_per_sample": cpu, "store_seconds_per_sample": store}
    measured = figures(100.0, data_wait=wait, work_per_sample=work, **times)
    return replace(
        result(), **vars(measured), rounds=[measured] * 5, cores=4.0, settings={"workers": 2}
    )


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (side(0.004), side(0.010), "from about 5.0 to 2.0 times the step's rate (CPU per sample 4"),
        (side(0.001, 0.004), side(0.001, 0.009), "from about 4.0 to 2.0"),
        (side(0.004, 0.1), side(0.010, 0.1), "from about 5.0 to 2.0"),  # Its waits overlap.
        (
            side(0.001, work={Entry.WAITING: 0.004}),
            side(0.001, work={Entry.WAITING: 0.01}),
            "5.0 to 2.0",
        ),
        (side(0.004, work=COMPUTING), side(0.004, work={**COMPUTING, Entry.CORE: 0.004}), None),
        (side(0.004), side(0.0046), None),
        (side(0.00001), side(0.00005), None),
        (side(0.004, wait=0.9), side(0.010, wait=0.9), None),
    ],
)
def test_the_verdict_says_how_much_headroom_was_lost(before, after, expected):
    comparison = compare(before, after, {}, 20, Against.REVISION).comparison
    assert comparison.verdict == "unchanged"
    assert expected in comparison.message if expected else "headroom" not in comparison.message
