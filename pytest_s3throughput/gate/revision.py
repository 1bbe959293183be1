"""The former entry points, until their callers use `compare.compare` and `slices.wanted`."""

from __future__ import annotations

from ..results.metrics import RATE
from ..results.result import Result
from .compare import Judgement, Tolerances, compare
from .facts import Against
from .slices import SlicedRounds, Wanted, wanted


def wants_slices(before: Result, after: Result, slices: SlicedRounds, limits: Tolerances) -> bool:
    return wanted(before, after, slices, limits[RATE]) is not Wanted.NOTHING


def lacks_only_openings(before: Result, after: Result, slices: SlicedRounds, limit: float) -> bool:
    return wanted(before, after, slices, limit) is Wanted.OPENINGS


def against_revision(
    before: Result, after: Result, slices: SlicedRounds, tolerances: Tolerances, budget: int
) -> Judgement:
    return compare(before, after, tolerances, budget, Against.REVISION, slices)
