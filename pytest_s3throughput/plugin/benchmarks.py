"""Results into pytest-benchmark's entries, and baselines out of its saved runs."""

from __future__ import annotations

import copy
import functools
import time
from pathlib import Path
from typing import Any

import pytest

from ..errors import DataError
from ..harness.gate import History
from ..report import stored
from ..result import Result
from ..verdict.baseline import Saved

_SAVED_RUN = "[0-9][0-9][0-9][0-9]_"
_RUNS_CONSULTED = 100


class Benchmarks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: set[str] = set()
        self._replayed: list[float] = []

    def prepare(self, item: pytest.Item) -> None:
        """A timer of one's own is the only public way to hand pytest-benchmark a time."""
        self._collected.add(item.nodeid)
        if "throughput_meter" in getattr(item, "fixturenames", ()):
            own = item.get_closest_marker("benchmark")
            chosen = {"group": "throughput (time per sample)", **(own.kwargs if own else {})}
            timed = pytest.mark.benchmark(**chosen | {"timer": self.seconds_per_sample})
            item.add_marker(timed, append=False)
            item.own_markers[1:] = [m for m in item.own_markers[1:] if m.name != "benchmark"]

    def seconds_per_sample(self) -> float:
        return self._replayed.pop(0) if self._replayed else time.perf_counter()

    def record(self, benchmark: Any, result: Result, machine: dict[str, Any]) -> None:
        entry = copy.copy(benchmark)  # the fixture gives one entry, and a test may have several
        suffix = result.test.removeprefix(benchmark.fullname)
        entry.name, entry.fullname = benchmark.name + suffix, result.test
        if entry.params and "_s3_matrix" in entry.params:
            own = {name: value for name, value in entry.params.items() if name != "_s3_matrix"}
            entry.params = own | entry.params["_s3_matrix"]
        entry.extra_info = benchmark.extra_info | {
            stored.BENCHMARK_KEY: stored.benchmark_entry(result, machine)
        }
        self._replayed = [t for one in result.rounds for t in (0.0, 1 / one.samples_per_second)]
        try:
            entry.pedantic(lambda: None, rounds=len(result.rounds))
        finally:
            self._replayed = []

    @functools.cached_property
    def history(self) -> History:
        option = self._config.getoption
        wanted = option("benchmark_compare", None)
        saving = bool(option("benchmark_save", None) or option("benchmark_autosave", None))
        history = History(bool(wanted), saving, collected=self._collected)
        for origin, run in self._saved_runs(wanted, history.problems) if wanted else ():
            for result in run.results:
                history.tests.setdefault(result.test, []).append(Saved(result, run.machine, origin))
        return history

    def _saved_runs(self, wanted: str | bool, problems: list[str]) -> list[tuple[str, stored.Run]]:
        """The newest first. pytest-benchmark's own loading passes over a damaged file."""
        storage = self._config.pluginmanager.getplugin("pytest-benchmark").storage
        pattern = _SAVED_RUN if wanted is True else wanted
        if not hasattr(storage, "path"):  # Elasticsearch
            found = storage.load() if wanted is True else storage.load(wanted)
            return [(str(at), stored.from_benchmarks(data, str(at))) for at, data in found][::-1]
        runs = []
        paths: list[Path] = list(dict.fromkeys(storage.query(pattern)))[::-1]
        for path in paths[:_RUNS_CONSULTED]:
            try:
                runs.append((path.stem[:16], stored.read_run(path)))
            except DataError as error:
                if not runs:  # an older one does no harm
                    problems.append(str(error))
        return runs
