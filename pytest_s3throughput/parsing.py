"""From what people type to `SessionSettings`. Shared by pytest's options and the command's."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from .backends.location import is_s3_uri, parse_prices, split_uri
from .datasets.spec import MAX_SAMPLES
from .options import MAX_SIMULATOR_PROCESSES
from .results import units
from .results.errors import SettingError
from .results.labels import BackendKind
from .results.redaction import conceal, redact
from .settings import SessionSettings
from .simulator.conditions import parse_profile

T = TypeVar("T")
MAX_WORKERS = 1024
MAX_RANKS = 64
SCALES = ("quick", "laptop", "full")


def list_of(parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    def parse_list(value: object) -> tuple[T, ...]:
        if items := tuple(dict.fromkeys(map(parse, units.split_list(value)))):
            return items
        raise SettingError("needs at least one value")

    return parse_list


def one_of(what: str, *choices: str) -> Callable[[object], str]:
    return lambda value: units.parse_choice(value, choices, what)


def parse_workers(value: object) -> int:
    return units.parse_count(value, 0, MAX_WORKERS)


def parse_samples(value: object) -> int:
    return units.parse_count(value, 1, MAX_SAMPLES)


def parse_shard_size(value: object) -> int | None:
    if value is None or str(value).lower() in ("none", "objects"):
        return None
    if (size := units.parse_size(value)) < 1000:
        raise SettingError(f"a shard of {size} bytes is too small; did you mean '{size}MB'?")
    return size


def parse_source(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    conceal(text)
    if not text or ("://" in text and not is_s3_uri(text)):
        raise SettingError(redact(f"{value!r} is neither an s3:// prefix nor a folder"))
    if is_s3_uri(text):
        split_uri(text)
    return os.path.expanduser(text)


def _bucket(value: object) -> str:
    text = str(value).strip()
    split_uri(text.replace("{client}", "client").replace("{dataset}", "dataset"))
    return text


def _prefix(value: object) -> str:
    text = str(value).strip().strip("/")
    if not text or "://" in text or {".", "..", ""} & set(text.split("/")):
        raise SettingError(f"{value!r} is not a prefix; write a path such as perf/s3throughput")
    return text


def _endpoint(value: object) -> str:
    text = str(value).strip()
    with contextlib.suppress(ValueError):  # whose message echoes what follows a colon
        parts = urlsplit(text)
        is_http = parts.scheme in ("http", "https")
        if is_http and parts.hostname and parts.port != 0 and "@" not in text:
            return parts.geturl().rstrip("/")
    raise SettingError("write a URL without credentials, such as http://localhost:9000")


def _text(value: object) -> str:
    return str(value).strip()


def _folder(value: object) -> str:
    return os.path.abspath(os.path.expanduser(_text(value)))


def _revision(value: object) -> str:
    if not (text := _text(value)):  # as from a CI variable that is not set
        raise SettingError("is empty; name a branch or a commit, such as origin/main")
    return text


def _interpreter(value: object) -> str:
    """Links are not followed, since a virtual environment's interpreter is one."""
    if not (found := shutil.which(os.path.expanduser(_text(value)))):
        raise SettingError(f"{value} is no program; name an interpreter, such as .base/bin/python")
    return os.path.abspath(found)


def parse_file(value: object) -> Path:
    path = Path(_folder(value))
    if path.is_dir():
        raise SettingError(f"{path} is a folder; name a file")
    return path


_PARSERS: dict[str, Callable[[object], Any]] = {
    "bucket": _bucket,
    "prefix": _prefix,
    "endpoint_url": _endpoint,
    "unsigned": units.parse_switch,
    "requester_pays": units.parse_switch,
    "backend": lambda value: BackendKind(one_of("backend", "s3", "simulated", "moto")(value)),
    "source": parse_source,
    "samples": parse_samples,
    "clients": list_of(str),
    "workers": list_of(parse_workers),
    "shard_sizes": list_of(parse_shard_size),
    "latency": parse_profile,
    "bandwidth": units.parse_byte_rate,
    "simulator_processes": lambda value: units.parse_count(value, 1, MAX_SIMULATOR_PROCESSES),
    "mount": _folder,
    "data_dir": lambda value: Path(_folder(value)),
    "cache_dir": _folder,
    "cache_size": units.parse_size,
    "max_transfer": units.parse_size,
    "prices": parse_prices,
    "rounds": units.parse_count,
    "max_rounds": lambda value: units.parse_count(value, 1, 1_000_000),
    "max_regression": units.parse_share,
    "against": _revision,
    "base_python": _interpreter,
    "budget": units.parse_duration,
    "headroom": units.parse_switch,
    "profile_always": units.parse_switch,
    "strict": units.parse_switch,
    "scale": one_of("scale", *SCALES),
    "json": parse_file,
    "html": parse_file,
    "markdown": parse_file,
    "speedscope": parse_file,
}


def parse_settings(given: Mapping[str, tuple[object, str]]) -> SessionSettings:
    """`given` holds, by flag, each value and where it came from."""
    parsed = {}
    for flag, (value, origin) in given.items():
        name = flag.removeprefix("--s3-").removeprefix("--throughput-").replace("-", "_")
        name = "profile_always" if flag == "--throughput-profile" else name  # unlike --s3-profile
        conceal(str(value))
        try:
            parsed[name] = _PARSERS.get(name, _text)(value)
        except SettingError as error:
            raise SettingError(redact(f"{origin}: {error}")) from None
    return SessionSettings(**parsed)
