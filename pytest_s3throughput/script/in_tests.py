"""`throughput_meter.script`, which gives the command the test's dataset, limits and base."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..against.checkout import root_of
from ..against.sides import Leader
from ..backends.base import SimulatedBackend
from ..meter.session import MeterSession
from ..results.errors import SettingError
from ..results.result import Result
from ..settings import SessionSettings
from ..simulator.conditions import Faults
from ..staging.case import CaseSpec
from ..staging.s3_dataset import DatasetAccess
from .launch import Command
from .sides import measure_script, reading_options
from .source import Source

_OPTIONS = "name count key ordered resampled cache prefetch tokens unit amount padded".split()
"""The other options of `run` bound or audit a whole epoch, and a check reads only a part of one."""


def measure(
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
