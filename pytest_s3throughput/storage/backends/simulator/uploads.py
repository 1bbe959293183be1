"""S3's API for listing the uploads that are under way, and their parts."""

from __future__ import annotations

import re

from .api import Target
from .replies import Refusal, Reply, result, tags, timestamp
from .writable import WritableBucket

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
