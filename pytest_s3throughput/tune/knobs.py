"""What can be varied about a user's loader, and where each of those is written."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..hooks import sources as construction
from ..hooks.sources import SourceFiles
from ..meter.loaders import facts_of
from ..results.errors import SettingError
from ..results.units import unknown

Settings = dict[str, Any]
Vary = Mapping[str, Iterable[object] | None] | Iterable[str]
WORKERS, PREFETCH, BATCH_SIZE = "num_workers", "prefetch_factor", "batch_size"
_ALIASES = {
    WORKERS: (WORKERS, "workers", "n_workers"),
    PREFETCH: (PREFETCH, "prefetch"),
    BATCH_SIZE: (BATCH_SIZE, "batch", "bs"),
}
USUAL_NAMES = {name for names in _ALIASES.values() for name in names}
_OF_TORCH = {
    WORKERS: 0,
    PREFETCH: 2,
    BATCH_SIZE: 1,
    "persistent_workers": False,
    "pin_memory": False,
}
_LINES_SEARCHED = 15


class Knobs:
    """Each is an argument of the function, or else of the DataLoader that it returns."""

    def __init__(
        self, function: Callable[..., Any], vary: Vary | None, files: SourceFiles, cores: float
    ) -> None:
        if not callable(function):
            raise SettingError(f"tune takes the function that makes a loader, not {function!r}")
        self._function, self._files = function, files
        self._parameters = inspect.signature(function).parameters
        self._made: list[tuple[int, Settings, construction.Site | None]] = []
        self._returned: int | None = None
        """Which of the DataLoaders that the function makes."""
        named = [vary] if isinstance(vary, str) else vary or ()
        asked: dict[str, list[Any] | None] = dict.fromkeys(map(self.name_of, named))
        if isinstance(vary, Mapping):
            asked = {self.name_of(name): _listed(name, values) for name, values in vary.items()}
        self.current = self._required(asked, cores)
        loader = self.make(self.current)
        self._returned = next((n for n, it in enumerate(self._made) if it[0] == id(loader)), None)
        self.is_indexed = facts_of(loader).items is not None
        known = self._known()
        usual = {self.name_of(name): None for name in _ALIASES if self.name_of(name) in known}
        for name in asked.keys() - known.keys() if not self._takes_any else ():
            raise SettingError(f"cannot vary {unknown(name, known, 'argument')}")
        if not (asked or usual):
            raise SettingError(
                "found nothing to vary: give the function an argument such as num_workers, "
                "or name its own with their values"
            )
        self.current |= {name: known.get(name) for name in asked or usual}
        self.space = {
            name: _ordered([self.current[name], *(values or self._usual(name, cores))])
            for name, values in (asked or usual).items()
        }

    @property
    def _takes_any(self) -> bool:
        return any(one.kind is one.VAR_KEYWORD for one in self._parameters.values())

    def name_of(self, name: str) -> str:
        """The function's own word for one of the usual three, or else torch's."""
        for usual, words in _ALIASES.items():
            if name in words:
                return next((one for one in (name, *words) if one in self._parameters), usual)
        return name

    def value_of(self, usual: str, settings: Settings) -> Any:
        return (self._known() | settings).get(self.name_of(usual))

    def _required(self, asked: Mapping[str, list[Any] | None], cores: float) -> Settings:
        """An argument without a default starts at its first value."""
        found = {}
        for name, one in self._parameters.items():
            if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                starts = {self.name_of(WORKERS): [1], self.name_of(PREFETCH): [2]}
                starts[self.name_of(BATCH_SIZE)] = [32]
                if not (values := asked.get(name) or starts.get(name)):
                    raise SettingError(f"the function needs {name}; name its values, or just one")
                found[name] = values[0]
        return found

    def _known(self) -> Settings:
        """Today's values."""
        found: Settings = {}
        if self._returned is not None:
            given = self._first_arguments
            found = {k: v if given.get(k) is None else given[k] for k, v in _OF_TORCH.items()}
            if given.get("batch_sampler") is not None or given.get(BATCH_SIZE, 1) is None:
                del found[BATCH_SIZE]
        for name, one in self._parameters.items():
            if one.default is not one.empty:
                usual = next((u for u, words in _ALIASES.items() if name in words), None)
                found[name] = found.get(usual or "") if one.default is None else one.default
        return found | self.current

    @functools.cached_property
    def _first_arguments(self) -> Settings:
        return self._made[self._returned or 0][1]

    def _usual(self, name: str, cores: float) -> list[Any]:
        now = self.current[name]
        if name == self.name_of(WORKERS):
            return [2**n for n in range(8) if 2**n <= max(16, 4 * cores)]
        if name == self.name_of(PREFETCH):
            return [2, 4, 8]
        if isinstance(now, bool):
            return [False, True]
        if isinstance(now, int):
            return [max(1, now // 2), 2 * now or 1, 4 * now or 2]
        raise SettingError(f"name the values to try for {name}")

    def make(self, settings: Settings) -> Any:
        is_own = {k: k in self._parameters or k not in _OF_TORCH for k in settings}
        if self._returned is None:
            is_own = dict.fromkeys(settings, True)
        changes = {name: value for name, value in settings.items() if not is_own[name]}
        self._made = made = []

        def before(loader: object, arguments: Settings) -> None:
            site = construction.own_site(self._files, inspect.currentframe())
            made.append((id(loader), {k: arguments.get(k) for k in _shown(arguments)}, site))
            if len(made) - 1 == self._returned and changes:
                arguments |= changes
                if not arguments.get(WORKERS):  # torch refuses these without workers
                    arguments |= {PREFETCH: None, "persistent_workers": False}

        with contextlib.ExitStack() as stack:
            if data := sys.modules.get("torch.utils.data"):
                stack.callback(construction.intercept(data.DataLoader, before))
            return self._function(**{k: value for k, value in settings.items() if is_own[k]})

    def lines(self, best: Settings) -> list[str]:
        """Each line to change, with its place."""
        edits: dict[str, str] = {}
        for name in (name for name in best if best[name] != self.current[name]):
            file, first = self._site_of(name)
            written = re.compile(
                rf"(\b{name}\s*(:[^=,()]+)?=\s*)([\w.]+|'[^']*'|\"[^\"]*\")(?=\s*[,)#]|$)"
            )
            for number in range(first, first + _LINES_SEARCHED) if file else ():
                place = f"{self._files.name(file)}:{number}"
                text = edits.get(place) or linecache.getline(file, number).strip()
                if found := written.search(text):
                    edits[place] = f"{text[: found.start(3)]}{best[name]!r}{text[found.end(3) :]}"
                    break
            else:
                place = f"{self._files.name(file)}:{first} " if file else ""
                edits[f"{place}({name})".lstrip()] = f"pass {name}={best[name]!r}"
        return [f"{place}: {text}" for place, text in edits.items()]

    def _site_of(self, name: str) -> tuple[str, int]:
        if name not in self._parameters and name in _OF_TORCH and self._returned is not None:
            site = self._made[self._returned][2] if self._returned < len(self._made) else None
            return (site.code.co_filename, site.line) if site else ("", 0)
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(inspect.unwrap(function), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def _shown(arguments: Settings) -> list[str]:
    """Not the dataset, which would then outlive its trial."""
    return [name for name in (*_OF_TORCH, "batch_sampler") if name in arguments]


def _listed(name: str, values: object) -> list[Any] | None:
    if values is None:
        return None
    if isinstance(values, str) or not isinstance(values, Iterable) or not (found := list(values)):
        raise SettingError(f"the values to try for {name} are a list, not {values!r}")
    return found


def _ordered(values: list[Any]) -> list[Any]:
    distinct = [value for at, value in enumerate(values) if value not in values[:at]]
    return sorted(distinct) if all(isinstance(one, int | float) for one in distinct) else distinct
