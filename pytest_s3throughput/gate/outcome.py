"""Whether a test passes, given its thresholds, its forbidden findings and its verdict."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import OPEN_VERDICTS, BackendKind, Code, Outcome, Task, Verdict
from ..results.metrics import MEMORY, THRESHOLDS, Better
from ..results.result import Check, Finding, Result, task_of

ALL = "all"
"""In `forbid=`, this stands for every finding."""
FORBID = "forbid"

_STRICT = " (--throughput-strict)"
_HOW_TO_MEASURE = {
    Task.READING: "call throughput_meter.run(), or loop over throughput_meter.watch()",
    Task.RESUME: "call throughput_meter.resume()",
    Task.CHECKPOINT: "call throughput_meter.checkpoint()",
}
_IN_SAMPLES = {"min_samples_per_second", "max_requests_per_sample"}
_MOVED_BY_SLEEP = {
    "min_gpu_utilization",
    "max_data_wait",
    "max_cpu_utilization",
    "min_bytes_per_second",
    "min_tokens_per_second",
}
"""The emulated accelerator sleeps by the count, so a wrong count changes these figures too."""


class Decision(NamedTuple):
    outcome: Outcome
    failed: list[tuple[Result, list[str]]]
    """Each result that fails the test, with its reasons."""
    others: list[str]
    """Reasons that belong to no result."""


def outcome(
    results: Sequence[Result],
    declared: Sequence[str],
    strict: bool,
    problems: Sequence[str] = (),
    missing: str | None = None,
) -> Decision:
    """Decide whether a test passes.

    Args:
        declared: The names of the test's thresholds.
        problems: What went wrong in saving and comparing.
        missing: The message about a saved run that was asked for by name, and is not there.
    """
    failed = [(result, reasons) for result in results if (reasons := failures(result, strict))]
    others = []
    measured = {task_of(result) for result in results}
    unused = [name for name in declared if measured.isdisjoint(_tasks_of(name))]
    if unused:
        nothing = "nothing of that kind" if results else "nothing"
        remedy = _HOW_TO_MEASURE[_tasks_of(unused[0])[0]]
        others.append(f"{', '.join(unused)} declared, but {nothing} was measured; {remedy}")
    if missing and results:
        others.append(missing)
    if strict and results:
        others += [problem + _STRICT for problem in problems]
    return Decision(Outcome.FAILED if failed or others else Outcome.PASSED, failed, others)


def _tasks_of(argument: str) -> tuple[Task, ...]:
    return THRESHOLDS[argument].tasks if argument in THRESHOLDS else tuple(Task)


def failures(result: Result, strict: bool = False) -> list[str]:
    """Return the reasons for which this result fails its test."""
    reasons = [check.message for check in result.checks if check.outcome == Outcome.FAILED]
    comparison = result.comparison
    if comparison and comparison.gated:
        if comparison.verdict == Verdict.REGRESSED:
            reasons.append(str(comparison))
        elif strict and comparison.verdict in OPEN_VERDICTS:
            reasons.append(f"{comparison}{_STRICT}")
    return reasons


def is_slow(result: Result) -> bool:
    """Return whether the result fails in a way that a profile may explain."""
    if result.comparison and result.comparison.verdict == Verdict.REGRESSED:
        return True
    failed = {check.name for check in result.checks if check.outcome == Outcome.FAILED}
    return any(not _lacks_count(result, name) for name in failed - {FORBID, MEMORY.threshold})


def check_thresholds(result: Result, required: Mapping[str, float]) -> list[Check]:
    """Check the thresholds that apply to the result's task."""
    return [
        _check(result, name, limit)
        for name, limit in required.items()
        if task_of(result) in THRESHOLDS[name].tasks
    ]


def _check(result: Result, name: str, limit: float) -> Check:
    metric = THRESHOLDS[name]
    measured = metric.of(result)
    show = metric.unit.show
    is_minimum = metric.better is Better.HIGHER
    wanted = f"required {'at least' if is_minimum else 'at most'} {show(limit)} ({name})"
    if metric.is_speed and result.backend == BackendKind.MOTO:
        message = f"{name}: moto has no real speed"
        return Check(name, limit, measured, Outcome.NOT_EVALUATED, message)
    if measured is None:
        message = f"{metric.name} was not measured, {wanted}: {metric.unmeasured}"
        return Check(name, limit, None, Outcome.FAILED, message)
    if _lacks_count(result, name):
        message = (
            f"{name} needs the number of samples, and nothing confirms what was counted: "
            f"{result.unconfirmed_count}. If that is the samples in a batch, pass "
            f"{result.suggested_count}; otherwise pass a count= that gives them."
        )
        return Check(name, limit, measured, Outcome.FAILED, message)
    holds = measured >= limit if is_minimum else measured <= limit
    shown = show(measured)
    if not holds and shown == show(limit):
        shown += f" ({measured:.6g})"
    message = f"{metric.name} is {shown}, {wanted}"
    return Check(name, limit, measured, Outcome.PASSED if holds else Outcome.FAILED, message)


def _lacks_count(result: Result, threshold: str) -> bool:
    """Return whether the threshold's figure rests on a count that nothing confirms."""
    if threshold in _IN_SAMPLES:
        return bool(result.unconfirmed_count)
    return threshold in _MOVED_BY_SLEEP and bool(result.slept_by_count)


def check_findings(
    result: Result, forbid: Collection[str], blind: Mapping[Code, str]
) -> list[Check]:
    """Check the findings against `forbid=`. `blind` has the codes that could not be looked for."""
    if not forbid:
        return []
    forbidden = [finding for finding in result.findings if ALL in forbid or finding.code in forbid]
    if forbidden:
        return [Check(FORBID, 0, 1, Outcome.FAILED, as_forbidden(finding)) for finding in forbidden]
    message = "nothing forbidden was found"
    unseen = [code for code in blind if ALL in forbid or code in forbid]
    if unseen:
        message += f"; not looked for: {', '.join(unseen)}"
    return [Check(FORBID, 0, 0, Outcome.PASSED, message)]


def as_forbidden(finding: Finding) -> str:
    """Return the reason with which a forbidden finding fails a test."""
    return f"forbidden {finding.message}"


def unchecked(forbid: Collection[str], blind: Mapping[Code, str]) -> list[str]:
    """Return a warning for each code that is forbidden by name and could not be looked for."""
    return [
        f"{code} is forbidden, but was not looked for; that takes {need}"
        for code, need in blind.items()
        if code in forbid
    ]


def new_first(before: Result, after: Result) -> list[Finding]:
    """Return the candidate's findings, with those that the baseline lacks marked and first."""
    known = {finding.code for finding in before.findings}
    marked = [replace(finding, is_new=finding.code not in known) for finding in after.findings]
    return sorted(marked, key=lambda finding: not finding.is_new)
