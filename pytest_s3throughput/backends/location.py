"""Where objects live, and what it costs to reach them."""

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
_DIRECTORY_BUCKET = re.compile(
    r".*--(?P<area>[a-z]{2})(?P<bearing>ne|nw|se|sw|[nsewc])(?P<number>\d)-[a-z0-9-]*az\d+--x-s3"
)
"""Its name holds a zone, such as usw2-az1 in the region us-west-2."""
_BEARINGS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}
_BUCKET_NAME = re.compile(r"[A-Za-z0-9][\w.-]{1,254}")
_PRESIGNED_QUERY = re.compile(r"(?i)[?&](X-Amz-[\w-]+|Signature|AWSAccessKeyId)=")


@dataclass(frozen=True)
class Location:
    """A prefix of a bucket, and how to reach it. It holds no credentials."""

    bucket: str
    prefix: str = ""
    """It is empty, or ends in a slash."""
    region: str = "us-east-1"
    endpoint_url: str | None = field(default=None, repr=False)  # Its path may be a token.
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
    """Return the region of an access point or a directory bucket. No other redirects to them."""
    if zone := _DIRECTORY_BUCKET.fullmatch(bucket):
        bearing = "".join(_BEARINGS[letter] for letter in zone["bearing"])
        return f"{zone['area']}-{bearing}-{zone['number']}"
    if access_point := _ACCESS_POINT.fullmatch(bucket):
        return access_point["region"]
    return None


def folder_of(key: str) -> str:
    """Return the key up to and with its last slash."""
    return key[: key.rfind("/") + 1]


def as_folder(prefix: str) -> str:
    """End the prefix in a slash, so that 'train' does not take in 'train2/'."""
    prefix = prefix.strip("/")
    return f"{prefix}/" if prefix else ""


def is_s3_uri(text: str | None) -> bool:
    return text is not None and text.lower().startswith(("s3://", "s3a://"))


def split_uri(text: str) -> tuple[str, str]:
    """Return the bucket and the rest of 's3://bucket/rest' or 'bucket/rest'."""
    path = text.partition("://")[2] if is_s3_uri(text) else text
    if _ACCESS_POINT.match(path):  # AWS takes either form, but clients split at the first slash.
        path = path.replace(":accesspoint/", ":accesspoint:", 1)
    bucket, _, rest = path.partition("/")
    if not (_BUCKET_NAME.fullmatch(bucket) or _ACCESS_POINT.fullmatch(bucket)):
        conceal(text)
        if "@" in text and re.search("[:@]", bucket):
            raise SettingError("the address holds credentials; write 's3://my-bucket/path/'")
        raise SettingError(
            f"{redact(text)!r} names no bucket; write 'my-bucket' or 's3://my-bucket/path/'"
        )
    if _PRESIGNED_QUERY.search(rest):
        raise SettingError(f"the address in s3://{bucket} is presigned; drop its query")
    return bucket, rest


# Prices are AWS's, in US dollars.

_STANDARD_PER_1000_REQUESTS = {"GET": 0.0004, "PUT": 0.005}
_EXPRESS_PER_1000_REQUESTS = {"GET": 0.00003, "PUT": 0.00113}
_STANDARD_PER_GB_MONTH = 0.023
_EXPRESS_PER_GB_MONTH = 0.11
_EXPRESS_PER_GB_READ = 0.0006
_EXPRESS_PER_GB_WRITTEN = 0.0032
EGRESS_PRICE = 0.09
"""The price of a GB sent to the internet. Other regions cost less, and the bucket's own is free."""


def parse_prices(value: object) -> dict[str, float]:
    prices = {}
    for item in split_list(value):
        name, equals, price = str(item).partition("=")
        if not equals:
            raise SettingError(f"{item!r} is not a price; write GET=0.0004,PUT=0.005")
        kind = parse_choice(name, _STANDARD_PER_1000_REQUESTS, "kind of request")
        prices[kind] = parse_number(price)
    return prices


def is_express(backend_detail: str) -> bool:
    return "express" in backend_detail.split(", ")


def request_cost(
    requests: Mapping[str, int],
    backend_detail: str,
    own: Mapping[str, float],
    read: int = 0,
    written: int = 0,
) -> float:
    """Return the cost of these requests and their bytes. The prices in `own` replace AWS's."""
    on_express = is_express(backend_detail)
    prices = {**(_EXPRESS_PER_1000_REQUESTS if on_express else _STANDARD_PER_1000_REQUESTS), **own}
    cost = 0.0
    for operation, count in requests.items():
        if operation in ("GET", "HEAD"):
            cost += count / 1000 * prices["GET"]
        elif operation != "DELETE":  # S3 bills LIST and POST as PUT, and DELETE not at all.
            cost += count / 1000 * prices["PUT"]
    if on_express:  # Standard does not charge for the bytes.
        cost += (read * _EXPRESS_PER_GB_READ + written * _EXPRESS_PER_GB_WRITTEN) / 1e9
    return cost


def monthly_cost(size: int, backend_detail: str) -> float:
    price = _EXPRESS_PER_GB_MONTH if is_express(backend_detail) else _STANDARD_PER_GB_MONTH
    return size / 1e9 * price
