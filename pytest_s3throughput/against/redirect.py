"""Prepares the base's environment, and checks that each side runs its own code.

What then happens inside the base's processes is in `base_imports`.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..hooks import children
from ..results.errors import SettingError
from ..runtime.roles import PACKAGE
from ..runtime.scratch import MARK
from . import base_imports
from .base_imports import MARSHAL_VERSION, SITE, Places, Sources, in_environment, read, within
from .git import Git, without_git_variables

if TYPE_CHECKING:
    from .packages import BasePackages

_SEPARATORS = r"""\s:;,="'"""
_PATH_START = re.compile(rf"(?:^|(?<=[{_SEPARATORS}@\[(])|(?<=file://)|(?<=^-\w))/(?!/)")
_PART_END = re.compile(rf"[/{_SEPARATORS}\])]|\Z")
# No real path is longer or deeper, and a long value must not cost a system call for each word.
_LONGEST_PATH = 4096
_MOST_PARTS = 64
_BUILT = re.compile(r"(^|/)(site-packages|build/(lib[^/]*|__editable__[^/]*))/")


def environment(
    tree: Path,
    base: Path,
    folder: Path,
    environ: Mapping[str, str],
    packages: BasePackages | None = None,
) -> dict[str, str]:
    """Return the variables for the base's process, with the paths in them moved to the checkout.

    Args:
        tree: the root of the working tree.
        base: its checkout at the base revision.
        folder: a scratch folder, which must outlive the base's processes.
        environ: the candidate's environment.
        packages: what the base has in place of the installed packages.
    """
    tree = tree.resolve()
    base = base.resolve()
    site = folder.resolve() / SITE
    if not site.exists():
        _make_site(site, tree, base, environ, packages)

    kept = without_git_variables(environ)
    variables = {name: moved(value, tree, base) for name, value in kept.items()}
    if "HOME" in environ:  # It holds the user's own site-packages.
        variables["HOME"] = environ["HOME"]
    # This is for what .pth files import. After those, the redirect decides where bytecode may go.
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    others = [_moved_entry(entry, tree, base) for entry in entries if Path(entry).name != SITE]
    variables["PYTHONPATH"] = os.pathsep.join([str(site), *others])
    if (programs := site / base_imports.PACKAGES / "bin").is_dir():
        variables["PATH"] = os.pathsep.join([str(programs), variables.get("PATH", os.defpath)])
    return variables


def _make_site(
    site: Path, tree: Path, base: Path, environ: Mapping[str, str], packages: BasePackages | None
) -> None:
    """Make the folder whose files tell each of the base's processes what to redirect."""
    site.mkdir(parents=True)
    children.link_sitecustomize(site)
    settings: dict[str, Any] = {
        "tree": str(tree),
        "base": str(base),
        "never_writes_bytecode": environ.get("PYTHONDONTWRITEBYTECODE", "") not in ("", "0"),
        "prefix": "",
        "shadowed": [],
    }
    if packages and packages.links:
        settings["prefix"] = packages.prefix
        settings["shadowed"] = [os.path.realpath(entry) for entry in packages.shadowed]
        for name, target in packages.links.items():
            link = site / base_imports.PACKAGES / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    (site / base_imports.SETTINGS).write_bytes(marshal.dumps(settings, MARSHAL_VERSION))
    (site / base_imports.SOURCES).write_bytes(marshal.dumps(_python_files(tree), MARSHAL_VERSION))
    # With this, pytest loads the plugin under an interpreter that lacks it, or has another.
    with contextlib.suppress(metadata.PackageNotFoundError):
        plugin = metadata.distribution(PACKAGE)
        copy = site / base_imports.METADATA / f"{PACKAGE}-{plugin.version}.dist-info"
        copy.mkdir(parents=True)
        for name in ("METADATA", "entry_points.txt"):
            (copy / name).write_text(plugin.read_text(name) or "", encoding="utf-8")
    # The search for copies is done now, so that it does not count in the base's start-up.
    places = Places(str(tree), str(base), str(site))
    for entry in sys.path:
        places.survey(entry)


def _moved_entry(entry: str, tree: Path, base: Path) -> str:
    """Return what the base gets for an entry of PYTHONPATH."""
    if entry == children.SITE_FOLDER:
        return entry
    if ".." in entry.split("/") and Path.cwd().is_relative_to(tree):
        entry = os.path.abspath(entry)  # It may lead out of the tree.
    in_base = moved(entry, tree, base)
    # The checkout lacks a build's copies and a project's metadata, so the finders map those.
    return in_base if os.path.exists(in_base) and not _is_built(entry) else entry


def _is_built(entry: str) -> bool:
    if "build" in entry.split("/"):
        return True
    try:
        return any(name.endswith((".egg-info", ".dist-info")) for name in os.listdir(entry))
    except OSError:
        return False


def moved(text: str, tree: Path, base: Path) -> str:
    """Return `text` with each absolute path into the working tree changed to the checkout's.

    A path stays if both sides share it: in a virtual environment, or linked from the checkout.
    """
    real_tree = os.path.realpath(tree)
    real_base = os.path.realpath(base)
    result = ""
    done = 0
    for match in _PATH_START.finditer(text):
        start = match.start()
        if start < done:
            continue
        paths = _existing_paths_at(text, start)
        for path in paths:
            real = os.path.realpath(path)
            if not within(real, real_tree):
                continue
            whole = os.path.normpath(real + paths[-1][len(path) :])
            if within(whole, real_tree) and not _is_shared(whole, real_tree, real_base):
                result += text[done:start] + real_base + real[len(real_tree) :]
                done = start + len(path)
            else:
                result += text[done:start] + paths[-1]
                done = start + len(paths[-1])
            break
    return result + text[done:]


def _existing_paths_at(text: str, start: int) -> list[str]:
    """Return the paths that begin at `start`, the shortest first.

    A name may hold a space or a colon, so only the file system can say where a path ends.
    """
    ends = [match.start() for match in _PART_END.finditer(text, start + 1, start + _LONGEST_PATH)]
    paths = [text[start:end] for end in ends[:_MOST_PARTS]]
    return [path for path in paths if "\0" not in path and os.path.lexists(path)]


def _is_shared(path: str, tree: str, base: str) -> bool:
    if within(path, base) or in_environment(path, tree):
        return True
    inside = Path(path).relative_to(tree)
    if any(os.path.exists(f"{tree}/{folder}/{MARK}") for folder in (inside, *inside.parents[:-1])):
        return True
    return os.path.realpath(base / inside) == os.path.realpath(path)


def strays() -> list[str]:
    """In the base's process, describe the candidate's modules that it or its children imported."""
    if base_imports.watch is None:
        return [
            f"imports were not redirected to the base, since {sys.executable} did not run our "
            "sitecustomize.py: it must keep PYTHONPATH, and start without -E, -I and -S"
        ]
    return base_imports.watch.strays()


def outdated(tree: Path) -> list[str]:
    """In the candidate's process, describe the modules that came from an outdated installed copy.

    If there is one, the measurement is not of the working tree's code.
    """
    sources = Sources(str(tree.resolve()), _python_files(tree))
    copies: dict[str, str] = {}
    for folder in {os.path.realpath(entry) for entry in sys.path}:
        copies |= sources.copies_in(folder)
    if not copies:
        return []
    lines = []
    for name, path in base_imports.loaded_modules():
        real = os.path.realpath(path)
        for copy in copies:
            if not within(real, copy):
                continue
            source = tree / (copies[copy] + real[len(copy) :])
            if source.suffix == ".py" and source.is_file() and read(real) != source.read_bytes():
                lines.append(f"{name} was imported from {path}, which differs from {source}")
    return lines


def _python_files(tree: Path) -> list[str]:
    """Return the Python files of the working tree that git does not ignore, and no build made."""
    git = Git(tree)
    try:
        names = git.fields("ls-files", "-z", "--recurse-submodules")
        names += git.fields("ls-files", "-z", "--others", "--exclude-standard")
    except SettingError:
        names = [str(path.relative_to(tree)) for path in tree.rglob("*.py")]
    return [name for name in names if name.endswith(".py") and not _BUILT.search(name)]
