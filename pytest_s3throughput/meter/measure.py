"""The only measuring loop, and the policies that say whose turn is next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from ..gate import headroom, slices, start
from ..gate.glimpses import Glimpse, GlimpsedTrial
from ..gate.policy import Budget, RoundPolicy, Standing
from ..gate.sides import Sides, rate_after_start
from ..gate.slices import Wanted
from ..gate.statistics import DEFAULT_TOLERANCE
from ..results.result import Cadence, Part, Slice, SlicePlan
from .recording import BASE, CANDIDATE, Purpose, Recording, Turn, launches_of, of_side, rounds_of
from .summary import summarize_pair

if TYPE_CHECKING:
    from ..ranks import RankGroup


class Side(Protocol):
    """A loader, a checkpoint, or either of them at another revision."""

    def take_turn(self, turn: Turn) -> Recording: ...


class Policy(Protocol):
    def next_turn(self, recordings: Sequence[Recording]) -> Turn | None:
        """Return the turn to take after these, or None if they are enough."""


def measure(sides: Mapping[str, Side], policy: Policy, recordings: list[Recording]) -> Turn | None:
    """Add to `recordings` until the policy is content, and then return None.

    A loop that the user owns cannot be called, so it is not among the `sides`. When such a side
    is next, its turn is returned, and the caller comes back here once that turn has been taken.
    """
    while (turn := policy.next_turn(recordings)) and turn.side in sides:
        recordings.append(sides[turn.side].take_turn(turn))
    return turn


# All that a policy knows of the past is in the recordings.

Recordings = Sequence[Recording]


class TimeLimit:
    """One measurement's view of --throughput-budget. All ranks get the same answers."""

    def __init__(self, budget: Budget | None, ranks: RankGroup | None) -> None:
        self.has_run_out = False
        self._budget = budget
        self._ranks = ranks

    def allows(self, seconds: float) -> bool:
        if self._budget and not self.has_run_out:
            fits = self._budget.allows(seconds)
            self.has_run_out = not all(self._ranks.gather(fits) if self._ranks else [fits])
        return not self.has_run_out


@dataclass(frozen=True)
class InOrder:
    """Follows the first of several policies that wants a turn."""

    policies: Sequence[Policy]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        if any(recording.error for recording in recordings):
            return None
        for policy in self.policies:
            if turn := policy.next_turn(recordings):
                return turn
        return None


@dataclass(frozen=True)
class EachOnce:
    turns: Sequence[Turn]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        taken = {recording.turn for recording in recordings}
        return next((turn for turn in self.turns if turn not in taken), None)


def _next_side(sides: Sequence[str], taken: dict[str, int]) -> str:
    """Choose in ABBA order, so that neither side always has the warmer machine."""
    fewest = min(taken.values())
    order = sides if fewest % 2 == 0 else reversed(sides)
    return next(side for side in order if taken[side] == fewest)


def _has_stopped(recordings: Recordings, side: str) -> bool:
    return any(recording.problem for recording in recordings if recording.turn.side == side)


def _has_glimpsed(recordings: Recordings) -> bool:
    return any(recording.is_glimpse and recording.is_round for recording in recordings)


def _has_only_glimpsed(recordings: Recordings) -> bool:
    """Return whether a first round was cut short, and some side has not run another since."""
    fewest = min(len(rounds_of(recordings, side)) for side in (BASE, CANDIDATE))
    return fewest < 2 and _has_glimpsed(recordings)


@dataclass(frozen=True)
class Rounds:
    """Whole rounds, until the verdict is clear and the candidate has run all that it owes."""

    sides: Sequence[str]
    """In the order of their first round."""
    limits: RoundPolicy
    standing: Callable[[Recordings], Standing]
    time: TimeLimit
    glimpse: float | None = None
    """If set, a long first round is cut short after this many seconds, and a whole one follows."""
    is_over: Callable[[Recordings], bool] = field(default=lambda recordings: False)
    """Whether the test has failed already, so that a whole round would only take time."""
    tolerance: float = DEFAULT_TOLERANCE

    def next_turn(self, recordings: Recordings) -> Turn | None:
        taken = {side: len(rounds_of(recordings, side)) for side in self.sides}
        if _has_only_glimpsed(recordings) and self.is_over(recordings):
            return None
        if self._verdict_needs_round(recordings, taken):
            side = _next_side(self.sides, taken)
            return Turn(side, number=taken[side], glimpse=None if taken[side] else self.glimpse)
        # These need no partner. They are for `rounds=`, or for a baseline that is to be saved.
        rounds = rounds_of(recordings, CANDIDATE)
        if self.limits.owes(sum(not recording.is_glimpse for recording in rounds)):
            return Turn(number=taken[CANDIDATE])
        return None

    def _verdict_needs_round(self, recordings: Recordings, taken: dict[str, int]) -> bool:
        if _has_stopped(recordings, BASE):
            return False
        complete = min(taken.values())
        if complete == 0:
            return True
        if _has_only_glimpsed(recordings):  # Only whole epochs give exact counts.
            rounds = rounds_of(recordings, CANDIDATE)
            return self.time.allows(rounds[-1].seconds) or self._slows_later(rounds)
        complete -= _has_glimpsed(recordings)
        limits = replace(self.limits, least=1)
        if not limits.wants_another(complete, lambda: self.standing(recordings)):
            return False
        if len(set(taken.values())) > 1:  # The budget allowed for this pair when it began.
            return not self.time.has_run_out
        seconds = sum(rounds_of(recordings, side)[-1].seconds for side in self.sides)
        return self.time.allows(seconds)

    def _slows_later(self, rounds: Recordings) -> bool:
        """Return whether the candidate's whole epoch was slower than the glimpse of its start.

        Only the base's whole epoch can tell whether that is new, so no budget may leave it out.
        """
        first_epochs = [recording.epochs[0] for recording in rounds if recording.epochs]
        rates = [rate_after_start(epoch.whole) for epoch in first_epochs]
        return len(rates) > 1 and rates[1] < (1 - self.tolerance) * rates[0]


@dataclass(frozen=True)
class Slices:
    """Short turns within an epoch, so that both sides meet the same noise.

    They follow the first pair of rounds, and if those were glimpses also the first whole pair.
    """

    limits: RoundPolicy
    tolerance: float
    time: TimeLimit
    may_cut: bool
    """Whether an epoch may be ended early, to time another start-up instead."""

    def next_turn(self, recordings: Recordings) -> Turn | None:
        plans = self._plans(recordings)
        if not plans:
            return None
        sliced = sliced_rounds(recordings)
        if sliced.rounds and recordings[-1].turn.plan:  # A round since then has closed the epoch.
            of_base, of_candidate = sliced.rounds[-1]
            taken = {CANDIDATE: len(of_candidate), BASE: len(of_base)}
            is_pair_open = len(of_base) != len(of_candidate)
            if is_pair_open or self._epoch_goes_on(recordings, sliced):
                side = _next_side((CANDIDATE, BASE), taken)
                plan = replace(plans[side], round=len(sliced.rounds) - 1)
                return Turn(side, Purpose.SLICE, taken[side], plan)
        has_rounds_left = len(sliced.rounds) + 1 < self.limits.most
        is_wanted = self._wanted(recordings, sliced) is not Wanted.NOTHING
        if has_rounds_left and is_wanted and self.time.allows(0):
            plan = replace(plans[CANDIDATE], round=len(sliced.rounds))
            return Turn(CANDIDATE, Purpose.SLICE, 0, plan)
        return None

    def _plans(self, recordings: Recordings) -> dict[str, SlicePlan] | None:
        """Return how to cut each side's epoch, or None if slices are not possible any more."""
        if (
            self.limits.fixed
            or _has_stopped(recordings, BASE)
            or any(map(_is_off_plan, recordings))
        ):
            return None
        cadences = []
        rates = []
        has_replaced_glimpses = _has_glimpsed(recordings) and not _has_only_glimpsed(recordings)
        for side in (BASE, CANDIDATE):
            rounds = rounds_of(recordings, side)[has_replaced_glimpses:]
            if len(rounds) != 1 or len(rounds[0].epochs) != 1 or rounds[0].sources.workload.faults:
                return None
            (epoch,) = rounds[0].epochs
            if epoch.cadence is None:
                return None
            cadences.append(epoch.cadence)
            rates.append(epoch.figures.samples_per_second)
        plans = slices.plans(cadences, rates)
        return dict(zip((BASE, CANDIDATE), plans, strict=True)) if plans else None

    def _epoch_goes_on(self, recordings: Recordings, sliced: slices.SlicedRounds) -> bool:
        of_base, taken = sliced.rounds[-1]
        if Part.CLOSING in (of_base[-1].part, taken[-1].part):
            return False
        if len(taken) == 1 or sliced.is_look:
            wanted = self._wanted(recordings, sliced)
            if wanted is Wanted.NOTHING:
                return False
            if wanted is Wanted.OPENINGS and self.may_cut:
                return False
        return self.time.allows(0)

    def _wanted(self, recordings: Recordings, sliced: slices.SlicedRounds) -> Wanted:
        results = summarize_pair(recordings)
        assert results
        return slices.wanted(*results, sliced, self.tolerance)


def _is_off_plan(recording: Recording) -> bool:
    """Return whether this slice shows a loop that ended sooner than it did in its whole round."""
    turn = recording.turn
    if not turn.plan:
        return False
    if not recording.slice:
        return True
    if turn.plan.cadence.is_open_ended:  # Its whole round did not show where it ends.
        return False
    return recording.slice.part is Part.CLOSING and turn.number < turn.plan.pauses


def sliced_rounds(recordings: Recordings) -> slices.SlicedRounds:
    rounds: defaultdict[int, tuple[list[Slice], list[Slice]]] = defaultdict(lambda: ([], []))
    cadences: dict[str, Cadence] = {}
    for recording in recordings:
        if recording.slice and recording.turn.plan:
            cadences[recording.turn.side] = recording.turn.plan.cadence
            of_base, of_candidate = rounds[recording.turn.plan.round]
            own = of_base if recording.turn.side == BASE else of_candidate
            own.append(recording.slice)
    samples = None
    if BASE in cadences and all(cadence.is_foreseeable for cadence in cadences.values()):
        samples = cadences[BASE].batches * cadences[BASE].batch_size
    return slices.SlicedRounds(list(rounds.values()), samples)


@dataclass(frozen=True)
class Glimpses:
    """Further short rounds in place of whole ones, if slices have left the rate open."""

    limits: RoundPolicy
    tolerance: float
    time: TimeLimit
    standing: Callable[[Recordings], Standing]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        glimpses = {side: _glimpses_of(recordings, side) for side in (CANDIDATE, BASE)}
        if not all(glimpses.values()) or _has_stopped(recordings, BASE):
            return None
        taken = {side: len(recorded) for side, recorded in glimpses.items()}
        is_pair_open = taken[BASE] != taken[CANDIDATE]
        if not is_pair_open:
            seconds = sum(recorded[-1].seconds for recorded in glimpses.values())
            has_rounds_left = taken[BASE] + 1 < self.limits.most
            if not (has_rounds_left and self._is_wanted(recordings) and self.time.allows(seconds)):
                return None
        side = _next_side((CANDIDATE, BASE), taken)
        return Turn(side, Purpose.GLIMPSE, taken[side], glimpse=glimpses[side][0].turn.glimpse)

    def _is_wanted(self, recordings: Recordings) -> bool:
        if len(rounds_of(recordings, BASE)) != len(rounds_of(recordings, CANDIDATE)):
            return False
        results = summarize_pair(recordings)
        assert results
        sides = Sides.aligned(*results, paired=True)
        trial = GlimpsedTrial(sides, glimpsed_pairs(recordings), self.tolerance)
        return trial.wants_another() and self.standing(recordings) is not Standing.FINAL


def _glimpses_of(recordings: Recordings, side: str) -> list[Recording]:
    """Return the side's first round if that was cut short, and then its further short rounds."""
    return [
        recording
        for recording in recordings
        if recording.turn.side == side
        and (
            recording.turn.purpose is Purpose.GLIMPSE
            or (recording.is_round and recording.is_glimpse)
        )
    ]


def glimpsed_pairs(recordings: Recordings) -> list[Glimpse]:
    pairs = zip(_glimpses_of(recordings, BASE), _glimpses_of(recordings, CANDIDATE), strict=False)
    return [
        Glimpse(base.epochs[0].whole, candidate.epochs[0].whole)
        for base, candidate in pairs
        if base.epochs and candidate.epochs
    ]


@dataclass(frozen=True)
class Starts:
    """Further launches of a script, while the candidate's start or cold read seems slower."""

    tolerance: float
    time: TimeLimit
    has_failed: Callable[[Recordings], bool]
    """Whether the loader's rate has decided the verdict already."""

    def next_turn(self, recordings: Recordings) -> Turn | None:
        before = launches_of(of_side(recordings, BASE))
        after = launches_of(of_side(recordings, CANDIDATE))
        results = summarize_pair(recordings)
        if not results or _has_stopped(recordings, BASE):
            return None
        taken = {CANDIDATE: len(after), BASE: len(before)}
        is_pair_open = len(before) != len(after)
        has_cache = slices.shows_cache(*results, sliced_rounds(recordings))
        if is_pair_open or (
            start.needs_launch(*results, self.tolerance, has_cache)
            and not self.has_failed(recordings)
            and self.time.allows(sum(result.starts[-1] + result.seconds for result in results))
        ):
            side = _next_side((CANDIDATE, BASE), taken)
            return Turn(side, Purpose.START, taken[side])
        return None


@dataclass(frozen=True)
class WithoutStep:
    """Short rounds of both loaders alone, after a pass in which the step set the pace."""

    glimpse: float | None
    has_failed: Callable[[Recordings], bool]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        results = summarize_pair(recordings)
        if not (results and headroom.may_be_hidden(results[0])):
            return None
        if _has_stopped(recordings, BASE) or _has_stopped(recordings, CANDIDATE):
            return None
        sides = Sides.aligned(*results, paired=True)
        taken = {side: len(_without_step(recordings, side)) for side in (CANDIDATE, BASE)}
        is_pair_open = taken[BASE] != taken[CANDIDATE]
        if not (is_pair_open or headroom.needs_another(sides, pairs_without_step(recordings))):
            return None
        if self.has_failed(recordings):
            return None
        side = _next_side((CANDIDATE, BASE), taken)
        glimpse = None if sides.added_buffer else self.glimpse
        return Turn(side, Purpose.NO_STEP, taken[side], glimpse=glimpse)


def _without_step(recordings: Recordings, side: str) -> list[Recording]:
    return [
        recording
        for recording in of_side(recordings, side)
        if recording.turn.purpose is Purpose.NO_STEP
    ]


def pairs_without_step(recordings: Recordings) -> list[Glimpse]:
    pairs = zip(_without_step(recordings, BASE), _without_step(recordings, CANDIDATE), strict=False)
    return [
        Glimpse(base.epochs[0].figures, candidate.epochs[0].figures)
        for base, candidate in pairs
        if base.epochs and candidate.epochs
    ]


@dataclass(frozen=True)
class Profiles:
    """A profiled round of each side. The base's is only of use beside the candidate's."""

    sides: Sequence[str]
    is_wanted: Callable[[], bool]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        profiles = [
            recording for recording in of_side(recordings, CANDIDATE) if recording.is_profiled
        ]
        glimpses = (recording.turn.glimpse for recording in recordings if recording.is_glimpse)
        glimpse = next(glimpses, None)
        if not profiles:
            return Turn(CANDIDATE, Purpose.PROFILE, glimpse=glimpse) if self.is_wanted() else None
        if BASE not in self.sides or not profiles[0].epochs or _has_stopped(recordings, BASE):
            return None
        if any(recording.is_profiled for recording in of_side(recordings, BASE)):
            return None
        return Turn(BASE, Purpose.PROFILE, glimpse=glimpse)
