"""The plugin as users meet it, in a pytest of its own."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from pytest_benchmark.utils import get_machine_id

from pytest_s3throughput import load_results

MATRIX = """
    pytestmark = pytest.mark.s3_clients("s3torchconnector", "fsspec")

    @pytest.mark.s3_workers(4, 16)
    class TestIt:
        @pytest.mark.s3_shard_sizes(None, "16 mb")
        def test_a(self, s3_dataset): ...

        def test_b(self, throughput_meter): ...
"""
PACED = """
    def paced(batches=8):
        for _ in range(batches):
            time.sleep(0.01)
            yield [0] * 10
"""


def collected(outcome):
    return [line.rpartition("::")[2] for line in outcome.outlines if "::test_" in line]


def test_an_idle_plugin_prints_nothing_and_imports_nothing_heavy(run):
    outcome = run(
        """
        import sys

        def test_idle():
            heavy = {"torch", "boto3", "botocore", "numpy", "moto", "psutil"}
            assert not heavy & sys.modules.keys()
            ours = {name.partition(".")[2] for name in sys.modules if "s3throughput." in name}
            assert ours == {
                "plugin", "plugin.hookspecs", "plugin.options",
                "settings", "results", "results.errors", "results.units",
            }
        """,
        "-q",
    )
    outcome.assert_outcomes(passed=1)
    assert len(outcome.outlines) == 2 and not outcome.errlines


def test_markers_make_a_matrix_in_which_clients_take_turns(run):
    assert collected(run(MATRIX, "--collect-only", "-q")) == [
        "test_a[s3torchconnector-w4-objects]",
        "test_a[fsspec-w4-objects]",
        "test_a[fsspec-w16-objects]",
        "test_a[s3torchconnector-w16-objects]",
        "test_a[s3torchconnector-w4-16MB]",
        "test_a[fsspec-w4-16MB]",
        "test_a[fsspec-w16-16MB]",
        "test_a[s3torchconnector-w16-16MB]",
        "test_b",
    ]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (
            "pytest.ini",
            "[pytest]\ns3_workers = 0, 2  # few\ns3_shard_sizes =\n  64 MiB\ns3_latency = '5ms'",
        ),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\ns3_workers = [0, 2]\ns3_shard_sizes = "64 MiB"\n'
            "throughput_strict = false\nthroughput_max_regression = 0",
        ),
        (
            "pyproject.toml",
            '[tool.pytest]\ns3_workers = [0, 2]\ns3_shard_sizes = ["64 MiB"]\n'
            "throughput_strict = true\nthroughput_rounds = 3",
        ),
    ],
    ids=["ini", "toml", "native-toml"],
)
@pytest.mark.slow
def test_settings_override_markers(run, pytester, monkeypatch, file, content):
    if "[tool.pytest]" in content and pytest.version_tuple < (9,):
        pytest.skip("pytest reads this table from version 9")
    (pytester.path / file).write_text(content)
    monkeypatch.setenv("PYTEST_S3_CLIENTS", "boto3")
    expected = ["test_a[boto3-w0-64MiB]", "test_a[boto3-w2-64MiB]", "test_b"]
    assert collected(run(MATRIX, "--collect-only", "-q")) == expected
    flagged = run(None, "--collect-only", "-q", "--s3-clients=obstore", "--s3-workers=0")
    assert collected(flagged) == ["test_a[obstore-w0-64MiB]", "test_b"]


@pytest.mark.parametrize(
    ("marker", "flag", "message"),
    [
        ("throughput(min_gpu_utilization=90)", "-q", "write 0.9 or '90%'"),
        ("throughput(min_sample_per_second=1)", "-q", "Did you mean 'min_samples_per_second'"),
        ("s3_clients('s3torchconector')", "-q", "Did you mean 's3torchconnector'"),
        ("s3_workers()", "-q", "s3_workers(): needs at least one value"),
        ("s3_shard_sizes(64)", "-q", "did you mean '64MB'"),
        ("s3_workers(*range(1000))", "--s3-clients=fsspec,boto3,mount", "3,000 cells"),
        ("s3_dataset(source='s3://data/x')", "--s3-shard-sizes=1GB", "needs --s3-bucket"),
        ("s3_dataset(source='s3://data/x')", "--s3-backend=moto", "is a real store"),
        ("s3_workers(range(10**10))", "-q", "has more than 10,000 values"),
        ("throughput", "--throughput-max-rounds=1e12", "above the limit"),
        ("throughput", "--s3-backend=s3", "needs --s3-bucket"),
        ("throughput", "--s3-latency=40", "--s3-latency: '40' is not a latency"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_usage_errors_that_name_the_fix(run, marker, flag, message):
    outcome = run(f"@pytest.mark.{marker}\ndef test_it(s3_dataset): ...", flag)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR and message in outcome.stderr.str()


@pytest.mark.slow
def test_thresholds_reports_and_benchmark_entries(run, pytester):
    outcome = run(
        PACED
        + """
    @pytest.mark.s3_dataset(samples=32, sample_size="4KB")
    @pytest.mark.s3_workers(1)
    @pytest.mark.throughput(min_samples_per_second=1e6, max_requests_per_sample=1, rounds=2)
    def test_slow(s3_dataset, gpu_trainer, throughput_meter):
        throughput_meter.run(s3_dataset.loader(4), gpu_trainer)

    @pytest.mark.throughput(min_samples_per_second=1, max_memory="1TB", rounds=3)
    def test_own_loop(throughput_meter):
        assert sum(map(len, throughput_meter.watch(paced()))) == 80

    @pytest.mark.throughput(max_data_wait="100%")
    def test_twice(throughput_meter):
        throughput_meter.run(paced)
        throughput_meter.run(paced(4))

    @pytest.mark.throughput(min_gpu_utilization=0)
    def test_no_gpu(throughput_meter):
        throughput_meter.run(paced)

    @pytest.mark.throughput(min_samples_per_second=1)
    def test_nothing(throughput_meter): ...

    def test_not_a_benchmark(): ...
    """,
        *("--s3-latency=1ms", "--throughput-json=out/r.json", "--junitxml=j.xml"),
        *("--benchmark-json=b.json", "--benchmark-only", "--throughput-markdown=s.md", "-Werror"),
    )
    outcome.assert_outcomes(passed=2, failed=3, skipped=1)
    outcome.stdout.fnmatch_lines(
        [
            "s3throughput: backend simulated (1ms latency); gpu_trainer is *",
            "s3throughput: --s3-latency=1ms*",
            "FAILED  samples_per_second is *, required at least 1,000,000 (min_samples_per_second)",
            "  cause   *the bottleneck is *",
            "  configuration: s3torchconnector, 1 worker, one object per sample, 32 samples",
            "FAILED  gpu_utilization was not measured, required at least 0.0% *",
            "min_samples_per_second declared, but nothing was measured*",
            "backend: simulated (1ms); accelerator: *",
            "w1 * FAILED",
        ]
    )
    results = load_results(pytester.path / "out/r.json")
    assert [len(result.rounds) for result in results] == [2, 3, 1, 1, 1]
    assert [check.outcome for check in results[0].checks] == ["failed", "passed"]
    entries = json.loads((pytester.path / "b.json").read_text())["benchmarks"]
    assert [entry["fullname"] for entry in entries] == [result.test for result in results]
    assert entries[0]["params"] == {"workers": 1}
    for entry, result in zip(entries, results, strict=True):
        assert entry["stats"]["data"] == [1 / part.samples_per_second for part in result.rounds]
    first = ElementTree.parse(pytester.path / "j.xml").find(".//testcase")
    properties = {item.get("name"): item.get("value") for item in first.iter("property")}
    assert float(properties["samples_per_second"]) == results[0].samples_per_second
    assert first.find("failure") is not None
    assert "3 failed" in (pytester.path / "s.md").read_text().splitlines()[0]


@pytest.mark.slow
def test_a_long_history_is_not_the_loaders_memory(run, pytester):
    source = """
        @pytest.mark.throughput(rounds=1)
        def test_it(throughput_meter):
            throughput_meter.run([[0] * 4] * 4, lambda batch: time.sleep(0.05))
    """

    def peak_memory():
        outcome = run(source, "--benchmark-compare", "--throughput-json=r.json")
        outcome.assert_outcomes(passed=1)
        return load_results(pytester.path / "r.json")[0].peak_memory, outcome

    folder = pytester.path / ".benchmarks" / get_machine_id()
    folder.mkdir(parents=True)
    saved = Path(__file__).parents[2] / "fixtures/baseline-v2.json"
    (folder / "0001_run.json").symlink_to(saved)
    with_one_run, _ = peak_memory()
    for number in range(2, 5001):
        (folder / f"{number:04}_run.json").symlink_to(saved)
    (folder / "5001_damaged.json").write_text("{")
    with_all, outcome = peak_memory()
    assert with_all - with_one_run < 30 * 10**6  # All of them take over 100 MB.
    outcome.stderr.fnmatch_lines(["Comparing against benchmarks from: *5000_run.json"])


@pytest.mark.slow
def test_moto_for_unit_tests_with_the_environment_restored(run, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "production")
    outcome = run(
        """
        import os

        def test_own_objects(s3_dataset):
            import boto3, s3fs
            boto3.client("s3").put_object(Bucket=s3_dataset.bucket, Key="mine", Body=b"1")
            files = s3fs.S3FileSystem()
            assert files.cat(f"{s3_dataset.bucket}/mine") == b"1"
            assert len(files.find(s3_dataset.uri)) == len(s3_dataset.keys) == len(s3_dataset)

        def test_restored():
            assert os.environ["AWS_PROFILE"] == "production"
            assert "AWS_ENDPOINT_URL" not in os.environ

        @pytest.mark.throughput(min_samples_per_second=1e9)
        def test_functional(s3_dataset, throughput_meter):
            assert throughput_meter.run([s3_dataset.keys], cache="warm").backend == "moto"
        """,
        "--s3-backend=moto",
    )
    outcome.assert_outcomes(passed=3)
    outcome.stdout.fnmatch_lines(["warning: not evaluated on moto: min_samples_per_second"])


@pytest.mark.slow
def test_a_real_store_by_its_flags(run, minio):
    source = """
        @pytest.mark.s3_dataset(samples=8, sample_size="2KB")
        @pytest.mark.throughput(requires="s3")
        def test_it(s3_dataset, throughput_meter):
            import boto3
            s3 = boto3.client("s3")
            read = lambda key: s3.get_object(Bucket=s3_dataset.bucket, Key=key)["Body"].read()
            assert throughput_meter.run([read(key)] for key in s3_dataset.keys).backend == "s3"
    """
    outcome = run(source, f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={minio.url}")
    outcome.assert_outcomes(passed=1)
    outcome.stdout.fnmatch_lines(["uploading 16 KB in 8 objects to s3://*"])
    absent = run(None, "--s3-bucket=absent", f"--s3-endpoint-url={minio.url}")
    absent.assert_outcomes(errors=1)
    absent.stdout.fnmatch_lines(
        ["cannot use s3://absent/s3throughput/: the bucket does not exist*"]
    )
    run(None).assert_outcomes(skipped=1)


@pytest.mark.slow
def test_a_missing_part_skips_unless_it_was_insisted_on(run):
    outcome = run(
        '@pytest.mark.throughput\n@pytest.mark.s3_clients("mount")\ndef test_it(s3_dataset): ...'
    )
    outcome.assert_outcomes(skipped=1)
    outcome.stdout.fnmatch_lines(["1 skipped: the mount client needs --s3-mount*"])
    run(None, "--throughput-strict").assert_outcomes(errors=1)
    run(None, "--s3-clients=mount").assert_outcomes(errors=1)


@pytest.mark.slow
def test_under_xdist_only_moto_tests_run(run):
    outcome = run(
        """
        def test_unit(s3_dataset):
            assert len(s3_dataset) == 64

        @pytest.mark.throughput
        def test_measured(throughput_meter): ...
        """,
        "-n2",
    )
    outcome.assert_outcomes(passed=1, errors=1)
    outcome.stdout.fnmatch_lines(["measurements do not run under xdist*"])


@pytest.mark.slow
def test_ranks_start_though_the_arguments_have_a_double_dash(run):
    source = """
        @pytest.mark.s3_ranks(2)
        def test_it(throughput_meter):
            throughput_meter.run([[0] * 8] * 20)
    """
    run(source, "--", ".").assert_outcomes(passed=1)
