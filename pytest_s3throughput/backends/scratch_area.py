"""A place that one test may write to, and that is emptied after it."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..hooks.tap import Sent
from ..results.errors import DataError, StoreError
from ..results.traffic import Traffic
from ..results.versions import SCRATCH_MARKS
from ..simulator.control import HOUSEKEEPING
from . import aws
from .aws import BucketStore
from .base import LocalBackend
from .location import Location

FOLDER = "checkpoints"
_MARK_NAME = re.compile(r"([0-9a-f]{16})\.json")
_OWNER = "pytest-s3throughput"


class Version(NamedTuple):
    """What tells an object from an earlier one of the same name."""

    size: int
    etag: str
    modified: object


class ScratchArea:
    """A prefix in a real bucket. An object beside it, the mark, tells `clean` that it is ours."""

    can_cut = False
    """Whether `cut_after` works."""

    def __init__(self, home: Location, name: str) -> None:
        client = aws.connect(home, user_agent_extra=HOUSEKEEPING, retries=aws.patient_retries())
        self.name = name
        self._marks = BucketStore(home.under(FOLDER), client)
        self.store = self._marks.under(name)
        self.location = self.store.location

    def create(self) -> None:
        mark = {"version": SCRATCH_MARKS.version, "owner": _OWNER, "created": time.time()}
        self._marks.write(f"{self.name}.json", json.dumps(mark).encode())

    def remove(self) -> None:
        self.delete(self.objects())
        self._marks.delete([f"{self.name}.json"])

    def objects(self) -> dict[str, Version]:
        return {
            item["Key"]: Version(item["Size"], item.get("ETag", ""), item.get("LastModified"))
            for item in self.store.listing("list_objects_v2", "Contents", "")
        }

    def uploads(self) -> list[tuple[str, str]] | None:
        """Return the unfinished uploads, or None without the bucket-wide right to list them."""
        try:
            return list(self.store.open_uploads())
        except StoreError:
            return None

    def delete(self, names: Collection[str]) -> None:
        """Delete these objects, and abort every unfinished upload."""
        for name, upload_id in self.uploads() or ():
            with contextlib.suppress(StoreError):  # Its client has just ended it.
                self.store.abort_upload(name, upload_id)
        self.store.delete(names)

    def traffic(self) -> Traffic | None:
        """Return the requests to this area so far, if the store counts them."""
        return None

    def log(self, since: float) -> list[Sent] | None:
        """Return any client's requests that were in flight since that `time.monotonic()`."""
        return None

    def cut_after(self, changes: int | None) -> int:
        """Refuse all writes after that many changes. Return those tried since the last call."""
        raise NotImplementedError


class LocalScratchArea(ScratchArea):
    """A bucket of its own on a local server. The simulator keeps it in `folder`.

    Its objects go with that folder, or on moto with the reset that follows the test.
    """

    can_cut = True

    def __init__(self, backend: LocalBackend, name: str, folder: Path) -> None:
        self._bucket = f"{FOLDER}-{name}"
        self._backend = backend
        self._folder = folder
        super().__init__(Location(self._bucket, endpoint_url=backend.server.endpoint_url), name)

    def create(self) -> None:
        self._backend.open_scratch(self._bucket, self._folder)

    def remove(self) -> None:
        if self._backend.alive:
            self._backend.close_scratch(self._bucket)

    def traffic(self) -> Traffic:
        return self._backend.server.traffic(self._bucket)

    def log(self, since: float) -> list[Sent]:
        return self._backend.server.scratch_log(self._bucket, since)

    def cut_after(self, changes: int | None) -> int:
        return self._backend.server.cut_after(self._bucket, changes)


def areas_in(home: Location) -> Iterator[tuple[ScratchArea, float] | DataError]:
    """Yield each area with the time at which it was made, or else why it must be left alone."""
    marks = BucketStore(home.under(FOLDER))
    for item in list(marks.list()):  # The caller may delete marks as they are yielded.
        found = _MARK_NAME.fullmatch(item.name)
        if not found:
            continue
        try:
            mark = json.loads(marks.read(item.name) or b"{}")
            if mark["owner"] == _OWNER:
                created = SCRATCH_MARKS.read(mark, marks.uri + item.name)["created"]
                yield ScratchArea(home, found[1]), float(created)
        except DataError as error:
            yield error
        except (ValueError, KeyError, TypeError):
            continue  # The file is someone else's.
