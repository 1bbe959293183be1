"""All that one meter measures. `Meter` and `ThroughputMeter` are its facades."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..gate.policy import BASELINE_ROUNDS, RoundPolicy
from ..profiler.inspector import new_agent
from ..results.errors import SettingError, ThroughputError
from ..results.labels import BackendKind, Task
from ..results.metrics import AMOUNT_THRESHOLDS
from ..results.result import Comparison, Result
from ..runtime import limits
from ..runtime.roles import Role
from .context import KnownDataset, ReadingContext
from .epoch import Epoch
from .gating import Gate, MeterConfig
from .head_start import SetupTimer
from .measure import EachOnce, Side, TimeLimit, measure
from .measurement import CheckpointPlace, Measurement
from .monitor import Monitor
from .options import Loader, ReadingOptions, Step, is_one_shot, made_once, parse_options
from .recording import BASE, CANDIDATE, EpochRecord, Purpose, Recording, Sources, Turn, of_side
from .round import Loop, Round
from .sides import LoaderSide, WholeRounds, failed_explanation, for_glimpse, is_excused, what_ifs
from .summary import summarize
from .watch import Passes, stand_in
from .watchdog import Stalled

FRAME_ROLE = Role.CATCHES_STALLS

_BRIEFLY = 0.1
"""Seconds. A loop that only has to let the test go on ends this long after its first batch."""
_PROFILED_MEANWHILE = (
    "this loop was profiled while it was measured, which slows a loader that computes: "
    "for true figures, leave out profile=True and --throughput-profile"
)


class _Call:
    """What a meter knows of one call of the test function."""

    def __init__(self) -> None:
        self.names: dict[Measurement, bool] = {}
        """The measurements that the call has named, and whether it did so in `watch`."""
        self.measured: dict[Measurement, None] = {}
        """Those for which it has read a batch, in their order."""
        self.rounds: dict[Measurement, Round] = {}
        """The rounds of the user's own loops, with those that nobody wanted measured."""
        self.watched: weakref.WeakKeyDictionary[Passes, Measurement] = weakref.WeakKeyDictionary()
        self.afterwards: dict[Measurement, Callable[[], None]] = {}
        self.has_cut_slices = False
        self.has_dropped_step = False
        """Whether the meter has read a loader without its step, which was all the call was for."""

    @property
    def is_cut(self) -> bool:
        """Whether the meter has ended one of the user's loops early."""
        epochs = [epoch for round in self.rounds.values() for epoch in round.epochs]
        return self.has_cut_slices or any(epoch.is_cut_short for epoch in epochs)


class MeterSession:
    """A test function is called again when only that can give one of its loops another round.

    Its measurements are then found again by their names, or by their order.
    """

    def __init__(self, config: MeterConfig, monitor: Monitor, gate: Gate | None = None) -> None:
        self.gate = gate or Gate(monitor)
        self.gate.config = config
        self.refresh: Callable[[], object] = lambda: None
        """Brings `config` up to date with markers that were added since."""
        self.checkpoints: CheckpointPlace | None = None
        self.context = ReadingContext(monitor)
        self._setup_timer = SetupTimer(monitor)
        self.context.after_epoch = self._setup_timer.restart
        self._measurements = self.gate.measurements
        self._sources: Sources | None = None
        self._latest: Measurement | None = None
        self._call = _Call()
        self._unnamed = 0
        self._unnamed_in_fixtures = 0
        self._explanation: Purpose | None = None
        """What the current call of the test function is for, if it only explains results."""
        self._is_closed = False
        self._agent = new_agent(may_profile=self._is_test or bool(config.profile))

    def use_dataset(self, dataset: KnownDataset, sources: Sources) -> None:
        self.context.dataset = dataset
        self.context.monitor.store = dataset.backend
        self._sources = sources
        self._setup_timer.restart()  # Staging the dataset was not the user's work.

    def use_checkpoints(self, place: CheckpointPlace) -> None:
        self.checkpoints = place
        self.context.scratch = place.area

    @property
    def config(self) -> MeterConfig:
        return self.gate.config

    @property
    def sources(self) -> Sources:
        return self._sources or Sources(backend=self.config.backend)

    @property
    def has_begun(self) -> bool:
        return bool(self._measurements)

    @property
    def _is_test(self) -> bool:
        return self.config.test is not None

    # The ways to measure.

    def run(self, loader: Loader, step: Step | None, given: Mapping[str, object]) -> Result:
        options = self.options(given, [loader], step)
        measurement = self._measurement(options, repeats=not is_one_shot(loader))
        if measurement.repeats:
            self._note_setup(measurement)
            with contextlib.closing(LoaderSide(measurement, loader, options)) as side:
                self.gate.take_turns(measurement, {CANDIDATE: side})
            self._call.measured[measurement] = None
            self._try_what_ifs(measurement, loader, options)
        elif self._explanation is Purpose.NO_STEP:
            self._read_without_step(measurement, loader, options)
            if inspect.isgenerator(loader):  # Its threads would work on in the base's turn.
                loader.close()
        elif self._turn_for_loop(measurement):
            self._run_once(measurement, loader, options)
        return self.result(measurement)

    def _run_once(self, measurement: Measurement, loader: Loader, options: ReadingOptions) -> None:
        """Read an iterator. Like a loop of the user's, it gives one round in each call."""
        round = self._round_for_loops(measurement, loader, raises=True)
        try:
            self._loop(measurement, round, loader, options).drive()
        except BaseException:
            measurement.open_round = None
            self._call.rounds.pop(measurement, None)
            raise
        # It would have been used up. Left open, its threads would work on in the base's turn.
        is_bounded = options.batches or options.seconds
        if self._call.is_cut and inspect.isgenerator(loader) and not is_bounded:
            loader.close()

    def watch(self, loader: Loader, given: Mapping[str, object]) -> Any:
        options = replace(self.options(given, [loader], None), has_step=True)
        measurement = self._measurement(options, repeats=False, is_watched=True)
        if self.config.headroom:  # Not sooner, since another pass would change the training.
            later = functools.partial(self._try_what_ifs, measurement, loader, options)
            self._call.afterwards[measurement] = later

        def wrap(loader: Loader) -> Any:
            @functools.lru_cache(maxsize=1)
            def loader_for(round: Round) -> Loader:
                return made_once(loader)

            def begin() -> Loop:
                if self._explanation is Purpose.NO_STEP:
                    self._read_without_step(measurement, loader, options)
                round = self._round_for_loops(measurement, loader, raises=self._is_test)
                return self._loop(measurement, round, loader_for(round), options)

            result = functools.partial(self.result, measurement)
            passes = Passes(loader, options, begin, result, self._refuse_after_cut)
            self._call.watched[passes] = measurement
            return stand_in(passes, wrap)

        return wrap(loader)

    def compare(
        self, loaders: list[Loader], step: Step | None, given: Mapping[str, object]
    ) -> Comparison:
        if any(map(is_one_shot, loaders)):
            raise SettingError(
                "compare() reads each loader many times; pass the functions that make them"
            )
        options = self.options(given, loaders, step)
        before = self._measurement(
            replace(options, name=options.name and f"{options.name} baseline")
        )
        after = self._measurement(options)
        before.side = BASE
        before.recordings = after.recordings
        before.partner = after
        after.partner = before
        after.limits = replace(after.limits, least=1)
        if loaders[0] is not loaders[1]:
            self.context.reads.keep_apart(before, after)
        with (
            contextlib.closing(LoaderSide(before, loaders[0], options)) as base,
            contextlib.closing(LoaderSide(after, loaders[1], options)) as candidate,
        ):
            self.gate.take_turns(after, {BASE: base, CANDIDATE: candidate})
        self._latest = after
        comparison = self.result(after).comparison
        assert comparison
        return comparison

    def measure(
        self,
        task: Task,
        given: Mapping[str, object],
        sources: Sources,
        perform: Callable[[Measurement, Turn], EpochRecord],
    ) -> Result:
        """Measure work that `perform` runs to its end in each round."""
        sources = replace(sources, workload=replace(sources.workload, task=task.value))
        return self.measure_sides(
            given, sources, lambda measurement: {CANDIDATE: WholeRounds(measurement, perform)}
        )

    def measure_sides(
        self,
        given: Mapping[str, object],
        sources: Sources,
        sides_of: Callable[[Measurement], Mapping[str, Side]],
    ) -> Result:
        """Measure with sides of the caller's, which may include the base revision's."""
        options = replace(self.options(given, [], None), epochs=1)
        measurement = self._measurement(options, sources=sources)
        sides = sides_of(measurement)
        measurement.has_own_base = BASE in sides
        self.gate.take_turns(measurement, sides)
        self._call.measured[measurement] = None
        self._setup_timer.restart()
        self._latest = measurement
        return self.result(measurement)

    def try_out(
        self,
        loader: Loader,
        step: Step | None,
        given: Mapping[str, object],
        drive: Callable[[Loop], None],
    ) -> Result:
        """Run a round that no threshold judges and no report shows."""
        options = self.options(given, [loader], step)
        sources = replace(self.sources, test=self.config.test or "", memory_limit=limits.memory())
        trial = Measurement("trial", sources, RoundPolicy(), TimeLimit(None, None), self.context)
        round = trial.new_round(Turn(), part="trial")
        try:
            loop = Loop(round, loader, options, alone=True)
            drive(loop)
            loop.close()
        except BaseException:
            round.abort()
            raise
        if round.error:
            raise round.error
        result = summarize([trial.recording_of(Turn(), round)])
        assert result
        return result

    def _try_what_ifs(
        self, measurement: Measurement, loader: Loader, options: ReadingOptions
    ) -> None:
        if not self.config.headroom or is_one_shot(loader):
            return
        if result := summarize(of_side(measurement.recordings, CANDIDATE)):
            sides = dict(what_ifs(measurement, result, loader, options))
            turns = [Turn(name, Purpose.WHAT_IF) for name in sides]
            measure(sides, EachOnce(turns), measurement.recordings)

    # Options and names.

    def options(
        self, given: Mapping[str, object], loaders: list[Loader], step: Step | None
    ) -> ReadingOptions:
        if step is not None and not callable(step):
            raise SettingError(f"a step is a function of a batch, not {step!r}")
        self.refresh()
        defaults = ReadingOptions(
            step=step,
            has_step=step is not None,
            may_have_tokens=not AMOUNT_THRESHOLDS.isdisjoint(self.config.thresholds),
            epochs=self.config.epochs,
            rounds=self.config.rounds,
        )
        options = replace(defaults, **parse_options(given))
        options = self.gate.bounded(options.name or str(self._unnamed + 1), options)
        if options.epochs > 1 and any(map(is_one_shot, loaders)):
            raise SettingError(
                "an iterator or generator gives one epoch; "
                "for more, pass the function that makes it"
            )
        return options

    def _measurement(
        self,
        options: ReadingOptions,
        repeats: bool = True,
        is_watched: bool = False,
        sources: Sources | None = None,
    ) -> Measurement:
        """Return the measurement that the options name, which an earlier call may have begun."""
        if (options.rounds or 1) > 1 and not (repeats or self._is_test):
            raise SettingError("outside pytest, rounds= needs run() and a loader that repeats")
        if not options.name:
            self._unnamed += 1
        name = options.name or str(self._unnamed)
        if name not in self._measurements:
            new = self._new_measurement(name, options, sources or self.sources)
            self._measurements[name] = new
            new.waiting_turn = self.gate.first_turn(new)
        measurement = self._measurements[name]
        if measurement in self._call.names and not (is_watched and self._call.names[measurement]):
            raise SettingError(f"name={name!r} is taken; only watch() adds epochs to a name")
        self._call.names[measurement] = is_watched
        measurement.repeats = repeats
        self._latest = measurement
        return measurement

    def _new_measurement(self, name: str, options: ReadingOptions, sources: Sources) -> Measurement:
        config = self.config
        ranks = self.context.monitor.ranks
        if config.test is None:
            test = options.name or ""
        else:
            test = config.test if name == "1" else f"{config.test} #{name}"
        workload = replace(
            sources.workload,
            epochs=options.epochs,
            batches=options.batches,
            seconds=options.seconds,
            ranks=ranks.size if ranks else 1,
        )
        sources = replace(
            sources,
            test=test,
            workload=workload,
            memory_limit=limits.memory(),
            inherited_memory=config.inherited_memory,
        )
        is_saved = config.history.saving and sources.backend != BackendKind.MOTO
        rounds = RoundPolicy(
            fixed=config.forced_rounds or options.rounds,
            least=BASELINE_ROUNDS if is_saved else 1,
            most=config.max_rounds,
        )
        if self.context.dataset is not None and workload.task != Task.CHECKPOINT:
            fewest = min(rounds.fixed or rounds.least, rounds.budget)
            most = rounds.budget if config.tolerances else fewest
            self.context.dataset.plan_reading(options, fewest, most)
        has_baseline = bool(config.history.saving or config.history.requested)
        return Measurement(
            name,
            sources,
            rounds,
            TimeLimit(self.gate.budget, ranks),
            self.context,
            on_active=functools.partial(setattr, self, "_latest"),
            is_compared=has_baseline or self.gate.has_other_process,
        )

    def _note_setup(self, measurement: Measurement) -> None:
        is_in_another_loop = self.context.monitor.is_recording
        measurement.setup = None if is_in_another_loop else self._setup_timer.read()

    # Loops that the user owns.

    def _turn_for_loop(self, measurement: Measurement) -> Turn | None:
        """Return the turn that this call's loops take. An explanation has a call of its own."""
        turn = measurement.waiting_turn
        if not turn or turn.side != CANDIDATE:
            return None
        return turn if (turn.purpose if turn.explains else None) is self._explanation else None

    def _read_without_step(
        self, measurement: Measurement, loader: Loader, options: ReadingOptions
    ) -> None:
        """Read the loader ourselves, since the step is the body of the user's loop."""
        if turn := self._turn_for_loop(measurement):
            with contextlib.closing(LoaderSide(measurement, loader, options)) as side:
                measurement.recordings.append(side.take_turn(turn))
            measurement.waiting_turn = None
            self._call.measured[measurement] = None
            self._call.has_dropped_step = True

    def _loop(
        self, measurement: Measurement, round: Round, loader: Loader, options: ReadingOptions
    ) -> Loop:
        turn, open_round = measurement.open_round or (Turn(), None)
        # A round whose first epoch was whole stays whole.
        is_cut = round.epochs[0].is_cut_short if round.epochs else not round.open
        if round is open_round and is_cut:
            options = for_glimpse(options, turn.glimpse)
        if self._call.has_dropped_step:
            options = replace(options, seconds=_BRIEFLY, most_seconds=_BRIEFLY)
        pause = functools.partial(self._pause_if_due, measurement, round) if round.slicer else None
        return Loop(round, loader, options, self._is_alone(measurement), pause)

    def _round_for_loops(self, measurement: Measurement, loader: Loader, raises: bool) -> Round:
        if measurement not in self._call.rounds:
            self._call.rounds[measurement] = self._open_round(measurement, loader, raises)
        return self._call.rounds[measurement]

    def _open_round(self, measurement: Measurement, loader: Loader, raises: bool) -> Round:
        turn = self._turn_for_loop(measurement)
        if turn is None:
            return measurement.new_round(Turn(), raises, part="unmeasured")
        self._note_setup(measurement)
        measurement.prepare(turn, loader)
        # The user may never run this loop again, so `profile=True` takes its first round.
        is_also_profiled = bool(self.config.profile) and turn == Turn()
        if is_also_profiled:
            measurement.remarks.append(_PROFILED_MEANWHILE)
        profiles = turn.purpose is Purpose.PROFILE or is_also_profiled
        round = measurement.new_round(turn, raises, profiles)
        measurement.open_round = (turn, round)
        return round

    def _pause_if_due(self, measurement: Measurement, round: Round, epoch: Epoch) -> None:
        """End a watched loop's slice, let the other side run, and begin the next slice if any."""
        slicer = round.slicer
        if not (slicer and measurement.open_round and slicer.is_due(epoch.recorder)):
            return
        turn, _ = measurement.open_round
        done = slicer.pause(epoch.recorder)
        measurement.recordings.append(Recording(turn, measurement.sources, slice=done))
        measurement.open_round = None
        with self.context.monitor.excused():
            self.gate.after_slice(measurement)
        if measurement.waiting_turn == turn.following():
            measurement.open_round = (turn.following(), round)
            slicer.start()
        elif slicer.plan.cadence.is_open_ended:  # Its end may be hours away.
            self._call.has_cut_slices = True
            raise StopIteration

    def _refuse_after_cut(self) -> None:
        """End a call that waits for more batches from an iterator whose loop we have ended."""
        if self._call.is_cut:
            raise RuntimeError("the meter has ended this loop, and will call the test again")

    def _is_alone(self, measurement: Measurement) -> bool:
        """Return whether no other loader is in use, so that a round may make all caches cold."""
        named = [other for other, is_watched in self._call.names.items() if is_watched]
        others = {
            *self._call.watched.values(),
            *(other for other in named if not other.name.isdigit()),
        }
        return not others - {measurement} and not self.context.monitor.is_recording

    # Results.

    def snapshot(self, measurement: Measurement | None = None) -> Result | None:
        measurement = measurement or self._latest
        return self.gate.checked(measurement) if measurement else None

    def result(self, measurement: Measurement | None = None) -> Result:
        measurement = measurement or self._latest
        if measurement and measurement.error:
            if measurement in self._call.rounds:
                self._call.rounds[measurement].error_is_news = False
            raise measurement.error
        if measurement and not self._is_closed:
            self.gate.before_result(measurement)
        result = self.snapshot(measurement)
        if not result:
            raise SettingError("nothing was measured yet; call run(), or loop over watch()")
        return result

    def results(self, skip_void: bool = False) -> dict[str, Result]:
        found = {}
        for name, measurement in list(self._measurements.items()):
            recordings = of_side(measurement.so_far(), measurement.side)
            has_result = any(recording.is_round for recording in recordings)
            if measurement.error and skip_void:
                continue
            if measurement.error or has_result:
                found[name] = self.result(measurement)
        return found

    def remark(self, text: str) -> None:
        """Add to the latest result's warnings, since pytest hides what a passing test prints."""
        if self._latest:
            self._latest.remarks.append(text)

    # The calls of the test function.

    def end_setup(self) -> None:
        """Note that the fixtures are done, and that the test function begins."""
        self._unnamed_in_fixtures = self._unnamed
        gc.collect()  # It is too late for that once the test has started an iterator.
        self._setup_timer.begin_call()

    def finish(self, call_again: Callable[[], object]) -> None:
        """After the test function's first call, call it as often as its loops need."""
        measured = self._end_call()
        while turns := self.gate.next_call(measured):
            self._explanation = None
            if all(turn.explains for turn in turns.values()):
                self._explanation = next(iter(turns.values())).purpose
            self._setup_timer.begin_call()
            # A loop that sits this call out may still be waiting to be explained.
            waiting = [
                measurement
                for measurement, turn in turns.items()
                if turn.explains and not self._turn_for_loop(measurement)
            ]
            if self._explanation:
                measured = self._call_to_explain(call_again, turns)
            else:
                with self.excusing_cut_call():
                    call_again()
                measured = self._end_call()
            measured = list(dict.fromkeys([*measured, *waiting]))

    @contextlib.contextmanager
    def excusing_cut_call(self) -> Iterator[None]:
        """Drop the error of a call whose loop we ended early, such as an assert on its length.

        No test passes without a whole call, in which an error of its own comes again.
        """
        try:
            yield
        except (KeyboardInterrupt, SystemExit, ThroughputError, Stalled):
            raise
        except BaseException as error:
            if not self._call.is_cut:
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the loader and its workers.

    def _call_to_explain(
        self, call_again: Callable[[], object], turns: Mapping[Measurement, Turn]
    ) -> list[Measurement]:
        latest = self._latest
        try:
            call_again()
            return self._end_call()
        except BaseException as error:
            if not all(is_excused(measurement, turn, error) for measurement, turn in turns.items()):
                raise
            for measurement, turn in turns.items():
                # If taking one loop's batches has ended the call, the later loops get another.
                if self._turn_for_loop(measurement) and not self._call.has_dropped_step:
                    measurement.open_round = None
                    measurement.recordings.append(failed_explanation(measurement, turn, error))
            self._drop_open_loops()
            self._call = _Call()
            self._unnamed = self._unnamed_in_fixtures
            return list(turns)
        finally:
            self._latest = latest

    def _end_call(self) -> list[Measurement]:
        """End the open loops, and return the measurements for which the call has read."""
        self.refresh()
        call = self._call
        for measurement, round in call.rounds.items():
            round.close()
            if round.error and round.error_is_news:
                raise round.error
            measurement.close_round()
            if round.epochs:
                call.measured[measurement] = None
        for action in call.afterwards.values():
            action()
        self._call = _Call()
        self._unnamed = self._unnamed_in_fixtures
        return list(call.measured)

    def close(self) -> None:
        self._is_closed = True
        self._drop_open_loops()
        self._agent.dismiss()

    def _drop_open_loops(self) -> None:
        for measurement, round in self._call.rounds.items():
            with contextlib.suppress(Exception):  # The test has failed already.
                round.close(settle=False)
                measurement.close_round()
