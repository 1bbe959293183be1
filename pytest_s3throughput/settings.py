"""The settings of a whole run, and the case that one test asks for."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .backends.location import is_s3_uri, split_uri
from .datasets.spec import DatasetSpec
from .gate.policy import MAX_ROUNDS
from .results.errors import SettingError
from .results.labels import BackendKind
from .results.metrics import Metric
from .simulator.conditions import PROFILES, Faults, Profile
from .trainers import TrainerSpec

DEFAULT_PREFIX = "s3throughput"
_LOCAL = (BackendKind.MOTO, BackendKind.SIMULATED)


def default_data_dir() -> Path:
    home = os.path.expanduser("~")  # unchanged, for a user ID that has no home
    usual = Path("/" if home == "~" else home, ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual, "pytest-s3throughput")


@dataclass(frozen=True)
class SessionSettings:
    bucket: str | None = None
    prefix: str = DEFAULT_PREFIX
    region: str | None = None
    endpoint_url: str | None = None
    profile: str | None = None
    unsigned: bool = False
    requester_pays: bool = False
    backend: BackendKind | None = None
    source: str | None = None
    samples: int | None = None
    clients: tuple[str, ...] | None = None
    workers: tuple[int, ...] | None = None
    shard_sizes: tuple[int | None, ...] | None = None
    latency: Profile = PROFILES["standard"]
    bandwidth: int | None = None
    simulator_processes: int | None = None
    mount: str | None = None
    data_dir: Path = field(default_factory=default_data_dir)
    cache_dir: str | None = None
    cache_size: int | None = None
    max_transfer: int = 20 * 10**9
    prices: Mapping[str, float] = field(default_factory=dict)
    rounds: int | None = None
    max_rounds: int = MAX_ROUNDS
    max_regression: float | None = None
    against: str | None = None
    base_python: str | None = None
    budget: float | None = None
    environment: str | None = None
    headroom: bool = False
    profile_always: bool = False
    strict: bool = False
    scale: str = "quick"
    json: Path | None = None
    html: Path | None = None
    markdown: Path | None = None
    speedscope: Path | None = None

    def __post_init__(self) -> None:
        if self.backend in _LOCAL and (self.bucket or is_s3_uri(self.source)):
            named = "--s3-bucket" if self.bucket else "an s3:// source"
            raise SettingError(f"--s3-backend={self.backend} contradicts {named}; drop one")
        if self.requester_pays and self.unsigned:
            raise SettingError("--s3-requester-pays needs credentials; drop --s3-unsigned")
        if self.base_python and not self.against:
            raise SettingError("--throughput-base-python needs --throughput-against")

    def home_of(self, client: str, dataset: str) -> tuple[str, str]:
        """The bucket and prefix to write under. The bucket may be one per client or dataset."""
        assert self.bucket
        filled = self.bucket.replace("{client}", client.replace("+", "-"))
        bucket, rest = split_uri(filled.replace("{dataset}", dataset.lower()))
        return bucket, "/".join(part for part in (rest.strip("/"), self.prefix.strip("/")) if part)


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
        """None unless one of the fixtures has a store."""
        if "s3_dataset" in fixtures:
            return self.backend(settings)
        without_source = replace(self, dataset=DatasetSpec())
        return without_source.backend(settings) if "s3_checkpoint" in fixtures else None

    def backend(self, settings: SessionSettings) -> BackendKind:
        """Raises if the case cannot run as it is written."""
        source = self.dataset.source
        if is_s3_uri(source):
            if settings.backend in _LOCAL:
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
        if (is_named := settings.backend is BackendKind.S3) or settings.endpoint_url:
            named = "--s3-backend=s3" if is_named else "--s3-endpoint-url"
            raise SettingError(f"{named} needs --s3-bucket, or an s3:// source")
        return settings.backend or BackendKind.SIMULATED
