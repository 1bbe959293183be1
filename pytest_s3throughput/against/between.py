"""A comparison of two commits, in which the working tree takes no turn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..gate.policy import Budget
from ..meter.measure import Policy, Recordings, Side
from ..meter.measurement import Measurement
from ..meter.monitor import Monitor
from ..meter.recording import CANDIDATE, Purpose, Turn
from ..results.errors import PipelineError
from .messages import Goal, Reply
from .sides import Base, Leader, RemoteSide

# An estimate that only steers a search needs no verdict, which near the tolerance takes minutes.
_PAIRS_FOR_ESTIMATE = 11
_ROUNDS_FOR_ESTIMATE = 5
_OTHER_COMMIT = "other commit"
"""Marks a goal for the candidate's process, since each process knows itself as the candidate."""


class Between(Leader):
    """Leads two other processes. Unless it `is_final`, it stops early and takes no profile."""

    def __init__(
        self, monitor: Monitor, budget: Budget | None, base: Base, candidate: Base, is_final: bool
    ) -> None:
        def ask(goal: Goal) -> Reply:
            asked = candidate if goal.turn.side == _OTHER_COMMIT else base
            assert asked.ask
            return asked.ask(replace(goal, turn=replace(goal.turn, side=CANDIDATE)))

        warnings = [*base.warnings, *candidate.warnings]
        super().__init__(monitor, budget, replace(base, ask=ask, warnings=warnings))
        self.candidate = candidate.revision
        self._is_final = is_final
        self._begun: set[Measurement] = set()

    def take_turns(self, measurement: Measurement, sides: Mapping[str, Side]) -> None:
        if measurement.partner:  # Its two loaders are compared with each other.
            return super().take_turns(measurement, sides)
        if measurement not in self._begun:
            self._begun.add(measurement)
            measurement.recordings.clear()  # A watched loop has run once, in the working tree.
            if not self._is_final:
                most = min(measurement.limits.most, _ROUNDS_FOR_ESTIMATE)
                measurement.limits = replace(measurement.limits, most=most)
        if not measurement.has_own_base:
            sides = {CANDIDATE: RemoteSide(lambda turn: self._ask_candidate(measurement, turn))}
        return super().take_turns(measurement, sides)

    def _ask_candidate(self, measurement: Measurement, turn: Turn) -> Reply:
        reply = self._ask(measurement.name, replace(turn, side=_OTHER_COMMIT))
        if not reply.recording and turn.purpose is not Purpose.PROFILE:
            raise PipelineError(reply.problem or "it gave no figures")
        return reply

    def policy(self, measurement: Measurement) -> Policy:
        policy = super().policy(measurement)
        return policy if self._is_final else _Estimate(policy)

    def _wants_profile(self, measurement: Measurement) -> bool:
        return self._is_final and super()._wants_profile(measurement)

    def before_result(self, measurement: Measurement) -> None:
        """Do nothing, since the result that a watched loop reads is the working tree's."""


@dataclass(frozen=True)
class _Estimate:
    """Follows a policy until there are enough slices for an estimate."""

    policy: Policy

    def next_turn(self, recordings: Recordings) -> Turn | None:
        turn = self.policy.next_turn(recordings)
        slices = sum(recording.turn.purpose is Purpose.SLICE for recording in recordings)
        is_enough = turn and turn.purpose is Purpose.SLICE and slices >= 2 * _PAIRS_FOR_ESTIMATE
        return None if is_enough else turn
