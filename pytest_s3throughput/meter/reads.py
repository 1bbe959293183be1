"""Keeps account of the objects that came from the store during a test, and those that did not."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable

from ..hooks import agent, tap
from ..hooks.channel import Slot
from ..profiler.inspector import inbox_of
from ..results.traffic import MOST_FAILURES, Failure, Ledger
from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES

_MOST_RECEIPTS = 100_000
"""Each is a note and a key in memory, which must not grow with a training run of any length."""
_OTHER_CLIENTS = ("awscrt.s3", "lance", "minio", "multistorageclient", "obstore", "pyarrow._s3fs")
"""These modules read S3 without botocore, so their requests to a real store are not seen."""


def has_other_clients() -> bool:
    """The plugin imports the connector itself, so only its use counts."""
    channel = agent.own_channel()
    has_used_connector = bool(channel and channel.slots[Slot.CONNECTOR])
    return has_used_connector or any(name in sys.modules for name in _OTHER_CLIENTS)


class ReadHistory:
    """`take_served` gives a local store's own account, which has the reads of every client.

    Without it, only the reads of botocore and aiobotocore are known.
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
        self._listeners = 0
        self._is_always_listening = False
        self.has_missed_the_start = False
        """Whether a dataset may have downloaded its objects before anyone listened."""

    def keep_apart(self, subject: object, rival: object) -> None:
        """What one loader of a comparison fetched does not explain the samples of the other."""
        self._rivals[subject] = rival
        self._rivals[rival] = subject

    def listen_between_epochs(self) -> None:
        """A loader may download its data when it is made. Call `close` afterwards."""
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
        """What the built-in loader fetched cannot be in the cache of a user's loader."""
        try:
            if is_built_in:
                self._take()
            else:
                self._collect(subject)
        finally:
            self._stop_listening()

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
        if self._listeners and (channel := agent.own_channel()):
            inbox_of(channel).deliver(channel)
            if not self.sees_every_client:
                is_full = sum(map(len, self._came.values())) > _MOST_RECEIPTS
                self.has_gaps |= is_full or channel.slots[Slot.RECEIPTS] <= 0
            self._ask_for_receipts()
        ledger = Ledger()
        keys_of_step = set()
        notes = self._notes[:]
        del self._notes[: len(notes)]  # Another thread may be adding to it.
        for note in notes:
            if isinstance(note, tap.Receipt):
                ledger.add(*note)
            elif isinstance(note, Failure):
                ledger.fail(note)
            elif isinstance(note, agent.OfStep) and isinstance(note.note, Failure):
                keys_of_step.add(note.note.key)
        if self._take_served:
            ledger.include(self._take_served().plain())
        for place in [place for place in ledger.failures if place[0] in keys_of_step]:
            del ledger.failures[place]
        return ledger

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
        if subject is None and not self._is_in_epoch:
            # These may be another revision's, with which this one takes turns at the simulator.
            new = [failure for failure in new if failure.key not in self._came[None]]
        self._failures[subject] = [*self._failures[subject], *new][-MOST_FAILURES:]
        self._came[subject if subject in self._rivals else None].update(ledger.spans)
        self.objects_in_last_epoch = len(ledger.spans.keys() | {failure.key for failure in new})

    @property
    def _is_in_epoch(self) -> bool:
        return self._listeners > self._is_always_listening


def _unresolved(ledger: Ledger) -> list[Failure]:
    """The server knows where a reply broke off, and the client knows which batch it was for."""
    of_clients = {failure.key: failure for failure in ledger.failures.values() if failure.pid}
    found = []
    for failure in ledger.failures.values():
        if not ledger.makes_up_for(failure):
            witness = failure if failure.pid else of_clients.get(failure.key, failure)
            found.append(failure._replace(pid=witness.pid, batch=witness.batch))
    return found
