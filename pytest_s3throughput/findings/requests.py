"""The findings that are read from an epoch's requests to the store."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ..hooks.sources import SourceFiles
from ..hooks.tap import MAX_LOGGED, AnotherClient, InheritedConnection, Sent
from ..profiler.inspector import Inspection
from ..results.labels import Code
from ..results.metrics import Figures
from ..results.result import Finding, build
from ..results.traffic import ABSENT, Failure, Request
from ..results.units import format_seconds, format_size, plural
from . import WASTE

_SHOWN = 120
"""This many requests fill the report's chart."""
_FEWEST = 8
"""Fewer requests of a kind are a loader's start-up, such as its look for a manifest."""
_REPEATED = 0.2
"""Retries and shared indexes repeat a smaller share of the bytes."""
_LISTING_SHARE = 0.15
"""A listing that takes less of the epoch hardly moves its rate."""
_SHORTEST_LISTING = 0.2
"""A listing of fewer seconds is not worth a manifest, however short the epoch."""
_LEAST_WASTED_BYTES = 256 * 1024
"""Most formats read their footers and indexes twice, which wastes fewer bytes than this."""


def as_requests(log: Sequence[Sent], began: float) -> list[Request]:
    """Return the first requests for a result, with connections numbered from 0."""
    numbers: dict[object, int] = {}
    requests = []
    for sent in log[:_SHOWN]:
        connection = None
        if sent.connection is not None:
            connection = numbers.setdefault(sent.connection, len(numbers))
        start = round(sent.start - began, 5)
        end = round(sent.end - began, 5)
        shown = {"start": start, "end": end, "connection": connection}
        requests.append(build(Request, sent._asdict() | shown))
    return requests


def about_requests(
    seen: Inspection, figures: Figures, batches: int, may_repeat: bool, files: SourceFiles
) -> list[Finding]:
    """Apply each rule. `may_repeat` says that the loader may deliver a sample more than once."""
    log = [sent for sent in seen.requests if 200 <= sent.status < 300]
    gets = [sent for sent in log if sent.operation == "GET"]
    # The log has only the first of a long epoch's requests.
    total = sum((figures.requests or {}).values())
    logged_share = min(1.0, len(seen.requests) / total) if total > MAX_LOGGED / 2 else 1.0
    samples = figures.samples * logged_share
    if seen.has_others_bytes:
        figures = replace(figures, read_amplification=None)
    new_clients = _clients(seen, batches * logged_share, files)
    repeats = None if may_repeat else _repeats(gets)
    findings = [
        shared_connection(seen, files),
        new_clients or _connections(seen, samples),
        _heads(log, samples),
        _listing(log, figures.seconds, samples),
        repeats or _read_ahead(gets, figures, may_repeat),
    ]
    return [finding for finding in findings if finding]


def stem(key: str) -> str:
    """Return what a sample's files have in common, such as "7" for "masks/7.seg.png"."""
    return key.rpartition("/")[2].partition(".")[0]


def suffix(key: str) -> str:
    _, dot, extension = key.rpartition("/")[2].rpartition(".")
    return dot + extension if dot else ""


def without_side_files(lost: Mapping[str, Failure], came: Collection[str]) -> dict[str, Failure]:
    """Leave out failed reads of side files, such as 7.json if 7.jpg was read successfully."""
    if not lost:
        return {}
    kinds = defaultdict(set)
    for key in came:
        kinds[stem(key)].add(suffix(key))
    return {key: failure for key, failure in lost.items() if kinds[stem(key)] <= {suffix(key)}}


def failed_gets(lost: Mapping[str, Failure], came: Collection[str], asked: int) -> Finding | None:
    """Report the failures that the audit lets pass. A few probes for optional files are usual.

    `asked` is the number of objects that the loader asked for, or 0 if that is not known.
    """
    if not lost:
        return None
    kinds = {suffix(key) for key in came}
    of_data = [
        failure
        for key, failure in without_side_files(lost, came).items()
        if suffix(key) in kinds or failure.status not in ABSENT
    ]
    if not of_data and len(lost) < _FEWEST:
        return None
    among = plural(asked, "object") if asked >= len(lost) else "objects"
    example = next(iter(of_data or lost.values()))
    return Finding.of(
        Code.FAILED_GET,
        f"{len(lost):,} of the {among} that it asked for never "
        f"came, such as {example.key!r} ({example.cause}), and the loader went on",
        "fix the keys or the permissions, and let the error through; for files that are optional, "
        "list them once",
    )


def shared_connection(seen: Inspection, files: SourceFiles) -> Finding | None:
    uses = seen.of(InheritedConnection)
    if not uses:
        return None
    return Finding.of(
        Code.SHARED_CONNECTION,
        f"{plural(len({use.pid for use in uses}), 'worker')} sent requests on a connection that "
        f"was open before the fork{files.nearest(uses[0].callers)}, so one can get another's bytes",
        "make the client in each worker, and keep none that the parent has used",
    )


def _clients(seen: Inspection, batches: float, files: SourceFiles) -> Finding | None:
    made = seen.of(AnotherClient)
    if len(made) < max(_FEWEST, batches / 2):
        return None
    where = Counter(files.nearest(note.callers) for note in made[:50]).most_common(1)[0][0]
    return Finding.of(
        Code.CLIENT_PER_SAMPLE,
        f"threads that already had an S3 client made {len(made):,} more{where}",
        "make one in each worker, on first use, and keep it",
    )


def _connections(seen: Inspection, samples: float) -> Finding | None:
    """Report far more connections than a pool would open, a sign of new native clients."""
    served = seen.served or []
    uses = Counter(sent.connection for sent in served)
    if len(uses) < max(4 * _FEWEST, samples / 2, 8 * _most_at_once(served)):
        return None
    if any(not 200 <= sent.status < 500 for sent in served):  # A failure costs a connection.
        return None
    return Finding.of(
        Code.CLIENT_PER_SAMPLE,
        f"it opened {plural(len(uses), 'connection')} for {plural(len(served), 'request')}, "
        "each of which costs a TLS handshake on S3",
        "keep one client in each worker, and read each reply to its end",
    )


def _most_at_once(log: Sequence[Sent]) -> int:
    changes = sorted(change for sent in log for change in ((sent.start, 1), (sent.end, -1)))
    return max(itertools.accumulate((change for _, change in changes), initial=0))


def _heads(log: Sequence[Sent], samples: float) -> Finding | None:
    asked: dict[str, Sent] = {}
    needless = []
    for sent in log:
        if sent.operation == "HEAD":
            asked[sent.key] = sent
        elif sent.operation == "GET" and sent.key in asked:
            needless.append(asked.pop(sent.key))
    if len(needless) < max(_FEWEST, samples / 4):
        return None
    each = sum(sent.end - sent.start for sent in needless) / len(needless)
    return Finding.of(
        Code.HEAD_BEFORE_GET,
        f"{plural(len(needless), 'GET')} each followed a HEAD of the same key, such as "
        f"{needless[0].key!r}, which took {format_seconds(each)}",
        "drop the HEAD, since a GET tells of the size and of a missing key "
        "(with s3fs, pass size= to open, or max_concurrency=1 for cat)",
    )


def _listing(log: Sequence[Sent], seconds: float, samples: float) -> Finding | None:
    pages = [sent for sent in log if sent.operation == "LIST"]
    spent = _covered((sent.start, sent.end) for sent in pages)
    is_slow = spent >= max(_LISTING_SHARE * seconds, _SHORTEST_LISTING)
    is_frequent = len(pages) >= samples / 4
    if len(pages) < _FEWEST or not (is_slow or is_frequent):
        return None
    return Finding.of(
        Code.SLOW_LISTING,
        f"{plural(len(pages), 'LIST request')}, first of {pages[0].key!r}, were under way for "
        f"{format_seconds(spent)} of a {format_seconds(seconds)} epoch",
        "list once and keep the keys, or read them from a manifest",
    )


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the length of the union of the spans."""
    total = 0.0
    reach = float("-inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reach))
        reach = max(reach, end)
    return total


def _repeats(gets: Sequence[Sent]) -> Finding | None:
    times = Counter((sent.key, sent.offset or 0, sent.size) for sent in gets)
    again = Counter({span: span[2] * (count - 1) for span, count in times.items()})
    fetched = sum(sent.size for sent in gets)
    repeats = len(gets) - len(times)
    is_notable = repeats >= _FEWEST or again.total() >= 4 * _LEAST_WASTED_BYTES
    if not is_notable or again.total() < _REPEATED * fetched or not fetched:
        return None
    worst = again.most_common(1)[0][0]
    return Finding.of(
        Code.REPEATED_GET,
        f"{repeats:,} of {plural(len(gets), 'GET')} fetched what an earlier one had "
        f"({format_size(again.total())} of {format_size(fetched)}), "
        f"{worst[0]!r} {times[worst]} times",
        "keep what was read, and give each object to one worker",
    )


def _read_ahead(gets: Sequence[Sent], figures: Figures, may_repeat: bool) -> Finding | None:
    if sum(sent.offset is not None for sent in gets) <= len(gets) / 2:
        return None
    spans: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for sent in gets:
        spans[sent.key].append((sent.offset or 0, (sent.offset or 0) + sent.size))
    logged = sum(sent.size for sent in gets)
    fetched = min(logged, figures.bytes_fetched or logged)
    factor = figures.read_amplification or 0
    which = "that it delivered"
    if factor < WASTE:
        factor = fetched / max(sum(_covered(ranges) for ranges in spans.values()), 1)
        which = "that its ranges cover"
    is_excused = may_repeat and figures.read_amplification is None
    if factor < WASTE or is_excused or fetched * (1 - 1 / factor) < _LEAST_WASTED_BYTES:
        return None
    return Finding.of(
        Code.READ_AHEAD_WASTE,
        f"it fetched {factor:.3g} times the bytes {which}, in ranges of about "
        f"{format_size(fetched / len(gets))}",
        "lower the client's read-ahead or block size (with s3fs, cache_type='none'), "
        "or read each object from start to end",
    )
