"""Checks that a user's loader delivered each sample once. The built-in ones check themselves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from ...model.errors import AuditError, SettingError
from ...model.units import plural
from .context import KnownDataset
from .options import Key

_SHARDING = (
    "This is what an iterable dataset does when every worker reads it in full. Split it by worker: "
    "enable_sharding=True for s3torchconnector, or torch.utils.data.get_worker_info()."
)


class KeyLog:
    def __init__(self, key: Key) -> None:
        self._key = key
        self.counts: Counter[Hashable] = Counter()

    def add(self, batch: Any, samples: int) -> None:
        keys: Any = self._key(batch) if callable(self._key) else batch[self._key]
        keys = keys.tolist() if hasattr(keys, "tolist") else keys
        keys = [keys] if isinstance(keys, str | bytes | int) else list(keys)
        if len(keys) != samples:
            raise SettingError(f"key= gave {plural(len(keys), 'key')} for a batch of {samples}")
        self.counts.update(keys)


@dataclass(frozen=True)
class Delivery:
    """What one epoch brought."""

    samples: int
    complete: bool
    workers: int
    batch_size: int
    keys: Counter[Hashable] | None = None
    drop_last: bool = False
    resampled: bool = False
    seen: Any = None
    """From a built-in loader: how often it sent each sample."""
    ranks: int = 1


def audit(shares: list[Delivery], expect: int | None, dataset: KnownDataset | None) -> bool:
    """Checks all ranks together. Returns whether each sample of the dataset is known to be in."""
    got = replace(
        shares[0],
        samples=sum(share.samples for share in shares),
        complete=all(share.complete for share in shares),
        keys=shares[0].keys and sum((share.keys or Counter() for share in shares), Counter()),
        ranks=len(shares),
    )
    if got.resampled:
        return False
    expected = expect
    if expected is None and got.seen is not None:
        expected = sum(int(share.seen.sum()) for share in shares if share.seen is not None)
    elif expected is None and dataset is not None and (got.complete or got.keys):
        expected = len(dataset)
    _check(got, expected, int if dataset is None else dataset.twin_keys)
    return got.complete and expect is None and dataset is not None and got.samples == expected


def _check(got: Delivery, expected: int | None, twin_keys: Callable[[], int]) -> None:
    if got.complete and expected is not None and got.samples > expected:
        raise AuditError(_too_many(got, expected))
    cycling = not got.complete and expected is not None and got.samples > expected
    if got.keys is not None:
        distinct_due = expected if cycling and expected else got.samples
        if len(got.keys) < distinct_due and len(got.keys) < distinct_due - twin_keys():
            key, times = got.keys.most_common(1)[0]
            cause = f" {_SHARDING}" if 1 < times == got.workers else ""
            raise AuditError(
                f"samples were duplicated: {got.samples:,} arrived with only {len(got.keys):,} "
                f"distinct keys, {key!r} {times} times.{cause} "
                "If that is meant, pass resampled=True."
            )
    if not got.complete or expected is None:
        return
    may_drop = (got.batch_size - 1) * max(got.workers, 1) * got.ranks
    if (missing := expected - got.samples) > (may_drop if got.drop_last else 0):
        remedy = "drop_last=True" if missing <= may_drop else f"expect={got.samples}"
        raise AuditError(
            f"samples are missing: the loader delivered {got.samples:,} of {expected:,}. "
            f"If that is meant, pass {remedy}."
        )


def _too_many(got: Delivery, expected: int) -> str:
    factor = got.samples / max(expected, 1)
    text = (
        f"samples were duplicated: the loader delivered {got.samples:,} of {expected:,}, "
        f"so it looks {factor:.3g} times as fast as it is."
    )
    if got.ranks > 1 and round(factor) == got.ranks:
        return f"{text} Each of the {got.ranks} ranks reads the whole dataset; split it by rank."
    if round(factor) > 1 and round(factor) in (got.workers, got.workers * got.ranks):
        return f"{text} It has {got.workers} workers. {_SHARDING}"
    return f"{text} If that is meant, pass expect={got.samples} or resampled=True."
