"""Turns fetched samples into a batch, in the worker, with a receipt for the audit."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ...model.errors import DataError, ThroughputError
from ...model.traffic import Traffic
from ..datasets.formats.base import Traits
from ..reading.stats import Work
from .decode import DECODERS, SIDE, decode_pixels, decode_tokens
from .reader import Fetched, Reader
from .segments import SegmentPool
from .workers import Portable


@dataclass
class WorkerBatch:
    """What a worker sends. The loader hands only `batch` on."""

    batch: Any = None
    samples: list[int] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    traffic: Traffic | None = None
    error: ThroughputError | None = None
    """Sent as a value, since torch would bury a raised one's message in a traceback."""

    def pin_memory(self) -> WorkerBatch:
        self.batch = pin_memory(self.batch)
        return self


@dataclass(frozen=True)
class Pending:
    """Samples that are still on their way, so that decoding overlaps with reading."""

    size: int
    samples: Callable[[], Iterable[tuple[int, Fetched]]]
    """Each with its place in the batch."""


class Assembler:
    """A collate_fn."""

    def __init__(
        self,
        reader: Reader,
        decode: str | Callable[[bytes], Any] | None,
        collate: Callable[[list[dict[str, Any]]], Any] | None,
        has_workers: bool,
    ) -> None:
        self._reader, self._has_workers = reader, has_workers
        self._decode, self._collate = Portable(decode), Portable(collate)
        self._segments = SegmentPool()
        self._has_tokens = bool(reader.index.remarks.sequence_length)

    def __call__(
        self, wanted: Pending | list[Fetched | ThroughputError], is_sent: bool = True
    ) -> WorkerBatch:
        """`is_sent` unless the caller itself looks into the batch."""
        try:
            if isinstance(wanted, Pending):
                return self._assemble(wanted.size, wanted.samples(), is_sent)
            if isinstance(wanted[-1], ThroughputError):
                raise wanted[-1]
            return self._assemble(len(wanted), enumerate(wanted), is_sent)  # type: ignore[arg-type]
        except ThroughputError as error:
            return WorkerBatch(error=error)

    def _assemble(
        self, size: int, samples: Iterable[tuple[int, Fetched]], is_sent: bool
    ) -> WorkerBatch:
        decode, collate = self._decode.value, self._collate.value
        is_image = isinstance(decode, str) and not self._has_tokens
        shape, lease = (size, 3, SIDE, SIDE), None
        if is_image and is_sent and self._has_workers and not collate and get_worker_info():
            lease = self._segments.lease(shape)
        values: Any = [None] * size
        if is_image:
            values = lease.tensor if lease else torch.empty(shape, dtype=torch.uint8)
        done: list[Any] = [None] * size
        seconds, delivered = 0.0, 0
        for slot, (number, entry, data, fields) in samples:
            began = time.perf_counter()
            try:
                values[slot] = self._decoded(data, entry.traits)
            except Exception as error:
                cause = error if isinstance(error, DataError) else repr(error)
                raise DataError(f"cannot decode {self._reader.describe(number)}: {cause}") from None
            seconds += time.perf_counter() - began
            delivered += len(data)
            done[slot] = number, entry.label, entry.key, fields or {}
        numbers, labels, keys, others = map(list, zip(*done, strict=True))
        batch: Any = (
            {"input_ids": values} if self._has_tokens else {"image": values, "label": labels}
        )
        batch |= {"key": keys} | ({"fields": others} if self._reader.with_fields else {})
        if collate:
            rows = zip(*batch.values(), strict=True)
            batch = collate([dict(zip(batch, row, strict=True)) for row in rows])
        else:
            batch[next(iter(batch))] = (
                _stack(values) if decode and not is_image else lease or values
            )
            batch |= {} if self._has_tokens else {"label": torch.tensor(labels)}
        work, traffic = self._reader.connection.take()
        work.decode_seconds, work.bytes_delivered, work.timed_samples = seconds, delivered, size
        return WorkerBatch(batch, numbers, work, traffic)

    def _decoded(self, data: bytes, traits: Traits) -> Any:
        decode = self._decode.value
        if not isinstance(decode, str):
            return decode(bytes(data)) if decode else bytes(data)
        if self._has_tokens:
            return decode_tokens(data, traits.dtype)
        if traits.shape[1:]:
            return decode_pixels(data, traits.dtype, traits.shape)
        return DECODERS[decode](data)


def _stack(values: list[Any]) -> Any:
    """What a user's decoder returns is stacked where it can be, and else stays a list."""
    try:
        return default_collate(values)
    except (TypeError, RuntimeError):
        return values
