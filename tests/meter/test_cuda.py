"""Runs wherever a GPU exists. The kernel of known length is torch's spin loop."""

import time

import pytest
import torch

from pytest_s3throughput import load_results
from pytest_s3throughput.meter.nvml import NvmlProbe

from ..support import saving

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
    waits = []
    synchronize = torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *on: (waits.append(1), synchronize(*on)))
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
    outcome.stdout.fnmatch_lines(["*gpu_trainer is ViT-B/16 on CUDA*"])
    result = load_results(pytester.path / "r.json")[1]
    assert result.accelerator == f"ViT-B/16 float32 on {torch.cuda.get_device_name()}"
    assert result.gpu_utilization > 0.1 and result.gpu_memory > 10**9


def test_workers_that_collect_garbage_survive(run):
    outcome = run(
        """
        import gc, torch

        def collect(samples):
            gc.collect()
            return torch.tensor(samples)

        def loader():
            options = {"collate_fn": collect, "multiprocessing_context": "fork"}
            return torch.utils.data.DataLoader(range(16), 4, num_workers=2, **options)

        @pytest.mark.throughput(rounds=3)
        def test_rounds(throughput_meter):
            throughput_meter.run(loader, lambda batch: batch.cuda())

        @pytest.mark.throughput
        def test_validation_and_break(throughput_meter):
            for batch in throughput_meter.watch(loader(), name="train"):
                batch.cuda()
                for batch in throughput_meter.watch(loader(), name="val"):
                    batch.cuda()
                    break
        """
    )
    outcome.assert_outcomes(passed=2)


def test_auto_emulates_for_other_batches_and_the_header_leaves_cuda_alone(run):
    outcome = run(
        """
        import os, torch

        @pytest.mark.throughput
        def test_a_forked_child_can_still_use_cuda(throughput_meter):
            if not (pid := os.fork()):
                try:
                    os._exit(int(torch.zeros(1, device="cuda")))
                finally:
                    os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0
            throughput_meter.run([[0]] * 8)

        @pytest.mark.throughput
        def test_bytes(gpu_trainer, throughput_meter):
            result = throughput_meter.run([[b"jpeg"]] * 20, gpu_trainer)
            assert result.accelerator == "emulated 138/s" and result.gpu_utilization > 0
        """
    )
    outcome.assert_outcomes(passed=2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_meter_follows_a_model_to_the_second_device(run):
    outcome = run(
        """
        import threading, torch

        @pytest.mark.throughput
        def test_it(throughput_meter):
            weights = torch.ones(9, device="cuda:1")
            loop = iter(throughput_meter.watch([[0]] * 50))
            for _ in range(40):
                next(loop)
                weights = weights * 1
            closer = threading.Thread(target=loop.close)
            closer.start()
            closer.join()
            assert throughput_meter.result.gpu_utilization_source == "cuda-events"
            assert not torch._C._cuda_hasPrimaryContext(0)
        """
    )
    outcome.assert_outcomes(passed=1)


def test_keys_and_tokens_on_the_device_let_the_host_run_ahead(rig, spin):
    def step(batch):
        is_ahead.append(not torch.cuda.current_stream().query())
        spin(0.05)

    is_ahead = []
    batches = [{"id": ids} for ids in torch.arange(40, device="cuda").reshape(20, 2)]
    options = {"key": "id", "tokens": lambda batch: batch["id"].sum(), "rounds": 1}
    assert rig.meter().run(batches, step, **options).tokens == sum(range(40))
    assert sum(is_ahead) > 10


def test_a_save_blocks_until_the_stream_is_free(rig, spin):
    def save(state, uri):
        saving.save(state, uri)
        spin(1)

    state = rig.checkpoint().state("8KB", "cuda")
    assert rig.meter().checkpoint(state, save, saving.load, rounds=1).blocked_seconds > 0.5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_rank_that_fails_frees_the_others_from_nccl(run):
    outcome = run(
        """
        import os, torch

        @pytest.mark.s3_ranks(2)
        @pytest.mark.throughput(timeout=1000)
        def test_it(throughput_meter):
            rank = int(os.environ["RANK"])
            torch.cuda.set_device(rank)

            def step(batch):
                assert batch != [2] or rank == 0, "bad batch"
                total = torch.ones(1, device="cuda")
                torch.distributed.all_reduce(total)
                total.item()

            throughput_meter.run([[number] for number in range(8)], step)
        """
    )
    outcome.assert_outcomes(failed=1)
    outcome.stdout.fnmatch_lines(["*rank 1 failed: AssertionError: bad batch*"])
