"""What a loader's public attributes say of its batches. No sampler is ever iterated."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..hooks.fetches import sizes_drawn_from

_THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "RAYON")]
_THREAD_COUNTS = {
    "torch threads": ("torch", "get_num_threads"),
    "OpenCV threads": ("cv2", "getNumThreads"),
    "Arrow threads": ("pyarrow", "cpu_count"),
}
"""For each library that has a pool of threads, its module and the function that gives the size."""


class Shard(NamedTuple):
    """One rank's part of a dataset, from a sampler that makes all parts equally long."""

    sampler: str
    rank: int
    replicas: int
    dataset: int
    samples: int
    """The samples that the loader should deliver, after padding and dropping."""
    is_stock: bool = True
    """Whether torch's own code draws the indices. A subclass may leave the padding out."""


@dataclass(frozen=True)
class LoaderFacts:
    size: int | None = None
    """The most of its dataset's items that go into a batch."""
    items: int | None = None
    """The items of an epoch, if they fill the batches in order."""
    batch_sampler: object = None
    """A batch sampler that states no size, so that only its indices can tell."""
    likely_size: int | None = None
    """The batch size of a wrapper, or of the loader in it. It may have been changed since."""
    is_collated: bool = False
    """Whether torch's own collation makes the batches."""
    drop_last: bool = False
    resampled: bool = False
    shard: Shard | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)
    """What may explain a change of speed, as `LoaderSettings.arguments` has it."""

    def sizes(self) -> Iterator[int | None]:
        """Return the most items that go into each batch of the coming epoch, without end."""
        if self.batch_sampler is not None:
            return sizes_drawn_from(self.batch_sampler)
        if not (self.size and self.items and self.items % self.size):
            return itertools.repeat(self.size)
        full_batches, rest = divmod(self.items, self.size)
        epoch = itertools.chain(itertools.repeat(self.size, full_batches), [rest])
        return itertools.chain(epoch, itertools.repeat(self.size))


def attribute(of: object, name: str) -> Any:
    try:
        return getattr(of, name, None)
    except Exception:  # A property may raise anything.
        return None


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # torch raises TypeError, and other libraries may raise anything.
        return None


def facts_of(loader: object) -> LoaderFacts:
    """Return the facts of a DataLoader, or the few that a wrapper around one shows."""
    if _is_dataloader(loader):
        return _of_dataloader(loader)
    inner = [_of_dataloader(part) for part in _parts(loader) if _is_dataloader(part)]
    only = inner[0] if len(inner) == 1 else LoaderFacts()
    return LoaderFacts(
        likely_size=_number(loader, "batch_size") or only.size,
        drop_last=bool(attribute(loader, "drop_last")),
        resampled=bool(attribute(attribute(loader, "sampler"), "replacement")),
        shard=only.shard,
        arguments=only.arguments or _thread_counts(),
    )


def _is_dataloader(loader: object) -> bool:
    return is_a(loader, "DataLoader", "DataLoaderAdapter")  # the second is accelerate's


def is_a(value: object, *names: str) -> bool:
    """Return whether the value is of a class of one of these names, without importing it."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _number(of: object, name: str) -> int | None:
    value = attribute(of, name)
    return value if type(value) is int and value > 0 else None


def _parts(wrapper: object) -> list[object]:
    if inspect.isgenerator(wrapper):  # its arguments, and what it closes over
        return list(inspect.getgeneratorlocals(wrapper).values())
    with contextlib.suppress(TypeError):
        return list(vars(wrapper).values())
    return []


def _of_dataloader(loader: object) -> LoaderFacts:
    sampler = attribute(loader, "sampler")
    batches = attribute(loader, "batch_sampler")
    collate_name = attribute(attribute(loader, "collate_fn"), "__name__")
    is_collated = batches is not None and collate_name == "default_collate"
    if batches is None and is_a(sampler, "BatchSampler"):  # The dataset is asked for whole batches.
        batches = sampler
    # accelerate wraps the user's batch sampler in one that takes this rank's share.
    batcher = attribute(batches, "batch_sampler") if is_a(batches, "BatchSamplerShard") else batches
    if attribute(batcher, "sampler") is not None:
        sampler = batcher.sampler
    stated_size = _number(batcher, "batch_size")
    if stated_size and attribute(batches, "split_batches"):
        stated_size //= batches.num_processes
    if batches is None:  # The dataset makes the batches.
        stated_size = _number(attribute(loader, "dataset"), "batch_size")
    is_stock = type(batcher).__name__ == "BatchSampler"  # Others may not keep to batch_size.
    size = stated_size if is_stock else None
    drop_last = bool(attribute(loader, "drop_last") or attribute(batcher, "drop_last"))
    is_in_order = attribute(loader, "in_order") is not False and not _number(loader, "skip_batches")
    return LoaderFacts(
        size=size,
        items=length_of(sampler) if is_stock and is_in_order and batcher is batches else None,
        batch_sampler=batches if is_in_order and not is_stock else None,
        likely_size=stated_size,
        is_collated=is_collated,
        drop_last=drop_last,
        resampled=bool(attribute(sampler, "replacement")),
        shard=_shard(sampler, batches, size, drop_last),
        arguments=_arguments(loader, sampler, batcher) | _thread_counts(),
    )


def _arguments(loader: object, sampler: object, batcher: object) -> dict[str, object]:
    """Return a DataLoader's arguments. An object is only named, since it may hold a secret."""
    arguments = {
        "dataset": _name(attribute(loader, "dataset")),
        "sampler": _name(sampler),
        "batch_sampler": _name(batcher),
        "collate_fn": _name(attribute(loader, "collate_fn")),
        "drop_last": bool(attribute(loader, "drop_last") or attribute(batcher, "drop_last")),
        "pin_memory": bool(attribute(loader, "pin_memory")),
    }
    if not _number(loader, "num_workers"):  # The other arguments then have no effect.
        return {**arguments}
    return arguments | {
        "prefetch_factor": _number(loader, "prefetch_factor"),
        "persistent_workers": bool(attribute(loader, "persistent_workers")),
        "in_order": attribute(loader, "in_order") is not False,
        "worker_init_fn": _name(attribute(loader, "worker_init_fn")),
        "start_method": _start_method(attribute(loader, "multiprocessing_context")),
    }


def _name(value: object) -> str | None:
    """Return the name of a function or of an object's class, which is the same in any checkout."""
    while isinstance(value, functools.partial):
        value = value.func
    if value is None:
        return None
    is_named = inspect.isroutine(value) or inspect.isclass(value)
    return str(attribute(value, "__name__")) if is_named else type(value).__name__


def _start_method(context: object) -> str:
    if isinstance(context, multiprocessing.context.BaseContext):
        return str(context.get_start_method())
    # Asking without allow_none would fix the method, which the user may be about to set.
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def _thread_counts() -> dict[str, object]:
    """Return how many threads the native libraries may use. None of them is imported for this."""
    counts: dict[str, object] = {}
    for variable in _THREAD_VARIABLES:
        text = os.environ.get(variable, "")
        counts[variable] = int(text) if text.isdecimal() else None
    for name, (module, function) in _THREAD_COUNTS.items():
        with contextlib.suppress(Exception):  # It is not imported, or is another of that name.
            counts[name] = int(getattr(sys.modules[module], function)())
    return counts


def _shard(sampler: Any, batches: Any, size: int | None, drop_last: bool) -> Shard | None:
    with contextlib.suppress(AttributeError, TypeError):  # A subclass need not have these.
        if size and is_a(batches, "BatchSamplerShard") and (batches.even_batches or drop_last):
            return Shard(
                sampler="accelerate's sampler",
                rank=batches.process_index,
                replicas=batches.num_processes,
                dataset=len(sampler),
                samples=len(batches) * size,
            )
        if is_a(sampler, "DistributedSampler"):
            dropped = sampler.num_samples % size if size and drop_last else 0
            return Shard(
                sampler="DistributedSampler",
                rank=sampler.rank,
                replicas=sampler.num_replicas,
                dataset=len(sampler.dataset),
                samples=sampler.num_samples - dropped,
                is_stock=type(sampler).__iter__.__module__.startswith("torch"),
            )
    return None
