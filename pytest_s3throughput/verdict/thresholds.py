"""A result against the thresholds of its marker."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.labels import BackendKind, Outcome
from ..model.metrics import THRESHOLDS, Better, Metric
from ..model.result import Check, Result
from ..model.setup import task_of


def check(result: Result, required: Mapping[str, float]) -> list[Check]:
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
