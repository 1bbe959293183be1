"""Turns fetched samples into a batch, in the worker, with a receipt for the audit.

Images become 3×224×224 uint8, through libjpeg-turbo and torch or through Pillow, and tokens become
int64. A batch of images is decoded straight into the shared memory that carries it to the loop.
"""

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

from ..datasets.samples import Traits
from ..meter.trace import Work
from ..results.errors import DataError, PipelineError, ThroughputError
from ..results.traffic import Traffic
from .reader import Fetched, Reader
from .workers import Portable

SIDE = 224
"""ViT-B/16 and most other ImageNet models take images of this side."""
MAX_PIXELS = 170_000_000
"""This is just below the size at which Pillow refuses an image as a decompression bomb."""
_CHANNELS = (1, 3, 4)
_FOR_OTHER_DATA = "for other data pass decode=False or a function"
_MARGIN = 1.5
"""Decoding to less than this multiple of the target blurs, to below 33 dB against Pillow."""
_SEGMENTS_KEPT = 8
"""This covers the usual prefetching. A loop that keeps more batches gets fresh segments."""


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(f"it has {width}×{height} pixels; the limit is {MAX_PIXELS:,}")


def decode_turbo(data: bytes) -> torch.Tensor:
    """Decode and resize a JPEG with libjpeg-turbo and torch, and any other image with Pillow."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_pixels(width, height)
        if colours in ("CMYK", "YCCK"):
            return decode_pillow(data)
        # libjpeg-turbo can decode straight to a half, quarter or eighth, and does so with SIMD.
        most_shrink = min(height, width) / (_MARGIN * SIDE)
        shrink = next((factor for factor in (8, 4, 2) if factor <= most_shrink), 1)
        pixels = simplejpeg.decode_jpeg(
            data,
            "RGBX",  # torch's vectorised resize works on four channels, and would repack three.
            fastdct=True,
            min_height=-(-height // shrink) if shrink > 1 else 0,
            min_width=-(-width // shrink) if shrink > 1 else 0,
        )
    except ValueError:  # It is another type of image, or has a flaw that Pillow may forgive.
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
            warnings.simplefilter("ignore")  # Pillow warns of large images; we have our own limit.
            image = Image.open(io.BytesIO(data))
            _check_pixels(*image.size)
            if image.mode[0] in "IF":  # convert() would clip these to white.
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


def _eight_bits(pixels: Any, has_sixteen_bits: bool = False) -> Any:
    """Convert pixels to uint8. A type without a usual range is stretched to the image's own."""
    if pixels.dtype == np.uint8:
        return pixels
    if has_sixteen_bits or pixels.dtype.str[1:] == "u2":
        return (pixels >> 8).astype(np.uint8)
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low = min(values.min(), 0)
    high = max(values.max(), 1)
    return ((values - low) * (255 / (high - low))).astype(np.uint8)


def _decode_pixels(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Make an image of a stored array, whose channels may come first, last or not at all."""
    pixels = np.frombuffer(data, dtype).reshape(shape)
    if pixels.ndim == 3 and shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS):
        raise DataError(f"it is an array of {shape}, and not an image; {_FOR_OTHER_DATA}")
    return _resized(Image.fromarray(np.ascontiguousarray(_eight_bits(pixels))))


DECODERS = {"turbo": decode_turbo, "pillow": decode_pillow}


_forks = 0
"""The number of times that this process has forked."""


def _note_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_note_fork)


def _new_segment(size: int) -> torch.Tensor:
    try:  # default_collate does the same, to spare a copy into shared memory.
        storage = torch.UntypedStorage._new_shared(size)  # noqa: SLF001
    except RuntimeError as error:
        raise PipelineError(f"a worker could not allocate a batch: {error}") from None
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@dataclass(frozen=True)
class Lease:
    """The use of a segment for one batch. It arrives in another process as a plain tensor."""

    segment: torch.Tensor
    shape: tuple[int, ...]

    @property
    def tensor(self) -> torch.Tensor:
        return self.segment[: math.prod(self.shape)].view(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.segment, self.shape)


class SegmentPool:
    """One worker's shared memory, which is used again once the training process lets go of it.

    A fresh segment for each batch costs a page fault for every 4 KB, a tenth of decoding's time. A
    segment's last byte says whether it is in use. The worker sets it, and the receiver clears it
    when the batch and all its views are gone.
    """

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []

    def lease(self, shape: tuple[int, ...]) -> Lease:
        size = math.prod(shape) + 1
        self._kept = [kept for kept in self._kept if len(kept) >= size]
        segment = next((kept for kept in self._kept if not kept[-1]), None)
        if segment is None:
            segment = _new_segment(size)
            if len(self._kept) < _SEGMENTS_KEPT:
                self._kept.append(segment)
        segment[-1] = 1
        return Lease(segment, shape)


def _receive(segment: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Unpickle a lease as a tensor, which frees its segment when its last view is gone."""
    whole = segment.numpy()
    pixels = whole[: math.prod(shape)].reshape(shape)
    # The tensor's storage keeps this array, for as long as any view of it lives.
    weakref.finalize(pixels, _release, whole, _forks).atexit = False
    return torch.from_numpy(pixels)


def _release(whole: Any, forks: int) -> None:
    if forks == _forks:  # After a fork, the other process may still hold the batch.
        whole[-1] = 0


@dataclass
class WorkerBatch:
    """What a worker sends. The loader hands only `batch` on."""

    batch: Any = None
    samples: list[int] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    traffic: Traffic | None = None
    error: ThroughputError | None = None
    """An error is sent as a value, since torch would bury a raised one in a traceback."""

    def pin_memory(self) -> WorkerBatch:
        self.batch = pin_memory(self.batch)
        return self


@dataclass(frozen=True)
class Pending:
    """Samples that are still on their way, so that decoding overlaps with reading."""

    size: int
    samples: Callable[[], Iterable[tuple[int, Fetched]]]
    """Starts the reads, and yields each sample with its position in the batch."""


class Assembler:
    """The built-in loader's `collate_fn`, which decodes the samples and builds their batch."""

    def __init__(
        self,
        reader: Reader,
        decode: str | Callable[[bytes], Any] | None,
        collate: Callable[[list[dict[str, Any]]], Any] | None,
        has_workers: bool,
    ) -> None:
        self._reader = reader
        self._has_workers = has_workers
        self._decode = Portable(decode)
        self._collate = Portable(collate)
        self._segments = SegmentPool()
        self._has_tokens = bool(reader.index.remarks.sequence_length)
        self._makes_images = isinstance(decode, str) and not self._has_tokens

    def __call__(
        self, wanted: Pending | list[Fetched | ThroughputError], is_sent: bool = True
    ) -> WorkerBatch:
        """Build a batch. `is_sent` is False if the caller will look into the batch itself."""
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
        collate = self._collate.value
        shape = (size, 3, SIDE, SIDE)
        lease = None
        values: Any
        if not self._makes_images:
            values = [None] * size
        elif is_sent and self._has_workers and not collate and get_worker_info():
            lease = self._segments.lease(shape)
            values = lease.tensor
        else:
            values = torch.empty(shape, dtype=torch.uint8)

        details: list[Any] = [None] * size
        decode_seconds = 0.0
        bytes_delivered = 0
        for slot, (number, entry, data, fields) in samples:
            began = time.perf_counter()
            try:
                values[slot] = self._decoded(data, entry.traits)
            except Exception as error:
                cause = error if isinstance(error, DataError) else repr(error)
                raise DataError(f"cannot decode {self._reader.describe(number)}: {cause}") from None
            decode_seconds += time.perf_counter() - began
            bytes_delivered += len(data)
            details[slot] = (number, entry.label, entry.key, fields or {})
        numbers, labels, keys, all_fields = map(list, zip(*details, strict=True))

        if not collate and self._decode.value and not self._makes_images:
            values = _stack(values)
        batch: Any
        if self._has_tokens:
            batch = {"input_ids": values, "key": keys}
        else:
            label_column = labels if collate else torch.tensor(labels)
            batch = {"image": lease or values, "label": label_column, "key": keys}
        if self._reader.with_fields:
            batch["fields"] = all_fields
        if collate:
            rows = zip(*batch.values(), strict=True)
            batch = collate([dict(zip(batch, row, strict=True)) for row in rows])

        work, traffic = self._reader.connection.take_work()
        work.decode_seconds = decode_seconds
        work.bytes_delivered = bytes_delivered
        work.timed_samples = size
        return WorkerBatch(batch, numbers, work, traffic)

    def _decoded(self, data: bytes, traits: Traits) -> Any:
        decode = self._decode.value
        if not isinstance(decode, str):
            return decode(bytes(data)) if decode else bytes(data)
        if self._has_tokens:
            return torch.from_numpy(np.frombuffer(data, traits.dtype).astype(np.int64))
        if len(traits.shape) > 1:
            return _decode_pixels(data, traits.dtype, traits.shape)
        return DECODERS[decode](data)


def _stack(values: list[Any]) -> Any:
    """Stack what a decoder returned if that is possible, and else leave it a list."""
    try:
        return default_collate(values)
    except (TypeError, RuntimeError):
        return values
