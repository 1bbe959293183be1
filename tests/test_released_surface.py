"""Everything that docs/reference.md names. These lists may grow, and nothing may leave them."""

import dataclasses
import inspect
import json
import re
import shutil
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import pytest
from pytest_benchmark.utils import get_machine_id

import pytest_s3throughput as package
from pytest_s3throughput.cli import main

FIXTURES = Path(__file__).parent.parent / "fixtures"

EXPORTS = """
    Client Comparison Meter Plan Result S3Dataset ThroughputError ThroughputMeter load_results
"""
FIGURES = """
    samples seconds samples_per_second data_wait time_to_first_batch steady complete cache
    samples_needed window_seconds bytes_per_second gpu_utilization gpu_memory gpu_power
    cpu_utilization peak_memory memory_growth wait_p50 wait_p99 wait_max bytes_delivered
    bytes_fetched requests faults requests_per_sample read_amplification read_seconds_per_sample
    decode_seconds_per_sample worker_cpu_seconds_per_sample store_seconds_per_sample bytes_per_read
"""
LATER_FIGURES = """
    fewest_samples most_samples tokens tokens_per_second padding wait_at_end cpu_taken_by_test
    cpu_taken_by_others cpu_wait blocked_seconds save_seconds load_seconds extra_memory
    checkpoint_seconds bytes_to_first_batch bytes_stored save_bytes_per_second setup_seconds
    setup_requests unconfirmed_count suggested_count slept_by_count account amount
    amount_per_second unit
"""
RESULT = """
    test backend accelerator gpu_utilization_source workload settings cores memory_limit
    link_bandwidth cost_per_epoch rounds epochs series ranks slowest_rank bottleneck evidence
    advice headroom warnings checks comparison outcome inherited_memory warm_rounds warm_rates
    batches_ahead what_ifs hotspots stacks core_wait_per_sample request_log findings method
    plan startup_hotspots
"""
COMPARISON = "verdict message ratio interval rounds tolerance baseline"
LATER_COMPARISON = "figures gated suspect changes stacks"
HOTSPOT = "function file line seconds_per_sample kind call lines"
FINDING = "code message fix is_new"
TUNING = "current best comparison lines trials warnings has_missed"
CODES = """
    failed-get connection-shared-across-fork same-seed-in-workers not-shuffled same-order-each-epoch
    client-per-sample head-before-get repeated-get read-ahead-waste resume-replays slow-listing
    idle-workers straggler memory-leak slowing-epochs stall restart-each-epoch slow-samples
    slowing-within-epoch oversubscribed costly-hand-over garbage-collection large-dataset
    uneven-ranks oversized-checkpoint
"""
EXTRAS = "vit dcp html obstore parquet hdf5 tfrecord all"
REQUIRED = inspect.Parameter.empty
METER_METHODS = {
    "__init__": {"timeout": None, "profile": False},
    "run": {"loader": REQUIRED, "step": None},
    "watch": {"loader": REQUIRED},
    "resume": {"make_loader": REQUIRED, "after": None},
    "snapshot": {},
}
FIXTURE_METHODS = {
    "script": {"command": REQUIRED, "loader": None},
    "compare": {"baseline": REQUIRED, "candidate": REQUIRED, "step": None},
    "tune": {"make_loader": REQUIRED, "step": None, "vary": None, "budget": "2min"},
    "checkpoint": {
        "state": REQUIRED,
        "save": None,
        "load": None,
        "method": None,
        "interrupt": False,
        "name": None,
        "rounds": None,
    },
}
CHECK = "name required measured outcome message"
RANK = "rank host samples samples_per_second own_wait own_step gpu_utilization"
SERIES = """
    time epoch samples_per_second gpu_utilization cpu_utilization memory requests_per_second
    bytes_fetched_per_second
"""
JUNIT = """
    samples_per_second bytes_per_second gpu_utilization data_wait time_to_first_batch
    cpu_utilization peak_memory requests_per_sample bottleneck backend accelerator verdict
"""
CLIENT = """
    cache counts_traffic paths missing start stop failure settings connect read stream close count
    take_traffic
"""
FLAGS = {
    "--s3-bucket": "bucket",
    "--s3-prefix": "perf",
    "--s3-region": "us-east-1",
    "--s3-endpoint-url": "http://127.0.0.1:1",
    "--s3-profile": "team",
    "--s3-unsigned": None,
    "--s3-backend": "s3",
    "--s3-simulator-processes": "2",
    "--s3-source": "folder",
    "--s3-samples": "8",
    "--s3-clients": "s3torchconnector,fsspec,boto3,obstore,mountpoint,mountpoint-cache,mount",
    "--s3-workers": "0,4",
    "--s3-shard-sizes": "none,64MB",
    "--s3-latency": "express",
    "--s3-bandwidth": "100MB/s",
    "--s3-mount": "mount",
    "--s3-data-dir": "data",
    "--s3-cache-dir": "cache",
    "--s3-cache-size": "1GB",
    "--s3-max-transfer": "1GB",
    "--s3-prices": "GET=0.0004,PUT=0.005",
    "--throughput-rounds": "2",
    "--throughput-max-rounds": "5",
    "--throughput-max-regression": "10%",
    "--throughput-environment": "runner",
    "--throughput-headroom": None,
    "--throughput-profile": None,
    "--throughput-budget": "5min",
    "--throughput-allow": "inconclusive,incomparable",
    "--throughput-strict": None,
    "--throughput-scale": "laptop",
    "--throughput-json": "r.json",
    "--throughput-html": "r.html",
    "--throughput-markdown": "r.md",
    "--throughput-speedscope": "r.speedscope.json",
}
# These cannot be given beside the others, or need a git repository.
FLAGS_APART = "--s3-requester-pays --throughput-against --throughput-base-python"
ACCESS = "--s3-region --s3-endpoint-url --s3-profile --s3-requester-pays --s3-data-dir"
LINK = "--s3-latency --latency --s3-bandwidth --s3-simulator-processes"
COMMANDS = {
    "history": f"--source --loader --max-regression --budget --count --json --html {LINK}",
    "check": (
        "--against --source --loader --max-regression --min-samples-per-second --forbid --budget "
        f"--allow --count --tokens --base-python --json --html --markdown {LINK}"
    ),
    "run": f"--source --loader --seconds --tokens --json --html {LINK}",
    "probe": f"-o --output --s3-unsigned --s3-max-transfer --s3-prices {ACCESS}",
    "pack": f"""--shard-size --format --keep-order --s3-unsigned --s3-max-transfer --s3-prices
        {ACCESS}""",
    "clean": f"--delete --unfinished --older-than --s3-bucket --s3-prefix --s3-cache-dir {ACCESS}",
    "serve": f"--bucket --port {LINK}",
    "report": "-o --output",
    "tune": f"""--rate --trainer --budget --batch-size --s3-clients --s3-workers --s3-shard-sizes
        --s3-samples --s3-bucket --s3-prefix --s3-latency --s3-unsigned --s3-max-transfer
        --s3-prices --s3-cache-dir --loader --vary --expect --no-decode {ACCESS}""",
}


def lacking(names, present):
    return set(names.split()) - set(present)


def parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()][1:]


def field_names(kind):
    return [field.name for field in dataclasses.fields(kind)]


def test_exports_fields_and_signatures():
    assert not lacking(EXPORTS, package.__all__)
    assert all(getattr(package, name) for name in package.__all__)
    assert not lacking(FIGURES + LATER_FIGURES + RESULT, field_names(package.Result))
    assert hasattr(package.Result, "is_checkpoint") and hasattr(package.Result, "_repr_html_")
    assert field_names(package.Comparison)[:7] == COMPARISON.split()
    assert not lacking(LATER_COMPARISON, field_names(package.Comparison))
    assert not lacking(EXTRAS, metadata.metadata("pytest-s3throughput").get_all("Provides-Extra"))
    assert not lacking(CLIENT, dir(package.Client))
    assert parameters(package.S3Dataset.loader)[:11] == [
        ("batch_size", 128),
        ("concurrency", 1),
        ("decode", True),
        ("client", None),
        ("client_options", None),
        ("shuffle", None),
        ("shuffle_buffer", 0),
        ("seed", 0),
        ("streaming", False),
        ("cache_size", None),
        ("fields", False),
    ]


@pytest.mark.parametrize("method", METER_METHODS | FIXTURE_METHODS)
def test_the_meters_methods(method):
    expected = list((METER_METHODS | FIXTURE_METHODS)[method].items())
    owners = [package.Meter] if method in METER_METHODS else []
    if method != "__init__":
        owners.append(package.ThroughputMeter)
    for owner in owners:
        assert parameters(getattr(owner, method))[: len(expected)] == expected


def test_a_meter_without_pytest():
    meter = package.Meter(timeout="1min", profile=False)
    assert meter.snapshot().samples == 0
    batches = [{"id": [n, n + 1], "input_ids": [[7, 8, 9]] * 2} for n in (0, 2)]
    options = {
        "count": 2,
        "key": "id",
        "tokens": "input_ids",
        "size": len,
        "batches": 2,
        "seconds": "1min",
    }
    options |= {
        "epochs": 1,
        "rounds": 1,
        "expect": 4,
        "drop_last": False,
        "resampled": False,
        "prefetch": 0,
    }
    options |= {"ordered": True, "cache": "warm"}
    result = meter.run(lambda: batches, len, name="train", **options)
    assert (result.samples, result.tokens) == (4, 12) and "4 samples" in str(result)
    watched = meter.watch(batches, name="val", **options)
    assert len(watched) == 2 and list(watched) == batches
    assert watched.result.samples == meter.result.samples == meter.snapshot().samples == 4
    meter.run(batches, count=2)
    assert list(meter.results) == ["train", "val", "1"]


def test_the_fields_of_a_results_parts():
    hotspot = dict.fromkeys(HOTSPOT.split(), 0) | {"lines": []}
    change = hotspot | {"before": 1}
    parts = {
        "hotspots": [hotspot],
        "findings": [dict.fromkeys(FINDING.split(), "")],
        "comparison": {"verdict": "new", "message": "", "changes": [change]},
    }
    stored = package.load_results(FIXTURES / "results-v1.json")[0].to_dict()
    result = package.Result.from_dict(stored | parts)
    assert not lacking(HOTSPOT, dir(result.hotspots[0]))
    assert not lacking(f"{HOTSPOT} before", dir(result.comparison.changes[0]))
    assert not lacking(FINDING, dir(result.findings[0]))


def test_a_result_is_plain_data_both_ways():
    result = package.load_results(FIXTURES / "results-v1.json")[0]
    rank = dict.fromkeys(RANK.split(), 0)
    data = package.Result.from_dict(result.to_dict() | {"ranks": [rank]}).to_dict()
    added = dict.fromkeys(["blocked_seconds", "save_seconds", "load_seconds"])
    assert data["ranks"] == [rank | added] and not lacking(FIGURES, data["epochs"][0])
    assert package.Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result


def test_flags_with_their_ini_and_environment_twins(run, monkeypatch):
    source = "def test_it(s3_dataset): ..."
    collect = ("--collect-only", "-q")
    flags = [flag if value is None else f"{flag}={value}" for flag, value in FLAGS.items()]
    run(source, *collect, *flags).stdout.fnmatch_lines(["28 tests collected*"])
    names = {flag[2:].replace("-", "_"): value or "true" for flag, value in FLAGS.items()}
    overrides = [f"--override-ini={name}={value}" for name, value in names.items()]
    run(None, *collect, "-Werror", *overrides).stdout.fnmatch_lines(["28 tests collected*"])
    for name in (name for name in names if name.startswith("s3_")):
        monkeypatch.setenv(f"PYTEST_{name.upper()}", names[name])
    run(None, *collect).stdout.fnmatch_lines(["28 tests collected*"])


def test_the_other_flags_and_variables(run):
    words = run(None, "--help").stdout.str().replace("=", " ").split()
    assert not lacking(FLAGS_APART, words)
    assert not lacking(FLAGS_APART.replace("--", "").replace("-", "_"), words)
    sources = "".join(path.read_text() for path in Path(package.__file__).parent.rglob("*.py"))
    assert "S3THROUGHPUT_ALLOW_ENDPOINTS" in sources and "S3THROUGHPUT_JOIN_TIMEOUT" in sources


def test_every_flag_and_command_of_the_reference_is_pinned():
    reference = (FIXTURES.parent / "docs/reference.md").read_text()
    flags = re.findall(r"^\| `(--[\w-]+)` \|", reference, re.M)
    assert set(flags) == {*FLAGS, *FLAGS_APART.split()}
    assert set(re.findall(r"^\| `s3throughput (\w+)", reference, re.M)) == set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert not lacking(COMMANDS[command], capsys.readouterr().out.replace(",", " ").split())


def test_marker_arguments_and_test_ids(run):
    outcome = run(
        f"""
        @pytest.mark.s3_clients("boto3+cache")
        @pytest.mark.s3_workers(16)
        @pytest.mark.s3_shard_sizes(None, "64MB", "1 GiB")
        @pytest.mark.s3_ranks(2)
        @pytest.mark.s3_dataset(samples=8, sample_size="2KB", seed=1, format="tar", access="random")
        @pytest.mark.gpu_trainer(model="vit", pretrained="x", config=dict(), precision="bfloat16")
        @pytest.mark.s3_faults(
            slow_down=0.1, errors=0.1, resets=0.1, truncations=0.1, stalls=0.1, stall_seconds=1,
            request_limit=9, spike_latency="5ms", spike_start=1, spike_seconds=1, seed=1,
        )
        @pytest.mark.throughput(
            min_samples_per_second=1, min_bytes_per_second="1MB/s", min_gpu_utilization="90%",
            max_data_wait=0.1, max_time_to_first_batch="2s", max_cpu_utilization=0.5,
            max_memory="1GB", max_requests_per_sample=1, max_read_amplification=1.1,
            max_regression=0.1, rounds=2, epochs=2, timeout="2min", requires=["s3", "cuda"],
        )
        def test_a(s3_dataset, gpu_trainer, throughput_meter): ...

        @pytest.mark.s3_dataset(source="folder")
        @pytest.mark.gpu_trainer("emulated", samples_per_second=5)
        @pytest.mark.s3_workers(2)
        @pytest.mark.parametrize("own", ["x"])
        def test_b(s3_dataset, own): ...

        @pytest.mark.gpu_trainer("resnet50")
        def test_c(gpu_trainer): ...

        @pytest.mark.s3_dataset(kind="tokens", sequence_length=8, dtype="uint32", source="folder")
        @pytest.mark.gpu_trainer(tokens_per_second=1000)
        @pytest.mark.throughput(
            min_tokens_per_second=1, max_blocked_seconds=1, max_save_seconds="1s",
            max_load_seconds=1, max_extra_memory="1GB", max_bytes_to_first_batch="1MB",
            max_memory_regression="25%", max_startup_regression=0.5, profile=True,
            forbid={CODES.split()},
        )
        @pytest.mark.s3_clients("s3torchconnector-stock", "fsspec-stock")
        def test_d(s3_checkpoint): ...

        @pytest.mark.throughput(forbid="all", profile=False, requires="cuda")
        @pytest.mark.parametrize("model", [
            pytest.param(0, marks=pytest.mark.gpu_trainer(model=model), id="m")
            for model in (
                "auto", "none", len, "unet3d", "cosmoflow", "resnet50-a100", "resnet50-h100",
                "unet3d-a100", "unet3d-h100", "cosmoflow-a100", "cosmoflow-h100",
            )
        ])
        def test_e(gpu_trainer, model): ...
        """,
        *("--collect-only", "-q", "--strict-markers"),
    )
    assert [line.partition("::")[2] for line in outcome.outlines if "::" in line] == [
        "test_a[boto3+cache-w16-objects-r2]",
        "test_a[boto3+cache-w16-64MB-r2]",
        "test_a[boto3+cache-w16-1GiB-r2]",
        "test_b[w2-x]",
        "test_c",
        "test_d[s3torchconnector-stock]",
        "test_d[fsspec-stock]",
        *(f"test_e[m{number}]" for number in range(11)),
    ]


# fixtures/baseline-v1-gated.json is what the first release saved of this module.
GATED = """
    import os, boto3

    PAUSE = float(os.environ.get("PAUSE", 0))
    pytestmark = pytest.mark.throughput(max_regression=0.5, max_data_wait=1)

    @pytest.mark.s3_clients("boto3")
    @pytest.mark.s3_workers(0)
    @pytest.mark.s3_shard_sizes(None, "8KB")
    @pytest.mark.s3_dataset(samples=16, sample_size="2KB")
    @pytest.mark.gpu_trainer(samples_per_second=80)
    def test_built_in(s3_dataset, gpu_trainer, throughput_meter):
        loader = s3_dataset.loader(2, decode=lambda data: time.sleep(PAUSE) or 0)
        throughput_meter.run(loader, gpu_trainer)

    @pytest.mark.s3_dataset(source="files")
    @pytest.mark.s3_faults(seed=3)
    def test_own(s3_dataset, throughput_meter):
        s3 = boto3.client("s3")

        def loader():
            for key in s3_dataset.keys:
                time.sleep(0.02 + PAUSE)
                yield [s3.get_object(Bucket=s3_dataset.bucket, Key=key)["Body"].read()]

        for batch in throughput_meter.watch(loader()):
            pass
        throughput_meter.run(loader, batches=6)

    def test_no_dataset(throughput_meter):
        throughput_meter.run([[0] * 4] * 6, lambda batch: time.sleep(0.02 + PAUSE), epochs=2)
"""
GATED_FLAGS = ("--s3-latency=none", "--throughput-environment=pinned")


def write_source(pytester):
    for number in range(8):
        (pytester.path / "files").mkdir(exist_ok=True)
        (pytester.path / f"files/{number}.jpg").write_bytes(bytes(2000))


@pytest.mark.slow
def test_a_released_baseline_matches_and_gates(run, pytester, monkeypatch):
    write_source(pytester)
    saved = pytester.path / ".benchmarks" / get_machine_id() / "0001_released.json"
    saved.parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "baseline-v1-gated.json", saved)
    flags = (*GATED_FLAGS, "--benchmark-compare", "--throughput-json=r.json", "--junitxml=j.xml")
    run(GATED, *flags, "--throughput-rounds=3").assert_outcomes(passed=4)
    before = package.load_results(saved)
    after = package.load_results(pytester.path / "r.json")
    assert [result.test for result in after] == [result.test for result in before]
    for old, new in zip(before, after, strict=True):
        assert new.comparison.baseline == "0001_released"
        assert new.workload == old.workload and new.settings.items() >= old.settings.items()
        assert not lacking(SERIES, new.series[0]) and not lacking(CHECK, vars(new.checks[0]))
    stored = json.loads((pytester.path / "r.json").read_text())
    assert not lacking("format version results machine created commit unmeasured claims", stored)
    assert not lacking("environment hardware memory system versions", stored["machine"])

    monkeypatch.setenv("PAUSE", "0.1")
    run(None, *flags, "--throughput-rounds=2").assert_outcomes(failed=4)
    slower = package.load_results(pytester.path / "r.json")
    assert [result.comparison.verdict for result in slower] == ["regressed"] * 5
    first = ElementTree.parse(pytester.path / "j.xml").find(".//testcase")
    assert not lacking(JUNIT, (item.get("name") for item in first.iter("property")))


def test_the_fixtures_objects(run, pytester):
    pytester.makeconftest(
        """
        from pytest_s3throughput import Client

        class Zeros(Client):
            def connect(self, concurrency):
                where = self.location
                assert where.bucket and where.region and where.endpoint_url and not where.prefix
                assert (where.profile, where.unsigned, self.options) == (None, False, {})

            def read(self, key, start, stop):
                self.count("GET", stop - start)
                return bytes(stop - start)

        def pytest_s3throughput_clients():
            return {"zeros": Zeros}

        def pytest_s3throughput_claims(config, results):
            return [{"claim": "counted", "verdict": "holds", "figures": f"{len(results)} results"}]
        """
    )
    write_source(pytester)
    outcome = run(
        """
        from pytest_s3throughput import Comparison, S3Dataset, ThroughputMeter

        @pytest.mark.s3_clients("zeros")
        @pytest.mark.s3_dataset(source="files")
        @pytest.mark.gpu_trainer(samples_per_second=1000)
        @pytest.mark.throughput
        def test_it(s3_dataset, gpu_trainer, throughput_meter):
            data, meter = s3_dataset, throughput_meter
            assert isinstance(data, S3Dataset) and isinstance(meter, ThroughputMeter)
            assert (data.uri, data.region) == (f"s3://{data.bucket}/{data.prefix}", "us-east-1")
            assert (len(data), len(data.keys), data.client, data.workers) == (8, 8, "zeros", 0)
            assert data.endpoint_url.startswith("http://127.0.0.1:")
            assert (gpu_trainer.label, gpu_trainer.samples_per_second) == ("emulated 1000/s", 1000)
            assert not list(data.loader(decode=False))[0].keys() ^ {"image", "label", "key"}

        @pytest.mark.throughput
        def test_options(throughput_meter):
            meter, batches = throughput_meter, [[0, 1], [2, 3]]
            options = dict(count=2, key=list, size=len, batches=2, seconds="1min", epochs=2)
            options |= dict(rounds=1, expect=4, drop_last=True, resampled=True, prefetch=0)
            assert meter.run(batches, len, **options).samples == meter.result.samples == 8
            assert list(meter.watch(batches, **options)) == batches * 2
            assert isinstance(meter.compare(batches, batches, len, **options), Comparison)
            watched = meter.watch(batches)
            assert next(watched) == [0, 1] and list(watched) == [[2, 3]]
            watched = meter.watch(iter(batches))
            next(watched)
            watched.close()
            assert meter.result.samples == 2 and next(watched, None) is None
        """,
        "--s3-latency=none",
    )
    outcome.assert_outcomes(passed=2)
    outcome.stdout.fnmatch_lines(["HOLDS: counted", "*6 results"])


def test_checkpoints_resuming_and_tuning(run):
    outcome = run(
        f"""
        class Resumable:
            position = 0

            def __iter__(self):
                while self.position < 8:
                    self.position += 2
                    yield dict(id=[self.position - 2, self.position - 1])

            def state_dict(self):
                return dict(position=self.position)

            def load_state_dict(self, state):
                self.position = state["position"]

        @pytest.mark.s3_clients("boto3")
        @pytest.mark.throughput
        def test_checkpoint(s3_checkpoint, throughput_meter):
            place = s3_checkpoint
            assert place.uri == "s3://" + place.bucket + "/" + place.prefix
            assert (place.region, place.client) == ("us-east-1", "boto3") and place.endpoint_url
            state = place.state("10KB", device="cpu")
            result = throughput_meter.checkpoint(state, method="torch", name="model", rounds=1)
            assert result.is_checkpoint and throughput_meter.results["model"].samples == 1

        def test_resume(throughput_meter):
            assert throughput_meter.resume(Resumable, after=1, key="id", count=2).samples == 6

        def test_tune(throughput_meter):
            def make_loader(threads=1):
                return [[0, 1]] * 4

            tuning = throughput_meter.tune(make_loader, vary=dict(threads=[1]), budget="1s")
            assert all(hasattr(tuning, name) for name in {TUNING.split()})
        """,
        "--s3-latency=none",
    )
    outcome.assert_outcomes(passed=3)
