"""The surroundings of a measured loop: the probes, and the test's dataset and trainer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsInt

from ..hooks.sources import SourceFiles
from .monitor import Monitor
from .options import ReadingOptions
from .reads import ReadHistory
from .trace import ReportsStats

if TYPE_CHECKING:
    from ..backends.base import Backend
    from ..backends.scratch_area import ScratchArea
    from ..datasets.index import Index, Outline
    from ..results.metrics import Figures
    from ..results.result import Finding


# What the meter and a trainer know of each other.


class Trainer:
    """Takes a batch and does nothing, which measures the loader alone."""

    label = "none"
    busy_seconds: float | None = None
    """An emulated accelerator's compute time so far."""
    device: Any = None
    """The torch device of a real model."""
    tokens_per_second: float | None = None
    """The speed of an emulated accelerator, if that speed was given in tokens."""
    positions: SupportsInt | None = None
    """The coming batch's tokens, with their padding. The meter sets it."""
    has_stepped = False
    """Whether it has been called. A test's own loop may leave it unused."""

    @property
    def uses_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def announce(self, samples: int | None, waited: float | None) -> None:
        """Take note of the coming batch's size, and of how long the loop waited for it."""

    def describe(self, labels: Sequence[str], gpu: str | None) -> str:
        """Name this trainer, given its labels during an epoch and the GPU on which it ran."""
        return ", then ".join(labels)

    def __call__(self, batch: Any) -> Any:
        self.has_stepped = True
        return None

    def close(self) -> None:
        pass


class KnownDataset(ReportsStats, ABC):
    """The dataset of the test, against which deliveries are audited."""

    backend: Backend
    has_shards: bool
    prefix: str
    """The part of each key that comes before the object's name."""
    reads: ReadHistory

    @abstractmethod
    def keys(self) -> list[str]:
        """Return the keys of the data objects."""

    @abstractmethod
    def outline(self) -> Outline:
        """Return the objects and their numbers of samples. The first call may read shards."""

    @abstractmethod
    def index(self) -> Index:
        """Return where every sample lies. The first call may read shards."""

    @abstractmethod
    def twin_keys(self) -> int:
        """Return the number of samples that share their key with an earlier one."""

    @abstractmethod
    def begin_round(self, loader: object, alone: bool) -> None:
        """Make `loader` cold. Unless it is `alone`, other loaders are in use and stay warm."""

    def plan_reading(self, options: ReadingOptions, fewest_rounds: int, most_rounds: int) -> None:
        """Announce what a measurement will read. This is called once, before it begins."""

    def before_epoch(self, options: ReadingOptions) -> None:
        """Allow an epoch, or raise to refuse it. This is called outside the timed span."""

    def after_epoch(self, figures: Figures) -> None:
        """Take note of an epoch that has ended. Its figures are those of all ranks."""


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
    """The loaders that were seen to read their data through botocore, by their subjects."""
    large_datasets: dict[object, Finding | None] = field(default_factory=dict)
    """What pickling each subject's dataset has shown, if its workers are not forked."""
    reads_without_dataset: ReadHistory = field(default_factory=ReadHistory)
    after_epoch: Callable[[], None] = lambda: None

    @property
    def reads(self) -> ReadHistory:
        return self.reads_without_dataset if self.dataset is None else self.dataset.reads
