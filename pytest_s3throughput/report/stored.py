"""Results as JSON: in a file of their own, or inside pytest-benchmark's saved runs."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..result import Result
from ..units import redact

FORMAT = "pytest-s3throughput results"
VERSION = 1
BENCHMARK_KEY = "s3throughput"


@dataclass(frozen=True)
class Run:
    results: list[Result]
    machine: dict[str, Any] = field(default_factory=dict)
    created: str = ""
    commit: str | None = None
    unmeasured: list[dict[str, str]] = field(default_factory=list)
    """Tests that were skipped, or failed before they had a result: test, outcome and reason."""
    claims: list[dict[str, str]] = field(default_factory=list)
    """What the study found: claim, verdict and figures."""


def cleaned(value: Any) -> Any:
    """The same data, with nothing that looks like a credential."""
    if isinstance(value, dict):
        return {name: cleaned(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [cleaned(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def dumps(run: Run) -> str:
    results = [result.to_dict() for result in run.results]
    content = {"format": FORMAT, "version": VERSION, **vars(run), "results": results}
    return json.dumps(cleaned(content), indent=1) + "\n"


def write_text(path: Path, text: str) -> None:
    """An interrupted write leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or (path.exists() and not path.is_file()):  # /dev/stdout, say
        path.write_text(text, encoding="utf-8")
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def benchmark_entry(result: Result, machine: dict[str, Any]) -> dict[str, Any]:
    entry: dict[str, Any] = cleaned(
        {"version": VERSION, "machine": machine, "result": result.to_dict()}
    )
    return entry


def from_benchmarks(content: dict[str, Any], origin: str) -> Run:
    try:
        found = (bench.get("extra_info", {}).get(BENCHMARK_KEY) for bench in content["benchmarks"])
        entries = [_checked(entry, origin) for entry in found if entry]
        return Run(
            [_result(entry["result"]) for entry in entries],
            entries[0]["machine"] if entries else {},
            content.get("datetime", ""),
            content.get("commit_info", {}).get("id"),
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{origin} is damaged: {error!r}") from None


def _result(data: dict[str, Any]) -> Result:
    result = Result.from_dict(data)
    if not result.rounds or not all(one.samples_per_second > 0 for one in result.rounds):
        raise ValueError(f"{result.test} has no rounds, or one with no rate")
    return result


def _checked(content: dict[str, Any], origin: str) -> dict[str, Any]:
    if content["version"] != VERSION:
        raise DataError(
            f"{origin} has format version {content['version']}, and this release reads up to "
            f"{VERSION}; upgrade pytest-s3throughput"
        )
    return content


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
        _checked(content, str(path))
        about = {name: content[name] for name in vars(Run([])) if name in content}
        about["results"] = [_result(result) for result in content["results"]]
        return Run(**about)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error!r}") from None


def load_results(path: str | os.PathLike[str]) -> list[Result]:
    """The results in a file from --throughput-json, --benchmark-json or --benchmark-save."""
    return read_run(Path(path)).results
