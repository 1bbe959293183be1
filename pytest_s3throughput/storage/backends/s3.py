"""A real bucket, on S3 or any store that speaks its API."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from botocore.exceptions import ClientError

from ...model.errors import StoreError
from ...model.labels import BackendKind
from ..location import Location
from . import aws
from .base import Backend
from .control import SIMULATOR_NAME
from .stores import BucketStore
from .variables import Variables, proxy_variables

_IMPATIENT = {"connect_timeout": 3, "read_timeout": 5, "retries": {"total_max_attempts": 2}}


class S3Backend(Backend):
    """Checks the bucket at once, so that a wrong setting costs seconds and one line."""

    label = BackendKind.S3

    def __init__(
        self,
        bucket: str,
        prefix: str = "",
        *,
        region: str | None = None,
        endpoint_url: str | None = None,
        profile: str | None = None,
        unsigned: bool = False,
        read_only: bool = False,
    ) -> None:
        what = f"cannot use s3://{bucket}/{prefix}"
        with aws.explained(what):
            session = aws.session(profile)
            if read_only and not unsigned and session.get_credentials() is None:
                unsigned = True
                what += " (no AWS credentials found, so the request was unsigned)"
            configured = region or os.environ.get("AWS_REGION") or session.region_name
            location = Location(
                bucket, prefix, configured or "us-east-1", endpoint_url, profile, unsigned
            )
            client = aws.connect(location, **_IMPATIENT)
            # An endpoint from the environment or a profile must reach every client, not only boto.
            host = urlsplit(client.meta.endpoint_url).hostname or ""
            if not host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws")):
                location = replace(location, endpoint_url=client.meta.endpoint_url)
            headers = _headers_of(client, bucket)
            actual = headers.get("x-amz-bucket-region") or location.region
            if headers.get("server") == SIMULATOR_NAME:  # `s3throughput serve` is not S3
                self.label = BackendKind.SIMULATED
            if region and actual != region:
                raise StoreError(
                    f"{what}: the bucket is in {actual}, not {region}; correct or drop --s3-region"
                )
            if configured and actual != configured:
                self.warnings = (
                    f"bucket {bucket} is in {actual}, but the configured region is {configured}; "
                    "reads across regions are slower, and billed",
                )
            self.location = replace(location, region=actual)
            checker = aws.connect(self.location, **_IMPATIENT)
            checker.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
        self.detail = (host if self.location.endpoint_url else actual) + (
            ", express" if bucket.endswith("--x-s3") else ""
        )
        self.store = BucketStore(self.location)

    def variables(self) -> Variables:
        location = self.location
        wanted = {
            "AWS_REGION": location.region,
            "AWS_DEFAULT_REGION": location.region,
            "AWS_ENDPOINT_URL_S3": location.endpoint_url,
            "AWS_PROFILE": location.profile,
        }
        variables: Variables = {name: value for name, value in wanted.items() if value}
        if location.profile:  # keys in the environment would win over the profile that was named
            keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
            variables |= dict.fromkeys(keys)
        return variables | proxy_variables(location.endpoint_url)


def _headers_of(client: Any, bucket: str) -> dict[str, str]:
    """S3 names the region even when it refuses the request."""
    try:
        reply = client.head_bucket(Bucket=bucket)
    except ClientError as error:
        reply = error.response
    return dict(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
