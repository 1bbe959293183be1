"""Keeps the S3 requests of a simulated run from going to any other server.

A client keeps the endpoint that it was given, so no change to the environment reaches it. Hence the
patches, which are installed on first use and do nothing while no guard is set. Each Python that the
run starts loads this module, so it imports little, and only from the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..results.errors import StoreError
from ..runtime.roles import Role
from . import boto, children
from .imports import when_imported

FRAME_ROLE = Role.PASSES_THROUGH

ALLOW_VARIABLE = "S3THROUGHPUT_ALLOW_ENDPOINTS"
_GUARD_VARIABLE = "S3THROUGHPUT_GUARD"
_OBSTORE_ENDPOINTS = ("endpoint", "endpoint_url", "aws_endpoint", "aws_endpoint_url")


class Guard(NamedTuple):
    endpoint_url: str
    """The URL of the local backend."""
    report: str
    """The file in which every process notes what it stopped, a line each."""
    redirects: bool = False
    """Whether a new client for another server gets the local backend instead, and goes on."""

    def allows(self, url: str) -> bool:
        address = _address_of(url)
        if address == _address_of(self.endpoint_url):
            return True
        host = address.rpartition(":")[0]
        allowed = os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split()
        # An entry without a port covers all ports and subdomains.
        return any(
            _address_of(entry) == address or f".{host}".endswith(f".{entry}") for entry in allowed
        )

    def check(self, operation: str, url: str) -> None:
        """Raise unless a request may go to `url`."""
        if self.allows(url):
            return
        message = self._note(
            f"stopped an S3 request ({operation}) to {_address_of(url)}, since this run uses the "
            f"local backend at {self.endpoint_url}. The client was given that endpoint, or was "
            "made at import or in an earlier fixture. Make it later, and name no endpoint.",
            url,
        )
        raise StoreError(message)

    def endpoint_for(self, client: str, url: str) -> str:
        """Return the endpoint that a new client gets when it asks for `url`, or raise."""
        if self.allows(url):
            return url
        if not self.redirects:
            self.check(f"a new {client} client", url)
        self._note(
            f"stopped the S3 requests to {_address_of(url)}; the simulator answered them instead.",
            url,
        )
        return self.endpoint_url

    def _note(self, event: str, url: str) -> str:
        """Add a message to the report, unless it is there already, and return it."""
        message = f"{event} To use that server on purpose, set {ALLOW_VARIABLE}={_address_of(url)}"
        with contextlib.suppress(OSError), open(self.report, "a+", encoding="utf-8") as file:
            file.seek(0)
            if message not in file.read().splitlines():
                file.write(f"{message}\n")
        return message

    def take_notes(self) -> list[str]:
        """Return what was stopped since the last call, in whichever process."""
        try:
            with open(self.report, encoding="utf-8") as file:
                os.unlink(self.report)
                return list(dict.fromkeys(file.read().splitlines()))
        except FileNotFoundError:
            return []

    def variables_for_children(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return what must be added to `variables` for a new Python to have this guard."""
        python_path = children.python_path_with(children.SITE_FOLDER, variables.get("PYTHONPATH"))
        return {"PYTHONPATH": python_path, _GUARD_VARIABLE: json.dumps(self)}


def _address_of(url: str) -> str:
    """Return 'host:port', the same for each spelling of one server, or '' if `url` names none."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return ""
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    return f"{host}:{port}"


# This is global, as the environment and the patches are.
_current: Guard | None = None


def current() -> Guard | None:
    return _current


def set_current(guard: Guard | None) -> None:
    global _current
    if guard:
        _install_patches()
    _current = guard


def inherit() -> None:
    """In a new Python, take the guard of the process that started it."""
    if inherited := os.environ.get(_GUARD_VARIABLE):
        set_current(Guard(*json.loads(inherited)))


@functools.cache
def _install_patches() -> None:
    children.keep_in_environment(_variables_for_child)
    boto.before_sending(_check_botocore_request)
    when_imported("http.client", _patch_http)
    when_imported("botocore.session", lambda module: _patch_session(module.Session))
    when_imported("aiobotocore.session", lambda module: _patch_session(module.AioSession))
    when_imported("s3torchconnector._s3client", _patch_connector)
    when_imported("obstore.store", _patch_obstore)
    when_imported("pyarrow.fs", _patch_pyarrow)


def _variables_for_child(variables: Mapping[str, str]) -> Mapping[str, str]:
    """Keep the guard in a child, even if its parent sets PYTHONPATH or a bare environment."""
    if not _current:
        return {}
    # A script that a test starts has a simulator of its own, and so a guard of its own.
    given = variables.get(_GUARD_VARIABLE)
    chosen = Guard(*json.loads(given)) if given else _current
    return (chosen if chosen.redirects else _current).variables_for_children(variables)


def _check_botocore_request(method: str, url: str) -> None:
    # Nearly all requests go to the local backend, and are spared the parsing of their URL.
    if _current and not url.startswith(f"{_current.endpoint_url}/"):
        _current.check(method, url)


def _guarded(function: Callable[..., Any], before: Callable[..., None]) -> Callable[..., Any]:
    """Wrap `function` so that, while a guard is set, `before` sees each call first.

    It gets the guard, the positional arguments, and the keyword arguments, which it may change.
    """

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if _current:
            before(_current, arguments, options)
        return function(*arguments, **options)

    return wrapper


def _patch_http(module: Any) -> None:
    """Catch the Python clients that sign for S3 without botocore, such as MinIO's."""

    def check(guard: Guard, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        connection, _, *values = arguments
        is_signed = any("/s3/aws4_request" in str(value) for value in values)
        if is_signed and not type(connection).__module__.startswith("botocore"):
            guard.check("signed for S3", f"{connection.host}:{connection.port}")

    module.HTTPConnection.putheader = _guarded(module.HTTPConnection.putheader, check)


def _patch_session(session_class: Any) -> None:
    """Give a script's botocore client the local backend instead of the endpoint that it names."""

    def redirect(guard: Guard, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        is_s3 = "s3" in (*arguments[1:2], options.get("service_name"))
        if guard.redirects and is_s3 and options.get("endpoint_url"):
            options["endpoint_url"] = guard.endpoint_for("botocore", options["endpoint_url"])

    session_class.create_client = _guarded(session_class.create_client, redirect)


# The requests of a native client cannot be seen, so it is checked when it is made.


def _patch_connector(module: Any) -> None:
    def check(guard: Guard, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if options.get("endpoint"):
            options["endpoint"] = guard.endpoint_for("s3torchconnector", options["endpoint"])

    def check_use(guard: Guard, arguments: tuple[Any, ...], _: object) -> None:
        endpoint = vars(arguments[0]).get("_endpoint")
        if endpoint:
            guard.check("s3torchconnector", endpoint)

    client = module.S3Client
    client.__init__ = _guarded(client.__init__, check)
    # Each request asks for the native client, so one from before the test is caught too.
    client._client = property(_guarded(client._client.fget, check_use))  # noqa: SLF001


def _patch_obstore(module: Any) -> None:
    def check(guard: Guard, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if options.get("config"):
            options["config"] = dict(options["config"])  # The caller's own stays as it is.
        for settings in (options, options.get("config") or {}):
            for name, value in settings.items():
                if name.lower() in _OBSTORE_ENDPOINTS and value:
                    settings[name] = guard.endpoint_for("obstore", value)
        # The local backend has no TLS, and a caller's own options overrule AWS_ALLOW_HTTP.
        if options.get("client_options"):
            options["client_options"] = {**options["client_options"], "allow_http": True}

    store = module.S3Store
    store.__new__ = staticmethod(_guarded(store.__new__, check))
    from_url = next(vars(kind)["from_url"] for kind in store.__mro__ if "from_url" in vars(kind))
    store.from_url = classmethod(_guarded(from_url, check))


def _patch_pyarrow(module: Any) -> None:
    """Put a subclass in the place of `S3FileSystem`, which is compiled and cannot be patched."""
    original = module.S3FileSystem

    def check(guard: Guard, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if endpoint := options.get("endpoint_override"):
            is_local = guard.endpoint_for("pyarrow", endpoint) == guard.endpoint_url
        else:  # It reads no endpoint from the environment, and would go to AWS.
            is_local = not guard.allows("https://s3.amazonaws.com")
        if is_local:
            options.update(endpoint_override=urlsplit(guard.endpoint_url).netloc, scheme="http")

    class Metaclass(type):
        def __instancecheck__(cls, instance: object) -> bool:
            # The file systems that pyarrow makes itself are still of the original class.
            return type.__instancecheck__(original if cls is subclass else cls, instance)

    members = {"__init__": _guarded(original.__init__, check), "__module__": module.__name__}
    subclass = Metaclass(original.__name__, (original,), members)
    # A test module may have imported the name already. The compiled module keeps its own.
    for name, other in list(sys.modules.items()):
        with contextlib.suppress(AttributeError):
            names = object.__getattribute__(other, "__dict__")  # This wakes no lazy module.
            if names.get(original.__name__) is original and name != original.__module__:
                names[original.__name__] = subclass
