"""Sets our tests up, and judges them when their function has returned."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ..api import ThroughputMeter
from ..backends.environment import refusals_raised
from ..checkpoints.access import CheckpointAccess, CheckpointPrefix
from ..gate.outcome import outcome
from ..hooks.sources import SourceFiles
from ..meter.gating import Gate
from ..meter.monitor import Monitor
from ..meter.session import MeterSession
from ..meter.watchdog import Stalled
from ..report import formatting
from ..results import runs
from ..results.errors import MissingClientError, MissingPartError, SettingError, ThroughputError
from ..results.labels import BackendKind, Outcome
from ..results.metrics import columns_for
from ..results.redaction import redact, remember_secret_variables
from ..results.result import Result
from ..runtime.progress import Progress, StreamProgress
from ..settings import CaseSpec
from ..staging.resources import SessionResources, memory_in_use
from ..staging.s3_dataset import DatasetAccess, S3Dataset
from ..trainers import TrainerSpec
from ..trainers.base import Trainer
from ..trainers.choice import has_cuda, make_trainer, wants_pinned_memory
from . import ranks
from .privacy import public_id
from .ranks import Peers
from .reporter import PUBLIC_ID, RESULTS, reason_of
from .session import CASE, Session, session_of

# Skips or fails a test that cannot run here.


def admit(
    item: pytest.Item,
    case: CaseSpec,
    fixtures: Collection[str],
    session: Session,
    peers: Peers | None,
) -> None:
    settings = session.settings
    backend = case.backend_with(fixtures, settings) or settings.backend
    needs_machine = backend != BackendKind.MOTO or settings.against
    if session.is_xdist_worker and case.measured and needs_machine:
        pytest.fail(
            "measurements do not run under xdist, where tests compete for the machine; "
            "pass -n 0, or deselect them with -m 'not throughput'",
            pytrace=False,
        )
    if peers:
        peers.require_size(item, case)
    if "s3" in case.requires and not (backend == BackendKind.S3 or settings.bucket):
        raise MissingPartError("this test requires real S3; pass --s3-bucket")
    if "cuda" in case.requires and not has_cuda():
        raise MissingPartError("this test requires a CUDA device, and torch finds none")
    if case.faults and backend != BackendKind.SIMULATED:
        raise MissingPartError("s3_faults needs s3_dataset or s3_checkpoint on the simulator")


# A test's fixtures, and which of its markers each has already acted on.

_OF_DATASET = {
    "measured": "throughput",
    "dataset": "s3_dataset",
    "access": "s3_dataset",
    "faults": "s3_faults",
    "client": "s3_clients",
    "workers": "s3_workers",
    "shard_size": "s3_shard_sizes",
    "relaid": "s3_shard_sizes",
}


@dataclass
class Wiring:
    """The fixtures may be set up in any order."""

    dataset: DatasetAccess | None = None
    checkpoints: CheckpointAccess | None = None
    trainer: Trainer | None = None
    meter: MeterSession | None = None
    benchmark: object = None

    def connect(self) -> None:
        if self.meter:
            self.meter.context.trainer = self.trainer
            if self.dataset is not None:
                self.meter.use_dataset(self.dataset, self.dataset.sources())
            if self.checkpoints:
                self.meter.use_checkpoints(self.checkpoints.place())

    def refuse_if_late(self, old: CaseSpec, new: CaseSpec, is_called: bool) -> None:
        for field, marker, event in self._fixed(is_called):
            if getattr(old, field) != getattr(new, field):
                raise too_late(marker, event)

    def _fixed(self, is_called: bool) -> Iterator[tuple[str, str, str]]:
        if self.dataset is not None:
            for field, marker in _OF_DATASET.items():
                yield field, marker, "s3_dataset was made"
        if self.checkpoints:
            for field in ("measured", "faults", "client"):
                yield field, _OF_DATASET[field], "s3_checkpoint was made"
        if self.trainer is not None:
            yield "trainer", "gpu_trainer", "gpu_trainer was made"
        if is_called or self.checkpoints or self.dataset is not None or self.trainer is not None:
            yield "ranks", "s3_ranks", "the test had begun in one process"
        if self.meter and self.meter.has_begun:
            for field in ("rounds", "epochs"):
                yield field, f"throughput({field}=)", "measuring had begun"
        if self.meter:
            yield "timeout", "throughput(timeout=)", "throughput_meter was made"


def too_late(marker: str, event: str) -> SettingError:
    return SettingError(
        f"the marker {marker} was added after {event}, and can no longer take effect; "
        "put it on the test, or add it sooner"
    )


# Gives each test its gate, and its share of the budget.


def _has_meter(item: pytest.Item) -> bool:
    return "throughput_meter" in getattr(item, "fixturenames", ())


class Comparisons:
    def __init__(self, session: Session) -> None:
        self._against, self._base_side = session.against, session.base_side
        self._budget = session.budget
        self._to_come: set[pytest.Item] = set()

    def expect(self, selected: list[pytest.Item]) -> None:
        self._to_come = set(filter(_has_meter, selected))

    def pids(self) -> list[int]:
        return self._against.pids() if self._against else []

    def before_setup(self, item: pytest.Item, resources: SessionResources) -> None:
        if self._base_side:
            self._base_side.use(resources)
        if self._against and _has_meter(item):
            self._against.get_ready(resources.ranks)

    def gate(self, item: pytest.Item, resources: SessionResources) -> Callable[[Monitor], Gate]:
        self._to_come.discard(item)
        if self._budget:
            self._budget.begin_test(len(self._to_come))
            item.addfinalizer(self._budget.end_test)
        if self._base_side:
            return self._base_side.gate
        if self._against:
            self._against.get_ready(resources.ranks)  # the test may have asked for its meter late
            return functools.partial(self._against.gate, item, lambda: item.stash[CASE], resources)
        return functools.partial(Gate, budget=self._budget)

    def arguments_for_ranks(self) -> list[str]:
        """Their clocks start anew."""
        if not self._budget:
            return []
        return [f"--throughput-budget={max(self._budget.left_for_test, 0.001):.3f}"]


_WIRING = pytest.StashKey[Wiring]()
_MEASURED = pytest.StashKey[list[Result]]()
_INHERITED = pytest.StashKey[int]()
_HAS_DATASET = pytest.StashKey[bool]()
_CALLED = pytest.StashKey[bool]()
_JUDGED = pytest.StashKey[bool]()
_RUNNER = pytest.StashKey["Runner"]()
_JUNIT = ("bottleneck", "backend", "accelerator")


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
        self._memory_at_start: int | None = None
        self._comparisons = Comparisons(session)

    def begin(self, selected: list[pytest.Item]) -> None:
        """Called between collection and the first test, while output is not captured."""
        ranks.mute_unless_first(self._config)
        self._comparisons.expect(selected)
        self._peers = ranks.Peers.join(self._config, {i.nodeid: i.stash[CASE] for i in selected})
        if not self._session.is_xdist_worker and ranks.is_first():
            stream = sys.stdout
            with contextlib.suppress(OSError, ValueError):
                stream = os.fdopen(os.dup(stream.fileno()), "w")
                self._config.add_cleanup(stream.close)
            self._progress = StreamProgress(stream, self._config.get_terminal_writer().fullwidth)

    @functools.cached_property
    def _resources(self) -> SessionResources:
        group, others = self._peers.group if self._peers else None, self._comparisons.pids
        clients = self._session.registered
        shared = SessionResources(self._settings, self._progress, clients, group, others)
        self._config.add_cleanup(shared.close)
        return shared

    def _case(self, item: pytest.Item) -> CaseSpec:
        """Read anew at each stage, since hooks, fixtures and the test itself may add markers."""
        old, wiring = item.stash.get(CASE, None), item.stash.get(_WIRING, Wiring())
        with self._as_outcome():
            new = self._session.case(item, _HAS_DATASET in item.stash)
            if old and new != old:
                wiring.refuse_if_late(old, new, _CALLED in item.stash)
        item.stash[CASE] = new
        if new != old:
            self._admit(item, new)
            if wiring.meter:
                wiring.meter.config = self._resources.configured(wiring.meter.config, new)
        return new

    def prepare_benchmark(self, item: pytest.Item) -> None:
        self._session.benchmarks.prepare(item)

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
        request.node.stash[_HAS_DATASET] = True
        case = self._case(request.node)
        pinned = "gpu_trainer" in request.fixturenames and wants_pinned_memory(case.trainer)
        with self._as_outcome():
            if request.node.stash.get(_WIRING, Wiring()).checkpoints:
                raise SettingError("s3_dataset chooses the store; ask for it before s3_checkpoint")
            access = DatasetAccess(self._resources, case, pinned)
        in_use = contextlib.nullcontext() if ranks.delegates(case) else access.in_use()
        with in_use, self._wired(request.node, dataset=access):  # ranks start their own servers
            yield S3Dataset(access)

    def checkpoint(self, request: pytest.FixtureRequest) -> Iterator[CheckpointPrefix]:
        case, dataset = self._case(request.node), request.node.stash.get(_WIRING, Wiring()).dataset
        with contextlib.ExitStack() as stack:
            with self._as_outcome():
                access = CheckpointAccess(self._resources, case, dataset and dataset.backend)
                stack.enter_context(access.in_use())
                if ranks.delegates(case):
                    self._resources.lend_tally()
            with self._wired(request.node, checkpoints=access):
                yield CheckpointPrefix(access)

    def trainer(self, request: pytest.FixtureRequest) -> Iterator[Trainer]:
        case = self._case(request.node)
        with self._as_outcome():
            asked = TrainerSpec("none") if ranks.delegates(case) else case.trainer
            trainer = make_trainer(asked, self._resources.ranks)
        with contextlib.closing(trainer), self._wired(request.node, trainer=trainer):
            yield trainer

    def meter(self, request: pytest.FixtureRequest, benchmark: Any) -> Iterator[ThroughputMeter]:
        item, history = request.node, self._session.benchmarks.history
        case, test = self._case(item), public_id(item)
        if test != item.nodeid:
            history.rename(item.nodeid, test)
        with self._as_outcome():
            gate = self._comparisons.gate(item, self._resources)
            inherited = item.stash.get(_INHERITED, None)
            meter = self._resources.meter(case, test, history, inherited, gate)
        meter.context.files = SourceFiles(self._config.rootpath)
        meter.refresh = functools.partial(self._case, item)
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
        if CASE in item.stash:
            with self._as_outcome():
                self._comparisons.before_setup(item, self._resources)
        if self._memory_at_start is None:
            self._memory_at_start = memory_in_use(self._comparisons.pids)
        if CASE not in item.stash:
            return
        for key in (_CALLED, _JUDGED):  # a plugin may run a test again
            if key in item.stash:
                del item.stash[key]
        case = self._case(item)
        if isinstance(self._progress, StreamProgress):
            self._progress.resume_below()
        if _is_measurement(item):
            in_use = memory_in_use(self._resources.bystanders)
            item.stash[_INHERITED] = max(0, in_use - self._memory_at_start)
        self._admit(item, case)

    def _admit(self, item: pytest.Item, case: CaseSpec) -> None:
        named = {*getattr(item, "fixturenames", ()), *["s3_dataset"] * (_HAS_DATASET in item.stash)}
        with self._as_outcome():
            admit(item, case, named, self._session, self._peers)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._peers:
            self._peers.begin_test(nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if CASE not in pyfuncitem.stash or not ranks.delegates(pyfuncitem.stash[CASE]):
            return None
        extra = self._comparisons.arguments_for_ranks()
        ended, reason, results = ranks.launch(pyfuncitem, pyfuncitem.stash[CASE], extra)
        self._record(pyfuncitem, results)
        if ended == Outcome.SKIPPED:
            pytest.skip(reason)
        if ended != Outcome.PASSED:
            pytest.fail(reason, pytrace=False)
        return True

    def begin_call(self, item: pytest.Item) -> None:
        self._case(item)
        item.stash[_CALLED] = True
        if meter := item.stash.get(_WIRING, Wiring()).meter:
            meter.end_setup()

    @contextlib.contextmanager
    def judging(self, item: pytest.Item) -> Iterator[None]:
        """Entered when the test function has ended. Its error, if any, is raised within."""
        if CASE in item.stash and _CALLED in item.stash and ranks.delegates(item.stash[CASE]):
            yield
            return
        meter = item.stash.get(_WIRING, Wiring()).meter
        with self._as_outcome():
            try:
                with refusals_raised():
                    yield
                    if meter:
                        meter.finish(item.runtest)
            except AssertionError:  # the test's own; what it measured is still worth showing
                if meter:
                    meter.close()
                    item.stash[_MEASURED] = list(meter.results(skip_void=True).values())
                raise
            if ranks.delegates(self._case(item)):
                raise too_late("s3_ranks", "the test had begun in one process")
            self._judge(item, list(meter.results(skip_void=True).values()) if meter else [])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:  # This comes after every fixture's teardown, since those may write too.
            if CASE in item.stash:
                self._resources.backends.end_test()
        if _JUDGED in item.stash:
            with self._as_outcome():
                if self._session.case(item, _HAS_DATASET in item.stash) != item.stash[CASE]:
                    raise too_late("that its teardown applies", "the test was judged")

    def _judge(self, item: pytest.Item, results: list[Result]) -> None:
        case, benchmarks = item.stash[CASE], self._session.benchmarks
        declared = [*case.thresholds, *(str(metric.tolerance) for metric in case.tolerances)]
        declared += ["forbid"] * bool(case.forbid)
        problems = [*benchmarks.history.problems, *benchmarks.ignored]
        strict, missing = self._settings.strict, benchmarks.history.missing
        decision = outcome(results, declared, strict, problems, missing)
        item.stash[_JUDGED] = True
        self._record(item, [replace(result, outcome=decision.outcome) for result in results])
        if decision.outcome is Outcome.FAILED:
            explained = [formatting.explain_failure(*failed) for failed in decision.failed]
            pytest.fail(redact("\n".join([*explained, *decision.others])), pytrace=False)

    def _record(self, item: pytest.Item, results: list[Result]) -> None:
        item.stash[_MEASURED] = results
        benchmark, test = item.stash.get(_WIRING, Wiring()).benchmark, public_id(item)
        if results and benchmark is None:
            pytest.fail("with s3_ranks, name throughput_meter among the arguments", pytrace=False)
        for result in results:
            self._session.benchmarks.record(benchmark, test, result, self._resources.machine)
        if results:
            last = results[-1].to_dict()
            keys = [*(metric.name for metric in columns_for(results[-1:]).values()), *_JUNIT]
            item.user_properties += [(key, last[key]) for key in keys if last[key] is not None]
            if last["comparison"]:
                item.user_properties.append(("verdict", last["comparison"]["verdict"]))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CASE in item.stash:
            remember_secret_variables()  # The test may have set one, which its teardown removes.
        if self._settings.strict and report.skipped and _is_measurement(item):
            self._refuse_benchmark_skip(report)
        if CASE in item.stash and (
            report.when == "call" or (report.when == "setup" and not report.passed)
        ):
            results = [runs.cleaned(result.to_dict()) for result in item.stash.get(_MEASURED, [])]
            if results or _is_measurement(item):
                setattr(report, RESULTS, results)
                setattr(report, PUBLIC_ID, public_id(item))
            if self._peers:
                self._peers.end_test(item, report, results)
        return report

    @staticmethod
    def _refuse_benchmark_skip(report: pytest.TestReport) -> None:
        if isinstance(report.longrepr, tuple) and "(--benchmark-" in (reason := reason_of(report)):
            report.outcome = "failed"
            report.longrepr = f"nothing was measured: {reason} (--throughput-strict)"


def _is_measurement(item: pytest.Item) -> bool:
    return CASE in item.stash and (
        item.stash[CASE].measured or "throughput_meter" in getattr(item, "fixturenames", ())
    )
