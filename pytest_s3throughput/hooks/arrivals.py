"""Notes when the first batch of each of a DataLoader's workers arrives.

The loop gets batches in their order, so one late worker hides how early the others were.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import hand_over
from .torch_internals import workers_and_prefetch


def first_arrivals(iterator: Any, clock: Callable[[], float]) -> list[float]:
    """Return a list that gets a time for each worker. It stays empty for any other iterator."""
    times: list[float] = []
    workers, _ = workers_and_prefetch(iterator) or (0, 0)

    def note(message: object) -> None:
        match message:
            case (int(number), _) if number < workers and len(times) < workers:
                times.append(clock())

    if workers > 1:
        hand_over.install()
        vars(iterator)[hand_over.LISTENER] = note
    return times
