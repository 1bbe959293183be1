"""`s3throughput history` on real repositories."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from pytest_s3throughput.cli import main
from pytest_s3throughput.history.commits import commits_in

from ..support.repositories import commit, git, untouched
from ..support.waiting import wait_until
from ..support.wheels import offline, unpack, wheel

DATA = """
import time
import torch

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, number):
        time.sleep(0.005)
        return torch.ones(4)

def make_loader():
    return torch.utils.data.DataLoader(Samples(), 4)
"""
SLOWER = DATA.replace("return torch.ones", "time.sleep(0.015)\n        return torch.ones")
TRAIN = "from data import make_loader\nfor batch in make_loader():\n    pass\n"
TEST = """
import time
from data import make_loader

def test_loader(throughput_meter):
    throughput_meter.run(make_loader())
"""
HISTORY = [sys.executable, "-m", "pytest_s3throughput.cli", "history"]


def history(folder, *arguments, variables=None):
    with untouched(folder):
        done = subprocess.run(
            [*HISTORY, *arguments], cwd=folder, env=variables, capture_output=True, text=True
        )
    print(done.stderr, done.stdout)
    return done.returncode, done.stdout.splitlines()


def named(folder, subject):
    git(folder, "commit", "-q", "--amend", "-m", subject)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def project(tmp_path):
    commit(tmp_path / "project", {"data.py": DATA, "train.py": TRAIN})
    git(tmp_path / "project", "tag", "v1")
    return tmp_path / "project"


@pytest.mark.slow
def test_a_slowdown_and_a_recovery_behind_a_broken_commit_are_named(project, tmp_path):
    commit(project, {"data.py": SLOWER})
    slower = named(project, "Add <script>noise</script> \x1b[2J")
    broken = commit(project, {"data.py": "import no_such_module"})
    faster = commit(project, {"data.py": DATA})
    files = [f"--html={tmp_path}/h.html", f"--json={tmp_path}/h.json"]
    code, lines = history(project, "v1..", *files, "--", sys.executable, "train.py")

    assert code == 0 and lines[-3] == "2 changes found:"
    assert lines[-2].startswith(f'{slower[:7]} "Add <script>noise</script>')
    assert "% slower" in lines[-2] and "data.py:11, added by this change" in lines[-2]
    assert lines[-1].startswith(f"{slower[:7]}..{faster[:7]}") and "% faster" in lines[-1]
    assert any(broken[:7] in line and "no_such_module" in line for line in lines)
    assert all(map(str.isprintable, lines))
    page = (tmp_path / "h.html").read_text()
    assert "<svg" in page and "&lt;script&gt;noise" in page and "<script>noise" not in page
    (measurement,) = json.loads((tmp_path / "h.json").read_text())["measurements"]
    assert [change["commit"] for change in measurement["changes"]] == [slower, faster]


@pytest.mark.slow
def test_todays_test_runs_at_commits_that_lack_it_or_have_another(project):
    # The commit's own test would hide its slowdown.
    own = TEST.replace("make_loader())", "[[0]] * 160)")
    slower = commit(project, {"data.py": SLOWER, "test_loader.py": own})
    commit(project, {"data.py": DATA, "test_loader.py": TEST})
    code, lines = history(project, "v1..HEAD~1", "--", sys.executable, "-m", "pytest")
    assert code == 0 and lines[-2] == "1 change found:"
    assert lines[-1].startswith(slower[:7]) and "data.py:11, added by this change" in lines[-1]


@pytest.mark.slow
def test_a_range_that_ends_at_the_working_tree_gets_no_note_about_that(project):
    commit(project, {"data.py": SLOWER, "test_loader.py": TEST})
    code, lines = history(project, "v1..", "--", sys.executable, "-m", "pytest")
    assert code == 0 and lines[-2] == "1 change found:"
    assert not any("working tree" in line for line in lines)


@pytest.mark.slow
def test_after_the_first_comparison_the_commits_start_while_pytest_collects(project, tmp_path):
    log = tmp_path / "running"
    counting = f"""
import os, psutil
if os.getcwd() == {str(project)!r}:
    children = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    with open({str(log)!r}, "a") as log:
        print(sum("--s3throughput-candidate" in words for words in children), file=log)
"""
    commit(project, {"data.py": SLOWER, "test_loader.py": counting + TEST})
    code, lines = history(project, "v1..", "--", sys.executable, "-m", "pytest")
    assert code == 0 and lines[-2] == "1 change found:"
    first, *later = log.read_text().split()
    assert first == "0" and set(later) == {"2"}


@pytest.mark.slow
def test_a_test_that_asks_for_its_meter_as_it_runs_is_searched(project):
    test = TEST.replace("(throughput_meter)", "(request)")
    test = test.replace("throughput_meter.", 'request.getfixturevalue("throughput_meter").')
    commit(project, {"data.py": SLOWER, "test_loader.py": test})
    code, lines = history(project, "v1..", "--", sys.executable, "-m", "pytest")
    assert code == 0 and lines[-2] == "1 change found:" and "% slower" in lines[-1]


@pytest.mark.slow
def test_a_test_with_ranks_is_searched(project):
    test = TEST.replace("def test", "import pytest\n@pytest.mark.s3_ranks(2)\ndef test")
    commit(project, {"data.py": SLOWER, "test_loader.py": test})
    code, lines = history(project, "v1..", "--", sys.executable, "-m", "pytest")
    assert code == 0 and lines[-2] == "1 change found:" and "% slower" in lines[-1]


@pytest.mark.slow
def test_a_commit_that_changes_only_a_pin_is_named_with_both_versions(project, tmp_path):
    for version, seconds in (("1.0", 0.005), ("2.0", 0.02), ("3.0", 0.005)):
        module = f"import time\ndef decode():\n    time.sleep({seconds})\n"
        newest = wheel(tmp_path / "wheels", "codec", version, {"codec.py": module})
        data = "import codec" + DATA.replace("time.sleep(0.005)", "codec.decode()")
        commit(project, {"data.py": data, "requirements.txt": f"codec=={version}"})
    unpack(tmp_path / "site-packages", newest)
    variables = offline(os.environ, tmp_path / "wheels")
    variables["PYTHONPATH"] = str(tmp_path / "site-packages")
    variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    words = ["HEAD~2..HEAD~1", "--", sys.executable, "train.py"]
    code, lines = history(project, *words, variables=variables)
    assert code == 0 and "% slower" in lines[-1]
    assert "requirements.txt:1 upgraded codec from 1.0 to 2.0" in lines[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "error"), [(["trian.py"], "trian.py"), (["-m", "pytest"], "no tests ran")]
)
def test_a_command_that_measures_nothing_exits_with_2(project, command, error):
    commit(project, {})
    code, lines = history(project, "v1..", "--", sys.executable, *command)
    assert code == 2 and "NOT MEASURED" in "".join(lines) and error in "".join(lines)


@pytest.mark.slow
def test_a_test_on_moto_is_refused(project):
    test = TEST.replace("(throughput_meter", "(s3_dataset, throughput_meter")
    test = test.replace("make_loader())", "s3_dataset.loader())")
    commit(project, {"test_loader.py": test})
    code, lines = history(project, "v1..", "--", sys.executable, "-m", "pytest", "--s3-samples=16")
    assert code == 2 and "runs on moto" in lines[-1]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train.py"], ["-m", "pytest"]])
def test_a_killed_search_leaves_nothing(project, tmp_path, command):
    stalls = "open(__import__('tempfile').gettempdir() + '/reached', 'w'); time.sleep(300)"
    commit(project, {"data.py": DATA.replace("time.sleep(0.005)", stalls), "test_loader.py": TEST})
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    words = [*HISTORY, "v1..", "--", sys.executable, *command]
    with untouched(project):
        process = psutil.Popen(words, cwd=project, env=os.environ | {"TMPDIR": str(scratch)})
        try:
            wait_until(lambda: any(scratch.glob("*/tmp/reached")), 120)
            family = process.children(recursive=True)
        finally:
            process.kill()
            process.wait()
        wait_until(lambda: not any(map(is_alive, family)) and not any(scratch.iterdir()), 60)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_merge_is_one_commit_and_its_branch_can_be_searched(project):
    start = git(project, "rev-parse", "HEAD")
    git(project, "checkout", "-q", "-b", "feature")
    on_branch = [commit(project, {name: ""}) for name in ("a", "b")]
    git(project, "checkout", "-q", "main")
    on_main = commit(project, {"c": ""})
    git(project, "merge", "-q", "--no-edit", "feature")

    def hashes(text):
        return [each.hash for each in commits_in(text, project)]

    assert hashes("v1..") == [start, on_main, git(project, "rev-parse", "HEAD")]
    assert hashes("HEAD^1..HEAD^2") == hashes("main~1..feature") == [start, *on_branch]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("v1 -- true", "it is v1.."),
        ("v1...HEAD -- true", "write OLDER..NEWER"),
        ("HEAD.. -- true", "holds no commits"),
        ("HEAD..v1 -- true", "the older one comes first: v1..HEAD"),
        ("v9.. -- true", "git knows no commit 'v9'"),
        ("v1..", "name a command"),
        ("v1.. -- no-such-program", "command not found"),
        (f"v1.. --source . -- {sys.executable} -m pytest", "--source is for a training command"),
    ],
)
def test_mistakes_are_refused_at_once(project, monkeypatch, capsys, arguments, message):
    commit(project, {})
    monkeypatch.chdir(project)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["history", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_shallow_clone_is_told_how_to_fetch_the_range(project, tmp_path):
    for _ in range(3):
        commit(project, {})
    git(tmp_path, "clone", "-q", "--depth=2", project.as_uri(), "clone")
    git(tmp_path / "clone", "fetch", "-q", "--depth=1", "origin", "tag", "v1")
    assert len(commits_in("HEAD~1..", tmp_path / "clone")) == 2
    with pytest.raises(ValueError, match="git fetch --unshallow"):
        commits_in("v1..", tmp_path / "clone")
