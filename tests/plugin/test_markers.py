"""A marker counts however it reached the test, and so does a fixture."""

import json

import pytest

from pytest_s3throughput import load_results

HOOKS = """
    import pytest

    FLOOR = pytest.mark.throughput(min_samples_per_second=1e12)

    def mark(items, name):
        for item in items:
            if name in item.name:
                item.add_marker(FLOOR)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(items):
        mark(items, "modifyitems")

    def pytest_collection_finish(session):
        mark(session.items, "finish")

    def pytest_runtest_setup(item):
        mark([item], "setup")

    @pytest.fixture
    def floor(request):
        request.applymarker(FLOOR)

    @pytest.fixture
    def floor_afterwards(request):
        yield
        request.applymarker(FLOOR)
"""
MARKED = """
    from conftest import FLOOR

    BATCHES, LOW = [[0] * 8] * 20, pytest.mark.throughput(min_samples_per_second=1e-3)

    def test_modifyitems(throughput_meter): throughput_meter.run(BATCHES)
    def test_finish(throughput_meter): throughput_meter.run(BATCHES)
    def test_setup(throughput_meter): throughput_meter.run(BATCHES)
    def test_setup_with_no_meter(): ...

    @LOW
    def test_fixture(throughput_meter, floor): throughput_meter.run(BATCHES)

    def test_body(request, throughput_meter):
        throughput_meter.run(BATCHES)
        request.applymarker(FLOOR)

    @FLOOR
    def test_never_loosened(request, throughput_meter):
        request.applymarker(LOW)
        throughput_meter.run(BATCHES)

    @LOW
    @pytest.mark.parametrize("n", [pytest.param(0, marks=FLOOR)])
    def test_tight_parameter(throughput_meter, n): throughput_meter.run(BATCHES)

    @FLOOR
    @pytest.mark.parametrize("n", [pytest.param(0, marks=LOW)])
    def test_loose_parameter(throughput_meter, n): throughput_meter.run(BATCHES)

    @FLOOR
    class TestClass:
        def test_inherited(self, throughput_meter): throughput_meter.run(BATCHES)

        @LOW
        def test_own(self, throughput_meter): throughput_meter.run(BATCHES)

    def test_late_rounds(request, throughput_meter):
        throughput_meter.run(BATCHES)
        request.applymarker(pytest.mark.throughput(rounds=3))

    @pytest.mark.throughput
    @pytest.mark.s3_dataset(samples=2, sample_size="2KB")
    def test_late_dataset(request, s3_dataset):
        request.applymarker(pytest.mark.s3_dataset(samples=4))

    def test_late_matrix(request):
        request.applymarker(pytest.mark.s3_workers(1, 2))
        request.getfixturevalue("s3_dataset")

    def test_misspelt(request, throughput_meter):
        request.applymarker(pytest.mark.throughput(max_memory_regression=25))

    def test_teardown(floor_afterwards, throughput_meter): throughput_meter.run(BATCHES)
"""


@pytest.mark.slow
def test_markers_count_or_fail_with_the_cause(run, pytester):
    pytester.makeconftest(HOOKS)
    outcome = run(MARKED, "-rA", "--tb=no", "--s3-latency=none")
    outcome.assert_outcomes(passed=3, failed=13, errors=1)
    too_slow = "modifyitems finish setup fixture body never_loosened tight_parameter* inherited"
    outcome.stdout.fnmatch_lines_random(
        [
            *(f"FAILED *::test_{name} - *samples_per_second is *" for name in too_slow.split()),
            "FAILED *::test_setup_with_no_meter - *nothing was measured*",
            "FAILED *::test_late_rounds - *throughput(rounds=) was added after measuring had*",
            "FAILED *::test_late_dataset - *s3_dataset was added after s3_dataset was made*",
            "FAILED *::test_late_matrix - *several values for workers*",
            "FAILED *::test_misspelt - *write '25%'*",
            "ERROR *::test_teardown - *after the test was judged*",
        ]
    )


DYNAMIC = """
    import os

    @pytest.mark.parametrize(
        ("password", "url", "kind", "options"),
        [("hunter2", "https://me:hunter3@store/", "jpeg", {"n": 4, "x": "hunter4", "token": 5})],
    )
    def test_it(request, password, url, kind, options):
        meter, now = request.getfixturevalue("throughput_meter"), [0.0]
        request.getfixturevalue("benchmark").extra_info.update(note="hunter5", size=3)
        meter._session.context.monitor.clock = lambda: now[0]
        for batch in meter.watch([[0] * 10] * 8):
            now[0] += float(os.environ.get("COST", 1))
        limits = {"max_regression": 0.1, "max_startup_regression": "150%"}
        request.applymarker(pytest.mark.throughput(**limits))
"""


@pytest.mark.slow
def test_a_meter_that_is_asked_for_late_is_saved_without_secrets_and_gated(
    run, pytester, monkeypatch
):
    run(DYNAMIC, "--benchmark-autosave").assert_outcomes(passed=1)
    (path,) = pytester.path.glob(".benchmarks/*/*.json")
    (entry,) = json.loads(path.read_text())["benchmarks"]
    assert "hunter" not in path.read_text() and len(load_results(path)[0].rounds) == 10
    assert entry["name"] == f"test_it[{entry['param']}]" == "test_it[password0-url0-jpeg-options0]"
    assert (entry["params"]["kind"], entry["params"]["options"]["n"]) == ("jpeg", 4)
    assert (entry["extra_info"]["size"], entry["stats"]["median"]) == (3, 0.1)
    monkeypatch.setenv("COST", "1.3")
    slower = run(None, "--benchmark-compare", "--throughput-json=r.json", "-v")
    slower.assert_outcomes(failed=1)
    slower.stdout.fnmatch_lines(
        [
            "FAILED  the loader is 23% slower than 0001*: 10 -> 7.69 samples/s *",
            "  method  regressed against 0001*in 3 rounds*",
        ]
    )
    assert "hunter" not in (pytester.path / "r.json").read_text()
