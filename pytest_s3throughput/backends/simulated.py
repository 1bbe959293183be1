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
from .base import LocalBackend
from .control import CONDITIONS_PATH, SCRATCH_PATH, Server, ServerProcess
from .stores import FolderStore


class SimulatedBackend(LocalBackend):
    label = BackendKind.SIMULATED

    def __init__(
        self,
        folder: Path,
        profile: Profile,
        server: Server | None = None,
        is_source: bool = False,
        processes: int | None = None,
    ) -> None:
        """A source is also served under any other bucket's name, which its loader may have."""
        bucket, others = "s3throughput", [ANY_BUCKET] * is_source
        arguments = str(processes or 0), str(folder), bucket, *others
        server = server or ServerProcess(simulator.__name__, *arguments)
        super().__init__(server, bucket)
        self.store = FolderStore(folder)
        self.detail = profile.name
        self.link_bandwidth = profile.total_bandwidth
        self._profile = profile
        self.set_faults(Faults())

    def take_writes(self, folder: Path) -> None:
        """From now on, keep what is written to any bucket in this scratch folder."""
        self.server.call(SCRATCH_PATH, {"bucket": ANY_BUCKET, "folder": str(folder)})

    def written(self) -> Traffic:
        """Return the requests that went to the folder of `take_writes`."""
        return Traffic.of(self.server.call(SCRATCH_PATH, {"bucket": ANY_BUCKET})["traffic"])

    def set_faults(self, faults: Faults) -> None:
        self._faults, self._round = faults, 0
        self.begin_round()

    def served(self, seconds: float) -> list[Served]:
        return self.server.served(seconds)

    def take_log(self) -> list[Sent]:
        return self.server.take_log()

    def without_latency(self) -> contextlib.AbstractContextManager[None] | None:
        quick = replace(self._profile, median=0.0, p99=0.0, quantiles=())
        return self._with(quick) if self._profile.median else None

    @contextlib.contextmanager
    def _with(self, profile: Profile) -> Iterator[None]:
        usual, self._profile = self._profile, profile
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
        conditions = {"profile": asdict(self._profile), "faults": asdict(self._faults)}
        self.server.call(CONDITIONS_PATH, conditions | {"round": number})
