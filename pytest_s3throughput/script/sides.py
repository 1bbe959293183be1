"""A training command as a side of the measuring loop, at the working tree and at the base."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..against.checkout import Revision, root_of
from ..against.sides import Between, Leader
from ..backends.base import SimulatedBackend
from ..meter.measurement import Measurement
from ..meter.options import ReadingOptions, parse_options
from ..meter.recording import BASE, CANDIDATE, EpochRecord, Purpose, Recording, Sources, Turn
from ..meter.session import MeterSession
from ..results.errors import SettingError, ThroughputError
from ..results.result import Result
from ..settings import SessionSettings
from ..simulator.conditions import Faults
from ..staging.case import CaseSpec
from ..staging.s3_dataset import DatasetAccess
from .launch import Command, Launch, NotMeasured
from .source import Source

T = TypeVar("T")

_SECONDS_TO_SET_UP = 600.0
"""Without a budget, a script gets this long to reach its loader."""
# A round reads for the first of these times, and goes on until its rate is steady or the second is
# up. Beside a base, the slices decide, and a round only has to give the counts and the findings.
_ROUND_ALONE = (5.0, 30.0)
_ROUND_BESIDE_BASE = (1.5, 4.0)


def reading_options(session: MeterSession, given: Mapping[str, object]) -> ReadingOptions:
    session.refresh()
    is_only_compared = session.gate.has_other_process and not session.config.thresholds
    seconds, most_seconds = _ROUND_BESIDE_BASE if is_only_compared else _ROUND_ALONE
    if budget := session.gate.budget:  # Each side needs a round, and some slices or a profile.
        most_seconds = max(min(most_seconds, budget.left_for_test / 8), 1.0)
    options = ReadingOptions(
        may_have_tokens=True, seconds=min(seconds, most_seconds), most_seconds=most_seconds
    )
    return replace(options, **parse_options(given))


def measure_script(
    session: MeterSession, command: Command, sources: Sources, name: str | None = None
) -> Result:
    """Measure the command's training loader, and under a `Leader` that of its base too."""
    gate = session.gate
    revision = gate.base.revision if isinstance(gate, Leader) else None
    candidate = gate.candidate if isinstance(gate, Between) else None
    with contextlib.ExitStack() as stack:

        def sides_of(measurement: Measurement) -> dict[str, ScriptSide]:
            sides = {CANDIDATE: ScriptSide(measurement, command, candidate)}
            if revision:
                sides[BASE] = ScriptSide(measurement, command, revision, is_base=True)
            for side in sides.values():
                stack.callback(side.launch.close)
            with ThreadPoolExecutor() as pool:  # Each waits for git, and for its simulator.
                list(pool.map(lambda side: side.attempt(side.launch.prepare), sides.values()))
            if isinstance(gate, Leader) and not candidate:  # These differ from the working tree's.
                gate.base = replace(gate.base, changed_packages=sides[BASE].launch.changed_packages)
            for side in sides.values():
                side.attempt(side.launch.start)
            for side in sides.values():  # One that is still setting up would disturb the other.
                seconds = gate.budget.left if gate.budget else _SECONDS_TO_SET_UP
                side.attempt(side.launch.wait_until_ready, seconds)
            return sides

        stack.callback(session.context.monitor.progress.clear)
        return session.measure_sides({"name": name}, sources, sides_of)


class ScriptSide:
    """One revision of the script, which takes turns in the measuring loop."""

    def __init__(
        self,
        measurement: Measurement,
        command: Command,
        revision: Revision | None,
        is_base: bool = False,
    ) -> None:
        self._measurement = measurement
        self._command = command
        self._revision = revision
        self._is_base = is_base
        self._problem: str | None = None
        self.launch = self._new_launch()

    def _new_launch(self) -> Launch:
        return Launch(self._command, self._revision, self._measurement.context.monitor.progress)

    def attempt(self, step: Callable[..., T], *arguments: object) -> T | None:
        """Take a step, unless an earlier one has failed.

        The candidate's errors are raised. The base's become the `problem` of all its later turns.
        """
        if self._problem:
            return None
        try:
            return step(*arguments)
        except ThroughputError as error:
            if not self._is_base:
                raise
            self._problem = f"in the base, {error}"
            self.launch.close()
            return None

    def take_turn(self, turn: Turn) -> Recording:
        step = self._launch_again if turn.purpose is Purpose.START else self._read
        recording = self.attempt(step, turn)
        return recording or Recording(turn, self._measurement.sources, problem=self._problem)

    def _ask(self, launch: Launch, turn: Turn) -> Recording:
        whose = "the base's" if self._is_base else "the"
        if turn.purpose is not Purpose.PROFILE:  # The command's own options bound each round.
            turn = replace(turn, glimpse=None)
        recording = launch.ask(turn, f"reading {whose} loader, {turn}")
        return replace(recording, ended_at=time.monotonic())

    def _read(self, turn: Turn) -> Recording:
        launch = self.launch
        recording = self._ask(launch, turn)
        epochs = tuple(map(self._with_fixed_count, recording.epochs))
        sources = self._measurement.sources
        if turn != Turn(turn.side):
            return replace(recording, epochs=epochs, sources=sources)
        # The first round also tells how the script was set up and run.
        (epoch,) = epochs
        epoch = _restated(
            epoch, setup_seconds=launch.setup_seconds, setup_requests=launch.setup_requests
        )
        warnings = (*sources.warnings, *recording.sources.warnings, *launch.notes())
        sources = replace(sources, warnings=warnings, loader=recording.sources.loader)
        return replace(
            recording, epochs=(epoch,), sources=sources, setup_seconds=launch.setup_seconds
        )

    def _with_fixed_count(self, epoch: EpochRecord) -> EpochRecord:
        """Suggest a number for an unconfirmed count, since no function can be sent to a script."""
        function = epoch.figures.suggested_count
        if not function:
            return epoch
        number = f"{self._command.spell('count')}{epoch.settings.batch_size}"
        warnings = tuple(text.replace(function, number) for text in epoch.warnings)
        return replace(_restated(epoch, suggested_count=number), warnings=warnings)

    def _launch_again(self, turn: Turn) -> Recording:
        """Time the start in a new workspace, since the first has outputs and warm caches."""
        with contextlib.closing(self._new_launch()) as launch:
            launch.prepare()
            launch.start()
            launch.wait_until_ready(_SECONDS_TO_SET_UP)
            recording = self._ask(launch, turn)
        if not recording.epochs:
            raise NotMeasured(recording.problem or "the loader gave no batch")
        sources = self._measurement.sources
        return replace(recording, sources=sources, setup_seconds=launch.setup_seconds)


def _restated(epoch: EpochRecord, **changes: Any) -> EpochRecord:
    figures = replace(epoch.figures, **changes)
    return replace(epoch, figures=figures, whole=replace(epoch.whole, **changes))


# `throughput_meter.script`, which gives the command the test's dataset, limits and base.


_OPTIONS = "name count key ordered resampled cache prefetch tokens unit amount padded".split()
"""The other options of `run` bound or audit a whole epoch, and a check reads only a part of one."""


def measure_in_test(
    session: MeterSession,
    command: str | Sequence[str | os.PathLike[str]],
    loader: str | None,
    given: Mapping[str, object],
) -> Result:
    words = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
    if not words:
        raise SettingError('name a command, as in script("python train.py")')
    if "=" in words[0]:  # It sets a variable, as in a shell.
        words.insert(0, "env")
    for name, value in given.items():
        if name not in _OPTIONS or callable(value):
            raise SettingError(
                f"script() cannot take this {name}=; it takes {', '.join(_OPTIONS)}, and no "
                "functions, since the loader is in another process"
            )
    monitor = session.context.monitor
    if monitor.ranks:
        raise SettingError("script() starts its own ranks; put torchrun in its command instead")
    gate = session.gate
    base = gate.base if isinstance(gate, Leader) else None
    options = reading_options(session, given)
    script = Command(
        words,
        root=base.revision.root if base else root_of(Path.cwd()),
        loader=loader,
        options=options,
        source=_source_of(session),
        settings=base.settings if base else SessionSettings(),
        timeout=monitor.timeout or CaseSpec.timeout,
        is_in_test=True,
    )
    return measure_script(session, script, replace(session.sources, cost=None), options.name)


def _source_of(session: MeterSession) -> Source | None:
    """Return the test's dataset if it is on the simulator. Variables lead to any other store."""
    dataset = session.context.dataset
    if not (isinstance(dataset, DatasetAccess) and isinstance(dataset.backend, SimulatedBackend)):
        return None
    settings = dataset.resources.settings
    return Source(
        Path(dataset.backend.store.uri),
        settings.latency.limited_to(settings.bandwidth),
        settings.simulator_processes,
        dataset.case.faults or Faults(),
    )
