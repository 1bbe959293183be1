"""Finds installed copies of the working tree's packages, as `pip install .` leaves them."""

from __future__ import annotations

import contextlib
import marshal
import os
from collections import Counter
from collections.abc import Iterator

from .places import PINNED, Places, within


def survey(places: Places, entry: str) -> None:
    """Learns of the copies in an entry of sys.path. The first process to look tells the rest."""
    folder = os.path.realpath(entry)
    skipped = places.site, os.path.dirname(os.path.realpath(os.__file__ or ""))
    if folder in places.surveyed or folder in skipped or within(folder, places.base):
        return
    places.surveyed.add(folder)
    if not os.path.isdir(folder):
        return
    status = os.stat(folder)
    note = f"{places.site}/copies-{status.st_dev}-{status.st_ino}-{status.st_mtime_ns}"
    if not os.path.exists(note):
        sources = Sources(places.tree, marshal.loads(read(f"{places.site}/sources")))
        found = complete(sources.copies_in(folder), sources, places.base)
        with open(f"{note}.{os.getpid()}", "wb") as file:
            marshal.dump(found, file, 4)
        os.replace(file.name, note)
    places.copies.update(marshal.loads(read(note)))


class Sources:
    """The working tree's Python files, named relative to it."""

    def __init__(self, tree: str, names: list[str]) -> None:
        self.tree = tree
        self._all = set(names)
        self._parts = {part for name in names for part in name.split("/")}
        self._by_name: dict[str, list[str]] = {}
        for name in names:
            self._by_name.setdefault(os.path.basename(name), []).append(name)

    def copies_in(self, folder: str) -> dict[str, str]:
        """The packages and modules in an entry of sys.path that are copies, and their sources."""
        projects, found = self._installed_from_tree(folder), {}
        for name in _listing(folder):
            if name != PINNED and (name in projects or name in self._parts):
                for copy in self._packages(os.path.join(folder, name), name in projects):
                    if source := self._source(copy, projects.get(name)):
                        found[copy] = source
        return found

    def twin(self, path: str) -> str | None:
        """A source with the name and the content of this file."""
        names = self._by_name.get(os.path.basename(path), [])
        return next((name for name in names if self._is_equal(path, name)), None)

    def _is_equal(self, path: str, name: str) -> bool:
        content = read(path)
        return bool(content.strip()) and content == read(os.path.join(self.tree, name))

    def _installed_from_tree(self, folder: str) -> dict[str, str]:
        """The top-level names that came from a folder of the tree, by their installer's word."""
        if os.path.basename(folder).startswith("__editable__.") and within(folder, self.tree):
            return dict.fromkeys(_listing(folder), self.tree)  # setuptools' tree of links
        found = {}
        for name in _listing(folder):
            text = name.endswith(".dist-info") and read(f"{folder}/{name}/direct_url.json")
            if text and (project := _project(text)) and within(project, self.tree):
                for row in os.fsdecode(read(f"{folder}/{name}/RECORD")).splitlines():
                    path = row.rsplit(",", 2)[0].strip('"')
                    if path.endswith(".py"):
                        found[path.split("/")[0]] = project
        return found

    def _packages(self, path: str, is_ours: bool) -> Iterator[str]:
        """`path`, or the parts of a namespace package, which other projects may share."""
        if path.endswith(".py") or os.path.exists(f"{path}/__init__.py"):
            yield path
        elif not os.path.islink(path):
            for name in _listing(path):
                if is_ours or name in self._parts:
                    yield from self._packages(f"{path}/{name}", is_ours)

    def _source(self, copy: str, project: str | None) -> str | None:
        inner = [name for name in files(copy) if (copy + name).endswith(".py")]
        present: Counter[str] = Counter()
        equal: Counter[str] = Counter()
        for tail in inner:
            for name in self._by_name.get(os.path.basename(copy + tail), []):
                source = f"./{name}".removesuffix(tail) if f"/{name}".endswith(tail) else None
                if source and self._may_be(copy, source, project):
                    present[source] += 1
                    equal[source] += self._is_equal(copy + tail, name)
        name = os.path.basename(copy)
        ranked = [
            (equal[s], os.path.basename(s) == name, n, -len(s), s) for s, n in present.items()
        ]
        if not ranked:
            return None
        matches, is_namesake, _, _, best = max(ranked)
        if os.path.realpath(copy) == os.path.normpath(f"{self.tree}/{best}") == copy:
            return None  # the source itself
        if project:
            return best if matches or is_namesake else None
        filled = sum(bool(read(copy + tail).strip()) for tail in inner) if matches else 1
        return best if 2 * matches >= filled else None

    def _may_be(self, copy: str, source: str, project: str | None) -> bool:
        if project:
            return within(os.path.normpath(f"{self.tree}/{source}"), project)
        is_vendored = os.path.normpath(f"{source}/../__init__.py") in self._all
        return os.path.basename(source) == os.path.basename(copy) and not is_vendored


def complete(copies: dict[str, str], sources: Sources, base: str) -> dict[str, str]:
    """Links into the base what only the build made. Adds the packages that only the base has."""
    found = dict(copies)
    for copy, source in copies.items():
        ours, theirs = os.path.normpath(f"{base}/{source}"), f"{sources.tree}/{source}"
        for tail in files(copy) if os.path.isdir(ours) else ():
            is_safe = within(os.path.realpath(ours + tail), base)  # not through a link to the tree
            if is_safe and not os.path.lexists(theirs + tail):
                twin = sources.twin(copy + tail)  # a build may take a file from elsewhere
                with contextlib.suppress(OSError):  # the base has its own
                    os.makedirs(os.path.dirname(ours + tail), exist_ok=True)
                    os.symlink(f"{base}/{twin}" if twin else copy + tail, ours + tail)
        parent, site = os.path.dirname(source), os.path.dirname(copy)
        for name in _listing(f"{base}/{parent}") if parent else ():
            is_code = name.endswith(".py") or os.path.exists(f"{base}/{parent}/{name}/__init__.py")
            others = f"{sources.tree}/{parent}/{name}", f"{site}/{name}"
            if is_code and not any(map(os.path.lexists, others)):
                found[f"{site}/{name}"] = f"{parent}/{name}"
    return found


def files(path: str) -> list[str]:
    """What to append to `path` to name each of its files."""
    if not os.path.isdir(path):
        return [""]
    found = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found += [f"{folder[len(path) :]}/{name}" for name in names]
    return found


def read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _project(direct_url: bytes) -> str | None:
    """The local folder that a distribution was built from."""
    if b"file:" not in direct_url or b"archive_info" in direct_url:
        return None
    import json
    from urllib.parse import unquote, urlsplit

    try:
        record = json.loads(direct_url)
        path = unquote(urlsplit(record["url"]).path)
        return os.path.realpath(os.path.join(path, record.get("subdirectory", "")))
    except (ValueError, KeyError, TypeError):
        return None
