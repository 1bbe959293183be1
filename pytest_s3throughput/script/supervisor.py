"""Runs a script as a shell would, with our hooks in each of its Pythons."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from ..hooks import children
from ..runtime import POLL_SECONDS
from .records import Event, Folder, State
from .time_limit import TimeLimit, is_running

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FIRST_PROGRESS = 15.0
_SECONDS_BETWEEN_PROGRESS = 60.0
"""A short script gets no line of progress, and a day's log has only 1,440 more lines."""
_SECONDS_TO_REPORT = 5.0
"""A scheduler that sends SIGTERM allows 10 s or more, and the script needs some of them."""


class Ending(NamedTuple):
    code: int
    """The exit code as a shell gives it, or 0 if the script's time was up."""
    why_stopped: str | None


class _Canary:
    """A process that tells whether a signal went to our whole group, as a terminal's Ctrl-C does.

    If it dies of the signal, the script has had that signal too, and must not get it twice.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    def has_died(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(POLL_SECONDS)
        return self._process.returncode is not None

    def close(self) -> None:
        self._process.communicate()


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in _SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # The script inherits that, as under nohup.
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
        children.link_sitecustomize(folder.path)
        python_path = children.python_path_with(str(folder.path), variables.get("PYTHONPATH"))
        self._variables = {
            **variables,
            "PYTHONPATH": python_path,
            children.SITE_VARIABLE: str(folder.path),
        }
        self._folder = folder
        self._command = command

    def run(
        self,
        seconds: float | None,
        say: Callable[[str], None],
        meanwhile: Callable[[], object],
        show_progress: Callable[[Folder], object],
    ) -> Ending:
        """Run the script to its end. `meanwhile` is called once, while the script starts up."""
        with _caught_signals() as received:
            self._canary = _Canary()
            try:
                self._script = subprocess.Popen(self._command, env=self._variables, close_fds=False)
                limit = TimeLimit(self._folder, seconds, self._script.pid, say) if seconds else None
                meanwhile()
                progress_due = time.monotonic() + _FIRST_PROGRESS
                while self._script.poll() is None:
                    time.sleep(POLL_SECONDS)
                    while received:
                        self._pass_on(received.pop(0))
                    if limit:
                        limit.poll()
                    if time.monotonic() > progress_due:
                        show_progress(self._folder)
                        progress_due = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
            finally:
                self._canary.close()
        if limit and limit.outcome:
            return Ending(0, limit.outcome)
        code = self._script.returncode
        return Ending(code if code >= 0 else 128 - code, None)

    def _pass_on(self, number: int) -> None:
        if self._canary.has_died():  # The script has had this signal already.
            self._canary.close()
            self._canary = _Canary()
            return
        if number != signal.SIGINT:  # Python does not live through the others to report.
            self._collect_reports()
        self._script.send_signal(number)

    def _collect_reports(self) -> None:
        self._folder.mark(Event.FINISH)
        deadline = time.monotonic() + _SECONDS_TO_REPORT
        while self._is_a_report_missing() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 5)

    def _is_a_report_missing(self) -> bool:
        for pid in self._folder.pids(State.MEASURING) - self._folder.pids(State.REPORTED):
            with contextlib.suppress(psutil.NoSuchProcess):
                if is_running(psutil.Process(pid)):
                    return True
        return False
