"""Prices and caps what is moved to and from a real store.

The cap holds for each upload, and for all that a run reads: its tests, rounds and ranks together.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..backends.base import Backend
from ..backends.location import EGRESS_PRICE, monthly_cost, request_cost
from ..datasets.source import ReadAccount
from ..results.errors import SettingError
from ..results.labels import BackendKind
from ..results.units import format_size, plural
from ..runtime.progress import Progress
from ..settings import SessionSettings

FEWER_SAMPLES = "use fewer samples (--s3-samples)"
_UPLOAD_PART = 8 * 2**20
"""boto3 uploads a larger object in parts of this size."""
_TALLY_VARIABLE = "S3THROUGHPUT_READ_TALLY"


class ReadTally:
    """The bytes that a run has read. Its ranks and its base revision add to it through a file."""

    def __init__(self) -> None:
        self._total = 0
        self._lock = threading.Lock()
        self._file: Path | None = None

    def lend(self, folder: Path) -> Path:
        """Move the tally into a file, which the processes that this one starts can borrow."""
        if self._file is None:
            self._file = folder / "read"
            self._file.write_text(str(self._total))
            os.environ[_TALLY_VARIABLE] = str(self._file)
        return self._file

    def borrow(self, file: Path | None = None) -> None:
        """Continue the tally of another process. Among ranks, rank 0 alone counts for all."""
        if name := file or os.environ.get(_TALLY_VARIABLE):
            self._file = Path(name)

    def close(self) -> None:
        if self._file and os.environ.get(_TALLY_VARIABLE) == str(self._file):
            del os.environ[_TALLY_VARIABLE]

    @property
    def total(self) -> int:
        if self._file:
            with contextlib.suppress(OSError, ValueError):
                return int(self._file.read_text())
        return self._total

    def add(self, size: int) -> None:
        with self._lock:
            self._total = self.total + size
            if self._file:
                with contextlib.suppress(OSError):
                    self._file.write_text(str(self._total))


class TransferBudget:
    """Tells the user what each transfer will cost, and refuses any that would pass the cap."""

    def __init__(self, settings: SessionSettings, progress: Progress) -> None:
        self.settings = settings
        self.progress = progress
        self.read = ReadTally()
        self._unsettled: list[Callable[[], None]] = []

    def charge_later(self, charge: Callable[[], None]) -> None:
        """Put off a charge until the run next wants to read, since working it out costs a read."""
        self._unsettled.append(charge)

    def settle(self) -> None:
        while self._unsettled:
            self._unsettled.pop()()

    def _refuse(self, problem: str, remedy: str) -> SettingError:
        return SettingError(
            f"{problem} the cap of {format_size(self.settings.max_transfer)}; "
            f"{remedy}, or raise --s3-max-transfer"
        )

    def allow_reading(self, what: str, size: int, remedy: str) -> None:
        """Raise unless the run may read `size` more bytes. A size of 0 is an unknown amount."""
        self.settle()
        cap = self.settings.max_transfer
        spent = self.read.total
        problem = f"{what} would read " + (format_size(size) if size else "more")
        if size > cap:
            raise self._refuse(f"{problem}, above", remedy)
        if spent + max(size, 1) > cap:
            problem += f", and this run has read about {format_size(spent)}: together above"
            raise self._refuse(problem, remedy)

    def price_of_reading(self, backend: Backend, size: int, requests: int) -> str:
        cost = request_cost({"GET": requests}, backend.detail, self.settings.prices, read=size)
        return (
            f"{format_size(size)} in about {plural(requests, 'request')}, ${cost:.4f} at S3's "
            f"prices, plus up to ${size / 1e9 * EGRESS_PRICE:.4f} of egress from outside the "
            "bucket's region"
        )

    def account(self, backend: Backend, readers: int) -> ReadAccount:
        """Return the account for a source that each of `readers` processes reads for itself."""
        is_real = backend.label is BackendKind.S3
        return _BucketAccount(self, backend, readers) if is_real else ReadAccount()

    def announce_upload(self, backend: Backend, size: int, objects: int) -> None:
        """Say what an upload to a real store will cost, or refuse it if it is above the cap."""
        if backend.label is not BackendKind.S3:
            return
        if size > self.settings.max_transfer:
            upload = f"the upload to {backend.location.uri} would be {format_size(size)}"
            raise self._refuse(f"{upload}, above", FEWER_SAMPLES)
        is_multipart = size / objects > _UPLOAD_PART
        requests = _multipart_requests(size, objects) if is_multipart else objects
        requests += 3  # These are for the owner file, the index and the manifest.
        cost = request_cost({"PUT": requests}, backend.detail, self.settings.prices, written=size)
        self.progress.say(
            f"uploading {format_size(size)} in {plural(objects, 'object')} to "
            f"{backend.location.uri}: about {requests:,} requests, ${cost:.4f} once and "
            f"${monthly_cost(size, backend.detail):.4f} a month at S3's prices"
        )

    def announce_checkpoint(self, backend: Backend, size: int) -> None:
        self._allow_checkpoint(size)
        parts = _multipart_requests(size, 1)
        cost = request_cost({"PUT": parts}, backend.detail, self.settings.prices, written=size)
        self.progress.say(
            f"each round saves {format_size(size)} under {backend.location.uri} in about {parts:,} "
            f"requests, ${cost:.4f}, and loads {self.price_of_reading(backend, size, parts)}"
        )

    def charge_checkpoint(self, size: int) -> None:
        """Charge one load. Each save is loaded once, so the cap bounds the writing too."""
        self._allow_checkpoint(size)
        self.read.add(size)

    def _allow_checkpoint(self, size: int) -> None:
        self.allow_reading("loading the checkpoint", size, "use a smaller state or fewer rounds")


def _multipart_requests(size: int, objects: int) -> int:
    """Count the whole parts and, for each object, its start, its last part and its completion."""
    return size // _UPLOAD_PART + 3 * objects


@dataclass(frozen=True)
class _BucketAccount(ReadAccount):
    """Charges the run for a source in a real store, once for each process that reads it."""

    budget: TransferBudget
    backend: Backend
    readers: int

    def check(self, what: str, size: int) -> None:
        remedy = "use fewer samples or a narrower source"
        self.budget.allow_reading(what, size * self.readers, remedy)

    def announce(self, what: str, size: int, requests: int) -> None:
        self.check(what, size)
        readers = self.readers
        price = self.budget.price_of_reading(self.backend, size * readers, requests * readers)
        self.budget.progress.say(f"{what} reads {price}")

    def charge(self, size: int) -> None:
        self.budget.read.add(size * self.readers)
