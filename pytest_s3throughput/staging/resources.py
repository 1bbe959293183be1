"""What outlives a single test, and the meter that a test gets from it."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
import subprocess
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from ..clients.base import Client
from ..gate.baselines import History
from ..gate.machine import NOTICEABLE
from ..meter.gating import Gate
from ..meter.monitor import Monitor
from ..meter.probes import ProcessTree, ProportionalMemory, settled_reference
from ..meter.session import MeterConfig, MeterSession
from ..results.labels import BackendKind
from ..results.metrics import RATE
from ..results.result import Machine
from ..runtime import limits
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..settings import CaseSpec, SessionSettings
from .backends import BackendPool
from .datasets import DatasetStager
from .transfers import TransferBudget

if TYPE_CHECKING:
    from ..ranks.group import RankGroup


# The machine and the libraries that a result was measured with.

_LIBRARIES = (
    "pytest-s3throughput torch s3torchconnector s3fs fsspec boto3 botocore aiobotocore obstore "
    "numpy pillow simplejpeg pyarrow h5py transformers webdataset litdata tensorflow"
)


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1].strip()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return platform.machine()


def describe_machine(environment: str | None) -> Machine:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    hardware = f"{limits.cores():g} cores of {_processor()}"
    system = f"{platform.system()} {platform.machine()}"
    return Machine(environment or hardware, hardware, limits.memory(), system, versions)


def with_reference(machine: Machine, history: History | None) -> Machine:
    """Times the reference workload, once in a run that saves or compares."""
    if machine.reference_seconds or not (history and (history.saving or history.requested)):
        return machine
    saved = history.reference_seconds(machine)
    return replace(machine, reference_seconds=settled_reference(saved and saved * NOTICEABLE))


class SessionResources:
    def __init__(
        self,
        settings: SessionSettings,
        progress: Progress | None = None,
        clients: Mapping[str, type[Client]] | None = None,
        ranks: RankGroup | None = None,
        others: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """`others` gives processes of ours, besides the servers, that belong to no pipeline."""
        self._others = others
        self.settings, self.progress = settings, progress or Progress()
        self.clients, self.ranks = clients or {}, ranks
        self.checked_clients: set[tuple[str, str]] = set()
        self.backends = BackendPool(settings)
        self.transfers = TransferBudget(settings, self.progress)
        self.stager = DatasetStager(settings, self.backends, self.transfers, self.progress, ranks)

    def bystanders(self) -> list[int]:
        return [*self.backends.pids(), *self._others()]

    def lend_tally(self) -> None:
        """To the ranks that are about to be started, so that one cap holds for all."""
        with Disk.temporary().writing():
            self.transfers.read.lend(self.stager.folders.open())

    @functools.cached_property
    def machine(self) -> Machine:
        return describe_machine(self.settings.environment)

    def meter(
        self,
        case: CaseSpec,
        test: str = "",
        history: History | None = None,
        inherited_memory: int | None = None,
        gate: Callable[[Monitor], Gate] = Gate,
    ) -> MeterSession:
        self.stager.folders.open()  # a test without a dataset sweeps up, and has workers, too
        self.machine = with_reference(self.machine, history)
        settings, history, machine = self.settings, history or History(), self.machine
        if self.ranks:  # one baseline, and so one verdict, for all
            everyone = self.ranks.gather((history, machine, inherited_memory), patient=True)
            history, machine, _ = everyone[0]
            inherited_memory = sum(own or 0 for *_, own in everyone)
        config = MeterConfig(
            test=test,
            history=history,
            machine=machine,
            forced_rounds=settings.rounds,
            max_rounds=settings.max_rounds,
            headroom=settings.headroom,
            inherited_memory=inherited_memory,
        )
        monitor = Monitor(case.timeout, self.progress, self.ranks, self.bystanders)
        return MeterSession(self.configured(config, case), monitor, gate(monitor))

    def configured(self, config: MeterConfig, case: CaseSpec) -> MeterConfig:
        """With what the test's markers ask for."""
        settings = self.settings
        flagged = {} if settings.max_regression is None else {RATE: settings.max_regression}
        on_moto = case.measured and settings.backend == BackendKind.MOTO
        return replace(
            config,
            thresholds=case.thresholds,
            tolerances={**flagged, **case.tolerances},
            epochs=case.epochs,
            rounds=case.rounds,
            profile=settings.profile_always or case.profile,
            forbid=case.forbid,
            backend=BackendKind.MOTO if on_moto else BackendKind.NONE,
        )

    def close(self) -> None:
        self.backends.close()
        self.stager.close()


# The memory that earlier tests left behind, which is in every later test's peak.


def memory_in_use(servers: Callable[[], Collection[int]] = tuple) -> int:
    """Of this process and its descendants, as `peak_memory` counts it."""
    tree = ProcessTree(servers)
    exact = ProportionalMemory(tree)
    tree.read(0)
    exact.read(0)
    return sum(size for size, _ in exact.marks.values())
