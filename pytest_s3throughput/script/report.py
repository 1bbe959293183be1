"""What `s3throughput run` prints and writes once the script has ended."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from ..meter.recording import Sources
from ..report import formatting, terminal
from ..report.formatting import printable
from ..results import runs
from ..results.labels import BackendKind
from ..results.result import Result, Workload
from ..results.units import format_size
from .records import Folder, LoaderRecord
from .results import Measured, measured

if TYPE_CHECKING:
    from ..backends.base import SimulatedBackend

_NO_LOADER = (
    "no batch of a torch DataLoader was seen. For another kind of loader, or a Python that ignores "
    "PYTHONPATH, use Meter().watch(loader) in the script"
)
_FLOOR = 0.7
"""The share of the measured rate that a slower day still reaches. The gate finds smaller losses."""
_LONGEST_EPOCH = 30
"""Seconds. The printed test reads only a part of a longer epoch."""


class Report:
    """`backend` is the simulator that served the folder `source`, if there was one."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Folder,
        source: str | None,
        backend: SimulatedBackend | None,
    ) -> None:
        self._script = _name_of(command)
        self._source = source
        self._notes: list[str] = []
        sources = self._take_sources(source, backend) if source and backend else Sources()
        self._loaders = measured(self._script, folder.records(), sources)
        self._results = [loader.result for loader in self._loaders if loader.result]
        faults = folder.faults()
        if not faults and not self._loaders:
            faults = [_NO_LOADER]
        self._notes += [f"NOT MEASURED: {text}" for text in faults]

    def _take_sources(self, source: str, backend: SimulatedBackend) -> Sources:
        traffic = backend.traffic()
        if not traffic:
            return Sources()
        self._notes.append(f"the simulator {formatting.served(traffic)}")
        written = backend.written()
        if written.requests:
            self._notes.append(
                f"the script wrote {format_size(written.bytes_written)} to S3; "
                "that went to a scratch area, and is not kept"
            )
        unread = f"the script read nothing of {source} through the simulator"
        warnings = () if traffic.bytes_fetched else (unread,)
        workload = Workload(source=Path(source).resolve().name, store=backend.detail)
        return Sources(workload, BackendKind.SIMULATED, backend.link_bandwidth, warnings)

    def lines(self, width: int, tokens: str | None, has_usual_link: bool) -> Iterator[str]:
        yield from self._notes
        for text, _ in terminal.summary(self._results, width):
            yield text
        for loader in self._loaders:
            yield from _about(loader)
        if self._loaders and self._loaders[0].result:
            first = self._loaders[0]
            heading = f"A test that would guard #{first.name}"
            if self._source and not has_usual_link:
                heading += ", given the same --s3-latency and --s3-bandwidth"
            yield f"\n{heading}:\n"
            yield _guard_test(first.loader, self._loaders[0].result, self._source, tokens) + "\n"

    def as_run(self) -> runs.Run:
        from ..staging.resources import describe_machine

        reasons = {
            f"{self._script} #{loader.name}": loader.loader.error
            for loader in self._loaders
            if not loader.result
        }
        if not self._loaders:
            reasons = {self._script: _NO_LOADER}
        unmeasured = [
            {"test": test, "outcome": "not measured", "reason": reason}
            for test, reason in reasons.items()
        ]
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return runs.Run(self._results, describe_machine(None), now, None, unmeasured)


def _name_of(command: Sequence[str]) -> str:
    """Return the script's name without its arguments, which may hold a secret."""
    names = [word for word in command if word.endswith(".py") and not word.startswith("-")]
    if len(command) > 2 and command[1] == "-m":
        names.append(command[2])
    name = os.path.basename(names[0] if names else command[0])
    return printable(name).replace("[", "(").replace(" #", "#")  # Those are parts of a test's ID.


def _about(loader: Measured) -> Iterator[str]:
    record = loader.loader
    place = f", made at {record.origin.place}" if record.origin else ""
    yield printable(f"#{loader.name}: {record.about.kind} over {record.about.dataset}{place}")
    if loader.result:
        for text in formatting.diagnosis(loader.result):
            yield f"  {text}"
    else:
        yield "  " + printable(f"NOT MEASURED: {record.error}")


def _guard_test(
    record: LoaderRecord, result: Result, source: str | None, tokens: str | None
) -> str:
    """Return the source of a test of one rank, in which the script's step is emulated."""
    fixtures = ["gpu_trainer", "throughput_meter"]
    markers = _markers(result)
    if source:
        fixtures.insert(0, "s3_dataset")
        markers.insert(0, f"s3_dataset(source={json.dumps(source, ensure_ascii=False)})")

    arguments = ["loader", "gpu_trainer"]
    if result.tokens_per_second:
        arguments.append(f"tokens={json.dumps(tokens or 'input_ids')}")
    epoch = result.epochs[0]
    if not epoch.complete or epoch.seconds > _LONGEST_EPOCH:
        arguments.append("seconds=10")
    elif source and record.about.length is not None:
        # It is a number, since a dataset that loses samples would agree with its own length.
        arguments.append(f"expect={record.about.length}")
    remark = ""
    if result.suggested_count:  # A threshold fails on a count that nothing confirms.
        arguments.append(result.suggested_count)
        remark = "  # Check that count= gives the samples in a batch."

    import_line, loader = _source_of_loader(record)
    place = f"  # as at {record.origin.place}" if record.origin else ""
    lines = [
        "import pytest",
        f"{import_line}\n\n",
        *(f"@pytest.mark.{marker}" for marker in markers),
        f"def test_the_loader({', '.join(fixtures)}):",
        "    # To time its making too, pass run() a function that makes it.",
        f"    loader = {loader}{place}",
        f"    throughput_meter.run({', '.join(arguments)}){remark}",
    ]
    return "\n".join(lines)


def _markers(result: Result) -> list[str]:
    unit = "tokens" if result.tokens_per_second else "samples"
    rate = (result.tokens_per_second or result.samples_per_second) / max(len(result.ranks), 1)
    rate_of_step = rate / max(1 - result.data_wait, 0.001) / (1 - (result.padding or 0))
    limits = [f"min_{unit}_per_second={_rounded(_FLOOR * rate)}", "max_regression=0.10"]
    if not result.findings:
        limits.append('forbid="all"')
    return [
        f"gpu_trainer({unit}_per_second={_rounded(rate_of_step)})",
        f"throughput({', '.join(limits)})",
    ]


def _rounded(number: float) -> str:
    """Write two significant digits, without an exponent."""
    return f"{float(f'{number:.2g}'):.12g}"


def _source_of_loader(record: LoaderRecord) -> tuple[str, str]:
    """Return the import, and the expression that makes the loader."""
    origin = record.origin
    if origin and origin.function:
        blanks = "..." if origin.needs_arguments else ""
        return f"\nfrom {origin.module} import {origin.function}", f"{origin.function}({blanks})"
    about = record.about
    arguments = [f"{about.dataset}(...)", f"batch_size={about.batch_size}"]
    if about.is_shuffled and "sampler=..." not in about.arguments:
        arguments.append("shuffle=True")
    arguments += [f"num_workers={about.workers}", *about.arguments]
    return "from torch.utils.data import DataLoader", f"DataLoader({', '.join(arguments)})"
