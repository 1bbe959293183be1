"""What a DataLoader's workers show: idle ones, slow ones, and those that draw alike."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..hooks.agent import Caller
from ..hooks.fetches import Fetched, Source
from ..hooks.generators import Drawn
from ..hooks.sources import SourceFiles
from ..profiler.inspector import Inspection
from ..results.labels import Code
from ..results.result import Finding
from ..results.units import format_seconds, plural

_IDLE = 0.25
"""Of the busiest worker's batches."""
_SLOW = 3
_FEWEST_BATCHES = 8
_LEAST_LAG = 0.25


def fetches_of(seen: Inspection) -> list[list[Fetched]]:
    """Each worker's notes. Empty unless one DataLoader began to fetch for the first batch."""
    passes: defaultdict[Source, dict[int, list[Fetched]]] = defaultdict(dict)
    for note in seen.of(Fetched):
        if note.began < seen.restarts.get(note.pid, note.began):
            continue
        notes = passes[note.source].setdefault(note.worker, [])
        if not notes or note.began == notes[0].began:
            notes.append(note)
    own = [
        [notes for _, notes in sorted(workers.items())]
        for workers in passes.values()
        if any(seen.began <= notes[0].began <= seen.first_batch for notes in workers.values())
    ]
    return own[0] if len(own) == 1 else []


def busy_workers(fetches: Sequence[Sequence[Fetched]]) -> int | None:
    """None unless some of an iterable dataset's workers ran out early."""
    last = [notes[-1] for notes in fetches]
    most = max((note.batches for note in last), default=0)
    idle = [note for note in last if note.has_ended and note.batches <= _IDLE * most]
    if not idle or most < 2 or (all(note.batches for note in idle) and most < _FEWEST_BATCHES):
        return None
    return last[0].source.workers - len(idle)


def about_workers(fetches: Sequence[Sequence[Fetched]]) -> Iterator[Finding]:
    last = [notes[-1] for notes in fetches]
    if busy := busy_workers(fetches):
        workers = last[0].source.workers
        counts = ", ".join(f"{note.batches:,}" + "+" * (not note.has_ended) for note in last[:16])
        yield Finding.of(
            Code.IDLE_WORKERS,
            f"{workers - busy} of {workers} workers had little or no work (batches: {counts})",
            f"give each an equal share, such as from at least {workers} shards of like size, "
            f"or use {plural(busy, 'worker')}",
        )
    # An iterable dataset's worker may have been caught between two shards.
    whole = [one for one in last if one.has_ended or not one.source.is_iterable]
    paces = {
        one: one.seconds / (one.batches - 2) for one in whole if one.batches >= _FEWEST_BATCHES
    }
    if len(paces) > 1:
        slowest = max(paces, key=paces.__getitem__)
        pace = paces.pop(slowest)
        usual = statistics.median(paces.values())
        if pace > _SLOW * usual and (pace - usual) * slowest.batches > _LEAST_LAG:
            yield Finding.of(
                Code.STRAGGLER,
                f"worker {slowest.worker} took {format_seconds(pace)} a batch, and the others "
                f"{format_seconds(usual)}, while batches are delivered in turn",
                "find what only that worker reads or does, and spread it evenly",
            )


def about_seeds(seen: Inspection, seeder: Caller | None, files: SourceFiles) -> Iterator[Finding]:
    """`seeder` is the loader's `worker_init_fn`."""
    generators: defaultdict[tuple[int, str], dict[int, Drawn]] = defaultdict(dict)
    for note in seen.of(Drawn):
        generators[note.loader, note.name].setdefault(note.pid, note)
    alike: dict[str, int] = {}
    for notes in (list(workers.values()) for workers in generators.values()):
        if (count := max(sum(bool(a.marks & b.marks) for b in notes) for a in notes)) > 1:
            alike[notes[0].name + _made_at(notes[0], seeder, files)] = count
    if alike:
        may_split = any(note.source.is_iterable for note in seen.of(Fetched))
        yield Finding.of(
            Code.SAME_SEED,
            f"{max(alike.values())} workers draw the same numbers from {' and '.join(alike)}",
            "seed it in each worker from torch.utils.data.get_worker_info().seed"
            + ", unless the workers split one stream that each must shuffle alike" * may_split,
        )


def _made_at(drawn: Drawn, seeder: Caller | None, files: SourceFiles) -> str:
    if not drawn.holder:
        return files.nearest(filter(None, [seeder]))
    name = re.sub(r"\[.*?\]", "", drawn.name).rpartition(".")[2]
    return files.nearest([files.assignment(name, drawn.holder)])
