"""The environment variables that lead unmodified clients to a local backend, and nowhere else."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from ..location import Location

Variables = dict[str, str | None]
"""Values to set, or with None to remove."""

_REMOVED = ("AWS_", "FSSPEC_S3", "RCLONE_S3_", "RCLONE_CONFIG_", "DUCKDB_S3_", "MSC_CONFIG")
ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL")
# Replaced only where set. Removed, they would send their readers to AWS or raise KeyError.
_OTHER_ENDPOINTS = ("S3_ENDPOINT", "AWS_ENDPOINT", "AWS_S3_ENDPOINT", "MLFLOW_S3_ENDPOINT_URL")
_OTHER_KEYS = ("S3_ACCESS_KEY", "S3_ACCESS_KEY_ID", "S3_SECRET_KEY", "S3_SECRET_ACCESS_KEY")
_DUMMY = "testing"


def local_variables(location: Location) -> Variables:
    url = location.endpoint_url or ""
    variables: Variables = {name: None for name in os.environ if name.startswith(_REMOVED)}
    variables |= dict.fromkeys(ENDPOINTS, url)
    for name in os.environ.keys() & _OTHER_ENDPOINTS:  # some readers take a bare host
        variables[name] = url if "://" in os.environ[name] else urlsplit(url).netloc
    variables |= dict.fromkeys(os.environ.keys() & _OTHER_KEYS, _DUMMY)
    if _has_msc_file():
        variables["MSC_CONFIG"] = str(Path(__file__).with_name("empty_msc_config.json"))
    exempt = getproxies_environment().get("no", "")
    bypass = exempt if exempt == "*" else f"{exempt},127.0.0.1".lstrip(",")
    return variables | {
        "AWS_ACCESS_KEY_ID": _DUMMY,
        "AWS_SECRET_ACCESS_KEY": _DUMMY,
        "AWS_REGION": location.region,
        "AWS_DEFAULT_REGION": location.region,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "RCLONE_CONFIG": os.devnull,
        "NO_PROXY": bypass,
        "no_proxy": bypass,
        **_proxy_for_python_only(),
    }


def _has_msc_file() -> bool:
    """Whether the Multi-Storage Client would find a file by itself, once MSC_CONFIG is gone."""
    folders = [
        os.environ.get("XDG_CONFIG_HOME") or "~/.config",
        "~/.config",
        *(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"),
    ]
    stems = ["~/.msc_config", "/etc/msc_config", *(f"{folder}/msc/config" for folder in folders)]
    paths = (stem + suffix for stem in stems for suffix in (".yaml", ".json"))
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)


def proxy_variables(endpoint_url: str | None) -> Variables:
    """What makes the connector honour NO_PROXY for this endpoint, as the other clients do."""
    parts = urlsplit(endpoint_url or "")
    is_exempt = parts.scheme == "http" and proxy_bypass_environment(parts.netloc)
    return _proxy_for_python_only() if is_exempt else {}


def _proxy_for_python_only() -> Variables:
    """The AWS Common Runtime ignores NO_PROXY, but reads two spellings only. Python reads any."""
    proxy = getproxies_environment().get("http")
    return {"http_proxy": None, "HTTP_PROXY": None, "Http_Proxy": proxy}
