"""What outlives a single test, and the meter that a test gets from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..history.baselines import History
from ..meter.monitor import Monitor
from ..model.labels import BackendKind
from ..model.metrics import RATE
from ..model.setup import Machine
from ..runtime.progress import Progress
from ..storage.clients.base import Client
from ..storage.disk import Disk
from .backends import BackendPool
from .gating import Gate
from .machine import describe_machine, with_reference
from .session import MeterConfig, MeterSession
from .settings import CaseSpec, SessionSettings
from .staging import DatasetStager
from .transfers import TransferBudget

if TYPE_CHECKING:
    from ..meter.ranks import RankGroup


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
