"""`s3_checkpoint` with markers, reports, gates, ranks and kills, in processes of their own."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pytest_s3throughput import load_results

from ..support.repositories import commit
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow
SAVING = Path(__file__).parents[1] / "support" / "saving.py"
TIMED = """
    import saving
    NOW = [0.0]

    def save(state, uri):
        NOW[0] += {cost}
        for _ in range({copies}):
            saving.save(state, uri)

    def load(uri):
        NOW[0] += 1
        return saving.load(uri)

    @pytest.mark.throughput(max_regression=0.1)
    def test_it(s3_checkpoint, throughput_meter):
        throughput_meter._session.context.monitor.clock = lambda: NOW[0]
        throughput_meter.checkpoint(s3_checkpoint.state("8KB"), save, load)
"""


@pytest.fixture(autouse=True)
def saving(pytester):
    shutil.copy(SAVING, pytester.path)


def test_markers_and_reports(run, pytester):
    source = """
        import saving

        @pytest.mark.s3_clients("fsspec", "boto3")
        @pytest.mark.s3_workers(2, 4)
        @pytest.mark.throughput(max_save_seconds=60, max_extra_memory="1GB", forbid="all")
        def test_sweep(s3_checkpoint, throughput_meter):
            throughput_meter.checkpoint(s3_checkpoint.state("1MB"))

        def slow_save(state, uri):
            time.sleep(0.5)
            saving.save(state, uri)

        @pytest.mark.s3_dataset(samples=16, sample_size="4KB")
        @pytest.mark.throughput(max_blocked_seconds=0.3, min_samples_per_second=0.1)
        def test_both(s3_checkpoint, s3_dataset, throughput_meter):
            throughput_meter.run(s3_dataset.loader(4))
            throughput_meter.checkpoint(s3_checkpoint.state("1MB"), slow_save, saving.load)

        @pytest.mark.throughput(max_load_seconds=1)
        def test_forgotten(throughput_meter):
            throughput_meter.run([[0]] * 4)

        def test_on_moto(s3_checkpoint):
            saving.save(1, s3_checkpoint.uri + "one")
            assert saving.load(s3_checkpoint.uri + "one") == 1
    """
    files = ["--throughput-json=r.json", "--throughput-html=r.html", "--throughput-markdown=r.md"]
    outcome = run(source, *files, "--junitxml=r.xml", "--s3-latency=none", "--s3-cache-dir=cache")
    outcome.assert_outcomes(passed=3, failed=2)
    outcome.stdout.fnmatch_lines(
        [
            "FAILED  test_both #2: blocked_seconds is *at most 300 ms (max_blocked_seconds)",
            "*where the time went, in ms a checkpoint*",
            "*slow_save *test_it.py:* waiting, in time.sleep",
            "*configuration: own save and load, 1* MB stored",
            "max_load_seconds declared, but nothing of that kind was measured; *checkpoint()",
            "*blocked *save *load *save MB/s *load MB/s *extra memory *requests *fetched/used*",
        ]
    )
    assert sum(result.is_checkpoint for result in load_results(pytester.path / "r.json")) == 3
    page, comment, junit = ((pytester.path / f"r.{it}").read_text() for it in ("html", "md", "xml"))
    assert "Save and load" in page and "torch by " in page
    assert "| blocked | save | load |" in comment and "| samples/s |" in comment
    assert 'name="save_seconds"' in junit and not list((pytester.path / "cache").iterdir())


def test_a_saved_baseline_gates_the_times_and_the_requests(run):
    def compared(cost, copies, flag="--benchmark-compare"):
        return run(TIMED.format(cost=cost, copies=copies), flag, "--s3-latency=none")

    compared(2, 1, "--benchmark-autosave").assert_outcomes(passed=1)
    compared(2.1, 1).stdout.fnmatch_lines(
        ["PASSED  the checkpoint is no slower than *", "*1 passed*"]
    )
    compared(4, 1).stdout.fnmatch_lines(
        ["FAILED  the checkpoint is slower than * to save: 2 s -> 4 s", "*1 failed*"]
    )
    compared(2, 2).stdout.fnmatch_lines(
        ["FAILED  the checkpoint now takes 3 S3 requests, up from 2 in *PutObject calls"]
    )


def test_a_base_revision_gates_them(run, pytester):
    run(TIMED.format(cost=2, copies=1), "--collect-only")
    commit(pytester.path, {})
    outcome = run(TIMED.format(cost=3, copies=1), "--throughput-against=HEAD", "--s3-latency=none")
    outcome.stdout.fnmatch_lines(
        ["FAILED  the checkpoint is slower than HEAD *", "*save 2* s -> 3* s*", "*1 failed*"]
    )


RANKS = """
    import os, saving, torch
    import torch.distributed as dist
    RANK = int(os.environ.get("RANK", 0))
    pytestmark = pytest.mark.throughput(timeout=200)

    @pytest.mark.parametrize("method", ["torch", "dcp", "async-dcp"])
    def test_built_in(s3_checkpoint, throughput_meter, method):
        result = throughput_meter.checkpoint(s3_checkpoint.state("8MB"), method=method)
        assert result.bytes_stored // 10**6 == (16 if method == "torch" else 8)

    def test_one_fails_before_a_collective(s3_checkpoint, throughput_meter):
        def save(state, uri):
            1 / (1 - RANK)
            dist.barrier()

        throughput_meter.checkpoint(s3_checkpoint.state("8KB"), save, saving.load)

    def test_sharded(s3_checkpoint, throughput_meter):
        try:
            from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        except ImportError:  # torch 2.4
            from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

        whole = s3_checkpoint.state("8MB")
        mesh = init_device_mesh("cpu", (2,))
        state = {name: distribute_tensor(one, mesh, [Shard(0)]) for name, one in whole.items()}
        result = throughput_meter.checkpoint(state, method="dcp")
        assert result.bytes_delivered == 8 * 10**6 and result.read_amplification < 1.1

    def test_the_slowest_counts(s3_checkpoint, throughput_meter):
        def save(state, uri):
            time.sleep(RANK)
            saving.save(state, f"{uri}/{RANK}")

        state = s3_checkpoint.state("8KB")
        result = throughput_meter.checkpoint(state, save, lambda uri: saving.load(f"{uri}/{RANK}"))
        assert result.save_seconds == result.ranks[1].save_seconds > 1 and result.slowest_rank == 1

    def test_one_loads_the_others(s3_checkpoint, throughput_meter):
        throughput_meter.checkpoint(
            {"w": torch.full([2000], RANK + 0.5)},
            lambda state, uri: saving.save(state, f"{uri}/{RANK}"),
            lambda uri: saving.load(f"{uri}/0"),
        )

    @pytest.mark.s3_clients("boto3")
    @pytest.mark.s3_faults(slow_down="100%")
    def test_throttled(s3_checkpoint, throughput_meter, monkeypatch):
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        throughput_meter.checkpoint(s3_checkpoint.state("8KB"), method="dcp")
"""


def test_ranks(pytester, dcp):
    pytester.makepyfile(test_it="import time, pytest\n" + textwrap.dedent(RANKS))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = ["--local-addr=127.0.0.1", "-m", "pytest", "--s3-latency=none"]
    outcome = pytester.run(*torchrun, *arguments, timeout=120)
    outcome.assert_outcomes(passed=5, failed=3)
    outcome.stdout.fnmatch_lines(
        [
            "the save failed on rank 1: ZeroDivisionError: division by zero (test_it.py:*)",
            "on rank 1, what was loaded is not what was saved: 'w' has other values",
            "the save failed on rank *: ClientError: *503*",
        ]
    )


def test_s3_ranks_on_a_real_store(run, minio, dcp):
    source = """
        @pytest.mark.s3_ranks(2)
        @pytest.mark.throughput(max_save_seconds=60)
        def test_it(s3_checkpoint, throughput_meter):
            throughput_meter.checkpoint(s3_checkpoint.state("8MB"), method="dcp")
    """
    outcome = run(source, f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={minio.url}")
    outcome.assert_outcomes(passed=1)
    assert "rank 1" in outcome.stdout.str() and not minio.stored()


@pytest.mark.parametrize("is_real", [False, True])
def test_clean_finds_what_a_kill_left(pytester, minio, is_real):
    pytester.makepyfile(
        test_it="""
        import pathlib, time, pytest, saving

        @pytest.mark.throughput
        def test_it(s3_checkpoint):
            saving.save(1, s3_checkpoint.uri + "one")
            pathlib.Path("saved").touch()
            time.sleep(60)
        """
    )
    flags = [f"--s3-cache-dir={pytester.path / 'cache'}"]
    flags += [f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={minio.url}"] * is_real

    def left():
        return [*minio.stored(), *pytester.path.glob("cache/*")]

    with subprocess.Popen(
        [sys.executable, "-m", "pytest", *flags], stdout=subprocess.DEVNULL
    ) as it:
        wait_until((pytester.path / "saved").exists, 60)
        it.kill()
    assert left()
    clean = [sys.executable, "-m", "pytest_s3throughput.cli", "clean", "--delete", "--unfinished"]
    assert pytester.run(*clean, *flags).ret == 0 and not left()
