"""Prices and caps what is moved to and from a real store."""

from __future__ import annotations

from dataclasses import dataclass

from ..model.errors import SettingError
from ..model.labels import BackendKind
from ..model.units import format_size, plural
from ..runtime.progress import Progress
from ..storage.backends.base import Backend
from ..storage.location import is_s3_uri
from ..storage.prices import STORAGE_PRICE, request_cost
from .settings import SessionSettings

_UPLOAD_PART = 8 * 2**20


@dataclass(frozen=True)
class TransferBudget:
    settings: SessionSettings
    progress: Progress

    def _allow(self, what: str, size: int) -> None:
        if size > self.settings.max_transfer:
            raise SettingError(
                f"{what} {format_size(size)}, above the cap of "
                f"{format_size(self.settings.max_transfer)}; use fewer samples (--s3-samples), "
                "or raise --s3-max-transfer"
            )

    def announce_indexing(self, uri: str, size: int) -> None:
        if is_s3_uri(uri):
            self._allow(f"indexing {uri} reads", size)
            self.progress.say(f"reading {format_size(size)} of {uri} once, to index it")

    def announce_upload(self, backend: Backend, size: int, objects: int) -> None:
        if backend.label is not BackendKind.S3:
            return
        self._allow(f"the upload to {backend.location.uri} would be", size)
        in_parts = size / objects > _UPLOAD_PART
        requests = 3 + (3 * objects + size // _UPLOAD_PART if in_parts else objects)
        cost = request_cost({"PUT": requests}, backend.detail, self.settings.prices)
        self.progress.say(
            f"uploading {format_size(size)} in {plural(objects, 'object')} to "
            f"{backend.location.uri}: about {requests:,} requests, ${cost:.4f} once and "
            f"${size / 1e9 * STORAGE_PRICE:.4f} a month at S3's prices"
        )
