"""Stores results as pytest-benchmark's entries, and reads baselines from its saved runs.

A test's ID and parameters can hold secrets, so only their public forms are stored.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

from ..gate.baselines import History, saved_runs, whole_or_nothing
from ..results import runs
from ..results.redaction import SECRET_NAME, redact
from ..results.result import Machine, Result
from ..settings import SessionSettings
from .markers import has_meter

Groups = list[tuple[str | None, list[dict[str, Any]]]]
"""pytest-benchmark's tables: the name and the entries of each."""
_TABLE_FLAGS = tuple(
    f"--benchmark-{flag}" for flag in ("columns", "sort", "group-by", "name", "time-unit")
)

_RANDOM_TEXT = re.compile(r"[A-Za-z0-9+/]{24,}")
"""A run of base64 that is longer than ordinary names are."""
_MOST_CAPITALS_IN_A_NAME = 4
"""A name has a capital for each word, and random base64 has about ten in 24 characters."""
_MAX_DEPTH = 4
"""Mappings are followed this deep, which also ends a mapping that holds itself."""


class Benchmarks:
    """Our use of pytest-benchmark. `is_base` is true in the base revision's pytest."""

    def __init__(self, config: pytest.Config, settings: SessionSettings, is_base: bool) -> None:
        self._config = config
        self._has_base = bool(settings.against)
        self._is_base = is_base
        self._strict = settings.strict
        self._collected: set[str] = set()
        self._replayed: list[float] = []

    def adopt(self, item: pytest.Item) -> None:
        self._collected.add(public_id(item))
        if has_meter(item):
            self.prepare(item)

    def prepare(self, item: pytest.Item) -> None:
        """Give the test our timer, which is the only public way to hand over a time."""
        own = item.get_closest_marker("benchmark")
        chosen = {"group": "throughput (time per sample)", **(own.kwargs if own else {})}
        timed = pytest.mark.benchmark(**chosen | {"timer": self.seconds_per_sample})
        others = [marker for marker in item.own_markers if marker.name != "benchmark"]
        item.own_markers[:] = others
        item.add_marker(timed, append=False)

    def seconds_per_sample(self) -> float:
        """Return the next time to replay. pytest-benchmark saves this method's name."""
        return self._replayed.pop(0) if self._replayed else time.perf_counter()

    def record(self, benchmark: Any, test: str, result: Result, machine: Machine) -> None:
        """Add an entry for a result of the test whose public ID is `test`."""
        entry = copy.copy(benchmark)  # The fixture gives one entry, and a test may need several.
        name = benchmark.name
        if benchmark.param is not None and name.endswith(f"[{benchmark.param}]"):
            public_suffix = test[len(benchmark.fullname) - len(f"[{benchmark.param}]") :]
            name = name.partition("[")[0] + public_suffix
            entry.param = public_suffix[1:-1]
        entry.name = name + result.test.removeprefix(test)
        entry.fullname = result.test
        if entry.params:
            params = dict(entry.params)
            cell = params.pop("_s3_matrix", {})
            entry.params = public_values(params, test) | cell
        entry.extra_info = public_values(benchmark.extra_info, test)
        entry.extra_info[runs.BENCHMARK_KEY] = runs.benchmark_entry(result, machine)
        for figures in result.rounds:  # The timer is read as each round begins, and as it ends.
            self._replayed += [0.0, 1 / figures.samples_per_second]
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
        """Return the tables to print, without the entries that our own table shows."""
        if self._is_table_wanted:
            return groups
        if any(_only_they_compare(entry) for _, entries in groups for entry in entries):
            return groups
        tables: Groups = []
        for name, entries in groups:
            if theirs := [entry for entry in entries if not _our_part(entry)]:
                tables.append((name, theirs))
        return tables

    @property
    def _is_table_wanted(self) -> bool:
        config = self._config
        # pytest-benchmark gates and draws only while it shows a table.
        if config.getoption("benchmark_compare_fail") or config.getoption("benchmark_histogram"):
            return True
        # An option's value does not tell a default from a choice, so look at what was typed.
        words = [*config.invocation_params.args, *config.getini("addopts")]
        words += os.environ.get("PYTEST_ADDOPTS", "").split()
        return any(str(word).startswith(_TABLE_FLAGS) for word in words)

    @functools.cached_property
    def history(self) -> History:
        option = self._config.getoption
        if self._is_base:
            return History()
        wanted = None if self._has_base else option("benchmark_compare", None)
        saving = bool(option("benchmark_save", None) or option("benchmark_autosave", None))
        history = History(bool(wanted), saving, collected=self._collected, strict=self._strict)
        history.has_other_gate = bool(option("benchmark_compare_fail", None))
        if not wanted:
            return history
        storage = self._config.pluginmanager.getplugin("pytest-benchmark").storage
        has_found_a_run = False
        for saved in saved_runs(storage, wanted, history.problems):
            history.add([saved])
            has_found_a_run = True
        if wanted is not True and not has_found_a_run:
            history.missing = redact(
                f"--benchmark-compare={wanted} names no saved run that can be read, so nothing "
                "was compared; `pytest-benchmark list` shows the runs"
            )
        return history

    @property
    def ignored(self) -> list[str]:
        """A sentence for each flag of pytest-benchmark's that has no effect in this run."""
        option = self._config.getoption
        ignored = []
        if self._has_base and option("benchmark_compare", None):
            ignored.append("--benchmark-compare gates nothing beside --throughput-against")
        flags = ("save", "autosave", "json", "compare-fail")
        asked = [flag for flag in flags if option(f"--benchmark-{flag}", None)]
        if asked and self._config.pluginmanager.getplugin("pytest-benchmark").disabled:
            cause = "--benchmark-disable" if option("benchmark_disable") else "xdist"
            ignored += [f"--benchmark-{flag} does nothing under {cause}" for flag in asked]
        return ignored


def _our_part(entry: dict[str, Any]) -> Any:
    return entry.get("extra_info", {}).get(runs.BENCHMARK_KEY)


def _only_they_compare(entry: dict[str, Any]) -> bool:
    """Return whether only pytest-benchmark compares this saved entry, as we had no tolerance."""
    ours = _our_part(entry)
    return bool(ours and entry.get("path") and not ours["result"]["comparison"])


def public_id(item: pytest.Item) -> str:
    """Return the node ID, with each secret parameter named as pytest names an object: `password0`.

    Other parameters stay, since baselines match on them.
    """
    callspec = getattr(item, "callspec", None)
    if callspec is None or not item.nodeid.endswith(f"[{callspec.id}]"):
        return item.nodeid
    shown = callspec.id
    texts = {name: _as_id(value) for name, value in callspec.params.items()}
    # The longest goes first, since one secret may be a part of another.
    for name, text in sorted(texts.items(), key=lambda pair: -len(pair[1])):
        if text and _is_secret(name, text):
            whole = rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z])"
            shown = re.sub(whole, f"{name}{callspec.indices[name]}", shown)
    if redact(shown) != shown:  # Two IDs may differ only in what is hidden.
        shown = "-".join([*map(str, callspec.indices.values()), redact(shown)])
    function = item.nodeid.removesuffix(f"[{callspec.id}]")
    return f"{function}[{shown}]"


def public_values(values: Mapping[str, object], test: str, depth: int = 0) -> dict[str, object]:
    """Return the values that may be stored, with each of the others replaced by its type.

    Numbers may be stored, and so may text that the public ID `test` shows anyway.
    """
    shown = f"-{test.partition('[')[2].removesuffix(']')}-"

    def public(name: str, value: object) -> object:
        if not SECRET_NAME.search(name):
            if value is None or _is_number(value):
                return value
            if isinstance(value, str) and f"-{_as_id(value)}-" in shown:
                return value
            if isinstance(value, Mapping) and depth < _MAX_DEPTH:
                return public_values(value, test, depth + 1)
            if isinstance(value, list | tuple) and all(map(_is_number, value)):
                return list(value)
        return f"<{type(value).__name__} withheld>"

    return {redact(str(name)): public(str(name), value) for name, value in values.items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _is_secret(name: str, text: str) -> bool:
    if SECRET_NAME.search(name) or redact(text) != text:
        return True
    return any(map(_looks_random, _RANDOM_TEXT.findall(text)))


def _looks_random(text: str) -> bool:
    has_many_capitals = sum(map(str.isupper, text)) > _MOST_CAPITALS_IN_A_NAME
    return has_many_capitals and any(map(str.islower, text)) and any(map(str.isdigit, text))


def _as_id(value: object) -> str:
    """Return text or bytes as pytest writes them in an ID, and "" for any other value."""
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return text.encode("unicode_escape").decode() if isinstance(text, str) else ""
