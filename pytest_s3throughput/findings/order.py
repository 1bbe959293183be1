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
_FEWEST = 16
_NEAR_THE_START = 128
_OVERTAKEN = 16
"""The mean places by which samples move when they are delivered as they are ready."""
_SAY_SO = "if it is meant to be in order, pass ordered=True"


class Order(NamedTuple):
    """The order of an epoch's samples."""

    fingerprints: dict[int, int]
    first: str
    is_sorted: bool
    has_keys: bool
    reads: tuple[int, ...] = ()


def _is_alike(first: Order, later: Order) -> bool:
    lengths = first.fingerprints.keys() & later.fingerprints.keys()
    return bool(lengths) and all(first.fingerprints[n] == later.fingerprints[n] for n in lengths)


def _fingerprints(lanes: Sequence[tuple[Hashable, ...]]) -> dict[int, int]:
    """The whole is under a negative length."""
    shortest = min(map(len, lanes))
    lengths = [1 << power for power in range(shortest.bit_length())]
    return {-sum(map(len, lanes)): hash(tuple(lanes))} | {
        length: hash(tuple(lane[:length] for lane in lanes))
        for length in lengths
        if length * len(lanes) >= _FEWEST
    }


def order_of(
    keys: Iterable[Hashable] | None,
    fetches: Sequence[Sequence[Fetched]],
    requests: Sequence[Sent],
    workers: int,
) -> Order | None:
    if keys is not None:
        first = tuple(itertools.islice(keys, _MOST))
        if len(first) < _FEWEST:
            return None
        overtaken = min(_OVERTAKEN, len(first) / 20)
        is_sorted = _is_sorted(first, workers) or _disorder(first) < overtaken
        return Order(_fingerprints([first]), _shown(first), is_sorted, has_keys=True)
    lanes = [tuple(index for note in notes for index in note.indices) for notes in fetches]
    if sum(map(len, lanes)) < _FEWEST:
        return None
    is_sorted = min(map(min, filter(None, lanes))) < _NEAR_THE_START and all(
        len(lane) > 3 and all(a < b for a, b in itertools.pairwise(lane)) for lane in lanes
    )
    # The dataset may map its indices to samples in an order of its own.
    gets = (one for one in requests if one.operation == "GET")
    read = tuple(dict.fromkeys((one.key, one.offset or 0) for one in gets))
    if is_sorted and len(read) >= sum(map(len, lanes)) / 2 and not _is_roughly_sorted(read):
        shown, reads = _shown([key for key, _ in read]), tuple(map(hash, read[:_MOST]))
        return Order({}, shown, is_sorted=False, has_keys=False, reads=reads)
    shown = f"indices {', '.join(map(str, lanes[0][:3]))}"
    return Order(_fingerprints(lanes), shown, is_sorted, has_keys=False)


def _shown(keys: Sequence[Hashable]) -> str:
    # Once it is cut short, a password may no longer look like one.
    return f"keys {', '.join(redact(repr(key))[:60] for key in keys[:3])}"


def _spellings(keys: Sequence[Hashable]) -> Iterator[Sequence[Any]]:
    """Each way in which keys may ascend. Numbered files may be spread over class folders."""
    yield keys
    yield [*map(_natural, keys)]
    names = [*map(_file_name, keys)]
    if len({*names}) == len(keys):
        yield [*map(_natural, names)]


def _file_name(key: Hashable) -> Hashable:
    if isinstance(key, tuple):
        return tuple(map(_file_name, key))
    return os.path.basename(key) if isinstance(key, str | bytes | os.PathLike) else key


def _natural(key: object) -> object:
    if isinstance(key, tuple):
        return [*map(_natural, key)]
    if isinstance(key, bytes | os.PathLike):
        key = os.fsdecode(key)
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
        return any(_runs(spelled, most) <= most for spelled in _spellings(keys))
    except TypeError:
        return False


def _disorder(keys: Sequence[Hashable]) -> float:
    """The mean distance of a key from its sorted place. A shuffle's is a third of their number."""
    least = math.inf
    for spelled in _spellings(keys):
        with contextlib.suppress(TypeError):
            ranks = sorted(range(len(keys)), key=spelled.__getitem__)
            least = min(least, sum(abs(rank - at) for rank, at in enumerate(ranks)) / len(keys))
    return least


def _is_roughly_sorted(keys: Sequence[Hashable]) -> bool:
    """Requests overtake each other."""
    return _disorder(keys) < len(keys) / 5 or _is_sorted(keys, len(keys))


def _repeats(first: Order, later: Order) -> bool:
    if not first.reads:
        return _is_alike(first, later)
    places = {read: at for at, read in enumerate(first.reads)}
    again = [places[read] for read in later.reads if read in places]
    # Fewer come roughly in order by chance.
    return len(again) >= 2 * _FEWEST and _is_roughly_sorted(again)


def about_orders(orders: Sequence[Order | None]) -> Finding | None:
    """Of the epochs of one round."""
    if not (first := orders[0]):
        return None
    say_so = _SAY_SO + ", and if the dataset picks its own samples, key=" * (not first.has_keys)
    if all(order and order.is_sorted for order in orders):
        whose = "their stored order" if first.has_keys else "the dataset's order"
        return Finding.of(
            Code.NOT_SHUFFLED,
            f"the samples come in {whose} ({first.first}, ...)",
            f"shuffle them, with shuffle=True or a shuffle of the shards; {say_so}",
        )
    if orders[1:] and all(order and _repeats(first, order) for order in orders):
        return Finding.of(
            Code.SAME_ORDER,
            f"all {len(orders)} epochs had the same order ({first.first}, ...)",
            "call set_epoch() before each, in a loop over watch(), or put the epoch into the "
            f"shuffle's seed; {say_so}",
        )
    return None
