"""Checkpoints: the simulator's speed, the meter's error, and a 1 GB state by client and method."""

from __future__ import annotations

import contextlib
import copy
import http.client
import os
import shutil
import statistics
import tempfile
import time
import zlib
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from pytest_s3throughput import ThroughputMeter
from pytest_s3throughput.checkpoints.access import CheckpointAccess, CheckpointPrefix
from pytest_s3throughput.checkpoints.methods import METHODS
from pytest_s3throughput.results.errors import MissingPartError
from pytest_s3throughput.results.metrics import CHECKPOINT_COLUMNS
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources
from tests.support import saving
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio

from .rig import session_resources, show

CLIENTS = ("s3torchconnector", "fsspec", "boto3", "mountpoint")
PART = os.urandom(8 * 2**20)
PARTS = 120


@contextlib.contextmanager
def fixtures(
    resources: SessionResources, **case: str
) -> Iterator[tuple[CheckpointPrefix, ThroughputMeter]]:
    with CheckpointAccess(resources, CaseSpec(**case)).in_use() as access:
        session = resources.meter(access.case)
        session.use_checkpoints(access.place())
        yield CheckpointPrefix(access), ThroughputMeter(session)


def write_speed(resources: SessionResources) -> None:
    headers = {"x-amz-checksum-crc32": b64encode(zlib.crc32(PART).to_bytes(4, "big")).decode()}

    def put(place: CheckpointPrefix, number: int) -> None:
        connection = http.client.HTTPConnection(urlsplit(place.endpoint_url or "").netloc)
        connection.request("PUT", f"/{place.bucket}/{number}", PART, headers)
        assert connection.getresponse().status == 200

    rates = []
    for _ in range(5):
        with fixtures(resources) as (place, _), ThreadPoolExecutor(8) as pool:
            began = time.perf_counter()
            list(pool.map(put, [place] * PARTS, range(PARTS)))
            rates.append(PARTS * len(PART) / (time.perf_counter() - began) / 1e6)
    print(f"writes: {statistics.median(rates):.0f} MB/s ({min(rates):.0f} to {max(rates):.0f})\n")


def errors(resources: SessionResources) -> None:
    """Each function waits until its time is up, whatever its work took."""

    def until(began: float, seconds: float) -> None:
        time.sleep(max(0.0, began + seconds - time.perf_counter()))

    rows = [["true blocked, save, load", "blocked", "save", "load"]]
    for truth in ((0.05, 0.25, 0.25), (0.5, 2.0, 1.0), (3.0, 3.0, 3.0)):

        def save(state: object, uri: str, truth: tuple[float, ...] = truth) -> object:
            began = time.perf_counter()
            copied = copy.deepcopy(state)
            future = pool.submit(lambda: (saving.save(copied, uri), until(began, truth[1])))
            until(began, truth[0])
            return future

        def load(uri: str, truth: tuple[float, ...] = truth) -> object:
            began = time.perf_counter()
            state = saving.load(uri)
            until(began, truth[2])
            return state

        with fixtures(resources) as (place, meter), ThreadPoolExecutor(1) as pool:
            got = meter.checkpoint(place.state("8MB"), save, load, rounds=3)
        times = zip((got.blocked_seconds, got.save_seconds, got.load_seconds), truth, strict=True)
        rows.append([str(truth), *(f"{seen / true - 1:+.2%}" for seen, true in times)])
    show(rows)


def table(resources: SessionResources) -> None:
    rows = [["client", "method", *CHECKPOINT_COLUMNS]]
    state = None
    for client in CLIENTS:
        for method in METHODS:
            with contextlib.suppress(MissingPartError), fixtures(resources, client=client) as made:
                state = state or made[0].state("1GB")
                result = made[1].checkpoint(state, method=method)
                rows.append(
                    [client, method, *(m.cell(result) for m in CHECKPOINT_COLUMNS.values())]
                )
    show(rows)


if __name__ == "__main__":
    with session_resources("none") as unpaced:
        write_speed(unpaced)
        errors(unpaced)
    with session_resources("standard") as simulated:
        table(simulated)
    os.environ.update(AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Minio(shutil.which("minio"), folder)) as server,
    ):
        bucket = server.with_bucket("checkpoints").bucket
        with session_resources(bucket=bucket, endpoint_url=server.url) as real:
            print("on MinIO")
            real.bystanders = lambda: [server.process.pid]
            table(real)
