"""Checks that a user's loader delivered each sample once. The built-in ones check themselves."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...meter.counting.counter import Tally
from ...meter.counting.loaders import Shard
from ...meter.counting.readings import BY_LOADER
from ...model.errors import AuditError, MissingPartError, ThroughputError
from . import placeholders
from .context import KnownDataset
from .lost import name_lost

if TYPE_CHECKING:
    from ..datasets.outline import Outline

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
    reads: placeholders.Reads = field(default_factory=placeholders.Reads)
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
    claim = placeholders.Claim(
        samples=samples,
        complete=got.complete,
        is_whole=is_whole,
        are_distinct=is_whole or (is_sampled_once and got.has_one_sample_an_index),
        may_repeat=got.resampled,
        read_ahead=0 if got.complete else got.batches_ahead * got.batch_size * got.ranks,
        keys=got.keys,
    )
    reads = sum((share.reads for share in shares[1:]), shares[0].reads)
    placeholders.check(claim, reads, dataset, outline)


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
