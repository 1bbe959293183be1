"""Finds the copies of the working tree's packages that an installer has made.

`pip install .` records the project's folder in direct_url.json, and the files that it copied in
RECORD. A package that came by way of a wheel, as under tox, has no such record. It is a copy if the
tree has a package of its name, and the two share a file byte for byte.

Each of the base's processes loads this module, so it imports little.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict

from ..runtime.roles import PACKAGE


class Sources:
    """The working tree's Python files, named relative to it."""

    def __init__(self, tree: str, names: list[str]) -> None:
        self.tree = tree
        self._names = set(names)
        self._parts = {part for name in names for part in name.split("/")}
        self._by_basename: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_basename[os.path.basename(name)].append(name)

    def copies_in(self, folder: str) -> dict[str, str]:
        """Return the source of each package and module in this entry of sys.path that is a copy."""
        projects = self._installed_from_tree(folder)
        copies = {}
        pending = [name for name in _listing(folder) if name != PACKAGE]
        while pending:
            name = pending.pop()
            path = os.path.join(folder, name)
            if name not in projects and os.path.basename(name) not in self._parts:
                continue
            if _is_importable(path):
                if source := self._source_of(path, projects.get(name)):
                    copies[path] = source
            elif not os.path.islink(path):  # Other projects may share a namespace package.
                pending += [f"{name}/{inner}" for inner in _listing(path)]
        return copies

    def _installed_from_tree(self, folder: str) -> dict[str, str]:
        """Return the project's folder for each file and folder that was installed from the tree."""
        # Only the first of the base's processes gets here, so the others are spared this import.
        from ..runtime.installs import local_installs

        installed = {}
        if os.path.basename(folder).startswith("__editable__.") and within(folder, self.tree):
            # This is setuptools' tree of links, which has no record of its own.
            installed = {tail[1:]: self.tree for tail in _tails(folder)}
        for project, names in local_installs(folder):
            if within(project, self.tree):
                installed.update(dict.fromkeys(names, project))
        return {
            name.rsplit("/", depth)[0]: project
            for name, project in installed.items()
            for depth in range(name.count("/") + 1)
            if name.endswith(".py")
        }

    def _source_of(self, copy: str, project: str | None) -> str | None:
        """Return the package or module of the tree that `copy` was made from, if any."""
        # For each place in the tree that has some of the copy's files: whether each is identical.
        places: defaultdict[str, list[bool]] = defaultdict(list)
        for tail in _tails(copy):
            for name in self._by_basename.get(os.path.basename(copy + tail), []):
                place = f"./{name}".removesuffix(tail)
                if f"/{name}".endswith(tail) and self._may_be_source(place, copy, project):
                    places[place].append(self._is_identical(copy + tail, name))
        namesakes = [place for place in places if _have_one_name(place, copy)]
        # A build may rename a package, and a project may have tests/shop beside src/shop.
        source = max(
            namesakes or places,
            key=lambda place: (sum(places[place]), len(places[place]), -len(place)),
            default=None,
        )
        if source is None:
            return None
        is_itself = copy == os.path.realpath(copy) == os.path.normpath(f"{self.tree}/{source}")
        is_recorded = project is not None and source in namesakes
        return source if not is_itself and (is_recorded or any(places[source])) else None

    def _may_be_source(self, place: str, copy: str, project: str | None) -> bool:
        if project:
            return within(os.path.normpath(f"{self.tree}/{place}"), project)
        is_vendored = os.path.normpath(f"{place}/../__init__.py") in self._names
        return _have_one_name(place, copy) and not is_vendored

    def _is_identical(self, path: str, name: str) -> bool:
        content = read(path)
        return bool(content.strip()) and content == read(os.path.join(self.tree, name))

    def lend_built_files(self, copies: dict[str, str], base: str) -> None:
        """Link into the base's packages the files that only the build has made."""
        for copy, source in copies.items():
            package = os.path.normpath(f"{base}/{source}")
            if not os.path.isdir(package):
                continue
            for tail in _tails(copy):
                leads_out = not within(os.path.realpath(package + tail), base)
                if leads_out or os.path.lexists(f"{self.tree}/{source}{tail}"):
                    continue
                # A build may take a file from elsewhere in the tree.
                target = copy + tail
                for name in self._by_basename.get(os.path.basename(target), []):
                    if self._is_identical(target, name):
                        target = f"{base}/{name}"
                        break
                with contextlib.suppress(OSError):  # The base has its own.
                    os.makedirs(os.path.dirname(package + tail), exist_ok=True)
                    os.symlink(target, package + tail)

    def only_in_base(self, copies: dict[str, str], base: str) -> dict[str, str]:
        """Return where the packages that only the base has would have been installed."""
        found = {}
        for copy, source in copies.items():
            parent = os.path.dirname(source)
            for name in _listing(f"{base}/{parent}") if parent else ():
                place = f"{os.path.dirname(copy)}/{name}"
                is_taken = os.path.lexists(place) or os.path.lexists(f"{self.tree}/{parent}/{name}")
                if _is_importable(f"{base}/{parent}/{name}") and not is_taken:
                    found[place] = f"{parent}/{name}"
        return found


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def read(path: str) -> bytes:
    """Return the file's content, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _have_one_name(path: str, other: str) -> bool:
    return os.path.basename(path) == os.path.basename(other)


def _is_importable(path: str) -> bool:
    return path.endswith(".py") or os.path.exists(f"{path}/__init__.py")


def _tails(path: str) -> list[str]:
    """Return what to append to `path` to name each of its files."""
    if not os.path.isdir(path):
        return [""]
    found = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found += [f"{folder[len(path) :]}/{name}" for name in names]
    return found


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
