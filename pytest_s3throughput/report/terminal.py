"""The summary table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ..model.labels import OPEN_VERDICTS, Outcome, Verdict
from ..model.metrics import BLOCKED, LOAD, SAVE, columns_for
from ..model.result import Rank, Result
from ..model.units import format_number, format_seconds, table
from . import formatting, hotspots

Line = tuple[str, str | None]
"""Text, and its colour."""


def summary(results: Sequence[Result]) -> Iterator[Line]:
    for number, ((family, sources), members) in enumerate(formatting.grouped(results).items()):
        if number:
            yield "", None
        yield family, "bold"
        yield sources, None
        yield from _matrix(members)
        yield from _notes(members)


def _matrix(results: Sequence[Result]) -> Iterator[Line]:
    columns = columns_for(results)
    rows = [["", *columns, "bottleneck", ""]]
    colours: list[str | None] = [None]
    for result in results:
        cells = [metric.cell(result) for metric in columns.values()]
        rows.append(
            [formatting.variant(result), *cells, result.bottleneck, formatting.outcome(result)]
        )
        colours.append("red" if result.outcome == Outcome.FAILED else None)
        details = [
            [
                f"  epoch {number}, {epoch.cache}",
                *(metric.cell(epoch) for metric in columns.values()),
            ]
            for number, epoch in enumerate(result.epochs if result.epochs[1:] else (), start=1)
        ]
        details += [
            [
                f"  rank {rank.rank}" + ", slowest" * (rank.rank == result.slowest_rank),
                *_of_rank(rank),
            ]
            for rank in result.ranks
        ]
        rows += [row + [""] * (len(rows[0]) - len(row)) for row in details]
        colours += [None] * len(details)
    last = len(rows[0]) - 1
    return zip(table(rows, left=(0, last - 1, last)), colours, strict=True)


def _of_rank(rank: Rank) -> list[str]:
    if rank.save_seconds is None:
        return [format_number(rank.samples_per_second)]
    return [format_seconds(getattr(rank, metric.name)) for metric in (BLOCKED, SAVE, LOAD)]


def _notes(results: Sequence[Result]) -> Iterator[Line]:
    warned: dict[str, list[str]] = {}
    remarked = [formatting.Remarks.of(result) for result in results]
    sharers = Counter(text for remarks in remarked for text in remarks.known)
    for result, remarks in zip(results, remarked, strict=True):
        name = formatting.variant(result)
        label = "" if name == "-" else f"{name}: "
        if seen := result.comparison:
            loud = seen.verdict == Verdict.REGRESSED or seen.verdict in OPEN_VERDICTS
            text = str(seen)
            if loud:
                text = text.replace(seen.verdict, seen.verdict.upper(), 1)
            yield (
                label + text,
                ("red" if seen.verdict == Verdict.REGRESSED else "yellow") if loud else None,
            )
            yield from ((f"  {text}", "yellow") for text in remarks.new)
            if figures := formatting.before_and_after(seen):
                yield f"  {figures}", None
            if seen.verdict == Verdict.REGRESSED and not seen.gated:
                yield "  this fails nothing, since no tolerance was given", None
        else:
            yield from ((label + text, "yellow") for text in remarks.new)
        own = []
        if hotspots.is_wanted(result, results) and (times := hotspots.breakdown(result)):
            if label and not seen:
                yield label.rstrip(), None
            yield from ((f"  {text}", None) for text in times.lines())
            own = [text for text in remarks.known if sharers[text] == 1 and seen and seen.changes]
            yield from ((f"  {text}", "yellow") for text in own)
        if measured := formatting.what_ifs(result):
            yield label + measured, None
        if result.headroom is not None:
            yield f"{label}the loader could go {result.headroom:.2g} times as fast", None
        if faults := ", ".join(f"{n} {kind}" for kind, n in (result.faults or {}).items()):
            yield f"{label}faults served: {faults}", None
        unjudged = [check.name for check in result.checks if check.outcome == Outcome.NOT_EVALUATED]
        notes = [f"not evaluated on moto: {', '.join(unjudged)}"] if unjudged else []
        for warning in (*remarks.warnings, *notes):
            if warning not in own:
                warned.setdefault(warning, []).append(name)
    for warning, names in warned.items():
        which = "" if len(names) == len(results) else f" [{', '.join(names)}]"
        yield f"warning{which}: {warning}", "yellow"
