"""Whether a test passes, given its thresholds, its forbidden findings and its verdict."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import ALL, OPEN_VERDICTS, BackendKind, Code, Outcome, Task, Verdict
from ..results.metrics import MEMORY, THRESHOLDS, Better
from ..results.result import Check, Comparison, Finding, Result, task_of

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
    "min_amount_per_second",
    "min_tokens_per_second",
}
"""The emulated accelerator sleeps by the count, so a wrong count changes these figures too."""


class Decision(NamedTuple):
    outcome: Outcome
    failed: list[tuple[Result, list[str]]]
    """Each result that fails the test, with its reasons."""
    others: list[str]
    """Reasons that belong to no result."""
    results: list[Result]
    """Every result with the outcome, and with a warning if a doubtful verdict was let pass."""


def outcome(
    results: Sequence[Result],
    declared: Sequence[str],
    strict: bool = False,
    problems: Sequence[str] = (),
    missing: str | None = None,
    *,
    allow: Collection[str] = (),
    allow_flag: str | None = None,
) -> Decision:
    """Decide whether a test passes.

    Args:
        declared: The names of the test's thresholds.
        strict: Whether every verdict fails that leaves the question open.
        problems: What went wrong in saving and comparing.
        missing: The message about a saved run that was asked for by name, and is not there.
        allow: The verdicts that the user has chosen to let pass.
        allow_flag: The option that sets `allow`, for the messages to name.
    """
    failed = [
        (result, reasons)
        for result in results
        if (reasons := failures(result, strict, allow=allow, allow_flag=allow_flag))
    ]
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
    decided = Outcome.FAILED if failed or others else Outcome.PASSED
    judged = []
    for result in results:
        excuses = _excuses(result.comparison, strict, allow, allow_flag)
        judged.append(replace(result, outcome=decided, warnings=[*result.warnings, *excuses]))
    return Decision(decided, failed, others, judged)


def _tasks_of(argument: str) -> tuple[Task, ...]:
    return THRESHOLDS[argument].tasks if argument in THRESHOLDS else tuple(Task)


def failures(
    result: Result,
    strict: bool = False,
    *,
    allow: Collection[str] = (),
    allow_flag: str | None = None,
) -> list[str]:
    """Return the reasons for which this result fails its test. The arguments are `outcome`'s."""
    reasons = result.failed_checks
    comparison = result.comparison
    if not comparison or comparison.verdict in allow or not _would_fail(comparison, strict):
        return reasons
    if comparison.verdict == Verdict.REGRESSED:
        return [*reasons, str(comparison)]
    if not _would_fail(comparison, strict=False):
        return [*reasons, f"{comparison}{_STRICT}"]
    reason = f"{str(comparison).rstrip('.')}. {_remedy(comparison)}"
    if allow_flag:
        reason += f", or pass {allow_flag}={comparison.verdict}"
    return [*reasons, reason]


def _would_fail(comparison: Comparison, strict: bool) -> bool:
    """Return whether the verdict fails unless it is allowed. Not compared is not passed."""
    if not comparison.gated:
        return False
    if comparison.verdict in (Verdict.REGRESSED, Verdict.INCOMPARABLE):
        return True
    if strict:
        return comparison.verdict in OPEN_VERDICTS
    is_undecided = comparison.verdict == Verdict.INCONCLUSIVE
    return is_undecided and (comparison.suspect or not _has_estimate(comparison))


def _has_estimate(comparison: Comparison) -> bool:
    """On moto there is no ratio of rates, but rounds were compared all the same."""
    return comparison.ratio is not None or comparison.rounds > 0


def _remedy(comparison: Comparison) -> str:
    if comparison.verdict == Verdict.INCOMPARABLE and comparison.baseline:
        return (
            "This fails, since nothing was compared. Make the same measurement work on both "
            "sides, or compare with a revision on which it does"
        )
    if comparison.verdict == Verdict.INCOMPARABLE:
        return "This fails, since nothing was compared. Save a new baseline"
    if not _has_estimate(comparison):
        return "This fails, since nothing was compared. Give the comparison more time"
    return (
        "This fails, since the estimate lies beyond the tolerance. Give the comparison more time "
        "or more rounds"
    )


def _excuses(
    comparison: Comparison | None, strict: bool, allow: Collection[str], allow_flag: str | None
) -> list[str]:
    """Return why a verdict fails nothing, where a reader could expect that it does."""
    if not (comparison and comparison.gated):
        return []
    verdict = comparison.verdict
    if _would_fail(comparison, strict):
        by = f" by {allow_flag}" if allow_flag else ""
        return [f"the verdict {verdict} is allowed{by}"] if verdict in allow else []
    if verdict == Verdict.INCONCLUSIVE:
        return [
            "the comparison is inconclusive, and passes since the likeliest change is tolerated"
        ]
    return []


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
            f"{result.suggested_count}; otherwise pass the count that gives them."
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
