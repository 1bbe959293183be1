"""Results as JSON: in a file of their own, or inside pytest-benchmark's saved runs."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from .errors import DataError
from .redaction import redact
from .result import Machine, Result, build
from .versions import BASELINES, RESULTS, Document

FORMAT = "pytest-s3throughput results"
BENCHMARK_KEY = "s3throughput"

_IN_BRIEF = frozenset(
    "test backend accelerator workload settings method rounds samples seconds samples_per_second "
    "data_wait time_to_first_batch save_seconds steady".split()
)
"""The fields that a history needs of a result. Building the others would make reading slow."""

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    results: list[Result]
    machine: Machine = field(default_factory=Machine)
    created: str = ""
    commit: str | None = None
    unmeasured: list[dict[str, str]] = field(default_factory=list)
    """Tests that were skipped, or failed before they had a result: test, outcome and reason."""
    claims: list[dict[str, str]] = field(default_factory=list)
    """What the study found: claim, verdict and figures."""
    commit_times: list[float] = field(default_factory=list)
    """When the commit was made and when it was authored, as timestamps. Empty if unknown."""


def commit_times(commit_info: Mapping[str, Any]) -> list[float]:
    """Return `Run.commit_times` from pytest-benchmark's description of a commit.

    A rebase gives many commits the same time, and the authors' times then tell them apart.
    """
    times = []
    for name in ("time", "author_time"):
        # Python 3.10 cannot read the Z that git writes for UTC.
        text = str(commit_info.get(name)).replace("Z", "+00:00")
        with contextlib.suppress(ValueError):
            times.append(datetime.fromisoformat(text).timestamp())
    return times


def sorted_by_commit(saved: Iterable[T], times_of: Callable[[T], list[float]]) -> list[T]:
    """Sort runs, given in the order in which they were made, from the oldest commit to the newest.

    Runs of one commit keep their order. A run whose commit is unknown follows all earlier runs.
    """
    latest = [-math.inf]
    dated = []
    for run in saved:
        times = times_of(run) or latest
        latest = max(latest, times)
        dated.append((times, run))
    dated.sort(key=lambda entry: entry[0])
    return [run for _, run in dated]


def cleaned(value: Any) -> Any:
    """Return the same plain data, with nothing that looks like a credential."""
    if isinstance(value, dict):
        return {name: cleaned(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [cleaned(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def dumps(run: Run) -> str:
    plain = {"results": [result.to_dict() for result in run.results], "machine": vars(run.machine)}
    content = {"format": FORMAT, "version": RESULTS.version, **vars(run), **plain}
    return json.dumps(cleaned(content), indent=1) + "\n"


def write_text(path: Path, text: str) -> None:
    """Write a file so that an interrupted write leaves its earlier content whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
        path.write_text(text, encoding="utf-8")
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def benchmark_entry(result: Result, machine: Machine) -> object:
    """Return what is stored under `BENCHMARK_KEY` in a benchmark's `extra_info`."""
    entry = {"version": BASELINES.version, "machine": vars(machine), "result": result.to_dict()}
    return cleaned(entry)


def from_benchmarks(content: Document, origin: str, in_brief: bool = False) -> Run:
    """Return our results from one of pytest-benchmark's saved runs."""
    try:
        commit = content.get("commit_info", {})
        found = (bench.get("extra_info", {}).get(BENCHMARK_KEY) for bench in content["benchmarks"])
        entries = [BASELINES.read(entry, origin) for entry in found if entry]
        return Run(
            [_result(entry["result"], in_brief) for entry in entries],
            build(Machine, entries[0]["machine"] if entries else {}),
            content.get("datetime", ""),
            commit.get("id"),
            commit_times=commit_times(commit),
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{origin} is damaged: {error!r}") from None


def _brief(data: Document) -> Document:
    return {name: data[name] for name in _IN_BRIEF if name in data}


def _result(data: Document, in_brief: bool) -> Result:
    if in_brief:
        data = _brief(data) | {"rounds": [_brief(figures) for figures in data.get("rounds", ())]}
    result = Result.from_dict(data)
    if not result.rounds or not all(figures.samples_per_second > 0 for figures in result.rounds):
        raise ValueError(f"{result.test} has no rounds, or one with no rate")
    return result


def read_run(path: Path, in_brief: bool = False) -> Run:
    """Read a saved run. `in_brief` keeps only what places each result in a history."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise DataError(f"{path} is damaged or not JSON: {error}") from None
    if isinstance(content, dict) and "benchmarks" in content:
        return from_benchmarks(content, str(path), in_brief)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DataError(f"{path} was written by neither --throughput-json nor pytest-benchmark")
    try:
        content = RESULTS.read(content, str(path))
        results = [_result(result, in_brief) for result in content["results"]]
        times = [float(time) for time in content.get("commit_times", ())]
        return replace(build(Run, content | {"results": []}), results=results, commit_times=times)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error!r}") from None


def load_results(path: str | os.PathLike[str]) -> list[Result]:
    """Return the results in a file from --throughput-json, --benchmark-json or --benchmark-save.

    Raises `ThroughputError` if the file is damaged, or from a later release.

    Example:
        for result in load_results("results.json"):
            print(result.test, result.samples_per_second)
    """
    return read_run(Path(path)).results
