"""Fails a pipeline that has stopped, and says where each worker stands."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NoReturn

from ..results.units import format_seconds, format_size
from ..runtime.roles import PACKAGE, Role, role_of
from ..runtime.scratch import Scratch
from ..runtime.threads import current_frames
from .probes import shared_memory

# A pipeline's worker processes: why one was lost, and ending the rest.

STACK_SIGNAL = signal.SIGURG
"""Asks a worker for its stacks. Harmless to one that has no handler."""
STACKS_VARIABLE = "S3THROUGHPUT_STACKS_FILE"
_TORCH_LOST_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")
_TORCH_NO_ROOM = re.compile(r"/torch_\d+_\d+\w*>.*No space left")


def shared_memory_hint(allocation_failed: bool = False) -> str | None:
    usage = shared_memory()
    if not usage or not (allocation_failed or usage[1] - usage[0] < 64 * 2**20):
        return None
    return (
        f"/dev/shm is too small for the batches in flight ({format_size(usage[1] - usage[0])} free "
        f"of {format_size(usage[1])}). Enlarge it (docker run --shm-size), or lower the workers, "
        "prefetch_factor or batch_size."
    )


def cause_of(error: BaseException, workers: Sequence[BaseProcess], in_loader: bool) -> str | None:
    """Words for an error of torch's own about a lost worker or full shared memory."""
    if in_loader and _TORCH_NO_ROOM.search(str(error)):
        return shared_memory_hint(allocation_failed=True)
    # torch reports a worker's death from a signal handler, and so inside the step too.
    is_lost = isinstance(error, RuntimeError) and _TORCH_LOST_WORKER.match(str(error))
    if not is_lost and not (in_loader and isinstance(error, OSError | EOFError)):
        return None
    hints = {
        -signal.SIGKILL: "The usual cause is the kernel's out-of-memory killer; try fewer workers.",
        -signal.SIGBUS: shared_memory_hint(allocation_failed=True),
    }
    for worker in workers:
        # SIGTERM is how the survivors of any failure are ended.
        if (code := worker.exitcode or 0) < 0 and code != -signal.SIGTERM:
            name = signal.Signals(-code).name
            hint = hints.get(code) or ""
            return f"DataLoader worker (pid {worker.pid}) was killed by {name}. {hint}".strip()
    return "A DataLoader worker was lost." if is_lost else None


def kill(workers: Sequence[BaseProcess]) -> None:
    # torch reports a worker's death from a signal handler, at any line of ours.
    for end in (BaseProcess.terminate, BaseProcess.kill):
        for worker in workers:
            with contextlib.suppress(RuntimeError):
                end(worker)
        for worker in workers:
            with contextlib.suppress(RuntimeError):
                worker.join(1)


_ALARM = signal.SIGUSR2
"""SIGALRM belongs to pytest-timeout."""
_FRAMES_SHOWN = 8
_SECONDS_TO_CLEAN_UP = 5
"""The time until a stall is raised again. Cleaning up is no quicker under a short timeout."""
_PYTEST = ("_pytest.", "pluggy.")


class Stalled(BaseException):
    """Not an Exception, which torch's queue handling and users' retry loops would swallow."""


def force_out(frame: FrameType | None, report: str) -> NoReturn:
    """Raises `Stalled`, and again at the next line of each of the user's frames from `frame` up.

    No other exception leaves a loop with a bare `except`.
    """
    frames = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PYTEST) or Role.CATCHES_STALLS in role_of(module):
            break
        if module.partition(".")[0] not in (PACKAGE, *sys.stdlib_module_names):
            frames.append(frame)
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    trace, profile = sys.gettrace(), sys.getprofile()

    def on_line(_: FrameType, event: str, __: object) -> Any:
        if event == "line":
            raise Stalled(report)
        return on_line

    def arm(left: FrameType | None = None, event: str = "", _: object = None) -> None:
        # Python stops tracing when a trace function raises, so the profile function restarts it.
        is_out = event == "return" and left is frames[-1]
        sys.settrace(trace if is_out else lambda *_: None)
        sys.setprofile(profile if is_out else arm)
        for one in frames:
            one.f_trace = None if is_out else on_line

    if frames:
        arm()
    raise Stalled(report)


class Watchdog:
    """`progress` returns something that changes while the pipeline lives."""

    def __init__(
        self,
        timeout: float,
        progress: Callable[[], object],
        on_tick: Callable[[], None],
        awaited: str = "batch",
    ) -> None:
        self._awaited = awaited
        self._timeout, self._progress, self._on_tick = timeout, progress, on_tick
        self._done = threading.Event()
        self.report: str | None = None
        self._has_raised = False
        self._scratch: Scratch | None = None
        try:
            self._scratch = Scratch("stacks")
            self._stacks = open(self._scratch.path / "stacks", "a+")  # noqa: SIM115
        except OSError:  # a full TMPDIR costs only the workers' stacks
            self._stacks = open(os.devnull, "a+")  # noqa: SIM115
        os.environ[STACKS_VARIABLE] = self._stacks.name
        faulthandler.register(STACK_SIGNAL, self._stacks)  # forked workers inherit it
        with contextlib.suppress(ValueError):  # only the main thread can be interrupted
            self._previous = signal.signal(_ALARM, self._interrupt)
        self._thread = threading.Thread(target=self._run, name="s3throughput-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        if self._can_interrupt():
            with contextlib.suppress(ValueError):
                signal.signal(_ALARM, self._previous or signal.SIG_DFL)
        faulthandler.unregister(STACK_SIGNAL)
        os.environ.pop(STACKS_VARIABLE, None)
        self._stacks.close()
        if self._scratch:
            self._scratch.remove()

    def _can_interrupt(self) -> bool:
        return bool(signal.getsignal(_ALARM) == self._interrupt)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self.report and not self._done.is_set():
            if self._has_raised:
                force_out(frame, self.report)
            self._has_raised = True
            raise Stalled(self.report)

    def _run(self) -> None:
        seen, due = self._progress(), time.monotonic() + self._timeout
        while not self._done.wait(min(0.25, self._timeout / 4)):
            self._on_tick()
            # A batch after a swallowed stall does not cut the time for cleaning up short.
            if not self.report and (now := self._progress()) != seen:
                seen, due = now, time.monotonic() + self._timeout
            elif time.monotonic() >= due and self._can_interrupt():
                self.report = self.report or self._describe()
                signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)
                due = time.monotonic() + _SECONDS_TO_CLEAN_UP

    def _describe(self) -> str:
        lines = [
            f"the pipeline stalled: no {self._awaited} for {format_seconds(self._timeout)}. "
            "If it is only slow, raise its timeout=."
        ]
        lines += filter(None, [shared_memory_hint()])
        alike: dict[str, list[str]] = {}
        for worker in multiprocessing.active_children():
            alike.setdefault(self._stack_of(worker.pid or 0), []).append(str(worker.pid))
        for stack, pids in alike.items():
            lines += [f"Worker (pid {', '.join(pids)}), most recent call first:", stack]
        frame = current_frames()[threading.main_thread().ident or 0]
        own = "".join(reversed(traceback.format_stack(frame, _FRAMES_SHOWN)))
        return "\n".join([*lines, "The test itself, most recent call first:", own.rstrip()])

    def _stack_of(self, pid: int) -> str:
        with contextlib.suppress(OSError):
            self._stacks.truncate(0)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, STACK_SIGNAL)
        text = ""
        for _ in range(10):
            time.sleep(0.03)
            self._stacks.seek(0)
            previous, text = text, self._stacks.read()
            if text and text == previous:
                break
        threads = [block.splitlines()[1:] for block in text.strip().split("\n\n") if block]
        # The main thread is listed last. Of the others only our readers are of interest.
        readers = [t for t in threads[:-1] if any(" in read" in f or " in stream" in f for f in t)]
        shown = ["\n".join(frames[:_FRAMES_SHOWN]) for frames in threads[-1:] + readers[:1]]
        return "\n  -- and in a reading thread:\n".join(shown) or (
            "  (no stack: it is stopped, or was not forked from the test)"
        )
