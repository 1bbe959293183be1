"""Turns fetched samples into a batch, in the worker, with a receipt for the audit."""

from __future__ import annotations

import io
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image, UnidentifiedImageError
from torch.nn.functional import interpolate
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ..datasets.formats.base import Traits
from ..meter.trace import Work
from ..results.errors import DataError, PipelineError, ThroughputError
from ..results.traffic import Traffic
from .reader import Fetched, Reader
from .workers import Portable

# Images to 3×224×224 uint8, by libjpeg-turbo and torch or by Pillow, and tokens to int64.

SIDE = 224
MAX_PIXELS = 170_000_000
_CHANNELS = (1, 3, 4)
_FOR_OTHER_DATA = "for other data pass decode=False or a function"
_MARGIN = 1.5
"""Decoding to less than this multiple of the target blurs, to below 33 dB against Pillow."""


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(f"it has {width}×{height} pixels; the limit is {MAX_PIXELS:,}")


def decode_turbo(data: bytes) -> torch.Tensor:
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_pixels(width, height)
        if colours in ("CMYK", "YCCK"):
            return decode_pillow(data)
        # libjpeg-turbo can decode straight to a half, quarter or eighth, and does so with SIMD.
        shrink = next(n for n in (8, 4, 2, 1) if n == 1 or min(height, width) >= n * _MARGIN * SIDE)
        pixels = simplejpeg.decode_jpeg(
            data,
            "RGBX",  # torch's vectorised resize works on four channels, and would repack three
            fastdct=True,
            min_height=-(-height // shrink) if shrink > 1 else 0,
            min_width=-(-width // shrink) if shrink > 1 else 0,
        )
    except ValueError:  # another type of image, or a flaw that Pillow may forgive
        return decode_pillow(data)
    image = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    if shrink == 1:
        return interpolate(image, (SIDE, SIDE), mode="bilinear", antialias=True)[0, :3]
    # The decoder rounded the size up. Scaling by the true size keeps the picture in its place.
    scales = [SIDE * shrink / side * (1 + 1e-9) for side in (height, width)]
    resized = interpolate(image, scale_factor=scales, mode="bilinear", antialias=True)
    return resized[0, :3, :SIDE, :SIDE]


def decode_pillow(data: bytes) -> torch.Tensor:
    if not len(data):
        raise DataError("it is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about large images, which have a limit here
            image = Image.open(io.BytesIO(data))
            _check_pixels(*image.size)
            if image.mode[0] in "IF":  # convert() would clip these to white
                pixels = np.asarray(image)
                return _resized(Image.fromarray(_eight_bits(pixels, image.format == "PNG")))
            return _resized(image)
    except UnidentifiedImageError:
        raise DataError(
            f"it is not an image, or its header is corrupt; {_FOR_OTHER_DATA}"
        ) from None
    except Image.DecompressionBombError:
        raise DataError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"the image is corrupt: {error}") from None


def _resized(image: Image.Image) -> torch.Tensor:
    coloured = image if image.mode == "RGB" else image.convert("RGB")
    resized = coloured.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def _eight_bits(pixels: Any, has_sixteen: bool = False) -> Any:
    """Types without a usual range are stretched to their own."""
    if pixels.dtype == np.uint8:
        return pixels
    if has_sixteen or pixels.dtype.str[1:] == "u2":
        return (pixels >> 8).astype(np.uint8)
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return ((values - low) * (255 / (high - low))).astype(np.uint8)


def decode_pixels(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """From an array, with its channels first, last or absent."""
    pixels = np.frombuffer(data, dtype).reshape(shape)
    if pixels.ndim == 3 and shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS):
        raise DataError(f"it is an array of {shape}, and not an image; {_FOR_OTHER_DATA}")
    return _resized(Image.fromarray(np.ascontiguousarray(_eight_bits(pixels))))


def decode_tokens(data: bytes, dtype: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype).astype(np.int64))


DECODERS = {"turbo": decode_turbo, "pillow": decode_pillow}


# Shared memory for batches, used again once the training process has let go of it.
#
# A fresh segment for each batch costs a page fault for every 4 KB: a tenth of decoding's time. A
# segment's last byte says whether it is in use. The worker sets it, and the receiver clears it when
# the batch and all its views are gone.

_MOST_KEPT = 8
_forks = 0


def _note_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_note_fork)


def new_shared(size: int) -> torch.Tensor:
    try:  # as default_collate does: what is made in shared memory need not be copied there
        storage = torch.UntypedStorage._new_shared(size)  # noqa: SLF001
    except RuntimeError as error:
        raise PipelineError(f"a worker could not allocate a batch: {error}") from None
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@dataclass(frozen=True)
class Lease:
    """Arrives in another process as a plain tensor."""

    segment: torch.Tensor
    shape: tuple[int, ...]

    @property
    def tensor(self) -> torch.Tensor:
        return self.segment[: math.prod(self.shape)].view(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.segment, self.shape)


class SegmentPool:
    """One worker's."""

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []

    def lease(self, shape: tuple[int, ...]) -> Lease:
        size = math.prod(shape) + 1
        self._kept = [one for one in self._kept if len(one) >= size]
        segment = next((one for one in self._kept if not one[-1]), None)
        if segment is None:
            segment = new_shared(size)
            if len(self._kept) < _MOST_KEPT:
                self._kept.append(segment)
        segment[-1] = 1
        return Lease(segment, shape)


def _receive(segment: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    whole = segment.numpy()
    pixels = whole[: math.prod(shape)].reshape(shape)
    # The tensor's storage keeps this array, for as long as any view of it lives.
    weakref.finalize(pixels, _release, whole, _forks).atexit = False
    return torch.from_numpy(pixels)


def _release(whole: Any, forks: int) -> None:
    if forks == _forks:  # or the other side of the fork may still hold the batch
        whole[-1] = 0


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
