"""Gives each test its gate, and its share of the budget."""

from __future__ import annotations

import functools
from collections.abc import Callable

import pytest

from ..harness.gating import Gate
from ..harness.resources import SessionResources
from ..meter.monitor import Monitor
from .session import CASE, Session


def _has_meter(item: pytest.Item) -> bool:
    return "throughput_meter" in getattr(item, "fixturenames", ())


class Comparisons:
    def __init__(self, session: Session) -> None:
        self._against, self._base_side = session.against, session.base_side
        self._budget = session.budget
        self._to_come: set[pytest.Item] = set()

    def expect(self, selected: list[pytest.Item]) -> None:
        self._to_come = set(filter(_has_meter, selected))

    def pids(self) -> list[int]:
        return self._against.pids() if self._against else []

    def before_setup(self, item: pytest.Item, resources: SessionResources) -> None:
        if self._base_side:
            self._base_side.use(resources)
        if self._against and _has_meter(item):
            self._against.get_ready(resources.ranks)

    def gate(self, item: pytest.Item, resources: SessionResources) -> Callable[[Monitor], Gate]:
        self._to_come.discard(item)
        if self._budget:
            self._budget.begin_test(len(self._to_come))
            item.addfinalizer(self._budget.end_test)
        if self._base_side:
            return self._base_side.gate
        if self._against:
            self._against.get_ready(resources.ranks)  # the test may have asked for its meter late
            return functools.partial(self._against.gate, item, lambda: item.stash[CASE], resources)
        return functools.partial(Gate, budget=self._budget)

    def arguments_for_ranks(self) -> list[str]:
        """Their clocks start anew."""
        if not self._budget:
            return []
        return [f"--throughput-budget={max(self._budget.left_for_test, 0.001):.3f}"]
