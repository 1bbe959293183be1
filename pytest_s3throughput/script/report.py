"""Turns the records of a script under `s3throughput run` into results, and shows them."""

from __future__ import annotations

import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..meter.recording import EpochRecord, Recording, Sources, Turn, combined
from ..meter.summary import summarize
from ..meter.timeline import shares_lost_to_peers
from ..report import formatting, terminal
from ..report.formatting import printable
from ..results.labels import BackendKind, Bottleneck, Code, Entry
from ..results.metrics import Figures
from ..results.result import Finding, Rank, Result, Workload
from ..results.units import format_size, plural
from ..runtime import limits
from .records import Folder, LoaderRecord, ProcessRecord, Topic

if TYPE_CHECKING:
    from ..backends.base import SimulatedBackend


TRAIN = "train"
VALIDATION = "val"
_STEP_ON_CPU = (
    "the step was not seen on a GPU, and is slow enough to hide the loader; `s3throughput check` "
    "measures the loader alone"
)
_KILLED = "the script was killed, so the figures end a little early, and findings may be missing"


@dataclass(frozen=True)
class Measured:
    """One of the script's loaders, with a name such as `train` or `val-2`."""

    name: str
    loader: LoaderRecord
    result: Result | None
    """The result, or None if the audit has voided it."""


class _Part(NamedTuple):
    """One rank's share of a loader."""

    process: ProcessRecord
    loader: LoaderRecord


def name_of(command: Sequence[str]) -> str:
    """Return the script's name without its arguments, which may hold a secret."""
    names = [word for word in command if word.endswith(".py") and not word.startswith("-")]
    if len(command) > 2 and command[1] == "-m":
        names.append(command[2])
    name = os.path.basename(names[0] if names else command[0])
    return printable(name).replace("[", "(").replace(" #", "#")  # Those are parts of a test's ID.


def roles(loaders: Sequence[LoaderRecord]) -> list[str]:
    """Tell training from validation by the optimizer, or else by autograd, names and shuffling."""
    stepped = [loader.trains for loader in loaders]
    plausible = [loader.about.has_gradients and not loader.is_evaluation for loader in loaders]
    shuffled = [
        is_plausible and loader.about.is_shuffled
        for is_plausible, loader in zip(plausible, loaders, strict=True)
    ]
    trains = next(filter(any, (stepped, shuffled)), plausible)
    return [TRAIN if is_training else VALIDATION for is_training in trains]


def measured(script: str, records: Sequence[ProcessRecord], sources: Sources) -> list[Measured]:
    """Return every loader with its result, those for training first."""
    loaders = [loader for job in _jobs(records) for loader in _loaders_of(job)]
    loaders.sort(key=lambda loader: loader[0] != TRAIN)
    found = []
    taken = Counter[str]()
    for role, parts in loaders:
        taken[role] += 1
        name = role if taken[role] == 1 else f"{role}-{taken[role]}"
        if voided := [part.loader for part in parts if part.loader.error]:
            found.append(Measured(name, voided[0], None))
        else:
            result = _result(role, parts, replace(sources, test=f"{script} #{name}"))
            found.append(Measured(name, parts[0].loader, result))
    return found


def _jobs(records: Sequence[ProcessRecord]) -> list[list[ProcessRecord]]:
    """Group the ranks together, and leave each other process alone."""
    alone = [[record] for record in records if record.ranks == 1]
    # A rank that was restarted replaces its earlier process.
    by_rank = {record.rank: record for record in records if record.ranks > 1}
    return [*alone, [by_rank[rank] for rank in sorted(by_rank)]]


def _loaders_of(job: Sequence[ProcessRecord]) -> Iterator[tuple[str, list[_Part]]]:
    """Yield each loader's role and parts. Ranks begin the loaders of one role in the same order."""
    together: defaultdict[tuple[str, int], list[_Part]] = defaultdict(list)
    for process in job:
        loaders = [loader for loader in process.loaders if loader.epochs or loader.error]
        seen = Counter[str]()
        for role, loader in zip(roles(loaders), loaders, strict=True):
            together[role, seen[role]].append(_Part(process, loader))
            seen[role] += 1
    for (role, _), parts in together.items():
        yield role, parts


def _result(role: str, parts: Sequence[_Part], sources: Sources) -> Result | None:
    by_epoch = zip(*(part.loader.epochs for part in parts), strict=False)
    epochs = [_over_ranks(parts, of_ranks) for of_ranks in by_epoch]
    most = max(epoch.figures.samples for epoch in epochs)
    kept = [epoch for epoch in epochs if epoch.figures.complete or epoch.figures.samples > most / 2]
    if role == VALIDATION:  # Its order need not be random, and its ranks do not meet.
        kept = [replace(epoch, order=None, findings=_of_validation(epoch)) for epoch in kept]
    sources = replace(
        sources,
        workload=replace(sources.workload, epochs=len(kept), ranks=len(parts)),
        warnings=(*sources.warnings, *_warnings(parts, len(epochs), len(kept))),
        memory_limit=limits.memory(),
    )
    result = summarize([Recording(Turn(), sources, tuple(kept), is_profiled=True)])
    if result and result.bottleneck == Bottleneck.ACCELERATOR and result.gpu_utilization is None:
        return replace(result, bottleneck=Bottleneck.STEP, advice=_STEP_ON_CPU)
    return result


def _of_validation(epoch: EpochRecord) -> tuple[Finding, ...]:
    return tuple(finding for finding in epoch.findings if finding.code != Code.UNEVEN_RANKS)


def _warnings(parts: Sequence[_Part], recorded: int, shown: int) -> Iterator[str]:
    passes = parts[0].loader.passes
    ranks = parts[0].process.ranks
    for part in parts:
        yield from part.loader.warnings
    if shown < passes:
        if recorded < passes:
            reason = "short, or skipped to keep the overhead low"
        else:
            reason = "short, as a sanity check is"
        yield f"{shown:,} of {passes:,} passes are shown; the rest were {reason}"
    if len(parts) < ranks:
        yield f"the figures are of {len(parts)} of {plural(ranks, 'rank')}"
    if not all(part.process.is_final for part in parts):
        yield _KILLED


def _over_ranks(parts: Sequence[_Part], epochs: Sequence[EpochRecord]) -> EpochRecord:
    if len(epochs) == 1:
        return epochs[0]
    pooled = _with_waits_for_peers(epochs)
    # Ranks wait for each other within their steps, so the shortest is the step itself.
    step = min(1 - epoch.figures.data_wait for epoch in pooled)
    ranks = tuple(
        Rank(
            rank=part.process.rank,
            host=part.process.host,
            samples=own.figures.samples,
            samples_per_second=own.figures.samples_per_second,
            own_wait=own.figures.data_wait,
            own_step=step,
            gpu_utilization=with_peers.figures.gpu_utilization,
        )
        for part, own, with_peers in zip(parts, epochs, pooled, strict=True)
    )
    return combined(pooled[0], pooled, ranks)


def _with_waits_for_peers(epochs: Sequence[EpochRecord]) -> list[EpochRecord]:
    """Count as data wait the time that each rank's steps waited for another rank's loader."""
    steps = [epoch.steps for epoch in epochs if epoch.steps]
    in_window = shares_lost_to_peers(steps, whole_epoch=False)
    in_epoch = shares_lost_to_peers(steps, whole_epoch=True)
    return [
        replace(epoch, figures=_waiting(epoch.figures, share), whole=_waiting(epoch.whole, whole))
        for epoch, share, whole in zip(epochs, in_window, in_epoch, strict=True)
    ]


def _waiting(figures: Figures, further_share: float) -> Figures:
    wait = min(1.0, figures.data_wait + further_share)
    utilization = figures.gpu_utilization
    if utilization is not None and further_share:  # A GPU that spins in an all-reduce looks busy.
        utilization = min(utilization, 1 - wait)
    account = defaultdict(float, figures.account or {})
    for_peers = min(further_share * figures.seconds, account[Entry.STEP.value])
    account[Entry.STEP.value] -= for_peers
    account[Entry.SLOWEST.value] += for_peers
    return replace(figures, data_wait=wait, gpu_utilization=utilization, account=dict(account))


# What `s3throughput run` prints and writes once the script has ended.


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
