"""Runs the command as a shell would, and ends it when its time is up."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil

from ...storage.backends.guard import SITE_FOLDER
from .records import Folder
from .time_limit import TimeLimit, is_running

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL = 0.1
_SECONDS_TO_REPORT = 5.0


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
        (folder.path / "sitecustomize.py").symlink_to(os.path.join(SITE_FOLDER, "sitecustomize.py"))
        paths = filter(None, [str(folder.path), variables.get("PYTHONPATH")])
        self._variables = {**variables, "PYTHONPATH": os.pathsep.join(paths)}
        self._folder, self._command = folder, command
        self.why_stopped: str | None = None

    def run(self, seconds: float | None, say: Callable[[str], None]) -> int:
        """Returns the command's exit code, as a shell gives it; 0 if its time was up."""
        with _caught() as received:
            self._canary = _Canary()
            try:
                self._process = subprocess.Popen(
                    self._command, env=self._variables, close_fds=False
                )
                pid = self._process.pid
                limit = TimeLimit(self._folder, seconds, pid, say) if seconds else None
                self._wait(received, limit)
            finally:
                self._canary.close()
        self.why_stopped = limit.outcome if limit else None
        code = self._process.returncode
        return 0 if self.why_stopped else code if code >= 0 else 128 - code

    def _wait(self, received: list[int], limit: TimeLimit | None) -> None:
        while self._process.poll() is None:
            time.sleep(_POLL)
            while received:
                self._pass_on(received.pop(0))
            if limit:
                limit.poll()

    def _pass_on(self, number: int) -> None:
        if self._canary.has_died():
            self._canary.close()
            self._canary = _Canary()
            return
        if number != signal.SIGINT:  # Python does not live through those to report
            self._collect_reports()
        self._process.send_signal(number)

    def _collect_reports(self) -> None:
        self._folder.ask_to_finish()
        deadline = time.monotonic() + _SECONDS_TO_REPORT
        while self._is_a_report_missing() and time.monotonic() < deadline:
            time.sleep(_POLL / 5)

    def _is_a_report_missing(self) -> bool:
        for pid in self._folder.pids() - self._folder.pids("final"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if is_running(psutil.Process(pid)):
                    return True
        return False
