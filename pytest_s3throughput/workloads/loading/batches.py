"""Turns fetched samples into a batch, in the worker, with a receipt for the audit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ...model.errors import DataError, PipelineError, ThroughputError
from ...model.traffic import Traffic
from ..datasets.formats.base import Traits
from ..reading.stats import Work
from .decode import DECODERS, SIDE, decode_pixels, decode_tokens
from .reader import Fetched, Reader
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
    samples: Callable[[], Iterable[Fetched]]


class Assembler:
    """A collate_fn."""

    def __init__(
        self,
        reader: Reader,
        decode: str | Callable[[bytes], Any] | None,
        collate: Callable[[list[dict[str, Any]]], Any] | None,
    ) -> None:
        self._reader = reader
        self._decode, self._collate = Portable(decode), Portable(collate)
        self._has_tokens = bool(reader.index.remarks.sequence_length)

    def __call__(self, wanted: Pending | list[Fetched | ThroughputError]) -> WorkerBatch:
        try:
            if isinstance(wanted, Pending):
                return self._assemble(wanted.size, wanted.samples())
            if isinstance(wanted[-1], ThroughputError):
                raise wanted[-1]
            return self._assemble(len(wanted), wanted)  # type: ignore[arg-type]
        except ThroughputError as error:
            return WorkerBatch(error=error)

    def _assemble(self, size: int, samples: Iterable[Fetched]) -> WorkerBatch:
        decode = self._decode.value
        is_image = isinstance(decode, str) and not self._has_tokens
        values: Any = _new_images(size) if is_image else [None] * size
        numbers, labels, keys, others = [], [], [], []
        seconds, delivered = 0.0, 0
        for slot, (number, entry, data, fields) in enumerate(samples):
            began = time.perf_counter()
            try:
                values[slot] = self._decoded(data, entry.traits)
            except Exception as error:
                cause = error if isinstance(error, DataError) else repr(error)
                raise DataError(f"cannot decode {self._reader.describe(number)}: {cause}") from None
            seconds += time.perf_counter() - began
            delivered += len(data)
            numbers.append(number)
            labels.append(entry.label)
            keys.append(entry.key)
            others.append(fields or {})
        batch: Any = (
            {"input_ids": values} if self._has_tokens else {"image": values, "label": labels}
        )
        batch |= {"key": keys} | ({"fields": others} if self._reader.with_fields else {})
        if collate := self._collate.value:
            rows = zip(*batch.values(), strict=True)
            batch = collate([dict(zip(batch, row, strict=True)) for row in rows])
        else:
            batch[next(iter(batch))] = _stack(values) if decode and not is_image else values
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


def _new_images(count: int) -> torch.Tensor:
    shape = (count, 3, SIDE, SIDE)
    if get_worker_info() is None:
        return torch.empty(shape, dtype=torch.uint8)
    try:  # as default_collate does: what is made in shared memory need not be copied there
        storage = torch.UntypedStorage._new_shared(math.prod(shape))  # noqa: SLF001
    except RuntimeError as error:
        raise PipelineError(f"a worker could not allocate a batch: {error}") from None
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)
