"""Make a report from saved results, or from a history of saved benchmarks."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..report import markdown, speedscope
from ..results.errors import DataError, SettingError
from ..results.runs import combined, read_run, write_text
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


def run(arguments: argparse.Namespace) -> None:
    runs, named, output = [], [], arguments.output
    for path in arguments.paths:
        for file in sorted(path.rglob("*.json")) if path.is_dir() else [path]:
            if file != path and file.name.endswith(speedscope.SUFFIX):
                continue
            if file.resolve() == output.resolve():
                raise SettingError(
                    f"{output} is an input, and would be lost; choose another --output"
                )
            try:
                runs.append(read_run(file))
                named += runs[-1:] * (file == path)
            except DataError as error:
                if file == path:
                    raise
                print(f"warning: left out: {error}", file=sys.stderr)
    runs = sorted((r for r in runs if r.results or r.unmeasured), key=lambda run: run.created)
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
