"""Makes and runs rounds, those too that only explain a result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..model.result import Result
from ..model.units import redact
from ..workloads.reading.context import ReadingContext
from ..workloads.reading.loop import Loop
from ..workloads.reading.options import Loader, ReadingOptions, is_one_shot
from ..workloads.reading.round import Round
from ..workloads.record import EpochRecord, Finished
from .gating import Gate, MeterConfig, level_the_heap
from .measurement import Measurement
from .what_ifs import ALONE, what_ifs

NO_PROFILE = "there is no profile"
Perform = Callable[[Measurement, str, bool], EpochRecord]
"""Runs a whole round, given its purpose and whether to profile it."""


class Driver:
    def __init__(self, context: ReadingContext, on_active: Callable[[Measurement], None]) -> None:
        self._context, self._on_active = context, on_active

    def round(self, measurement: Measurement, purpose: str, **how: Any) -> Round:
        on_active = functools.partial(self._on_active, measurement)
        return Round(
            self._context, measurement, measurement.title(purpose), on_active=on_active, **how
        )

    def drive(self, one: Round, loader: Loader, options: ReadingOptions) -> None:
        Loop(one, loader, options, not self._context.monitor.is_recording).drive()

    def profile(self, measurement: Measurement, loader: Loader, options: ReadingOptions) -> None:
        measurement.profiled = self.round(measurement, "profile", profiles=True)
        level_the_heap()
        with self.explaining([measurement], NO_PROFILE):
            self.drive(measurement.profiled, loader, options)

    def repeat(
        self, measurement: Measurement, gate: Gate, config: MeterConfig, perform: Perform
    ) -> None:
        def profile() -> None:
            measurement.profiled = Finished()
            with self.explaining([measurement], NO_PROFILE):
                measurement.profiled = Finished([perform(measurement, "profile", True)])

        while gate.wants_round(measurement, config, repeats=True):
            if gate.is_profile_asked(measurement):
                profile()
            else:
                gate.begin_round(measurement, config, may_cut=False)
                record = perform(measurement, f"round {len(measurement.rounds) + 1}", False)
                measurement.rounds.append(Finished([replace(record, cadence=None)]))
        if gate.wants_profile(measurement, config):
            profile()
            gate.after_profile(measurement)

    def try_out(
        self,
        measurement: Measurement,
        loader: Loader,
        options: ReadingOptions,
        drive: Callable[[Loop], None],
    ) -> Result:
        measurement.rounds = [one := self.round(measurement, "trial")]
        try:
            drive(loop := Loop(one, loader, options, alone=True))
            loop.close()
        except BaseException:
            one.abort()
            raise
        if one.error:
            raise one.error
        result = measurement.result()
        assert result
        return result

    def try_what_ifs(
        self, measurement: Measurement, loader: Loader, options: ReadingOptions
    ) -> None:
        is_due = measurement.what_ifs is None and not is_one_shot(loader)
        if not (result := measurement.result() if is_due else None):
            return
        measurement.what_ifs = {}
        for case in what_ifs(result, loader, options, self._context.dataset):
            one = self.round(measurement, f"with {case.name}")
            with self.explaining([measurement], f"nothing was measured with {case.name}"):
                with case.conditions:
                    self.drive(one, case.loader, case.options)
                rate = replace(measurement, rounds=[one]).figures()[0].samples_per_second
                if case.name == ALONE:
                    measurement.headroom = rate / result.samples_per_second
                else:
                    measurement.what_ifs[case.name] = rate

    @contextlib.contextmanager
    def explaining(self, measurements: Sequence[Measurement], loss: str) -> Iterator[None]:
        """Neither an error nor pytest's skip, in such a round, may hide what was measured."""
        try:
            yield
        except BaseException as error:
            # Other ranks would wait for this one.
            if isinstance(error, KeyboardInterrupt | SystemExit) or self._context.monitor.ranks:
                raise
            cause = redact(f"{type(error).__name__}: {error}").strip().rpartition("\n")[2][:300]
            for measurement in measurements:
                measurement.problems.append(f"{loss}, since a further pass failed: {cause}")
