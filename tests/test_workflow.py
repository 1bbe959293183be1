"""The shell of docs/github-workflow.yml, against a stand-in for `gh`."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from .support.recipes import ROOT

JOBS = yaml.safe_load((ROOT / "docs/github-workflow.yml").read_text())["jobs"]
BOT = {"login": "github-actions[bot]"}
GITHUB_LIMIT = 65_536
# It knows three calls of GitHub's API, keeps comments in a file, and lists one of them a page.
GH = f"""#!{sys.executable} -IS
import argparse, json, subprocess
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["api"])
parser.add_argument("path")
parser.add_argument("--method", default="GET")
parser.add_argument("--field")
parser.add_argument("--jq")
parser.add_argument("--paginate", action="store_true")
parser.add_argument("--silent", action="store_true")
asked = parser.parse_args()
stored = Path("comments.json")
comments = json.loads(stored.read_text())
call = asked.method, asked.path.removeprefix("repos/team/data/issues/")
if call == ("GET", "7/comments"):
    for comment in comments if asked.paginate else comments[:1]:
        subprocess.run(["jq", "-r", asked.jq], input=json.dumps([comment]).encode(), check=True)
else:
    body = Path(asked.field.removeprefix("body=@")).read_text(encoding="utf-8")
    if call == ("POST", "7/comments"):
        comments.append(dict(id=len(comments), user={BOT}, body=body))
    else:
        assert asked.method == "PATCH"
        comments[int(call[1].removeprefix("comments/"))]["body"] = body
    stored.write_text(json.dumps(comments))
"""


def step(job, name):
    (found,) = [step for step in JOBS[job]["steps"] if step.get("name") == name]
    return found


@pytest.fixture
def comment(program, tmp_path):
    """Runs the step on a pull request that has some comments, and returns its comments."""
    program("jq")
    (tmp_path / "gh").write_text(GH)
    (tmp_path / "gh").chmod(0o755)
    commenting = step("pull-request", "Comment")
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "MARKER": commenting["env"]["MARKER"],
        "NUMBER": "7",
        "GITHUB_REPOSITORY": "team/data",
        "GITHUB_SERVER_URL": "https://github.example",
        "GITHUB_RUN_ID": "99",
    }

    def comment(report, comments):
        (tmp_path / "throughput.md").write_text(report, encoding="utf-8")
        (tmp_path / "comments.json").write_text(json.dumps(comments))
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", commenting["run"]]
        subprocess.run(shell, cwd=tmp_path, env=variables, check=True)
        return json.loads((tmp_path / "comments.json").read_text())

    return comment


def test_only_our_own_comment_is_edited(comment):
    coverage = {"id": 0, "user": BOT, "body": "Coverage is 90%."}
    _, ours = comment("first\n", [coverage])
    quoted = {"id": 2, "user": {"login": "reviewer"}, "body": ours["body"]}
    preview = {"id": 3, "user": BOT, "body": "The preview is ready."}
    edited = ours | {"body": ours["body"].replace("first", "second")}
    assert edited != ours
    after = comment("second\n", [coverage, ours, quoted, preview])
    assert after == [coverage, edited, quoted, preview]


@pytest.mark.parametrize("row", ["| a test | 12 |\n", "| 犬犬犬犬犬犬犬 |\n"])
def test_a_long_report_is_cut_between_lines_and_links_to_the_rest(comment, row):
    (posted,) = comment(row * 10_000, [])
    assert GITHUB_LIMIT / 2 < len(posted["body"].encode()) <= GITHUB_LIMIT
    assert posted["body"].endswith(row)
    assert "https://github.example/team/data/actions/runs/99" in posted["body"]


@pytest.mark.slow
def test_an_accepted_slowdown_is_the_next_nights_baseline(run, monkeypatch):
    """The loader's second request for each sample fails the gate whatever the machine's speed."""
    source = """
        import os
        import boto3

        @pytest.mark.s3_dataset(samples=8, sample_size=2000)
        @pytest.mark.throughput(rounds=1, max_regression=0.99)
        def test_it(s3_dataset, throughput_meter):
            s3 = boto3.client("s3")

            def loader():
                for key in s3_dataset.keys:
                    if "SLOWER" in os.environ:
                        s3.head_object(Bucket=s3_dataset.bucket, Key=key)
                    yield [s3.get_object(Bucket=s3_dataset.bucket, Key=key)["Body"].read()]

            throughput_meter.run(loader)
    """

    def night(name):
        _, *flags = step("nightly", name)["run"].split()
        return run(source, *flags).ret

    assert night("Compare with the last saved run") == 0
    monkeypatch.setenv("SLOWER", "1")
    assert night("Compare with the last saved run") == 1
    assert night("Save a new baseline") == 0
    assert night("Compare with the last saved run") == 0
