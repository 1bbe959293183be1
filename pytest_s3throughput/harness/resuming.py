"""`resume`: a whole epoch to compare with, then one in two parts for each round."""

from __future__ import annotations

import gc
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from ..model.errors import AuditError, SettingError
from ..model.labels import Task
from ..model.result import Result
from ..model.units import parse_count
from ..runtime import agent
from ..runtime.channel import Slot
from ..workloads.reading import resumption
from ..workloads.reading.contents import keys_of
from ..workloads.reading.loop import Loop
from ..workloads.reading.options import is_factory
from ..workloads.reading.resumption import Pass
from ..workloads.reading.round import Round
from ..workloads.record import EpochRecord
from .measurement import Measurement
from .session import MeterSession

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

    def _perform(self, measurement: Measurement, purpose: str, profiles: bool) -> EpochRecord:
        driver = self._session.driver
        if not self._whole:
            self._whole = self._read(driver.round(measurement, "whole epoch"), self._new_loader)
        whole, after = self._whole, self._after or self._whole.batches // 2
        if not 0 < after < whole.batches:
            raise SettingError(f"cannot stop after batch {after} of an epoch of {whole.batches}")
        first, state = self._first_part(driver.round(measurement, f"{purpose}, first part"), after)

        def resumed() -> Any:
            (loader := self._new_loader()).load_state_dict(pickle.loads(state))
            return loader

        one = driver.round(measurement, f"{purpose}, resumed", profiles=profiles)
        second = self._read(one, resumed, is_part=True)
        resumption.audit(after, *map(self._of_all_ranks, (whole, first, second)))
        record, sizes = one.epochs[0], self._gather(second.first_bytes)
        size = None if None in sizes else sum(sizes)
        found = [each for each in self._gather(resumption.replay(whole, first, second)) if each]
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
