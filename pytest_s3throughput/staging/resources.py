"""What the tests of one run share: servers, staged datasets, and the machine's description."""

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
from ..meter.gating import Gate, MeterConfig
from ..meter.monitor import Monitor
from ..meter.probes import settled_reference
from ..meter.session import MeterSession
from ..results.labels import BackendKind
from ..results.metrics import RATE
from ..results.result import Machine
from ..runtime import limits
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..settings import SessionSettings
from .backends import BackendPool
from .case import CaseSpec
from .datasets import DatasetStager
from .transfers import TransferBudget

if TYPE_CHECKING:
    from ..ranks import RankGroup

_LIBRARIES = (
    "pytest-s3throughput torch s3torchconnector s3fs fsspec boto3 botocore aiobotocore obstore "
    "numpy pillow simplejpeg pyarrow h5py transformers webdataset litdata tensorflow "
    "torchvision torchaudio torchcodec torchdata opencv-python opencv-python-headless "
    "albumentations av decord soundfile librosa scipy pandas datasets tokenizers mosaicml-streaming"
)
"""Their versions are saved with a result, and those that changed are shown beside a regression."""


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


def with_reference(machine: Machine, history: History) -> Machine:
    """Return the machine with the time of the reference workload, if the run saves or compares."""
    if machine.reference_seconds or not (history.saving or history.requested):
        return machine
    saved = history.reference_seconds(machine)
    expected = saved * NOTICEABLE if saved else None
    return replace(machine, reference_seconds=settled_reference(expected))


class SessionResources:
    """Holds what outlives one test, and makes each test's meter."""

    def __init__(
        self,
        settings: SessionSettings,
        progress: Progress | None = None,
        clients: Mapping[str, type[Client]] | None = None,
        ranks: RankGroup | None = None,
        others: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """`others` returns the PIDs of our helper processes, apart from the servers."""
        self._others = others
        self.settings = settings
        self.progress = progress or Progress()
        self.clients = clients or {}
        self.ranks = ranks
        self.checked_clients: set[tuple[str, str]] = set()
        self.backends = BackendPool(settings)
        self.transfers = TransferBudget(settings, self.progress)
        self.stager = DatasetStager(settings, self.backends, self.transfers, self.progress, ranks)

    def bystanders(self) -> list[int]:
        """Return the processes whose CPU time and memory are not the pipeline's."""
        return [*self.backends.pids(), *self._others()]

    def lend_tally(self) -> None:
        """Share the count of bytes read with ranks that are about to start, so one cap holds."""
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
        self.stager.folders.open()  # Even without a dataset, workers need a place for sockets.
        history = history or History()
        self.machine = with_reference(self.machine, history)
        machine = self.machine
        if self.ranks:  # All ranks take rank 0's baseline, so that they reach one verdict.
            everyone = self.ranks.gather((history, machine, inherited_memory), patient=True)
            history, machine, _ = everyone[0]
            inherited_memory = sum(memory or 0 for _, _, memory in everyone)
        config = MeterConfig(
            test=test,
            history=history,
            machine=machine,
            forced_rounds=self.settings.rounds,
            max_rounds=self.settings.max_rounds,
            headroom=self.settings.headroom,
            inherited_memory=inherited_memory,
        )
        monitor = Monitor(case.timeout, self.progress, self.ranks, self.bystanders)
        return MeterSession(self.configured(config, case), monitor, gate(monitor))

    def configured(self, config: MeterConfig, case: CaseSpec) -> MeterConfig:
        """Return `config` with what the test's markers ask for."""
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
