"""Make a report from saved results, or from a history of saved benchmarks."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from ..report import markdown, speedscope
from ..results.errors import DataError, SettingError
from ..results.runs import Run, combined, in_commit_order, read_run, write_text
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


def _read_folder(folder: Path, output: Path) -> Iterator[Run]:
    """Yield the runs in a folder, and warn of each file that holds none."""
    for file in sorted(folder.rglob("*.json")):
        if not file.name.endswith(speedscope.SUFFIX):
            try:
                yield _read_file(file, output)
            except DataError as error:
                print(f"warning: left out: {error}", file=sys.stderr)


def _read_file(file: Path, output: Path) -> Run:
    if file.resolve() == output.resolve():
        raise SettingError(f"{output} is an input, and would be lost; choose another --output")
    return read_run(file)


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    found: list[Run] = []
    named: list[Run] = []
    for path in arguments.paths:
        if path.is_dir():
            found += _read_folder(path, output)
        else:
            named.append(_read_file(path, output))
            found.append(named[-1])
    runs = in_commit_order(run for run in found if run.results or run.unmeasured)
    if not runs:
        raise DataError(f"no throughput results in {', '.join(map(str, arguments.paths))}")
    # A folder is a history, whose old commits may have tests that are gone.
    current = [run for run in runs if run.commit == runs[-1].commit or run in named]
    runs[-1] = combined(current)
    if output.suffix == ".md":
        write_text(output, markdown.render(runs[-1]))
    elif output.name.endswith(speedscope.SUFFIX):
        write_text(output, speedscope.render(runs[-1]))
    else:
        from ..report import html

        write_text(output, html.render(runs))
    results = plural(len(runs[-1].results), "result")
    print(f"wrote {output}: {results} from {plural(len(runs), 'run')}")
