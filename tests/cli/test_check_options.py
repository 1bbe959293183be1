"""The options of `s3throughput check` that it shares with the plugin."""

import pytest

from ..support.checks import check, script
from ..support.repositories import commit, write


@pytest.mark.slow
def test_the_base_runs_in_the_interpreter_that_is_named(tmp_path):
    write(tmp_path, {"bin/python": "#!/bin/sh\necho this is the other interpreter >&2\nexit 1\n"})
    python = tmp_path / "bin/python"
    python.chmod(0o755)
    project = tmp_path / "project"
    commit(project, {"train.py": script("next(iter(DataLoader(range(8))))")})
    checked = check(project, "--against=HEAD", f"--base-python={python}")
    assert checked.result.comparison.verdict == "incomparable"
    assert "this is the other interpreter" in checked.output
