"""Results into pytest-benchmark's entries, and baselines out of its saved runs."""

from __future__ import annotations

import copy
import functools
import time
from typing import Any

import pytest

from ..history import runs
from ..history.baselines import History
from ..history.benchmark_storage import saved_runs
from ..model.result import Result
from ..model.setup import Machine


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

    def record(self, benchmark: Any, result: Result, machine: Machine) -> None:
        entry = copy.copy(benchmark)  # the fixture gives one entry, and a test may have several
        suffix = result.test.removeprefix(benchmark.fullname)
        entry.name, entry.fullname = benchmark.name + suffix, result.test
        if entry.params and "_s3_matrix" in entry.params:
            own = {name: value for name, value in entry.params.items() if name != "_s3_matrix"}
            entry.params = own | entry.params["_s3_matrix"]
        entry.extra_info = benchmark.extra_info | {
            runs.BENCHMARK_KEY: runs.benchmark_entry(result, machine)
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
        if wanted:
            storage = self._config.pluginmanager.getplugin("pytest-benchmark").storage
            history.add(saved_runs(storage, wanted, history.problems))
        return history
