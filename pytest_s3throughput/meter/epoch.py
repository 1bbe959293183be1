"""One pass over a loader: what it delivered, and its record."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..datasets.names import NO_CLASS
from ..hooks.torch_internals import never_free_in_children
from ..results.errors import ThroughputError
from ..results.metrics import Figures
from ..results.result import LoaderSettings
from ..results.traffic import Traffic
from ..runtime.roles import Role
from ..trainers.base import Trainer
from . import contents as volume
from .audit import Audited, Delivery, audit, audit_reads
from .contents import Contents
from .context import ReadingContext
from .counting import Tally
from .figures import (
    figures_of,
    gpu_utilization,
    series_of,
    window_of,
    with_count,
    with_tokens,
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
from .slicing import cadence_of
from .timeline import Window, steps_of, whole_run
from .tokens import USUAL_FIELD, TokenCounter, holds_tokens
from .trace import LoaderStats, ReportsStats, Trace

if TYPE_CHECKING:
    from ..datasets.index import Outline

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH


class Epoch:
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
        self._options, self._context, self._on_error = options, context, on_error
        self._loader: Any = None
        self._stats: LoaderStats | None = None
        """Set if a built-in loader is at work, even inside a wrapper."""
        self._reporter: ReportsStats | None = None
        self._facts = LoaderFacts()
        self._contents = Contents(options, self._facts)
        self._audited = Audited()
        self._index: Outline | None = None
        self._trainer = trainer = options.step if isinstance(options.step, Trainer) else None
        if options.has_step and trainer is None:
            self._trainer = trainer = context.trainer
        self._accelerators: dict[str, None] = {}
        """The labels that the trainer had after this epoch's steps, in their order."""
        is_step = trainer is options.step
        spec = LoopSpec(
            count=self._take,
            batches=options.batches,
            seconds=options.seconds,
            prefetch=options.prefetch,
            inner=self._inner,
            accelerator=trainer,
            # A pause between slices would look like time that the trainer may make up for.
            accelerator_is_step=is_step and not is_sliced,
            may_use_gpu=trainer.uses_cuda if trainer and is_step else options.has_step,
        )
        self.recorder = Recorder(spec, context.monitor, activity)

    def open(self, source: Loader) -> None:
        """Within the timed span, since a function that makes a loader may start to prefetch."""
        self._loader = source() if is_factory(source) else source  # type: ignore[operator]
        loader: Any = self._loader
        never_free_in_children(source, loader)
        self._reporter = loader if isinstance(loader, ReportsStats) else self._context.dataset
        if self._reporter is loader and loader is not source:
            self._context.monitor.forget_traffic()  # building one of ours may probe the store
        if self._reporter is not None:
            self._reporter.stats_listeners.append(self._hear)
        self._facts = facts_of(loader)
        self._contents = Contents(self._options, self._facts)
        self.recorder.open(loader)

    def stop(self, release: bool) -> Trace:
        self._note_accelerator()
        if self._reporter is not None:
            self._reporter.stats_listeners.remove(self._hear)
        try:
            return self.recorder.stop(release)
        finally:
            self.insight.close()

    def forget_loader(self) -> None:
        """An epoch is freed only by the garbage collector, in which a DataLoader with persistent
        workers takes 5 s for each to end, in the middle of whatever runs then.
        """
        self._loader = self._reporter = None
        self.recorder.forget_loader()

    def _hear(self, stats: LoaderStats) -> None:
        if self.recorder.is_active and not self.recorder.batches:
            self._stats = stats

    def _inner(self) -> Inner | None:
        if not (stats := self._stats):
            return None
        is_wrapped = self._reporter is not self._loader
        return Inner(stats.iterator, stats.settings.busy_workers or 0, is_wrapped)

    def _take(self, batch: object) -> int:
        if not self.recorder.batches:
            iterator = self._stats.iterator if self._stats else self.recorder.iterator
            self.insight.first_batch(self._loader, iterator)
            if self._contents.tokens is None and self._needs_tokens(batch):
                self._contents.tokens = TokenCounter(USUAL_FIELD)
        self._note_accelerator()
        try:
            samples = self._contents.add(batch)
        except Exception as error:
            self._on_error(error)
            return 0
        if self._trainer:
            self._trainer.positions = self._contents.positions
        return samples

    def _needs_tokens(self, batch: object) -> bool:
        if self._trainer and self._trainer.tokens_per_second:
            return True
        is_wanted = self._options.may_have_tokens or (self._stats and self._stats.sequence_length)
        return bool(is_wanted) and holds_tokens(batch)

    def _tally(self, trace: Trace) -> Tally:
        tally = self._contents.tally(trace.samples, trace.prefetch.workers)
        return tally if (reading := self._audited.reading) is None else tally.settled(reading)

    def _batch_size(self, trace: Trace, tally: Tally) -> int:
        return round(self._contents.largest * tally.samples / trace.samples)

    def audit(self, trace: Trace) -> bool:
        """Returns whether the epoch's samples are known to be the dataset's."""
        options, dataset, stats = self._options, self._context.dataset, self._stats
        tally, facts = self._tally(trace), self._facts
        indices = min(facts.items or 0, self.recorder.batches * (facts.size or 0))
        own = Delivery(
            tally=tally,
            complete=self._is_complete(trace),
            workers=trace.prefetch.workers,
            batch_size=self._batch_size(trace, tally),
            keys=self._contents.keys,
            drop_last=options.drop_last or facts.drop_last,
            resampled=options.resampled or facts.resampled,
            seen=stats and stats.seen,
            shard=facts.shard,
            is_indexed=facts.items is not None,
            tokens=self._contents.tokens.so_far().total if self._contents.tokens else None,
            bytes_fetched=(trace.traffic or self.insight).bytes_fetched,
            reads=self.insight.reads(trace, has_full_batches=0 < indices <= tally.samples),
            items=facts.items,
            has_one_sample_an_index=indices == tally.samples,
            batches_ahead=trace.prefetch.depth or 0,
        )
        ranks = self._context.monitor.ranks
        shares = ranks.gather(own) if ranks else [own]
        if ranks and stats and stats.audit_ranks and all(share.complete for share in shares):
            stats.audit_ranks([share.seen for share in shares])
        self._audited = found = audit(shares, options.expect, dataset)
        is_known = found.of_dataset or found.doubt or stats
        # Indexing a source reads it, which only a local backend, with its counters, does for free.
        if dataset is not None and (is_known or (trace.traffic and not options.size)):
            with contextlib.suppress(ThroughputError):  # expect= also serves formats unknown here
                self._index = dataset.outline()
        is_whole = found.reading is not None and options.expect == length_of(self._index)
        is_whole = found.of_dataset or (is_whole and self._index is not None)
        if not stats:  # The built-in loader checks each sample's bytes itself.
            audit_reads(shares, found, is_whole, dataset, self._index)
        return is_whole

    def _in_stored_samples(self, samples: int) -> float:
        """The loader may cut the dataset up otherwise than its index does."""
        index, found = self._index, self._audited
        if index and found.of_dataset and found.total:
            return samples * len(index) / found.total
        return len(index) if index and found.doubt else samples

    def _is_complete(self, trace: Trace) -> bool:
        if trace.complete:
            return self._stats is None or self._stats.finished
        # Frameworks that know a loader's length never ask it for the batch after the last.
        return not self.recorder.is_cut and self.recorder.batches == length_of(self._loader)

    def _volume(
        self, samples: int, complete: bool, of_dataset: bool, traffic: Traffic | None
    ) -> volume.Volume:
        stats, dataset, index = self._stats, self._context.dataset, self._index
        if stats and dataset is not None:
            whole = dataset.index()
            share = stats.work.bytes_delivered / max(whole.payload_bytes, 1)
            if stats.settings.access == "random":  # it fetches no more of a sample than it uses
                size = round(whole.stored_bytes[stats.with_fields] * share)
                return volume.measured(size, traffic)
            return volume.of_share(whole, share, traffic)
        if size := stats.work.bytes_delivered if stats else self._contents.bytes:
            return volume.measured(size, traffic)
        if index is not None and of_dataset:
            ranks, stored = self._context.monitor.ranks, self._in_stored_samples(samples)
            return volume.of_samples(index, stored, ranks.size if ranks else 1, traffic)
        if index is not None and self._audited.doubt:
            return volume.of_unknown_samples(index, traffic)
        return volume.estimated(index, samples, complete, traffic)

    def record(self, trace: Trace, origin: float, number: int, is_whole: bool) -> EpochRecord:
        stats, tally, complete = self._stats, self._tally(trace), self._is_complete(trace)
        window = window_of(trace, stats)
        stored = self._in_stored_samples(tally.samples)
        own = stats.traffic if stats else self.insight.traffic(self._index, stored)
        traffic = trace.traffic or own
        delivered = self._volume(tally.samples, complete, is_whole, traffic)
        source = gpu_utilization(trace, window)[1]
        overlaps, tokens = trace.prefetch.in_background, self._contents.tokens
        is_emulated = source == "emulated" and not (self._trainer or Trainer).tokens_per_second

        def figures_in(window: Window) -> Figures:
            figures = replace(figures_of(trace, window), complete=complete)
            figures = with_count(figures, tally, is_emulated, overlaps)
            figures = (
                with_tokens(figures, tokens.so_far(), trace.line, window) if tokens else figures
            )
            figures = with_work(figures, stats) if stats else figures
            return with_traffic(figures, delivered, traffic)

        series = series_of(trace, origin, number)
        for point in series if tally.samples != trace.samples else ():
            if rate := point["samples_per_second"]:
                point["samples_per_second"] = round(rate * tally.samples / trace.samples, 4)
        dataset = self._context.dataset
        doubts = _doubts(tally, trace.samples if is_emulated and overlaps else tally.samples)
        guessed = LoaderSettings(trace.prefetch.workers, self._batch_size(trace, tally))
        record = EpochRecord(
            figures=figures_in(window),
            whole=figures_in(whole_run(trace.line)),
            findings=window.findings,
            series=series,
            settings=stats.settings if stats else guessed,
            accelerator=self._accelerator(trace),
            gpu_utilization_source=source,
            cores=trace.readings.cores,
            warnings=(*doubts, *self._about_the_data()),
            cadence=cadence_of(trace, tally.samples, dataset is not None and dataset.has_shards),
            batches_ahead=trace.batches_ahead,
            steps=steps_of(trace.line, window),
        )
        keys, options = self._contents.keys, self._options
        # A bounded run may have gone round an endless loader.
        has_cycled = not complete and tally.samples > (length_of(self._index) or 0)
        may_repeat = options.resampled or self._facts.resampled or has_cycled
        record = self.insight.added_to(record, trace, window, stats, keys, may_repeat)
        return replace(record, order=None) if options.ordered else record

    def _about_the_data(self) -> list[str]:
        found = self._index.remarks.warnings() if self._index else []
        found = [text for text in found if self._stats or not text.startswith(NO_CLASS)]
        if doubt := self._audited.doubt:
            remedy = "pass expect=, the samples in an epoch, or key= to find duplicates"
            found.append(f"the count of samples was not audited, since {doubt}; {remedy}")
        return found

    def _note_accelerator(self) -> None:
        trainer = self._trainer
        is_at_work = trainer and (trainer.has_stepped or trainer is self._options.step)
        if trainer and is_at_work and self.recorder.batches:
            self._accelerators[trainer.label] = None

    def _accelerator(self, trace: Trace) -> str:
        if self._trainer and (labels := list(self._accelerators)):
            return self._trainer.describe(labels, trace.gpu)
        if trace.gpu:
            return f"own step on {trace.gpu}"
        return "own step" if self._options.has_step else "none"


def _doubts(tally: Tally, slept_for: int) -> tuple[str, ...]:
    remedy = "pass count=, a function that gives the samples in a batch"
    if tally.rivals:
        return (
            f"the epoch held {tally.describe()} samples; the figures are for the first, and a "
            f"threshold must hold for each; {remedy}",
        )
    if slept_for != tally.samples:
        return (
            f"the emulated accelerator computed for {slept_for:,} samples, and the epoch turned "
            f"out to hold {tally.samples:,}, so the figures may be too low; {remedy}",
        )
    return ()
