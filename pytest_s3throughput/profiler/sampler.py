"""A thread that samples the stacks of its own process, on the wall clock.

It needs the GIL to look, so it comes late while native code holds that. Its ticks follow a schedule
of their own, and all that fell due meanwhile go to the stack that it then finds. A signal would be
prompter, but cuts short the sleeps and reads of native code.
"""

from __future__ import annotations

import contextlib
import dis
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..hooks import agent
from ..hooks.channel import Channel, Slot
from ..runtime.roles import Role, role_of
from ..runtime.threads import current_frames

# Whether each thread of this process is running, and for how long it has. Linux only.

SWITCH_INTERVAL = 0.0002
"""With Python's own 5 ms, short computing would be charged to the wait that follows it."""
LATE = 0.001
_WOKE = 5e-5
_MOST_FILES = 64
"""Descriptors are the loader's to use up."""


@dataclass
class State:
    """The times are since the thread's previous state."""

    is_running: bool | None = None
    cpu: float = 0.0
    queued: float = 0.0


class Threads:
    def __init__(self) -> None:
        self._cpu: dict[int, float] = {}
        self._queued: dict[int, float] = {}
        self._files: dict[tuple[int, str], int] = {}
        self._looks = 0

    def states(self, threads: Iterable[int], elapsed: float, late: float) -> dict[int, State]:
        """`late` is how long the sampler waited for this look. Ended threads are left out."""
        if sys.platform != "linux":
            return {thread: State() for thread in threads}
        found = {}
        for thread, total in _cpu_of(threads).items():
            # A fork server's worker has a wrong ID until its imports are done.
            cpu = total - self._cpu[thread] if thread in self._cpu else min(total, elapsed)
            self._cpu[thread], found[thread] = total, State(False, max(cpu, 0.0))
        awake = [thread for thread, state in found.items() if state.cpu > _WOKE]
        for thread, state in found.items():
            if thread in awake:  # however busy it was, it may have just begun to wait
                state.is_running = self._read(thread, "stat")[:1] == [b"R"]
            # Native code may have held the GIL while it waited, and have only just been woken.
            may_have_waited = state.is_running and late > LATE and state.cpu < late / 2
            is_due = thread in awake and (may_have_waited or self._looks % 8 == 0)
            if is_due or thread not in self._queued:
                total = int([*self._read(thread, "schedstat"), b"0", b"0"][1]) / 1e9
                state.queued = max(0.0, total - self._queued.get(thread, total))
                self._queued[thread] = total
            if may_have_waited and len(awake) == 1:
                state.is_running = state.cpu + state.queued >= late / 2
        # A thread that waits for the GIL seems asleep, but wakes at each switch interval.
        if awake[1:] and (asleep := _cpu_of(one for one in awake if not found[one].is_running)):
            time.sleep(1.5 * SWITCH_INTERVAL)
            for thread, total in _cpu_of(asleep).items():
                found[thread].is_running = total > asleep[thread]
        self._looks += 1
        return found

    def _read(self, thread: int, name: str) -> list[bytes]:
        """This lets go of the GIL, so that a thread which only waited for it is running again."""
        try:
            if (thread, name) not in self._files:
                if len(self._files) >= _MOST_FILES:
                    self.close()
                self._files[thread, name] = os.open(f"/proc/self/task/{thread}/{name}", os.O_RDONLY)
            return os.pread(self._files[thread, name], 512, 0).rpartition(b")")[2].split()
        except OSError:
            return []

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):  # A worker may close all that it does not know.
                os.close(self._files.popitem()[1])


def _cpu_of(threads: Iterable[int]) -> dict[int, float]:
    """By the kernel's own name for the clock: pthread_getcpuclockid crashes on an ended thread."""
    found = {}
    for thread in threads:
        with contextlib.suppress(OSError):
            found[thread] = time.clock_gettime((~thread << 3) | 6)
    return found


_PERIOD = 0.01
"""It doubles after each `_TICKS`, so that a long epoch costs little more than a short one."""
_TICKS = 600
_PERIOD_PER_THREAD = 0.001
_POLL = 0.05
_NAME = "s3throughput-stacks"
_OUR_THREADS = {f"s3throughput-{job}" for job in "stacks probes watchdog orphan script".split()}
_WORKER = ("multiprocessing.process", "_bootstrap")
_RESUME = bytes([dis.opmap.get("RESUME", 0), 0])


class Frame(NamedTuple):
    module: str
    file: str
    function: str
    qualname: str
    first_line: int
    line: int
    end: tuple[int | None, int | None]
    """The line and column at which its instruction ends, from Python 3.11 on."""


class Row(NamedTuple):
    thread: int
    stack: tuple[int, ...] | None
    """Frames by their number, the innermost first; () if it is as before; None outside a loader."""
    is_main: bool
    """Whether it is the loop's thread, or a worker's first."""
    is_running: bool | None
    cpu: float
    queued: float


class Tick(NamedTuple):
    pid: int
    profile: int
    active: int
    is_starved: bool
    seconds: float
    frames: list[Frame]
    """New ones. They are numbered on from those of its process's earlier ticks."""
    rows: Sequence[tuple[object, ...]]


class Elders(NamedTuple):
    """The threads of the loop's process from before the epoch."""

    pid: int
    threads: frozenset[int | None]


# Global, as the switch interval is.
_usual_interval: float | None = None
_loop_threads: set[int | None] = set()
_own: threading.Thread | None = None
_standing_by = 0


def begin(channel: Channel, number: int) -> None:
    """In the loop's process, for all."""
    global _own
    _loop_threads.update([threading.get_ident(), threading.main_thread().ident])
    channel.slots[Slot.PROFILING], channel.slots[Slot.STARVED] = number, True
    channel.send(Elders(os.getpid(), frozenset(one.native_id for one in threading.enumerate())))
    if not (_own and _own.is_alive()):
        _own = threading.Thread(target=_sample, args=(channel, False), name=_NAME, daemon=True)
        _own.start()
    if multiprocessing.active_children():  # persistent workers have yet to notice
        time.sleep(1.5 * _POLL)


def end(channel: Channel) -> None:
    channel.slots[Slot.PROFILING] = 0
    if _own and _own.is_alive() and _own is not threading.current_thread():
        _own.join(1)
    _loop_threads.clear()


def stand_by() -> None:
    """In a worker, which may live to see a round that is profiled."""
    global _standing_by

    def wait() -> None:
        while True:
            if (channel := agent.listening()) and channel.owner != os.getpid():
                _sample(channel, is_worker=True)
            time.sleep(_POLL)

    if _standing_by != os.getpid():
        _standing_by = os.getpid()
        with contextlib.suppress(RuntimeError):  # it may have no more threads
            threading.Thread(target=wait, name=_NAME, daemon=True).start()


def _sample(channel: Channel, is_worker: bool) -> None:
    global _usual_interval
    while number := channel.slots[Slot.PROFILING]:
        _usual_interval = _usual_interval or sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_INTERVAL)
        with contextlib.closing(Threads()) as threads:
            _Sampler(channel, number, is_worker, threads).run()
    if _usual_interval:
        sys.setswitchinterval(_usual_interval)
        _usual_interval = None


_Stack = tuple[int, ...] | None


class _Sampler:
    def __init__(self, channel: Channel, number: int, is_worker: bool, threads: Threads) -> None:
        self._channel, self._number, self._is_worker = channel, number, is_worker
        self._threads = threads
        self._numbers: dict[tuple[int, int], int] = {}
        self._codes: list[CodeType] = []
        """Kept, so that no other code takes an ID in `_numbers`."""
        self._new: list[Frame] = []
        self._sent: dict[int, _Stack] = {}

    def run(self) -> None:
        chance, slots = random.Random(0), self._channel.slots
        period = least = _PERIOD * (slots[Slot.SPARSENESS] or 1)
        start = time.monotonic()
        due, last = start + chance.random() * period, start
        for count in itertools.count():
            time.sleep(max(0.0, due - time.monotonic()))
            now = time.monotonic()
            if slots[Slot.PROFILING] != self._number:
                return
            began = start
            try:
                rows = self._rows(now - last, now - due)
            except Exception:  # The threads go on changing while we look. Only this tick is lost.
                rows = []
            while due <= now:  # one tick at a random moment of each period
                start += period
                due = start + chance.random() * period
            about = os.getpid(), self._number, slots[Slot.ACTIVE], bool(slots[Slot.STARVED])
            tick = Tick(*about, start - began, self._new, rows)
            self._channel.send(agent.attributed(self._channel, tick))
            self._new, last = [], now
            longer = max(least, len(rows) * _PERIOD_PER_THREAD) * 2 ** (count // _TICKS)
            due, period = start + (due - start) * longer / period, longer

    def _rows(self, elapsed: float, late: float) -> list[tuple[object, ...]]:
        stacks, rows = self._stacks(late > 2 * LATE), []
        for thread, state in self._threads.states(stacks, elapsed, late).items():
            stack, is_main = stacks[thread]
            sent = () if stack and stack == self._sent.get(thread) else stack
            rows.append(Row(thread, sent, is_main, state.is_running, state.cpu, state.queued))
        self._sent = {row.thread: stacks[row.thread][0] for row in rows}
        return [*map(tuple, rows)]

    def _stacks(self, is_late: bool) -> dict[int, tuple[_Stack, bool]]:
        """By thread: its stack, and whether it is the loop's thread or a worker's first."""
        frames, found, is_starved = current_frames(), {}, False
        for thread in threading.enumerate():
            frame = frames.get(thread.ident or 0)
            if not frame or not thread.native_id or thread.name in _OUR_THREADS:
                continue
            # Python looks for waiters on entering a function, which is not what took the time.
            if is_late and frame.f_code.co_code[frame.f_lasti :][:2] == _RESUME:
                frame = frame.f_back
            stack, is_in_loader = self._stack(frame)
            if self._is_worker:
                is_main = thread is threading.main_thread()
            elif is_main := is_in_loader or thread.ident in _loop_threads:
                _loop_threads.add(thread.ident)
                is_starved |= is_in_loader
            found[thread.native_id] = stack if is_in_loader or not is_main else None, is_main
        if not self._is_worker:
            self._channel.slots[Slot.STARVED] = is_starved
        frames.clear()  # this frame is among them, and the circle would keep the user's locals
        return found

    def _stack(self, frame: FrameType | None) -> tuple[tuple[int, ...], bool]:
        """Up to the frame that runs the loader, and whether there is one."""
        stack: list[int] = []
        while frame:
            code, module = frame.f_code, frame.f_globals.get("__name__")
            if (number := self._numbers.get(key := (id(code), frame.f_lasti))) is None:
                number = self._numbers[key] = len(self._codes)
                self._codes.append(code)
                self._new.append(_described(frame, str(module)))
            stack.append(number)
            if self._is_worker:
                runs_loader = (module, code.co_name) == _WORKER
            else:
                runs_loader = Role.CALLS_WORKLOAD in role_of(str(module))
            if runs_loader:
                return tuple(stack), True
            frame = frame.f_back
        return tuple(stack), False


def _described(frame: FrameType, module: str) -> Frame:
    code = frame.f_code
    end: Any = None, None
    if positions := getattr(code, "co_positions", None):
        end = next(itertools.islice(positions(), max(frame.f_lasti, 0) // 2, None), end * 2)[1::2]
    else:  # Python 3.10 knows no columns, so a call is known by its place among its line's
        spans = (range(a, b, 2) for a, b, line in code.co_lines() if line == frame.f_lineno)
        operations = (
            dis.opname[code.co_code[at]] for s in spans for at in s if at <= frame.f_lasti
        )
        end = frame.f_lineno, -sum(name.startswith("CALL_") for name in operations)
    names = code.co_name, getattr(code, "co_qualname", code.co_name)
    first = code.co_firstlineno
    return Frame(module, code.co_filename, *names, first, frame.f_lineno or first, end)
