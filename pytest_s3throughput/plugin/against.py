"""--throughput-against in the user's own pytest, which is the candidate."""

from __future__ import annotations

import functools
import inspect
import math
import os
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..against import checkout, redirect
from ..against.messages import OWN_MODEL, BaseTest, Goal, Reply, Start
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
_SLOWEST = 20
"""A base that takes this many times as long as the test so far, beyond its timeout, hangs."""


def source_of(item: pytest.Item) -> str:
    try:
        return inspect.getsource(item.function)  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError):
        return ""


class Against:
    """Starts the base's pytest, and passes each test's goals on to it."""

    def __init__(
        self, config: pytest.Config, settings: SessionSettings, budget: Budget | None
    ) -> None:
        self._settings = settings
        self._budget = budget
        asked = config.invocation_params
        self.revision = _resolve(str(settings.against), config.rootpath, asked.dir)
        self._process = BaseProcess(self.revision, settings)
        has_cache = config.pluginmanager.has_plugin("cacheprovider")
        self._invocation = Invocation(
            [*map(str, asked.args)], [*config.args], asked.dir, config.rootpath, has_cache
        )
        self._cannot_start: str | None = None
        self._is_in_test = False
        self._over: Reply | None = None
        """The base's last reply, once it has left the current test."""
        self._began = time.monotonic()
        config.add_cleanup(self._process.close)

    def pids(self) -> list[int]:
        return self._process.pids

    @functools.cached_property
    def _notes(self) -> list[str]:
        notes = []
        label = self.revision.label
        if not self._settings.base_python and (files := self.revision.changed_lock_files()):
            notes.append(
                f"dependencies differ from those of {label} ({', '.join(files[:5])}), but both "
                "sides ran with the installed ones; name an interpreter that has the base's with "
                "--throughput-base-python"
            )
        elif not self._settings.base_python and self.revision.is_working_tree():
            notes.append(f"the working tree does not differ from {label}")
        return notes

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        config = session.config
        runs_no_test = config.option.collectonly or config.pluginmanager.has_plugin("dsession")
        if not (runs_no_test or ranks.has_rank_variables()):
            try:
                self._process.start(self._invocation)
            except SettingError as error:
                raise pytest.UsageError(f"--throughput-against: {error}") from None

    def get_ready(self, group: RankGroup | None) -> None:
        """Wait until the base has collected its tests, which would disturb a measurement."""
        process = self._process
        budget = self._budget
        is_spent = bool(budget and budget.left <= 0)
        if group:  # The base's ranks start together, or not at all.
            states = group.gather((process.is_running, is_spent), patient=True)
            is_spent = any(spent for _, spent in states)
            if not all(is_running for is_running, _ in states):
                process.stop()
        if is_spent or self._cannot_start:
            process.stop()
            return
        if not process.is_running:
            variables = ranks.for_another_group(self._invocation.environment, group)
            process.start(replace(self._invocation, environment=variables))
        try:
            process.wait_until_ready(min(_SECONDS_TO_COLLECT, budget.left if budget else 1e9))
        except TimeoutError:
            if not (budget and budget.left <= 0):
                self._cannot_start = f"it collected for more than {_SECONDS_TO_COLLECT} s"
        except BaseDied as error:
            if python := self._settings.base_python:
                raise SettingError(
                    f"the base cannot run under {python}, which needs pytest-s3throughput and the "
                    f"base's dependencies; {error}"
                ) from None
            self._cannot_start = str(error)
            process.close()

    def gate(
        self,
        item: pytest.Item,
        case: Callable[[], CaseSpec],
        resources: SessionResources,
        monitor: Monitor,
    ) -> Leader:
        def ask(goal: Goal) -> Reply:
            return self._ask(item, case(), resources, goal)

        self._over = None
        self._began = time.monotonic()
        warnings = [*self._notes, *self._process.warnings]
        return Leader(monitor, self._budget, Base(self.revision.label, ask, warnings))

    def _ask(
        self, item: pytest.Item, case: CaseSpec, resources: SessionResources, goal: Goal
    ) -> Reply:
        process = self._process
        budget = self._budget
        if self._over:
            return self._over
        if not self._is_in_test and (outdated := redirect.outdated(self.revision.root)):
            raise SettingError(
                f"the working tree's code is not what runs here: {outdated[0]}. Install the "
                "project again, or with `pip install -e`"
            )
        if not self._is_in_test and not self.revision.has(item.path):
            return Reply(problem="the base has no such test", verdict=Verdict.NEW)
        if self._cannot_start:
            return Reply(problem=f"the base cannot run, since {self._cannot_start}")
        patience = case.timeout + _SLOWEST * (time.monotonic() - self._began)
        try:
            if not process.is_running or (budget and budget.left <= 0):
                raise TimeoutError
            message = goal if self._is_in_test else self._start(item, case, resources, goal)
            self._is_in_test = True
            reply = process.ask(message, min(patience, budget.left if budget else patience))
        except BaseDied as error:
            reply = Reply(problem=f"the test fails in the base: {error}", is_over=True)
        except TimeoutError:
            is_spent = budget and (budget.left <= 0 or not self._is_in_test)
            if budget and is_spent:
                return Reply(problem=out_of(budget), verdict=Verdict.INCONCLUSIVE)
            reply = Reply(problem=f"the base gave no answer in {patience:.0f} s", is_over=True)
        reply = replace(reply, problem=reply.problem and process.as_in_tree(reply.problem))
        if reply.is_over:
            self._is_in_test = False
            self._over = replace(reply, recording=None)
        return reply

    def _start(
        self, item: pytest.Item, case: CaseSpec, resources: SessionResources, goal: Goal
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
        path = Path(self._process.moved(item.path))
        name = item.nodeid.partition("::")[2]
        is_priced = case.backend(self._settings) is BackendKind.S3 and ranks.is_first()
        tally = None
        if is_priced:
            tally = resources.transfers.read.lend(resources.stager.folders.open())
        test = BaseTest(path, name, case, source_of(item))
        return Start(test, goal, resources.backends.simulators(), tally)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        was_in_test = self._is_in_test
        self._is_in_test = False
        if was_in_test and self._process.is_running:
            self._process.release(self._budget.left if self._budget else math.inf)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._process.is_ready and not self._is_in_test:  # Otherwise the run was interrupted.
            self._process.release()
        self._process.close()


def _resolve(ref: str, root: Path, current: Path) -> checkout.Revision:
    # pytest's root folder lies above the repository if it found a configuration file there.
    try:
        return checkout.resolve(ref, current if current.is_relative_to(root) else root)
    except SettingError as error:
        raise SettingError(f"--throughput-against: {error}") from None
