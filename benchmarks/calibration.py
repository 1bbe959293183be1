"""The meter on pipelines whose rate and utilisation are known by construction, and its cost."""

from __future__ import annotations

import functools
import itertools
import queue
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources
from pytest_s3throughput.trainers.base import EmulatedTrainer

from .rig import dataset_on, meter_on, session_resources, show

BATCH = 8


def pacer() -> Callable[[float], None]:
    """Sleeps that do not add up their overshoot."""
    sleeper = EmulatedTrainer(1)

    def pause(seconds: float) -> None:
        sleeper.announce(seconds, None)  # type: ignore[arg-type]
        sleeper(None)

    return pause


def generator(
    batches: int, cost: Callable[[int], float], start: float = 0, last: int = BATCH
) -> Iterator[range]:
    pause = pacer()
    time.sleep(start)
    for number in range(batches):
        size = last if number == batches - 1 else BATCH
        pause(cost(number) * size / BATCH)
        yield range(size)


def prefetched(batches: int, cost: float, depth: int) -> Iterator[range]:
    """A thread that fills its queue before the first batch is handed over."""
    ready: queue.Queue[range] = queue.Queue(depth)
    source = generator(batches, lambda _: cost)
    threading.Thread(target=lambda: [ready.put(batch) for batch in source], daemon=True).start()
    time.sleep(depth * cost)
    return (ready.get() for _ in range(batches))


class Sleeper(Dataset[int]):
    def __init__(self, samples: int, cost: float, stall: float = 0) -> None:
        self._samples = samples
        self._cost = cost
        self._stall = stall
        self._pause = pacer()
        self._calls = 0

    def __len__(self) -> int:
        return self._samples

    def __getitems__(self, samples: list[int]) -> list[int]:
        self._calls += 1
        self._pause(self._cost * len(samples) / BATCH + self._stall * (self._calls % 10 == 0))
        return samples


def data_loader(
    workers: int,
    rate: float,
    waves: int,
    prefetch: int = 2,
    start: float = 0,
    stall: float = 0,
    extra: int = 0,
) -> DataLoader[int]:
    lanes = max(workers, 1)
    dataset = Sleeper(lanes * waves * BATCH + extra, BATCH * lanes / rate, stall)
    # Lists, since handing a tensor over takes 2 ms, which the construction would have to know.
    if not workers:
        return DataLoader(dataset, BATCH, collate_fn=list)
    # The first worker is the last to start, so that all the others fill their queues.
    late = functools.partial(start_late, start)
    return DataLoader(
        dataset,
        BATCH,
        collate_fn=list,
        num_workers=workers,
        prefetch_factor=prefetch,
        worker_init_fn=late,
    )


class StallsAt(Sleeper):
    """For 3 s. Up to 8 batches that are ready hide a part of that."""

    def __init__(self, batch: int) -> None:
        super().__init__(40 * BATCH, 0)
        self._first_of_batch = batch * BATCH

    def __getitems__(self, samples: list[int]) -> list[int]:
        time.sleep(3 * (self._first_of_batch in samples))
        return samples


class OneStartsLate(IterableDataset[range]):
    """Each worker makes 80 samples a second for 6 s, and one of them begins after 2 s."""

    def __init__(self, late: int) -> None:
        self._late = late

    def __iter__(self) -> Iterator[range]:
        worker = get_worker_info()
        assert worker
        return generator(60, lambda _: 0.1, start=2 * (worker.id == self._late))


def ends_late(seconds: float) -> Iterator[range]:
    yield from generator(40, lambda _: 0.016)
    time.sleep(seconds)


def start_late(seconds: float, worker: int) -> None:
    time.sleep(0 if worker else seconds)


class Known(NamedTuple):
    name: str
    loader: Callable[[], Any]
    trainer: float | None
    rate: float
    slow_first_step: float = 0
    too_short: bool = False
    prefetch: int | None = None


def in_series(*rates: float) -> float:
    return 1 / sum(1 / rate for rate in rates)


def cases() -> Iterator[Known]:
    even = functools.partial(generator, 100, lambda _: 0.016)
    yield Known("generator", even, None, 500)
    yield Known("generator, fast trainer", even, 2000, in_series(500, 2000))
    yield Known("generator, slow trainer", even, 400, in_series(500, 400))
    late = Known("generator, slow start", lambda: even(start=2), 1000, in_series(500, 1000))
    yield late._replace(name=f"{late.name}, prefetch=0", prefetch=0)
    # From outside, the same as one download of 2 s, after which the long run would pause again.
    yield late._replace(rate=800 / 4.4, too_short=True)
    yield Known("generator, short last batch", lambda: even(last=1), 1000, in_series(500, 1000))
    yield Known(
        "generator, bursts of 20", lambda: generator(110, lambda n: 0.4 * (n % 20 == 0)), None, 400
    )
    stalling = functools.partial(generator, 135, lambda n: 0.01 + 0.5 * (n % 30 == 29))
    yield Known("generator, long stalls", stalling, 2000, in_series(240 / 0.8, 2000))
    yield Known("thread, 100 prefetched", lambda: prefetched(200, 0.016, 100), None, 500)
    yield Known("thread, 100 prefetched, trainer", lambda: prefetched(300, 0.016, 100), 1500, 500)
    yield Known("in memory", lambda: [range(BATCH)] * 200, 1000, 1000)
    yield Known("in memory, 3.5 ms steps", lambda: [range(1)] * 600, 1 / 0.0035, 1 / 0.0035)
    for workers in (0, 1, 2, 4, 8, 16, 32):
        waves = max(5, 40 // max(workers, 1))
        for loader, trainer in ((150, 400), (400, 150)):
            yield Known(
                f"{workers} workers, {'fast' if trainer > loader else 'slow'} trainer",
                functools.partial(data_loader, workers, loader, waves),
                trainer,
                min(loader, trainer) if workers else in_series(loader, trainer),
            )
    yield Known("16 workers, slow start", lambda: data_loader(16, 290, 5, start=3), None, 290)
    for late_worker in (0, 3):
        stream = functools.partial(
            DataLoader, OneStartsLate(late_worker), None, num_workers=6, collate_fn=list
        )
        yield Known(f"6 iterable workers, number {late_worker} starts late", stream, None, 480)
    yield Known(
        "8 workers, prefetch 8, slow start", lambda: data_loader(8, 300, 14, 8, 3), 900, 300
    )
    yield Known(
        "8 workers, prefetch 8, slow first step", lambda: data_loader(8, 300, 18, 8), 900, 300, 3
    )
    yield Known("4 workers, short last batch", lambda: data_loader(4, 200, 12, extra=1), 400, 200)
    yield Known(
        "4 workers, long stalls", lambda: data_loader(4, 400, 82, stall=0.4), 2000, 320 / 1.2
    )
    yield Known("8 workers, trainer 10% faster", lambda: data_loader(8, 200, 12), 220, 200)
    yield Known(
        "16 workers, 2 batches each", lambda: data_loader(16, 290, 2, start=3), None, 290, 0, True
    )
    yield Known("8 workers, all prefetched", lambda: data_loader(8, 300, 8, 8), 900, 300, 3, True)
    yield Known(
        "8 workers, stock drains slowly", lambda: data_loader(8, 150, 8, 4), 200, 150, 3, True
    )
    yield Known(
        "thread, all but 3 prefetched", lambda: prefetched(103, 0.016, 100), None, 500, 0, True
    )

    for edge, batch in (("first wave", 3), ("last wave", 38)):
        stalled = functools.partial(
            DataLoader, StallsAt(batch), BATCH, num_workers=4, collate_fn=list
        )
        yield Known(f"4 workers, stall in the {edge}", stalled, 267, 320 / 3.96, 0, True)
    stalled = functools.partial(ends_late, 3)
    yield Known("generator, stall after the last batch", stalled, None, 320 / 3.64, 0, True)


def accuracy(resources: SessionResources) -> bool:
    rows = [["pipeline", "truth/s", "read/s", "error", "GPU truth", "GPU read", ""]]
    all_met = True
    for known in cases():
        trainer = EmulatedTrainer(known.trainer) if known.trainer else None
        meter = meter_on(resources, trainer=trainer)
        if trainer and known.slow_first_step:
            for number, batch in enumerate(meter.watch(known.loader)):
                time.sleep(0 if number else known.slow_first_step)
                trainer(batch)
        else:
            meter.run(known.loader, trainer, prefetch=known.prefetch)
        result = meter.result
        error = result.samples_per_second / known.rate - 1
        truth = known.trainer and known.rate / known.trainer
        read = result.gpu_utilization
        if known.too_short and not result.steady:
            met = error <= 0.03
            needed = result.samples_needed
            note = f"warns, asks for {needed:,} samples" if needed else "names the stall"
        else:
            met = result.steady and abs(error) <= 0.03 and abs((read or 0) - (truth or 0)) <= 0.02
            note = "" if result.steady else "warns"
        all_met &= met
        shares = [f"{share:.1%}" if share else "-" for share in (truth, read)]
        figures = [f"{known.rate:.1f}", f"{result.samples_per_second:.1f}", f"{error:+.1%}"]
        rows.append([known.name, *figures, *shares, note if met else f"MISSED {note}"])
    show(rows)
    return all_met


def cost(resources: SessionResources) -> None:
    batch = {"image": range(BATCH)}
    count = 1_000_000
    began = time.perf_counter()
    meter_on(resources).run(itertools.repeat(batch, count), lambda batch: None)
    print(f"meter: {(time.perf_counter() - began) / count * 1e6:.1f} µs a batch (target: 4)")
    tracemalloc.start()
    meter_on(resources).run(itertools.repeat(batch, count))
    print(
        f"meter: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB at the peak of a million batches"
    )
    tracemalloc.stop()

    def probe_seconds() -> float:
        ours = {
            t.native_id
            for t in threading.enumerate()
            if t.name in ("s3throughput-probes", "s3throughput-watchdog")
        }
        return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours)

    for workers in (2, 32):
        with dataset_on(
            resources, CaseSpec(workers=workers, dataset=DatasetSpec(samples=4096))
        ) as dataset:
            trainer = EmulatedTrainer(138)
            marks = []
            for batch in meter_on(resources, dataset).watch(dataset.loader(16, 4)):
                trainer(batch)
                marks.append((time.perf_counter(), probe_seconds()))
            (start, first) = marks[32]
            (stop, last) = marks[-1]
            share = (last - first) / (stop - start)
            print(
                f"probes with {workers} workers: {share:.2%} of a core (target: under 1%), "
                f"after {first:.2f} s at start-up"
            )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with session_resources() as resources:
        met = accuracy(resources)
        cost(resources)
    raise SystemExit(not met)
