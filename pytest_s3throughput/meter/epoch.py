"""One pass over a loader: what it delivered, its audit, and its record."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..datasets.names import NO_CLASS
from ..hooks.fetches import iterators_at_work
from ..hooks.torch_internals import never_free_in_children, worker_pids
from ..results.errors import ThroughputError
from ..results.metrics import Figures
from ..results.result import SHUFFLE_BUFFER, Cadence, LoaderSettings
from ..results.traffic import Traffic
from ..runtime.roles import Role
from . import contents
from .amounts import AmountCounter, holds_tokens
from .audit import Audited, Delivery, audit, audit_reads
from .contents import Contents, Volume
from .context import ReadingContext, Trainer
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
from .insight import Insight
from .loaders import LoaderFacts, facts_of, length_of
from .monitor import Activity
from .options import Loader, ReadingOptions, is_factory
from .read_ahead import Inner
from .recorder import LoopSpec, Recorder
from .recording import EpochRecord
from .slicing import ENDLESS, cadence_of
from .timeline import Window, steps_of, whole_run
from .trace import LoaderStats, ReportsStats, Trace

if TYPE_CHECKING:
    from ..datasets.index import Outline

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH


class Epoch:
    """Call `open`, take the batches from `recorder`, and then call `stop`, `audit` and `record`."""

    def __init__(
        self,
        options: ReadingOptions,
        context: ReadingContext,
        activity: Activity,
        on_error: Callable[[Exception], None],
        is_sliced: bool,
        insight: Insight,
    ) -> None:
        never_free_in_children(self, options, options.step)
        self.insight = insight
        self._options = options
        self._context = context
        self._on_error = on_error
        self._loader: Any = None
        self._stats: LoaderStats | None = None
        """Set if a built-in loader is at work, even inside a wrapper."""
        self._reporter: ReportsStats | None = None
        self._facts = LoaderFacts()
        self._contents = Contents(options, self._facts)
        self._has_batches = False
        self._audited = Audited()
        self._index: Outline | None = None
        self._trainer = context.trainer if options.has_step else None
        may_use_gpu = options.has_step
        if isinstance(options.step, Trainer):
            self._trainer = options.step
            may_use_gpu = options.step.uses_cuda
        self._labels: dict[str, None] = {}
        """The labels that the trainer had after this epoch's steps, in their order."""
        spec = LoopSpec(
            count=self._take,
            batches=options.batches,
            seconds=options.seconds,
            needs_longer=self._needs_longer if options.most_seconds else None,
            prefetch=options.prefetch,
            inner=self._inner,
            accelerator=self._trainer,
            # A pause between slices would look like time that the trainer may make up for.
            accelerator_is_step=self._trainer is options.step and not is_sliced,
            may_use_gpu=may_use_gpu,
        )
        self.recorder = Recorder(spec, context.monitor, activity)

    def open(self, source: Loader) -> None:
        """Make the loader within the timed span, since making it may start to prefetch."""
        loader: Any = source() if is_factory(source) else source  # type: ignore[operator]
        self._loader = loader
        never_free_in_children(source, loader)
        self._reporter = loader if isinstance(loader, ReportsStats) else self._context.dataset
        if self._reporter is loader and loader is not source:
            self._context.monitor.forget_traffic()  # Building one of ours may probe the store.
        if self._reporter is not None:
            self._reporter.stats_listeners.append(self._hear)
        self._facts = facts_of(loader)
        self._contents = Contents(self._options, self._facts)
        self.recorder.open(loader)

    def stop(self, release: bool, for_audit: bool = False) -> Trace:
        if self._trainer and self._has_batches:
            self._note_label(self._trainer)
        if self._reporter is not None:
            self._reporter.stats_listeners.remove(self._hear)
        try:
            return self.recorder.stop(release, self._wait_for_retries if for_audit else None)
        finally:
            self.insight.close()

    def _wait_for_retries(self) -> None:
        if self._has_batches and not self._is_complete(self.recorder.complete):
            self.insight.wait_for_retries(has_indices=bool(self._indices()))

    def forget_loader(self) -> None:
        """Let the loader go now.

        An epoch is freed only by the garbage collector, in which a DataLoader with persistent
        workers takes 5 s for each to end, in the middle of whatever runs then.
        """
        self._loader = None
        self._reporter = None
        self.recorder.forget_loader()

    def _hear(self, stats: LoaderStats) -> None:
        if self.recorder.is_active and not self._has_batches:
            self._stats = stats

    def _inner(self) -> Inner | None:
        if stats := self._stats:
            is_wrapped = self._reporter is not self._loader
            return Inner(stats.iterator, stats.settings.busy_workers or 0, is_wrapped)
        iterators = iterators_at_work() if self._options.sees_through_wrapper else []
        if not iterators or iterators[-1] is self.recorder.iterator:
            return None
        return Inner(iterators[-1], len(worker_pids(iterators[-1])), is_wrapped=True)

    def _needs_longer(self, seconds: float) -> bool:
        most_seconds = self._options.most_seconds or 0
        if self._options.is_glimpse and seconds < 2 * most_seconds:
            # Past its middle, a cut spares less time than the whole round that must follow repeats.
            return 2 * self.recorder.batches >= (length_of(self._loader) or ENDLESS)
        return seconds < most_seconds and not self._window(self.recorder.peek()).steady

    def _window(self, trace: Trace) -> Window:
        return window_of(trace, self._stats, self.insight.shuffle_buffer())

    def _take(self, batch: object) -> int:
        """Add the batch to the epoch's contents, and return its samples."""
        trainer = self._trainer
        if not self._has_batches:
            self._first_batch(batch)
        elif trainer and trainer.label not in self._labels:
            self._note_label(trainer)
        try:
            samples = self._contents.add(batch)
        except Exception as error:
            self._on_error(error)
            return 0
        if trainer:
            trainer.positions = self._contents.positions
        return samples

    def _first_batch(self, batch: object) -> None:
        self._has_batches = True
        inner = self._inner()
        self.insight.first_batch(self._loader, inner.iterator if inner else self.recorder.iterator)
        if self._contents.amount is None and self._needs_tokens(batch):
            self._contents.amount = AmountCounter(self._options)

    @property
    def _is_paced_by_tokens(self) -> bool:
        return bool(self._trainer and self._trainer.tokens_per_second)

    def _needs_tokens(self, batch: object) -> bool:
        is_wanted = self._options.may_have_tokens or (self._stats and self._stats.sequence_length)
        return self._is_paced_by_tokens or (bool(is_wanted) and holds_tokens(batch))

    def _note_label(self, trainer: Trainer) -> None:
        if trainer.has_stepped or trainer is self._options.step:
            self._labels[trainer.label] = None

    # The audit.

    def audit(self, trace: Trace) -> bool:
        """Audit the epoch, and return whether its samples are known to be the dataset's."""
        options = self._options
        dataset = self._context.dataset
        stats = self._stats
        ranks = self._context.monitor.ranks
        self._contents.finish()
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
        is_whole = audited.of_dataset or (expects_all and audited.reading is not None)
        if not stats:  # The built-in loader checks each sample's bytes itself.
            audit_reads(shares, audited, is_whole, dataset, self._index)
        return is_whole

    def _delivery(self, trace: Trace) -> Delivery:
        tally = self._tally(trace)
        facts = self._facts
        indices = self._indices()
        return Delivery(
            tally=tally,
            complete=self._is_complete(trace.complete),
            workers=trace.prefetch.workers,
            batch_size=self._batch_size(trace, tally),
            keys=self._contents.keys,
            drop_last=self._options.drop_last or facts.drop_last,
            resampled=self._options.resampled or facts.resampled,
            seen=self._stats.seen if self._stats else None,
            shard=facts.shard,
            tokens=self._contents.tokens(),
            bytes_fetched=(trace.traffic or self.insight).bytes_fetched,
            reads=self.insight.reads(trace, indices, tally.samples),
            items=facts.items,
            has_one_sample_an_index=indices == tally.samples,
            batches_ahead=trace.prefetch.depth or 0,
        )

    def _indices(self) -> int:
        """Return how many indices a DataLoader fetched for the delivered batches, or else 0."""
        return min(self._facts.items or 0, self.recorder.batches * (self._facts.size or 0))

    def _tally(self, trace: Trace) -> Tally:
        tally = self._contents.tally(trace.samples)
        if self._audited.reading is not None and self._audited.confirms_count:
            return tally.confirmed_as(self._audited.reading)
        return tally

    def _batch_size(self, trace: Trace, tally: Tally) -> int:
        return round(self._contents.largest * tally.samples / trace.samples)

    def _is_complete(self, is_exhausted: bool) -> bool:
        if is_exhausted:
            return self._stats is None or self._stats.finished
        # Frameworks that know a loader's length never ask it for the batch after the last.
        return not self.recorder.is_cut and self.recorder.batches == length_of(self._loader)

    # The record.

    def record(self, trace: Trace, origin: float, number: int, is_whole: bool) -> EpochRecord:
        """Return the record of the round's epoch of this number, with times from `origin`."""
        stats = self._stats
        tally = self._tally(trace)
        complete = self._is_complete(trace.complete)
        window = self._window(trace)
        traffic = self._traffic(trace, tally.samples)
        volume = self._volume(tally.samples, complete, is_whole, traffic)
        _, gpu_source = gpu_utilization(trace, window)
        slept_by_count = gpu_source == "emulated" and not self._is_paced_by_tokens
        overlaps = trace.prefetch.in_background
        has_its_batches = complete or trace.line.batches == self._options.batches
        is_cut_short = (
            bool(self._options.most_seconds) and self.recorder.is_cut and not has_its_batches
        )

        def figures_in(window: Window) -> Figures:
            figures = replace(figures_of(trace, window), complete=complete)
            figures = with_count(figures, tally, slept_by_count, overlaps)
            if tally.doubt:
                figures = replace(
                    figures,
                    unconfirmed_count=tally.doubt.counted,
                    suggested_count=tally.doubt.suggestion,
                    slept_by_count=slept_by_count or None,
                )
            if amount := self._contents.amount:
                figures = with_amount(figures, amount.so_far(), trace.line, window)
            if stats:
                figures = with_work(figures, stats)
            return with_traffic(figures, volume, traffic)

        series = series_of(trace, origin, number)
        for point in series:
            if rate := point["samples_per_second"]:
                point["samples_per_second"] = round(rate * tally.samples / trace.samples, 4)
        slept_for = trace.samples if slept_by_count and overlaps else tally.samples
        observed = LoaderSettings(trace.prefetch.workers, self._batch_size(trace, tally))
        settings = stats.settings if stats else observed
        arguments = {**self._facts.arguments, SHUFFLE_BUFFER: self.insight.shuffle_buffer()}
        record = EpochRecord(
            figures=figures_in(window),
            whole=figures_in(whole_run(trace.line)),
            findings=window.findings,
            series=series,
            settings=replace(settings, arguments=arguments),
            accelerator=self._accelerator(trace),
            gpu_utilization_source=gpu_source,
            cores=trace.readings.cores,
            warnings=(*_about_the_count(tally, slept_for), *self._about_the_data()),
            cadence=self._cadence(trace, tally.samples, is_cut_short),
            is_cut_short=is_cut_short,
            batches_ahead=trace.batches_ahead,
            steps=steps_of(trace.line, window),
            batches=self.recorder.batches,
        )
        # A bounded run may have gone round an endless loader.
        has_cycled = not complete and tally.samples > (length_of(self._index) or 0)
        may_repeat = self._options.resampled or self._facts.resampled or has_cycled
        keys = self._contents.keys
        record = self.insight.added_to(record, trace, window, stats, keys, may_repeat)
        return replace(record, order=None) if self._options.ordered else record

    def _cadence(self, trace: Trace, samples: int, is_cut_short: bool) -> Cadence | None:
        cadence = cadence_of(trace, samples)
        if not (cadence and is_cut_short):
            return cadence
        batches = min(length_of(self._loader) or ENDLESS, self._options.batches or ENDLESS)
        is_foreseeable = cadence.is_foreseeable and batches < ENDLESS
        return replace(cadence, batches=batches, is_open_ended=True, is_foreseeable=is_foreseeable)

    def _traffic(self, trace: Trace, samples: int) -> Traffic | None:
        """Return the store's own count of the requests, or else the client's."""
        if self._stats:
            of_client = self._stats.traffic
        else:
            of_client = self.insight.traffic(self._index, self._in_stored_samples(samples))
        return trace.traffic or of_client

    def _in_stored_samples(self, samples: int) -> float:
        """Convert the loader's samples to the index's, which may cut the dataset up otherwise."""
        audited = self._audited
        if self._index and audited.of_dataset and audited.total:
            return samples * len(self._index) / audited.total
        return len(self._index) if self._index and audited.doubt else samples

    def _volume(
        self, samples: int, complete: bool, is_whole: bool, traffic: Traffic | None
    ) -> Volume:
        """Return the bytes that the epoch delivered, from the best source that there is."""
        stats = self._stats
        dataset = self._context.dataset
        if stats and dataset is not None:
            whole = dataset.index()
            share = stats.work.bytes_delivered / max(whole.payload_bytes, 1)
            if stats.settings.access == "random":  # It fetches no more of a sample than it uses.
                size = round(whole.stored_bytes[stats.with_fields] * share)
                return contents.measured(size, traffic)
            return contents.of_share(whole, share, traffic)
        size = stats.work.bytes_delivered if stats else self._contents.bytes
        if size:
            return contents.measured(size, traffic)
        if self._index is not None and is_whole:
            ranks = self._context.monitor.ranks
            stored = self._in_stored_samples(samples)
            return contents.of_samples(self._index, stored, ranks.size if ranks else 1, traffic)
        if self._index is not None and self._audited.doubt:
            return contents.of_unknown_samples(self._index, traffic)
        return contents.estimated(self._index, samples, complete, traffic)

    def _about_the_data(self) -> list[str]:
        warnings = self._index.remarks.warnings() if self._index else []
        warnings = [text for text in warnings if self._stats or not text.startswith(NO_CLASS)]
        if doubt := self._audited.doubt:
            remedy = "pass expect=, the samples in an epoch, or key= to find duplicates"
            warnings.append(f"the count of samples was not audited, since {doubt}; {remedy}")
        return warnings

    def _accelerator(self, trace: Trace) -> str:
        gpu = trace.gpu.name if trace.gpu else None
        if self._trainer and self._labels:
            return self._trainer.describe(list(self._labels), gpu)
        if gpu:
            return f"own step on {gpu}"
        return "own step" if self._options.has_step else "none"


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
