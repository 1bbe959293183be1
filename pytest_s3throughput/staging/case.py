"""The dataset, client, trainer and limits that one test asks for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ..backends.location import is_s3_uri
from ..datasets.spec import DatasetSpec
from ..results.errors import SettingError
from ..results.labels import BackendKind
from ..results.metrics import Metric
from ..settings import SessionSettings
from ..simulator.conditions import Faults
from ..trainers import TrainerSpec


@dataclass(frozen=True)
class CaseSpec:
    """What the markers of one test, and its place in the matrix, ask for."""

    measured: bool = True
    client: str = "s3torchconnector"
    workers: int = 0
    shard_size: int | None = None
    relaid: bool = False
    """Whether a shard size was named, so that a source is repacked."""
    ranks: int = 1
    dataset: DatasetSpec = field(default_factory=DatasetSpec)
    access: str | None = None
    trainer: TrainerSpec = field(default_factory=TrainerSpec)
    faults: Faults | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    tolerances: Mapping[Metric, float] = field(default_factory=dict)
    rounds: int | None = None
    epochs: int = 1
    timeout: float = 300.0
    requires: tuple[str, ...] = ()
    profile: bool | None = None
    forbid: tuple[str, ...] = ()

    def backend_with(
        self, fixtures: Collection[str], settings: SessionSettings
    ) -> BackendKind | None:
        """Return the backend of a test with these fixtures, or None if none of them has a store."""
        if "s3_dataset" in fixtures:
            return self.backend(settings)
        if "s3_checkpoint" in fixtures:
            return replace(self, dataset=DatasetSpec()).backend(settings)
        return None

    def backend(self, settings: SessionSettings) -> BackendKind:
        """Return the dataset's backend, or raise if the case contradicts the settings."""
        source = self.dataset.source
        if is_s3_uri(source):
            if settings.has_local_backend:
                raise SettingError(f"{source} is a real store, but --s3-backend={settings.backend}")
            if self.relaid and not settings.bucket:
                raise SettingError(
                    f"{source} is never written to, so repacking it needs --s3-bucket; "
                    "without shard sizes it is read as it is stored"
                )
            return BackendKind.S3
        if not self.measured:
            return BackendKind.MOTO
        if settings.bucket:
            return BackendKind.S3
        if settings.backend is BackendKind.S3:
            raise SettingError("--s3-backend=s3 needs --s3-bucket, or an s3:// source")
        if settings.endpoint_url:
            raise SettingError("--s3-endpoint-url needs --s3-bucket, or an s3:// source")
        return settings.backend or BackendKind.SIMULATED
