"""Makes imports find the base's modules in place of the candidate's.

The work is done below sys.meta_path, since pytest's hook goes first there and asks PathFinder.
sys.path stays as it is, so that a project's metadata is still found.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import zipimport
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec

from .copies import survey
from .places import PINNED, Places, within

TYPE_CHECKING = False  # typing takes long to import
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_from_file = importlib.util.spec_from_file_location


def install(places: Places) -> None:
    def hook(entry: str) -> Any:
        if entry in sys.path or ("" in sys.path and entry == os.getcwd()):
            survey(places, entry)
        real = places.real(entry)
        holds_copies = any(within(copy, real) and copy != real for copy in places.copies)
        ours = places.counterpart(entry)
        if ours and os.path.isfile(ours):
            return zipimport.zipimporter(ours)
        if ours and (os.path.exists(entry) or os.path.exists(ours)):
            return _Finder(entry if holds_copies and real != places.tree else ours, places)
        if os.path.isdir(entry):
            return _Finder(entry, places)
        raise ImportError("not a folder", path=entry)

    def from_file(name: str, location: Any = None, **options: Any) -> ModuleSpec | None:
        ours = location and not options.get("loader") and places.counterpart(os.fsdecode(location))
        if ours and not os.path.exists(ours):
            raise ModuleNotFoundError(f"the base revision has no {location}", name=name)
        return _from_file(name, ours or location, **options)

    for entry in list(sys.path):
        survey(places, entry)
    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()
    standard = machinery.BuiltinImporter, machinery.FrozenImporter, machinery.PathFinder
    for finder in sys.meta_path:
        if finder not in standard and hasattr(finder, "find_spec"):
            _wrap(finder, places)
    importlib.util.spec_from_file_location = from_file  # type: ignore[assignment]


def _wrap(finder: Any, places: Places) -> None:
    """An editable install's finder, which knows the candidate's files by heart."""
    original = finder.find_spec

    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == PINNED:
            return None
        return _relocated(original(name, path, target), places)

    finder.find_spec = find_spec


class _Finder(FileFinder):
    def __init__(self, path: str, places: Places) -> None:
        super().__init__(path, *_LOADERS)
        self._places = places
        self._real = places.real(path)

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        places = self._places
        if fullname == PINNED:
            return _from_file(fullname, f"{places.pinned}/__init__.py")
        stem = f"{self._real}/{fullname.rpartition('.')[2]}"
        if source := places.copies.get(stem) or places.copies.get(f"{stem}.py"):
            return _at(fullname, os.path.normpath(f"{places.base}/{source}"))
        spec = super().find_spec(fullname, target)
        if spec and not spec.loader and _only_lent(stem, places):
            return None
        return _relocated(spec, places)


def _relocated(spec: ModuleSpec | None, places: Places) -> ModuleSpec | None:
    ours = spec and spec.has_location and spec.origin and places.counterpart(spec.origin)
    if not spec or not ours:
        return spec
    is_package = os.path.basename(ours).startswith("__init__.")
    return _at(spec.name, os.path.dirname(ours) if is_package else ours)


def _at(name: str, path: str) -> ModuleSpec | None:
    """The package or module at `path`. It may have been the other of the two in the base."""
    folder, stem = os.path.dirname(path), os.path.basename(path)
    stem = stem if os.path.isdir(path) else stem.partition(".")[0]
    if os.path.isfile(f"{folder}/{stem}/__init__.py"):
        return _from_file(name, f"{folder}/{stem}/__init__.py")
    found = FileFinder(folder, *_LOADERS).find_spec(stem)
    if found and found.origin:
        return _from_file(name, found.origin)
    if not found or not _holds_code(f"{folder}/{stem}"):
        return None
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [f"{folder}/{stem}"]
    return spec


def _only_lent(folder: str, places: Places) -> bool:
    """Whether the base has this package of the candidate only as a place for links to data."""
    if not within(folder, places.base) or os.path.islink(folder):
        return False
    theirs = places.tree + folder[len(places.base) :]
    return os.path.exists(f"{theirs}/__init__.py") and not _holds_code(folder)


def _holds_code(folder: str) -> bool:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return any(path.endswith(".py") and not os.path.islink(path) for path in paths)
