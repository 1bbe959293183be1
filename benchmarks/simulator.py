"""The simulator must not be the bottleneck: its CPU for each GET, and its latency under load."""

from __future__ import annotations

import argparse
import asyncio
import re
import statistics
import time
from urllib.parse import urlsplit

import psutil
import uvloop

from pytest_s3throughput import S3Dataset
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec

from .rig import dataset_on, session_resources, show

CONNECTIONS = 64
REQUESTS_EACH = 150


async def load(dataset: S3Dataset) -> list[float]:
    """The time to the first byte of each request."""

    async def connection(number: int) -> list[float]:
        port = urlsplit(dataset.endpoint_url or "").port
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        latencies = []
        for request in range(REQUESTS_EACH):
            key = dataset.keys[(number * REQUESTS_EACH + request) % len(dataset.keys)]
            began = time.perf_counter()
            writer.write(f"GET /{dataset.bucket}/{key} HTTP/1.1\r\nHost: s3\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            latencies.append(time.perf_counter() - began)
            await reader.readexactly(int(re.findall(rb"Content-Length: (\d+)", head)[0]))
        writer.close()
        return latencies

    each = await asyncio.gather(*map(connection, range(CONNECTIONS)))
    return [latency for latencies in each for latency in latencies]


def cpu_seconds(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, help="the simulator's")
    processes = parser.parse_args().processes
    rows = [["profile", "object", "GET/s", "CPU/GET", "median", "over the profile", "p99"]]
    for name in ("standard", "express"):
        with session_resources(name, simulator_processes=processes) as resources:
            for size in (1000, 115_000):
                case = CaseSpec(dataset=DatasetSpec(samples=1024, sample_size=size))
                with dataset_on(resources, case) as dataset:
                    pids = resources.backends.pids()
                    before = cpu_seconds(pids)
                    began = time.perf_counter()
                    latencies = uvloop.run(load(dataset))
                    cpu = (cpu_seconds(pids) - before) / len(latencies)
                median = statistics.median(latencies)
                rows.append(
                    [
                        name,
                        f"{size // 1000} KB",
                        f"{len(latencies) / (time.perf_counter() - began):,.0f}",
                        f"{cpu * 1000:.2f} ms",
                        f"{median * 1000:.1f} ms",
                        f"{median / resources.settings.latency.median - 1:+.1%}",
                        f"{statistics.quantiles(latencies, n=100)[-1] * 1000:.0f} ms",
                    ]
                )
    show(rows)
