"""Sets our tests up, and judges them when their function has returned."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ..harness.access import DatasetAccess
from ..harness.dataset import S3Dataset
from ..harness.meter import ThroughputMeter
from ..harness.resources import SessionResources
from ..harness.session import MeterSession
from ..harness.settings import CaseSpec
from ..harness.trainer import has_cuda, make_trainer, wants_pinned_memory
from ..history import runs
from ..meter.watchdog import Stalled
from ..model.errors import MissingClientError, MissingPartError, ThroughputError
from ..model.labels import BackendKind, Outcome
from ..model.metrics import COLUMNS
from ..model.result import Result
from ..model.units import redact
from ..report import formatting
from ..runtime.progress import Progress, StreamProgress
from ..verdict.outcome import outcome
from ..workloads.trainers import TrainerSpec
from ..workloads.trainers.base import Trainer
from . import ranks
from .reporter import RESULTS
from .session import CASE, Session, session_of


@dataclass
class Wiring:
    """A test's fixtures, which may be set up in any order."""

    dataset: DatasetAccess | None = None
    trainer: Trainer | None = None
    meter: MeterSession | None = None
    benchmark: object = None

    def connect(self) -> None:
        if self.meter:
            self.meter.context.trainer = self.trainer
            if self.dataset is not None:
                self.meter.use_dataset(self.dataset, self.dataset.sources())


_WIRING = pytest.StashKey[Wiring]()
_MEASURED = pytest.StashKey[list[Result]]()
_RUNNER = pytest.StashKey["Runner"]()
_JUNIT = (*(metric.name for metric in COLUMNS.values()), "bottleneck", "backend", "accelerator")


def runner_of(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        config.stash[_RUNNER] = Runner(session_of(config))
        config.pluginmanager.register(config.stash[_RUNNER], "s3throughput-runner")
    return config.stash[_RUNNER]


class Runner:
    def __init__(self, session: Session) -> None:
        self._session, self._settings, self._config = session, session.settings, session.config
        self._progress = Progress()
        self._peers: ranks.Peers | None = None

    def begin(self, selected: list[pytest.Item]) -> None:
        """Called between collection and the first test, while output is not captured."""
        ranks.mute_unless_first(self._config)
        self._peers = ranks.Peers.join(
            self._config, {i.nodeid: i.stash[CASE].timeout for i in selected}
        )
        if not self._session.is_xdist_worker and ranks.is_first():
            stream = sys.stdout
            with contextlib.suppress(OSError, ValueError):
                stream = os.fdopen(os.dup(stream.fileno()), "w")
                self._config.add_cleanup(stream.close)
            self._progress = StreamProgress(stream, self._config.get_terminal_writer().fullwidth)

    @functools.cached_property
    def _resources(self) -> SessionResources:
        group = self._peers.group if self._peers else None
        shared = SessionResources(self._settings, self._progress, self._session.registered, group)
        self._config.add_cleanup(shared.close)
        return shared

    def _case(self, item: pytest.Item) -> CaseSpec:
        if CASE not in item.stash:  # the fixture was asked for by request.getfixturevalue
            self._session.adopt([item], [])
        return item.stash[CASE]

    @contextlib.contextmanager
    def _as_outcome(self) -> Iterator[None]:
        """Our errors name their cause, and a traceback would only hide it."""
        try:
            yield
        except MissingPartError as error:
            named = self._session.given.get("--s3-clients", ("", ""))[1] == "--s3-clients"
            if self._settings.strict or (named and isinstance(error, MissingClientError)):
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        except (ThroughputError, Stalled) as error:
            raise pytest.fail.Exception(redact(str(error)), pytrace=False) from None

    @contextlib.contextmanager
    def _wired(self, item: pytest.Item, **parts: object) -> Iterator[None]:
        wiring = item.stash[_WIRING] = replace(item.stash.get(_WIRING, Wiring()), **parts)  # type: ignore[arg-type]
        wiring.connect()
        yield
        item.stash[_WIRING] = Wiring()  # pytest keeps items, and should not keep models

    def dataset(self, request: pytest.FixtureRequest) -> Iterator[S3Dataset]:
        case = self._case(request.node)
        pinned = "gpu_trainer" in request.fixturenames and wants_pinned_memory(case.trainer)
        with self._as_outcome():
            access = DatasetAccess(self._resources, case, pinned)
        in_use = contextlib.nullcontext() if ranks.delegates(case) else access.in_use()
        with in_use, self._wired(request.node, dataset=access):  # ranks start their own servers
            yield S3Dataset(access)

    def trainer(self, request: pytest.FixtureRequest) -> Iterator[Trainer]:
        case = self._case(request.node)
        with self._as_outcome():
            asked = TrainerSpec("none") if ranks.delegates(case) else case.trainer
            trainer = make_trainer(asked, self._resources.ranks)
        with contextlib.closing(trainer), self._wired(request.node, trainer=trainer):
            yield trainer

    def meter(self, request: pytest.FixtureRequest, benchmark: Any) -> Iterator[ThroughputMeter]:
        item, history = request.node, self._session.benchmarks.history
        with self._as_outcome():
            meter = self._resources.meter(self._case(item), item.nodeid, history)
        with contextlib.closing(meter), self._wired(item, meter=meter, benchmark=benchmark):
            yield ThroughputMeter(meter)
        benchmark.skipped = True  # we recorded through copies; spare the "not used" warning

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """SIGTERM, as CI sends to a cancelled job, cleans up like Ctrl-C."""
        ours = CASE in item.stash and threading.current_thread() is threading.main_thread()
        if not ours or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return (yield)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if CASE not in item.stash:
            return
        case = item.stash[CASE]
        if isinstance(self._progress, StreamProgress):
            self._progress.resume_below()
        has_dataset = "s3_dataset" in getattr(item, "fixturenames", ())
        backend = case.backend(self._settings) if has_dataset else self._settings.backend
        if self._session.is_xdist_worker and case.measured and backend != BackendKind.MOTO:
            pytest.fail(
                "measurements do not run under xdist, where tests compete for the machine; "
                "pass -n 0, or deselect them with -m 'not throughput'",
                pytrace=False,
            )
        if self._peers:
            self._peers.require_size(item, case)
        with self._as_outcome():
            if "s3" in case.requires and not (backend == BackendKind.S3 or self._settings.bucket):
                raise MissingPartError("this test requires real S3; pass --s3-bucket")
            if "cuda" in case.requires and not has_cuda():
                raise MissingPartError("this test requires a CUDA device, and torch finds none")
            if case.faults and backend != BackendKind.SIMULATED:
                raise MissingPartError("s3_faults needs s3_dataset on the simulator")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._peers:
            self._peers.begin_test(nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if CASE not in pyfuncitem.stash or not ranks.delegates(pyfuncitem.stash[CASE]):
            return None
        ended, reason, results = ranks.launch(pyfuncitem, pyfuncitem.stash[CASE])
        self._record(pyfuncitem, results)
        if ended == Outcome.SKIPPED:
            pytest.skip(reason)
        if ended != Outcome.PASSED:
            pytest.fail(reason, pytrace=False)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if CASE not in item.stash or ranks.delegates(item.stash[CASE]):
            return (yield)
        if meter := item.stash.get(_WIRING, Wiring()).meter:
            meter.end_setup()
        with self._as_outcome():
            try:
                yield
                while meter and meter.end_call():
                    item.runtest()
            except AssertionError:  # the test's own; what it measured is still worth showing
                if meter:
                    meter.close()
                    item.stash[_MEASURED] = list(meter.results(skip_void=True).values())
                raise
            self._judge(item, list(meter.results(skip_void=True).values()) if meter else [])

    def _judge(self, item: pytest.Item, results: list[Result]) -> None:
        case, problems = item.stash[CASE], self._session.benchmarks.history.problems
        declared = [*case.thresholds, *(str(metric.tolerance) for metric in case.tolerances)]
        decision = outcome(results, declared, self._settings.strict, problems)
        self._record(item, [replace(result, outcome=decision.outcome) for result in results])
        if decision.outcome is Outcome.FAILED:
            explained = [formatting.explain_failure(*failed) for failed in decision.failed]
            pytest.fail(redact("\n".join([*explained, *decision.others])), pytrace=False)

    def _record(self, item: pytest.Item, results: list[Result]) -> None:
        item.stash[_MEASURED] = results
        for result in results:
            benchmark = item.stash[_WIRING].benchmark
            self._session.benchmarks.record(benchmark, result, self._resources.machine)
        if results:
            last = results[-1].to_dict()
            item.user_properties += [(key, last[key]) for key in _JUNIT if last[key] is not None]
            if last["comparison"]:
                item.user_properties.append(("verdict", last["comparison"]["verdict"]))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CASE in item.stash and (
            report.when == "call" or (report.when == "setup" and not report.passed)
        ):
            results = [runs.cleaned(result.to_dict()) for result in item.stash.get(_MEASURED, [])]
            if results or item.stash[CASE].measured:
                setattr(report, RESULTS, results)
            if self._peers:
                self._peers.end_test(item, report, results)
        return report
