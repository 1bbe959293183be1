"""Ranks that read, and that save a state: pytest benchmarks/test_ranks.py -m throughput"""

import os
import time

import pytest

pytestmark = pytest.mark.throughput


@pytest.mark.s3_dataset(samples=2048)
@pytest.mark.s3_workers(1)
@pytest.mark.s3_ranks(1, 2, 4)
def test_total_scales(s3_dataset, throughput_meter):
    throughput_meter.run(s3_dataset.loader(16), batches=24)


@pytest.mark.s3_dataset(samples=2048)
@pytest.mark.s3_workers(1)
@pytest.mark.s3_ranks(4)
def test_slow_rank_is_named(s3_dataset, throughput_meter):
    pause = 1.0 if os.environ["RANK"] == "2" else 0
    throughput_meter.run(s3_dataset.loader(16), lambda batch: time.sleep(pause), batches=10)


@pytest.mark.s3_clients("s3torchconnector")
@pytest.mark.s3_ranks(2)
@pytest.mark.parametrize("method", ["dcp", "async-dcp"])
def test_sharded_checkpoint(s3_checkpoint, throughput_meter, method):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    whole = s3_checkpoint.state("1GB")
    state = {name: distribute_tensor(whole.pop(name), mesh, [Shard(0)]) for name in list(whole)}
    throughput_meter.checkpoint(state, method=method)
