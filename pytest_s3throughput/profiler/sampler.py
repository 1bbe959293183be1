"""A thread that samples the stacks of its own process, on the wall clock.

It needs the GIL to look, so it comes late while native code holds that. Its ticks follow a schedule
of their own, and all that fell due meanwhile go to the stack that it then finds. A signal would be
prompter, but cuts short the sleeps and reads of native code.

Where several threads are busy, it also reads their CPU clocks in short *laps* before each look. The
last lap tells which of them had the turn when the tick fell due.
"""

from __future__ import annotations

import contextlib
import dis
import itertools
import math
import multiprocessing
import operator
import os
import random
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

from ..hooks import agent, collector
from ..hooks.channel import Channel, Slot
from ..runtime.roles import Role, role_of
from ..runtime.threads import current_stacks
from .alarm import Alarm, new_alarm

SWITCH_INTERVAL = 0.0002
"""With Python's own switch interval of 5 ms, short computing would be charged to the next wait."""
LATE = 0.001
"""A tick that is this late was held up by native code, since this is five switch intervals."""
_LEAST_CPU_WHEN_AWAKE = 5e-5
"""A thread that has used less since the last look has done no more than wake and sleep again."""
_LEAST_SHARE_WHEN_AWAKE = 0.005
"""A thread with a smaller share of a core is hardly ever found running, and asking is costly."""
_LEAST_SHARE_WHEN_BUSY = 0.05
"""A thread that only feeds a queue has less of a core, and is not worth the cost of laps."""
_MOST_FILES = 64
"""The most files of /proc that stay open, so that the loader does not run out of descriptors."""
_SECONDS_BETWEEN_QUEUE_READINGS = 0.08
"""The time in the run queue is a total, so it need not be read at each look."""

_PERIOD = 0.01
"""The seconds between two ticks at first, which give a short epoch a hundred or so."""
_SECONDS_AT_FIRST_PERIOD = 2.5
"""The period then grows in step with the time, so that a long profile costs little more."""
_LEAD = 0.02
"""The switch interval is short from this long before a tick. Each switch costs the loader time.

It is four of Python's usual intervals, so that the sampler has had the GIL by the time of the tick.
"""
_LAP = 0.001
"""A lap is this short so that two long native calls seldom fall into the same one."""
_PERIOD_PER_THREAD = 0.001
"""Each thread adds to a tick's cost, so the period is at least this long for each thread."""
_POLL_SECONDS = 0.05
"""How often a worker looks whether a profile has begun."""
_NAME = "s3throughput-stacks"
_OUR_THREADS = {f"s3throughput-{job}" for job in "stacks probes watchdog orphan script".split()}
_WORKER_ENTRY = ("multiprocessing.process", "_bootstrap")
_OFFSET = operator.attrgetter("f_lasti")
_RESUME = bytes([dis.opmap.get("RESUME", 0), 0])


@dataclass
class State:
    """What the kernel says of a thread. The times are since its previous state."""

    is_running: bool | None = None
    cpu: float = 0.0
    queued: float = 0.0
    share: float = 1.0
    """Its part of the moment before the look. Threads that take turns share that moment out."""


class Threads:
    """Asks Linux whether each thread of this process is running, and for how long it has."""

    def __init__(self) -> None:
        self._cpu: dict[int, float] = {}
        self._queued: dict[int, float] = {}
        self._files: dict[tuple[int, str], int] = {}
        self._were_running: set[int] = set()
        self._since_queue_reading = 0.0
        self._lap_began = 0.0
        self._lap_seconds = 0.0
        self._cpu_before_lap: dict[int, float] = {}
        self._cpu_after_lap: dict[int, float] = {}
        self.takes_turns = False
        """Whether several threads were busy between the last two looks."""

    def begin_lap(self) -> None:
        """Note the CPU clocks, so that the next look can tell which threads have run since."""
        self._lap_began = time.monotonic()
        self._cpu_before_lap = _cpu_of(self._cpu_before_lap)

    def end_lap(self) -> None:
        """Note the clocks again. Call this before any other thread has had another turn."""
        self._cpu_after_lap = _cpu_of(self._cpu_before_lap)
        self._lap_seconds = time.monotonic() - self._lap_began

    def states(self, threads: Iterable[int], elapsed: float, late: float) -> dict[int, State]:
        """Return the state of each thread that has not ended.

        Args:
            threads: their native IDs.
            elapsed: the seconds since the last look.
            late: the seconds for which the sampler had to wait for this one.
        """
        if sys.platform != "linux":
            return {thread: State() for thread in threads}
        states = {}
        # The end of the lap is the moment of the stacks. A thread may have finished its work since.
        totals = {
            thread: self._cpu_after_lap.get(thread, total)
            for thread, total in _cpu_of(threads).items()
        }
        for thread, total in totals.items():
            # A fork server's worker has a wrong ID until its imports are done.
            cpu = total - self._cpu[thread] if thread in self._cpu else min(total, elapsed)
            self._cpu[thread] = total
            states[thread] = State(False, max(cpu, 0.0))
        # A thread that was running and has had no CPU since may still be waiting for a core.
        least_cpu = max(_LEAST_CPU_WHEN_AWAKE, _LEAST_SHARE_WHEN_AWAKE * elapsed)
        awake = [
            thread
            for thread, state in states.items()
            if state.cpu > least_cpu or thread in self._were_running
        ]
        self._since_queue_reading += elapsed
        is_queue_due = self._since_queue_reading >= _SECONDS_BETWEEN_QUEUE_READINGS
        if is_queue_due:
            self._since_queue_reading = 0.0
        for thread, state in states.items():
            if thread in awake:  # However busy it was, it may have just begun to wait.
                state.is_running = self._is_runnable(thread)
            # Native code may have held the GIL while it waited, and have only just been woken.
            may_have_waited = state.is_running and late > LATE and state.cpu < late / 2
            if may_have_waited or (thread in awake and is_queue_due) or thread not in self._queued:
                state.queued = self._queued_since_last(thread, elapsed)
            if may_have_waited and len(awake) == 1:
                state.is_running = state.cpu + state.queued >= late / 2
        asleep = [thread for thread in awake if not states[thread].is_running]
        if len(awake) > 1 and asleep:
            for thread in self._only_lacked_the_gil(asleep):
                states[thread].is_running = True
        self._were_running = {thread for thread, state in states.items() if state.is_running}
        if len(self._were_running) > 1:
            self._share_out(states)
        busy = [state for state in states.values() if state.cpu > _LEAST_SHARE_WHEN_BUSY * elapsed]
        self.takes_turns = len(busy) > 1
        self._cpu_before_lap = totals
        self.begin_lap()
        return states

    def _share_out(self, states: dict[int, State]) -> None:
        """Give each running thread its share of the last lap.

        Most of them only wait for the GIL or a core, wherever they last woke up. The CPU time that
        they had before this lap was spent on lines that they have left.
        """
        in_lap = {}
        for thread in self._were_running:
            if thread in self._cpu_after_lap:
                in_lap[thread] = self._cpu_after_lap[thread] - self._cpu_before_lap[thread]
            else:  # It has started since the last look.
                in_lap[thread] = states[thread].cpu
        # Native code that has let go of the GIL runs beside the rest, and has the whole lap too.
        whole = min(sum(in_lap.values()), self._lap_seconds)
        for thread, cpu in in_lap.items():
            states[thread].share = min(cpu / whole, 1.0) if whole > 0 else 0.0

    def _only_lacked_the_gil(self, asleep: list[int]) -> set[int]:
        """Return those of the threads that waited for the GIL when their stacks were taken.

        Such a thread seems asleep, but wakes at each switch interval. On a busy machine it may then
        have no core, or may have got the GIL and finished its work while we had none.
        """
        before = _cpu_of(asleep)
        time.sleep(1.5 * SWITCH_INTERVAL)
        found = set(filter(self._is_runnable, before))
        for thread, total in _cpu_of(before).items():
            has_worked = total - self._cpu[thread] > _LEAST_CPU_WHEN_AWAKE
            if has_worked or total > before[thread]:
                found.add(thread)
        return found

    def _is_runnable(self, thread: int) -> bool:
        return self._read(thread, "stat")[:1] == [b"R"]

    def _queued_since_last(self, thread: int, elapsed: float) -> float:
        """Return the seconds for which the thread has waited for a core since the last call."""
        fields = self._read(thread, "schedstat")
        total = int(fields[1]) / 1e9 if len(fields) > 1 else 0.0
        seconds = total - self._queued[thread] if thread in self._queued else min(total, elapsed)
        self._queued[thread] = total
        return max(0.0, seconds)

    def _read(self, thread: int, name: str) -> list[bytes]:
        """Return the fields of a file in /proc.

        This lets go of the GIL, so that a thread which only waited for it is running again.
        """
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
    """Return the CPU seconds of each thread that has not ended."""
    seconds = {}
    for thread in threads:
        # This is the kernel's ID of the clock. pthread_getcpuclockid crashes on an ended thread.
        clock = (~thread << 3) | 6
        with contextlib.suppress(OSError):
            seconds[thread] = time.clock_gettime(clock)
    return seconds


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


class Tick(NamedTuple):
    """One look at all threads of a process."""

    pid: int
    profile: int
    active: int
    is_starved: bool
    seconds: float
    frames: list[Frame]
    """The frames that no earlier tick of this process had. Their numbers follow on from those."""
    rows: Sequence[tuple[object, ...]]
    """The `Row`s, as plain tuples, which are quicker to pickle."""
    at: float = 0.0
    """The time of the look, by `time.monotonic`."""


# These are global, as the switch interval is.
_usual_interval: float | None = None
_loop_threads: set[int | None] = set()
_own_thread: threading.Thread | None = None
_alarm: Alarm | None = None
"""Cuts the pause of `_own_thread` short, so that the loop does not wait for its next tick."""
_standing_by_in = 0


def begin(channel: Channel, number: int) -> None:
    """In the loop's process, start sampling there and in all workers."""
    global _own_thread, _alarm
    _loop_threads.update([threading.get_ident(), threading.main_thread().ident])
    channel.slots[Slot.PROFILING] = number
    channel.slots[Slot.STARVED] = True
    if not (_own_thread and _own_thread.is_alive()):
        _alarm = None  # One from before a fork is the parent's.
        _own_thread = threading.Thread(
            target=_sample, args=(channel, False), name=_NAME, daemon=True
        )
        _own_thread.start()
    if multiprocessing.active_children():  # Persistent workers have yet to notice.
        time.sleep(1.5 * _POLL_SECONDS)


def end(channel: Channel) -> None:
    channel.slots[Slot.PROFILING] = 0
    if _own_thread and _own_thread.is_alive() and _own_thread is not threading.current_thread():
        if _alarm:
            _alarm.ring()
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
    global _alarm
    while number := channel.slots[Slot.PROFILING]:
        with contextlib.closing(_Sampler(channel, number, is_worker)) as sampler:
            _alarm = sampler.alarm
            with contextlib.suppress(OSError):  # A worker may close all that it does not know.
                sampler.run()
    _restore_interval()


def _is_interval_ours() -> bool:
    """Return whether the switch interval is short. The loader may set its own at any time."""
    return math.isclose(sys.getswitchinterval(), SWITCH_INTERVAL)


def _shorten_interval() -> None:
    global _usual_interval
    if not _is_interval_ours():
        # Python keeps whole microseconds, and would cut one off a value that reads a little low.
        _usual_interval = round(sys.getswitchinterval(), 6)
        sys.setswitchinterval(SWITCH_INTERVAL)


def _restore_interval() -> None:
    if _usual_interval and _is_interval_ours():
        sys.setswitchinterval(_usual_interval)


class _KnownFrame(NamedTuple):
    """A frame that has been described once, and that later ticks refer to by its number."""

    number: int
    runs_loader: bool
    code: CodeType
    """The code object is kept alive, so that no other takes its ID."""


class _Sight(NamedTuple):
    """The fields of a `Row` that do not come from the kernel."""

    stack: tuple[int, ...]
    is_main: bool
    collecting: float


class _Sampler:
    """Samples this process for the length of one profile."""

    def __init__(self, channel: Channel, number: int, is_worker: bool) -> None:
        self._channel = channel
        self._number = number
        self._is_worker = is_worker
        self._threads = Threads()
        self.alarm = new_alarm(self._has_ended)
        self._instructions: dict[tuple[int, int], _KnownFrame] = {}
        """Maps the ID of a code object and an offset in it to the frame that was seen there."""
        self._new_frames: list[Frame] = []
        self._collected = collector.by_thread.copy()

    def _has_ended(self) -> bool:
        return self._channel.slots[Slot.PROFILING] != self._number

    def close(self) -> None:
        self._threads.close()
        self.alarm.close()

    def run(self) -> None:
        """Take one tick at a random moment of each period, until the profile ends."""
        slots = self._channel.slots
        chance = random.Random(0)
        first_period = _PERIOD * (slots[Slot.SPARSENESS] or 1)
        period_start = time.monotonic()
        profile_began = period_start - slots[Slot.PROFILED_BEFORE]

        def period_at(when: float, threads: int) -> float:
            growth = max(1.0, (when - profile_began) / _SECONDS_AT_FIRST_PERIOD)
            return growth * max(first_period, threads * _PERIOD_PER_THREAD)

        period = period_at(period_start, threads=1)
        last_look = period_start
        due = period_start + chance.random() * period
        while True:
            self._wait_until(due)
            now = time.monotonic()
            if self._has_ended():
                return
            try:
                rows = self._rows(now - last_look, now - due)
            except Exception:  # The threads go on changing while we look. Only this tick is lost.
                rows = []
            last_look = now
            covered_from = period_start
            # Beside busy threads a look takes several turns. A tick that waited for its end would
            # find a lull, so those that fell due meanwhile go to this look too.
            while due <= time.monotonic():
                period_start += period
                due = period_start + chance.random() * period
            self._send(rows, period_start - covered_from)
            next_period = period_at(now, len(rows))
            due = period_start + (due - period_start) * next_period / period
            period = next_period

    def _wait_until(self, due: float) -> None:
        """Wait for a tick. Until shortly before it, the loader has its own switch interval."""
        takes_turns = self._threads.takes_turns
        if due - _LEAD > time.monotonic():
            _restore_interval()
            self.alarm.wait_until(due - _LEAD, takes_turns)
            if due <= time.monotonic():  # Native code has kept us. It must not move on unseen.
                _shorten_interval()
                return
        _shorten_interval()
        # The look must know who had the turn just before it. Any of these waits may be the last.
        while takes_turns and time.monotonic() + _LAP < due:
            self.alarm.wait_until(time.monotonic() + _LAP, takes_turns)
            if due <= time.monotonic() or self._has_ended():
                return
            self._threads.begin_lap()
        self.alarm.wait_until(due, takes_turns)

    def _send(self, rows: list[tuple[object, ...]], seconds: float) -> None:
        slots = self._channel.slots
        tick = Tick(
            pid=os.getpid(),
            profile=self._number,
            active=slots[Slot.ACTIVE],
            at=time.monotonic(),
            is_starved=bool(slots[Slot.STARVED]),
            seconds=seconds,
            frames=self._new_frames,
            rows=rows,
        )
        agent.send(self._channel, tick)
        self._new_frames = []

    def _rows(self, elapsed: float, late: float) -> list[tuple[object, ...]]:
        self._threads.end_lap()
        sights = self._sights(is_late=late > 2 * LATE)
        rows: list[tuple[object, ...]] = []
        for thread, state in self._threads.states(sights, elapsed, late).items():
            stack, is_main, collecting = sights[thread]
            times = (state.cpu, state.queued, collecting, state.share)
            rows.append((thread, stack, is_main, state.is_running, *times))
        return rows

    def _sights(self, is_late: bool) -> dict[int, _Sight]:
        """Return what Python says of each thread, by its native ID."""
        # The threads go on while their frames are described, so their places are read at once.
        places_by_thread = {
            ident: list(zip(frames, map(_OFFSET, frames), strict=True))
            for ident, frames in current_stacks().items()
        }
        collected_before = self._collected
        self._collected = collector.by_thread.copy()
        sights = {}
        is_starved = False
        for thread in threading.enumerate():
            ident = thread.ident or 0
            places = places_by_thread.get(ident)
            if not places or not thread.native_id or thread.name in _OUR_THREADS:
                continue
            # Python looks for waiters on entering a function, which is not what took the time.
            top, offset = places[0]
            if is_late and top.f_code.co_code[offset : offset + 2] == _RESUME:
                places = places[1:]
            stack, is_in_loader = self._stack(places)
            if self._is_worker:
                is_main = thread is threading.main_thread()
            else:
                if is_in_loader:
                    _loop_threads.add(ident)
                    is_starved = True
                is_main = is_in_loader or ident in _loop_threads
            sights[thread.native_id] = _Sight(
                stack=stack if is_in_loader or not is_main else (),
                is_main=is_main,
                collecting=self._collected[ident] - collected_before[ident],
            )
        if not self._is_worker:
            self._channel.slots[Slot.STARVED] = is_starved
        return sights

    def _stack(self, places: list[tuple[FrameType, int]]) -> tuple[tuple[int, ...], bool]:
        """Return the stack up to the frame that runs the loader, and whether there is one."""
        stack: list[int] = []
        for frame, offset in places:
            instruction = id(frame.f_code), offset
            if instruction not in self._instructions:
                self._instructions[instruction] = self._add_frame(frame, offset)
            number, runs_loader, _ = self._instructions[instruction]
            stack.append(number)
            if runs_loader:
                return tuple(stack), True
        return tuple(stack), False

    def _add_frame(self, frame: FrameType, offset: int) -> _KnownFrame:
        """Describe a new frame in the next tick, and return its entry for `_instructions`."""
        described = _described(frame, offset)
        self._new_frames.append(described)
        if self._is_worker:
            runs_loader = (described.module, described.function) == _WORKER_ENTRY
        else:
            runs_loader = Role.CALLS_WORKLOAD in role_of(described.module)
        return _KnownFrame(len(self._instructions), runs_loader, frame.f_code)


def _described(frame: FrameType, offset: int) -> Frame:
    """Describe the frame as it was at the instruction with that offset."""
    code = frame.f_code
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop)
    line = next(lines, None) or code.co_firstlineno
    return Frame(
        module=str(frame.f_globals.get("__name__")),
        file=code.co_filename,
        function=code.co_name,
        qualname=getattr(code, "co_qualname", code.co_name),
        first_line=code.co_firstlineno,
        line=line,
        end=_end_of_instruction(code, offset, line),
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
