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
from ..reading.stats import Work
from .decode import DECODERS, SIDE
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
        images: Any = _new_images(size) if isinstance(decode, str) else [None] * size
        function = DECODERS[decode] if isinstance(decode, str) else decode
        numbers, labels, keys = [], [], []
        seconds, delivered = 0.0, 0
        for slot, (number, entry, data) in enumerate(samples):
            began = time.perf_counter()
            try:
                if not isinstance(decode, str):
                    data = bytes(data)
                images[slot] = function(data) if function else data
            except Exception as error:
                cause = error if isinstance(error, DataError) else repr(error)
                raise DataError(f"cannot decode {self._reader.describe(number)}: {cause}") from None
            seconds += time.perf_counter() - began
            delivered += len(data)
            numbers.append(number)
            labels.append(entry.label)
            keys.append(entry.key)
        if collate := self._collate.value:
            rows = zip(images, labels, keys, strict=True)
            batch = collate([{"image": i, "label": label, "key": key} for i, label, key in rows])
        else:
            stacked = _stack(images) if callable(decode) else images
            batch = {"image": stacked, "label": torch.tensor(labels), "key": keys}
        work, traffic = self._reader.connection.take()
        work.decode_seconds, work.bytes_delivered, work.timed_samples = seconds, delivered, size
        return WorkerBatch(batch, numbers, work, traffic)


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
