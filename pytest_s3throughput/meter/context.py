"""What a pass over a loader is measured amid."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..hooks.sources import SourceFiles
from ..hooks.tap import Sent
from ..trainers.base import Trainer
from .monitor import Monitor
from .options import ReadingOptions
from .reads import ReadHistory
from .trace import ReportsStats

if TYPE_CHECKING:
    from ..backends.base import Backend
    from ..backends.scratch_area import ScratchArea
    from ..datasets.index import Index, Outline
    from ..results.metrics import Figures


class KnownDataset(ReportsStats, ABC):
    """The dataset of the test, against which deliveries are audited."""

    backend: Backend
    has_shards: bool
    prefix: str
    """What comes before an object's name in its key."""
    reads: ReadHistory

    @abstractmethod
    def keys(self) -> list[str]:
        """Return the keys of the data objects."""

    @abstractmethod
    def outline(self) -> Outline:
        """The first call may read a source's shards."""

    @abstractmethod
    def index(self) -> Index:
        """For a source's shards, the first call reads them."""

    @abstractmethod
    def twin_keys(self) -> int:
        """The samples that share their key with an earlier one."""

    @abstractmethod
    def begin_round(self, loader: object, alone: bool) -> None:
        """Make `loader` cold. Unless it is `alone`, other loaders are in use and stay warm."""

    def plan_reading(self, options: ReadingOptions, fewest_rounds: int, most_rounds: int) -> None:
        """Called once for each measurement, before it reads."""

    def before_epoch(self, options: ReadingOptions) -> None:
        """Called outside the timed span. May refuse the epoch, by raising."""

    def after_epoch(self, figures: Figures) -> None:
        """Called with the figures of each epoch that has ended, over all ranks."""


@dataclass
class ReadingContext:
    monitor: Monitor
    dataset: KnownDataset | None = None
    trainer: Trainer | None = None
    """The test's trainer, which a user's loop or function may call."""
    scratch: ScratchArea | None = None
    """Where the test's loops may save."""
    files: SourceFiles = field(default_factory=lambda: SourceFiles(Path.cwd()))
    counted: set[object] = field(default_factory=set)
    """The subjects of rounds that have been seen to read their data through botocore."""
    reads_without_dataset: ReadHistory = field(default_factory=ReadHistory)
    after_epoch: Callable[[], None] = lambda: None

    @property
    def reads(self) -> ReadHistory:
        return self.reads_without_dataset if self.dataset is None else self.dataset.reads

    def __post_init__(self) -> None:
        self.take_log: Callable[[], list[Sent] | None] = lambda: (
            None if self.dataset is None else self.dataset.backend.take_log()
        )
        self.monitor.count_traffic = lambda: (
            None if self.dataset is None else self.dataset.backend.traffic()
        )
        self.monitor.read_served = lambda span: (
            [] if self.dataset is None else self.dataset.backend.served(span)
        )
        self.monitor.reseed = lambda number: (
            None if self.dataset is None else self.dataset.backend.reseed(number)
        )
