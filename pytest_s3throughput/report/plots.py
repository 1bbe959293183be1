"""The report's plots, as inline SVG drawn by Matplotlib."""

from __future__ import annotations

import io
import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..gate.statistics import t_quantile
from ..results.metrics import METRICS, RATE, SAVE
from ..results.result import LoaderSettings, Result, Workload, series_differences
from ..results.runs import Run
from ..results.units import format_size, size_label
from ..results.versions import as_baseline
from . import formatting

_MAX_LINES = 6
_MAX_BARS = 16
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP"
_SWEPT = {
    "samples_per_second": "Throughput",
    "gpu_utilization": "GPU use",
    "cpu_utilization": "CPU use",
}


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str
    note: str = ""


@dataclass(frozen=True)
class _Axis:
    name: str
    value: Callable[[Result], int]
    label: Callable[[int], str]


_WORKERS = _Axis("workers", lambda result: LoaderSettings.of(result).workers, str)
_SHARDS = _Axis(
    "shard size",
    lambda result: Workload.of(result).shard_size or 0,
    lambda size: format_size(size) if size else "objects",
)


def _cut(text: str, width: int = 34) -> str:
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return printable if len(printable) <= width else f"{printable[: width - 1]}…"


def _draw(results: Sequence[Result], paint: Callable[[Axes], None], height: float = 3.0) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure = Figure(figsize=(4.4, height), layout="constrained")
        axes = figure.subplots()
        paint(axes)
        if labels := axes.get_legend_handles_labels()[1]:
            wide = max(map(len, labels)) > 24
            figure.legend(
                loc="outside lower center",
                ncols=1 if wide else 3 if max(map(len, labels)) < 12 else 2,
            )
            figure.set_figheight(height + 0.17 * math.ceil(len(labels) / (1 if wide else 2)))
        axes.set_title(formatting.stand_ins(results), loc="right", fontsize=8, color="#9a5b00")
        output = io.StringIO()
        figure.savefig(
            output, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + output.getvalue().partition("<svg")[2]


def _margin(result: Result, metric: str) -> float:
    """Half the width of the 90% interval over rounds."""
    values = [getattr(one, metric) for one in result.rounds]
    if len(values) < 2 or None in values:
        return 0.0
    return float(
        t_quantile(0.95, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    )


def _lines(results: Sequence[Result], axis: _Axis) -> dict[str, list[Result]]:
    """Results that differ in nothing but the axis, the fastest group first."""
    lines: dict[str, list[Result]] = {}
    for result in results:
        value = axis.value(result)
        own = f"w{value}" if axis is _WORKERS else size_label(value) if value else "objects"
        parts = [part for part in formatting.variant(result).split("-") if part != own]
        lines.setdefault("-".join(parts), []).append(result)
    swept = [(name, sorted(line, key=axis.value)) for name, line in lines.items() if line[1:]]
    return dict(sorted(swept, key=lambda item: -max(r.samples_per_second for r in item[1])))


def _sweep(lines: dict[str, list[Result]], axis: _Axis, metric: str) -> Plot:
    shown = dict(sorted(list(lines.items())[:_MAX_LINES]))
    results = [result for line in shown.values() for result in line]
    places = sorted({axis.value(result) for result in results})
    title, threshold = _SWEPT[metric], METRICS[metric].threshold

    def paint(axes: Axes) -> None:
        for (name, line), colour, marker in zip(shown.items(), _COLOURS, _MARKERS, strict=False):
            known = [result for result in line if getattr(result, metric) is not None]
            x = [places.index(axis.value(result)) for result in known]
            y = [getattr(result, metric) for result in known]
            margins = [_margin(result, metric) for result in known]
            label = f" {_cut(name)}" if name else None  # a leading underscore would hide it
            axes.errorbar(x, y, margins, color=colour, marker=marker, ms=5, capsize=3, label=label)
            for at, value, result in zip(x, y, known, strict=True):
                if not result.steady:
                    axes.plot(at, value, marker=marker, ms=5, color=colour, mfc="white", zorder=5)
        for required in {c.required for r in results for c in r.checks if c.name == threshold}:
            axes.axhline(required, color="#444", ls="--", lw=1, label="threshold")
        axes.set_xticks(range(len(places)), [axis.label(place) for place in places])
        axes.tick_params(axis="x", labelrotation=45 if len(places) > 6 and axis is _SHARDS else 0)
        axes.set_xlabel(axis.name)
        if metric == "samples_per_second":
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
            axes.set_ylabel("samples/s")
        else:
            axes.set_ylim(0, 1.05)
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    notes = [
        f"The fastest {len(shown)} of {len(lines)} series." * (len(shown) < len(lines)),
        "Bars: 90% interval over rounds." * any(result.rounds[1:] for result in results),
        "Hollow: too short a run, so a lower bound." * (not all(r.steady for r in results)),
    ]
    return Plot(
        f"{title} against {axis.name}", _draw(results, paint), " ".join(filter(None, notes))
    )


def _over_time(results: Sequence[Result], field: str, title: str, unit: str) -> Plot:
    shown = results[:_MAX_LINES]

    def paint(axes: Axes) -> None:
        for result, colour in zip(shown, _COLOURS, strict=False):
            points = result.series
            times, values = [p["time"] or 0 for p in points], [p[field] or 0 for p in points]
            name = formatting.variant(result)
            label = None if name == "-" else f" {_cut(name)}"
            axes.step([0, *times], [values[0], *values], color=colour, lw=1.2, label=label)
            for before, after in itertools.pairwise(points):
                if before["epoch"] != after["epoch"]:
                    axes.axvline(before["time"] or 0, color=colour, ls=":", lw=1)
        axes.set(xlabel="seconds into the first round", ylabel=unit)
        axes.set_ylim(bottom=0)

    notes = [
        "Dotted lines: a new epoch." * any(result.epochs[1:] for result in shown),
        f"The first {len(shown)} of {len(results)} results." * (len(shown) < len(results)),
    ]
    return Plot(title, _draw(shown, paint), " ".join(filter(None, notes)))


def _time_spent(results: Sequence[Result]) -> Plot:
    shown = sorted(results, key=lambda result: -result.data_wait)[:_MAX_BARS]

    def shares(result: Result) -> tuple[float, float, float, float]:
        read, decode = result.read_seconds_per_sample or 0, result.decode_seconds_per_sample or 0
        wait = result.data_wait
        if not read + decode:
            return 1 - wait, 0, 0, wait
        return 1 - wait, wait * read / (read + decode), wait * decode / (read + decode), 0

    def paint(axes: Axes) -> None:
        left = [0.0] * len(shown)
        names = ("step", "reading", "decoding", "waiting")
        colours = (_COLOURS[2], _COLOURS[1], _COLOURS[0], "#999")
        for name, colour, widths in zip(
            names, colours, zip(*map(shares, shown), strict=True), strict=True
        ):
            if any(widths):
                axes.barh(range(len(shown)), widths, left=left, color=colour, label=name)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_yticks(
            range(len(shown)), [_cut(formatting.variant(r), 30) for r in shown], fontsize=7
        )
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False)

    note = "The wait is split by what workers did. "
    note += f"The {len(shown)} of {len(results)} that wait most." * (len(shown) < len(results))
    return Plot("Where the time goes", _draw(shown, paint, 1.1 + 0.2 * len(shown)), note)


def _checkpoint_times(results: Sequence[Result]) -> Plot:
    shown = sorted(results, key=lambda result: -result.seconds)[:_MAX_BARS]
    stood = [result.blocked_seconds or 0 for result in shown]
    saved = [result.save_seconds or 0 for result in shown]

    def paint(axes: Axes) -> None:
        rows, loads = range(len(shown)), [result.load_seconds or 0 for result in shown]
        axes.barh(rows, saved, color=_COLOURS[4], label="background")
        axes.barh(rows, stood, color=_COLOURS[1], label="blocked")
        axes.barh(rows, loads, left=saved, color=_COLOURS[0], label="load")
        axes.set_yticks(rows, [_cut(formatting.variant(r), 30) for r in shown], fontsize=7)
        axes.set_xlabel("seconds")
        axes.grid(False)

    note = f"The slowest {len(shown)} of {len(results)}." * (len(shown) < len(results))
    return Plot("Save and load", _draw(shown, paint, 1.3 + 0.2 * len(shown)), note)


def _history(results: Sequence[Result], runs: Sequence[Run]) -> Iterator[Plot]:
    metric, unit = (SAVE, "seconds to save") if results[0].is_checkpoint else (RATE, "samples/s")

    def alike(earlier: Result, run: Run, latest: Result) -> bool:
        if earlier.test != latest.test:
            return False
        saved = as_baseline(earlier, latest)
        return not series_differences(saved, run.machine, latest, runs[-1].machine)

    runs = [run for run in runs if any(alike(r, run, one) for r in run.results for one in results)]
    lines = {
        formatting.variant(latest): [
            (at, r) for at, run in enumerate(runs) for r in run.results if alike(r, run, latest)
        ]
        for latest in results[:_MAX_LINES]
    }

    def paint(axes: Axes) -> None:
        for (name, line), colour, marker in zip(lines.items(), _COLOURS, _MARKERS, strict=False):
            x, y = [at for at, _ in line], [metric.of(result) for _, result in line]
            margins = [_margin(result, metric.name) for _, result in line]
            label = None if name == "-" else f" {_cut(name)}"
            axes.errorbar(x, y, margins, color=colour, marker=marker, ms=4, capsize=2, label=label)
        ticks = range(len(runs) - 1, -1, -math.ceil(len(runs) / 8))
        names = [
            _cut(runs[at].commit or "")[:7] if _is_hash(runs[at].commit) else runs[at].created[5:16]
            for at in ticks
        ]
        axes.set_xticks(ticks, names, rotation=45, ha="right")
        axes.set_ylabel(unit)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)

    if any(line[1:] for line in lines.values()):
        note = "Runs on the same hardware, backend and workload. Bars: 90% interval over rounds."
        yield Plot("History across commits", _draw(results, paint), note)


def _is_hash(commit: str | None) -> bool:
    return len(commit or "") >= 40


def plots_for(results: Sequence[Result], runs: Sequence[Run]) -> Iterator[Plot]:
    """For the results of one test function, all from the same sources."""
    for axis in (_WORKERS, _SHARDS):
        lines = _lines(results, axis)
        for metric in _SWEPT:
            if any(getattr(r, metric) is not None for line in lines.values() for r in line):
                yield _sweep(lines, axis, metric)
    traced = [result for result in results if result.series]
    if traced and (len(results) == 1 or any(result.epochs[1:] for result in results)):
        yield _over_time(traced, "samples_per_second", "Throughput over time", "samples/s")
        if counted := [r for r in traced if r.series[0]["requests_per_second"] is not None]:
            yield _over_time(counted, "requests_per_second", "Requests over time", "requests/s")
    yield _checkpoint_times(results) if results[0].is_checkpoint else _time_spent(results)
    yield from _history(results, runs)
