"""One way to read a count off every batch of the same structure."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

Measure = Callable[[Any], int]


class Place(NamedTuple):
    """Where in a batch a field lies."""

    text: str = "batch"
    steps: tuple[Callable[[Any], Any], ...] = ()
    name: str = ""
    """The field's own name in lower case, if it has one."""

    def item(self, key: object, name: str = "") -> Place:
        name = key if isinstance(key, str) else name
        return Place(f"{self.text}[{key!r}]", (*self.steps, operator.itemgetter(key)), name.lower())

    def attribute(self, name: str) -> Place:
        return Place(f"{self.text}.{name}", (*self.steps, operator.attrgetter(name)), name.lower())

    def reading(self, text: str, measure: Measure, value: int, plausible: bool = True) -> Reading:
        """`text` has {} for the field."""
        steps = self.steps

        def read(batch: Any) -> int:
            for step in steps:
                batch = step(batch)
            return measure(batch)

        return Reading(text.format(self.text), read if steps else measure, value, plausible)

    def length(self, value: int, plausible: bool = True) -> Reading:
        return self.reading("len({})", len, value, plausible)

    def axis(self, axis: int, value: int, plausible: bool = True) -> Reading:
        text = f"{{}}.shape[{axis}]"
        return self.reading(text, lambda array: int(array.shape[axis]), value, plausible)


@dataclass(frozen=True)
class Reading:
    text: str
    """As a user would write it after `count=lambda batch:`."""
    read: Measure | None
    """Raises on a batch that it does not fit. None stands for the loader's own batch size."""
    value: int
    """In the batch that it was found in."""
    plausible: bool = True
    """Otherwise it is merely possible, and raises no doubt without further evidence."""


BY_LOADER = "the loader's batch size"
