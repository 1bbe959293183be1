"""What can be varied about a loader, and where each of those settings is written."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..hooks.sources import Site, SourceFiles, intercept, own_site
from ..meter.loaders import facts_of
from ..results.errors import SettingError
from ..results.units import unknown

Settings = dict[str, Any]
Vary = Mapping[str, Iterable[object] | None] | Iterable[str]

WORKERS = "num_workers"
PREFETCH = "prefetch_factor"
BATCH_SIZE = "batch_size"
_ALIASES = {
    WORKERS: (WORKERS, "workers", "n_workers"),
    PREFETCH: (PREFETCH, "prefetch"),
    BATCH_SIZE: (BATCH_SIZE, "batch", "bs"),
}
USUAL_NAMES = {alias: usual for usual, aliases in _ALIASES.items() for alias in aliases}
"""Gives torch's name for each common name of the three settings that vary by default."""
_STARTS = {WORKERS: 1, PREFETCH: 2, BATCH_SIZE: 32}
"""Modest first values, for a function that requires these arguments."""
_TORCH_DEFAULTS = {
    WORKERS: 0,
    PREFETCH: 2,
    BATCH_SIZE: 1,
    "persistent_workers": False,
    "pin_memory": False,
}
_LINES_SEARCHED = 15
"""This covers a call or a signature that has one argument a line."""


class _DataLoaderCall(NamedTuple):
    """A call of `DataLoader` that the user's function made."""

    number: int
    """How many other DataLoaders the function made before this one."""
    arguments: Settings
    """Only the arguments that are settings, since a dataset must not outlive its trial."""
    site: Site | None


class Knobs:
    """The settings to vary. Each is an argument of the function, or of the DataLoader it returns.

    Attributes:
        current: Their values today.
        space: The values to try for each. Numbers are in rising order.
        is_indexed: Whether a sampler splits the data among the workers.
    """

    def __init__(
        self, function: Callable[..., Any], vary: Vary | None, files: SourceFiles, cores: float
    ) -> None:
        if not callable(function):
            raise SettingError(f"tune takes the function that makes a loader, not {function!r}")
        self._function = function
        self._files = files
        self._parameters = inspect.signature(function).parameters
        self._returned: _DataLoaderCall | None = None
        """The call that made the loader which the function returns, if that is a DataLoader."""

        asked = self._parse(vary)
        required = self._required(asked)
        loader, self._returned = self._call(required, {})
        self.is_indexed = facts_of(loader).items is not None
        self._today = self._defaults() | required

        varied = self._checked(asked) or self._usual_knobs()
        self.current = required | {name: self._today.get(name) for name in varied}
        self.space = {
            name: _ordered([self.current[name], *(values or self._usual_values(name, cores))])
            for name, values in varied.items()
        }

    def name_of(self, name: str) -> str:
        """Return the function's own name for one of the usual three, or else torch's."""
        if name in self._parameters or name not in USUAL_NAMES:
            return name
        usual = USUAL_NAMES[name]
        return next((alias for alias in _ALIASES[usual] if alias in self._parameters), usual)

    def value_of(self, usual: str, settings: Settings) -> Any:
        return (self._today | settings).get(self.name_of(usual))

    # What to vary.

    def _parse(self, vary: Vary | None) -> dict[str, list[Any] | None]:
        if isinstance(vary, Mapping):
            return {self.name_of(name): _listed(name, values) for name, values in vary.items()}
        names = [vary] if isinstance(vary, str) else vary or ()
        return dict.fromkeys(map(self.name_of, names))

    def _required(self, asked: Mapping[str, list[Any] | None]) -> Settings:
        """Return a value for each argument without a default: the first that was asked for."""
        required = {}
        for name, parameter in self._parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic or parameter.default is not parameter.empty:
                continue
            if values := asked.get(name):
                required[name] = values[0]
            elif name in USUAL_NAMES:
                required[name] = _STARTS[USUAL_NAMES[name]]
            else:
                raise SettingError(f"the function needs {name}; name its values, or just one")
        return required

    def _defaults(self) -> Settings:
        """Return the values that the DataLoader and the function have when none is passed."""
        defaults: Settings = {}
        if self._returned:
            given = self._returned.arguments
            for name, default in _TORCH_DEFAULTS.items():
                defaults[name] = default if given.get(name) is None else given[name]
            if given.get("batch_sampler") is not None or given.get(BATCH_SIZE, 1) is None:
                del defaults[BATCH_SIZE]  # The DataLoader does not make the batches.
        for name, parameter in self._parameters.items():
            if parameter.default is None:  # The function works the value out itself.
                defaults[name] = defaults.get(USUAL_NAMES.get(name, ""))
            elif parameter.default is not parameter.empty:
                defaults[name] = parameter.default
        return defaults

    def _checked(self, asked: dict[str, list[Any] | None]) -> dict[str, list[Any] | None]:
        kinds = [parameter.kind for parameter in self._parameters.values()]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in asked:
                if name not in self._today:
                    raise SettingError(f"cannot vary {unknown(name, self._today, 'argument')}")
        return asked

    def _usual_knobs(self) -> dict[str, list[Any] | None]:
        names = [name for name in map(self.name_of, _ALIASES) if name in self._today]
        if not names:
            raise SettingError(
                "found nothing to vary: give the function an argument such as num_workers, "
                "or name its own with their values"
            )
        return dict.fromkeys(names)

    def _usual_values(self, name: str, cores: float) -> list[Any]:
        value = self.current[name]
        if name == self.name_of(WORKERS):
            return worker_counts(max(16, 4 * cores))
        if name == self.name_of(PREFETCH):
            return [2, 4, 8]
        if isinstance(value, bool):
            return [False, True]
        if isinstance(value, int):
            return [max(1, value // 2), 2 * value, 4 * value] if value else [1, 2]
        raise SettingError(f"name the values to try for {name}")

    # Making a loader.

    def _is_of_dataloader(self, name: str) -> bool:
        return bool(self._returned) and name in _TORCH_DEFAULTS and name not in self._parameters

    def make(self, settings: Settings) -> Any:
        changes = {name: settings[name] for name in filter(self._is_of_dataloader, settings)}
        arguments = {name: value for name, value in settings.items() if name not in changes}
        loader, _ = self._call(arguments, changes)
        return loader

    def _call(self, arguments: Settings, changes: Settings) -> tuple[Any, _DataLoaderCall | None]:
        """Call the function, and apply `changes` to the DataLoader that it will return.

        Return the loader and, if it is a DataLoader, the call that made it.
        """
        numbers = itertools.count()
        calls: dict[int, _DataLoaderCall] = {}

        def before_dataloader(loader: object, given: Settings) -> None:
            names = given.keys() & {*_TORCH_DEFAULTS, "batch_sampler"}
            site = own_site(self._files, inspect.currentframe())
            call = _DataLoaderCall(next(numbers), {name: given[name] for name in names}, site)
            calls[id(loader)] = call
            if changes and self._returned and call.number == self._returned.number:
                given.update(changes)
                if not given.get(WORKERS):  # torch refuses these without workers.
                    given.update({PREFETCH: None, "persistent_workers": False})

        with contextlib.ExitStack() as stack:
            if data := sys.modules.get("torch.utils.data"):
                stack.callback(intercept(data.DataLoader, before_dataloader))
            loader = self._function(**arguments)
        return loader, calls.get(id(loader))

    # The lines to change.

    def lines(self, best: Settings) -> list[str]:
        """Return each line to change as it should read, with its place."""
        edits: dict[str, str] = {}
        for name, value in best.items():
            if value != self.current[name]:
                self._add_edit(edits, name, value)
        return [f"{place}: {text}" for place, text in edits.items()]

    def _add_edit(self, edits: dict[str, str], name: str, value: object) -> None:
        """Rewrite the value where it is written. One line may hold several settings."""
        where = self._where_given(name)
        if where is None:
            edits[f"({name})"] = f"pass {name}={value!r}"
            return
        file, first_line = where
        written = re.compile(
            rf"\b{name}\s*(:[^=,()]+)?=\s*"  # The name, and perhaps an annotation.
            r"""(?P<value>[\w.]+|'[^']*'|"[^"]*")(?=\s*[,)#]|$)"""
        )
        for number in range(first_line, first_line + _LINES_SEARCHED):
            place = f"{self._files.name(file)}:{number}"
            text = edits.get(place) or linecache.getline(file, number).strip()
            if match := written.search(text):
                start, end = match.span("value")
                edits[place] = f"{text[:start]}{value!r}{text[end:]}"
                return
        edits[f"{self._files.name(file)}:{first_line} ({name})"] = f"pass {name}={value!r}"

    def _where_given(self, name: str) -> tuple[str, int] | None:
        """Return the file and the first line of the call or the signature with this setting."""
        if self._returned and self._is_of_dataloader(name):
            site = self._returned.site
            return (site.code.co_filename, site.line) if site else None
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(inspect.unwrap(function), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else None


def worker_counts(most: float) -> list[int]:
    return [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= most]


def _listed(name: str, values: object) -> list[Any] | None:
    if values is None:
        return None
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not listed:
        raise SettingError(f"the values to try for {name} are a list, not {values!r}")
    return listed


def _ordered(values: list[Any]) -> list[Any]:
    """Drop repeated values, which need not be hashable, and sort them if all are numbers."""
    distinct = [value for at, value in enumerate(values) if value not in values[:at]]
    if all(isinstance(value, int | float) for value in distinct):
        distinct.sort()
    return distinct
