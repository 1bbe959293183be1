"""The base revision's checkout, and the pytest process that runs in it."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ..options import BASE_VARIABLE
from ..results.errors import PipelineError, SettingError
from ..results.redaction import redact
from ..runtime.disk import Disk
from ..runtime.scratch import Scratch
from ..settings import SessionSettings
from . import checkout as revisions
from . import redirect, write_protection
from .janitor import Janitor
from .messages import Goal, Greeting, Reply, Start
from .untracked import is_environment, some

# How the candidate's pytest was started, so that the base's can start alike.

_AS_A_SCRIPT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module('pytest', run_name='__main__', alter_sys=True)"
)


def _is_script() -> bool:
    return Path(sys.argv[0]).name in ("pytest", "py.test")


def _first_environment() -> dict[str, str]:
    """From before any conftest.py was imported: what the candidate's code sets is not the base's.

    A program that calls `pytest.main()` may have set variables for it, and the base needs those.
    """
    if _is_script() or Path(sys.argv[0]).parts[-2:] == ("pytest", "__main__.py"):
        with contextlib.suppress(psutil.Error, OSError):
            if "PATH" in (first := psutil.Process().environ()):  # a process title overwrites it
                return first
    return dict(os.environ)


def _launcher() -> list[str]:
    """The interpreter's arguments. Unlike `pytest`, `python -m` imports from the current folder."""
    options = sys._xoptions.items()  # noqa: SLF001
    flags = [f"-X{name}" + f"={value}" * (value is not True) for name, value in options]
    flags += ["-O"] * sys.flags.optimize
    is_safe = _is_script() or getattr(sys.flags, "safe_path", False)
    return [*flags, *(["-c", _AS_A_SCRIPT] if is_safe else ["-m", "pytest"])]


@dataclass(frozen=True)
class Invocation:
    arguments: Sequence[str]
    tests: Sequence[str]
    """The arguments that name folders, files and tests."""
    folder: Path
    root: Path
    has_cache: bool
    environment: Mapping[str, str] = field(default_factory=_first_environment)
    launcher: Sequence[str] = field(default_factory=_launcher)

    def anchored_arguments(self, tree: Path) -> list[str]:
        """A relative path into or out of the working tree would lead elsewhere for the base."""

        def anchored(argument: str) -> str:
            name, separator, test = argument.partition("::")
            path = Path(os.path.abspath(self.folder / name))
            is_inside = self.folder.resolve().is_relative_to(tree) and ".." not in Path(name).parts
            is_path = argument in self.tests or (os.sep in name and not name.startswith("-"))
            if is_path and not is_inside and os.path.exists(path):
                return f"{path}{separator}{test}"
            return argument

        return [*map(anchored, self.arguments)]


# Keeps the base revision's code from changing the user's files.


def launcher_for_base(
    tree: Path, checkout: Path, scratch: Path, settings: SessionSettings
) -> list[str]:
    """Return the words to put before the base's command, so that it cannot change the tree.

    A link such as `out -> /scratch/out` is part of the tree to its user, so its target is
    protected too. The folders that the user gave the plugin to write in stay shared.
    """
    targets = {target for _, target in _links_out_of(tree) if not tree.is_relative_to(target)}
    protected = [tree, *sorted(targets)]
    shared = []
    for name in filter(None, [settings.data_dir, settings.cache_dir, scratch.parent]):
        folder = Path(name).resolve()
        if any(path in folder.parents for path in protected):
            folder.mkdir(parents=True, exist_ok=True)
            shared.append(folder)
    try:
        return write_protection.launcher(protected, shared, scratch.resolve())
    except write_protection.NoProtectionError as error:
        lent = sorted(str(link.relative_to(checkout)) for link, _ in _links_out_of(checkout))
        if not lent:  # Nothing in the checkout leads to a file of the user's.
            return []
        raise SettingError(
            f"the base's code could change your files ({some(lent)}), and this system cannot "
            f"protect them ({error}). Run on Linux 6.2 or later, or where user namespaces are "
            "allowed, or in a clone that has no untracked or ignored files"
        ) from None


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
    """Return False for what is large and holds no links to data. A mount may even be a bucket."""
    return not (folder.name == ".git" or os.path.ismount(folder) or is_environment(folder))


_log = logging.getLogger(__name__)
_LAST_LINES = 6
_LONGEST_QUOTE = 600
_UP_TO_THE_TESTS = re.compile(r".*\bcollected \d+ items?( / \d+ (de)?selected)* ?")
_SECONDS_TO_LEAVE = 30.0
_SECONDS_TO_CLEAN_UP = 5.0


class BaseDied(PipelineError):
    pass


class BaseProcess:
    def __init__(self, revision: revisions.Revision, settings: SessionSettings) -> None:
        self.revision, self._settings = revision, settings
        self.warnings: list[str] = []
        self._pids: list[int] = []
        self._scratch: Scratch | None = None
        self._janitor: Janitor | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False

    @property
    def pids(self) -> list[int]:
        """With its workers, as of its last reply. They stand still until the next."""
        return [*self._pids, self._janitor.pid] if self._janitor else self._pids

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_ready(self) -> bool:
        return self.is_running and self._is_ready

    def _checkout(self) -> Path:
        """Named like the working tree, since a package may take its name from that folder."""
        is_new = self._scratch is None
        self._scratch = self._scratch or Disk.temporary().scratch("base")
        checkout = self._scratch.path.resolve() / "tree" / (self.revision.root.name or "root")
        if is_new:
            try:
                self._janitor = Janitor(self._scratch.path)
                with Disk.temporary().writing():
                    checkout.parent.mkdir()
                    self.warnings = revisions.check_out(self.revision, checkout)
            except BaseException:
                self.close()  # or the next test would take half a checkout for the base
                raise
        return checkout

    def moved(self, path: str | Path) -> str:
        return redirect.moved(str(path), self.revision.root, self._checkout())

    def start(self, invocation: Invocation) -> None:
        """Does not wait, so that both sides collect at the same time."""
        checkout = self._checkout()
        folder = checkout.parent.parent
        for name in (self.moved(invocation.folder), self.moved(invocation.root), folder / "tmp"):
            os.makedirs(name, exist_ok=True)
        arguments = [*map(self.moved, invocation.anchored_arguments(self.revision.root))]
        end = arguments.index("--") if "--" in arguments else len(arguments)
        arguments[end:end] = [
            f"--rootdir={self.moved(invocation.root)}",
            f"--basetemp={folder}/pytest",
            *[f"-ocache_dir={folder}/cache"] * invocation.has_cache,
        ]
        python = self._settings.base_python or sys.executable
        launcher = launcher_for_base(self.revision.root, checkout, folder, self._settings)
        ours, theirs = socket.socketpair()
        self._connection, self._log = Connection(ours.detach()), folder / "log"
        variables = redirect.environment(
            self.revision.root, checkout, folder, invocation.environment
        )
        variables |= {BASE_VARIABLE: str(theirs.fileno()), "TMPDIR": str(folder / "tmp")}
        with theirs, open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [*launcher, python, *invocation.launcher, *arguments],
                cwd=self.moved(invocation.folder),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                # It outlives a kill of our group, to clean up. A session of its own would
                # get another share of the cores than ours, under Linux's autogroups.
                preexec_fn=os.setpgrp,
            )
        self._pids, self._is_ready = [self._process.pid], False
        assert self._janitor
        self._janitor.watch(self._process.pid)
        quiet = replace(self._settings, json=None, html=None, markdown=None, speedscope=None)
        quiet = replace(quiet, headroom=False)
        ungated = replace(quiet, against=None, base_python=None, budget=None, strict=False)
        self._send(Greeting(ungated, os.getpid(), folder, checkout, self.revision.root))
        _log.debug("the base runs in %s as process %d", checkout, self._process.pid)

    def wait_until_ready(self, seconds: float) -> None:
        if not self._is_ready:
            self._receive(seconds)
            self._is_ready = True

    def ask(self, message: Start | Goal, seconds: float) -> Reply:
        """Raises `BaseDied` or `TimeoutError`, after which the process is gone."""
        self._send(message)
        return self._receive(seconds)

    def release(self, seconds: float = _SECONDS_TO_LEAVE) -> None:
        """Ends the base's test, or between tests its session."""
        with contextlib.suppress(BaseDied, TimeoutError):
            self._send(None)
            self._receive(min(max(seconds, _SECONDS_TO_CLEAN_UP), _SECONDS_TO_LEAVE))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `_receive` finds out why
            self._connection.send(message)

    def _receive(self, seconds: float) -> Reply:
        process, deadline = self._process, time.monotonic() + seconds
        assert process
        try:
            # Its workers hold the connection open too, so its end would not show there.
            while not self._connection.poll(min(0.2, max(0.0, deadline - time.monotonic()))):
                if process.poll() is not None:
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise TimeoutError
            reply: Reply = self._connection.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            self.stop()
            lines = map(str.strip, self._log.read_text(errors="replace").splitlines())
            text = " ".join([*filter(None, lines)][-_LAST_LINES:])
            said = self.as_in_tree(_UP_TO_THE_TESTS.sub("", text))
            said = said if len(said) <= _LONGEST_QUOTE else f"...{said[-_LONGEST_QUOTE:]}"
            raise BaseDied(f"its pytest ended with status {process.returncode}: {said}") from None
        except BaseException:
            self.stop()
            raise
        self._pids = [process.pid, *(one.pid for one in self._descendants())]
        return reply

    def as_in_tree(self, text: str) -> str:
        """Without the path of the checkout, which will be gone when anyone reads it."""
        return redact(text.replace(f"{self._checkout()}{os.sep}", ""))

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._pids[0]).children(recursive=True)
        return []

    def stop(self) -> None:
        if not (process := self._process):
            return
        try:
            if self._is_ready:  # its fixtures may hold what no kill takes away
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_CLEAN_UP)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._connection.close()
            self._process, self._pids = None, []
            if self._janitor:
                self._janitor.watch(None)

    def close(self) -> None:
        self.stop()
        if self._scratch:
            self._scratch.remove()
            self._scratch = None
        if self._janitor:
            self._janitor.dismiss()
            self._janitor = None
