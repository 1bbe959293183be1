"""S3's read API as a function from a request to a reply."""

from __future__ import annotations

import base64
import functools
import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from .payload import CHECKSUM
from .replies import Bucket, Entry, Refusal, Reply, error, matches, result, tags, timestamp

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
