"""How many samples a batch holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..model.errors import SettingError


def counter_for(loader: object, given: Callable[[Any], int] | int | None) -> Callable[[Any], int]:
    if given is not None:
        return lambda batch: int(given(batch) if callable(given) else given)
    collate = getattr(getattr(loader, "collate_fn", None), "__name__", "")
    return count_collated if collate == "default_collate" else count_samples


def count_samples(batch: Any) -> int:
    count = _count(batch)
    if count is None:
        raise SettingError(
            f"cannot count the samples in a batch of type {type(batch).__name__}; "
            "pass count=, a function of the batch or a number"
        )
    return count


def _count(batch: Any) -> int | None:
    shape = getattr(batch, "shape", None)
    if shape is not None:
        return int(shape[0]) if len(shape) else None
    if isinstance(batch, list):
        return _columns(batch) or len(batch)
    if isinstance(batch, dict | Mapping):
        batch = tuple(batch.values())
    if isinstance(batch, tuple):
        for part in batch:
            if (count := _count(part)) is not None:
                return count
        return None
    return len(batch) if isinstance(batch, range) else None


def _columns(parts: list[Any]) -> int | None:
    """The batch size if `parts` is [inputs, labels], which is how DataLoader collates tuples.

    Like arrays are samples. Columns differ in shape or type, and agree in length.
    """
    if not 0 < len(parts) <= 8:
        return None
    shapes = [getattr(part, "shape", None) for part in parts]
    if all(shape is None for shape in shapes):
        return None
    lengths = {
        len(part) if shape is None and isinstance(part, list | tuple) else _count(part)
        for part, shape in zip(parts, shapes, strict=True)
    }
    kinds = {
        (None if shape is None else len(shape), str(getattr(part, "dtype", "")))
        for part, shape in zip(parts, shapes, strict=True)
    }
    return lengths.pop() if len(lengths) == 1 and len(kinds) > 1 else None


def count_collated(batch: Any) -> int:
    """For a DataLoader with torch's own collation, whose lists are always columns."""
    if isinstance(batch, list) and batch and not isinstance(batch[0], str | bytes):
        return len(batch[0]) if isinstance(batch[0], tuple) else count_collated(batch[0])
    return count_samples(batch)
