"""The published findings, each as a check of the results.

A claim is judged on the clients as users get them. Our tuned clients are only shown beside them.

Each condition is True, False, or None if the runs cannot tell. A run that was too short for a
steady rate is never left out: its rate is a lower bound, which proves some conditions and leaves
the others open.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pytest_s3throughput import Result
from pytest_s3throughput.results.result import LoaderSettings, Workload

CONNECTOR = "s3torchconnector"
FSSPEC = "fsspec"
_STOCK = "-stock"
# The study gives these in words, and the numbers are our reading of them.
STARVED_GPU = 0.6
NEARLY_SATURATED_GPU = 0.9
SATURATED_GPU = 0.95
LOW_CPU = 0.5
FULL_CPU = 0.9
NOTICEABLE = 0.1
"""A smaller difference is within what one round varies by."""
PUBLISHED_CORES = 32
"""The study's machine had this many vCPUs."""
_OUR_OWN_EXPERIMENT = 5
"""This experiment uses only our tuned clients, since stock ones fetch all that precedes a range."""
_VERDICTS = {True: "holds", False: "does not hold", None: "not tested here"}


class Ruling(NamedTuple):
    holds: bool | None
    figures: str = ""
    needs: str = ""
    """What the run lacked, if that is why `holds` is None."""

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.needs, self.figures]))


def _needs(what: str, figures: str = "") -> Ruling:
    return Ruling(None, figures, f"needs {what}")


def _client(run: Result) -> str:
    return (LoaderSettings.of(run).client or "").replace(_STOCK, "")


def _is_published(run: Result) -> bool:
    name = LoaderSettings.of(run).client or ""
    return _STOCK in name or name.startswith("mountpoint")


def _workers(run: Result) -> int:
    return LoaderSettings.of(run).workers


def _shard_size(run: Result) -> int:
    return Workload.of(run).shard_size or 0


def _runs_of(client: str, runs: list[Result]) -> list[Result]:
    chosen = [run for run in runs if _client(run) == client]
    return sorted(chosen, key=lambda run: (_workers(run), _shard_size(run)))


def _clients(runs: list[Result]) -> list[str]:
    return sorted({_client(run) for run in runs})


def _fastest(runs: Iterable[Result]) -> Result:
    return max(runs, key=lambda run: run.samples_per_second)


def _rate(run: Result) -> str:
    bound = "" if run.steady else ">="
    return f"{bound}{run.samples_per_second:,.0f}/s"


def _all(conditions: Iterable[bool | None]) -> bool | None:
    found = set(conditions)
    if False in found:
        return False
    return None if None in found else True


def _not(condition: bool | None) -> bool | None:
    return None if condition is None else not condition


def _if_steady(condition: bool, *runs: Result) -> bool | None:
    return condition if all(run.steady for run in runs) else None


def _gpu_reaches(share: float, run: Result) -> bool | None:
    return _if_steady((run.gpu_utilization or 0) >= share, run)


def _is_faster(ahead: Result, behind: Result) -> bool:
    """Return whether `ahead` measured noticeably more, and by more than the rounds vary."""
    slowest = min(figures.samples_per_second for figures in ahead.rounds or [ahead])
    fastest = max(figures.samples_per_second for figures in behind.rounds or [behind])
    is_noticeable = ahead.samples_per_second > (1 + NOTICEABLE) * behind.samples_per_second
    return is_noticeable and slowest > fastest


def _leads(ahead: list[Result], behind: list[Result]) -> bool | None:
    """Return whether `ahead`'s best run beats `behind`'s, or None if a lower bound hides that."""
    if _is_faster(_fastest(ahead), _fastest(behind)):
        return _if_steady(True, *behind)
    return _if_steady(False, *ahead)


def _unless_cpu_bound(holds: bool | None, figures: str, runs: Iterable[Result]) -> Ruling:
    """Rule on a claim about the store, or leave it open if one of these runs lacked cores."""
    for run in runs:
        if run.cores < PUBLISHED_CORES and (run.cpu_utilization or 0) >= FULL_CPU:
            return _needs("more cores, since the work filled them", figures)
        others = run.cpu_taken_by_others or 0
        if others > NOTICEABLE and others + (run.cpu_taken_by_test or 0) >= FULL_CPU:
            return _needs("an idle machine, since other processes filled the cores", figures)
    return Ruling(holds, figures)


def _few_workers_starve(runs: list[Result]) -> Ruling:
    few = [run for run in runs if _workers(run) <= 2]
    if not few:
        return _needs("a run with at most 2 workers")
    figures = "; ".join(
        f"{_client(run)} at {_workers(run)}: {run.gpu_utilization:.0%}" for run in few
    )
    return Ruling(_all(_not(_gpu_reaches(STARVED_GPU, run)) for run in few), f"GPU use, {figures}")


def _connector_saturates(runs: list[Result]) -> Ruling:
    many = [run for run in _runs_of(CONNECTOR, runs) if _workers(run) >= 16]
    if not many:
        return _needs("the connector at 16 workers or more")
    figures = "; ".join(
        f"{_workers(run)} workers: {run.gpu_utilization:.0%}, {_rate(run)}" for run in many
    )
    holds = _all(_gpu_reaches(NEARLY_SATURATED_GPU, run) for run in many)
    short = [run for run in many if _gpu_reaches(NEARLY_SATURATED_GPU, run) is False]
    return _unless_cpu_bound(holds, figures, short)


def _fsspec_fills_the_cores(runs: list[Result]) -> Ruling:
    by_workers = {_workers(run): run for run in _runs_of(FSSPEC, runs)}
    if not {16, 32} <= by_workers.keys():
        return _needs("fsspec at 16 and 32 workers")
    before = by_workers[16]
    after = by_workers[32]
    figures = "; ".join(
        f"{_workers(run)} workers: {_rate(run)} at {run.cpu_utilization:.0%} CPU"
        for run in (before, after)
    )
    if after.cores < PUBLISHED_CORES:
        return _needs(f"{PUBLISHED_CORES} cores, of which it is a share", figures)
    is_full = _if_steady((after.cpu_utilization or 0) >= FULL_CPU, after)
    return Ruling(_all([is_full, _leads([before], [after])]), figures)


def _cache_is_idle_at_first(runs: list[Result]) -> Ruling:
    plain = {_workers(run): run for run in _runs_of("mountpoint", runs)}
    cached = [run for run in _runs_of("mountpoint-cache", runs) if _workers(run) in plain]
    if not cached:
        return _needs("Mountpoint, with and without its cache")
    uncached = [plain[_workers(run)] for run in cached]
    ratio = statistics.geometric_mean(
        with_cache.samples_per_second / without.samples_per_second
        for with_cache, without in zip(cached, uncached, strict=True)
    )
    holds = _if_steady(abs(ratio - 1) < NOTICEABLE, *cached, *uncached)
    return Ruling(holds, f"with the cache, {ratio:.2f} times the rate")


def _later_epochs(run: Result) -> Ruling:
    later = run.epochs[1:]
    if not later or any(epoch.requests is None for epoch in later):
        return _needs(f"the requests of {_client(run)}, counted over several epochs")
    requests = sum(sum((epoch.requests or {}).values()) for epoch in later)
    lowest = min(epoch.gpu_utilization or 0 for epoch in later)
    figures = f"{_client(run)}: {requests:,} requests and {lowest:.0%} GPU after epoch 1"
    return Ruling(_all([requests == 0, _if_steady(lowest >= SATURATED_GPU, run)]), figures)


def _cache_saturates(runs: list[Result]) -> Ruling:
    if cached := _runs_of("mountpoint-cache", runs):
        return _later_epochs(cached[0])
    ours = [_later_epochs(run).figures for run in runs if _client(run).endswith("+cache")]
    figures = "; ".join(f"the plugin's own cache, {text}" for text in ours if text)
    return _needs("Mountpoint", figures)


def _others_download_again(runs: list[Result]) -> Ruling:
    shares = {
        _client(run): (run.epochs[1].bytes_fetched or 0) / run.epochs[0].bytes_fetched
        for run in runs
        if not _client(run).endswith("cache") and run.epochs[1:] and run.epochs[0].bytes_fetched
    }
    if not shares:
        return _needs("counted requests over several epochs")
    figures = "; ".join(f"{client}: {share:.0%}" for client, share in shares.items())
    holds = min(shares.values()) > 1 - NOTICEABLE
    return Ruling(holds, f"bytes of epoch 2 over epoch 1, {figures}")


def _shards_saturate(runs: list[Result]) -> Ruling:
    sizes = {_shard_size(run) for run in runs}
    if len(sizes) < 2:
        return _needs("two shard sizes")

    def busy_cores(run: Result) -> float:
        return (run.cpu_utilization or 0) * run.cores

    def is_cpu_low(run: Result) -> bool | None:
        return _if_steady(busy_cores(run) < LOW_CPU * max(PUBLISHED_CORES, run.cores), run)

    gpu = min(run.gpu_utilization or 0 for run in runs)
    cores = max(map(busy_cores, runs))
    figures = f"GPU at least {gpu:.0%}, at most {cores:.1f} cores busy, over {len(sizes)} sizes"
    holds = _all(_all([is_cpu_low(run), _gpu_reaches(SATURATED_GPU, run)]) for run in runs)
    short = [run for run in runs if _gpu_reaches(SATURATED_GPU, run) is False]
    return _unless_cpu_bound(holds, figures, short)


def _larger_shards_are_faster(runs: list[Result]) -> Ruling:
    fewest = min(map(_workers, runs))
    ends = {}
    for client in _clients(runs):
        sweep = [run for run in _runs_of(client, runs) if _workers(run) == fewest]
        if len(sweep) > 1:
            ends[client] = (sweep[0], sweep[-1])
    figures = "; ".join(
        f"{client}: {_rate(small)} at {_shard_size(small) / 1e6:g} MB, "
        f"{_rate(large)} at {_shard_size(large) / 1e6:g} MB"
        for client, (small, large) in ends.items()
    )
    if FSSPEC not in ends or len(ends) < 2:
        return _needs("two shard sizes, of fsspec and of another client", figures)
    grows = {client: _leads([large], [small]) for client, (small, large) in ends.items()}
    is_fsspec_flat = _not(grows.pop(FSSPEC))
    holds = _all([is_fsspec_flat, *grows.values()])
    return _unless_cpu_bound(holds, figures, (run for pair in ends.values() for run in pair))


def _connector_leads(runs: list[Result]) -> Ruling:
    connector = _runs_of(CONNECTOR, runs)
    rivals = [run for run in runs if _client(run) != CONNECTOR]
    if not (connector and rivals):
        return _needs("the connector and another client")
    best = [_fastest(_runs_of(client, runs)) for client in _clients(runs)]
    figures = "; ".join(f"{_client(run)}: {_rate(run)} at best" for run in best)
    holds = _leads(connector, rivals)
    if holds is False and _leads(rivals, connector) is False:
        figures += ", which is within the noise"
    return _unless_cpu_bound(holds, figures, best)


def _connector_is_fast(runs: list[Result]) -> Ruling:
    connector = _runs_of(CONNECTOR, runs)
    if not connector:
        return _needs("the connector")
    best = _fastest(connector)
    figures = f"{_rate(best)} at best, on {best.cores:g} cores"
    if best.cores < PUBLISHED_CORES:
        return _needs(f"{PUBLISHED_CORES} cores", figures)
    if best.samples_per_second > 12_000:
        return Ruling(True, figures)
    return Ruling(_if_steady(False, *connector), figures)


def _ranges_lose_the_gain(runs: list[Result]) -> Ruling:
    def by_layout(access: str) -> dict[object, Result]:
        return {
            (Workload.of(run).format, _client(run), _workers(run), _shard_size(run)): run
            for run in runs
            if Workload.of(run).access == access
        }

    by_ranges = by_layout("random")
    pairs = [
        (run, by_ranges[layout])
        for layout, run in by_layout("sequential").items()
        if layout in by_ranges
    ]
    if not pairs:
        return _needs("a format read both ways")
    figures = "; ".join(
        f"{Workload.of(ordered).format}: {_rate(ordered)} in order, {_rate(ranged)} by ranges"
        for ordered, ranged in pairs
    )
    holds = _all(_leads([ordered], [ranged]) for ordered, ranged in pairs)
    level = [ranged for ordered, ranged in pairs if _leads([ordered], [ranged]) is False]
    return _unless_cpu_bound(holds, figures, level)


Check = Callable[[list[Result]], Ruling]
_CLAIMS: dict[int, dict[str, Check]] = {
    1: {
        "Few workers starve the GPU with every client": _few_workers_starve,
        "The connector nearly saturates the GPU from 16 workers": _connector_saturates,
        "fsspec reaches about 100% CPU at 32 workers, and slows down": _fsspec_fills_the_cores,
        "Mountpoint's cache changes nothing in the first epoch": _cache_is_idle_at_first,
    },
    2: {
        "With Mountpoint's cache the GPU is saturated from epoch 2, and requests stop": (
            _cache_saturates
        ),
        "Clients without a cache download everything again": _others_download_again,
    },
    3: {
        "With sequential shards the GPU is at about 100%, and CPU use is low, at every size": (
            _shards_saturate
        ),
    },
    4: {
        "With no model, throughput grows with shard size, except for fsspec": (
            _larger_shards_are_faster
        ),
        "The connector leads": _connector_leads,
        "The connector exceeds 8,000 samples/s, and 12,000 with more workers or larger shards": (
            _connector_is_fast
        ),
    },
    5: {"Ranged reads inside a shard lose the gain of sharding": _ranges_lose_the_gain},
}
"""Each claim and its check, by the number of the experiment."""


def _rule(check: Check, runs: list[Result]) -> Ruling:
    ruling = check(runs)
    too_short = sum(not run.steady for run in runs)
    if not (too_short and ruling.figures):
        return ruling
    note = f"{too_short} of {len(runs)} runs were too short for a steady rate"
    return ruling._replace(figures=f"{ruling.figures} ({note})")


def _judge(check: Check, published: list[Result], tuned: list[Result]) -> dict[str, str]:
    if published:
        ruling = _rule(check, published)
    elif tuned:
        ruling = _needs("the stock clients or Mountpoint")
    else:
        ruling = _needs("a run of its experiment, on the simulator or a real store")
    figures = str(ruling)
    if tuned:
        beside = _rule(check, tuned)
        if beside.figures:
            figures += f". With our tuned clients, {_VERDICTS[beside.holds]}: {beside}"
    return {"verdict": _VERDICTS[ruling.holds], "figures": figures}


def check_claims(results: list[Result]) -> list[dict[str, str]]:
    """Return every claim with its verdict and figures, or none if no result is the study's."""
    experiments: dict[int, list[Result]] = {}
    for result in results:
        if match := re.search(r"(?:^|test_experiments\.py)::test_(\d)_", result.test):
            experiments.setdefault(int(match[1]), []).append(result)
    if not experiments:
        return []
    checked = []
    for number, claims in _CLAIMS.items():
        published: list[Result] = []
        tuned: list[Result] = []
        for run in experiments.get(number, []):
            if run.backend == "moto":
                continue
            if _is_published(run) or number == _OUR_OWN_EXPERIMENT:
                published.append(run)
            else:
                tuned.append(run)
        for text, check in claims.items():
            checked.append({"claim": f"{number}. {text}", **_judge(check, published, tuned)})
    return checked
