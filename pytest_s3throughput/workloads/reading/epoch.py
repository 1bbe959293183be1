"""One pass over a loader: what it delivered, and its record."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...meter.counting import counter_for
from ...meter.figures import figures_of, gpu_utilization, series_of
from ...meter.monitor import Activity
from ...meter.prefetch import Inner
from ...meter.recorder import LoopSpec, Recorder
from ...meter.trace import Trace
from ...meter.window import Window, whole_run
from ...model.metrics import Figures
from ...model.setup import LoaderSettings
from ..record import EpochRecord
from ..trainers.base import Trainer
from .audit import Delivery, KeyLog, audit
from .context import ReadingContext
from .figures import with_traffic, with_work
from .options import Loader, ReadingOptions, is_factory
from .stats import LoaderStats, ReportsStats
from .window import window_of


class Epoch:
    def __init__(
        self,
        options: ReadingOptions,
        context: ReadingContext,
        activity: Activity,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._options, self._context, self._on_error = options, context, on_error
        self._loader: Any = None
        self._stats: LoaderStats | None = None
        """Set if a built-in loader is at work, even inside a wrapper."""
        self._reporter: ReportsStats | None = None
        self._keys = None if options.key is None else KeyLog(options.key)
        self._bytes = 0
        self._trainer = trainer = options.step if isinstance(options.step, Trainer) else None
        if options.has_step and trainer is None:
            self._trainer = trainer = context.trainer
        spec = LoopSpec(
            count=self._take,
            batches=options.batches,
            seconds=options.seconds,
            prefetch=options.prefetch,
            inner=self._inner,
            accelerator=trainer,
            accelerator_is_step=trainer is options.step,
            may_use_gpu=trainer.uses_cuda if trainer else options.has_step,
        )
        self.recorder = Recorder(spec, context.monitor, activity)

    def open(self, source: Loader) -> None:
        """Within the timed span, since a function that makes a loader may start to prefetch."""
        self._loader = source() if is_factory(source) else source  # type: ignore[operator]
        loader: Any = self._loader
        self._reporter = loader if isinstance(loader, ReportsStats) else self._context.dataset
        if self._reporter is loader and loader is not source:
            self._context.monitor.forget_traffic()  # building one of ours may probe the store
        if self._reporter is not None:
            self._reporter.stats_listeners.append(self._hear)
        self._count = counter_for(loader, self._options.count)
        self.recorder.open(loader)

    def stop(self, release: bool) -> Trace:
        if self._reporter is not None:
            self._reporter.stats_listeners.remove(self._hear)
        return self.recorder.stop(release)

    def _hear(self, stats: LoaderStats) -> None:
        if self.recorder.is_active and not self.recorder.batches:
            self._stats = stats

    def _inner(self) -> Inner | None:
        if not (stats := self._stats):
            return None
        is_wrapped = self._reporter is not self._loader
        return Inner(stats.iterator, stats.settings.busy_workers or 0, is_wrapped)

    def _take(self, batch: object) -> int:
        try:
            samples = self._count(batch)
            if self._keys:
                self._keys.add(batch, samples)
            if self._options.size:
                self._bytes += self._options.size(batch)
        except Exception as error:
            self._on_error(error)
            return 0
        return samples

    def audit(self, trace: Trace) -> bool:
        """Returns whether the epoch is known to have held each sample of the dataset."""
        options, dataset, stats = self._options, self._context.dataset, self._stats
        sampler = getattr(self._loader, "sampler", None)
        own = Delivery(
            samples=trace.samples,
            complete=self._is_complete(trace),
            workers=trace.prefetch.workers,
            batch_size=int(trace.line.delivered[0]),
            keys=self._keys.counts if self._keys else None,
            drop_last=options.drop_last or bool(getattr(self._loader, "drop_last", False)),
            resampled=options.resampled or bool(getattr(sampler, "replacement", False)),
            seen=stats and stats.seen,
        )
        ranks = self._context.monitor.ranks
        shares = ranks.gather(own) if ranks else [own]
        if ranks and stats and stats.audit_ranks and all(share.complete for share in shares):
            stats.audit_ranks([share.seen for share in shares])
        return audit(shares, options.expect, dataset)

    def _is_complete(self, trace: Trace) -> bool:
        if trace.complete:
            return self._stats is None or self._stats.finished
        # Frameworks that know a loader's length never ask it for the batch after the last.
        return not self.recorder.is_cut and self.recorder.batches == length_of(self._loader)

    def record(self, trace: Trace, origin: float, number: int, is_whole: bool) -> EpochRecord:
        stats, dataset = self._stats, self._context.dataset
        window = window_of(trace, stats)
        delivered = self._bytes or None
        if is_whole and dataset is not None and not delivered and not stats:
            delivered = int(dataset.index().lengths.sum()) * trace.samples // len(dataset)

        def figures_in(window: Window) -> Figures:
            figures = figures_of(trace, window)
            figures = replace(figures, bytes_delivered=delivered, complete=self._is_complete(trace))
            figures = with_work(figures, stats) if stats else figures
            return with_traffic(figures, trace.traffic or (stats.traffic if stats else None))

        guessed = LoaderSettings(trace.prefetch.workers, int(trace.line.delivered[0]))
        return EpochRecord(
            figures=figures_in(window),
            whole=figures_in(whole_run(trace.line)),
            findings=window.findings,
            series=series_of(trace, origin, number),
            settings=stats.settings if stats else guessed,
            accelerator=self._accelerator(trace),
            gpu_utilization_source=gpu_utilization(trace, window)[1],
            cores=trace.readings.cores,
            warnings=stats.warnings if stats else (),
        )

    def _accelerator(self, trace: Trace) -> str:
        trainer = self._trainer
        if trainer and (trainer.busy_seconds != 0 or trainer is self._options.step):
            return trainer.label
        if trace.gpu:
            return f"own step on {trace.gpu}"
        return "own step" if self._options.has_step else "none"


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except Exception:  # torch raises TypeError, and other libraries what they like
        return None
