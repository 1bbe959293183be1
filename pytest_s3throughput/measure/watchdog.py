"""Fails a pipeline that has stopped, and says where each worker stands."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import PipelineError
from ..ledger import STACK_SIGNAL, STACKS_VARIABLE
from ..units import format_seconds, format_size
from .resources import shared_memory

_ALARM = signal.SIGUSR2
"""SIGALRM belongs to pytest-timeout."""
_FRAMES_SHOWN = 8


class Stalled(BaseException):
    """Not an Exception, which torch's queue handling and users' retry loops would swallow."""


class Watchdog:
    """`progress` returns something that changes while the pipeline lives."""

    def __init__(
        self, timeout: float, progress: Callable[[], object], on_tick: Callable[[], None]
    ) -> None:
        self._timeout, self._progress, self._on_tick = timeout, progress, on_tick
        self._done = threading.Event()
        self._report: str | None = None
        self._earlier = set(multiprocessing.active_children())

    def new_workers(self) -> list[Any]:
        return [child for child in multiprocessing.active_children() if child not in self._earlier]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            self._stacks = undo.enter_context(
                tempfile.NamedTemporaryFile("a+", prefix="s3throughput-")
            )
            os.environ[STACKS_VARIABLE] = self._stacks.name
            undo.callback(os.environ.pop, STACKS_VARIABLE, None)
            faulthandler.register(STACK_SIGNAL, self._stacks)  # forked workers inherit it
            undo.callback(faulthandler.unregister, STACK_SIGNAL)
            thread = threading.Thread(target=self._run, name="s3throughput-watchdog", daemon=True)
            self._can_interrupt = threading.current_thread() is threading.main_thread()
            if self._can_interrupt:
                previous = signal.signal(_ALARM, self._interrupt)
                undo.callback(signal.signal, _ALARM, previous or signal.SIG_DFL)
            thread.start()
            undo.callback(thread.join)
            undo.callback(self._done.set)
            yield

    def _interrupt(self, *_: object) -> None:
        if self._report and not self._done.is_set():
            raise Stalled(self._report)

    def _run(self) -> None:
        seen, since = self._progress(), time.monotonic()
        while not self._done.wait(min(0.25, self._timeout / 4)):
            self._on_tick()
            if (now := self._progress()) != seen:
                seen, since = now, time.monotonic()
            elif time.monotonic() - since >= self._timeout and self._can_interrupt:
                self._report = self._describe()
                signal.pthread_kill(threading.main_thread().ident or 0, _ALARM)
                return

    def _describe(self) -> str:
        lines = [
            f"the pipeline stalled: no batch for {format_seconds(self._timeout)}. "
            "If it is only slow, raise throughput(timeout=...)."
        ]
        lines += filter(None, [shared_memory_hint()])
        alike: dict[str, list[str]] = {}
        for worker in multiprocessing.active_children():
            alike.setdefault(self._stack_of(worker.pid or 0), []).append(str(worker.pid))
        for stack, pids in alike.items():
            lines += [f"Worker (pid {', '.join(pids)}), most recent call first:", stack]
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        own = "".join(reversed(traceback.format_stack(frame, _FRAMES_SHOWN)))
        return "\n".join([*lines, "The test itself, most recent call first:", own.rstrip()])

    def _stack_of(self, pid: int) -> str:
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


def shared_memory_hint(allocation_failed: bool = False) -> str | None:
    usage = shared_memory()
    if not usage or not (allocation_failed or usage[1] - usage[0] < 64 * 2**20):
        return None
    return (
        f"/dev/shm is too small for the batches in flight ({format_size(usage[1] - usage[0])} free "
        f"of {format_size(usage[1])}). Enlarge it (docker run --shm-size), or lower the workers, "
        "prefetch_factor or batch_size."
    )


def explain(error: BaseException, workers: list[Any]) -> PipelineError | None:
    """A stall, a lost worker or full shared memory, in words that name the cause."""
    if isinstance(error, Stalled):
        return PipelineError(str(error))
    text = str(error)
    no_room = re.search(r"shared memory|Bus error|torch_\w+.*No space left", text)
    if no_room and isinstance(error, RuntimeError | PipelineError):
        hint = shared_memory_hint(allocation_failed=True)
        return PipelineError(f"{hint or ''}\n{text.strip().splitlines()[-1]}".strip())
    if not isinstance(error, RuntimeError | OSError | EOFError):
        return None
    dead = [worker for worker in workers if (worker.exitcode or 0) < 0]
    if dead:
        name = signal.Signals(-dead[0].exitcode).name
        hints = {
            "SIGKILL": "The usual cause is the kernel's out-of-memory killer; try fewer workers.",
            "SIGBUS": shared_memory_hint(allocation_failed=True),
        }
        message = f"DataLoader worker (pid {dead[0].pid}) was killed by {name}."
        return PipelineError(f"{message} {hints.get(name) or ''}".strip())
    if isinstance(error, RuntimeError) and text.startswith("DataLoader worker"):
        return PipelineError(text)
    return None
