"""A result against the thresholds of its marker."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.labels import BackendKind, Outcome
from ..model.metrics import THRESHOLDS, Better
from ..model.result import Check, Result


def check(result: Result, required: Mapping[str, float]) -> list[Check]:
    return [_check(result, name, limit) for name, limit in required.items()]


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
    passed = measured >= limit if is_floor else measured <= limit
    shown = show(measured)
    if not passed and shown == show(limit):
        shown += f" ({measured:.6g})"
    outcome = Outcome.PASSED if passed else Outcome.FAILED
    return Check(name, limit, measured, outcome, f"{metric.name} is {shown}, {wanted}")
