"""The pytest of the base revision, which runs the tests that the candidate names."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import traceback
from collections.abc import Generator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import pytest

from ..against import redirect
from ..against.lending import Additions, lacking_feature
from ..against.messages import OWN_MODEL, Goal, Greeting, Reply, Start, is_traced
from ..against.sides import Follower, Released
from ..meter.monitor import Monitor
from ..results.labels import Verdict
from ..results.redaction import redact
from ..runtime.threads import when_orphaned
from ..settings import BASE_VARIABLE
from ..staging.case import CaseSpec
from ..staging.resources import SessionResources
from .base_pytest import source_of
from .reporter import reason_of

_LONGEST_REASON = 400
"""Characters. The base's error becomes a part of one sentence in the verdict."""


class BaseSide:
    """The plugin that takes over the session, and answers the candidate's `BasePytest`."""

    def __init__(self, config: pytest.Config) -> None:
        self._connection = Connection(int(os.environ.pop(BASE_VARIABLE)))
        os.set_inheritable(self._connection.fileno(), False)
        self._greeting: Greeting = self._connection.recv()
        self.settings = self._greeting.settings
        when_orphaned(self._vanish, self._greeting.parent)
        self._start: Start | None = None
        self._follower: Follower | None = None
        self._uncollected: dict[Path, str] = {}
        self._problem: str | None = None
        self._new_feature: str | None = None
        self._modules: dict[Path, pytest.Module] = {}
        self._has_changed = False
        # The base must not write to the user's log file.
        has_logging = config.pluginmanager.has_plugin("logging")
        if has_logging and (config.option.log_file or config.getini("log_file")):
            config.option.log_file = str(self._greeting.folder / "pytest.log")

    def _vanish(self) -> NoReturn:
        """End this process and its workers, since the candidate was killed.

        The candidate's janitor does so too, and removes the checkout, unless it was killed as well.
        """
        os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def case(self, own: CaseSpec) -> CaseSpec:
        case = self._start.case if self._start else own
        return replace(case, trainer=own.trainer) if case.trainer.model == OWN_MODEL else case

    def use(self, resources: SessionResources) -> None:
        if start := self._start:
            resources.backends.adopt(start.simulators)
            resources.transfers.read.borrow(start.tally)

    def gate(self, monitor: Monitor) -> Follower:
        assert self._start
        if self._follower:  # A plugin runs the test again, and its rounds would be other ones.
            raise Released("the comparison is over")
        self._follower = Follower(monitor, self._start.goal, self._exchange)
        return self._follower

    def _exchange(self, reply: Reply) -> Goal | None:
        reply = replace(reply, strays=tuple(redirect.strays()), is_traced=is_traced())
        try:
            self._connection.send(replace(reply, has_changed=self._has_changed))
            message: Goal | None = self._connection.recv()
        except (EOFError, OSError):
            self._vanish()
        return message

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        """Collect whole files, and only those that exist, since the base may lack some tests."""
        config = session.config
        config.option.maxfail = 0
        config.option.usepdb = False
        config.option.trace = False
        if self._greeting.is_lent:
            config.args.clear()
        elif config.option.pyargs:
            return None
        paths = dict.fromkeys(os.path.abspath(word.partition("::")[0]) for word in config.args)
        for file in self._greeting.files:
            if not any(Path(file).is_relative_to(path) for path in paths):
                paths[file] = None
        config.args[:] = [path for path in paths if os.path.exists(path)]
        return None if config.args else True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Undo all deselection. The candidate chooses the tests, whose markers may differ here."""
        collected = [*items]
        yield
        items[:] = dict.fromkeys([*items, *collected])

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._modules[collector.path] = collector

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not self._problem:
            self._new_feature = lacking_feature(call.excinfo.value)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            lines = report.longreprtext.splitlines() if report.failed else [reason_of(report)]
            errors = [line[1:].strip() for line in lines if line.startswith("E ")]
            self._uncollected[Path(report.fspath)] = _brief(" ".join(errors[-2:] or lines[-1:]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and not self._problem:
            ended = "fails" if report.failed else "is skipped"
            self._problem = f"the test {ended} in the base: {_brief(reason_of(report))}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        """Run the tests that are asked for, and exit before any plugin can write a report."""
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # The candidate interrupts us so.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            reply = Reply()
            while isinstance(start := self._exchange(reply), Start):
                reply = replace(self._run(session, start), is_over=True)
            _tear_down(session, None)
            self._exchange(Reply())
        except BaseException as error:
            os.write(2, f"\n{_brief(''.join(traceback.format_exception_only(error)))}".encode())
            _tear_down(session, None)
        finally:
            os._exit(1)

    def _run(self, session: pytest.Session, start: Start) -> Reply:
        items = session.items
        checkout = str(self._greeting.checkout)
        tree = str(self._greeting.tree)
        self._start = start
        self._follower = None
        self._problem = None
        self._new_feature = None
        self._has_changed = False
        for item, following in zip(items, [*items[1:], None], strict=False):
            name = item.nodeid.partition("::")[2]  # A parameter in it may be a path.
            if item.path == start.path and start.name in (name, name.replace(checkout, tree)):
                self._has_changed = bool(start.source) and source_of(item) != start.source
                _tear_down(session, item)  # The candidate may have skipped the test before.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                return self._last_reply()
        for path, why in self._uncollected.items():
            if start.path.is_relative_to(session.config.rootpath / path):
                return Reply(problem=f"the base cannot collect the test: {why}")
        module = self._modules.get(start.path)
        additions = Additions.of(vars(module.obj)) if module else None
        if additions and (feature := additions.undefined.get(re.split(r"\W", start.name)[0])):
            return _as_new(feature)
        function = start.name.partition("[")[0]
        names = [item.nodeid.partition("::")[2] for item in items if item.path == start.path]
        cases = [
            name.removeprefix(function) for name in names if name.partition("[")[0] == function
        ]
        return Reply(problem="the base has no such test", lacks_it=True, other_cases=tuple(cases))

    def _last_reply(self) -> Reply:
        if not self._problem:
            return Reply(problem="the base's test measures nothing", lacks_it=True)
        reply = _as_new(self._new_feature) if self._new_feature else Reply(problem=self._problem)
        if self._follower:
            return replace(reply, recording=self._follower.last_reply().recording)
        return reply


def _as_new(feature: str) -> Reply:
    return Reply(problem=f"the base lacks what it needs: {_brief(feature)}", verdict=Verdict.NEW)


def _brief(text: str) -> str:
    """Return the text on one short line. A secret that is cut in two could not be redacted."""
    return " ".join(redact(text).split())[:_LONGEST_REASON]


def _tear_down(session: pytest.Session, up_to: pytest.Item | None) -> None:
    """Tear fixtures down and ignore their errors, since they have served their test."""
    with contextlib.suppress(Exception, pytest.fail.Exception):
        session._setupstate.teardown_exact(up_to)  # noqa: SLF001
