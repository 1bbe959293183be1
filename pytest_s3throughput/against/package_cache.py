"""Installs packages into cached folders, with the user's own pip or uv.

A folder holds what one run of the installer gave, and is named by what was asked. It is filled
under another name and then renamed, so one that exists is whole. Its users hold a shared lock.
"""

from __future__ import annotations

import contextlib
import csv
import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ..results.errors import ThroughputError
from ..results.redaction import redact
from ..runtime import scratch
from .requirements import Need

_TARGET = "site-packages"
"""This name makes the redirect leave the folder alone, even inside the working tree."""
_KEY = re.compile(r"[0-9a-f]{32}")
_SECONDS_TO_INSTALL = 1200
"""This is enough to download torch with its CUDA libraries at a few MB/s."""
_LAST_LINES = 4
"""pip and uv both say what went wrong in this many lines."""
_CONSTRAINT_VARIABLES = ("PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_OVERRIDE")


class PackagesError(ThroughputError):
    """The base cannot be given its own packages. The message says why, and what to do."""


@dataclass(frozen=True)
class Installer:
    """Installs for one interpreter, and never into its environment."""

    python: str
    platform: str
    """The ABI and the machine. Interpreters that agree on them can share installed packages."""
    has_pip: bool
    prefers_uv: bool
    tree: Path

    def command(self, target: Path, requirements: Path) -> list[str]:
        common = ["--no-deps", "--target", str(target), "-r", str(requirements)]
        beside = os.path.dirname(self.python)
        uv = os.environ.get("UV") or shutil.which("uv") or shutil.which("uv", path=beside)
        if uv and (self.prefers_uv or not self.has_pip):
            # Without bytecode the base would start more slowly, which could hide a regression.
            return [uv, "pip", "install", "--python", self.python, "--compile-bytecode", *common]
        install = ["install", "--no-input", "--no-user", "--disable-pip-version-check", *common]
        if self.has_pip:
            return [self.python, "-m", "pip", *install]
        if importlib.util.find_spec("pip"):
            return [sys.executable, "-m", "pip", "--python", self.python, *install]
        raise PackagesError(f"{self.python} has no pip, and uv is not on PATH: install either")

    def variables(self) -> dict[str, str]:
        """Return the environment without the tree's constraint files, which forbid old versions."""
        variables = dict(os.environ)
        for name in _CONSTRAINT_VARIABLES:
            files = variables.get(name, "").split()
            kept = [file for file in files if "://" in file or not self._is_in_tree(file)]
            if kept != files:
                variables[name] = " ".join(kept) or os.devnull
        return variables

    def _is_in_tree(self, file: str) -> bool:
        return Path(file).resolve().is_relative_to(self.tree)


def files_of(distribution: metadata.Distribution) -> list[str]:
    """Return the files that the distribution put in site-packages, without bytecode."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    names = [row[0] for row in rows if row]
    return [name for name in names if not re.match(r"\.\./|/|bin/|(.*/)?__pycache__/", name)]


class PackageCache:
    """The cached folders. Those that `get` has returned are in use until `release`."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))
        self._in_use = contextlib.ExitStack()

    def release(self) -> None:
        self._in_use.close()

    def get(self, needs: Sequence[Need], installer: Installer) -> Path:
        """Return a folder with just these packages, which must all have the same options."""
        lines = [" --hash=".join([str(need), *need.hashes]) for need in needs]
        request = "\n".join([*needs[0].options, *sorted(lines), ""])
        key = hashlib.sha256(f"{installer.platform}\n{request}".encode()).hexdigest()
        entry = self.folder / key[:32]
        try:
            if not self._take(entry):
                self.folder.mkdir(parents=True, exist_ok=True)
                # Ranks and xdist's workers all come here at once, and one download will do.
                with _locked(self.folder, fcntl.LOCK_EX):
                    scratch.sweep(self.folder)
                    if not self._take(entry):
                        self._install(request, installer, entry, needs)
                        self._in_use.enter_context(_locked(entry, fcntl.LOCK_SH))
        except OSError as error:
            raise PackagesError(
                f"the base's packages could not be installed in {self.folder} ({error}): "
                "name a folder that has room with --s3-data-dir"
            ) from None
        return entry / _TARGET

    def _take(self, entry: Path) -> bool:
        """Lock the folder if it is whole, and say so. A cleaner of old files may damage it."""
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as lock:
            lock.enter_context(_locked(entry, fcntl.LOCK_SH))
            files = [files_of(distribution) for distribution in self.distributions(entry)]
            paths = (entry / _TARGET / name for names in files for name in names)
            if files and all(files) and all(map(os.path.lexists, paths)):
                self._in_use.enter_context(lock.pop_all())
                return True
        return False

    def _install(
        self, request: str, installer: Installer, entry: Path, needs: Sequence[Need]
    ) -> None:
        what = redact(", ".join(map(str, needs)))
        print(f"s3throughput: installing the base's {what}", file=sys.stderr, flush=True)
        work = scratch.Scratch("packages", self.folder)
        with contextlib.closing(scratch.Janitor(work)) as janitor:
            requirements = work.path / "requirements.txt"
            requirements.write_text(request, encoding="utf-8")
            (work.path / "tmp").mkdir()
            command = installer.command(work.path / "new" / _TARGET, requirements)
            variables = installer.variables()
            variables |= {"TMPDIR": str(work.path / "tmp"), "GIT_TERMINAL_PROMPT": "0"}
            with open(work.path / "log", "wb") as log:
                process = janitor.start(
                    command, env=variables, stdout=log, stderr=log, start_new_session=True
                )
            try:
                failure = (
                    _last_words(work.path / "log") if process.wait(_SECONDS_TO_INSTALL) else ""
                )
            except subprocess.TimeoutExpired:
                failure = f"it had not ended after {_SECONDS_TO_INSTALL} s"
            if failure:
                program = "uv" if command[1] == "pip" else "pip"
                raise PackagesError(
                    f"{program} could not install the base's {what} ({redact(failure)}): "
                    f"fix that in {program}'s settings or its index"
                )
            with contextlib.suppress(FileNotFoundError):
                entry.rename(work.path / "damaged")
            (work.path / "new").rename(entry)

    def entries(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if _KEY.fullmatch(path.name))

    def distributions(self, entry: Path) -> list[metadata.Distribution]:
        return [metadata.PathDistribution(path) for path in entry.glob(f"{_TARGET}/*.dist-info")]

    def hold(self, entry: Path) -> contextlib.AbstractContextManager[None]:
        """Keep runs from taking the folder. Raises `BlockingIOError` if one uses it."""
        return _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def delete(self, entry: Path) -> None:
        """Move the folder away first, so that nobody finds half of it."""
        with scratch.Scratch("packages", self.folder) as waste:
            entry.rename(waste / "deleted")


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise
        except OSError:
            pass  # Some network file systems lock no folder.
        yield
    finally:
        os.close(descriptor)


def _last_words(log: Path) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if line.startswith("ERROR:")]
    return " ".join((errors or lines)[-_LAST_LINES:]) or "it said nothing"
