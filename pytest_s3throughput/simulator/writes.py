"""S3's API for writing: PUT, copy, delete and multipart uploads, with their checksums."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import os
import re
import sqlite3
import time
import uuid
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from .api import (
    CHECKSUM_PREFIX,
    PAGE_SIZE,
    Entry,
    Refusal,
    Reply,
    Segment,
    Target,
    existing_entry,
    matches,
    parse_part_number,
    slice_segments,
    tags,
    timestamp,
    xml_result,
)
from .buckets import OBJECTS, UPLOADS, WritableBucket, delete_files

# These limits are S3's.
_MIN_PART_SIZE = 5 * 2**20
_MAX_PART_SIZE = 5 * 2**30
_MAX_KEY_BYTES = 1024
_MAX_DELETED_KEYS = 1000

_MAX_DOCUMENT_BYTES = 4 * 2**20
"""Enough XML to name 10,000 parts, or 1,000 of the longest keys."""
_MAX_CHUNK_LINE = 4096
"""A chunk's signature, or a trailer, takes about 100 bytes."""
_READ_SIZE = 2**20
"""An object is checksummed in pieces of this size, which bounds the memory in use."""
_ALGORITHMS = ("crc32", "crc32c", "crc64nvme", "sha1", "sha256")
_STORED_HEADERS = (
    "x-amz-meta-",
    "content-type",
    "content-disposition",
    "content-language",
    "cache-control",
)
_KNOWN_PARAMETERS = {"uploads", "uploadId", "partNumber", "delete", "x-id"}
_PRESIGNING_PARAMETERS = ("X-Amz-", "x-amz-", "AWSAccessKeyId", "Signature", "Expires")


@dataclass
class Write:
    """One request that writes."""

    bucket: WritableBucket
    target: Target
    headers: dict[str, str]
    payload: Payload
    admit: Callable[[], Awaitable[None]]
    """Awaited after the body has come and before the write takes effect. It may refuse."""
    _uncommitted: list[str] = field(default_factory=list)
    """The files that this request has made, until the bucket has taken them."""

    async def answer(self, method: str) -> Reply:
        try:
            handler = self._handler_for(method)
            return await handler()
        except Refusal as refusal:
            return refusal.reply
        except ConnectionError:  # It is an OSError, but says nothing about the disk.
            raise
        except (OSError, sqlite3.Error) as error:
            message = f"The simulator cannot write to its disk ({error}); see --s3-cache-dir."
            return Refusal(507, "InsufficientStorage", message).reply
        finally:
            delete_files(self._uncommitted)

    def _handler_for(self, method: str) -> Callable[[], Awaitable[Reply]]:
        _, key, query = self.target
        if len(key.encode()) > _MAX_KEY_BYTES:
            raise Refusal(400, "KeyTooLongError", "Your key is too long.")
        handlers = {
            ("PUT", "bucket", ""): self._create_bucket,
            ("PUT", "object", ""): self._put_object,
            ("PUT", "object", "uploadId"): self._upload_part,
            ("POST", "object", "uploads"): self._create_upload,
            ("POST", "object", "uploadId"): self._complete_upload,
            ("POST", "bucket", "delete"): self._delete_objects,
            ("DELETE", "object", ""): self._delete_object,
            ("DELETE", "object", "uploadId"): self._abort_upload,
        }
        parameter = next((name for name in ("uploadId", "uploads", "delete") if name in query), "")
        handler = handlers.get((method, "object" if key else "bucket", parameter))
        is_understood = all(
            name in _KNOWN_PARAMETERS or name.startswith(_PRESIGNING_PARAMETERS) for name in query
        )
        if not handler or not is_understood or "x-amz-write-offset-bytes" in self.headers:
            raise Refusal(501, "NotImplemented", "The simulator does not implement this request.")
        return handler

    async def _create_bucket(self) -> Reply:
        return Reply(200)  # In us-east-1, creating a bucket that you own already succeeds.

    async def _put_object(self) -> Reply:
        entry = await self._store_content()
        with self._committing():
            self._check_conditions()
            self.bucket.put(OBJECTS, self.target.key, entry)
        return self._stored_reply(entry, "CopyObjectResult")

    async def _create_upload(self) -> Reply:
        await self.admit()
        upload_id = uuid.uuid4().hex
        upload = Entry(0, "", time.time(), [], self._metadata())
        with self._committing():
            self.bucket.put(UPLOADS, _upload_key(self.target.key, upload_id), upload)
        content = tags(Bucket=self.target.bucket, Key=self.target.key, UploadId=upload_id)
        return xml_result("InitiateMultipartUploadResult", content)

    async def _upload_part(self) -> Reply:
        number = parse_part_number(self.target.query.get("partNumber", ""))
        entry = await self._store_content()
        with self._committing():
            upload_id, _ = _existing_upload(self.bucket, self.target)
            self.bucket.put(upload_id, _part_key(number), entry)
        return self._stored_reply(entry, "CopyPartResult")

    async def _complete_upload(self) -> Reply:
        named_parts, _ = await self._read_document("Part")
        numbers = [parse_part_number(part.get("PartNumber", "").strip()) for part in named_parts]
        with self._committing():
            upload_id, upload = _existing_upload(self.bucket, self.target)
            if numbers != sorted(set(numbers)):
                raise Refusal(400, "InvalidPartOrder", "The parts are not in ascending order.")
            parts = [
                _checked_part(self.bucket.get(upload_id, _part_key(number)), named)
                for number, named in zip(numbers, named_parts, strict=True)
            ]
            entry = _join_parts(parts, upload.headers)
            if self.headers.get("x-amz-mp-object-size", str(entry.size)) != str(entry.size):
                raise Refusal(400, "InvalidRequest", "The parts do not add up to the given size.")
            _check_whole_object(self.headers, entry.segments)
            self._check_conditions()
            self._end_upload(upload_id)
            self.bucket.put(OBJECTS, self.target.key, entry)
        content = tags(Bucket=self.target.bucket, Key=self.target.key, ETag=entry.etag)
        return xml_result("CompleteMultipartUploadResult", content)

    async def _abort_upload(self) -> Reply:
        await self.admit()
        with self._committing():
            upload_id, _ = _existing_upload(self.bucket, self.target)
            self._end_upload(upload_id)
        return Reply(204)

    def _end_upload(self, upload_id: str) -> None:
        for part_key in self.bucket.keys(upload_id):
            self.bucket.delete(upload_id, part_key)
        self.bucket.delete(UPLOADS, _upload_key(self.target.key, upload_id))

    async def _delete_object(self) -> Reply:
        await self.admit()
        with self._committing():
            self._check_conditions()
            self.bucket.delete(OBJECTS, self.target.key)
        return Reply(204)

    async def _delete_objects(self) -> Reply:
        objects, options = await self._read_document("Object")
        keys = [item["Key"] for item in objects if "Key" in item]
        if len(keys) > _MAX_DELETED_KEYS or len(keys) < len(objects):
            raise _malformed_xml()
        with self._committing():
            for key in keys:
                self.bucket.delete(OBJECTS, key)
        if options.get("Quiet") == "true":
            return xml_result("DeleteResult", "")
        rows = [f"<Deleted>{tags(Key=key)}</Deleted>" for key in keys]
        return xml_result("DeleteResult", "".join(rows))

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        with self.bucket.transaction():
            yield
        self._uncommitted = []

    def _metadata(self) -> dict[str, str]:
        """Return the headers that are stored with the object."""
        metadata = {
            name: value for name, value in self.headers.items() if name.startswith(_STORED_HEADERS)
        }
        encodings = self.headers.get("content-encoding", "").replace(",", " ").split()
        encodings = [encoding for encoding in encodings if encoding != "aws-chunked"]
        if encodings:
            metadata["content-encoding"] = ",".join(encodings)
        return metadata

    async def _store_content(self) -> Entry:
        """Put the body, or the object to be copied, into new files."""
        if "x-amz-copy-source" in self.headers:
            await self.admit()
            return self._store_copy()
        size = self.payload.stated_size
        if size is None:
            raise Refusal(411, "MissingContentLength", "You must provide the Content-Length.")
        _check_size(size)
        path = self.bucket.new_path()
        self._uncommitted.append(path)
        with open(path, "wb") as file:
            async for piece in self.payload:
                file.write(piece)
        await self.admit()
        md5 = self.payload.md5
        etag = f'"{md5}"' if md5 else _random_etag()
        headers = self._metadata() | self.payload.checksums
        return Entry(size, etag, time.time(), [Segment(path, 0, size)], headers)

    def _store_copy(self) -> Entry:
        headers = self.headers
        origin = Target.of(headers["x-amz-copy-source"])
        if origin.bucket != self.target.bucket:
            raise Refusal(501, "NotImplemented", "The simulator copies only within a bucket.")
        entry = existing_entry(self.bucket, origin.key)
        if not matches(headers.get("x-amz-copy-source-if-match", "*"), entry.etag):
            raise _failed_condition()
        if matches(headers.get("x-amz-copy-source-if-none-match", ""), entry.etag):
            raise _failed_condition()
        start = 0
        if byte_range := headers.get("x-amz-copy-source-range"):
            start, stop = _parse_copy_range(byte_range, entry.size)
            entry = entry._replace(size=stop - start, etag=_random_etag(), headers={})
        if headers.get("x-amz-metadata-directive") == "REPLACE":
            entry = entry._replace(headers=self._metadata())
        elif origin.key == self.target.key and "uploadId" not in self.target.query:
            raise Refusal(400, "InvalidRequest", "This copies an object to itself, unchanged.")
        _check_size(entry.size)
        copies = list(map(self.bucket.copy, slice_segments(entry.segments, start, entry.size)))
        self._uncommitted += [segment.path for segment in copies]
        return entry._replace(modified=time.time(), segments=copies)

    def _stored_reply(self, entry: Entry, copy_root: str) -> Reply:
        if "x-amz-copy-source" in self.headers:
            content = tags(LastModified=timestamp(entry.modified), ETag=entry.etag)
            return xml_result(copy_root, content)
        return Reply(200, {"ETag": entry.etag, **self.payload.checksums})

    def _check_conditions(self) -> None:
        key = self.target.key
        required = self.headers.get("if-match")
        if required and not matches(required, existing_entry(self.bucket, key).etag):
            raise _failed_condition()
        current = self.bucket.entry(key)
        if current and matches(self.headers.get("if-none-match", ""), current.etag):
            raise _failed_condition()

    async def _read_document(self, tag: str) -> tuple[list[dict[str, str]], dict[str, str]]:
        """Return the fields of each element of the body that has this tag, and the root's."""
        data = await self.payload.read(_MAX_DOCUMENT_BYTES)
        await self.admit()
        try:
            root = ElementTree.fromstring(data)
        except ElementTree.ParseError:
            raise _malformed_xml() from None
        elements = root.findall(f"{{*}}{tag}")
        if not elements:
            raise _malformed_xml()
        return [_fields_of(element) for element in elements], _fields_of(root)


def _fields_of(element: ElementTree.Element) -> dict[str, str]:
    """Return the text of each child, by its tag without the namespace."""
    return {child.tag.rpartition("}")[2]: child.text or "" for child in element}


def _random_etag() -> str:
    """Return an ETag like a multipart upload's, which no client takes for the content's MD5."""
    return f'"{uuid.uuid4().hex}-1"'


def _parse_copy_range(header: str, size: int) -> tuple[int, int]:
    found = re.fullmatch(r"bytes=(\d{1,20})-(\d{1,20})", header)
    if not found or not int(found[1]) <= int(found[2]) < size:
        raise Refusal(400, "InvalidArgument", "The range is not valid for the source.")
    return int(found[1]), int(found[2]) + 1


def _check_size(size: int) -> None:
    if size > _MAX_PART_SIZE:
        raise Refusal(400, "EntityTooLarge", "One request can carry at most 5 GiB.")


def _malformed_xml() -> Refusal:
    return Refusal(400, "MalformedXML", "The XML is not well formed, or not what was expected.")


def _failed_condition() -> Refusal:
    return Refusal(412, "PreconditionFailed", "A condition that you specified did not hold.")


# Multipart uploads


def _upload_key(key: str, upload_id: str) -> str:
    return f"{key} {upload_id}"


def _part_key(number: int) -> str:
    return f"{number:05d}"  # The keys of parts sort as their numbers do.


def _existing_upload(bucket: WritableBucket, target: Target) -> tuple[str, Entry]:
    """Return the ID of the upload that a request names, and the entry that it began with."""
    upload_id = target.query["uploadId"]
    upload = bucket.get(UPLOADS, _upload_key(target.key, upload_id))
    if not upload:
        raise Refusal(404, "NoSuchUpload", "The specified upload does not exist.")
    return upload_id, upload


def _checked_part(stored: Entry | None, named: dict[str, str]) -> Entry:
    """Return the stored part if it has the ETag and the checksums that the client names."""
    invalid = Refusal(400, "InvalidPart", "A part was not uploaded, or its tag does not match.")
    if not stored or stored.etag.strip('"') != named.get("ETag", "").strip().strip('"'):
        raise invalid
    for algorithm in _ALGORITHMS:
        actual = stored.headers.get(CHECKSUM_PREFIX + algorithm)
        claimed = named.get(f"Checksum{algorithm.upper()}")
        if actual and claimed and actual != claimed:
            raise invalid
    return stored


def _join_parts(parts: Sequence[Entry], metadata: Mapping[str, str]) -> Entry:
    if any(part.size < _MIN_PART_SIZE for part in parts[:-1]):
        raise Refusal(400, "EntityTooSmall", "Each part but the last must have at least 5 MiB.")
    digests = b"".join(bytes.fromhex(part.etag.strip('"').partition("-")[0]) for part in parts)
    etag = f'"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(parts)}"'
    sizes = [part.size for part in parts]
    segments = [segment for part in parts for segment in part.segments]
    return Entry(sum(sizes), etag, time.time(), segments, metadata, sizes)


def list_parts(bucket: WritableBucket, target: Target) -> Reply:
    upload_id, _ = _existing_upload(bucket, target)
    after = _whole_number(target, "part-number-marker", default=0)
    limit = min(_whole_number(target, "max-parts", default=PAGE_SIZE), PAGE_SIZE)
    keys = [key for key in bucket.keys(upload_id) if int(key) > after]
    page = keys[:limit]
    rows = [tags(IsTruncated=str(len(keys) > len(page) > 0).lower())]
    if page:
        rows.append(tags(NextPartNumberMarker=int(page[-1])))
    for key in page:
        if part := bucket.get(upload_id, key):
            rows.append(f"<Part>{tags(PartNumber=int(key), ETag=part.etag, Size=part.size)}</Part>")
    return xml_result("ListPartsResult", "".join(rows))


def list_uploads(bucket: WritableBucket, target: Target) -> Reply:
    """List the unfinished uploads in one page, by key and then from the oldest, as S3 does."""
    uploads = []
    for name in bucket.keys(UPLOADS, target.query.get("prefix", "")):
        key, _, upload_id = name.rpartition(" ")
        if upload := bucket.get(UPLOADS, name):
            uploads.append((key, upload.modified, upload_id))
    rows = [
        f"<Upload>{tags(Key=key, UploadId=upload_id, Initiated=timestamp(began))}</Upload>"
        for key, began, upload_id in sorted(uploads)
    ]
    return xml_result("ListMultipartUploadsResult", tags(IsTruncated="false") + "".join(rows))


def _whole_number(target: Target, name: str, default: int) -> int:
    text = target.query.get(name) or str(default)
    if not re.fullmatch("[0-9]{1,9}", text):
        raise Refusal(400, "InvalidArgument", f"{name} is not a whole number.")
    return int(text)


# Bodies and their checksums


class Payload:
    """The body of a request, taken out of AWS's chunks and checked against its checksums."""

    def __init__(
        self, headers: Mapping[str, str], wire: AsyncIterator[bytes], completes_upload: bool = False
    ) -> None:
        self.size = 0
        self._headers = dict(headers)  # The trailers are added as they come.
        self._wire = wire
        names = {*headers, headers.get("x-amz-trailer", "").strip().lower()}
        if completes_upload:  # Its checksums are those of the object, and not of this XML body.
            names = {name for name in names if not name.startswith(CHECKSUM_PREFIX)}
        self._hashes = {name: new_hash() for name, new_hash in _HASHES.items() if name in names}
        is_streaming = headers.get("x-amz-content-sha256", "").startswith("STREAMING-")
        is_chunked = is_streaming or "aws-chunked" in headers.get("content-encoding", "")
        self._decoder = _ChunkDecoder(self._headers) if is_chunked else None
        length = headers.get("x-amz-decoded-content-length" if is_chunked else "content-length", "")
        self.stated_size = int(length) if length.isdecimal() else None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Yield the content, and raise a `Refusal` at its end if it was short or damaged."""
        async for received in self._wire:
            pieces = self._decoder.decode(received) if self._decoder else [received]
            for piece in pieces:
                for checksum in self._hashes.values():
                    checksum.update(piece)
                self.size += len(piece)
                yield piece
        if self.stated_size not in (None, self.size):
            raise _incomplete_body()
        if self._decoder and not self._decoder.has_ended:
            raise _incomplete_body()
        for name, checksum in self._hashes.items():
            _check_digest(name, self._headers.get(name), checksum.digest())

    async def read(self, limit: int) -> bytes:
        data = bytearray()
        async for piece in self:
            data += piece
            if len(data) > limit:
                raise Refusal(400, "MaxMessageLengthExceeded", "Your request was too big.")
        return bytes(data)

    @property
    def md5(self) -> str | None:
        """The MD5 if the client sent one. Computing it takes longer than the rest of a write."""
        checksum = self._hashes.get("content-md5")
        return str(checksum.hexdigest()) if checksum else None

    @property
    def checksums(self) -> dict[str, str]:
        names = (CHECKSUM_PREFIX + algorithm for algorithm in _ALGORITHMS)
        return {name: self._headers[name] for name in names if name in self._headers}


class _ChunkDecoder:
    """Decodes aws-chunked. A chunk is a line with its size in hex, its bytes, and a line break.

    Trailers follow the last chunk, which is empty. An HTTP parser will not do, since minio-go ends
    a trailer with a bare line feed.
    """

    def __init__(self, trailers: dict[str, str]) -> None:
        self.has_ended = False
        self._trailers = trailers
        self._line = b""
        self._left_in_chunk = 0

    def decode(self, data: bytes) -> Iterator[bytes]:
        position = 0
        while position < len(data):
            if self._left_in_chunk:
                piece = data[position : position + self._left_in_chunk]
                position += len(piece)
                self._left_in_chunk -= len(piece)
                yield piece
                continue
            line_break = data.find(b"\n", position)
            stop = len(data) if line_break < 0 else line_break + 1
            self._line += data[position:stop]
            position = stop
            if len(self._line) > _MAX_CHUNK_LINE:
                raise _incomplete_body()
            if line_break >= 0:
                self._parse_line(self._line.decode("latin-1").strip())
                self._line = b""

    def _parse_line(self, line: str) -> None:
        if self.has_ended:
            name, _, value = line.partition(":")
            self._trailers[name.strip().lower()] = value.strip()
        elif line:
            size, _, _signature = line.partition(";")
            try:
                self._left_in_chunk = abs(int(size, 16))
            except ValueError:
                raise _incomplete_body() from None
            self.has_ended = self._left_in_chunk == 0


class _Crc:
    """Gives a 32-bit CRC the interface of hashlib."""

    def __init__(self, extend: Callable[[int, bytes], int]) -> None:
        self._extend = extend
        self._value = 0

    def update(self, data: bytes) -> None:
        self._value = self._extend(self._value, data)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "big")


_HASHES: dict[str, Callable[[], Any]] = {
    "content-md5": lambda: hashlib.md5(usedforsecurity=False),
    f"{CHECKSUM_PREFIX}crc32": lambda: _Crc(lambda value, data: zlib.crc32(data, value)),
    f"{CHECKSUM_PREFIX}sha1": lambda: hashlib.sha1(usedforsecurity=False),
    f"{CHECKSUM_PREFIX}sha256": hashlib.sha256,
}
"""By header. A checksum that is not among them is taken on trust."""
with contextlib.suppress(ImportError):
    import google_crc32c

    _HASHES[f"{CHECKSUM_PREFIX}crc32c"] = lambda: _Crc(google_crc32c.extend)


def _check_whole_object(headers: Mapping[str, str], segments: Sequence[Segment]) -> None:
    """Check the checksum that completes an upload. A checksum of the parts' own is trusted."""
    if headers.get(f"{CHECKSUM_PREFIX}type") != "FULL_OBJECT":
        return
    for name in (headers.keys() & _HASHES.keys()) - {"content-md5"}:
        checksum = _HASHES[name]()
        for segment in segments:
            with open(segment.path, "rb") as file:
                for offset in range(0, segment.length, _READ_SIZE):
                    size = min(_READ_SIZE, segment.length - offset)
                    checksum.update(os.pread(file.fileno(), size, segment.start + offset))
        _check_digest(name, headers[name], checksum.digest())


def _check_digest(name: str, claimed: str | None, digest: bytes) -> None:
    if claimed != base64.b64encode(digest).decode():
        raise Refusal(400, "BadDigest", f"The {name} you specified did not match what we received.")


def _incomplete_body() -> Refusal:
    return Refusal(400, "IncompleteBody", "The body does not hold the bytes that it announced.")
