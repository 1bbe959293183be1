"""The verdict's sentences, from made-up results and a real git diff."""

import re
from dataclasses import replace

import pytest

from pytest_s3throughput.against import checkout, diff
from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.report import github, markdown, terminal
from pytest_s3throughput.report.verdict import verdict_of
from pytest_s3throughput.results.result import Difference, Line, Result
from pytest_s3throughput.results.runs import Run

from ..support.profiles import change
from ..support.repositories import commit, write
from ..support.results import result

CONFIG = "model:\n  layers: 4\ndata:\n  num_workers: 4\n  procs: 6\n"
DATA = """\
def load(sample):
    sample = decode(sample)
    return sample

loader = DataLoader(
    dataset,
    persistent_workers=True,
    prefetch_factor=8,
    batch_sampler=Buckets(dataset),
)
"""
NOISE = "".join(f"name{number} = {number}\n" for number in range(9))
FILES = {"train.yaml": CONFIG, "data.py": DATA, "requirements.txt": "pillow==10.0\nrich==1.0\n"}
SAME = [change("load", 10, 10.5, "data.py", 2)]


def side(rate, workers=4, arguments=None, **more):
    settings = {"workers": workers, "batch_size": 8, "arguments": arguments or {}}
    return result([rate] * 5, {"seconds": 1000 / rate}, settings=settings, **more)


def compared(before, after, **more):
    comparison = compare(before, after, {}, 5, Against.REVISION).comparison
    comparison = replace(comparison, **{"baseline": "main", "changes": SAME} | more)
    return replace(after, comparison=comparison, outcome="failed")


@pytest.fixture
def blamed(tmp_path):
    """Return a function that gives the verdict of a result, after these edits to a repository."""
    commit(tmp_path, FILES)

    def blamed(result, edits, is_small=False, packages=()):
        files = {} if is_small else {"model.py": NOISE}
        for name, (old, new) in edits.items():
            files[name] = FILES[name].replace(old, new)
        write(tmp_path, files)
        lines = diff.edited_lines(checkout.resolve("HEAD", tmp_path))
        comparison = diff.with_edits(result, result.comparison.with_packages(packages), lines)
        return verdict_of(Result.from_dict(replace(result, comparison=comparison).to_dict()))

    return blamed


def test_a_lowered_setting_is_named_with_its_line(blamed):
    slower = compared(side(112), side(56, workers=2))
    statement = blamed(slower, {"train.yaml": (": 4", ": 2")})
    assert re.fullmatch(
        r"FAILED  the loader is 50% slower than main: 112 -> 56 samples/s \(-5\d% to -\d\d%\)\n"
        r"  cause   train.yaml:4 lowered num_workers from 4 to 2\n"
        r"  fix     set num_workers back to 4",
        "\n".join(statement.lines()),
    )
    assert (statement.file, statement.line) == ("train.yaml", 4)


def test_a_setting_under_another_name_is_found_by_its_values(blamed):
    statement = blamed(compared(side(99, 6), side(33, 2)), {"train.yaml": ("6", "2")})
    assert statement.cause == "train.yaml:5 lowered num_workers from 6 to 2"


def test_a_setting_that_no_line_explains_blames_none(blamed):
    statement = blamed(compared(side(100), side(50, 2)), {})
    assert statement.cause.startswith("num_workers was lowered from 4 to 2; the evidence singles")
    assert statement.file is None


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("starting workers", "a line removed at data.py:7 turned persistent_workers off"),
        ("waiting for the slowest worker or rank", "a line removed at data.py:7 lowered prefetch"),
        ("unexplained", "one of these: a line removed at data.py:7 turned persistent_workers off;"),
    ],
)
def test_the_account_chooses_among_removed_arguments(blamed, entry, cause):
    old = {"persistent_workers": True, "prefetch_factor": 8}
    new = {"persistent_workers": False, "prefetch_factor": 2}
    before = side(100, arguments=old, account={"computing": 10})
    after = side(50, arguments=new, account={"computing": 10, entry: 10})
    slower = compared(before, after)
    assert slower.comparison.account == {"computing": [0.01, 0.01], entry: [0, 0.01]}
    removed = "    persistent_workers=True,\n    prefetch_factor=8,\n"
    statement = blamed(slower, {"data.py": (removed, "")})
    assert statement.cause.startswith(cause)
    assert (statement.file is None) == (entry == "unexplained")


def test_an_added_line_comes_before_a_setting_that_explains_less(blamed):
    lines = [Line(3, "numpy.std", "computing", 0.0131), Line(2, "decode", "computing", 0.01)]
    changes = [change("load", 10, 23.1, "data.py", 3, lines=lines)]
    slower = compared(side(112), side(45, workers=5), changes=changes)
    statement = blamed(slower, {"data.py": ("    return", "    numpy.std(sample)\n    return")})
    assert statement.cause == (
        "data.py:3, added by this change: 13.1 ms a sample, computing in numpy.std"
    )
    assert statement.remarks == (("changed", "num_workers was raised from 4 to 5"),)


def test_an_added_line_comes_before_the_collection_of_its_garbage(blamed):
    changes = [
        change("garbage collection", 0, 6, "<python>", 0, is_own=False),
        change("load", 10, 14, "data.py", 3, lines=[Line(3, "json.loads", "computing", 0.004)]),
    ]
    before = side(100, account={"computing": 10})
    after = side(50, account={"computing": 14, "garbage collection": 6})
    slower = compared(before, after, changes=changes)
    statement = blamed(slower, {"data.py": ("    return", "    json.loads(NOTES)\n    return")})
    assert statement.cause == (
        "data.py:3, added by this change: 4 ms a sample, computing in json.loads; "
        "garbage collection takes 6 ms a sample, up from 0 ms"
    )


def test_of_several_upgrades_the_one_at_work_is_blamed(blamed):
    changes = [change("load", 10, 20, "data.py", 2, call="PIL.Image.open")]
    packages = [Difference("pillow", "10.0", "11.0"), Difference("rich", "1.0", "2.0")]
    pins = {"requirements.txt": ("10.0\nrich==1.0", "11.0\nrich==2.0")}
    statement = blamed(compared(side(100), side(50), changes=changes), pins, packages=packages)
    assert statement.cause.startswith("requirements.txt:1 upgraded pillow from 10.0 to 11.0; ")
    assert statement.fix == "go back to pillow 10.0"
    assert statement.remarks == (("changed", "requirements.txt:2 upgraded rich from 1.0 to 2.0"),)


@pytest.mark.parametrize(
    ("is_own", "fix"), [(True, "remove that wait"), (False, "look at the code that this library")]
)
def test_only_a_wait_of_the_users_own_is_to_be_removed(blamed, is_own, fix):
    changes = [change("get", 10, 20, "queue.py", 171, kind="waiting", is_own=is_own)]
    statement = blamed(compared(side(100), side(50), changes=changes), {})
    assert statement.cause.startswith("queue.py:171: 10 ms more")
    assert statement.fix.startswith(fix)


def test_padding_that_grew_is_a_cause(blamed):
    before = side(100, arguments={"batch_sampler": "Buckets"})
    slower = compared(before, side(50, arguments={"batch_sampler": "BatchSampler"}))
    figures = slower.comparison.figures | {"padding": [0.1, 0.5]}
    slower = replace(slower, comparison=replace(slower.comparison, figures=figures))
    statement = blamed(slower, {"data.py": ("batch_sampler=Buckets(dataset)", "batch_size=8")})
    assert statement.cause == (
        "data.py:9 changed batch_sampler from Buckets to BatchSampler; "
        "padding grew from 10% to 50% of each batch"
    )


def test_the_collector_is_charged_to_no_unchanged_function_and_no_renamed_class(blamed):
    before = side(100, arguments={"dataset": "Photos"}, account={"computing": 10})
    after = side(
        50, arguments={"dataset": "Renamed"}, account={"computing": 10, "garbage collection": 10}
    )
    statement = blamed(compared(before, after, changes=[change("load", 10, 20)]), {})
    assert statement.cause.startswith("garbage collection takes 10 ms a sample, up from 0 ms")
    assert "singles out no line" in statement.cause and statement.file is None


def test_neither_a_smaller_shuffle_buffer_nor_noise_in_the_account_is_a_cause(blamed):
    before = side(100, arguments={"WebDataset shuffle buffer": 2000})
    after = side(50, arguments={"WebDataset shuffle buffer": 100})
    account = {"waiting for a core": [0.0001, 0.0002], "computing": [0.01, 0.01]}
    verdict = blamed(compared(before, after, account=account), {})
    assert "buffer" not in verdict.cause + verdict.fix and "core" not in verdict.cause


@pytest.mark.parametrize(
    ("complete", "span"), [(True, "whole epoch"), (False, "start-up included")]
)
def test_only_a_whole_epoch_is_called_one(complete, span):
    found = compared(side(100), side(50), decided_by="seconds")
    assert f"{span}: " in verdict_of(replace(found, complete=complete)).headline


def test_what_an_earlier_release_never_recorded_is_no_difference():
    saved = replace(side(100), settings={"workers": 4, "batch_size": 8})
    slower = compared(saved, side(50, arguments={"prefetch_factor": 2, "OMP_NUM_THREADS": 1}))
    assert slower.comparison.changed == [] and verdict_of(slower).remarks == ()


def test_the_rates_agree_with_the_percentage_when_the_rounds_drift():
    before = result([100, 200, 400, 110, 120])
    after = result([50, 100, 200, 80, 90])
    slower = compared(before, after)
    share, old, new = map(float, re.findall(r"[\d.]+", verdict_of(slower).headline)[:3])
    assert new / old == pytest.approx(1 - share / 100, abs=0.01)
    assert new / old == pytest.approx(slower.comparison.ratio, abs=0.01)


def test_the_method_is_told_only_on_request():
    slower = compared(side(100), side(50))
    plain = [terminal.explain_failure(slower), markdown.render(Run([slower]))]
    assert all(text.count("slower than") == 1 and "steady" not in text for text in plain)
    assert "in 5 rounds for the steady rate" in terminal.explain_failure(slower, verbose=True)


def test_an_annotation_escapes_the_users_text(tmp_path, monkeypatch):
    commit(tmp_path, {"lib/a,b.py": "pass"})
    changes = [change("load", 10, 20, "a,b.py", 1, call="f\n::stop-commands::x")]
    slower = replace(compared(side(100), side(50), changes=changes), test="t.py::it[1,a:b%0A]")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    assert not list(github.annotations_for([slower], tmp_path / "lib"))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    (command,) = github.annotations_for([slower, slower], tmp_path / "lib")
    assert command.isprintable() and command.startswith(
        "::error file=lib/a%2Cb.py,line=1,title=it[1%2Ca%3Ab%250A]::the loader is 50%25 slower"
    )


@pytest.mark.parametrize(
    ("rate", "words"),
    [(95, "is within the tolerance of 10%, though 5% slower"), (99.9, "is no slower")],
)
def test_a_tolerated_loss_is_told_unless_it_rounds_to_nothing(rate, words):
    assert words in verdict_of(compared(side(100), side(rate))).headline
