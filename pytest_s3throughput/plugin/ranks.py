"""Distributed tests: joins the ranks under torchrun, and starts those that `s3_ranks` asks for."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..results.errors import MissingPartError, PipelineError, SettingError
from ..results.result import Result
from ..results.units import parse_duration
from ..runtime.disk import Disk
from ..runtime.threads import when_orphaned
from ..staging.case import CaseSpec
from . import options
from .reporter import Reporter, reason_of

if TYPE_CHECKING:
    from ..ranks import RankGroup

_ASSIGNMENT = "S3THROUGHPUT_ASSIGNMENT"
"""Set for the ranks that we start: the test, the file for its outcome, and their parent."""
_SECONDS_TO_FOLLOW = 15
"""The time that the other ranks get to clean up and end, once one has ended."""
_LOG_TAIL = 2000
"""The characters of a dead rank's output that are shown, which is enough for a traceback."""
_LEAST_GROUP_TIMEOUT = 60
"""Ranks wait this long for each other even if every test has a short timeout."""
_JOIN_VARIABLE = "S3THROUGHPUT_JOIN_TIMEOUT"
_JOIN_SECONDS = 30
"""Ranks start within seconds of each other, and a stale WORLD_SIZE must not hang the run."""
_joined: set[Peers] = set()
"""The group that this process has joined, if any. It is global, as torch's process group is."""


def has_rank_variables() -> bool:
    size = os.environ.get("WORLD_SIZE", "").strip()
    return size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= set(os.environ)


def _is_launched() -> bool:
    """Return whether torchrun or we started this rank. A cluster's shell may set RANK too."""
    return has_rank_variables() and bool({"TORCHELASTIC_RUN_ID", _ASSIGNMENT} & set(os.environ))


def is_distributed() -> bool:
    return _is_launched() or bool(_joined)


def is_first() -> bool:
    return not is_distributed() or os.environ["RANK"] == "0"


def delegates(case: CaseSpec) -> bool:
    """Return whether this process only starts the ranks that run the test."""
    return case.ranks > 1 and not is_distributed()


def _assignment() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(os.environ.get(_ASSIGNMENT, "{}"))
    return found


def keep_only_assigned(items: list[pytest.Item]) -> None:
    if assignment := _assignment():
        items[:] = [item for item in items if item.nodeid == assignment["test"]]


def mute_unless_first(config: pytest.Config) -> None:
    """Leave the reports to rank 0 under torchrun, and to the parent of the ranks that we start."""
    if is_first() and not _assignment():
        return
    plugins = config.pluginmanager
    for plugin in plugins.get_plugins():
        if isinstance(plugin, Reporter) or type(plugin).__name__ == "LogXML":
            plugins.unregister(plugin)
    if benchmarks := plugins.getplugin("pytest-benchmark"):
        benchmarks.save = benchmarks.autosave = benchmarks.json = benchmarks.histogram = None
        benchmarks.compare_fail = None
        benchmarks.quiet = True
    if not _assignment() and plugins.has_plugin("terminalreporter"):
        sink = open(os.devnull, "w")  # noqa: SIM115 - the terminal is written to until exit
        config.get_terminal_writer()._file = sink  # noqa: SLF001


def _join_seconds() -> float:
    try:
        return parse_duration(os.environ.get(_JOIN_VARIABLE) or _JOIN_SECONDS)
    except SettingError as error:
        raise pytest.UsageError(f"{_JOIN_VARIABLE}: {error}") from None


class _Alone:
    """Fails the measured tests of a rank without peers, whose figures would pass for the total."""

    def __init__(self, tests: set[str], cause: str) -> None:
        self._tests = tests
        self._cause = cause

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        starts_its_own = item.get_closest_marker("s3_ranks") and not _is_launched()
        if item.nodeid in self._tests and not starts_its_own:
            names = ("RANK", "WORLD_SIZE", "MASTER_ADDR")
            found = ", ".join(f"{name}={os.environ.get(name)}" for name in names)
            pytest.fail(
                f"the environment has {found}, but the other ranks did not join: {self._cause}. "
                f"Unset these variables to measure alone, or raise {_JOIN_VARIABLE}.",
                pytrace=False,
            )


class Peers:
    """Gives every rank the same outcome for each of our tests."""

    def __init__(self, group: RankGroup, timeouts: dict[str, float]) -> None:
        self.group = group
        self._timeouts = timeouts

    @classmethod
    def join(cls, config: pytest.Config, cases: dict[str, CaseSpec]) -> Peers | None:
        """Join the other ranks. Return None if this process is no rank, or they do not come."""
        measured = {test: case for test, case in cases.items() if case.measured}
        if not _is_launched() and not (measured and has_rank_variables()):
            return None
        from ..ranks import RankGroup

        if assignment := _assignment():
            when_orphaned(lambda: os._exit(1), assignment["parent"])
        timeouts = {test: case.timeout for test, case in cases.items()}
        try:
            patience = None if _is_launched() else _join_seconds()
            group = RankGroup(max(_LEAST_GROUP_TIMEOUT, *timeouts.values()), patience)
        except PipelineError as error:
            config.pluginmanager.register(_Alone(set(measured), str(error)))
            return None
        peers = cls(group, timeouts)
        _joined.add(peers)
        config.add_cleanup(_joined.clear)
        config.add_cleanup(group.close)
        mute_unless_first(config)
        if any(tests != list(timeouts) for tests in group.gather(list(timeouts))):
            raise pytest.UsageError("the ranks collected different tests, or in a different order")
        return peers

    def begin_test(self, test: str) -> None:
        if test in self._timeouts:
            self.group.begin_test(self._timeouts[test])

    def require_size(self, item: pytest.Item, case: CaseSpec) -> None:
        if item.get_closest_marker("s3_ranks") and case.ranks != self.group.size:
            pytest.skip(f"torchrun started {self.group.size} ranks, and this case has {case.ranks}")

    def end_test(self, item: pytest.Item, report: pytest.TestReport, results: list[Any]) -> None:
        """Change the report to the outcome on which the ranks agree."""
        from ..ranks import PeerLeftError, Vote

        try:
            own_reason = "" if report.passed else reason_of(report)
            self.group.end_test(Vote[report.outcome.upper()], own_reason)
        except MissingPartError as error:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, str(error))
        except PipelineError as error:
            if not report.failed:
                report.outcome = "failed"
                report.longrepr = str(error)
            elif isinstance(error, PeerLeftError):
                own = f"Then, on rank {self.group.rank}: {reason_of(report)}"
                report.longrepr = f"{error}\n{own}"
        assignment = _assignment()
        if assignment and self.group.rank == 0:
            reason = report.longreprtext if report.failed else reason_of(report)
            Path(assignment["outcome"]).write_text(json.dumps([report.outcome, reason, results]))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def for_another_group(variables: Mapping[str, str], group: RankGroup | None) -> dict[str, str]:
    """Return the environment for a base's pytest. Under ranks, the bases form their own group."""
    kept = {name: value for name, value in variables.items() if name != _ASSIGNMENT}
    if group is None:
        return kept | {"WORLD_SIZE": "1"} if has_rank_variables() else kept
    port = str(group.gather(_free_port(), patient=True)[0])
    own_store = {"TORCHELASTIC_RUN_ID": "base", "TORCHELASTIC_USE_AGENT_STORE": "False"}
    return kept | own_store | {"MASTER_PORT": port}


def launch(
    item: pytest.Item, case: CaseSpec, extra: Sequence[str] = ()
) -> tuple[str, str, list[Result]]:
    """Run the test on ranks of its own, and return its outcome, the reason and its results."""
    with Disk.temporary().scratch("ranks") as folder:
        outcome_file = folder / "outcome"
        assignment = {"test": item.nodeid, "outcome": str(outcome_file), "parent": os.getpid()}
        variables = {
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "OMP_NUM_THREADS": "1",
            **os.environ,
            _ASSIGNMENT: json.dumps(assignment),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
            "WORLD_SIZE": str(case.ranks),
        }
        processes = []
        try:
            for rank in range(case.ranks):
                processes.append(_start_rank(item.config, rank, folder, variables, extra))
            first_to_end = _wait_for(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        code = processes[first_to_end].returncode
        if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and outcome_file.exists():
            outcome, reason, results = json.loads(outcome_file.read_text())
            return outcome, reason, [Result.from_dict(result) for result in results]
        log_end = (folder / f"log{first_to_end}").read_text(errors="replace")[-_LOG_TAIL:]
        return "failed", f"rank {first_to_end} died with exit status {code}:\n{log_end}", []


def _start_rank(
    config: pytest.Config, rank: int, folder: Path, variables: dict[str, str], extra: Sequence[str]
) -> subprocess.Popen[bytes]:
    """Start this run's pytest command again, with its own temporary folder and cache."""
    invocation = config.invocation_params
    own_folder = folder / str(rank)
    own_folder.mkdir()
    arguments = options.for_child(config, [*map(str, invocation.args)], extra, own_folder)
    with open(folder / f"log{rank}", "wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "pytest", *arguments],
            cwd=invocation.dir,
            env=variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _wait_for(processes: list[subprocess.Popen[bytes]]) -> int:
    """Return the rank that ended first, once the others have had a little time to follow."""

    def ended() -> list[int]:
        return [rank for rank, process in enumerate(processes) if process.poll() is not None]

    while not (first := ended()):
        time.sleep(0.05)
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW
    while time.monotonic() < deadline and len(ended()) < len(processes):
        time.sleep(0.05)
    return first[0]
