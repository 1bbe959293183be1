"""Splits an epoch's wall clock into what it went on. docs/causes.md explains the entries.

The loop either steps or waits. While it waits for a DataLoader, each worker has an equal share of
each moment, and that share goes to what the worker was doing. The rest of a wait is the loader's
own work in the loop's process. All work is then split by the kernel's clocks and the store's.
"""

from __future__ import annotations

import bisect
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ..findings.costs import Quarter
from ..findings.rounds import StartUp
from ..hooks.fetches import TIMED_BATCHES, Busy
from ..hooks.hand_over import Received
from ..profiler.inspector import Inspection
from ..results.labels import Entry
from ..results.metrics import Figures
from .timeline import between
from .trace import Trace

Seconds = defaultdict[Entry, float]
Note = TypeVar("Note", Busy, Received)

_ROUNDING = 1e-6
"""Rounding makes two sums of seconds differ by less than this."""
_WORKING = Entry.COMPUTING
"""A worker's time in a fetch is noted here, until it is split by what the fetches did."""
_IDLE = Entry.SLOWEST
"""A worker that has nothing to do waits for another, unless a finished batch is on its way."""


@dataclass(frozen=True)
class Costs:
    """An epoch's account, and what its samples cost whether the loop waited for them or not."""

    seconds: float
    """The epoch's wall clock, as it was recorded."""
    account: Mapping[Entry, float]
    work: Mapping[Entry, float]
    """The seconds that a worker needs for a batch, or the loop itself if there are no workers."""
    in_loop: float
    """The seconds for each batch that no number of workers takes off the loop's process."""
    batches_loaded: float
    start_up: StartUp
    tensors: int
    """The tensors in a batch that a worker hands over."""
    native_threads: int
    """The most threads that computed beside Python's in any worker."""

    def added_to(self, figures: Figures, batches: int) -> Figures:
        batches_per_sample = batches / max(figures.samples, 1)
        # This is 1 unless the emulated steps were restated by another count of the samples.
        restated = figures.seconds / self.seconds if self.seconds else 0.0
        return replace(
            figures,
            account=_scaled(self.account, restated),
            samples_loaded=round(self.batches_loaded / batches_per_sample),
            work_per_sample=_scaled(self.work, batches_per_sample),
            loop_seconds_per_sample=self.in_loop * batches_per_sample,
        )


def adding_up(
    account: Mapping[Entry, float] | Mapping[str, float], seconds: float
) -> dict[str, float]:
    """Scale an account so that its entries add up to `seconds`, and put them in order."""
    total = sum(account.values())
    return _scaled(account, seconds / total if total else 0.0)


def _scaled(
    seconds: Mapping[Entry, float] | Mapping[str, float], factor: float
) -> dict[str, float]:
    return {entry.value: seconds[entry] * factor for entry in Entry if seconds.get(entry, 0) > 0}


class StoreTime(NamedTuple):
    seconds: float
    """The time for which requests were in flight, summed."""
    is_all: bool
    """Whether every request was timed, so that any other wait was not for the store."""


def costs_of(
    trace: Trace, seen: Inspection, offset: float, store: StoreTime, has_step: bool
) -> Costs:
    """Return the costs of an epoch. `offset` is how far the notes' clock is ahead of the loop's."""
    line = trace.line
    waits = _Waits(trace)
    pools = _pools(seen, offset, waits)
    account: Seconds = defaultdict(float)
    account[Entry.BUILDING] = waits.building
    account[Entry.SLOWEST] = waits.for_ranks
    account[Entry.STEP if has_step else Entry.UNEXPLAINED] = line.seconds - line.total_wait

    # These are the waits that no pool of workers has explained yet.
    first = waits.first
    later = waits.later
    work: Seconds = defaultdict(float)
    for pool in pools:
        at_start, after_start = pool.split_waits(first, later)
        first -= sum(at_start.values())
        later -= sum(after_start.values())
        pool_store = store._replace(seconds=store.seconds / len(pools))
        shares = pool.shares_of_work(trace, pool_store)
        _add(work, shares, pool.usual_seconds * pool.batches / line.batches)
        for seconds in (at_start, after_start):
            _add(account, shares, seconds.pop(_WORKING, 0.0))
            _add(account, seconds)
    hand_over = account[Entry.HAND_OVER]
    if pools:  # Handing over is a chain of threads, each of which may have to wait for a core.
        hand_over /= trace.readings.contention.stretch(line.arrived[0], line.ended)
        account[Entry.CORE] += account[Entry.HAND_OVER] - hand_over
        account[Entry.HAND_OVER] = hand_over

    starts_workers = any(pool.is_new for pool in pools)
    if starts_workers:  # Workers that start in each epoch are also ended in it.
        ending = min(line.wait_at_end, later)
        account[Entry.STARTING_WORKERS] += ending
        later -= ending
    usual = later / max(line.batches - 1, 1)
    sampling = min(first, sum(pool.sampling for pool in pools))
    account[Entry.FIRST_BATCH] += sampling
    first -= sampling
    usual_part = min(first, usual)
    account[Entry.STARTING_WORKERS if starts_workers else Entry.FIRST_BATCH] += first - usual_part
    shares = _shares_in_loop(trace, later, StoreTime(0.0, True) if pools else store, bool(pools))
    _add(account, shares, later + usual_part)
    in_loop = 0.0
    if pools:
        own_work = later * (1 - shares[Entry.CORE])
        in_loop = max(trace.loader_cpu, own_work + hand_over) / max(line.batches - 1, 1)
    else:
        _add(work, shares, usual * max(trace.prefetch.workers, 1))
    missing = line.seconds - sum(account.values())
    if missing > _ROUNDING:
        account[Entry.UNEXPLAINED] += missing
    return Costs(
        seconds=line.seconds,
        account=account,
        work=work,
        in_loop=in_loop,
        batches_loaded=line.batches * max((pool.loaded_share for pool in pools), default=1.0),
        start_up=_start_up(trace, account, [pool.started_at for pool in pools], sampling),
        tensors=max((pool.tensors for pool in pools), default=0),
        native_threads=max((pool.native_threads for pool in pools), default=0),
    )


def _add(total: Seconds, parts: Mapping[Entry, float], factor: float = 1.0) -> None:
    for entry, seconds in parts.items():
        total[entry] += seconds * factor


def _start_up(trace: Trace, account: Seconds, ends: Sequence[float], sampling: float) -> StartUp:
    """Return the start-up without its wait for a core. `ends` is when each pool had started."""
    line = trace.line
    until = max([line.arrived[0], *ends])
    without_core = trace.readings.contention.waited.rate(line.started, until) or 0.0
    share = max(0.0, 1 - without_core)
    workers = share * account[Entry.STARTING_WORKERS]
    first_batch = share * account[Entry.FIRST_BATCH]
    return StartUp(workers, first_batch, lost=workers + first_batch, sampling=share * sampling)


def _shares(
    seconds: float,
    cpu: float,
    collecting: float,
    stretch: float,
    store: StoreTime,
    held_up: float = 0.0,
) -> Seconds:
    """Split the seconds of some work, and return the shares.

    Threads compute and wait side by side, so their times may add up to more than the work took.
    Computing then comes first, since a wait that overlaps with it costs nothing. Only the
    seconds for which the work is known to have been `held_up` by the store come before it.
    """
    shares: Seconds = defaultdict(float)
    if seconds <= 0:
        shares[Entry.UNEXPLAINED] = 1.0
        return shares
    running = min(cpu, (seconds - held_up) / stretch) / seconds
    shares[Entry.GARBAGE_COLLECTION] = min(collecting / stretch / seconds, running)
    shares[Entry.COMPUTING] = running - shares[Entry.GARBAGE_COLLECTION]
    shares[Entry.CORE] = running * (stretch - 1)
    blocked = max(0.0, 1 - running * stretch)
    shares[Entry.STORE] = min(store.seconds / seconds, blocked)
    shares[Entry.WAITING if store.is_all else Entry.UNEXPLAINED] = blocked - shares[Entry.STORE]
    return shares


def _shares_in_loop(trace: Trace, seconds: float, store: StoreTime, has_pools: bool) -> Seconds:
    """Split the seconds that the loader took in the loop's own process, after the first batch."""
    line = trace.line
    later_share = (line.batches - 1) / line.batches
    cpu = trace.loader_cpu
    if not has_pools:  # Any children are helpers of the loader's, which work side by side.
        helpers = trace.cpu_of_descendants.get(os.getpid(), 0.0)
        cpu += helpers * later_share / max(trace.prefetch.workers, 1)
    stretch = trace.readings.contention.stretch(line.arrived[0], line.ended)
    store = store._replace(seconds=store.seconds * later_share)
    return _shares(seconds, cpu, trace.collecting, stretch, store)


def quarters_of(trace: Trace) -> list[Quarter]:
    """Split the epoch after its first wave into quarters, each of whole waves."""
    line = trace.line
    wave = max(trace.prefetch.workers, 1) if line.stride == 1 else 1
    rows = (len(line.arrived) // wave - 1) // 4 * wave
    quarters = []
    for first in range(wave - 1, 4 * rows, rows)[:4]:
        part = between(line, first, first + rows)
        without_core = trace.readings.contention.waited.rate(part.start, part.stop) or 0.0
        samples = max(part.samples, 1)
        in_steps = part.seconds - part.waited
        quarters.append(Quarter(samples, part.seconds, in_steps, without_core * part.seconds))
    return quarters


class _Waits:
    """The times at which the loop waited for its loader."""

    def __init__(self, trace: Trace) -> None:
        line = trace.line
        self._arrived, self._waited = line.first_rows()
        if len(self._arrived) == line.batches:
            self._arrived = [*self._arrived, line.ended]
            self._waited = [*self._waited, line.total_wait]
        self.batches = line.batches
        self.first_batch_at = self._arrived[0]
        self.building = min(trace.building, self._waited[0])
        self.for_ranks = min(trace.rank_wait, line.total_wait - self.building)
        first = self._waited[0] - self.building
        later = line.total_wait - self._waited[0]
        # A rank's first wait ends when every rank has a batch, and so holds some of that time.
        for_ranks_at_first = min(
            self.for_ranks, max(0.0, self._waited[0] - trace.time_to_first_batch)
        )
        self.first = max(0.0, first - max(for_ranks_at_first, self.for_ranks - later))
        self.later = max(0.0, first + later - self.for_ranks - self.first)

    def batches_by(self, when: float) -> int:
        return bisect.bisect_right(self._arrived, when) + 1

    def between(self, start: float, stop: float) -> float:
        """Return the seconds for which the loop waited in that span."""
        return self._until(stop) - self._until(start)

    def _until(self, when: float) -> float:
        row = bisect.bisect_left(self._arrived, when)
        if row == len(self._arrived):
            return self._waited[-1]
        before = self._waited[row - 1] if row else 0.0
        return max(before, self._waited[row] - (self._arrived[row] - when))


class _Event(NamedTuple):
    at: float
    old: Entry | None = None
    new: Entry | None = None
    """If a worker turns to something else, `old` and `new` are the entries for its time."""
    finished: int = 0
    """The change in the number of batches that are finished, and have not been received."""
    receiving: int = 0
    """This is 1 when the loop's process begins to wait for a message, and -1 when it stops."""


def _pools(seen: Inspection, offset: float, waits: _Waits) -> list[_Pool]:
    """Return the workers of each DataLoader that the loop may have waited for."""
    receipts: defaultdict[tuple[int, ...], list[Received]] = defaultdict(list)
    fetches: defaultdict[int, list[Busy]] = defaultdict(list)
    for note in seen.notes:
        if isinstance(note, Received):
            receipts[note.workers].append(_shifted(note, offset))
        elif isinstance(note, Busy) and note.began >= seen.restarts.get(note.pid, note.began):
            fetches[note.pid].append(_shifted(note, offset))
    pools = []
    for pids, received in receipts.items():
        # A persistent worker first hands over what the last pass had ordered, and then says so.
        restarts = [note for note in received if not note.is_batch]
        since = max(
            (note.ended for note in restarts if note.ended < waits.first_batch_at), default=0
        )
        batches = [note for note in received if note.is_batch and note.ended > since]
        waited = sum(waits.between(note.began, note.ended) for note in batches)
        if waited and any(fetches[pid] for pid in pids):
            is_new = not since
            pools.append(_Pool({pid: fetches[pid] for pid in pids}, batches, waits, is_new))
    return pools


def _shifted(note: Note, offset: float) -> Note:
    return note._replace(began=note.began - offset, ended=note.ended - offset)


class _Pool:
    """The workers of one DataLoader, with their fetches by PID. Times are on the loop's clock."""

    def __init__(
        self,
        fetches: Mapping[int, Sequence[Busy]],
        receipts: Sequence[Received],
        waits: _Waits,
        is_new: bool,
    ) -> None:
        self.is_new = is_new
        """Whether its workers were started for this epoch."""
        self.tensors = max(note.tensors for note in receipts)
        self.sampling = sum(note.sampling for note in receipts)
        self._starting = Entry.STARTING_WORKERS if is_new else Entry.FIRST_BATCH
        self._fetches = fetches
        self._receipts = receipts
        self._waits = waits
        self._all = [note for notes in fetches.values() for note in notes]
        self.native_threads = max(note.native_threads for note in self._all)
        self._firsts = [notes[0] for notes in fetches.values() if notes]
        self.started_at = max(note.ended for note in self._firsts)
        later = [note for notes in fetches.values() for note in notes[1:]]
        self._usual = later or self._firsts
        self.usual_seconds = statistics.fmean(note.ended - note.began for note in self._usual)
        self._observed_share = 1.0
        """The share of the epoch's batches that were timed. In a long epoch, not all are."""
        if any(len(notes) >= TIMED_BATCHES for notes in fetches.values()):
            timed_batches = waits.batches_by(receipts[-1].ended)
            self._observed_share = min(1.0, max(timed_batches, 1) / waits.batches)
        self.batches = len(receipts) / self._observed_share
        """The batches that it delivered. An iterable dataset's notice of its end counts as one."""
        self.loaded_share = max(1.0, len(self._all) / self.batches)
        """The batches loaded for each one delivered. It is above 1 if the epoch ended early."""

    def shares_of_work(self, trace: Trace, store: StoreTime) -> Seconds:
        """Return the shares of a usual fetch that went on computing, the store, and so on."""
        seconds = self.usual_seconds * len(self._usual)
        share_of_epoch = len(self._usual) / max(len(self._all), self.batches)
        helpers = sum(trace.cpu_of_descendants.get(pid, 0.0) for pid in self._fetches)
        cpu = sum(note.cpu for note in self._usual) + helpers * share_of_epoch
        collecting = sum(note.collecting for note in self._usual)
        start = min(note.began for note in self._usual)
        stop = max(note.ended for note in self._usual)
        stretch = trace.readings.contention.stretch(start, stop)
        store = store._replace(seconds=store.seconds * share_of_epoch)
        # A decoder's threads may use more CPU time than the fetch took, and yet hide no request.
        off_core = seconds - stretch * sum(note.own_cpu for note in self._usual)
        held_up = min(sum(note.in_requests for note in self._usual), store.seconds, off_core)
        return _shares(seconds, cpu, collecting, stretch, store, max(0.0, held_up))

    def split_waits(self, first: float, later: float) -> tuple[Seconds, Seconds]:
        """Split this pool's part of the first wait, and of the later ones, by what its workers did.

        `first` and `later` are the most that those parts can be.
        """
        at_start: Seconds = defaultdict(float)
        after_start: Seconds = defaultdict(float)
        workers_at = Counter({self._starting: len(self._fetches)})
        finished = 0
        receiving = 0
        last = 0.0
        first_batch = _Event(self._waits.first_batch_at)
        for event in sorted([first_batch, *self._events()], key=lambda event: event.at):
            if receiving:
                part = at_start if event.at <= first_batch.at else after_start
                share = self._waits.between(last, event.at) / len(self._fetches)
                for entry, workers in workers_at.items():
                    is_handing_over = entry is _IDLE and finished
                    part[Entry.HAND_OVER if is_handing_over else entry] += workers * share
            last = event.at
            if event.old and event.new:
                workers_at[event.old] -= 1
                workers_at[event.new] += 1
            finished = max(0, finished + event.finished)
            receiving += event.receiving
        self._extend(after_start, later)
        return _at_most(at_start, first), _at_most(after_start, later)

    def _extend(self, seconds: Seconds, later: float) -> None:
        """Take the batches of a long epoch that were not timed to be like those that were."""
        if self._observed_share == 1:
            return
        observed = self._waits.between(self._waits.first_batch_at, self._receipts[-1].ended)
        share_in_pool = min(1.0, sum(seconds.values()) / observed) if observed else 1.0
        for entry in (_WORKING, Entry.HAND_OVER, _IDLE):
            seconds[entry] /= self._observed_share
        seconds[_WORKING] += max(0.0, share_in_pool * later - sum(seconds.values()))

    def _events(self) -> Iterator[_Event]:
        for note in self._receipts:
            yield _Event(note.began, receiving=1)
            yield _Event(note.ended, finished=-1, receiving=-1)
        for notes in self._fetches.values():
            if not notes:  # There were fewer batches than workers.
                yield _Event(self.started_at, self._starting, _IDLE)
                continue
            first, *others = notes
            yield _Event(first.began, self._starting, Entry.FIRST_BATCH)
            # Only the time by which a first fetch outlasts a usual one is start-up.
            usual_part_began = max(first.began, first.ended - self.usual_seconds)
            yield _Event(usual_part_began, Entry.FIRST_BATCH, _WORKING)
            yield _Event(first.ended, _WORKING, _IDLE, finished=1)
            for fetch in others:
                yield _Event(fetch.began, _IDLE, _WORKING)
                yield _Event(fetch.ended, _WORKING, _IDLE, finished=1)


def _at_most(seconds: Seconds, most: float) -> Seconds:
    """Scale the entries down, if they add up to more than `most`."""
    total = sum(seconds.values())
    factor = max(0.0, most) / total if total > max(most, 0.0) else 1.0
    return defaultdict(float, {entry: time * factor for entry, time in seconds.items()})
