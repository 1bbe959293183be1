"""All that one meter measures. `Meter` and `ThroughputMeter` are its facades."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..gate.policy import BASELINE_ROUNDS, RoundPolicy
from ..profiler.inspector import new_agent
from ..results.errors import SettingError
from ..results.labels import BackendKind, Task
from ..results.result import Comparison, Result
from ..runtime.roles import Role
from .context import KnownDataset, ReadingContext
from .driver import NO_PROFILE, Driver, Perform
from .gating import Gate, MeterConfig, batches_ahead
from .measurement import CheckpointPlace, Measurement, Sources
from .monitor import Monitor
from .options import Loader, ReadingOptions, Step, is_one_shot, parse_options
from .round import Loop, Round
from .slicing import Slicer
from .watch import Passes, stand_in

FRAME_ROLE = Role.CATCHES_STALLS

__all__ = ["MeterConfig", "MeterSession"]


class MeterSession:
    """A test function is called again when only that gives a `watch` another round.

    Its measurements are found again by their names, or by their order.
    """

    def __init__(self, config: MeterConfig, monitor: Monitor, gate: Gate | None = None) -> None:
        self.config, self.context = config, ReadingContext(monitor)
        self.refresh: Callable[[], object] = lambda: None
        """Brings `config` up to date with markers that were added since."""
        self._gate = gate or Gate(monitor)
        self.driver = Driver(self.context, functools.partial(setattr, self, "_latest"))
        self.checkpoints: CheckpointPlace | None = None
        self._sources: Sources | None = None
        self._finished: set[Measurement] = set()
        """Those that `measure` has served in this call of the test function."""
        self._measurements = self._gate.measurements
        self._latest: Measurement | None = None
        self._unnamed = self._unnamed_in_setup = 0
        self._rounds: dict[Measurement, Round] = {}
        """The latest of each measurement, in this call of the test function."""
        self._in_use: weakref.WeakKeyDictionary[Passes, Measurement] = weakref.WeakKeyDictionary()
        self._named: set[Measurement] = set()
        self._afterwards: dict[Measurement, Callable[[], None]] = {}
        self._to_profile: list[Measurement] = []
        """Those for whose profile alone the test function is being called."""
        self._agent = new_agent(may_profile=self._is_test or bool(config.profile))
        self._is_closed = False

    def use_dataset(self, dataset: KnownDataset, sources: Sources) -> None:
        self.context.dataset, self._sources = dataset, sources

    def use_checkpoints(self, place: CheckpointPlace) -> None:
        self.checkpoints, self.context.scratch = place, place.area

    @property
    def sources(self) -> Sources:
        return self._sources or Sources(backend=self.config.backend)

    def run(self, loader: Loader, step: Step | None, given: Mapping[str, object]) -> Result:
        options = self.options(given, [loader], step)
        repeats, gate = not is_one_shot(loader), self._gate
        measurement = self._measurement(options, repeats)
        measurement.batches_ahead = batches_ahead(loader, options)
        while gate.wants_round(measurement, self.config, repeats):
            if gate.is_profile_asked(measurement):
                self.driver.profile(measurement, loader, options)
            else:
                slicer = gate.begin_round(measurement, self.config, may_cut=True)
                self._drive(measurement, loader, options, slicer)
            if not repeats:
                return self.result(measurement)
        if self._is_profile_due(measurement, repeats):
            self.driver.profile(measurement, loader, options)
            gate.after_profile(measurement)
        if self.config.headroom:
            self.driver.try_what_ifs(measurement, loader, options)
        return self.result(measurement)

    def measure(
        self, task: Task, given: Mapping[str, object], sources: Sources, perform: Perform
    ) -> Result:
        """The rounds of a workload that runs to its end each time, in one epoch."""
        options = replace(self.options(given, [], None), epochs=1)
        sources = replace(sources, workload=replace(sources.workload, task=task.value))
        self._finished.add(measurement := self._measurement(options, True, sources))
        self.driver.repeat(measurement, self._gate, self.config, perform)
        self._latest = measurement
        return self.result(measurement)

    def watch(self, loader: Loader, given: Mapping[str, object]) -> Any:
        options = replace(self.options(given, [loader], None), has_step=True)
        measurement = self._measurement(options, repeats=False)
        measurement.batches_ahead = batches_ahead(loader, options)
        if options.name:
            self._named.add(measurement)
        if self.config.headroom:  # not sooner, since another pass would change the training
            later = functools.partial(self.driver.try_what_ifs, measurement, loader, options)
            self._afterwards[measurement] = later

        def begin(loader: Loader) -> Loop:
            if measurement not in self._rounds:
                self._rounds[measurement] = self._watched_round(measurement)
            return Loop(self._rounds[measurement], loader, options, self._is_alone(measurement))

        def wrap(loader: Loader) -> Any:
            passes = Passes(loader, options, begin, lambda: self.result(measurement))
            self._in_use[passes] = measurement
            return stand_in(passes, wrap)

        return wrap(loader)

    def compare(
        self, loaders: list[Loader], step: Step | None, given: Mapping[str, object]
    ) -> Comparison:
        if any(map(is_one_shot, loaders)):
            raise SettingError(
                "compare() reads each loader many times; pass the functions that make them"
            )
        options = self.options(given, loaders, step)
        reference = replace(options, name=options.name and f"{options.name} baseline")
        before, after = sides = [self._measurement(one, True) for one in (reference, options)]
        self._gate.pair(before, after)
        if loaders[0] is not loaders[1]:
            self.context.reads.keep_apart(before, after)
        after.batches_ahead = batches_ahead(loaders[1], options)
        after.policy = replace(after.policy, least=1)
        while after.side_by_side is None:
            # ABBA, so that neither side always has the warmer machine.
            for side, loader in [*zip(sides, loaders, strict=True)][:: (-1) ** len(after.rounds)]:
                self._drive(side, loader, options)
            if not self._gate.wants_round(after, self.config, repeats=True):
                if self.config.profile:  # else its passes are those of the verdict, and no more
                    for side, loader in zip(sides, loaders, strict=True):
                        self.driver.profile(side, loader, options)
                after.side_by_side = self.result(after).comparison
        self._latest = after
        return after.side_by_side

    def try_out(
        self,
        loader: Loader,
        step: Step | None,
        given: Mapping[str, object],
        drive: Callable[[Loop], None],
    ) -> Result:
        """A round that no threshold judges and no report shows."""
        trial = Measurement("trial", self.config.test or "", self.sources, RoundPolicy())
        return self.driver.try_out(trial, loader, self.options(given, [loader], step), drive)

    def remark(self, text: str) -> None:
        """Among the latest result's warnings, since pytest hides what a passing test prints."""
        if self._latest:
            self._latest.problems.append(text)

    @property
    def has_begun(self) -> bool:
        return bool(self._measurements)

    @property
    def _is_test(self) -> bool:
        return self.config.test is not None

    def options(
        self, given: Mapping[str, object], loaders: list[Loader], step: Step | None
    ) -> ReadingOptions:
        if step is not None and not callable(step):
            raise SettingError(f"a step is a function of a batch, not {step!r}")
        self.refresh()
        defaults: dict[str, Any] = {"epochs": self.config.epochs, "rounds": self.config.rounds}
        defaults["may_have_tokens"] = "min_tokens_per_second" in self.config.thresholds
        options = ReadingOptions(step, step is not None, **defaults | parse_options(given))
        options = self._gate.bounded(options.name or str(self._unnamed + 1), options)
        if options.epochs > 1 and any(map(is_one_shot, loaders)):
            raise SettingError(
                "an iterator or generator gives one epoch; "
                "for more, pass the function that makes it"
            )
        return options

    def _measurement(
        self, options: ReadingOptions, repeats: bool, sources: Sources | None = None
    ) -> Measurement:
        config, ranks, sources = self.config, self.context.monitor.ranks, sources or self.sources
        if (options.rounds or 1) > 1 and not (repeats or self._is_test):
            raise SettingError("outside pytest, rounds= needs run() and a loader that repeats")
        self._unnamed += not options.name
        name = options.name or str(self._unnamed)
        if name not in self._measurements:
            workload = replace(
                sources.workload,
                epochs=options.epochs,
                batches=options.batches,
                seconds=options.seconds,
                ranks=ranks.size if ranks else 1,
            )
            test = f"{config.test} #{name}" if self._is_test else options.name or ""
            saves = config.history.saving and sources.backend != BackendKind.MOTO
            least = BASELINE_ROUNDS if saves else 1
            policy = RoundPolicy(config.forced_rounds or options.rounds, least, config.max_rounds)
            if self.context.dataset is not None and workload.task != Task.CHECKPOINT:
                fewest = min(policy.fixed or policy.least, policy.budget)
                most = policy.budget if config.tolerances else fewest
                self.context.dataset.plan_reading(options, fewest, most)
            self._measurements[name] = Measurement(
                name,
                config.test or "" if name == "1" else test,
                replace(sources, workload=workload),
                policy,
            )
        elif (old := self._measurements[name]) in self._finished or (
            old in self._rounds and (repeats or options.step)
        ):
            raise SettingError(f"name={name!r} is taken; only watch() adds epochs to a name")
        self._latest = self._measurements[name]
        return self._latest

    def _is_alone(self, measurement: Measurement) -> bool:
        others = {*self._in_use.values(), *self._named} - {measurement}
        return not others and not self.context.monitor.is_recording

    def _new_round(
        self, measurement: Measurement, slicer: Slicer | None, repeats: bool, raises: bool = True
    ) -> Round:
        """A round in slices serves only the gate, since its pauses would distort the figures."""
        purpose = "in slices" if slicer else f"round {len(measurement.rounds) + 1}"
        profiles = bool(self.config.profile) and not (repeats or slicer or measurement.profiled)
        one = self.driver.round(
            measurement, purpose, raises=raises, slicer=slicer, profiles=profiles
        )
        self._rounds[measurement] = one
        measurement.rounds += [one] * (not slicer)
        measurement.profiled = one if profiles else measurement.profiled
        return one

    def _watched_round(self, measurement: Measurement) -> Round:
        gate, raises = self._gate, self._is_test
        is_wanted = gate.wants_round(measurement, self.config, repeats=False)
        if gate.is_profile_asked(measurement) or self._is_profile_due(measurement, False):
            measurement.profiled = self.driver.round(measurement, "profile", profiles=True)
            return measurement.profiled
        if not is_wanted:
            return self.driver.round(measurement, "unmeasured", raises=raises)
        slicer = gate.begin_round(measurement, self.config, may_cut=False)
        return self._new_round(measurement, slicer, repeats=False, raises=raises)

    def _drive(
        self,
        measurement: Measurement,
        loader: Loader,
        options: ReadingOptions,
        slicer: Slicer | None = None,
    ) -> None:
        one = self._new_round(measurement, slicer, not is_one_shot(loader))
        try:
            self.driver.drive(one, loader, options)
        except BaseException:
            measurement.rounds[:] = [other for other in measurement.rounds if other is not one]
            raise

    def _is_profile_due(self, measurement: Measurement, repeats: bool) -> bool:
        if repeats:
            return self._gate.wants_profile(measurement, self.config)
        return measurement in self._to_profile and not measurement.profiled

    def snapshot(self, measurement: Measurement | None = None) -> Result | None:
        measurement = measurement or self._latest
        return self._gate.checked(measurement, self.config) if measurement else None

    def result(self, measurement: Measurement | None = None) -> Result:
        if (measurement := measurement or self._latest) and measurement.error:
            for one in measurement.rounds:
                one.error_is_news = False
            raise measurement.error
        if measurement and not self._is_closed:
            self._gate.before_result(measurement, self.config)
        if not (result := self.snapshot(measurement)):
            raise SettingError("nothing was measured yet; call run(), or loop over watch()")
        return result

    def results(self, skip_void: bool = False) -> dict[str, Result]:
        return {
            name: self.result(one)
            for name, one in list(self._measurements.items())
            if (not skip_void if one.error else one.result())
        }

    def end_setup(self) -> None:
        self._unnamed_in_setup = self._unnamed

    def finish(self, call_again: Callable[[], object]) -> None:
        """After the test function's first call: calls it as often as its loops need."""
        gate, called = self._gate, self._end_call()
        while gate.wants_call(called, self.config):
            call_again()
            called = self._end_call()
        self._to_profile = [one for one in called if gate.wants_profile(one, self.config)]
        if self._to_profile:
            latest = self._latest
            with self.driver.explaining(self._to_profile, NO_PROFILE):
                try:
                    call_again()
                    self._end_call()
                finally:
                    self._latest = latest
                    self._drop_open_loops()
        for measurement in self._measurements.values():
            if measurement.profile.samples:
                gate.after_profile(measurement)

    def _end_call(self) -> list[Measurement]:
        """Ends the open loops. Returns the measurements that the call has read for."""
        self.refresh()
        rounds = dict(self._rounds)
        for one in rounds.values():
            one.close()
            if one.error and one.error_is_news:
                raise one.error
        while self._afterwards:
            self._afterwards.popitem()[1]()
        for state in (self._rounds, self._finished, self._in_use, self._named):
            state.clear()
        self._unnamed = self._unnamed_in_setup
        read = [of for of, one in rounds.items() if one.epochs]
        return [one for one in read if not self._gate.is_paired(one)]

    def close(self) -> None:
        self._is_closed = True
        self._drop_open_loops()
        self._agent.dismiss()

    def _drop_open_loops(self) -> None:
        for one in self._rounds.values():
            with contextlib.suppress(Exception):  # the test has failed already
                one.close(settle=False)
