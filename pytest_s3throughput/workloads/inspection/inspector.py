"""Gathers the notes of one epoch from every process of its loader."""

from __future__ import annotations

import itertools
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

from ...model.traffic import Traffic
from ...runtime import agent
from ...runtime.channel import Channel, Slot
from ...storage import tap
from ..profiling import sampler
from . import fetches

T = TypeVar("T")
_MOST_NOTES = 300_000
_numbers = itertools.count(1)


def new_agent(may_profile: bool) -> agent.Agent:
    agent.own_channel()
    return agent.Agent([tap.install, fetches.install], [sampler.stand_by] * may_profile)


@dataclass(frozen=True)
class Inspection:
    """Times are those of `time.monotonic`, which all processes share."""

    number: int = 0
    began: float = 0.0
    first_batch: float = math.inf
    notes: list[object] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    """Of botocore and aiobotocore alone."""
    served: list[tap.Sent] | None = None
    """The store's own log, if it has one that no other loop wrote to."""
    was_alone: bool = True
    workers: Collection[int] = ()
    """The PIDs of its workers, if it is a DataLoader."""

    def of(self, kind: type[T]) -> list[T]:
        """Those that may be this loader's. With workers, the loop's process reads for the step."""
        found = [note for note in self.notes if isinstance(note, kind)]
        own = self.workers
        return [note for note in found if not own or note.pid in own]  # type: ignore[attr-defined]

    @property
    def requests(self) -> list[tap.Sent]:
        if self.served is not None:
            return self.served
        is_known = self.was_alone or self.workers
        return sorted(self.of(tap.Sent), key=lambda sent: sent.start) if is_known else []


@dataclass
class _Inbox:
    """Notes go to every open epoch, and counts to the one that last asked for a batch."""

    open: list[Inspector] = field(default_factory=list)
    counted: list[int] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)


_inboxes: weakref.WeakKeyDictionary[Channel, _Inbox] = weakref.WeakKeyDictionary()
_COUNTS = (*tap.OPERATIONS, Slot.BYTES, Slot.NANOSECONDS)


class Inspector:
    """`take_log` empties the store's log, if it has one, and returns what it held."""

    def __init__(
        self, channel: Channel, take_log: Callable[[], list[tap.Sent] | None], profile: bool
    ) -> None:
        self._channel, self._take_log, self.profile = channel, take_log, profile
        self._inbox = inbox = _inboxes.setdefault(channel, _Inbox())
        self.number, self.first_batch = next(_numbers), math.inf
        self.notes: list[object] = []
        self.counts: Counter[Slot] = Counter()
        self.was_alone = not inbox.open
        if self.was_alone:
            take_log()
        with inbox.lock:
            self._deliver()
            for other in inbox.open:
                other.was_alone = False
            inbox.open.append(self)
            self.activate()
            channel.slots[Slot.EPOCH] = self.number
        if profile:
            sampler.begin(channel, self.number)
        self._began = time.monotonic()

    def activate(self) -> None:
        inbox, slots = self._inbox, self._channel.slots
        with inbox.lock:
            before, inbox.counted = inbox.counted, [slots[slot] for slot in _COUNTS]
            for payer in (one for one in inbox.open if one.number == slots[Slot.ACTIVE]):
                for slot, old, new in zip(_COUNTS, before, inbox.counted, strict=True):
                    payer.counts[slot] += new - old
            slots[Slot.ACTIVE] = self.number

    def _deliver(self) -> None:
        notes = self._channel.take()
        for one in self._inbox.open:
            one.notes += notes[: _MOST_NOTES - len(one.notes)]

    def notes_so_far(self) -> list[object]:
        with self._inbox.lock:
            self._deliver()
        return self.notes

    def close(self, workers: Collection[int]) -> Inspection:
        inbox = self._inbox
        if self.profile and not any(one.profile for one in inbox.open if one is not self):
            sampler.end(self._channel)
        with inbox.lock:
            self._deliver()
            others = [one for one in inbox.open if one is not self]
            (others or [self])[-1].activate()
            inbox.open = others
            if not others:
                self._channel.slots[Slot.EPOCH] = 0
        counts = self.counts
        requests = Counter({slot.name: counts[slot] for slot in tap.OPERATIONS if counts[slot]})
        size, seconds = max(counts[Slot.BYTES], 0), counts[Slot.NANOSECONDS] / 1e9
        return Inspection(
            *(self.number, self._began, self.first_batch, self.notes),
            traffic=Traffic(requests, size, seconds=seconds),
            served=self._take_log() if self.was_alone else None,
            was_alone=self.was_alone,
            workers=workers,
        )
