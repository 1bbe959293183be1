"""The base revision's checkout, and the pytest process that runs in it."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ...history import revisions
from ...model.errors import PipelineError, SettingError
from ...model.units import redact
from ...runtime import redirect
from ...runtime.scratch import Scratch
from ...storage.disk import Disk
from ..flags import BASE_VARIABLE
from ..settings import SessionSettings
from .messages import Goal, Greeting, Reply, Start

_log = logging.getLogger(__name__)
_LAST_LINES = 6
_SECONDS_TO_LEAVE = 30


@dataclass(frozen=True)
class Invocation:
    """Of the candidate's pytest."""

    arguments: Sequence[str]
    folder: Path
    root: Path
    environment: Mapping[str, str]


class BaseDied(PipelineError):
    pass


class BaseProcess:
    def __init__(self, revision: revisions.Revision, settings: SessionSettings) -> None:
        self.revision, self._settings = revision, settings
        self.warnings: list[str] = []
        self.pids: list[int] = []
        """With its workers, as of its last reply. They stand still until the next."""
        self._scratch: Scratch | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False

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
            with Disk.temporary().writing():
                checkout.parent.mkdir()
                self.warnings = revisions.check_out(self.revision, checkout)
        return checkout

    def moved(self, path: str | Path) -> str:
        return redirect.moved(str(path), self.revision.root, self._checkout())

    def start(self, invocation: Invocation) -> None:
        """Does not wait, so that both sides collect at the same time."""
        checkout = self._checkout()
        folder = checkout.parent.parent
        for name in (self.moved(invocation.folder), self.moved(invocation.root), folder / "tmp"):
            os.makedirs(name, exist_ok=True)
        arguments = [*map(self.moved, invocation.arguments)]
        end = arguments.index("--") if "--" in arguments else len(arguments)
        arguments[end:end] = [
            f"--rootdir={self.moved(invocation.root)}",
            f"--basetemp={folder}/pytest",
            f"-ocache_dir={folder}/cache",
        ]
        python = self._settings.base_python or sys.executable
        ours, theirs = socket.socketpair()
        self._connection, self._log = Connection(ours.detach()), folder / "log"
        variables = redirect.environment(
            self.revision.root, checkout, folder, invocation.environment
        )
        variables |= {BASE_VARIABLE: str(theirs.fileno()), "TMPDIR": str(folder / "tmp")}
        with theirs, open(self._log, "wb") as log:
            try:
                self._process = subprocess.Popen(
                    [python, "-m", "pytest", *arguments],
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
            except OSError as error:
                raise SettingError(f"cannot run {python}: {error.strerror}") from None
        self.pids, self._is_ready = [self._process.pid], False
        quiet = replace(self._settings, json=None, html=None, markdown=None, budget=None)
        self._send(Greeting(replace(quiet, against=None, base_python=None), os.getpid(), folder))
        _log.debug("the base runs in %s as process %d", checkout, self._process.pid)

    def wait_until_ready(self, seconds: float) -> None:
        if not self._is_ready:
            self._receive(seconds)
            self._is_ready = True

    def ask(self, message: Start | Goal, seconds: float) -> Reply:
        """Raises `BaseDied` or `TimeoutError`, after which the process is gone."""
        self._send(message)
        return self._receive(seconds)

    def release(self) -> None:
        """Ends the base's test, or between tests its session."""
        with contextlib.suppress(BaseDied, TimeoutError):
            self._send(None)
            self._receive(_SECONDS_TO_LEAVE)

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
            lines = [line.strip() for line in self._log.read_text(errors="replace").splitlines()]
            said = self.as_in_tree(" ".join([*filter(None, lines)][-_LAST_LINES:]))
            raise BaseDied(f"its pytest ended with status {process.returncode}: {said}") from None
        except BaseException:
            self.stop()
            raise
        self.pids = [process.pid, *(one.pid for one in self._descendants())]
        return reply

    def as_in_tree(self, text: str) -> str:
        """Without the path of the checkout, which will be gone when anyone reads it."""
        return redact(text.replace(f"{self._checkout()}{os.sep}", ""))

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pids[0]).children(recursive=True)
        return []

    def stop(self) -> None:
        if process := self._process:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._connection.close()
            self._process, self.pids = None, []

    def close(self) -> None:
        self.stop()
        if self._scratch:
            self._scratch.remove()
            self._scratch = None
