"""The report's plots, as inline SVG drawn by Matplotlib."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import re
import statistics
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..gate.statistics import t_quantile
from ..results.labels import Entry
from ..results.metrics import METRICS, RATE, SAVE, Metric
from ..results.result import LoaderSettings, Result, Workload, series_differences
from ..results.runs import Run
from ..results.units import format_size, size_label
from ..results.versions import as_baseline
from . import formatting
from .timeline import Timeline

_MAX_LINES = 6
"""The palette has this many colours."""
_MAX_BARS = 16
"""More bars would make a plot taller than its neighbours."""
_MAX_COMMIT_TICKS = 8
"""More labels would overlap."""
_MAX_MARKED_RUNS = 60
"""With more runs, the markers and error bars of a history would hide its line."""
_LABEL_WIDTH = 30
"""A longer line of a label would leave too little room for its plot."""
_INK = "#000001"
_PAPER = "#000002"
_RULE = "#000003"
_CAUTION = "#000004"
_THEMED = {_INK: "--ink", _PAPER: "--paper", _RULE: "--rule", _CAUTION: "--caution"}
"""Matplotlib takes only fixed colours, so these stand in for the page's, which follow its theme."""
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "savefig.facecolor"), _PAPER),
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _RULE,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_ENTRY_COLOURS: dict[str, str] = {
    Entry.BUILDING: "#7a4b8f",
    Entry.STARTING_WORKERS: "#cc79a7",
    Entry.FIRST_BATCH: "#e8b7d4",
    Entry.STORE: "#0072b2",
    Entry.COMPUTING: "#e69f00",
    Entry.GARBAGE_COLLECTION: "#8c6d31",
    Entry.HAND_OVER: "#f0e442",
    Entry.CORE: "#d55e00",
    Entry.WAITING: "#b4b9bf",
    Entry.SLOWEST: "#56b4e9",
    Entry.STEP: "#009e73",
    Entry.UNEXPLAINED: "#6b737c",
}
_MARKERS = "osD^vP"
_SWEPT = {
    RATE: "Throughput",
    METRICS["gpu_utilization"]: "GPU use",
    METRICS["cpu_utilization"]: "CPU use",
}


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str
    note: str = ""


@dataclass(frozen=True)
class _Axis:
    """A setting that a matrix sweeps."""

    name: str
    value: Callable[[Result], int]
    label: Callable[[int], str]
    in_test_id: Callable[[int], str]


_WORKERS = _Axis("workers", lambda result: LoaderSettings.of(result).workers, str, "w{}".format)
_SHARDS = _Axis(
    "shard size",
    lambda result: Workload.of(result).shard_size or 0,
    lambda size: format_size(size) if size else "objects",
    lambda size: size_label(size) if size else "objects",
)


def _wrapped(name: str) -> str:
    """Break a label into lines. A very long one loses its middle, as names differ at their ends."""
    return "\n".join(textwrap.wrap(formatting.shortened(name, 3 * _LABEL_WIDTH), _LABEL_WIDTH))


def _legend_label(name: str) -> str | None:
    """Return the label of a series. The space keeps Matplotlib from hiding a leading underscore."""
    return None if name in ("", "-") else f" {_wrapped(name)}"


def _axes_for_bars(results: Sequence[Result], margin: float) -> Axes:
    """Return axes with a row for each result, named without the parts that all names have."""
    variants = [formatting.variant(result).split("-") for result in results]
    shared = set.intersection(*map(set, variants))
    own = [[part for part in parts if part not in shared] or parts for parts in variants]
    names = [_wrapped("-".join(parts)) for parts in own]
    lines = max(name.count("\n") + 1 for name in names)
    axes = _new_axes(height=margin + (0.08 + 0.12 * lines) * len(names))
    axes.set_yticks(range(len(names)), names, fontsize=7)
    axes.grid(False)
    return axes


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        yield


def _new_axes(height: float = 3.0, width: float = 4.4) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").subplots()


def _finished(axes: Axes, title: str, results: Sequence[Result], notes: Sequence[str]) -> Plot:
    """Return what was drawn as SVG, with its legend, and marked with the results' stand-ins."""
    figure = cast(Figure, axes.figure)
    _, labels = axes.get_legend_handles_labels()
    if labels:  # The legend goes beneath the plot, in as many columns as fit.
        lines = "\n".join(labels).splitlines()
        longest = max(map(len, lines))
        columns = 1 if longest > 31 else 2 if longest >= 12 else 3
        figure.legend(loc="outside lower center", ncols=columns)
        rows = math.ceil(len(lines) / min(columns, 2))
        figure.set_figheight(figure.get_figheight() + 0.17 * rows)
    axes.set_title(formatting.stand_ins(results), loc="right", fontsize=8, color=_CAUTION)
    output = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(output, format="svg", metadata=no_metadata)
    svg = "<svg" + output.getvalue().partition("<svg")[2]
    svg = re.sub(f"(?<=: )({'|'.join(_THEMED)})", lambda found: f"var({_THEMED[found[0]]})", svg)
    return Plot(title, svg, " ".join(notes))


def _margin(result: Result, metric: Metric) -> float:
    """Return half the width of the 90% interval over the rounds."""
    values = [metric.of(figures) for figures in result.rounds]
    if len(values) < 2 or None in values:
        return 0.0
    error: float = statistics.stdev(values) / math.sqrt(len(values))
    return t_quantile(0.95, len(values) - 1) * error


def _lines(results: Sequence[Result], axis: _Axis) -> dict[str, list[Result]]:
    """Group the results that differ in nothing but the axis, with the fastest group first."""
    lines: dict[str, list[Result]] = {}
    for result in results:
        own = axis.in_test_id(axis.value(result))
        parts = [part for part in formatting.variant(result).split("-") if part != own]
        lines.setdefault("-".join(parts), []).append(result)
    swept = [name for name, line in lines.items() if len(line) > 1]
    swept.sort(key=lambda name: -max(map(RATE.of, lines[name])))
    return {name: sorted(lines[name], key=axis.value) for name in swept}


def _sweep(lines: dict[str, list[Result]], axis: _Axis, metric: Metric) -> Plot:
    shown = dict(sorted(list(lines.items())[:_MAX_LINES]))
    results = [result for line in shown.values() for result in line]
    places = sorted({axis.value(result) for result in results})
    checks = [check for result in results for check in result.checks]

    axes = _new_axes()
    for (name, line), colour, marker in zip(shown.items(), _COLOURS, _MARKERS, strict=False):
        known = [result for result in line if metric.of(result) is not None]
        x = [places.index(axis.value(result)) for result in known]
        y = [metric.of(result) for result in known]
        margins = [_margin(result, metric) for result in known]
        label = _legend_label(name)
        axes.errorbar(x, y, margins, color=colour, marker=marker, ms=5, capsize=3, label=label)
        for at, value, result in zip(x, y, known, strict=True):
            if not result.steady:
                axes.plot(at, value, marker=marker, ms=5, color=colour, mfc=_PAPER, zorder=5)
    for required in {check.required for check in checks if check.name == metric.threshold}:
        axes.axhline(required, color=_INK, ls="--", lw=1, label="threshold")
    axes.set_xticks(range(len(places)), [axis.label(place) for place in places])
    axes.tick_params(axis="x", labelrotation=45 if len(places) > 6 and axis is _SHARDS else 0)
    axes.set_xlabel(axis.name)
    if metric is RATE:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.set_ylabel("samples/s")
    else:
        axes.set_ylim(0, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    notes = []
    if len(shown) < len(lines):
        notes.append(f"The fastest {len(shown)} of {len(lines)} series.")
    if any(len(result.rounds) > 1 for result in results):
        notes.append("Bars: 90% interval over rounds.")
    if not all(result.steady for result in results):
        notes.append("A hollow mark is a lower bound, from too short a run.")
    return _finished(axes, f"{_SWEPT[metric]} against {axis.name}", results, notes)


def _over_time(results: Sequence[Result], field: str, title: str, unit: str) -> Plot:
    shown = results[:_MAX_LINES]

    axes = _new_axes()
    for result, colour in zip(shown, _COLOURS, strict=False):
        times = [point["time"] or 0 for point in result.series]
        values = [point[field] or 0 for point in result.series]
        label = _legend_label(formatting.variant(result))
        axes.step([0, *times], [values[0], *values], color=colour, lw=1.2, label=label)
        for before, after in itertools.pairwise(result.series):
            if before["epoch"] != after["epoch"]:
                axes.axvline(before["time"] or 0, color=colour, ls=":", lw=1)
    axes.set(xlabel="seconds into the first round", ylabel=unit)
    axes.set_ylim(bottom=0)

    notes = []
    if any(len(result.epochs) > 1 for result in shown):
        notes.append("Dotted lines: a new epoch.")
    if len(shown) < len(results):
        notes.append(f"The first {len(shown)} of {len(results)} results.")
    return _finished(axes, title, shown, notes)


def _shares_of_time(result: Result) -> dict[str, float]:
    """Return the shares of the account. Without one, only the step is told from the wait."""
    account = result.account or {}
    seconds = {entry: time for entry, time in account.items() if time > 0}
    if not seconds:
        return {Entry.STEP: 1 - result.data_wait, "waiting for data": result.data_wait}
    return {entry: time / sum(seconds.values()) for entry, time in seconds.items()}


def _time_spent(results: Sequence[Result]) -> Plot:
    shown = sorted(results, key=lambda result: -result.data_wait)[:_MAX_BARS]
    shares = [_shares_of_time(result) for result in shown]
    axes = _axes_for_bars(shown, margin=1.1)
    left = [0.0 for _ in shown]
    for entry in dict.fromkeys([*Entry, *itertools.chain(*shares)]):
        widths = [share.get(entry, 0) for share in shares]
        if any(widths):
            colour = _ENTRY_COLOURS.get(entry, "#999")
            label = _legend_label(str(entry))
            axes.barh(range(len(shown)), widths, left=left, color=colour, label=label)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))

    note = f"The {len(shown)} of {len(results)} that wait most."
    return _finished(axes, "Where the time goes", shown, [note] if results[_MAX_BARS:] else [])


def _checkpoint_times(results: Sequence[Result]) -> Plot:
    shown = sorted(results, key=lambda result: -result.seconds)[:_MAX_BARS]
    blocked = [result.blocked_seconds or 0 for result in shown]
    saves = [result.save_seconds or 0 for result in shown]
    loads = [result.load_seconds or 0 for result in shown]

    axes = _axes_for_bars(shown, margin=1.3)
    rows = range(len(shown))
    axes.barh(rows, saves, color=_COLOURS[4], label="background")
    axes.barh(rows, blocked, color=_COLOURS[1], label="blocked")
    axes.barh(rows, loads, left=saves, color=_COLOURS[0], label="load")
    axes.set_xlabel("seconds")

    note = f"The slowest {len(shown)} of {len(results)}."
    return _finished(axes, "Save and load", shown, [note] if results[_MAX_BARS:] else [])


def _history(results: Sequence[Result], runs: Sequence[Run]) -> Plot | None:
    """Plot each result across the runs that measured the same, unless only the last did."""
    metric = SAVE if results[0].is_checkpoint else RATE

    def in_run(latest: Result, run: Run) -> Result | None:
        for result in run.results:
            if result.test == latest.test:
                saved = as_baseline(result, latest)
                if not series_differences(saved, run.machine, latest, runs[-1].machine):
                    return result
        return None

    shown = results[:_MAX_LINES]
    shown_runs: list[Run] = []
    lines: list[dict[int, Result]] = [{} for _ in shown]
    for run in runs:
        points = [in_run(latest, run) for latest in shown]
        for line, point in zip(lines, points, strict=True):
            if point:
                line[len(shown_runs)] = point
        if any(points):
            shown_runs.append(run)
    if all(len(line) < 2 for line in lines):
        return None

    has_marks = len(shown_runs) <= _MAX_MARKED_RUNS

    axes = _new_axes()
    for latest, line, colour, marker in zip(shown, lines, _COLOURS, _MARKERS, strict=False):
        x = list(line)
        y = [metric.of(result) for result in line.values()]
        label = _legend_label(formatting.variant(latest))
        if has_marks:
            bars = [_margin(result, metric) for result in line.values()]
            axes.errorbar(x, y, bars, color=colour, marker=marker, ms=4, capsize=2, label=label)
        else:
            axes.plot(x, y, color=colour, lw=0.8, label=label)
    ticks = range(len(shown_runs) - 1, -1, -math.ceil(len(shown_runs) / _MAX_COMMIT_TICKS))
    axes.set_xticks(ticks, [_run_name(shown_runs[at]) for at in ticks], rotation=45, ha="right")
    axes.set_ylabel("samples/s" if metric is RATE else "seconds to save")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)

    notes = [f"{len(shown_runs):,} runs on the same hardware, backend and workload."]
    if has_marks:
        notes.append("Bars: 90% interval over rounds.")
    return _finished(axes, "History across commits", results, notes)


def _run_name(run: Run) -> str:
    """Return the start of the commit's hash, or without one the day and time of the run."""
    if run.commit and len(run.commit) >= 40:
        return formatting.printable(run.commit[:7])
    return run.created[5:16]


@_styled()
def curve_of(timeline: Timeline) -> Plot | None:
    """Plot the rate in commit order. Each change has the number that it has in the page's list."""
    commits = timeline.commits
    places = {point.commit: place for place, point in enumerate(commits)}
    rates = {
        place: point.relative_rate for place, point in enumerate(commits) if point.relative_rate
    }
    skipped = [place for place, point in enumerate(commits) if point.skipped]
    if not rates:
        return None

    axes = _new_axes(height=3.4, width=10.0)
    axes.plot([*rates], [*rates.values()], color=_COLOURS[0], marker="o", ms=4)
    top = 1.2 * max(rates.values())
    for number, entry in enumerate(timeline.changes, start=1):
        ends = (places[entry.before], places[entry.commit])
        colour = _COLOURS[1] if entry.direction == "slower" else _COLOURS[2]
        axes.axvspan(*ends, color=colour, alpha=0.2, lw=0)
        axes.text(sum(ends) / 2, 0.93 * top, str(number), ha="center", weight="bold")
    if skipped:
        heights = [0.03 * top for _ in skipped]
        axes.plot(skipped, heights, "x", color=_INK, label="cannot run")
    ticks = range(0, len(commits), math.ceil((len(commits) - 1) / (2 * _MAX_COMMIT_TICKS)))
    names = [commits[place].commit[:7] for place in ticks]
    axes.set_xticks(ticks, names, rotation=45, ha="right")
    axes.set_ylim(0, top)
    axes.set_ylabel(f"rate, relative to {commits[min(rates)].commit[:7]}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))

    note = (
        "Dots are measured commits. Each was compared side by side with another, and the curve "
        "multiplies those ratios, so their errors add up."
    )
    return _finished(axes, "The rate in commit order", [], [note])


@_styled()
def plots_for(results: Sequence[Result], runs: Sequence[Run]) -> list[Plot]:
    """Return the plots of one test function's results, which all have the same sources."""
    plots = []
    for axis in (_WORKERS, _SHARDS):
        lines = _lines(results, axis)
        for metric in _SWEPT:
            if any(metric.of(result) is not None for line in lines.values() for result in line):
                plots.append(_sweep(lines, axis, metric))
    traced = [result for result in results if result.series]
    if traced and (len(results) == 1 or any(len(result.epochs) > 1 for result in results)):
        plots.append(_over_time(traced, "samples_per_second", "Throughput over time", "samples/s"))
        field = "requests_per_second"
        counted = [result for result in traced if result.series[0][field] is not None]
        if counted:
            plots.append(_over_time(counted, field, "Requests over time", "requests/s"))
    if results[0].is_checkpoint:
        plots.append(_checkpoint_times(results))
    elif len(results) > 1:  # A single result has its account beside its verdict.
        plots.append(_time_spent(results))
    history = _history(results, runs)
    if history:
        plots.append(history)
    return plots
