"""--throughput-against in the user's own pytest, which is the candidate."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import tempfile
from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..against import checkout, redirect
from ..against.lending import Lineage, Loan
from ..against.messages import Goal, Reply
from ..against.sides import Base, Leader
from ..against.workspace import cold_caches
from ..meter.monitor import Monitor
from ..results.errors import SettingError
from ..runtime.disk import TEMPORARY_VARIABLE, Disk
from ..runtime.scratch import Janitor, settle_sockets
from .base_pytest import BasePytest, Invocation, RunningTest, place_of
from .markers import has_meter

if TYPE_CHECKING:
    from ..ranks import RankGroup

TestNames = dict[Path, set[str]]
"""The names of test functions and classes, by file."""

_RENAMED = "the base ran its own {}, which seems to be an earlier name of this test"
_LENT = "the base lacks this test or one of its measurements, so today's ran on the base's code"


class Against(abc.ABC):
    """A plugin that compares revisions, and owns the pytests that run in their checkouts."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._config = invocation.config
        self._settings = invocation.settings
        self._pytests: list[BasePytest] = []
        self.revision = self._resolve(str(self._settings.against))
        # This comes before collection, since a module may choose its cache as it is imported.
        self._use_cold_caches()

    @abc.abstractmethod
    def get_ready(self, group: RankGroup | None) -> None:
        """Wait until the pytests that the next test needs have collected their tests."""

    @abc.abstractmethod
    def gate(self, test: RunningTest, monitor: Monitor) -> Leader:
        """Return the gate that has the revisions take turns in this test."""

    def pids(self) -> list[int]:
        return [pid for base in self._pytests for pid in base.pids]

    def _resolve(self, ref: str) -> checkout.Revision:
        # pytest's root folder lies above the repository if it found a configuration file there.
        root = self._config.rootpath
        current = self._config.invocation_params.dir
        try:
            return checkout.resolve(ref, current if current.is_relative_to(root) else root)
        except SettingError as error:
            raise SettingError(f"--throughput-against: {error}") from None

    def _use_cold_caches(self) -> None:
        """Give this process empty caches until the run ends, as every other side has."""
        with contextlib.suppress(OSError):  # It must exist, to be linked from the new home.
            self._settings.data_dir.mkdir(parents=True, exist_ok=True)
        with Disk.temporary().writing():
            settle_sockets()  # multiprocessing's folder must outlive the new temporary folder.
        scratch = Disk.temporary().scratch("caches")
        self._config.add_cleanup(Janitor(scratch).close)
        variables = cold_caches(os.environ, scratch.path)
        # Our own folders have janitors of their own, and users look into tmp_path afterwards.
        for name in (TEMPORARY_VARIABLE, "PYTEST_DEBUG_TEMPROOT"):
            variables[name] = os.environ.get(name) or str(scratch.path.parent)
        patch = pytest.MonkeyPatch()
        self._config.add_cleanup(patch.undo)
        patch.setattr(tempfile, "tempdir", None)
        for name, value in variables.items():
            patch.setenv(name, value)

    def _add_lent_pytest(self, lineage: Lineage, tests: TestNames) -> BasePytest:
        """Add a pytest that runs today's tests on the code of the lineage's revision."""
        ini = self._config.inipath
        loan = Loan(tests, ini.resolve() if ini else None, lineage)
        base = BasePytest(self._invocation, lineage.revision, list(tests), loan)
        self._pytests.append(base)
        return base

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        for base in self._pytests:
            base.leave_test()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        for base in self._pytests:
            base.finish()


class AgainstBase(Against):
    """Compares the working tree with the base.

    The base runs its own tests as they were. What it lacks goes to a second pytest, whose checkout
    has been lent today's tests.
    """

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._lineage = Lineage(self.revision)
        former_files = sorted({place.path for place in self._lineage.former.values()})
        self._own = BasePytest(invocation, self.revision, former_files)
        self._pytests.append(self._own)
        self._lent: BasePytest | None = None
        self._collected: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._own.start_early()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item.nodeid)

    def get_ready(self, group: RankGroup | None) -> None:
        self._own.get_ready(group)

    def gate(self, test: RunningTest, monitor: Monitor) -> Leader:
        workspace = self._own.workspace
        warnings = workspace.warnings
        if not self._settings.base_python and self.revision.is_working_tree():
            warnings = [f"the working tree does not differ from {self.revision.label}", *warnings]
        # This waits for the first goal, by which time the test has imported its code.
        check_once = functools.cache(self._refuse_outdated_copies)
        lacking: dict[str, Reply] = {}

        def ask(goal: Goal) -> Reply:
            check_once()
            return self._ask(test, goal, lacking)

        base = Base(self.revision, self._settings, ask, warnings, workspace.packages.changes)
        return Leader(monitor, self._invocation.budget, base)

    def _refuse_outdated_copies(self) -> None:
        if outdated := redirect.outdated(self.revision.root):
            raise SettingError(
                f"the working tree's code is not what runs here: {outdated[0]}. Install the "
                "project again, or with `pip install -e`"
            )

    def _ask(self, test: RunningTest, goal: Goal, lacking: dict[str, Reply]) -> Reply:
        """Ask the base's own test, or else today's.

        `lacking` keeps the reply of the base's own pytest for each measurement that it lacks.
        """
        group = test.resources.ranks
        if goal.name not in lacking:
            reply = self._ask_own_test(test, goal)
            # All ranks turn to the second pytest, or none does.
            if not all(group.gather(reply.lacks_it, patient=True) if group else [reply.lacks_it]):
                return reply
            lacking[goal.name] = reply
            if not self._lent:
                self._lent = self._add_lent_pytest(self._lineage, tests_to_lend(test.item))
            self._lent.get_ready(group)
        assert self._lent
        return self._with_doubts(self._lent.ask(test, goal), test.item, lacking[goal.name])

    def _ask_own_test(self, test: RunningTest, goal: Goal) -> Reply:
        if former := self._lineage.former.get(place_of(test.item)):
            remark = _RENAMED.format(self._lineage.describe(former))
            return replace(self._own.ask(test, goal, former), remark=remark)
        # A base from before the test's file may be unable to start with today's arguments.
        if not self._own.in_checkout(test.item.path).exists():
            return Reply(problem="the base has no such test", lacks_it=True)
        return self._own.ask(test, goal)

    def _with_doubts(self, reply: Reply, item: pytest.Item, lacking: Reply) -> Reply:
        """Add what today's test may have replaced, where its own code differs from the base's."""
        place = place_of(item)
        replaced = self._lineage.may_replace(place)
        measurements: tuple[str, ...] = ()
        if self._lineage.has_changed(place):
            measurements = lacking.other_measurements
            function = f"{item.nodeid.partition('::')[0]}::{place.name}"
            cases = lacking.other_cases
            if cases and self._collected.isdisjoint(function + case for case in cases):
                replaced = place.name + cases[0]
        return replace(
            reply,
            has_changed=False,
            remark=_LENT,
            replaced=replaced,
            other_measurements=measurements,
        )


def tests_to_lend(item: pytest.Item) -> TestNames:
    """Return the function or class of this test, and of all others that measure."""
    tests = defaultdict(set)
    for test in item.session.items:
        if test is item or has_meter(test):
            place = place_of(test)
            tests[place.path].add(place.name.partition("::")[0])
    return tests
