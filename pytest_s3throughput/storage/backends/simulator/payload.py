"""The body of a write, as clients send it: perhaps in AWS's chunks, and with checksums."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import os
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

from .replies import Refusal, Segment

CHECKSUM = "x-amz-checksum-"
ALGORITHMS = ("crc32", "crc32c", "crc64nvme", "sha1", "sha256")
_LONGEST_LINE = 4096
_BLOCK = 2**20


class _Crc:
    def __init__(self, extend: Callable[[int, bytes], int]) -> None:
        self._extend, self._value = extend, 0

    def update(self, data: bytes) -> None:
        self._value = self._extend(self._value, data)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "big")


def _hashes() -> dict[str, Callable[[], Any]]:
    """By header. A checksum that is not among them is taken on trust."""
    known: dict[str, Callable[[], Any]] = {
        "content-md5": lambda: hashlib.md5(usedforsecurity=False),
        f"{CHECKSUM}crc32": lambda: _Crc(lambda value, data: zlib.crc32(data, value)),
        f"{CHECKSUM}sha1": lambda: hashlib.sha1(usedforsecurity=False),
        f"{CHECKSUM}sha256": hashlib.sha256,
    }
    with contextlib.suppress(ImportError):
        from google_crc32c import extend

        known[f"{CHECKSUM}crc32c"] = lambda: _Crc(extend)
    return known


_HASHES = _hashes()


class Payload:
    def __init__(
        self, headers: Mapping[str, str], wire: AsyncIterator[bytes], completes_upload: bool = False
    ) -> None:
        self._given, self._wire = dict(headers), wire
        named = {*headers, headers.get("x-amz-trailer", "").strip().lower()}
        if completes_upload:  # Its checksums are those of the object, and not of this XML body.
            named = {name for name in named if not name.startswith(CHECKSUM)}
        self._hashes = {name: new() for name, new in _HASHES.items() if name in named}
        is_chunked = "aws-chunked" in headers.get("content-encoding", "")
        is_chunked |= headers.get("x-amz-content-sha256", "").startswith("STREAMING-")
        self._chunks = _Chunks(self._given) if is_chunked else None
        stated = headers.get("x-amz-decoded-content-length" if is_chunked else "content-length", "")
        self.stated_size = int(stated) if stated.isdecimal() else None
        self.size = 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Refuses at its end what did not come whole."""
        async for received in self._wire:
            for piece in self._chunks.decode(received) if self._chunks else [received]:
                for one in self._hashes.values():
                    one.update(piece)
                self.size += len(piece)
                yield piece
        if self.stated_size not in (None, self.size) or (self._chunks and not self._chunks.ended):
            raise _incomplete()
        for name, one in self._hashes.items():
            _compare(name, self._given.get(name), one.digest())

    async def read(self, limit: int) -> bytes:
        data = bytearray()
        async for piece in self:
            data += piece
            if len(data) > limit:
                raise Refusal(400, "MaxMessageLengthExceeded", "Your request was too big.")
        return bytes(data)

    @property
    def md5(self) -> str | None:
        """Only if the client sent one, since it takes longer than all the rest."""
        return str(one.hexdigest()) if (one := self._hashes.get("content-md5")) else None

    @property
    def checksums(self) -> dict[str, str]:
        names = (CHECKSUM + algorithm for algorithm in ALGORITHMS)
        return {name: self._given[name] for name in names if name in self._given}


def check_whole_object(headers: Mapping[str, str], segments: Sequence[Segment]) -> None:
    """Check the checksum that completes an upload. One of the parts' checksums is trusted."""
    if headers.get(f"{CHECKSUM}type") != "FULL_OBJECT":
        return
    for name in headers.keys() & _HASHES.keys() - {"content-md5"}:
        checksum = _HASHES[name]()
        for segment in segments:
            with open(segment.path, "rb") as file:
                for at in range(0, segment.length, _BLOCK):
                    size = min(_BLOCK, segment.length - at)
                    checksum.update(os.pread(file.fileno(), size, segment.start + at))
        _compare(name, headers[name], checksum.digest())


def _compare(name: str, given: str | None, digest: bytes) -> None:
    if given != base64.b64encode(digest).decode():
        message = f"The {name} you specified did not match what we received."
        raise Refusal(400, "BadDigest", message)


def _incomplete() -> Refusal:
    return Refusal(400, "IncompleteBody", "The body does not hold the bytes that it announced.")


class _Chunks:
    """Each is a line with its size in hex, its bytes and a line break. Trailers follow the last."""

    def __init__(self, trailers: dict[str, str]) -> None:
        self._trailers, self._line, self._left = trailers, b"", 0
        self.ended = False

    def decode(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            if self._left:
                yield (piece := data[at : at + self._left])
                at, self._left = at + len(piece), self._left - len(piece)
                continue
            stop = data.find(b"\n", at) + 1 or len(data)
            self._line, at = self._line + data[at:stop], stop
            if len(self._line) > _LONGEST_LINE:
                raise _incomplete()
            if self._line.endswith(b"\n"):
                line, self._line = self._line.decode("latin-1").strip(), b""
                self._take(line)

    def _take(self, line: str) -> None:
        if self.ended:
            name, _, value = line.partition(":")
            self._trailers[name.strip().lower()] = value.strip()
        elif line:
            try:
                self._left = abs(int(line.partition(";")[0], 16))
            except ValueError:
                raise _incomplete() from None
            self.ended = not self._left
