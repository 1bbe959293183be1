"""Planted faults: does the right function or finding come first, and what does looking cost?"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import boto3
import s3fs
from torch.utils.data import DataLoader, DistributedSampler

from pytest_s3throughput import Result
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.hooks import agent
from pytest_s3throughput.hooks.channel import Slot
from pytest_s3throughput.loader import workers
from pytest_s3throughput.meter.insight import Insight
from pytest_s3throughput.profiler.hotspots import COLLECTOR, changes
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources

from . import planted
from .neighbour import neighbour
from .rig import Dataset, dataset_on, interleave, meter_on, ratio, session_resources, show

SAMPLES = 256
OBJECTS = CaseSpec(dataset=DatasetSpec(samples=SAMPLES))
TARS = CaseSpec(dataset=DatasetSpec(samples=2 * SAMPLES), shard_size=4 * 10**6, workers=2)
PARQUET = CaseSpec(dataset=DatasetSpec(samples=2 * SAMPLES, format="parquet"), shard_size=4 * 10**6)
FUNCTIONS = [
    *((fault, "fork") for fault in "python_loop blur noise regex checksum compress".split()),
    *((fault, "fork") for fault in "parse_labels copy_labels sleep shell_out sidecar".split()),
    *((fault, "threads") for fault in "checksum python_loop regex parse_labels".split()),
    *((fault, "16 threads") for fault in "checksum regex".split()),
    *[("blur", "spawn"), ("sleep", "forkserver"), ("regex", "none")],
]
WAITS = {"sleep", "shell_out", "sidecar"}
MAKE_GARBAGE = {"parse_labels", "copy_labels"}
"""Their own clock includes the collections that they set off, which a profile lists apart."""


def loader_of(
    dataset: Dataset, fault: Any = None, how: str = "fork", log: str = "", **more: Any
) -> Any:
    photos = planted.Photos(dataset.bucket, dataset.keys, fault, log)
    if how == "threads":
        return functools.partial(planted.in_threads, photos)
    if how == "16 threads":
        return functools.partial(planted.in_threads, photos, 16)
    pool = {} if how == "none" else {"num_workers": 2, "multiprocessing_context": how}
    return DataLoader(photos, 8, **{"shuffle": "sampler" not in more} | pool | more)


def functions(resources: SessionResources, dataset: Dataset) -> None:
    """The truth is the planted function's own clock: its CPU time, or its wall time for a wait."""

    def profile(*arguments: Any) -> Result:
        return meter_on(resources, dataset, profile=True).run(loader_of(dataset, *arguments))

    healthy = {how: profile(None, how) for how in {how for _, how in FUNCTIONS}}
    rows = [["planted", "workers", "first", "kind", "true ms", "found ms", "error"]]
    for name, how in FUNCTIONS:
        with tempfile.NamedTemporaryFile() as log:
            result = profile(getattr(planted, name), how, log.name)
            lines = Path(log.name).read_text().splitlines()[-SAMPLES:]
        truth = statistics.fmean(float(line.split()[name in WAITS]) for line in lines)
        ranked = changes(healthy[how].hotspots, result.hotspots)
        own = next(hotspot for hotspot in ranked if hotspot.function == name)
        found = own.growth
        if name in MAKE_GARBAGE:
            found += sum(hotspot.growth for hotspot in ranked if hotspot.function == COLLECTOR)
        times = (f"{seconds * 1000:.2f}" for seconds in (truth, found))
        first = "yes" if own is ranked[0] else f"NO: {ranked[0].function}"
        rows.append([name, how, first, own.kind, *times, f"{found / truth - 1:+.0%}"])
    show(rows)


def faulty(dataset: Dataset) -> Iterator[tuple[str, Any, int]]:
    """The code, the loader and its epochs."""
    for code, fault in {
        "client-per-sample": planted.new_client,
        "head-before-get": planted.head_and_get,
        "repeated-get": planted.get_again,
        "read-ahead-waste": planted.read_ahead,
        "slow-listing": planted.listing,
        "straggler": planted.slow_worker,
        "stall": planted.hang_once,
        "memory-leak": planted.leak,
        "same-seed-in-workers": planted.own_generator,
    }.items():
        yield code, loader_of(dataset, fault), 1
    yield "slowing-epochs", loader_of(dataset, planted.ever_slower, persistent_workers=True), 3
    yield "not-shuffled", loader_of(dataset, shuffle=False), 1
    sampler = DistributedSampler(range(SAMPLES), 1, 0)  # type: ignore[arg-type]
    yield "same-order-each-epoch", loader_of(dataset, sampler=sampler), 2
    photos = planted.Photos(dataset.bucket, dataset.keys)
    one_each = planted.Shards(dataset.keys, lambda key: [photos[dataset.keys.index(key)]], 1)
    yield "idle-workers", DataLoader(one_each, 8, num_workers=2), 1
    shared = loader_of(dataset, num_workers=1)
    shared.dataset.read(dataset.keys[0])
    yield "connection-shared-across-fork", shared, 1


def findings(resources: SessionResources, dataset: Dataset) -> None:
    rows = [["planted", "first", "found"]]
    for code, loader, epochs in faulty(dataset):
        codes = [
            finding.code
            for finding in meter_on(resources, dataset).run(loader, epochs=epochs).findings
        ]
        rows.append([code, "yes" if codes[:1] == [code] else "NO", ", ".join(codes)])
    show(rows)


def webdataset(dataset: Dataset) -> Any:
    import webdataset as wds

    def opened(shards: Any) -> Iterator[Any]:
        s3 = boto3.client("s3")
        for shard in shards:
            yield shard | {"stream": s3.get_object(Bucket=dataset.bucket, Key=shard["url"])["Body"]}

    samples = wds.DataPipeline(
        *(wds.SimpleShardList(dataset.keys), wds.split_by_worker, wds.shuffle(100), opened),
        *(wds.tariterators.tar_file_expander, wds.tariterators.group_by_keys, wds.shuffle(100)),
        wds.map(
            lambda sample: {"id": sample["__key__"], "size": planted.decode(sample["jpg"]).width}
        ),
    )
    return DataLoader(samples, 8, num_workers=2)


def hugging_face(dataset: Dataset) -> Any:
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # its 5 s at the end are a true stall
    files = [f"s3://{dataset.bucket}/{key}" for key in dataset.keys]
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=100)
    rows = rows.map(lambda row: {"id": row["key"]}, remove_columns=rows.column_names)
    epochs = iter(range(100))

    def next_epoch() -> Iterator[Any]:
        rows.set_epoch(next(epochs))
        return iter(DataLoader(rows, 8))

    return next_epoch


def with_s3fs(dataset: Dataset) -> Any:
    """With more concurrency for each object, s3fs sends a HEAD first."""

    def batches() -> Iterator[Any]:
        files = s3fs.S3FileSystem(max_concurrency=1)
        keys = planted.random.sample(dataset.keys, SAMPLES)
        for start in range(0, SAMPLES, 16):
            found = files.cat([f"{dataset.bucket}/{key}" for key in keys[start : start + 16]])
            yield {"id": [*found], "image": [*map(planted.decode, found.values())]}

    return batches


def cached(dataset: Dataset) -> Any:
    loader = loader_of(dataset, how="none")
    loader.dataset.read = functools.cache(lambda key, read=loader.dataset.read: read(key) * 3)
    return loader


HEALTHY: dict[str, tuple[CaseSpec, Callable[[Dataset], Any], Any]] = {
    "boto3, forked": (OBJECTS, loader_of, "id"),
    "boto3, no key=": (OBJECTS, functools.partial(loader_of, num_workers=4), None),
    "boto3, persistent, seeded": (
        OBJECTS,
        functools.partial(
            loader_of,
            fault=planted.own_generator,
            worker_init_fn=planted.seed_each,
            persistent_workers=True,
        ),
        "id",
    ),
    "boto3, threads": (OBJECTS, functools.partial(loader_of, how="threads"), None),
    "boto3, cached in memory": (OBJECTS, cached, "id"),
    "s3fs": (OBJECTS, with_s3fs, "id"),
    "webdataset": (TARS, webdataset, "id"),
    "Hugging Face": (PARQUET, hugging_face, "id"),
    "ours, objects": (OBJECTS, lambda data: data.loader(8, 8, num_workers=2), "key"),
    "ours, shards": (TARS, lambda data: data.loader(8), "key"),
}


def healthy(resources: SessionResources, repeats: int) -> None:
    rows = [["healthy, 3 epochs and then 1", "runs", "with a finding", ""]]
    for name, (case, make, key) in HEALTHY.items():
        with dataset_on(resources, case) as dataset:
            results = [
                meter_on(resources, dataset).run(make(dataset), key=key, epochs=1 if number else 3)
                for number in range(repeats)
            ]
        found = [result.findings[0].message for result in results if result.findings]
        rows.append([name, str(repeats), str(len(found)), "; ".join(found)])
    show(rows)


def cost_of_checks(resources: SessionResources, dataset: Dataset, rounds: int) -> list[str]:
    """Whole runs cannot resolve 1%, so the hooks are switched off for every other batch."""
    times: dict[bool, list[float]] = {False: [], True: []}
    rules = 0.0

    def timed(method: Any) -> Any:
        def run(*arguments: Any) -> Any:
            nonlocal rules
            began = time.perf_counter()
            found = method(*arguments)
            rules += time.perf_counter() - began
            return found

        return mock.patch.object(Insight, method.__name__, run)

    for number in range(rounds):
        batches = iter(meter_on(resources, dataset).watch(loader_of(dataset, how="none")))
        slots = agent.own_channel().slots
        taken = Counter[bool]()
        epoch = slots[Slot.EPOCH]
        for batch in range(len(batches)):
            is_on = (batch + number) % 2 == 0
            slots[Slot.EPOCH] = epoch * is_on
            began = time.perf_counter()
            next(batches)
            taken[is_on] += (time.perf_counter() - began) * (batch > 1)
        slots[Slot.EPOCH] = epoch
        with timed(Insight.close), timed(Insight.added_to):
            next(batches, None)
        for is_on, seconds in taken.items():
            times[is_on].append(seconds)
    with_rules = [seconds + rules / rounds for seconds in times[True]]
    return ["checks", ratio(with_rules, times[False], digits=3)]


def costs(rounds: int) -> None:
    """With no latency, so that every cycle counts."""
    with session_resources("none") as resources, dataset_on(resources, OBJECTS) as dataset:

        def seconds(profile: bool, how: str) -> float:
            meter = meter_on(resources, dataset, profile=profile)
            for _ in meter.watch(loader_of(dataset, how=how)):
                pass
            return meter.result.seconds

        rows = [["", "time over none"], cost_of_checks(resources, dataset, rounds)]
        for how in ("fork", "threads"):
            off = functools.partial(seconds, False, how)
            on = functools.partial(seconds, True, how)
            times = interleave({"off": off, "on": on}, rounds)
            rows.append([f"profile, {how}", ratio(times["on"], times["off"], digits=3)])
    show(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["quiet", "busy", "costs"])
    parser.add_argument("--rounds", type=int, default=50, help="for the costs")
    parser.add_argument("--repeats", type=int, default=5, help="of each healthy loader")
    asked = parser.parse_args()
    workers.warm_up()  # or a planted loader would start the fork server, without our imports
    for part in ("quiet", "busy"):
        if part in asked.parts:
            busy = neighbour(0) if part == "busy" else contextlib.nullcontext()
            print(part)
            with busy, session_resources("express") as resources:
                with dataset_on(resources, OBJECTS) as dataset:
                    functions(resources, dataset)
                    findings(resources, dataset)
                healthy(resources, asked.repeats)
    if "costs" in asked.parts:
        costs(asked.rounds)


if __name__ == "__main__":
    main()
