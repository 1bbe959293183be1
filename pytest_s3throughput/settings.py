"""The settings of a run: one row for each option, which serves pytest and the command alike.

Every run of pytest imports this module, so a parser imports what it needs when it is called.
"""

# ruff: noqa: RUF009 (the rows are fields)

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from .results import units
from .results.errors import SettingError

if TYPE_CHECKING:
    from .results.labels import BackendKind
    from .simulator.conditions import Profile

T = TypeVar("T")
Parser = Callable[[Any], Any]

BASE_VARIABLE = "S3THROUGHPUT_BASE"
"""Set for the process of a base revision, to the descriptor of its connection to the candidate."""
SMALLEST_SIZE = 1000
"""A shard or a sample of fewer bytes is taken for a size whose unit was forgotten."""


def list_of(parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    """Return a parser for a list of at least one item. It drops repeated items."""

    def parse_list(value: object) -> tuple[T, ...]:
        items = tuple(dict.fromkeys(map(parse, units.split_list(value))))
        if not items:
            raise SettingError("needs at least one value")
        return items

    return parse_list


def one_of(what: str, *choices: str) -> Callable[[object], str]:
    return functools.partial(units.parse_choice, choices=choices, what=what)


def count_up_to(maximum: int) -> Callable[[object], int]:
    return functools.partial(units.parse_count, maximum=maximum)


def parse_workers(value: object) -> int:
    from .datasets.spec import MAX_WORKERS

    return units.parse_count(value, 0, MAX_WORKERS)


def parse_samples(value: object) -> int:
    from .datasets.spec import MAX_SAMPLES

    return units.parse_count(value, 1, MAX_SAMPLES)


def parse_shard_size(value: object) -> int | None:
    """Return the size in bytes, or None for one object per sample."""
    if str(value).lower() in ("none", "objects"):
        return None
    size = units.parse_size(value)
    if size < SMALLEST_SIZE:
        raise SettingError(f"a shard of {size} bytes is too small; did you mean '{size}MB'?")
    return size


def parse_source(value: object) -> str:
    from .backends.location import is_s3_uri, split_uri
    from .results.redaction import conceal, redact

    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    conceal(text)
    if is_s3_uri(text):
        split_uri(text)  # It raises if the bucket's name is invalid.
    elif not text or "://" in text:
        raise SettingError(redact(f"{value!r} is neither an s3:// prefix nor a folder"))
    return os.path.expanduser(text)


def parse_codes(value: object) -> tuple[str, ...]:
    """Parse `forbid`. The list may be empty, so that a test can lift its module's."""
    from .results.labels import ALL, Code

    known = [ALL, *(code.value for code in Code)]
    items = units.split_list(sorted(value) if isinstance(value, set | frozenset) else value)
    return tuple(units.parse_choice(item, known, "finding") for item in items)


def parse_file(value: object) -> Path:
    path = _path(value)
    if path.is_dir():
        raise SettingError(f"{path} is a folder; name a file")
    return path


def _text(value: object) -> str:
    return str(value).strip()


def _folder(value: object) -> str:
    return os.path.abspath(os.path.expanduser(_text(value)))


def _path(value: object) -> Path:
    return Path(_folder(value))


def _bucket(value: object) -> str:
    from .backends.location import split_uri

    text = _text(value)
    split_uri(text.replace("{client}", "client").replace("{dataset}", "dataset"))
    return text


def _prefix(value: object) -> str:
    text = _text(value).strip("/")
    if any(part in ("", ".", "..") for part in text.split("/")):
        raise SettingError(f"{value!r} is not a prefix; write a path such as perf/s3throughput")
    return text


def _endpoint(value: object) -> str:
    text = _text(value)
    # The message of urllib's error would echo what follows a colon, which may be a password.
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        is_http = parts.scheme in ("http", "https")
        if is_http and parts.hostname and parts.port != 0 and "@" not in text:
            return parts.geturl().rstrip("/")
    raise SettingError("write a URL without credentials, such as http://localhost:9000")


def _backend(value: object) -> BackendKind:
    from .results.labels import BackendKind

    return BackendKind(units.parse_choice(value, ("s3", "simulated", "moto"), "backend"))


def _latency(value: object) -> Profile:
    from .simulator.conditions import parse_profile

    return parse_profile(value)


def _prices(value: object) -> Mapping[str, float]:
    from .backends.location import parse_prices

    return parse_prices(value)


def _revision(value: object) -> str:
    text = _text(value)
    if not text:  # This is what a CI variable gives when it is not set.
        raise SettingError("is empty; name a branch or a commit, such as origin/main")
    return text


def _interpreter(value: object) -> str:
    found = shutil.which(os.path.expanduser(_text(value)))
    if not found:
        raise SettingError(f"{value} is no program; name an interpreter, such as .base/bin/python")
    # A virtual environment's interpreter is a link, which must not be followed.
    return os.path.abspath(found)


def _default_data_dir() -> Path:
    home = os.path.expanduser("~")
    if home == "~":  # The user ID has no home, as in some containers.
        home = "/"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "pytest-s3throughput")


class Given(NamedTuple):
    """A value as the user wrote it, and the flag, variable or ini key that held it."""

    value: object
    origin: str


class Option(NamedTuple):
    flag: str
    help: str
    parse: Parser
    is_list: bool

    @property
    def ini_key(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")

    @property
    def variable(self) -> str | None:
        """The environment variable. It has a prefix, since a stray S3_BUCKET is no consent."""
        return f"PYTEST_{self.ini_key.upper()}" if self.flag.startswith("--s3-") else None

    def argparse_keywords(self) -> dict[str, Any]:
        """Return the keywords that declare the flag, to argparse or to pytest."""
        if self.parse is units.parse_switch:
            return {"help": self.help, "action": "append_const", "const": True}
        return {"help": self.help, "action": "append", "metavar": self.flag.split("-")[-1].upper()}

    def find(self, flag_values: list[Any] | None) -> Given | None:
        """Return what the flag gave, or else the variable. A list's repeated flags add up."""
        if flag_values:
            return Given(",".join(flag_values) if self.is_list else flag_values[-1], self.flag)
        if self.variable and os.environ.get(self.variable):
            return Given(os.environ[self.variable], self.variable)
        return None


def option(
    flag: str,
    help: str,
    parse: Parser = _text,
    *,
    is_list: bool = False,
    default: str | None = None,
    default_factory: Callable[[], object] = lambda: None,
) -> Any:
    """Return the field for an option. Write `default` as a user would; the help shows it."""
    if is_list:
        parse = list_of(parse)
    if default is not None:
        help += f" (default: {default})"
        default_factory = functools.partial(parse, default)
    row = Option(flag, help, parse, is_list)
    return field(default_factory=default_factory, metadata={"option": row})


def switch(flag: str, help: str) -> Any:
    return option(flag, help, units.parse_switch, default_factory=bool)


@dataclass(frozen=True)
class SessionSettings:
    bucket: str | None = option(
        "--s3-bucket", "run throughput tests against this real bucket", _bucket
    )
    prefix: str = option(
        "--s3-prefix",
        "the prefix under which the plugin may write",
        _prefix,
        default="s3throughput",
    )
    region: str | None = option("--s3-region", "the bucket's region (default: discovered)")
    endpoint_url: str | None = option(
        "--s3-endpoint-url", "the endpoint of an S3-compatible store", _endpoint
    )
    profile: str | None = option("--s3-profile", "the AWS profile to use")
    unsigned: bool = switch("--s3-unsigned", "read an s3:// source without credentials")
    requester_pays: bool = switch(
        "--s3-requester-pays", "agree to pay for the requests to a Requester Pays bucket"
    )
    backend: BackendKind | None = option(
        "--s3-backend",
        "s3, simulated or moto (default: s3 with a bucket, else simulated)",
        _backend,
    )
    source: str | None = option(
        "--s3-source", "read this s3:// prefix or folder instead of synthetic images", parse_source
    )
    samples: int | None = option(
        "--s3-samples", "the number of samples in each dataset", parse_samples
    )
    clients: tuple[str, ...] | None = option(
        "--s3-clients", "the clients to run, such as s3torchconnector,fsspec", is_list=True
    )
    workers: tuple[int, ...] | None = option(
        "--s3-workers", "the worker counts to run, such as 0,4,16", parse_workers, is_list=True
    )
    shard_sizes: tuple[int | None, ...] | None = option(
        "--s3-shard-sizes",
        "the shard sizes to run, such as none,64MB",
        parse_shard_size,
        is_list=True,
    )
    latency: Profile = option(
        "--s3-latency",
        "the simulator's latency: standard, express, none, 40ms, or a file from probe",
        _latency,
        default="standard",
    )
    bandwidth: int | None = option(
        "--s3-bandwidth", "the simulator's total bandwidth, such as 100MB/s", units.parse_byte_rate
    )
    simulator_processes: int | None = option(
        "--s3-simulator-processes",
        "the simulator's processes (default: one for every 4 cores)",
        count_up_to(64),
    )
    mount: str | None = option(
        "--s3-mount", "the folder on which the bucket is mounted, for the mount client", _folder
    )
    data_dir: Path = option(
        "--s3-data-dir",
        "where local datasets and packages are kept (default: ~/.cache/pytest-s3throughput)",
        _path,
        default_factory=_default_data_dir,
    )
    cache_dir: str | None = option(
        "--s3-cache-dir", "where disk caches are made (default: the temporary folder)", _folder
    )
    cache_size: int | None = option(
        "--s3-cache-size", "the bound on each disk cache", units.parse_size
    )
    max_transfer: int = option(
        "--s3-max-transfer",
        "the most that a run reads from S3, or one upload writes",
        units.parse_size,
        default="20GB",
    )
    prices: Mapping[str, float] = option(
        "--s3-prices",
        "dollars for 1,000 requests, such as GET=0.0004,PUT=0.005",
        _prices,
        default_factory=dict,
    )
    rounds: int | None = option(
        "--throughput-rounds", "run exactly this many rounds", units.parse_count
    )
    max_rounds: int = option(
        "--throughput-max-rounds",
        "the most rounds that the regression gate may spend",
        count_up_to(1_000_000),
        default="20",
    )
    max_regression: float | None = option(
        "--throughput-max-regression",
        "fail a test that is slower than its baseline by more than this",
        units.parse_share,
    )
    against: str | None = option(
        "--throughput-against",
        "measure this git revision beside the working tree, and gate on it",
        _revision,
    )
    base_python: str | None = option(
        "--throughput-base-python",
        "an interpreter with that revision's packages (default: this one, plus those that differ)",
        _interpreter,
    )
    budget: float | None = option(
        "--throughput-budget",
        "the most time that comparisons may take in all, such as 5min",
        units.parse_duration,
    )
    environment: str | None = option(
        "--throughput-environment", "a name on which baselines match, in place of the hardware"
    )
    headroom: bool = switch(
        "--throughput-headroom",
        "also measure the loader alone, or with no latency and more workers",
    )
    profile_always: bool = switch(
        "--throughput-profile", "profile every loader, and not only to explain a failure"
    )
    allow: tuple[str, ...] = option(
        "--throughput-allow",
        "the verdicts to let pass: any of regressed, inconclusive, incomparable and new",
        one_of("verdict", "regressed", "inconclusive", "incomparable", "new"),
        is_list=True,
        default_factory=tuple,
    )
    strict: bool = switch(
        "--throughput-strict",
        "also fail on missing parts, new tests, and every comparison that is left open",
    )
    scale: str = option(
        "--throughput-scale",
        "the size of the shipped study: quick, laptop or full",
        one_of("scale", "quick", "laptop", "full"),
        default="quick",
    )
    json: Path | None = option("--throughput-json", "write the results to this file", parse_file)
    html: Path | None = option(
        "--throughput-html", "write a self-contained report to this file", parse_file
    )
    markdown: Path | None = option(
        "--throughput-markdown", "write a summary for CI to this file", parse_file
    )
    speedscope: Path | None = option(
        "--throughput-speedscope",
        "write the profiles to this file, which speedscope opens",
        parse_file,
    )

    def __post_init__(self) -> None:
        from .backends.location import is_s3_uri

        if self.has_local_backend and (self.bucket or is_s3_uri(self.source)):
            named = "--s3-bucket" if self.bucket else "an s3:// source"
            raise SettingError(f"--s3-backend={self.backend} contradicts {named}; drop one")
        if self.requester_pays and self.unsigned:
            raise SettingError("--s3-requester-pays needs credentials; drop --s3-unsigned")
        if self.base_python and not self.against:
            raise SettingError("--throughput-base-python needs --throughput-against")

    @classmethod
    def parse(cls, given: Mapping[str, Given]) -> SessionSettings:
        """Return the settings for what the user gave, which is keyed by flag."""
        from .results.redaction import conceal, redact

        parsed = {}
        for row in fields(cls):
            option = row.metadata["option"]
            if option.flag in given:
                value, origin = given[option.flag]
                conceal(str(value))
                try:
                    parsed[row.name] = option.parse(value)
                except SettingError as error:
                    raise SettingError(redact(f"{origin}: {error}")) from None
        return cls(**parsed)

    @property
    def has_local_backend(self) -> bool:
        """Whether --s3-backend names moto or the simulator."""
        return self.backend in ("moto", "simulated")

    def home_of(self, client: str, dataset: str) -> tuple[str, str]:
        """Return the bucket and the prefix to write under.

        The bucket's name may hold `{client}` or `{dataset}`, which give each its own bucket.
        """
        from .backends.location import split_uri

        assert self.bucket
        filled = self.bucket.replace("{client}", client.replace("+", "-"))
        bucket, path = split_uri(filled.replace("{dataset}", dataset.lower()))
        return bucket, f"{path.strip('/')}/{self.prefix.strip('/')}".strip("/")


OPTIONS: dict[str, Option] = {
    row.metadata["option"].flag: row.metadata["option"] for row in fields(SessionSettings)
}
"""The rows above, by flag."""
