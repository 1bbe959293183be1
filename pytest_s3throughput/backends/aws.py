"""boto3 clients, and their errors in one line."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.exceptions as failures
import botocore.loaders
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config

from ..hooks import guard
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
    """One loader for all sessions: parsing S3's model costs each new worker 0.1 s."""
    return botocore.loaders.create_loader()


def session(profile: str | None) -> Any:
    core = botocore.session.get_session()
    core.register_component("data_loader", model_loader())
    return boto3.Session(botocore_session=core, profile_name=profile)


def is_amazons(endpoint_url: str | None) -> bool:
    host = urlsplit(endpoint_url or "").hostname
    return not host or host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))


def config_for(location: Location) -> dict[str, str]:
    """GCS and other stores reject the checksums that botocore adds by default."""
    names = ("request_checksum_calculation", "response_checksum_validation")
    unset = [name for name in names if f"AWS_{name.upper()}" not in os.environ]
    return {} if is_amazons(location.endpoint_url) else dict.fromkeys(unset, "when_required")


def _agree_to_pay(params: dict[str, Any], **_: Any) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def connect(location: Location, **config: Any) -> Any:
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
    conceal(client.meta.endpoint_url)  # it may come from the environment or a profile
    client.meta.events.register("before-call.s3", guard.exempt)
    if location.requester_pays:
        client.meta.events.register("before-call.s3", _agree_to_pay)
    return client


def error_code(error: Exception) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except failures.ClientError as error:
        code = error_code(error)
        said = " ".join(str(error.response.get("Error", {}).get("Message") or "").split())
        said = f"{code}: {said}" if said else code
        cause = f"{_CAUSES[code]} (the store says {said})" if code in _CAUSES else said
        raise StoreError(redact(f"{what}: {cause}")) from None
    except failures.NoCredentialsError:
        raise StoreError(
            redact(f"{what}: no AWS credentials found; set AWS_PROFILE or --s3-profile")
        ) from None
    except (failures.BotoCoreError, boto3.exceptions.Boto3Error) as error:
        raise StoreError(redact(f"{what}: {error}")) from None
