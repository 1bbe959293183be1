"""Make a report from saved results, or from a history of saved benchmarks."""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..report import markdown, speedscope
from ..results.errors import DataError, SettingError
from ..results.runs import Run, combined, contributors, in_commit_order, read_run, write_text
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


def _saved_runs(paths: Sequence[Path], output: Path) -> Iterator[tuple[Path, Run]]:
    """Yield each run in brief, with its file. Warn of each file in a folder that holds none."""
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
                yield file, read_run(file, in_brief=True)
            except DataError as error:
                if not is_folder:
                    raise
                print(f"warning: left out: {error}", file=sys.stderr)


def _history_in(paths: Sequence[Path], output: Path) -> list[Run]:
    """Return the runs from the oldest. Only the last is whole, and it has every current test."""
    saved = [
        (file, run) for file, run in _saved_runs(paths, output) if run.results or run.unmeasured
    ]
    if not saved:
        raise DataError(f"no throughput results in {', '.join(map(str, paths))}")
    files = {id(run): file for file, run in saved}
    runs = in_commit_order(run for _, run in saved)
    # A folder is a history, whose old commits may have tests that are gone.
    named = set(paths)
    current = [run for run in runs if run.commit == runs[-1].commit or files[id(run)] in named]
    whole = [read_run(files[id(run)]) for run in contributors(current)]
    return [*runs[:-1], combined(whole)]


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
        from ..report import html

        write_text(output, html.render(runs))
    results = plural(len(runs[-1].results), "result")
    print(f"wrote {output}: {results} from {plural(len(runs), 'run')}")
