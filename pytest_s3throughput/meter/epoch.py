"""Audits an epoch that has been recorded, and turns it into its record."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from ..gate.slices import Cadence
from ..hooks.torch_internals import never_free_in_children
from ..results.errors import ThroughputError
from ..results.metrics import Figures
from ..results.result import SHUFFLE_BUFFER, LoaderSettings
from ..results.traffic import Traffic
from ..runtime.roles import Role
from . import contents
from .audit import Audited, Delivery, audit, audit_reads
from .contents import Volume
from .context import ReadingContext
from .counting import Tally
from .figures import (
    figures_of,
    gpu_utilization,
    series_of,
    window_of,
    with_amount,
    with_count,
    with_traffic,
    with_work,
)
from .head_start import Setup, with_setup
from .loaders import length_of
from .recorder import Recorder
from .recording import EpochRecord
from .slicing import ENDLESS, Slicer, cadence_of
from .timeline import Window, steps_of, whole_run
from .trace import Trace

if TYPE_CHECKING:
    from ..datasets.index import Outline

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH


class Epoch:
    """Open `recorder` and take its batches, and then call `stop`, `audit` and `record`.

    Only the first epoch of a round has a `slicer` or a `setup`.
    """

    def __init__(
        self,
        recorder: Recorder,
        context: ReadingContext,
        slicer: Slicer | None,
        setup: Setup | None,
    ) -> None:
        never_free_in_children(self)
        self.recorder = recorder
        self.insight = recorder.insight
        self._options = recorder.options
        self._context = context
        self._slicer = slicer
        self._setup = setup
        self._audited = Audited()
        self._index: Outline | None = None
        self._is_whole = False
        """Whether the audit has found the samples to be the dataset's."""

    def stop(self, release: bool, for_audit: bool = False) -> None:
        try:
            self.recorder.stop(release, self._wait_for_retries if for_audit else None)
        finally:
            self.insight.close()
        if self._slicer:
            self._slicer.finish(self.recorder.line)

    def _wait_for_retries(self) -> None:
        if self.recorder.batches and not self._is_complete(self.recorder.trace):
            self.insight.wait_for_retries(has_indices=bool(self._indices()))

    # The audit.

    def audit(self) -> None:
        """Raise AuditError if the ranks together lost, duplicated or made up samples."""
        options = self._options
        dataset = self._context.dataset
        ranks = self._context.monitor.ranks
        stats = self.recorder.stats
        trace = self.recorder.trace
        if amount := self.recorder.contents.amount:
            amount.finish()
        own = self._delivery(trace)
        shares = ranks.gather(own) if ranks else [own]
        if ranks and stats and stats.audit_ranks and all(share.complete for share in shares):
            stats.audit_ranks([share.seen for share in shares])
        audited = audit(shares, options.expect, dataset)
        self._audited = audited
        is_indexed = audited.of_dataset or audited.doubt or stats
        # Indexing a source reads it, which only a local backend, with its counters, does for free.
        if dataset is not None and (is_indexed or (trace.traffic and not options.size)):
            with contextlib.suppress(ThroughputError):  # expect= also serves formats unknown here.
                self._index = dataset.outline()
        expects_all = self._index is not None and options.expect == len(self._index)
        self._is_whole = audited.of_dataset or (expects_all and audited.reading is not None)
        if not stats:  # The built-in loader checks each sample's bytes itself.
            audit_reads(shares, audited, self._is_whole, dataset, self._index)

    def _delivery(self, trace: Trace) -> Delivery:
        recorder = self.recorder
        facts = recorder.facts
        tally = self._tally(trace)
        indices = self._indices()
        return Delivery(
            tally=tally,
            complete=self._is_complete(trace),
            workers=trace.prefetch.workers,
            batch_size=self._batch_size(trace, tally),
            keys=recorder.contents.keys,
            drop_last=self._options.drop_last or facts.drop_last,
            resampled=self._options.resampled or facts.resampled,
            seen=recorder.stats.seen if recorder.stats else None,
            shard=facts.shard,
            tokens=recorder.contents.tokens(),
            bytes_fetched=(trace.traffic or self.insight).bytes_fetched,
            reads=self.insight.reads(trace, indices, tally.samples),
            items=facts.items,
            has_one_sample_an_index=indices == tally.samples,
            batches_ahead=trace.prefetch.depth or 0,
        )

    def _indices(self) -> int:
        """Return how many indices a DataLoader fetched for the delivered batches, or else 0."""
        facts = self.recorder.facts
        return min(facts.items or 0, self.recorder.batches * (facts.size or 0))

    def _tally(self, trace: Trace) -> Tally:
        tally = self.recorder.contents.tally(trace.samples)
        if self._audited.reading is not None and not self._audited.is_by_tokens:
            return tally.confirmed_as(self._audited.reading)
        return tally

    def _batch_size(self, trace: Trace, tally: Tally) -> int:
        return round(self.recorder.contents.largest * tally.samples / trace.samples)

    def _is_complete(self, trace: Trace) -> bool:
        recorder = self.recorder
        if trace.complete:
            return recorder.stats is None or recorder.stats.finished
        # Frameworks that know a loader's length never ask it for the batch after the last.
        return not recorder.is_cut and recorder.batches == length_of(recorder.loader)

    # The record.

    def record(self, trace: Trace, origin: float, number: int) -> EpochRecord:
        """Return the record of the round's epoch of this number, with times from `origin`."""
        options = self._options
        recorder = self.recorder
        stats = recorder.stats
        tally = self._tally(trace)
        complete = self._is_complete(trace)
        shuffle_buffer = self.insight.shuffle_buffer()
        window = window_of(trace, stats, shuffle_buffer)
        traffic = self._traffic(trace, tally.samples)
        volume = self._volume(tally.samples, complete, traffic)
        _, gpu_source = gpu_utilization(trace, window)
        slept_by_count = gpu_source == "emulated" and not recorder.is_paced_by_tokens
        overlaps = trace.prefetch.in_background
        has_its_batches = complete or trace.line.batches == options.batches
        is_cut_short = bool(options.most_seconds) and recorder.is_cut and not has_its_batches

        def figures_in(window: Window) -> Figures:
            figures = replace(figures_of(trace, window), complete=complete)
            figures = with_count(figures, tally, slept_by_count, overlaps)
            if amount := recorder.contents.amount:
                figures = with_amount(figures, amount.so_far(), trace.line, window)
            if stats:
                figures = with_work(figures, stats)
            return with_traffic(figures, volume, traffic)

        slept_for = trace.samples if slept_by_count and overlaps else tally.samples
        observed = LoaderSettings(trace.prefetch.workers, self._batch_size(trace, tally))
        settings = stats.settings if stats else observed
        arguments = {**recorder.facts.arguments, SHUFFLE_BUFFER: shuffle_buffer}
        record = EpochRecord(
            figures=figures_in(window),
            whole=figures_in(whole_run(trace.line)),
            findings=window.findings,
            series=series_of(trace, origin, number, tally.samples),
            settings=replace(settings, arguments=arguments),
            accelerator=recorder.accelerator(trace.gpu.name if trace.gpu else None),
            gpu_utilization_source=gpu_source,
            cores=trace.readings.cores,
            warnings=(*_about_the_count(tally, slept_for), *self._about_the_data()),
            cadence=self._cadence(trace, tally.samples, is_cut_short),
            is_cut_short=is_cut_short,
            batches_ahead=trace.prefetch.batches_ahead,
            steps=steps_of(trace.line, window),
            batches=recorder.batches,
        )
        # A bounded run may have gone round an endless loader.
        has_cycled = not complete and tally.samples > (length_of(self._index) or 0)
        may_repeat = options.resampled or recorder.facts.resampled or has_cycled
        keys = recorder.contents.keys
        record = self.insight.added_to(record, trace, window, stats, keys, may_repeat)
        if options.ordered:
            record = replace(record, order=None)
        return with_setup(record, self._setup, options) if self._setup else record

    def _cadence(self, trace: Trace, samples: int, is_cut_short: bool) -> Cadence | None:
        cadence = cadence_of(trace, samples)
        if not (cadence and is_cut_short):
            return cadence
        batches = min(length_of(self.recorder.loader) or ENDLESS, self._options.batches or ENDLESS)
        is_foreseeable = cadence.is_foreseeable and batches < ENDLESS
        return replace(cadence, batches=batches, is_open_ended=True, is_foreseeable=is_foreseeable)

    def _traffic(self, trace: Trace, samples: int) -> Traffic | None:
        """Return the store's own count of the requests, or else the client's."""
        if stats := self.recorder.stats:
            of_client = stats.traffic
        else:
            of_client = self.insight.traffic(self._index, self._in_stored_samples(samples))
        return trace.traffic or of_client

    def _in_stored_samples(self, samples: int) -> float:
        """Convert the loader's samples to the index's, which may cut the dataset up otherwise."""
        audited = self._audited
        if self._index and audited.of_dataset and audited.total:
            return samples * len(self._index) / audited.total
        return len(self._index) if self._index and audited.doubt else samples

    def _volume(self, samples: int, complete: bool, traffic: Traffic | None) -> Volume:
        """Return the bytes that the epoch delivered, from the best source that there is."""
        stats = self.recorder.stats
        dataset = self._context.dataset
        if stats and dataset is not None:
            whole = dataset.index()
            share = stats.work.bytes_delivered / max(whole.payload_bytes, 1)
            if stats.settings.access == "random":  # It fetches no more of a sample than it uses.
                size = round(whole.stored_bytes[stats.with_fields] * share)
                return contents.measured(size, traffic)
            return contents.of_share(whole, share, traffic)
        size = stats.work.bytes_delivered if stats else self.recorder.contents.bytes
        if size:
            return contents.measured(size, traffic)
        if self._index is not None and self._is_whole:
            ranks = self._context.monitor.ranks
            stored = self._in_stored_samples(samples)
            return contents.of_samples(self._index, stored, ranks.size if ranks else 1, traffic)
        if self._index is not None and self._audited.doubt:
            return contents.of_unknown_samples(self._index, traffic)
        return contents.estimated(self._index, samples, complete, traffic)

    def _about_the_data(self) -> list[str]:
        is_built_in = self.recorder.stats is not None
        warnings = self._index.remarks.warnings(needs_classes=is_built_in) if self._index else []
        if doubt := self._audited.doubt:
            remedy = "pass expect=, the samples in an epoch, or key= to find duplicates"
            warnings.append(f"the count of samples was not audited, since {doubt}; {remedy}")
        return warnings


def _about_the_count(tally: Tally, slept_for: int) -> list[str]:
    if tally.doubt:
        return [f"nothing confirms the number of samples: {tally.doubt}"]
    if slept_for != tally.samples:
        return [
            f"the emulated accelerator computed for {slept_for:,} samples, and the epoch turned "
            f"out to hold {tally.samples:,}, so the figures may be too low; pass count=, a "
            "function that gives the samples in a batch"
        ]
    return []
