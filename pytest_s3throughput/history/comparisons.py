"""Compares two commits with the user's command, which is a training command or pytest.

Every comparison launches both commits anew. A launch that had been read before would have warm
caches, and the two set up at the same time anyway.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..against.checkout import Revision
from ..against.sides import Base, Between
from ..gate.facts import START
from ..gate.policy import Budget
from ..gate.statistics import DEFAULT_TOLERANCE
from ..meter.gating import MeterConfig
from ..meter.monitor import Monitor
from ..meter.recording import Sources
from ..meter.session import MeterSession
from ..report import formatting
from ..results.errors import PipelineError, ThroughputError
from ..results.labels import BackendKind, Outcome, Verdict
from ..results.metrics import RATE
from ..results.result import Result
from ..results.runs import read_run
from ..results.units import plural
from ..runtime import POLL_SECONDS
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..runtime.scratch import Janitor
from ..script.launch import Command
from ..script.report import name_of
from ..script.sides import measure_script, reading_options
from ..settings import SessionSettings
from ..staging.backends import records_of
from .commits import Commit
from .search import CannotRun, Direction, History, OutOfTime, Reading, search

_LEAST_GAIN = 1.0
"""The gate proves no change of fewer seconds than this in the time to the first batch."""
_LAST_LINES = 25
"""This much of pytest's output holds its error."""

Outcomes = Mapping[str, Result | str]
"""Each measurement's result by its name, or why the candidate gave none."""


class Pair(NamedTuple):
    base: Revision
    candidate: Revision
    is_final: bool


@dataclass
class Runner:
    """Runs the user's command at two commits."""

    words: Sequence[str]
    tolerance: float | None
    budget: Budget | None
    progress: Progress
    settings: SessionSettings

    def compare(self, pair: Pair) -> Outcomes:
        raise NotImplementedError


@dataclass
class ScriptRunner(Runner):
    command: Command
    """Its options are filled in for each comparison."""
    sources: Sources
    options: Mapping[str, object] = field(default_factory=dict)

    def compare(self, pair: Pair) -> Outcomes:
        name = name_of([*self.words])
        monitor = Monitor(progress=self.progress)
        base = Base(pair.base, self.settings)
        candidate = Base(pair.candidate, self.settings)
        gate = Between(monitor, self.budget, base, candidate, pair.is_final)
        tolerances = {} if self.tolerance is None else {RATE: self.tolerance}
        config = MeterConfig(test=name, tolerances=tolerances)
        with contextlib.closing(MeterSession(config, monitor, gate)) as session:
            command = replace(self.command, options=reading_options(session, self.options))
            try:
                return {name: measure_script(session, command, self.sources)}
            except ThroughputError as error:
                return {name: str(error)}


def place_of_pytest(words: Sequence[str]) -> int | None:
    """Return which word names pytest, as in `python -m pytest` or `uv run pytest`, if any."""
    for place, word in enumerate(words):
        if os.path.basename(word) in ("pytest", "py.test", "-mpytest"):
            return place
        if word.endswith((".py", ".sh")):  # What follows are a script's own arguments.
            break
    return None


class PytestRunner(Runner):
    """Starts pytest in the working tree. `plugin/history.py` does the rest in that process."""

    _tests = b""
    """The tests that the first pytest collected, which are passed on to the later ones."""

    def compare(self, pair: Pair) -> Outcomes:
        scratch = Disk.temporary().scratch("history")
        folder = scratch.path
        with contextlib.closing(Janitor(scratch, records=records_of(self.settings))) as janitor:
            variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
            tests = folder / "tests"
            if self._tests:
                tests.write_bytes(self._tests)
            with open(folder / "log", "wb") as log:
                command = self._command(pair, folder)
                process = janitor.start(command, env=variables, stdout=log, stderr=log)
            self._wait_for(process)
            if tests.exists():
                self._tests = tests.read_bytes()
            output = (folder / "log").read_text(errors="replace")
            report = folder / "results.json"
            outcomes = _outcomes_in(report, pair.base) if report.exists() else {}
        if not outcomes:
            lines = [f"  {line}" for line in output.splitlines() if line.strip()]
            raise PipelineError(
                "pytest ran no test that measures with throughput_meter. Its last output was:\n"
                + "\n".join(lines[-_LAST_LINES:])
            )
        return outcomes

    def _command(self, pair: Pair, folder: Path) -> list[str]:
        added = [
            "-ppytest_s3throughput.plugin.history",
            f"--throughput-against={pair.base.commit}",
            f"--s3throughput-candidate={pair.candidate.commit}",
            f"--s3throughput-tests={folder}/tests",
            f"--throughput-json={folder}/results.json",
            # An old commit's figures must not be saved as today's baseline.
            f"--benchmark-storage={folder}/benchmarks",
            f"--basetemp={folder}/pytest",
            f"-ocache_dir={folder}/cache",
            "--maxfail=0",
        ]
        if self.settings.data_dir != SessionSettings().data_dir:
            added.append(f"--s3-data-dir={self.settings.data_dir}")
        if pair.is_final:
            added.append("--s3throughput-final")
        if self.tolerance is not None:
            added.append(f"--throughput-max-regression={self.tolerance:.4%}")
        if self.budget:
            added.append(f"--throughput-budget={max(self.budget.left, 1):.0f}s")
        words = self.words
        place = place_of_pytest(words) or 0
        end = words.index("--", place) if "--" in words[place:] else len(words)
        return [*words[:end], *added, *words[end:]]

    def _wait_for(self, process: subprocess.Popen[bytes]) -> None:
        began = time.monotonic()
        while process.poll() is None:
            self.progress.update(f"running pytest, {time.monotonic() - began:.0f} s")
            time.sleep(POLL_SECONDS)
        self.progress.clear()


def _outcomes_in(report: Path, base: Revision) -> Outcomes:
    run = read_run(report)
    outcomes: dict[str, Result | str] = {}
    for result in run.results:
        if result.backend == BackendKind.MOTO:
            raise PipelineError(
                f"{result.test} runs on moto, whose speed means nothing. Give it the marker "
                "throughput and another backend, or leave it out, as with -m throughput"
            )
        if not result.comparison:
            outcomes[result.test] = "today's test fails in the working tree, before it is compared"
        elif result.comparison.baseline == base.label:  # Others are from compare().
            outcomes[result.test] = result
    for entry in run.unmeasured:
        if entry["outcome"] == Outcome.FAILED:
            outcomes[entry["test"]] = entry["reason"]
    return outcomes


class Comparisons:
    """Runs one search for each measurement. The searches share their runs of the command."""

    def __init__(self, commits: Sequence[Commit], runner: Runner) -> None:
        self.count = 0
        self._commits = commits
        self._runner = runner
        self._runs: defaultdict[tuple[int, int, bool], list[Outcomes]] = defaultdict(list)
        self._names: dict[str, None] = {}
        self._quickest: float | None = None

    def histories(self) -> dict[str, History]:
        ends = (0, len(self._commits) - 1, False)
        self._run(*ends)
        found: dict[str, History] = {}
        while waiting := [name for name in self._names if name not in found]:
            found[waiting[0]] = self._search(waiting[0])
        # A test that failed at first is known by its ID, and later by its named measurements.
        return {
            name: history
            for name, history in found.items()
            if history.curve or not any(other.startswith(f"{name} #") for other in found)
        }

    def _search(self, name: str) -> History:
        asked = Counter[tuple[int, int, bool]]()

        def compare(base: int, candidate: int, is_final: bool) -> Reading:
            key = (base, candidate, is_final)
            is_new = asked[key] == len(self._runs[key])
            if is_new:  # A search that asks again wants another measurement.
                self._run(*key)
            outcomes = self._runs[key][asked[key]]
            asked[key] += 1
            outcome = outcomes.get(name) or outcomes.get(name.partition(" #")[0])
            try:
                reading = _reading_of(outcome or "it lacks this measurement", base, candidate)
            except CannotRun as failure:
                if self._runner.budget and self._runner.budget.left <= 0:
                    raise OutOfTime from None
                self._say(name, key, f"{self._commits[failure.commit].short} cannot run")
                raise
            self._say(name, key, f"{reading.ratio - 1:+.0%}" if reading.ratio else "incomparable")
            return reading

        return search(len(self._commits), compare)

    def _run(self, base: int, candidate: int, is_final: bool) -> None:
        budget = self._runner.budget
        if budget and self.count and budget.left <= (self._quickest or 0):
            raise OutOfTime
        began = time.monotonic()
        pair = Pair(self._commits[base].revision, self._commits[candidate].revision, is_final)
        outcomes = self._runner.compare(pair)
        self._runs[base, candidate, is_final].append(outcomes)
        self._names |= dict.fromkeys(outcomes)
        self.count += 1
        if any(isinstance(outcome, Result) for outcome in outcomes.values()):
            seconds = time.monotonic() - began
            self._quickest = min(self._quickest or seconds, seconds)

    def _say(self, name: str, key: tuple[int, int, bool], what: str) -> None:
        base, candidate, is_final = key
        about = "to confirm" if is_final else f"{plural(abs(candidate - base), 'commit')} apart"
        text = f"{self._commits[candidate].short} against {self._commits[base].short}, {about}"
        if len(self._names) > 1:
            text += f", in {formatting.printable(name)}"
        self._runner.progress.say(f"{text}: {what}")


def _reading_of(outcome: Result | str, base: int, candidate: int) -> Reading:
    if isinstance(outcome, str):
        raise CannotRun(candidate, outcome)
    comparison = outcome.comparison
    assert comparison
    if all(before is None for before, _ in comparison.figures.values()):
        raise CannotRun(base, comparison.message)
    tolerance = DEFAULT_TOLERANCE if comparison.tolerance is None else comparison.tolerance
    is_slower = comparison.verdict == Verdict.REGRESSED
    reading = Reading(comparison.ratio, is_slower, None, tolerance, comparison.message, outcome)
    if (is_slower or comparison.suspect) and reading.direction is not Direction.SLOWER:
        return replace(reading, hint=Direction.SLOWER)
    before, after = comparison.figures.get(START, [None, None])
    if before and after and before - after > max(_LEAST_GAIN, tolerance * after):
        return replace(reading, hint=Direction.FASTER)
    return reading
