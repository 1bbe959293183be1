"""Sums the recordings of one side up as a result. It reads no clock and changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..findings.bottleneck import diagnose, straggler_finding
from ..findings.doubts import is_warmer, warnings_about
from ..findings.plan import plan_for, step_rate
from ..findings.rounds import CACHE_OR_LEAK, FIX_CACHE_OR_LEAK, findings_of, may_be_cache
from ..gate.sides import CACHED
from ..profiler.hotspots import Profile
from ..results import metrics
from ..results.labels import KIND_OF_ENTRY, CacheState, Code, Entry, TimeKind
from ..results.metrics import Figures
from ..results.result import Result
from .account import adding_up
from .recording import (
    BASE,
    CANDIDATE,
    EpochRecord,
    Purpose,
    Recording,
    launches_of,
    of_side,
    problems_in,
    rounds_of,
    taken_for,
)

NO_STEP = "no step"
"""This names the what-if that gives the loader's headroom."""

Epochs = Sequence[EpochRecord]


def summarize(recordings: Sequence[Recording]) -> Result | None:
    """Return the result of these recordings, or None if no round has had a batch yet."""
    rounds = [recording for recording in recordings if recording.is_round]
    if not rounds:
        return None
    # A whole round takes the place of a glimpse, unless the glimpse has filled a cache for it.
    if rounds[0].is_glimpse and rounds[1:] and not _has_filled_cache(*rounds[:2]):
        del rounds[0]
    result = _with_launches(_result_of_rounds(rounds), recordings)
    result = _with_profile(result, recordings)
    result = _with_what_ifs(result, recordings)
    if result.gpu_utilization is not None and (rate := step_rate(result)):
        gpus = max(len(result.ranks), 1)
        result = replace(result, plan=plan_for(result, rate, gpus, rounds[0].sources.cost))
    if straggler := straggler_finding(result):
        others = [finding for finding in result.findings if finding.code != straggler.code]
        result = replace(result, findings=[straggler, *others])
    warnings = [*result.warnings, *problems_in(recordings), *warnings_about(result, len(rounds))]
    return replace(result, **diagnose(result)._asdict(), warnings=list(dict.fromkeys(warnings)))


def _result_of_rounds(rounds: Sequence[Recording]) -> Result:
    sources = rounds[0].sources
    first, *later = ([*recording.epochs, *recording.open_epochs] for recording in rounds)
    # A round that found the user's own cache filled would flatter the loader.
    cold = [first, *(epochs for epochs in later if not _is_warmer(epochs, first))]
    warm = [
        _pooled(recording.epochs) for recording in rounds[1:] if _is_warmer(recording.epochs, first)
    ]

    findings = findings_of(cold)
    by_round = _comparable_figures(cold)
    if any(finding.code == Code.RESTART_EACH_EPOCH for finding in findings):
        by_round = [[epoch.whole for epoch in epochs] for epochs in cold]  # Start-up recurs.
    of_rounds = [metrics.over_epochs(epochs) for epochs in by_round]
    of_epochs = [metrics.over_rounds(same) for same in zip(*by_round, strict=False)]
    figures = metrics.over_rounds(of_rounds)
    if figures.account:
        figures = replace(figures, account=adding_up(figures.account, figures.seconds))

    last = cold[-1][-1]
    workload = sources.workload
    settings = last.settings
    warnings = [*sources.warnings, *(text for epoch in cold[-1] for text in epoch.warnings)]
    if may_be_cache(cold):
        warnings.append(f"{CACHE_OR_LEAK}; {FIX_CACHE_OR_LEAK}")
    if stand_in := settings.client_options.get("stand_in"):
        workload = replace(workload, client=f"stand-in ({stand_in})")
        settings = replace(settings, client=workload.client)
        warnings.append(f"the mount-s3 on PATH is not Mountpoint: its file system is {stand_in}")
    cost = None
    if sources.cost and figures.requests is not None and figures.complete:
        cost = sources.cost(figures.requests, figures.bytes_fetched or 0) / len(of_epochs)
    slowest = max(last.ranks, key=lambda rank: rank.own_wait + rank.own_step, default=None)

    return Result(
        **vars(_without_unread_bytes(figures)),
        test=sources.test,
        loader=sources.loader,
        backend=sources.backend,
        accelerator=last.accelerator,
        gpu_utilization_source=last.gpu_utilization_source,
        workload=workload.to_dict(),
        settings=settings.to_dict(),
        cores=last.cores,
        memory_limit=sources.memory_limit,
        inherited_memory=sources.inherited_memory,
        link_bandwidth=sources.link_bandwidth,
        cost_per_epoch=cost,
        rounds=[_without_unread_bytes(pooled) for pooled in of_rounds],
        epochs=[_without_unread_bytes(pooled) for pooled in of_epochs],
        is_cut_short=first[0].is_cut_short,
        warm_rounds=len(warm),
        warm_rates=[max(pooled.samples, 1) / max(pooled.seconds, 1e-9) for pooled in warm],
        batches_ahead=last.batches_ahead,
        series=[point for epoch in first for point in epoch.series],
        ranks=list(last.ranks),
        slowest_rank=slowest.rank if slowest else None,
        findings=findings,
        request_log=list(first[0].request_log),
        warnings=warnings,
    )


def _with_launches(result: Result, recordings: Sequence[Recording]) -> Result:
    """Add the time to the first batch, and the first rate, of each launch of a script."""
    starts = []
    cold_rates = []
    for launch in launches_of(recordings):
        figures = launch.epochs[0].figures
        starts.append((launch.setup_seconds or 0) + figures.time_to_first_batch)
        cold_rates.append(figures.samples / figures.seconds)
    return replace(result, starts=starts, cold_rates=cold_rates)


def _has_filled_cache(glimpse: Recording, whole: Recording) -> bool:
    """Return whether the whole round was served from a cache that the glimpse had filled."""
    cold = glimpse.epochs[0].figures
    later = (*whole.epochs, *whole.open_epochs)[0].figures
    is_faster = cold.steady and later.samples_per_second > CACHED * cold.samples_per_second
    return later.cache == CacheState.WARM or (is_faster and later.cache != CacheState.COLD)


def _is_warmer(epochs: Epochs, first: Epochs) -> bool:
    if epochs and first[0].is_cut_short and epochs[0].figures.cache == CacheState.WARM:
        return True
    return bool(epochs) and is_warmer(epochs[0].figures, first[0].figures)


def _pooled(epochs: Epochs) -> Figures:
    return metrics.over_epochs([epoch.figures for epoch in epochs])


def _comparable_figures(rounds: Sequence[Epochs]) -> list[list[Figures]]:
    """Return the figures of each epoch of each round.

    If an epoch was too short for a steady rate in one round, it is given whole in all of them.
    """
    samples_needed = {
        number: epoch.figures.samples_needed
        for epochs in rounds
        for number, epoch in enumerate(epochs)
        if epoch.figures.samples_needed
    }

    def figures_of(number: int, epoch: EpochRecord) -> Figures:
        if number in samples_needed and epoch.figures.steady:
            return replace(epoch.whole, samples_needed=samples_needed[number])
        return epoch.figures

    return [[figures_of(*numbered) for numbered in enumerate(epochs)] for epochs in rounds]


def _without_unread_bytes(figures: Figures) -> Figures:
    """Take the MB/s away from a loader that read nothing from the store.

    This comes after pooling, so that a round keeps its rate if only its later epochs were cached.
    """
    is_warm_and_unseen = figures.bytes_fetched is None and figures.cache == CacheState.WARM
    if figures.bytes_fetched == 0 or is_warm_and_unseen:
        return replace(figures, bytes_per_second=None)
    return figures


def _with_profile(result: Result, recordings: Sequence[Recording]) -> Result:
    epochs = [
        epoch for recording in recordings if recording.is_profiled for epoch in recording.epochs
    ]
    if not epochs:
        return result
    profile = sum((epoch.profile for epoch in epochs if epoch.profile), Profile())
    warnings = list(result.warnings)
    if not profile.seconds:
        warnings.append("the profile is empty, since the loader took no time that can be seen")
    start_ups = [epoch.start_up_profile for epoch in epochs if epoch.start_up_profile]
    start_up = sum(start_ups, Profile())
    if result.work_per_sample and profile.seconds:
        result = _with_blocked_time_split(result, profile)
        kind, share = _behind_other_waits(result, profile)
        profile = profile.with_other_waits_as(kind, share)
        start_up = start_up.with_other_waits_as(kind, share)
    return replace(
        result,
        startup_hotspots=start_up.hotspots(),
        startup_stacks=start_up.stacks(),
        hotspots=profile.hotspots(),
        stacks=profile.stacks(),
        core_wait_per_sample=profile.core_wait / profile.samples if profile.samples else None,
        warnings=warnings,
    )


def _with_blocked_time_split(result: Result, profile: Profile) -> Result:
    """Let the stacks say which waits were for the store, where they know better than its clock.

    A request is also in flight while its reader sleeps, and only some clients' are seen at all.
    """
    entries = (Entry.STORE, Entry.WAITING, Entry.UNEXPLAINED)
    work = result.work_per_sample or {}
    blocked = sum(work.get(entry, 0.0) for entry in entries)
    if not blocked:
        return result
    in_store = max(work.get(Entry.STORE, 0.0), profile.per_sample(TimeKind.S3))
    in_store = min(in_store, blocked - profile.per_sample(TimeKind.WAITING, is_plain=True))
    share = max(0.0, in_store) / blocked

    def split(seconds: dict[str, float]) -> dict[str, float]:
        total = sum(seconds.get(entry, 0.0) for entry in entries)
        parts: dict[str, float] = dict(
            zip(entries, (share * total, (1 - share) * total, 0.0), strict=True)
        )
        return adding_up({**seconds, **parts}, sum(seconds.values()))

    return replace(result, account=split(result.account or {}), work_per_sample=split(work))


def _behind_other_waits(result: Result, profile: Profile) -> tuple[TimeKind, float]:
    """Return the kind of time that the account has most of, beyond what the stacks show.

    A wait for ffmpeg is thus computing, and a wait for `aws s3 cp` may be for the store. With the
    kind comes the share of those waits in which the hidden work did not lack a core.
    """
    work = result.work_per_sample or {}
    unseen = {
        kind: work.get(entry, 0.0) - profile.per_sample(kind, is_plain=entry is Entry.WAITING)
        for entry, kind in KIND_OF_ENTRY.items()
    }
    other_waits = profile.per_sample(TimeKind.WAITING)
    other_waits -= profile.per_sample(TimeKind.WAITING, is_plain=True)
    kind = max(unseen, key=unseen.__getitem__)
    without_core = max(0.0, work.get(Entry.CORE, 0.0) - profile.core_wait / profile.samples)
    hidden = unseen[kind] + without_core
    if kind is TimeKind.WAITING or unseen[kind] <= 0 or hidden <= other_waits / 4:
        return TimeKind.WAITING, 1.0
    return kind, unseen[kind] / hidden


def _with_what_ifs(result: Result, recordings: Sequence[Recording]) -> Result:
    rates = {
        recording.turn.side: _pooled(recording.epochs).samples_per_second
        for recording in taken_for(Purpose.WHAT_IF, recordings)
        if recording.epochs
    }
    alone = rates.pop(NO_STEP, None)
    headroom = alone / result.samples_per_second if alone else None
    return replace(result, what_ifs=rates, headroom=headroom)


def summarize_pair(recordings: Sequence[Recording]) -> tuple[Result, Result] | None:
    """Return the base's result and the candidate's, from the rounds that both sides have run."""
    pairs = min(len(rounds_of(recordings, side)) for side in (BASE, CANDIDATE))
    paired = [
        recording
        for recording in recordings
        if not recording.is_round or recording.turn.number < pairs
    ]
    before = summarize(of_side(paired, BASE))
    after = summarize(of_side(paired, CANDIDATE))
    return (before, after) if before and after else None
