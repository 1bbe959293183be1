"""One pass over a loader: the loop that every batch goes through."""

from __future__ import annotations

import multiprocessing
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any

from ..counting import count_collated, count_samples
from ..errors import SettingError
from ..ledger import Pass
from ..torch_internals import backlog_reader, shut_down, workers_and_prefetch
from ..trainers.base import Trainer
from .audit import KeyLog
from .cuda import DeviceClock, cuda_in_use
from .job import Job, Surroundings
from .timeline import Timeline
from .window import Shape

_END = object()


def is_factory(loader: Any) -> bool:
    return callable(loader) and not hasattr(loader, "__iter__")


def is_one_shot(loader: Any) -> bool:
    return hasattr(loader, "__next__")


class Epoch:
    def __init__(
        self, job: Job, loader: Any, around: Surroundings, on_first_batch: Callable[[], None]
    ) -> None:
        self._job, self.loader, self._around = job, loader, around
        self._on_first_batch = on_first_batch
        self.trainer = job.step if isinstance(job.step, Trainer) else None
        if job.has_step and self.trainer is None:
            self.trainer = around.trainer  # a user's loop or function may call the fixture
        self.keys = None if job.key is None else KeyLog(job.key)
        self.shape = Shape()
        self.own_pass: Pass | None = None
        """Set if a built-in loader is at work, even inside a wrapper."""
        self.processes: list[Any] = []
        self.batches = self.samples = self.bytes = 0
        self.team_wait = self.time_to_first_batch = 0.0
        self.complete = False
        self.failed_iterator: Any = None
        self.device: DeviceClock | None = None
        self._backlog: Callable[[], int] = int
        self._count = _counter(job, loader)

    def _busy(self) -> float:
        return (self.trainer and self.trainer.busy_seconds) or 0.0

    def _may_use_gpu(self) -> bool:
        if self.trainer is None:
            return self._job.has_step
        return self.trainer.device is not None and self.trainer.device.type == "cuda"

    def run(self, started: float) -> Generator[Any, None, None]:
        ledger = self._around.dataset._ledger if self._around.dataset is not None else None
        ledger = getattr(self.loader, "_ledger", ledger)
        earlier_pass = ledger and ledger.latest
        earlier = set(multiprocessing.active_children()), threading.active_count()
        clock = self._around.clock
        self._busy_before = self._busy()
        self.line = Timeline(started)
        if self._may_use_gpu() and cuda_in_use():
            self.device = DeviceClock(self.line, clock)
        try:
            iterator = iter(self.loader)
        except TypeError:
            if hasattr(self.loader, "__iter__"):
                raise
            raise SettingError(
                f"a loader is an iterable or a function that returns one, not {self.loader!r}"
            ) from None
        try:
            self.processes = multiprocessing.active_children()
            first = next(iterator, _END)
            self.time_to_first_batch = clock() - self.line.started
            if ledger and ledger.latest is not earlier_pass:
                self.own_pass = ledger.latest
            self._recognise(iterator, *earlier)
            self._on_first_batch()
            batches = self._loop(iterator, first)
            del first
            yield from batches
        finally:
            if self.trainer:
                self.trainer.batch_samples = self.trainer.waited = None
            self._backlog = int
            self._release(iterator)

    def _loop(self, iterator: Any, batch: Any) -> Generator[Any, None, None]:
        job, team, line, clock = self._job, self._around.team, self.line, self._around.clock
        asked, deadline = line.started, None
        while True:
            if team:
                ready = clock()
                going_on = team.all_have_a_batch(batch is not _END)
                self.team_wait += clock() - ready
                if not going_on:
                    break
            elif batch is _END:
                break
            arrived = clock()
            samples, backlog = self._take(batch), self._backlog()
            if self.trainer:
                self.trainer.batch_samples = samples
                if self.trainer is job.step and self.batches > 1:
                    self.trainer.waited = arrived - asked
            if device := self.device:
                device.step_begins()
            else:
                line.add(asked, arrived, samples, self._busy() - self._busy_before, backlog)
            try:
                yield batch
            finally:
                if device:
                    device.step_ends(samples, backlog)
                else:
                    line.end(clock(), self._busy() - self._busy_before)
            if self.batches == 1 and not device and self._may_use_gpu() and cuda_in_use():
                self.device = DeviceClock(line, clock)  # the first step was the first use of CUDA
            if job.seconds and deadline is None:
                deadline = arrived + job.seconds
            if self.batches == job.batches or (deadline and clock() >= deadline):
                if team:
                    team.all_have_a_batch(False)
                return
            asked, batch = clock(), _END  # freeing a batch takes time, and is the loader's doing
            batch = next(iterator, _END)
        if batch is _END:
            self.complete = True
        elif not (job.batches or job.seconds):
            # Another rank has run out. The rest is read for the audit, and no step sees it.
            while batch is not _END:
                self._take(batch)
                batch = next(iterator, _END)
            self.complete = True

    def _take(self, batch: Any) -> int:
        samples = self._count(batch)
        self.batches += 1
        self.samples += samples
        if self.keys:
            self.keys.add(batch, samples)
        if self._job.size:
            self.bytes += self._job.size(batch)
        return samples

    def _recognise(self, iterator: Any, earlier_children: set[Any], earlier_threads: int) -> None:
        self.processes = list({*self.processes, *multiprocessing.active_children()})
        direct = getattr(self.loader, "_ledger", None) is not None
        inner = self.own_pass.iterator if self.own_pass else iterator
        declared = self._job.prefetch
        if (known := workers_and_prefetch(inner)) and (direct or inner is iterator or known[0]):
            workers = min(known[0], self.own_pass.busy_workers) if self.own_pass else known[0]
            backlog = backlog_reader(inner)
            self._backlog = backlog or int
            self.shape = Shape(workers, workers * known[1], bool(backlog), bool(workers))
            return
        workers = len(set(self.processes) - earlier_children)
        in_memory = isinstance(self.loader, list | tuple | range)
        in_background = bool(workers) or threading.active_count() > earlier_threads
        self.shape = Shape(workers, 0 if in_memory else declared, False, in_background)

    def _release(self, iterator: Any) -> None:
        failed = sys.exc_info()[0] not in (None, GeneratorExit)
        if hasattr(iterator, "close"):
            if iterator is not self._job.loader:  # a user's generator is the user's to go on with
                iterator.close()
        elif not failed and not getattr(self.loader, "persistent_workers", False):
            shut_down(iterator)
        self.failed_iterator = iterator if failed else None


def _counter(job: Job, loader: Any) -> Callable[[Any], int]:
    if callable(job.count):
        return lambda batch: int(job.count(batch))  # type: ignore[misc, operator]
    if (fixed := job.count) is not None:
        return lambda batch: fixed
    collate = getattr(loader, "collate_fn", None)
    return (
        count_collated if getattr(collate, "__name__", "") == "default_collate" else count_samples
    )
