"""--throughput-against in the user's own pytest, which is the candidate."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..against import checkout, redirect
from ..against.caches import cold_caches_here
from ..against.lending import Loan
from ..against.lineage import Lineage, Place
from ..against.messages import OWN_MODEL, BaseTest, Goal, Reply, Start
from ..against.package_cache import PackagesError
from ..against.process import BaseDied, BaseProcess, Invocation
from ..against.sides import Base, Leader
from ..gate.policy import Budget
from ..meter.gating import out_of
from ..meter.monitor import Monitor
from ..results.errors import SettingError
from ..results.labels import BackendKind, Verdict
from ..settings import SessionSettings
from ..staging.case import CaseSpec
from . import ranks

if TYPE_CHECKING:
    from ..ranks import RankGroup
    from ..staging.resources import SessionResources

_SECONDS_TO_COLLECT = 600
"""Collecting imports the whole project, which can take minutes on a cold CI runner."""
_GRACE_SECONDS = 5.0
"""With a spent budget, the base gets this long on top of twice the candidate's time."""
_SLOWEST = 20
"""A base that takes this many times as long as the test so far, beyond its timeout, hangs."""
_RENAMED = "the base ran its own {}, which seems to be an earlier name of this test"
_LENT = "the base lacks this test or one of its measurements, so today's ran on the base's code"


def source_of(item: pytest.Item) -> str:
    try:
        return inspect.getsource(item.function)  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError):
        return ""


class _BasePytest:
    """A pytest of the base's, and where it stands in the current test."""

    def __init__(
        self,
        process: BaseProcess,
        invocation: Invocation,
        settings: SessionSettings,
        budget: Budget | None,
    ) -> None:
        self.process = process
        self.invocation = invocation
        self._settings = settings
        self._budget = budget
        self._began = time.monotonic()
        self._cannot_start: str | None = None
        self._has_overrun = False
        """Whether it has gone far beyond the budget, so that it is not started again."""
        self._is_in_test = False
        self._over: Reply | None = None
        """The base's last reply, once it has left the current test."""

    def start(self, invocation: Invocation) -> None:
        try:
            self.process.start(invocation)
        except PackagesError as error:
            self._cannot_start = str(error)

    def get_ready(self, group: RankGroup | None) -> None:
        """Wait until the base has collected its tests, which would disturb a measurement."""
        process = self.process
        is_spent = self._has_overrun
        if group:  # The base's ranks start together, or not at all.
            states = group.gather((process.is_running, is_spent), patient=True)
            is_spent = any(spent for _, spent in states)
            if not all(is_running for is_running, _ in states):
                process.stop()
        if is_spent or self._cannot_start:
            process.stop()
            return
        if not process.is_running:
            variables = ranks.for_another_group(self.invocation.environment, group)
            self.start(replace(self.invocation, environment=variables))
            if self._cannot_start:
                return
        try:
            seconds = min(_SECONDS_TO_COLLECT, self._time_for_figures(self._began))
            process.wait_until_ready(seconds)
        except TimeoutError:
            self._has_overrun = seconds < _SECONDS_TO_COLLECT
            if not self._has_overrun:
                self._cannot_start = f"it collected for more than {_SECONDS_TO_COLLECT} s"
        except BaseDied as error:
            if python := self._settings.base_python:
                raise SettingError(
                    f"the base cannot run under {python}, which needs pytest-s3throughput and the "
                    f"base's dependencies; {error}"
                ) from None
            self._cannot_start = str(error)
            process.close()

    def _time_for_figures(self, since: float) -> float:
        """Return how long the base may take for what the candidate has done since then.

        A spent budget still allows that, so that every test ends with figures for both sides.
        """
        if not self._budget:
            return math.inf
        return max(self._budget.left, _GRACE_SECONDS + 2 * (time.monotonic() - since))

    def ask(
        self, goal: Goal, start: Callable[[BaseProcess], Start], patience: float, since: float
    ) -> Reply:
        """`since` is when the candidate began the test."""
        process = self.process
        budget = self._budget
        if self._over:
            return self._over
        if self._cannot_start:
            return Reply(problem=f"the base cannot run, since {self._cannot_start}")
        left = self._time_for_figures(since) if goal.is_owed or not budget else budget.left
        try:
            if not process.is_running or left <= 0:
                raise TimeoutError
            message = goal if self._is_in_test else start(process)
            self._is_in_test = True
            reply = process.ask(message, min(patience, left))
        except BaseDied as error:
            reply = Reply(problem=f"the test fails in the base: {error}", is_over=True)
        except TimeoutError:
            is_spent = budget and (budget.left <= 0 or not self._is_in_test)
            if budget and is_spent:
                self._has_overrun |= goal.is_owed
                return Reply(problem=out_of(budget), verdict=Verdict.INCONCLUSIVE)
            reply = Reply(problem=f"the base gave no answer in {patience:.0f} s", is_over=True)
        reply = replace(reply, problem=reply.problem and process.as_in_tree(reply.problem))
        if reply.is_over:
            self._is_in_test = False
            self._over = replace(reply, recording=None)
        return reply

    def leave_test(self) -> None:
        was_in_test = self._is_in_test
        self._is_in_test = False
        self._over = None
        if was_in_test and self.process.is_running:
            self.process.release(self._budget.left if self._budget else math.inf)

    def finish(self) -> None:
        if self.process.is_ready and not self._is_in_test:  # Otherwise the run was interrupted.
            self.process.release()
        self.process.close()


class Against:
    """Passes each test's goals on to the base.

    The base runs its own tests as they were. What it lacks goes to a second pytest, whose checkout
    has been lent today's tests.
    """

    def __init__(
        self, config: pytest.Config, settings: SessionSettings, budget: Budget | None
    ) -> None:
        self._config = config
        self._settings = settings
        self._budget = budget
        asked = config.invocation_params
        self.revision = _resolve(str(settings.against), config.rootpath, asked.dir)
        self._lineage = Lineage(self.revision)
        has_cache = config.pluginmanager.has_plugin("cacheprovider")
        former_files = sorted({place.path for place in self._lineage.former.values()})
        invocation = Invocation(
            [*map(str, asked.args)],
            [*config.args],
            asked.dir,
            config.rootpath,
            has_cache,
            former_files,
        )
        self._own = _BasePytest(BaseProcess(self.revision, settings), invocation, settings, budget)
        self._lent: _BasePytest | None = None
        self._collected: set[str] = set()
        self._lacking: dict[str, Reply] = {}
        """The base's reply about each measurement of the current test that it lacks."""
        self._has_asked = False
        self._has_file = functools.cache(self.revision.has)
        self._began = time.monotonic()
        with contextlib.suppress(OSError):  # It must exist, to be kept in the cold caches.
            settings.data_dir.mkdir(parents=True, exist_ok=True)
        # This comes before collection, since a module may choose its cache as it is imported.
        caches = contextlib.ExitStack()
        caches.enter_context(cold_caches_here())
        config.add_cleanup(caches.close)
        config.add_cleanup(self._own.process.close)

    @property
    def _bases(self) -> list[_BasePytest]:
        return [self._own, self._lent] if self._lent else [self._own]

    def pids(self) -> list[int]:
        return [pid for base in self._bases for pid in base.process.pids]

    @functools.cached_property
    def _notes(self) -> list[str]:
        if not self._settings.base_python and self.revision.is_working_tree():
            return [f"the working tree does not differ from {self.revision.label}"]
        return []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        self._start_early(self._own)

    def _start_early(self, base: _BasePytest) -> None:
        """Start the base's pytest now, unless no test will run or this process is a rank.

        A rank starts its base in `get_ready`, once the ranks have agreed on a port for their bases.
        """
        config = self._config
        runs_no_test = config.option.collectonly or config.pluginmanager.has_plugin("dsession")
        if not (runs_no_test or ranks.has_rank_variables()):
            try:
                base.start(base.invocation)
            except SettingError as error:
                raise pytest.UsageError(f"--throughput-against: {error}") from None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item.nodeid)

    def get_ready(self, group: RankGroup | None) -> None:
        self._own.get_ready(group)

    def gate(
        self,
        item: pytest.Item,
        case: Callable[[], CaseSpec],
        resources: SessionResources,
        monitor: Monitor,
    ) -> Leader:
        def ask(goal: Goal) -> Reply:
            return self._ask(item, case(), resources, goal)

        self._lacking = {}
        self._has_asked = False
        self._began = time.monotonic()
        warnings = [*self._notes, *self._own.process.warnings]
        packages = self._own.process.changed_packages
        base = Base(self.revision, self._settings, ask, warnings, packages)
        return Leader(monitor, self._budget, base)

    def _ask(
        self, item: pytest.Item, case: CaseSpec, resources: SessionResources, goal: Goal
    ) -> Reply:
        if not self._has_asked and (outdated := redirect.outdated(self.revision.root)):
            raise SettingError(
                f"the working tree's code is not what runs here: {outdated[0]}. Install the "
                "project again, or with `pip install -e`"
            )
        self._has_asked = True
        patience = case.timeout + _SLOWEST * (time.monotonic() - self._began)
        place = _place_of(item)
        former = self._lineage.former.get(place)
        start = functools.partial(self._start, item, case, resources, goal)
        if goal.name not in self._lacking:
            if former or self._has_file(item.path):
                reply = self._own.ask(goal, functools.partial(start, former), patience, self._began)
            else:
                reply = Reply(problem="the base has no such test", lacks_it=True)
            group = resources.ranks  # All ranks turn to the second pytest, or none does.
            if not all(group.gather(reply.lacks_it, patient=True) if group else [reply.lacks_it]):
                remark = _RENAMED.format(self._lineage.describe(former)) if former else None
                return replace(reply, remark=remark)
            self._lacking[goal.name] = reply
            self._with_todays_tests(item).get_ready(group)
        reply = self._with_todays_tests(item).ask(
            goal, functools.partial(start, None), patience, self._began
        )
        return self._with_doubts(reply, item, self._lacking[goal.name])

    def _with_todays_tests(self, item: pytest.Item) -> _BasePytest:
        return self._lent or self._lend(tests_to_lend(item))

    def _lend(self, tests: Mapping[Path, Collection[str]]) -> _BasePytest:
        ini = self._config.inipath
        loan = Loan(tests, ini.resolve() if ini else None, self._lineage)
        process = BaseProcess(self.revision, self._settings, loan)
        self._config.add_cleanup(process.close)
        invocation = replace(self._own.invocation, files=list(tests))
        self._lent = _BasePytest(process, invocation, self._settings, self._budget)
        return self._lent

    def _with_doubts(self, reply: Reply, item: pytest.Item, lacking: Reply) -> Reply:
        """Add what today's test may have replaced, where its own code differs from the base's."""
        place = _place_of(item)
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

    def _start(
        self,
        item: pytest.Item,
        case: CaseSpec,
        resources: SessionResources,
        goal: Goal,
        former: Place | None,
        process: BaseProcess,
    ) -> Start:
        dataset = case.dataset
        if dataset.source and "://" not in dataset.source:
            dataset = replace(dataset, source=os.path.abspath(dataset.source))
        trainer = case.trainer
        if callable(trainer.model):
            trainer = replace(trainer, model=OWN_MODEL)
        # The base only measures. It is the candidate that is judged.
        case = replace(
            case, dataset=dataset, trainer=trainer, thresholds={}, tolerances={}, forbid=()
        )
        path = Path(process.in_checkout(former.path if former else item.path))
        name = item.nodeid.partition("::")[2]
        if former:
            name = former.name + name.removeprefix(_place_of(item).name)
        is_priced = case.backend(self._settings) is BackendKind.S3 and ranks.is_first()
        tally = None
        if is_priced:
            tally = resources.transfers.read.lend(resources.stager.folders.open())
        test = BaseTest(path, name, case, "" if former else source_of(item))
        return Start(test, goal, resources.backends.simulators(), tally)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        for base in self._bases:
            base.leave_test()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        for base in self._bases:
            base.finish()


def tests_to_lend(item: pytest.Item) -> dict[Path, set[str]]:
    """Return the function or class of this test and of all others that measure, by file."""
    tests = defaultdict(set)
    for test in item.session.items:
        if test is item or "throughput_meter" in getattr(test, "fixturenames", ()):
            place = _place_of(test)
            tests[place.path].add(place.name.partition("::")[0])
    return tests


def _place_of(item: pytest.Item) -> Place:
    return Place(item.path.resolve(), item.nodeid.partition("::")[2].partition("[")[0])


def _resolve(ref: str, root: Path, current: Path) -> checkout.Revision:
    # pytest's root folder lies above the repository if it found a configuration file there.
    try:
        return checkout.resolve(ref, current if current.is_relative_to(root) else root)
    except SettingError as error:
        raise SettingError(f"--throughput-against: {error}") from None
