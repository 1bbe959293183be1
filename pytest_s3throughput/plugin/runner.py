"""Sets our tests up, provides their fixtures, and judges them when their function has returned."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from ..api import ThroughputMeter
from ..backends.environment import refusals_raised
from ..checkpoints.access import CheckpointPrefix
from ..gate.outcome import Decision, failures, outcome
from ..harness import Harness
from ..hooks.sources import SourceFiles
from ..meter.context import Trainer
from ..meter.gating import Gate
from ..meter.monitor import Monitor
from ..meter.probes import pipeline_memory
from ..meter.watchdog import Stalled
from ..report import terminal, verdict
from ..results import runs
from ..results.errors import MissingClientError, MissingPartError, SettingError, ThroughputError
from ..results.labels import BackendKind, Outcome
from ..results.metrics import columns_for
from ..results.redaction import redact, remember_secret_variables
from ..results.result import Result
from ..runtime.progress import Progress, StreamProgress
from ..staging.case import CaseSpec
from ..staging.resources import SessionResources
from ..staging.s3_dataset import DatasetAccess, S3Dataset
from ..trainers import TrainerSpec
from ..trainers.choice import has_cuda, make_trainer, wants_pinned_memory
from . import ranks
from .benchmarks import public_id
from .markers import fixtures_of, has_meter
from .reporter import PUBLIC_ID, RESULTS, reason_of
from .session import CASE, Session, session_of

_BEGUN_ALONE = "the test had begun in one process"
_ONLY_WHEN_STRICT = "this fails because of --throughput-strict"


@dataclass
class _TestState:
    """What one of our tests has done, from its setup to its teardown."""

    harness: Harness
    benchmark: object = None
    """pytest-benchmark's fixture, while the meter is open."""
    inherited_memory: int | None = None
    has_dataset: bool = False
    """Whether it has asked for `s3_dataset`, which need not be among its arguments."""
    is_called: bool = False
    is_judged: bool = False
    results: list[Result] = field(default_factory=list)
    announced: set[str] = field(default_factory=set)
    """The results whose verdict was printed before a profile."""

    def refuse_late_markers(self, old: CaseSpec, new: CaseSpec) -> None:
        """Raise if the case has changed in a field that was already acted on."""
        for event, markers in self._events():
            for name, marker in markers.items():
                if getattr(old, name) != getattr(new, name):
                    raise _too_late(marker, event)

    def _events(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield what has happened, with the fields that it has fixed and the marker of each."""
        harness = self.harness
        store = {"measured": "throughput", "faults": "s3_faults", "client": "s3_clients"}
        if harness.dataset is not None:
            data = {"dataset": "s3_dataset", "access": "s3_dataset", "workers": "s3_workers"}
            shards = {"shard_size": "s3_shard_sizes", "relaid": "s3_shard_sizes"}
            yield "s3_dataset was made", store | data | shards
        if harness.checkpoints:
            yield "s3_checkpoint was made", store
        if harness.trainer:
            yield "gpu_trainer was made", {"trainer": "gpu_trainer"}
        if harness.meter:
            yield "throughput_meter was made", {"timeout": "throughput(timeout=)"}
        if harness.meter and harness.meter.has_begun:
            lengths = {"rounds": "throughput(rounds=)", "epochs": "throughput(epochs=)"}
            yield "measuring had begun", lengths
        if self.is_called or harness.dataset is not None or harness.checkpoints or harness.trainer:
            yield _BEGUN_ALONE, {"ranks": "s3_ranks"}

    def measured(self) -> list[Result]:
        meter = self.harness.meter
        return list(meter.results(skip_void=True).values()) if meter else []


def _too_late(marker: str, event: str) -> SettingError:
    return SettingError(
        f"the marker {marker} was added after {event}, and can no longer take effect; "
        "put it on the test, or add it sooner"
    )


_STATE = pytest.StashKey[_TestState]()
_RUNNER = pytest.StashKey["Runner"]()


def runner_of(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        config.stash[_RUNNER] = Runner(session_of(config))
        config.pluginmanager.register(config.stash[_RUNNER], "s3throughput-runner")
    return config.stash[_RUNNER]


def _is_measurement(item: pytest.Item) -> bool:
    return CASE in item.stash and (item.stash[CASE].measured or has_meter(item))


class Runner:
    """Runs our tests. Its methods are in the order in which a test meets them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._settings = session.settings
        self._config = session.config
        self._progress = Progress()
        self._peers: ranks.Peers | None = None
        self._memory_at_start: int | None = None
        self._meters_to_come: set[pytest.Item] = set()
        """The tests among which the rest of --throughput-budget is shared."""

    def begin(self, selected: list[pytest.Item]) -> None:
        """Join the other ranks and open the progress line, while output is not yet captured."""
        ranks.mute_unless_first(self._config)
        self._meters_to_come = set(filter(has_meter, selected))
        cases = {item.nodeid: item.stash[CASE] for item in selected}
        self._peers = ranks.Peers.join(self._config, cases)
        if not self._session.is_xdist_worker and ranks.is_first():
            stream = sys.stdout
            with contextlib.suppress(OSError, ValueError):
                stream = os.fdopen(os.dup(stream.fileno()), "w")
                self._config.add_cleanup(stream.close)
            self._progress = StreamProgress(stream, self._config.get_terminal_writer().fullwidth)

    @functools.cached_property
    def _resources(self) -> SessionResources:
        group = self._peers.group if self._peers else None
        clients = self._session.registered
        shared = SessionResources(self._settings, self._progress, clients, group, self._base_pids)
        self._config.add_cleanup(shared.close)
        return shared

    def _base_pids(self) -> list[int]:
        return self._session.against.pids() if self._session.against else []

    def _state(self, item: pytest.Item) -> _TestState:
        if _STATE not in item.stash:
            item.stash[_STATE] = _TestState(Harness(self._resources))
        return item.stash[_STATE]

    @contextlib.contextmanager
    def _as_outcome(self) -> Iterator[None]:
        """Turn our errors into skips and failures. A traceback would only hide their cause."""
        try:
            yield
        except MissingPartError as error:
            clients = self._session.given.get("--s3-clients")
            is_by_flag = clients is not None and clients.origin == "--s3-clients"
            if self._settings.strict or (is_by_flag and isinstance(error, MissingClientError)):
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        except (ThroughputError, Stalled) as error:
            raise pytest.fail.Exception(redact(str(error)), pytrace=False) from None

    def _read_markers(self, item: pytest.Item) -> CaseSpec:
        """Return the test's case. Hooks, fixtures and the test itself may each add markers."""
        state = self._state(item)
        old = item.stash.get(CASE, None)
        with self._as_outcome():
            new = self._session.case(item, self._fixtures(item))
            if new == old:
                return new
            if old:
                state.refuse_late_markers(old, new)
            item.stash[CASE] = new
            self._check_requirements(item)
        if meter := state.harness.meter:
            meter.gate.config = self._resources.configured(meter.config, new)
        return new

    def _fixtures(self, item: pytest.Item) -> set[str]:
        names = set(fixtures_of(item))
        if self._state(item).has_dataset:
            names.add("s3_dataset")
        return names

    def _check_requirements(self, item: pytest.Item) -> None:
        """Raise if the test cannot run on this machine, with these options."""
        case = item.stash[CASE]
        settings = self._settings
        backend = case.backend_with(self._fixtures(item), settings) or settings.backend
        needs_machine = backend != BackendKind.MOTO or settings.against
        if self._session.is_xdist_worker and case.measured and needs_machine:
            raise SettingError(
                "measurements do not run under xdist, where tests compete for the machine; "
                "pass -n 0, or deselect them with -m 'not throughput'"
            )
        if self._peers:
            self._peers.require_size(item, case)
        if "s3" in case.requires and not (backend == BackendKind.S3 or settings.bucket):
            raise MissingPartError("this test requires real S3; pass --s3-bucket")
        if "cuda" in case.requires and not has_cuda():
            raise MissingPartError("this test requires a CUDA device, and torch finds none")
        if case.faults and backend != BackendKind.SIMULATED:
            raise MissingPartError("s3_faults needs s3_dataset or s3_checkpoint on the simulator")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Make SIGTERM, which CI sends to a cancelled job, clean up like Ctrl-C."""
        is_ours = CASE in item.stash and threading.current_thread() is threading.main_thread()
        if not is_ours or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return (yield)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._peers:
            self._peers.begin_test(nodeid)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if CASE in item.stash:
            # The state is made anew, since a plugin may run a test again.
            item.stash[_STATE] = _TestState(Harness(self._resources))
            with self._as_outcome():
                if self._session.base_side:
                    self._session.base_side.use(self._resources)
                if self._session.against and has_meter(item):
                    self._session.against.get_ready(self._resources.ranks)
        # Any test may leave memory behind, so this is read before the first, ours or not.
        if self._memory_at_start is None:
            self._memory_at_start = pipeline_memory(self._base_pids)
        if CASE not in item.stash:
            return
        self._read_markers(item)
        if isinstance(self._progress, StreamProgress):
            self._progress.resume_below()
        if _is_measurement(item):
            in_use = pipeline_memory(self._resources.bystanders)
            self._state(item).inherited_memory = max(0, in_use - self._memory_at_start)
        with self._as_outcome():
            self._check_requirements(item)

    def dataset(self, request: pytest.FixtureRequest) -> Iterator[S3Dataset]:
        state = self._state(request.node)
        state.has_dataset = True
        case = self._read_markers(request.node)
        pin_memory = "gpu_trainer" in request.fixturenames and wants_pinned_memory(case.trainer)
        with self._as_outcome():
            if state.harness.checkpoints:
                raise SettingError("s3_dataset chooses the store; ask for it before s3_checkpoint")
            access = DatasetAccess(self._resources, case, pin_memory)
        with state.harness.open_dataset(access, for_ranks=ranks.delegates(case)) as dataset:
            yield dataset

    def checkpoint(self, request: pytest.FixtureRequest) -> Iterator[CheckpointPrefix]:
        state = self._state(request.node)
        case = self._read_markers(request.node)
        with contextlib.ExitStack() as stack:
            with self._as_outcome():
                prefix = stack.enter_context(state.harness.open_checkpoints(case))
                if ranks.delegates(case):
                    self._resources.lend_tally()
            yield prefix

    def trainer(self, request: pytest.FixtureRequest) -> Iterator[Trainer]:
        state = self._state(request.node)
        case = self._read_markers(request.node)
        with self._as_outcome():
            asked = TrainerSpec("none") if ranks.delegates(case) else case.trainer
            trainer = make_trainer(asked, self._resources.ranks)
        with contextlib.closing(trainer):
            state.harness.use_trainer(trainer)
            yield trainer
            state.harness.use_trainer(None)  # pytest keeps its items, which must not keep models.

    def meter(self, request: pytest.FixtureRequest, benchmark: Any) -> Iterator[ThroughputMeter]:
        item = request.node
        state = self._state(item)
        case = self._read_markers(item)
        test = public_id(item)
        history = self._session.benchmarks.history
        if test != item.nodeid:
            history.rename(item.nodeid, test)
        self._meters_to_come.discard(item)
        if budget := self._session.budget:
            budget.begin_test(len(self._meters_to_come))
            item.addfinalizer(budget.end_test)
        with contextlib.ExitStack() as stack:
            with self._as_outcome():
                if self._session.against:  # The test may have asked for its meter only as it ran.
                    self._session.against.get_ready(self._resources.ranks)
                opening = state.harness.open_meter(
                    case,
                    test,
                    history=history,
                    inherited_memory=state.inherited_memory,
                    gate=functools.partial(self._gate, item),
                )
                meter = stack.enter_context(opening)
            meter.context.files = SourceFiles(self._config.rootpath)
            meter.refresh = functools.partial(self._read_markers, item)
            state.benchmark = benchmark
            yield ThroughputMeter(meter)
        state.benchmark = None
        benchmark.skipped = True  # We record through copies, and it would warn that it was unused.

    def _gate(self, item: pytest.Item, monitor: Monitor) -> Gate:
        session = self._session
        gate: Gate
        if session.base_side:
            gate = session.base_side.gate(monitor)
        elif session.against:
            from .base_pytest import RunningTest

            test = RunningTest(item, lambda: item.stash[CASE], self._resources)
            gate = session.against.gate(test, monitor)
        else:
            gate = Gate(monitor, session.budget)
        gate.before_profile = functools.partial(self._announce, item, gate)
        return gate

    def _announce(self, item: pytest.Item, gate: Gate) -> None:
        """Print and save the verdicts so far, since the run may not live through the profile."""
        state = self._state(item)
        reporter = self._config.pluginmanager.getplugin("s3throughput-reporter")
        meter = state.harness.meter
        if not (meter and reporter):
            return
        snapshots = map(meter.snapshot, gate.measurements.values())
        results = [result for result in snapshots if result and result.comparison]
        news = [result for result in results if result.test not in state.announced]
        if not news:
            return
        for result in news:
            state.announced.add(result.test)
            self._progress.say(terminal.before_profile(result))
        reporter.save_early(self._decide(results).results)

    def _decide(self, results: list[Result], declared: Sequence[str] = ()) -> Decision:
        benchmarks = self._session.benchmarks
        history = benchmarks.history
        return outcome(
            results,
            declared,
            self._settings.strict,
            [*history.problems, *benchmarks.ignored],
            history.missing,
            allow=self._settings.allow,
            allow_flag="--throughput-allow",
        )

    def begin_call(self, item: pytest.Item) -> None:
        self._read_markers(item)
        state = self._state(item)
        state.is_called = True
        if state.harness.meter:
            state.harness.meter.end_setup()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """Run a test with `s3_ranks` on its ranks, in place of calling its function here."""
        if CASE not in pyfuncitem.stash or not ranks.delegates(pyfuncitem.stash[CASE]):
            return None
        extra = []
        if budget := self._session.budget:
            # The ranks' clocks start anew, and a budget of 0 would be refused.
            extra.append(f"--throughput-budget={max(budget.left_for_test, 0.001):.3f}")
        ended, reason, results = ranks.launch(pyfuncitem, pyfuncitem.stash[CASE], extra)
        self._record(pyfuncitem, results)
        if ended == Outcome.SKIPPED:
            pytest.skip(reason)
        if ended != Outcome.PASSED:
            pytest.fail(reason, pytrace=False)
        return True

    @contextlib.contextmanager
    def judging(self, item: pytest.Item) -> Iterator[None]:
        """Finish and judge a test whose function has ended.

        If the function raised an error, the caller raises that again inside the block.
        """
        state = self._state(item)
        if state.is_called and ranks.delegates(item.stash[CASE]):
            yield  # Its ranks have judged it.
            return
        meter = state.harness.meter
        with self._as_outcome():
            try:
                with refusals_raised():
                    with meter.excusing_cut_call() if meter else contextlib.nullcontext():
                        yield
                    if meter:
                        meter.finish(item.runtest)
            except AssertionError:  # What a failed test measured is still worth showing.
                if meter:
                    meter.close()
                state.results = state.measured()
                raise
            if ranks.delegates(self._read_markers(item)):
                raise _too_late("s3_ranks", _BEGUN_ALONE)
            self._judge(item, state.measured())

    def _judge(self, item: pytest.Item, results: list[Result]) -> None:
        case = item.stash[CASE]
        declared = [*case.thresholds, *(str(metric.tolerance) for metric in case.tolerances)]
        if case.forbid:
            declared.append("forbid")
        decision = self._decide(results, declared)
        self._state(item).is_judged = True
        self._record(item, decision.results)
        if decision.outcome is Outcome.FAILED:
            pytest.fail(redact(self._explanation(decision)), pytrace=False)

    def _explanation(self, decision: Decision) -> str:
        texts = []
        for result, _ in decision.failed:
            warnings = [*result.warnings, *([] if failures(result) else [_ONLY_WHEN_STRICT])]
            failed = replace(result, outcome=Outcome.FAILED, warnings=warnings)
            verbose = self._config.option.verbose > 0
            texts.append(terminal.explain_failure(failed, verbose, len(decision.results) > 1))
        return "\n\n".join([*texts, *decision.others])

    def _record(self, item: pytest.Item, results: list[Result]) -> None:
        """Hand the results to pytest-benchmark and to JUnit XML."""
        state = self._state(item)
        state.results = results
        if not results:
            return
        if state.benchmark is None:
            pytest.fail("with s3_ranks, name throughput_meter among the arguments", pytrace=False)
        test = public_id(item)
        for result in results:
            self._session.benchmarks.record(state.benchmark, test, result, self._resources.machine)
        item.user_properties += _junit_properties(results[-1])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:  # This comes after every fixture's teardown, since those may write too.
            if CASE in item.stash:
                self._resources.backends.end_test()
        if CASE in item.stash and self._state(item).is_judged:
            with self._as_outcome():
                if self._session.case(item, self._fixtures(item)) != item.stash[CASE]:
                    raise _too_late("that its teardown applies", "the test was judged")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CASE not in item.stash:
            return report
        remember_secret_variables()  # The test may have set one, which its teardown removes.
        if self._settings.strict and report.skipped and _is_measurement(item):
            _fail_if_benchmark_skipped(report)
        if report.when == "call" or (report.when == "setup" and not report.passed):
            results = [runs.cleaned(result.to_dict()) for result in self._state(item).results]
            if results or _is_measurement(item):
                setattr(report, RESULTS, results)
                setattr(report, PUBLIC_ID, public_id(item))
            if self._peers:
                self._peers.end_test(item, report, results)
            elif results:
                _keep_only_headline(report)
        return report


def _junit_properties(result: Result) -> list[tuple[str, object]]:
    values = result.to_dict()
    names = [metric.name for metric in columns_for([result]).values()]
    names += ["bottleneck", "backend", "accelerator"]
    properties = [(name, values[name]) for name in names if values[name] is not None]
    if values["comparison"]:
        properties.append(("verdict", values["comparison"]["verdict"]))
    return properties


def _keep_only_headline(report: pytest.TestReport) -> None:
    """Shorten the message for pytest's last lines, which in CI would repeat the whole failure."""
    crash = getattr(report.longrepr, "reprcrash", None)
    outcomes = f"{verdict.FAILED}|{verdict.NOT_MEASURED}"
    if crash and (headline := re.match(f"Failed: (?:{outcomes})  (.*)", crash.message)):
        crash.message = headline[1]


def _fail_if_benchmark_skipped(report: pytest.TestReport) -> None:
    """Fail a test that a flag such as --benchmark-skip has kept from measuring."""
    reason = reason_of(report)
    if isinstance(report.longrepr, tuple) and "(--benchmark-" in reason:
        report.outcome = "failed"
        report.longrepr = f"nothing was measured: {reason} (--throughput-strict)"
