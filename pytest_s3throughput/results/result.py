"""Results as plain data. What could not be measured is None, never 0."""

from __future__ import annotations

import functools
import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from types import UnionType
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

from .labels import BackendKind, Bottleneck, Code, Entry, Label, Outcome, Task, TimeKind
from .metrics import RATE, TOKENS, Figures, Metric, columns_for, rate_in
from .plan import Plan
from .redaction import redact
from .traffic import Request
from .units import format_seconds, format_size, plural, table

T = TypeVar("T")

_NOISE_OF_PROFILES = 0.1
"""Two profiles of the same code differ by up to this share of their time."""


@dataclass(frozen=True)
class Line:
    """One kind of time on one line. `call` is the library's function beneath it, if any."""

    line: int
    call: str | None
    kind: str
    seconds_per_sample: float

    @property
    def is_plain_wait(self) -> bool:
        return is_plain_wait(self.call)


def is_plain_wait(call: str | None) -> bool:
    """Return whether a call is a sleep or takes a lock, so that no work is done behind it."""
    return (call or "").endswith(("sleep", "acquire", "flock", "lockf", "synchronize.__enter__"))


@dataclass(frozen=True, kw_only=True)
class Hotspot:
    """A function, with the time of the library calls beneath it, summed over workers and threads.

    Attributes:
        line, call, kind: These describe its heaviest line. `kind` is 'computing',
            'waiting on S3' or 'waiting'.
        lines: Its heaviest lines.
        is_own: False for a library's function that no function of the user's has called.
    """

    function: str
    file: str
    line: int
    seconds_per_sample: float
    kind: str = TimeKind.COMPUTING
    call: str | None = None
    is_own: bool = True
    qualname: str = ""
    lines: list[Line] = field(default_factory=list, hash=False)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Change(Hotspot):
    """A hotspot beside its time in the baseline. `line`, `call` and `kind` are what grew most."""

    before: float

    @property
    def growth(self) -> float:
        return self.seconds_per_sample - self.before


@dataclass(frozen=True)
class Stack:
    """A stack of a flame graph. Each frame reads 'function (file:line)', the outermost first."""

    frames: list[str] = field(hash=False)
    kind: str
    seconds_per_sample: float


@dataclass(frozen=True)
class Check:
    """The check of one threshold, whose outcome is 'passed', 'failed' or 'not evaluated'."""

    name: str
    required: float
    measured: float | None
    outcome: str
    message: str


class Link(Label):
    """What ties a line of a change to a regression."""

    SETS = "sets"
    """It sets the setting or pins the package that `Edit.about` names."""
    PROFILED = "profiled"
    """The profile has it, in the file that `Edit.about` names."""
    CALLS = "calls"
    """It names a function that has grown."""
    ONE_OF_FEW = "one of few"
    """The change has hardly any other line."""


@dataclass(frozen=True)
class Edit:
    """A line of the change that the evidence points to. Its text is not kept, as it may be secret.

    The file is named from the top of the repository.
    """

    file: str
    line: int
    link: str
    about: str = ""
    is_removal: bool = False

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Comparison:
    """A candidate against a baseline.

    Attributes:
        verdict: 'regressed', 'unchanged', 'improved', 'inconclusive', 'incomparable' or 'new'.
        message: The verdict's figures, or its reason.
        ratio: The candidate's rate over the baseline's: the steady one, unless there is none or
            only the whole epoch regressed.
        interval: The 90% interval of `ratio`.
        baseline: Where the baseline came from.
        figures: The baseline's and the candidate's value of each main figure, by name.
        gated: Whether the verdict can fail the test: a tolerance was given, and no busy or
            different machine excuses it.
        suspect: Whether an estimate lies beyond its tolerance, though it may not be proven.
        decided_by: The name of the figure on which the verdict rests, such as 'samples_per_second'.
        values: That figure on both sides, as the statistics have it, so that it agrees with the
            change. For 'seconds', a loader has its rates over the whole epoch.
        rate_unit: What `values` count in a second, such as 'samples', if they are rates.
        notes: What `message` says beside the statistics, such as that the machine was busy.
        seconds: How long the test took to reach its verdict against a revision.
        unit: The unit of the candidate's amount, if it has one.
        changed: The loader's settings and the packages that differ, such as 'workers 4 -> 2'.
        settings, packages: The same, as each side's value by name.
        edits: The lines of the git diff that the evidence for a regression points to.
        other_edits: How many lines of that diff set none of `settings` and `packages`.
        requests: The baseline's and the candidate's requests a sample, by their kind.
        account: The baseline's and the candidate's seconds a sample, by the entry of the account.
        changes: Each function's time on both sides, ranked by growth, if both have a profile.
        stacks: The baseline's stacks, for its flame graph.

    Example:
        comparison = throughput_meter.compare(old_loader, new_loader)
        assert comparison.verdict != "regressed", comparison.message
    """

    verdict: str
    message: str
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    rounds: int = 0
    tolerance: float | None = None
    baseline: str | None = None
    figures: dict[str, list[float | None]] = field(default_factory=dict, hash=False)
    gated: bool = True
    suspect: bool = False
    decided_by: str | None = None
    values: list[float] = field(default_factory=list, hash=False, repr=False)
    rate_unit: str | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list, hash=False, repr=False)
    unit: str | None = None
    changed: list[str] = field(default_factory=list, hash=False)
    settings: dict[str, list[Any]] = field(default_factory=dict, hash=False, repr=False)
    packages: dict[str, list[Any]] = field(default_factory=dict, hash=False, repr=False)
    edits: list[Edit] = field(default_factory=list, hash=False, repr=False)
    other_edits: int = field(default=0, repr=False)
    requests: dict[str, list[float]] = field(default_factory=dict, hash=False, repr=False)
    account: dict[str, list[float]] = field(default_factory=dict, hash=False, repr=False)
    changes: list[Change] = field(default_factory=list, hash=False, repr=False)
    stacks: list[Stack] = field(default_factory=list, hash=False, repr=False)
    seconds: float | None = None

    @property
    def rate(self) -> Metric:
        """The rate that was judged: the amount's if both sides have it, or else the samples'."""
        of_amount = rate_in(self.unit or TOKENS)
        return RATE if None in self.figures.get(of_amount.name, [None]) else of_amount

    @property
    def grown_entry(self) -> str | None:
        """The entry of the account that grew most, if both sides have an account.

        More work also means more waiting for a core and for the slowest worker. Those two count
        only if nothing else has grown notably.
        """
        growth = {entry: after - before for entry, (before, after) in self.account.items()}
        least = _NOISE_OF_PROFILES * sum(before for before, _ in self.account.values())
        causes = [
            entry
            for entry in growth
            if entry not in (Entry.CORE, Entry.SLOWEST) and growth[entry] > least
        ]
        return max(causes or growth, key=growth.__getitem__, default=None)

    @property
    def grown_functions(self) -> list[Change]:
        """Those of `changes` whose time has grown by more than a profile's noise."""
        least = _NOISE_OF_PROFILES * sum(change.before for change in self.changes)
        return [change for change in self.changes if change.growth > least]

    def with_note(self, note: str) -> Comparison:
        return replace(self, message=f"{self.message}; {note}", notes=[*self.notes, note])

    def with_packages(self, packages: Sequence[Difference]) -> Comparison:
        """Return the comparison with the packages whose versions differ between its sides."""
        if not packages:
            return self
        texts = [f"{name} {old or 'absent'} -> {new or 'removed'}" for name, old, new in packages]
        return replace(
            self,
            message=f"{self.message}; packages changed: {', '.join(texts)}",
            changed=[*self.changed, *texts],
            packages={name: [old, new] for name, old, new in packages},
        )

    def __str__(self) -> str:
        against = f" against {self.baseline}" if self.baseline else ""
        return f"{self.verdict}{against}: {self.message}"


@dataclass(frozen=True)
class Finding:
    """Something amiss in the pipeline. Its message is also among the result's warnings."""

    code: str
    message: str
    """The evidence and the fix."""
    fix: str = ""
    is_new: bool = False
    """Whether there is a baseline, and it lacks this finding."""

    @classmethod
    def of(cls, code: Code, evidence: str, fix: str) -> Finding:
        return cls(code, f"{code}: {evidence}; {fix}", fix)


@dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    samples: int
    samples_per_second: float
    own_wait: float
    """The share of the epoch spent on this rank's own loader, not waiting for the others."""
    own_step: float
    gpu_utilization: float | None
    blocked_seconds: float | None = None
    save_seconds: float | None = None
    load_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Result(Figures):
    """The medians of a measurement's rounds, with their sources. docs/reference.md has each field.

    Example:
        result = meter.run(loader, step)
        print(result)  # a table, with the bottleneck
        assert result.data_wait < 0.05, result.advice
    """

    test: str = ""
    loader: str | None = None
    """For a script, which of its loaders was measured."""
    backend: str = BackendKind.NONE
    accelerator: str = "none"
    gpu_utilization_source: str | None = None
    workload: dict[str, Any] = field(default_factory=dict)
    """What was asked for. Baselines match on it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """How the loader and its client were set up."""
    cores: float = 1.0
    memory_limit: int | None = None
    inherited_memory: int | None = None
    """The part of `peak_memory` that earlier tests left in the process."""
    batches_ahead: int | None = None
    """The most batches that the loader can have read and not delivered, if that is known."""
    link_bandwidth: float | None = None
    cost_per_epoch: float | None = None
    rounds: list[Figures] = field(default_factory=list)
    warm_rounds: int = 0
    """The number of rounds that a cache served, which `rounds` leaves out."""
    warm_rates: list[float] = field(default_factory=list)
    """The samples a second of each warm round, over its whole epoch."""
    starts: list[float] = field(default_factory=list)
    """For a script, the seconds from each launch to its first batch."""
    cold_rates: list[float] = field(default_factory=list)
    """For a script, the samples a second of each launch's first read, start-up included."""
    is_cut_short: bool = False
    """Whether the figures are of the first seconds of an epoch, which the meter chose to end."""
    epochs: list[Figures] = field(default_factory=list)
    series: list[dict[str, float | None]] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    slowest_rank: int | None = None
    bottleneck: str = Bottleneck.UNKNOWN
    evidence: str = ""
    advice: str = ""
    headroom: float | None = None
    what_ifs: dict[str, float] = field(default_factory=dict)
    """Measured samples a second, by what was changed."""
    hotspots: list[Hotspot] = field(default_factory=list)
    """Empty unless a round was profiled."""
    stacks: list[Stack] = field(default_factory=list)
    startup_hotspots: list[Hotspot] = field(default_factory=list)
    startup_stacks: list[Stack] = field(default_factory=list)
    """These two are of an epoch's start-up. Their times are seconds, and not seconds a sample."""
    plan: Plan | None = None
    core_wait_per_sample: float | None = None
    """Seconds for which the profiled threads were ready and had no core. No hotspot has them."""
    request_log: list[Request] = field(default_factory=list)
    """The first requests of the first epoch."""
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    comparison: Comparison | None = None
    outcome: str | None = None
    method: int = 2
    """The format version whose definitions the figures follow. docs/ci.md has the differences."""

    @property
    def has_step(self) -> bool:
        return self.accelerator != Result.accelerator

    @property
    def failed_checks(self) -> list[str]:
        """The message of each check that has failed."""
        return [check.message for check in self.checks if check.outcome == Outcome.FAILED]

    def __repr__(self) -> str:
        if self.is_checkpoint:
            main = f"save_seconds={self.save_seconds:.3g}, load_seconds={self.load_seconds:.3g}"
        else:
            main = f"{self.samples_per_second:.1f} samples/s, data_wait={self.data_wait:.3f}"
        return f"<Result {main}, bottleneck={self.bottleneck}, backend={self.backend}>"

    def __str__(self) -> str:
        size = f"{plural(self.samples, 'sample')} in {format_seconds(self.seconds)}"
        if self.is_checkpoint:
            size = f"a checkpoint of {format_size(self.bytes_stored or 0)}"
        lines = [
            f"{self.test}: {size}" if self.test else size,
            *self._table(),
            f"backend: {self.backend}; accelerator: {self.accelerator}; cache: {self.cache}",
        ]
        if self.advice:
            lines.append(f"bottleneck: {self.bottleneck}; {self.advice}")
        if self.evidence:
            lines.append(f"evidence: {self.evidence}")
        lines += [
            f"{format_seconds(hotspot.seconds_per_sample)} {self.each} in {hotspot.function} "
            f"({hotspot.place}), {hotspot.kind}"
            for hotspot in self.hotspots[:3]
        ]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return redact("\n".join(lines))

    def _table(self) -> list[str]:
        """Return the lines of a table of the overall figures, and those of the last ten epochs."""
        columns = columns_for([self])
        shown = {name: metric for name, metric in columns.items() if metric.of(self) is not None}
        parts: list[tuple[str, Figures]] = [("overall", self)]
        if len(self.epochs) > 1:
            parts += [(f"epoch {n}", epoch) for n, epoch in enumerate(self.epochs, start=1)][-10:]
        rows = [[name, *(metric.cell(part) for metric in shown.values())] for name, part in parts]
        return table([["", *shown], *rows])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'

    def to_dict(self) -> dict[str, Any]:
        """Return the result as dicts, lists, text and numbers, as JSON takes them."""
        return asdict(self, dict_factory=_plain)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Result:
        """Return the result that `to_dict` has turned into plain data."""
        return build(cls, data)


def _plain(pairs: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value.value if isinstance(value, Label) else value for name, value in pairs}


def build(kind: type[T], data: Mapping[str, object]) -> T:
    """Make a dataclass, and those inside it, from plain data. Ignore items that have no field."""
    readers = _readers_of(kind)  # type: ignore[arg-type]
    values = {}
    for name, value in data.items():
        if name in readers:
            read = readers[name]
            values[name] = read(value) if read else value
    return kind(**values)


@functools.cache  # A history of thousands of runs asks this for each of their rounds.
def _readers_of(kind: type) -> dict[str, Callable[[Any], Any] | None]:
    return {name: _reader(hint) for name, hint in get_type_hints(kind).items()}


def _reader(hint: Any) -> Callable[[Any], Any] | None:
    """Return the function that restores a value of this type from JSON, if one is needed."""
    origin = get_origin(hint)
    if is_dataclass(hint):
        return functools.partial(build, cast(type, hint))
    if origin is tuple:
        return tuple
    read = _reader(get_args(hint)[0]) if origin in (list, UnionType) else None
    if read is None:
        return None
    if origin is list:
        return lambda items: [read(item) for item in items]
    return lambda value: read(value) if value else None  # Each union is of one type and None.


@dataclass(frozen=True)
class Workload:
    """What was measured. This is the typed form of `Result.workload`."""

    epochs: int = 1
    batches: int | None = None
    seconds: float | None = None
    ranks: int = 1
    samples: int | None = None
    sample_size: int | None = None
    seed: int | None = None
    source: str | None = None
    kind: str | None = None
    sequence_length: int | None = None
    format: str | None = None
    """None without a dataset."""
    shard_size: int | None = None
    access: str | None = None
    store: str | None = None
    faults: dict[str, float] | None = None
    client: str | None = None
    """This is set only for a stand-in, whose figures must not pass for the real client's."""
    task: str | None = None
    """None for reading."""
    method: str | None = None
    """The method of the built-in save and load."""

    @classmethod
    def of(cls, result: Result) -> Workload:
        return build(cls, result.workload)

    def to_dict(self) -> dict[str, object]:
        """Return the fields that are set, so that old baselines still match after one is added."""
        always = ["epochs", "batches", "seconds", "ranks"]
        if self.format:
            always += ["samples", "shard_size", "faults"]
        return {
            name: value for name, value in vars(self).items() if value is not None or name in always
        }


def task_of(result: Result) -> Task:
    return Task(Workload.of(result).task or Task.READING)


@dataclass(frozen=True)
class LoaderSettings:
    """How the loader was set up. This is the typed form of `Result.settings`.

    Of a user's own loader only the workers, the batch size and `arguments` are known, and
    `busy_workers` if some are idle.
    """

    workers: int = 0
    batch_size: int | None = None
    client: str | None = None
    client_options: dict[str, object] = field(default_factory=dict)
    prefetch_factor: int | None = None
    concurrency: int = 1
    streaming: bool = False
    decode: str | None = None
    format: str | None = None
    access: str | None = None
    objects: int | None = None
    pin_memory: bool = False
    busy_workers: int | None = None
    arguments: dict[str, object] = field(default_factory=dict)
    """The DataLoader's other arguments and the thread counts, as far as they could be seen."""

    @classmethod
    def of(cls, result: Result) -> LoaderSettings:
        return build(cls, result.settings)

    def buffered(self, delivered: float) -> float:
        """Return the samples in WebDataset's shuffle buffers, which grow by one for each given."""
        size = self.arguments.get(SHUFFLE_BUFFER)
        return min(size * max(self.workers, 1), delivered) if isinstance(size, int) else 0

    def to_dict(self) -> dict[str, object]:
        known = ["workers", "batch_size"]
        if self.busy_workers is not None:
            known.append("busy_workers")
        kept = {name: value for name, value in vars(self).items() if self.client or name in known}
        kept.pop("arguments", None)
        return kept | {"arguments": self.arguments} if self.arguments else kept


@dataclass(frozen=True)
class Machine:
    environment: str | None = None
    """The name on which baselines match: the hardware, unless the user gave another."""
    hardware: str = ""
    memory: int | None = None
    system: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    reference_seconds: float | None = None
    """The CPU time of a fixed workload, in a run that saves or compares."""


class Difference(NamedTuple):
    name: str
    before: object
    after: object


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> list[Difference]:
    return [
        Difference(name, before.get(name), after.get(name))
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]


SHUFFLE_BUFFER = "WebDataset shuffle buffer"
"""The name, among `LoaderSettings.arguments`, of the samples that a WebDataset shuffles at once."""


def setting_differences(before: Result, after: Result) -> list[Difference]:
    """Return the loader's settings that differ, among those that both sides have recorded."""
    old, new = (_flat_settings(result) for result in (before, after))
    found = [
        Difference(name, old[name], new[name])
        for name in new
        if name in old and old[name] != new[name] and name not in _CONSEQUENCES
    ]
    clients = [LoaderSettings.of(result) for result in (before, after)]
    if clients[0].client == clients[1].client:  # An option that is missing has its default.
        options = differences(*(settings.client_options for settings in clients))
        found += [option._replace(name=f"client_options.{option.name}") for option in options]
    return found


_CONSEQUENCES = ("busy_workers", "objects", "client_options", "arguments")
"""These settings are not compared, since they follow from other settings or only hold them."""


def _flat_settings(result: Result) -> dict[str, object]:
    settings = LoaderSettings.of(result)
    flat = result.settings | settings.arguments
    if not settings.workers:
        flat.pop("prefetch_factor", None)
    return flat


def workload_differences(before: Result, after: Result) -> list[Difference]:
    """Return the differences that leave nothing to compare between two results of one test."""
    return differences(
        {"backend": before.backend, **before.workload}, {"backend": after.backend, **after.workload}
    )


def hardware_differences(
    before: Result, before_on: Machine, after: Result, after_on: Machine
) -> list[Difference]:
    """Return the differences that leave only the counts to compare."""
    return differences(
        {"accelerator": before.accelerator, "environment": before_on.environment},
        {"accelerator": after.accelerator, "environment": after_on.environment},
    )


def series_differences(
    before: Result, before_on: Machine, after: Result, after_on: Machine
) -> list[Difference]:
    """Return the differences that keep two results of one test from being points of one series."""
    hardware = hardware_differences(before, before_on, after, after_on)
    return [*workload_differences(before, after), *hardware]
