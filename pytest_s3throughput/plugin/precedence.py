"""Which of a test's markers wins, where several give one argument."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pytest


class Level(NamedTuple):
    """The markers of one node, the weakest first."""

    written: list[pytest.Mark]
    added: list[pytest.Mark]
    """By a hook, a fixture or the test itself."""


def levels(item: pytest.Item, name: str) -> Iterator[Level]:
    """From the session down to the function, whose parameter wins over its decorators."""
    for node in item.listchain():
        if marks := [mark for mark in node.own_markers if mark.name == name]:
            decorators = {*map(id, _decorators(getattr(node, "obj", None)))}
            of_parameter = {*map(id, getattr(getattr(node, "callspec", None), "marks", ()))}
            yield Level(
                [m for ids in (decorators, of_parameter) for m in marks[::-1] if id(m) in ids],
                [mark for mark in marks if id(mark) not in decorators | of_parameter],
            )


def strongest(item: pytest.Item, name: str) -> pytest.Mark | None:
    marks = [mark for level in levels(item, name) for mark in (*level.written, *level.added)]
    return marks[-1] if marks else None


def _decorators(target: object) -> Iterator[object]:
    for owner in target.__mro__ if isinstance(target, type) else (target,):
        found = getattr(owner, "pytestmark", [])
        for mark in found if isinstance(found, list | tuple) else [found]:
            yield getattr(mark, "mark", mark)
