"""Notes when the first batch of each of a DataLoader's workers arrives.

The loop gets batches in their order, so one late worker hides how early the others were.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ..runtime.roles import Role
from .torch_internals import workers_and_prefetch

FRAME_ROLE = Role.PASSES_THROUGH


def first_arrivals(iterator: Any, clock: Callable[[], float]) -> list[float]:
    """Return a list that gets a time for each worker. It stays empty for any other iterator."""
    times: list[float] = []
    workers, _ = workers_and_prefetch(iterator) or (0, 0)
    receive = getattr(type(iterator), "_get_data", None)
    if workers < 2 or receive is None:
        return times
    # A circle of references would keep the workers alive until the next garbage collection.
    owner = weakref.ref(iterator)

    def receive_and_note(*arguments: object, **options: object) -> object:
        message = receive(owner(), *arguments, **options)
        match message:
            case (int(number), _) if number < workers:
                times.append(clock())
        if len(times) == workers:
            del vars(owner())["_get_data"]
        return message

    vars(iterator)["_get_data"] = receive_and_note
    return times
