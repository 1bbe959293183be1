"""Shards that are compressed as a whole, told by their first bytes."""

from __future__ import annotations

import gzip
import importlib
import importlib.util
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from ....model.errors import DataError, MissingPartError
from .files import PIECE

HEAD = 12
_HEADS = {
    "gzip": rb"\x1f\x8b\x08",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
}


def compression_of(head: bytes) -> str:
    """Empty for none."""
    return next((name for name, start in _HEADS.items() if re.match(start, head)), "")


def inflated(pieces: Iterable[bytes], compression: str, size: int = PIECE) -> Iterator[bytes]:
    """In pieces of at most `size`."""
    if not compression:
        yield from pieces
        return
    source = _Pieces(pieces)
    if compression == "zstd" and not importlib.util.find_spec("pyarrow"):
        raise MissingPartError("zstd needs the 'parquet' extra (pip install pyarrow)")
    try:
        yield from _inflate(io.BufferedReader(source), compression, size)
    except Exception as error:  # each library has its own
        if source.failure:
            raise source.failure from None
        raise DataError(f"its {compression} stream is truncated or damaged: {error}") from None


def _inflate(source: Any, compression: str, size: int) -> Iterator[bytes]:
    if compression == "zlib":
        inflater = zlib.decompressobj()
        while not inflater.eof:
            data = inflater.unconsumed_tail or source.read(PIECE)
            if not (piece := inflater.decompress(data, size)) and not data:
                raise EOFError("it has no end")
            yield piece
        return
    if compression == "zstd":
        import pyarrow

        file = pyarrow.CompressedInputStream(pyarrow.PythonFile(source, "r"), "zstd")
    else:  # a Python may have been built without these two
        module = {"xz": "lzma", "bzip2": "bz2"}.get(compression)
        file = (importlib.import_module(module) if module else gzip).open(source)
    with file:
        yield from iter(lambda: file.read(size), b"")


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._source, self._left = iter(pieces), memoryview(b"")
        self.failure: Exception | None = None
        """Of the transfer, which says nothing against the shard."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            while not self._left and (piece := next(self._source, None)) is not None:
                self._left = memoryview(piece)
        except Exception as error:
            self.failure = error
            raise
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
