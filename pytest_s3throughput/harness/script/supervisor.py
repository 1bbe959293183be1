"""Runs the command as a shell would, and ends it when its time is up."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from .records import Folder

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL = 0.1
_REPORTING, _ENDING = 30.0, 10.0
LONGEST_START = 300.0
"""How long a run with a time limit waits for a first loop."""


class _Canary:
    """Dies of any signal that our whole group gets, as from a terminal, and so the script too."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    def has_died(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL)
        return self._process.returncode is not None

    def close(self) -> None:
        self._process.communicate()


@contextlib.contextmanager
def _caught() -> Iterator[list[int]]:
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in _SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup, which the script inherits
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Supervisor:
    def __init__(
        self, folder: Folder, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        shutil.copy(Path(__file__).with_name("sitecustomize.py"), folder.path)
        paths = filter(None, [str(folder.path), variables.get("PYTHONPATH")])
        self._variables = {**variables, "PYTHONPATH": os.pathsep.join(paths)}
        self._folder, self._command = folder, command
        self.was_stopped = False

    def run(self, seconds: float | None) -> int:
        """Returns the command's exit code, as a shell gives it; 0 if its time was up."""
        with _caught() as received:
            self._canary = _Canary()
            try:
                self._process = subprocess.Popen(
                    self._command, env=self._variables, close_fds=False
                )
                self._wait(received, seconds)
            finally:
                self._canary.close()
        code = self._process.returncode
        return 0 if self.was_stopped else code if code >= 0 else 128 - code

    def _wait(self, received: list[int], seconds: float | None) -> None:
        deadline, has_begun = time.monotonic() + LONGEST_START + (seconds or 0), False
        while self._process.poll() is None:
            time.sleep(_POLL)
            while received:
                self._pass_on(received.pop(0))
            if seconds and not has_begun and self._folder.pids():
                deadline, has_begun = time.monotonic() + seconds, True
            if seconds and time.monotonic() > deadline:
                self._stop()

    def _pass_on(self, number: int) -> None:
        if self._canary.has_died():
            self._canary.close()
            self._canary = _Canary()
            return
        if number != signal.SIGINT:  # Python does not live through those to report
            self._collect(_ENDING / 2)
        self._process.send_signal(number)

    def _collect(self, seconds: float) -> None:
        folder = self._folder
        folder.ask_to_finish()
        _until(lambda: not any(map(_is_running, folder.pids() - folder.pids("final"))), seconds)

    def _stop(self) -> None:
        self._collect(_REPORTING)
        if self._process.poll() is not None:
            return
        self.was_stopped = True
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
            # A shell passes nothing on, and a launcher does for the groups that it has made.
            scripts = [one for one in family if one.pid in self._folder.pids()]
            pids = [self._process.pid, *(one.pid for one in scripts)]
            # First as Ctrl-C would, so that the script's files are flushed and closed.
            for number, those in (
                (signal.SIGINT, _in_our_group(scripts)),
                (signal.SIGTERM, scripts),
            ):
                self._process.send_signal(number)
                _signal_all(those, number)
                _until(lambda: not any(map(_is_running, pids)), _ENDING)
            _signal_all(family, signal.SIGKILL)
        self._process.kill()
        self._process.wait()


def _in_our_group(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(OSError):
            found += [process] * (os.getpgid(process.pid) == os.getpgrp())
    return found


def _signal_all(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _until(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL / 5)
