import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("origin", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_copy_runs_the_study(pytester, monkeypatch, origin):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", "wheels", origin], check=True)
    (wheel,) = pytester.path.glob("wheels/*.whl")
    assert "pytest_s3throughput/py.typed" in zipfile.ZipFile(wheel).namelist()
    subprocess.run([*pip, "install", "--no-deps", "--target=site", wheel], check=True)
    monkeypatch.setenv("PYTHONPATH", str(pytester.path / "site"))
    pytester.makeconftest(
        "import pytest_s3throughput\nassert '/site/' in pytest_s3throughput.__file__"
    )
    study = "--pyargs", "pytest_s3throughput.study", "-m", "throughput", "-k", "test_2"
    pytester.runpytest_subprocess(*study, "--throughput-html=r.html").assert_outcomes(passed=2)
