"""The base's side of a test, which measures only what the candidate asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..gate.compare import Judgement, main_figures
from ..meter.gating import Gate, MeterConfig, level_the_heap
from ..meter.measurement import Measurement
from ..meter.monitor import Monitor
from ..meter.options import ReadingOptions
from ..meter.slicing import Slicer
from ..results.errors import MissingPartError
from ..results.labels import Verdict
from ..results.result import Comparison, Result, SlicePlan
from .messages import Goal, Reply


class Released(MissingPartError):
    """Ends the base's test as a skip, where it would begin a measurement that nobody wants."""


class Follower(Gate):
    """`exchange` sends a reply, and waits for the next goal.

    Without one the test runs on to its end, since it may have something to undo for later tests.
    """

    def __init__(
        self, monitor: Monitor, goal: Goal, exchange: Callable[[Reply], Goal | None]
    ) -> None:
        super().__init__(monitor)
        self._goal: Goal | None = goal
        self._exchange = exchange
        self._slicers: dict[tuple[str, SlicePlan | None], Slicer] = {}
        self._config = MeterConfig()
        self._last_call: tuple[Goal, int] | None = None

    @property
    def goal(self) -> Goal:
        if self._goal is None:
            raise Released("the comparison is over")
        return self._goal

    def bounded(self, name: str, options: ReadingOptions) -> ReadingOptions:
        bounds = self.goal.bounds.get(name)
        return replace(options, **bounds._asdict()) if bounds else options

    def compared(self, measurement: Measurement, config: MeterConfig, result: Result) -> Judgement:
        if self.is_paired(measurement):
            return super().compared(measurement, config, result)
        # The test may assert on its comparison, and must get past that here too.
        same, figures = "this is the base", main_figures(result, result)
        return Judgement(Comparison(Verdict.UNCHANGED, same, 1.0, (1.0, 1.0), figures=figures))

    def wants_round(self, measurement: Measurement, config: MeterConfig, repeats: bool) -> bool:
        self._config = config
        if self.is_paired(measurement) or measurement.error:
            return False
        if not repeats:
            return True
        if not self.monitor.is_recording:
            self._answer_what_is_done()
        goal = self._goal
        is_wanted = goal is not None and goal.name == measurement.name and not self._reply_to(goal)
        return is_wanted or not measurement.rounds

    def wants_profile(self, measurement: Measurement, config: MeterConfig) -> bool:
        return False

    def is_profile_asked(self, measurement: Measurement) -> bool:
        goal = self._goal
        return bool(goal and goal.profile and goal.name == measurement.name and measurement.rounds)

    def wants_call(self, called: Sequence[Measurement], config: MeterConfig) -> bool:
        self._config = config
        while True:
            self._answer_what_is_done()
            wanted = self.measurements.get(self.goal.name)
            progress = self.goal, len(wanted.rounds) if wanted else 0
            if wanted and wanted.result() and not wanted.error and progress != self._last_call:
                self._last_call = progress
                return True
            if wanted and wanted.error:
                raise wanted.error
            name = self.goal.name
            which = f"a measurement named {name!r}" if not name.isdigit() else "this measurement"
            problem = f"the base's test lacks {which}"
            self._goal = self._exchange(Reply(problem=problem, verdict=Verdict.NEW))

    def begin_round(
        self, measurement: Measurement, config: MeterConfig, may_cut: bool
    ) -> Slicer | None:
        if not measurement.rounds:
            level_the_heap()
        if not (goal := self._goal):
            return None
        key = goal.name, goal.plan
        if not goal.plan or goal.name != measurement.name or key in self._slicers:
            return None

        def pause() -> bool:
            self._answer_what_is_done()
            return self._goal is not None and (self._goal.name, self._goal.plan) == key

        self._slicers[key] = Slicer(goal.plan, self.monitor, pause, may_cut)
        return self._slicers[key]

    def _answer_what_is_done(self) -> None:
        while self._goal and (reply := self._reply_to(self._goal)):
            self._goal = self._exchange(reply)

    def _reply_to(self, goal: Goal) -> Reply | None:
        if goal.plan:
            slicer = self._slicers.get((goal.name, goal.plan))
            is_done = slicer and (slicer.is_over or len(slicer.slices) >= goal.count)
            return Reply(slices=tuple(slicer.slices)) if slicer and is_done else None
        wanted = self.measurements.get(goal.name)
        if not wanted or wanted.error or len(wanted.rounds) < goal.count:
            return None
        if any(one.open for one in wanted.rounds[: goal.count]):
            return None
        if goal.profile and (not wanted.profiled or wanted.profiled.open):
            return None
        result = self.measured(wanted.first(goal.count), self._config)
        return Reply(result, wanted.cadence) if result else None

    def last_reply(self) -> Reply:
        """After the test has failed, perhaps on an assertion about what it had measured."""
        return (self._goal and self._reply_to(self._goal)) or Reply()
