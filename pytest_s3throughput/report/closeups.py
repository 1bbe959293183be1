"""The few results whose profile and requests the page draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..model.labels import Outcome, Verdict
from ..model.result import Result
from .flames import Flame, flames_for
from .hotspots import Breakdown, breakdown
from .waterfall import Waterfall, waterfall_for

_A_SECTION = 4
_A_PAGE = 12
_ROWS = 10


@dataclass(frozen=True)
class CloseUp:
    table: Breakdown | None
    flames: list[Flame]
    waterfall: Waterfall | None

    @classmethod
    def of(cls, result: Result) -> CloseUp:
        return cls(breakdown(result, _ROWS), flames_for(result), waterfall_for(result.request_log))


def has_close_up(result: Result) -> bool:
    return bool(result.hotspots or result.stacks or result.request_log)


def chosen(sections: Sequence[tuple[Sequence[Result], Result]]) -> list[Result]:
    """Given each section's results and its best: the troubled, the best, a small one's rest."""
    ranked = []
    for results, best in sections:
        drawable = list(filter(has_close_up, results))
        troubled = sorted(filter(_is_troubled, drawable), key=lambda r: r.outcome != Outcome.FAILED)
        sound = [result for result in drawable if not _is_troubled(result)]
        if len(drawable) > _A_SECTION:
            sound = [result for result in sound if result is best]
        ranked += [(0, place, one) for place, one in enumerate(troubled[: _A_SECTION - len(sound)])]
        ranked += [(1, one is not best, one) for one in sound]
    return [result for *_, result in sorted(ranked, key=lambda entry: entry[:2])[:_A_PAGE]]


def _is_troubled(result: Result) -> bool:
    seen = result.comparison
    return result.outcome == Outcome.FAILED or bool(seen and seen.verdict == Verdict.REGRESSED)


def without_drawings(result: Result) -> Result:
    """Stacks and requests are most of a result, and too slow to redact for all."""
    seen = result.comparison and replace(result.comparison, stacks=[])
    return replace(result, stacks=[], request_log=[], comparison=seen)
