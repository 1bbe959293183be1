"""The order of an epoch's samples, from their keys or else from a DataLoader's indices."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ...model.labels import Code
from ...model.result import Finding
from ...storage.tap import Sent
from ..inspection.fetches import Fetched

_MOST = 4096
_FEWEST = 16
_NEAR_THE_START = 128
_SAY_SO = "if it is meant to be in order, pass ordered=True"


class Order(NamedTuple):
    fingerprint: int
    first: str
    """A few keys or indices, as text."""
    is_sorted: bool


def order_of(
    keys: Iterable[Hashable] | None,
    fetches: Sequence[Sequence[Fetched]],
    requests: Sequence[Sent],
    workers: int,
) -> Order | None:
    if keys is not None:
        first = tuple(itertools.islice(keys, _MOST))
        shown = f"keys {', '.join(repr(key)[:60] for key in first[:3])}"
        return (
            Order(hash(first), shown, _is_sorted(first, workers)) if first[_FEWEST - 1 :] else None
        )
    lanes = [tuple(index for note in notes for index in note.indices) for notes in fetches]
    if sum(map(len, lanes)) < _FEWEST:
        return None
    is_sorted = min(map(min, filter(None, lanes))) < _NEAR_THE_START and all(
        len(lane) > 3 and all(a < b for a, b in itertools.pairwise(lane)) for lane in lanes
    )
    # The dataset may map its indices to samples in an order of its own.
    read = tuple(dict.fromkeys(one.key for one in requests if one.operation == "GET"))
    if is_sorted and len(read) >= sum(map(len, lanes)) / 2 and not _is_roughly_sorted(read):
        return None
    return Order(hash(tuple(lanes)), f"indices {', '.join(map(str, lanes[0][:3]))}", is_sorted)


def _natural(key: object) -> object:
    if not isinstance(key, str):
        return key
    return [
        int(part[:50]) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", key))
    ]


def _runs(keys: Iterable[Any], most: int) -> int:
    """The fewest ascending sequences that the keys interleave, up to one more than `most`."""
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
    """Each worker may read its own part. A shuffle of n has about 2 * sqrt(n) such sequences."""
    most = min(max(workers, 1), max(1, int(len(keys) ** 0.5 / 2)))
    try:
        return _runs(keys, most) <= most or _runs(map(_natural, keys), most) <= most
    except TypeError:
        return False


def _is_roughly_sorted(keys: Sequence[str]) -> bool:
    """Requests overtake each other."""
    for order in (str, _natural):
        ranks = sorted(range(len(keys)), key=lambda at: order(keys[at]))  # type: ignore[arg-type,return-value]
        if sum(abs(rank - at) for rank, at in enumerate(ranks)) < len(keys) ** 2 / 5:
            return True
    return _is_sorted(keys, len(keys))


def about_orders(orders: Sequence[Order | None]) -> Finding | None:
    """Of the epochs of one round."""
    if not (first := orders[0]):
        return None
    if all(order and order.is_sorted for order in orders):
        return Finding.of(
            Code.NOT_SHUFFLED,
            f"the samples come in their stored order ({first.first}, ...)",
            f"shuffle them, with shuffle=True or a shuffle of the shards; {_SAY_SO}",
        )
    if orders[1:] and all(order and order.fingerprint == first.fingerprint for order in orders):
        return Finding.of(
            Code.SAME_ORDER,
            f"all {len(orders)} epochs had the same order ({first.first}, ...)",
            "call set_epoch() before each, in a loop over watch(), or put the epoch into the "
            f"shuffle's seed; {_SAY_SO}",
        )
    return None
