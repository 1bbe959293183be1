"""Gathers the notes of one epoch from every process of its loader."""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..hooks import agent, fetches, hand_over, shuffles, tap
from ..hooks.channel import Channel, Slot
from ..hooks.sources import SourceFiles
from ..results.traffic import Failure, Traffic
from ..runtime.roles import Role
from . import sampler
from .hotspots import Profile, charged, tally
from .sampler import Row, Tick

FRAME_ROLE = Role.MEASURES

T = TypeVar("T")
_MOST_NOTES = 300_000
"""This bounds the memory of an epoch of any length. No finding needs more."""
_numbers = itertools.count(1)


def new_agent(may_profile: bool) -> agent.Agent:
    agent.own_channel()
    in_workers = [sampler.stand_by] if may_profile else []
    everywhere = [tap.install, fetches.install, hand_over.install, shuffles.install]
    return agent.Agent(everywhere, in_workers)


@dataclass(frozen=True)
class Inspection:
    """The notes of one epoch. Times are those of `time.monotonic`, which all processes share."""

    number: int = 0
    began: float = 0.0
    first_batch: float = math.inf
    notes: list[object] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    """Only the requests of botocore and aiobotocore are counted here."""
    served: list[tap.Sent] | None = None
    """The store's own log, if it has one that no other loop wrote to."""
    was_alone: bool = True
    workers: Collection[int] = ()
    """The PIDs of its workers, if it is a DataLoader."""
    of_step: list[object] = field(default_factory=list)
    """Notes that are known to be none of this loader's."""
    earlier_threads: Collection[int | None] = ()
    """The native IDs of the threads that the loop's process had before the epoch."""

    def of(self, kind: type[T]) -> list[T]:
        """Return the notes of this kind that may be this loader's."""
        return [note for note in self.notes if isinstance(note, kind) and self._may_own(note)]

    def _may_own(self, note: Any) -> bool:
        if not self.workers or note.pid in self.workers:
            return True
        # With workers, the loop's process reads for the step, once it has made the loader.
        is_early = isinstance(note, tap.Sent) and note.start < self.first_batch
        return is_early and self.was_alone and note.pid == os.getpid()

    @functools.cached_property
    def restarts(self) -> dict[int, float]:
        """When each persistent worker began this pass. Until then it fetched for an earlier one."""
        restarts = self.of(fetches.Restarted)
        return {restart.pid: restart.at for restart in restarts if restart.at < self.first_batch}

    @property
    def has_others_bytes(self) -> bool:
        """Whether the figures count more than what this pass fetched."""
        has_leftovers = len(self.requests) < len(self._logged)
        return has_leftovers or any(sent.size for sent in self._others_requests)

    @functools.cached_property
    def _others_requests(self) -> list[tap.Sent]:
        sent = [note for note in self.notes if isinstance(note, tap.Sent)]
        found = [note for note in sent if not self._may_own(note)]
        return found + [note for note in self.of_step if isinstance(note, tap.Sent)]

    @functools.cached_property
    def requests(self) -> list[tap.Sent]:
        since = max(self.restarts.values(), default=-math.inf)
        # Frameworks leave a loop open until they have begun the next, on the same workers.
        later = [note.at for note in self.of(fetches.Restarted) if note.at >= self.first_batch]
        until = min(later) if later and self.workers else math.inf
        return [sent for sent in self._logged if since <= sent.start < until]

    @functools.cached_property
    def _logged(self) -> list[tap.Sent]:
        if self.served is not None:
            others = defaultdict(list)
            for sent in self._others_requests:
                others[sent.key].append(sent)
            return [
                served
                for served in self.served
                if not any(sent.start <= served.start <= sent.end for sent in others[served.key])
            ]
        is_known = self.was_alone or self.workers
        return sorted(self.of(tap.Sent), key=lambda sent: sent.start) if is_known else []


@dataclass
class _Inbox:
    """Hands notes to every open epoch, and counts to the one that last asked for a batch."""

    open: list[Inspector] = field(default_factory=list)
    counted: list[int] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)
    subscribers: list[list[object]] = field(default_factory=list)
    """These lists get the notes of which reads succeeded, and the open epochs get the rest."""

    def subscribe(self, channel: Channel, notes: list[object]) -> None:
        with self.lock:
            self.deliver(channel)
            self.subscribers.append(notes)

    def unsubscribe(self, notes: list[object]) -> None:
        with self.lock:
            self.subscribers = [other for other in self.subscribers if other is not notes]

    def deliver(self, channel: Channel) -> None:
        with self.lock:
            of_reads: list[object] = []
            others: list[object] = []
            for note in channel.take():
                content = note.note if isinstance(note, agent.OfStep) else note
                if isinstance(content, (tap.Receipt, tap.Found, Failure)):
                    of_reads.append(note)
                else:
                    others.append(note)
            for notes in self.subscribers:
                notes += of_reads
            without_stacks = [note for note in others if not isinstance(note, sampler.Tick)]
            for inspector in self.open:
                wanted = others if inspector.profile else without_stacks
                inspector.notes += wanted[: _MOST_NOTES - len(inspector.notes)]


_inboxes: weakref.WeakKeyDictionary[Channel, _Inbox] = weakref.WeakKeyDictionary()
_COUNTS = (*tap.OPERATIONS, Slot.BYTES, Slot.NANOSECONDS)


def inbox_of(channel: Channel) -> _Inbox:
    return _inboxes.setdefault(channel, _Inbox())


class Inspector:
    """Listens for the length of one epoch.

    `take_log` empties the store's log, if it has one, and returns what it held.
    """

    def __init__(
        self, channel: Channel, take_log: Callable[[], list[tap.Sent] | None], profile: bool
    ) -> None:
        self._channel = channel
        self._take_log = take_log
        self.profile = profile
        self._inbox = inbox = inbox_of(channel)
        self.number = next(_numbers)
        self.first_batch = math.inf
        self.notes: list[object] = []
        self.counts: Counter[Slot] = Counter()
        self.was_alone = not inbox.open
        self._earlier_threads = [thread.native_id for thread in threading.enumerate()]
        agent.runs_a_loop()
        if self.was_alone:
            take_log()
        with inbox.lock:
            inbox.deliver(channel)
            for other in inbox.open:
                other.was_alone = False
            inbox.open.append(self)
            self.activate()
            channel.slots[Slot.EPOCH] = self.number
        if profile:
            sampler.begin(channel, self.number)
        self._began = time.monotonic()

    def activate(self) -> None:
        """Count the requests from now on as this epoch's. It is called for each batch."""
        if self._channel.slots[Slot.ACTIVE] != self.number:
            self._take_over_counting()

    def _take_over_counting(self) -> None:
        """Credit the counts since the last change to the epoch that was active."""
        inbox = self._inbox
        slots = self._channel.slots
        with inbox.lock:
            before = inbox.counted
            inbox.counted = [slots[slot] for slot in _COUNTS]
            for inspector in inbox.open:
                if inspector.number == slots[Slot.ACTIVE]:
                    for slot, old, new in zip(_COUNTS, before, inbox.counted, strict=True):
                        inspector.counts[slot] += new - old
            slots[Slot.ACTIVE] = self.number

    def notes_so_far(self) -> list[object]:
        self._inbox.deliver(self._channel)
        return self.notes

    def stop_profiling(self) -> None:
        others = [other for other in self._inbox.open if other is not self]
        if self.profile and not any(other.profile for other in others):
            sampler.end(self._channel)
        self._inbox.deliver(self._channel)
        self.profile = False

    def close(self, workers: Collection[int]) -> Inspection:
        inbox = self._inbox
        self.stop_profiling()
        with inbox.lock:
            self._take_over_counting()
            inbox.open = [other for other in inbox.open if other is not self]
            if inbox.open:
                inbox.open[-1].activate()
            else:
                self._channel.slots[Slot.EPOCH] = 0
        counts = self.counts
        requests = Counter({slot.name: counts[slot] for slot in tap.OPERATIONS if counts[slot]})
        size = max(counts[Slot.BYTES], 0)
        seconds = counts[Slot.NANOSECONDS] / 1e9
        notes, of_step = _told_apart(self.notes, workers)
        return Inspection(
            number=self.number,
            began=self._began,
            first_batch=self.first_batch,
            notes=notes,
            traffic=Traffic(requests, size, seconds=seconds),
            served=self._take_log() if self.was_alone else None,
            was_alone=self.was_alone,
            workers=workers,
            of_step=of_step,
            earlier_threads=self._earlier_threads,
        )


def _told_apart(notes: list[object], workers: Collection[int]) -> tuple[list[object], list[object]]:
    """Return the loader's notes and the step's."""
    own: list[object] = []
    of_step: list[object] = []
    for note in notes:
        if not isinstance(note, agent.OfStep):
            own.append(note)
        elif getattr(note.note, "pid", None) in workers:  # A step started what is now measured.
            own.append(note.note)
        else:
            of_step.append(note.note)
    return own, of_step


def profile_of(
    seen: Inspection,
    files: SourceFiles,
    batches: int,
    samples: float,
    since: float = 0.0,
    until: float = math.inf,
    buffered: float = 0.0,
) -> Profile:
    """Return one epoch's part of the stacks that were sampled between those times.

    `samples` were made in that time, whether they were delivered or not. The code before a
    shuffle buffer has also read the `buffered` ones.
    """

    def is_own(tick: Tick, row: Row) -> bool:
        if tick.at < since:
            return False
        if seen.workers and tick.pid in seen.workers:
            return True
        is_ours = not seen.workers or (tick.pid == os.getpid() and row.is_main)
        return is_ours and tick.active == seen.number

    ticks = [note for note in seen.notes if isinstance(note, Tick) and note.at <= until]
    earlier = [(os.getpid(), thread) for thread in seen.earlier_threads]
    found = tally(ticks, is_own, earlier, batches, files)
    is_async = any(getattr(note, "is_async", False) for note in seen.notes)
    if buffered:
        for sample in found.seconds:
            if any(shuffles.is_shuffle(frame.module, frame.function) for frame in sample.frames):
                found.seconds[sample] *= samples / (samples + buffered)
    seconds = charged(found.seconds.items(), files, is_async)
    return Profile(seconds, max(samples, 1), found.core_wait)
