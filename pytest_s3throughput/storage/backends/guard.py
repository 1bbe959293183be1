"""During a test on a local backend, stops botocore's requests to any other S3 store.

A client keeps the endpoint that it was made with, so no change to the environment reaches it, and
botocore has no hook for clients that exist already. Hence the patches, which are installed on first
use and do nothing while no guard is set. aiobotocore's classes inherit them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import ipaddress
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...model.errors import StoreError
from ...model.redaction import redact
from ..tap import OWN_REQUEST

ALLOW_VARIABLE = "S3THROUGHPUT_ALLOW_ENDPOINTS"
_MADE_EARLIER = (
    "The client or its session was made at import, in an earlier fixture or in another test, and "
    "keeps its endpoint and keys. Make it in the test, or in a fixture that asks for s3_dataset."
)
_NAMED_ELSEWHERE = (
    "The client was given that endpoint, or read it before the test began. Name none, or pass "
    "s3_dataset.endpoint_url; only --s3-bucket or an s3:// source reaches a real store."
)


def address_of(url: str) -> str:
    """'host:port', the same for each spelling of one server; empty if `url` names none."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return ""
    return f"{'127.0.0.1' if parts.hostname == 'localhost' else parts.hostname}:{port}"


@dataclass
class Guard:
    endpoint_url: str
    report: Path
    """Exists once a request was refused, in whichever process."""
    ambient: frozenset[str]
    """Addresses that the environment named before the test. Loopback may be a tunnel to a store."""
    of_file_systems: frozenset[str]
    """Addresses of s3fs objects from before the test, which make their clients only when used."""
    _refusal: str = field(default="", init=False)

    def check(self, endpoint: object, operation: str, url: str) -> None:
        address = address_of(url)
        if address == address_of(self.endpoint_url) or _is_allowed(address):
            return
        is_async = type(endpoint).__module__.startswith("aiobotocore")
        # A client that an earlier test made for its own backend is as stale as any.
        is_stale = _made_in_test.get(endpoint, address) == address or (
            is_async and address in self.of_file_systems
        )
        if not is_stale and _is_loopback(address) and address not in self.ambient:
            return
        self._refusal = redact(
            f"stopped an S3 request ({operation}) to {address}, since this test runs on the local "
            f"backend at {self.endpoint_url}. {_MADE_EARLIER if is_stale else _NAMED_ELSEWHERE} "
            f"To use that server on purpose, set {ALLOW_VARIABLE}={address}"
        )
        with contextlib.suppress(OSError), self.report.open("x") as file:  # the first is enough
            file.write(self._refusal)
        raise StoreError(self._refusal)

    def take_refusal(self) -> str:
        refusal, self._refusal = self._refusal, ""
        with contextlib.suppress(OSError):
            refusal = self.report.read_text() or refusal or "stopped an S3 request to another store"
            self.report.unlink()
        return refusal


def _is_allowed(address: str) -> bool:
    host = address.rpartition(":")[0]
    return any(
        address_of(entry) == address or f".{host}".endswith(f".{entry}")
        for entry in os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split()
    )


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.rpartition(":")[0]).is_loopback
    except ValueError:
        return False


# Global, as the environment and the patches are.
_current: Guard | None = None
_made_in_test: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
"""botocore's sessions and endpoints, each with the address of its test's backend."""


def current() -> Guard | None:
    return _current


def set_current(guard: Guard | None) -> None:
    global _current
    if guard:
        _patch_botocore()
    _current = guard


def exempt(context: dict[str, Any], **_: object) -> None:
    """A `before-call` handler for the plugin's own clients, which are told their backend."""
    context[OWN_REQUEST] = True


@functools.cache
def _patch_botocore() -> None:
    from botocore.endpoint import Endpoint
    from botocore.session import Session

    for kind in (Session, Endpoint):
        kind.__init__ = _noting_origin(kind.__init__, Session)
    Endpoint.make_request = _guarding(Endpoint.make_request)


def _noting_origin(initialise: Callable[..., None], session_class: type) -> Callable[..., None]:
    @functools.wraps(initialise)
    def wrapper(self: object, *arguments: object, **options: object) -> None:
        initialise(self, *arguments, **options)
        if _current and _is_made_by_the_test(session_class):
            _made_in_test[self] = address_of(_current.endpoint_url)

    return wrapper


def _is_made_by_the_test(session_class: type) -> bool:
    """Not by an import, which each spawned worker repeats, and not from an older session."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return False
        if frame.f_code.co_name.endswith("create_client"):
            maker = frame.f_locals.get("self")
            if isinstance(maker, session_class) and maker not in _made_in_test:
                return False
    return True


def _guarding(make_request: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(make_request)
    def wrapper(self: Any, operation_model: Any, request_dict: dict[str, Any]) -> object:
        if (
            _current
            and not request_dict["url"].startswith(f"{_current.endpoint_url}/")
            and operation_model.service_model.service_name == "s3"
            and not request_dict["context"].get(OWN_REQUEST)
            # Checked only as it is sent, since a mock such as moto's may answer in the process.
            and not isinstance(self.http_session.send, _CheckedSend)
        ):
            self.http_session.send = _CheckedSend(self, self.http_session.send)
        return make_request(self, operation_model, request_dict)

    return wrapper


@dataclass
class _CheckedSend:
    endpoint: object
    send: Callable[[Any], object]

    def __call__(self, request: Any) -> object:
        if _current:
            _current.check(self.endpoint, request.method, request.url)
        return self.send(request)
