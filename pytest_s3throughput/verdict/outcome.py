"""Whether a test passes. Nothing else decides that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..model.labels import OPEN_VERDICTS, Outcome, Task, Verdict
from ..model.metrics import MEMORY, THRESHOLDS
from ..model.result import Result
from ..model.setup import task_of
from .findings import FORBID

_STRICT = " (--throughput-strict)"
_CALLS = {
    Task.READING: "call throughput_meter.run(), or loop over throughput_meter.watch()",
    Task.RESUME: "call throughput_meter.resume()",
    Task.CHECKPOINT: "call throughput_meter.checkpoint()",
}


class Decision(NamedTuple):
    outcome: Outcome
    failed: list[tuple[Result, list[str]]]
    """Each result that fails the test, with its reasons."""
    others: list[str]
    """Reasons that belong to no result."""


def failures(result: Result, strict: bool = False) -> list[str]:
    lines = [check.message for check in result.checks if check.outcome == Outcome.FAILED]
    if not (seen := result.comparison) or not seen.gated:
        return lines
    if seen.verdict == Verdict.REGRESSED:
        lines.append(str(seen))
    elif strict and seen.verdict in OPEN_VERDICTS:
        lines.append(f"{seen}{_STRICT}")
    return lines


def is_slow(result: Result) -> bool:
    """Whether it fails in a way that a profile may explain."""
    failed = {check.name for check in result.checks if check.outcome == Outcome.FAILED}
    has_regressed = result.comparison and result.comparison.verdict == Verdict.REGRESSED
    return bool(has_regressed or failed - {FORBID, MEMORY.threshold})


def outcome(
    results: Sequence[Result],
    declared: Sequence[str],
    strict: bool,
    problems: Sequence[str] = (),
    missing: str | None = None,
) -> Decision:
    """`declared` are the test's thresholds, and `problems` those of saving and comparing.

    `missing` tells of a saved run that was asked for by name, and is not there.
    """
    failed = [(result, lines) for result in results if (lines := failures(result, strict))]
    others = []
    measured = {*map(task_of, results)}
    tasks = {name: THRESHOLDS[name].tasks if name in THRESHOLDS else [*Task] for name in declared}
    if idle := [name for name in declared if measured.isdisjoint(tasks[name])]:
        others.append(
            f"{', '.join(idle)} declared, but nothing {'of that kind ' * bool(results)}was "
            f"measured; {_CALLS[tasks[idle[0]][0]]}"
        )
    if missing and results:
        others.append(missing)
    if strict and results:
        others += [text + _STRICT for text in problems]
    return Decision(Outcome.FAILED if failed or others else Outcome.PASSED, failed, others)
