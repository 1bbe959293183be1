"""Runs wherever a GPU exists. The kernel of known length is torch's spin loop."""

import time

import pytest
import torch

from pytest_s3throughput import load_results
from pytest_s3throughput.meter.nvml import NvmlProbe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def spin():
    """Queues a kernel of the given seconds, and returns at once."""
    cycles = 10**9
    for _ in range(2):  # the first brings the clock up
        began = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
    per_second = cycles / (time.perf_counter() - began)
    return lambda seconds: torch.cuda._sleep(int(seconds * per_second))


def paced(batches, seconds):
    began = time.perf_counter()
    for number in range(1, batches + 1):
        time.sleep(max(0, began + number * seconds - time.perf_counter()))
        yield range(10)


@pytest.mark.parametrize("source", ["nvml", "cuda-events"])
@pytest.mark.parametrize(("load", "step"), [(0.05, 0.02), (0.02, 0.05)], ids=["starved", "fed"])
def test_a_host_that_runs_ahead_of_the_device(rig, spin, monkeypatch, source, load, step):
    if source == "cuda-events":
        monkeypatch.setattr(NvmlProbe, "utilization", lambda *_: None)
    result = rig.meter().run(paced(120, load), lambda batch: spin(step))
    busy = step / max(load, step)
    print(source, busy, result.samples_per_second, result.gpu_utilization, result.data_wait)
    assert result.gpu_utilization_source == source
    assert result.samples_per_second == pytest.approx(10 / max(load, step), rel=0.03)
    assert (result.gpu_utilization, result.data_wait) == pytest.approx((busy, 1 - busy), abs=0.02)
    assert result.gpu_memory > 0 and result.gpu_power > 0


def test_the_device_is_waited_for_only_at_the_ends(rig, spin, monkeypatch):
    waits, synchronize = [], torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: (waits.append(1), synchronize()))
    rig.meter().run([range(10)] * 50, lambda batch: spin(0.002))
    assert len(waits) == 2


def test_auto_trains_vit_and_cuda_may_start_in_the_first_step(run, pytester):
    outcome = run(
        """
        import torch

        @pytest.mark.throughput
        def test_lazy(throughput_meter):
            assert not torch.cuda.is_initialized()
            result = throughput_meter.run([[0]] * 50, lambda batch: torch.ones(9, device="cuda"))
            assert result.gpu_utilization_source == "cuda-events"

        @pytest.mark.s3_workers(2)
        @pytest.mark.s3_shard_sizes("16MB")
        @pytest.mark.s3_dataset(samples=2224)
        @pytest.mark.throughput
        def test_vit(s3_dataset, gpu_trainer, throughput_meter):
            assert sum(p.numel() for p in gpu_trainer.module.parameters()) > 85e6
            for batch in throughput_meter.watch(s3_dataset.loader(32)):
                assert batch["image"].is_pinned()
                gpu_trainer(batch)
        """,
        "--throughput-json=r.json",
    )
    outcome.assert_outcomes(passed=2)
    outcome.stdout.fnmatch_lines(["*gpu_trainer is ViT-B/16 on CUDA"])
    result = load_results(pytester.path / "r.json")[1]
    assert result.accelerator == f"ViT-B/16 float32 on {torch.cuda.get_device_name()}"
    assert result.gpu_utilization > 0.1 and result.gpu_memory > 10**9
