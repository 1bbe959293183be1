"""A test's fixtures, and which of its markers each has already acted on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..harness.access import DatasetAccess
from ..harness.checkpoint_access import CheckpointAccess
from ..harness.session import MeterSession
from ..harness.settings import CaseSpec
from ..model.errors import SettingError
from ..workloads.trainers.base import Trainer

_OF_DATASET = {
    "measured": "throughput",
    "dataset": "s3_dataset",
    "access": "s3_dataset",
    "faults": "s3_faults",
    "client": "s3_clients",
    "workers": "s3_workers",
    "shard_size": "s3_shard_sizes",
    "relaid": "s3_shard_sizes",
}


@dataclass
class Wiring:
    """The fixtures may be set up in any order."""

    dataset: DatasetAccess | None = None
    checkpoints: CheckpointAccess | None = None
    trainer: Trainer | None = None
    meter: MeterSession | None = None
    benchmark: object = None

    def connect(self) -> None:
        if self.meter:
            self.meter.context.trainer = self.trainer
            if self.dataset is not None:
                self.meter.use_dataset(self.dataset, self.dataset.sources())
            if self.checkpoints:
                self.meter.use_checkpoints(self.checkpoints.place())

    def refuse_if_late(self, old: CaseSpec, new: CaseSpec, is_called: bool) -> None:
        for field, marker, event in self._fixed(is_called):
            if getattr(old, field) != getattr(new, field):
                raise too_late(marker, event)

    def _fixed(self, is_called: bool) -> Iterator[tuple[str, str, str]]:
        if self.dataset is not None:
            for field, marker in _OF_DATASET.items():
                yield field, marker, "s3_dataset was made"
        if self.checkpoints:
            for field in ("measured", "faults", "client"):
                yield field, _OF_DATASET[field], "s3_checkpoint was made"
        if self.trainer is not None:
            yield "trainer", "gpu_trainer", "gpu_trainer was made"
        if is_called or self.checkpoints or self.dataset is not None or self.trainer is not None:
            yield "ranks", "s3_ranks", "the test had begun in one process"
        if self.meter and self.meter.has_begun:
            for field in ("rounds", "epochs"):
                yield field, f"throughput({field}=)", "measuring had begun"
        if self.meter:
            yield "timeout", "throughput(timeout=)", "throughput_meter was made"


def too_late(marker: str, event: str) -> SettingError:
    return SettingError(
        f"the marker {marker} was added after {event}, and can no longer take effect; "
        "put it on the test, or add it sooner"
    )
