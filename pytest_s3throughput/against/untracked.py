"""Lends a checkout what git does not track and tests need, but never the candidate's code."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..runtime.scratch import MARK
from .base_imports import is_environment
from .git import Git

_LITTER = re.compile(
    r"__pycache__|.*\.py[co]|.*\.egg-info|__editable__.*|\.coverage(\..*)?|\.git|\.benchmarks"
    r"|\.(pytest|mypy|ruff|import_linter|grimp)_cache|\.hypothesis|\.ipynb_checkpoints"
    r"|\.testmondata.*|\.DS_Store"
)
_CODE = re.compile(
    r".*\.(py|pyw|pyx|pth)|\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg"
)
_COMPILED = re.compile(r".*\.(so(\.\d+)*|pyd|dylib)")
_NATIVE = re.compile(r".*\.(c|cc|cpp|cxx|h|hh|hpp|cu|cuh|pyx|pxd|pxi|rs|f|f90)|Cargo\.(toml|lock)")
_COMPILES = re.compile(rb"ext.modules|cythonize|maturin|setuptools.rust|scikit.build|mesonpy")
_BUILD_FOLDERS = {"build", "_build", "_skbuild", "dist"}
_MOST_NAMED = 3
"""A message names this many files, so that it stays on a line or two."""
_MOST_LINKS = 5000
"""A folder with more entries is lent as one link. This many take about a second to link."""


def is_litter(name: str) -> bool:
    """Return whether this path is, or is in, what Python or a tool leaves behind."""
    return any(_LITTER.fullmatch(part) for part in name.split("/"))


def first_few(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMED])
    return f"{shown} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else shown


class Linker:
    """Makes links in the checkout `into`. Its methods take paths of the working tree `root`.

    With `copies_code` the checkout is the candidate's own, and gets copies of its untracked code.
    """

    def __init__(self, root: Path, into: Path, copies_code: bool = False) -> None:
        self._copies_code = copies_code
        self._root = root
        self._into = into
        self.linked: list[Path] = []

    def link_untracked(self, git: Git) -> None:
        listing = "ls-files", "-z", "--others", "--exclude-standard", "--directory"
        # Untracked paths go first, so that a folder of data is lent as a whole.
        for name in git.fields(*listing, "--no-empty-directory"):
            self._link(git.folder / name, with_code=False)
        for name in git.fields(*listing, "--ignored"):
            is_build = not _BUILD_FOLDERS.isdisjoint(name.split("/")[:-1])
            self._link(git.folder / name, with_code=not is_build)
        for name in git.fields(*listing):  # What is left is empty, such as a folder for output.
            if name.endswith("/") and (place := self._free_place(git.folder / name)):
                place.mkdir(parents=True, exist_ok=True)

    def link_folder(self, folder: Path) -> None:
        """Lend all that is in a folder of which git knows nothing."""
        for path in folder.iterdir():
            self._link(path, with_code=False)

    def retarget(self, path: Path) -> None:
        """Mend a tracked link that leads to the working tree, or out of the checkout."""
        link = self._place(path)
        if link.is_symlink():
            target = os.readlink(link)
            inside = os.path.normpath(path.parent.relative_to(self._root) / target)
            if os.path.isabs(target) or inside.split("/")[0] == "..":
                link.unlink()
                link.symlink_to(self._destination(path.parent / target))

    def _place(self, path: Path) -> Path:
        return self._into / path.relative_to(self._root)

    def _destination(self, path: Path) -> Path:
        """Return where a link to `path` must lead, which is never into the working tree."""
        path = Path(os.path.abspath(path))
        for parent in (*reversed(path.parents), path):
            real = Path(os.path.realpath(parent))
            if real.is_relative_to(self._root):
                return self._place(real / path.relative_to(parent))
        return path

    def _free_place(self, path: Path) -> Path | None:
        """Return the checkout's place for `path`, unless a file or a link is in the way."""
        place = self._place(path)
        if is_litter(str(path.relative_to(self._root))) or os.path.exists(path / MARK):
            return None
        for step in (place, *place.parents):
            if step == self._into:
                break
            if step.is_symlink() or step.is_file():
                return None
        return None if path == self._into else place

    def _link(self, path: Path, with_code: bool) -> None:
        place = self._free_place(path)
        if place is None:
            return
        if not with_code and _CODE.fullmatch(path.name):
            if self._copies_code and path.is_file():
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, place)
            return
        if not path.is_symlink() and os.path.isdir(path):
            with_code = with_code or is_environment(path)
            is_mixed = self._into.is_relative_to(path) or (not with_code and _holds_code(path))
            if not is_mixed and _is_like_output(path):
                place.mkdir(parents=True, exist_ok=True)
            if is_mixed or place.is_dir():
                for name in os.listdir(path) if os.access(path, os.R_OK | os.X_OK) else ():
                    self._link(path / name, with_code)
                return
        if not place.exists():
            place.parent.mkdir(parents=True, exist_ok=True)
            is_link = path.is_symlink()
            place.symlink_to(self._destination(path.parent / path.readlink()) if is_link else path)
            self.linked.append(path)


def _is_like_output(folder: Path) -> bool:
    """Return whether it is small and has no code. Code that clears a folder cannot clear a link."""
    if os.path.ismount(folder) or is_environment(folder):
        return False
    entries = 0
    for parent, folders, names in os.walk(folder):
        entries += len(folders) + len(names)
        has_mount = any(os.path.ismount(os.path.join(parent, name)) for name in folders)
        if entries > _MOST_LINKS or has_mount or any(map(_CODE.fullmatch, names)):
            return False
    return True


def _holds_code(folder: Path) -> bool:
    return any(_CODE.fullmatch(name) for _, _, names in os.walk(folder) for name in names)


def stale_extensions(root: Path, linked: list[Path], changes: list[str]) -> list[str]:
    """Return a warning if both sides will run one build of native code that has changed."""
    built = [path for path in linked if _COMPILED.fullmatch(path.name)]
    # Cython and mypyc compile a Python module into a file beside it.
    compiled_modules = {path.parent / f"{path.name.split('.')[0]}.py" for path in built}
    sources = [
        name
        for name in changes
        if _NATIVE.fullmatch(os.path.basename(name)) or root / name in compiled_modules
    ]
    if not sources:
        return []
    for folder in linked:
        if not _BUILD_FOLDERS.isdisjoint(folder.relative_to(root).parts):
            built += [path for path in folder.rglob("*") if _COMPILED.fullmatch(path.name)]
    projects = {root / parent for name in sources for parent in Path(name).parents}
    recipes = [folder / name for folder in projects for name in ("setup.py", "pyproject.toml")]
    compiles = any(recipe.is_file() and _COMPILES.search(recipe.read_bytes()) for recipe in recipes)
    if not built and not compiles:
        return []
    what = first_few([str(path.relative_to(root)) for path in built]) or "the compiled extensions"
    return [
        f"{first_few(sources)} changed, but both sides use the working tree's build of {what}, "
        "so that change is not measured: compare it with a saved baseline"
    ]
