"""The published findings, each as a check of the results.

A check returns whether the finding holds, or None if this run cannot tell, and the figures. It is
made on the clients as users get them, and again on our tuned forms, which are only shown.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterable

from pytest_s3throughput import Result
from pytest_s3throughput.results.result import LoaderSettings, Workload

Finding = tuple[bool | None, str]
CONNECTOR, FSSPEC = "s3torchconnector", "fsspec"
STARVED, NEARLY_SATURATED, SATURATED = 0.6, 0.9, 0.95
LOW_CPU, FULL_CPU = 0.5, 0.9
NOTICEABLE = 0.1
PUBLISHED_CORES = 32
_STOCK = "-stock"
_VERDICTS = {True: "holds", False: "does not hold", None: "not tested here"}
_CLAIMS: list[tuple[int, str, Callable[[list[Result]], Finding]]] = []


def _claim(experiment: int, text: str) -> Callable[[Callable[[list[Result]], Finding]], None]:
    return lambda check: _CLAIMS.append((experiment, text, check))


def _client(run: Result) -> str:
    return (LoaderSettings.of(run).client or "").replace(_STOCK, "")


def _is_published(run: Result) -> bool:
    name = LoaderSettings.of(run).client or ""
    return _STOCK in name or name.startswith("mountpoint")


def _workers(run: Result) -> int:
    return LoaderSettings.of(run).workers


def _shard(run: Result) -> int:
    return Workload.of(run).shard_size or 0


def _of(runs: list[Result], client: str) -> list[Result]:
    mine = [run for run in runs if _client(run) == client]
    return sorted(mine, key=lambda run: (_workers(run), _shard(run)))


def _clients(runs: list[Result]) -> list[str]:
    return sorted({_client(run) for run in runs})


def _listed(parts: Iterable[str]) -> str:
    return "; ".join(parts)


def _fills_the_cores(runs: Iterable[Result]) -> bool:
    """On a machine with fewer than the published one."""
    return any(r.cores < PUBLISHED_CORES and (r.cpu_utilization or 0) >= FULL_CPU for r in runs)


def _unless_cpu_bound(holds: bool | None, figures: str, runs: Iterable[Result]) -> Finding:
    """For a finding about the store, of which such runs say nothing."""
    if _fills_the_cores(runs):
        return None, f"needs more cores, since the work filled them; {figures}"
    return holds, figures


def _leads(ahead: Result, behind: Result) -> bool:
    """By more than their rounds vary, and than one round may."""
    rates = [[one.samples_per_second for one in run.rounds or [run]] for run in (ahead, behind)]
    is_noticeable = ahead.samples_per_second > (1 + NOTICEABLE) * behind.samples_per_second
    return is_noticeable and min(rates[0]) > max(rates[1])


@_claim(1, "Few workers starve the GPU with every client")
def _(runs: list[Result]) -> Finding:
    few = [run for run in runs if _workers(run) <= 2]
    if not few:
        return None, "needs a run with at most 2 workers"
    figures = _listed(f"{_client(r)} at {_workers(r)}: {r.gpu_utilization:.0%}" for r in few)
    return all((run.gpu_utilization or 0) < STARVED for run in few), f"GPU use, {figures}"


@_claim(1, "The connector nearly saturates the GPU from 16 workers")
def _(runs: list[Result]) -> Finding:
    many = [run for run in _of(runs, CONNECTOR) if _workers(run) >= 16]
    if not many:
        return None, "needs the connector at 16 workers or more"
    figures = _listed(
        f"{_workers(r)} workers: {r.gpu_utilization:.0%}, {r.samples_per_second:.0f}/s"
        for r in many
    )
    short = [run for run in many if (run.gpu_utilization or 0) < NEARLY_SATURATED]
    return _unless_cpu_bound(not short, figures, short)


@_claim(1, "fsspec reaches about 100% CPU at 32 workers, and slows down")
def _(runs: list[Result]) -> Finding:
    by_workers = {_workers(run): run for run in _of(runs, FSSPEC)}
    if not {16, 32} <= by_workers.keys():
        return None, "needs fsspec at 16 and 32 workers"
    before, after = by_workers[16], by_workers[32]
    figures = _listed(
        f"{_workers(r)} workers: {r.samples_per_second:.0f}/s at {r.cpu_utilization:.0%} CPU"
        for r in (before, after)
    )
    if after.cores < PUBLISHED_CORES:
        return None, f"needs {PUBLISHED_CORES} cores, of which it is a share; {figures}"
    return _leads(before, after) and (after.cpu_utilization or 0) >= FULL_CPU, figures


@_claim(1, "Mountpoint's cache changes nothing in the first epoch")
def _(runs: list[Result]) -> Finding:
    plain = {_workers(run): run.samples_per_second for run in _of(runs, "mountpoint")}
    cached = [run for run in _of(runs, "mountpoint-cache") if _workers(run) in plain]
    if not cached:
        return None, "needs Mountpoint, with and without its cache"
    ratio = statistics.geometric_mean(r.samples_per_second / plain[_workers(r)] for r in cached)
    return abs(ratio - 1) < NOTICEABLE, f"with the cache, {ratio:.2f} times the rate"


def _later_epochs(run: Result) -> tuple[bool | None, str]:
    later = run.epochs[1:]
    if not later or any(epoch.requests is None for epoch in later):
        return None, f"{_client(run)}: requests were not counted over several epochs"
    requests = sum(sum((epoch.requests or {}).values()) for epoch in later)
    lowest = min(epoch.gpu_utilization or 0 for epoch in later)
    figures = f"{_client(run)}: {requests:,} requests and {lowest:.0%} GPU after epoch 1"
    return requests == 0 and lowest >= SATURATED, figures


@_claim(2, "With Mountpoint's cache the GPU is saturated from epoch 2, and requests stop")
def _(runs: list[Result]) -> Finding:
    if cached := _of(runs, "mountpoint-cache"):
        return _later_epochs(cached[0])
    ours = [_later_epochs(run)[1] for run in runs if _client(run).endswith("+cache")]
    return None, _listed(
        ["needs Mountpoint", *(f"the plugin's own cache, {text}" for text in ours)]
    )


@_claim(2, "Clients without a cache download everything again")
def _(runs: list[Result]) -> Finding:
    shares = {
        _client(run): (run.epochs[1].bytes_fetched or 0) / run.epochs[0].bytes_fetched
        for run in runs
        if not _client(run).endswith("cache") and run.epochs[1:] and run.epochs[0].bytes_fetched
    }
    if not shares:
        return None, "needs counted requests over several epochs"
    figures = _listed(f"{client}: {share:.0%}" for client, share in shares.items())
    return min(shares.values()) > 1 - NOTICEABLE, f"bytes of epoch 2 over epoch 1, {figures}"


@_claim(3, "With sequential shards the GPU is at about 100%, and CPU use is low, at every size")
def _(runs: list[Result]) -> Finding:
    if len(sizes := {_shard(run) for run in runs}) < 2:
        return None, "needs two shard sizes"
    gpu = min(run.gpu_utilization or 0 for run in runs)
    cores = max((run.cpu_utilization or 0) * run.cores for run in runs)
    figures = f"GPU at least {gpu:.0%}, at most {cores:.1f} cores busy, over {len(sizes)} sizes"
    is_low = cores < LOW_CPU * max(PUBLISHED_CORES, runs[0].cores)
    short = [run for run in runs if (run.gpu_utilization or 0) < SATURATED]
    return _unless_cpu_bound(is_low and not short, figures, short)


@_claim(4, "With no model, throughput grows with shard size, except for fsspec")
def _(runs: list[Result]) -> Finding:
    fewest = min(map(_workers, runs))
    sweeps = {c: [r for r in _of(runs, c) if _workers(r) == fewest] for c in _clients(runs)}
    ends = {client: (sweep[0], sweep[-1]) for client, sweep in sweeps.items() if sweep[1:]}
    if not ends.keys() - {FSSPEC}:
        return None, "needs two shard sizes, and a client other than fsspec"
    holds = all(_leads(large, small) != (c == FSSPEC) for c, (small, large) in ends.items())
    figures = _listed(
        f"{client}: {small.samples_per_second:,.0f}/s at {_shard(small) / 1e6:g} MB, "
        f"{large.samples_per_second:,.0f}/s at {_shard(large) / 1e6:g} MB"
        for client, (small, large) in ends.items()
    )
    return _unless_cpu_bound(holds, figures, (run for pair in ends.values() for run in pair))


@_claim(4, "The connector leads")
def _(runs: list[Result]) -> Finding:
    best = {c: max(_of(runs, c), key=lambda run: run.samples_per_second) for c in _clients(runs)}
    if CONNECTOR not in best or len(best) < 2:
        return None, "needs the connector and another client"
    figures = _listed(f"{c}: {run.samples_per_second:,.0f}/s at best" for c, run in best.items())
    rival = max(best.keys() - {CONNECTOR}, key=lambda client: best[client].samples_per_second)
    holds = _leads(best[CONNECTOR], best[rival])
    figures += ", which is within the noise" * (
        not holds and not _leads(best[rival], best[CONNECTOR])
    )
    return _unless_cpu_bound(holds, figures, best.values())


@_claim(4, "The connector exceeds 8,000 samples/s, and 12,000 with more workers or larger shards")
def _(runs: list[Result]) -> Finding:
    if not (connector := _of(runs, CONNECTOR)):
        return None, "needs the connector"
    best = max(connector, key=lambda run: run.samples_per_second)
    figures = f"{best.samples_per_second:,.0f}/s at best, on {best.cores:g} cores"
    if best.cores < PUBLISHED_CORES:
        return None, f"needs {PUBLISHED_CORES} cores; {figures}"
    return best.samples_per_second > 12_000, figures


@_claim(5, "Ranged reads inside a shard lose the gain of sharding")
def _(runs: list[Result]) -> Finding:
    found = {
        (
            Workload.of(r).format,
            _client(r),
            _workers(r),
            _shard(r),
            Workload.of(r).access,
        ): r
        for r in runs
    }
    pairs = [
        (run, found[ranged])
        for key, run in found.items()
        if key[-1] == "sequential" and (ranged := (*key[:-1], "random")) in found
    ]
    if not pairs:
        return None, "needs a format read both ways"
    figures = _listed(
        f"{Workload.of(a).format}: {a.samples_per_second:,.0f}/s in order, "
        f"{b.samples_per_second:,.0f}/s by ranges"
        for a, b in pairs
    )
    level = [ranged for ordered, ranged in pairs if not _leads(ordered, ranged)]
    return _unless_cpu_bound(not level, figures, level)


def _checked(check: Callable[[list[Result]], Finding], runs: list[Result]) -> Finding:
    usable = [run for run in runs if run.steady and run.backend != "moto"]
    holds, figures = check(usable) if usable else (None, "the experiment gave no steady run")
    if usable and len(usable) < len(runs):
        figures += f" ({len(runs) - len(usable)} of {len(runs)} runs were too short to count)"
    return holds, figures


def check_claims(results: list[Result]) -> list[dict[str, str]]:
    experiments: dict[int, list[Result]] = {}
    for result in results:
        if match := re.search(r"(?:^|test_experiments\.py)::test_(\d)_", result.test):
            experiments.setdefault(int(match[1]), []).append(result)
    checked = []
    for number, text, check in _CLAIMS if experiments else ():
        runs = experiments.get(number, [])
        # The fifth is our own, and a stock reader fetches all that lies before a range.
        published = [run for run in runs if _is_published(run) or number == 5]
        tuned = [run for run in runs if not _is_published(run) and number != 5]
        holds, figures = _checked(check, published)
        if tuned and not published:
            figures = "needs the stock clients or Mountpoint"
        if tuned and re.search(r"\d[%/]", (beside := _checked(check, tuned))[1]):
            figures += f". With our tuned clients, {_VERDICTS[beside[0]]}: {beside[1]}"
        checked.append(
            {"claim": f"{number}. {text}", "verdict": _VERDICTS[holds], "figures": figures}
        )
    return checked
