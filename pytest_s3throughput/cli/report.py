"""Make a report from saved results, or from a history of saved benchmarks."""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..report import html, markdown, speedscope
from ..results.errors import DataError, SettingError
from ..results.runs import Run, read_run, sorted_by_commit, write_text
from ..results.units import plural


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        default=[Path(".benchmarks")],
        help="JSON files, or folders of them (default: .benchmarks)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("throughput.html"),
        help="HTML; Markdown if it ends in .md, or profiles if in .speedscope.json "
        "(default: throughput.html)",
    )


class _Saved(NamedTuple):
    file: Path
    brief: Run
    """The run with only those fields of its results that a history needs."""


def _saved_runs(paths: Sequence[Path], output: Path) -> Iterator[_Saved]:
    """Yield the runs in these files and folders. Warn of files in a folder that hold no run."""
    for path in paths:
        is_folder = path.is_dir()
        for file in sorted(path.rglob("*.json")) if is_folder else [path]:
            if is_folder and file.name.endswith(speedscope.SUFFIX):
                continue
            if output.exists() and file.exists() and file.samefile(output):
                raise SettingError(
                    f"{output} is an input, and would be lost; choose another --output"
                )
            try:
                yield _Saved(file, read_run(file, in_brief=True))
            except DataError as error:
                if not is_folder:
                    raise
                print(f"warning: left out: {error}", file=sys.stderr)


def _history_in(paths: Sequence[Path], output: Path) -> list[Run]:
    """Return the runs from the oldest. Only the last is whole, and it has every current test."""
    found = _saved_runs(paths, output)
    saved = [run for run in found if run.brief.results or run.brief.unmeasured]
    if not saved:
        raise DataError(f"no throughput results in {', '.join(map(str, paths))}")
    saved.sort(key=lambda run: run.brief.created)
    *earlier, last = sorted_by_commit(saved, lambda run: run.brief.commit_times)
    # A folder is a history, whose old commits may have tests that are gone.
    named = set(paths)
    current = [run for run in earlier if run.brief.commit == last.brief.commit or run.file in named]
    return [*(run.brief for run in earlier), _extended(read_run(last.file), current)]


def _extended(last: Run, earlier: Sequence[_Saved]) -> Run:
    """Return the last run, with the tests that only earlier runs have, each from its latest."""
    results = list(last.results)
    unmeasured = list(last.unmeasured)
    for file, run in reversed(earlier):
        measured = {(result.test, result.backend) for result in results}
        tried = {entry["test"] for entry in unmeasured}
        known = tried | {result.test for result in results}
        unmeasured += [entry for entry in run.unmeasured if entry["test"] not in known]
        missing = [
            place
            for place, result in enumerate(run.results)
            if (result.test, result.backend) not in measured and result.test not in tried
        ]
        whole = read_run(file).results if missing else []
        for place in missing:
            warnings = [*whole[place].warnings, *_origin_warnings(run, last)]
            results.append(replace(whole[place], warnings=warnings))
    return replace(last, results=results, unmeasured=unmeasured)


def _origin_warnings(earlier: Run, last: Run) -> list[str]:
    differences = []
    if earlier.machine.hardware != last.machine.hardware:
        differences.append(f"on {earlier.machine.hardware}")
    if earlier.commit != last.commit:
        differences.append(f"at commit {str(earlier.commit)[:7]}")
    return [f"from an earlier run, {' and '.join(differences)}"] if differences else []


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    gc.disable()  # Runs hold no cycles, and looking for some would take a fifth of the time.
    try:
        runs = _history_in(arguments.paths, output)
    finally:
        gc.enable()
    if output.suffix == ".md":
        write_text(output, markdown.render(runs[-1]))
    elif output.name.endswith(speedscope.SUFFIX):
        write_text(output, speedscope.render(runs[-1]))
    else:
        write_text(output, html.render(runs))
    results = plural(len(runs[-1].results), "result")
    print(f"wrote {output}: {results} from {plural(len(runs), 'run')}")
