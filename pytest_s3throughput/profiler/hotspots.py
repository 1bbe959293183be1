"""Charges each stack to the nearest function of the user's own, and ranks the functions."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ..hooks.sources import SourceFiles
from ..results.labels import Entry, TimeKind
from ..results.result import Change, Hotspot, Line, Stack, is_plain_wait
from ..runtime.roles import Role, role_of
from .sampler import Frame, Row, Tick

COLLECTOR = Entry.GARBAGE_COLLECTION.value
"""This stands in for the function, since the line that sets the collector off is not at fault."""

_FEWEST_TICKS = 5
"""A thread with fewer ticks ended before the kernel had counted much of its time."""
_MOST_STRETCH = 1.1
"""Waits are scaled up by this much at most, since a hypervisor's time would pass for waiting."""

# These keep a saved profile small. What they cut is too light to see in a report.
_MOST_HOTSPOTS = 30
_MOST_LINES = 8
_MOST_STACKS = 120
_FRAMES_ABOVE = 10
_FRAMES_BENEATH = 5

_S3 = tuple(
    "botocore aiobotocore boto3 aioboto3 s3transfer s3fs fsspec.asyn s3torchconnector awscrt "
    "s3torchconnectorclient _mountpoint_s3_client obstore minio smart_open.s3 "
    "multistorageclient".split()
)
_SERVE_A_WAITING_CALLER = ("s3transfer", "fsspec.asyn", "aiobotocore", "aiohttp", "s3fs")
_CONCURRENCY = ("threading", "queue", "selectors", "concurrent", "multiprocessing", "asyncio")
_BLOCKING = (*_CONCURRENCY, "socket", "ssl")
_HAND_OVER = (
    "queue",
    "concurrent",
    "multiprocessing.queues",
    "multiprocessing.pool",
    "multiprocessing.connection",
    "multiprocessing.process",
)
_NATIVE_HAND_OVER = ("get", "put", "join")
_PLUMBING = (*_CONCURRENCY, "torch.utils.data", "torchdata.stateful_dataloader", "contextlib")
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_NATIVE = Frame("", "<native>", "__next__", "__next__", 0, 0, (None, None))
_COLLECTOR = Frame("gc", "<python>", COLLECTOR, COLLECTOR, 0, 0, (None, None))


class Sample(NamedTuple):
    """A stack, and the state of the thread on which it was seen."""

    frames: tuple[Frame, ...]
    """The outermost frame comes first."""
    is_running: bool | None
    is_main: bool
    is_starved: bool
    is_bystander: bool = False
    """Whether its thread was there before the loader, and does not keep the loader's pace."""


class Samples(NamedTuple):
    seconds: dict[Sample, float]
    core_wait: float


@dataclass
class _Thread:
    """The totals of one thread's ticks."""

    kept: defaultdict[Sample, float] = field(default_factory=lambda: defaultdict(float))
    seconds: float = 0.0
    weight: float = 0.0
    """This is the total weight of its running ticks, among which its CPU time is shared out."""
    waiting: float = 0.0
    cpu: float = 0.0
    collecting: float = 0.0
    """This is the part of `cpu` that went on garbage collection, which is timed and not sampled."""
    queued: float = 0.0
    wakes: int = 0
    ticks: int = 0
    is_main: bool = False

    def add(self, row: Row, seconds: float, weight: float) -> None:
        self.is_main |= row.is_main
        self.seconds += seconds
        if row.is_running:
            self.weight += weight
        else:
            self.waiting += weight
        self.cpu += row.cpu
        self.collecting += _collecting_cpu(row)
        self.queued += row.queued
        self.ticks += 1
        if row.cpu > 0:
            self.wakes += 1


def tally(
    ticks: Sequence[Tick],
    is_own: Callable[[Tick, Row], bool],
    earlier_threads: Iterable[tuple[int, int | None]],
    batches: int,
    files: SourceFiles,
) -> Samples:
    """Return the seconds of each stack, held to what the kernel counted for its thread.

    A sampler that waits for a core sees too many waits, so sampling only shares the time out.
    Computing adds up to the thread's CPU time. Time without a core is left out of every stack, so
    that a busy neighbour does not look like slower code.
    """

    @functools.cache
    def is_sleep(frame: Frame) -> bool:
        is_users = files.is_own(frame.module, frame.file)  # Other files are not worth parsing.
        return is_users and files.callee(frame.file, frame.line, frame.end) == "time.sleep"

    frames: defaultdict[tuple[int, int], dict[int, Frame]] = defaultdict(dict)
    for tick in ticks:  # Looks overlap, so a later one may be the first to describe a frame.
        frames[tick.pid, tick.profile].update(tick.frames)
    threads: defaultdict[tuple[int, int], _Thread] = defaultdict(_Thread)
    for tick in ticks:
        for row in map(Row._make, tick.rows):
            thread = threads[tick.pid, row.thread]
            stack = _frames_of(row, frames[tick.pid, tick.profile])
            if stack and row.may_have_slept and _within(stack[-1].module, _BLOCKING):
                # Beside many busy threads, a short wait is over before the kernel is asked.
                row = row._replace(is_running=False, share=1.0)
            elif stack and row.is_running and is_sleep(stack[-1]):
                # It has woken and waits for a core or the GIL. Its CPU time was spent elsewhere.
                row = row._replace(is_running=False)
            weight = max(0.0, tick.seconds - row.collecting) * row.share
            is_kept = stack and is_own(tick, row)
            # Its start is left out, since a worker's imports may have had another share of a core.
            if is_kept or thread.kept:
                thread.add(row, tick.seconds, weight)
            if is_kept:
                sample = Sample(stack, row.is_running, row.is_main, tick.is_starved)
                thread.kept[sample] += weight
                if row.collecting:
                    collection = sample._replace(frames=(stack[0], _COLLECTOR), is_running=True)
                    thread.kept[collection] += _collecting_cpu(row)
    seconds: defaultdict[Sample, float] = defaultdict(float)
    core_wait = 0.0
    earlier = set(earlier_threads)
    pools = _pools(threads)
    for name, thread in threads.items():
        waited = max(0.0, thread.seconds - thread.cpu - thread.queued)
        is_bystander = name in earlier and thread.wakes < batches / 2
        for sample, time in thread.kept.items():
            is_sampled = sample.is_running is not None and sample.frames[-1] != _COLLECTOR
            if time and is_sampled and thread.ticks >= _FEWEST_TICKS:
                if sample.is_running:
                    pool = pools[name]
                    core_wait += time / pool.weight * pool.queued
                    time *= (pool.cpu - pool.collecting) / pool.weight
                else:
                    time *= min(waited / thread.waiting, _MOST_STRETCH)
            seconds[sample._replace(is_bystander=is_bystander and not sample.is_main)] += time
    return Samples(dict(seconds), core_wait)


def _pools(threads: dict[tuple[int, int], _Thread]) -> dict[tuple[int, int], _Thread]:
    """Return for each thread the totals among which its computing is shared out.

    A process's helper threads share theirs. One of many may never be seen with the turn, and its
    whole CPU time would go to the lines at which it waited for one.
    """
    helpers: defaultdict[int, _Thread] = defaultdict(_Thread)
    pools = {}
    for (pid, native_id), thread in threads.items():
        if thread.is_main or thread.ticks < _FEWEST_TICKS:
            pools[pid, native_id] = thread
        else:
            pools[pid, native_id] = pool = helpers[pid]
            pool.weight += thread.weight
            pool.cpu += thread.cpu
            pool.collecting += thread.collecting
            pool.queued += thread.queued
    return pools


def _frames_of(row: Row, frames: dict[int, Frame]) -> tuple[Frame, ...]:
    """Return a row's frames, the outermost first, or none if a tick that had one was dropped."""
    try:
        return tuple(frames[number] for number in reversed(row.stack))
    except KeyError:
        return ()


def _collecting_cpu(row: Row) -> float:
    """Return the CPU time of a thread's collections. Their own clock runs on without a core."""
    return row.collecting if row.is_running is None else min(row.collecting, row.cpu)


class Function(NamedTuple):
    name: str
    qualname: str
    file: str
    first_line: int
    is_own: bool


class Charge(NamedTuple):
    """What the time of a stack is put down to."""

    function: Function
    line: int
    call: str | None
    kind: TimeKind
    frames: tuple[str, ...]
    depth: int
    """The place of `function` among the frames."""


@dataclass(frozen=True)
class Profile:
    """The sampled time of any number of epochs and ranks."""

    seconds: Counter[Charge] = field(default_factory=Counter)
    samples: float = 0.0
    core_wait: float = 0.0

    def __add__(self, other: Profile) -> Profile:
        return Profile(
            self.seconds + other.seconds,
            self.samples + other.samples,
            self.core_wait + other.core_wait,
        )

    def per_sample(self, kind: TimeKind, is_plain: bool = False) -> float:
        """Return a sample's seconds of this kind. `is_plain` counts only sleeps and locks."""
        seconds = sum(
            time
            for charge, time in self.seconds.items()
            if charge.kind is kind and (is_plain_wait(charge.call) or not is_plain)
        )
        return seconds / self.samples if self.samples else 0.0

    def with_other_waits_as(self, kind: TimeKind, share: float) -> Profile:
        """Return the profile with `kind` for each wait that is no sleep or lock.

        Such a wait is for other work, such as a subprocess's. Only `share` of its time is kept,
        since for the rest that work had no core.
        """
        seconds: Counter[Charge] = Counter()
        for charge, time in self.seconds.items():
            is_opaque = charge.kind is TimeKind.WAITING and not is_plain_wait(charge.call)
            if is_opaque:
                seconds[charge._replace(kind=kind)] += time * share  # type: ignore[assignment]
            else:
                seconds[charge] += time
        return replace(self, seconds=seconds)

    def hotspots(self) -> list[Hotspot]:
        lines: defaultdict[Function, Counter[tuple[int, str | None, str]]] = defaultdict(Counter)
        for charge, seconds in self.seconds.items():
            lines[charge.function][charge.line, charge.call, charge.kind] += seconds
        ranked = sorted(lines.items(), key=lambda item: -item[1].total())[:_MOST_HOTSPOTS]
        return [self._hotspot(*item) for item in ranked]

    def _hotspot(
        self, function: Function, seconds: Counter[tuple[int, str | None, str]]
    ) -> Hotspot:
        lines = [Line(*place, time / self.samples) for place, time in seconds.most_common()]
        by_kind = dict.fromkeys(TimeKind, 0.0)
        for (_, _, name), time in seconds.items():
            by_kind[TimeKind(name)] += time
        kind = max(by_kind, key=by_kind.__getitem__)
        first = next(line for line in lines if line.kind == kind)
        return Hotspot(
            function=function.name,
            qualname=function.qualname,
            file=function.file,
            line=first.line,
            seconds_per_sample=seconds.total() / self.samples,
            kind=kind,
            call=first.call,
            is_own=function.is_own,
            lines=lines[:_MOST_LINES],
        )

    def stacks(self) -> list[Stack]:
        """Return the heaviest stacks. Lighter ones are cut off at the function that is charged."""
        whole: Counter[tuple[tuple[str, ...], int, TimeKind]] = Counter()
        for charge, seconds in self.seconds.items():
            whole[charge.frames, charge.depth, charge.kind] += seconds
        kept: Counter[tuple[tuple[str, ...], TimeKind]] = Counter()
        for rank, ((frames, depth, kind), seconds) in enumerate(whole.most_common()):
            kept[frames if rank < _MOST_STACKS else frames[: depth + 1], kind] += seconds
        return [
            Stack(list(frames), kind, seconds / self.samples)
            for (frames, kind), seconds in kept.most_common(2 * _MOST_STACKS)
        ]


class _Wait(Enum):
    """What a thread waits for."""

    HAND_OVER = auto()
    """The trainer, or a thread or worker whose own stacks tell why."""
    SIGNAL = auto()
    """An event, a condition or a semaphore, which may be how it waits for the trainer."""
    OTHER = auto()


def charged(
    samples: Iterable[tuple[Sample, float]], files: SourceFiles, is_async: bool = False
) -> Counter[Charge]:
    """Return the seconds of each charge. `is_async` says that an event loop waits for S3."""
    kept: Counter[Charge] = Counter()
    handed_over: Counter[Charge] = Counter()
    has_workers = False
    for sample, seconds in samples:
        is_loop = Role.PASSES_THROUGH in role_of(sample.frames[0].module)
        has_workers |= sample.is_main and not is_loop
        frames = [
            frame for frame in sample.frames if Role.PASSES_THROUGH not in role_of(frame.module)
        ]
        if not seconds or any(Role.MEASURES in role_of(frame.module) for frame in frames):
            continue
        charge, wait = _charge(frames or [_NATIVE], sample.is_running, files, is_async)
        is_library = not (sample.is_main or charge.function.is_own)
        if is_library and _within(_outermost(frames).module, _SERVE_A_WAITING_CALLER):
            continue
        if charge.kind is TimeKind.WAITING:
            is_idle = wait is _Wait.SIGNAL and not sample.is_starved
            if is_library or sample.is_bystander or is_idle:
                continue
            if wait is _Wait.HAND_OVER:
                if is_loop:
                    handed_over[charge] += seconds  # type: ignore[assignment]
                continue
        kept[charge] += seconds  # type: ignore[assignment]
    # The work was done where no sampler is, and the wait for it is all that there is to show.
    is_unseen = not has_workers and kept.total() < handed_over.total() / 4
    return kept + handed_over if is_unseen else kept


@functools.cache
def _within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in packages)


def _outermost(frames: Sequence[Frame]) -> Frame:
    return next((frame for frame in frames if not _within(frame.module, _PLUMBING)), _NATIVE)


def _charge(
    frames: Sequence[Frame], is_running: bool | None, files: SourceFiles, is_async: bool
) -> tuple[Charge, _Wait]:
    own = [place for place, frame in enumerate(frames) if files.is_own(frame.module, frame.file)]
    candidates = own or _stand_ins(frames)
    frame = frames[candidates[-1]]
    beneath = frames[candidates[-1] + 1 :]

    # The line's source names the call where no frame does, or only a wrapper's.
    call = None
    if not beneath or beneath[0].function.startswith(("_", "<", "wrapper")):
        call = files.callee(frame.file, frame.line, frame.end)
    native_call = None if beneath else call
    if beneath and not call:
        call = f"{beneath[0].module}.{beneath[0].function}"
    is_get = native_call is not None and native_call.rpartition(".")[2] == "get"
    is_lookup = is_get and files.looks_up(frame.file, frame.line, frame.end)
    wait = _wait_in(frames, None if is_lookup else native_call)

    if is_running is None:  # Without the kernel's word, only the stack tells.
        is_blocked = _within(frames[-1].module, _BLOCKING)
        is_running = not (is_blocked or wait is not _Wait.OTHER or call == "time.sleep")
    if is_running:
        kind = TimeKind.COMPUTING
    elif _is_in_s3_client(frames, native_call, is_async):
        kind = TimeKind.S3
    else:
        kind = TimeKind.WAITING

    # A comprehension's time goes to the function that it is in.
    place = candidates[-1]
    while frames[place].function in _INLINE and place and frames[place - 1].file == frame.file:
        place -= 1
    holder = frames[place]
    function = Function(
        holder.function, holder.qualname, files.name(holder.file), holder.first_line, bool(own)
    )
    first = max(min(candidates[0], place), place - _FRAMES_ABOVE)
    shown = [*frames[first : place + 1], *beneath[:_FRAMES_BENEATH]]
    names = [f"{caller.function} ({files.name(caller.file)}:{caller.line})" for caller in shown]
    if native_call:
        names.append(native_call)
    return Charge(function, frame.line, call, kind, tuple(names), place - first), wait


def _stand_ins(frames: Sequence[Frame]) -> list[int]:
    """For a stack with none of the user's code, return the places of its outermost library."""
    package = _outermost(frames).module.partition(".")[0]
    library = [place for place, frame in enumerate(frames) if _within(frame.module, (package,))]
    torch = [place for place, frame in enumerate(frames) if frame.module.startswith("torch")]
    return library or torch or [len(frames) - 1]


def _is_in_s3_client(frames: Sequence[Frame], native_call: str | None, is_async: bool) -> bool:
    modules = [frame.module for frame in frames]
    if native_call:
        modules.append(native_call)
    if is_async and modules[-1] == "selectors" and "asyncio.base_events" in modules:
        return True
    return any(_within(module, _S3) or Role.READS_S3 in role_of(module) for module in modules)


def _wait_in(frames: Sequence[Frame], native: str | None) -> _Wait:
    """Return what a stack waits for.

    The call that entered the standard library decides, since a queue itself waits on a condition.
    """
    entry = None
    for frame in frames[::-1]:
        if not _within(frame.module, _CONCURRENCY):
            break
        entry = frame
    if entry is None:
        is_queue = native and native.rpartition(".")[2] in _NATIVE_HAND_OVER
        return _Wait.HAND_OVER if is_queue else _Wait.OTHER
    if _within(entry.module, _HAND_OVER) or entry.function == "join":
        return _Wait.HAND_OVER
    is_signal = entry.module in ("threading", "multiprocessing.synchronize")
    return _Wait.SIGNAL if is_signal else _Wait.OTHER


# Two profiles are compared to find the functions and the lines whose time has grown.


_IDENTITIES: tuple[Callable[[Hotspot], object], ...] = (
    lambda hotspot: (hotspot.file, hotspot.qualname),
    lambda hotspot: (os.path.basename(hotspot.file), hotspot.qualname),
    lambda hotspot: hotspot.qualname,
)
"""The ways to recognise a function, from the strictest. It may have moved to another file."""
_NOTABLE_GROWTH = 0.1
"""Below this, which line grew most is a matter of the sampler's luck."""


def changes(before: Sequence[Hotspot], after: Sequence[Hotspot]) -> list[Change]:
    """Return each function's time in both profiles, with the one that grew most first."""
    if not (before and after):
        return []
    unmatched = list(before)
    matches: dict[int, Hotspot] = {}
    for identity in _IDENTITIES:
        for place, new in enumerate(after):
            match = next((old for old in unmatched if identity(old) == identity(new)), None)
            if match and place not in matches:
                matches[place] = match
                unmatched.remove(match)
    found = [_change(matches.get(place), new) for place, new in enumerate(after)]
    found += [_change(old, replace(old, seconds_per_sample=0.0, lines=[])) for old in unmatched]
    return sorted(found, key=lambda change: -change.growth)


def _change(old: Hotspot | None, new: Hotspot) -> Change:
    change = Change(**vars(new), before=old.seconds_per_sample if old else 0.0)
    if not (old and new.lines) or change.growth <= _NOTABLE_GROWTH * change.before:
        return change
    # Lines are matched by what they call, since their numbers move with any edit above them.
    growth: dict[tuple[str | None, str], float] = defaultdict(float)
    for line in new.lines:
        growth[line.call, line.kind] += line.seconds_per_sample
    for line in old.lines:
        growth[line.call, line.kind] -= line.seconds_per_sample
    grown = max(new.lines, key=lambda line: growth[line.call, line.kind])
    return replace(change, line=grown.line, call=grown.call, kind=grown.kind)
