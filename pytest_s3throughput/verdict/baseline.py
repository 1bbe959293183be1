"""A result against a saved one: whether they can be compared, their counts, and their rates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..result import Comparison, Figures, Result
from . import regression

COUNT_TOLERANCE = 0.05
_COUNTS = {
    "requests_per_sample": "requests per sample",
    "read_amplification": "bytes fetched per byte delivered",
}


@dataclass(frozen=True)
class Saved:
    result: Result
    machine: dict[str, Any]
    origin: str


def may_be_baseline(result: Result) -> bool:
    """Not a run that regressed, or that looked as if it had."""
    seen = result.comparison
    if seen is None or seen.baseline is None:
        return True
    suspect = seen.verdict == "inconclusive" and (seen.ratio or 1) < 1 - (seen.tolerance or 0)
    return seen.verdict != "regressed" and not suspect


def differences(result: Result, machine: dict[str, Any], saved: Saved) -> list[str]:
    def sources(of: Result, on: dict[str, Any]) -> dict[str, Any]:
        return {
            "backend": of.backend,
            "accelerator": of.accelerator,
            "environment": on.get("environment"),
            **of.workload,
        }

    return list(_changes(sources(saved.result, saved.machine), sources(result, machine)))


def _changes(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            yield f"{name} {before.get(name)} -> {after.get(name)}"


def compare(
    result: Result,
    machine: dict[str, Any],
    history: Sequence[Saved],
    tolerance: float,
    budget: int,
) -> Comparison:
    """`history` holds this test's saved results, the newest first."""
    usable = [saved for saved in history if may_be_baseline(saved.result)]
    matching = next((s for s in usable if not differences(result, machine, s)), None)
    if matching is None and usable:
        changed = "; ".join(differences(result, machine, usable[0]))
        return Comparison("incomparable", f"{usable[0].origin} measured something else: {changed}")
    if matching is None:
        return Comparison("new", "every saved run of this test had regressed; save a new baseline")
    before = matching.result
    estimate = regression.between_runs(_rates(before), _rates(result))
    comparison = replace(regression.judge(estimate, tolerance, budget), baseline=matching.origin)
    if grown := grown_counts(before.rounds, result.rounds):
        comparison = replace(comparison, verdict="regressed", message=grown)
    elif result.backend == "moto":
        message = "the counts are as before; speed is not evaluated on moto"
        return Comparison("unchanged", message, baseline=matching.origin)
    elif before.steady != result.steady and comparison.verdict != "regressed":
        message = "only one of the two runs reached a steady state; use more samples"
        return Comparison("incomparable", message)
    elif comparison.verdict == "inconclusive" and len(before.rounds) < regression.MIN_ROUNDS:
        hint = f"; the baseline has too few rounds ({len(before.rounds)}), save it with more"
        comparison = replace(comparison, message=comparison.message + hint)
    if comparison.verdict == "regressed":
        changed = ", ".join(
            [
                *_changes(matching.machine.get("versions", {}), machine.get("versions", {})),
                *_changes(before.settings, result.settings),
            ]
        )
        note = f". Changed since the baseline: {changed}" if changed else ""
        comparison = replace(comparison, message=comparison.message + note)
    return comparison


def _rates(result: Result) -> list[float]:
    return [one.samples_per_second for one in result.rounds]


def grown_counts(before: Sequence[Figures], after: Sequence[Figures]) -> str | None:
    """The least of the new rounds against the most of the old, since retries only add."""
    findings = []
    for name, words in _COUNTS.items():
        old, new = ([getattr(one, name) for one in rounds] for rounds in (before, after))
        if None in old or None in new or min(new) <= max(old) * (1 + COUNT_TOLERANCE):
            continue
        findings.append(f"{words} grew from {max(old):.3g} to {min(new):.3g}")
        if name == "requests_per_sample":
            findings[-1] += f" ({_by_operation(before[0], after[0])})"
    return "; ".join(findings) or None


def _by_operation(before: Figures, after: Figures) -> str:
    old, new = before.requests or {}, after.requests or {}
    grown = (name for name in new if new[name] > old.get(name, 0))
    return ", ".join(f"{name} {old.get(name, 0):,} -> {new[name]:,}" for name in grown)
