"""Which verdicts fail a test."""

from dataclasses import replace

import pytest

from pytest_s3throughput.gate.outcome import failures, outcome
from pytest_s3throughput.results.result import Check, Comparison

from ..support.results import result


def with_verdict(verdict, **fields):
    return replace(result(), comparison=Comparison(verdict, "its figures", **fields))


@pytest.mark.parametrize(
    ("verdict", "fields", "fails", "fails_when_strict"),
    [
        ("regressed", {"ratio": 0.5, "suspect": True}, True, True),
        ("regressed", {"ratio": 0.5, "gated": False}, False, False),
        ("unchanged", {"ratio": 1.0}, False, False),
        ("inconclusive", {"ratio": 0.85, "suspect": True}, True, True),
        ("inconclusive", {"ratio": 0.95}, False, True),
        ("inconclusive", {}, True, True),
        ("incomparable", {}, True, True),
        ("new", {}, False, True),
    ],
)
def test_not_compared_is_not_passed(verdict, fields, fails, fails_when_strict):
    judged = with_verdict(verdict, **fields)
    others = {"regressed", "inconclusive", "incomparable", "new"} - {verdict}
    assert bool(failures(judged, allow=others)) == fails
    assert bool(failures(judged, strict=True)) == fails_when_strict
    assert not failures(judged, strict=True, allow=[verdict])


def test_the_messages_name_the_callers_option():
    judged = with_verdict("incomparable", baseline="main")
    (reason,) = failures(judged, allow_flag="--allow")
    assert reason.startswith("incomparable against main: its figures. This fails")
    assert reason.endswith("or pass --allow=incomparable")
    assert "--" not in failures(judged)[0]
    (allowed,) = outcome([judged], [], allow=["incomparable"], allow_flag="--allow").results
    assert allowed.outcome == "passed"
    assert allowed.warnings == ["the verdict incomparable is allowed by --allow"]


def test_an_inconclusive_verdict_that_passes_says_so():
    (passed,) = outcome([with_verdict("inconclusive", ratio=0.95)], []).results
    assert passed.outcome == "passed"
    assert "the likeliest change is tolerated" in passed.warnings[0]


def test_an_allowed_verdict_excuses_no_threshold():
    floor = Check("min_samples_per_second", 100, 50, "failed", "too slow")
    slow = replace(with_verdict("regressed"), checks=[floor])
    assert failures(slow, allow=["regressed"]) == ["too slow"]
