"""Inspects an epoch's requests, workers and stacks, and adds what they show to its record."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ..findings import costs, order, requests, rounds, workers
from ..hooks import agent, hand_over, shuffles
from ..hooks.fetches import Fetched, SlowSample
from ..hooks.tap import WRITES, Upload
from ..hooks.torch_internals import worker_pids
from ..profiler.inspector import Inspection, Inspector, profile_of
from ..results.labels import CacheState, Code
from ..results.result import Finding, LoaderSettings, Result
from ..results.traffic import ABSENT, Failure, Traffic
from . import saves
from .account import Costs, StoreTime, costs_of, quarters_of
from .contents import least_fetched
from .context import ReadingContext
from .loaders import attribute
from .reads import Reads, has_other_clients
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
    """Gathers what the hooks in each of a loader's processes note during one epoch.

    It sees nothing unless it `inspects`, nor where the system has no room for a channel.
    """

    def __init__(
        self,
        context: ReadingContext,
        subject: object,
        inspects: bool,
        profiles: bool,
        is_declared_warm: bool,
    ) -> None:
        self._context = context
        self._history = context.reads
        self._subject = subject
        self._profiles = profiles
        self._is_declared_warm = is_declared_warm
        self._inspector: Inspector | None = None
        if inspects and (channel := agent.own_channel()):
            self._history.begin_epoch()
            self._inspector = Inspector(channel, context.monitor.take_log, profiles)
        self._profiled_batches: int | None = None
        # These are known from the first batch on.
        self._is_built_in = False
        self._workers: list[int] = []
        self._seeder: agent.Caller | None = None
        # These are known once the epoch has been closed.
        self._stopped_at = math.inf
        self._given_up: set[str] = set()
        self._seen = Inspection()
        self._reads = Reads()
        self._failures_now: list[Failure] = []
        self._objects_asked_for = 0
        self._uploads: list[Upload] = []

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

    def wait_for_retries(self, has_indices: bool) -> None:
        """Find out which failed reads the loader has given up, before it is stopped early.

        A read that is still being retried is in no batch yet. One that was given up may have been
        delivered as a placeholder. From outside, only time tells the two apart.
        """
        if not self._inspector or self._is_built_in or self._context.dataset is None:
            return
        history = self._history

        def is_in_doubt(failure: Failure) -> bool:
            if failure.pid:
                return failure.batch is None or not has_indices
            return self._was_needed(has_come_in_part=history.has_come_in_part(failure.key))

        if keys := {failure.key for failure in history.open_failures() if is_in_doubt(failure)}:
            # What the loader reads ahead meanwhile is no part of the epoch.
            monitor = self._context.monitor
            monitor.switch_to(None)
            self._stop_inspecting()
            with monitor.excused():
                self._given_up = history.wait_for_retries(keys)
            monitor.forget_traffic()

    def _was_needed(self, has_come_in_part: bool) -> bool:
        """Return whether the loader needed a failed read that only the server saw.

        A native client may drop a part of a shard that it had fetched only on speculation.
        """
        dataset = self._context.dataset
        has_shards = dataset is None or dataset.has_shards
        return not (has_shards and has_come_in_part)

    def _stop_inspecting(self) -> None:
        inspector = self._inspector
        self._inspector = None
        if inspector:
            self._stopped_at = time.monotonic()
            self._seen = inspector.close(self._workers)

    def close(self) -> None:
        self._stop_inspecting()
        if self._seen.number:
            self._history.end_epoch(self._subject, self._is_built_in)
            self._uploads = self._uploads_seen()
            self._note_reads()
            self._weigh_dataset()

    def _weigh_dataset(self) -> None:
        """Look once at a dataset that was pickled for the workers, since that takes time."""
        known = self._context.large_datasets
        pools = {note.workers for note in self._seen.notes if isinstance(note, hand_over.Received)}
        for pids in () if self._is_built_in else pools:
            dataset = hand_over.pickled_datasets.get(pids[0])
            if dataset is not None and self._subject not in known:
                known[self._subject] = costs.large_dataset(dataset, len(pids))

    def _note_reads(self) -> None:
        """Keep the history as it is now. An epoch that was left is audited after later ones."""
        history = self._history
        failures = history.failures_of(self._subject)
        self._failures_now = [failure for failure in failures if self._is_of_this_epoch(failure)]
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
        if failure.at > self._stopped_at and failure.key not in self._given_up:
            return False
        return seen.was_alone or failure.pid in (self._workers or [os.getpid()])

    def reads(self, trace: Trace, indices: int, samples: int) -> Reads:
        """Return which objects came, and which were lost.

        `indices` is how many a DataLoader fetched for the delivered batches, or 0 if that is not
        known. If it delivered a sample for each, the losses that lay in those batches can be told.
        """
        untraced = {
            key
            for key, failure in self._reads.lost.items()
            if (failure.status in ABSENT or key in self._given_up)
            and (failure.batch is None or not indices)
        }
        reads = replace(self._reads, lost_untraced=untraced)
        if not (0 < indices <= samples and self._failures_now):
            return reads
        first_fetch = min((note.began for note in self._seen.of(Fetched)), default=math.inf)
        last_sure = self._all_delivered_until(trace)

        def was_delivered(failure: Failure) -> bool:
            if failure.batch is not None:
                return failure.batch < trace.line.batches
            is_needed = self._was_needed(has_come_in_part=failure.key in self._reads.came)
            return not failure.pid and is_needed and first_fetch <= failure.at <= last_sure

        keys = {failure.key for failure in self._failures_now if was_delivered(failure)}
        return replace(reads, lost_in_batches=keys)

    def _all_delivered_until(self, trace: Trace) -> float:
        """Return a time before which the workers read nothing that was not delivered."""
        if trace.complete:
            return math.inf
        line = trace.line
        # When a batch arrives, no worker has gone further than the loader's depth past it.
        row = (line.batches - 1 - (trace.prefetch.depth or 0)) // line.stride
        if not 0 <= row < len(line.arrived):
            return -math.inf
        return line.arrived[row] + self._clock_offset(line)

    def _clock_offset(self, line: Timeline) -> float:
        """Return how far the clock of the notes is ahead of the timeline's."""
        return self._seen.first_batch - line.arrived[0]

    def _failed_gets(self, complete: bool) -> Finding | None:
        # A bounded run may have ended before a retry.
        lost = {
            failure.key: failure
            for failure in self._failures_now
            if failure.is_get and (complete or failure.is_final or failure.key in self._given_up)
        }
        return requests.failed_gets(lost, self._reads.came, self._objects_asked_for)

    def _uploads_seen(self) -> list[Upload]:
        """Return the uploads in a local store's log, which has every client's, or botocore's."""
        seen = self._seen
        area = self._context.scratch
        log = area.log(seen.began) if area else None
        if writes := [sent for sent in log or () if sent.operation in WRITES]:
            return [Upload(0, sent.start, sent.end, sent.size) for sent in writes]
        uploads = [note for note in seen.notes if isinstance(note, Upload)]
        return [upload for upload in uploads if upload.pid not in seen.workers]

    @property
    def bytes_fetched(self) -> int:
        """The bytes that came through botocore."""
        return self._seen.traffic.bytes_fetched

    def traffic(self, index: Outline | None, samples: float) -> Traffic | None:
        """Return botocore's reads, or None if the data may have come through another client."""
        traffic = self._seen.traffic
        least = least_fetched(index, samples) if index else 0
        if traffic.requests["GET"] and traffic.bytes_fetched >= least:
            self._context.counted.add(self._subject)
        if not self._seen.number or self._subject not in self._context.counted:
            return None
        reads = {name: count for name, count in traffic.requests.items() if name not in WRITES}
        return replace(traffic, requests=Counter(reads))

    def _seen_so_far(self) -> Inspection:
        return Inspection(notes=self._inspector.notes_so_far()) if self._inspector else self._seen

    def shuffle_buffer(self) -> int:
        """Return the samples that each worker's WebDataset shuffles at once."""
        return shuffles.buffered_samples(self._seen_so_far().notes)

    def cause_of_failure(self) -> str | None:
        """Return the message of a finding that can make a loader fail in any way."""
        finding = requests.shared_connection(self._seen_so_far(), self._context.files)
        return finding.message if finding else None

    def added_to(
        self,
        record: EpochRecord,
        trace: Trace,
        window: Window,
        stats: LoaderStats | None,
        keys: Iterable[Hashable] | None,
        may_repeat: bool,
    ) -> EpochRecord:
        """Return the record with the findings, the requests and the profile of its epoch."""
        if self._is_declared_warm and record.figures.cache == CacheState.UNKNOWN:
            record = replace(
                record,
                figures=replace(record.figures, cache=CacheState.WARM),
                whole=replace(record.whole, cache=CacheState.WARM),
            )
        if stats and stats.idle:
            record = _with_findings(record, Finding.of(Code.IDLE_WORKERS, *stats.idle))
        seen = self._seen
        spent = self._costs(record, trace)
        record = _with_account(record, trace, spent)
        if not seen.number:
            return record
        fetches = workers.fetches_of(seen)
        record = replace(
            record,
            memory_left=trace.readings.memory.latest,
            has_fetches=bool(fetches),
            may_repeat=may_repeat,
            request_log=requests.as_requests(seen.requests, seen.began),
        )
        if self._profiles:
            record = self._with_profiles(record, trace)
        record = _with_findings(record, workers.same_seeds(seen, self._seeder, self._context.files))
        if not stats:  # A built-in loader's requests and order are what the test asked for.
            record = self._with_own_loader(record, trace.line, fetches, keys)
            record = _with_findings(record, *self._about_costs(record, trace, spent))
        record = _with_findings(record, _leak(trace, window, record.settings))
        if seen.was_alone and trace.line.stride == 1:  # Another loop would pass for a long step.
            long_steps = rounds.long_steps(trace.line.step_seconds(), trace.line.seconds)
            record = _with_findings(record, long_steps)
        return self._with_saves(record, trace.line)

    def _costs(self, record: EpochRecord, trace: Trace) -> Costs:
        figures = record.whole
        # Only the simulator times a request to its last byte. A built-in loader times its reads.
        is_timed = bool(trace.traffic and trace.traffic.seconds)
        in_store = figures.store_seconds_per_sample or 0.0
        if not is_timed and figures.read_seconds_per_sample is not None:
            in_store = figures.read_seconds_per_sample
            is_timed = True
        has_store = figures.requests or (self._context.dataset is not None and not trace.traffic)
        store = StoreTime(in_store * figures.samples, is_all=is_timed or not has_store)
        offset = self._clock_offset(trace.line) if self._seen.number else 0.0
        return costs_of(trace, self._seen, offset, store, record.accelerator != Result.accelerator)

    def _about_costs(
        self, record: EpochRecord, trace: Trace, spent: Costs
    ) -> Iterator[Finding | None]:
        whole = record.whole
        workers = record.settings.workers
        yield self._context.large_datasets.get(self._subject)
        yield costs.garbage_collection(whole)
        yield costs.costly_hand_over(whole, trace.line.batches, spent.tensors)
        yield costs.oversubscribed(whole, workers, spent.native_threads, record.cores)
        yield costs.slow_samples(whole, self._seen.of(SlowSample), workers)
        if not rounds.is_short(trace.line.batches, record.settings):
            yield costs.slowing_within(quarters_of(trace))

    def _with_own_loader(
        self,
        record: EpochRecord,
        line: Timeline,
        fetches: workers.Fetches,
        keys: Iterable[Hashable] | None,
    ) -> EpochRecord:
        seen = self._seen
        files = self._context.files
        record = _with_findings(
            record,
            self._failed_gets(record.figures.complete),
            *requests.about_requests(seen, record.figures, line.batches, record.may_repeat, files),
            workers.idle_workers(fetches),
            workers.slow_worker(fetches),
        )
        if self._context.dataset is not None and self._reads.are_unseen:
            record = replace(record, warnings=(*record.warnings, _UNSEEN))
        seen_order = order.order_of(keys, fetches, seen.requests, record.settings.workers)
        return replace(
            record,
            settings=replace(record.settings, busy_workers=workers.busy_workers(fetches)),
            order=seen_order,
        )

    def _with_saves(self, record: EpochRecord, line: Timeline) -> EpochRecord:
        offset = self._clock_offset(line)
        spans = [
            saves.Span(upload.start - offset, upload.end - offset, upload.size)
            for upload in self._uploads
            if upload.end - offset > line.arrived[0]
        ]
        if not spans:
            return record
        cost = saves.cost_of(spans, line)
        return replace(
            record,
            figures=cost.added_to(record.figures),
            whole=cost.added_to(record.whole),
            warnings=(*record.warnings, *cost.warnings(record.figures.seconds)),
        )

    def _with_profiles(self, record: EpochRecord, trace: Trace) -> EpochRecord:
        """Add the profile of the epoch, and that of its start-up.

        An epoch's time is shared by all the samples that were made, delivered or not.
        """
        line = trace.line
        files = self._context.files
        batches = self._profiled_batches or line.batches
        undelivered = 0 if trace.complete else trace.prefetch.batches_begun(line.backlog[-1])
        wave = max(trace.prefetch.workers, 1)
        last_of_wave = min(wave // line.stride or 1, len(line.arrived)) - 1
        started_at = line.arrived[last_of_wave] + self._clock_offset(line)
        start_up = profile_of(self._seen, files, wave, 1, until=started_at)
        since = 0.0
        # In the first seconds of a long epoch, its start-up would outweigh all else.
        if record.is_cut_short and line.stride == 1 and batches >= 2 * wave:
            since = started_at
            batches -= wave
        samples_made = record.figures.samples * (batches + undelivered) / line.batches
        buffered = 0 if trace.complete else record.settings.buffered(samples_made)
        profile = profile_of(self._seen, files, batches, samples_made, since, buffered=buffered)
        return replace(record, profile=profile, start_up_profile=start_up)


def _with_account(record: EpochRecord, trace: Trace, spent: Costs) -> EpochRecord:
    figures = record.figures
    start_up = spent.start_up
    if not trace.prefetch.is_bounded:  # A long first batch may have filled a buffer for later ones.
        lost = figures.seconds - figures.samples / figures.samples_per_second
        start_up = start_up._replace(lost=min(start_up.lost, max(start_up.workers, lost)))
        if trace.served and trace.served.share_sent_by(trace.line.arrived[0]) > 0.5:
            # That wait did most of the epoch's downloads, so it was no stall.
            start_up = start_up._replace(first_batch=min(start_up.first_batch, start_up.lost))
    return replace(
        record,
        figures=spent.added_to(figures, trace.line.batches),
        whole=spent.added_to(record.whole, trace.line.batches),
        start_up=start_up,
    )


def _with_findings(record: EpochRecord, *findings: Finding | None) -> EpochRecord:
    found = [finding for finding in findings if finding]
    return replace(record, findings=(*record.findings, *found)) if found else record


def _leak(trace: Trace, window: Window, settings: LoaderSettings) -> Finding | None:
    if rounds.fills_buffers(settings) or rounds.is_short(trace.line.batches, settings):
        return None
    start = max(window.start, trace.line.arrived[0])
    stop = min(window.stop, trace.line.arrived[-1])
    memory = trace.readings.unshared_memory
    read_at = [when for when in memory.times if start <= when <= stop]
    if len(read_at) < rounds.QUARTERS:
        return None
    # A leak grows with each batch, so by the clock a change of pace would make it look uneven.
    arrivals = [when for when in trace.line.arrived if read_at[0] <= when <= read_at[-1]]
    sizes = [memory.at(when) for when in arrivals]
    return rounds.leak_within(sizes, window.samples, settings.workers)
