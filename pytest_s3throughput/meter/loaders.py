"""What a loader's public attributes say of its batches. No sampler is ever iterated."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Shard(NamedTuple):
    """One rank's part of a dataset, from a sampler that makes all parts equally long."""

    sampler: str
    rank: int
    replicas: int
    dataset: int
    samples: int
    """What the loader should deliver, after padding and dropping."""
    is_stock: bool = True
    """A subclass may deliver the dataset exactly, whatever it says."""


@dataclass(frozen=True)
class LoaderFacts:
    size: int | None = None
    """The most of its dataset's items that go into a batch."""
    items: int | None = None
    """The items of an epoch, if they fill the batches in order."""
    listed: Sequence[Sequence[int]] = ()
    """The batches of a batch sampler that is a plain list."""
    likely_size: int | None = None
    """The batch size of a wrapper, or of the loader in it. It may have been changed since."""
    is_collated: bool = False
    """Whether torch's own collation makes the batches."""
    drop_last: bool = False
    resampled: bool = False
    shard: Shard | None = None

    def size_of(self, batch: int) -> int | None:
        """The items that went into this batch, at most."""
        if self.size and self.items and 0 < (left := self.items - batch * self.size) < self.size:
            return left
        return len(self.listed[batch]) if batch < len(self.listed) else self.size


def attribute(of: object, name: str) -> Any:
    try:
        return getattr(of, name, None)
    except Exception:  # a property raises what it likes
        return None


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # torch raises TypeError, and other libraries what they like
        return None


def facts_of(loader: object) -> LoaderFacts:
    if _is_dataloader(loader):
        return _of_dataloader(loader)
    inner = [_of_dataloader(part) for part in _parts(loader) if _is_dataloader(part)]
    only = inner[0] if len(inner) == 1 else LoaderFacts()
    return LoaderFacts(
        likely_size=_number(loader, "batch_size") or only.size,
        drop_last=bool(attribute(loader, "drop_last")),
        resampled=bool(attribute(attribute(loader, "sampler"), "replacement")),
        shard=only.shard,
    )


def _is_dataloader(loader: object) -> bool:
    return is_a(loader, "DataLoader", "DataLoaderAdapter")  # the second is accelerate's


def is_a(value: object, *names: str) -> bool:
    """By name, so that no library is imported."""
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
    sampler, outer = attribute(loader, "sampler"), attribute(loader, "batch_sampler")
    collate = attribute(attribute(loader, "collate_fn"), "__name__")
    is_collated = outer is not None and collate == "default_collate"
    if outer is None and is_a(sampler, "BatchSampler"):  # the dataset is asked for whole batches
        outer = sampler
    batcher = attribute(outer, "batch_sampler") if is_a(outer, "BatchSamplerShard") else outer
    if (batched := attribute(batcher, "sampler")) is not None:
        sampler = batched
    size = _number(batcher, "batch_size")
    if size and attribute(outer, "split_batches"):
        size //= outer.num_processes
    dataset = attribute(loader, "dataset") if outer is None else None  # it makes the batches
    drop_last = bool(attribute(loader, "drop_last") or attribute(batcher, "drop_last"))
    is_stock = type(batcher).__name__ == "BatchSampler"  # others may take batch_size as a wish
    is_in_order = attribute(loader, "in_order") is not False and not _number(loader, "skip_batches")
    return LoaderFacts(
        size=size if is_stock else None,
        items=length_of(sampler) if is_stock and is_in_order and batcher is outer else None,
        listed=outer if isinstance(outer, list | tuple) and is_in_order else (),
        likely_size=size or _number(dataset, "batch_size"),
        is_collated=is_collated,
        drop_last=drop_last,
        resampled=bool(attribute(sampler, "replacement")),
        shard=_shard(sampler, outer, size if is_stock else None, drop_last),
    )


def _shard(sampler: Any, batches: Any, size: int | None, drop_last: bool) -> Shard | None:
    with contextlib.suppress(AttributeError, TypeError):  # a subclass need not have these
        if size and is_a(batches, "BatchSamplerShard") and (batches.even_batches or drop_last):
            place = batches.process_index, batches.num_processes
            return Shard("accelerate's sampler", *place, len(sampler), len(batches) * size)
        if is_a(sampler, "DistributedSampler"):
            own = sampler.num_samples
            own -= own % size if size and drop_last else 0
            place = sampler.rank, sampler.num_replicas
            is_stock = type(sampler).__iter__.__module__.startswith("torch")
            return Shard("DistributedSampler", *place, len(sampler.dataset), own, is_stock)
    return None
