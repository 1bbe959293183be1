"""What inspecting one epoch adds to its record."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..findings import order, requests, workers
from ..findings import rounds as trends
from ..hooks import agent
from ..hooks.fetches import Fetched
from ..hooks.tap import WRITES, Upload
from ..hooks.torch_internals import worker_pids
from ..profiler.inspector import Inspection, Inspector, profile_of
from ..results.labels import CacheState, Code
from ..results.result import Finding
from ..results.traffic import Failure, Traffic
from . import saves
from .audit import Reads
from .contents import least_fetched
from .context import ReadingContext
from .loaders import attribute
from .reads import has_other_clients
from .recording import EpochRecord
from .timeline import Timeline, Window
from .trace import LoaderStats, ReportsStats, Trace

if TYPE_CHECKING:
    from ..datasets.index import Outline


_UNSEEN = (
    "none of the loader's reads were seen, so it was not checked for placeholders; on a real store "
    "only botocore is seen, and the simulator sees every client"
)


class Insight:
    """Sees nothing unless it `inspects`, or where the system has no room for a channel."""

    def __init__(
        self,
        context: ReadingContext,
        subject: object,
        inspects: bool,
        profiles: bool,
        is_declared_warm: bool,
    ) -> None:
        self._context, self._profiles, self._seen = context, profiles, Inspection()
        channel = agent.own_channel() if inspects else None
        self._history = context.reads
        if channel:
            self._history.begin_epoch()
        self._is_declared_warm = is_declared_warm
        self._is_built_in = False
        self._profiled_batches: int | None = None
        self._reads = Reads()
        self._failures_now: list[Failure] = []
        self._objects_asked_for = 0
        self._inspector = channel and Inspector(channel, context.take_log, profiles)
        self._workers: list[int] = []
        self._uploads: list[Upload] = []
        self._subject = subject
        self._seeder: agent.Caller | None = None

    def activate(self) -> None:
        if self._inspector:
            self._inspector.activate()

    def first_batch(self, loader: object, iterator: object) -> None:
        if self._inspector:
            self._inspector.first_batch = time.monotonic()
        self._workers = worker_pids(iterator)
        self._is_built_in = isinstance(loader, ReportsStats)
        function = attribute(loader, "worker_init_fn")
        if code := attribute(function, "__code__"):
            self._seeder = agent.Caller(function.__module__, code.co_filename, code.co_firstlineno)

    def stop_profiling(self, batches: int) -> None:
        """End the profile before the epoch, once that many batches have come."""
        if self._inspector and self._inspector.profile:
            self._inspector.stop_profiling()
            self._profiled_batches = batches

    def close(self) -> None:
        inspector, self._inspector = self._inspector, None
        if inspector:
            self._seen = inspector.close(self._workers)
            self._history.end_epoch(self._subject, self._is_built_in)
            self._uploads = self._uploads_seen()
            self._note_reads()

    def _note_reads(self) -> None:
        """Do so now, since the audit of an epoch that was left may come after later epochs."""
        history = self._history
        failures = history.failures_of(self._subject)
        self._failures_now = list(filter(self._is_of_this_epoch, failures))
        self._objects_asked_for = 0 if history.has_gaps else history.objects_in_last_epoch
        came = history.came_to(self._subject)
        may_have_earlier_data = history.has_missed_the_start and not came
        self._reads = Reads(
            came=came,
            lost={failure.key: failure for failure in failures},
            lost_now={failure.key for failure in self._failures_now},
            sees_every_client=history.sees_every_client,
            has_other_clients=has_other_clients(),
            is_all=not (history.has_gaps or self._is_declared_warm or may_have_earlier_data),
        )

    def _is_of_this_epoch(self, failure: Failure) -> bool:
        seen = self._seen
        # A persistent worker first works off what the last pass had ordered.
        latest = max(seen.restarts.values(), default=seen.began)
        if failure.at < seen.restarts.get(failure.pid, latest):
            return False
        return seen.was_alone or failure.pid in (self._workers or [os.getpid()])

    def reads(self, trace: Trace, has_full_batches: bool) -> Reads:
        """`has_full_batches` says that a DataLoader delivered a sample for each index, in order."""
        if not (has_full_batches and self._failures_now):
            return self._reads
        line = trace.line
        first_fetch = min((note.began for note in self._seen.of(Fetched)), default=math.inf)
        last_sure = math.inf
        if not trace.complete:
            # When a batch arrives, no worker has gone further than the loader's depth past it.
            row = (line.batches - 1 - (trace.prefetch.depth or 0)) // line.stride
            shift = self._seen.first_batch - line.arrived[0]
            last_sure = line.arrived[row] + shift if 0 <= row < len(line.arrived) else -math.inf

        def was_delivered(failure: Failure) -> bool:
            if failure.batch is not None:
                return failure.batch < line.batches
            # A native client may drop a part that it had fetched only on speculation.
            is_needed = failure.key not in self._reads.came or not self._has_shards
            return not failure.pid and is_needed and first_fetch <= failure.at <= last_sure

        keys = {failure.key for failure in self._failures_now if was_delivered(failure)}
        return replace(self._reads, lost_in_batches=keys)

    @property
    def _has_shards(self) -> bool:
        return self._context.dataset is None or self._context.dataset.has_shards

    def _failed_gets(self, complete: bool) -> Finding | None:
        """A bounded run may have ended before a retry."""
        lost = {
            failure.key: failure
            for failure in self._failures_now
            if failure.is_get and (complete or failure.is_final)
        }
        return requests.failed_gets(lost, self._reads.came, self._objects_asked_for)

    def _uploads_seen(self) -> list[Upload]:
        """A local store's log has those of every client."""
        seen, area = self._seen, self._context.scratch
        if log := [one for one in (area and area.log(seen.began)) or () if one.operation in WRITES]:
            return [Upload(0, one.start, one.end, one.size) for one in log]
        return [
            one for one in seen.notes if isinstance(one, Upload) and one.pid not in seen.workers
        ]

    def _with_saves(self, record: EpochRecord, line: Timeline) -> EpochRecord:
        shift = line.arrived[0] - self._seen.first_batch
        spans = [saves.Span(one.start + shift, one.end + shift, one.size) for one in self._uploads]
        if not (spans := [one for one in spans if one.end > line.arrived[0]]):
            return record
        cost = saves.cost_of(spans, line)
        figures, whole = map(cost.added_to, (record.figures, record.whole))
        warnings = (*record.warnings, *cost.warnings(figures.seconds))
        return replace(record, figures=figures, whole=whole, warnings=warnings)

    @property
    def bytes_fetched(self) -> int:
        """Through botocore."""
        return self._seen.traffic.bytes_fetched

    def traffic(self, index: Outline | None, samples: float) -> Traffic | None:
        """None if the data may have come through another client, which would go uncounted."""
        traffic, counted = self._seen.traffic, self._context.counted
        least = least_fetched(index, samples) if index else 0
        if traffic.requests["GET"] and traffic.bytes_fetched >= least:
            counted.add(self._subject)
        reads = Counter({name: n for name, n in traffic.requests.items() if name not in WRITES})
        traffic = replace(traffic, requests=reads)
        return traffic if self._seen.number and self._subject in counted else None

    def cause_of_failure(self) -> str | None:
        seen = Inspection(notes=self._inspector.notes_so_far()) if self._inspector else self._seen
        found = requests.shared_connection(seen, self._context.files)
        return found.message if found else None

    def added_to(
        self,
        record: EpochRecord,
        trace: Trace,
        window: Window,
        stats: LoaderStats | None,
        keys: Iterable[Hashable] | None,
        may_repeat: bool,
    ) -> EpochRecord:
        """A built-in loader's requests and order are what the test asked for."""
        seen, files, line = self._seen, self._context.files, trace.line
        if self._is_declared_warm and record.figures.cache == CacheState.UNKNOWN:
            figures = replace(record.figures, cache=CacheState.WARM)
            record = replace(
                record, figures=figures, whole=replace(record.whole, cache=figures.cache)
            )
        found = [*record.findings]
        found += [Finding.of(Code.IDLE_WORKERS, *stats.idle)] if stats and stats.idle else []
        if not seen.number:
            return replace(record, findings=tuple(found))
        fetches, settings, seen_order = workers.fetches_of(seen), record.settings, None
        found += workers.about_seeds(seen, self._seeder, files)
        if not stats:
            found += filter(None, [self._failed_gets(record.figures.complete)])
            found += requests.about_requests(seen, record.figures, line.batches, may_repeat, files)
            found += workers.about_workers(fetches)
            if self._context.dataset is not None and self._reads.are_unseen:
                record = replace(record, warnings=(*record.warnings, _UNSEEN))
            settings = replace(settings, busy_workers=workers.busy_workers(fetches))
            seen_order = order.order_of(keys, fetches, seen.requests, settings.workers)
        start, stop = max(window.start, line.arrived[0]), min(window.stop, line.arrived[-1])
        sizes = trace.readings.unshared_memory.within(start, stop)
        if not trends.fills_buffers(settings):
            found += filter(None, [trends.leak_within(sizes, window.samples, settings.workers)])
        found += filter(None, [trends.long_steps(line) if seen.was_alone else None])
        batches = self._profiled_batches or line.batches
        made = record.figures.samples * (batches + _batches_ahead(trace)) / line.batches
        return replace(
            self._with_saves(record, line),
            findings=tuple(found),
            settings=settings,
            order=seen_order,  # type: ignore[arg-type]
            memory_left=[None, *trace.readings.memory.values[-1:]][-1],
            has_fetches=bool(fetches),
            may_repeat=may_repeat,
            request_log=requests.as_requests(seen.requests, seen.began),
            profile=profile_of(seen, files, batches, made) if self._profiles else None,
        )


def _batches_ahead(trace: Trace) -> float:
    """Those that a loader had made, and not delivered, when its epoch was cut."""
    prefetch, unfinished = trace.prefetch, trace.line.backlog[-1]
    if trace.complete or not prefetch.has_backlog:
        return 0
    return max(0, (prefetch.depth or 0) - unfinished) + min(prefetch.workers, unfinished)
