"""Checks that a loader resumes in mid-epoch, and measures what that takes.

A whole epoch is read once, to compare with. Each round then reads an epoch in two parts.
"""

from __future__ import annotations

import gc
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..hooks import agent
from ..hooks.channel import Slot
from ..meter.contents import keys_of
from ..meter.measurement import Measurement
from ..meter.options import is_factory
from ..meter.recording import EpochRecord, Purpose, Turn
from ..meter.round import Loop, Round
from ..meter.session import MeterSession
from ..results.errors import AuditError, SettingError
from ..results.labels import Code, Task
from ..results.result import Finding, Result
from ..results.units import format_seconds, format_size, parse_count, plural

T = TypeVar("T")

_REPLAYED = 0.5
"""A loader that spends this share of the first part's time or bytes again is replaying it."""
_SHORTEST_REPLAY = 0.2
"""Seconds. Start-ups vary by this much on their own."""
_SPARE_BYTES = 1.1
"""Any loader reads an index and a broken-off object again."""
_STEP_SECONDS = 0.25
"""A pause before the state is taken, in which the loader reads ahead as it would during a step."""
_LOST_BATCHES = 1
"""Batches that are read and dropped after the state was taken, as they would be in a crash.

A loader that keeps its place only in memory then loses them, and fails the audit.
"""
_REFUSED_OPTIONS = ("batches", "seconds", "epochs", "resampled")


@dataclass
class Pass:
    """What an epoch, or a part of one, delivered. Its bytes are None where nothing counts them."""

    keys: Counter[Hashable] = field(default_factory=Counter)
    batches: int = 0
    seconds_to_first_batch: float = 0.0
    bytes_to_first_batch: int | None = None
    seconds: float = 0.0
    bytes_fetched: int | None = None
    state: bytes | None = None
    """The loader's state at the stop, pickled as for another process."""


def audit(
    after: int, whole: Counter[Hashable], first: Counter[Hashable], second: Counter[Hashable]
) -> None:
    """Raise unless the two parts make a whole epoch.

    It compares counts of keys, since a loader that drops or pads may choose others each time.
    """
    both = first + second
    lost = len(whole) - len(both)
    extra = _repeats(both) - _repeats(whole)
    problems = ""
    if extra > 0:
        again = [key for key, times in both.items() if times > max(1, whole[key])]
        problems += f"; {plural(extra, 'sample')} came again{_such_as(again)}"
    if lost > 0:
        missing = [key for key in whole if key not in both]
        problems += f"; {plural(lost, 'sample')} never came{_such_as(missing)}"
    if not problems and both.total() == whole.total():
        return
    if second.total() == whole.total():
        cause = " It began the epoch anew, so its state does not hold its place."
    elif extra > 0 and lost > 0:
        cause = " It has another order, so its state lacks the seed or the shuffle buffer."
    elif lost > 0:
        cause = " Its state counts samples that it had only read ahead, or is kept only in memory."
    else:
        cause = ""
    raise AuditError(
        f"resuming after batch {after:,} does not give each sample once: {first.total():,} before "
        f"and {second.total():,} after, of {whole.total():,}{problems}.{cause}"
    )


def _repeats(keys: Counter[Hashable]) -> int:
    return keys.total() - len(keys)


def _such_as(keys: list[Hashable]) -> str:
    return f", such as {keys[0]!r}" if keys else ""


def replay(whole: Pass, first: Pass, second: Pass) -> Finding | None:
    """Return a finding if the resumed loader goes through its data again to find its place.

    It is compared with a loader that starts anew, since workers read ahead before any first batch.
    """
    done = first.keys.total() / whole.keys.total()
    delay = second.seconds_to_first_batch - first.seconds_to_first_batch
    first_part_seconds = first.seconds - first.seconds_to_first_batch
    is_replay = delay > max(_SHORTEST_REPLAY, _REPLAYED * first_part_seconds)
    resumed = f"after {format_seconds(second.seconds_to_first_batch)}"
    fresh = f"after {format_seconds(first.seconds_to_first_batch)}"
    if whole.bytes_fetched and second.bytes_fetched is not None:
        resumed_bytes = second.bytes_to_first_batch or 0
        fresh_bytes = first.bytes_to_first_batch or 0
        replayed_bytes = _REPLAYED * done * whole.bytes_fetched
        # However far it reads ahead, the rest of an epoch takes only the rest of its bytes.
        remaining_bytes = (1 - done) * whole.bytes_fetched
        reads_too_much = second.bytes_fetched > _SPARE_BYTES * (remaining_bytes + replayed_bytes)
        if reads_too_much and resumed_bytes > fresh_bytes + replayed_bytes / 2:
            is_replay = True
        resumed += f" and {format_size(resumed_bytes)}"
        fresh += f" and {format_size(fresh_bytes)}"
    if not is_replay:
        return None
    return Finding.of(
        Code.RESUME_REPLAYS,
        f"resumed at {done:.0%} of the epoch, the first batch came {resumed}, and at the epoch's "
        f"start {fresh}, so the loader goes through its data again to find its place",
        "keep the shard and the offset in the dataset's own state_dict(), or use smaller shards",
    )


def _pickled_state(loader: Any) -> bytes:
    state = loader.state_dict()
    try:
        return pickle.dumps(state)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingError(f"the loader's state_dict() cannot be stored: {error}") from None


class Resumer:
    """Runs the rounds of one call of `throughput_meter.resume`."""

    def __init__(
        self,
        session: MeterSession,
        make_loader: Callable[[], Any],
        after: int | None,
        given: Mapping[str, object],
    ) -> None:
        if not is_factory(make_loader):
            raise SettingError("resume() makes new loaders; pass the function that makes one")
        if given.get("key") is None:
            raise SettingError("resume() needs key=, the field that tells the samples apart")
        if misplaced := [name for name in _REFUSED_OPTIONS if given.get(name)]:
            raise SettingError(f"resume() audits one whole epoch, so it takes no {misplaced[0]}=")
        self._session = session
        self._make = make_loader
        self._given = given
        self._options = replace(session.options(given, [], None), epochs=1)
        self._after = None if after is None else parse_count(after)
        self._whole: Pass | None = None

    def measure(self) -> Result:
        return self._session.measure(Task.RESUME, self._given, self._session.sources, self._perform)

    def _new_loader(self) -> Any:
        loader = self._make()
        if not all(hasattr(loader, name) for name in ("state_dict", "load_state_dict")):
            raise SettingError(
                f"a {type(loader).__name__} cannot resume, since it lacks state_dict() or "
                "load_state_dict(); torchdata's StatefulDataLoader has both"
            )
        return loader

    def _perform(self, measurement: Measurement, turn: Turn) -> EpochRecord:
        if not self._whole:
            self._whole = self._read(measurement.new_round(turn, part="whole epoch"))
        whole = self._whole
        after = self._after or whole.batches // 2
        if not 0 < after < whole.batches:
            raise SettingError(f"cannot stop after batch {after} of an epoch of {whole.batches}")
        first = self._read(measurement.new_round(turn, part="first part"), stop=after)
        if not first.state:
            raise AuditError(f"a second loader ended after {first.batches} batches, before {after}")
        profiles = turn.purpose is Purpose.PROFILE
        round = measurement.new_round(turn, profiles=profiles, part="resumed")
        second = self._read(round, state=first.state)
        audit(after, *map(self._keys_of_all_ranks, (whole, first, second)))
        record = round.epochs[0]
        sizes = self._gather(second.bytes_to_first_batch)
        size = None if None in sizes else sum(filter(None, sizes))
        found = [finding for finding in self._gather(replay(whole, first, second)) if finding]
        return replace(
            record,
            figures=replace(record.figures, bytes_to_first_batch=size),
            whole=replace(record.whole, bytes_to_first_batch=size),
            findings=(*found[:1], *record.findings),
        )

    def _read(self, round: Round, stop: int | None = None, state: bytes | None = None) -> Pass:
        """Read with a new loader: a whole epoch, up to batch `stop`, or from a `state` on."""
        options = self._options
        clock = self._session.context.monitor.clock
        is_part = bool(stop or state)
        if is_part:  # It is spared the audit and the findings that need a whole epoch.
            batches = stop + _LOST_BATCHES if stop else None
            options = replace(options, resampled=True, ordered=True, batches=batches)
        gc.collect()  # This ends the last loader's workers, whose reads would count.
        seen = Pass()
        before = self._fetched()
        began = clock()
        to_stop = []  # It holds the loader only until the stop, so that its workers can end.

        def make() -> Any:
            loader = self._new_loader()
            if state:
                loader.load_state_dict(pickle.loads(state))
            if stop:
                to_stop.append(loader)
            return loader

        def step(batch: object) -> None:
            if seen.batches == stop:
                return
            seen.seconds = clock() - began
            if not seen.batches:
                seen.seconds_to_first_batch = seen.seconds
                seen.bytes_to_first_batch = self._fetched() - before
            seen.keys.update(keys_of(batch, options.key))
            seen.batches += 1
            if seen.batches == stop:
                time.sleep(_STEP_SECONDS)
                seen.state = _pickled_state(to_stop.pop())

        try:
            Loop(round, make, replace(options, step=step), alone=True).drive()
        except AuditError:
            if seen.batches or not is_part:  # Our own audit describes an empty part.
                raise
        seen.bytes_fetched = self._fetched() - before or None
        return seen if seen.bytes_fetched else replace(seen, bytes_to_first_batch=None)

    def _fetched(self) -> int:
        """Return the bytes fetched so far, by a local store's count or else by botocore's."""
        if traffic := self._session.context.monitor.count_traffic():
            return traffic.bytes_fetched
        channel = agent.own_channel()
        return channel.slots[Slot.BYTES] if channel else 0

    def _gather(self, value: T) -> list[T]:
        ranks = self._session.context.monitor.ranks
        return ranks.gather(value) if ranks else [value]

    def _keys_of_all_ranks(self, seen: Pass) -> Counter[Hashable]:
        return sum(self._gather(seen.keys), Counter())
