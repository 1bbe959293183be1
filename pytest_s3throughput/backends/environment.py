"""Points this process, and the workers that it starts, at a backend for the length of a test."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from ..hooks import children, guard
from ..results.errors import StoreError
from ..results.redaction import remember_secret_variables
from .location import Location

Variables = dict[str, str | None]
"""Environment variables to set, or with None to remove."""

ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL")
_REMOVED = ("AWS_", "FSSPEC_S3", "RCLONE_S3_", "RCLONE_CONFIG_", "DUCKDB_S3_", "MSC_CONFIG")
# These are replaced where they are set. Without them, their readers would go to AWS or fail.
_OTHER_ENDPOINTS = ("S3_ENDPOINT", "AWS_ENDPOINT", "AWS_S3_ENDPOINT", "MLFLOW_S3_ENDPOINT_URL")
_OTHER_KEYS = ("S3_ACCESS_KEY", "S3_ACCESS_KEY_ID", "S3_SECRET_KEY", "S3_SECRET_ACCESS_KEY")
_DUMMY_KEY = "testing"
_FSSPEC_PROTOCOLS = ("s3", "s3a")
_FSSPEC_ACCESS_OPTIONS = frozenset(
    "endpoint_url key secret token username password profile session "
    "aws_access_key_id aws_secret_access_key aws_session_token".split()
)


def local_variables(location: Location) -> Variables:
    """Return the variables that lead unmodified clients to a local backend, and nowhere else."""
    url = location.endpoint_url or ""
    variables: Variables = {name: None for name in os.environ if name.startswith(_REMOVED)}
    variables |= dict.fromkeys(ENDPOINTS, url)
    for name in os.environ.keys() & _OTHER_ENDPOINTS:  # Some of their readers take a bare host.
        variables[name] = url if "://" in os.environ[name] else urlsplit(url).netloc
    variables |= dict.fromkeys(os.environ.keys() & _OTHER_KEYS, _DUMMY_KEY)
    if _has_default_msc_config():
        variables["MSC_CONFIG"] = str(Path(__file__).with_name("empty_msc_config.json"))
    no_proxy = getproxies_environment().get("no", "")
    if no_proxy != "*":
        no_proxy = f"{no_proxy},127.0.0.1".lstrip(",")
    return variables | {
        "AWS_ACCESS_KEY_ID": _DUMMY_KEY,
        "AWS_SECRET_ACCESS_KEY": _DUMMY_KEY,
        "AWS_REGION": location.region,
        "AWS_DEFAULT_REGION": location.region,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "RCLONE_CONFIG": os.devnull,
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
        **_proxy_for_python_only(),
    }


def _has_default_msc_config() -> bool:
    """Return whether the Multi-Storage Client would find a file once MSC_CONFIG is gone."""
    folders = [
        os.environ.get("XDG_CONFIG_HOME") or "~/.config",
        "~/.config",
        *(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"),
    ]
    stems = ["~/.msc_config", "/etc/msc_config", *(f"{folder}/msc/config" for folder in folders)]
    paths = (stem + suffix for stem in stems for suffix in (".yaml", ".json"))
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)


def proxy_variables(endpoint_url: str | None) -> Variables:
    """Return what makes the connector honour NO_PROXY for this endpoint, as other clients do."""
    parts = urlsplit(endpoint_url or "")
    is_exempt = parts.scheme == "http" and proxy_bypass_environment(parts.netloc)
    return _proxy_for_python_only() if is_exempt else {}


def _proxy_for_python_only() -> Variables:
    """Hide the HTTP proxy from the AWS Common Runtime, which ignores NO_PROXY.

    That reads two spellings of the variable, and Python reads any.
    """
    proxy = getproxies_environment().get("http")
    return {"http_proxy": None, "HTTP_PROXY": None, "Http_Proxy": proxy}


def set_variables(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def applied(variables: Variables) -> Iterator[None]:
    """Set these variables for a while, in this process and in the workers that it starts."""
    remember_secret_variables()  # Code that read one earlier may still quote it.
    before = {name: os.environ.get(name) for name in variables}
    # This outlasts the test, since a fork server that began in it would go on with its variables.
    children.send_to_workers(_pack_environment)
    set_variables(variables)
    _forget_clients()
    try:
        yield
    finally:
        set_variables(before)
        _forget_clients()


def _forget_clients() -> None:
    """Make boto3 and s3fs drop the endpoint and the credentials that they first saw."""
    if boto3 := sys.modules.get("boto3"):
        boto3.DEFAULT_SESSION = None  # type: ignore[attr-defined]
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()


@contextlib.contextmanager
def confined(active: guard.Guard, variables: Variables) -> Iterator[None]:
    """Do as `applied`, and keep the clients that variables do not reach from any other store."""
    from fsspec.config import conf  # It loads only once, so it must see the user's own variables.

    configured = {name: conf[name] for name in _FSSPEC_PROTOCOLS if name in conf}
    harmless = _without_access(configured)
    if harmless != configured:  # A new process would read the same files.
        variables = variables | {"FSSPEC_CONFIG_DIR": os.devnull}
    outer = guard.current()
    conf.update(harmless)
    guard.set_current(active)
    try:
        with applied({**variables, **active.variables_for_children(os.environ)}), refusals_raised():
            yield
    finally:
        guard.set_current(outer)
        conf.update(configured)


@contextlib.contextmanager
def refusals_raised() -> Iterator[None]:
    """Raise for a request that the guard stopped, whatever the user's code made of the error."""
    try:
        yield
    finally:
        active = guard.current()
        refusals = active.take_notes() if active else []
        if refusals and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            raise StoreError(refusals[0]) from None


def _without_access(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return fsspec's options without the endpoint and the credentials, but with the tuning."""
    return {
        name: _without_access(value) if isinstance(value, dict) else value
        for name, value in options.items()
        if name not in _FSSPEC_ACCESS_OPTIONS
    }


def _pack_environment() -> Callable[[], None]:
    return functools.partial(_inherit_environment, dict(os.environ), guard.current())


def _inherit_environment(variables: dict[str, str], active: guard.Guard | None) -> None:
    """In a new worker, set up what a forked one would have inherited."""
    set_variables({name: None for name in os.environ if name not in variables} | variables)
    _forget_clients()
    guard.set_current(active)
    config = sys.modules.get("fsspec.config")
    if not config:
        return
    # The fork server has loaded fsspec's configuration, perhaps during another test.
    reloaded: dict[str, Any] = {}
    config.set_conf_files(variables.get("FSSPEC_CONFIG_DIR", config.default_conf_dir), reloaded)
    config.set_conf_env(reloaded)
    for name in _FSSPEC_PROTOCOLS:
        config.conf.pop(name, None)
        if active and name in reloaded:
            reloaded[name] = _without_access(reloaded[name])
    config.conf.update(reloaded)
