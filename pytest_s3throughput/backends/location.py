"""Where objects live, and how to reach them. Holds no credentials."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..results.errors import SettingError
from ..results.redaction import conceal, redact
from ..results.units import parse_choice, parse_number, split_list

_ACCESS_POINT = re.compile(
    r"arn:[a-z-]+:s3:(?P<region>[a-z0-9-]+):(?P<account>\d{12}):accesspoint[:/](?P<name>[a-z0-9-]+)"
)
_ZONE = re.compile(r".*--([a-z]{2})(ne|nw|se|sw|[nsewc])(\d)-[a-z0-9-]*az\d+--x-s3")
_BEARINGS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}


@dataclass(frozen=True)
class Location:
    bucket: str
    prefix: str = ""
    """Empty, or ends in a slash."""
    region: str = "us-east-1"
    endpoint_url: str | None = field(default=None, repr=False)  # its path may be a token
    profile: str | None = None
    unsigned: bool = False
    requester_pays: bool = False

    @property
    def is_express(self) -> bool:
        return self.bucket.endswith("--x-s3")

    @property
    def path_style(self) -> bool:
        return bool(self.endpoint_url) and not self.access_point

    @property
    def access_point(self) -> re.Match[str] | None:
        return _ACCESS_POINT.fullmatch(self.bucket)

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"

    def under(self, folder: str) -> Location:
        return replace(self, prefix=self.prefix + as_folder(folder))


def region_in_name(bucket: str) -> str | None:
    """An access point's or a directory bucket's. No other region would redirect to it."""
    if zone := _ZONE.fullmatch(bucket):
        return f"{zone[1]}-{''.join(map(_BEARINGS.__getitem__, zone[2]))}-{zone[3]}"
    return point["region"] if (point := _ACCESS_POINT.fullmatch(bucket)) else None


def as_folder(prefix: str) -> str:
    """End the prefix in a slash, so that 'train' does not take in 'train2/'."""
    prefix = prefix.strip("/")
    return f"{prefix}/" if prefix else ""


def is_s3_uri(text: str | None) -> bool:
    return text is not None and text.lower().startswith(("s3://", "s3a://"))


def split_uri(text: str) -> tuple[str, str]:
    """The bucket and the rest of 's3://bucket/rest' or 'bucket/rest'."""
    path = text.partition("://")[2] if is_s3_uri(text) else text
    if _ACCESS_POINT.match(path):  # AWS takes either form, and clients split at the first slash
        path = path.replace(":accesspoint/", ":accesspoint:", 1)
    bucket, _, rest = path.partition("/")
    if not (re.fullmatch(r"[A-Za-z0-9][\w.-]{1,254}", bucket) or _ACCESS_POINT.fullmatch(bucket)):
        conceal(text)
        if "@" in text and re.search("[:@]", bucket):
            raise SettingError("the address holds credentials; write 's3://my-bucket/path/'")
        raise SettingError(
            f"{redact(text)!r} names no bucket; write 'my-bucket' or 's3://my-bucket/path/'"
        )
    if re.search(r"(?i)[?&](X-Amz-[\w-]+|Signature|AWSAccessKeyId)=", rest):
        raise SettingError(f"the address in s3://{bucket} is presigned; drop its query")
    return bucket, rest


# What requests cost, at prices that the user can set.

# US dollars for 1,000 requests. S3 bills HEAD as GET, LIST as PUT, and DELETE not at all.
STANDARD_PRICES = {"GET": 0.0004, "PUT": 0.005}
EXPRESS_PRICES = {"GET": 0.00003, "PUT": 0.00113}
STORAGE_PRICE, EXPRESS_STORAGE_PRICE = 0.023, 0.11
"""US dollars for a GB for a month."""
_EXPRESS_READ, _EXPRESS_WRITE = 0.0006, 0.0032
"""US dollars for a GB. Standard charges for none."""
EGRESS_PRICE = 0.09
"""US dollars for a GB sent to the internet. Another region costs less, and its own nothing."""


def parse_prices(value: object) -> dict[str, float]:
    prices = {}
    for item in split_list(value):
        name, equals, price = str(item).partition("=")
        if not equals:
            raise SettingError(f"{item!r} is not a price; write GET=0.0004,PUT=0.005")
        prices[parse_choice(name, STANDARD_PRICES, "kind of request")] = parse_number(price)
    return prices


def _is_express(backend_detail: str) -> bool:
    return "express" in backend_detail.split(", ")


def request_cost(
    requests: Mapping[str, int],
    backend_detail: str,
    own: Mapping[str, float],
    read: int = 0,
    written: int = 0,
) -> float:
    """With the bytes that they move."""
    is_express = _is_express(backend_detail)
    prices = {**(EXPRESS_PRICES if is_express else STANDARD_PRICES), **own}
    return is_express * (read * _EXPRESS_READ + written * _EXPRESS_WRITE) / 1e9 + sum(
        count / 1000 * prices["GET" if name in ("GET", "HEAD") else "PUT"]
        for name, count in requests.items()
        if name != "DELETE"
    )


def monthly_cost(size: int, backend_detail: str) -> float:
    return size / 1e9 * (EXPRESS_STORAGE_PRICE if _is_express(backend_detail) else STORAGE_PRICE)
