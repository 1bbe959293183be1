"""What `s3throughput run` prints and writes once the script has ended."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..meter.recording import Sources
from ..report import formatting, terminal
from ..report.formatting import printable
from ..results.labels import BackendKind
from ..results.result import Result, Workload
from ..results.units import format_size, plural
from .records import Folder, LoaderRecord, Topic
from .results import Measured, measured, name_of

if TYPE_CHECKING:
    from ..backends.base import SimulatedBackend

_NO_LOADER = (
    "no batch of a torch DataLoader was seen. If the script has none, name the function that "
    "returns its batches, as in --loader train.py:get_batch. A Python that is started with -I, -E "
    "or -S is not seen"
)
_FLOOR = 0.5
"""The share of the measured rate that a slower machine reaches. The gate finds smaller losses."""


class Report:
    """The results of one run, and the lines about them.

    `backend` is the simulator that served the folder `source`, if there was one.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: Folder,
        source: str | None,
        backend: SimulatedBackend | None,
        exit_code: int,
    ) -> None:
        self._command = command
        self._orders = folder.orders()
        self._script = name_of(command)
        self._source = source
        self._notes: list[str] = []
        sources = self._take_sources(source, backend) if source and backend else Sources()
        self._loaders = measured(self._script, folder.records(), sources)
        self.results = [loader.result for loader in self._loaders if loader.result]
        faults = folder.notes(Topic.UNMEASURED)
        self._why_none = _NO_LOADER
        if exit_code:
            self._why_none = f"the script ended with status {exit_code} before its first batch"
        elif self._orders.loader:
            self._why_none = f"{self._orders.loader} was not called for a batch"
        if not faults and not self._loaders:
            faults = [self._why_none]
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

    def lines(self, width: int, has_usual_link: bool) -> Iterator[str]:
        yield from self._notes
        for text, _ in terminal.summary(self.results, width):
            yield text
        for loader in self._loaders:
            yield from _about(loader)
        first = next(iter(self._loaders), None)
        if first and first.result:
            heading = f"A test that would guard #{first.name}"
            if self._source and not has_usual_link:
                heading += ", given the same --s3-latency and --s3-bandwidth"
            yield f"\n{heading}:\n"
            yield self._guard_test(first.loader, first.result) + "\n"

    def _guard_test(self, record: LoaderRecord, result: Result) -> str:
        """Return the source of a test that measures this loader alone."""
        fixtures = ["throughput_meter"]
        markers = []
        if self._source:
            fixtures.insert(0, "s3_dataset")
            markers.append(f"s3_dataset(source={_quoted(self._source)})")
        limits = ["max_regression=0.10"]
        if not result.unconfirmed_count:  # A threshold fails on a count that nothing confirms.
            # The whole pass is taken, since the test may not read for long enough to beat it.
            rate = result.samples / result.seconds / max(len(result.ranks), 1)
            limits.insert(0, f"min_samples_per_second={_rounded(_FLOOR * rate)}")
        markers.append(f"throughput({', '.join(limits)})")
        arguments = [_quoted(shlex.join(self._command))]
        if loader := self._orders.loader or record.name:
            arguments.append(f"loader={_quoted(loader)}")
        if self._orders.tokens:
            arguments.append(f"tokens={_quoted(self._orders.tokens)}")
        lines = [
            "import pytest\n\n",
            *(f"@pytest.mark.{marker}" for marker in markers),
            f"def test_training_data({', '.join(fixtures)}):",
            f"    throughput_meter.script({', '.join(arguments)})",
        ]
        return "\n".join(lines)

    def unmeasured(self) -> list[dict[str, str]]:
        reasons = {
            f"{self._script} #{loader.name}": loader.loader.error
            for loader in self._loaders
            if not loader.result
        }
        if not self._loaders:
            reasons = {self._script: self._why_none}
        return [
            {"test": test, "outcome": "not measured", "reason": reason}
            for test, reason in reasons.items()
        ]


def progress_line(folder: Folder) -> str:
    """Return the figures so far of the loader that trains, or else of the first."""
    loaders = [loader for loader in measured("", folder.records(), Sources()) if loader.result]
    if not (loaders and (result := loaders[0].result)):
        return "s3throughput: no batch has been measured yet"
    return (
        f"s3throughput: #{loaders[0].name} so far: {plural(result.samples, 'sample')}, "
        f"{formatting.headline(result)}, waiting for data {result.data_wait:.0%} of the time"
    )


def _about(loader: Measured) -> Iterator[str]:
    record = loader.loader
    place = f", made at {record.place}" if record.place else ""
    yield printable(f"#{loader.name}: {record.about}{place}")
    if loader.result:
        for text in formatting.diagnosis(loader.result):
            yield f"  {text}"
    else:
        yield "  " + printable(f"NOT MEASURED: {record.error}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _rounded(number: float) -> str:
    """Write two significant digits, without an exponent."""
    return f"{float(f'{number:.2g}'):.12g}"
