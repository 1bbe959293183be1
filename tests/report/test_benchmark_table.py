"""pytest-benchmark's own table leaves our entries out, unless it is asked for."""

import json

import pytest

pytestmark = pytest.mark.slow

BOTH = """
    @pytest.mark.benchmark(group="shared")
    @pytest.mark.throughput(rounds=2)
    def test_ours(throughput_meter):
        throughput_meter.run(lambda: (time.sleep(0.005) or [0] * 10 for _ in range(8)))

    @pytest.mark.benchmark(group="shared")
    def test_theirs(benchmark):
        benchmark.pedantic(time.sleep, (0.001,), rounds=2)
"""


def tabled(outcome):
    return {
        line.split()[0]
        for line in outcome.outlines
        if line.startswith(("test_ours", "test_theirs"))
    }


def test_only_other_benchmarks_are_shown_and_all_are_saved(run, pytester):
    outcome = run(BOTH, "--benchmark-autosave", "--benchmark-json=b.json")
    outcome.assert_outcomes(passed=2)
    assert tabled(outcome) == {"test_theirs"}
    for file in (pytester.path / "b.json", *pytester.path.glob(".benchmarks/*/*.json")):
        assert len(json.loads(file.read_text())["benchmarks"]) == 2
    compare = "-k", "test_ours", "--benchmark-compare"
    assert tabled(run(None, *compare)) == {"test_ours"}  # there is no verdict to take its place
    gate = *compare, "--throughput-max-regression=99%"
    compared = run(None, *gate)
    compared.stdout.fnmatch_lines(["PASSED  the loader is * than 0001_*"])
    compared.stdout.no_fnmatch_line("*Name (time in*")
    gated = run(None, *gate, "--benchmark-compare-fail=min:99%")
    assert tabled(gated) == {"test_ours"}


def test_asking_for_the_table_shows_ours(run):
    assert tabled(run(BOTH, "--benchmark-sort=min")) == {"test_ours", "test_theirs"}


def test_their_median_is_our_rate(run, pytester):
    source = """
        delays = iter([0.005, 0.04, 0.02])

        def loader():
            delay = next(delays)
            return (time.sleep(delay) or [0] * 10 for _ in range(12))

        @pytest.mark.throughput(rounds=3)
        def test_ours(throughput_meter):
            throughput_meter.run(loader)
    """
    lines = run(source, "--benchmark-columns=median", "--benchmark-time-unit=us").outlines
    (theirs,) = [line.split()[1] for line in lines if line.startswith("test_ours")]
    (ours,) = [line.split()[1] for line in lines if line.startswith("test_it.py::test_ours")]
    rate = 1e6 / float(theirs.replace(",", ""))
    assert rate == pytest.approx(float(ours.removeprefix(">=")), rel=0.001)


def test_a_histogram_has_ours(run, pytester):
    pytest.importorskip("pygal")
    run(BOTH, "-k", "test_ours", "--benchmark-histogram=h").assert_outcomes(passed=1)
    assert "test_ours" in (pytester.path / "h-shared.svg").read_text()
