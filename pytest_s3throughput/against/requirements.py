"""Reads what a project's files ask for: requirements files, pyproject.toml and lock files.

Every format becomes a `Listing` of `Need`s. What is then installed is decided in `packages`.
"""

from __future__ import annotations

import argparse
import ast
import codecs
import configparser
import contextlib
import json
import os
import re
import shlex
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Read = Callable[[Path], bytes]
"""Returns a file's content at one revision, or nothing if that revision lacks the file."""

_REQUIREMENTS = re.compile(
    r"(.*/)?([^/]*(requirements|constraints)[^/]*|(requirements|constraints)/[^/]+)\.(txt|in|lock)"
)
_CONDA = re.compile(r"pixi\.(toml|lock)|conda-.*\.lock|(.*conda-lock|environment|conda).*\.ya?ml")
_CONDA_ARCHIVE = re.compile(r"/([\w.+-]+)-[^-/]+-[^-/]+\.(?:conda|tar\.bz2)|/(\w+)-[^/]+\.whl")
_CONDA_NAME = re.compile(r"""[\s"'-]*(?:[\w/-]+::)?([\w.-]+)\s*(?:[=<>!~\[\d]|$)""")
_COMMENT = re.compile(r"(^|\s)#.*")
_FIRST_OPTION = re.compile(r"(?:^|\s)(?=--?[a-z])")
_PYPI = re.compile(r"https://pypi\.(python\.)?org/simple/?")
_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_DAMAGE = (ValueError, SyntaxError, LookupError, TypeError, AttributeError, configparser.Error)
"""What reading a file raises if it is damaged, or has another shape than its format."""


@dataclass(frozen=True)
class Need:
    """What a file says of one package. Two needs are equal if they ask for the same code."""

    name: str
    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    url: str | None = None
    extras: frozenset[str] = frozenset()
    markers: tuple[Marker, ...] = field(default=(), compare=False)
    is_required: bool = field(default=True, compare=False)
    """False for a constraint or a lock's entry, which gives a version but installs nothing."""
    hashes: tuple[str, ...] = field(default=(), compare=False)
    options: tuple[str, ...] = field(default=(), compare=False)
    """The lines of a requirements file that say where the package comes from."""

    @classmethod
    def parse(cls, text: str) -> Need:
        parsed = Requirement(text)
        markers = (parsed.marker,) if parsed.marker else ()
        name = canonicalize_name(parsed.name)
        return cls(name, parsed.specifier, parsed.url, frozenset(parsed.extras), markers)

    @property
    def is_pinned(self) -> bool:
        exact = [clause for clause in self.specifier if clause.operator in ("==", "===")]
        return bool(self.url) or any("*" not in clause.version for clause in exact)

    def applies(self, machine: Mapping[str, str], extras: Iterable[str] = ()) -> bool:
        """Return whether its markers hold on this machine, with these extras chosen."""
        choices = [{**machine, "extra": extra} for extra in ("", *extras)]
        try:
            return all(any(map(marker.evaluate, choices)) for marker in self.markers)
        except (ValueError, KeyError):  # It compares what cannot be compared, so it may hold.
            return True

    def __str__(self) -> str:
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}{self.specifier}"


@dataclass
class Listing:
    """A set of packages that is installed together: a file with its includes, or a group."""

    needs: list[Need] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)
    """The lines that may ask for any package."""
    conda_lines: set[str] = field(default_factory=set)


def lists_packages(name: str) -> bool:
    return _reader_of(name) is not None


def is_requirements_file(name: str) -> bool:
    return _reader_of(name) is _requirements_file


def listings(root: Path, name: str, read: Read) -> dict[str, Listing]:
    """Return a file's listings. The main one has the key "", and each group has its name."""
    reader = _reader_of(name)
    assert reader
    if not read(root / name):
        return {}
    try:
        return reader(root / name, read)
    except _DAMAGE as error:
        # With the checksum, a change counts even if both revisions fail in the same way.
        checksum = zlib.crc32(read(root / name))
        return {"": Listing(unreadable={f"{type(error).__name__}: {error}; CRC {checksum:08x}"})}


def _reader_of(name: str) -> Callable[[Path, Read], dict[str, Listing]] | None:
    basename = PurePosixPath(name).name
    if _REQUIREMENTS.fullmatch(name):
        return _requirements_file
    if _CONDA.fullmatch(basename):
        return _conda_file
    if re.fullmatch(r"pylock\.([^.]+\.)?toml", basename):
        return _pylock
    return {
        "pyproject.toml": _pyproject,
        "setup.cfg": _setup_cfg,
        "setup.py": _setup_py,
        "uv.lock": _uv_lock,
        "poetry.lock": _poetry_lock,
        "pdm.lock": _poetry_lock,
        "Pipfile.lock": _pipfile_lock,
    }.get(basename)


def _text(content: bytes) -> str:
    """Decode a file. PowerShell's `pip freeze >` writes UTF-16."""
    return content.decode(_BYTE_ORDER_MARKS.get(content[:2], "utf-8-sig"), errors="replace")


def _lines(text: str) -> list[str]:
    stripped = [_COMMENT.sub("", line) for line in text.splitlines()]
    joined = "\n".join(stripped).replace("\\\n", " ").removesuffix("\\")
    return [line.strip() for line in joined.splitlines() if line.strip()]


def _listing_of(texts: Iterable[str]) -> Listing:
    listing = Listing()
    for text in texts:
        try:
            listing.needs.append(Need.parse(text))
        except InvalidRequirement:
            listing.unreadable.add(text)
    return listing


def _location(folder: Path, place: str) -> str:
    """Return a URL, or a path relative to `folder`, so that it holds in any folder."""
    is_url = "://" in place or place.startswith("$")
    return place if is_url else Path(os.path.abspath(folder / os.path.expanduser(place))).as_uri()


# Requirements files.


def _option_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-r", "--requirement")
    parser.add_argument("-c", "--constraint")
    parser.add_argument("-e", "--editable")
    parser.add_argument("-f", "--find-links")
    parser.add_argument("--hash", action="append", default=[])
    return parser


_OPTIONS = _option_parser()


def _requirements_file(path: Path, read: Read) -> dict[str, Listing]:
    listing = Listing()
    options = []
    files = [(path, "constraints" not in f"{path.parent.name}/{path.name}")]
    for file, is_required in files:  # Includes are appended on the way.
        for line in _lines(_text(read(file))):
            text, *rest = _FIRST_OPTION.split(line, maxsplit=1)
            try:
                given, _ = _OPTIONS.parse_known_args(shlex.split("".join(rest)))
                included = given.requirement or given.constraint
                if included and "://" in included:
                    listing.unreadable.add(line)
                elif included:
                    target = Path(os.path.normpath(file.parent / included))
                    include = target, is_required and not given.constraint
                    if include not in files:
                        files.append(include)
                elif given.find_links:
                    options.append(f"--find-links {_location(file.parent, given.find_links)}")
                elif not (text or given.editable):
                    options.append(line)
                elif need := _need_in_line(text.strip() or given.editable, file.parent):
                    hashes = tuple(given.hash)
                    listing.needs.append(replace(need, is_required=is_required, hashes=hashes))
            except (ValueError, argparse.ArgumentError):
                listing.unreadable.add(line)
    listing.needs = [replace(need, options=tuple(options)) for need in listing.needs]
    return {"": listing}


def _need_in_line(text: str, folder: Path) -> Need | None:
    """Parse a requirement. A folder, as in `-e .`, is the project's own code and gives None."""
    if re.match(r"[\w.-]+(\[.*\])?\s*@", text):
        need = Need.parse(text)
        is_folder = re.fullmatch(r"(file:|[./])(?!.*\.(whl|zip|tar\.gz)\b).*", need.url or "")
        return None if is_folder else need
    place, semicolon, marker = text.partition("; ")
    place = place.strip()
    if wheel := re.search(r"[^/]+\.whl(?=$|[#?])", place):
        name: str = parse_wheel_filename(wheel[0].replace("%2B", "+"))[0]
        return Need.parse(f"{name} @ {_location(folder, place)} {semicolon}{marker}")
    is_remote = "://" in place and not place.startswith("file:")
    if is_remote and (egg := re.search(r"[#&]egg=([\w.-]+)", place)):
        return Need.parse(f"{egg[1]} @ {place} {semicolon}{marker}")
    is_path = not is_remote and (place.startswith(".") or "/" in place)
    if is_path and not place.endswith((".zip", ".tar.gz")):
        return None
    return Need.parse(text)


# A project's own metadata.


def _pyproject(path: Path, read: Read) -> dict[str, Listing]:
    table = tomllib.loads(_text(read(path)))
    project = table.get("project", {})
    uv = table.get("tool", {}).get("uv", {})
    poetry = table.get("tool", {}).get("poetry", {})
    groups = {"": project.get("dependencies", []), "uv's dev": uv.get("dev-dependencies", [])}
    for more in (project.get("optional-dependencies", {}), table.get("dependency-groups", {})):
        for group, entries in more.items():
            texts = [entry for entry in entries if isinstance(entry, str)]
            groups[group] = [*groups.get(group, []), *texts]
    found = defaultdict(Listing, {group: _listing_of(texts) for group, texts in groups.items()})
    for key in ("constraint-dependencies", "override-dependencies"):
        constraints = _listing_of(uv.get(key, [])).needs
        found[""].needs += [replace(need, is_required=False) for need in constraints]
    for group, section in {"": poetry, **poetry.get("group", {})}.items():
        found[group].needs += _poetry_needs(section.get("dependencies", {}))
    for listing in found.values():
        # A lock file says which version such a source gave.
        in_folders = {name for name, source in uv.get("sources", {}).items() if _is_folder(source)}
        own = set(map(canonicalize_name, [project.get("name", ""), *in_folders]))
        listing.needs = [need for need in listing.needs if need.name not in own]
    return dict(found)


def _is_folder(source: Any) -> bool:
    return "workspace" in source or "path" in source


def _poetry_needs(table: Mapping[str, Any]) -> Iterator[Need]:
    for name, value in table.items():
        details = value if isinstance(value, dict) else {"version": value}
        if name != "python" and "path" not in details:
            # Which of several versions applies, and under what conditions, the lock file knows.
            is_plain = isinstance(details.get("version"), str) and len(details) == 1
            specifier = _poetry_specifier(details.get("version", "*"))
            yield Need(canonicalize_name(name), specifier, is_required=is_plain)


def _poetry_specifier(version: object) -> SpecifierSet:
    found = re.fullmatch(r"(\^|~(?!=))?\s*(.+)", version) if isinstance(version, str) else None
    with contextlib.suppress(ValueError):
        if found and found[1]:
            parts = Version(found[2]).release
            first_nonzero = next((at for at, part in enumerate(parts) if part), len(parts) - 1)
            fixed = parts[: first_nonzero + 1 if found[1] == "^" else 2]
            return SpecifierSet(f">={found[2]},=={'.'.join(map(str, fixed))}.*")
        if found:
            return SpecifierSet(f"=={found[2]}" if found[2][0].isdigit() else found[2])
    return SpecifierSet()


def _setup_cfg(path: Path, read: Read) -> dict[str, Listing]:
    parser = configparser.RawConfigParser()
    parser.read_string(_text(read(path)))
    groups = {"": parser.get("options", "install_requires", fallback="")}
    if parser.has_section("options.extras_require"):
        groups.update(parser["options.extras_require"])
    return {group: _listing_of(_lines(text)) for group, text in groups.items()}


def _setup_py(path: Path, read: Read) -> dict[str, Listing]:
    """Take each string that bounds a version as a constraint, since the program is not run."""
    nodes = ast.walk(ast.parse(read(path)))
    values = [node.value for node in nodes if isinstance(node, ast.Constant)]
    needs = _listing_of(value for value in values if isinstance(value, str)).needs
    bounds = [replace(need, is_required=False) for need in needs if need.specifier or need.url]
    return {"": Listing(bounds)}


# Lock files.


def _locked(
    package: Mapping[str, Any],
    url: str | None,
    markers: Iterable[Iterable[str]],
    hashes: Iterable[str | None],
    options: Iterable[str],
) -> Need:
    """Return a lock's entry. Of each list of `markers`, one must hold, unless the list is empty."""
    conditions = []
    for alternatives in markers:
        text = " or ".join(f"({marker})" for marker in alternatives)
        # Which extras and groups were chosen shows only in what is installed.
        if text and not re.search(r"\b(extras?|dependency_groups)\b", text):
            conditions.append(Marker(text))
    return Need(
        canonicalize_name(package["name"]),
        SpecifierSet("" if url else f"=={package['version']}"),
        url,
        markers=tuple(conditions),
        is_required=False,
        hashes=() if url else tuple(filter(None, hashes)),
        options=tuple(options),
    )


def _index_options(folder: Path, index: str | None) -> list[str]:
    """Return the installer's options for a lock's index.

    PyPI gets none, since a lock names it even where the installer is set to use a mirror.
    """
    if not index or _PYPI.fullmatch(index):
        return []
    location = _location(folder, index)
    if location.startswith("file:"):  # It may hold the files themselves, or an index of them.
        return [f"--find-links {location}", f"--index-url {location}"]
    return [f"--index-url {location}"]


def _git_url(repository: str, commit: str, subdirectory: str | None) -> str:
    url = f"git+{repository.removeprefix('git+')}@{commit}"
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url


def _uv_lock(path: Path, read: Read) -> dict[str, Listing]:
    packages = tomllib.loads(_text(read(path))).get("package", [])
    wanted_if = defaultdict(list)
    for package in packages:
        groups = [package.get("dependencies", [])]
        for key in ("optional-dependencies", "dev-dependencies"):
            groups += package.get(key, {}).values()
        for edge in (edge for group in groups for edge in group):
            wanted_if[edge["name"]].append(edge.get("marker"))
    needs = []
    for package in packages:
        source = package["source"]
        url = source.get("url")
        if git := re.fullmatch(r"([^?#]+)(.*)#(\w+)", source.get("git", "")):
            subdirectory = re.search(r"subdirectory=([^&]+)", git[2])
            url = _git_url(git[1], git[3], subdirectory[1] if subdirectory else None)
        elif "path" in source:
            url = _location(path.parent, source["path"])
        if url or "registry" in source:
            edges = wanted_if[package["name"]]
            markers = [package.get("resolution-markers", []), edges if all(edges) else []]
            files = [package.get("sdist", {}), *package.get("wheels", [])]
            hashes = [file.get("hash") for file in files]
            options = _index_options(path.parent, source.get("registry"))
            needs.append(_locked(package, url, markers, hashes, options))
    return {"": Listing(needs)}


def _poetry_lock(path: Path, read: Read) -> dict[str, Listing]:
    """Read Poetry's lock file, or PDM's, which is nearly the same."""
    needs = []
    for package in tomllib.loads(_text(read(path))).get("package", []):
        source = package.get("source", {})
        kind = source.get("type")
        if kind == "directory" or "path" in package:
            continue
        url = package.get("url")
        if kind == "git":
            url = _git_url(source["url"], source["resolved_reference"], source.get("subdirectory"))
        elif "git" in package:
            url = _git_url(package["git"], package["revision"], package.get("subdirectory"))
        elif kind in ("url", "file"):
            url = _location(path.parent, source["url"])
        marker = package.get("markers") or package.get("marker") or {}
        markers = list(marker.values()) if isinstance(marker, dict) else [marker]
        if isinstance(marker, dict) and len(marker) < len(package.get("groups", [])):
            markers = []  # One of its groups wants it on every machine.
        hashes = [file.get("hash") for file in package.get("files", [])]
        options = _index_options(path.parent, source["url"] if kind == "legacy" else None)
        needs.append(_locked(package, url, [markers], hashes, options))
    return {"": Listing(needs)}


def _pylock(path: Path, read: Read) -> dict[str, Listing]:
    needs = []
    for package in tomllib.loads(_text(read(path))).get("packages", []):
        if "directory" in package:
            continue
        url = None
        if vcs := package.get("vcs"):
            url = _git_url(vcs["url"], vcs["commit-id"], vcs.get("subdirectory"))
        elif archive := package.get("archive"):
            url = _location(path.parent, archive.get("url") or archive["path"])
        markers = [package["marker"]] if "marker" in package else []
        files = [package.get("sdist", {}), *package.get("wheels", [])]
        hashes = [":".join(pair) for file in files for pair in file.get("hashes", {}).items()]
        options = _index_options(path.parent, package.get("index"))
        needs.append(_locked(package, url, [markers], hashes, options))
    return {"": Listing(needs)}


def _pipfile_lock(path: Path, read: Read) -> dict[str, Listing]:
    table = json.loads(_text(read(path)))
    indexes = {source["name"]: source["url"] for source in table.pop("_meta")["sources"]}
    needs = []
    for name, entry in (pair for group in table.values() for pair in group.items()):
        url = entry.get("file")
        if "git" in entry:
            url = _git_url(entry["git"], entry["ref"], entry.get("subdirectory"))
        if "version" in entry or "://" in (url or ""):
            package = {"name": name, "version": entry.get("version", "").removeprefix("==")}
            markers = [entry["markers"]] if "markers" in entry else []
            options = _index_options(path.parent, indexes.get(entry.get("index")))
            needs.append(_locked(package, url, [markers], entry.get("hashes", []), options))
    return {"": Listing(needs)}


# Conda's packages cannot be put in a folder, so only their names are read.


def _conda_file(path: Path, read: Read) -> dict[str, Listing]:
    return {"": Listing(conda_lines=set(_lines(_text(read(path)))))}


def conda_package(line: str) -> str | None:
    """Return the name of the package that a line of one of conda's files asks for, if any."""
    found = _CONDA_ARCHIVE.search(line) or _CONDA_NAME.match(line)
    return canonicalize_name(found[found.lastindex or 1]) if found else None
