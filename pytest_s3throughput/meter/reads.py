"""Keeps account of the objects that came from the store during a test, and those that did not."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..hooks import agent, tap
from ..hooks.channel import Slot
from ..profiler.inspector import inbox_of
from ..results.traffic import ABSENT, MOST_FAILURES, Failure, Ledger
from ..runtime import POLL_SECONDS
from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES

_MOST_RECEIPTS = 100_000
"""This bounds the keys that are kept in memory, however long a training run is."""
_LONGEST_BACKOFF = 20.0
"""The AWS SDKs pause for at most this many seconds before a retry."""
_OTHER_CLIENTS = ("awscrt.s3", "lance", "minio", "multistorageclient", "obstore", "pyarrow._s3fs")
"""These modules read S3 without botocore, so their requests to a real store are not seen."""


@dataclass(frozen=True)
class Reads:
    """Which objects came and which were lost, in one epoch and in the test before it."""

    came: set[str] = field(default_factory=set)
    """The keys of the objects that came, in whole or in part."""
    lost: dict[str, Failure] = field(default_factory=dict)
    """By key, a failed read that nothing made up for."""
    lost_now: set[str] = field(default_factory=set)
    """The keys that this loader lost in this epoch."""
    lost_in_batches: set[str] = field(default_factory=set)
    """The keys that were lost for a batch that was still delivered in full."""
    lost_untraced: set[str] = field(default_factory=set)
    """The keys that were lost for good, for a batch that is not known."""
    sees_every_client: bool = False
    has_other_clients: bool = False
    """Whether a client other than botocore may be in use."""
    is_all: bool = False
    """Whether `came` is all that the loader can have. A cache that was warm may hold more."""

    @property
    def are_unseen(self) -> bool:
        return self.is_all and not (self.sees_every_client or self.came)

    def __add__(self, other: Reads) -> Reads:
        return Reads(
            came=self.came | other.came,
            lost=self.lost | other.lost,
            lost_now=self.lost_now | other.lost_now,
            lost_in_batches=self.lost_in_batches | other.lost_in_batches,
            lost_untraced=self.lost_untraced | other.lost_untraced,
            sees_every_client=self.sees_every_client and other.sees_every_client,
            has_other_clients=self.has_other_clients or other.has_other_clients,
            is_all=self.is_all and other.is_all,
        )


def has_other_clients() -> bool:
    """Return whether a client other than botocore may be in use."""
    channel = agent.own_channel()
    # The plugin imports the connector itself, so only its use counts.
    has_used_connector = bool(channel and channel.slots[Slot.CONNECTOR])
    return has_used_connector or any(name in sys.modules for name in _OTHER_CLIENTS)


class ReadHistory:
    """The reads of one test, by the loader that made them.

    `take_served` gives a local store's own account, which has the reads of every client. Without
    it, only the reads of botocore and aiobotocore are known.
    """

    def __init__(self, take_served: Callable[[], Ledger] | None = None) -> None:
        self._take_served = take_served
        self.sees_every_client = take_served is not None
        self.has_gaps = False
        """Whether more objects came than could be noted."""
        self.objects_in_last_epoch = 0
        self._came: defaultdict[object, set[str]] = defaultdict(set)
        self._failures: defaultdict[object, list[Failure]] = defaultdict(list)
        self._rivals: dict[object, object] = {}
        self._notes: list[object] = []
        self._ledger = Ledger()
        """The reads that have not been credited to anyone yet."""
        self._keys_of_step: set[str] = set()
        self._listeners = 0
        self._is_always_listening = False
        self.has_missed_the_start = False
        """Whether a dataset may have downloaded its objects before anyone listened."""

    def keep_apart(self, subject: object, rival: object) -> None:
        """Keep the reads of two compared loaders apart, so that neither vouches for the other."""
        self._rivals[subject] = rival
        self._rivals[rival] = subject

    def listen_between_epochs(self) -> None:
        """Note reads until `close`, since a loader may download its data when it is made."""
        if channel := agent.own_channel():
            tap.install()
            self._listen()
            channel.slots[Slot.CONNECTOR] = 0
            channel.slots[Slot.LISTENERS] += 1
            self._is_always_listening = True

    def close(self) -> None:
        if self._is_always_listening and (channel := agent.own_channel()):
            self._is_always_listening = False
            channel.slots[Slot.LISTENERS] -= 1
            self._stop_listening()

    def begin_epoch(self) -> None:
        self._collect(None)
        self._listen()

    def end_epoch(self, subject: object, is_built_in: bool) -> None:
        try:
            if is_built_in:  # Its reads are dropped, since they fill no cache of the user's.
                self._take()
            else:
                self._collect(subject)
        finally:
            self._stop_listening()

    def open_failures(self) -> list[Failure]:
        """Return the failures in the open epoch or between epochs that a retry may mend."""
        self._update_ledger()
        return [
            failure
            for failure in [*self._failures[None], *_unresolved(self._ledger)]
            if failure.status not in ABSENT and not self._ledger.makes_up_for(failure)
        ]

    def has_come_in_part(self, key: str) -> bool:
        return key in self._ledger.spans or any(key in keys for keys in self._came.values())

    def wait_for_retries(self, keys: set[str]) -> set[str]:
        """Give the loader time to read these objects after all, and return those it did not."""
        deadline = time.monotonic() + _LONGEST_BACKOFF
        while keys and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            keys = keys & {failure.key for failure in self.open_failures()}
        return keys

    def came_to(self, subject: object) -> set[str]:
        """Return the keys of the objects that this loader may have, in whole or in part."""
        if not self._rivals:
            return self._came[None]  # A copy for each epoch would look like a leak.
        rival = self._rivals.get(subject, self)
        return set().union(*(keys for owner, keys in self._came.items() if owner is not rival))

    def failures_of(self, subject: object) -> list[Failure]:
        """Return the failures of its epochs, and between epochs, that no read has made up for."""
        return [*self._failures[None], *self._failures[subject]]

    def _listen(self) -> None:
        self._listeners += 1
        if self._listeners == 1 and (channel := agent.own_channel()):
            inbox_of(channel).subscribe(channel, self._notes)
            self._ask_for_receipts()

    def _stop_listening(self) -> None:
        self._listeners -= 1
        if not self._listeners and (channel := agent.own_channel()):
            inbox_of(channel).unsubscribe(self._notes)

    def _ask_for_receipts(self) -> None:
        if channel := agent.own_channel():
            are_needed = not (self.sees_every_client or self.has_gaps)
            channel.slots[Slot.RECEIPTS] = _MOST_RECEIPTS if are_needed else 0

    def _take(self) -> Ledger:
        """Return the reads since the last call."""
        self._update_ledger()
        ledger = self._ledger
        self._ledger = Ledger()
        self._keys_of_step.clear()
        return ledger

    def _update_ledger(self) -> None:
        """Add the latest reads, without the failures of the loop's own step."""
        if self._listeners and (channel := agent.own_channel()):
            inbox_of(channel).deliver(channel)
            if not self.sees_every_client:
                is_full = sum(map(len, self._came.values())) > _MOST_RECEIPTS
                self.has_gaps |= is_full or channel.slots[Slot.RECEIPTS] <= 0
            self._ask_for_receipts()
        ledger = self._ledger
        notes = self._notes[:]
        del self._notes[: len(notes)]  # Another thread may be adding to it.
        for note in notes:
            if isinstance(note, tap.Receipt):
                ledger.add(*note)
            elif isinstance(note, tap.Found):
                ledger.add_head(*note)
            elif isinstance(note, Failure):
                ledger.fail(note)
            elif isinstance(note, agent.OfStep) and isinstance(note.note, Failure):
                self._keys_of_step.add(note.note.key)
        if self._take_served:
            ledger.include(self._take_served().plain())
        for place in [place for place in ledger.failures if place[0] in self._keys_of_step]:
            del ledger.failures[place]

    def _collect(self, subject: object) -> None:
        """Credit the reads since the last call to `subject`, which is None between epochs."""
        ledger = self._take()
        for owner, failures in self._failures.items():
            self._failures[owner] = [
                failure
                for failure in failures
                if not ledger.makes_up_for(failure)
                and (failure.key, failure.position) not in ledger.failures
            ]
        new = _unresolved(ledger)
        is_in_epoch = self._listeners > int(self._is_always_listening)
        if subject is None and not is_in_epoch:
            # These may be another revision's, with which this one takes turns at the simulator.
            new = [failure for failure in new if failure.key not in self._came[None]]
        self._failures[subject] = [*self._failures[subject], *new][-MOST_FAILURES:]
        self._came[subject if subject in self._rivals else None].update(ledger.spans)
        self.objects_in_last_epoch = len(ledger.spans.keys() | {failure.key for failure in new})


def _unresolved(ledger: Ledger) -> list[Failure]:
    """Return the failures that no read made up for, each with its process and batch."""
    # The server knows where a reply broke off, and the client knows which batch it was for.
    of_clients = {failure.key: failure for failure in ledger.failures.values() if failure.pid}
    found = []
    for failure in ledger.failures.values():
        if not ledger.makes_up_for(failure):
            witness = failure if failure.pid else of_clients.get(failure.key, failure)
            found.append(failure._replace(pid=witness.pid, batch=witness.batch))
    return found
