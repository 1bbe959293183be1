"""The simulator as a backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from .. import simulator
from ..hooks.tap import Sent
from ..results.labels import BackendKind
from ..results.traffic import Served, Traffic
from ..simulator.api import ANY_BUCKET
from ..simulator.conditions import Faults, Profile
from ..simulator.control import Call, Server, ServerProcess
from .base import LOCAL_BUCKET, LocalBackend
from .stores import FolderStore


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
        if not server:
            # The loader of a user's own source may name any bucket.
            buckets = [LOCAL_BUCKET, ANY_BUCKET] if is_source else [LOCAL_BUCKET]
            program = f"{simulator.__name__}.server"
            server = ServerProcess(program, str(processes or 0), str(folder), *buckets)
        super().__init__(server)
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
