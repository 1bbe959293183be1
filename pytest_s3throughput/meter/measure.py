"""The only measuring loop, and the policies that say whose turn is next."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from ..gate.compare import Judgement
from ..gate.policy import Budget, RoundPolicy, Standing
from .recording import BASE, CANDIDATE, Purpose, Recording, Turn, of_side, rounds_of

if TYPE_CHECKING:
    from ..ranks import RankGroup

_log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class Rounds:
    """Whole rounds until the verdict is clear, and then a profile of each side if one is wanted."""

    sides: Sequence[str]
    """The sides, in the order of their first round."""
    limits: RoundPolicy
    time: TimeLimit
    judge: Callable[[Recordings], Judgement]
    wants_profile: Callable[[], bool]

    def next_turn(self, recordings: Recordings) -> Turn | None:
        if any(recording.error for recording in recordings):
            return None
        return self._next_measurement(recordings) or self._next_profile(recordings)

    def _next_measurement(self, recordings: Recordings) -> Turn | None:
        taken = {side: len(rounds_of(recordings, side)) for side in self.sides}
        if not has_stopped(recordings, BASE) and self._needs_round(recordings, min(taken.values())):
            side = next_side(self.sides, taken)
            return Turn(side, number=taken[side])
        # These need no partner. They are for `rounds=`, or for a baseline that is to be saved.
        rounds = rounds_of(recordings, CANDIDATE)
        if self.limits.owes(sum(not recording.is_glimpse for recording in rounds)):
            return Turn(number=taken[CANDIDATE])
        return None

    def _needs_round(self, recordings: Recordings, compared: int) -> bool:
        """Return whether the verdict needs more than the rounds that every side has `compared`."""
        if compared == 0:
            return True
        limits = replace(self.limits, least=1)
        if not limits.wants_another(compared, lambda: self._standing(recordings)):
            return False
        rounds = [rounds_of(recordings, side) for side in self.sides]
        if len(rounds[0]) != len(rounds[-1]):  # The budget allowed for this pair when it began.
            return not self.time.has_run_out
        return self.time.allows(sum(recorded[-1].seconds for recorded in rounds))

    def _standing(self, recordings: Recordings) -> Standing:
        judged = self.judge(recordings)
        _log.debug("%s: %s", recordings[0].sources.test, judged.comparison)
        return judged.standing

    def _next_profile(self, recordings: Recordings) -> Turn | None:
        """Profile the candidate first, since the base's profile is only of use beside that one."""
        profiles = [recording for recording in recordings if recording.is_profiled]
        of_candidate = of_side(profiles, CANDIDATE)
        if not of_candidate:
            return Turn(CANDIDATE, Purpose.PROFILE) if self.wants_profile() else None
        has_base = BASE in self.sides and not has_stopped(recordings, BASE)
        is_due = has_base and of_candidate[0].epochs and not of_side(profiles, BASE)
        return Turn(BASE, Purpose.PROFILE) if is_due else None
