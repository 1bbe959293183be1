"""--throughput-against, with real git and real pytest processes. A made-up clock sets the speed."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pytest_s3throughput import load_results

from ..support.repositories import commit, contents, git, untouched, write
from ..support.rig import image_bytes, write_files
from ..support.waiting import wait_until
from ..support.wheels import offline, unpack, wheel

pytestmark = pytest.mark.slow

PYTEST = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-pno:hypothesispytest"]
PYTEST += ["-pno:anyio", "-pno:huggingface_hub", "-pno:xdist"]
CONFTEST = """
    import pytest
    import team

    @pytest.fixture
    def meter(throughput_meter):
        throughput_meter._session.context.monitor.clock = lambda: team.NOW[0]
        return throughput_meter
"""
LIBRARY = """
    NOW, COST, START, BROKEN = [0.0], {cost}, {start}, {broken}

    def batches(cost=COST, start=0):
        NOW[0] += start
        for _ in range(200):
            NOW[0] += cost
            yield [0] * 10
"""
HEAD = """
    import os, time, pytest, team
    from team import batches
    pytestmark = pytest.mark.throughput
"""
ONE_TEST = (
    HEAD
    + """
    def test_it(meter):
        meter.run(batches)
"""
)
BOTH = (
    HEAD
    + """
    def test_slower(meter):
        assert meter.run(batches).comparison.verdict == "regressed"

    def test_same(meter):
        meter.run(lambda: batches(0.01))

    def test_faster(meter):
        meter.run(lambda: batches(0.0001 / team.COST))

    @pytest.mark.throughput(max_regression=0.4)
    def test_tolerated(meter):
        meter.run(batches)

    def test_slower_start(meter):
        meter.run(lambda: batches(0.01, team.START), prefetch=0)

    @pytest.mark.throughput(max_regression=0.6, max_startup_regression=0.5)
    def test_gated_start(meter):
        meter.run(lambda: batches(0.01, team.START), prefetch=0)

    def test_watched(meter):
        assert sum(1 for _ in meter.watch(batches())) == 200

    def test_nested(meter):
        for number, _ in enumerate(meter.watch(batches(0.01), name="train")):
            if number == 100:
                list(meter.watch(batches(), name="val"))

    def test_generator_and_function(meter):
        meter.run(batches(0.01))
        meter.run(batches)

    def test_better_packed(meter):
        rows = round(0.1 / team.COST)
        batch = {"input_ids": [[1] * (70 // rows)] * rows}
        meter.run(lambda: (batch for _ in batches(0.01)), tokens="input_ids", count=rows)

    def test_broken_in_base(meter):
        assert not team.BROKEN, "an old bug"
        meter.run(batches)

    def test_base_crashes(meter):
        if team.BROKEN:
            os._exit(3)
        meter.run(batches)

    @pytest.mark.throughput(rounds=2, min_samples_per_second=1e6)
    def test_after_a_crash(meter):
        meter.run(lambda: batches(0.01))
"""
)
CHANGED = """
    def test_changed(meter):
        meter.run(batches, batches={})
"""
ADDED = """
    def test_added(meter):
        meter.run(batches)
"""


def library(cost=0.01, start=0.1, broken=False):
    return LIBRARY.format(cost=cost, start=start, broken=broken)


class Project:
    """In a sub-folder of its repository, with a src layout that is on PYTHONPATH."""

    def __init__(self, folder):
        self.root, self.out, self.temporary = (folder / name for name in ("repo", "out", "t"))
        self.folder = self.root / "services/loader"
        self.temporary.mkdir()
        (self.folder / ".benchmarks").mkdir(parents=True)  # pytest-benchmark always makes it
        self.write({"conftest.py": CONFTEST, "src/team.py": library(), "test_it.py": ONE_TEST})
        paths = [str(self.folder / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(self.temporary),
        }

    def write(self, files):
        write(self.folder, files)

    def commit(self, files=None):
        self.write(files or {})
        return commit(self.root, {})

    def start(self, *command, cwd=None):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=cwd or self.folder, env=self.variables, **output)

    def run(self, *flags, against="main", command=PYTEST, cwd=None):
        flags = f"--throughput-against={against}", f"--throughput-json={self.out}/r.json", *flags
        process = self.start(*command, *flags, cwd=cwd)
        self.said = process.communicate(timeout=200)[0]
        print(self.said)
        return process.returncode

    @property
    def results(self):
        return {r.test.partition("::")[2]: r for r in load_results(self.out / "r.json")}

    def verdicts(self):
        return {name: r.comparison.verdict for name, r in self.results.items() if r.comparison}


@pytest.fixture
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("p"))  # short, since sockets lie in its TMPDIR


def test_every_kind_of_test_and_every_report(project):
    base = project.commit(
        {"src/team.py": library(broken=True), "test_it.py": BOTH + CHANGED.format(50)}
    )
    git(project.root, "checkout", "-qb", "feature")
    project.commit({"test_it.py": BOTH + CHANGED.format(150) + ADDED, "test_new.py": ONE_TEST})
    git(project.root, "checkout", "-q", "main")
    project.commit({"src/team.py": library(cost=1)})  # main has moved on
    git(project.root, "checkout", "-q", "feature")
    project.write({"src/team.py": library(cost=0.0134, start=1)})
    git(project.root, "add", "-N", ".")
    out = project.out
    reports = f"--junitxml={out}/j.xml", f"--throughput-markdown={out}/r.md"
    with untouched(project.root):
        assert (
            project.run(
                "test_it.py", "test_new.py::test_it", *reports, f"--throughput-html={out}/r.html"
            )
            == 1
        )
    assert contents(project.temporary) == {}
    assert project.verdicts() == {
        "test_slower": "regressed",
        "test_same": "unchanged",
        "test_faster": "improved",
        "test_tolerated": "unchanged",
        "test_slower_start": "regressed",
        "test_gated_start": "regressed",
        "test_watched": "regressed",
        "test_nested #train": "regressed",  # validation is in its epoch
        "test_nested #val": "regressed",
        "test_generator_and_function": "unchanged",
        "test_generator_and_function #2": "regressed",
        "test_better_packed": "unchanged",
        "test_broken_in_base": "incomparable",
        "test_base_crashes": "incomparable",
        "test_after_a_crash": "unchanged",
        "test_changed": "regressed",
        "test_added": "regressed",
        "test_it": "regressed",
    }
    results, label = project.results, f"main ({base[:7]})"
    passed = {name for name, result in results.items() if result.outcome == "passed"}
    names = "same faster tolerated better_packed"
    assert passed == {f"test_{name}" for name in names.split()}
    slower = results["test_slower"]
    assert slower.comparison.ratio == pytest.approx(1 / 1.34)
    assert slower.samples_per_second == pytest.approx(1000 / 1.34) and len(slower.rounds) == 1
    assert "slices" in slower.comparison.message + results["test_watched"].comparison.message
    assert results["test_changed"].comparison.ratio == pytest.approx(1 / 1.34)
    assert "the test has changed" in " ".join(results["test_changed"].warnings)
    assert "an old bug" in results["test_broken_in_base"].comparison.message
    assert "status 3" in results["test_base_crashes"].comparison.message
    assert len(results["test_after_a_crash"].rounds) == 2
    headline = f"the loader is 25% slower than {label}"
    assert f"FAILED  {headline}: 1,000 -> 746 samples/s" in project.said
    assert headline in (out / "j.xml").read_text() and "slices" not in project.said
    for name in ("r.md", "r.html"):
        assert f"regressed against {label}" in (out / name).read_text().replace("**", "")


def test_work_before_the_loop_is_compared_but_for_one_off_costs(project):
    source = """
        import functools, team

        def construct():
            team.NOW[0] += team.START

        @functools.cache
        def imports():
            construct()

        def loader():
            return team.batches(0.01)

        def fetch(seconds):
            team.NOW[0] += seconds
            return [0] * 10

        def test_run(meter):
            meter.run(loader)
            construct()
            meter.run(loader)
            meter.run(loader)

        def test_watch(meter):
            construct()
            list(meter.watch(loader))

        def test_one_off(meter):
            imports()
            meter.run(loader)

        def test_head_start(meter):
            team.NOW[0] += 2
            meter.run(map(fetch, [0] * 100 + [team.START] * 100))

        def test_done_early(meter):
            team.NOW[0] += 2
            meter.run(map(fetch, [1e-6] * 200))

        def test_moved_out_of_the_loop(meter):
            construct()
            meter.run(lambda: team.batches(0.01, 5.1 - team.START), prefetch=0)
    """
    project.commit({"test_it.py": source})
    project.write({"src/team.py": library(start=5)})
    assert project.run() == 1
    assert project.verdicts() == {
        "test_run": "unchanged",
        "test_run #2": "regressed",
        "test_run #3": "unchanged",
        "test_watch": "regressed",
        "test_one_off": "unchanged",
        "test_head_start": "regressed",
        "test_done_early": "incomparable",
        "test_moved_out_of_the_loop": "improved",
    }
    assert re.search("the test is slower than .* to reach its loop: 100 ms -> 5 s", project.said)
    assert "only in the test's first call" in " ".join(project.results["test_one_off"].warnings)


OLD_TESTS = {
    "tests/test_kept.py": """
        import pytest
        from helpers import helped
        from team import batches

        def loader():
            return batches(0.01)

        def test_old_name(meter):
            meter.run(lambda: batches(0.01), prefetch=0, batches=180)

        def test_grows(meter):
            meter.run(lambda: batches(0.01), name="train")

        def test_measurement_renamed(meter):
            meter.run(batches, name="old")

        def test_measurement_replaced(meter):
            meter.run(lambda: batches(0.01), name="old")

        @pytest.mark.parametrize("size", [100])
        def test_sizes(meter, size):
            meter.run(batches, batches=size)
    """,
    "tests/test_old_place.py": """
        from team import batches
        COST = 0.01

        def test_moved(meter):
            for _ in meter.watch(batches(COST)):
                pass
    """,
    "tests/test_rewritten.py": """
        import team

        def test_before(meter):
            source = team.batches
            result = meter.run(source)
            assert result.samples > 0 and result.complete and result.seconds
    """,
    "tests/helpers.py": "from team import batches\nhelped = lambda: batches(0.01)",
    "src/brittle.py": "import old_dependency",
}
NEW_FEATURES = """
    def batches(cost=COST, start=0, size=10, batches=batches):
        return batches(cost, start)

    shiny = batches.halved = batches
"""
TODAYS_TESTS = {
    "tests/test_kept.py": """
        import pytest
        from helpers import added, helped
        from team import batches, shiny
        SIZES = [100, 150]

        def loader():
            return batches(0.05)

        def test_new_name(meter):
            meter.run(lambda: batches(0.05), prefetch=0, batches=180)

        def test_grows(meter):
            meter.run(lambda: batches(0.01), name="train")
            meter.run(batches, name="val")
            meter.run(shiny, name="shiny")

        def test_measurement_renamed(meter):
            meter.run(batches, name="new")

        def test_measurement_replaced(meter):
            meter.run(lambda: batches(0.05), name="new")

        @pytest.mark.parametrize("size", SIZES)
        def test_sizes(meter, size):
            meter.run(batches, batches=size)

        def test_loader_in_the_file(meter):
            meter.run(loader)

        def test_loader_in_a_helper(meter):
            meter.run(helped)

        def test_new_helper_and_fixture(meter, cost):
            meter.run(added(cost))

        def test_new_name_in_a_module(meter):
            meter.run(shiny)

        def test_new_module(meter):
            import video
            meter.run(video.batches)

        def test_new_keyword(meter):
            meter.run(batches(size=4))

        def test_new_attribute(meter):
            meter.run(batches.halved)

        def test_broken_base(meter):
            import brittle
            meter.run(batches)
    """,
    "tests/test_old_place.py": None,
    "tests/loaders/test_new_place.py": OLD_TESTS["tests/test_old_place.py"].replace("01", "05"),
    "tests/test_rewritten.py": """
        import team

        def test_after(meter):
            list(meter.watch(team.batches(0.05), name="slow"))
    """,
    "tests/helpers.py": """
        from team import batches
        helped = lambda: batches(0.05)
        added = lambda cost: lambda: batches(cost)
    """,
    "conftest.py": CONFTEST + "\n    @pytest.fixture\n    def cost(): return 0.01",
    "src/brittle.py": "",
    "src/video.py": "from team import batches",
    "src/team.py": library(0.05) + NEW_FEATURES,
}


def test_what_the_base_lacks_is_still_compared_with_the_bases_code(project):
    project.commit(OLD_TESTS)
    project.write(TODAYS_TESTS)
    paths = "tests/test_kept.py", "tests/loaders", "tests/test_rewritten.py"
    with untouched(project.root):
        assert project.run(*paths, "--throughput-allow=regressed,incomparable") == 0
    assert contents(project.temporary) == {}
    assert project.verdicts() == {
        "test_new_name": "regressed",
        "test_moved": "regressed",
        "test_grows #train": "unchanged",
        "test_grows #val": "regressed",
        "test_grows #shiny": "new",
        "test_measurement_renamed #new": "regressed",
        "test_measurement_replaced #new": "incomparable",
        "test_sizes[100]": "regressed",
        "test_sizes[150]": "regressed",
        "test_loader_in_the_file": "regressed",
        "test_loader_in_a_helper": "regressed",
        "test_new_helper_and_fixture": "unchanged",
        "test_new_name_in_a_module": "new",
        "test_new_module": "new",
        "test_new_keyword": "new",
        "test_new_attribute": "new",
        "test_broken_base": "incomparable",
        "test_after #slow": "incomparable",
    }
    assert "tests/test_kept.py::test_old_name, which seems to be an earlier name" in project.said
    assert "replaced the base's test_before" in project.said
    assert "cannot import name 'shiny'" in project.said


def test_a_base_from_before_the_tests_and_their_configuration(project):
    project.commit({"conftest.py": None, "test_it.py": None, "lib/old.py": "from team import *"})
    option = "\n    def pytest_addoption(parser): parser.addoption('--flavour')"
    project.commit(
        {
            "pytest.ini": "[pytest]\npythonpath = lib\naddopts = --strict-markers",
            "conftest.py": CONFTEST + option,
            "tests/__init__.py": "",
            "tests/support.py": "from old import batches",
            "tests/test_it.py": ONE_TEST.replace("from team", "from .support"),
            "src/team.py": library(0.02),
        }
    )
    assert project.run("--flavour=plain", against="HEAD~1") == 1
    assert project.results["test_it"].comparison.ratio == pytest.approx(0.5)


SECRET = "0123456789abcdefghijklmnopqrstuvwxyzABCD"
AWKWARD = (
    HEAD
    + """
    import logging, sys, queue_of_ours
    SHARED = [0.01]

    def test_asserts_after_a_loop(meter):
        list(meter.watch(batches()))
        assert meter.result.comparison.verdict != "improved"

    def test_asserts_between_runs(meter):
        assert meter.run(lambda: batches(0.01)).comparison.verdict == "unchanged"
        meter.run(batches)

    def test_variable_set_on_import(meter):
        logging.warning("at %s", team.COST)
        meter.run(lambda: batches(float(os.environ["COST"])))

    @pytest.mark.parametrize("how", ["run", "watch"])
    def test_undoes_after_measuring(meter, how):
        cost, SHARED[0] = SHARED[0], 0.005
        meter.run(lambda: batches(cost)) if how == "run" else list(meter.watch(batches(cost)))
        SHARED[0] = cost

    def test_after_those(meter):
        meter.run(lambda: batches(SHARED[0]))

    @pytest.mark.parametrize("path", [__file__], ids=lambda path: path)
    def test_path(meter, path):
        meter.run(batches)

    @(pytest.mark.unselected if team.BROKEN else pytest.mark.throughput)
    def test_newly_selected(meter):
        meter.run(batches)

    @pytest.mark.gpu_trainer(model=lambda batch: None)
    def test_model_that_cannot_be_pickled(meter):
        meter.run(batches)

    def test_compare(meter):
        meter.compare(batches, batches)

    def test_secret(meter):
        if team.BROKEN:
            raise OSError("x" * 360 + " " + os.environ["AWS_SECRET_ACCESS_KEY"])
        meter.run(batches)

    def test_exits(meter):
        if team.BROKEN:
            pytest.exit("no licence")
        meter.run(batches)

    def test_traced(meter, request):
        if not team.BROKEN:
            sys.setprofile(lambda *_: None)
            request.addfinalizer(lambda: sys.setprofile(None))
        meter.run(lambda: batches(0.01))
"""
)


def test_the_base_starts_and_runs_as_the_candidate_does(project):
    """From outside the repository, and by the script, which has no folder on `sys.path`."""
    sets = "    import os; os.environ.setdefault('COST', str(COST))"
    outside = project.root.parent
    write(outside, {"queue_of_ours.py": "raise ImportError('from the current folder')"})
    project.commit(
        {
            "pytest.ini": "[pytest]\nmarkers = unselected",
            "src/queue_of_ours.py": "",
            "src/team.py": library(broken=True) + sets,
            "test_it.py": AWKWARD,
        }
    )
    project.write({"src/team.py": library(0.0134) + sets})
    project.variables["AWS_SECRET_ACCESS_KEY"] = SECRET
    script = [Path(sys.executable).with_name("pytest"), *PYTEST[3:]]
    flags = "-m", "not unselected", "--strict-config", f"--log-file={outside}/log"
    assert project.run("repo/services/loader", *flags, command=script, cwd=outside) == 1
    assert project.verdicts() == {
        "test_asserts_after_a_loop": "regressed",
        "test_asserts_between_runs": "unchanged",
        "test_asserts_between_runs #2": "regressed",
        "test_variable_set_on_import": "regressed",
        "test_undoes_after_measuring[run]": "unchanged",
        "test_undoes_after_measuring[watch]": "unchanged",
        "test_after_those": "unchanged",
        f"test_path[{project.folder}/test_it.py]": "regressed",
        "test_newly_selected": "regressed",
        "test_model_that_cannot_be_pickled": "regressed",
        "test_compare #2": "unchanged",
        "test_secret": "incomparable",
        "test_exits": "incomparable",
        "test_traced": "unchanged",
    }
    assert SECRET[:10] not in project.said and "no licence" in project.said
    assert project.said.count("slowed only one side") == 1
    assert project.said.count("and not with main") == 1
    assert re.findall(r"at (\S+)", (outside / "log").read_text()) == ["0.0134"]


def test_a_comparison_that_did_not_happen_is_loud(project):
    project.commit({"test_plain.py": "def test_plain(): pass"})
    loud = "nothing was compared with main"
    assert project.run("test_plain.py", f"--throughput-markdown={project.out}/r.md") == 1
    assert f"NOT DONE: {loud}" in project.said and loud in (project.out / "r.md").read_text()
    assert project.run("--benchmark-skip", "-kplain", "--no-summary") == 1
    assert f"NOT DONE: {loud}" in project.said
    assert project.run("test_plain.py", "--throughput-allow=incomparable") == 0
    project.commit({"test_ended.py": "def test_ended(): raise KeyboardInterrupt"})
    assert project.run("test_ended.py") == 2
    assert f"{loud}, since the run was interrupted" in project.said
    assert project.run("-n1", "-knot ended", "--s3-backend=moto", command=PYTEST[:-1]) == 1
    assert "do not run under xdist" in project.said
    assert not list(project.temporary.glob("s3throughput-*"))


def test_both_sides_read_one_folder_through_one_simulator(project):
    source = """
        import os, pytest, team
        from urllib.request import urlopen

        @pytest.mark.s3_dataset(source="data", samples={})
        @pytest.mark.throughput
        def test_it(s3_dataset, throughput_meter):
            url = os.environ["AWS_ENDPOINT_URL"]
            with open(os.environ["SEEN"], "a") as seen:
                print(url, len(s3_dataset), file=seen)

            def loader():
                for key in s3_dataset.keys:
                    for _ in range(team.COST):
                        data = urlopen(f"{{url}}/{{s3_dataset.bucket}}/{{key}}").read()
                    yield [data]

            throughput_meter.run(loader)
    """
    write_files(project.folder, {f"data/{n}.jpg": image_bytes(n) for n in range(12)})
    project.commit(
        {".gitignore": "data", "test_it.py": source.format(6), "src/team.py": library(1)}
    )
    project.write({"test_it.py": source.format(12), "src/team.py": library(2)})
    project.variables["SEEN"] = str(seen := project.root.parent / "seen")
    assert project.run("--s3-latency=none") == 1
    assert "takes 2 S3 requests, up from 1" in project.results["test_it"].comparison.message
    first, second = seen.read_text().splitlines()
    assert first == second and first.endswith(" 12")


PLAIN = """
    import time
    from torch.utils.data import DataLoader

    def read(number):
        time.sleep(0.002)

    def augment(number):
        time.sleep({cost})

    class Numbers:
        def __len__(self):
            return 96

        def __getitem__(self, number):
            read(number), augment(number)
            return number

    def loader():
        return DataLoader(Numbers(), 4, shuffle={shuffle}, num_workers={workers})
"""


def test_a_regression_names_what_grew_and_what_is_new(project):
    source = """
        import pytest, plain

        def test_run(throughput_meter):
            throughput_meter.run(plain.loader())

        def test_watch(throughput_meter):
            list(throughput_meter.watch(plain.loader()))
    """
    before = PLAIN.format(cost=0.001, shuffle=True, workers=2)
    project.commit({"test_it.py": source, "src/plain.py": before})
    project.write({"src/plain.py": PLAIN.format(cost=0.015, shuffle=False, workers=1)})
    assert project.run() == 1 and len(project.results) == 2
    for result in project.results.values():
        first = result.comparison.changes[0]
        assert (first.function, first.file, first.call) == ("augment", "src/plain.py", "time.sleep")
        assert 0 < first.before < first.seconds_per_sample / 2 and result.comparison.stacks
        assert "workers 2 -> 1" in result.comparison.message
        assert [one.is_new for one in result.findings if one.code == "not-shuffled"] == [True]


def test_a_base_that_runs_the_working_trees_code_fails_the_test(project):
    source = (
        HEAD
        + f"""
    from importlib.machinery import SourceFileLoader

    def test_it(meter):
        SourceFileLoader("by_path", "{project.folder}/src/team.py").get_code("by_path")
        meter.run(batches)
    """
    )
    project.commit({"test_it.py": source})
    assert project.run() == 1
    assert re.search("ran the working tree's code: by_path.*src/team.py", project.said)


def test_a_base_that_cannot_start_is_loud_and_its_interpreter_can_be_named(project):
    project.commit({"conftest.py": "\n    import old_dependency" + CONFTEST})
    project.write({"conftest.py": CONFTEST})
    assert project.run() == 1
    assert re.search(
        "NOT MEASURED .* compared with main.*No module named 'old_dependency'", project.said
    )
    assert project.run(f"--throughput-base-python={sys.executable}") == 1
    assert "the base cannot run under" in project.said
    other = project.root.parent / "other"
    script = f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{other}" exec {sys.executable} "$@"\n'
    write(other, {"old_dependency.py": "", "python": script})
    (other / "python").chmod(0o755)
    assert project.run(f"--throughput-base-python={other}/python", "--throughput-strict") == 0
    assert project.verdicts() == {"test_it": "unchanged"}


def test_a_bump_of_a_pin_is_measured_or_else_incomparable(project):
    wheels = project.root.parent / "wheels"
    installed = project.root.parent / "installed"
    wheel(wheels, "codec", "1.0", {"codec.py": "COST = 0.01"})
    unpack(installed, wheel(wheels, "codec", "2.0", {"codec.py": "COST = 0.02"}))
    project.variables = offline(project.variables, wheels)
    project.variables["PYTHONPATH"] += f"{os.pathsep}{installed}"
    team = library(cost="__import__('codec').COST")
    project.commit({"src/team.py": team, "requirements.txt": "codec==1.0"})
    project.write({"requirements.txt": "codec==2.0"})
    data = f"--s3-data-dir={project.out}/data"
    with untouched(project.folder, installed):
        assert project.run(data) == 1
    assert re.search(
        "50% slower .*\n  cause   services/loader/requirements.txt:1 upgraded codec from 1.0 to 2",
        project.said,
    )

    project.write({"requirements.txt": "codec==3.0"})
    assert project.run(data) == 1
    assert re.search("NOT MEASURED .*codec==3.0, but codec 2.0 is installed", project.said)
    assert project.run(data, f"--throughput-base-python={sys.executable}") == 0


def test_a_revision_that_cannot_be_had_is_a_usage_error(project, monkeypatch):
    project.variables["GIT_CEILING_DIRECTORIES"] = str(project.root.parent)
    assert project.run() == pytest.ExitCode.USAGE_ERROR
    assert "not in the working tree of a git repository" in project.said
    project.commit()
    assert project.run(against="origin/main") == pytest.ExitCode.USAGE_ERROR
    assert "--throughput-against: git knows no commit 'origin/main'" in project.said


HANGS = (
    HEAD
    + """
    @pytest.fixture(scope="session")
    def held():
        yield
        if team.BROKEN:
            open(os.environ["SEEN"] + "-released", "w").close()

    @pytest.mark.parametrize("number", range(2))
    def test_it(meter, held, number):
        if team.BROKEN:
            open(os.environ["SEEN"], "w").close()
            time.sleep(100)
        meter.run(batches)
"""
)


HANGS_ON_IMPORT = """
    import os, time
    open(os.environ["SEEN"], "w").close()
    time.sleep(100)
"""


LONG = (
    HEAD
    + """
    def endless():
        while True:
            team.NOW[0] += team.COST
            yield [0] * 10

    def test_function(meter):
        meter.run(endless, count=10)

    def test_iterator(meter):
        assert meter.run(endless(), count=10).complete

    def test_watch(meter):
        assert sum(1 for _ in meter.watch(endless, count=10)) == 10**9

    def test_epochs(meter):
        meter.run(batches, epochs=2)

    def test_steps(meter):
        watched = meter.watch(endless(), count=10)
        while True:
            for _ in watched:
                pass
"""
)


@pytest.mark.parametrize("budget", ["0.1s", "1h"])
def test_a_long_epoch_gives_both_sides_figures_within_any_budget(project, budget):
    project.commit({"test_it.py": LONG})
    project.write({"src/team.py": library(cost=0.2)})
    assert project.run(f"--throughput-budget={budget}") == 1
    assert list(project.verdicts().values()) == ["regressed"] * 5
    for result in project.results.values():
        assert result.comparison.ratio == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize(
    ("early", "late", "verdict", "basis"),
    [
        (1, 1, "unchanged", "in a whole round and 2 short rounds"),
        (1.2, 1.2, "regressed", "in a whole round and 2 short rounds"),
        (2, 2, "regressed", "in 2 short rounds"),
        (1, 1.4, "regressed", "in 3 rounds"),
    ],
)
def test_a_loader_with_its_own_thread_needs_no_more_whole_rounds_than_others(
    project, early, late, verdict, basis
):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import team

        def batches():
            with ThreadPoolExecutor(1) as pool:
                for number in range(400):
                    team.NOW[0] += pool.submit(team.COSTS.__getitem__, number // 200).result()
                    yield [0] * 10

        def test_run(meter):
            meter.run(batches)

        def test_watch(meter):
            assert sum(1 for _ in meter.watch(batches())) == 400
    """
    costs = "NOW = [0.0]\nCOSTS = [0.05 * {}, 0.05 * {}]"
    project.commit({"test_it.py": source, "src/team.py": costs.format(1, 1)})
    project.write({"src/team.py": costs.format(early, late)})
    assert project.run() == (verdict == "regressed")
    assert list(project.verdicts().values()) == [verdict] * 2
    for result in project.results.values():
        assert basis in result.comparison.message
        assert result.comparison.ratio == pytest.approx(2 / (early + late), rel=0.02)


@pytest.mark.parametrize(("late_in_base", "code"), [(0.05, 1), (0.1, 0)], ids=["new", "as before"])
def test_a_budget_does_not_hide_an_epoch_that_slows_later_on(project, late_in_base, code):
    source = """
        import team

        def batches():
            for number in range(4000):
                team.NOW[0] += team.LATE if number > 2000 else 0.05
                yield [0] * 10

        def test_run(meter):
            meter.run(batches)

        def test_watch(meter):
            assert sum(1 for _ in meter.watch(batches())) == 4000
    """
    costs = "NOW = [0.0]\nLATE = {}"
    project.commit({"test_it.py": source, "src/team.py": costs.format(late_in_base)})
    project.write({"src/team.py": costs.format(0.1)})
    assert project.run("--throughput-budget=0.1s") == code
    assert len(project.results) == 2
    for result in project.results.values():
        assert result.comparison.ratio == pytest.approx((0.05 + late_in_base) / 0.15, rel=0.02)


@pytest.mark.parametrize(
    ("buffers", "cost", "verdicts"),
    [
        ((10, 1000), 0.01, ["unchanged", "incomparable"]),
        ((10, 1000), 0.013, ["regressed", "regressed"]),
        ((1000, 10), 0.01, ["unchanged", "unchanged"]),
        ((1000, 10), 0.013, ["regressed", "incomparable"]),
    ],
)
def test_another_shuffle_buffer_neither_hides_nor_feigns_a_loss(project, buffers, cost, verdicts):
    """WebDataset delivers at half its rate until the buffer is full."""
    source = """
        import team
        import webdataset as wds

        def read():
            for number in range(3000):
                team.NOW[0] += team.COST
                yield [number]

        def loader():
            yield from wds.shuffle(team.BUFFER, initial=10)(read())

        def test_whole(meter):
            meter.run(loader, count=1)

        def test_bounded(meter):
            meter.run(loader, count=1, batches=300)
    """
    team = "NOW = [0.0]\nCOST = {}\nBUFFER = {}"
    project.commit({"test_it.py": source, "src/team.py": team.format(0.01, buffers[0])})
    project.write({"src/team.py": team.format(cost, buffers[1])})
    assert project.run("--throughput-allow=regressed,incomparable") == 0
    comparisons = [project.results[name].comparison for name in ("test_whole", "test_bounded")]
    assert [comparison.verdict for comparison in comparisons] == verdicts
    for comparison in comparisons:
        if comparison.verdict == "incomparable":
            assert "from {:,} to {:,} samples".format(*buffers) in comparison.message
        else:
            assert comparison.ratio == pytest.approx(0.01 / cost, rel=0.03)


@pytest.mark.parametrize(("length", "is_cut"), [(60, False), (200, True)])
def test_a_first_round_that_is_past_its_middle_is_not_cut_short(project, length, is_cut):
    source = f"""
        import team

        class Batches:
            def __len__(self):
                return {length}

            def __iter__(self):
                for _ in range(len(self)):
                    team.NOW[0] += 0.05
                    yield [0] * 10

        def test_it(meter):
            print("taken", sum(1 for _ in meter.watch(Batches())))
    """
    project.commit({"test_it.py": source})
    assert project.run("-s") == 0
    first = int(re.findall(r"taken (\d+)", project.said)[0])
    assert (first < length) == is_cut


def test_no_loop_passes_without_a_whole_call_of_its_test(project):
    source = """
        import pytest, team

        def batches():
            return team.batches(0.05)

        @pytest.mark.parametrize("expected", [200, 201])
        def test_length(meter, expected):
            assert sum(1 for _ in meter.watch(batches())) == expected
            meter.run(team.batches, name="later")

        def test_epochs(meter):
            loader = meter.watch(batches)
            assert sum(1 for _ in range(2) for _ in loader) == 400

        def test_break(meter):
            for number, _ in enumerate(meter.watch(batches())):
                if number == 19:
                    break
    """
    project.commit({"test_it.py": source})
    assert project.run() == 1
    assert "1 failed, 3 passed" in project.said and "assert 200 == 201" in project.said
    results = project.results
    assert results["test_length[200]"].samples == 2000
    assert "the base lacks" not in " ".join(results["test_length[200] #later"].warnings)
    assert results["test_epochs"].samples == 4000
    assert (results["test_break"].samples, len(results["test_break"].rounds)) == (200, 1)


CACHING = (
    HEAD
    + """
    import pathlib, tempfile

    FOLDERS = pathlib.Path.home() / ".cache/team", pathlib.Path(tempfile.gettempdir(), "team")

    def test_it(meter):
        def cached():
            is_cold = not any(folder.exists() for folder in FOLDERS)
            for folder in FOLDERS:
                folder.mkdir(exist_ok=True)
            return batches(team.COST if is_cold else 0.001)

        meter.run(cached)
"""
)


def test_each_side_fills_a_cold_cache_of_its_own(project, tmp_path):
    (tmp_path / ".cache/team").mkdir(parents=True)  # An earlier run has filled these.
    (project.temporary / "team").mkdir()
    project.variables = {**project.variables, "HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
    project.commit({"test_it.py": CACHING})
    assert project.run() == 0
    project.write({"src/team.py": library(cost=0.03)})
    assert project.run() == 1
    assert project.results["test_it"].comparison.ratio == pytest.approx(1 / 3)


def hanging(project, on_import=False):
    broken = HANGS_ON_IMPORT if on_import else library(broken=True)
    project.commit({"test_it.py": HANGS, "src/team.py": broken})
    project.write({"src/team.py": library()})
    project.variables["SEEN"] = str(seen := project.root.parent / "seen")
    return seen


def test_the_budget_ends_a_comparison_and_the_rest_are_inconclusive(project):
    hanging(project)
    assert project.run("--throughput-budget=3s") == 1
    assert list(project.verdicts().values()) == ["inconclusive"] * 2
    for result in project.results.values():
        assert result.samples == 2000 and "--throughput-budget" in result.comparison.message


@pytest.mark.parametrize(
    "kind, on_import", [("SIGKILL", False), ("SIGTERM", False), ("SIGHUP", True)]
)
def test_nothing_remains_after_a_kill(project, kind, on_import):
    seen = hanging(project, on_import)
    with untouched(project.root):
        process = project.start(*PYTEST, "--throughput-against=main")
        wait_until(seen.exists, 60)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.Signals[kind])
        process.communicate()
        wait_until(lambda: not contents(project.temporary), 20)
    assert children
    wait_until(lambda: not any(map(is_alive, children)), 5)
    assert seen.with_name("seen-released").exists() == (kind == "SIGTERM")


@pytest.mark.parametrize("kind", ["SIGKILL", "SIGTERM"])
def test_the_verdict_outlives_a_kill_in_the_profile(project, kind):
    source = f"""
        import os, signal, team

        def test_it(meter):
            def loader():
                if os.path.exists("{project.out}/r.json") and not team.BROKEN:
                    os.kill(os.getpid(), signal.{kind})
                return team.batches()

            meter.run(loader)
    """
    project.commit({"test_it.py": source, "src/team.py": library(broken=True)})
    project.write({"src/team.py": library(0.02)})
    assert project.run(f"--throughput-markdown={project.out}/r.md") not in (0, 1)
    assert "test_it: regressed against main" in project.said
    assert "nothing was compared" not in project.said + (project.out / "r.md").read_text()
    (result,) = project.results.values()
    assert (result.comparison.verdict, result.outcome) == ("regressed", "failed")
    assert not result.hotspots


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_git_bisect_finds_the_guilty_commit(project):
    commits = [
        project.commit({"src/team.py": library(cost) + f"    # {number}"})
        for number, cost in enumerate([0.01, 0.01, 0.02, 0.02, 0.02])
    ]
    git(project.root, "bisect", "start", "HEAD", commits[0])
    script = 'cd services/loader && exec "$@"'
    command = "sh", "-c", script, "-", *PYTEST, f"--throughput-against={commits[0]}"
    process = project.start("git", "-C", project.root, "bisect", "run", *command)
    assert f"{commits[2]} is the first bad commit" in process.communicate(timeout=200)[0]


@pytest.mark.parametrize("launcher", ["s3_ranks", "torchrun"])
def test_ranks_have_a_base_of_as_many(project, launcher):
    source = ONE_TEST.replace("    def test_it", "    @pytest.mark.s3_ranks(2)\n    def test_it")
    project.commit({"test_it.py": source})
    project.write({"src/team.py": library(0.0134)})
    if launcher == "s3_ranks":
        assert project.run() == 1
    else:
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
        flags = "--throughput-against=main", f"--throughput-json={project.out}/r.json"
        print(
            project.start(sys.executable, *torchrun, *PYTEST[1:], *flags).communicate(timeout=200)[
                0
            ]
        )
    (result,) = project.results.values()
    assert result.comparison.verdict == "regressed" and len(result.ranks) == 2
    assert result.comparison.figures["samples_per_second"] == pytest.approx([2000, 2000 / 1.34])


BEHIND_A_STEP = """
    import team

    def batches():  # On the made-up clock, these are read while the step runs.
        ready = team.NOW[0]
        for _ in range(200):
            ready += team.COST
            team.NOW[0] = max(team.NOW[0], ready)
            yield [0] * 10

    class Loader:
        def __iter__(self):
            return batches()

    def step(batch):
        team.NOW[0] += 0.05

    def train(loader):
        steps = 0
        for batch in loader:
            step(batch)
            steps += 1
        assert steps == 200

    def test_run(meter):
        meter.run(batches, step)

    def test_generator(meter):
        meter.run(batches(), step)

    def test_watch(meter):
        train(meter.watch(Loader()))

    def test_two_generators(meter):
        train(meter.watch(batches(), name="train"))
        train(meter.watch(batches(), name="val"))
"""


@pytest.mark.parametrize(("cost", "budget"), [(0.01, "10min"), (0.025, "10min"), (0.025, "0.1s")])
def test_a_slower_loader_behind_a_step_passes_with_its_lost_headroom(project, cost, budget):
    project.commit({"test_it.py": BEHIND_A_STEP})
    project.write({"src/team.py": library(cost)})
    assert project.run(f"--throughput-budget={budget}") == 0
    assert len(project.results) == 5
    for result in project.results.values():
        about_step = [note for note in result.comparison.notes if "the step" in note]
        if cost == 0.01:
            assert not about_step
        else:
            assert "headroom fell from about 5.0 to 2.0" in about_step[0]
