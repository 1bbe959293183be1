"""The policies that only a comparison of revisions has, beside whole rounds and profiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ..gate import headroom, slices, start
from ..gate.glimpses import Glimpse, GlimpsedTrial
from ..gate.policy import RoundPolicy, Standing
from ..gate.sides import Sides
from ..gate.slices import Wanted
from ..meter.measure import (
    Recordings,
    TimeLimit,
    has_glimpsed,
    has_only_glimpsed,
    has_stopped,
    next_side,
)
from ..meter.recording import (
    BASE,
    CANDIDATE,
    EpochRecord,
    Purpose,
    Recording,
    Turn,
    launches_of,
    of_side,
    problems_in,
    rounds_of,
    taken_for,
)
from ..meter.summary import summarize_pair
from ..results.result import Cadence, Part, Slice, SlicePlan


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
                side = next_side((CANDIDATE, BASE), taken)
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
        if self.limits.fixed or has_stopped(recordings, BASE) or any(map(_is_off_plan, recordings)):
            return None
        cadences = []
        rates = []
        has_replaced_glimpses = has_glimpsed(recordings) and not has_only_glimpsed(recordings)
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


def seconds_of_profile(recordings: Recordings) -> float | None:
    """Cut a profile as the first round was cut, but not before the slices' first large loss."""
    rounds = (recording for recording in recordings if recording.is_round and recording.epochs)
    cut = [recording.turn for recording in rounds if recording.epochs[0].is_cut_short]
    if not cut:
        return None
    return max(cut[0].glimpse or 0.0, sliced_rounds(recordings).seconds_to_loss())


# The other policies add pairs of turns, one turn for each side.

BySide = Mapping[str, Recordings]


def _next_in_pairs(
    purpose: Purpose, so_far: BySide, wants_pair: Callable[[], bool], glimpse: float | None = None
) -> Turn | None:
    """Complete an open pair, or begin another if that is wanted."""
    taken = {side: len(recordings) for side, recordings in so_far.items()}
    if taken[BASE] == taken[CANDIDATE] and not wants_pair():
        return None
    side = next_side((CANDIDATE, BASE), taken)
    return Turn(side, purpose, taken[side], glimpse=glimpse)


def _by_side(recordings: Recordings) -> BySide:
    return {side: of_side(recordings, side) for side in (CANDIDATE, BASE)}


def _first_epochs(so_far: BySide) -> list[tuple[EpochRecord, EpochRecord]]:
    """Return the base's and the candidate's first epoch in each pair."""
    return [
        (base.epochs[0], candidate.epochs[0])
        for base, candidate in zip(so_far[BASE], so_far[CANDIDATE], strict=False)
        if base.epochs and candidate.epochs
    ]


@dataclass(frozen=True)
class Glimpses:
    """Further short rounds in place of whole ones, if slices have left the rate open."""

    limits: RoundPolicy
    tolerance: float
    time: TimeLimit
    standing: Callable[[Recordings], Standing]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        glimpses = _glimpses(recordings)
        if not all(glimpses.values()) or has_stopped(recordings, BASE):
            return None

        def wants_pair() -> bool:
            seconds = sum(recorded[-1].seconds for recorded in glimpses.values())
            has_rounds_left = len(glimpses[BASE]) + 1 < self.limits.most
            return has_rounds_left and self._is_wanted(recordings) and self.time.allows(seconds)

        length = glimpses[CANDIDATE][0].turn.glimpse
        return _next_in_pairs(Purpose.GLIMPSE, glimpses, wants_pair, length)

    def _is_wanted(self, recordings: Recordings) -> bool:
        if len(rounds_of(recordings, BASE)) != len(rounds_of(recordings, CANDIDATE)):
            return False
        results = summarize_pair(recordings)
        assert results
        sides = Sides.aligned(*results, paired=True)
        trial = GlimpsedTrial(sides, glimpsed_pairs(recordings), self.tolerance)
        return trial.wants_another() and self.standing(recordings) is not Standing.FINAL


def _glimpses(recordings: Recordings) -> BySide:
    """Return each side's first round if that was cut short, and then its further short rounds."""
    firsts = [recording for recording in recordings if recording.is_round and recording.is_glimpse]
    return _by_side([*firsts, *taken_for(Purpose.GLIMPSE, recordings)])


def glimpsed_pairs(recordings: Recordings) -> list[Glimpse]:
    pairs = _first_epochs(_glimpses(recordings))
    return [Glimpse(base.whole, candidate.whole) for base, candidate in pairs]


@dataclass(frozen=True)
class Starts:
    """Further launches of a script, while the candidate's start or cold read seems slower."""

    tolerance: float
    time: TimeLimit
    has_failed: Callable[[Recordings], bool]
    """Whether the loader's rate has decided the verdict already."""

    def next_turn(self, recordings: Recordings) -> Turn | None:
        results = summarize_pair(recordings)
        if not results or has_stopped(recordings, BASE):
            return None

        def wants_pair() -> bool:
            has_cache = slices.shows_cache(*results, sliced_rounds(recordings))
            return (
                start.needs_launch(*results, self.tolerance, has_cache)
                and not self.has_failed(recordings)
                and self.time.allows(sum(result.starts[-1] + result.seconds for result in results))
            )

        return _next_in_pairs(Purpose.START, _by_side(launches_of(recordings)), wants_pair)


@dataclass(frozen=True)
class WithoutStep:
    """Short rounds of both loaders alone, after a pass in which the step set the pace."""

    glimpse: float | None
    has_failed: Callable[[Recordings], bool]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        results = summarize_pair(recordings)
        if not results or problems_in(recordings) or not headroom.may_be_hidden(results[0]):
            return None
        sides = Sides.aligned(*results, paired=True)

        def wants_pair() -> bool:
            is_open = headroom.needs_another(sides, pairs_without_step(recordings))
            return is_open and not self.has_failed(recordings)

        so_far = _by_side(taken_for(Purpose.NO_STEP, recordings))
        length = None if sides.added_buffer else self.glimpse
        return _next_in_pairs(Purpose.NO_STEP, so_far, wants_pair, length)


def pairs_without_step(recordings: Recordings) -> list[Glimpse]:
    pairs = _first_epochs(_by_side(taken_for(Purpose.NO_STEP, recordings)))
    return [Glimpse(base.figures, candidate.figures) for base, candidate in pairs]
