"""What every backend offers."""

from __future__ import annotations

import contextlib
import tempfile
import uuid
from pathlib import Path

from ..hooks.guard import Guard
from ..hooks.tap import Sent
from ..results.labels import BackendKind
from ..results.traffic import Served, Traffic
from .control import Server
from .environment import Variables, applied, confined, local_variables
from .location import Location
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

    def variables(self) -> Variables:
        """Environment variables to set, or with None to remove, during a test."""
        raise NotImplementedError

    def traffic(self) -> Traffic | None:
        return None

    def served(self, seconds: float) -> list[Served]:
        """When the bytes of the last `seconds` were served. Only the simulator knows."""
        return []

    def take_log(self) -> list[Sent] | None:
        """The first requests since the last call, of any client. Only the simulator knows."""
        return None

    def without_latency(self) -> contextlib.AbstractContextManager[None] | None:
        """None where there is none, or it cannot be taken away."""
        return None

    def begin_round(self) -> None:
        pass

    def reseed(self, number: int) -> None:
        """The same number gives the same latencies from here on. Only the simulator can."""

    def stop(self) -> None:
        pass

    def environment(self) -> contextlib.AbstractContextManager[None]:
        """Point unmodified boto3 and s3fs code at this backend."""
        return applied(self.variables())


class LocalBackend(Backend):
    def __init__(self, server: Server, bucket: str) -> None:
        self.server = server
        self.pids = server.pids
        self.location = Location(bucket, endpoint_url=server.endpoint_url)
        # One name for all its tests, since persistent workers keep the guard that they began with.
        self._refusals = Path(tempfile.gettempdir(), f"s3throughput-refused-{uuid.uuid4().hex}")

    @property
    def alive(self) -> bool:  # type: ignore[override]
        return self.server.alive

    def variables(self) -> Variables:
        return local_variables(self.location)

    def environment(self) -> contextlib.AbstractContextManager[None]:
        return confined(Guard(self.server.endpoint_url, str(self._refusals)), self.variables())

    def traffic(self) -> Traffic:
        return self.server.traffic()

    def stop(self) -> None:
        self.server.stop()
        self._refusals.unlink(missing_ok=True)
