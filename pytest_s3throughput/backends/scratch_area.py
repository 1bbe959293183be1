"""A place that one test may write to, and that is emptied after it."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..hooks.tap import Sent
from ..results.errors import DataError, StoreError
from ..results.traffic import Traffic
from ..results.versions import SCRATCH_MARKS
from ..simulator.served import HOUSEKEEPING
from . import aws
from .base import LocalBackend
from .bucket_store import BucketStore
from .control import SCRATCH_PATH
from .location import Location
from .moto import MotoBackend

FOLDER = "checkpoints"
_MARK = re.compile(r"([0-9a-f]{16})\.json")
_OWNER = "pytest-s3throughput"


class Version(NamedTuple):
    """Tells an object from an earlier one of its name."""

    size: int
    etag: str
    modified: object


class ScratchArea:
    """In a real bucket. Its mark lies beside it, so that `clean` knows it for ours."""

    can_cut = False

    def __init__(self, home: Location, name: str) -> None:
        retries = {"mode": "standard", "max_attempts": 5}
        self._s3 = aws.connect(home, user_agent_extra=HOUSEKEEPING, retries=retries)
        self.name, self._marks = name, BucketStore(home.under(FOLDER), self._s3)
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
            for item in self.store.pages("list_objects_v2", "Contents", "")
        }

    def uploads(self) -> list[tuple[str, str]] | None:
        """The unfinished ones. None without the right to list them, which is bucket-wide."""
        try:
            return list(self.store.open_uploads())
        except StoreError:
            return None

    def delete(self, names: Collection[str]) -> None:
        """And every unfinished upload."""
        for name, upload in self.uploads() or ():
            with contextlib.suppress(StoreError):  # its client has just ended it
                self.store.abort_upload(name, upload)
        self.store.delete(names)

    def traffic(self) -> Traffic | None:
        return None

    def log(self, since: float) -> list[Sent] | None:
        """The requests of any client that were in flight since that `time.monotonic()`."""
        return None

    def cut_after(self, changes: int | None) -> int:
        """Refuses all writes after that many changes. Returns those tried since the last call."""
        raise NotImplementedError


class LocalScratchArea(ScratchArea):
    """A bucket of its own on a local server, which keeps it in `folder` or in memory."""

    can_cut = True

    def __init__(self, backend: LocalBackend, name: str, folder: Path) -> None:
        bucket = f"{FOLDER}-{name}"
        super().__init__(Location(bucket, endpoint_url=backend.server.endpoint_url), name)
        self._backend, self._folder = backend, folder

    def _control(self, **asked: object) -> Any:
        return self._backend.server.call(SCRATCH_PATH, {"bucket": self.location.bucket, **asked})

    def create(self) -> None:
        self._control(folder=str(self._folder))
        if isinstance(self._backend, MotoBackend):
            self._s3.create_bucket(Bucket=self.location.bucket)

    def remove(self) -> None:
        if self._backend.alive:
            if isinstance(self._backend, MotoBackend):
                self.delete(self.objects())
            self._control(close=True)

    def traffic(self) -> Traffic:
        return Traffic.of(self._control()["traffic"])

    def log(self, since: float) -> list[Sent]:
        return [Sent(*row) for row in self._control(since=since)["log"]]

    def cut_after(self, changes: int | None) -> int:
        return int(self._control(cut_after=changes)["changes"])


def areas_in(home: Location) -> Iterator[tuple[ScratchArea, float] | DataError]:
    """Each with the time at which it was made, or why it must be left alone."""
    marks = BucketStore(home.under(FOLDER))
    for found in filter(None, (_MARK.fullmatch(one.name) for one in list(marks.list()))):
        try:
            mark = json.loads(marks.read(found[0]) or b"{}")
            if mark["owner"] == _OWNER:
                created = SCRATCH_MARKS.read(mark, marks.uri + found[0])["created"]
                yield ScratchArea(home, found[1]), float(created)
        except DataError as error:
            yield error
        except (ValueError, KeyError, TypeError):
            continue  # someone else's file
