"""The options of `run`, `watch` and `compare`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from ..results.errors import SettingError
from ..results.metrics import COLUMNS, TOKENS
from ..results.units import parse_choice, parse_count, parse_duration, unknown

Loader = Iterable[Any] | Callable[[], Iterable[Any]]
Step = Callable[[Any], object]
Key = Callable[[Any], object] | str | int

_LONGEST_UNIT = 24
"""A unit heads a column, which has to fit in a terminal."""


class Options(TypedDict, total=False):
    """The options as users write them. `Meter.run` describes each."""

    name: str
    count: Callable[[Any], int] | int
    key: Key
    unit: str
    amount: Key
    padded: Key
    tokens: Key
    size: Callable[[Any], int]
    batches: int | None
    seconds: float | str | None
    epochs: int
    rounds: int
    expect: int
    drop_last: bool
    resampled: bool
    ordered: bool
    prefetch: int
    cache: Literal["warm"]


@dataclass(frozen=True)
class ReadingOptions:
    """The parsed options, with the step and the test's defaults."""

    step: Step | None = None
    has_step: bool = False
    """Whether batches are consumed by a step, which may be in the user's own loop."""
    may_have_tokens: bool = False
    """Whether to count the tokens of the usual field, if a batch has it and no amount is given."""
    most_seconds: float | None = None
    """If set, an epoch goes on after `seconds` until its rate is steady, for at most this long."""
    is_glimpse: bool = False
    """Whether the epoch is read again from its start, if it is cut short."""
    sees_through_wrapper: bool = False
    """Whether to take the queue of a DataLoader inside a wrapper for all that is read ahead."""
    name: str | None = None
    count: Callable[[Any], int] | int | None = None
    key: Key | None = None
    unit: str | None = None
    amount: Key | None = None
    padded: Key | None = None
    tokens: Key | None = None
    size: Callable[[Any], int] | None = None
    batches: int | None = None
    seconds: float | None = None
    epochs: int = 1
    rounds: int | None = None
    expect: int | None = None
    drop_last: bool = False
    resampled: bool = False
    ordered: bool = False
    prefetch: int | None = None
    cache: str | None = None


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or value.isdigit():
        raise SettingError(f"{value!r} is not a name; write a word such as 'train'")
    return value


def _field(value: object) -> object:
    if not (callable(value) or type(value) in (str, int)):
        raise SettingError(f"{value!r} is neither a field nor a function of the batch")
    return value


def _unit(value: object) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise SettingError(f"{value!r} is not a unit; write a word such as 'audio-seconds'")
    unit = value.strip()
    if len(unit) > _LONGEST_UNIT:
        raise SettingError(f"{unit!r} heads a column, so keep it to {_LONGEST_UNIT} characters")
    if unit.endswith("/s"):
        raise SettingError(f"name what is counted and not its rate: {unit.removesuffix('/s')!r}")
    if unit != TOKENS and f"{unit}/s" in COLUMNS:
        raise SettingError(f"every result has {unit}/s already; count= and size= set those rates")
    return unit


_PARSERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("batches", "epochs", "rounds", "expect"), parse_count),
    "name": _name,
    "unit": _unit,
    **dict.fromkeys(("amount", "padded", "tokens"), _field),
    "count": lambda count: count if callable(count) else parse_count(count),
    "seconds": parse_duration,
    "prefetch": lambda depth: parse_count(depth, 0),
    "cache": lambda state: parse_choice(state, ["warm"], "state of a cache"),
}


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    parsed = {}
    for name, value in given.items():
        if name not in Options.__annotations__:
            raise unknown(name, Options.__annotations__, "argument")
        try:
            if value is not None:
                parsed[name] = _PARSERS.get(name, lambda same: same)(value)
        except SettingError as error:
            raise SettingError(f"{name}=: {error}") from None
    _check_amount(parsed)
    return parsed


def _check_amount(options: Mapping[str, object]) -> None:
    remedy = "a field or a function of the batch that gives how much it holds"
    if "amount" in options and "tokens" in options:
        raise SettingError("a result has one unit, so pass either amount= or tokens=")
    if "unit" in options and "amount" not in options:
        raise SettingError(f"unit={options['unit']!r} needs amount=, {remedy}")
    if "padded" in options and options.keys().isdisjoint({"amount", "tokens"}):
        raise SettingError(f"padded= needs amount=, {remedy} without its padding")


def is_factory(loader: object) -> bool:
    return callable(loader) and not hasattr(type(loader), "__iter__")


def is_one_shot(loader: object) -> bool:
    return hasattr(loader, "__next__")


class _MadeOnce:
    """Stands in for a function that makes a loader, and keeps that loader from epoch to epoch."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        self._make = make
        self._loader: Iterable[Any] | None = None

    def __call__(self) -> Iterable[Any]:
        if self._loader is not None:
            return self._loader
        loader = self._make()
        if not is_one_shot(loader):  # An iterator gives one epoch, so each needs a new one.
            self._loader = loader
        return loader


def made_once(loader: Loader) -> Loader:
    """Return the same loader, such that its persistent workers and caches outlive an epoch."""
    return _MadeOnce(loader) if callable(loader) and is_factory(loader) else loader
