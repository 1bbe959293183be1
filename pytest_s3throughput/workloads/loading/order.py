"""Who reads what, in which order. Pure functions of a seed and an epoch."""

from __future__ import annotations

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


def shuffled(count: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    """With no seed, the stored order."""
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)


def deal(
    samples_per_shard: Sequence[int], readers: int, seed: int | None, epoch: int
) -> list[list[int]]:
    """Each reader's shards. Every shard goes to the reader that has the fewest samples so far."""
    hands: list[list[int]] = [[] for _ in range(readers)]
    loads = [(0, reader) for reader in range(readers)]
    for shard in shuffled(len(samples_per_shard), seed, epoch).tolist():
        load, reader = loads[0]
        hands[reader].append(shard)
        heapq.heapreplace(loads, (load + samples_per_shard[shard], reader))
    return hands


def through_buffer(items: Iterable[T], size: int, generator: random.Random) -> Iterator[T]:
    buffer: list[T] = []
    for item in items:
        if len(buffer) < size:
            buffer.append(item)
            continue
        slot = generator.randrange(size)
        yield buffer[slot]
        buffer[slot] = item
    generator.shuffle(buffer)
    yield from buffer
