"""Starts, asks and stops the pytest that runs in a revision's checkout.

base_side.py is the other end of the connection.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import math
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import pytest

from ..against.checkout import Revision
from ..against.lending import Loan, Place
from ..against.messages import OWN_MODEL, Goal, Greeting, Reply, Start
from ..against.package_cache import PackagesError
from ..against.workspace import Workspace
from ..gate.policy import Budget
from ..meter.gating import out_of
from ..results.errors import PipelineError, SettingError
from ..results.labels import BackendKind, Verdict
from ..runtime import POLL_SECONDS
from ..settings import BASE_VARIABLE, SessionSettings
from ..staging.case import CaseSpec
from . import options, ranks

if TYPE_CHECKING:
    from ..ranks import RankGroup
    from ..staging.resources import SessionResources

_log = logging.getLogger(__name__)

_AS_A_SCRIPT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module('pytest', run_name='__main__', alter_sys=True)"
)
"""Runs pytest as its own script does, without the current folder on sys.path."""

# These bound what an error quotes of a dead base's output, which is enough for one exception.
_LAST_LINES = 6
_LONGEST_QUOTE = 600
_UP_TO_THE_TESTS = re.compile(r".*\bcollected \d+ items?( / \d+ (de)?selected)* ?")

_SECONDS_TO_COLLECT = 600
"""Collecting imports the whole project, which can take minutes on a cold CI runner."""
_GRACE_SECONDS = 5.0
"""With a spent budget, the base gets this long on top of twice the candidate's time."""
_SLOWEST = 20
"""A base that takes this many times as long as the test so far, beyond its timeout, hangs."""
# The base's fixtures get this long to tear down: at the end of a test, and after SIGTERM.
_SECONDS_TO_LEAVE = 30.0
_SECONDS_TO_CLEAN_UP = 5.0
_SECONDS_TO_EXIT = 2.0
"""A base that has closed its connection gets this long to exit with a status of its own."""


def source_of(item: pytest.Item) -> str:
    try:
        return inspect.getsource(item.function)  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError):
        return ""


def place_of(item: pytest.Item) -> Place:
    return Place(item.path.resolve(), item.nodeid.partition("::")[2].partition("[")[0])


def _is_script() -> bool:
    return Path(sys.argv[0]).name in ("pytest", "py.test")


def _first_environment() -> dict[str, str]:
    """Return the variables from before any conftest.py, whose changes are not for the base.

    A program that calls `pytest.main()` may have set variables for it, and the base needs those.
    """
    if _is_script() or Path(sys.argv[0]).parts[-2:] == ("pytest", "__main__.py"):
        with contextlib.suppress(psutil.Error, OSError):
            first = psutil.Process().environ()
            if "PATH" in first:  # Setting a process title overwrites them.
                return first
    return dict(os.environ)


def _interpreter_arguments() -> list[str]:
    """Return the arguments with which Python starts pytest as it was started here."""
    arguments = []
    for name, value in sys._xoptions.items():  # noqa: SLF001
        arguments.append(f"-X{name}" if value is True else f"-X{name}={value}")
    if sys.flags.optimize:
        arguments.append("-O" if sys.flags.optimize == 1 else "-OO")
    # Unlike `pytest`, `python -m pytest` imports from the current folder.
    if _is_script() or getattr(sys.flags, "safe_path", False):
        return [*arguments, "-c", _AS_A_SCRIPT]
    return [*arguments, "-m", "pytest"]


@dataclass(frozen=True)
class Invocation:
    """How this pytest was started. Make it before collection, which may change the process."""

    config: pytest.Config
    settings: SessionSettings
    budget: Budget | None
    environment: Mapping[str, str] = field(default_factory=_first_environment)
    interpreter_arguments: Sequence[str] = field(default_factory=_interpreter_arguments)


@dataclass(frozen=True)
class RunningTest:
    """The test that this pytest is running."""

    item: pytest.Item
    case: Callable[[], CaseSpec]
    """Returns the case as it is now, since the test may add markers as it runs."""
    resources: SessionResources
    began: float = field(default_factory=time.monotonic)


class _Died(PipelineError):
    """The base's pytest has ended, and the message quotes its last output."""


class BasePytest:
    """A pytest in a checkout of `revision`. The checkout is made on first use.

    Args:
        files: test files to collect, beside those that the arguments name.
        loan: today's tests to write into the checkout. With a loan, only `files` are collected.
    """

    def __init__(
        self,
        invocation: Invocation,
        revision: Revision,
        files: Sequence[Path],
        loan: Loan | None = None,
    ) -> None:
        self.revision = revision
        self._invocation = invocation
        self._config = invocation.config
        self._settings = invocation.settings
        self._budget = invocation.budget
        self._files = files
        self._loan = loan
        self._began = time.monotonic()
        self._workspace: Workspace | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pids: list[int] = []
        self._is_ready = False
        self._why_it_cannot_start: str | None = None
        self._has_overrun = False
        """Whether it has gone far beyond the budget, so that it is not started again."""
        self._is_in_test = False
        self._final_reply: Reply | None = None
        """Set once the base has left the current test. It answers all further goals."""
        self._config.add_cleanup(self.close)

    @property
    def workspace(self) -> Workspace:
        if not self._workspace:
            self._workspace = Workspace(self.revision.root, self.revision, self._settings)
            try:
                self._workspace.install_packages(sys.executable)
                if self._loan:
                    self._loan.write(self._workspace.checkout)
            except PackagesError as error:
                self._why_it_cannot_start = str(error)
            except BaseException:
                self.close()
                raise
        return self._workspace

    @property
    def pids(self) -> list[int]:
        """Its processes as of its last reply. They stand still until the next request."""
        return [*self._pids, self._workspace.janitor_pid] if self._workspace else []

    def in_checkout(self, file: Path) -> Path:
        """Return the checkout's counterpart of a file, which the working tree may have lost."""
        if file.exists():
            return Path(self.workspace.moved(file))
        return self.workspace.checkout / file.relative_to(self.revision.root)

    # Starting.

    def start_early(self) -> None:
        """Start without waiting, so that both sides collect at the same time.

        A rank starts its base in `get_ready`, once the ranks have agreed on a port for their bases.
        """
        config = self._config
        runs_no_test = config.option.collectonly or config.pluginmanager.has_plugin("dsession")
        if not (runs_no_test or ranks.has_rank_variables()):
            try:
                self._start(self._invocation.environment)
            except SettingError as error:
                raise pytest.UsageError(f"--throughput-against: {error}") from None

    def get_ready(self, group: RankGroup | None) -> None:
        """Wait until the base has collected its tests, which would disturb a measurement."""
        has_overrun = self._has_overrun
        if group:  # The base's ranks start together, or not at all.
            states = group.gather((bool(self._process), has_overrun), patient=True)
            has_overrun = any(overrun for _, overrun in states)
            if not all(is_running for is_running, _ in states):
                self._stop()
        if has_overrun or self._why_it_cannot_start:
            self._stop()
            return
        if not self._process:
            self._start(ranks.for_another_group(self._invocation.environment, group))
        if self._is_ready or not self._process:
            return
        seconds = min(_SECONDS_TO_COLLECT, self._time_for_figures(self._began))
        try:
            self._receive(seconds)
            self._is_ready = True
        except TimeoutError:
            self._has_overrun = seconds < _SECONDS_TO_COLLECT
            if not self._has_overrun:
                self._why_it_cannot_start = f"it collected for more than {_SECONDS_TO_COLLECT} s"
        except _Died as error:
            if python := self._settings.base_python:
                raise SettingError(
                    f"the base cannot run under {python}, which needs pytest-s3throughput and the "
                    f"base's dependencies; {error}"
                ) from None
            self._why_it_cannot_start = str(error)

    def _start(self, environment: Mapping[str, str]) -> None:
        workspace = self.workspace
        if self._why_it_cannot_start:
            return
        os.makedirs(workspace.moved(self._config.rootpath), exist_ok=True)
        variables = workspace.environment(environment)
        our_end, its_end = socket.socketpair()
        self._connection = Connection(our_end.detach())
        variables[BASE_VARIABLE] = str(its_end.fileno())
        folder = self._config.invocation_params.dir
        with its_end:
            self._process = workspace.start(self._command(), folder, variables, [its_end.fileno()])
        self._pids = [self._process.pid]
        greeting = Greeting(
            _without_reports_and_gate(self._settings),
            os.getpid(),
            workspace.folder,
            workspace.checkout,
            workspace.root,
            files=[str(self.in_checkout(file)) for file in self._files],
            is_lent=bool(self._loan),
        )
        self._send(greeting)
        _log.debug("the base runs in %s as process %d", workspace.checkout, self._process.pid)

    def _command(self) -> list[str]:
        config = self._config
        moved = self.workspace.moved
        arguments = [moved(self._anchored(str(word))) for word in config.invocation_params.args]
        added = [f"--rootdir={moved(config.rootpath)}"]
        if self._loan and self._loan.configuration:
            added += ["-c", moved(self._loan.configuration)]
        arguments = options.for_child(config, arguments, added, self.workspace.folder)
        python = self._settings.base_python or sys.executable
        return [python, *self._invocation.interpreter_arguments, *arguments]

    def _anchored(self, argument: str) -> str:
        """Make a path absolute if it leads into or out of the working tree.

        From the base's folder, such a relative path would lead elsewhere.
        """
        folder = self._config.invocation_params.dir
        name, separator, test = argument.partition("::")
        path = os.path.abspath(folder / name)
        is_inside = folder.resolve().is_relative_to(self.revision.root)
        stays_inside = is_inside and ".." not in Path(name).parts
        is_path = argument in self._config.args or (os.sep in name and not name.startswith("-"))
        if is_path and not stays_inside and os.path.exists(path):
            return f"{path}{separator}{test}"
        return argument

    # Asking.

    def ask(self, test: RunningTest, goal: Goal, former: Place | None = None) -> Reply:
        """Have the base run the test up to the goal. `former` is its place there, if that moved."""
        if self._final_reply:
            return self._final_reply
        if self._why_it_cannot_start:
            return Reply(problem=f"the base cannot run, since {self._why_it_cannot_start}")
        budget = self._budget
        left = budget.left if budget and not goal.is_owed else self._time_for_figures(test.began)
        patience = test.case().timeout + _SLOWEST * (time.monotonic() - test.began)
        try:
            if not self._process or left <= 0:
                raise TimeoutError
            self._send(goal if self._is_in_test else self._start_message(test, goal, former))
            self._is_in_test = True
            reply = self._receive(min(patience, left))
        except _Died as error:
            reply = Reply(problem=f"the test fails in the base: {error}", is_over=True)
        except TimeoutError:
            if budget and (budget.left <= 0 or not self._is_in_test):
                self._has_overrun |= goal.is_owed
                return Reply(problem=out_of(budget), verdict=Verdict.INCONCLUSIVE)
            reply = Reply(problem=f"the base gave no answer in {patience:.0f} s", is_over=True)
        if reply.problem:
            reply = replace(reply, problem=self.workspace.as_in_tree(reply.problem))
        if reply.is_over:
            self._is_in_test = False
            self._final_reply = replace(reply, recording=None)
        return reply

    def _time_for_figures(self, since: float) -> float:
        """Return how long the base may take for what the candidate has done since that moment.

        A spent budget still allows that, so that every test ends with figures for both sides.
        """
        if not self._budget:
            return math.inf
        return max(self._budget.left, _GRACE_SECONDS + 2 * (time.monotonic() - since))

    def _start_message(self, test: RunningTest, goal: Goal, former: Place | None) -> Start:
        item = test.item
        path = item.path
        name = item.nodeid.partition("::")[2]
        if former:
            path = former.path
            name = former.name + name.removeprefix(place_of(item).name)
        source = "" if former else source_of(item)
        case = _for_the_base(test.case())
        resources = test.resources
        tally = None
        if case.backend(self._settings) is BackendKind.S3 and ranks.is_first():
            tally = resources.transfers.read.lend(resources.stager.folders.open())
        simulators = resources.backends.simulators()
        return Start(self.in_checkout(path), name, source, case, goal, simulators, tally)

    def _send(self, message: Greeting | Start | Goal | None) -> None:
        with contextlib.suppress(OSError):  # `_receive` finds out why.
            self._connection.send(message)

    def _receive(self, seconds: float) -> Reply:
        """Return the base's reply. After any error, such as `TimeoutError`, the process is gone."""
        process = self._process
        assert process
        deadline = time.monotonic() + seconds
        try:
            # The base's workers hold the connection open too, so its death would not show there.
            while not self._connection.poll(min(POLL_SECONDS, seconds)):
                if process.poll() is not None:
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise TimeoutError
            reply: Reply = self._connection.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
            self._stop()
            output = _last_words(self.workspace.output())
            raise _Died(f"its pytest ended with status {process.returncode}: {output}") from None
        except BaseException:
            self._stop()
            raise
        self._pids = [member.pid for member in self.workspace.processes()]
        return reply

    # Ending.

    def leave_test(self) -> None:
        """Let the base's test run to its end, and tear it down."""
        if self._is_in_test and self._process:
            self._release(self._budget.left if self._budget else math.inf)
        self._is_in_test = False
        self._final_reply = None

    def finish(self) -> None:
        """Let the base tear its session down, unless the run was interrupted, and then close."""
        if self._is_ready and not self._is_in_test:
            self._release(_SECONDS_TO_LEAVE)
        self.close()

    def _release(self, seconds: float) -> None:
        with contextlib.suppress(_Died, TimeoutError):
            self._send(None)
            self._receive(min(max(seconds, _SECONDS_TO_CLEAN_UP), _SECONDS_TO_LEAVE))

    def _stop(self) -> None:
        """End the base's processes, and keep the checkout."""
        if not self._process:
            return
        try:
            # Once it is ready, its fixtures may hold resources that a kill would leave behind.
            self.workspace.stop(_SECONDS_TO_CLEAN_UP if self._is_ready else 0)
        finally:
            self._connection.close()
            self._process = None
            self._is_ready = False
            self._pids = []

    def close(self) -> None:
        """End the base's processes, and remove the checkout."""
        self._stop()
        if self._workspace:
            self._workspace.close()
            self._workspace = None


def _last_words(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    text = _UP_TO_THE_TESTS.sub("", " ".join(lines[-_LAST_LINES:]))
    return text if len(text) <= _LONGEST_QUOTE else f"...{text[-_LONGEST_QUOTE:]}"


def _for_the_base(case: CaseSpec) -> CaseSpec:
    """Return the candidate's case without its limits, since the base only measures."""
    dataset = case.dataset
    if dataset.source and "://" not in dataset.source:
        dataset = replace(dataset, source=os.path.abspath(dataset.source))
    trainer = case.trainer
    if callable(trainer.model):
        trainer = replace(trainer, model=OWN_MODEL)
    return replace(case, dataset=dataset, trainer=trainer, thresholds={}, tolerances={}, forbid=())


def _without_reports_and_gate(settings: SessionSettings) -> SessionSettings:
    return replace(
        settings,
        json=None,
        html=None,
        markdown=None,
        speedscope=None,
        headroom=False,
        against=None,
        base_python=None,
        budget=None,
        strict=False,
    )
