"""One round: a cold start, then each epoch with its audit and its figures."""

from __future__ import annotations

import contextlib
import socket
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from ..errors import AuditError, SettingError
from ..ledger import Traffic
from ..result import Figures, Rank
from ..torch_internals import shut_down
from ..units import format_number
from . import pooling
from .audit import Delivery, audit
from .epoch import Epoch, is_factory, is_one_shot
from .instruments import Instruments
from .job import Job, Surroundings
from .watchdog import Watchdog, explain
from .window import Window, find_window


class Round:
    """Iterate over `batches()`, then read the attributes."""

    def __init__(self, job: Job, around: Surroundings, title: str) -> None:
        self._job, self._around, self._title = job, around, title
        self.epochs: list[Figures] = []
        self.series: list[dict[str, float | None]] = []
        self.ranks: list[Rank] = []
        self.settings: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.accelerator = "none"
        self.gpu_utilization_source: str | None = None
        self._epoch: Epoch | None = None
        self._ticks = 0
        self._auditing = False

    def batches(self) -> Generator[Any, None, None]:
        job, around = self._job, self._around
        if job.epochs > 1 and is_one_shot(job.loader):
            raise SettingError(
                "an iterator or generator gives one epoch; "
                "for more, pass the function that makes it"
            )
        if around.dataset is not None:
            around.dataset._begin_round(job.loader)
        self._instruments = instruments = Instruments(around)
        self.cores = instruments.cores
        watchdog = Watchdog(around.timeout, self._sign_of_life, self._show_progress)
        try:
            self._origin = around.clock()
            instruments.sampler.start()
            with watchdog.watching():
                for number in range(job.epochs):
                    yield from self._run_epoch(number)
        except GeneratorExit:
            raise
        except BaseException as error:
            workers = watchdog.new_workers() + (self._epoch.processes if self._epoch else [])
            explained = explain(error, workers)
            self._kill(watchdog.new_workers())
            if explained:
                raise explained from None
            raise
        finally:
            instruments.close()
            around.progress.clear()
            self._epoch = None

    def _run_epoch(self, number: int) -> Generator[Any, None, None]:
        job, around = self._job, self._around
        began = around.clock() if number else self._origin
        before = self._traffic()
        if around.team:
            around.team.gather(None)
        started = around.clock()  # a function that makes a loader may start to prefetch
        loader = job.loader() if is_factory(job.loader) else job.loader
        if is_factory(job.loader) and getattr(loader, "_ledger", None) is not None:
            before = self._traffic()  # building one of ours may probe the store
        epoch = self._epoch = Epoch(job, loader, around, self._instruments.sampler.read_soon)
        try:
            with contextlib.closing(epoch.run(started)) as batches:
                for batch in batches:
                    if epoch.device and epoch.batches <= 2:
                        self._instruments.attach_gpu()
                    yield batch
                    del batch
        except GeneratorExit:  # the user's loop was left early
            if not self._around.team:
                self._conclude(epoch, number, began, before)
            raise
        self._conclude(epoch, number, began, before)

    def _traffic(self) -> Traffic | None:
        return None if self._around.dataset is None else self._around.dataset._traffic()

    def _sign_of_life(self) -> object:
        self._ticks += 1
        # The audit may have to index a source, and a rank that holds us up will say so itself.
        if self._auditing or (self._around.team and self._around.team.waiting):
            return self._ticks
        return len(self.epochs), self._epoch and (self._epoch.batches, self._epoch.complete)

    def _show_progress(self) -> None:
        epoch, text = self._epoch, self._title
        if self._job.epochs > 1:
            text += f", epoch {min(len(self.epochs) + 1, self._job.epochs)} of {self._job.epochs}"
        if epoch and epoch.batches:
            rate = epoch.samples / max(self._around.clock() - epoch.line.started, 1e-9)
            text += f": {epoch.samples:,} samples, {format_number(rate)}/s with start-up"
        self._around.progress.update(text)

    def _kill(self, workers: list[Any]) -> None:
        # torch reports a worker's death from a signal handler, at any line of ours.
        for end in ("terminate", "kill"):
            for worker in workers:
                with contextlib.suppress(RuntimeError):
                    getattr(worker, end)()
            for worker in workers:
                with contextlib.suppress(RuntimeError):
                    worker.join(1)
        if self._epoch:
            shut_down(self._epoch.failed_iterator)

    def _conclude(self, epoch: Epoch, number: int, began: float, before: Traffic | None) -> None:
        if epoch.device:
            epoch.device.finish()
        if not epoch.line.samples:
            raise AuditError(
                "the loader delivered no samples"
                + ("" if not number else f" in epoch {number + 1}; is it an exhausted iterator?")
                + (" (each rank needs at least one batch)" if self._around.team else "")
            )
        after = self._traffic()
        self._instruments.sampler.read_all()
        own = epoch.own_pass
        complete = epoch.complete and (own is None or own.finished)
        self._auditing = True
        whole_dataset = self._audit(epoch, complete)
        self._auditing = False
        traffic = after - before if after and before else own.traffic if own else None
        window = self._window(epoch)
        figures = self._figures(epoch, window, began)
        figures = self._with_counts(
            replace(figures, complete=complete), epoch, traffic, whole_dataset
        )
        self.series += self._instruments.series(
            epoch.line, self._origin, number + 1, figures.gpu_utilization is not None
        )
        self._note_settings(epoch)
        self.epochs.append(self._over_ranks(figures, epoch) if self._around.team else figures)

    def _window(self, epoch: Epoch) -> Window:
        window, own = find_window(epoch.line, epoch.shape), epoch.own_pass
        if own and own.settings["access"] == "sequential" and own.settings["format"] != "objects":
            # A client may have fetched much of a shard before the window opened.
            worked = own.work.read_seconds + own.work.decode_seconds
            return window.slowed_to(own.busy_workers * own.work.timed_samples / max(worked, 1e-9))
        return window

    def _audit(self, epoch: Epoch, complete: bool) -> bool:
        """Returns whether the epoch is known to have held each sample of the dataset."""
        job, dataset, team, own = self._job, self._around.dataset, self._around.team, epoch.own_pass
        keys = epoch.keys.counts if epoch.keys else None
        shares: list[Any] = [(epoch.samples, complete, keys, own and own.seen)]
        if team:
            shares = team.gather(shares[0])
        complete = all(share[1] for share in shares)
        if team and complete and own and own.audit_ranks:
            own.audit_ranks([share[3] for share in shares])
        if job.resampled or _resamples(epoch.loader):
            return False
        if keys is not None:
            keys = sum((share[2] for share in shares), Counter())
        got = Delivery(
            samples=sum(share[0] for share in shares),
            complete=complete,
            workers=epoch.shape.workers,
            ranks=len(shares),
            batch_size=int(epoch.line.delivered[0]),
            keys=keys,
            drop_last=job.drop_last or bool(getattr(epoch.loader, "drop_last", False)),
        )
        expected = job.expect
        if expected is None and own:
            expected = sum(int(share[3].sum()) for share in shares if share[3] is not None)
        elif expected is None and dataset is not None and (complete or keys):
            expected = len(dataset)
        audit(got, expected, int if dataset is None else dataset._twin_keys)
        return complete and job.expect is None and dataset is not None and got.samples == expected

    def _figures(self, epoch: Epoch, window: Window, began: float) -> Figures:
        line, utilization = epoch.line, None
        self.accelerator = "own step" if self._job.has_step else "none"
        if epoch.trainer and (epoch.trainer.busy_seconds != 0 or epoch.trainer is self._job.step):
            self.accelerator = epoch.trainer.label
        if epoch.device:
            self._instruments.attach_gpu()
            if not epoch.trainer:
                self.accelerator = f"own step on {self._instruments.gpu_name}"
            utilization = self._instruments.gpu_utilization(window)
            self.gpu_utilization_source = "cuda-events" if utilization is None else "nvml"
        elif line.total_busy:
            self.gpu_utilization_source = "emulated"
        if self.gpu_utilization_source and utilization is None:
            utilization = window.busy / window.seconds
        return Figures(
            samples=epoch.samples,
            seconds=line.ended - line.started,
            samples_per_second=window.rate,
            data_wait=min(1.0, window.waited / max(window.seconds, 1e-9)),
            time_to_first_batch=epoch.time_to_first_batch,
            steady=window.steady,
            samples_needed=window.samples_needed,
            window_seconds=window.seconds,
            gpu_utilization=utilization and min(1.0, utilization),
            wait_p50=line.wait_at(0.5),
            wait_p99=line.wait_at(0.99),
            wait_max=line.longest_wait if line.batches > 1 else None,
            **self._instruments.figures(window, began, self._around.clock()),
        )

    def _with_counts(
        self, figures: Figures, epoch: Epoch, traffic: Traffic | None, whole_dataset: bool
    ) -> Figures:
        own, dataset, samples = epoch.own_pass, self._around.dataset, epoch.samples
        found: dict[str, Any] = {"bytes_delivered": epoch.bytes or None}
        if own:
            work, timed = own.work, own.work.timed_samples or 1
            found = {
                "bytes_delivered": work.bytes_delivered,
                "cache": own.cache,
                "read_seconds_per_sample": work.read_seconds / timed,
                "decode_seconds_per_sample": work.decode_seconds / timed,
                "worker_cpu_seconds_per_sample": work.cpu_seconds / timed,
                "bytes_per_read": work.bytes_read / work.reads if work.reads else None,
            }
        elif whole_dataset and dataset is not None and not epoch.bytes:
            found["bytes_delivered"] = dataset._sample_bytes() * samples // len(dataset)
        if delivered := found["bytes_delivered"]:
            found["bytes_per_second"] = figures.samples_per_second * delivered / samples
        if traffic:
            found |= {
                "requests": dict(traffic.requests),
                "bytes_fetched": traffic.bytes_fetched,
                "faults": dict(traffic.faults),
                "store_seconds_per_sample": traffic.seconds / samples or None,
            }
            if not own and traffic.requests["GET"]:
                found["bytes_per_read"] = traffic.bytes_fetched / traffic.requests["GET"]
            if delivered and found.get("cache", "unknown") == "unknown":
                found["cache"] = "cold" if traffic.bytes_fetched >= 0.9 * delivered else "warm"
        return pooling.with_ratios(replace(figures, **found))

    def _note_settings(self, epoch: Epoch) -> None:
        if own := epoch.own_pass:
            self.settings = own.settings | {"busy_workers": own.busy_workers}
            self.warnings += [text for text in own.warnings if text not in self.warnings]
        else:
            self.settings = {
                "workers": epoch.shape.workers,
                "batch_size": int(epoch.line.delivered[0]),
            }

    def _over_ranks(self, figures: Figures, epoch: Epoch) -> Figures:
        team, line = self._around.team, epoch.line
        assert team
        seconds = max(line.ended - line.started, 1e-9)
        rank = Rank(
            rank=team.rank,
            host=socket.gethostname(),
            samples=figures.samples,
            samples_per_second=figures.samples_per_second,
            own_wait=max(0.0, line.total_wait - epoch.team_wait) / seconds,
            own_step=1 - line.total_wait / seconds,
            gpu_utilization=figures.gpu_utilization,
        )
        everyone = team.gather((rank, figures, self.warnings))
        self.ranks = [rank for rank, _, _ in everyone]
        self.warnings = list(dict.fromkeys(text for _, _, texts in everyone for text in texts))
        hosts = len({rank.host for rank in self.ranks})
        return pooling.over_ranks([figures for _, figures, _ in everyone], hosts)


def _resamples(loader: Any) -> bool:
    return bool(getattr(getattr(loader, "sampler", None), "replacement", False))
