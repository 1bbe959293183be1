"""The pytest that `s3throughput history` starts with `-p`, to compare two commits.

It collects today's tests and stages their data. Each commit has a process of its own, which is lent
those tests, and --throughput-against names the one that is the base.
"""

from __future__ import annotations

import functools
import gc
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..against.between import Between
from ..against.messages import Goal, Reply
from ..against.sides import Leader
from ..gate.policy import Budget
from ..meter.monitor import Monitor
from ..settings import SessionSettings
from ..staging.case import CaseSpec
from .against import Against, tests_to_lend
from .session import fixtures_of, session_of

if TYPE_CHECKING:
    from ..ranks import RankGroup
    from ..staging.resources import SessionResources


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--s3throughput-candidate", help="the commit to measure")
    parser.addoption("--s3throughput-final", action="store_true", help="run to a verdict")
    parser.addoption("--s3throughput-tests", help="a file that keeps the tests to lend")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    session = session_of(config)
    if not session.against:  # This is the process of one of the commits.
        return
    config.pluginmanager.unregister(session.against)
    commit = config.getoption("--s3throughput-candidate")
    candidate = _AtCommit(config, replace(session.settings, against=commit), session.budget)
    session.against = _BesideCandidate(config, session.settings, session.budget, candidate)
    config.pluginmanager.register(candidate, "s3throughput-candidate")
    config.pluginmanager.register(session.against, "s3throughput-against")


def pytest_collection_finish(session: pytest.Session) -> None:
    if session_of(session.config).against:
        gc.freeze()  # Searching torch's objects for garbage would add a second to the exit.


class _AtCommit(Against):
    """Runs today's test even where the commit has its own, so that an edit to it is no step."""

    @functools.cached_property
    def _notes(self) -> list[str]:
        """The working tree takes no turn, so it does not matter if it is this commit."""
        return []

    @property
    def _kept_tests(self) -> Path:
        return Path(self._config.getoption("--s3throughput-tests"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """Start at once if an earlier comparison has found the tests, since importing is slow."""
        if self._kept_tests.exists():
            self._start_with_kept_tests()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        measuring = [item for item in session.items if "throughput_meter" in fixtures_of(item)]
        if measuring and not self._lent:
            self._kept_tests.write_bytes(pickle.dumps(tests_to_lend(measuring[0])))
            self._start_with_kept_tests()

    def _start_with_kept_tests(self) -> None:
        self._start_early(self._lend(pickle.loads(self._kept_tests.read_bytes())))

    def get_ready(self, group: RankGroup | None) -> None:
        if self._lent:
            self._lent.get_ready(group)

    def _ask(
        self, item: pytest.Item, case: CaseSpec, resources: SessionResources, goal: Goal
    ) -> Reply:
        self._lacking[goal.name] = Reply()
        reply = super()._ask(item, case, resources, goal)
        remark = "; ".join(self._with_todays_tests(item).process.warnings) or None
        return replace(reply, remark=remark, replaced=None)


class _BesideCandidate(_AtCommit):
    def __init__(
        self,
        config: pytest.Config,
        settings: SessionSettings,
        budget: Budget | None,
        candidate: _AtCommit,
    ) -> None:
        super().__init__(config, settings, budget)
        self._candidate = candidate

    def pids(self) -> list[int]:
        return [*super().pids(), *self._candidate.pids()]

    def get_ready(self, group: RankGroup | None) -> None:
        super().get_ready(group)
        self._candidate.get_ready(group)

    def gate(
        self,
        item: pytest.Item,
        case: Callable[[], CaseSpec],
        resources: SessionResources,
        monitor: Monitor,
    ) -> Leader:
        base = super().gate(item, case, resources, monitor).base
        candidate = self._candidate.gate(item, case, resources, monitor).base
        is_final = self._config.getoption("--s3throughput-final")
        return Between(monitor, self._budget, base, candidate, is_final)
