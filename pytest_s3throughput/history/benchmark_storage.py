"""Saved runs out of pytest-benchmark's storage, whose own loading passes over a damaged file."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ..model.errors import DataError
from .runs import Run, from_benchmarks, read_run

_SAVED_RUN = "[0-9][0-9][0-9][0-9]_"
_RUNS_CONSULTED = 100


def saved_runs(storage: Any, wanted: str | bool, problems: list[str]) -> list[tuple[str, Run]]:
    """The newest first. `wanted` is the value of --benchmark-compare."""
    if not hasattr(storage, "path"):  # Elasticsearch
        found = storage.load() if wanted is True else storage.load(wanted)
        return [(str(at), from_benchmarks(data, str(at))) for at, data in found][::-1]
    runs = []
    paths = list(dict.fromkeys(storage.query(_SAVED_RUN if wanted is True else wanted)))
    for path in paths[::-1][:_RUNS_CONSULTED]:
        try:
            runs.append((path.stem[:16], read_run(path)))
        except DataError as error:
            if not runs:  # an older one does no harm
                problems.append(str(error))
    return runs


@contextlib.contextmanager
def whole_or_nothing(storage: Any) -> Iterator[None]:
    """Remove the file that a failed save leaves, which would be the next run's baseline."""
    earlier = set(storage.query(_SAVED_RUN))
    try:
        yield
    except BaseException:
        for path in set(storage.query(_SAVED_RUN)) - earlier:
            with contextlib.suppress(OSError):
                try:
                    json.loads(path.read_bytes())  # Another run may have saved meanwhile.
                except ValueError:
                    path.unlink()
        raise
