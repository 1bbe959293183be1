"""One side's own copy of the user's tree, its empty caches, and the program that runs in it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from ..results.errors import SettingError
from ..results.redaction import redact
from ..runtime.disk import TEMPORARY_VARIABLE, Disk
from ..runtime.scratch import Janitor
from ..settings import SessionSettings
from ..staging.backends import records_of
from . import redirect, write_protection
from .base_imports import is_environment
from .checkout import Revision, check_out, copy_working_tree, first_few, is_litter
from .git import Git
from .packages import BasePackages, base_packages

_OF_THE_KERNEL = ("dev", "proc", "run", "sys")
"""These folders hold devices and sockets, and none of the user's files but in /dev/shm."""
_DATA_CACHE = re.compile(r"(?!.*(hf|hugging|hub|model|torch|weight)).*cache.*", re.IGNORECASE)
"""The name of a loader's cache. Models are left out, since a script may be unable to fetch them."""

_CACHES_IN_HOME = (".cache", ".lightning")
_CACHE_VARIABLES = ("HF_DATASETS_CACHE", "LITDATA_CACHE_DIR", "WDS_CACHE", "WIDS_CACHE")
_KEPT = "huggingface torch clip whisper pip uv pypoetry ms-playwright pytest-s3throughput"
"""These folders of ~/.cache hold models, packages and our datasets, and nothing of a loader's."""


class Workspace:
    """A checkout of `revision`, or without one a copy of the working tree at `root`.

    Close it. If this process is killed first, a janitor ends the program and removes the folder.
    """

    def __init__(self, root: Path, revision: Revision | None, settings: SessionSettings) -> None:
        self.root = root
        self.warnings: list[str] = []
        self.packages = BasePackages()
        self._revision = revision
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        scratch = Disk.temporary().scratch("base" if revision else "copy")
        self.folder = scratch.path.resolve()
        # It is named like the working tree, since a package may take its name from that folder.
        self.checkout = self.folder / "tree" / (root.name or "root")
        try:
            self._janitor = Janitor(scratch, records=records_of(settings))
        except BaseException:
            scratch.remove()
            raise
        try:
            with Disk.temporary().writing():
                self.checkout.parent.mkdir()
                if revision:
                    self.warnings = check_out(revision, self.checkout)
                else:
                    copy_working_tree(root, self.checkout)
        except BaseException:
            self.close()
            raise

    @property
    def janitor_pid(self) -> int:
        return self._janitor.pid

    def moved(self, path: str | Path) -> str:
        """Return the checkout's counterpart of a path, or of an argument that holds paths."""
        return redirect.moved(str(path), self.root, self.checkout)

    def as_in_tree(self, text: str) -> str:
        """Return `text` without secrets, and without the path of the checkout, which will go."""
        return redact(text.replace(f"{self.checkout}{os.sep}", ""))

    def install_packages(self, python: str) -> None:
        """Give a revision its own version of each package that `python` has for the working tree.

        Call this once, before `environment`. It raises `PackagesError` if that cannot be done.
        """
        if self._revision and not self._settings.base_python:
            cache = self._settings.data_dir / "packages"
            self.packages = base_packages(self._revision, python, cache)
            self.warnings += self.packages.warnings

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the variables with which a program runs this checkout's code, with cold caches."""
        redirected = redirect.environment(
            self.root, self.checkout, self.folder, variables, self.packages
        )
        redirected.pop(TEMPORARY_VARIABLE, None)
        return redirected | cold_caches(redirected, self.folder)

    def empty_lent_caches(self, but: Sequence[str]) -> list[str]:
        """Empty each folder that git ignores and that is named as a cache, and return their names.

        A folder that one of the words in `but` leads into is kept, since it holds the input.
        """
        options = "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        listed = Git(self.root).ask("ls-files", *options) or ""
        emptied = []
        for name in filter(None, listed.split("\0")):
            place = self.checkout / name
            is_cache = _DATA_CACHE.fullmatch(place.name) and not is_litter(name)
            is_ours = place.parent.resolve().is_relative_to(self.checkout)
            is_input = any(os.path.exists(word) and word.startswith(name) for word in but)
            if is_cache and is_ours and place.is_dir() and not is_input:
                if place.is_symlink():
                    place.unlink()
                else:
                    shutil.rmtree(place)  # It holds only links.
                place.mkdir()
                emptied.append(name)
        return emptied

    def start(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        pass_fds: Sequence[int] = (),
        protects_everything: bool = False,
    ) -> subprocess.Popen[bytes]:
        """Start a program in the counterpart of `folder`, so that it cannot change the user's tree.

        With `protects_everything`, it can change no file outside this workspace either.
        """
        working_folder = self.moved(folder)
        os.makedirs(working_folder, exist_ok=True)
        launcher = self._launcher(protects_everything)
        with open(self.folder / "log", "wb") as log:
            self._process = self._janitor.start(
                [*launcher, *command],
                cwd=working_folder,
                env=variables,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
            )
        return self._process

    def _launcher(self, protects_everything: bool) -> list[str]:
        if protects_everything:
            protected = [*_top_folders(), write_protection.SHARED_MEMORY]
            shared = []
        else:
            protected = self._tree_and_its_links()
            shared = self._plugins_folders(protected)
        try:
            return write_protection.launcher(protected, shared, self.folder)
        except write_protection.NoProtectionError as error:
            links = _links_out_of(self.checkout)
            lent = sorted(str(link.relative_to(self.checkout)) for link, _ in links)
            if not lent:  # Nothing in the checkout leads to a file of the user's.
                return []
            whose = "the command" if protects_everything else "the base's code"
            raise SettingError(
                f"{whose} could change your files ({first_few(lent)}), and this system cannot "
                f"protect them ({error}). Run on Linux 6.2 or later, or where user namespaces are "
                "allowed, or in a clone that has no untracked or ignored files"
            ) from None

    def _tree_and_its_links(self) -> list[Path]:
        """Return the tree and the targets of its links, such as `out -> /scratch/out`."""
        targets = {target for _, target in _links_out_of(self.root)}
        return [self.root, *sorted(path for path in targets if not self.root.is_relative_to(path))]

    def _plugins_folders(self, protected: Sequence[Path]) -> list[Path]:
        """Return the folders among the protected ones that the user gave the plugin to write in."""
        shared = []
        settings = self._settings
        for name in filter(None, [settings.data_dir, settings.cache_dir, self.folder.parent]):
            folder = Path(name).resolve()
            if any(path in folder.parents for path in protected):
                folder.mkdir(parents=True, exist_ok=True)
                shared.append(folder)
        return shared

    def processes(self) -> list[psutil.Process]:
        """Return the program and its descendants."""
        if self._process and self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                program = psutil.Process(self._process.pid)
                return [program, *program.children(recursive=True)]
        return []

    def orphans(self) -> list[psutil.Process]:
        """Return the processes that have our temporary folder, even if their parent has ended."""
        ours = str(self.folder / "tmp")
        found = psutil.process_iter(["environ"])
        return [
            process for process in found if (process.info["environ"] or {}).get("TMPDIR") == ours
        ]

    def output(self) -> str:
        """Return all that the program has printed."""
        return self.as_in_tree((self.folder / "log").read_text(errors="replace"))

    def stop(self, seconds: float = 0) -> None:
        """Give the program this long to end on SIGTERM, then kill it and all that it started."""
        # A launcher such as torchrun takes its children out of the group that the janitor kills.
        family = self.processes()
        try:
            self._janitor.stop(seconds)
        finally:
            self._process = None
            for process in [*family, *self.orphans()]:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def close(self) -> None:
        self.stop()
        self._janitor.close()
        self.packages.release()


def _top_folders() -> list[Path]:
    folders = [path for path in Path("/").iterdir() if path.name not in _OF_THE_KERNEL]
    return sorted(path for path in folders if os.path.isdir(path) and not path.is_symlink())


def _links_out_of(root: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each symbolic link that leads out of `root` to a file or a folder, with its target."""
    folders = [root]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    target = Path(os.path.realpath(entry))
                    is_data = os.path.isfile(target) or os.path.isdir(target)
                    if is_data and not target.is_relative_to(root):
                        yield Path(entry), target
                elif entry.is_dir() and _is_worth_searching(Path(entry)):
                    folders.append(Path(entry))


def _is_worth_searching(folder: Path) -> bool:
    """Return False for large folders that hold no links to data. A mount may even be a bucket."""
    return not (folder.name == ".git" or os.path.ismount(folder) or is_environment(folder))


def cold_caches(variables: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Return the variables that lead to a home and a temporary folder in `scratch`.

    That home has links to all that is in the real one, but for its caches.
    """
    real_home = Path(variables.get("HOME") or Path.home())
    real_cache = Path(variables.get("XDG_CACHE_HOME") or real_home / ".cache")
    home = scratch / "home"
    cache = home / ".cache"
    folders = {"HOME": home, "XDG_CACHE_HOME": cache, "TMPDIR": scratch / "tmp"}
    for name in {*variables.keys() & _CACHE_VARIABLES, "HF_DATASETS_CACHE"}:
        folders[name] = cache / name
    if not home.exists():
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(real_home) if os.access(real_home, os.R_OK) else ():
            if name not in _CACHES_IN_HOME:
                (home / name).symlink_to(real_home / name)
        for name in _KEPT.split():
            if os.path.isdir(real_cache / name):
                (cache / name).symlink_to(real_cache / name)
    return {name: str(folder) for name, folder in folders.items()}
