"""The export of profiles."""

import json

import pytest

from pytest_s3throughput.cli import main
from pytest_s3throughput.report import speedscope
from pytest_s3throughput.results import runs
from pytest_s3throughput.results.result import Stack

from ..support.profiles import HOSTILE_NAMES, hostile, profiled
from ..support.results import result


def test_a_profile_for_each_side_with_the_kind_as_the_leaf():
    content = json.loads(speedscope.render(runs.Run([result(), profiled()])))
    assert content["$schema"] == "https://www.speedscope.app/file-format-schema.json"
    now, before = content["profiles"]
    assert before["name"] == f"{now['name']}, baseline main"
    for side, augment in ((now, 23.9), (before, 2.1)):
        assert (side["type"], side["unit"], side["startValue"]) == ("sampled", "milliseconds", 0)
        assert side["weights"] == pytest.approx([1.9, augment, 15])
        assert side["endValue"] == sum(side["weights"]) and len(side["samples"]) == 3
        assert [content["shared"]["frames"][n] for n in side["samples"][1]] == [
            {"name": "__getitem__", "file": "data/s3.py"},
            {"name": "augment", "file": "data/aug.py"},
            {"name": "filter", "file": "PIL/Image.py"},
            {"name": "computing"},
        ]


def test_a_frame_has_its_line():
    stacks = [Stack(["load (data (old)/s3.py:21)"], "computing", 1)]
    content = json.loads(speedscope.render(runs.Run([result(stacks=stacks)])))
    assert content["shared"]["frames"][0] == {
        "name": "load",
        "file": "data (old)/s3.py",
        "line": 21,
    }


def test_names_stay_text():
    text = speedscope.render(runs.Run([hostile(name) for name in HOSTILE_NAMES]))
    assert "deadbeef" not in text and "AKIA" not in text
    assert {"name": "a|b", "file": "a|b"} in json.loads(text)["shared"]["frames"]


def test_the_command_writes_it_beside_its_input_or_says_why_not(tmp_path, capsys):
    output = tmp_path / "p.speedscope.json"
    command = ["report", str(tmp_path), "-o", str(output)]
    runs.write_text(tmp_path / "r.json", runs.dumps(runs.Run([result()])))
    assert main(command) == 1 and not output.exists()
    assert "--throughput-profile" in capsys.readouterr().err
    runs.write_text(tmp_path / "r.json", runs.dumps(runs.Run([profiled()])))
    assert main(command) == main(command) == 0 and not capsys.readouterr().err
    assert len(json.loads(output.read_text())["profiles"]) == 2


def test_the_flag_writes_it_or_says_why_not(run, pytester):
    flag = "--throughput-speedscope=p.json"
    output = pytester.path / "p.json"
    outcome = run("def test_it(): ...", flag)
    outcome.stdout.fnmatch_lines(["NOT DONE: *p.json was not written: *--throughput-profile"])
    assert outcome.ret == 0 and not output.exists()
    pytester.makeconftest(
        f"""
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(call):
            report = yield
            if call.when == "call":
                report.s3throughput_results = [{profiled().to_dict()!r}]
            return report
        """
    )
    run(None, flag).stdout.fnmatch_lines(["*augment*2.1*23.9*", "wrote *p.json"])
    assert len(json.loads(output.read_text())["profiles"]) == 2
