"""Makes a process import a checkout of the base, wherever it would import the working tree."""

from __future__ import annotations

import contextlib
import marshal
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ..runtime.scratch import MARK
from .redirection.copies import Sources, read, survey
from .redirection.places import PINNED, SITE, Places, in_environment, within
from .redirection.watch import loaded

GIT_VARIABLES = frozenset(
    "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_COMMON_DIR GIT_PREFIX GIT_IMPLICIT_WORK_TREE "
    "GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_QUARANTINE_PATH GIT_SHALLOW_FILE "
    "GIT_GRAFT_FILE GIT_CONFIG GIT_LITERAL_PATHSPECS GIT_GLOB_PATHSPECS GIT_NOGLOB_PATHSPECS "
    "GIT_ICASE_PATHSPECS".split()
)
"""Those with which git ties a hook's or an alias's commands to one repository."""

_ALIAS = "s3throughput_redirection"
# PYTHONPATH reaches every Python that a test starts, however old.
_SITECUSTOMIZE = f"""\
import sys

if sys.version_info >= (3, 10):
    sys.dont_write_bytecode = False
    from {_ALIAS} import start

    start.install(*{{arguments!a}})
"""
_ENDS = r"""\s:;,="'"""
_PATH_START = re.compile(rf"(?:^|(?<=[{_ENDS}@\[(])|(?<=file://)|(?<=^-\w))/(?!/)")
_PART_END = re.compile(rf"[/{_ENDS}\])]|\Z")


def environment(tree: Path, base: Path, folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for the base's process, with every variable's paths moved to the checkout.

    Args:
        tree: the root of the working tree.
        base: its checkout at the base revision.
        folder: a scratch folder, which must outlive the base's processes.
        environ: the candidate's environment.
    """
    tree, base, site = tree.resolve(), base.resolve(), folder.resolve() / SITE
    here = Path(__file__).resolve().parent
    arguments = str(tree), str(base), str(site), str(here.parent)
    if not site.exists():
        (site / _ALIAS).mkdir(parents=True)
        for module in (here / "redirection").glob("*.py"):
            shutil.copyfile(module, site / _ALIAS / module.name)
        (site / "sources").write_bytes(marshal.dumps(_sources(tree), 4))
        settings = (*arguments, environ.get("PYTHONDONTWRITEBYTECODE", "") not in ("", "0"))
        (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(arguments=settings))
        _copy_metadata(site)
        places = Places(*arguments)
        for entry in sys.path:  # now, so that it does not count in the base's start-up
            survey(places, entry)

    kept = {name: value for name, value in environ.items() if name not in GIT_VARIABLES}
    variables = {name: moved(value, tree, base) for name, value in kept.items()}
    if "HOME" in environ:  # it holds the user's own site-packages
        variables["HOME"] = environ["HOME"]
    # For what .pth files import. After those, the redirect decides where bytecode may go.
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    entries = [str(site)]
    for entry in environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else ():
        if ".." in entry.split("/") and Path.cwd().is_relative_to(tree):
            entry = os.path.abspath(entry)  # it may lead out of the tree
        if os.path.basename(entry) != SITE:
            ours = moved(entry, tree, base)
            entries.append(ours if os.path.exists(ours) and not _is_built(entry) else entry)
    return variables | {"PYTHONPATH": os.pathsep.join(entries)}


def strays() -> list[str]:
    """In the base's process: the candidate's modules that it, or any of its children, imported."""
    watch = getattr(sys.modules.get(f"{_ALIAS}.start"), "watch", None)
    if watch is None:
        return [
            f"imports were not redirected to the base, since {sys.executable} did not run our "
            "sitecustomize.py: it must keep PYTHONPATH, and start without -E, -I and -S"
        ]
    found: list[str] = watch.strays()
    return found


def outdated(tree: Path) -> list[str]:
    """In the candidate's process: modules from an installed copy that the working tree has left.

    With one of these, it is the candidate that does not run its own code.
    """
    sources = Sources(str(tree.resolve()), _sources(tree))
    copies: dict[str, str] = {}
    for folder in {os.path.realpath(entry) for entry in sys.path}:
        copies |= sources.copies_in(folder)
    lines = []
    for name, path in loaded() if copies else ():
        real = os.path.realpath(path)
        for copy in (copy for copy in copies if within(real, copy)):
            source = tree / (copies[copy] + real[len(copy) :])
            if source.suffix == ".py" and source.is_file() and read(real) != source.read_bytes():
                lines.append(f"{name} was imported from {path}, which differs from {source}")
    return lines


def moved(text: str, tree: Path, base: Path) -> str:
    """`text` with each absolute path into the working tree changed to the checkout's.

    A path stays if both sides share it: in a virtual environment, or linked from the checkout.
    """
    top, ours = os.path.realpath(tree), os.path.realpath(base)
    result, done = "", 0
    for start in (match.start() for match in _PATH_START.finditer(text)):
        if start < done:
            continue
        # A name may hold a space or a colon, so the file system says where a path ends.
        ends = [match.start() for match in _PART_END.finditer(text, start + 1, start + 4096)]
        paths = [(end, text[start:end]) for end in ends[:64] if "\0" not in text[start:end]]
        known = [(end, path) for end, path in paths if os.path.lexists(path)]
        for end, path in known:
            if within(real := os.path.realpath(path), top):
                last, whole = known[-1]
                name = os.path.normpath(real + whole[len(path) :])
                if within(name, top) and not _is_shared(name, top, ours):
                    result += text[done:start] + ours + real[len(top) :]
                    done = end
                else:
                    result, done = result + text[done:last], last
                break
    return result + text[done:]


def _copy_metadata(site: Path) -> None:
    """So that pytest loads the plugin under an interpreter that lacks it, or has another."""
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        ours = metadata.distribution(PINNED)
        (folder := site / f"{PINNED}-{ours.version}.dist-info").mkdir()
        for name in ("METADATA", "entry_points.txt"):
            (folder / name).write_text(ours.read_text(name) or "", encoding="utf-8")


def _is_shared(path: str, tree: str, base: str) -> bool:
    if within(path, base) or in_environment(path, tree):
        return True
    inside = Path(path).relative_to(tree)
    if any(os.path.exists(f"{tree}/{folder}/{MARK}") for folder in (inside, *inside.parents[:-1])):
        return True
    return os.path.realpath(base / inside) == os.path.realpath(path)


def _is_built(entry: str) -> bool:
    """The checkout lacks a build's copies and a project's metadata, so the finders map these."""
    with contextlib.suppress(OSError):
        return "build" in entry.split("/") or any(
            name.endswith((".egg-info", ".dist-info")) for name in os.listdir(entry)
        )
    return False


def _sources(tree: Path) -> list[str]:
    """The Python files of the working tree that git does not ignore."""
    variables = {name: value for name, value in os.environ.items() if name not in GIT_VARIABLES}
    git = "git", "-C", str(tree), "-c", "core.fsmonitor=", "ls-files", "-z"
    names: list[str] = []
    try:
        for which in (["--recurse-submodules"], ["--others", "--exclude-standard"]):
            listed = subprocess.run([*git, *which], env=variables, capture_output=True, check=True)
            names += os.fsdecode(listed.stdout).split("\0")
    except (OSError, subprocess.CalledProcessError):
        names = [str(path.relative_to(tree)) for path in tree.rglob("*.py")]
    built = re.compile(r"(^|/)(site-packages|build/(lib[^/]*|__editable__[^/]*))/")
    return [name for name in names if name.endswith(".py") and not built.search(name)]
