"""Notes each of the candidate's modules that runs all the same, in a file for all processes."""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source

from .places import Places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


def loaded() -> list[tuple[str, str]]:
    """Each module's name and file, read so that a lazy module is not woken."""
    found = []
    for name, module in sys.modules.copy().items():
        try:
            path = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(path, str):
            found.append((name, path))
    return found


class Watch:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._file = f"{places.site}/strays"
        self._seen: set[str] = set()

    def install(self, never_writes: bool) -> None:
        """Watches as modules load, since a worker may end without notice."""
        places, original = self._places, SourceFileLoader.get_code
        prefix = sys.pycache_prefix

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            path = os.fsdecode(loader.path)
            self.check(fullname, path)
            # Bytecode is kept as on the candidate's side, but never in the working tree.
            is_users = not prefix and places.is_users(places.real(os.path.dirname(path)))
            goes_aside = is_users and not os.path.exists(cache_from_source(path))
            if goes_aside:
                sys.pycache_prefix = f"{places.site}/bytecode"
            sys.dont_write_bytecode = never_writes or (is_users and not goes_aside)
            try:
                return original(loader, fullname)
            finally:
                sys.dont_write_bytecode = True  # for pytest, which writes its own
                if goes_aside:
                    sys.pycache_prefix = prefix

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
        self.scan()

    def check(self, name: str, path: str) -> None:
        if path not in self._seen:
            self._seen.add(path)
            if self._places.counterpart(path):
                with open(self._file, "ab") as file:
                    file.write(os.fsencode(f"{name} was imported from {path}\0"))

    def scan(self) -> None:
        """Finds what other loaders brought in."""
        for name, path in loaded():
            if path not in self._seen and os.path.isfile(path):
                self.check(name, path)

    def strays(self) -> list[str]:
        self.scan()
        try:
            with open(self._file, "rb") as file:
                return list(dict.fromkeys(os.fsdecode(file.read()).split("\0")[:-1]))
        except FileNotFoundError:
            return []
