"""The pytest process that runs in the base revision's checkout."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ..results.errors import PipelineError, SettingError
from ..results.result import Difference
from ..settings import BASE_VARIABLE, SessionSettings
from .checkout import Revision
from .lending import Loan
from .messages import Goal, Greeting, Reply, Start
from .workspace import Workspace

_log = logging.getLogger(__name__)

_AS_A_SCRIPT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module('pytest', run_name='__main__', alter_sys=True)"
)
"""Runs pytest as its own script does, without the current folder on sys.path."""

# These bound what an error quotes of a dead base's output, which is enough for one exception.
_LAST_LINES = 6
_LONGEST_QUOTE = 600
_UP_TO_THE_TESTS = re.compile(r".*\bcollected \d+ items?( / \d+ (de)?selected)* ?")

# The base's fixtures get this long to tear down: at the end of a test, and after SIGTERM.
_SECONDS_TO_LEAVE = 30.0
_SECONDS_TO_CLEAN_UP = 5.0
_SECONDS_TO_EXIT = 2.0
"""A base that has closed its connection gets this long to exit with a status of its own."""
_POLL_SECONDS = 0.2


def _is_script() -> bool:
    return Path(sys.argv[0]).name in ("pytest", "py.test")


def _first_environment() -> dict[str, str]:
    """Return the variables from before any conftest.py, whose changes are not for the base.

    A program that calls `pytest.main()` may have set variables for it, and the base needs those.
    """
    if _is_script() or Path(sys.argv[0]).parts[-2:] == ("pytest", "__main__.py"):
        with contextlib.suppress(psutil.Error, OSError):
            first = psutil.Process().environ()
            if "PATH" in first:  # Setting a process title overwrites them.
                return first
    return dict(os.environ)


def _interpreter_arguments() -> list[str]:
    """Return the arguments with which Python starts pytest as it was started here."""
    arguments = []
    for name, value in sys._xoptions.items():  # noqa: SLF001
        arguments.append(f"-X{name}" if value is True else f"-X{name}={value}")
    if sys.flags.optimize:
        arguments.append("-O" if sys.flags.optimize == 1 else "-OO")
    # Unlike `pytest`, `python -m pytest` imports from the current folder.
    if _is_script() or getattr(sys.flags, "safe_path", False):
        return [*arguments, "-c", _AS_A_SCRIPT]
    return [*arguments, "-m", "pytest"]


@dataclass(frozen=True)
class Invocation:
    """How the candidate's pytest was started, so that the base's can start alike."""

    arguments: Sequence[str]
    tests: Sequence[str]
    """The arguments that name folders, files and tests."""
    folder: Path
    root: Path
    has_cache: bool
    files: Sequence[Path] = ()
    """Further test files for the base to collect."""
    environment: Mapping[str, str] = field(default_factory=_first_environment)
    launcher: Sequence[str] = field(default_factory=_interpreter_arguments)

    def anchored_arguments(self, tree: Path) -> list[str]:
        """Return the arguments, with each path into or out of the working tree made absolute.

        From the base's folder, such a relative path would lead elsewhere.
        """

        def anchored(argument: str) -> str:
            name, separator, test = argument.partition("::")
            path = Path(os.path.abspath(self.folder / name))
            is_inside = self.folder.resolve().is_relative_to(tree) and ".." not in Path(name).parts
            is_path = argument in self.tests or (os.sep in name and not name.startswith("-"))
            if is_path and not is_inside and os.path.exists(path):
                return f"{path}{separator}{test}"
            return argument

        return [anchored(argument) for argument in self.arguments]


class BaseDied(PipelineError):
    """The base's pytest has ended, and the message quotes its last output."""


class BaseProcess:
    """Checks the base out on first use, and starts, asks and stops its pytest."""

    def __init__(
        self, revision: Revision, settings: SessionSettings, loan: Loan | None = None
    ) -> None:
        self.revision = revision
        self._loan = loan
        self.warnings: list[str] = []
        self.changed_packages: list[Difference] = []
        self._settings = settings
        self._pids: list[int] = []
        self._workspace: Workspace | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False

    @property
    def pids(self) -> list[int]:
        """Its processes as of its last reply. They stand still until the next request."""
        return [*self._pids, self._workspace.janitor_pid] if self._workspace else self._pids

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_ready(self) -> bool:
        return self.is_running and self._is_ready

    def _check_out(self) -> Workspace:
        if not self._workspace:
            self._workspace = Workspace(self.revision.root, self.revision, self._settings)
            self.warnings = self._workspace.warnings
            try:
                self._workspace.install_packages(sys.executable)
            except BaseException:
                self.close()
                raise
            self.changed_packages = self._workspace.packages.changes
            if self._loan:
                self._lend(self._loan, self._workspace)
        return self._workspace

    def _lend(self, loan: Loan, workspace: Workspace) -> None:
        try:
            loan.write(self.revision, workspace.checkout)
        except OSError as error:
            self.close()
            raise SettingError(f"could not lend today's tests to the base: {error}") from None

    def moved(self, path: str | Path) -> str:
        return self._check_out().moved(path)

    def in_checkout(self, file: Path) -> str:
        """Return the checkout's counterpart of a file, which the working tree may have lost."""
        if file.exists():
            return self.moved(file)
        return str(self._check_out().checkout / file.relative_to(self.revision.root))

    def as_in_tree(self, text: str) -> str:
        return self._check_out().as_in_tree(text)

    def start(self, invocation: Invocation) -> None:
        """Start the base's pytest without waiting, so that both sides collect at the same time."""
        workspace = self._check_out()
        os.makedirs(workspace.moved(invocation.root), exist_ok=True)
        command = [
            self._settings.base_python or sys.executable,
            *invocation.launcher,
            *self._pytest_arguments(invocation, workspace.folder),
        ]
        variables = workspace.environment(invocation.environment)
        our_end, its_end = socket.socketpair()
        self._connection = Connection(our_end.detach())
        variables[BASE_VARIABLE] = str(its_end.fileno())
        with its_end:
            self._process = workspace.start(
                command, invocation.folder, variables, pass_fds=[its_end.fileno()]
            )
        self._pids = [self._process.pid]
        self._is_ready = False
        settings = _without_reports_and_gate(self._settings)
        checkout = workspace.checkout
        files = tuple(map(self.in_checkout, invocation.files))
        greeting = Greeting(settings, os.getpid(), workspace.folder, checkout, workspace.root)
        self._send(replace(greeting, files=files, is_lent=bool(self._loan)))
        _log.debug("the base runs in %s as process %d", checkout, self._process.pid)

    def _pytest_arguments(self, invocation: Invocation, scratch: Path) -> list[str]:
        arguments = [self.moved(word) for word in invocation.anchored_arguments(self.revision.root)]
        added = [f"--rootdir={self.moved(invocation.root)}", f"--basetemp={scratch}/pytest"]
        if invocation.has_cache:
            added.append(f"-ocache_dir={scratch}/cache")
        if self._loan and self._loan.configuration:
            added += ["-c", self.moved(self._loan.configuration)]
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return [*arguments[:end], *added, *arguments[end:]]

    def wait_until_ready(self, seconds: float) -> None:
        if not self._is_ready:
            self._receive(seconds)
            self._is_ready = True

    def ask(self, message: Start | Goal, seconds: float) -> Reply:
        """Return the base's reply. After `BaseDied` or `TimeoutError`, the process is gone."""
        self._send(message)
        return self._receive(seconds)

    def release(self, seconds: float = _SECONDS_TO_LEAVE) -> None:
        """End the base's test, or between tests its session."""
        with contextlib.suppress(BaseDied, TimeoutError):
            self._send(None)
            self._receive(min(max(seconds, _SECONDS_TO_CLEAN_UP), _SECONDS_TO_LEAVE))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `_receive` finds out why.
            self._connection.send(message)

    def _receive(self, seconds: float) -> Reply:
        process = self._process
        assert process
        try:
            self._wait_for_message(process, time.monotonic() + seconds)
            reply: Reply = self._connection.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
            self.stop()
            message = f"its pytest ended with status {process.returncode}: {self._last_output()}"
            raise BaseDied(message) from None
        except BaseException:
            self.stop()
            raise
        self._pids = [member.pid for member in self._check_out().processes()]
        return reply

    def _wait_for_message(self, process: subprocess.Popen[bytes], deadline: float) -> None:
        # The base's workers hold the connection open too, so its end would not show there.
        while not self._connection.poll(min(_POLL_SECONDS, max(0.0, deadline - time.monotonic()))):
            if process.poll() is not None:
                raise EOFError
            if time.monotonic() >= deadline:
                raise TimeoutError

    def _last_output(self) -> str:
        output = self._check_out().output()
        lines = [line.strip() for line in output.splitlines() if line.strip()]
        text = _UP_TO_THE_TESTS.sub("", " ".join(lines[-_LAST_LINES:]))
        return text if len(text) <= _LONGEST_QUOTE else f"...{text[-_LONGEST_QUOTE:]}"

    def stop(self) -> None:
        """End the base's processes, and keep the checkout."""
        if not (self._workspace and self._process):
            return
        try:
            # Once it is ready, its fixtures may hold what no kill takes away.
            self._workspace.stop(_SECONDS_TO_CLEAN_UP if self._is_ready else 0)
        finally:
            self._connection.close()
            self._process = None
            self._pids = []

    def close(self) -> None:
        """End the base's processes, and remove the checkout."""
        self.stop()
        if self._workspace:
            self._workspace.close()
            self._workspace = None


def _without_reports_and_gate(settings: SessionSettings) -> SessionSettings:
    return replace(
        settings,
        json=None,
        html=None,
        markdown=None,
        speedscope=None,
        headroom=False,
        against=None,
        base_python=None,
        budget=None,
        strict=False,
    )
