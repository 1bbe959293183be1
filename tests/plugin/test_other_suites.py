"""A suite that uses none of our fixtures runs as it did before the plugin was installed."""

import pytest

OWN_OPTION = """
    def pytest_addoption(parser):
        parser.addoption("--s3-bucket")
"""
OWN_NAMES = """
    import pytest

    def pytest_addoption(parser):
        parser.addoption("--s3_bucket")
        parser.addini("s3_latency", "how long the suite's own mock waits")

    @pytest.fixture
    def s3_dataset():
        return "theirs"
"""
THEIR_TESTS = """
    import sys

    @pytest.mark.throughput(100)
    def test_positional(): ...

    @pytest.mark.throughput(min_rps=5, timeout="soon")
    def test_keywords(): ...

    @pytest.mark.s3_dataset("cats")
    @pytest.mark.s3_workers("many")
    def test_fixture(s3_dataset, pytestconfig):
        assert s3_dataset == "theirs"
        assert pytestconfig.getoption("s3_bucket") == "Not A Bucket"
        assert pytestconfig.getini("s3_latency") == "long"
        assert "pytest_s3throughput.plugin.runner" not in sys.modules
"""


@pytest.mark.parametrize("options", [[], ["-pno:benchmark", "-m", "throughput or s3_dataset"]])
def test_its_own_markers_fixtures_and_settings_stay_its_own(run, pytester, options):
    pytester.makeconftest(OWN_NAMES)
    pytester.makeini("[pytest]\ns3_latency = long")
    outcome = run(THEIR_TESTS, "-q", "--s3_bucket=Not A Bucket", *options)
    outcome.assert_outcomes(passed=3)
    assert len(outcome.outlines) == 2 and not outcome.errlines


@pytest.mark.parametrize("place", ["conftest", "earlier_plugin"])
@pytest.mark.slow
def test_a_clash_of_options_names_the_way_out(run, pytester, place):
    pytester.makepyfile(**{place: OWN_OPTION})
    options = [] if place == "conftest" else ["-p", place]
    outcome = run("def test_it(): ...", *options)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines(["*--s3-bucket is an option of*`-p no:s3throughput`*"])
    run(None, *options, "-p", "no:s3throughput", "--s3-bucket=x").assert_outcomes(passed=1)


@pytest.mark.slow
def test_only_the_meter_needs_pytest_benchmark(run, pytester):
    source = "def test_plain(): ...\ndef test_measured(throughput_meter): ..."
    outcome = run(source, "-pno:benchmark")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines(["*drop `-p no:benchmark`*"])
    run(None, "-pno:benchmark", "-kplain", "--throughput-json=r.json").assert_outcomes(passed=1)
    assert (pytester.path / "r.json").exists()


def test_the_users_asserts_are_rewritten_and_the_plugins_modules_are_not(run):
    source = """
        import sys

        def test_it(throughput_meter):
            assert "@pytest_ar" in globals()
            assert "@pytest_ar" not in vars(sys.modules["pytest_s3throughput.meter.session"])
    """
    run(source).assert_outcomes(passed=1)
