"""What every report leads with: what happened, by how much, the cause and the fix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..gate import wording
from ..gate.facts import COLD_RATE, SETUP, START, WARM_RATE, WHOLE_EPOCH
from ..gate.outcome import as_forbidden, is_slow
from ..results.labels import OPEN_VERDICTS, Outcome, Verdict
from ..results.metrics import BLOCKED, LOAD, MEMORY, METRICS, RATE, SAVE, START_UP
from ..results.result import Comparison, Result
from ..results.units import format_seconds, format_size
from . import causes
from .causes import Cause
from .formatting import printable

PASSED = "PASSED"
FAILED = "FAILED"
NOT_MEASURED = "NOT MEASURED"
MEASURED = "MEASURED"

_SPANS = {
    WHOLE_EPOCH: " over a whole epoch",
    COLD_RATE: " with cold caches",
    WARM_RATE: " with warm caches",
}
_TIMES = {
    START: ("the script", " to reach its first batch"),
    SETUP: ("the test", " to reach its loop"),
    START_UP.name: ("the loader", " to deliver its first batch"),
    SAVE.name: ("the checkpoint", " to save"),
    LOAD.name: ("the checkpoint", " to load"),
    BLOCKED.name: ("the checkpoint's save", " to return"),
    WHOLE_EPOCH: ("the checkpoint", " to save and load"),
}
"""For each time that can decide a verdict, what is slower, and at what."""
_SLOWER = ("slower", "faster")
_LARGER = ("larger", "smaller")


class Remark(NamedTuple):
    label: str
    text: str

    def __str__(self) -> str:
        return f"{self.label:<8}{self.text}"


@dataclass(frozen=True)
class Statement:
    """A result in a few sentences. Each is one printable line, which holds no secret."""

    outcome: str
    """PASSED, FAILED, NOT MEASURED, or MEASURED if nothing was asked of this result."""
    headline: str
    cause: str = ""
    fix: str = ""
    file: str | None = None
    line: int | None = None
    """With `file`, the user's line that the evidence singles out."""
    remarks: tuple[Remark, ...] = ()

    def rows(self) -> list[Remark]:
        """Return what stands beneath the headline."""
        rows = [Remark("cause", self.cause), Remark("fix", self.fix), *self.remarks]
        return [row for row in rows if row.text]

    def lines(self) -> list[str]:
        return [f"{self.outcome}  {self.headline}", *(f"  {row}" for row in self.rows())]


def has_verdict(result: Result) -> bool:
    """Return whether the result was compared or has failed a check, and was not only measured."""
    return bool(result.failed_checks) or result.comparison is not None


def verdict_of(result: Result, verbose: bool = False, prefix: str = "--throughput-") -> Statement:
    """Return the statement with which a report of this result begins.

    Args:
        verbose: Whether to say how the comparison was made, too.
        prefix: The prefix of the options that a fix may name, which differs for the command.
    """
    failed = result.failed_checks
    comparison = result.comparison
    remarks = []
    if comparison and (comparison.verdict == Verdict.REGRESSED or not failed):
        headline = _compared(result, comparison)
        cause = _cause_of_verdict(result, comparison, prefix)
    elif failed:
        headline, cause = _checked(result, failed.pop(0))
        if comparison:
            remarks.append(Remark("also", _compared(result, comparison)))
    else:
        headline = _measured(result)
        cause = Cause()
    remarks += [Remark("failed", message + _mark(result, message)) for message in failed]
    remarks += _remarks(result, cause, verbose)
    return Statement(
        outcome=_outcome(result),
        headline=printable(headline),
        cause=printable(cause.text),
        fix=printable(cause.fix),
        file=printable(cause.file) if cause.file else None,
        line=cause.line,
        remarks=tuple(Remark(label, printable(text)) for label, text in remarks),
    )


def _outcome(result: Result) -> str:
    if result.outcome != Outcome.FAILED:
        return PASSED if result.outcome == Outcome.PASSED else MEASURED
    if result.failed_checks:
        return FAILED
    comparison = result.comparison
    if not comparison or comparison.verdict not in (Verdict.REGRESSED, *OPEN_VERDICTS):
        return MEASURED  # Its test has failed for another reason.
    return NOT_MEASURED if comparison.verdict == Verdict.INCOMPARABLE else FAILED


def _subject(result: Result) -> str:
    if result.is_checkpoint:
        return "the checkpoint"
    return "the training loader" if result.loader else "the loader"


def _measured(result: Result) -> str:
    if result.is_checkpoint:
        return (
            f"the checkpoint takes {SAVE.cell(result)} to save and {LOAD.cell(result)} to load, "
            f"and blocks training for {BLOCKED.cell(result)}"
        )
    bound = "" if result.steady else "at least "
    text = f"{_subject(result)} delivers {bound}{wording.number(RATE.of(result))} samples/s"
    if result.amount_per_second:
        text += f", which is {wording.number(result.amount_per_second)} {result.unit}/s"
    return text


def _checked(result: Result, message: str) -> tuple[str, Cause]:
    """Return the headline and the cause of a check that has failed."""
    for finding in result.findings:
        if as_forbidden(finding) == message:
            headline = message.removesuffix(f"; {finding.fix}") + _mark(result, message)
            return headline, Cause(fix=finding.fix)
    return message, causes.of_slowness(result) if is_slow(result) else Cause()


def _mark(result: Result, message: str) -> str:
    """Mark the message of a forbidden finding that the baseline lacks."""
    is_new = any(finding.is_new and as_forbidden(finding) == message for finding in result.findings)
    return " (new)" if is_new else ""


def _compared(result: Result, comparison: Comparison) -> str:
    subject = _subject(result)
    base = comparison.baseline or "the baseline"
    name = comparison.decided_by or ""
    if comparison.verdict == Verdict.NEW:
        return f"{subject} was not compared: {comparison.message}"
    if comparison.verdict == Verdict.INCOMPARABLE:
        return f"{subject} could not be compared with {base}: {comparison.message}"
    if not comparison.values:  # Speed was not judged, or an earlier release stored the result.
        is_regressed = comparison.verdict == Verdict.REGRESSED
        state = "has regressed" if is_regressed else f"is {comparison.verdict}"
        return f"{subject} {state} against {base}: {comparison.message}"

    old, new = comparison.values
    if comparison.rate_unit:
        # A cache leaves one cold round to compare, whichever of its rates decides.
        span = _SPANS[COLD_RATE] if COLD_RATE in comparison.figures else _SPANS.get(name, "")
        if span == _SPANS[WHOLE_EPOCH] and not result.complete:
            span = ", start-up included"
        rates = f"{wording.number(old)} -> {wording.number(new)} {comparison.rate_unit}/s"
        if comparison.interval and math.isclose(old * (comparison.ratio or 0), new):
            low, high = comparison.interval
            rates += f" ({_signed(low - 1)} to {_signed(high - 1)})"
        how = _how(comparison, _SLOWER, is_worse=new < old, share=abs(new / old - 1) if old else 0)
        return f"{subject} {how} {base}{span}: {rates}"
    if name in _TIMES:
        subject, task = _TIMES[name]
        times = f"{format_seconds(old)} -> {format_seconds(new)}"
        return f"{subject} {_how(comparison, _SLOWER, new > old)} {base}{task}: {times}"
    if name == MEMORY.name:
        how = _how(comparison, _LARGER, new > old, share=abs(new / old - 1) if old else 0)
        return f"the peak of memory {how} in {base}: {format_size(old)} -> {format_size(new)}"
    counted = wording.count(METRICS[name], old, new, result.is_checkpoint)
    return f"{counted} in {base}{wording.added_requests(name, comparison.requests)}"


def _how(
    comparison: Comparison, words: tuple[str, str], is_worse: bool, share: float | None = None
) -> str:
    """Return the verb of a headline, such as "is 60% slower than"."""
    worse, better = words
    amount = f"{share:.0%} " if share else ""
    if comparison.verdict == Verdict.UNCHANGED:
        # A tolerated loss is still worth mentioning if the figures show it beyond doubt.
        is_certain = comparison.interval and comparison.interval[1] < 1 and comparison.rate_unit
        rounds_to_zero = round(100 * (share or 0)) == 0
        if is_worse and is_certain and not rounds_to_zero and comparison.tolerance:
            tolerance = f"{comparison.tolerance * 100:g}%"
            return f"is within the tolerance of {tolerance}, though {amount}{worse} than"
        return f"is no {worse} than"
    if comparison.verdict != Verdict.INCONCLUSIVE:
        return f"is {amount}{worse if is_worse else better} than"
    if comparison.suspect and is_worse:
        return f"may be {amount}{worse} than"
    return f"is not shown to be {worse} than"


def _signed(share: float) -> str:
    return f"{round(share * 100):+d}%"  # As a whole number, no change never reads -0%.


def _cause_of_verdict(result: Result, comparison: Comparison, prefix: str) -> Cause:
    verdict = comparison.verdict
    if verdict == Verdict.REGRESSED:
        return causes.of_regression(result, comparison)
    if result.outcome != Outcome.FAILED or verdict not in OPEN_VERDICTS:
        return Cause()
    if verdict == Verdict.INCONCLUSIVE:
        remedy = f"use a quieter machine, or give the comparison more time with {prefix}budget"
    elif comparison.baseline:
        remedy = "remove that cause, or compare with another revision"
    else:
        remedy = "save a new baseline with --benchmark-autosave"
    return Cause(fix=f"{remedy}; to let this pass, use {prefix}allow={verdict}")


def _remarks(result: Result, cause: Cause, verbose: bool) -> Iterator[Remark]:
    comparison = result.comparison
    if comparison and (changed := causes.other_differences(comparison, cause)):
        yield Remark("changed", changed)
    for finding in result.findings:
        if finding.is_new and as_forbidden(finding) not in result.failed_checks:
            is_the_fix = finding.fix and finding.fix == cause.fix
            ending = f"; {finding.fix}" if is_the_fix else ""
            yield Remark("new", finding.message.removesuffix(ending))
    if not comparison:
        return
    is_quoted = not comparison.values or comparison.verdict == Verdict.INCOMPARABLE
    if not is_quoted:
        yield from (Remark("note", note) for note in comparison.notes)
    if comparison.verdict == Verdict.REGRESSED and not comparison.gated:
        yield Remark("note", "this fails nothing, since no tolerance was given")
    if verbose and not is_quoted:
        yield Remark("method", str(comparison))
