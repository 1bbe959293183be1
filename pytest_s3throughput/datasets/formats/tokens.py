"""Token IDs in a flat `.bin` file or a `.npy` array, cut into sequences."""

from __future__ import annotations

import io
import math
import struct
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...results.errors import DataError
from ..names import Remarks
from ..spec import DEFAULT_SEQUENCE_LENGTH
from .base import Count, Entry, Format, Sample, Traits, digest, digest_of
from .files import Forward, Remote, compression_of, local_shard

_HEAD = 1 << 16
_LLM_C = {20240520: "<u2", 20240801: "<u4"}
"""By its first number, the type that follows llm.c's header, which the FineWeb shards have."""
_LLM_C_HEADER = 1024
_HIGH_HALF = 16
"""No vocabulary reaches 2**20, so the upper half of a 32-bit token stays below this."""


class _Layout(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    tokens: int
    row: int | None = None


@dataclass(frozen=True)
class Tokens(Format):
    sequence_length: int | None = None
    dtype: str | None = None
    extension = "bin"
    is_counted = counts_cheaply = True

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry]:
        entries = []
        with open(path, "wb") as file:
            for key, _, data, label, _, traits in samples:
                entries.append(Entry(key, file.tell(), len(data), label, digest(data), 0, traits))
                file.write(data)
        return entries

    def scan(self, path: Path, remarks: Remarks) -> Iterator[Entry]:
        shard = local_shard(path)
        layout, length = self._cut(shard, remarks)
        traits = Traits("bin", dtype=layout.dtype.str, shape=(length,))
        file = Forward(shard.stream(), 0)
        file.seek(layout.start)
        for _ in range(layout.tokens // length):
            offset = file.tell()
            size, found = digest_of(file.pieces(length * layout.dtype.itemsize))
            yield Entry("", offset, size, -1, found, 0, traits)

    def count(self, shard: Remote, remarks: Remarks) -> Count:
        layout, length = self._cut(shard, remarks)
        samples = layout.tokens // length
        return Count(samples, samples * length * layout.dtype.itemsize)

    def _cut(self, shard: Remote, remarks: Remarks) -> tuple[_Layout, int]:
        head = shard.read(0, min(_HEAD, shard.size))
        layout = _of_npy(head) if head.startswith(b"\x93NUMPY") else self._of_bin(head, shard.size)
        if (due := layout.start + layout.tokens * layout.dtype.itemsize) > shard.size:
            raise DataError(f"it is truncated: it has {shard.size:,} bytes, not {due:,}")
        length = self.sequence_length or layout.row or DEFAULT_SEQUENCE_LENGTH
        remarks.add_tokens(layout.tokens, length)
        if not (self.sequence_length or layout.row):
            remarks.doubt = "s3_dataset was given no sequence_length="
        rest = f"tokens left out, after their file's last whole sequence of {length:,}"
        remarks.note(rest, "the end", layout.tokens % length)
        if not (self.dtype or layout.start or any(head)):
            remarks.note("files read as uint16, though zeros do not tell; pass dtype=", "the start")
        return layout, length

    def _of_bin(self, head: bytes, size: int) -> _Layout:
        if compression := compression_of(head) if not self.dtype else "":
            raise DataError(f"it is compressed with {compression}, or else needs dtype=")
        magic, _, tokens = struct.unpack("<3I", head[:12].ljust(12))
        if magic in _LLM_C:
            return _Layout(_LLM_C_HEADER, np.dtype(_LLM_C[magic]), tokens)
        dtype = np.dtype(self.dtype or _likely_dtype(head, size))
        if size % dtype.itemsize:
            raise DataError(f"it is truncated, or its tokens are not {dtype}; pass dtype=")
        return _Layout(0, dtype, size // dtype.itemsize)


def _likely_dtype(head: bytes, size: int) -> str:
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    low, high = halves[::2].max(initial=0), halves[1::2].max(initial=0)
    if size % 4 or not low or high >= _HIGH_HALF or (high and low < _HIGH_HALF):
        return "<u2"
    return "<u4" if size % 8 or halves[2::4].any() or halves[3::4].any() else "<i8"


def _of_npy(head: bytes) -> _Layout:
    file, npy = io.BytesIO(head), np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(file)
    # NumPy evaluates the header as a Python literal.
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataError(f"its .npy header is truncated or damaged: {error}") from None
    if dtype.kind not in "iu" or min(shape, default=-1) < 0 or (is_fortran and shape[1:]):
        order = " in Fortran order" * is_fortran
        raise DataError(f"it holds {dtype} of shape {shape}{order}, and not rows of token IDs")
    return _Layout(file.tell(), dtype, math.prod(shape), shape[-1] if shape[1:] else None)


FORMAT = Tokens()
