"""The tutorial and the README's examples, followed as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .support.recipes import ROOT, TUTORIAL
from .support.repositories import commit

FIRST_EXAMPLE = ROOT / "examples/test_photos.py"
README = (ROOT / "README.md").read_text()


def blocks_of(text):
    return re.findall(r"```(\w+)\n(.*?)```", text, re.S)


def shell(folder, command):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables |= {"COLUMNS": "80", "GIT_CONFIG_GLOBAL": os.devnull}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for role in ("AUTHOR", "COMMITTER"):
        variables |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}
    done = subprocess.run(
        ["bash", "-ec", f"exec 2>&1\n{command}"],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
        timeout=400,
    )
    print(done.stdout)
    assert done.returncode == ("# fails" in command), done.stdout
    return done.stdout


def patch(path, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def assert_shows(output, shown):
    """Each line's words and places in the source, whatever its figures and their units."""

    def words(line):
        return re.findall(r"\S+\.py:\d+|[A-Za-z_#]{3,}", line)

    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, words(line)))
        assert re.search(pattern, output), f"{line!r} is not in:\n{output}"


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    output = ""
    checked = 0
    for language, text in blocks_of(TUTORIAL.read_text()):
        if language == "python":
            (tmp_path / text.split()[1]).write_text(text.partition("\n")[2])
        elif language == "diff":
            patch(tmp_path / "data.py", text)
        elif language == "sh":
            output = shell(tmp_path, text)
        elif language == "text":
            assert_shows(output, text)
            checked += 1
    assert checked == 4


def test_the_readme_shows_the_example_that_its_command_runs():
    code = [text for language, text in blocks_of(README) if language == "python"]
    assert code[0] == FIRST_EXAMPLE.read_text()
    assert "pytest examples -m throughput" in README


@pytest.mark.slow
def test_the_first_example_passes_on_one_screen_and_its_regression_is_named(tmp_path):
    commit(tmp_path, {"examples/test_photos.py": FIRST_EXAMPLE.read_text()})
    _, passing, failing = [text for language, text in blocks_of(README) if language == "text"]
    output = shell(tmp_path, "pytest examples -m throughput")
    # A fork server's workers, as on Python 3.14, start so slowly that a stall is named.
    assert_shows(output, passing.replace("accelerator  passed", "passed"))
    table = output[output.index("= throughput =") :].partition("\nwarning")[0].splitlines()
    assert len(table) < 12 and max(map(len, table)) <= 80
    (diff,) = [text for language, text in blocks_of(README) if language == "diff"]
    patch(tmp_path / "examples/test_photos.py", diff)
    (command,) = re.findall(r"^pytest examples .*# fails$", README, re.M)
    assert_shows(shell(tmp_path, command), failing)
