"""Names the samples that a user's loader did not deliver, or could not have delivered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..datasets.index import Index

_SHOWN = 3


def _match(keys: Collection[Hashable], index: Index) -> tuple[list[str], set[str]] | None:
    """Return the name of each sample, and the names that arrived.

    Return None unless every key is one of the dataset's: a sample's own, or its object's.
    """
    namings: list[Callable[[int], str]] = [index.key]
    if index.objects == len(index):
        namings.append(index.name)
    for naming in namings:
        names = [*map(naming, range(len(index)))]
        if (arrived := _among(keys, set(names))) is not None:
            return names, arrived
    return None


def delivered_from(objects: set[str], keys: Collection[Hashable], index: Index) -> list[str]:
    """Return those of the named objects from which, by its key, a sample was delivered."""
    if not (match := _match(keys, index)):
        return []
    names, arrived = match
    sources = {
        number: index.name(index.object_of(number))
        for number, name in enumerate(names)
        if name in arrived
    }
    # Samples in different shards may have the same key.
    elsewhere = {names[number] for number, source in sources.items() if source not in objects}
    return sorted({source for number, source in sources.items() if names[number] not in elsewhere})


def name_lost(keys: Collection[Hashable], index: Index) -> str:
    """Empty unless every key is one of the dataset's."""
    if match := _match(keys, index):
        names, arrived = match
        lost = [number for number, name in enumerate(names) if name not in arrived]
        if not lost:
            return ""
        text = f" Lost: {_some([repr(names[number]) for number in lost[:_SHOWN]], len(lost))}"
        if index.objects < len(index):
            shards = Counter(map(index.object_of, lost))
            parts = [
                f"{count:,} of {len(index.samples_of(shard)):,} in {index.name(shard)}"
                for shard, count in shards.most_common(_SHOWN)
            ]
            text += f"; {_some(parts, len(shards))}"
        return f"{text}."
    return ""


def _among(keys: Collection[Hashable], names: set[str]) -> set[str] | None:
    """The names that the keys stand for. A key may have a prefix or a bucket before its name."""
    found = set()
    for key in keys:
        parts = key.split("/") if isinstance(key, str) else []
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        if (name := next((ending for ending in endings if ending in names), None)) is None:
            return None
        found.add(name)
    return found


def _some(shown: list[str], count: int) -> str:
    return ", ".join(shown) + f" and {count - len(shown):,} more" * (count > len(shown))
