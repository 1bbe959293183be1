"""A real bucket, on S3 or on any store that speaks its API.

As a program, this module is the `credential_process` of the SSO profile that it is given.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError

from ..results.errors import StoreError
from ..results.labels import BackendKind
from ..runtime.disk import Disk
from ..simulator.control import SIMULATOR_NAME
from . import aws
from .aws import BucketStore
from .base import Backend
from .environment import ENDPOINTS, Variables, applied, proxy_variables
from .location import Location, region_in_name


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
            guess = region_in_name(bucket) or configured or "us-east-1"
            location = Location(
                bucket, prefix, guess, endpoint_url, profile, unsigned, requester_pays
            )
            client = aws.connect_impatiently(location)
            # An endpoint from the environment or a profile must reach every client, not only boto.
            url = client.meta.endpoint_url
            if endpoint_url or url != _default_endpoint(session, guess):
                location = replace(location, endpoint_url=url)

            headers = _bucket_headers(client, bucket)
            if headers.get("server") == SIMULATOR_NAME:  # `s3throughput serve` is not S3.
                self.label = BackendKind.SIMULATED
            actual = _actual_region(location, headers.get("x-amz-bucket-region"))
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
            client = aws.connect_impatiently(self.location)
            client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)

            self._sign_in_endpoints: dict[str, str] = {}
            if location.endpoint_url and not unsigned:
                self._sign_in_endpoints = _sign_in_endpoints(session, actual)
            self._sso_config = None if unsigned else _config_with_credential_process(session)
        if endpoint_url or not aws.is_amazons(url):
            self.detail = str(urlsplit(url).hostname)
        else:
            self.detail = actual
        if location.is_express:
            self.detail += ", express"
        self.store = BucketStore(self.location)

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        variables = self.variables()
        with contextlib.ExitStack() as stack:
            if self._sso_config:
                folder = stack.enter_context(Disk.temporary().scratch("sso"))
                (folder / "config").write_text(self._sso_config)
                variables["AWS_CONFIG_FILE"] = str(folder / "config")
            with applied(variables):
                yield

    def variables(self) -> Variables:
        location = self.location
        variables: Variables = {
            "AWS_REGION": location.region,
            "AWS_DEFAULT_REGION": location.region,
        }
        if location.endpoint_url:
            variables.update(dict.fromkeys(ENDPOINTS, location.endpoint_url))
            variables.update(self._sign_in_endpoints)
        if location.profile:
            variables["AWS_PROFILE"] = location.profile
            # Keys in the environment would win over the profile that was named.
            if not _takes_keys_from_environment(location.profile):
                keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
                variables.update(dict.fromkeys(keys, None))
        return variables | proxy_variables(location.endpoint_url)


def _default_endpoint(session: Any, region: str) -> str:
    config = Config(ignore_configured_endpoint_urls=True, signature_version=UNSIGNED)
    return str(session.client("s3", region_name=region, config=config).meta.endpoint_url)


def _bucket_headers(client: Any, bucket: str) -> dict[str, str]:
    """Return the headers of a HeadBucket. S3 names the region even when it refuses the request."""
    try:
        reply = client.head_bucket(Bucket=bucket)
    except ClientError as error:
        reply = error.response
    return dict(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}))


def _actual_region(location: Location, reported: str | None) -> str:
    if region := region_in_name(location.bucket):
        return region
    if not reported:
        return location.region
    # R2 reports a place, such as ENAM, but requests to it are signed for the region `auto`.
    if location.endpoint_url and (location.region == "auto" or not reported.islower()):
        return location.region
    return reported


def _takes_keys_from_environment(profile: str) -> bool:
    settings = botocore.session.Session().full_config["profiles"].get(profile, {})
    return bool(settings.get("credential_source") == "Environment")


def _sign_in_method(session: Any) -> str:
    return getattr(session.get_credentials(), "method", None) or ""


def _sign_in_endpoints(session: Any, bucket_region: str) -> dict[str, str]:
    """Return variables that keep STS and SSO at their usual endpoints.

    The connector reads only AWS_ENDPOINT_URL, which would take those services to the store too.
    """
    needs_services = _sign_in_method(session).startswith(("sso", "assume-role"))
    if not needs_services or os.environ.get("AWS_ENDPOINT_URL"):
        return {}
    config = botocore.session.Session().full_config
    profile = config["profiles"].get(session.profile_name, {})
    profile = config["profiles"].get(profile.get("source_profile"), profile)
    portal = config.get("sso_sessions", {}).get(profile.get("sso_session"), profile)
    sts_region = session.region_name or bucket_region
    sso_region = portal.get("sso_region") or sts_region

    def endpoint_of(service: str, region: str) -> str:
        unsigned = Config(signature_version=UNSIGNED)
        return str(session.client(service, region_name=region, config=unsigned).meta.endpoint_url)

    return {
        "AWS_ENDPOINT_URL_STS": endpoint_of("sts", sts_region),
        "AWS_ENDPOINT_URL_SSO": endpoint_of("sso", sso_region),
        "AWS_ENDPOINT_URL_SSO_OIDC": endpoint_of("sso-oidc", sso_region),
    }


# The connector and Mountpoint know no SSO. They do know `credential_process`, which boto tries only
# after SSO. So they borrow boto's sign-in, and its renewals, through a copy of the user's AWS
# configuration in which each SSO profile also names this module.

_SIGN_IN_SETTINGS = {"sso_role_name", "login_session"}
_PROFILE_HEADER = re.compile(r"""(?m)^\[\s*(?:profile\s+["']?([^]"']+?)["']?|(default))\s*\].*$""")
_LIFETIMES = (3600, 600, 60, 10)
"""Seconds, to try in turn. botocore does not tell when keys expire, only whether they last so long.

It renews those with under ten minutes left, unless the issuer gives no more than that.
"""


def _config_with_credential_process(session: Any) -> str | None:
    """Return the text of that copy, or None if the session's credentials need no help."""
    if _sign_in_method(session) not in ("sso", "login", "assume-role"):
        return None
    core = botocore.session.Session()
    sso_profiles = {
        name
        for name, settings in core.full_config["profiles"].items()
        if settings.keys() & _SIGN_IN_SETTINGS and "credential_process" not in settings
    }
    path = Path(os.path.expandvars(core.get_config_variable("config_file"))).expanduser()
    if not sso_profiles or not path.is_file():
        return None

    def add_process(header: re.Match[str]) -> str:
        name = header[1] or header[2]
        if name not in sso_profiles:
            return header[0]
        command = shlex.join([sys.executable, "-m", __name__, name])
        return f"{header[0]}\ncredential_process = {command}"

    return _PROFILE_HEADER.sub(add_process, path.read_text())


def _print_credentials(profile: str) -> None:
    session = botocore.session.Session(profile=profile)
    session.get_component("credential_provider").remove("custom-process")  # That is this program.
    credentials: Any = session.get_credentials()
    keys = credentials.get_frozen_credentials()
    lifetimes = [seconds for seconds in _LIFETIMES if not credentials.refresh_needed(seconds)]
    expiry = datetime.now(timezone.utc) + timedelta(seconds=max(lifetimes, default=1))
    document = {
        "Version": 1,
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "SessionToken": keys.token,
        "Expiration": f"{expiry:%Y-%m-%dT%H:%M:%SZ}",
    }
    print(json.dumps(document))


if __name__ == "__main__":
    _print_credentials(sys.argv[1])
