"""Probes MinIO behind a slow link, and holds the simulator's rates to those measured there.

The target is 15%. Samples are not decoded, so that the store is the limit.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop

from pytest_s3throughput.cli import main
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio, free_port

from .rig import dataset_on, meter_on, session_resources, show

DELAYS = (0.02, 0.08)
"""Medians of what is added to each request. A tenth take over 1.4 times as long."""
CONNECTION = 8e6
"""A connection's bytes a second."""
WINDOW = 32_000
"""The bytes of a reply that it lets through at once."""
PIECE = 16_000
"""The size of the later steps."""
CLIENTS = ("s3torchconnector", "fsspec", "boto3")
SHARD = 2_000_000
SAMPLE = 100_000


def serve_link(port: int, behind: int, delay: float) -> None:
    async def carry(
        source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_reply: bool
    ) -> None:
        due = 0.0
        with contextlib.closing(sink), contextlib.suppress(OSError, RuntimeError):
            while data := await source.read(PIECE):
                if not is_reply and data.startswith((b"GET ", b"HEAD ")):
                    await asyncio.sleep(delay * random.lognormvariate(0, 0.26))
                # Waking late is made up for within a reply, and an idle connection earns nothing.
                if data.startswith(b"HTTP/1.1 "):
                    due = time.monotonic() - WINDOW / CONNECTION
                if is_reply:
                    due += len(data) / CONNECTION
                    if due > time.monotonic():
                        await asyncio.sleep(due - time.monotonic())
                sink.write(data)
                await sink.drain()

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection("127.0.0.1", behind)
        await asyncio.gather(carry(reader, requests, False), carry(replies, writer, True))

    async def listen() -> None:
        await (await asyncio.start_server(join, "127.0.0.1", port)).serve_forever()

    uvloop.run(listen())


@contextlib.contextmanager
def link(minio: Minio, delay: float) -> Iterator[str]:
    port = free_port()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=serve_link, args=(port, minio.port, delay))
    process.start()
    time.sleep(5)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()


def case(client: str, shard: int | None, workers: int) -> CaseSpec:
    dataset = DatasetSpec(samples=720 if shard else 240, sample_size=SAMPLE)
    return CaseSpec(client=client, workers=workers, shard_size=shard, dataset=dataset)


def rate(resources: SessionResources, wanted: CaseSpec) -> float:
    with dataset_on(resources, wanted) as data:
        loader = data.loader(20 if wanted.shard_size else 2, decode=False)
        batches = wanted.workers * (12 if wanted.shard_size else 24)
        return meter_on(resources, data).run(loader, batches=batches).samples_per_second


def rows(minio: Minio, delay: float, folder: Path) -> Iterator[list[str]]:
    with link(minio, delay) as url, contextlib.ExitStack() as stack:
        real = stack.enter_context(session_resources(bucket=minio.bucket, endpoint_url=url))
        with dataset_on(real, case("boto3", SHARD, 0)) as data:
            prefix = data.uri
        began = time.monotonic()
        file = folder / f"{delay * 1000:g}ms.json"
        main(["probe", prefix, f"--s3-endpoint-url={url}", "-o", str(file)])
        print(f"the probe took {time.monotonic() - began:.0f} s")
        fitted = stack.enter_context(session_resources(str(file)))
        for client, shard, workers in itertools.product(CLIENTS, (None, SHARD), (1, 3)):
            measured, predicted = (
                rate(resources, case(client, shard, workers)) for resources in (real, fitted)
            )
            about = [f"{delay * 1000:g} ms", client, "shards" if shard else "objects", str(workers)]
            yield [
                *about,
                f"{measured:.1f}",
                f"{predicted:.1f}",
                f"{predicted / measured - 1:+.1%}",
            ]


if __name__ == "__main__":
    os.environ.update(AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY)
    table = [["delay", "client", "layout", "workers", "measured", "simulated", "error"]]
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.closing(Minio(shutil.which("minio"), Path(root, "minio"))) as server,
    ):
        store = server.with_bucket("probed")
        table += [row for delay in DELAYS for row in rows(store, delay, Path(root))]
    show(table)
