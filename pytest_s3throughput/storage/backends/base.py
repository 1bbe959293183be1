"""What every backend offers."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from ...model.labels import BackendKind
from ...model.traffic import Served, Traffic
from ..location import Location
from .control import ServerProcess
from .stores import Store


class Backend:
    label: BackendKind
    detail: str = ""
    """What sets this backend apart from others with its label. Baselines match on it."""
    location: Location
    store: Store
    """The objects at `location`, for preparing datasets."""
    link_bandwidth: float | None = None
    warnings: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    """Processes that are no part of the pipeline."""
    alive = True

    def variables(self) -> dict[str, str | None]:
        """Environment variables to set, or with None to remove, during a test."""
        raise NotImplementedError

    def traffic(self) -> Traffic | None:
        return None

    def served(self, seconds: float) -> list[Served]:
        """When the bytes of the last `seconds` were served. Only the simulator knows."""
        return []

    def begin_round(self) -> None:
        pass

    def stop(self) -> None:
        pass

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """Point unmodified boto3 and s3fs code at this backend."""
        wanted = self.variables()
        before = {name: os.environ.get(name) for name in wanted}
        _apply(wanted)
        try:
            yield
        finally:
            _apply(before)


class LocalBackend(Backend):
    def __init__(self, server: ServerProcess, bucket: str) -> None:
        self.server = server
        self.pids = (server.pid,)
        self.location = Location(bucket, endpoint_url=server.endpoint_url)

    @property
    def alive(self) -> bool:  # type: ignore[override]
        return self.server.alive

    def variables(self) -> dict[str, str | None]:
        ambient: dict[str, str | None] = {
            name: None for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))
        }
        bypass = ",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        )
        return ambient | {
            "AWS_ENDPOINT_URL": self.location.endpoint_url,
            "AWS_ENDPOINT_URL_S3": self.location.endpoint_url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_REGION": self.location.region,
            "AWS_DEFAULT_REGION": self.location.region,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ALLOW_HTTP": "true",
            "NO_PROXY": bypass,
            "no_proxy": bypass,
        }

    def traffic(self) -> Traffic:
        return self.server.traffic()

    def stop(self) -> None:
        self.server.stop()


def _apply(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # Both libraries cache the endpoint and credentials that they first saw.
    if boto3 := sys.modules.get("boto3"):
        boto3.DEFAULT_SESSION = None  # type: ignore[attr-defined]
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()
