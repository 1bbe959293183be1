"""The order of an epoch's samples, from their keys or else from a DataLoader's indices."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..hooks.fetches import Fetched
from ..hooks.tap import Sent
from ..results.labels import Code
from ..results.redaction import redact
from ..results.result import Finding

_MOST = 4096
"""This many keys from the start of an epoch tell its order, and are quick to sort."""
_FEWEST = 16
"""Fewer samples come in order by chance too often."""
_NEAR_THE_START = 128
"""An epoch in order begins with an index below this, even on the last of many ranks."""
_OVERTAKEN = 16
"""Samples that are delivered as soon as they are ready move by fewer places, on average."""


class Order(NamedTuple):
    """The order of an epoch's samples."""

    fingerprints: dict[int, int]
    """Hashes of the first 16, 32, ... keys, by length, since a bounded epoch may end anywhere."""
    first: str
    """A few keys or indices, as text."""
    is_sorted: bool
    has_keys: bool
    reads: tuple[int, ...] = ()
    """Hashes of the GETs, if the indices ascend and the keys do not, as with a shuffled list."""


def order_of(
    keys: Iterable[Hashable] | None,
    fetches: Sequence[Sequence[Fetched]],
    requests: Sequence[Sent],
    workers: int,
) -> Order | None:
    """Return an epoch's order, or None if too little of it was seen."""
    if keys is None:
        return _order_of_indices(fetches, requests)
    first = tuple(itertools.islice(keys, _MOST))
    if len(first) < _FEWEST:
        return None
    overtaken = min(_OVERTAKEN, len(first) / 20)
    is_sorted = _is_sorted(first, workers) or _disorder(first) < overtaken
    return Order(_fingerprints([first]), _shown(first), is_sorted, has_keys=True)


def _order_of_indices(
    fetches: Sequence[Sequence[Fetched]], requests: Sequence[Sent]
) -> Order | None:
    by_worker = [tuple(index for note in notes for index in note.indices) for notes in fetches]
    indices = list(itertools.chain(*by_worker))
    if len(indices) < _FEWEST:
        return None
    is_sorted = min(indices) < _NEAR_THE_START and all(map(_ascends, by_worker))
    # The dataset may map its indices to samples in an order of its own.
    gets = ((sent.key, sent.offset or 0) for sent in requests if sent.operation == "GET")
    places = tuple(dict.fromkeys(gets))
    if is_sorted and len(places) >= len(indices) / 2 and not _is_roughly_sorted(places):
        reads = tuple(hash(place) for place in places[:_MOST])
        shown = _shown([key for key, _ in places])
        return Order({}, shown, is_sorted=False, has_keys=False, reads=reads)
    shown = f"indices {', '.join(str(index) for index in by_worker[0][:3])}"
    return Order(_fingerprints(by_worker), shown, is_sorted, has_keys=False)


def _ascends(indices: Sequence[int]) -> bool:
    return len(indices) > 3 and all(before < after for before, after in itertools.pairwise(indices))


def _fingerprints(by_worker: Sequence[tuple[Hashable, ...]]) -> dict[int, int]:
    """Hash each worker's first 1, 2, 4, ... keys, and under the negated total all the keys."""
    lengths = [len(keys) for keys in by_worker]
    fingerprints = {-sum(lengths): hash(tuple(by_worker))}
    for power in range(min(lengths).bit_length()):
        length = 2**power
        if length * len(by_worker) >= _FEWEST:
            fingerprints[length] = hash(tuple(keys[:length] for keys in by_worker))
    return fingerprints


def _shown(keys: Sequence[Hashable]) -> str:
    # Redact first, since a password that is cut short may no longer look like one.
    return f"keys {', '.join(redact(repr(key))[:60] for key in keys[:3])}"


def _spellings(keys: Sequence[Hashable]) -> Iterator[Sequence[Any]]:
    """Yield the keys as they are, with their numbers parsed, and without their class folders."""
    yield keys
    yield [_natural(key) for key in keys]
    names = [_file_name(key) for key in keys]
    if len(set(names)) == len(keys):
        yield [_natural(name) for name in names]


def _file_name(key: Hashable) -> Hashable:
    if isinstance(key, tuple):
        return tuple(map(_file_name, key))
    return os.path.basename(key) if isinstance(key, str | bytes | os.PathLike) else key


def _natural(key: object) -> object:
    """Return a key by which "img2" sorts before "img10"."""
    if isinstance(key, tuple):
        return [_natural(part) for part in key]
    if isinstance(key, bytes | os.PathLike):
        key = os.fsdecode(key)
    if not isinstance(key, str):
        return key
    parts = re.split(r"([0-9]+)", key)
    # Every second part is a number. Python refuses to convert thousands of digits.
    return [int(part[:50]) if place % 2 else part for place, part in enumerate(parts)]


def _runs(keys: Iterable[Any], most: int) -> int:
    """Return the fewest ascending sequences that the keys interleave, up to `most` + 1."""
    ends: list[Any] = []
    for key in keys:
        if at := bisect.bisect_right(ends, key):
            ends[at - 1] = key
        elif len(ends) == most:
            return most + 1
        else:
            ends.insert(0, key)
    return len(ends)


def _is_sorted(keys: Sequence[Hashable], workers: int) -> bool:
    """Return whether the keys ascend, in up to one sequence for each worker."""
    # A shuffle of n keys has about 2 * sqrt(n) such sequences.
    most = min(max(workers, 1), max(1, int(len(keys) ** 0.5 / 2)))
    try:
        return any(_runs(spelled, most) <= most for spelled in _spellings(keys))
    except TypeError:
        return False


def _disorder(keys: Sequence[Hashable]) -> float:
    """Return the mean distance of a key from its sorted place. A shuffle of n gives n / 3."""
    least = math.inf
    for spelled in _spellings(keys):
        with contextlib.suppress(TypeError):
            ranks = sorted(range(len(keys)), key=spelled.__getitem__)
            least = min(least, sum(abs(rank - at) for rank, at in enumerate(ranks)) / len(keys))
    return least


def _is_roughly_sorted(keys: Sequence[Hashable]) -> bool:
    """Return whether the keys ascend, allowing for requests that overtake each other."""
    return _disorder(keys) < len(keys) / 5 or _is_sorted(keys, len(keys))


def _repeats(first: Order, later: Order) -> bool:
    if not first.reads:
        shared = first.fingerprints.keys() & later.fingerprints.keys()
        return bool(shared) and all(first.fingerprints[n] == later.fingerprints[n] for n in shared)
    places = {read: at for at, read in enumerate(first.reads)}
    again = [places[read] for read in later.reads if read in places]
    # A few reads can come roughly in the same order by chance.
    return len(again) >= 2 * _FEWEST and _is_roughly_sorted(again)


def about_orders(orders: Sequence[Order | None]) -> Finding | None:
    """Report epochs of one round that are not shuffled, or are shuffled alike."""
    first = orders[0]
    if first is None:
        return None
    say_so = "if it is meant to be in order, pass ordered=True"
    if not first.has_keys:
        say_so += ", and if the dataset picks its own samples, key="
    if all(order and order.is_sorted for order in orders):
        whose = "their stored order" if first.has_keys else "the dataset's order"
        return Finding.of(
            Code.NOT_SHUFFLED,
            f"the samples come in {whose} ({first.first}, ...)",
            f"shuffle them, with shuffle=True or a shuffle of the shards; {say_so}",
        )
    if len(orders) > 1 and all(order and _repeats(first, order) for order in orders):
        return Finding.of(
            Code.SAME_ORDER,
            f"all {len(orders)} epochs had the same order ({first.first}, ...)",
            "call set_epoch() before each, in a loop over watch(), or put the epoch into the "
            f"shuffle's seed; {say_so}",
        )
    return None
