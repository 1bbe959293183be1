"""The servers and buckets of a run, each started or checked once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from ..model.labels import BackendKind
from ..storage.backends.base import Backend
from ..storage.backends.control import Server
from ..storage.backends.moto import MotoBackend
from ..storage.backends.s3 import S3Backend
from ..storage.backends.simulated import SimulatedBackend
from ..storage.backends.stores import FolderStore
from ..storage.disk import Disk
from ..storage.location import as_folder
from .settings import SessionSettings

_log = logging.getLogger(__name__)


class BackendPool:
    def __init__(self, settings: SessionSettings) -> None:
        self._settings = settings
        self._started: dict[object, Backend] = {}
        self._adopted: Mapping[Path, Server] = {}

    def pids(self) -> list[int]:
        return [pid for backend in list(self._started.values()) for pid in backend.pids]

    def end_test(self) -> None:
        """Hide what a test wrote from the next one. Only moto lets a test write anywhere."""
        moto = self._started.get(BackendKind.MOTO)
        if isinstance(moto, MotoBackend) and moto.alive:
            moto.undo_writes()

    def close(self) -> None:
        for backend in self._started.values():
            backend.stop()

    def _get(self, key: object, start: Callable[[], Backend]) -> Backend:
        if key not in self._started or not self._started[key].alive:
            backend = self._started[key] = start()
            _log.debug("%s backend ready for %s", backend.label, backend.store.uri)
        return self._started[key]

    def simulator(self, folder: Path, is_source: bool = False) -> Backend:
        profile = self._settings.latency.limited_to(self._settings.bandwidth)
        server, processes = self._adopted.get(folder), self._settings.simulator_processes
        return self._get(
            folder, lambda: SimulatedBackend(folder, profile, server, is_source, processes)
        )

    def simulators(self) -> dict[Path, Server]:
        return {
            folder: backend.server
            for folder, backend in self._started.items()
            if isinstance(folder, Path) and isinstance(backend, SimulatedBackend)
        }

    def adopt(self, simulators: Mapping[Path, Server]) -> None:
        """Use those of another process."""
        for folder, own in self.simulators().items():
            if folder in simulators and simulators[folder].pid != own.pid:
                self._started.pop(folder).stop()
        self._adopted = simulators

    def bucket(self, name: str, prefix: str, read_only: bool = False) -> Backend:
        settings = self._settings
        return self._get(
            (name, prefix, read_only),
            lambda: S3Backend(
                name,
                as_folder(prefix),
                region=settings.region,
                endpoint_url=settings.endpoint_url,
                profile=settings.profile,
                unsigned=settings.unsigned and read_only,
                requester_pays=settings.requester_pays,
                read_only=read_only,
            ),
        )

    def home(self, kind: BackendKind, client: str, layout: str) -> Backend:
        """The backend on which the plugin's own datasets lie."""
        if kind is BackendKind.MOTO:
            return self._get(kind, MotoBackend)
        if kind is BackendKind.SIMULATED:
            disk = Disk.for_data(self._settings.data_dir)
            folder = disk.folder / "datasets"
            with disk.writing():
                folder.mkdir(parents=True, exist_ok=True)
            backend = self.simulator(folder)
            backend.store = FolderStore(folder, disk)
            return backend
        return self.bucket(*self._settings.home_of(client, layout))
