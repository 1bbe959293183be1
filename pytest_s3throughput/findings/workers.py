"""The findings about a DataLoader's workers: idle ones, slow ones, and equal random seeds."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

from ..hooks.agent import Caller
from ..hooks.fetches import Fetched, Source
from ..hooks.generators import Drawn
from ..hooks.sources import SourceFiles
from ..profiler.inspector import Inspection
from ..results.labels import Code
from ..results.result import Finding
from ..results.units import format_seconds, plural

_IDLE = 0.25
"""A worker with at most this share of the busiest one's batches is idle. Shards vary by less."""
_SLOW = 3
"""A worker that shares a core may take twice as long as the others, but not this many times."""
_FEWEST_BATCHES = 8
"""With fewer batches, a worker's start and the rounding of its share explain any difference."""
_LEAST_LAG = 0.25
"""One pause on a busy machine puts a worker up to this many seconds behind."""
_MOST_WORKERS_SHOWN = 16
"""A finding lists at most this many workers, so that it stays readable."""

Fetches = Sequence[Sequence[Fetched]]
"""Each worker has one list of its fetches, in the order in which it reported them."""


def fetches_of(seen: Inspection) -> Fetches:
    """Return the notes of the one DataLoader that began to fetch for the first batch, or none."""
    by_source: defaultdict[Source, dict[int, list[Fetched]]] = defaultdict(dict)
    for note in seen.of(Fetched):
        if note.began < seen.restarts.get(note.pid, note.began):
            continue
        notes = by_source[note.source].setdefault(note.worker, [])
        if not notes or note.began == notes[0].began:
            notes.append(note)
    candidates = [
        [notes for _, notes in sorted(workers.items())]
        for workers in by_source.values()
        if any(seen.began <= notes[0].began <= seen.first_batch for notes in workers.values())
    ]
    return candidates[0] if len(candidates) == 1 else []


def busy_workers(fetches: Fetches) -> int | None:
    """Return how many workers had work, or None unless some ran out of samples early."""
    last_notes = [notes[-1] for notes in fetches]
    most = max((note.batches for note in last_notes), default=0)
    idle = [note for note in last_notes if note.has_ended and note.batches <= _IDLE * most]
    if not idle or most < 2:
        return None
    if all(note.batches for note in idle) and most < _FEWEST_BATCHES:
        return None
    return last_notes[0].source.workers - len(idle)


def idle_workers(fetches: Fetches) -> Finding | None:
    busy = busy_workers(fetches)
    if not busy:
        return None
    last_notes = [notes[-1] for notes in fetches]
    workers = last_notes[0].source.workers
    counts = ", ".join(
        f"{note.batches:,}" if note.has_ended else f"{note.batches:,}+"
        for note in last_notes[:_MOST_WORKERS_SHOWN]
    )
    return Finding.of(
        Code.IDLE_WORKERS,
        f"{workers - busy} of {workers} workers had little or no work (batches: {counts})",
        f"give each an equal share, such as from at least {workers} shards of like size, "
        f"or use {plural(busy, 'worker')}",
    )


def slow_worker(fetches: Fetches) -> Finding | None:
    paces = {}
    for note in (notes[-1] for notes in fetches):
        # An iterable dataset's worker may have been caught between two shards.
        is_whole = note.has_ended or not note.source.is_iterable
        if is_whole and note.batches >= _FEWEST_BATCHES:
            # The seconds leave out two batches: the first and the longest.
            paces[note] = note.seconds / (note.batches - 2)
    if len(paces) < 2:
        return None
    slowest = max(paces, key=lambda note: paces[note])
    pace = paces.pop(slowest)
    usual = statistics.median(paces.values())
    if pace <= _SLOW * usual or (pace - usual) * slowest.batches <= _LEAST_LAG:
        return None
    return Finding.of(
        Code.STRAGGLER,
        f"worker {slowest.worker} took {format_seconds(pace)} a batch, and the others "
        f"{format_seconds(usual)}, while batches are delivered in turn",
        "find what only that worker reads or does, and spread it evenly",
    )


def same_seeds(seen: Inspection, seeder: Caller | None, files: SourceFiles) -> Finding | None:
    """Report workers that draw the same numbers. `seeder` is the loader's `worker_init_fn`."""
    generators: defaultdict[tuple[int, str], dict[int, Drawn]] = defaultdict(dict)
    for note in seen.of(Drawn):
        generators[note.loader, note.name].setdefault(note.pid, note)
    workers_alike: dict[str, int] = {}
    for by_worker in generators.values():
        notes = list(by_worker.values())
        count = max(sum(1 for other in notes if note.marks & other.marks) for note in notes)
        if count > 1:
            workers_alike[notes[0].name + _made_at(notes[0], seeder, files)] = count
    if not workers_alike:
        return None
    fix = "seed it in each worker from torch.utils.data.get_worker_info().seed"
    if any(note.source.is_iterable for note in seen.of(Fetched)):
        fix += ", unless the workers split one stream that each must shuffle alike"
    most = max(workers_alike.values())
    evidence = f"{most} workers draw the same numbers from {' and '.join(workers_alike)}"
    return Finding.of(Code.SAME_SEED, evidence, fix)


def _made_at(drawn: Drawn, seeder: Caller | None, files: SourceFiles) -> str:
    """Return words for the line that made or seeded a generator, if it is the user's."""
    if not drawn.holder:
        return files.nearest([seeder] if seeder else [])
    attribute = re.sub(r"\[.*?\]", "", drawn.name).rpartition(".")[2]
    return files.nearest([files.assignment(attribute, drawn.holder)])
