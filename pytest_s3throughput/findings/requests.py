"""What the requests of an epoch show."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..hooks.sources import SourceFiles
from ..hooks.tap import MAX_LOGGED, AnotherClient, InheritedConnection, Sent
from ..profiler.inspector import Inspection
from ..results.labels import Code
from ..results.metrics import Figures
from ..results.result import Finding
from ..results.traffic import ABSENT, Failure, Request
from ..results.units import format_seconds, format_size, plural

_SHOWN = 120
_FEWEST = 8
_WASTE = 1.5
_REPEATED = 0.2
_LISTING_SHARE = 0.15
_LEAST_WASTED_BYTES = 256 * 1024
"""Footers and indexes are read twice by most formats."""


def as_requests(log: Sequence[Sent], began: float) -> list[Request]:
    """The first few, for a result."""
    numbers: dict[object, int] = {}
    return [
        Request(
            one.operation,
            one.key,
            round(one.start - began, 5),
            round(one.end - began, 5),
            None if one.connection is None else numbers.setdefault(one.connection, len(numbers)),
            *(one.offset, one.size, one.status),
        )
        for one in log[:_SHOWN]
    ]


def about_requests(
    seen: Inspection, figures: Figures, batches: int, may_repeat: bool, files: SourceFiles
) -> Iterator[Finding]:
    """`may_repeat` says that the loader is meant to deliver a sample more than once."""
    sent = [one for one in seen.requests if 200 <= one.status < 300]
    gets = [one for one in sent if one.operation == "GET"]
    # The log has only the first of a long epoch's requests.
    total = sum((figures.requests or {}).values())
    share = min(1.0, len(seen.requests) / total) if total > MAX_LOGGED / 2 else 1.0
    if seen.has_others_bytes:
        figures = replace(figures, read_amplification=None)
    found = (
        shared_connection(seen, files),
        _clients(seen, batches * share, files) or _connections(seen, figures.samples * share),
        _heads(sent, figures.samples * share),
        _listing(sent, figures.seconds, figures.samples * share),
        (not may_repeat and _repeats(gets)) or _read_ahead(gets, figures, may_repeat),
    )
    return filter(None, found)


def stem(key: str) -> str:
    """Return what a sample's files have in common, such as "7" for "masks/7.seg.png"."""
    return key.rpartition("/")[2].partition(".")[0]


def suffix(key: str) -> str:
    _, dot, extension = key.rpartition("/")[2].rpartition(".")
    return dot + extension if dot else ""


def without_side_files(lost: Mapping[str, Failure], came: Collection[str]) -> dict[str, Failure]:
    """Leave out the files that would have gone with an object of another kind, which came."""
    kinds = defaultdict(set)
    for key in came if lost else ():
        kinds[stem(key)].add(suffix(key))
    return {key: failure for key, failure in lost.items() if kinds[stem(key)] <= {suffix(key)}}


def failed_gets(lost: Mapping[str, Failure], came: Collection[str], asked: int) -> Finding | None:
    """Report the failures that the audit lets pass. A few probes for optional files are usual.

    `asked` is the number of objects that the loader asked for, or 0 if that is not known.
    """
    kinds = set(map(suffix, came)) if lost else set()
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
        "mend the keys or the access, and let the error through; for files that are optional, "
        "list them once",
    )


def shared_connection(seen: Inspection, files: SourceFiles) -> Finding | None:
    if not (uses := seen.of(InheritedConnection)):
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
    where = Counter(files.nearest(one.callers) for one in made[:50]).most_common(1)[0][0]
    return Finding.of(
        Code.CLIENT_PER_SAMPLE,
        f"threads that already had an S3 client made {len(made):,} more{where}",
        "make one in each worker, on first use, and keep it",
    )


def _connections(seen: Inspection, samples: float) -> Finding | None:
    """The only sign of a native client's. A pool opens no more than it uses at one time."""
    served = seen.served or []
    uses = Counter(one.connection for one in served)
    if len(uses) < max(4 * _FEWEST, samples / 2, 8 * _most_at_once(served)):
        return None
    if any(not 200 <= one.status < 500 for one in served):  # clients drop a connection that failed
        return None
    return Finding.of(
        Code.CLIENT_PER_SAMPLE,
        f"it opened {plural(len(uses), 'connection')} for {plural(len(served), 'request')}, "
        "each of which costs a TLS handshake on S3",
        "keep one client in each worker, and read each reply to its end",
    )


def _most_at_once(sent: Sequence[Sent]) -> int:
    steps = sorted(step for one in sent for step in ((one.start, 1), (one.end, -1)))
    most = now = 0
    for _, step in steps:
        now += step
        most = max(most, now)
    return most


def _heads(sent: Sequence[Sent], samples: float) -> Finding | None:
    asked: dict[str, Sent] = {}
    needless = []
    for one in sent:
        if one.operation == "HEAD":
            asked[one.key] = one
        elif one.operation == "GET" and one.key in asked:
            needless.append(asked.pop(one.key))
    if len(needless) < max(_FEWEST, samples / 4):
        return None
    each = sum(one.end - one.start for one in needless) / len(needless)
    return Finding.of(
        Code.HEAD_BEFORE_GET,
        f"{plural(len(needless), 'GET')} each followed a HEAD of the same key, such as "
        f"{needless[0].key!r}, which took {format_seconds(each)}",
        "drop the HEAD, since a GET tells of the size and of a missing key "
        "(with s3fs, pass size= to open, or max_concurrency=1 for cat)",
    )


def _listing(sent: Sequence[Sent], seconds: float, samples: float) -> Finding | None:
    pages = [one for one in sent if one.operation == "LIST"]
    spent = _covered((one.start, one.end) for one in pages)
    is_slow = spent >= max(_LISTING_SHARE * seconds, 0.2) or len(pages) >= samples / 4
    if len(pages) < _FEWEST or not is_slow:
        return None
    return Finding.of(
        Code.SLOW_LISTING,
        f"{plural(len(pages), 'LIST request')}, first of {pages[0].key!r}, were under way for "
        f"{format_seconds(spent)} of a {format_seconds(seconds)} epoch",
        "list once and keep the keys, or read them from a manifest",
    )


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    total, reach = 0.0, float("-inf")
    for start, end in sorted(spans):
        total, reach = total + max(0, end - max(start, reach)), max(reach, end)
    return total


def _repeats(gets: Sequence[Sent]) -> Finding | None:
    times = Counter((one.key, one.offset or 0, one.size) for one in gets)
    again = Counter({span: span[2] * (count - 1) for span, count in times.items()})
    fetched, repeats = sum(one.size for one in gets), len(gets) - len(times)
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
    if sum(one.offset is not None for one in gets) <= len(gets) / 2:
        return None
    spans: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for one in gets:
        spans[one.key].append((one.offset or 0, (one.offset or 0) + one.size))
    logged = sum(one.size for one in gets)
    fetched = min(logged, figures.bytes_fetched or logged)
    if (figures.read_amplification or 0) >= _WASTE:
        factor, of = figures.read_amplification or 0, "that it delivered"
    else:
        factor, of = fetched / max(sum(map(_covered, spans.values())), 1), "that its ranges cover"
    is_excused = may_repeat and figures.read_amplification is None
    if factor < _WASTE or is_excused or fetched * (1 - 1 / factor) < _LEAST_WASTED_BYTES:
        return None
    return Finding.of(
        Code.READ_AHEAD_WASTE,
        f"it fetched {factor:.3g} times the bytes {of}, in ranges of about "
        f"{format_size(fetched / len(gets))}",
        "lower the client's read-ahead or block size (with s3fs, cache_type='none'), "
        "or read each object from start to end",
    )
