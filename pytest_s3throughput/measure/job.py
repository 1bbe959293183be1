"""What to measure, and what surrounds it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ..ledger import Ledger, Traffic
from ..progress import Progress
from ..trainers.base import Trainer

if TYPE_CHECKING:
    from .team import Team

DEFAULT_TIMEOUT = 300.0


class KnownDataset(Protocol):
    """The dataset of the test, if it has one."""

    def __len__(self) -> int: ...

    @property
    def _ledger(self) -> Ledger: ...

    def _sample_bytes(self) -> int: ...

    def _twin_keys(self) -> int: ...

    def _begin_round(self, loader: Any) -> None: ...

    def _traffic(self) -> Traffic | None: ...


@dataclass(frozen=True)
class Job:
    loader: Any
    step: Callable[[Any], Any] | None = None
    has_step: bool = False
    """True for a user's own loop too."""
    count: Callable[[Any], int] | int | None = None
    key: Callable[[Any], Any] | str | int | None = None
    size: Callable[[Any], int] | None = None
    batches: int | None = None
    seconds: float | None = None
    epochs: int = 1
    expect: int | None = None
    drop_last: bool = False
    resampled: bool = False
    prefetch: int | None = None


@dataclass
class Surroundings:
    dataset: KnownDataset | None = None
    trainer: Trainer | None = None
    team: Team | None = None
    servers: Callable[[], Collection[int]] = tuple
    """The PIDs of local S3 servers, which are no part of the pipeline."""
    progress: Progress = field(default_factory=Progress)
    timeout: float = DEFAULT_TIMEOUT
    clock: Callable[[], float] = time.perf_counter
