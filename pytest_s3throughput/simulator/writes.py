"""S3's API for writing."""

from __future__ import annotations

import contextlib
import hashlib
import re
import sqlite3
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote
from xml.etree import ElementTree

from .api import (
    ALGORITHMS,
    CHECKSUM,
    Entry,
    Payload,
    Refusal,
    Reply,
    Segment,
    Target,
    check_whole_object,
    error,
    matches,
    part_number,
    result,
    sliced,
    tags,
    timestamp,
)
from .buckets import WritableBucket, discard

# S3's API for listing the uploads that are under way, and their parts.

_PAGE = 1000


def answer(bucket: WritableBucket, target: Target) -> Reply | None:
    """None for a GET of anything else."""
    try:
        if "uploadId" in target.query:
            return _parts(bucket, target)
    except Refusal as refusal:
        return refusal.reply
    return _uploads(bucket, target.query.get("prefix", "")) if "uploads" in target.query else None


def headers_of(bucket: WritableBucket, target: Target) -> dict[str, str]:
    if (headers := bucket.upload(target.key, target.query["uploadId"])) is None:
        raise Refusal(404, "NoSuchUpload", "The specified upload does not exist.")
    return headers


def _number(target: Target, name: str, default: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text := target.query.get(name) or str(default)):
        raise Refusal(400, "InvalidArgument", f"{name} is not a whole number.")
    return int(text)


def _parts(bucket: WritableBucket, target: Target) -> Reply:
    headers_of(bucket, target)
    after, most = _number(target, "part-number-marker", 0), _number(target, "max-parts", _PAGE)
    parts = [(n, one) for n, one in bucket.parts(target.query["uploadId"]).items() if n > after]
    page = parts[: min(most, _PAGE)]
    rows = [tags(IsTruncated=str(len(parts) > len(page) > 0).lower())]
    rows += [tags(NextPartNumberMarker=number) for number, _ in page[-1:]]
    rows += [f"<Part>{tags(PartNumber=n, ETag=e.etag, Size=e.size)}</Part>" for n, e in page]
    return result("ListPartsResult", "".join(rows))


def _uploads(bucket: WritableBucket, prefix: str) -> Reply:
    """In one page, however many there are."""
    rows = (
        f"<Upload>{tags(Key=key, UploadId=upload, Initiated=timestamp(began))}</Upload>"
        for key, upload, began in bucket.uploads()
        if key.startswith(prefix)
    )
    return result("ListMultipartUploadsResult", tags(IsTruncated="false") + "".join(rows))


SMALLEST_PART, LARGEST_PART = 5 * 2**20, 5 * 2**30
_LONGEST_KEY, _LARGEST_DOCUMENT, _MOST_DELETED = 1024, 4 * 2**20, 1000
_KEPT = ("x-amz-meta-", "content-type", "content-disposition", "content-language", "cache-control")
_KNOWN = {"uploads", "uploadId", "partNumber", "delete", "x-id"}
_PRESIGNED = ("X-Amz-", "x-amz-", "AWSAccessKeyId", "Signature", "Expires")


@dataclass
class Write:
    """One request. `admit` is awaited between its body and its effect, and may refuse it."""

    bucket: WritableBucket
    target: Target
    headers: dict[str, str]
    payload: Payload
    admit: Callable[[], Awaitable[None]]
    _made: list[Segment] = field(default_factory=list)

    async def answer(self, method: str) -> Reply:
        try:
            return await self._handler(method)()
        except Refusal as refusal:
            return refusal.reply
        except ConnectionError:
            raise
        except (OSError, sqlite3.Error) as failure:
            cause = f"The simulator cannot write to its disk ({failure}); see --s3-cache-dir."
            return error(507, "InsufficientStorage", cause)
        finally:
            discard(self._made)

    def _handler(self, method: str) -> Callable[[], Awaitable[Reply]]:
        _, key, query = self.target
        if len(key.encode()) > _LONGEST_KEY:
            raise Refusal(400, "KeyTooLongError", "Your key is too long.")
        about = next((name for name in ("uploadId", "uploads", "delete") if name in query), "")
        handler = {
            ("PUT", False, ""): self._create_bucket,
            ("PUT", True, ""): self._put,
            ("PUT", True, "uploadId"): self._put_part,
            ("POST", True, "uploads"): self._begin,
            ("POST", True, "uploadId"): self._complete,
            ("POST", False, "delete"): self._delete_many,
            ("DELETE", True, ""): self._delete,
            ("DELETE", True, "uploadId"): self._abort,
        }.get((method, bool(key), about))
        others = [name for name in query if name not in _KNOWN and not name.startswith(_PRESIGNED)]
        if not handler or others or "x-amz-write-offset-bytes" in self.headers:
            raise Refusal(501, "NotImplemented", "The simulator does not implement this request.")
        return handler

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        with self.bucket.transaction():
            yield
        self._made = []

    def _metadata(self) -> dict[str, str]:
        kept = {name: value for name, value in self.headers.items() if name.startswith(_KEPT)}
        encodings = self.headers.get("content-encoding", "").replace(",", " ").split()
        own = ",".join(one for one in encodings if one != "aws-chunked")
        return kept | ({"content-encoding": own} if own else {})

    async def _content(self) -> Entry:
        """The body, or what is to be copied."""
        if "x-amz-copy-source" in self.headers:
            await self.admit()
            return self._copied()
        if (stated := self.payload.stated_size) is None:
            raise Refusal(411, "MissingContentLength", "You must provide the Content-Length.")
        _check_size(stated)
        self._made = [Segment(self.bucket.new_path(), 0, stated)]
        with open(self._made[0].path, "wb") as file:
            async for piece in self.payload:
                file.write(piece)
        await self.admit()
        # Shaped like a multipart upload's unless it is the MD5, so that no client takes it for one.
        etag = self.payload.md5 or f"{uuid.uuid4().hex}-1"
        headers = self._metadata() | self.payload.checksums
        return Entry(stated, f'"{etag}"', time.time(), self._made, headers)

    def _copied(self) -> Entry:
        path = unquote(self.headers["x-amz-copy-source"].partition("?")[0])
        bucket, _, key = path.removeprefix("/").partition("/")
        if bucket != self.target.bucket:
            raise Refusal(501, "NotImplemented", "The simulator copies only within a bucket.")
        source, headers = _existing(self.bucket, key), self.headers
        if not matches(headers.get("x-amz-copy-source-if-match", "*"), source.etag) or matches(
            headers.get("x-amz-copy-source-if-none-match", ""), source.etag
        ):
            raise _failed_condition()
        start, stop = 0, source.size
        if span := headers.get("x-amz-copy-source-range"):
            found = re.fullmatch(r"bytes=(\d{1,20})-(\d{1,20})", span)
            if not found or not int(found[1]) <= int(found[2]) < source.size:
                raise Refusal(400, "InvalidArgument", "The range is not valid for the source.")
            start, stop = int(found[1]), int(found[2]) + 1
            source = source._replace(etag=f'"{uuid.uuid4().hex}-1"', headers={})
        if headers.get("x-amz-metadata-directive") == "REPLACE":
            source = source._replace(headers=self._metadata())
        elif key == self.target.key and "uploadId" not in self.target.query:
            raise Refusal(400, "InvalidRequest", "This copies an object to itself, unchanged.")
        _check_size(stop - start)
        self._made = self.bucket.shared(sliced(source.segments, start, stop - start))
        return source._replace(size=stop - start, modified=time.time(), segments=self._made)

    def _stored(self, entry: Entry, tag: str) -> Reply:
        if "x-amz-copy-source" in self.headers:
            return result(tag, tags(LastModified=timestamp(entry.modified), ETag=entry.etag))
        return Reply(200, {"ETag": entry.etag, **self.payload.checksums})

    def _check_conditions(self) -> None:
        key = self.target.key
        if (wanted := self.headers.get("if-match")) and not matches(
            wanted, _existing(self.bucket, key).etag
        ):
            raise _failed_condition()
        old = self.bucket.entry(key)
        if old and matches(self.headers.get("if-none-match", ""), old.etag):
            raise _failed_condition()

    def _upload(self) -> tuple[str, dict[str, str]]:
        return self.target.query["uploadId"], headers_of(self.bucket, self.target)

    async def _document(self, tag: str) -> tuple[list[dict[str, str]], dict[str, str]]:
        """The fields of each element with that tag, and those of the root."""

        def fields(element: ElementTree.Element) -> dict[str, str]:
            return {child.tag.rpartition("}")[2]: child.text or "" for child in element}

        data = await self.payload.read(_LARGEST_DOCUMENT)
        await self.admit()
        with contextlib.suppress(ElementTree.ParseError):
            root = ElementTree.fromstring(data)
            if items := root.findall(f"{{*}}{tag}"):
                return [*map(fields, items)], fields(root)
        raise _malformed()

    async def _create_bucket(self) -> Reply:
        """In us-east-1, creating a bucket that one owns already succeeds."""
        return Reply(200)

    async def _put(self) -> Reply:
        entry = await self._content()
        with self._committing():
            self._check_conditions()
            self.bucket.put(self.target.key, entry)
        return self._stored(entry, "CopyObjectResult")

    async def _begin(self) -> Reply:
        await self.admit()
        with self._committing():
            upload = self.bucket.begin_upload(self.target.key, self._metadata())
        names = tags(Bucket=self.target.bucket, Key=self.target.key, UploadId=upload)
        return result("InitiateMultipartUploadResult", names)

    async def _put_part(self) -> Reply:
        number = part_number(self.target.query.get("partNumber", ""))
        entry = await self._content()
        with self._committing():
            self.bucket.put_part(self._upload()[0], number, entry)
        return self._stored(entry, "CopyPartResult")

    async def _complete(self) -> Reply:
        named, _ = await self._document("Part")
        numbers = [part_number(one.get("PartNumber", "").strip()) for one in named]
        with self._committing():
            upload, headers = self._upload()
            if numbers != sorted(set(numbers)):
                raise Refusal(400, "InvalidPartOrder", "The parts are not in ascending order.")
            stored = self.bucket.parts(upload)
            parts = [_part(stored.get(n), one) for n, one in zip(numbers, named, strict=True)]
            entry = _joined(parts, headers)
            if self.headers.get("x-amz-mp-object-size", str(entry.size)) != str(entry.size):
                raise Refusal(400, "InvalidRequest", "The parts do not add up to the given size.")
            check_whole_object(self.headers, entry.segments)
            self._check_conditions()
            self.bucket.put(self.target.key, entry)
            self.bucket.end_upload(upload, numbers)
        names = tags(Bucket=self.target.bucket, Key=self.target.key, ETag=entry.etag)
        return result("CompleteMultipartUploadResult", names)

    async def _abort(self) -> Reply:
        await self.admit()
        with self._committing():
            self.bucket.end_upload(self._upload()[0])
        return Reply(204)

    async def _delete(self) -> Reply:
        await self.admit()
        with self._committing():
            self._check_conditions()
            self.bucket.delete(self.target.key)
        return Reply(204)

    async def _delete_many(self) -> Reply:
        named, about = await self._document("Object")
        if len(named) > _MOST_DELETED or not all("Key" in one for one in named):
            raise _malformed()
        with self._committing():
            for one in named:
                self.bucket.delete(one["Key"])
        deleted = "".join(f"<Deleted>{tags(Key=one['Key'])}</Deleted>" for one in named)
        return result("DeleteResult", deleted * (about.get("Quiet") != "true"))


def _part(stored: Entry | None, named: dict[str, str]) -> Entry:
    if stored and stored.etag.strip('"') == named.get("ETag", "").strip().strip('"'):
        pairs = (
            (stored.headers.get(CHECKSUM + one), named.get(f"Checksum{one.upper()}"))
            for one in ALGORITHMS
        )
        if all(had == given for had, given in pairs if had and given):
            return stored
    raise Refusal(400, "InvalidPart", "A part was not uploaded, or its tag does not match.")


def _joined(parts: Sequence[Entry], headers: dict[str, str]) -> Entry:
    if any(part.size < SMALLEST_PART for part in parts[:-1]):
        raise Refusal(400, "EntityTooSmall", "Each part but the last must have at least 5 MiB.")
    digests = b"".join(bytes.fromhex(part.etag[1:33]) for part in parts)
    etag = f'"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(parts)}"'
    sizes, segments = [part.size for part in parts], [s for part in parts for s in part.segments]
    return Entry(sum(sizes), etag, time.time(), segments, headers, sizes)


def _check_size(size: int) -> None:
    if size > LARGEST_PART:
        raise Refusal(400, "EntityTooLarge", "One request can carry at most 5 GiB.")


def _existing(bucket: WritableBucket, key: str) -> Entry:
    if not (entry := bucket.entry(key)):
        raise Refusal(404, "NoSuchKey", "The specified key does not exist.", Key=key)
    return entry


def _malformed() -> Refusal:
    return Refusal(400, "MalformedXML", "The XML is not well formed, or not what was expected.")


def _failed_condition() -> Refusal:
    return Refusal(412, "PreconditionFailed", "A condition that you specified did not hold.")
