"""`s3throughput check --against`, and `throughput_meter.script` under --throughput-against."""

import sys

import pytest

from ..support.checks import check, script
from ..support.repositories import commit, untouched, write

pytestmark = pytest.mark.slow

DATA = """
    import time
    import torch

    class Samples(torch.utils.data.IterableDataset):
        def __init__(self):
            self.size = 4

        def __iter__(self):
            while True:
                time.sleep(0.01)
                yield torch.ones(self.size)
"""
TRAIN = """
    import json
    from data import Samples

    def main():
        settings = json.load(open("settings.json"))
        for batch in DataLoader(Samples(), 4, num_workers=settings["num_workers"]):
            time.sleep(1)

    main()
"""
SLOWER = DATA.replace("yield", "time.sleep(0.02)\n                yield")


@pytest.fixture
def project(tmp_path):
    files = {"data.py": DATA, "train.py": script(TRAIN), "settings.json": '{"num_workers": 2}'}
    commit(tmp_path / "project", files)
    return tmp_path / "project"


def test_a_slower_model_passes_and_a_slower_loader_fails_with_its_line(project, tmp_path):
    write(project, {"train.py": script(TRAIN.replace("sleep(1)", "sleep(9)"))})
    with untouched(project):
        code, output, _ = check(project, "--against=main", "--max-regression=20%")
    assert code == 0 and output.startswith("PASSED  the training loader is no slower than main")

    reports = [f"--markdown={tmp_path}/r.md", f"--html={tmp_path}/r.html"]
    code, output, result = check(project, "--against=main", *reports, files={"data.py": SLOWER})
    assert code == 1 and 0.25 < result.comparison.ratio < 0.5
    assert output.startswith("FAILED  the training loader is ") and "% slower than main" in output
    assert "cause   data.py:12, added by this change" in output
    assert "data.py:12, added by this change" in (tmp_path / "r.md").read_text()
    assert "regressed" in (tmp_path / "r.html").read_text()


def test_a_setting_that_slows_the_loader_is_named_with_its_file(project):
    files = {"settings.json": '{"num_workers": 1}'}
    code, output, _ = check(project, "--against=main", files=files)
    assert code == 1 and "cause   settings.json:1 lowered num_workers from 2 to 1\n" in output


def test_a_slower_set_up_fails(project):
    files = {"data.py": DATA.replace("self.size = 4", "self.size = time.sleep(6) or 4")}
    code, output, result = check(project, "--against=main", "--max-regression=20%", files=files)
    assert code == 1 and "slower than main" in output and "to reach its first batch" in output
    assert len(result.starts) > 1 and "data.py:7" in output


def test_a_cache_that_is_slower_to_fill_fails(project):
    text = """
    import boto3, pathlib, tempfile

    class Cached(Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, number):
            path = pathlib.Path(tempfile.gettempdir(), str(number))
            if not path.exists():
                time.sleep(0.01)
                path.write_bytes(s3.get_object(Bucket="team", Key="a")["Body"].read())
            time.sleep(0.01)
            return number

    s3 = boto3.client("s3")
    next(iter(DataLoader(Cached(), 2)))
    """
    commit(project, {"train.py": script(text), "data/a": "bytes"})
    slower = script(
        text.replace(
            "    time.sleep(0.01)\n                path",
            "    time.sleep(0.08)\n                path",
        )
    )
    options = ["--against=HEAD", "--source=data", "--s3-latency=none"]
    code, output, _ = check(project, *options, files={"train.py": slower})
    assert code == 1 and "slower than HEAD" in output and "train.py:17" in output


def test_a_base_that_crashes_is_not_passed_unless_that_is_allowed(project):
    commit(project, {"data.py": "import no_such_module"})
    code, output, _ = check(project, "--against=HEAD", files={"data.py": DATA})
    assert code == 2 and "No module named 'no_such_module'" in output
    assert check(project, "--against=HEAD", "--allow=incomparable").code == 0


def test_a_script_outside_the_repository_is_not_compared_with_itself(project, tmp_path):
    write(tmp_path, {"other/train.py": script("next(iter(DataLoader(range(8))))")})
    code, output, _ = check(project, "--against=HEAD", command=[str(tmp_path / "other/train.py")])
    assert code == 2 and "both sides would be the same" in output


def test_a_new_test_of_a_script_is_compared_with_the_base(project, pytester, monkeypatch):
    test = f"""
        def test_training_data(throughput_meter):
            throughput_meter.script("{sys.executable} train.py")
    """
    write(project, {"test_data.py": test, "data.py": SLOWER})
    monkeypatch.chdir(project)
    outcome = pytester.runpytest_subprocess("--throughput-against=main")
    outcome.assert_outcomes(failed=1)
    outcome.stdout.fnmatch_lines(
        [
            "FAILED  the training loader is *% slower than main*",
            "  cause   data.py:12, added by this change: *time.sleep*",
        ]
    )


def test_workers_that_restart_in_each_epoch_fail_by_the_length_of_the_epoch(project):
    text = """
    class Samples(Dataset):
        def __len__(self):
            return {}

        def __getitem__(self, number):
            time.sleep(0.01)
            return number

    loader = DataLoader(
        Samples(), 8, num_workers=2, worker_init_fn=lambda _: time.sleep(1.5), persistent_workers={}
    )
    next(iter(loader))
    """
    for samples, expected in ((800, 1), (1_000_000, 0)):
        commit(project, {"train.py": script(text.format(samples, True))})
        restarting = {"train.py": script(text.format(samples, False))}
        code, output, _ = check(project, "--against=HEAD", "--max-regression=15%", files=restarting)
        assert code == expected
        assert ("fix     set persistent_workers back to True" in output) == bool(expected)
