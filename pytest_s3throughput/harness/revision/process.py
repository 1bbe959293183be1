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
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ...history import revisions
from ...model.errors import PipelineError
from ...model.units import redact
from ...runtime import redirect
from ...runtime.scratch import Scratch
from ...storage.disk import Disk
from ..flags import BASE_VARIABLE
from ..settings import SessionSettings
from .invocation import Invocation
from .janitor import Janitor
from .messages import Goal, Greeting, Reply, Start
from .protection import launcher_for_base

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
