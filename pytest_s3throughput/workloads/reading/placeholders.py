"""Checks that the data of each delivered sample came from the store.

A loader that catches an error and delivers zeros, or another sample, passes every count. But it
cannot deliver more samples than the objects that came hold.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...model.errors import AuditError, ThroughputError
from ...model.reads import ABSENT, Failure
from ...model.units import plural
from ..findings.requests import stem, suffix, without_side_files
from .lost import delivered_from

if TYPE_CHECKING:
    from ..datasets.outline import Outline
    from .context import KnownDataset

_LET_THROUGH = "Let the loader's errors through, and mend the keys, the access or the retries."
_IF_CACHED = 'If it is served from a cache that was warm before the test, pass cache="warm".'


@dataclass(frozen=True)
class Reads:
    """What the store's side says of one epoch, and of the test before it."""

    came: set[str] = field(default_factory=set)
    """The keys of the objects that came, in whole or in part."""
    lost: dict[str, Failure] = field(default_factory=dict)
    """By key, a failed read that nothing made up for."""
    lost_now: set[str] = field(default_factory=set)
    """The keys that this loader lost in this epoch."""
    lost_in_batches: set[str] = field(default_factory=set)
    """The keys that were lost while a batch was made, which then was delivered in full."""
    sees_every_client: bool = False
    has_other_clients: bool = False
    """Whether a client other than botocore may be in use."""
    is_all: bool = False
    """False if the loader may have more than `came`, as from a cache that was warm already."""

    @property
    def are_unseen(self) -> bool:
        return self.is_all and not (self.sees_every_client or self.came)

    def __add__(self, other: Reads) -> Reads:
        return Reads(
            came=self.came | other.came,
            lost=self.lost | other.lost,
            lost_now=self.lost_now | other.lost_now,
            lost_in_batches=self.lost_in_batches | other.lost_in_batches,
            sees_every_client=self.sees_every_client and other.sees_every_client,
            has_other_clients=self.has_other_clients or other.has_other_clients,
            is_all=self.is_all and other.is_all,
        )


@dataclass(frozen=True)
class Claim:
    """What a loader claims to have delivered in one epoch, over all ranks."""

    samples: int
    """Without those that a sampler repeats to make the ranks' shares equal."""
    complete: bool
    is_whole: bool
    """Whether the count has shown it to be an epoch of the whole dataset."""
    are_distinct: bool
    """Whether each sample is known to be a different one of the dataset's."""
    may_repeat: bool
    read_ahead: int
    """The samples that a DataLoader may have made and not delivered."""
    keys: Collection[Hashable] | None


def check(
    claim: Claim, reads: Reads, dataset: KnownDataset | None, outline: Outline | None
) -> None:
    """Raise AuditError if a sample was delivered whose data never came.

    `outline` is None unless it is at hand, since making one may read every shard.
    """
    if not reads.lost:
        may_be_unseen = not reads.sees_every_client and (reads.has_other_clients or not reads.came)
        if dataset is None or may_be_unseen or not reads.is_all:
            return
        if len(reads.came) >= claim.samples and not (claim.is_whole or claim.keys):
            return  # This spares a bounded run the listing of a huge dataset.
    objects = None
    if dataset is not None:
        with contextlib.suppress(ThroughputError):  # A loader may read formats unknown here.
            objects = _Objects(dataset, outline, reads)
    if objects is None or (objects.are_left_for_others() and not claim.is_whole):
        _check_without_dataset(claim, reads)
    else:
        _check_failed_objects(claim, reads, objects)
        _check_keys(claim, reads, objects)
        _check_balance(claim, reads, objects)


class _Objects:
    """The dataset's objects, and what became of them."""

    def __init__(self, dataset: KnownDataset, outline: Outline | None, reads: Reads) -> None:
        self.dataset = dataset
        self._reads = reads
        self.has_index = outline is not None or not dataset.has_shards
        """Without one, a shard is taken for one sample, and no samples are added up."""
        self._companions: set[str] = set()
        if outline is None:
            self.samples = dict.fromkeys(dataset.keys(), 1)
        else:
            keys = [dataset.prefix + name for name, _ in outline.files()]
            self._companions = set(keys[outline.objects :])
            counts = (len(outline.samples_of(number)) for number in range(outline.objects))
            self.samples = dict(zip(keys, counts, strict=False))
        self.suffixes = set(map(suffix, self.samples))
        self.lost = {key: failure for key, failure in reads.lost.items() if self._has(key)}
        self.has_any_come = any(map(self._has, reads.came))
        self.available = self._available()

    def _has(self, key: str) -> bool:
        return key in self.samples or key in self._companions

    def _available(self) -> set[str]:
        """Return the objects from which the loader may have taken samples."""
        came = self._reads.came & self.samples.keys()
        parts = set(map(stem, self._reads.came & self._companions))
        # A loader may take only a sample's caption, unless it always fetches both.
        if parts and not (came and all(stem(key) in parts for key in came)):
            came |= {key for key in self.samples if stem(key) in parts}
        # Some samples of a shard may have come before it broke off.
        return came if self.dataset.has_shards else came - self.lost.keys()

    def are_all_seen(self) -> bool:
        """Return whether an object that was not seen to come has not come.

        On a real store, that takes a loader which has no client but botocore, and reads most of
        the objects with it. One that reads a few may hand the rest to another program.
        """
        if self._reads.sees_every_client:
            return True
        return not self._reads.has_other_clients and 2 * len(self.available) > len(self.samples)

    def are_left_for_others(self) -> bool:
        """Return whether the loader reads other data, and not just a manifest."""
        if self.has_any_come or self.lost:
            return False
        kinds = Counter(map(suffix, self._reads.came))
        return any(count > 1 or kind in self.suffixes for kind, count in kinds.items())

    def wrong_keys(self) -> dict[str, Failure]:
        """Return the failed reads outside the dataset that may have been meant for its objects."""
        is_only_client = self.has_any_come or not self._reads.has_other_clients
        may_have_any_name = is_only_client and not self.dataset.has_shards
        missing = set(map(stem, self.samples.keys() - self.available))
        found_elsewhere = set(map(stem, self.available)) - missing
        others = {
            key: failure
            for key, failure in without_side_files(self._reads.lost, self._reads.came).items()
            if not self._has(key) and stem(key) not in found_elsewhere
        }
        for_data = {key: failure for key, failure in others.items() if self.was_for_data(failure)}
        return others if may_have_any_name and not for_data else for_data

    def was_for_data(self, failure: Failure) -> bool:
        """Return whether a failed read was surely no probe for an optional file."""
        had_no_answer = failure.is_final and not failure.status
        return had_no_answer or suffix(failure.key) in self.suffixes


def _check_failed_objects(claim: Claim, reads: Reads, objects: _Objects) -> None:
    """Refuse a failed read if the epoch, or its batch, was delivered as if nothing had happened."""
    refused = objects.lost.keys() & reads.lost_in_batches
    if claim.is_whole:
        has_dropped_none = claim.samples >= sum(objects.samples.values())
        refused |= objects.lost.keys() if has_dropped_none else objects.lost.keys() & reads.lost_now
    if reads.lost_in_batches - refused and reads.is_all:
        missing = set(map(stem, objects.samples)) - set(map(stem, reads.came))
        wrong = objects.wrong_keys().keys() & reads.lost_in_batches
        refused |= {key for key in wrong if stem(key) in missing}
    if refused:
        raise _made_up(reads.lost[key] for key in refused)


def _check_keys(claim: Claim, reads: Reads, objects: _Objects) -> None:
    """Refuse a sample whose key says that it is from an object that never came."""
    missing = objects.lost.keys() - objects.available
    if reads.sees_every_client and reads.is_all and not objects.dataset.has_shards:
        missing |= objects.samples.keys() - objects.available
    if not (claim.keys and missing and objects.has_index):
        return
    prefix = objects.dataset.prefix
    names = []
    with contextlib.suppress(ThroughputError):  # Indexing may take more than the cap allows.
        wanted = {key.removeprefix(prefix) for key in missing}
        names = delivered_from(wanted, claim.keys, objects.dataset.index())
    keys = [prefix + name for name in names]
    if failures := [reads.lost[key] for key in keys if key in reads.lost]:
        raise _made_up(failures)
    if keys:
        raise _never_fetched(claim, objects, keys)


def _check_balance(claim: Claim, reads: Reads, objects: _Objects) -> None:
    """Refuse more samples than the objects that came hold."""
    if not reads.is_all or (objects.has_any_come and not objects.has_index):
        return
    excess = claim.samples - sum(objects.samples[key] for key in objects.available)
    if excess <= 0:
        return
    # A loader may make several samples of one, so an excess alone proves nothing.
    wrong = objects.wrong_keys()
    explained = sum(objects.samples.get(key, 0) for key in objects.lost)
    explained += len(wrong) * max(objects.samples.values(), default=1)
    is_explained = excess <= explained and (claim.complete or not claim.may_repeat)
    failures = [*(objects.lost or wrong).values()]
    has_only_failed = not objects.has_any_come and any(map(objects.was_for_data, failures))
    if failures and (is_explained or has_only_failed or (claim.complete and objects.lost)):
        raise _made_up(failures, may_be_cached=not objects.lost)
    if objects.are_all_seen() and (claim.are_distinct or not objects.has_any_come):
        missing = [key for key in objects.samples if key not in objects.available]
        raise _never_fetched(claim, objects, missing)


def _check_without_dataset(claim: Claim, reads: Reads) -> None:
    """The reads themselves must show that the loader takes one object for each sample."""
    lost = without_side_files(reads.lost, reads.came)
    if not lost:
        return
    kinds = Counter(map(suffix, reads.came))
    lost_kinds = set(map(suffix, lost))
    # A file that is the only one of its kind is a manifest. A sample's parts count once.
    data = [key for key in reads.came if kinds[suffix(key)] > 1 or suffix(key) in lost_kinds]
    came = len({key.removesuffix(suffix(key)) for key in data if key not in reads.lost})
    asked = came + len(lost)
    if reads.is_all and came < claim.samples <= asked:
        raise _made_up(lost.values(), may_be_cached=True)
    is_one_each = reads.is_all and claim.samples <= asked <= claim.samples + claim.read_ahead
    found_elsewhere = set(map(stem, reads.came - reads.lost.keys()))
    refused = [
        failure
        for key, failure in lost.items()
        if key in reads.lost_in_batches
        and kinds[suffix(key)]
        and (failure.status not in ABSENT or (is_one_each and stem(key) not in found_elsewhere))
    ]
    if refused:
        raise _made_up(refused)


def _made_up(failures: Iterable[Failure], may_be_cached: bool = False) -> AuditError:
    by_time = sorted(failures, key=lambda failure: failure.at)
    first = by_time[0]
    text = (
        f"samples were made up: {plural(len(by_time), 'object')} never came, such as "
        f"{first.key!r} ({first.cause}), and the loader delivered placeholders or other samples "
        f"in their place. {_LET_THROUGH}"
    )
    return AuditError(f"{text} {_IF_CACHED}" if may_be_cached else text)


def _never_fetched(claim: Claim, objects: _Objects, keys: list[str]) -> AuditError:
    if objects.has_any_come:
        fact = f"it never fetched {plural(len(keys), 'object')} of the dataset, such as {keys[0]!r}"
    else:
        fact = "it read none of the dataset from the store"
    text = (
        f"samples were made up: the loader delivered {plural(claim.samples, 'sample')}, but {fact}"
        f"{_first_cause(objects.lost or objects.wrong_keys())}. If it catches errors, let them "
        f"through. {_IF_CACHED}"
    )
    if objects.has_any_come:
        text += " If it draws samples with replacement, pass resampled=True."
    return AuditError(text)


def _first_cause(lost: Mapping[str, Failure]) -> str:
    failure = next(iter(lost.values()), None)
    return f", and a read of {failure.key!r} failed ({failure.cause})" if failure else ""
