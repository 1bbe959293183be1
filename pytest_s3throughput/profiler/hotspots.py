"""Charges each stack to the nearest function of the user's own, and ranks the functions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..hooks.sources import SourceFiles
from ..results.labels import TimeKind
from ..results.result import Hotspot, Line, Stack
from ..runtime.roles import Role, role_of
from .sampler import Frame, Row, Tick

# From ticks to seconds for each stack, held to what the kernel counted for each thread.

_FEWEST_TICKS = 5
_MOST_STRETCH = 1.1
"""Of waits. Time that a hypervisor takes is in neither of the kernel's counts."""


class Sample(NamedTuple):
    frames: tuple[Frame, ...]
    """The outermost first."""
    is_running: bool | None
    is_main: bool
    is_starved: bool
    is_bystander: bool = False
    """Of a thread that was there before the loader, and does not keep its pace."""


class Samples(NamedTuple):
    seconds: dict[Sample, float]
    core_wait: float


@dataclass
class _Thread:
    stack: tuple[Frame, ...] | None = None
    kept: defaultdict[Sample, float] = field(default_factory=lambda: defaultdict(float))
    running: float = 0.0
    waiting: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    wakes: int = 0
    ticks: int = 0


def tally(
    ticks: Iterable[Tick],
    is_own: Callable[[Tick, Row], bool],
    elders: Iterable[tuple[int, int | None]],
    batches: int,
) -> Samples:
    """A sampler that waits for a core sees too many waits, so sampling only shares the time out.

    Computing adds up to the thread's CPU time. Time without a core is left out of every stack, so
    that a busy neighbour does not look like slower code.
    """
    frames: defaultdict[tuple[int, int], list[Frame]] = defaultdict(list)
    threads: defaultdict[tuple[int, int], _Thread] = defaultdict(_Thread)
    for tick in ticks:
        (known := frames[tick.pid, tick.profile]).extend(tick.frames)
        for row in map(Row._make, tick.rows):
            thread = threads[tick.pid, row.thread]
            if row.stack != ():
                is_whole = row.stack and max(row.stack) < len(known)
                thread.stack = tuple(known[at] for at in row.stack[::-1]) if is_whole else None  # type: ignore[index]
            thread.running += tick.seconds * bool(row.is_running)
            thread.waiting += tick.seconds * (not row.is_running)
            thread.cpu, thread.queued = thread.cpu + row.cpu, thread.queued + row.queued
            thread.wakes, thread.ticks = thread.wakes + (row.cpu > 0), thread.ticks + 1
            if thread.stack and is_own(tick, row):
                sample = Sample(thread.stack, row.is_running, row.is_main, tick.is_starved)
                thread.kept[sample] += tick.seconds
    seconds: defaultdict[Sample, float] = defaultdict(float)
    core_wait, earlier = 0.0, set(elders)
    for name, thread in threads.items():
        waited = max(0.0, thread.running + thread.waiting - thread.cpu - thread.queued)
        is_bystander = name in earlier and thread.wakes < batches / 2
        for sample, time in thread.kept.items():
            if thread.ticks < _FEWEST_TICKS:
                pass  # it ended before much of its time was counted
            elif sample.is_running:
                core_wait += time / thread.running * thread.queued
                time *= thread.cpu / thread.running
            elif sample.is_running is not None:
                time *= min(waited / thread.waiting, _MOST_STRETCH)
            seconds[sample._replace(is_bystander=is_bystander and not sample.is_main)] += time
    return Samples(dict(seconds), core_wait)


_MOST_HOTSPOTS, _MOST_LINES, _MOST_STACKS = 30, 8, 120
_FRAMES_ABOVE, _FRAMES_BENEATH = 10, 5
_S3 = tuple(
    "botocore aiobotocore boto3 aioboto3 s3transfer s3fs fsspec.asyn s3torchconnector awscrt "
    "s3torchconnectorclient _mountpoint_s3_client obstore minio smart_open.s3 "
    "multistorageclient".split()
)
_SERVE_A_WAITING_CALLER = ("s3transfer", "fsspec.asyn", "aiobotocore", "aiohttp", "s3fs")
_CONCURRENCY = ("threading", "queue", "selectors", "concurrent", "multiprocessing", "asyncio")
_HAND_OVER = ("queue", "concurrent", *(f"multiprocessing.{m}" for m in ("queues", "pool")))
_HAND_OVER += ("multiprocessing.connection", "multiprocessing.process")
_NATIVE_HAND_OVER = ("get", "put", "join")
_PLUMBING = (*_CONCURRENCY, "torch.utils.data", "torchdata.stateful_dataloader", "contextlib")
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_NATIVE = Frame("", "<native>", "__next__", "__next__", 0, 0, (None, None))


class Function(NamedTuple):
    name: str
    qualname: str
    file: str
    first_line: int
    is_own: bool


class Charge(NamedTuple):
    function: Function
    line: int
    call: str | None
    kind: TimeKind
    frames: tuple[str, ...]
    depth: int
    """Of `function` among the frames."""


@dataclass(frozen=True)
class Profile:
    """Of any number of epochs and ranks."""

    seconds: Counter[Charge] = field(default_factory=Counter)
    samples: float = 0.0
    core_wait: float = 0.0

    def __add__(self, other: Profile) -> Profile:
        totals = self.samples + other.samples, self.core_wait + other.core_wait
        return Profile(self.seconds + other.seconds, *totals)

    def hotspots(self) -> list[Hotspot]:
        lines: defaultdict[Function, Counter[tuple[int, str | None, str]]] = defaultdict(Counter)
        for charge, seconds in self.seconds.items():
            lines[charge.function][charge.line, charge.call, charge.kind] += seconds
        ranked = sorted(lines.items(), key=lambda item: -item[1].total())[:_MOST_HOTSPOTS]
        return [self._hotspot(*item) for item in ranked]

    def _hotspot(self, of: Function, seconds: Counter[tuple[int, str | None, str]]) -> Hotspot:
        lines = [Line(*at, time / self.samples) for at, time in seconds.most_common()]
        kind = max(TimeKind, key=lambda kind: sum(t for at, t in seconds.items() if at[2] == kind))
        first = next(line for line in lines if line.kind == kind)
        return Hotspot(
            function=of.name,
            qualname=of.qualname,
            file=of.file,
            line=first.line,
            seconds_per_sample=seconds.total() / self.samples,
            kind=kind,
            call=first.call,
            is_own=of.is_own,
            lines=lines[:_MOST_LINES],
        )

    def stacks(self) -> list[Stack]:
        """The light ones end at their function, so that no time is lost."""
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
    HAND_OVER = auto()
    """For the trainer, or for a thread or worker whose own stacks tell why."""
    SIGNAL = auto()
    """For an event, a condition or a semaphore, which may be how it waits for the trainer."""
    OTHER = auto()


def charged(
    samples: Iterable[tuple[Sample, float]], files: SourceFiles, is_async: bool = False
) -> Counter[Charge]:
    """`is_async` says that an event loop's waits are for S3."""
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
                handed_over[charge] += seconds * is_loop  # type: ignore[assignment]
                continue
        kept[charge] += seconds  # type: ignore[assignment]
    # The work was done where no sampler is, and the wait for it is all that there is to show.
    is_unseen = not has_workers and kept.total() < handed_over.total() / 4
    return kept + handed_over if is_unseen else kept


def _within(module: str, packages: Sequence[str]) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in packages)


def _outermost(frames: Sequence[Frame]) -> Frame:
    return next((frame for frame in frames if not _within(frame.module, _PLUMBING)), _NATIVE)


def _charge(
    frames: Sequence[Frame], is_running: bool | None, files: SourceFiles, is_async: bool
) -> tuple[Charge, _Wait]:
    own = [at for at, frame in enumerate(frames) if files.is_own(frame.module, frame.file)]
    package = _outermost(frames).module.partition(".")[0]
    stand_ins = [at for at, one in enumerate(frames) if _within(one.module, [package])]
    loaders = [at for at, one in enumerate(frames) if one.module.startswith("torch")]
    candidates = own or stand_ins or loaders or [len(frames) - 1]
    frame, beneath = frames[(at := candidates[-1])], frames[candidates[-1] + 1 :]
    while frames[at].function in _INLINE and at and frames[at - 1].file == frame.file:
        at -= 1

    call = files.callee(frame.file, frame.line, frame.end)
    is_get = bool(call) and f".{call}".endswith(".get")
    is_lookup = is_get and files.looks_up(frame.file, frame.line, frame.end)
    wait = _wait_in(frames, None if beneath or is_lookup else call)
    modules = [one.module for one in frames] + [call or ""] * (not beneath)
    is_s3 = any(_within(module, _S3) or Role.READS_S3 in role_of(module) for module in modules)
    is_s3 |= is_async and modules[-1] == "selectors" and "asyncio.base_events" in modules
    if is_running is None:  # without the kernel's word, only the stack tells
        is_blocked = _within(frames[-1].module, (*_CONCURRENCY, "socket", "ssl"))
        is_running = not (is_blocked or wait is not _Wait.OTHER or call == "time.sleep")
    kind = TimeKind.COMPUTING if is_running else TimeKind.S3 if is_s3 else TimeKind.WAITING
    if beneath and not (call and beneath[0].function.startswith(("_", "<", "wrapper"))):
        call = f"{beneath[0].module}.{beneath[0].function}"

    holder, first = frames[at], max(min(candidates[0], at), at - _FRAMES_ABOVE)
    shown = [*frames[first : at + 1], *beneath[:_FRAMES_BENEATH]]
    names = [f"{one.function} ({files.name(one.file)})" for one in shown]
    names += [call] if call and not beneath else []
    about = holder.qualname, files.name(holder.file), holder.first_line, bool(own)
    function = Function(holder.function, *about)
    return Charge(function, frame.line, call, kind, tuple(names), at - first), wait


def _wait_in(frames: Sequence[Frame], native: str | None) -> _Wait:
    """By the call that entered the standard library, since a queue waits on a condition too."""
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
