"""The servers, buckets and temporary folders of a run, each started or checked once."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ..backends.base import Backend, SimulatedBackend
from ..backends.location import as_folder
from ..backends.moto import MotoBackend
from ..backends.s3 import S3Backend
from ..backends.stores import FolderStore
from ..results.errors import StoreError
from ..results.labels import BackendKind
from ..runtime import scratch
from ..runtime.disk import Disk
from ..settings import SessionSettings
from ..simulator.control import Server

_log = logging.getLogger(__name__)


class BackendPool:
    """Starts each backend when a test first needs it, and keeps it for later tests."""

    def __init__(self, settings: SessionSettings) -> None:
        self._settings = settings
        self._started: dict[object, Backend] = {}
        self._adopted: Mapping[Path, Server] = {}

    def pids(self) -> list[int]:
        return [pid for backend in list(self._started.values()) for pid in backend.pids]

    def end_test(self) -> None:
        """Keep what a test leaves behind from changing the next one's figures."""
        moto = self._started.get(BackendKind.MOTO)
        if isinstance(moto, MotoBackend) and moto.alive:
            moto.undo_writes()  # Only moto lets a test write anywhere.
        of_sources = [
            key
            for key, backend in self._started.items()
            if isinstance(backend, SimulatedBackend) and backend.is_source
        ]
        # Idle servers cost memory and CPU. The latest stays, since the next test may need it.
        for key in of_sources[:-1]:
            self._started.pop(key).stop()

    def close(self) -> None:
        for backend in self._started.values():
            backend.stop()

    def _get(self, key: object, start: Callable[[], Backend]) -> Backend:
        if key not in self._started or not self._started[key].alive:
            self._started.pop(key, None)  # The keys stay in the order of starting.
            backend = self._started[key] = start()
            _log.debug("%s backend ready for %s", backend.label, backend.store.uri)
        return self._started[key]

    def simulator(self, folder: Path, is_source: bool = False) -> Backend:
        profile = self._settings.latency.limited_to(self._settings.bandwidth)
        server = self._adopted.get(folder)
        processes = self._settings.simulator_processes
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
        """Use these simulators of another process, in place of our own for the same folders."""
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
        """Return the backend on which the plugin's own datasets lie."""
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


def records_of(settings: SessionSettings) -> Path:
    """Return the folder in which runs record the places of their temporary folders."""
    return settings.data_dir / ".runs"


def leftovers(settings: SessionSettings) -> list[Path]:
    """Return the temporary folders of runs that were killed."""
    return scratch.leftovers(*_usual_places(settings), records=records_of(settings))


def sweep(settings: SessionSettings) -> None:
    scratch.sweep(*_usual_places(settings), records=records_of(settings))


def forget_swept(settings: SessionSettings) -> None:
    scratch.forget_swept(records_of(settings))


def _usual_places(settings: SessionSettings) -> list[Path]:
    places = [Path(settings.cache_dir)] if settings.cache_dir else []
    with contextlib.suppress(StoreError):
        places.append(Disk.temporary().folder)
    if named := os.environ.get("TMPDIR"):  # Python ignores a TMPDIR that is full of leftovers.
        places.append(Path(named).absolute())
    return places


class RunFolders:
    """A run's temporary folders.

    It touches no disk until `open`, since `clean` must list leftovers before they are swept.
    """

    def __init__(self, settings: SessionSettings) -> None:
        self._settings = settings
        self._own: scratch.Scratch | None = None
        self._record: scratch.Scratch | None = None

    def open(self) -> Path:
        """Return this run's own folder. The first call also sweeps up after dead runs."""
        if self._own is None:
            sweep(self._settings)
            disk = Disk.temporary()
            with disk.writing():
                places = [*_usual_places(self._settings), scratch.settle_sockets()]
            self._own = disk.scratch("run")
            # A read-only data folder must not fail a run that needs nothing else from it.
            with contextlib.suppress(OSError):
                self._record = scratch.record_places(places, records_of(self._settings))
        return self._own.path

    def close(self) -> None:
        if not self._own:
            return
        self._own.remove()
        self._own = None
        if self._record:
            self._record.remove()
            self._record = None
        sweep(self._settings)  # The ranks that we killed could not clean up.
