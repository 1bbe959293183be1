"""What every backend offers, what the local ones add, and the simulator as a backend."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from .. import simulator
from ..hooks.guard import Guard
from ..hooks.tap import Sent
from ..results.labels import BackendKind
from ..results.traffic import Served, Traffic
from ..simulator.api import ANY_BUCKET
from ..simulator.conditions import Faults, Profile
from ..simulator.control import Call, Server, start_server
from .environment import Variables, confined, local_variables
from .location import Location
from .stores import FolderStore, Store

LOCAL_BUCKET = "s3throughput"


class Backend:
    """A store that tests run against. The defaults suit a real store, which we do not control."""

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

    def __init__(self, server: Server, process: subprocess.Popen[bytes] | None) -> None:
        """`process` is None if another process started the server, and so has to stop it."""
        self.server = server
        self._process = process
        self.pids = server.pids
        self.location = Location(LOCAL_BUCKET, endpoint_url=server.endpoint_url)
        # All tests share one file, since persistent workers keep the guard that they began with.
        self._refusals = Path(tempfile.gettempdir(), f"s3throughput-refused-{uuid.uuid4().hex}")
        self._is_stopped = False

    @property
    def alive(self) -> bool:
        return not self._is_stopped and (self._process is None or self._process.poll() is None)

    def variables(self) -> Variables:
        """Return the environment variables that lead a client to this backend."""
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
        self._is_stopped = True
        if self._process:
            self._process.kill()
            self._process.wait()
        self._refusals.unlink(missing_ok=True)


class SimulatedBackend(LocalBackend):
    """Serves a folder from the simulator. It starts one unless `server` is another process's."""

    label = BackendKind.SIMULATED

    def __init__(
        self,
        folder: Path,
        profile: Profile,
        server: Server | None = None,
        is_source: bool = False,
        processes: int | None = None,
    ) -> None:
        process = None
        if not server:
            # The loader of a user's own source may name any bucket.
            buckets = [LOCAL_BUCKET, ANY_BUCKET] if is_source else [LOCAL_BUCKET]
            program = f"{simulator.__name__}.server"
            server, process = start_server(program, str(processes or 0), str(folder), *buckets)
        super().__init__(server, process)
        self.is_source = is_source
        self.store = FolderStore(folder)
        self.detail = profile.name
        self.link_bandwidth = profile.total_bandwidth
        self._profile = profile
        self.set_faults(Faults())

    def take_writes(self, folder: Path) -> None:
        """From now on, keep what is written to any bucket in this scratch folder."""
        self.open_scratch(ANY_BUCKET, folder)

    def written(self) -> Traffic:
        """Return the requests that went to the folder of `take_writes`."""
        return self.server.traffic(ANY_BUCKET)

    def set_faults(self, faults: Faults) -> None:
        self._faults = faults
        self._round = 0
        self.begin_round()

    def served(self, seconds: float) -> list[Served]:
        return self.server.served(seconds)

    def take_log(self) -> list[Sent]:
        return self.server.take_log()

    def without_latency(self) -> contextlib.AbstractContextManager[None] | None:
        if not self._profile.median:
            return None
        return self._using(replace(self._profile, median=0.0, p99=0.0, quantiles=()))

    @contextlib.contextmanager
    def _using(self, profile: Profile) -> Iterator[None]:
        """Serve with another profile for a while."""
        usual = self._profile
        self._profile = profile
        try:
            self.reseed(self._round)
            yield
        finally:
            self._profile = usual
            self.reseed(self._round)

    def begin_round(self) -> None:
        self.reseed(self._round)
        self._round += 1

    def reseed(self, number: int) -> None:
        profile = asdict(self._profile)
        faults = asdict(self._faults)
        self.server.call(Call.CONDITIONS, profile=profile, faults=faults, round=number)
