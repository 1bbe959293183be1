"""Sets our tests up, and judges them when their function has returned."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import MissingClientError, MissingPartError, ThroughputError
from ..harness.dataset import S3Dataset
from ..harness.gate import Gate
from ..harness.meter import ThroughputMeter
from ..harness.settings import Case
from ..harness.trainer import has_cuda, make_trainer, wants_pinned_memory
from ..harness.workbench import Workbench
from ..measure.watchdog import Stalled
from ..progress import Progress, StreamProgress
from ..report import stored, words
from ..result import Result
from ..trainers.base import Trainer
from ..units import redact
from ..verdict.regression import MAX_ROUNDS
from . import ranks
from .reporter import RESULTS
from .session import CASE

if TYPE_CHECKING:
    from .session import Session

_METER = pytest.StashKey[tuple[ThroughputMeter, Any]]()
_MEASURED = pytest.StashKey[list[Result]]()
_JUNIT = (
    "samples_per_second bytes_per_second gpu_utilization data_wait time_to_first_batch "
    "cpu_utilization peak_memory requests_per_sample bottleneck backend accelerator"
)


class Runner:
    def __init__(self, session: Session) -> None:
        self._session, self._settings, self._config = session, session.settings, session.config
        self._progress = Progress()
        self._peers: ranks.Peers | None = None

    def begin(self, selected: list[pytest.Item]) -> None:
        """Called between collection and the first test, while output is not captured."""
        self._peers = ranks.Peers.join(
            self._config, {i.nodeid: i.stash[CASE].timeout for i in selected}
        )
        if not self._session.is_xdist_worker and ranks.is_first():
            stream: Any = sys.stdout
            with contextlib.suppress(OSError, ValueError):
                stream = os.fdopen(os.dup(stream.fileno()), "w")
                self._config.add_cleanup(stream.close)
            self._progress = StreamProgress(stream, self._config.get_terminal_writer().fullwidth)

    @functools.cached_property
    def _bench(self) -> Workbench:
        team = self._peers.team if self._peers else None
        bench = Workbench(self._settings, self._progress, self._session.registered, team)
        self._config.add_cleanup(bench.close)
        return bench

    def _case(self, item: pytest.Item) -> Case:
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

    def dataset(self, request: pytest.FixtureRequest) -> Iterator[S3Dataset]:
        with self._as_outcome():
            dataset = S3Dataset(self._bench, self._case(request.node))
        with contextlib.ExitStack() as undo:
            if not ranks.delegates(self._case(request.node)):  # ranks start their own servers
                undo.enter_context(dataset._backend.environment())
            undo.callback(dataset._close)
            if "gpu_trainer" in request.fixturenames:
                dataset._wants_pinned = wants_pinned_memory(self._case(request.node).trainer)
            yield dataset

    def trainer(self, request: pytest.FixtureRequest) -> Iterator[Trainer]:
        case = self._case(request.node)
        with self._as_outcome():
            asked = {"model": "none"} if ranks.delegates(case) else case.trainer
            trainer = make_trainer(asked, self._bench.team)
        yield trainer
        trainer.close()

    def meter(self, request: pytest.FixtureRequest, benchmark: Any) -> Iterator[ThroughputMeter]:
        item, settings = request.node, self._settings
        case = self._case(item)
        gate = Gate(
            self._session.benchmarks.history,
            self._bench.machine,
            settings.max_regression if case.max_regression is None else case.max_regression,
            settings.max_rounds or MAX_ROUNDS,
        )
        if self._bench.team:
            with self._as_outcome():
                gate = self._bench.team.gather(gate, patient=True)[0]  # one baseline for all
        meter = ThroughputMeter(self._bench, case, item.nodeid, gate)
        item.stash[_METER] = meter, benchmark
        yield meter
        meter._close()
        del item.stash[_METER]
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
        if self._session.is_xdist_worker and case.measured and backend != "moto":
            pytest.fail(
                "measurements do not run under xdist, where tests compete for the machine; "
                "pass -n 0, or deselect them with -m 'not throughput'",
                pytrace=False,
            )
        if self._peers:
            self._peers.require_size(item, case)
        with self._as_outcome():
            if "s3" in case.requires and not (backend == "s3" or self._settings.bucket):
                raise MissingPartError("this test requires real S3; pass --s3-bucket")
            if "cuda" in case.requires and not has_cuda():
                raise MissingPartError("this test requires a CUDA device, and torch finds none")
            if case.faults and backend != "simulated":
                raise MissingPartError("s3_faults needs s3_dataset on the simulator")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._peers:
            self._peers.begin_test(nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if CASE not in pyfuncitem.stash or not ranks.delegates(pyfuncitem.stash[CASE]):
            return None
        outcome, reason, results = ranks.launch(pyfuncitem, pyfuncitem.stash[CASE])
        self._record(pyfuncitem, results)
        if outcome == "skipped":
            pytest.skip(reason)
        if outcome != "passed":
            pytest.fail(reason, pytrace=False)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if CASE not in item.stash or ranks.delegates(item.stash[CASE]):
            return (yield)
        meter = item.stash[_METER][0] if _METER in item.stash else None
        if meter:
            fixtures = getattr(item, "funcargs", {})
            meter._attach(fixtures.get("s3_dataset"), fixtures.get("gpu_trainer"))
        with self._as_outcome():
            try:
                yield
                while meter and meter._call_again():
                    item.runtest()
            except AssertionError:  # the test's own; what it measured is still worth showing
                if meter:
                    meter._close()
                    item.stash[_MEASURED] = meter._results()
                raise
            self._judge(item, meter._results() if meter else [])

    def _judge(self, item: pytest.Item, results: list[Result]) -> None:
        case, strict = item.stash[CASE], self._settings.strict
        declared = [*case.thresholds, *["max_regression"] * (case.max_regression is not None)]
        if declared and not results:
            pytest.fail(
                f"{', '.join(declared)} declared, but nothing was measured; "
                "call throughput_meter.run(), or loop over throughput_meter.watch()",
                pytrace=False,
            )
        found = [(result, words.failures(result, strict)) for result in results]
        messages = [
            words.explain_failure(result, problems) for result, problems in found if problems
        ]
        if strict and any(result.comparison for result in results):
            messages += [
                f"{text} (--throughput-strict)"
                for text in self._session.benchmarks.history.problems
            ]
        self._record(
            item, [replace(r, outcome="failed" if messages else "passed") for r in results]
        )
        if messages:
            pytest.fail(redact("\n".join(messages)), pytrace=False)

    def _record(self, item: pytest.Item, results: list[Result]) -> None:
        item.stash[_MEASURED] = results
        for result in results:
            self._session.benchmarks.record(item.stash[_METER][1], result, self._bench.machine)
        if results:
            figures = ((name, getattr(results[-1], name)) for name in _JUNIT.split())
            item.user_properties += [(name, value) for name, value in figures if value is not None]
            if results[-1].comparison:
                item.user_properties.append(("verdict", results[-1].comparison.verdict))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CASE in item.stash and (
            report.when == "call" or (report.when == "setup" and not report.passed)
        ):
            results = [stored.cleaned(result.to_dict()) for result in item.stash.get(_MEASURED, [])]
            if results or item.stash[CASE].measured:
                setattr(report, RESULTS, results)
            if self._peers:
                self._peers.end_test(item, report, results)
        return report
