"""Samples the stacks of this process, on the wall clock.

A *lookout* is a thread that takes the samples. It needs the GIL to look, so it comes late while
native code holds that. Ticks follow a schedule of their own, and all that fell due meanwhile go to
the stack that it then finds. A signal would be prompter, but cuts short the sleeps and reads of
native code.

A thread that held the GIL stays on that line only until its next turn. Where several threads are
busy, the GIL goes to whichever waiter the kernel happens to run, so a single lookout would be too
late half of the time. There are then many lookouts, and the first to get the GIL takes the look.
Between ticks they read the CPU clocks in short *laps*. The last lap tells which thread had the GIL.
"""

from __future__ import annotations

import contextlib
import dis
import itertools
import math
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from ..hooks import agent, collector
from ..hooks.channel import Channel, Slot
from ..runtime.roles import Role, role_of
from ..runtime.threads import Place, current_stacks
from .kernel import LATE, PATIENCE, SWITCH_INTERVAL, Clocks, State, Threads

_PERIOD = 0.01
"""The seconds between two ticks at first, which give a short epoch a hundred or so."""
_SECONDS_AT_FIRST_PERIOD = 2.5
"""The period then grows in step with the time, so that a long profile costs little more."""
_LEAD = 0.02
"""The switch interval is short from this long before a tick. Each switch costs the loader time.

It is four of Python's usual intervals, so that a lookout has had the GIL by the time of the tick.
"""
_LAP = 0.001
"""A lap is this short on average, so that two long native calls seldom fall into the same one."""
_LOOKOUTS = 16
"""About nine times in ten, one of these gets the GIL before the thread that last held it."""
_LEAST_SHARE_OF_RIVALS = 0.05
"""A thread that only feeds a queue has less of a core, and is not worth the cost of lookouts."""
_PERIOD_PER_THREAD = 0.001
"""Each thread and lookout adds to a tick's cost, so the period is at least this long for each."""
_POLL_SECONDS = 0.05
"""How often a worker looks whether a profile has begun."""
_NAME = "s3throughput-stacks"
_OUR_THREADS = {f"s3throughput-{job}" for job in "stacks probes watchdog orphan script".split()}
_WORKER_ENTRY = ("multiprocessing.process", "_bootstrap")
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
    """One thread at one tick."""

    thread: int
    stack: tuple[int, ...]
    """The numbers of its frames, the innermost first. The loop's is empty outside the loader."""
    is_main: bool
    """Whether it is the loop's thread, or a worker's first."""
    is_running: bool | None
    cpu: float
    queued: float
    collecting: float = 0.0
    """The seconds for which it has collected garbage since the last tick."""
    share: float = 1.0
    """The part of the tick that its stack stands for."""
    may_have_slept: bool = False
    """Whether it may have woken only after the look, so that its stack must tell."""


class Tick(NamedTuple):
    """One look at all threads of a process."""

    pid: int
    profile: int
    active: int
    is_starved: bool
    seconds: float
    frames: dict[int, Frame]
    """The frames that no other tick of this process has described, by their numbers."""
    rows: Sequence[tuple[object, ...]]
    """The `Row`s, as plain tuples, which are quicker to pickle."""
    at: float = 0.0
    """The time of the look, by `time.monotonic`."""


# These are global, as the switch interval is.
_usual_interval: float | None = None
_loop_threads: set[int | None] = set()
_own_thread: threading.Thread | None = None
_sampler: _Sampler | None = None
_standing_by_in = 0


def begin(channel: Channel, number: int) -> None:
    """In the loop's process, start sampling there and in all workers."""
    global _own_thread, _sampler
    _loop_threads.update([threading.get_ident(), threading.main_thread().ident])
    channel.slots[Slot.PROFILING] = number
    channel.slots[Slot.STARVED] = True
    if not (_own_thread and _own_thread.is_alive()):
        _sampler = None  # One from before a fork is the parent's.
        _own_thread = threading.Thread(
            target=_sample, args=(channel, False), name=_NAME, daemon=True
        )
        _own_thread.start()
    if multiprocessing.active_children():  # Persistent workers have yet to notice.
        time.sleep(1.5 * _POLL_SECONDS)


def end(channel: Channel) -> None:
    channel.slots[Slot.PROFILING] = 0
    if _own_thread and _own_thread.is_alive() and _own_thread is not threading.current_thread():
        if sampler := _sampler:
            sampler.wake()
        _own_thread.join(1)
    _loop_threads.clear()


def stand_by() -> None:
    """In a worker, wait in the background for a round that is profiled."""
    global _standing_by_in

    def wait() -> None:
        while True:
            channel = agent.listening()
            if channel and channel.owner != os.getpid():
                _sample(channel, is_worker=True)
            time.sleep(_POLL_SECONDS)

    if _standing_by_in != os.getpid():
        _standing_by_in = os.getpid()
        with contextlib.suppress(RuntimeError):  # It may be allowed no more threads.
            threading.Thread(target=wait, name=_NAME, daemon=True).start()


def _sample(channel: Channel, is_worker: bool) -> None:
    global _sampler
    try:
        while number := channel.slots[Slot.PROFILING]:
            _sampler = _Sampler(channel, number, is_worker)
            _sampler.run()
    finally:
        _sampler = None
        _restore_interval()


def _shorten_interval() -> None:
    global _usual_interval
    interval = sys.getswitchinterval()  # The loader may set its own at any time.
    if not math.isclose(interval, SWITCH_INTERVAL):
        # Python keeps whole microseconds, and would cut one off a value that reads a little low.
        _usual_interval = round(interval, 6)
        sys.setswitchinterval(SWITCH_INTERVAL)


def _restore_interval() -> None:
    if _usual_interval and math.isclose(sys.getswitchinterval(), SWITCH_INTERVAL):
        sys.setswitchinterval(_usual_interval)


class _Schedule:
    """Has one tick at a random moment of each period."""

    def __init__(self, first_period: float, profiled_before: float) -> None:
        self._chance = random.Random(0)
        self._first_period = first_period
        self._period_start = time.monotonic()
        self._profile_began = self._period_start - profiled_before
        self._begin_period(threads=1)

    def take(self, now: float, threads: int) -> float:
        """Return the seconds that the ticks which are due stand for, and go on to the next."""
        covered_from = self._period_start
        while self.due <= now:
            self._period_start += self._period
            self._begin_period(threads)
        return self._period_start - covered_from

    def _begin_period(self, threads: int) -> None:
        growth = max(1.0, (self._period_start - self._profile_began) / _SECONDS_AT_FIRST_PERIOD)
        self._period = growth * max(self._first_period, threads * _PERIOD_PER_THREAD)
        self.due = self._period_start + self._chance.random() * self._period


class _Glance(NamedTuple):
    """The part of a look that must be over before any other thread has had a turn."""

    now: Clocks
    last_lap: Clocks
    last_look: Clocks
    late: float
    """The seconds since the tick fell due."""
    seconds: float
    """The seconds that the tick stands for."""
    threads: dict[int, threading.Thread]
    """The loader's threads, by their native IDs."""
    places: dict[int, list[Place]]
    """The stack of each thread, by its ident."""
    collecting: dict[int, float]
    """The seconds for which each thread has collected garbage since the last look, by its ident."""


class _Sampler:
    """Samples this process for the length of one profile."""

    def __init__(self, channel: Channel, number: int, is_worker: bool) -> None:
        self._channel = channel
        self._number = number
        self._is_worker = is_worker
        first_period = _PERIOD * (channel.slots[Slot.SPARSENESS] or 1)
        self._schedule = _Schedule(first_period, channel.slots[Slot.PROFILED_BEFORE])
        self._chance = random.Random(0)
        self._frames = _FrameTable(is_worker)
        self._start = Clocks.read(_loaders_threads())
        self._threads = Threads(self._start)
        self._last_look = self._start
        self._collected = collector.by_thread.copy()
        self._cpu_of_rivals = 0.0
        """The CPU seconds of all threads but the one that was the busiest before each look."""
        self._more_lookouts: list[threading.Thread] = []
        self._unsent: deque[object] = deque()
        self._sending = threading.Lock()
        self._asleep = threading.Lock()
        """Lookouts sleep by waiting for this lock. Unlike an event, that runs no Python code."""
        self._asleep.acquire()

    def run(self) -> None:
        """Be the first lookout until the profile ends."""
        while not self._has_ended():
            self._look_out()
        self.wake()
        while self._more_lookouts:
            time.sleep(_LAP)
        self._send_ticks()
        self._threads.close()

    def wake(self) -> None:
        """End the lookouts' sleep for good, so that the loop does not wait for the next tick."""
        with contextlib.suppress(RuntimeError):  # They are awake already.
            self._asleep.release()

    def _has_ended(self) -> bool:
        return self._channel.slots[Slot.PROFILING] != self._number

    def _has_rivals(self) -> bool:
        """Return whether several threads have been busy at once."""
        seconds = self._last_look.at - self._start.at
        return self._cpu_of_rivals > _LEAST_SHARE_OF_RIVALS * seconds

    def _add_lookout(self) -> None:
        def serve() -> None:
            try:
                while self._has_rivals() and not self._has_ended():
                    self._look_out()
            finally:
                self._more_lookouts.remove(lookout)

        lookout = threading.Thread(target=serve, name=_NAME, daemon=True)
        self._more_lookouts.append(lookout)
        try:
            lookout.start()
        except RuntimeError:  # The process may be allowed no more threads.
            self._more_lookouts.remove(lookout)

    def _look_out(self) -> None:
        """Wait for the end of a lap, and take a look if a tick is due by then."""
        if self._has_rivals() and 1 + len(self._more_lookouts) < _LOOKOUTS:
            self._add_lookout()
        self._pause()
        if not self._has_ended() and (glance := self._end_lap()):
            self._unsent.append(agent.attributed(self._channel, self._tick(glance)))
            self._send_ticks()

    def _pause(self) -> None:
        """Sleep for a lap. Until shortly before a tick, the loader has its own switch interval."""
        seconds = self._schedule.due - time.monotonic()
        if seconds > _LEAD:
            _restore_interval()
            self._sleep(seconds - _LEAD)
            _shorten_interval()
            return
        _shorten_interval()
        if self._has_rivals():
            # The lookouts take laps at random, since each tick would bring them back into step.
            seconds = min(seconds, self._chance.expovariate(1 / (_LAP * _LOOKOUTS)))
        elif seconds > PATIENCE:
            # If we began to wait for the GIL only at the tick, each stretch of code that holds it
            # would lose its end to the code after it.
            seconds -= PATIENCE
        self._sleep(seconds)

    def _sleep(self, seconds: float) -> None:
        # Even if the time has passed, the other threads get their turn.
        if self._asleep.acquire(timeout=max(seconds, 1e-6)):
            self.wake()

    def _end_lap(self) -> _Glance | None:
        """Read the clocks, and the stacks too if a tick is due."""
        threads = _loaders_threads()
        last_lap, now = self._threads.end_lap(threads)
        late = now.at - self._schedule.due
        # The tick is taken first, since reading the stacks may use up our turn.
        seconds = self._schedule.take(now.at, len(threads) + len(self._more_lookouts))
        if not seconds:
            return None
        last_look = self._last_look
        self._last_look = now
        collected_before = self._collected
        self._collected = collected = collector.by_thread.copy()
        places = current_stacks()
        collecting = {ident: collected[ident] - collected_before[ident] for ident in places}
        return _Glance(now, last_lap, last_look, late, seconds, threads, places, collecting)

    def _tick(self, glance: _Glance) -> Tick:
        """Finish a look. Beside busy threads this takes many turns, so several may overlap."""
        slots = self._channel.slots
        active = slots[Slot.ACTIVE]
        # The kernel is asked first, since it can only tell how the threads are now.
        states = self._threads.states(glance.last_look, glance.last_lap, glance.now, glance.late)
        cpu_of_each = sorted(state.cpu for state in states.values())
        self._cpu_of_rivals += sum(cpu_of_each[:-1])
        new_frames: dict[int, Frame] = {}
        rows = self._rows(glance, states, new_frames)
        return Tick(
            pid=os.getpid(),
            profile=self._number,
            active=active,
            at=glance.now.at,
            is_starved=bool(slots[Slot.STARVED]),
            seconds=glance.seconds,
            frames=new_frames,
            rows=[tuple(row) for row in rows],
        )

    def _rows(
        self, glance: _Glance, states: dict[int, State], new_frames: dict[int, Frame]
    ) -> list[Row]:
        rows = []
        is_starved = False
        for native_id, thread in glance.threads.items():
            ident = thread.ident or 0
            places = glance.places.get(ident)
            state = states.get(native_id) if sys.platform == "linux" else State()
            if not (places and state):
                continue
            # Python looks for waiters on entering a function, which is not what took the time.
            code, offset, _ = places[0]
            if glance.late > 2 * LATE and code.co_code[offset : offset + 2] == _RESUME:
                places = places[1:]
            stack, is_in_loader = self._frames.stack(places, new_frames)
            if self._is_worker:
                is_main = thread is threading.main_thread()
            else:
                if is_in_loader:
                    _loop_threads.add(ident)
                    is_starved = True
                is_main = is_in_loader or ident in _loop_threads
            row = Row(
                thread=native_id,
                stack=stack if is_in_loader or not is_main else (),
                is_main=is_main,
                is_running=state.is_running,
                cpu=state.cpu,
                queued=state.queued,
                collecting=glance.collecting[ident],
                share=state.share,
                may_have_slept=state.may_have_slept,
            )
            rows.append(row)
        if not self._is_worker:
            self._channel.slots[Slot.STARVED] = is_starved
        return rows

    def _send_ticks(self) -> None:
        """Send all ticks at once. Beside busy threads, sending can take longer than a period."""
        if self._sending.acquire(blocking=False):
            try:
                self._channel.send_all([self._unsent.popleft() for _ in range(len(self._unsent))])
            finally:
                self._sending.release()


def _loaders_threads() -> dict[int, threading.Thread]:
    """Return every thread of this process that is not ours, by its native ID."""
    return {
        thread.native_id: thread
        for thread in threading.enumerate()
        if thread.native_id and thread.name not in _OUR_THREADS
    }


class _KnownFrame(NamedTuple):
    number: int
    runs_loader: bool
    code: CodeType
    """The code object is kept alive, so that no other takes its ID."""


class _FrameTable:
    """Describes each frame once, so that later ticks can refer to it by its number."""

    def __init__(self, is_worker: bool) -> None:
        self._is_worker = is_worker
        self._numbers = itertools.count()
        self._known: dict[tuple[int, int], _KnownFrame] = {}
        """Maps the ID of a code object and an offset in it to the frame that was seen there."""

    def stack(self, places: list[Place], new: dict[int, Frame]) -> tuple[tuple[int, ...], bool]:
        """Return the stack up to the frame that runs the loader, and whether there is one.

        The frames that have not been seen before are added to `new`.
        """
        stack = []
        for place in places:
            instruction = id(place.code), place.offset
            known = self._known.get(instruction)
            if known is None:
                frame = _described(place)
                known = _KnownFrame(next(self._numbers), self._runs_loader(frame), place.code)
                self._known[instruction] = known
                new[known.number] = frame
            stack.append(known.number)
            if known.runs_loader:
                return tuple(stack), True
        return tuple(stack), False

    def _runs_loader(self, frame: Frame) -> bool:
        if self._is_worker:
            return (frame.module, frame.function) == _WORKER_ENTRY
        return Role.CALLS_WORKLOAD in role_of(frame.module)


def _described(place: Place) -> Frame:
    code = place.code
    line = place.line
    return Frame(
        module=str(place.globals.get("__name__")),
        file=code.co_filename,
        function=code.co_name,
        qualname=getattr(code, "co_qualname", code.co_name),
        first_line=code.co_firstlineno,
        line=line,
        end=_end_of_instruction(code, place.offset, line),
    )


def _end_of_instruction(code: CodeType, offset: int, line: int) -> tuple[int | None, int | None]:
    if sys.version_info >= (3, 11):
        positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
        _, end_line, _, end_column = next(positions, (None, None, None, None))
        return end_line, end_column
    # Python 3.10 knows no columns, so a call is known by its place on its line: -1, -2 and so on.
    calls = 0
    for start, stop, other_line in code.co_lines():
        if other_line == line:
            operations = code.co_code[start : min(stop, offset + 1) : 2]
            calls += sum(dis.opname[operation].startswith("CALL_") for operation in operations)
    return line, -calls
