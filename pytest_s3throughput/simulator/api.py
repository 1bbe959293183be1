"""S3's read API as a function from a request to a reply."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import itertools
import os
import re
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

# What the simulator's API answers with, and what it asks of a bucket.

_XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'


class Segment(NamedTuple):
    """A stretch of a file."""

    path: str
    start: int
    length: int


class Entry(NamedTuple):
    """An object, or a part of an upload."""

    size: int
    etag: str
    modified: float
    segments: Sequence[Segment]
    headers: Mapping[str, str] = {}
    parts: Sequence[int] = ()
    """Their sizes, if it was uploaded in parts."""


class Bucket(Protocol):
    def entry(self, key: str) -> Entry | None: ...

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]: ...


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    segments: Sequence[Segment] = ()
    """An object to send in place of `body`, from `start` for `length` bytes."""
    start: int = 0
    length: int = 0


class Refusal(Exception):
    """Takes the arguments of `error`."""

    def __init__(self, status: int, code: str, message: str, **details: object) -> None:
        self.reply = error(status, code, message, **details)


def sliced(segments: Sequence[Segment], start: int, length: int) -> Iterator[Segment]:
    for one in segments:
        if (size := min(one.length - start, length)) > 0:
            yield Segment(one.path, one.start + start, size)
            length -= size
        start = max(0, start - one.length)


def matches(condition: str, etag: str) -> bool:
    return any(tag.strip(' "') in ("*", etag.strip('"')) for tag in condition.split(","))


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(seconds))


def error(status: int, code: str, message: str, **details: object) -> Reply:
    fields = tags(Code=code, Message=message, **details)
    return _document(f"<Error>{fields}</Error>", status)


def tags(**fields: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def result(tag: str, content: str) -> Reply:
    return _document(f"<{tag} {_NAMESPACE}>{content}</{tag}>")


def _document(xml: str, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": "application/xml"}, (_XML + xml).encode(errors="replace"))


# The body of a write, as clients send it: perhaps in AWS's chunks, and with checksums.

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


ANY_BUCKET = "*"
_RANGE = re.compile(r"bytes=(\d{0,20})-(\d{0,20})")
_SUBRESOURCES = {"acl", "attributes", "policy", "tagging", "uploads", "versioning", "versions"}


class Target(NamedTuple):
    bucket: str
    key: str
    query: dict[str, str]

    @classmethod
    def of(cls, text: str) -> Target:
        path, _, query = text.partition("?")
        bucket, _, key = unquote(path).removeprefix("/").partition("/")
        return cls(bucket, key, dict(parse_qsl(query, keep_blank_values=True)) if query else {})

    @property
    def subject(self) -> str:
        """The key of a request, or the prefix of a listing."""
        return self.key or self.query.get("prefix", "")

    def operation(self, method: str) -> str:
        """The name under which a request is counted and priced."""
        if method == "POST" and "delete" in self.query:
            return "DELETE"
        return "LIST" if method == "GET" and (not self.key or "uploadId" in self.query) else method


def part_number(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and 1 <= int(text) <= 10_000):
        raise Refusal(400, "InvalidArgument", "Part number must be an integer from 1 to 10000")
    return int(text)


def answer(
    buckets: Mapping[str, Bucket], method: str, target: Target, headers: dict[str, str]
) -> Reply:
    bucket, key, query = target
    if method not in ("GET", "HEAD"):
        message = "The simulator takes writes only into the bucket of the s3_checkpoint fixture."
        return error(405, "MethodNotAllowed", message)
    if not _SUBRESOURCES.isdisjoint(query):
        return error(501, "NotImplemented", "The simulator serves objects and listings only.")
    if not bucket:
        names = "".join(
            f"<Bucket>{tags(Name=name)}</Bucket>" for name in buckets if name != ANY_BUCKET
        )
        return result("ListAllMyBucketsResult", f"<Buckets>{names}</Buckets>")
    if not (folder := buckets.get(bucket) or buckets.get(ANY_BUCKET)):
        return error(404, "NoSuchBucket", "The specified bucket does not exist", BucketName=bucket)
    if key:
        return _object(folder, key, headers, query.get("partNumber"))
    if method == "HEAD":
        return Reply(200, {"x-amz-bucket-region": "us-east-1"})
    if "location" in query:
        return result("LocationConstraint", "")
    return _listing(folder, bucket, query)


def _object(folder: Bucket, key: str, request: dict[str, str], part: str | None) -> Reply:
    if not (entry := folder.entry(key)):
        return error(404, "NoSuchKey", "The specified key does not exist.", Key=key)
    size, etag = entry.size, entry.etag
    headers = {
        "ETag": etag,
        "Last-Modified": _http_date(int(entry.modified)),
        "Accept-Ranges": "bytes",
        "content-type": "application/octet-stream",
        **{name: text for name, text in entry.headers.items() if not name.startswith(CHECKSUM)},
    }
    if not matches(request.get("if-match", "*"), etag):
        message = "At least one of the pre-conditions you specified did not hold"
        return error(412, "PreconditionFailed", message, Condition="If-Match")
    if "if-none-match" in request and matches(request["if-none-match"], etag):
        return Reply(304, headers)
    if part is not None:
        return _part(entry, headers, part, "range" in request)
    wanted = _RANGE.fullmatch(request.get("range", ""))
    if not wanted or not any(wanted.groups()):
        headers |= entry.headers if f"{CHECKSUM}mode" in request else {}
        return Reply(200, headers, segments=entry.segments, length=size)
    if wanted[1]:
        start, stop = int(wanted[1]), min(size, int(wanted[2] or size) + 1)
    else:
        start, stop = max(0, size - int(wanted[2])), size
    if start >= stop:
        message = "The requested range is not satisfiable"
        return error(416, "InvalidRange", message, RangeRequested=wanted[0], ActualObjectSize=size)
    return _range(entry, headers, start, stop)


@functools.lru_cache(4096)
def _http_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)


def _range(entry: Entry, headers: dict[str, str], start: int, stop: int) -> Reply:
    if stop > start:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{entry.size}"
    return Reply(206, headers, segments=entry.segments, start=start, length=stop - start)


def _part(entry: Entry, headers: dict[str, str], wanted: str, has_range: bool) -> Reply:
    """An object that came whole is an upload of one part."""
    if has_range:
        return error(400, "InvalidRequest", "Cannot specify both Range header and partNumber")
    try:
        number, sizes = part_number(wanted), entry.parts or [entry.size]
    except Refusal as refusal:
        return refusal.reply
    if number > len(sizes):
        return error(416, "InvalidPartNumber", "The requested partnumber is not satisfiable")
    headers["x-amz-mp-parts-count"] = str(len(sizes))
    return _range(entry, headers, sum(sizes[: number - 1]), sum(sizes[:number]))


def _listing(folder: Bucket, bucket: str, query: dict[str, str]) -> Reply:
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    second_version = query.get("list-type") == "2"
    after = query.get("start-after" if second_version else "marker", "")
    try:
        limit = min(int(query.get("max-keys", 1000)), 1000)
        if token := query.get("continuation-token"):
            after = zlib.decompress(base64.urlsafe_b64decode(token)).decode()
        if limit < 0:
            raise ValueError(limit)
    except (ValueError, zlib.error):
        return error(400, "InvalidArgument", "max-keys or the continuation token is not valid.")
    page = list(itertools.islice(_entries(folder, prefix, delimiter, after), limit + 1))
    truncated, page = len(page) > limit > 0, page[:limit]

    def shown(text: str) -> str:
        return quote(text) if query.get("encoding-type") == "url" else text

    fields: dict[str, object] = {"Name": bucket, "Prefix": shown(prefix), "MaxKeys": limit}
    fields["IsTruncated"] = str(truncated).lower()
    if delimiter:
        fields["Delimiter"] = shown(delimiter)
    if "encoding-type" in query:
        fields["EncodingType"] = "url"
    if second_version:
        fields["KeyCount"] = len(page)
    if truncated and second_version:
        packed = zlib.compress(page[-1][0].encode())
        fields["NextContinuationToken"] = base64.urlsafe_b64encode(packed).decode()
    elif truncated:
        fields["NextMarker"] = shown(page[-1][0])
    parts = [tags(**fields)]
    for key, is_prefix in page:
        if not is_prefix and (entry := folder.entry(key)):
            about = tags(Key=shown(key), LastModified=timestamp(entry.modified), ETag=entry.etag)
            about += tags(Size=entry.size, StorageClass="STANDARD")
            parts.append(f"<Contents>{about}</Contents>")
    parts += [
        f"<CommonPrefixes>{tags(Prefix=shown(key))}</CommonPrefixes>"
        for key, is_prefix in page
        if is_prefix
    ]
    return result("ListBucketResult", "".join(parts))


def _entries(folder: Bucket, prefix: str, delimiter: str, after: str) -> Iterator[tuple[str, bool]]:
    previous = after
    for key in folder.walk(prefix, after, by_folder=delimiter == "/"):
        cut = key.find(delimiter, len(prefix)) if delimiter else -1
        if cut < 0:
            yield key, False
        elif (common := key[: cut + len(delimiter)]) != previous:
            previous = common
            yield common, True
