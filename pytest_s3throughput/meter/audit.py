"""Checks that a user's loader delivered each sample once. The built-in ones check themselves."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..findings.requests import stem, suffix, without_side_files
from ..results.errors import AuditError, MissingPartError, ThroughputError
from ..results.traffic import ABSENT, Failure
from ..results.units import plural
from .context import KnownDataset
from .counting import BY_LOADER, Tally
from .loaders import Shard

if TYPE_CHECKING:
    from ..datasets.index import Index, Outline
    from .context import KnownDataset


# Names the samples that a user's loader did not deliver, or could not have delivered.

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


# Checks that the data of each delivered sample came from the store.
#
# A loader that catches an error and delivers zeros, or another sample, passes every count. But it
# cannot deliver more samples than the objects that came hold.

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
        _check_keys_were_read(claim, reads, objects)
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


def _check_keys_were_read(claim: Claim, reads: Reads, objects: _Objects) -> None:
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


_IN_PROPORTION = 0.1
_SHARDING = (
    "This is what an iterable dataset does when every worker reads it in full. Split it by worker: "
    "enable_sharding=True for s3torchconnector, or torch.utils.data.get_worker_info()."
)


@dataclass(frozen=True)
class Delivery:
    """What one epoch brought."""

    tally: Tally
    complete: bool
    workers: int
    batch_size: int
    keys: Counter[Hashable] | None = None
    drop_last: bool = False
    resampled: bool = False
    seen: Any = None
    """From a built-in loader: how often it sent each sample."""
    shard: Shard | None = None
    ranks: int = 1
    is_indexed: bool = False
    """Whether a sampler hands out the work, so that no two workers can repeat each other."""
    tokens: int | None = None
    bytes_fetched: int = 0
    reads: Reads = field(default_factory=Reads)
    items: int | None = None
    """The indices of a DataLoader's whole epoch."""
    has_one_sample_an_index: bool = False
    batches_ahead: int = 0

    @property
    def samples(self) -> int:
        return self.tally.samples


class Audited(NamedTuple):
    reading: str | None = None
    """The way of counting that the epoch's length bears out."""
    of_dataset: bool = False
    """Whether the samples are known to be the dataset's, each once but for padding and dropping."""
    total: int | None = None
    """The dataset's samples, as this loader cuts them."""
    doubt: str = ""
    """Why the count was not audited, although it was to be."""


class _Due(NamedTuple):
    samples: int | None
    doubt: str = ""


def audit(shares: list[Delivery], expect: int | None, dataset: KnownDataset | None) -> Audited:
    """Checks all ranks together."""
    got = _together(shares)
    if got.resampled:
        return Audited()
    expected, doubt, shards = expect, "", _shards(shares)
    if expected is None and got.seen is not None:
        expected = sum(int(share.seen.sum()) for share in shares if share.seen is not None)
    elif expected is None and dataset is not None and (got.complete or got.keys):
        expected, doubt = _due(got, dataset, shards)
    due = sum(shard.samples for shard in shards)
    padding = max(0, due - shards[0].dataset) if shards else 0
    reading = None
    if got.complete and expected is not None:
        reading = _fitting_reading(got, expected, shards)
        if reading is None and got.samples > expected + padding * (due - padding == expected):
            raise AuditError(_too_many(got, expected))
    if got.keys is not None:
        twins = int if dataset is None else dataset.twin_keys
        _check_keys(got, got.keys, expected, padding if got.complete else 0, twins)
    if got.complete and expected is not None and reading is None:
        whole = None if expect else dataset
        text = _too_few(got, expected, shards, whole.outline() if whole else None)
        with contextlib.suppress(ThroughputError):  # naming them may take more than the cap allows
            text += name_lost(got.keys, whole.index()) if got.keys and whole else ""
        raise AuditError(text)
    of_dataset = reading is not None and expect is None and dataset is not None
    return Audited(reading, of_dataset, expected if got.seen is None else None, doubt)


def audit_reads(
    shares: list[Delivery],
    audited: Audited,
    is_whole: bool,
    dataset: KnownDataset | None,
    outline: Outline | None,
) -> None:
    """Check that the samples which `audit` has counted came from the store."""
    got = _together(shares)
    samples = got.tally.by(audited.reading) if audited.reading else got.tally.fewest or got.samples
    if shard := got.shard:
        padding = max(0, shard.samples * shard.replicas - shard.dataset)
        samples = max(1, samples - padding)
    length = None if outline is None else len(outline)
    if is_whole and length and audited.total:  # The loader may cut the dataset more finely.
        samples = min(samples, samples * length // audited.total)
    has_every_index = length is not None and length == (shard.dataset if shard else got.items)
    is_split = got.ranks == 1 or bool(_shards(shares))
    is_sampled_once = has_every_index and is_split and not got.resampled
    claim = Claim(
        samples=samples,
        complete=got.complete,
        is_whole=is_whole,
        are_distinct=is_whole or (is_sampled_once and got.has_one_sample_an_index),
        may_repeat=got.resampled,
        read_ahead=0 if got.complete else got.batches_ahead * got.batch_size * got.ranks,
        keys=got.keys,
    )
    reads = sum((share.reads for share in shares[1:]), shares[0].reads)
    check(claim, reads, dataset, outline)


def _due(got: Delivery, dataset: KnownDataset, shards: list[Shard]) -> _Due:
    try:
        outline = dataset.outline()
    except MissingPartError as error:
        return _Due(None, str(error) * got.complete)
    samples, remarks = len(outline), outline.remarks
    if not got.complete:
        return _Due(None if remarks.doubt else samples)
    # A count can match by chance, if the loader's sequences are half as long, or twice.
    if got.tokens and remarks.tokens and not _cuts_alike(got, got.tokens, outline):
        return _by_tokens(got, got.tokens, outline, shards)
    workers = 1 if got.is_indexed else max(got.workers, 1)
    if got.samples in (samples * workers, samples * got.ranks, samples * workers * got.ranks):
        return _Due(samples)
    for count in (samples, *remarks.other_counts(samples)):
        if _fitting_reading(got, count, shards) is not None:
            return _Due(count)
    if got.tokens and remarks.tokens:
        return _by_tokens(got, got.tokens, outline, shards)
    may_pack = "a loader of tokens may pack or split the dataset's samples" * bool(got.tokens)
    # Bytes in proportion to the samples show that the loader's samples are ours after all.
    share = got.samples / samples
    gaps = (abs(got.bytes_fetched / max(size, 1) - share) for size in outline.stored_bytes)
    if (doubt := remarks.doubt or may_pack) and min(gaps) > _IN_PROPORTION * share:
        return _Due(None, doubt)
    return _Due(samples)


def _cuts_alike(got: Delivery, tokens: int, outline: Outline) -> bool:
    return abs(tokens / got.samples - outline.remarks.sequence_length) <= 1


def _by_tokens(got: Delivery, tokens: int, outline: Outline, shards: list[Shard]) -> _Due:
    """However a loader cuts them up, it can gain or lose one a sample, and a sample a file."""
    share = sum(shard.samples for shard in shards) / shards[0].dataset if shards else 1
    total, length = round(share * outline.remarks.tokens), tokens / got.samples
    slack = got.samples + outline.objects * length
    if not total - slack - got.drop_last * _may_drop(got) * length <= tokens <= total + slack:
        what = "duplicated" if tokens > total else "lost"
        raise AuditError(
            f"tokens were {what}: the loader delivered {tokens:,} of {total:,}. "
            f"If that is meant, pass expect={got.samples}."
        )
    return _Due(shards[0].dataset if shards else got.samples)


def _together(shares: list[Delivery]) -> Delivery:
    tallies = [share.tally for share in shares]
    texts = dict.fromkeys(text for tally in tallies for text in tally.rivals)
    tally = Tally(
        samples=sum(tally.samples for tally in tallies),
        text=tallies[0].text,
        rivals={text: sum(tally.by(text) for tally in tallies) for text in texts},
        is_sure=all(tally.is_sure for tally in tallies),
    )
    return replace(
        shares[0],
        tally=tally,
        complete=all(share.complete for share in shares),
        keys=shares[0].keys and sum((share.keys or Counter() for share in shares), Counter()),
        ranks=len(shares),
        tokens=sum(share.tokens or 0 for share in shares) or None,
        bytes_fetched=sum(share.bytes_fetched for share in shares),
    )


def _shards(shares: list[Delivery]) -> list[Shard]:
    """Empty unless the ranks' samplers split one dataset among them."""
    shards = [share.shard for share in shares if share.shard and share.shard.replicas > 1]
    if len(shards) < len(shares) or len({(s.dataset, s.replicas) for s in shards}) > 1:
        return []
    rank, times = Counter(shard.rank for shard in shards).most_common(1)[0]
    if times > 1 and len(shards) == shards[0].replicas:
        raise AuditError(
            f"samples were duplicated: {times} ranks gave their {shards[0].sampler} rank={rank}, "
            "so they read the same part of the dataset"
        )
    return shards if times == 1 else []


def _may_drop(got: Delivery) -> int:
    return (got.batch_size - 1) * max(got.workers, 1) * got.ranks


def _fitting_reading(got: Delivery, expected: int, shards: list[Shard]) -> str | None:
    def fits(samples: int) -> bool:
        if shards and shards[0].dataset == expected:
            if samples == sum(shard.samples for shard in shards):
                return True
            if shards[0].is_stock:
                return False
        return 0 <= expected - samples <= (_may_drop(got) if got.drop_last else 0)

    if fits(got.samples):
        return got.tally.text
    for text, samples in got.tally.rivals.items():
        # Neither of these is evidence: the loader's size adds up even if samples were filtered
        # out, and a smaller count adds up by chance if every worker delivers everything.
        hides_loss = text.startswith(BY_LOADER) and (samples > got.samples or text != BY_LOADER)
        copies = (got.workers, got.ranks, got.workers * got.ranks)
        hides_copies = any(got.samples == expected * number for number in copies)
        if fits(samples) and not hides_loss and not hides_copies:
            return text
    return None


def _check_keys(
    got: Delivery,
    keys: Counter[Hashable],
    expected: int | None,
    padding: int,
    twin_keys: Callable[[], int],
) -> None:
    is_cycling = not got.complete and expected is not None and got.samples > expected
    due = expected if is_cycling and expected else got.samples - padding
    if len(keys) < due and len(keys) < due - twin_keys():
        key, times = keys.most_common(1)[0]
        cause = f" {_SHARDING}" if 1 < times == got.workers else ""
        if got.shard and got.ranks > 1:
            cause = f" The {got.shard.sampler} needs the same seed and epoch on every rank."
        raise AuditError(
            f"samples were duplicated: {got.samples:,} arrived with only {len(keys):,} "
            f"distinct keys, {key!r} {times} times.{cause} If that is meant, pass resampled=True."
        )


def _miscount(tally: Tally) -> str:
    counted = tally.describe() if tally.rivals else tally.text
    return (
        f"The batches may have been miscounted, as {counted}: "
        "pass count=, a function that gives the samples in a batch."
    )


def _too_few(got: Delivery, expected: int, shards: list[Shard], whole: Outline | None) -> str:
    text = f"samples are missing: the loader delivered {got.samples:,} of {expected:,}"
    if is_sharded := bool(shards) and shards[0].dataset == expected:
        due = sum(shard.samples for shard in shards)
        text += f", where its {shards[0].sampler} gives {due:,}"
        if got.samples > due:  # more than this rank's part
            return _too_many(got, due)
        if got.samples == expected:  # to expect as many would change nothing
            return f"{text} with its padding."
    # One "sample" for each shard is what an unopened container looks like.
    is_by_shard = whole is not None and got.samples == whole.objects < expected
    may_be_miscounted = bool(got.tally.text) and (not got.tally.is_sure or is_by_shard)
    may_be_dropped = expected - got.samples <= _may_drop(got) and not got.drop_last
    if may_be_dropped and not (is_sharded or got.tally.rivals):
        return f"{text}. If that is meant, pass drop_last=True."
    if may_be_miscounted:
        return f"{text}. {_miscount(got.tally)}"
    return f"{text}. If that is meant, pass expect={got.samples}."


def _too_many(got: Delivery, expected: int) -> str:
    factor = got.samples / max(expected, 1)
    text = (
        f"samples were duplicated: the loader delivered {got.samples:,} of {expected:,}, "
        f"so it looks {factor:.3g} times as fast as it is."
    )
    doubt = f" {_miscount(got.tally)}" if got.tally.rivals else ""
    if got.ranks > 1 and round(factor) == got.ranks:
        cause = f"Each of the {got.ranks} ranks reads the whole dataset; split it by rank."
        return f"{text} {cause}{doubt}"
    if round(factor) > 1 and round(factor) in (got.workers, got.workers * got.ranks):
        return f"{text} It has {got.workers} workers. {_SHARDING}{doubt}"
    if not got.tally.is_sure:
        text = f"the loader seems to have delivered {got.samples:,} of {expected:,} samples."
        return f"{text} {_miscount(got.tally)} If they were not, samples were duplicated."
    return f"{text} If that is meant, pass expect={got.samples} or resampled=True."
