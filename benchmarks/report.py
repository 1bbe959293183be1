"""The CPU time that `s3throughput report` takes over 5,000 saved runs. The target is 10 s."""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from pytest_s3throughput.results import runs
from pytest_s3throughput.results.units import format_size

FIXTURES = Path(__file__).parent.parent / "fixtures"
RUNS = 5000
_COMMIT = "c" * 40
_TIME = "2020-01-01T00:00:00"


def autosaved(tests: int) -> str:
    """Return what --benchmark-autosave writes for that many tests of five rounds."""
    content = json.loads((FIXTURES / "baseline-v2.json").read_text())
    run = runs.read_run(FIXTURES / "results-v2.json")
    sample = replace(run.results[0], rounds=run.results[0].rounds[:1] * 5)
    benchmarks = []
    for number in range(tests):
        entry = runs.benchmark_entry(replace(sample, test=f"t.py::test_{number}"), run.machine)
        benchmarks.append(content["benchmarks"][0] | {"extra_info": {runs.BENCHMARK_KEY: entry}})
    stamps = {"commit_info": {"id": _COMMIT, "time": _TIME}, "datetime": _TIME}
    return json.dumps(content | stamps | {"benchmarks": benchmarks}, indent=4)


def profiled() -> str:
    """Return what --throughput-json writes for a regression, with the profiles of both sides."""
    run = runs.read_run(FIXTURES / "results-v2-profiled.json")
    return runs.dumps(replace(run, commit=_COMMIT, created=_TIME))


CASES: dict[str, Callable[[], str]] = {
    "one test": lambda: autosaved(1),
    "five tests": lambda: autosaved(5),
    "one test, with profiles": profiled,
}


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name: str, text: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(RUNS):
            time = datetime.fromisoformat(_TIME) + timedelta(hours=number)
            saved = text.replace(_COMMIT, f"{number:040x}"[::-1]).replace(_TIME, time.isoformat())
            Path(folder, f"{number:04}.json").write_text(saved)
        page = Path(folder, "report.html")
        command = [sys.executable, "-m", "pytest_s3throughput.cli", "report", folder, "-o", page]
        began = cpu_seconds_of_children()
        subprocess.run(command, check=True, capture_output=True)
        seconds = cpu_seconds_of_children() - began
        assert f"{RUNS:,} runs on the same" in page.read_text()
        print(
            f"{name}: {seconds:.1f} s of CPU for {format_size(RUNS * len(text))} of JSON; "
            f"the page has {format_size(page.stat().st_size)}",
            flush=True,
        )


if __name__ == "__main__":
    for name, make in CASES.items():
        measure(name, make())
