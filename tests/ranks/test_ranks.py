"""Several ranks over gloo: on loopback, and as two hosts in network namespaces."""

import contextlib
import os
import subprocess
import sys
import uuid

import pytest

from pytest_s3throughput import load_results
from pytest_s3throughput.ranks import backend_for

from ..support.minio import Minio, free_port
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow

HEAD = """
import os, time, pytest

RANK = int(os.environ.get("RANK", 0))
pytestmark = [
    pytest.mark.throughput(timeout=60),
    pytest.mark.s3_dataset(samples=50, sample_size="4KB"),
]
"""
TOGETHER = """
@pytest.mark.s3_shard_sizes("40KB")
def test_uneven_shards(s3_dataset, throughput_meter):
    assert throughput_meter.run(s3_dataset.loader(2)).samples == 50

def test_uneven_batches(throughput_meter):
    (finding,) = throughput_meter.run([[0]] * (8 + 4 * RANK)).findings
    assert "uneven-ranks: rank 1 got 12 batches and rank 0 only 8" in finding.message

def test_straggler(s3_dataset, throughput_meter):
    result = throughput_meter.run(s3_dataset.loader(2), lambda batch: time.sleep(0.1 * RANK))
    assert result.samples_per_second == sum(rank.samples_per_second for rank in result.ranks) < 41

def test_every_rank_reads_everything(s3_dataset, throughput_meter):
    throughput_meter.run([[key] for key in s3_dataset.keys])

def test_one_fails(s3_dataset, throughput_meter):
    throughput_meter.run(s3_dataset.loader(2), lambda batch: 1 / (1 - RANK))

def test_one_skips(s3_dataset, throughput_meter):
    if RANK:
        pytest.skip("not today")
    throughput_meter.run(s3_dataset.loader(2))

def test_one_fails_afterwards(throughput_meter):
    throughput_meter.run([[0]] * 8)
    assert not RANK, "too late"

import torch

MODEL = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 224 * 224, 2))

@pytest.mark.gpu_trainer(model=MODEL)
def test_ddp(s3_dataset, gpu_trainer, throughput_meter):
    throughput_meter.run(s3_dataset.loader(4), gpu_trainer)
    weights = [None, None]
    torch.distributed.all_gather_object(weights, gpu_trainer.module[1].weight)
    assert torch.equal(*weights)

from torch.distributed import init_process_group

@pytest.fixture
def own_group():
    assert torch.distributed.distributed_c10d._world.group_count > 1
    assert len(torch.distributed.distributed_c10d._world.pg_map) == 1, "the model's is left"
    init_process_group("gloo")
    yield
    torch.distributed.destroy_process_group()

def test_with_a_group_of_its_own(own_group, throughput_meter):
    assert throughput_meter.run([[0]] * 8, lambda _: torch.distributed.barrier()).samples == 16

def test_after_that_was_destroyed(throughput_meter):
    assert throughput_meter.run([[0]] * 8, lambda _: torch.distributed.barrier()).samples == 16
"""


def torchrun(*arguments):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *arguments,
        "-m",
        "pytest",
        "-m",
        "throughput",
    ]


def test_under_torchrun(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile(test_it=HEAD + TOGETHER)
    launcher = torchrun(
        "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    )
    flags = (
        "--s3-latency=none",
        "--throughput-json=r.json",
        "--benchmark-save=x",
        "--throughput-rounds=1",
        "--throughput-html=r.html",
    )
    outcome = pytester.run(*launcher, *flags, timeout=240)
    outcome.assert_outcomes(passed=6, failed=3, skipped=1)
    outcome.stdout.fnmatch_lines(
        [
            "*Each of the 2 ranks reads the whole dataset*",
            "rank 1 failed: ZeroDivisionError*",
            "rank 1 failed: AssertionError: too late*",
            "*rank 1, slowest*",
            "warning: straggler: rank 1 on * holds the others up*",
            "1 skipped: rank 1 skipped: not today",
        ]
    )
    assert outcome.stdout.str().count("test session starts") == 1
    assert "test_straggler" in (pytester.path / "r.html").read_text()
    assert len(list(pytester.path.glob(".benchmarks/*/*.json"))) == 1
    uneven = load_results(pytester.path / "r.json")[0]
    assert [rank.samples for rank in uneven.ranks] == [30, 20] and uneven.requests == {"GET": 5}


@pytest.mark.parametrize(
    ("gpus", "has_nccl"), [("ab", True), ("aa", False), ([None, None], False), (["a", None], False)]
)
def test_nccl_is_only_for_ranks_with_a_gpu_each(gpus, has_nccl):
    assert ("nccl" in backend_for(gpus)) == has_nccl


def test_the_marker_starts_ranks_and_names_one_that_dies(run, pytester):
    outcome = run(
        HEAD
        + """
@pytest.mark.s3_ranks(1, 2)
def test_it(s3_dataset, gpu_trainer, throughput_meter):
    throughput_meter.run(s3_dataset.loader(2), gpu_trainer)

@pytest.mark.s3_ranks(2)
@pytest.mark.s3_shard_sizes("4MB")
def test_one_shard(s3_dataset, throughput_meter):
    throughput_meter.run(s3_dataset.loader(2))

@pytest.mark.s3_ranks(2)
def test_death(throughput_meter):
    throughput_meter.run([[0]] * 8, lambda batch: RANK and os.kill(os.getpid(), 9))
""",
        *("--s3-latency=none", "--benchmark-json=b.json"),
    )
    outcome.assert_outcomes(passed=2, failed=2)
    outcome.stdout.fnmatch_lines(
        ["*no samples on rank *whole shards*", "rank 1 died with exit status -9*"]
    )
    results = load_results(pytester.path / "b.json")
    assert [(len(result.ranks), result.samples) for result in results] == [(0, 50), (2, 50)]


STRAY = """
@pytest.mark.s3_dataset(samples=4, sample_size="4KB")
def test_unit(s3_dataset):
    import torch
    assert len(s3_dataset.keys) == 4 and not torch.distributed.is_initialized()

@pytest.mark.throughput
def test_measured(throughput_meter):
    assert throughput_meter.run([[0]] * 8).samples == 16
"""


@pytest.fixture
def rank_variables(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))


@pytest.mark.usefixtures("rank_variables")
def test_stray_variables_do_not_touch_unit_tests(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("S3THROUGHPUT_JOIN_TIMEOUT", "unread")
    run(STRAY, "-k", "test_unit").assert_outcomes(passed=1)


@pytest.mark.usefixtures("rank_variables")
@pytest.mark.parametrize("rank", [pytest.param("0", marks=pytest.mark.slow), "1"])
def test_a_measured_test_without_peers_names_the_variables(run, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("S3THROUGHPUT_JOIN_TIMEOUT", "0.2")
    outcome = run(STRAY, "-m", "throughput")
    outcome.assert_outcomes(errors=1)
    outcome.stdout.fnmatch_lines([f"*RANK={rank}, WORLD_SIZE=2*other ranks did not join*Unset*"])


@pytest.mark.usefixtures("rank_variables")
def test_ranks_of_another_launcher_join(run, pytester, monkeypatch):
    pytester.makepyfile(test_it="import pytest\n" + STRAY)
    command = [sys.executable, "-m", "pytest", "-m", "throughput"]
    with subprocess.Popen(command, env=os.environ | {"RANK": "1"}, stdout=subprocess.PIPE) as other:
        monkeypatch.setenv("RANK", "0")
        run(None, "-m", "throughput").assert_outcomes(passed=1)
        assert b"passed" not in other.communicate(timeout=60)[0] and other.returncode == 0


@pytest.fixture
def hosts():
    """Two network namespaces, joined to each other and to nothing else."""
    names = [f"s3t-{uuid.uuid4().hex[:6]}" for _ in range(2)]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True)

    with contextlib.ExitStack() as undo:
        try:
            for name in names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        ip(
            "link",
            "add",
            "eth0",
            "netns",
            names[0],
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            names[1],
        )
        for number, name in enumerate(names, start=1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                ip("-n", name, "link", "set", device, "up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_two_hosts_against_one_minio(pytester, program, hosts, tmp_path):
    pytester.makepyfile(
        test_it=HEAD
        + """
@pytest.mark.s3_clients("boto3")
def test_it(s3_dataset, throughput_meter):
    throughput_meter.run(s3_dataset.loader(2))
"""
    )
    with contextlib.ExitStack() as undo:
        minio = undo.enter_context(
            contextlib.closing(Minio(program("minio"), tmp_path, "192.0.2.1", hosts[0]))
        )
        client = f"boto3.client('s3', endpoint_url='{minio.url}')"
        create = f"import boto3; {client}.create_bucket(Bucket='data')"
        wait_until(lambda: not subprocess.run([*hosts[1], sys.executable, "-c", create]).returncode)
        nodes = []
        for number, host in enumerate(hosts):
            launcher = torchrun("--nnodes=2", f"--node-rank={number}", "--master-addr=192.0.2.1")
            flags = (
                "--s3-bucket=data",
                f"--s3-endpoint-url={minio.url}",
                f"--throughput-json={number}.json",
            )
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "CUDA_VISIBLE_DEVICES": ""}
            nodes.append(
                subprocess.Popen(
                    [*host, *launcher, *flags], env=environment, stdout=subprocess.PIPE, text=True
                )
            )
            undo.callback(nodes[-1].terminate)
        first, second = (node.communicate(timeout=180)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first
    assert first.count("uploading") == 1 and not second and not (pytester.path / "1.json").exists()
    (result,) = load_results(pytester.path / "0.json")
    assert [rank.samples for rank in result.ranks] == [25, 25] and result.requests == {"GET": 50}
