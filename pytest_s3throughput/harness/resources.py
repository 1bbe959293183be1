"""What outlives a single test, and the meter that a test gets from it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..history.baselines import History
from ..meter.monitor import Monitor
from ..model.labels import BackendKind
from ..model.metrics import RATE
from ..model.setup import Machine
from ..runtime.progress import Progress
from ..storage.clients.base import Client
from .backends import BackendPool
from .machine import describe_machine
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
    ) -> None:
        self.settings, self.progress = settings, progress or Progress()
        self.clients, self.ranks = clients or {}, ranks
        self.checked_clients: set[tuple[str, str]] = set()
        self.backends = BackendPool(settings)
        self.transfers = TransferBudget(settings, self.progress)
        self.stager = DatasetStager(settings, self.backends, self.transfers, self.progress, ranks)

    @functools.cached_property
    def machine(self) -> Machine:
        return describe_machine(self.settings.environment)

    def meter(self, case: CaseSpec, test: str = "", history: History | None = None) -> MeterSession:
        settings, history, machine = self.settings, history or History(), self.machine
        if self.ranks:  # one baseline for all
            history, machine = self.ranks.gather((history, machine), patient=True)[0]
        flagged = {} if settings.max_regression is None else {RATE: settings.max_regression}
        on_moto = case.measured and settings.backend == BackendKind.MOTO
        config = MeterConfig(
            test=test,
            thresholds=case.thresholds,
            tolerances={**flagged, **case.tolerances},
            history=history,
            machine=machine,
            epochs=case.epochs,
            rounds=case.rounds,
            forced_rounds=settings.rounds,
            max_rounds=settings.max_rounds,
            headroom=settings.headroom,
            backend=BackendKind.MOTO if on_moto else BackendKind.NONE,
        )
        monitor = Monitor(case.timeout, self.progress, self.ranks, self.backends.pids)
        return MeterSession(config, monitor)

    def close(self) -> None:
        self.backends.close()
        self.stager.close()
