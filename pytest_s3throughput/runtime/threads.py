"""A pool of daemon threads, and other helpers for threads and processes."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SECONDS_TO_SETTLE = 60
"""An abandoned map waits this long for running calls, which may still write to a store."""
_ORPHAN_POLL_SECONDS = 0.25
"""Each look takes the GIL from a worker that is being measured, so there are few."""
_BUSY_SHARE = 0.2
"""A pool that is started and then left idle uses less than this share of its owner's CPU time."""


class Pool:
    """Runs calls on daemon threads.

    ThreadPoolExecutor joins its threads at exit, so a call stuck in native code would hang pytest.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._work, name="s3throughput-io", daemon=True).start()

    def _work(self) -> None:
        while task := self._tasks.get():
            future, function, item = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)
            del task, future, function, item  # An idle thread must not keep a block alive.

    def submit(self, function: Callable[[T], R], item: T) -> Future[R]:
        future: Future[R] = Future()
        self._tasks.put((future, function, item))
        return future

    def map(
        self, function: Callable[[T], R], items: Iterable[T], window: int, settle: float = 0
    ) -> Generator[R, None, None]:
        """Yield the results in order, with at most `window` begun and not yet handed over.

        When abandoned, this waits up to `settle` seconds for the calls that are running.
        """
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self.submit(function, item))
                if len(pending) >= window:
                    wait([pending[0]])  # It stays pending, in case this wait is interrupted.
                    yield pending.popleft().result()
            while pending:
                wait([pending[0]])
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()], timeout=settle)

    def as_completed(
        self, function: Callable[[T], R], items: Iterable[T]
    ) -> Generator[tuple[int, R], None, None]:
        """Begin all calls, and yield each result as it comes, with its item's place."""
        ended: queue.SimpleQueue[Future[R]] = queue.SimpleQueue()
        places = {self.submit(function, item): place for place, item in enumerate(items)}
        try:
            for future in places:
                future.add_done_callback(ended.put)
            while places:
                future = ended.get()
                yield places.pop(future), future.result()
        finally:
            for future in places:
                future.cancel()

    def close(self) -> None:
        for _ in range(self.threads):
            self._tasks.put(None)


def parallel_map(
    function: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """Do as `map`, on threads that last only as long as the generator."""
    pool = Pool(threads)
    try:
        yield from pool.map(function, items, window=2 * threads, settle=_SECONDS_TO_SETTLE)
    finally:
        pool.close()


class Place(NamedTuple):
    """Where a frame was. The frame itself would move on, and would keep the user's locals alive."""

    code: CodeType
    offset: int
    globals: dict[str, Any]

    @property
    def line(self) -> int:
        lines = (line for start, stop, line in self.code.co_lines() if start <= self.offset < stop)
        return next(lines, None) or self.code.co_firstlineno


def current_stacks() -> dict[int, list[Place]]:
    """Return the stack of each thread at one moment, by its ident, the innermost frame first.

    Reading `f_back` of another thread's frame in any other way can crash the process.
    """
    # These iterators are lazy and native. Python code between them would let the threads move on.
    innermost: dict[int, FrameType] = {}
    snapshots = map(innermost.update, iter(sys._current_frames, None))  # noqa: SLF001
    starts = zip(itertools.chain(innermost.values()))
    links = map(itertools.chain, starts, itertools.repeat(itertools.repeat("f_back")))
    outwards = map(itertools.accumulate, links, itertools.repeat(getattr))
    walks: Iterable[Any] = map(itertools.takewhile, itertools.repeat(bool), outwards)
    stacks: list[list[FrameType]] = []
    every_frame = itertools.chain.from_iterable(stacks)
    offsets: deque[int] = deque()
    try:
        _at_once(
            functools.partial(next, snapshots),
            functools.partial(stacks.extend, map(list, walks)),
            functools.partial(offsets.extend, map(operator.attrgetter("f_lasti"), every_frame)),
        )
        # Reading `f_code` runs the audit hooks, which are Python code, so it comes afterwards.
        return {
            ident: [Place(frame.f_code, offsets.popleft(), frame.f_globals) for frame in frames]
            for ident, frames in zip(innermost, stacks, strict=True)
        }
    finally:  # They hold our own frame, and that cycle would keep the others alive.
        innermost.clear()
        stacks.clear()


def _at_once(*native_functions: Callable[[], object]) -> None:
    """Call functions that read other threads' frames, while none of those threads can run.

    In Python 3.11, making a frame's object can start a garbage collection, whose finalizers may let
    another thread run. If that one returns from the frame, the process crashes. If it starts or
    ends a thread while `sys._current_frames` holds their list, the process hangs.
    """
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        native_functions = (gc.disable, *native_functions, gc.enable)
    # One call into C does all, so no other thread or fork sees the collector turned off.
    list(map(operator.methodcaller("__call__"), native_functions))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def when_orphaned(action: Callable[[], object], parent: int) -> None:
    """Run `action` once `parent` is no longer our parent, even if SIGKILL took it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_ORPHAN_POLL_SECONDS)
        action()

    threading.Thread(target=watch, name="s3throughput-orphan", daemon=True).start()


def busy_native_threads() -> int:
    """Return how many threads of OpenMP, BLAS or the like share the calling thread's work.

    Such threads keep the name of the thread that started them, while those of clients and codecs
    have names of their own. Outside Linux this is 0.
    """
    python_threads = {str(thread.native_id) for thread in threading.enumerate()}
    try:
        own_name, own_seconds = _name_and_cpu(Path("/proc/thread-self"))
        tasks = Path("/proc/self/task").iterdir()
        others = [_name_and_cpu(task) for task in tasks if task.name not in python_threads]
    except (OSError, ValueError, IndexError):
        return 0
    return sum(
        name == own_name and seconds > _BUSY_SHARE * own_seconds > 0 for name, seconds in others
    )


def _name_and_cpu(task: Path) -> tuple[bytes, float]:
    return (task / "comm").read_bytes(), int((task / "schedstat").read_bytes().split()[0]) / 1e9
