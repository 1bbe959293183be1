"""The gate of the base revision's pytest, which takes the turns that the candidate asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..gate.compare import Judgement, main_figures
from ..meter.gating import Gate, MeterConfig
from ..meter.measure import Policy
from ..meter.measurement import Measurement
from ..meter.monitor import Monitor
from ..meter.options import ReadingOptions
from ..meter.policy import EachOnce, Recordings
from ..meter.recording import BASE, CANDIDATE, Purpose, Recording, Turn, rounds_of
from ..meter.summary import summarize
from ..results.errors import MissingPartError
from ..results.labels import Verdict
from ..results.result import Comparison
from .messages import Goal, Reply


class Released(MissingPartError):
    """Ends the base's test as a skip, where it would begin a measurement that nobody wants."""


@dataclass(frozen=True)
class _AsAsked:
    """The policy of one measurement: the turn that the candidate asks for is next."""

    follower: Follower
    name: str
    may_answer: bool

    def next_turn(self, recordings: Recordings) -> Turn | None:
        goal = self.follower.answer() if self.may_answer else self.follower.open_goal()
        if not rounds_of(recordings, CANDIDATE):  # The test needs a result to go on.
            return Turn()
        return goal.turn if goal and goal.name == self.name else None


class Follower(Gate):
    """`exchange` sends a reply, and waits for the next goal.

    When there is none, the test runs on to its end, since it may have something to undo.
    """

    has_other_process = True

    def __init__(
        self, monitor: Monitor, goal: Goal, exchange: Callable[[Reply], Goal | None]
    ) -> None:
        super().__init__(monitor)
        self._goal: Goal | None = goal
        self._exchange = exchange
        self._called_for: Goal | None = None
        """The goal for which the test function was last called again."""

    def bounded(self, name: str, options: ReadingOptions) -> ReadingOptions:
        if self._goal is None:
            raise Released("the comparison is over")
        bounds = self._goal.bounds.get(name)
        return replace(options, **bounds._asdict()) if bounds else options

    def policy(self, measurement: Measurement, config: MeterConfig) -> Policy:
        if measurement.partner:  # Nobody asks for these, so one round of each loader will do.
            return EachOnce([Turn(BASE), Turn(CANDIDATE)])
        # An answer gives the machine away, which no loop that is being recorded must see.
        return _AsAsked(self, measurement.name, may_answer=not self.monitor.is_recording)

    def after_slice(self, measurement: Measurement, config: MeterConfig) -> None:
        policy = _AsAsked(self, measurement.name, may_answer=True)
        measurement.waiting_turn = policy.next_turn(measurement.recordings)

    def next_call(
        self, measured: Sequence[Measurement], config: MeterConfig
    ) -> dict[Measurement, Turn]:
        while goal := self.answer():
            wanted = self.measurements.get(goal.name)
            if wanted and wanted.error:
                raise wanted.error
            if wanted and rounds_of(wanted.recordings, CANDIDATE) and goal != self._called_for:
                self._called_for = goal
                for measurement in self.measurements.values():
                    measurement.waiting_turn = self._turn_in_next_call(measurement, goal)
                waiting = self.measurements.values()
                return {each: each.waiting_turn for each in waiting if each.waiting_turn}
            if goal.name.isdigit():
                problem = "the base's test lacks this measurement"
            else:
                problem = f"the base's test lacks a measurement named {goal.name!r}"
            self._goal = self._exchange(Reply(problem=problem, verdict=Verdict.NEW))
        raise Released("the comparison is over")

    def _turn_in_next_call(self, measurement: Measurement, goal: Goal) -> Turn | None:
        if measurement.name == goal.name:
            return goal.turn
        if goal.turn.purpose is Purpose.PROFILE:
            return None if _recording_for(measurement, goal.turn) else goal.turn
        # The test's other loops run in that call anyway, and the candidate will ask for them next.
        return Turn(number=len(rounds_of(measurement.recordings, CANDIDATE)))

    def answer(self) -> Goal | None:
        """Reply to each goal that has been reached, and return the first that has not."""
        while self._goal and not self.open_goal():
            self._goal = self._exchange(self.last_reply())
        return self._goal

    def open_goal(self) -> Goal | None:
        return None if self.last_reply().recording else self._goal

    def last_reply(self) -> Reply:
        """Return the reply to the current goal, which has no recording unless that is reached."""
        wanted = self._goal and self.measurements.get(self._goal.name)
        if not (self._goal and wanted) or wanted.error:
            return Reply()
        recording = _recording_for(wanted, self._goal.turn)
        if recording is None:
            return Reply()
        # The function that prices requests cannot be sent, and no verdict needs it.
        return Reply(replace(recording, sources=replace(recording.sources, cost=None)))

    def judge(
        self, measurement: Measurement, config: MeterConfig, recordings: Recordings
    ) -> Judgement:
        result = summarize(recordings)
        if measurement.partner or not result:
            return super().judge(measurement, config, recordings)
        # The test may assert on its comparison, and must get past that here too.
        figures = main_figures(result, result)
        same = Comparison(Verdict.UNCHANGED, "this is the base", 1.0, (1.0, 1.0), figures=figures)
        return Judgement(same)


def _recording_for(measurement: Measurement, turn: Turn) -> Recording | None:
    return next((each for each in measurement.recordings if each.turn == turn), None)
