"""What every backend offers, and what the local ones add: the simulator and moto."""

from __future__ import annotations

import contextlib
import tempfile
import uuid
from pathlib import Path

from ..hooks.guard import Guard
from ..hooks.tap import Sent
from ..results.labels import BackendKind
from ..results.traffic import Served, Traffic
from ..simulator.control import Call, Server
from .environment import Variables, confined, local_variables
from .location import Location
from .stores import Store

LOCAL_BUCKET = "s3throughput"


class Backend:
    """A store that tests run against. The defaults are those of one that we cannot control."""

    label: BackendKind
    detail: str = ""
    """What sets this backend apart from others with its label. Baselines match on it."""
    location: Location
    store: Store
    """The objects at `location`, for preparing datasets."""
    link_bandwidth: float | None = None
    warnings: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    """Its server's processes, whose CPU and memory are not the pipeline's."""

    @property
    def alive(self) -> bool:
        return True

    def variables(self) -> Variables:
        """Return the environment variables that lead a client to this backend."""
        raise NotImplementedError

    def environment(self) -> contextlib.AbstractContextManager[None]:
        """Point unmodified boto3 and s3fs code at this backend."""
        raise NotImplementedError

    def traffic(self) -> Traffic | None:
        """Return the requests to the datasets so far, if the store counts them."""
        return None

    def served(self, seconds: float) -> list[Served]:
        """Return when the bytes of the last `seconds` were served. Only the simulator knows."""
        return []

    def take_log(self) -> list[Sent] | None:
        """Return any client's first requests since the last call. Only the simulator knows."""
        return None

    def without_latency(self) -> contextlib.AbstractContextManager[None] | None:
        """Return a context without latency, or None if there is none that can be taken away."""
        return None

    def begin_round(self) -> None:
        """Start the next round's latencies and faults."""

    def reseed(self, number: int) -> None:
        """Start the latencies and faults that belong to this number."""

    def stop(self) -> None:
        """End the backend's server, if this process started one."""


class LocalBackend(Backend):
    """A server on loopback. While a test uses it, the guard stops requests to any other."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.pids = server.pids
        self.location = Location(LOCAL_BUCKET, endpoint_url=server.endpoint_url)
        # All tests share one file, since persistent workers keep the guard that they began with.
        self._refusals = Path(tempfile.gettempdir(), f"s3throughput-refused-{uuid.uuid4().hex}")

    @property
    def alive(self) -> bool:
        return self.server.alive

    def variables(self) -> Variables:
        return local_variables(self.location)

    def environment(self) -> contextlib.AbstractContextManager[None]:
        return confined(Guard(self.server.endpoint_url, str(self._refusals)), self.variables())

    def traffic(self) -> Traffic:
        return self.server.traffic()

    def open_scratch(self, bucket: str, folder: Path) -> None:
        """Make a bucket that takes writes, and is counted apart from the datasets."""
        self.server.call(Call.OPEN_SCRATCH, bucket=bucket, folder=str(folder))

    def close_scratch(self, bucket: str) -> None:
        self.server.call(Call.CLOSE_SCRATCH, bucket=bucket)

    def stop(self) -> None:
        self.server.stop()
        self._refusals.unlink(missing_ok=True)
