"""Checks that a user's loader delivered each sample once, and took its data from the store.

The built-in loaders check themselves.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..findings.requests import stem, suffix, without_side_files
from ..results.errors import AuditError, MissingPartError, ThroughputError
from ..results.traffic import ABSENT, Failure
from ..results.units import plural
from .counting import INDICES, Tally
from .loaders import Shard
from .reads import Reads

if TYPE_CHECKING:
    from ..datasets.index import Index, Outline
    from .context import KnownDataset

_IN_PROPORTION = 0.1
"""Samples vary in size, so a share of them may differ this much from its share of the bytes."""
_MOST_NAMED = 3
"""A message names at most this many lost samples, and as many shards."""
_SHARDING = (
    "This is what an iterable dataset does when every worker reads it in full. Split it by worker: "
    "enable_sharding=True for s3torchconnector, or torch.utils.data.get_worker_info()."
)


@dataclass(frozen=True)
class Delivery:
    """What one rank delivered in one epoch, or all ranks together."""

    tally: Tally
    complete: bool
    workers: int
    batch_size: int
    keys: Counter[Hashable] | None = None
    drop_last: bool = False
    resampled: bool = False
    seen: Any = None
    """How often a built-in loader sent each sample."""
    shard: Shard | None = None
    ranks: int = 1
    tokens: float | None = None
    bytes_fetched: int = 0
    reads: Reads = field(default_factory=Reads)
    items: int | None = None
    """The number of indices in a DataLoader's epoch. Workers that get indices cannot overlap."""
    has_one_sample_an_index: bool = False
    batches_ahead: int = 0

    @property
    def samples(self) -> int:
        return self.tally.samples

    @property
    def droppable(self) -> int:
        """Return the most samples that dropping each worker's last batch can lose."""
        return (self.batch_size - 1) * max(self.workers, 1) * self.ranks


class Audited(NamedTuple):
    """What the audit of an epoch's count has established."""

    reading: str | None = None
    """The expression of the count that added up, such as `len(batch)`."""
    of_dataset: bool = False
    """Whether each of the dataset's samples came once, apart from padding and dropping."""
    total: int | None = None
    """The number of samples that were expected, in the way that this loader cuts the data."""
    doubt: str = ""
    """Why the count could not be audited."""
    is_by_tokens: bool = False
    """Whether only the epoch's tokens were audited, which any count of samples passes."""


def audit(shares: list[Delivery], expect: int | None, dataset: KnownDataset | None) -> Audited:
    """Raise AuditError if the ranks together lost or duplicated samples."""
    got = _together(shares)
    if got.resampled:
        return Audited()
    shards = _shards(shares)
    due = Audited(total=expect)
    if expect is None and got.seen is not None:
        due = Audited(
            total=sum(int(share.seen.sum()) for share in shares if share.seen is not None)
        )
    elif expect is None and dataset is not None and (got.complete or got.keys):
        due = _due_from(dataset, got, shards)
    expected = due.total
    if got.seen is not None:  # That is the built-in loader's own count, and not the dataset's.
        due = due._replace(total=None)
    if not got.complete or expected is None:
        _check_keys(got, expected, shards, dataset)
        return due
    reading = _fitting_reading(got, expected, shards)
    padding = _padding(shards) if _are_of(shards, expected) else 0
    if reading is None and got.samples > expected + padding:
        raise AuditError(_too_many(got, expected))
    _check_keys(got, expected, shards, dataset)
    if reading is None:
        raise AuditError(_too_few(got, expected, shards, None if expect else dataset))
    of_dataset = expect is None and dataset is not None
    return due._replace(reading=reading, of_dataset=of_dataset)


def _together(shares: list[Delivery]) -> Delivery:
    """Add up the deliveries of all ranks."""
    tallies = [share.tally for share in shares]
    rivals = {
        name: sum(tally.confirmed_as(name).samples for tally in tallies)
        for name in dict.fromkeys(name for tally in tallies for name in tally.rivals)
    }
    doubt = next((tally.doubt for tally in tallies if tally.doubt), None)
    samples = sum(tally.samples for tally in tallies)
    keys = shares[0].keys
    if keys is not None:
        keys = sum((share.keys or Counter() for share in shares), Counter())
    return replace(
        shares[0],
        tally=Tally(samples, tallies[0].expression, doubt, rivals),
        complete=all(share.complete for share in shares),
        keys=keys,
        ranks=len(shares),
        tokens=sum(share.tokens or 0 for share in shares) or None,
        bytes_fetched=sum(share.bytes_fetched for share in shares),
        reads=sum((share.reads for share in shares[1:]), shares[0].reads),
    )


def _shards(shares: list[Delivery]) -> list[Shard]:
    """Return each rank's part, or nothing unless their samplers split one dataset among them."""
    shards = [share.shard for share in shares if share.shard and share.shard.replicas > 1]
    if len(shards) < len(shares) or len({(shard.dataset, shard.replicas) for shard in shards}) > 1:
        return []
    rank, times = Counter(shard.rank for shard in shards).most_common(1)[0]
    if times > 1 and len(shards) == shards[0].replicas:
        raise AuditError(
            f"samples were duplicated: {times} ranks gave their {shards[0].sampler} rank={rank}, "
            "so they read the same part of the dataset"
        )
    return shards if times == 1 else []


def _are_of(shards: list[Shard], dataset_length: int) -> bool:
    return bool(shards) and shards[0].dataset == dataset_length


def _samples_in(shards: list[Shard]) -> int:
    return sum(shard.samples for shard in shards)


def _padding(shards: list[Shard]) -> int:
    """Return how many samples the samplers repeat, so that all ranks get the same number."""
    return max(0, _samples_in(shards) - shards[0].dataset) if shards else 0


def _due_from(dataset: KnownDataset, got: Delivery, shards: list[Shard]) -> Audited:
    """Return the samples that the dataset holds, as this loader cuts it up."""
    try:
        outline = dataset.outline()
    except MissingPartError as error:
        return Audited(doubt=str(error) if got.complete else "")
    samples = len(outline)
    remarks = outline.remarks
    if not got.complete:
        fewest = min([samples, *(files for _, files in remarks.manifests)])
        return Audited(total=None if remarks.doubt else fewest)
    tokens = got.tokens if remarks.tokens else None
    # If the loader cuts sequences to another length, its count could match only by chance.
    if tokens and abs(tokens / got.samples - remarks.sequence_length) > 1:
        return _due_by_tokens(got, tokens, outline, shards)
    workers = max(got.workers, 1) if got.items is None else 1
    if got.samples in (samples * workers, samples * got.ranks, samples * workers * got.ranks):
        return Audited(total=samples)
    for count in (samples, *remarks.other_counts(samples)):
        if _fitting_reading(got, count, shards) is not None:
            return Audited(total=count)
    if tokens:
        return _due_by_tokens(got, tokens, outline, shards)
    doubt = remarks.doubt
    if got.tokens and not doubt:
        doubt = "a loader of tokens may pack or split the dataset's samples"
    # If it fetched the same share of the bytes, the loader's samples are the index's after all.
    share = got.samples / samples
    gaps = (abs(got.bytes_fetched / max(size, 1) - share) for size in outline.stored_bytes)
    if doubt and min(gaps) > _IN_PROPORTION * share:
        return Audited(doubt=doubt)
    return Audited(total=remarks.likeliest_count(samples, got.samples))


def _due_by_tokens(got: Delivery, tokens: float, outline: Outline, shards: list[Shard]) -> Audited:
    """Audit the tokens of a loader that cuts sequences in its own way."""
    share = _samples_in(shards) / shards[0].dataset if shards else 1
    total = round(share * outline.remarks.tokens)
    length = tokens / got.samples
    # However it cuts them, it can gain or lose one token a sample, and one sample a file.
    slack = got.samples + outline.objects * length
    dropped = got.droppable * length if got.drop_last else 0
    if not total - slack - dropped <= tokens <= total + slack:
        what = "duplicated" if tokens > total else "lost"
        raise AuditError(
            f"tokens were {what}: the loader delivered {tokens:,.0f} of {total:,}. "
            f"If that is meant, pass expect={got.samples}."
        )
    return Audited(total=shards[0].dataset if shards else got.samples, is_by_tokens=True)


def _fitting_reading(got: Delivery, expected: int, shards: list[Shard]) -> str | None:
    """Return the expression of the count that adds up to what was expected, if any does."""

    def fits(samples: int) -> bool:
        if _are_of(shards, expected):
            if samples == _samples_in(shards):
                return True
            if shards[0].is_stock:
                return False
        return 0 <= expected - samples <= (got.droppable if got.drop_last else 0)

    if fits(got.samples):
        return got.tally.expression
    copies = (got.workers, got.ranks, got.workers * got.ranks)
    if any(got.samples == expected * number for number in copies):
        return None  # A smaller count adds up by chance if every worker delivers everything.
    for expression, samples in got.tally.rivals.items():
        # The loader's indices add up even if samples were filtered out.
        hides_loss = expression == INDICES and samples > got.samples
        if fits(samples) and not hides_loss:
            return expression
    return None


def _check_keys(
    got: Delivery, expected: int | None, shards: list[Shard], dataset: KnownDataset | None
) -> None:
    """Raise AuditError if fewer distinct keys arrived than samples."""
    if got.keys is None:
        return
    if got.complete:
        due = got.samples - _padding(shards)
    else:  # A bounded run may have gone round an endless loader.
        due = min(got.samples, expected or got.samples)
    distinct = len(got.keys)
    if distinct >= due or (dataset is not None and distinct >= due - dataset.twin_keys()):
        return
    key, times = got.keys.most_common(1)[0]
    cause = ""
    if got.shard and got.ranks > 1:
        cause = f" The {got.shard.sampler} needs the same seed and epoch on every rank."
    elif 1 < times == got.workers:
        cause = f" {_SHARDING}"
    raise AuditError(
        f"samples were duplicated: {got.samples:,} arrived with only {distinct:,} "
        f"distinct keys, {key!r} {times} times.{cause} If that is meant, pass resampled=True."
    )


def _miscount(tally: Tally) -> str:
    if tally.doubt:
        return f"The batches may have been miscounted: {tally.doubt}."
    return (
        f"The batches may have been miscounted, as {tally.expression}: "
        "pass count=, a function that gives the samples in a batch."
    )


def _too_few(
    got: Delivery, expected: int, shards: list[Shard], dataset: KnownDataset | None
) -> str:
    """Explain a shortfall. `dataset` is None unless the whole of it was expected."""
    text = f"samples are missing: the loader delivered {got.samples:,} of {expected:,}"
    is_sharded = _are_of(shards, expected)
    if is_sharded:
        if got.samples > _samples_in(shards):  # That is more than this rank's part.
            return _too_many(got, _samples_in(shards))
        text += f", where its {shards[0].sampler} gives {_samples_in(shards):,}"
    # If there is one sample for each shard, whole shards may have been counted as samples.
    is_by_shard = dataset is not None and got.samples == dataset.outline().objects < expected
    may_be_dropped = expected - got.samples <= got.droppable and not (got.drop_last or is_sharded)
    if is_sharded and got.samples == expected:  # So expect= would not help.
        text += " with its padding."
    elif may_be_dropped and not got.tally.rivals:
        text += ". If that is meant, pass drop_last=True."
    elif got.tally.doubt or (is_by_shard and got.tally.expression):
        text += f". {_miscount(got.tally)}"
    else:
        text += f". If that is meant, pass expect={got.samples}."
    if got.keys and dataset is not None:
        with contextlib.suppress(ThroughputError):  # Indexing may take more than the cap allows.
            text += _name_lost(got.keys, dataset.index())
    return text


def _name_lost(keys: Counter[Hashable], index: Index) -> str:
    """Name some lost samples and their shards, if every key is one of the dataset's."""
    samples = _match_keys(keys, index)
    lost = {number: name for number, (name, has_arrived) in samples.items() if not has_arrived}
    if not lost:
        return ""
    text = _first_few([repr(name) for name in lost.values()])
    if index.objects < len(index):
        shards = [
            f"{count:,} of {len(index.samples_of(shard)):,} in {index.name(shard)}"
            for shard, count in Counter(map(index.object_of, lost)).most_common()
        ]
        text += f"; {_first_few(shards)}"
    return f" Lost: {text}."


def _first_few(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMED])
    return f"{text} and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else text


def _too_many(got: Delivery, expected: int) -> str:
    factor = got.samples / max(expected, 1)
    copies = round(factor)
    text = (
        f"samples were duplicated: the loader delivered {got.samples:,} of {expected:,}, "
        f"so it looks {factor:.3g} times as fast as it is."
    )
    doubt = f" {_miscount(got.tally)}" if got.tally.doubt else ""
    if copies > 1 and copies == got.ranks:
        cause = f"Each of the {got.ranks} ranks reads the whole dataset; split it by rank."
        return f"{text} {cause}{doubt}"
    if copies > 1 and copies in (got.workers, got.workers * got.ranks):
        return f"{text} It has {got.workers} workers. {_SHARDING}{doubt}"
    if doubt:
        text = f"the loader seems to have delivered {got.samples:,} of {expected:,} samples."
        return f"{text}{doubt} If they were counted right, samples were duplicated."
    return f"{text} If that is meant, pass expect={got.samples} or resampled=True."


# Placeholders. A loader that catches an error and delivers zeros, or another sample, passes every
# count. But it cannot deliver more samples than there are in the objects that came.

_IF_CACHED = (
    'If it is served from a cache that was warm before the test, pass cache="warm". To compare '
    "revisions with a cold one each, put that cache under ~/.cache or in the temporary folder."
)


def audit_reads(
    shares: list[Delivery],
    audited: Audited,
    is_whole: bool,
    dataset: KnownDataset | None,
    outline: Outline | None,
) -> None:
    """Raise AuditError if a sample was delivered whose data never came from the store.

    `is_whole` says that the count has shown the epoch to be of the whole dataset. `outline` is
    None unless it is at hand, since making one may read every shard.
    """
    got = _together(shares)
    reads = got.reads
    samples = _fewest_stored(got, audited, outline if is_whole else None)
    are_distinct = _draws_each_once(got, _shards(shares), outline) or is_whole
    if not reads.lost:
        may_be_unseen = not reads.sees_every_client and (reads.has_other_clients or not reads.came)
        if dataset is None or may_be_unseen or not reads.is_all:
            return
        if len(reads.came) >= samples and not (is_whole or got.keys):
            return  # This spares a bounded run the listing of a huge dataset.
    account = None
    if dataset is not None:
        with contextlib.suppress(ThroughputError):  # A loader may read formats unknown here.
            account = _Account(got, samples, dataset, outline)
    if account is None or (account.is_other_data() and not is_whole):
        _check_without_dataset(got, samples)
        return
    account.check_failed_reads(is_whole)
    account.check_keys()
    account.check_balance(are_distinct)
    account.check_read_ahead()


def _fewest_stored(got: Delivery, audited: Audited, whole: Outline | None) -> int:
    """Return the fewest stored samples from which the epoch can have been made."""
    if audited.reading is None:
        samples = min([got.samples, *got.tally.rivals.values()])
    else:
        samples = got.tally.confirmed_as(audited.reading).samples
    if shard := got.shard:  # Its sampler repeats some, to make the ranks' shares equal.
        samples -= max(0, shard.samples * shard.replicas - shard.dataset)
    samples = max(samples, 1)
    if whole and audited.total:  # The loader may cut the dataset more finely.
        stored = whole.remarks.files_behind(audited.total, len(whole))
        return min(samples, samples * stored // audited.total)
    return samples


def _draws_each_once(got: Delivery, shards: list[Shard], outline: Outline | None) -> bool:
    """Return whether the samplers show that each sample is a different one of the dataset's."""
    if outline is None or got.resampled or not got.has_one_sample_an_index:
        return False
    has_every_index = len(outline) == (got.shard.dataset if got.shard else got.items)
    return has_every_index and (got.ranks == 1 or bool(shards))


class _Account:
    """What became of each of the dataset's objects."""

    def __init__(
        self, got: Delivery, samples: int, dataset: KnownDataset, outline: Outline | None
    ) -> None:
        reads = got.reads
        self._got = got
        self._samples = samples
        self._reads = reads
        self._dataset = dataset
        self._has_index = outline is not None or not dataset.has_shards
        """Whether the samples in each object are known. If not, a shard counts as one sample."""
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

    def check_failed_reads(self, is_whole: bool) -> None:
        """Refuse a failed read if its epoch or batch was delivered as if nothing had happened."""
        reads = self._reads
        refused = self._lost.keys() & reads.lost_in_batches
        if is_whole:
            has_dropped_none = self._samples >= sum(self._samples_in.values())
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

    def check_balance(self, are_distinct: bool) -> None:
        """Refuse more samples than there are in the objects that came."""
        got = self._got
        if not self._reads.is_all or (self._has_any_come and not self._has_index):
            return
        excess = self._samples - sum(self._samples_in[key] for key in self._available)
        if excess <= 0:
            return
        # A loader may make several samples of one, so an excess alone proves nothing.
        wrong_keys = self._wrong_keys()
        explained = sum(self._samples_in.get(key, 0) for key in self._lost)
        explained += len(wrong_keys) * max(self._samples_in.values(), default=1)
        is_explained = excess <= explained and (got.complete or not got.resampled)
        failures = list((self._lost or wrong_keys).values())
        has_only_failed = not self._has_any_come and any(map(self._was_for_data, failures))
        if failures and (is_explained or has_only_failed or (got.complete and self._lost)):
            raise _made_up(failures, may_be_cached=not self._lost)
        if self._are_all_seen() and (are_distinct or not self._has_any_come):
            raise self._never_fetched(self._missing)

    def check_read_ahead(self) -> None:
        """Refuse a bounded run in which samples that were read ahead may balance placeholders."""
        reads = self._reads
        if self._got.complete or not reads.lost_untraced:
            return
        keys = self._lost.keys() & reads.lost_untraced
        # A loader that looks in several places may have been ended between two of them.
        looks_elsewhere = set(map(stem, reads.lost)) & set(map(stem, self._available))
        if reads.is_all and not looks_elsewhere:
            keys |= self._misplaced() & reads.lost_untraced
        if not keys or self._matches:  # With matches, `check_keys` has seen what was delivered.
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
        """What `_match_keys` makes of the delivered keys, or nothing if they cannot be matched."""
        if self._got.keys and self._has_index:
            with contextlib.suppress(ThroughputError):  # Indexing may take more than the cap.
                return _match_keys(self._got.keys, self._dataset.index())
        return {}

    def _misplaced(self) -> set[str]:
        """Return the failed reads that name an object which never came, but in a wrong place."""
        missing = set(map(stem, self._samples_in)) - set(map(stem, self._reads.came))
        return {key for key in self._wrong_keys() if stem(key) in missing}

    def _are_all_seen(self) -> bool:
        """Return whether every read was seen, so that an object without one has not come.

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
            f"samples were made up: the loader delivered {plural(self._samples, 'sample')}, "
            f"but {fact}. If it catches errors, let them through. {_IF_CACHED}"
        )
        if self._has_any_come:
            text += " If it draws samples with replacement, pass resampled=True."
        return AuditError(text)


def _check_without_dataset(got: Delivery, samples: int) -> None:
    """Refuse a failed read where the reads show that the loader takes one object a sample."""
    reads = got.reads
    lost = without_side_files(reads.lost, reads.came)
    if not lost:
        return
    kinds = Counter(map(suffix, reads.came))
    lost_kinds = set(map(suffix, lost))
    # A file that is the only one of its kind is a manifest. A sample's parts count once.
    data = [key for key in reads.came if kinds[suffix(key)] > 1 or suffix(key) in lost_kinds]
    came = len({key.removesuffix(suffix(key)) for key in data if key not in reads.lost})
    asked = came + len(lost)
    if reads.is_all and came < samples <= asked:
        raise _made_up(lost.values(), may_be_cached=True)
    read_ahead = 0 if got.complete else got.batches_ahead * got.batch_size * got.ranks
    is_one_each = reads.is_all and samples <= asked <= samples + read_ahead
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


def _match_keys(keys: Collection[Hashable], index: Index) -> dict[int, tuple[str, bool]]:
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
    """Return which of these objects hold a sample whose key was delivered."""
    sources = [
        (name, prefix + index.name(index.object_of(number)))
        for number, (name, has_arrived) in matches.items()
        if has_arrived
    ]
    # Samples in different shards may have the same key.
    elsewhere = {name for name, source in sources if source not in objects}
    return sorted({source for name, source in sources if name not in elsewhere})
