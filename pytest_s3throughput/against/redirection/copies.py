"""Finds installed copies of the working tree's packages, as `pip install .` leaves them."""

from __future__ import annotations

import contextlib
import marshal
import os
from collections import Counter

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
        pending = [name for name in _listing(folder) if name != PINNED]
        while pending:
            name = pending.pop()
            path = os.path.join(folder, name)
            if name not in projects and os.path.basename(name) not in self._parts:
                continue
            if name.endswith(".py") or os.path.exists(f"{path}/__init__.py"):
                if source := self._source(path, projects.get(name)):
                    found[path] = source
            elif not os.path.islink(path):  # a namespace package, which other projects may share
                pending += [f"{name}/{inner}" for inner in _listing(path)]
        return found

    def twin(self, path: str) -> str | None:
        """A source with the name and the content of this file."""
        names = self._by_name.get(os.path.basename(path), [])
        return next((name for name in names if self._is_equal(path, name)), None)

    def _is_equal(self, path: str, name: str) -> bool:
        content = read(path)
        return bool(content.strip()) and content == read(os.path.join(self.tree, name))

    def _installed_from_tree(self, folder: str) -> dict[str, str]:
        """The files and folders that an installer says it built, each with the project's folder."""
        built = {}
        if os.path.basename(folder).startswith("__editable__.") and within(folder, self.tree):
            built = {tail[1:]: self.tree for tail in files(folder)}  # setuptools' tree of links
        for name in _listing(folder):
            text = name.endswith(".dist-info") and read(f"{folder}/{name}/direct_url.json")
            if text and (project := _project(text)) and within(project, self.tree):
                for row in os.fsdecode(read(f"{folder}/{name}/RECORD")).splitlines():
                    built[row.rsplit(",", 2)[0].strip('"')] = project
        return {
            name.rsplit("/", depth)[0]: project
            for name, project in built.items()
            for depth in range(name.count("/") + 1)
            if name.endswith(".py")
        }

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
        if not present:
            return None
        namesakes = {s for s in present if os.path.basename(s) == os.path.basename(copy)}
        best = max(present, key=lambda s: (equal[s] + 1.5 * (s in namesakes), present[s], -len(s)))
        matches, is_namesake = equal[best], best in namesakes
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
