"""Ranks that wait for each other: for a slow loader, and for a peer that has failed."""

import sys
import textwrap
from pathlib import Path

import pytest

from pytest_s3throughput import load_results
from pytest_s3throughput.meter import timeline
from pytest_s3throughput.meter.timeline import shares_lost_to_peers, steps_of, whole_run

from ..support.minio import free_port

RANKS = 4
SLOW = 0.4
STEP = 0.1


def simulated_steps(meets_every):
    """Return each rank's steps. The ranks take turns at having a slow batch."""
    lines = [timeline.Timeline(0.0) for _ in range(RANKS)]
    for batch in range(80):
        ends = []
        for rank, line in enumerate(lines):
            arrived = line.ended + (SLOW if batch % RANKS == rank else 0.0)
            line.add(line.ended, arrived, 1)
            ends.append(arrived + STEP)
        for line, end in zip(lines, ends, strict=True):
            line.end(max(ends) if (batch + 1) % meets_every == 0 else end)
    return [steps_of(line, whole_run(line)) for line in lines]


@pytest.mark.parametrize("rows", [timeline.MAX_ROWS, 32], ids=["short", "thinned"])
@pytest.mark.parametrize(("meets_every", "lost"), [(1, 0.6), (1000, 0)], ids=["training", "val"])
def test_only_ranks_that_meet_lose_each_others_waits(monkeypatch, rows, meets_every, lost):
    monkeypatch.setattr(timeline, "MAX_ROWS", rows)
    shares = shares_lost_to_peers(simulated_steps(meets_every), whole_epoch=True)
    assert shares == pytest.approx([lost] * RANKS, abs=0.02)


def torchrun(*command):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, *command]


TAKING_TURNS = """
    import os, time, torch

    class Data:
        def __len__(self):
            return 16

        def __getitem__(self, number):
            time.sleep(0.25 if number % 2 == int(os.environ["RANK"]) else 0)
            return torch.ones(2)

    loader = torch.utils.data.DataLoader(Data())
"""


@pytest.mark.slow
def test_a_script_and_a_test_both_count_the_longest_wait_of_each_step(pytester, monkeypatch):
    """A rank waits for its own loader in half of the steps, and for its peer's in the rest."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """
    torch.distributed.init_process_group("gloo")
    for batch in loader:
        torch.distributed.all_reduce(batch)
    torch.distributed.destroy_process_group()
    """
    test = """
    import pytest

    @pytest.mark.throughput(rounds=1, profile=False)
    def test_it(throughput_meter):
        throughput_meter.run(loader, torch.distributed.all_reduce)
    """
    pytester.makepyfile(train=TAKING_TURNS + script, test_it=TAKING_TURNS + test)
    command = [sys.executable, "-m", "pytest_s3throughput.cli", "run", "--json=script.json", "--"]
    assert pytester.run(*command, *torchrun("train.py"), timeout=240).ret == 0
    tests = torchrun("-m", "pytest", "-m", "throughput", "--throughput-json=test.json")
    pytester.run(*tests, timeout=240).assert_outcomes(passed=1)
    for name in ("script.json", "test.json"):
        (result,) = load_results(pytester.path / name)
        assert result.data_wait > 1.5 * max(rank.own_wait for rank in result.ranks), name


FAILURES = """
    import os, pytest, torch
    import torch.distributed as dist
    from tests.support.cuda import StandInCuda

    RANK = int(os.environ["RANK"])
    # A rank that is not freed outlasts the limit on the whole run.
    pytestmark = pytest.mark.throughput(timeout=1000, rounds=1, profile=False)
    aborted = []

    @pytest.fixture
    def cuda(monkeypatch):
        cuda = StandInCuda(monkeypatch)

        class Nccl:
            def _get_backend(self, device):
                return self

            def abort(self):
                aborted.append(RANK)
                cuda.has_nccl_kernel = False

        group = Nccl()
        monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
        dist.distributed_c10d._world.pg_map[group] = None
        yield cuda
        dist.distributed_c10d._world.pg_map.pop(group, None)
        cuda.synchronize(0)  # Freeing a model's memory does so too.

    @pytest.mark.parametrize("host", ["runs ahead", "waits"])
    def test_nccl(cuda, throughput_meter, host):
        def step(batch):
            cuda.launch(0)
            if batch == [2]:
                assert RANK == 0, f"bad batch, and the host {host}"
                cuda.has_nccl_kernel = True
                if host == "waits":
                    cuda.synchronize(0)

        throughput_meter.run([[number] for number in range(8)], step)

    def test_a_failure_with_nothing_stuck(cuda, throughput_meter):
        throughput_meter.run([[0]] * 4, lambda batch: cuda.launch(0))
        assert RANK == 0, "too late"

    def test_gloo(throughput_meter):
        def step(batch):
            assert RANK == 0, "before the barrier"
            dist.barrier()

        throughput_meter.run([[0]] * 4, step)

    @pytest.mark.gpu_trainer(model=torch.nn.Linear(2, 2))
    def test_ddp(gpu_trainer, throughput_meter):
        batch = [torch.ones(1, 2 + RANK), torch.zeros(1, dtype=torch.int64)]
        throughput_meter.run([batch] * 4, gpu_trainer)

    def test_afterwards(throughput_meter):
        assert throughput_meter.run([[0]] * 4, lambda batch: dist.barrier()).samples == 8
        assert aborted == [RANK, RANK]
"""


@pytest.mark.slow
def test_a_rank_that_fails_frees_the_others_and_is_named(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    pytester.makepyfile(test_it=textwrap.dedent(FAILURES))
    outcome = pytester.run(*torchrun("-m", "pytest", "-m", "throughput"), timeout=240)
    outcome.assert_outcomes(passed=1, failed=5)
    outcome.stdout.fnmatch_lines(
        [
            "rank 1 failed: AssertionError: bad batch, and the host runs ahead*",
            "rank 1 failed: AssertionError: bad batch, and the host waits*",
            "rank 1 failed: AssertionError: too late*",
            "rank 1 failed: AssertionError: before the barrier*",
            "rank 1 failed: RuntimeError: mat1 and mat2*",
        ]
    )
