"""Scaling over ranks on a latency-bound run: pytest benchmarks/test_ranks.py -m throughput"""

import os
import time

import pytest

pytestmark = [
    pytest.mark.throughput,
    pytest.mark.s3_dataset(samples=2048),
    pytest.mark.s3_workers(1),
]


@pytest.mark.s3_ranks(1, 2, 4)
def test_total_scales(s3_dataset, throughput_meter):
    throughput_meter.run(s3_dataset.loader(16), batches=24)


@pytest.mark.s3_ranks(4)
def test_slow_rank_is_named(s3_dataset, throughput_meter):
    pause = 1.0 if os.environ["RANK"] == "2" else 0
    throughput_meter.run(s3_dataset.loader(16), lambda batch: time.sleep(pause), batches=10)
