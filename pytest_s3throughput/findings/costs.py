"""The findings that are read from an epoch's account, and from the times of its samples."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..hooks.fetches import SlowSample
from ..results.labels import Code, Entry
from ..results.metrics import Figures
from ..results.result import Finding
from ..results.units import format_number, format_seconds, format_size, plural
from .bottleneck import FIX_COLLECTOR, FIX_HAND_OVER

_FAULTY_SHARE = 0.2
"""Pure overhead, such as garbage collection, is reported from this share of the epoch on."""
_FAULTY_SECONDS = 0.3
"""One full garbage collection with torch loaded takes less time, and so does a passing hiccup."""
_COSTLY_BATCH = 0.005
"""A few tensors cross between processes in a millisecond or two, whatever their size."""
_FEWEST_SLOW_SAMPLES = 3
"""One or two long waits are a stall."""
_MOST_SAMPLES_NAMED = 8
"""This many keys show what the slow samples have in common, and still fit in a message."""
_SLOWED = 1.5
"""A shared machine's own speed drifts by less than this within an epoch."""
_EACH_QUARTER = 1.05
"""Each quarter must be this much slower than the last, so that one long wait is not enough."""
_COSTLY_PICKLING = 0.2
"""This many seconds of pickling, summed over the workers, double the time to start them."""
_LONGEST_PICKLING = 0.5
"""We stop pickling an attribute after this many seconds, since it is clearly large by then."""
_DEEPEST_DATASET = 3
"""Datasets are looked into through this many wrappers, such as `Subset`."""


def _lost_to(figures: Figures, entry: Entry) -> float:
    """Return the seconds of an entry if they are enough to be a fault, or else 0."""
    account = figures.account or {}
    seconds = account.get(entry, 0.0)
    # Leave out the wait for a core, so that a busy machine does not shrink a fault's share.
    whole = figures.seconds - (0.0 if entry is Entry.CORE else account.get(Entry.CORE, 0.0))
    return seconds if seconds >= max(_FAULTY_SECONDS, _FAULTY_SHARE * whole) else 0.0


def _part_of(seconds: float, figures: Figures) -> str:
    return f"{format_seconds(seconds)} of a {format_seconds(figures.seconds)} epoch"


def garbage_collection(figures: Figures) -> Finding | None:
    seconds = _lost_to(figures, Entry.GARBAGE_COLLECTION)
    if not seconds:
        return None
    evidence = f"Python's garbage collector took {_part_of(seconds, figures)}"
    return Finding.of(Code.GARBAGE_COLLECTION, evidence, FIX_COLLECTOR)


def costly_hand_over(figures: Figures, batches: int, tensors: int) -> Finding | None:
    seconds = _lost_to(figures, Entry.HAND_OVER)
    if seconds < _COSTLY_BATCH * batches:
        return None
    return Finding.of(
        Code.COSTLY_HAND_OVER,
        f"receiving the workers' batches took {_part_of(seconds, figures)}, which is "
        f"{format_seconds(seconds / batches)} for a batch of {plural(tensors, 'tensor')}",
        FIX_HAND_OVER,
    )


def oversubscribed(
    figures: Figures, workers: int, native_threads: int, cores: float
) -> Finding | None:
    threads = native_threads + 1
    seconds = _lost_to(figures, Entry.CORE)
    if not (seconds and native_threads and workers * threads > cores):
        return None
    return Finding.of(
        Code.OVERSUBSCRIBED,
        f"{plural(workers, 'worker')} compute on {threads} threads each, with {cores:g} cores, so "
        f"they waited for a core for {_part_of(seconds, figures)}",
        "give each worker one thread, with torch.set_num_threads(1), cv2.setNumThreads(0) or "
        "OMP_NUM_THREADS=1",
    )


def slow_samples(figures: Figures, notes: Sequence[SlowSample], workers: int) -> Finding | None:
    seconds = sum(note.seconds for note in notes)
    # A slow sample takes its own worker's time, and the others' once they have to wait for it.
    others_idle = (figures.account or {}).get(Entry.SLOWEST, 0.0)
    cost = min(seconds, seconds / max(workers, 1) + others_idle)
    held_up = min(cost, figures.data_wait * figures.seconds)
    if len(notes) < _FEWEST_SLOW_SAMPLES or held_up < _FAULTY_SHARE * figures.seconds:
        return None
    slowest = sorted(notes, key=lambda note: -note.seconds)
    names = [*dict.fromkeys(note.name for note in slowest)]
    listed = ", ".join(names[:_MOST_SAMPLES_NAMED])
    if len(names) > _MOST_SAMPLES_NAMED:
        listed += f" and {len(names) - _MOST_SAMPLES_NAMED:,} more"
    usual = statistics.median(note.usual_seconds for note in notes)
    fix = "find what is special about those samples, and prepare them beforehand"
    if workers > 1:
        fix += "; in_order=False or a larger prefetch_factor keeps them from holding the rest up"
    return Finding.of(
        Code.SLOW_SAMPLES,
        f"{len(notes):,} samples took {format_seconds(seconds / len(notes))} each, where others "
        f"take {format_seconds(usual)}; their indices are {listed}",
        fix,
    )


class Quarter(NamedTuple):
    samples: float
    seconds: float
    in_steps: float
    without_core: float


def slowing_within(quarters: Sequence[Quarter]) -> Finding | None:
    """Report a loader that gets slower through the epoch, by more than its wait for a core."""
    paces = [(part.seconds - part.without_core) / part.samples for part in quarters]
    falls_throughout = all(
        later > _EACH_QUARTER * earlier for earlier, later in itertools.pairwise(paces)
    )
    first, *_, last = quarters
    longer_steps = last.in_steps / last.samples - first.in_steps / first.samples
    lost = (paces[-1] - longer_steps - paces[0]) * last.samples
    if (
        not falls_throughout
        or paces[-1] - longer_steps < _SLOWED * paces[0]
        or lost < _FAULTY_SECONDS
    ):
        return None
    return Finding.of(
        Code.SLOWING_WITHIN_EPOCH,
        f"the rate fell from {format_number(first.samples / first.seconds)} samples/s in the "
        f"epoch's first quarter to {format_number(last.samples / last.seconds)} in its last",
        "find what costs more the further it is into the data, such as a search from the start or "
        "a list that grows",
    )


def large_dataset(dataset: object, workers: int) -> Finding | None:
    """Pickle each attribute as a new worker needs it, and report the slowest if that is slow."""
    trials = [_TrialPickle(name, value) for name, value in _attributes(dataset, _DEEPEST_DATASET)]
    seconds = sum(trial.seconds for trial in trials)
    if seconds * workers < _COSTLY_PICKLING:
        return None
    slowest = max(trials, key=lambda trial: trial.seconds)
    size = f"{'' if slowest.is_whole else 'over '}{format_size(slowest.size)}"
    return Finding.of(
        Code.LARGE_DATASET,
        f"the dataset is pickled for each of {plural(workers, 'worker')}, and its attribute "
        f"`{slowest.name}` alone is {size} and takes {format_seconds(slowest.seconds)} each time",
        f"keep `{slowest.name}` in numpy arrays, or in a file that each worker maps into memory",
    )


def _attributes(owner: Any, depth: int) -> Iterator[tuple[str, object]]:
    """Yield what pickle would store of a dataset, and of the datasets that it wraps."""
    try:
        state = dict(owner.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[2])
    except Exception:  # The dataset has its own way of pickling, with no attribute names.
        return
    for name, value in state.items():
        is_dataset = hasattr(value, "__dict__") and hasattr(value, "__getitem__")
        inner = [*_attributes(value, depth - 1)] if depth and is_dataset else []
        yield from [(f"{name}.{part}", item) for part, item in inner] or [(name, value)]


class _TrialPickle(pickle.Pickler):
    """Pickles one attribute to learn its size and the time that it takes, and keeps no bytes."""

    def __init__(self, name: str, value: object) -> None:
        super().__init__(self)
        self.name = name
        self.size = 0
        self.is_whole = False
        self._began = time.thread_time()
        with contextlib.suppress(Exception):  # Locks and queues pickle only as a worker starts.
            self.dump(value)
            self.is_whole = True
        self.seconds = time.thread_time() - self._began
        self.clear_memo()

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if time.thread_time() - self._began > _LONGEST_PICKLING:
            raise TimeoutError

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, sys.modules["torch"].Tensor):  # Workers get these in shared memory.
            return tuple, ()
        return NotImplemented
