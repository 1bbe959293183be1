"""Fails a pipeline that has stopped or lost a worker, and says where each worker stands."""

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
from ..runtime.threads import current_stacks
from .probes import shared_memory

STACK_SIGNAL = signal.SIGURG
"""This asks a worker for its stacks. It is harmless to one that has no handler."""
STACKS_VARIABLE = "S3THROUGHPUT_STACKS_FILE"
_TORCH_LOST_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")
_TORCH_NO_ROOM = re.compile(r"/torch_\d+_\d+\w*>.*No space left")
_ALARM = signal.SIGUSR2
"""SIGALRM belongs to pytest-timeout."""
_FRAMES_SHOWN = 8
"""This reaches from a blocked call up to the user's code, and keeps the report on one screen."""
_SECONDS_TO_CLEAN_UP = 5
"""A stall is raised again after this long, whatever the timeout, so that clean-up can finish."""
_LITTLE_SHARED_MEMORY = 64 * 2**20
"""This is Docker's default size of /dev/shm, which a few batches of images fill."""
_PYTEST = ("_pytest.", "pluggy.")


def _shared_memory_hint(allocation_failed: bool) -> str | None:
    usage = shared_memory()
    if usage is None:
        return None
    used, total = usage
    if not allocation_failed and total - used >= _LITTLE_SHARED_MEMORY:
        return None
    return (
        f"/dev/shm is too small for the batches in flight ({format_size(total - used)} free "
        f"of {format_size(total)}). Enlarge it (docker run --shm-size), or lower the workers, "
        "prefetch_factor or batch_size."
    )


def cause_of(error: BaseException, workers: Sequence[BaseProcess], in_loader: bool) -> str | None:
    """Explain an error of torch's about a lost worker or full shared memory, if it is one."""
    if in_loader and _TORCH_NO_ROOM.search(str(error)):
        return _shared_memory_hint(allocation_failed=True)
    # torch reports a worker's death from a signal handler, and so inside the step too.
    is_lost = isinstance(error, RuntimeError) and _TORCH_LOST_WORKER.match(str(error))
    is_cut_off = in_loader and isinstance(error, OSError | EOFError)
    if not is_lost and not is_cut_off:
        return None
    hints = {
        signal.SIGKILL: "The usual cause is the kernel's out-of-memory killer; try fewer workers.",
        signal.SIGBUS: _shared_memory_hint(allocation_failed=True),
    }
    for worker in workers:
        code = worker.exitcode or 0
        # After any failure, torch sends the other workers SIGTERM.
        if code < 0 and -code != signal.SIGTERM:
            killer = signal.Signals(-code)
            hint = hints.get(killer) or ""
            return (
                f"DataLoader worker (pid {worker.pid}) was killed by {killer.name}. {hint}".strip()
            )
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


class Stalled(BaseException):
    """The pipeline has stalled. torch and users' retry loops would swallow a plain Exception."""


def force_out(frame: FrameType | None, report: str) -> NoReturn:
    """Raise `Stalled`, and again at the next line of each of the user's frames from `frame` up.

    No other exception leaves a loop with a bare `except`.
    """
    frames = _users_frames(frame)
    earlier_trace = sys.gettrace()
    earlier_profile = sys.getprofile()

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise Stalled(report)
        return on_line

    def arm() -> None:
        sys.settrace(lambda *_: None)
        sys.setprofile(on_call_or_return)
        for users_frame in frames:
            users_frame.f_trace = on_line

    def on_call_or_return(frame: FrameType, event: str, argument: object) -> None:
        if event == "return" and frame is frames[-1]:
            sys.settrace(earlier_trace)
            sys.setprofile(earlier_profile)
            for users_frame in frames:
                users_frame.f_trace = None
        else:
            arm()  # Python stops tracing when a trace function raises.

    if frames:
        arm()
    raise Stalled(report)


def _users_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the frames that could swallow a stall, up to pytest or our code that catches it."""
    frames = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PYTEST) or Role.CATCHES_STALLS in role_of(module):
            break
        if module.partition(".")[0] not in (PACKAGE, *sys.stdlib_module_names):
            frames.append(frame)
        if frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return frames


class Watchdog:
    """Raises `Stalled` in the main thread once `progress()` has not changed for `timeout`."""

    def __init__(
        self,
        timeout: float,
        progress: Callable[[], object],
        on_tick: Callable[[], None],
        awaited: str = "batch",
    ) -> None:
        self._awaited = awaited
        self._timeout = timeout
        self._progress = progress
        self._on_tick = on_tick
        self._done = threading.Event()
        self.report: str | None = None
        self._has_raised = False
        self._scratch: Scratch | None = None
        try:
            self._scratch = Scratch("stacks")
            self._stacks = open(self._scratch.path / "stacks", "a+")  # noqa: SIM115
        except OSError:  # A full TMPDIR costs only the workers' stacks.
            self._stacks = open(os.devnull, "a+")  # noqa: SIM115
        os.environ[STACKS_VARIABLE] = self._stacks.name
        faulthandler.register(STACK_SIGNAL, self._stacks)  # Forked workers inherit this.
        with contextlib.suppress(ValueError):  # Only the main thread can be interrupted.
            self._earlier_handler = signal.signal(_ALARM, self._interrupt)
        self._thread = threading.Thread(target=self._run, name="s3throughput-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        if self._can_interrupt():
            with contextlib.suppress(ValueError):
                signal.signal(_ALARM, self._earlier_handler or signal.SIG_DFL)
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
        seen = self._progress()
        due = time.monotonic() + self._timeout
        while not self._done.wait(min(0.25, self._timeout / 4)):
            self._on_tick()
            progress = self._progress()
            # A batch after a swallowed stall does not cut the time for cleaning up short.
            if progress != seen and not self.report:
                seen = progress
                due = time.monotonic() + self._timeout
            elif time.monotonic() >= due and self._can_interrupt():
                if not self.report:
                    self.report = self._describe()
                signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)
                due = time.monotonic() + _SECONDS_TO_CLEAN_UP

    def _describe(self) -> str:
        lines = [
            f"the pipeline stalled: no {self._awaited} for {format_seconds(self._timeout)}. "
            "If it is only slow, raise its timeout=."
        ]
        if hint := _shared_memory_hint(allocation_failed=False):
            lines.append(hint)
        pids_by_stack: dict[str, list[str]] = {}
        for worker in multiprocessing.active_children():
            stack = _summary(self._ask_for_stacks(worker.pid or 0))
            pids_by_stack.setdefault(stack, []).append(str(worker.pid))
        for stack, pids in pids_by_stack.items():
            lines += [f"Worker (pid {', '.join(pids)}), most recent call first:", stack]
        frames = [
            traceback.FrameSummary(place.code.co_filename, place.line, place.code.co_name)
            for place in current_stacks()[threading.main_thread().ident or 0][:_FRAMES_SHOWN]
        ]
        own = "".join(traceback.format_list(frames))
        return "\n".join([*lines, "The test itself, most recent call first:", own.rstrip()])

    def _ask_for_stacks(self, pid: int) -> str:
        """Return what a worker's faulthandler writes within 0.3 s."""
        with contextlib.suppress(OSError):
            self._stacks.truncate(0)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, STACK_SIGNAL)
        text = ""
        for _ in range(10):
            time.sleep(0.03)
            self._stacks.seek(0)
            earlier = text
            text = self._stacks.read()
            if text and text == earlier:
                break
        return text


def _summary(stacks: str) -> str:
    """Return the top frames of a worker's main thread, and of one of our readers if it has any."""
    threads = [block.splitlines()[1:] for block in stacks.strip().split("\n\n") if block]
    if not threads or not threads[-1]:
        return "  (no stack: it is stopped, or was not forked from the test)"
    *others, main = threads  # faulthandler lists the main thread last.
    text = "\n".join(main[:_FRAMES_SHOWN])
    for frames in others:
        if any(" in read" in frame or " in stream" in frame for frame in frames):
            return f"{text}\n  -- and in a reading thread:\n" + "\n".join(frames[:_FRAMES_SHOWN])
    return text
