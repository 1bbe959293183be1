"""The bytes that an epoch delivered, as they are stored."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ...model.labels import CacheState
from ...model.traffic import Traffic

if TYPE_CHECKING:
    from ..datasets.outline import Outline

_COLD = 0.9
"""A cold epoch fetches at least this share of what it delivers."""
_SAMPLING = 0.25
"""How far a part of a dataset may lie below its mean size of a sample."""


class Volume(NamedTuple):
    bytes: int | None = None
    is_exact: bool = True
    """Otherwise it gives a rate, but proves no amplification."""
    cache: CacheState = CacheState.UNKNOWN


def least_fetched(index: Outline, samples: float) -> float:
    """What a cold loader cannot do without, for that many samples."""
    left_out = max(0, 1 - samples / len(index))
    return index.stored_bytes[0] * (1 - left_out) * (0.99 - min(left_out, _SAMPLING))


def measured(size: int, traffic: Traffic | None) -> Volume:
    if traffic is None:
        return Volume(size)
    is_cold = traffic.bytes_fetched >= _COLD * size
    return Volume(size, cache=CacheState.COLD if is_cold else CacheState.WARM)


def of_share(index: Outline, share: float, traffic: Traffic | None, slack: float = 0.0) -> Volume:
    """For a share of the dataset's samples. A loader may take every part of each, or only one."""
    least, most = (round(size * share) for size in index.stored_bytes)
    if traffic is None:
        return Volume(most)
    fetched = traffic.bytes_fetched
    if fetched >= _COLD * most and not slack:
        return Volume(most, cache=CacheState.COLD)
    # To leave parts out, it must have asked for every object. Otherwise it had some already.
    has_asked = traffic.requests["GET"] >= _COLD * index.objects * share
    if fetched >= _COLD * most or (has_asked and fetched >= (_COLD - slack) * least):
        return Volume(min(most, max(fetched, round(least * (1 - slack)))), cache=CacheState.COLD)
    return Volume(most, cache=CacheState.WARM)


def of_samples(index: Outline, samples: float, ranks: int, traffic: Traffic | None) -> Volume:
    """For samples that the audit has found to be the dataset's."""
    is_part = ranks == 1 and samples < _COLD * len(index)
    return of_share(index, samples / len(index), traffic, _SAMPLING * is_part)


def of_unknown_samples(index: Outline, traffic: Traffic | None) -> Volume:
    """For a whole epoch whose count could not be audited."""
    total, fetched = index.stored_bytes[1], traffic.bytes_fetched if traffic else 0
    if fetched >= _COLD * total:
        return measured(min(total, fetched), traffic)
    return Volume(fetched or None, is_exact=False)


def estimated(
    index: Outline | None, samples: int, complete: bool, traffic: Traffic | None
) -> Volume:
    """For a subset, a bounded run, or samples that are not the index's, such as those in chunks."""
    fetched = traffic.bytes_fetched if traffic else 0
    if index is None or not fetched:
        return Volume(fetched if complete and fetched else None, is_exact=False)
    total = index.stored_bytes[1]
    by_mean = total * samples // len(index)
    if not complete:  # it has fetched ahead, so that only the mean can tell
        is_likely = fetched >= (1 - _SAMPLING) * by_mean
        return Volume(min(by_mean, fetched) if is_likely else None, is_exact=False)
    if index.objects == len(index) and fetched >= _COLD * total:
        # Every object was read, and a sample is several of them or a part of one.
        is_repeated = samples > len(index) and fetched >= _COLD * by_mean
        if samples > len(index) and not is_repeated:
            return measured(min(total, fetched), traffic)
        return Volume(min(by_mean if is_repeated else total, fetched), is_exact=False)
    return Volume(min(by_mean, fetched), is_exact=False)
