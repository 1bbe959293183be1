"""The plugin's own use of boto3: its clients, and their errors as one line each."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.loaders
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from ..hooks import boto
from ..results.errors import StoreError
from ..results.redaction import conceal, redact
from .location import Location

_EXPIRED = "the credentials have expired; refresh them (aws sso login, or a new session token)"
_DENIED = (
    "access denied; check the credentials' policy, choose others with --s3-profile, or for a "
    "Requester Pays bucket add --s3-requester-pays"
)
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "NoSuchKey": "the object does not exist",
    "AccessDenied": _DENIED,
    "403": _DENIED,
    "InvalidAccessKeyId": "the store does not know this access key; check the credentials",
    "SignatureDoesNotMatch": "the secret key is wrong, or the store rejects a header",
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": "the session token is not valid; refresh the credentials",
    "InvalidTokenId": "the session token is not valid; refresh the credentials",
    "PermanentRedirect": "the bucket is in another region; correct or drop --s3-region",
    "AuthorizationHeaderMalformed": "the region is wrong; correct or drop --s3-region",
}


@functools.cache
def model_loader() -> Any:
    """Return the loader that all sessions share, since parsing S3's model takes 0.1 s."""
    return botocore.loaders.create_loader()


def session(profile: str | None) -> Any:
    core = botocore.session.get_session()
    core.register_component("data_loader", model_loader())
    return boto3.Session(botocore_session=core, profile_name=profile)


def is_amazons(endpoint_url: str | None) -> bool:
    host = urlsplit(endpoint_url or "").hostname
    return not host or host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))


def config_for(location: Location) -> dict[str, str]:
    """Return options that turn off botocore's default checksums, which GCS and others reject."""
    if is_amazons(location.endpoint_url):
        return {}
    names = ("request_checksum_calculation", "response_checksum_validation")
    return {name: "when_required" for name in names if f"AWS_{name.upper()}" not in os.environ}


def patient_retries() -> dict[str, Any]:
    """Return the retries of a client that prepares or cleans up, and can wait out throttling."""
    return {"mode": "standard", "max_attempts": 5}


def _agree_to_pay(params: dict[str, Any], **_: Any) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def connect(location: Location, **config: Any) -> Any:
    """Return an S3 client with these `Config` options, which is neither guarded nor logged."""
    config = config_for(location) | config
    if location.unsigned:
        config["signature_version"] = UNSIGNED
    if location.path_style:
        config["s3"] = {"addressing_style": "path", **config.get("s3", {})}
    try:
        client = session(location.profile).client(
            "s3",
            region_name=location.region,
            endpoint_url=location.endpoint_url,
            config=Config(**config),
        )
    except ValueError as error:
        if not str(error).startswith("Invalid endpoint"):
            raise
        raise StoreError(
            "the endpoint is not a valid URL; check --s3-endpoint-url, AWS_ENDPOINT_URL and the "
            "profile's endpoint_url"
        ) from None
    conceal(client.meta.endpoint_url)  # It may come from the environment or a profile.
    client.meta.events.register("before-call.s3", boto.exempt)
    if location.requester_pays:
        client.meta.events.register("before-call.s3", _agree_to_pay)
    return client


def connect_impatiently(location: Location, attempts: int = 2, **config: Any) -> Any:
    """Return a client that gives up on a wrong endpoint in seconds. botocore takes minutes."""
    retries = {"total_max_attempts": attempts}
    return connect(location, connect_timeout=3, read_timeout=5, retries=retries, **config)


def error_code(error: Exception) -> str:
    response = getattr(error, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn boto's errors into a `StoreError` that starts with `what` and names the cause."""
    try:
        yield
    except ClientError as error:
        code = error_code(error)
        message = " ".join(str(error.response.get("Error", {}).get("Message") or "").split())
        quoted = f"{code}: {message}" if message else code
        cause = f"{_CAUSES[code]} (the store says {quoted})" if code in _CAUSES else quoted
        raise StoreError(redact(f"{what}: {cause}")) from None
    except NoCredentialsError:
        raise StoreError(
            redact(f"{what}: no AWS credentials found; set AWS_PROFILE or --s3-profile")
        ) from None
    except (BotoCoreError, boto3.exceptions.Boto3Error) as error:
        raise StoreError(redact(f"{what}: {error}")) from None
