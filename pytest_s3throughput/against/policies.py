"""Whose turn is next when two revisions are compared, and what kind of turn it is.

docs/ci.md explains the method.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ..gate import headroom, slices, start
from ..gate.facts import COLD_RATE, START
from ..gate.glimpses import Glimpse, GlimpsedTrial
from ..gate.policy import Standing
from ..gate.sides import Sides, rate_after_start
from ..gate.slices import Cadence, Part, Slice, SlicedRounds, SlicePlan, Wanted
from ..meter.measure import Recordings, Rounds, has_stopped, next_side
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
from ..results.labels import Verdict
from ..results.result import Result

FAILURES = (Verdict.REGRESSED, Verdict.INCOMPARABLE)

BySide = Mapping[str, Recordings]


@dataclass(frozen=True, kw_only=True)
class Revisions(Rounds):
    """Tries short turns before whole rounds, since they give a verdict sooner."""

    tolerance: float
    glimpse: float | None
    """If set, a long first round is cut short after this many seconds, and a whole one follows."""
    is_over: Callable[[Recordings], bool]
    """Whether the test has failed already, so that a whole round would only take time."""
    may_pause: bool
    """Whether the other side may run in the middle of an epoch."""
    may_cut: bool
    """Whether an epoch may be ended early, to time another start-up instead."""
    may_launch: bool
    """Whether the sides are scripts, which can be launched again."""
    may_drop_step: bool
    """Whether the loaders may be read without their step."""

    def _next_measurement(self, recordings: Recordings) -> Turn | None:
        return (
            self.next_slice(recordings)
            or self._next_glimpse(recordings)
            or self._next_round(recordings)
            or self._next_launch(recordings)
            or self._next_without_step(recordings)
        )

    # Slices are short turns within an epoch, so that both sides meet the same noise. They follow
    # the first pair of rounds, and if those were glimpses also the first whole pair.

    def next_slice(self, recordings: Recordings) -> Turn | None:
        plans = _plans(recordings) if self.may_pause and not self.limits.fixed else None
        if not plans:
            return None
        sliced = sliced_rounds(recordings)
        if sliced.rounds and recordings[-1].turn.plan:  # A round since then has closed the epoch.
            of_base, of_candidate = sliced.rounds[-1]
            taken = {CANDIDATE: len(of_candidate), BASE: len(of_base)}
            is_pair_open = len(of_base) != len(of_candidate)
            if is_pair_open or self._epoch_goes_on(recordings, sliced):
                side = next_side(self.sides, taken)
                plan = replace(plans[side], round=len(sliced.rounds) - 1)
                return Turn(side, Purpose.SLICE, taken[side], plan)
        has_rounds_left = len(sliced.rounds) + 1 < self.limits.most
        is_wanted = self._wanted(recordings, sliced) is not Wanted.NOTHING
        if has_rounds_left and is_wanted and self.time.allows(0):
            plan = replace(plans[CANDIDATE], round=len(sliced.rounds))
            return Turn(CANDIDATE, Purpose.SLICE, 0, plan)
        return None

    def _epoch_goes_on(self, recordings: Recordings, sliced: SlicedRounds) -> bool:
        of_base, of_candidate = sliced.rounds[-1]
        if Part.CLOSING in (of_base[-1].part, of_candidate[-1].part):
            return False
        if len(of_candidate) == 1 or sliced.is_look:
            wanted = self._wanted(recordings, sliced)
            if wanted is Wanted.NOTHING or (wanted is Wanted.OPENINGS and self.may_cut):
                return False
        return self.time.allows(0)

    def _wanted(self, recordings: Recordings, sliced: SlicedRounds) -> Wanted:
        return slices.wanted(*_results(recordings), sliced, self.tolerance)

    # Glimpses are further short rounds in place of whole ones, if slices have left the rate open.

    def _next_glimpse(self, recordings: Recordings) -> Turn | None:
        glimpses = _glimpses(recordings)
        if not (self.may_pause and all(glimpses.values())) or has_stopped(recordings, BASE):
            return None

        def wants_pair() -> bool:
            has_rounds_left = len(glimpses[BASE]) + 1 < self.limits.most
            are_in_step = len(rounds_of(recordings, BASE)) == len(rounds_of(recordings, CANDIDATE))
            if not (has_rounds_left and are_in_step):
                return False
            sides = Sides.aligned(*_results(recordings), paired=True)
            return (
                GlimpsedTrial(sides, glimpsed_pairs(recordings), self.tolerance).wants_another()
                and self._standing(recordings) is not Standing.FINAL
                and self.time.allows(sum(recorded[-1].seconds for recorded in glimpses.values()))
            )

        length = glimpses[CANDIDATE][0].turn.glimpse
        return self._next_in_pairs(Purpose.GLIMPSE, glimpses, wants_pair, length)

    # The first round may be cut short, and is then followed by a whole one.

    def _next_round(self, recordings: Recordings) -> Turn | None:
        if _has_only_glimpsed(recordings) and self.is_over(recordings):
            return None
        turn = super()._next_measurement(recordings)
        return replace(turn, glimpse=self.glimpse) if turn and turn.number == 0 else turn

    def _needs_round(self, recordings: Recordings, compared: int) -> bool:
        if compared and _has_only_glimpsed(recordings):  # Only whole epochs give exact counts.
            rounds = rounds_of(recordings, CANDIDATE)
            return self.time.allows(rounds[-1].seconds) or self._slows_later(rounds)
        return super()._needs_round(recordings, max(compared - _has_glimpsed(recordings), 0))

    def _slows_later(self, rounds: Recordings) -> bool:
        """Return whether the candidate's whole epoch was slower than the glimpse of its start.

        Only the base's whole epoch can tell whether that is new, so no budget may leave it out.
        """
        first_epochs = [recording.epochs[0] for recording in rounds if recording.epochs]
        rates = [rate_after_start(epoch.whole) for epoch in first_epochs]
        return len(rates) > 1 and rates[1] < (1 - self.tolerance) * rates[0]

    # These follow the verdict on the rate.

    def _next_launch(self, recordings: Recordings) -> Turn | None:
        """Launch both scripts again, while the candidate's start or cold read seems slower."""
        results = summarize_pair(recordings) if self.may_launch else None
        if not results or has_stopped(recordings, BASE):
            return None

        def has_rate_regressed() -> bool:
            comparison = self.judge(recordings).comparison
            if not comparison or comparison.decided_by in (START, COLD_RATE):
                return False
            return comparison.verdict == Verdict.REGRESSED

        def wants_pair() -> bool:
            has_cache = slices.shows_cache(*results, sliced_rounds(recordings))
            return (
                start.needs_launch(*results, self.tolerance, has_cache)
                and not has_rate_regressed()
                and self.time.allows(sum(result.starts[-1] + result.seconds for result in results))
            )

        return self._next_in_pairs(Purpose.START, _by_side(launches_of(recordings)), wants_pair)

    def _next_without_step(self, recordings: Recordings) -> Turn | None:
        """Read both loaders alone for a short round, if the step has set the pace of a pass."""
        results = summarize_pair(recordings) if self.may_drop_step else None
        if not results or problems_in(recordings) or not headroom.may_be_hidden(results[0]):
            return None
        sides = Sides.aligned(*results, paired=True)

        def wants_pair() -> bool:
            if not headroom.needs_another(sides, pairs_without_step(recordings)):
                return False
            comparison = self.judge(recordings).comparison
            return comparison is not None and comparison.verdict not in FAILURES

        so_far = _by_side(taken_for(Purpose.NO_STEP, recordings))
        length = None if sides.added_buffer else self.glimpse
        return self._next_in_pairs(Purpose.NO_STEP, so_far, wants_pair, length)

    def _next_profile(self, recordings: Recordings) -> Turn | None:
        """Cut a profile as the first round was cut, but not before the slices' first large loss."""
        turn = super()._next_profile(recordings)
        rounds = (recording for recording in recordings if recording.is_round and recording.epochs)
        cut = [recording.turn for recording in rounds if recording.epochs[0].is_cut_short]
        if not (turn and cut):
            return turn
        seconds = max(cut[0].glimpse or 0.0, sliced_rounds(recordings).seconds_to_loss())
        return replace(turn, glimpse=seconds)

    def _next_in_pairs(
        self,
        purpose: Purpose,
        so_far: BySide,
        wants_pair: Callable[[], bool],
        glimpse: float | None = None,
    ) -> Turn | None:
        """Complete an open pair of turns, or begin another if that is wanted."""
        taken = {side: len(recordings) for side, recordings in so_far.items()}
        if taken[BASE] == taken[CANDIDATE] and not wants_pair():
            return None
        side = next_side(self.sides, taken)
        return Turn(side, purpose, taken[side], glimpse=glimpse)


def _results(recordings: Recordings) -> tuple[Result, Result]:
    results = summarize_pair(recordings)
    assert results, "each side has run a round before any shorter turn"
    return results


def _has_glimpsed(recordings: Recordings) -> bool:
    return any(recording.is_glimpse and recording.is_round for recording in recordings)


def _has_only_glimpsed(recordings: Recordings) -> bool:
    """Return whether a first round was cut short, and some side has not run another since."""
    fewest = min(len(rounds_of(recordings, side)) for side in (BASE, CANDIDATE))
    return fewest < 2 and _has_glimpsed(recordings)


def _plans(recordings: Recordings) -> dict[str, SlicePlan] | None:
    """Return how to cut each side's epoch, or None if slices are not possible any more."""
    if has_stopped(recordings, BASE) or any(map(_is_off_plan, recordings)):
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


# The gate is given the short turns in pairs.


def sliced_rounds(recordings: Recordings) -> SlicedRounds:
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
    return SlicedRounds(list(rounds.values()), samples)


def glimpsed_pairs(recordings: Recordings) -> list[Glimpse]:
    pairs = _first_epochs(_glimpses(recordings))
    return [Glimpse(base.whole, candidate.whole) for base, candidate in pairs]


def pairs_without_step(recordings: Recordings) -> list[Glimpse]:
    pairs = _first_epochs(_by_side(taken_for(Purpose.NO_STEP, recordings)))
    return [Glimpse(base.figures, candidate.figures) for base, candidate in pairs]


def _glimpses(recordings: Recordings) -> BySide:
    """Return each side's first round if that was cut short, and then its further short rounds."""
    firsts = [recording for recording in recordings if recording.is_round and recording.is_glimpse]
    return _by_side([*firsts, *taken_for(Purpose.GLIMPSE, recordings)])


def _by_side(recordings: Recordings) -> BySide:
    return {side: of_side(recordings, side) for side in (CANDIDATE, BASE)}


def _first_epochs(so_far: BySide) -> list[tuple[EpochRecord, EpochRecord]]:
    """Return the base's and the candidate's first epoch in each pair."""
    return [
        (base.epochs[0], candidate.epochs[0])
        for base, candidate in zip(so_far[BASE], so_far[CANDIDATE], strict=False)
        if base.epochs and candidate.epochs
    ]
