"""The part of the sampled stacks that is one epoch's."""

from __future__ import annotations

import os

from ..profiling.hotspots import Profile, charged
from ..profiling.sampler import Elders, Row, Tick
from ..profiling.samples import tally
from ..profiling.sources import SourceFiles
from .inspector import Inspection


def profile_of(seen: Inspection, files: SourceFiles, batches: int, samples: float) -> Profile:
    """`samples` are those that the loader made, delivered or not."""

    def is_own(tick: Tick, row: Row) -> bool:
        if seen.workers and tick.pid in seen.workers:
            return True
        is_ours = not seen.workers or (tick.pid == os.getpid() and row.is_main)
        return is_ours and tick.active == seen.number

    ticks = [note for note in seen.notes if isinstance(note, Tick)]
    elders = [note for note in seen.notes if isinstance(note, Elders)][:1]
    earlier = [(note.pid, thread) for note in elders for thread in note.threads]
    found = tally(ticks, is_own, earlier, batches)
    is_async = any(getattr(note, "is_async", False) for note in seen.notes)
    seconds = charged(found.seconds.items(), files, is_async)
    return Profile(seconds, max(samples, 1), found.core_wait)
