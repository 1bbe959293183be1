"""Opens the parts of one test and connects them: its dataset, checkpoints, trainer and meter.

The fixtures are thin layers over this, and it needs no pytest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .checkpoints.access import CheckpointAccess, CheckpointPrefix
from .meter.context import Trainer
from .meter.session import MeterSession
from .staging.case import CaseSpec
from .staging.resources import SessionResources
from .staging.s3_dataset import DatasetAccess, S3Dataset


class Harness:
    """Holds the parts that are open. The meter is told of each, in any order of opening."""

    def __init__(self, resources: SessionResources) -> None:
        self.resources = resources
        self.dataset: DatasetAccess | None = None
        self.checkpoints: CheckpointAccess | None = None
        self.trainer: Trainer | None = None
        self.meter: MeterSession | None = None

    @contextlib.contextmanager
    def open_dataset(self, access: DatasetAccess, for_ranks: bool = False) -> Iterator[S3Dataset]:
        """Point the environment at the dataset's store, and audit the meter's loaders by it.

        With `for_ranks` the environment is left alone, for ranks that start their own servers.
        """
        with contextlib.nullcontext() if for_ranks else access.in_use():
            self.dataset = access
            try:
                if self.meter:
                    self.meter.use_dataset(access, access.sources())
                yield S3Dataset(access)
            finally:
                self.dataset = None

    @contextlib.contextmanager
    def open_checkpoints(self, case: CaseSpec) -> Iterator[CheckpointPrefix]:
        """Make a prefix to write under, on the dataset's store if a dataset is open."""
        backend = None if self.dataset is None else self.dataset.backend
        with CheckpointAccess(self.resources, case, backend).in_use() as access:
            self.checkpoints = access
            try:
                if self.meter:
                    self.meter.use_checkpoints(access.place())
                yield CheckpointPrefix(access)
            finally:
                self.checkpoints = None

    def use_trainer(self, trainer: Trainer | None) -> None:
        self.trainer = trainer
        if self.meter:
            self.meter.context.trainer = trainer

    @contextlib.contextmanager
    def open_meter(self, case: CaseSpec, test: str = "", **more: Any) -> Iterator[MeterSession]:
        """Make the meter. The arguments are those of `SessionResources.meter`."""
        with contextlib.closing(self.resources.meter(case, test, **more)) as meter:
            self.meter = meter
            try:
                meter.context.trainer = self.trainer
                if self.dataset is not None:
                    meter.use_dataset(self.dataset, self.dataset.sources())
                if self.checkpoints:
                    meter.use_checkpoints(self.checkpoints.place())
                yield meter
            finally:
                self.meter = None
