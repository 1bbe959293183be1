"""What a pass over a loader is measured amid."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...meter.monitor import Monitor
from ...model.traffic import Traffic
from ..trainers.base import Trainer
from .stats import ReportsStats


class KnownDataset(ReportsStats, ABC):
    """The dataset of the test, against which deliveries are audited."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample_bytes(self) -> int: ...

    @abstractmethod
    def twin_keys(self) -> int:
        """The samples that share their key with an earlier one."""

    @abstractmethod
    def begin_round(self, loader: object, alone: bool) -> None:
        """Make `loader` cold. Unless it is `alone`, other loaders are in use and stay warm."""

    @abstractmethod
    def traffic(self) -> Traffic | None: ...


@dataclass
class ReadingContext:
    monitor: Monitor
    dataset: KnownDataset | None = None
    trainer: Trainer | None = None
    """The test's trainer, which a user's loop or function may call."""

    def __post_init__(self) -> None:
        self.monitor.count_traffic = lambda: (
            None if self.dataset is None else self.dataset.traffic()
        )
