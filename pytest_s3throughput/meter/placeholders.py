"""Checks that the data of each delivered sample came from the store.

A loader that catches an error and delivers zeros, or another sample, passes every count. But it
cannot deliver more samples than the objects that came hold.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..findings.requests import stem, suffix, without_side_files
from ..results.errors import AuditError, ThroughputError
from ..results.traffic import ABSENT, Failure
from ..results.units import plural
from .reads import Reads

if TYPE_CHECKING:
    from ..datasets.index import Index, Outline
    from .context import KnownDataset

_IF_CACHED = (
    'If it is served from a cache that was warm before the test, pass cache="warm". To compare '
    "revisions with a cold one each, put that cache under ~/.cache or in the temporary folder."
)


@dataclass(frozen=True)
class Claim:
    """What a loader claims to have delivered in one epoch, over all ranks."""

    samples: int
    """This leaves out those that a sampler repeats to make the ranks' shares equal."""
    complete: bool
    is_whole: bool
    """Whether the count has shown it to be an epoch of the whole dataset."""
    are_distinct: bool
    """Whether each sample is known to be a different one of the dataset's."""
    may_repeat: bool
    read_ahead: int
    """The samples that a DataLoader may have made and not delivered."""
    keys: Collection[Hashable] | None


def refuse_placeholders(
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
    account = None
    if dataset is not None:
        with contextlib.suppress(ThroughputError):  # A loader may read formats unknown here.
            account = _Account(claim, reads, dataset, outline)
    if account is None or (account.is_other_data() and not claim.is_whole):
        _check_without_dataset(claim, reads)
        return
    account.check_failed_reads()
    account.check_keys()
    account.check_balance()
    account.check_read_ahead()


class _Account:
    """What became of each of the dataset's objects."""

    def __init__(
        self, claim: Claim, reads: Reads, dataset: KnownDataset, outline: Outline | None
    ) -> None:
        self._claim = claim
        self._reads = reads
        self._dataset = dataset
        self._has_index = outline is not None or not dataset.has_shards
        """Without an index, a shard is taken for one sample, and no samples are added up."""
        self._companions: set[str] = set()
        """The objects that hold further parts of a sample, such as captions."""
        if outline is None:
            self._samples_in = dict.fromkeys(dataset.keys(), 1)
        else:
            keys = [dataset.prefix + name for name, _ in outline.files()]
            self._companions = set(keys[outline.objects :])
            counts = (len(outline.samples_of(number)) for number in range(outline.objects))
            self._samples_in = dict(zip(keys, counts, strict=False))
        self._suffixes = set(map(suffix, self._samples_in))
        self._lost = {key: failure for key, failure in reads.lost.items() if self._has(key)}
        self._has_any_come = any(map(self._has, reads.came))
        self._available = self._find_available()
        self._missing = [key for key in self._samples_in if key not in self._available]

    def _has(self, key: str) -> bool:
        return key in self._samples_in or key in self._companions

    def _find_available(self) -> set[str]:
        """Return the objects from which the loader may have taken samples."""
        came = self._reads.came & self._samples_in.keys()
        parts = set(map(stem, self._reads.came & self._companions))
        # A loader may take only a sample's caption, unless it always fetches both.
        if parts and not (came and all(stem(key) in parts for key in came)):
            came |= {key for key in self._samples_in if stem(key) in parts}
        # Some samples of a shard may have come before it broke off.
        return came if self._dataset.has_shards else came - self._lost.keys()

    def is_other_data(self) -> bool:
        """Return whether the loader reads other data than the dataset, and not just a manifest."""
        if self._has_any_come or self._lost:
            return False
        kinds = Counter(map(suffix, self._reads.came))
        return any(count > 1 or kind in self._suffixes for kind, count in kinds.items())

    def check_failed_reads(self) -> None:
        """Refuse a failed read if its epoch or batch was delivered as if nothing had happened."""
        reads = self._reads
        refused = self._lost.keys() & reads.lost_in_batches
        if self._claim.is_whole:
            has_dropped_none = self._claim.samples >= sum(self._samples_in.values())
            refused |= self._lost.keys() if has_dropped_none else self._lost.keys() & reads.lost_now
        if reads.lost_in_batches - refused and reads.is_all:
            refused |= self._misplaced() & reads.lost_in_batches
        if refused:
            raise _made_up(reads.lost[key] for key in refused)

    def check_keys(self) -> None:
        """Refuse a sample whose key says that it is from an object that never came."""
        reads = self._reads
        missing = self._lost.keys() - self._available
        if reads.sees_every_client and reads.is_all and not self._dataset.has_shards:
            missing.update(self._missing)
        if not (missing and self._matches):
            return
        keys = _sources_among(missing, self._matches, self._dataset.index(), self._dataset.prefix)
        if failures := [reads.lost[key] for key in keys if key in reads.lost]:
            raise _made_up(failures)
        if keys:
            raise self._never_fetched(keys)

    def check_balance(self) -> None:
        """Refuse more samples than the objects that came hold."""
        claim = self._claim
        if not self._reads.is_all or (self._has_any_come and not self._has_index):
            return
        excess = claim.samples - sum(self._samples_in[key] for key in self._available)
        if excess <= 0:
            return
        # A loader may make several samples of one, so an excess alone proves nothing.
        wrong_keys = self._wrong_keys()
        explained = sum(self._samples_in.get(key, 0) for key in self._lost)
        explained += len(wrong_keys) * max(self._samples_in.values(), default=1)
        is_explained = excess <= explained and (claim.complete or not claim.may_repeat)
        failures = list((self._lost or wrong_keys).values())
        has_only_failed = not self._has_any_come and any(map(self._was_for_data, failures))
        if failures and (is_explained or has_only_failed or (claim.complete and self._lost)):
            raise _made_up(failures, may_be_cached=not self._lost)
        if self._are_all_seen() and (claim.are_distinct or not self._has_any_come):
            raise self._never_fetched(self._missing)

    def check_read_ahead(self) -> None:
        """Refuse a bounded run in which samples that were read ahead may balance placeholders."""
        reads = self._reads
        if self._claim.complete or not reads.lost_untraced:
            return
        keys = self._lost.keys() & reads.lost_untraced
        # A loader that looks in several places may have been ended between two of them.
        looks_elsewhere = set(map(stem, reads.lost)) & set(map(stem, self._available))
        if reads.is_all and not looks_elsewhere:
            keys |= self._misplaced() & reads.lost_untraced
        if not keys or self._matches:  # With those, `check_keys` has told what was delivered.
            return
        first = reads.lost[min(keys)]
        raise AuditError(
            f"samples may have been made up: {plural(len(keys), 'object')} never came, such as "
            f"{first.key!r} ({first.cause}), and the run ended too early to show what the loader "
            "delivers in their place. Fix the keys, the permissions or the retries, or read a "
            "whole epoch. If the loader leaves such samples out, show that with a key= that gives "
            "each one's name."
        )

    @functools.cached_property
    def _matches(self) -> dict[int, tuple[str, bool]]:
        """What `match_keys` makes of the delivered keys, or nothing if they cannot be matched."""
        if self._claim.keys and self._has_index:
            with contextlib.suppress(ThroughputError):  # Indexing may take more than the cap.
                return match_keys(self._claim.keys, self._dataset.index())
        return {}

    def _misplaced(self) -> set[str]:
        """Return the failed reads that name an object which never came, but in a wrong place."""
        missing = set(map(stem, self._samples_in)) - set(map(stem, self._reads.came))
        return {key for key in self._wrong_keys() if stem(key) in missing}

    def _are_all_seen(self) -> bool:
        """Return whether an object that was not seen to come has not come.

        On a real store, that takes a loader which has no client but botocore, and reads most of
        the objects with it. One that reads a few may hand the rest to another program.
        """
        if self._reads.sees_every_client:
            return True
        return not self._reads.has_other_clients and len(self._available) > len(self._missing)

    def _wrong_keys(self) -> dict[str, Failure]:
        """Return the failed reads outside the dataset that may have been meant for its objects."""
        found_elsewhere = set(map(stem, self._available)) - set(map(stem, self._missing))
        others = {
            key: failure
            for key, failure in without_side_files(self._reads.lost, self._reads.came).items()
            if not self._has(key) and stem(key) not in found_elsewhere
        }
        for_data = {key: failure for key, failure in others.items() if self._was_for_data(failure)}
        is_only_client = self._has_any_come or not self._reads.has_other_clients
        may_have_any_name = is_only_client and not self._dataset.has_shards
        return others if may_have_any_name and not for_data else for_data

    def _was_for_data(self, failure: Failure) -> bool:
        """Return whether a failed read was surely no probe for an optional file."""
        had_no_answer = failure.is_final and not failure.status
        return had_no_answer or suffix(failure.key) in self._suffixes

    def _never_fetched(self, keys: list[str]) -> AuditError:
        if self._has_any_come:
            objects = plural(len(keys), "object")
            fact = f"it never fetched {objects} of the dataset, such as {keys[0]!r}"
        else:
            fact = "it read none of the dataset from the store"
        if failures := list((self._lost or self._wrong_keys()).values()):
            fact += f", and a read of {failures[0].key!r} failed ({failures[0].cause})"
        text = (
            f"samples were made up: the loader delivered {plural(self._claim.samples, 'sample')}, "
            f"but {fact}. If it catches errors, let them through. {_IF_CACHED}"
        )
        if self._has_any_come:
            text += " If it draws samples with replacement, pass resampled=True."
        return AuditError(text)


def _check_without_dataset(claim: Claim, reads: Reads) -> None:
    """Refuse a failed read where the reads show that the loader takes one object a sample."""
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
        "in their place. Let the loader's errors through, and fix the keys, the permissions or "
        "the retries."
    )
    return AuditError(f"{text} {_IF_CACHED}" if may_be_cached else text)


def match_keys(keys: Collection[Hashable], index: Index) -> dict[int, tuple[str, bool]]:
    """Return the name of each sample of the index, and whether a delivered key stands for it.

    Return nothing unless every key is one of the dataset's: a sample's own, or its object's.
    """
    namings = [index.key, index.name] if index.objects == len(index) else [index.key]
    for naming in namings:
        names = [naming(number) for number in range(len(index))]
        known = set(names)
        arrived = {_name_in(key, known) for key in keys}
        if None not in arrived:
            return {number: (name, name in arrived) for number, name in enumerate(names)}
    return {}


def _name_in(key: Hashable, names: set[str]) -> str | None:
    """Return the name that a key ends in, after any bucket or prefix."""
    parts = key.split("/") if isinstance(key, str) else []
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((ending for ending in endings if ending in names), None)


def _sources_among(
    objects: set[str], matches: dict[int, tuple[str, bool]], index: Index, prefix: str
) -> list[str]:
    """Return those of the objects from which, by its key, a sample was delivered."""
    sources = [
        (name, prefix + index.name(index.object_of(number)))
        for number, (name, has_arrived) in matches.items()
        if has_arrived
    ]
    # Samples in different shards may have the same key.
    elsewhere = {name for name, source in sources if source not in objects}
    return sorted({source for name, source in sources if name not in elsewhere})
