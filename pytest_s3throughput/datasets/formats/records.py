"""The formats that are a plain run of records: JSON Lines, token files, and MDS or LitData."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import math
import posixpath
import struct
import tokenize
import warnings
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...results.errors import DataError, SettingError
from ..samples import (
    WHOLE_ROW,
    Count,
    Entry,
    Fields,
    Remarks,
    Roles,
    Sample,
    Traits,
    check_size,
    digest,
    key_of,
    length_and_digest,
)
from ..spec import DEFAULT_SEQUENCE_LENGTH
from .base import Format, ForwardFile, Shard, compression_of, inflated

_TOKENS_HEAD = 1 << 16
"""This much of a token file holds its header, or enough tokens to tell their type."""
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
"""The type of the tokens, by the magic number of llm.c's header, which the FineWeb shards have."""
_LLM_C_HEADER = 1024
"""The header is 256 integers of 32 bits."""
_HIGH_HALF = 16
"""No vocabulary reaches 2**20, so the upper half of a 32-bit token stays below this."""


class JsonLines(Format):
    """A sample on each line. The whole line is its payload."""

    extension = "jsonl"
    is_counted = True
    may_be_empty = True  # Spark and others write files without rows.

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        with open(path, "wb") as file:
            for sample in samples:
                if sample.traits.column != WHOLE_ROW:
                    raise SettingError(
                        f"only JSONL can be repacked as JSONL; sample {sample.key} is no line of it"
                    )
                file.writelines([sample.data, b"\n"])

    def scan(self, shard: Shard, remarks: Remarks) -> Iterator[Entry]:
        traits = Traits("json", WHOLE_ROW, shard.compression())
        for number, offset, line in _filled_lines(shard):
            place = f"line {number:,}"
            row = _parse_row(line, place)
            roles = Roles.among(row, None)
            label = remarks.label_of(row.get(roles.label), place)
            key = key_of(row.get(roles.key))
            yield Entry(key, offset, len(line), label, digest(line), 0, traits)

    def count(self, shard: Shard, remarks: Remarks) -> Count:
        """Count the lines. The first and the last are parsed, to catch a wrong or cut file."""
        rows = 0
        for number, _, line in _filled_lines(shard):
            rows += 1
            if rows == 1:
                _parse_row(line, f"line {number:,}")
        if rows:
            _parse_row(line, f"line {number:,}")
        return Count(rows, shard.size)

    def fields_of(self, entry: Entry, data: bytes, parts: dict[str, bytes]) -> Fields:
        return _parse_row(data, entry.key)


def _parse_row(line: bytes, place: str) -> dict[Any, Any]:
    """Return a line's fields. JSON that is not an object has none."""
    try:
        row = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        if place == "line 1" and line.strip() in (b"[", b"[{"):
            raise DataError(
                "it is one JSON array, and JSON Lines has a sample on each line; "
                "convert it with jq -c '.[]'"
            ) from None
        raise DataError(f"{place} is truncated, damaged or not JSON: {error}") from None
    return row if isinstance(row, dict) else {}


def _filled_lines(shard: Shard) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number, offset and bytes of each line that is not blank."""
    offset = 0
    for number, line in enumerate(_lines(shard), start=1):
        skipped = len(codecs.BOM_UTF8) if line.startswith(codecs.BOM_UTF8) else 0
        text = line[skipped:].removesuffix(b"\r")
        if text and not text.isspace():
            yield number, offset + skipped, text
        offset += len(line) + 1


def _lines(shard: Shard) -> Iterator[bytes]:
    begun = bytearray()
    for piece in inflated(shard.stream(), shard.compression()):
        first, *later = piece.split(b"\n")
        begun += first
        check_size("a line", len(begun))
        if begun.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError("it is in UTF-16, and JSON Lines must be saved as UTF-8")
        if b"\0" in first:  # A file of zeros would otherwise be one endless line.
            raise DataError("it is damaged or not JSON: it holds a zero byte")
        if later:
            yield bytes(begun)
            yield from later[:-1]
            begun = bytearray(later[-1])
    yield bytes(begun)


class _TokenArray(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    tokens: int
    row_length: int | None = None


@dataclass(frozen=True)
class Tokens(Format):
    """Token IDs in a flat `.bin` file or a `.npy` array. Each sequence is a sample."""

    sequence_length: int | None = None
    dtype: str | None = None
    extension = "bin"
    is_counted = True
    counts_cheaply = True

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry]:
        entries = []
        with open(path, "wb") as file:
            for key, _, data, label, _, traits in samples:
                entries.append(Entry(key, file.tell(), len(data), label, digest(data), 0, traits))
                file.write(data)
        return entries

    def scan(self, shard: Shard, remarks: Remarks) -> Iterator[Entry]:
        array, length = self._array_and_sequence_length(shard, remarks)
        traits = Traits("bin", dtype=array.dtype.str, shape=(length,))
        file = ForwardFile(shard.stream())
        file.seek(array.start)
        for _ in range(array.tokens // length):
            offset = file.tell()
            size, checksum = length_and_digest(file.pieces(length * array.dtype.itemsize))
            yield Entry("", offset, size, -1, checksum, 0, traits)

    def count(self, shard: Shard, remarks: Remarks) -> Count:
        array, length = self._array_and_sequence_length(shard, remarks)
        samples = array.tokens // length
        return Count(samples, samples * length * array.dtype.itemsize)

    def _array_and_sequence_length(self, shard: Shard, remarks: Remarks) -> tuple[_TokenArray, int]:
        head = shard.read(0, min(_TOKENS_HEAD, shard.size))
        is_npy = head.startswith(b"\x93NUMPY")
        array = _npy_array(head) if is_npy else self._bin_array(head, shard.size)
        end = array.start + array.tokens * array.dtype.itemsize
        if end > shard.size:
            raise DataError(f"it is truncated: it has {shard.size:,} bytes, not {end:,}")
        length = self.sequence_length or array.row_length
        if not length:
            length = DEFAULT_SEQUENCE_LENGTH
            remarks.doubt = "s3_dataset was given no sequence_length="
        remarks.add_tokens(array.tokens, length)
        left_out = f"tokens left out, after their file's last whole sequence of {length:,}"
        remarks.note(left_out, "the end", array.tokens % length)
        if not (self.dtype or array.start or any(head)):
            remarks.note(
                "files that begin with zeros, so uint16 is a guess; pass dtype=", "the start"
            )
        return array, length

    def _bin_array(self, head: bytes, size: int) -> _TokenArray:
        compression = compression_of(head)
        if compression and not self.dtype:
            raise DataError(f"it is compressed with {compression}, or else needs dtype=")
        magic, _, tokens = struct.unpack("<3I", head[:12].ljust(12))
        if magic in _LLM_C_TYPES:
            return _TokenArray(_LLM_C_HEADER, np.dtype(_LLM_C_TYPES[magic]), tokens)
        dtype = np.dtype(self.dtype or _likely_dtype(head, size))
        if size % dtype.itemsize:
            raise DataError(f"it is truncated, or its tokens are not {dtype}; pass dtype=")
        return _TokenArray(0, dtype, size // dtype.itemsize)


def _likely_dtype(head: bytes, size: int) -> str:
    """Guess the type of the tokens from which of their 16-bit parts stay small or zero."""
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    low = halves[::2].max(initial=0)
    high = halves[1::2].max(initial=0)
    if size % 4 or not low or high >= _HIGH_HALF or (high and low < _HIGH_HALF):
        return "<u2"
    if size % 8 or halves[2::4].any() or halves[3::4].any():
        return "<u4"
    return "<i8"


def _npy_array(head: bytes) -> _TokenArray:
    file = io.BytesIO(head)
    npy = np.lib.format
    try:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, is_fortran, dtype = read_header(file)
    # NumPy evaluates the header as a Python literal.
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataError(f"its .npy header is truncated or damaged: {error}") from None
    has_rows = len(shape) > 1
    if dtype.kind not in "iu" or min(shape, default=-1) < 0 or (is_fortran and has_rows):
        order = " in Fortran order" if is_fortran else ""
        raise DataError(f"it holds {dtype} of shape {shape}{order}, and not rows of token IDs")
    return _TokenArray(file.tell(), dtype, math.prod(shape), shape[-1] if has_rows else None)


class Chunks(Format):
    """The shards of MosaicML's MDS and of LitData: a count, a table of offsets, and the records.

    A record stays as it is stored, since only its own library can decode it. The shards are
    counted from their `index.json`.
    """

    is_counted = True
    counts_cheaply = True

    def scan(self, shard: Shard, remarks: Remarks) -> Iterator[Entry]:
        traits = Traits("bin", compression=shard.compression())
        file = ForwardFile(inflated(shard.stream(), traits.compression))
        table_size = 4 * int.from_bytes(file.read(4), "little") + 4
        table = file.read(table_size)
        if len(table) < table_size:
            raise DataError("it is truncated, damaged, or compressed in a way that is unknown here")
        offsets = (offset for (offset,) in struct.iter_unpack("<I", table))
        for number, (start, stop) in enumerate(itertools.pairwise(offsets)):
            if not file.tell() <= start <= stop:
                raise DataError(f"it is damaged: the offset of record {number:,} is out of order")
            file.seek(start)
            length, checksum = length_and_digest(file.pieces(stop - start))
            if length < stop - start:
                raise DataError(f"it is truncated inside record {number:,}")
            yield Entry("", start, length, -1, checksum, 0, traits)


class ChunkIndex(NamedTuple):
    """What the `index.json` of MDS or LitData says."""

    format: str
    samples: dict[str, int]
    """The number of samples in each shard, by the shard's name."""
    doubt: str = ""


def read_chunk_index(name: str, content: bytes, present: Container[str]) -> ChunkIndex | None:
    """Parse the `index.json` at `name`, or return None if it describes something else."""
    samples = {}
    doubt = ""
    try:
        index = json.loads(content)
        is_mds = "shards" in index
        for shard in index["shards" if is_mds else "chunks"]:
            if is_mds:
                versions = filter(None, [shard.get("raw_data"), shard.get("zip_data")])
                files = [version["basename"] for version in versions]
            else:
                files = [shard["filename"]]
            paths = [posixpath.join(posixpath.dirname(name), file) for file in files]
            count = shard["samples" if is_mds else "chunk_size"]
            if type(count) is not int or not 0 <= count < 2**32 or paths[0].endswith(".parquet"):
                return None
            samples[next((path for path in paths if path in present), paths[-1])] = count
        if not is_mds and (index.get("config") or {}).get("item_loader") == "TokensLoader":
            doubt = "LitData cuts these tokens into blocks only as it reads them"
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError):
        return None
    return ChunkIndex("mds" if is_mds else "litdata", samples, doubt) if samples else None
