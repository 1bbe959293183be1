"""A real bucket, on S3 or any store that speaks its API."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError

from ..results.errors import StoreError
from ..results.labels import BackendKind
from ..runtime.disk import Disk
from . import aws, sso
from .base import Backend
from .bucket_store import BucketStore
from .control import SIMULATOR_NAME
from .environment import ENDPOINTS, Variables, applied, proxy_variables
from .location import Location, region_in_name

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
        requester_pays: bool = False,
        read_only: bool = False,
    ) -> None:
        what = f"cannot use s3://{bucket}/{prefix}"
        with aws.explained(what):
            session = aws.session(profile)
            if read_only and not unsigned and session.get_credentials() is None:
                unsigned = True
                what += " (no AWS credentials found, so the request was unsigned)"
            configured = region or os.environ.get("AWS_REGION") or session.region_name
            named = region_in_name(bucket) or configured or "us-east-1"
            location = Location(bucket, prefix, named, endpoint_url, profile, unsigned)
            location = replace(location, requester_pays=requester_pays)
            client = aws.connect(location, **_IMPATIENT)
            # An endpoint from the environment or a profile must reach every client, not only boto.
            url = client.meta.endpoint_url
            if endpoint_url or url != _usual_endpoint(session, "s3", named):
                location = replace(location, endpoint_url=url)
            headers = _headers_of(client, bucket)
            said = headers.get("x-amz-bucket-region")
            actual = region_in_name(bucket) or _region_of(location, said)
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
            is_elsewhere = location.endpoint_url and not unsigned
            self._elsewhere = _sign_in_endpoints(session, actual) if is_elsewhere else {}
            self._config = None if unsigned else sso.config_with_process(session)
        place = urlsplit(url).hostname if endpoint_url or not aws.is_amazons(url) else actual
        self.detail = str(place) + ", express" * location.is_express
        self.store = BucketStore(self.location)

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        variables = self.variables()
        with contextlib.ExitStack() as stack:
            if self._config:
                folder = stack.enter_context(Disk.temporary().scratch("sso"))
                (folder / "config").write_text(self._config)
                variables["AWS_CONFIG_FILE"] = str(folder / "config")
            with applied(variables):
                yield

    def variables(self) -> Variables:
        location = self.location
        wanted = {
            "AWS_REGION": location.region,
            "AWS_DEFAULT_REGION": location.region,
            **dict.fromkeys(ENDPOINTS, location.endpoint_url),
            **self._elsewhere,
            "AWS_PROFILE": location.profile,
        }
        variables: Variables = {name: value for name, value in wanted.items() if value}
        # Keys in the environment would win over the profile that was named.
        if location.profile and not _takes_keys_from_environment(location.profile):
            keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
            variables |= dict.fromkeys(keys)
        return variables | proxy_variables(location.endpoint_url)


def _region_of(location: Location, said: str | None) -> str:
    """R2 answers with a place, such as ENAM, and is signed for as `auto`."""
    is_region = said and said.islower() and location.region != "auto"
    return said if said and (is_region or not location.endpoint_url) else location.region


def _usual_endpoint(session: Any, service: str, region: str) -> str:
    config = Config(ignore_configured_endpoint_urls=True, signature_version=UNSIGNED)
    return str(session.client(service, region_name=region, config=config).meta.endpoint_url)


def _sign_in_endpoints(session: Any, region: str) -> dict[str, str]:
    """The connector reads only AWS_ENDPOINT_URL, which would take these to the store as well."""
    method = getattr(session.get_credentials(), "method", None) or ""
    if not method.startswith(("sso", "assume-role")) or os.environ.get("AWS_ENDPOINT_URL"):
        return {}
    config = botocore.session.Session().full_config
    profile = config["profiles"].get(session.profile_name, {})
    profile = config["profiles"].get(profile.get("source_profile"), profile)
    portal = config.get("sso_sessions", {}).get(profile.get("sso_session"), profile)
    regions = {"sts": session.region_name or region}
    regions |= dict.fromkeys(("sso", "sso-oidc"), portal.get("sso_region") or regions["sts"])
    return {
        f"AWS_ENDPOINT_URL_{service.upper().replace('-', '_')}": session.client(
            service, region_name=where, config=Config(signature_version=UNSIGNED)
        ).meta.endpoint_url
        for service, where in regions.items()
    }


def _takes_keys_from_environment(profile: str) -> bool:
    settings = botocore.session.Session().full_config["profiles"].get(profile, {})
    return bool(settings.get("credential_source") == "Environment")


def _headers_of(client: Any, bucket: str) -> dict[str, str]:
    """S3 names the region even when it refuses the request."""
    try:
        reply = client.head_bucket(Bucket=bucket)
    except ClientError as error:
        reply = error.response
    return dict(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
