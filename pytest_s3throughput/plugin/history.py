"""The pytest that `s3throughput history` starts with `-p`, to compare two commits.

It collects today's tests and stages their data. Each commit has a process of its own, which is lent
those tests, and --throughput-against names the one that is the base.
"""

from __future__ import annotations

import gc
import pickle
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..against.lending import Lineage
from ..against.messages import Goal, Reply
from ..against.sides import Base, Between, Leader
from ..meter.monitor import Monitor
from .against import Against, TestNames, tests_to_lend
from .base_pytest import BasePytest, Invocation, RunningTest
from .markers import has_meter

if TYPE_CHECKING:
    from ..ranks import RankGroup


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--s3throughput-candidate", help="the commit to measure")
    parser.addoption("--s3throughput-final", action="store_true", help="run to a verdict")
    parser.addoption("--s3throughput-tests", help="a file that keeps the tests to lend")


class BetweenCommits(Against):
    """Runs today's test even where a commit has its own, so that an edit to it shows no change."""

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._candidate = self._resolve(self._config.getoption("--s3throughput-candidate"))
        self._kept_tests = Path(self._config.getoption("--s3throughput-tests"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """Start at once if an earlier comparison has found the tests, since importing is slow."""
        if self._kept_tests.exists():
            self._start_commits(pickle.loads(self._kept_tests.read_bytes()))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        measuring = list(filter(has_meter, session.items))
        if measuring and not self._pytests:
            tests = tests_to_lend(measuring[0])
            self._kept_tests.write_bytes(pickle.dumps(tests))
            self._start_commits(tests)
        gc.freeze()  # Searching torch's objects for garbage would add a second to the exit.

    def _start_commits(self, tests: TestNames) -> None:
        for revision in (self.revision, self._candidate):
            self._add_lent_pytest(Lineage(revision), tests).start_early()

    def get_ready(self, group: RankGroup | None) -> None:
        for commit in self._pytests:
            commit.get_ready(group)

    def gate(self, test: RunningTest, monitor: Monitor) -> Leader:
        if not self._pytests:  # The test has asked for its meter only as it ran.
            self._start_commits(tests_to_lend(test.item))
            self.get_ready(test.resources.ranks)
        base, candidate = (self._side(commit, test) for commit in self._pytests)
        is_final = self._config.getoption("--s3throughput-final")
        return Between(monitor, self._invocation.budget, base, candidate, is_final)

    def _side(self, commit: BasePytest, test: RunningTest) -> Base:
        def ask(goal: Goal) -> Reply:
            # Both commits run today's test, so it can have changed or replaced nothing.
            return replace(commit.ask(test, goal), has_changed=False, other_measurements=())

        return Base(commit.revision, self._settings, ask, commit.workspace.warnings)
