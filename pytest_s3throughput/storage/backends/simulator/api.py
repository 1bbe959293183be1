"""S3's read API as a function from a request to a reply."""

from __future__ import annotations

import base64
import itertools
import os
import re
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.utils import formatdate
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

from .folder import Folder

ANY_BUCKET = "*"
_XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
_RANGE = re.compile(r"bytes=(\d{0,20})-(\d{0,20})")
_SUBRESOURCES = {"acl", "attributes", "policy", "tagging", "uploads", "versioning", "versions"}


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    path: str | None = None
    """A file to send in place of `body`, from `start` for `length` bytes."""
    start: int = 0
    length: int = 0


def operation(method: str, target: str) -> str:
    """The name under which a request is counted and priced."""
    has_key = "/" in target.partition("?")[0].strip("/")
    return "LIST" if method == "GET" and not has_key else method


def subject(target: str) -> str:
    """The key of a request, or the prefix of a listing."""
    path, _, query = target.partition("?")
    key = unquote(path).removeprefix("/").partition("/")[2]
    return key or dict(parse_qsl(query)).get("prefix", "")


def error(status: int, code: str, message: str, **details: object) -> Reply:
    fields = _tags(Code=code, Message=message, **details)
    return _document(f"<Error>{fields}</Error>", status)


def answer(buckets: dict[str, Folder], method: str, target: str, headers: dict[str, str]) -> Reply:
    path, _, query_text = target.partition("?")
    bucket, _, key = unquote(path).removeprefix("/").partition("/")
    query = dict(parse_qsl(query_text, keep_blank_values=True)) if query_text else {}
    if method not in ("GET", "HEAD"):
        return error(405, "MethodNotAllowed", "The simulator is read-only.")
    if not _SUBRESOURCES.isdisjoint(query):
        return error(501, "NotImplemented", "The simulator serves objects and listings only.")
    if not bucket:
        names = "".join(
            f"<Bucket>{_tags(Name=name)}</Bucket>" for name in buckets if name != ANY_BUCKET
        )
        return _result("ListAllMyBucketsResult", f"<Buckets>{names}</Buckets>")
    if not (folder := buckets.get(bucket) or buckets.get(ANY_BUCKET)):
        return error(404, "NoSuchBucket", "The specified bucket does not exist", BucketName=bucket)
    if key:
        return _object(folder, key, headers, query.get("partNumber"))
    if method == "HEAD":
        return Reply(200, {"x-amz-bucket-region": "us-east-1"})
    if "location" in query:
        return _result("LocationConstraint", "")
    return _listing(folder, bucket, query)


def _etag(status: os.stat_result) -> str:
    # Shaped like a multipart upload's, so that no client takes it for the MD5 of the content.
    return f'"{status.st_mtime_ns & (2**64 - 1):016x}{status.st_size:016x}-1"'


def _matches(condition: str, etag: str) -> bool:
    return any(tag.strip(' "') in ("*", etag.strip('"')) for tag in condition.split(","))


def _object(folder: Folder, key: str, request: dict[str, str], part: str | None) -> Reply:
    found = folder.find(key)
    if not found:
        return error(404, "NoSuchKey", "The specified key does not exist.", Key=key)
    path, status = found
    size, etag = status.st_size, _etag(status)
    headers = {
        "ETag": etag,
        "Last-Modified": formatdate(status.st_mtime, usegmt=True),
        "Accept-Ranges": "bytes",
        "Content-Type": "application/octet-stream",
    }
    if not _matches(request.get("if-match", "*"), etag):
        message = "At least one of the pre-conditions you specified did not hold"
        return error(412, "PreconditionFailed", message, Condition="If-Match")
    if "if-none-match" in request and _matches(request["if-none-match"], etag):
        return Reply(304, headers)
    if part is not None:
        return _part(Reply(206, headers, path=path, length=size), part, "range" in request)
    wanted = _RANGE.fullmatch(request.get("range", ""))
    if not wanted or not any(wanted.groups()):
        return Reply(200, headers, path=path, length=size)
    if wanted[1]:
        start, stop = int(wanted[1]), min(size, int(wanted[2] or size) + 1)
    else:
        start, stop = max(0, size - int(wanted[2])), size
    if start >= stop:
        message = "The requested range is not satisfiable"
        return error(416, "InvalidRange", message, RangeRequested=wanted[0], ActualObjectSize=size)
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    return Reply(206, headers, path=path, start=start, length=stop - start)


def _part(whole: Reply, number: str, has_range: bool) -> Reply:
    """Every object is an upload of one part, as its ETag says."""
    if has_range:
        return error(400, "InvalidRequest", "Cannot specify both Range header and partNumber")
    if not (re.fullmatch("[0-9]{1,5}", number) and 1 <= int(number) <= 10_000):
        return error(400, "InvalidArgument", "Part number must be an integer from 1 to 10000")
    if int(number) > 1:
        return error(416, "InvalidPartNumber", "The requested partnumber is not satisfiable")
    whole.headers["x-amz-mp-parts-count"] = "1"
    if whole.length:
        whole.headers["Content-Range"] = f"bytes 0-{whole.length - 1}/{whole.length}"
    return whole


def _listing(folder: Folder, bucket: str, query: dict[str, str]) -> Reply:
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
    parts = [_tags(**fields)]
    for key, is_prefix in page:
        if not is_prefix and (found := folder.find(key)):
            status = found[1]
            modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(status.st_mtime))
            tags = _tags(Key=shown(key), LastModified=modified, ETag=_etag(status))
            tags += _tags(Size=status.st_size, StorageClass="STANDARD")
            parts.append(f"<Contents>{tags}</Contents>")
    parts += [
        f"<CommonPrefixes>{_tags(Prefix=shown(key))}</CommonPrefixes>"
        for key, is_prefix in page
        if is_prefix
    ]
    return _result("ListBucketResult", "".join(parts))


def _entries(folder: Folder, prefix: str, delimiter: str, after: str) -> Iterator[tuple[str, bool]]:
    previous = after
    for key in folder.walk(prefix, after, by_folder=delimiter == "/"):
        cut = key.find(delimiter, len(prefix)) if delimiter else -1
        if cut < 0:
            yield key, False
        elif (common := key[: cut + len(delimiter)]) != previous:
            previous = common
            yield common, True


def _tags(**fields: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def _result(tag: str, content: str) -> Reply:
    return _document(f"<{tag} {_NAMESPACE}>{content}</{tag}>")


def _document(xml: str, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": "application/xml"}, (_XML + xml).encode(errors="replace"))
