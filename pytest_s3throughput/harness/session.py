"""All that one meter measures. `Meter` and `ThroughputMeter` are its facades."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..meter.monitor import Monitor
from ..meter.slicing import Slicer
from ..model.errors import SettingError
from ..model.labels import BackendKind, Bottleneck
from ..model.result import Comparison, Result
from ..verdict import thresholds
from ..verdict.rounds import BASELINE_ROUNDS, RoundPolicy
from ..workloads.reading.context import KnownDataset, ReadingContext
from ..workloads.reading.loop import Loop
from ..workloads.reading.options import Loader, ReadingOptions, Step, is_one_shot, parse_options
from ..workloads.reading.round import Round
from .gating import Gate, MeterConfig, batches_ahead
from .measurement import Measurement, Sources
from .watched import Passes, stand_in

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
        self._sources: Sources | None = None
        self._measurements = self._gate.measurements
        self._latest: Measurement | None = None
        self._unnamed = self._unnamed_in_setup = 0
        self._rounds: dict[Measurement, Round] = {}
        """The latest of each measurement, in this call of the test function."""
        self._in_use: weakref.WeakKeyDictionary[Passes, Measurement] = weakref.WeakKeyDictionary()
        self._named: set[Measurement] = set()
        self._afterwards: dict[Measurement, Callable[[], None]] = {}
        self._is_closed = False

    def use_dataset(self, dataset: KnownDataset, sources: Sources) -> None:
        self.context.dataset, self._sources = dataset, sources

    def run(self, loader: Loader, step: Step | None, given: Mapping[str, object]) -> Result:
        options = self._options(given, [loader], step)
        measurement = self._measurement(options, repeats=not is_one_shot(loader))
        measurement.batches_ahead = batches_ahead(loader, options)
        while self._gate.wants_round(measurement, self.config, not is_one_shot(loader)):
            slicer = self._gate.begin_round(measurement, self.config, may_cut=True)
            self._drive(measurement, loader, options, slicer)
            if is_one_shot(loader):
                break
        self._measure_headroom(measurement, loader, options)
        return self.result(measurement)

    def watch(self, loader: Loader, given: Mapping[str, object]) -> Any:
        options = replace(self._options(given, [loader], None), has_step=True)
        measurement = self._measurement(options, repeats=False)
        measurement.batches_ahead = batches_ahead(loader, options)
        if options.name:
            self._named.add(measurement)
        if self.config.headroom:  # not sooner, since another pass would change the training
            later = functools.partial(self._measure_headroom, measurement, loader, options)
            self._afterwards[measurement] = later

        def begin(loader: Loader) -> Loop:
            if measurement not in self._rounds:
                is_kept = self._gate.wants_round(measurement, self.config, repeats=False)
                slicer = self._gate.begin_round(measurement, self.config, may_cut=False)
                self._new_round(measurement, is_kept, slicer, self._is_test)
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
        options = self._options(given, loaders, step)
        reference = replace(options, name=options.name and f"{options.name} baseline")
        before, after = sides = [self._measurement(one, True) for one in (reference, options)]
        self._gate.pair(before, after)
        after.batches_ahead = batches_ahead(loaders[1], options)
        after.policy = replace(after.policy, least=1)
        while after.side_by_side is None:
            # ABBA, so that neither side always has the warmer machine.
            for side, loader in [*zip(sides, loaders, strict=True)][:: (-1) ** len(after.rounds)]:
                self._drive(side, loader, options)
            if not self._gate.wants_round(after, self.config, repeats=True):
                after.side_by_side = self._gate.judge(after, self.config).comparison
        self._latest = after
        return after.side_by_side

    @property
    def has_begun(self) -> bool:
        return bool(self._measurements)

    @property
    def _is_test(self) -> bool:
        return self.config.test is not None

    def _options(
        self, given: Mapping[str, object], loaders: list[Loader], step: Step | None
    ) -> ReadingOptions:
        if step is not None and not callable(step):
            raise SettingError(f"a step is a function of a batch, not {step!r}")
        self.refresh()
        defaults: dict[str, Any] = {"epochs": self.config.epochs, "rounds": self.config.rounds}
        options = ReadingOptions(step, step is not None, **defaults | parse_options(given))
        options = self._gate.bounded(options.name or str(self._unnamed + 1), options)
        if options.epochs > 1 and any(map(is_one_shot, loaders)):
            raise SettingError(
                "an iterator or generator gives one epoch; "
                "for more, pass the function that makes it"
            )
        return options

    def _measurement(self, options: ReadingOptions, repeats: bool) -> Measurement:
        config, ranks = self.config, self.context.monitor.ranks
        sources = self._sources or Sources(backend=config.backend)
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
            if self.context.dataset is not None:
                fewest = min(policy.fixed or policy.least, policy.budget)
                most = policy.budget if config.tolerances else fewest
                self.context.dataset.plan_reading(options, fewest, most)
            self._measurements[name] = Measurement(
                name,
                config.test or "" if name == "1" else test,
                replace(sources, workload=workload),
                policy,
            )
        elif self._measurements[name] in self._rounds and (repeats or options.step):
            raise SettingError(f"name={name!r} is taken; only watch() adds epochs to a name")
        self._latest = self._measurements[name]
        return self._latest

    def _is_alone(self, measurement: Measurement) -> bool:
        others = {*self._in_use.values(), *self._named} - {measurement}
        return not others and not self.context.monitor.is_recording

    def _new_round(
        self, measurement: Measurement, is_kept: bool, slicer: Slicer | None, raises: bool = True
    ) -> Round:
        """A round in slices serves only the gate, since its pauses would distort the figures."""
        name = measurement.test.rpartition("::")[2] or "measuring"
        title = f"{name}, " + ("in slices" if slicer else f"round {len(measurement.rounds) + 1}")
        on_active = functools.partial(setattr, self, "_latest", measurement)
        one = self._rounds[measurement] = Round(self.context, title, raises, on_active, slicer)
        if is_kept and not slicer:
            measurement.rounds.append(one)
        return one

    def _drive(
        self,
        measurement: Measurement,
        loader: Loader,
        options: ReadingOptions,
        slicer: Slicer | None = None,
    ) -> None:
        one = self._new_round(measurement, True, slicer)
        try:
            Loop(one, loader, options, not self.context.monitor.is_recording).drive()
        except BaseException:
            measurement.rounds[:] = [other for other in measurement.rounds if other is not one]
            raise

    def _measure_headroom(
        self, measurement: Measurement, loader: Loader, options: ReadingOptions
    ) -> None:
        wanted = self.config.headroom and measurement.headroom is None and not is_one_shot(loader)
        result = measurement.result() if wanted else None
        if result and result.bottleneck == Bottleneck.ACCELERATOR:
            alone = replace(measurement, rounds=[])
            self._drive(alone, loader, replace(options, step=None, has_step=False))
            del self._rounds[alone]
            measurement.headroom = alone.figures()[0].samples_per_second / result.samples_per_second
            self._latest = measurement

    def snapshot(self, measurement: Measurement | None = None) -> Result | None:
        measurement = measurement or self._latest
        if not measurement or not (result := self._gate.measured(measurement, self.config)):
            return None
        if measurement.is_reference:
            return result
        checks = thresholds.check(result, self.config.thresholds)
        seen = self._gate.judge(measurement, self.config, result)
        warnings = [*result.warnings, *seen.warnings]
        return replace(result, checks=checks, comparison=seen.comparison, warnings=warnings)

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

    def end_call(self) -> bool:
        """Ends the open loops. Returns whether the test function must be called once more."""
        self.refresh()
        rounds = dict(self._rounds)
        for one in rounds.values():
            one.close()
            if one.error and one.error_is_news:
                raise one.error
        while self._afterwards:
            self._afterwards.popitem()[1]()
        for state in (self._rounds, self._in_use, self._named):
            state.clear()
        self._unnamed = self._unnamed_in_setup
        called = [of for of, one in rounds.items() if one.epochs and not self._gate.is_paired(of)]
        return self._gate.wants_call(called, self.config)

    def close(self) -> None:
        self._is_closed = True
        for one in self._rounds.values():
            with contextlib.suppress(Exception):  # the test has failed already
                one.close(settle=False)
