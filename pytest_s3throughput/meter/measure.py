"""The only measuring loop, and the policies that say whose turn is next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from ..gate.policy import Budget, RoundPolicy, Standing
from ..gate.sides import rate_after_start
from ..gate.statistics import DEFAULT_TOLERANCE
from .recording import BASE, CANDIDATE, Purpose, Recording, Turn, of_side, rounds_of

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


def next_side(sides: Sequence[str], taken: dict[str, int]) -> str:
    """Choose in ABBA order, so that neither side always has the warmer machine."""
    fewest = min(taken.values())
    order = sides if fewest % 2 == 0 else reversed(sides)
    return next(side for side in order if taken[side] == fewest)


def has_stopped(recordings: Recordings, side: str) -> bool:
    return any(recording.problem for recording in recordings if recording.turn.side == side)


def has_glimpsed(recordings: Recordings) -> bool:
    return any(recording.is_glimpse and recording.is_round for recording in recordings)


def has_only_glimpsed(recordings: Recordings) -> bool:
    """Return whether a first round was cut short, and some side has not run another since."""
    fewest = min(len(rounds_of(recordings, side)) for side in (BASE, CANDIDATE))
    return fewest < 2 and has_glimpsed(recordings)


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
        if has_only_glimpsed(recordings) and self.is_over(recordings):
            return None
        if self._verdict_needs_round(recordings, taken):
            side = next_side(self.sides, taken)
            return Turn(side, number=taken[side], glimpse=None if taken[side] else self.glimpse)
        # These need no partner. They are for `rounds=`, or for a baseline that is to be saved.
        rounds = rounds_of(recordings, CANDIDATE)
        if self.limits.owes(sum(not recording.is_glimpse for recording in rounds)):
            return Turn(number=taken[CANDIDATE])
        return None

    def _verdict_needs_round(self, recordings: Recordings, taken: dict[str, int]) -> bool:
        if has_stopped(recordings, BASE):
            return False
        complete = min(taken.values())
        if complete == 0:
            return True
        if has_only_glimpsed(recordings):  # Only whole epochs give exact counts.
            rounds = rounds_of(recordings, CANDIDATE)
            return self.time.allows(rounds[-1].seconds) or self._slows_later(rounds)
        complete -= has_glimpsed(recordings)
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
class Profiles:
    """A profiled round of each side. The base's is only of use beside the candidate's."""

    sides: Sequence[str]
    is_wanted: Callable[[], bool]
    seconds: Callable[[Recordings], float | None] = field(default=lambda recordings: None)
    """Gives the length of a profile that is to be cut short."""

    def next_turn(self, recordings: Recordings) -> Turn | None:
        profiles = [
            recording for recording in of_side(recordings, CANDIDATE) if recording.is_profiled
        ]
        glimpse = self.seconds(recordings)
        if not profiles:
            return Turn(CANDIDATE, Purpose.PROFILE, glimpse=glimpse) if self.is_wanted() else None
        if BASE not in self.sides or not profiles[0].epochs or has_stopped(recordings, BASE):
            return None
        if any(recording.is_profiled for recording in of_side(recordings, BASE)):
            return None
        return Turn(BASE, Purpose.PROFILE, glimpse=glimpse)
