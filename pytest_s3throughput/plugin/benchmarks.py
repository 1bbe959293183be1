"""Results into pytest-benchmark's entries, and baselines out of its saved runs."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from ..gate.baselines import History, saved_runs, whole_or_nothing
from ..results import runs
from ..results.redaction import redact
from ..results.result import Machine, Result
from .privacy import allowed, public_id

Groups = list[tuple[str | None, list[dict[str, Any]]]]
"""pytest-benchmark's tables: the name and the entries of each."""
_TABLE_FLAGS = tuple(
    f"--benchmark-{flag}" for flag in ("columns", "sort", "group-by", "name", "time-unit")
)


class Benchmarks:
    def __init__(self, config: pytest.Config, has_base: bool, is_base: bool) -> None:
        self._config, self._has_base, self._is_base = config, has_base, is_base
        self._collected: set[str] = set()
        self._replayed: list[float] = []

    def adopt(self, item: pytest.Item) -> None:
        self._collected.add(public_id(item))
        if "throughput_meter" in getattr(item, "fixturenames", ()):
            self.prepare(item)

    def prepare(self, item: pytest.Item) -> None:
        """A timer of one's own is the only public way to hand pytest-benchmark a time."""
        own = item.get_closest_marker("benchmark")
        chosen = {"group": "throughput (time per sample)", **(own.kwargs if own else {})}
        timed = pytest.mark.benchmark(**chosen | {"timer": self.seconds_per_sample})
        item.add_marker(timed, append=False)
        item.own_markers[1:] = [m for m in item.own_markers[1:] if m.name != "benchmark"]

    def seconds_per_sample(self) -> float:
        return self._replayed.pop(0) if self._replayed else time.perf_counter()

    def record(self, benchmark: Any, test: str, result: Result, machine: Machine) -> None:
        """`test` is the public ID."""
        entry = copy.copy(benchmark)  # the fixture gives one entry, and a test may have several
        function, param = benchmark.name, benchmark.param
        if param is not None and function.endswith(f"[{param}]"):
            start = len(benchmark.fullname) - len(param) - 2
            function, entry.param = function.partition("[")[0] + test[start:], test[start + 1 : -1]
        entry.name, entry.fullname = function + result.test.removeprefix(test), result.test
        if entry.params:
            own = {name: value for name, value in entry.params.items() if name != "_s3_matrix"}
            entry.params = allowed(own, test) | entry.params.get("_s3_matrix", {})
        entry.extra_info = allowed(benchmark.extra_info, test) | {
            runs.BENCHMARK_KEY: runs.benchmark_entry(result, machine)
        }
        self._replayed = [t for one in result.rounds for t in (0.0, 1 / one.samples_per_second)]
        try:
            entry.pedantic(lambda: None, rounds=len(result.rounds))
        finally:
            self._replayed = []

    def guard_saving(self, failed: Callable[[Path, OSError], None]) -> None:
        """Make pytest-benchmark's files whole or absent, and pass its errors to `failed`.

        It writes in place and has no hook for that, so a full disk would leave an empty file, and
        end the run in a traceback before any summary.
        """
        from pytest_benchmark.utils import safe_dumps

        session = self._config.pluginmanager.getplugin("pytest-benchmark")
        storage = session.storage
        their_save = storage.save

        def save(content: object, name: str) -> None:
            try:
                with whole_or_nothing(storage):
                    their_save(content, name)
            except OSError as error:
                failed(storage.path, error)

        def save_json(content: object) -> None:
            path = session.json
            is_emptied = not isinstance(path, Path)  # Older releases open it as they start.
            if is_emptied:
                path = Path("/dev/stdout" if path.name == "<stdout>" else path.name)
            try:
                runs.write_text(path, safe_dumps(content, ensure_ascii=True, indent=4))
            except OSError as error:
                failed(path, error)
                if is_emptied and path.is_file() and not path.is_symlink():
                    with contextlib.suppress(OSError):
                        path.unlink()
            else:
                session.logger.info(f"Wrote benchmark data in: {path}", purple=True)

        session.save_json = save_json
        if hasattr(storage, "path"):  # Elasticsearch has no files.
            storage.save = save

    def for_their_table(self, groups: Groups) -> Groups:
        """Without our entries, which our own table has. Saving does not pass through here."""
        if self._is_table_wanted or any(
            _only_they_compare(e) for _, group in groups for e in group
        ):
            return groups
        theirs = (
            (name, [one for one in entries if runs.BENCHMARK_KEY not in one.get("extra_info", ())])
            for name, entries in groups
        )
        return [(name, entries) for name, entries in theirs if entries]

    @property
    def _is_table_wanted(self) -> bool:
        config = self._config
        # pytest-benchmark gates and draws only while it shows a table.
        if config.getoption("benchmark_compare_fail") or config.getoption("benchmark_histogram"):
            return True
        # The words, since an option's value does not tell a default from a choice.
        words = [*config.invocation_params.args, *config.getini("addopts")]
        words += os.environ.get("PYTEST_ADDOPTS", "").split()
        return any(str(word).startswith(_TABLE_FLAGS) for word in words)

    @functools.cached_property
    def history(self) -> History:
        option = self._config.getoption
        if self._is_base:
            return History()
        wanted = not self._has_base and option("benchmark_compare", None)
        saving = bool(option("benchmark_save", None) or option("benchmark_autosave", None))
        history = History(bool(wanted), saving, collected=self._collected)
        history.has_other_gate = bool(option("benchmark_compare_fail", None))
        if wanted:
            storage = self._config.pluginmanager.getplugin("pytest-benchmark").storage
            history.add(found := saved_runs(storage, wanted, history.problems))
            if wanted is not True and not found:
                history.missing = redact(
                    f"--benchmark-compare={wanted} names no saved run that can be read, so nothing "
                    "was compared; `pytest-benchmark list` shows the runs"
                )
        return history

    @property
    def ignored(self) -> list[str]:
        """What was asked of pytest-benchmark, and does not happen."""
        option, ignored = self._config.getoption, []
        if self._has_base and option("benchmark_compare", None):
            ignored.append("--benchmark-compare gates nothing beside --throughput-against")
        flags = ("save", "autosave", "json", "compare-fail")
        asked = [flag for flag in flags if option(f"--benchmark-{flag}", None)]
        if asked and self._config.pluginmanager.getplugin("pytest-benchmark").disabled:
            cause = "--benchmark-disable" if option("benchmark_disable") else "xdist"
            ignored += [f"--benchmark-{flag} does nothing under {cause}" for flag in asked]
        return ignored


def _only_they_compare(entry: dict[str, Any]) -> bool:
    """Without a tolerance we give no verdict, and their table is all of --benchmark-compare."""
    ours = entry.get("extra_info", {}).get(runs.BENCHMARK_KEY)
    return bool(ours and entry.get("path") and not ours["result"]["comparison"])
