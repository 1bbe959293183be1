"""The candidate's side of a test, which decides whose turn it is."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..gate import compare as comparison
from ..gate import revision, slices
from ..gate.compare import Judgement, Tolerances
from ..gate.policy import Budget
from ..gate.statistics import DEFAULT_TOLERANCE
from ..meter.gating import Gate, MeterConfig, level_the_heap
from ..meter.measurement import Measurement
from ..meter.monitor import Monitor
from ..meter.slicing import Slicer
from ..results.errors import PipelineError
from ..results.labels import Verdict
from ..results.metrics import RATE
from ..results.result import Cadence, Comparison, Part, Result, SlicePlan
from ..results.units import format_seconds
from .messages import Bounds, Goal, Reply, is_traced

_log = logging.getLogger(__name__)
_CHANGED = "the test has changed since the base: each side ran its own, on the same data"
_TRACED = (
    "a coverage tool, profiler or debugger slowed only one side; run pytest without it, or load "
    "it as a plugin, such as pytest-cov"
)
_PAIRED = "compare() holds one of its loaders to the other, and neither to {}; run() would"


@dataclass(frozen=True)
class Base:
    label: str
    ask: Callable[[Goal], Reply]
    warnings: Sequence[str] = ()


@dataclass
class _Trial:
    """Of one measurement."""

    results: dict[int, Result] = field(default_factory=dict)
    """The base's, by their number of rounds."""
    profiled: Result | None = None
    cadence: Cadence | None = None
    sliced: slices.SlicedRounds = field(default_factory=slices.SlicedRounds)
    plans: list[SlicePlan] | None = None
    """The base's and the candidate's, if the next round is to be in slices."""
    plan_of_base: SlicePlan | None = None
    stopped: Reply | None = None
    """Why the base can do no more."""
    decided_at: object = None
    """The state at which `wants_more` was decided."""
    wants_more: bool = False
    is_final: bool = False
    seconds: float = 0.0


class Leader(Gate):
    """The candidate's first round comes first and whole, as it would without a base."""

    def __init__(self, monitor: Monitor, budget: Budget | None, base: Base) -> None:
        super().__init__(monitor, budget)
        self._base, self._began = base, time.monotonic()
        self._has_changed = self._is_one_traced = False
        self._trials: defaultdict[Measurement, _Trial] = defaultdict(_Trial)

    def wants_round(self, measurement: Measurement, config: MeterConfig, repeats: bool) -> bool:
        if self.is_paired(measurement) or not measurement.rounds or measurement.error:
            return super().wants_round(measurement, config, repeats)
        trial, spent = self._trials[measurement], len(measurement.rounds)
        state = spent, len(trial.sliced.rounds), dict(config.tolerances)
        # Decided once, since the base must not run between a call's set-up and its loop.
        if trial.decided_at != state:
            if self.monitor.is_recording:
                return False
            may_slice = repeats or len(self.measurements) == 1
            trial.wants_more = self._decide(measurement, config, may_slice)
            trial.decided_at, trial.seconds = state, time.monotonic() - self._began
        return trial.wants_more or measurement.policy.owes(spent)

    def before_result(self, measurement: Measurement, config: MeterConfig) -> None:
        trial, monitor = self._trials[measurement], self.monitor
        is_due = measurement.rounds and not (trial.results or self.is_paired(measurement))
        if is_due and not (monitor.is_recording or monitor.ranks):  # one rank may read it alone
            self._catch_up(measurement, 1)
            trial.seconds = time.monotonic() - self._began

    def after_profile(self, measurement: Measurement) -> None:
        trial = self._trials[measurement]
        if trial.results and not (trial.stopped or trial.profiled):
            goal = Goal(measurement.name, max(trial.results), profile=True)
            trial.profiled = self._ask(measurement, goal).result

    def _decide(self, measurement: Measurement, config: MeterConfig, may_slice: bool) -> bool:
        trial, policy = self._trials[measurement], measurement.policy
        spent = len(measurement.rounds)
        if trial.is_final:
            return False
        own = trial.sliced.rounds[-1][1] if trial.sliced.rounds else []
        if own and own[-1].part is Part.CLOSING:
            self._catch_up_in_slices(measurement, len(own))
        if not self._catch_up(measurement, spent):
            return False
        if may_slice and spent == 1 and (plans := self._plans(measurement, config)):
            trial.plans = plans if self.has_time(measurement, 0) else None
            return bool(trial.plans)
        found = self.judge(measurement, config)
        _log.debug("%s: %s (%s)", measurement.test, found.comparison, found.standing.name)
        pair = measurement.round_seconds + trial.results[spent].seconds
        is_wanted = replace(policy, least=1).wants_another(spent, lambda: found.standing)
        if not is_wanted or not self.has_time(measurement, pair):
            trial.is_final = policy.owes(spent)  # a baseline's further rounds need no partner
            return False
        # AB BA, so that neither side always has the warmer machine.
        return spent % 2 == 0 or self._catch_up(measurement, spent + 1)

    def _plans(self, measurement: Measurement, config: MeterConfig) -> list[SlicePlan] | None:
        trial, policy = self._trials[measurement], measurement.policy
        if policy.fixed or len(trial.sliced.rounds) + 1 >= policy.most:
            return None
        if not (trial.cadence and measurement.cadence) or self._has_enough(measurement, config):
            return None
        rates = [one.samples_per_second for one in (trial.results[1], *measurement.figures())]
        return slices.plans([trial.cadence, measurement.cadence], rates)

    def _has_enough(self, measurement: Measurement, config: MeterConfig, cut: bool = False) -> bool:
        """Of slices; or with `cut`, of those that the current round could still give."""
        trial, after = self._trials[measurement], self.measured(measurement, config)
        assert after
        before, limits = trial.results[1], _tolerances(config)
        return not revision.wants_slices(before, after, trial.sliced, limits) or (
            cut and revision.lacks_only_openings(before, after, trial.sliced, limits[RATE])
        )

    def begin_round(
        self, measurement: Measurement, config: MeterConfig, may_cut: bool
    ) -> Slicer | None:
        if not measurement.rounds:
            level_the_heap()
        trial = self._trials[measurement]
        plans, trial.plans = trial.plans, None
        if not plans:
            return None

        def pause() -> bool:
            done = len(slicer.slices)
            if not self._catch_up_in_slices(measurement, done):
                return False
            _log.debug("base %s, candidate %s", *(s[done - 1] for s in trial.sliced.rounds[-1]))
            is_look = done == 1 or trial.sliced.is_look
            if is_look and self._has_enough(measurement, config, may_cut):
                return False
            if not self.has_time(measurement, 0):
                return False
            return done % 2 == 0 or self._catch_up_in_slices(measurement, done + 1)

        trial.plan_of_base, own = (replace(one, round=len(trial.sliced.rounds)) for one in plans)
        slicer = Slicer(own, self.monitor, pause, may_cut)
        trial.sliced.rounds.append(((), slicer.slices))
        return slicer

    def _catch_up(self, measurement: Measurement, rounds: int) -> bool:
        """Has the base run that many whole rounds. Returns whether it could."""
        trial = self._trials[measurement]
        if rounds not in trial.results and not trial.stopped:
            reply = self._ask(measurement, Goal(measurement.name, rounds))
            if reply.result:
                trial.results[rounds], trial.cadence = reply.result, reply.cadence
        return rounds in trial.results and not trial.stopped

    def _catch_up_in_slices(self, measurement: Measurement, count: int) -> bool:
        trial = self._trials[measurement]
        theirs, own = trial.sliced.rounds[-1]
        if len(theirs) < count and not trial.stopped:
            goal = Goal(measurement.name, count, trial.plan_of_base)
            theirs = self._ask(measurement, goal).slices or theirs
            trial.sliced.rounds[-1] = theirs, own
        if len(theirs) < count:  # its loop does not keep to the plan
            trial.cadence = None
        return len(theirs) >= count and not trial.stopped

    def _ask(self, measurement: Measurement, goal: Goal) -> Reply:
        workloads = {name: one.sources.workload for name, one in self.measurements.items()}
        bounds = {name: Bounds(w.epochs, w.batches, w.seconds) for name, w in workloads.items()}
        reply = self._base.ask(replace(goal, bounds=bounds))
        if self.monitor.ranks:  # so that all decide alike
            replies = self.monitor.ranks.gather(reply, patient=True)
            reply = next((one for one in replies if one.problem or one.strays), replies[0])
        if reply.strays:
            raise PipelineError(
                f"cannot compare with {self._base.label}, since its side ran the working tree's "
                f"code: {'; '.join(reply.strays[:3])}"
            )
        self._has_changed |= reply.has_changed
        self._is_one_traced |= bool(reply.result) and reply.is_traced != is_traced()
        if reply.problem:
            self._trials[measurement].stopped = reply
        return reply

    def compared(self, measurement: Measurement, config: MeterConfig, result: Result) -> Judgement:
        if self.is_paired(measurement):
            own = super().compared(measurement, config, result)
            return own._replace(warnings=(*own.warnings, _PAIRED.format(self._base.label)))
        trial, label = self._trials[measurement], self._base.label
        warnings = (*self._base.warnings, *[_CHANGED] * self._has_changed)
        warnings += (_TRACED,) * self._is_one_traced
        rounds = max((n for n in trial.results if n <= len(measurement.rounds)), default=0)
        if not rounds:
            if not (reply := trial.stopped):
                return Judgement(None)
            figures = comparison.main_figures(None, result)
            seen = Comparison(reply.verdict, str(reply.problem), baseline=label, figures=figures)
            return Judgement(seen, warnings=warnings)
        after = self.measured(measurement.first(rounds), config) or result
        before, limits, most = trial.results[rounds], _tolerances(config), measurement.policy.budget
        found = revision.against_revision(before, after, trial.sliced, limits, most)
        assert found.comparison
        message = f"{found.comparison.message}; took {format_seconds(round(trial.seconds, 1))}"
        if trial.stopped and found.comparison.verdict == Verdict.INCONCLUSIVE:
            message += f"; {trial.stopped.problem}"
        seen = replace(found.comparison, message=message, baseline=label)
        if profiled := trial.profiled:
            before = replace(before, hotspots=profiled.hotspots, stacks=profiled.stacks)
        return Judgement(seen, found.standing, (*found.warnings, *warnings), before)


def _tolerances(config: MeterConfig) -> Tolerances:
    return {RATE: DEFAULT_TOLERANCE, **config.tolerances}
