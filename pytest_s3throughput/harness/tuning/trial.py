"""How long a trial of some settings lasts."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ...workloads.reading.options import Step

FED = 0.95
"""The share of time in the step from which a trainer counts as fed."""
TRIAL_SECONDS = 2.0


def batches_needed(workers: int, prefetch: int) -> int:
    """For a steady window."""
    return (prefetch + 3) * workers + 2


def feed(batches: Iterable[object], step: Step | None, workers: int, prefetch: int) -> None:
    deadline = None
    for count, batch in enumerate(batches, start=1):
        if step is not None:
            step(batch)
        deadline = deadline or time.monotonic() + TRIAL_SECONDS
        if count >= batches_needed(workers, prefetch) and time.monotonic() >= deadline:
            return
