"""The gate against pytest-benchmark's saved runs. An injected clock sets the speed."""

import pytest

from pytest_s3throughput import load_results

pytestmark = pytest.mark.slow

CLOCKED = """
    import os

    @pytest.mark.throughput(max_regression=0.1)
    def test_pipeline(throughput_meter):
        now = [0.0]
        throughput_meter._session.context.monitor.clock = lambda: now[0]
        for batch in throughput_meter.watch([[0] * 10] * 8):
            now[0] += float(os.environ.get("COST", 1))
"""


def saved_runs(pytester):
    return sorted(pytester.path.glob(".benchmarks/*/*.json"))


def test_from_saving_to_a_regression(run, pytester, monkeypatch):
    run(CLOCKED, "--benchmark-autosave").assert_outcomes(passed=1)
    assert len(load_results(saved_runs(pytester)[0])[0].rounds) == 10
    same = run(None, "--benchmark-compare", "--benchmark-compare-fail=median:5%", "-v")
    assert same.ret == 0
    same.stdout.fnmatch_lines(
        [
            "PASSED  the loader is no slower than 0001_*: 10 -> 10 samples/s (*)",
            "  method  unchanged against 0001_*, +0.0% (*) in 3 rounds*",
        ]
    )

    monkeypatch.setenv("COST", "1.5")
    slower = run(
        None, "--benchmark-compare", "--benchmark-autosave", "--no-summary", "--junitxml=j.xml"
    )
    slower.assert_outcomes(failed=1)
    assert "the loader is 33% slower than 0001_" in (pytester.path / "j.xml").read_text()
    again = run(None, "--benchmark-compare")
    again.stdout.fnmatch_lines(
        ["FAILED  the loader is 33% slower than 0001_*: 10 -> 6.67 samples/s *"]
    )
    before_last_lines, _, last_lines = again.stdout.str().partition("short test summary")
    assert before_last_lines.count("slower than") == 1 and "configuration" not in last_lines
    assert "rounds for" not in before_last_lines
    theirs = run(None, "--benchmark-compare=0001", "--benchmark-compare-fail=median:5%")
    assert "Performance has regressed" in theirs.stderr.str()

    run(None, "--benchmark-compare=0002").assert_outcomes(failed=1)  # which is no baseline
    allowed = run(None, "--benchmark-compare", "-othroughput_allow=regressed")
    allowed.assert_outcomes(passed=1)
    allowed.stdout.fnmatch_lines(
        ["warning: the verdict regressed is allowed by --throughput-allow"]
    )

    run(None, "--benchmark-autosave").assert_outcomes(passed=1)  # accepting it is deliberate
    run(None, "--benchmark-compare").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "trouble", ["unasked", "missing", "damaged", "renamed", "incomparable", "inconclusive"]
)
def test_trouble_is_loud_and_fails_when_strict(run, pytester, monkeypatch, trouble):
    source = CLOCKED
    flags = ["--benchmark-compare"]
    if trouble == "unasked":
        flags = []
    elif trouble != "missing":
        run(CLOCKED, "--benchmark-autosave")
    if trouble == "damaged":
        saved_runs(pytester)[0].with_name("0002_cut.json").write_text('{"benchmarks": [')
    elif trouble == "renamed":
        source = CLOCKED.replace("test_pipeline", "test_pipelines")
    elif trouble == "incomparable":
        flags.append("--throughput-environment=other-runner")
    elif trouble == "inconclusive":
        monkeypatch.setenv("COST", "1.10")
    lenient = run(source, *flags, "-v")
    lenient.assert_outcomes(passed=1)
    expected = {
        "unasked": "PASSED  the loader was not compared: max_regression was not evaluated*",
        "missing": "PASSED  the loader was not compared: no baseline was found*",
        "damaged": "DAMAGED BASELINE: *0002_cut.json is damaged*",
        "renamed": "PASSED  the loader was not compared: *renamed from test_it.py::test_pipeline?",
        "incomparable": "PASSED  the loader could not be compared *environment * -> other-runner",
        "inconclusive": "  method  inconclusive against 0001*in 20 rounds*",
    }
    lenient.stdout.fnmatch_lines([expected[trouble]])
    run(None, *flags, "--throughput-strict").assert_outcomes(failed=1)


def test_a_baseline_of_another_workload_fails_until_a_new_one_is_saved(run):
    run(CLOCKED, "--benchmark-autosave")
    flags = ["--benchmark-compare", "--benchmark-autosave"]
    changed = run(CLOCKED.replace("* 8)", "* 8, batches=6)"), *flags)
    changed.assert_outcomes(failed=1)
    changed.stdout.fnmatch_lines(
        ["  fix     save a new baseline * use --throughput-allow=incomparable"]
    )
    run(None, *flags).assert_outcomes(passed=1)


def test_an_added_head_is_caught_in_one_round(run, monkeypatch):
    source = """
        import os, boto3

        @pytest.mark.s3_dataset(samples=12, sample_size="2KB")
        @pytest.mark.throughput
        def test_it(s3_dataset, throughput_meter):
            s3 = boto3.client("s3")

            def loader():
                for key in s3_dataset.keys:
                    if os.environ.get("HEAD"):
                        s3.head_object(Bucket=s3_dataset.bucket, Key=key)
                    yield [s3.get_object(Bucket=s3_dataset.bucket, Key=key)["Body"].read()]

            print("rounds:", len(throughput_meter.run(loader).rounds))
    """
    run(source, "--s3-latency=none", "--benchmark-autosave").assert_outcomes(passed=1)
    monkeypatch.setenv("HEAD", "1")
    outcome = run(
        None, "--s3-latency=none", "--benchmark-compare", "--throughput-max-regression=10%"
    )
    outcome.assert_outcomes(failed=1)
    outcome.stdout.fnmatch_lines(
        [
            "FAILED  each sample now takes 2 S3 requests, up from 1 in 0001_*: a HeadObject for *",
            "rounds: 1",
        ]
    )


def test_max_regression_applies_to_a_side_by_side_comparison(run):
    outcome = run(
        """
        @pytest.mark.parametrize("tolerance", [
            pytest.param(limit, marks=pytest.mark.throughput(max_regression=limit))
            for limit in (0.1, 0.6)
        ])
        def test_it(throughput_meter, tolerance):
            now = [0.0]
            throughput_meter._session.context.monitor.clock = lambda: now[0]

            def step(batch):
                now[0] += batch[0]

            throughput_meter.compare([[1]] * 8, [[2]] * 8, step)
        """
    )
    outcome.assert_outcomes(passed=1, failed=1)
    outcome.stdout.fnmatch_lines(
        ["FAILED  *the loader is 50% slower than the baseline: 1 -> 0.5 samples/s *"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--benchmark-compare=0099", "--benchmark-compare=0099 names no saved run*"),
        ("--benchmark-skip --throughput-strict", "nothing was measured: *--benchmark-skip*"),
        (
            "--benchmark-disable --benchmark-autosave --throughput-strict",
            "--benchmark-autosave does nothing under --benchmark-disable*",
        ),
    ],
)
def test_what_was_asked_for_and_not_done_fails(run, flags, message):
    outcome = run(CLOCKED, *flags.split(), "--s3-endpoint-url=http://127.0.0.1:1/hunter2?a=hunter3")
    assert outcome.ret == pytest.ExitCode.TESTS_FAILED and "hunter" not in outcome.stdout.str()
    outcome.stdout.fnmatch_lines([message])
