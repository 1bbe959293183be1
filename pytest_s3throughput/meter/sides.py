"""The sides that run in this process: a loader that we drive, and any work that runs whole."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..findings.bottleneck import NO_LATENCY, doubled_workers_name
from ..findings.rounds import may_be_cache
from ..hooks.torch_internals import with_workers
from ..results.errors import SettingError
from ..results.labels import Bottleneck, Code
from ..results.metrics import Figures
from ..results.redaction import redact
from ..results.result import LoaderSettings, Result
from .loaders import attribute, is_a
from .measurement import Measurement
from .options import Loader, ReadingOptions, is_factory, made_once
from .recording import EpochRecord, Purpose, Recording, Turn
from .round import Loop, Round
from .summary import NO_STEP

_LONGEST_CAUSE = 300
"""Characters. The cause is one line among a result's warnings."""


def is_excused(measurement: Measurement, turn: Turn, error: BaseException) -> bool:
    """Return whether the test goes on after this error, since its turn only explains a result.

    Neither an error nor pytest's skip in such a turn may hide what has been measured.
    """
    has_waiting_ranks = measurement.context.monitor.ranks is not None
    is_exit = isinstance(error, KeyboardInterrupt | SystemExit)
    return turn.explains and not has_waiting_ranks and not is_exit


def failed_explanation(measurement: Measurement, turn: Turn, error: BaseException) -> Recording:
    is_profile = turn.purpose is Purpose.PROFILE
    loss = "there is no profile" if is_profile else f"nothing was measured {turn}"
    cause = redact(f"{type(error).__name__}: {error}").strip().rpartition("\n")[2]
    problem = f"{loss}, since a further pass failed: {cause[:_LONGEST_CAUSE]}"
    return Recording(turn, measurement.sources, is_profiled=is_profile, problem=problem)


class LoaderSide:
    """A loader that can be read again and again. Close it, since a turn leaves its round open."""

    def __init__(
        self,
        measurement: Measurement,
        loader: Loader,
        options: ReadingOptions,
        conditions: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        self._measurement = measurement
        self._loader = loader
        self._options = options
        self._conditions = conditions or contextlib.nullcontext()
        self._paused: tuple[Turn, Round, Loop] | None = None
        """The slice with which the open loop would go on."""
        self._excuse = contextlib.ExitStack()

    def take_turn(self, turn: Turn) -> Recording:
        try:
            with self._conditions:
                return self._read(turn)
        except BaseException as error:
            if not is_excused(self._measurement, turn, error):
                raise
            return failed_explanation(self._measurement, turn, error)

    def _read(self, turn: Turn) -> Recording:
        measurement = self._measurement
        monitor = measurement.context.monitor
        if self._paused and self._paused[0] == turn:
            _, round, loop = self._paused
            self._paused = None
            self._excuse.close()
            assert round.slicer
            round.slicer.start()
        else:
            self.close()
            measurement.prepare(turn)
            round = measurement.new_round(turn, profiles=turn.purpose is Purpose.PROFILE)
            if turn.purpose is Purpose.ROUND:
                measurement.open_round = (turn, round)  # A snapshot shows it as it runs.
            options = for_glimpse(self._options, turn.glimpse)
            if turn.purpose is Purpose.NO_STEP:
                options = _without_step(options)
            loader = made_once(self._loader)
            loop = Loop(round, loader, options, alone=not monitor.is_recording)
            if turn.purpose is Purpose.ROUND:
                loop.drive()
                return self._with_second_pass(measurement.recording_of(turn, round), loader)
        if done := loop.drive(in_slices=bool(turn.plan)):
            self._paused = (turn.following(), round, loop)
            self._excuse.enter_context(monitor.excused())  # A pause is no stall.
            return Recording(turn, measurement.sources, slice=done)
        return measurement.recording_of(turn, round)

    def _with_second_pass(self, recording: Recording, loader: Loader) -> Recording:
        """Tell a leak from a cache, which fills in the first pass, by reading the loader again."""
        measurement = self._measurement
        if not recording.epochs or not may_be_cache([recording.epochs]):
            return recording
        (epoch,) = recording.epochs
        if measurement.grows_again is None and self._has_room_for_pass(epoch.figures):
            round = measurement.new_round(recording.turn, part="again, since memory rose")
            with contextlib.suppress(Exception):  # The result then says that it could not tell.
                Loop(round, loader, self._options, alone=False).drive()
                measurement.grows_again = may_be_cache([round.epochs])
        if measurement.grows_again is None:
            return recording
        if measurement.grows_again:
            return replace(recording, epochs=(replace(epoch, has_grown_again=True),))
        others = tuple(finding for finding in epoch.findings if finding.code != Code.MEMORY_LEAK)
        return replace(recording, epochs=(replace(epoch, findings=others),))

    def _has_room_for_pass(self, first: Figures) -> bool:
        measurement = self._measurement
        if measurement.context.monitor.ranks:  # One that failed would leave the others waiting.
            return False
        limit = measurement.sources.memory_limit or math.inf
        fits = (first.peak_memory or 0) + (first.loader_memory or 0) < limit
        return fits and measurement.time.allows(first.seconds)

    def close(self) -> None:
        self._measurement.open_round = None
        if not self._paused:
            return
        _, round, loop = self._paused
        self._paused = None
        self._excuse.close()
        loop.close()
        if round.error:
            raise round.error


def for_glimpse(options: ReadingOptions, seconds: float | None) -> ReadingOptions:
    """Bound the epoch, unless it is one of several or has a bound that is as good."""
    is_bounded = options.most_seconds or (options.seconds and options.seconds <= 2 * (seconds or 0))
    if not seconds or is_bounded or options.epochs > 1:
        return options
    return replace(options, seconds=seconds, most_seconds=seconds, is_glimpse=True)


def _without_step(options: ReadingOptions) -> ReadingOptions:
    return replace(options, step=None, has_step=False)


class WholeRounds:
    """Work that runs to its end in each turn, as one epoch, such as a save and a load."""

    def __init__(
        self, measurement: Measurement, perform: Callable[[Measurement, Turn], EpochRecord]
    ) -> None:
        self._measurement = measurement
        self._perform = perform

    def take_turn(self, turn: Turn) -> Recording:
        self._measurement.prepare(turn)
        try:
            record = replace(self._perform(self._measurement, turn), cadence=None)
        except BaseException as error:
            if not is_excused(self._measurement, turn, error):
                raise
            return failed_explanation(self._measurement, turn, error)
        is_profiled = turn.purpose is Purpose.PROFILE
        return Recording(turn, self._measurement.sources, (record,), is_profiled=is_profiled)


def what_ifs(
    measurement: Measurement, result: Result, loader: Loader, options: ReadingOptions
) -> Iterator[tuple[str, LoaderSide]]:
    """Yield the changes to a loader that --throughput-headroom tries, each with its name."""
    if result.bottleneck == Bottleneck.ACCELERATOR:
        yield NO_STEP, LoaderSide(measurement, loader, _without_step(options))
        return
    # The step of a watched loop is not ours to call, so its what-ifs are the loader's own rates.
    options = replace(options, has_step=options.step is not None)
    dataset = measurement.context.dataset
    if dataset is not None and (quick_store := dataset.backend.without_latency()):
        yield NO_LATENCY, LoaderSide(measurement, loader, options, quick_store)
    workers = LoaderSettings.of(result).workers
    if workers and (is_factory(loader) or attribute(loader, "num_workers") == workers):
        doubled = functools.partial(_with_workers, loader, 2 * workers)
        yield doubled_workers_name(result), LoaderSide(measurement, doubled, options)


def _with_workers(source: Any, workers: int) -> Any:
    loader = source() if is_factory(source) else source
    if is_a(loader, "S3Loader"):
        return loader.remake(num_workers=workers)
    if not is_a(loader, "DataLoader"):
        raise SettingError("only a DataLoader can be given more workers")
    return with_workers(loader, workers)
