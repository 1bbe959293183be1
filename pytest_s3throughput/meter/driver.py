"""Makes and runs rounds, those too that only explain a result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..findings.bottleneck import NO_LATENCY, more_workers
from ..hooks.torch_internals import with_workers
from ..results.errors import SettingError
from ..results.labels import Bottleneck
from ..results.redaction import redact
from ..results.result import LoaderSettings, Result
from .context import KnownDataset, ReadingContext
from .gating import Gate, MeterConfig, level_the_heap
from .loaders import attribute, is_a
from .measurement import Measurement
from .options import Loader, ReadingOptions, is_factory, is_one_shot
from .recording import EpochRecord, Finished
from .round import Loop, Round

# Rounds that show what a change would bring, for --throughput-headroom.

ALONE = "no step"


class WhatIf(NamedTuple):
    name: str
    loader: Loader
    options: ReadingOptions
    conditions: contextlib.AbstractContextManager[None] = contextlib.nullcontext()


def what_ifs(
    result: Result, loader: Loader, options: ReadingOptions, dataset: KnownDataset | None
) -> Iterator[WhatIf]:
    if result.bottleneck == Bottleneck.ACCELERATOR:
        yield WhatIf(ALONE, loader, replace(options, step=None, has_step=False))
        return
    # The step of a watched loop is not ours to call, so these are the loader's own rates.
    options = replace(options, has_step=options.step is not None)
    if dataset is not None and (quick := dataset.without_latency()):
        yield WhatIf(NO_LATENCY, loader, options, quick)
    workers, make = LoaderSettings.of(result).workers, loader
    if workers and is_factory(loader):
        yield WhatIf(more_workers(result), lambda: _with(make(), 2 * workers), options)  # type: ignore[operator]
    elif workers and attribute(loader, "num_workers") == workers:
        yield WhatIf(more_workers(result), lambda: _with(loader, 2 * workers), options)


def _with(loader: Any, workers: int) -> Any:
    if is_a(loader, "S3Loader"):
        return loader.remake(num_workers=workers)
    if not is_a(loader, "DataLoader"):
        raise SettingError("only a DataLoader can be given more workers")
    return with_workers(loader, workers)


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
