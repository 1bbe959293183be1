"""A run's temporary folders, and finding those of runs that were killed.

While it lives, a run keeps a record under the data folder of the places that it uses. So a later
run, or `clean`, finds its leftovers under another TMPDIR or --s3-cache-dir too.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..model.errors import StoreError
from ..runtime import scratch
from ..runtime.sockets import settle_sockets
from ..storage.disk import Disk
from .settings import SessionSettings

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
