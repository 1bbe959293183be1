"""Results as JSON: in a file of their own, or inside pytest-benchmark's saved runs."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .errors import DataError
from .redaction import redact
from .result import Machine, Result, build
from .versions import BASELINES, RESULTS, Document

FORMAT = "pytest-s3throughput results"
BENCHMARK_KEY = "s3throughput"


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


def combined(runs: Sequence[Run]) -> Run:
    """The last run, with the tests that only earlier ones have. Each test as it was last run."""
    last = runs[-1]
    results, unmeasured = list(last.results), list(last.unmeasured)
    for run in runs[-2::-1]:
        known = {(result.test, result.backend) for result in results}
        tried = {test["test"] for test in unmeasured}
        differences = [
            *[f"on {run.machine.hardware}"] * (run.machine.hardware != last.machine.hardware),
            *[f"at commit {str(run.commit)[:7]}"] * (run.commit != last.commit),
        ]
        notes = [f"from an earlier run, {' and '.join(differences)}"] * bool(differences)
        unmeasured += [
            test
            for test in run.unmeasured
            if test["test"] not in tried | {name for name, _ in known}
        ]
        results += [
            replace(result, warnings=[*result.warnings, *notes])
            for result in run.results
            if (result.test, result.backend) not in known and result.test not in tried
        ]
    return replace(last, results=results, unmeasured=unmeasured)


def cleaned(value: Any) -> Any:
    """The same data, with nothing that looks like a credential."""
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
    """An interrupted write leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or (path.exists() and not path.is_file()):  # /dev/stdout, say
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
    entry = {"version": BASELINES.version, "machine": vars(machine), "result": result.to_dict()}
    return cleaned(entry)


def from_benchmarks(content: Document, origin: str) -> Run:
    try:
        found = (bench.get("extra_info", {}).get(BENCHMARK_KEY) for bench in content["benchmarks"])
        entries = [BASELINES.read(entry, origin) for entry in found if entry]
        return Run(
            [_result(entry["result"]) for entry in entries],
            build(Machine, entries[0]["machine"] if entries else {}),
            content.get("datetime", ""),
            content.get("commit_info", {}).get("id"),
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{origin} is damaged: {error!r}") from None


def _result(data: Document) -> Result:
    result = Result.from_dict(data)
    if not result.rounds or not all(one.samples_per_second > 0 for one in result.rounds):
        raise ValueError(f"{result.test} has no rounds, or one with no rate")
    return result


def read_run(path: Path) -> Run:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise DataError(f"{path} is damaged or not JSON: {error}") from None
    if isinstance(content, dict) and "benchmarks" in content:
        return from_benchmarks(content, str(path))
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DataError(f"{path} was written by neither --throughput-json nor pytest-benchmark")
    try:
        content = RESULTS.read(content, str(path))
        results = [_result(result) for result in content["results"]]
        machine = build(Machine, content.get("machine", {}))
        return build(Run, content | {"results": results, "machine": machine})
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error!r}") from None


def load_results(path: str | os.PathLike[str]) -> list[Result]:
    """The results in a file from --throughput-json, --benchmark-json or --benchmark-save.

    Raises `ThroughputError` if the file is damaged, or from a later release.

    Example:
        for result in load_results("results.json"):
            print(result.test, result.samples_per_second)
    """
    return read_run(Path(path)).results
