"""Whether a test passes. Nothing else decides that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import OPEN_VERDICTS, BackendKind, Code, Outcome, Task, Verdict
from ..results.metrics import MEMORY, THRESHOLDS, Better, Metric
from ..results.result import Check, Finding, Result, task_of

# Findings against the marker's `forbid=`, and against the baseline's.

ALL = "all"
FORBID = "forbid"


def check_findings(
    result: Result, forbid: Collection[str], blind: Mapping[Code, str]
) -> list[Check]:
    found = [one for one in result.findings if ALL in forbid or one.code in forbid]
    if found or not forbid:
        return [Check(FORBID, 0, 1, Outcome.FAILED, f"forbidden {one.message}") for one in found]
    unseen = ", ".join(code for code in blind if ALL in forbid or code in forbid)
    message = "nothing forbidden was found" + f"; not looked for: {unseen}" * bool(unseen)
    return [Check(FORBID, 0, 0, Outcome.PASSED, message)]


def unchecked(forbid: Collection[str], blind: Mapping[Code, str]) -> list[str]:
    return [
        f"{code} is forbidden, but was not looked for; that takes {need}"
        for code, need in blind.items()
        if code in forbid
    ]


def new_first(before: Result, after: Result) -> list[Finding]:
    if before.method == 1:  # it looked for none
        return after.findings
    known = {one.code for one in before.findings}
    marked = [replace(one, is_new=one.code not in known) for one in after.findings]
    return sorted(marked, key=lambda one: not one.is_new)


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


# A result against the thresholds of its marker.


def check_thresholds(result: Result, required: Mapping[str, float]) -> list[Check]:
    """Those of another task are left to that task's results."""
    own = [name for name in required if task_of(result) in THRESHOLDS[name].tasks]
    return [_check(result, name, required[name]) for name in own]


def _check(result: Result, name: str, limit: float) -> Check:
    metric = THRESHOLDS[name]
    measured, show, is_floor = metric.of(result), metric.unit.show, metric.better is Better.HIGHER
    wanted = f"required {'at least' if is_floor else 'at most'} {show(limit)} ({name})"
    if metric.is_speed and result.backend == BackendKind.MOTO:
        message = f"{name}: moto has no real speed"
        return Check(name, limit, measured, Outcome.NOT_EVALUATED, message)
    if measured is None:
        message = f"{metric.name} was not measured, {wanted}: {metric.unmeasured}"
        return Check(name, limit, None, Outcome.FAILED, message)
    worst = _at_worst(result, metric, measured)
    holds = [value >= limit if is_floor else value <= limit for value in (measured, worst)]
    shown = show(measured)
    if not holds[0] and shown == show(limit):
        shown += f" ({measured:.6g})"
    message = f"{metric.name} is {shown}, {wanted}"
    if holds[0] and not holds[1]:
        message += (
            f", but may be {show(worst)}, since the count of samples is in doubt "
            f"({result.fewest_samples:,} to {result.most_samples:,}); pass count="
        )
    return Check(name, limit, measured, Outcome.PASSED if all(holds) else Outcome.FAILED, message)


def _at_worst(result: Result, metric: Metric, measured: float) -> float:
    """The figure by the least favourable of the plausible counts.

    The emulated accelerator sleeps by the count, and too long a sleep may have hidden a wait.
    """
    fewer = min(1.0, (result.fewest_samples or result.samples) / max(result.samples, 1))
    more = max(1.0, (result.most_samples or result.samples) / max(result.samples, 1))
    slept = result.gpu_utilization or 0.0 if result.gpu_utilization_source == "emulated" else 0.0
    match metric.name:
        case "samples_per_second":
            return measured * fewer
        case "requests_per_sample":
            return measured / fewer
        case "gpu_utilization" if slept:
            return measured * fewer
        case "data_wait":
            return min(1.0, measured + slept * (1 - fewer))
        case "cpu_utilization":
            return min(1.0, measured / (1 - slept * (1 - fewer)))
        case "bytes_per_second":
            return measured / (1 + slept * (more - 1))
    return measured
