"""obstore, the Python binding of Rust's object_store."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

from ..backends import aws
from ..results.errors import SettingError
from .base import PIECE_SIZE, Client

_CREDENTIAL_LIFETIME = timedelta(minutes=5, seconds=1)
"""obstore renews five minutes early, so it asks boto each second. Only boto knows the expiry."""


class ObstoreClient(Client):
    """Its options are those of `obstore.store.S3Store`."""

    @classmethod
    def missing(cls) -> str | None:
        if importlib.util.find_spec("obstore"):
            return None
        return "the obstore client needs the 'obstore' extra (pip install obstore)"

    def connect(self, concurrency: int) -> None:
        from obstore.auth.boto3 import Boto3CredentialProvider
        from obstore.store import S3Store

        location = self.location
        options: dict[str, Any] = {"region": location.region}
        if location.endpoint_url and (location.is_express or location.access_point):
            raise SettingError(
                "obstore would pass over the endpoint, and ask AWS for this bucket; "
                "drop the endpoint, or choose another client"
            )
        if location.endpoint_url:
            options["endpoint"] = location.endpoint_url
        if location.unsigned:
            options["skip_signature"] = True
        else:  # obstore's own chain of credentials knows neither profiles nor SSO.
            session = aws.session(location.profile)
            options["credential_provider"] = Boto3CredentialProvider(
                session, ttl=_CREDENTIAL_LIFETIME
            )
        options |= {"s3_express": location.is_express, "request_payer": location.requester_pays}
        if access_point := location.access_point:
            url = "https://{name}-{account}.s3-accesspoint.{region}.amazonaws.com"
            options["endpoint"] = url.format_map(access_point)
            options["virtual_hosted_style_request"] = True
        options |= self.options
        options["client_options"] = {
            "allow_http": str(location.endpoint_url).startswith("http://"),
            # The default of 30 s covers a whole body, which a slow trainer takes longer to consume.
            "timeout": "24h",
            **self.options.get("client_options", {}),
        }
        self._store = S3Store(location.bucket, **options)

    def read(self, key: str, start: int, stop: int) -> bytes:
        # A view spares the copy that `bytes` would make.
        return cast(bytes, memoryview(self._store.get_range(key, start=start, end=stop)))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        for piece in self._store.get(key).stream(min_chunk_size=PIECE_SIZE):
            yield cast(bytes, memoryview(piece))
