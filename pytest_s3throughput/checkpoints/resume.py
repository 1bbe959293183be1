"""`resume`: a whole epoch to compare with, then one in two parts for each round."""

from __future__ import annotations

import gc
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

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

# Whether two parts of an epoch make a whole one, and what it took to begin the second.

_REPLAYED = 0.5
"""Of what the first part took."""
_SHORTEST_REPLAY = 0.2


@dataclass
class Pass:
    """Its bytes are None where nothing counts them."""

    keys: Counter[Hashable] = field(default_factory=Counter)
    batches: int = 0
    first_seconds: float = 0.0
    first_bytes: int | None = None
    """Both until the first batch."""
    seconds: float = 0.0
    bytes: int | None = None


def audit(
    after: int, whole: Counter[Hashable], first: Counter[Hashable], second: Counter[Hashable]
) -> None:
    """By numbers, since a loader that drops or pads may choose other samples each time."""
    both, problems = first + second, []
    lost, extra = len(whole) - len(both), both.total() - len(both) - (whole.total() - len(whole))
    if extra > 0:
        again = [key for key, times in both.items() if times > max(1, whole[key])]
        problems.append(f"{plural(extra, 'sample')} came again{_such_as(again)}")
    if lost > 0:
        missing = [key for key in whole if key not in both]
        problems.append(f"{plural(lost, 'sample')} never came{_such_as(missing)}")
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
        f"and {second.total():,} after, of {whole.total():,}"
        f"{''.join(f'; {text}' for text in problems)}.{cause}"
    )


def _such_as(keys: list[Hashable]) -> str:
    return f", such as {keys[0]!r}" if keys else ""


def replay(whole: Pass, first: Pass, second: Pass) -> Finding | None:
    """Against a loader that starts anew, since workers read ahead before any first batch."""
    done = first.keys.total() / whole.keys.total()
    late = second.first_seconds - first.first_seconds
    is_late = late > max(_SHORTEST_REPLAY, _REPLAYED * (first.seconds - first.first_seconds))
    costs = [f"after {format_seconds(one.first_seconds)}" for one in (second, first)]
    if whole.bytes and second.bytes is not None:
        # However far it reads ahead, the rest of an epoch takes only the rest of its bytes.
        is_late |= second.bytes > (1 - (1 - _REPLAYED) * done) * whole.bytes * 1.1 and (
            (second.first_bytes or 0)
            > (first.first_bytes or 0) + _REPLAYED * done * whole.bytes / 2
        )
        sizes = (format_size(one.first_bytes or 0) for one in (second, first))
        costs = [f"{cost} and {size}" for cost, size in zip(costs, sizes, strict=True)]
    if not is_late:
        return None
    return Finding.of(
        Code.RESUME_REPLAYS,
        f"resumed at {done:.0%} of the epoch, the first batch came {costs[0]}, and at the epoch's "
        f"start {costs[1]}, so the loader goes through its data again to find its place",
        "keep the shard and the offset in the dataset's own state_dict(), or use smaller shards",
    )


_STEP = 0.25
"""Before the state is taken, so that the loader reads ahead as it would during a step."""
_LOST = 1
"""Batches between the state and the stop, so that a place which only memory holds is wrong."""
_OF_OTHER_CALLS = ("batches", "seconds", "epochs", "resampled")


class Resumer:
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
        if misplaced := [name for name in _OF_OTHER_CALLS if given.get(name)]:
            raise SettingError(f"resume() audits one whole epoch, so it takes no {misplaced[0]}=")
        self._session, self._make, self._given = session, make_loader, given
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
            self._whole = self._read(
                measurement.new_round(turn, part="whole epoch"), self._new_loader
            )
        whole, after = self._whole, self._after or self._whole.batches // 2
        if not 0 < after < whole.batches:
            raise SettingError(f"cannot stop after batch {after} of an epoch of {whole.batches}")
        first, state = self._first_part(measurement.new_round(turn, part="first part"), after)

        def resumed() -> Any:
            (loader := self._new_loader()).load_state_dict(pickle.loads(state))
            return loader

        one = measurement.new_round(turn, profiles=turn.purpose is Purpose.PROFILE, part="resumed")
        second = self._read(one, resumed, is_part=True)
        audit(after, *map(self._of_all_ranks, (whole, first, second)))
        record, sizes = one.epochs[0], self._gather(second.first_bytes)
        size = None if None in sizes else sum(sizes)
        found = [each for each in self._gather(replay(whole, first, second)) if each]
        return replace(
            record,
            figures=replace(record.figures, bytes_to_first_batch=size),
            whole=replace(record.whole, bytes_to_first_batch=size),
            findings=(*found[:1], *record.findings),
        )

    def _first_part(self, one: Round, after: int) -> tuple[Pass, bytes]:
        """The state goes through bytes, as it would on its way to another process."""
        loaders, states = [], []

        def make() -> Any:
            loaders.append(self._new_loader())
            return loaders[0]

        def stop() -> None:
            time.sleep(_STEP)
            state = loaders.pop().state_dict()
            try:
                states.append(pickle.dumps(state))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise SettingError(f"the loader's state_dict() cannot be stored: {error}") from None

        first = self._read(one, make, True, after, stop)
        if not states:
            raise AuditError(f"a second loader ended after {first.batches} batches, before {after}")
        return first, states[0]

    def _read(
        self,
        one: Round,
        make: Callable[[], Any],
        is_part: bool = False,
        last: int | None = None,
        at_last: Callable[[], None] = lambda: None,
    ) -> Pass:
        """A part is spared the usual audit, and the findings that need a whole epoch."""
        options, clock = self._options, self._session.context.monitor.clock
        if is_part:
            options = replace(options, resampled=True, ordered=True, batches=last and last + _LOST)
        gc.collect()  # ends the last loader's workers, whose reads would count
        seen, before, began = Pass(), self._fetched(), clock()

        def step(batch: object) -> None:
            if seen.batches == last:
                return
            seen.seconds = clock() - began
            if not seen.batches:
                seen.first_seconds, seen.first_bytes = seen.seconds, self._fetched() - before
            seen.keys.update(keys_of(batch, options.key))
            seen.batches += 1
            if seen.batches == last:
                at_last()

        try:
            Loop(one, make, replace(options, step=step), alone=True).drive()
        except AuditError:
            if seen.batches or not is_part:  # an empty part is for the audit to describe
                raise
        seen.bytes = self._fetched() - before or None
        return seen if seen.bytes else replace(seen, first_bytes=None)

    def _fetched(self) -> int:
        """By a local store's count, or else by botocore's."""
        if traffic := self._session.context.monitor.count_traffic():
            return traffic.bytes_fetched
        return channel.slots[Slot.BYTES] if (channel := agent.own_channel()) else 0

    def _gather(self, value: Any) -> list[Any]:
        ranks = self._session.context.monitor.ranks
        return ranks.gather(value) if ranks else [value]

    def _of_all_ranks(self, seen: Pass) -> Counter[Hashable]:
        return sum(self._gather(seen.keys), Counter())
