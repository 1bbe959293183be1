"""S3's API for reading, as a function from a request to a reply."""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import NamedTuple, Protocol
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

ANY_BUCKET = "*"
"""A bucket of this name answers for every name that no other bucket has."""
CHECKSUM_PREFIX = "x-amz-checksum-"
# These two limits are S3's.
PAGE_SIZE = 1000
_MAX_PARTS = 10_000
_RANGE = re.compile(r"bytes=(\d{0,20})-(\d{0,20})")
_SUBRESOURCES = {"acl", "attributes", "policy", "tagging", "uploads", "versioning", "versions"}
_XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'


class Target(NamedTuple):
    """What the URL of a path-style request names."""

    bucket: str
    key: str
    query: dict[str, str]

    @classmethod
    def of(cls, url: str) -> Target:
        path, _, query = url.partition("?")
        bucket, _, key = unquote(path).removeprefix("/").partition("/")
        return cls(bucket, key, dict(parse_qsl(query, keep_blank_values=True)) if query else {})


class Segment(NamedTuple):
    """A range of bytes in a file."""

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
    part_sizes: Sequence[int] = ()
    """Empty unless it was uploaded in parts."""


class Bucket(Protocol):
    def entry(self, key: str) -> Entry | None: ...

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        """Yield keys in order. With `by_folder`, a folder's name may stand for the keys in it."""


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
    """One of S3's errors. Whoever catches it sends its `reply`."""

    def __init__(self, status: int, code: str, message: str, **details: object) -> None:
        content = tags(Code=code, Message=message, **details)
        self.reply = _xml_reply(status, f"<Error>{content}</Error>")


def tags(**fields: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def xml_result(root: str, content: str) -> Reply:
    return _xml_reply(200, f"<{root} {_NAMESPACE}>{content}</{root}>")


def _xml_reply(status: int, xml: str) -> Reply:
    body = (_XML_DECLARATION + xml).encode(errors="replace")
    return Reply(status, {"Content-Type": "application/xml"}, body)


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(seconds))


@functools.lru_cache(4096)  # Formatting is slow, and a dataset's files share few dates.
def _http_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)


def slice_segments(segments: Sequence[Segment], start: int, length: int) -> Iterator[Segment]:
    """Yield the segments that hold `length` bytes of an object, from `start` on."""
    for segment in segments:
        size = min(segment.length - start, length)
        if size > 0:
            yield Segment(segment.path, segment.start + start, size)
            length -= size
        start = max(0, start - segment.length)


def matches(condition: str, etag: str) -> bool:
    """Return whether a header such as If-Match names this ETag."""
    return any(tag.strip(' "') in ("*", etag.strip('"')) for tag in condition.split(","))


def parse_part_number(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and 1 <= int(text) <= _MAX_PARTS):
        raise Refusal(400, "InvalidArgument", "Part number must be an integer from 1 to 10000")
    return int(text)


def existing_entry(bucket: Bucket, key: str) -> Entry:
    entry = bucket.entry(key)
    if not entry:
        raise Refusal(404, "NoSuchKey", "The specified key does not exist.", Key=key)
    return entry


def answer(
    buckets: Mapping[str, Bucket], method: str, target: Target, headers: dict[str, str]
) -> Reply:
    """Return the reply to a read, or raise a `Refusal`. The headers' names are in lower case."""
    name, key, query = target
    if method not in ("GET", "HEAD"):
        message = "The simulator takes writes only into the bucket of the s3_checkpoint fixture."
        raise Refusal(405, "MethodNotAllowed", message)
    if not _SUBRESOURCES.isdisjoint(query):
        raise Refusal(501, "NotImplemented", "The simulator serves objects and listings only.")
    if not name:
        return _list_buckets(buckets)
    bucket = buckets.get(name) or buckets.get(ANY_BUCKET)
    if not bucket:
        raise Refusal(404, "NoSuchBucket", "The specified bucket does not exist", BucketName=name)
    if key:
        return _get_object(existing_entry(bucket, key), headers, query.get("partNumber"))
    if method == "HEAD":
        return Reply(200, {"x-amz-bucket-region": "us-east-1"})
    if "location" in query:
        return xml_result("LocationConstraint", "")
    return _list_objects(bucket, name, query)


def _get_object(entry: Entry, request_headers: dict[str, str], part: str | None) -> Reply:
    headers = {
        "ETag": entry.etag,
        "Last-Modified": _http_date(int(entry.modified)),
        "Accept-Ranges": "bytes",
        "content-type": "application/octet-stream",  # In lower case, so that a stored one wins.
    }
    for name, value in entry.headers.items():
        if not name.startswith(CHECKSUM_PREFIX):
            headers[name] = value
    if not matches(request_headers.get("if-match", "*"), entry.etag):
        message = "At least one of the pre-conditions you specified did not hold"
        raise Refusal(412, "PreconditionFailed", message, Condition="If-Match")
    if "if-none-match" in request_headers and matches(request_headers["if-none-match"], entry.etag):
        return Reply(304, headers)
    if part is not None:
        if "range" in request_headers:
            raise Refusal(400, "InvalidRequest", "Cannot specify both Range header and partNumber")
        return _get_part(entry, headers, parse_part_number(part))
    span = _parse_range(request_headers.get("range", ""), entry.size)
    if span:
        return _partial_reply(entry, headers, *span)
    if f"{CHECKSUM_PREFIX}mode" in request_headers:
        headers.update(entry.headers)
    return Reply(200, headers, segments=entry.segments, length=entry.size)


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return the start and stop of a Range, or None if it is absent or one that S3 ignores."""
    found = _RANGE.fullmatch(header)
    if not found:
        return None
    first, last = found.groups()
    if first:
        start = int(first)
        stop = min(size, int(last or size) + 1)
    elif last:  # It asks for that many bytes at the end.
        start = max(0, size - int(last))
        stop = size
    else:
        return None
    if start >= stop:
        message = "The requested range is not satisfiable"
        raise Refusal(416, "InvalidRange", message, RangeRequested=header, ActualObjectSize=size)
    return start, stop


def _get_part(entry: Entry, headers: dict[str, str], number: int) -> Reply:
    sizes = entry.part_sizes or [entry.size]  # An object that came whole has one part.
    if number > len(sizes):
        raise Refusal(416, "InvalidPartNumber", "The requested partnumber is not satisfiable")
    headers["x-amz-mp-parts-count"] = str(len(sizes))
    return _partial_reply(entry, headers, sum(sizes[: number - 1]), sum(sizes[:number]))


def _partial_reply(entry: Entry, headers: dict[str, str], start: int, stop: int) -> Reply:
    if stop > start:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{entry.size}"
    return Reply(206, headers, segments=entry.segments, start=start, length=stop - start)


def _list_buckets(buckets: Mapping[str, Bucket]) -> Reply:
    rows = [f"<Bucket>{tags(Name=name)}</Bucket>" for name in buckets if name != ANY_BUCKET]
    return xml_result("ListAllMyBucketsResult", f"<Buckets>{''.join(rows)}</Buckets>")


class _Listed(NamedTuple):
    name: str
    is_common_prefix: bool


def _list_objects(bucket: Bucket, name: str, query: dict[str, str]) -> Reply:
    """Answer ListObjects or ListObjectsV2."""
    prefix = query.get("prefix", "")
    delimiter = query.get("delimiter", "")
    is_version_2 = query.get("list-type") == "2"
    after, limit = _page_bounds(query, is_version_2)
    found = list(itertools.islice(_listed(bucket, prefix, delimiter, after), limit + 1))
    page = found[:limit]
    is_truncated = len(found) > limit > 0

    def encoded(text: str) -> str:
        return quote(text) if query.get("encoding-type") == "url" else text

    fields: dict[str, object] = {"Name": name, "Prefix": encoded(prefix), "MaxKeys": limit}
    fields["IsTruncated"] = str(is_truncated).lower()
    if delimiter:
        fields["Delimiter"] = encoded(delimiter)
    if "encoding-type" in query:
        fields["EncodingType"] = "url"
    if is_version_2:
        fields["KeyCount"] = len(page)
    if is_truncated and is_version_2:
        fields["NextContinuationToken"] = page[-1].name.encode().hex()
    elif is_truncated:
        fields["NextMarker"] = encoded(page[-1].name)

    contents = []
    common_prefixes = []
    for key, is_common_prefix in page:
        if is_common_prefix:
            common_prefixes.append(f"<CommonPrefixes>{tags(Prefix=encoded(key))}</CommonPrefixes>")
        elif entry := bucket.entry(key):
            row = tags(Key=encoded(key), LastModified=timestamp(entry.modified), ETag=entry.etag)
            row += tags(Size=entry.size, StorageClass="STANDARD")
            contents.append(f"<Contents>{row}</Contents>")
    return xml_result("ListBucketResult", "".join([tags(**fields), *contents, *common_prefixes]))


def _page_bounds(query: dict[str, str], is_version_2: bool) -> tuple[str, int]:
    """Return the key after which a page of a listing starts, and its greatest length."""
    after = query.get("start-after" if is_version_2 else "marker", "")
    try:
        limit = min(int(query.get("max-keys", PAGE_SIZE)), PAGE_SIZE)
        if limit < 0:
            raise ValueError(limit)
        if token := query.get("continuation-token"):
            after = bytes.fromhex(token).decode()
    except ValueError:
        message = "max-keys or the continuation token is not valid."
        raise Refusal(400, "InvalidArgument", message) from None
    return after, limit


def _listed(bucket: Bucket, prefix: str, delimiter: str, after: str) -> Iterator[_Listed]:
    previous = after
    for key in bucket.walk(prefix, after, by_folder=delimiter == "/"):
        position = key.find(delimiter, len(prefix)) if delimiter else -1
        if position < 0:
            yield _Listed(key, False)
            continue
        common_prefix = key[: position + len(delimiter)]
        if common_prefix != previous:
            previous = common_prefix
            yield _Listed(common_prefix, True)
