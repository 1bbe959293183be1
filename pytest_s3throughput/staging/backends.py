"""The servers and buckets of a run, each started or checked once."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..backends.base import Backend
from ..backends.control import Server
from ..backends.location import as_folder
from ..backends.moto import MotoBackend
from ..backends.s3 import S3Backend
from ..backends.simulated import SimulatedBackend
from ..backends.stores import FolderStore
from ..results.errors import StoreError
from ..results.labels import BackendKind
from ..runtime import scratch
from ..runtime.disk import Disk
from ..runtime.scratch import settle_sockets
from ..settings import SessionSettings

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


# A run's temporary folders, and finding those of runs that were killed.
#
# While it lives, a run keeps a record under the data folder of the places that it uses. So a later
# run, or `clean`, finds its leftovers under another TMPDIR or --s3-cache-dir too.

_RECORDS = ".runs"
_PLACES = "places"


def leftovers(settings: SessionSettings) -> list[Path]:
    places = _usual_places(settings)
    places += [place for _, used in _records_of_dead_runs(settings) for place in used]
    return sorted({folder for place in set(places) for folder in scratch.abandoned(place)})


def sweep(settings: SessionSettings) -> None:
    for folder in leftovers(settings):
        scratch.remove_folder(folder)
    forget_swept(settings)


def forget_swept(settings: SessionSettings) -> None:
    """Drops the records of dead runs that have nothing left."""
    for record, places in _records_of_dead_runs(settings):
        if not any(map(scratch.abandoned, places)):
            scratch.remove_folder(record)
    with contextlib.suppress(OSError):  # not empty
        (settings.data_dir / _RECORDS).rmdir()


def _usual_places(settings: SessionSettings) -> list[Path]:
    places = [Path(settings.cache_dir)] if settings.cache_dir else []
    with contextlib.suppress(StoreError):
        places.append(Disk.temporary().folder)
    if named := os.environ.get("TMPDIR"):  # Python passes over one that leftovers have filled
        places.append(Path(named).absolute())
    return places


def _records_of_dead_runs(settings: SessionSettings) -> Iterator[tuple[Path, list[Path]]]:
    for record in scratch.abandoned(settings.data_dir / _RECORDS):
        stored = b""
        with contextlib.suppress(OSError):
            stored = (record / _PLACES).read_bytes()
        yield record, [Path(os.fsdecode(place)) for place in stored.split(b"\0") if place]


class RunFolders:
    """Touches no disk until `open`, since `clean` must list before anything is swept."""

    def __init__(self, settings: SessionSettings) -> None:
        self._settings = settings
        self._own: scratch.Scratch | None = None
        self._record: scratch.Scratch | None = None

    def open(self) -> Path:
        """Sweeps up after dead runs, the first time. Returns this run's own folder."""
        if self._own is None:
            sweep(self._settings)
            disk = Disk.temporary()
            with disk.writing():
                places = [*_usual_places(self._settings), settle_sockets()]
            self._own = disk.scratch("run")
            self._keep_record(places)
        return self._own.path

    def _keep_record(self, places: list[Path]) -> None:
        with contextlib.suppress(OSError):  # a run may need nothing else of a read-only home
            self._record = scratch.Scratch("record", self._settings.data_dir / _RECORDS)
            (self._record.path / _PLACES).write_bytes(b"\0".join(map(os.fsencode, places)))

    def new_folder(self) -> Path:
        own = self.open()
        with Disk.temporary().writing():
            return Path(tempfile.mkdtemp(dir=own))

    def close(self) -> None:
        if self._own:
            for made in filter(None, (self._own, self._record)):
                made.remove()
            self._own = self._record = None
            sweep(self._settings)  # the ranks that we killed could not clean up
