"""Names a result's bottleneck, with the evidence and the next thing to try, and warns of doubts."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..results.labels import BackendKind, Bottleneck, CacheState, Code, Task, TimeKind
from ..results.metrics import Figures
from ..results.result import Finding, LoaderSettings, Result, Workload, task_of
from ..results.units import format_number, format_seconds, format_size, plural
from . import LARGE_REQUEST, SATURATED, WASTE, checkpoints

NO_LATENCY = "no latency"
"""The name of the what-if in which the simulator answers at once."""

_NO_STEP = Result.accelerator
"""A result has this default label if its loop had no step."""
_FED = 0.05
"""Below this data wait, the step sets the pace."""
_NOTABLE_EDGES = 0.1
"""Waits outside the window are mentioned if they take this share of the epoch."""
_MOST_WORKERS = 256
"""A step that more workers would take to feed is no real one, such as an empty loop."""
_STRAGGLER = 0.2
"""Healthy ranks differ by less than this in the share of the time for which they are busy."""
_HELPS = 1.1
"""A what-if runs for one round, so a smaller gain may be noise."""
_UNSEEN = 4
"""If a loader waits this many times longer elsewhere than in a known client, it has another."""
_PLAIN_WAITS = ("sleep", "acquire", "flock", "lockf")
_FIRST_TO_FIX = {
    Code.CLIENT_PER_SAMPLE: Bottleneck.CPU,
    Code.IDLE_WORKERS: Bottleneck.IDLE_WORKERS,
    Code.STRAGGLER: Bottleneck.STRAGGLER,
    Code.HEAD_BEFORE_GET: Bottleneck.LATENCY,
    Code.SLOW_LISTING: Bottleneck.LATENCY,
    Code.REPEATED_GET: Bottleneck.BANDWIDTH,
    Code.READ_AHEAD_WASTE: Bottleneck.BANDWIDTH,
}
"""Findings whose fix comes before any other advice, since more workers would multiply them."""

_Cause = tuple[Bottleneck, str]
"""A bottleneck, and the advice for it."""


class Diagnosis(NamedTuple):
    bottleneck: Bottleneck
    evidence: str
    advice: str


def diagnose(result: Result) -> Diagnosis:
    if result.is_checkpoint:
        return Diagnosis(*checkpoints.diagnose(result))
    bottleneck, advice = _cause(result)
    return Diagnosis(bottleneck, _evidence(result), advice)


def more_workers(result: Result) -> str:
    """Return the name of the what-if that doubles the workers."""
    return plural(2 * LoaderSettings.of(result).workers, "worker")


def straggler_finding(result: Result) -> Finding | None:
    """Report a rank that is busy for much more of the time than another."""
    if result.is_checkpoint or result.slowest_rank is None:
        return None
    busy = [rank.own_wait + rank.own_step for rank in result.ranks]
    if max(busy) - min(busy) <= _STRAGGLER:
        return None
    slow = result.ranks[result.slowest_rank]
    part = "loader" if slow.own_wait > slow.own_step else "step"
    return Finding.of(
        Code.STRAGGLER,
        f"rank {slow.rank} on {slow.host} holds the others up: it spends "
        f"{slow.own_wait:.0%} of the time on its loader and {slow.own_step:.0%} on its "
        f"step, while another rank waits {1 - min(busy):.0%} of the time for the rest",
        f"find what slows the {part} of rank {slow.rank} on {slow.host}",
    )


def _evidence(result: Result) -> str:
    parts = [
        f"the loop spent {result.data_wait:.0%} waiting for data "
        f"and {1 - result.data_wait:.0%} in the step"
    ]
    if saves := checkpoints.evidence_in_loop(result):
        parts.append(saves)
    stalls = [finding.message for finding in result.findings if finding.code == Code.STALL]
    parts += stalls
    edges = result.time_to_first_batch + (result.wait_at_end or 0)
    if result.steady and not stalls and edges >= _NOTABLE_EDGES * result.seconds > 0:
        parts.append(
            f"outside the steady window it waited {format_seconds(edges)} "
            f"of {format_seconds(result.seconds)}"
        )
    read = result.read_seconds_per_sample
    decode = result.decode_seconds_per_sample
    if read is not None and decode is not None and read + decode:
        parts.append(
            f"workers spent {read / (read + decode):.0%} reading ({format_seconds(read)} a sample)"
            f" and {decode / (read + decode):.0%} decoding ({format_seconds(decode)})"
        )
    if result.cpu_utilization is not None:
        parts.append(f"CPU at {result.cpu_utilization:.0%} of {result.cores:g} cores")
    return "; ".join(parts)


def _cause(result: Result) -> _Cause:
    """Apply the first rule that fits. docs/measurement.md lists them in this order."""
    if advice := checkpoints.advice_for_loop(result):
        return Bottleneck.CHECKPOINT, advice
    if straggler := straggler_finding(result):
        return Bottleneck.STRAGGLER, straggler.fix
    loader = _Loader(result)
    bottleneck, advice = loader.cause()
    fixes = {finding.code: finding.fix for finding in result.findings}
    if Code.STALL in fixes and bottleneck in (Bottleneck.ACCELERATOR, Bottleneck.UNKNOWN):
        return Bottleneck.STALL, fixes[Code.STALL]
    if bottleneck == Bottleneck.ACCELERATOR or loader.is_built_in:
        return bottleneck, advice
    for code, implied in _FIRST_TO_FIX.items():
        if code in fixes:
            names_itself = code in (Code.IDLE_WORKERS, Code.STRAGGLER)
            if names_itself or bottleneck == Bottleneck.UNKNOWN:
                return implied, fixes[code]
            return bottleneck, fixes[code]
    return bottleneck, advice


class _Loader:
    """The rules that find what limits a loader, and the figures that they share, for one rank."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._settings = LoaderSettings.of(result)
        self.is_built_in = bool(self._settings.client)
        self._format = self._settings.format or Workload.of(result).format
        self._ranks = max(len(result.ranks), 1)
        self._workers = max(self._settings.workers, 1)
        self._busy_workers = min(self._workers, self._settings.busy_workers or self._workers)
        self._rate = result.samples_per_second / self._ranks
        self._has_step = result.accelerator != _NO_STEP
        self._step_rate: float | None = None
        """The samples a second that the step would take if it never waited."""
        if self._has_step:
            self._step_rate = self._rate / max(1 - result.data_wait, 1e-6)
        self._is_in_pytest = "::" in result.test  # Only a node ID has this.

    def cause(self) -> _Cause:
        result = self._result
        if self._has_step and result.data_wait < _FED:
            return Bottleneck.ACCELERATOR, self._headroom_advice()
        # This is the time that one worker has for a sample.
        pace = self._workers / self._rate
        if not self._settings.workers:  # The loader and the step take turns.
            pace *= result.data_wait
        profile = {} if self.is_built_in else _seconds_by_kind(result)
        computing = profile.get(TimeKind.COMPUTING, 0.0)
        in_s3 = profile.get(TimeKind.S3, 0.0)
        waiting = profile.get(TimeKind.WAITING, 0.0)
        # A short epoch has no reading of the CPU, but may have a profile.
        cpu = result.worker_cpu_seconds_per_sample or computing

        if waiting > max(computing, in_s3):
            return Bottleneck.WAITING, self._waiting_advice(waiting)
        are_cores_full = (result.cpu_utilization or 0.0) >= SATURATED
        if are_cores_full and (self._settings.workers or cpu >= SATURATED * pace):
            return Bottleneck.CPU, self._all_cores_advice()
        if self._busy_workers < self._workers:
            return Bottleneck.IDLE_WORKERS, (
                f"only {self._busy_workers} of {self._workers} workers have work; "
                "use smaller shards or more samples, so that there are at least "
                f"{self._workers * self._ranks} shards"
            )
        fetch_rate = (result.bytes_fetched or 0) / result.samples * self._rate
        if result.link_bandwidth and fetch_rate >= SATURATED * result.link_bandwidth:
            return Bottleneck.BANDWIDTH, (
                f"the link is full at {format_size(fetch_rate)}/s, and more workers will not help; "
                "store smaller samples, or cache them if there are several epochs"
            )

        # The built-in loader times its own reading and decoding.
        read = result.read_seconds_per_sample
        decode = result.decode_seconds_per_sample
        if read is not None and decode is not None:
            worked = read + decode
            if decode > read or cpu > SATURATED * worked:
                return Bottleneck.CPU, self._spare_cores_advice(cpu or worked)
            return self._store_cause(read, worked)

        # Of a user's loader we have the CPU time, and what the store or a profile saw.
        in_store = max(result.store_seconds_per_sample or 0, in_s3)
        gain = self._gain(NO_LATENCY)
        if gain and gain > _HELPS:
            in_store = max(in_store, pace * (1 - 1 / gain))
        is_explained = cpu + in_store >= pace / 2 or bool(profile)
        if cpu >= SATURATED * pace or (is_explained and cpu > in_store):
            return Bottleneck.CPU, self._spare_cores_advice(pace)
        if is_explained and in_store:
            return self._store_cause(min(in_store, pace), pace)
        how = "--throughput-profile" if self._is_in_pytest else "Meter(profile=True)"
        return Bottleneck.UNKNOWN, (
            f"neither the CPU nor the store, as far as can be seen, explains the wait; {how} names "
            "the line"
        )

    def _headroom_advice(self) -> str:
        if self._result.headroom is not None:
            return f"the loader keeps up, and could go {self._result.headroom:.2g} times as fast"
        how = "--throughput-headroom" if self._is_in_pytest else "run() without a step"
        return f"the loader keeps up; {how} shows by how much"

    def _waiting_advice(self, waiting: float) -> str:
        result = self._result
        where = _heaviest(result, TimeKind.WAITING) or "most of its time"
        is_uncounted = result.requests is None and result.backend != BackendKind.SIMULATED
        if is_uncounted and _opaque_waits(result) > waiting / 2:
            return (
                f"the loader waits {where}; if that is for a store, read more at a time, and "
                "otherwise remove that lock or call, or make it once"
            )
        return (
            f"the loader waits {where}, and not for S3; remove that sleep, lock or call, or make "
            "it once"
        )

    def _all_cores_advice(self) -> str:
        result = self._result
        cores_used = (result.cpu_utilization or 0) * result.cores
        per_sample = format_seconds(cores_used / result.samples_per_second)
        text = f"all cores are busy, at {per_sample} a sample"
        if self._step_rate:
            shortfall = self._step_rate / self._rate
            text += f"; this GPU needs about {math.ceil(cores_used * shortfall)} cores"
        if heaviest := _heaviest(result, TimeKind.COMPUTING):
            return f"{text}. Cut the {heaviest}, or add cores"
        tips = []
        if self._settings.decode == "pillow":
            tips.append("decode='turbo'")
        if self._format == "objects":
            tips.append("shards, which cost less CPU than a request for each sample")
        elif self._workers > 2 * result.cores:
            tips.append(f"one worker a core, not {self._workers}")
        return f"{text}. Try {', or '.join([*tips, 'smaller images', 'more cores'])}"

    def _spare_cores_advice(self, seconds: float) -> str:
        """Advise a loader whose workers compute for up to `seconds` a sample."""
        cores = math.floor(self._result.cores)
        cpu = min(seconds, self._result.worker_cpu_seconds_per_sample or seconds)
        text = f"each worker needs {format_seconds(cpu)} of CPU a sample"
        heaviest = _heaviest(self._result, TimeKind.COMPUTING)
        estimate = None
        if self._busy_workers < cores:
            wanted = min(self._workers_needed(seconds) or cores, cores)
            estimate = f"{max(wanted, self._busy_workers + 1)} workers, up to one a core"
        more = self._more_workers(estimate)
        if more is None:
            cheaper = f"cut the {heaviest}" if heaviest else "decode more cheaply"
            return f"{text}, and there are no cores to spare; {cheaper}, or add cores"
        text += f" while cores are free; try {more}"
        return f"{text}, or cut the {heaviest}" if heaviest else text

    def _store_cause(self, read: float, worked: float) -> _Cause:
        """Advise a loader whose workers wait `read` of each sample's `worked` seconds.

        Only the built-in loader has `concurrency=` and `access=`.
        """
        result = self._result
        is_large = (result.bytes_per_read or 0) >= LARGE_REQUEST
        bottleneck = Bottleneck.BANDWIDTH if is_large else Bottleneck.LATENCY
        if not self.is_built_in and (waste := _wasted_requests(result)):
            return bottleneck, waste
        estimate = "more workers"
        outcome = "would raise the rate"
        needed = self._workers_needed(worked)
        if needed is not None and needed <= _MOST_WORKERS:
            estimate = f"about {plural(needed, 'worker')}"
            has_gpu = result.gpu_utilization is not None
            outcome = "would feed this GPU" if has_gpu else "would keep the step fed"
        concurrency = self._settings.concurrency
        if is_large:
            speed = (result.bytes_delivered or 0) / result.samples / read
            state = f"reads {format_size(speed)}/s" if speed else "waits on long transfers"
            how = f"concurrency={4 * concurrency}" if self.is_built_in else "parallel ranged reads"
            remedies = [f"{how} for more connections"]
        else:
            state = f"waits {format_seconds(read)} a sample"
            how = "several requests at a time in each"
            if self.is_built_in:
                how = f"concurrency={8 * concurrency}"
            remedies = [how, self._better_layout()]
        if more := self._more_workers(estimate):
            remedies.insert(0, more)
        if len(remedies) > 1:
            remedies[-1] = f"or {remedies[-1]}"
        return bottleneck, f"each worker {state}; {', '.join(remedies)}, {outcome}"

    def _better_layout(self) -> str:
        if self._format in (None, "objects"):
            return "shards of 100 MB to 1 GB"
        if not self.is_built_in:
            return "fewer and larger reads, such as each shard from start to end"
        return "access='sequential'" if self._settings.access == "random" else "larger shards"

    def _workers_needed(self, seconds_per_sample: float) -> int | None:
        """Return the workers that would feed the step with a tenth to spare, if there is one."""
        if not self._step_rate:
            return None
        return math.ceil(seconds_per_sample * self._step_rate * 1.1)

    def _gain(self, what_if: str) -> float | None:
        rate = self._result.what_ifs.get(what_if)
        return None if rate is None else rate / self._result.samples_per_second

    def _more_workers(self, estimate: str | None) -> str | None:
        """Return the estimate, unless more workers were tried. Return None if in vain."""
        name = more_workers(self._result)
        gain = self._gain(name)
        if gain is None:
            return estimate
        if gain <= _HELPS:
            return None
        return f"{name} (measured: {format_number(self._result.what_ifs[name])} samples/s)"


def _seconds_by_kind(result: Result) -> dict[str, float]:
    """Return the profile's seconds for each sample, by `TimeKind`."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for hotspot in result.hotspots:
        for line in hotspot.lines:
            seconds[line.kind] += line.seconds_per_sample
    # A wait in curl, plain HTTP or native code is for the store, if the store was that busy.
    unseen = min(_opaque_waits(result), result.store_seconds_per_sample or 0)
    if unseen > _UNSEEN * seconds.get(TimeKind.S3, 0.0):
        seconds[TimeKind.S3] += unseen
        seconds[TimeKind.WAITING] -= unseen
    return seconds


def _opaque_waits(result: Result) -> float:
    """Return the seconds for each sample of waits that are neither sleeps nor locks."""
    return sum(
        line.seconds_per_sample
        for hotspot in result.hotspots
        for line in hotspot.lines
        if line.kind == TimeKind.WAITING and not (line.call or "").endswith(_PLAIN_WAITS)
    )


def _heaviest(result: Result, kind: TimeKind) -> str | None:
    """Describe the function with the most time of this kind, if it is one of the user's."""
    candidates = []
    for hotspot in result.hotspots:
        if lines := [line for line in hotspot.lines if line.kind == kind]:
            candidates.append((sum(line.seconds_per_sample for line in lines), hotspot, lines[0]))
    if not candidates:
        return None
    seconds, hotspot, line = max(candidates, key=lambda candidate: candidate[0])
    if not hotspot.is_own:
        return None
    return f"{format_seconds(seconds)} a sample in {hotspot.function} ({hotspot.file}:{line.line})"


def _wasted_requests(result: Result) -> str | None:
    """Describe requests or bytes that more workers would only multiply."""
    others = dict(result.requests or {})
    gets = others.pop("GET", 0)
    kind = max(others, key=lambda kind: others[kind], default=None)
    if kind and others[kind] >= max((WASTE - 1) * gets, result.samples / 4):
        remedy = "list once, and keep the keys" if kind == "LIST" else "a GET gives the size too"
        return (
            f"it sent {plural(others[kind], f'{kind} request')} beside {plural(gets, 'GET')}, "
            f"and those fetch no data; drop them ({remedy})"
        )
    if (result.read_amplification or 0) >= WASTE:
        return (
            f"it fetched {result.read_amplification:.3g} times the bytes that it delivered; lower "
            "the client's read-ahead or block size, and fetch nothing twice"
        )
    return None


# What to beware of in a result.

_NOISY = 0.15
"""Rounds that vary by more than this hide a slowdown of the usual tolerance, 10%."""
_SLOW_START = 0.25
"""A start-up that takes this share of the epoch may be why no steady rate was found."""
_SUSPECT_SPEEDUP = 1.5
"""Imports and connections that are set up in the first round explain less than this."""
_NEARLY_FULL = 0.9
"""Memory is sampled, so the true peak may be this much nearer to the limit."""


def warnings_about(result: Result, rounds_run: int) -> Iterator[str]:
    if not result.steady and result.samples_needed and task_of(result) is Task.READING:
        yield _too_short(result)
    for finding in result.findings:
        yield finding.message
    if dropped := rounds_run - len(result.rounds):
        yield (
            f"{dropped} of {rounds_run} rounds were served from a warm cache and are "
            "left out; pass a function that makes a fresh loader, or use epochs="
        )
    if warning := _uneven_rounds(result):
        yield warning
    if warning := _full_memory(result):
        yield warning


def _too_short(result: Result) -> str:
    text = (
        "too short to reach a steady state, so the rate is a lower bound; "
        f"it needs about {result.samples_needed:,} samples an epoch"
    )
    is_start_charged = result.batches_ahead is None and not LoaderSettings.of(result).client
    takes_prefetch = result.loader is None  # A script's command has no place for it.
    if (
        is_start_charged
        and takes_prefetch
        and result.time_to_first_batch > _SLOW_START * result.seconds
    ):
        text += (
            ". If the loader downloads nothing while it starts, pass prefetch=N, the most batches "
            "that it buffers"
        )
    return text


def _uneven_rounds(result: Result) -> str | None:
    rates = [figures.samples_per_second for figures in result.rounds]
    if len(rates) < 2:
        return None
    if result.cache == CacheState.UNKNOWN and min(rates[1:]) > _SUSPECT_SPEEDUP * rates[0]:
        return (
            f"later rounds ran {min(rates[1:]) / rates[0]:.1f} times as fast as the first, "
            "perhaps from a warm cache; the first is the cold one"
        )
    if len(rates) < 3:
        return None
    noise = statistics.stdev(rates) / statistics.fmean(rates)
    if noise <= _NOISY:
        return None
    more = "a larger state" if result.is_checkpoint else "more samples a round"
    return f"rounds vary by {noise:.0%}; use a quieter machine, or {more}"


def _full_memory(result: Result) -> str | None:
    peak = result.peak_memory
    limit = result.memory_limit
    if not peak or not limit or peak <= _NEARLY_FULL * limit:
        return None
    text = f"memory peaked at {format_size(peak)} of {format_size(limit)}"
    if result.is_checkpoint:
        return text
    text += "; use fewer workers"
    return f"{text}, or streaming=True" if LoaderSettings.of(result).client else text


def is_warmer(later: Figures, first: Figures) -> bool:
    """Return whether a later round was served by a cache that the first one filled."""
    if later.cache == CacheState.WARM and first.cache == CacheState.COLD:
        return True
    if later.bytes_fetched is None or not first.bytes_fetched:
        return False
    return later.bytes_fetched / later.samples < 0.5 * first.bytes_fetched / first.samples
