"""`Meter`, and what the `throughput_meter` fixture gives."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .meter.gating import MeterConfig
from .meter.monitor import Monitor
from .meter.options import Loader, Options, Step
from .meter.session import MeterSession
from .results.result import Comparison, Result
from .results.units import parse_duration

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .tune.knobs import Vary
    from .tune.search import Tuning


class Meter:
    """Measures any iterable of batches, in a script or a notebook.

    Args:
        timeout: Fail after this long without a batch, in seconds or as text such as "5min".
            Only a meter with a timeout installs signal handlers, and only while a loop is open.
        profile: Sample the loader's stacks, for `Result.hotspots`. `run` takes a further round
            for that if the loader repeats; any other loop is profiled as it runs.

    Example:
        meter = Meter()
        trainer.fit(model, meter.watch(loader))
        print(meter.result)
    """

    def __init__(self, timeout: float | str | None = None, profile: bool = False) -> None:
        monitor = Monitor(None if timeout is None else parse_duration(timeout))
        self._session = MeterSession(MeterConfig(profile=profile), monitor)

    def run(self, loader: Loader, step: Step | None = None, **options: Unpack[Options]) -> Result:
        """Feed every batch to `step`, and return the result.

        Args:
            loader: An iterable of batches, or a function that makes one for each round.
            step: A function of a batch. Without it, the loader is measured alone.
            name: The result's name in `results` and in reports.
            epochs: Passes over the loader in each round.
            rounds: Independent repetitions, of which the result has the medians.
            batches: End each epoch after this many batches.
            seconds: End each epoch this long after its first batch.
            count: The samples in a batch, or a function of the batch that gives them.
            size: A function that gives a batch's bytes.
            key: The field that holds the samples' keys, or a function; finds duplicates.
            unit: The name of what `amount` counts, such as "audio-seconds" or "frames".
            amount: A field or a function that gives how much a batch holds, without its padding:
                a number, or one for each sample. The gate then judges `amount_per_second`.
            padded: The same with the padding, whose share is then `padding`.
            tokens: The field that holds token IDs, or a function that gives them or their number.
                It is an amount in the unit "tokens", padded as the `attention_mask` says.
            expect: The samples that an epoch must deliver.
            drop_last: The loader may drop its last batches.
            resampled: The loader samples with replacement.
            ordered: The loader is meant to be in order, as for validation.
            prefetch: The most batches that the loader holds ready, if it is no DataLoader.
            cache: "warm" says that the loader is served from a cache that was filled earlier.

        Example:
            result = meter.run(loader, train_step, epochs=2, key="id")
        """
        return self._session.run(loader, step, options)

    def watch(self, loader: Loader, **options: Unpack[Options]) -> Any:
        """Return a stand-in for `loader`, for your own loop or framework. Each pass is an epoch.

        It has the loader's length and attributes, and its own `result`. Several can be open at
        once, and loaders that have the same `name` share one result. It takes `run`'s options.

        Example:
            train, val = meter.watch(train, name="train"), meter.watch(val, name="val")
            trainer.fit(model, train, val)
            print(meter.results["train"])
        """
        return self._session.watch(loader, options)

    def resume(
        self, make_loader: Callable[[], Any], after: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """Stop a loader in mid-epoch, restore its `state_dict()` into a new one, and audit both.

        The result is the second part's, with `time_to_first_batch` and `bytes_to_first_batch`.
        Raises `ThroughputError` unless the two parts hold each sample once.

        Args:
            make_loader: Makes a new loader, which has `state_dict` and `load_state_dict`.
            after: The batches before the stop. By default half of an epoch.
            options: Those of `run` that do not bound an epoch. `key` is required.

        Example:
            result = meter.resume(lambda: StatefulDataLoader(dataset, 64), key="id")
        """
        from .checkpoints.resume import Resumer

        return Resumer(self._session, make_loader, after, options).measure()

    @property
    def result(self) -> Result:
        """The result of the loader that was used last. Reading it ends no loop.

        Raises `ThroughputError` if nothing was measured, or samples were lost or duplicated.
        """
        return self._session.result()

    @property
    def results(self) -> dict[str, Result]:
        """Every result, by its name. Those without one are "1", "2" and so on."""
        return self._session.results()

    def snapshot(self) -> Result:
        """Return the figures of `result` so far, at any time and from any thread.

        Before the first batch it has 0 samples. It raises no error of the audit.

        Example:
            for batch in meter.watch(loader):
                log({"data_wait": meter.snapshot().data_wait})
        """
        empty = {
            "samples": 0,
            "seconds": 0.0,
            "samples_per_second": 0.0,
            "data_wait": 0.0,
            "time_to_first_batch": 0.0,
            "steady": False,
            "complete": False,
            "warnings": ["no batch has been measured yet"],
        }
        return self._session.snapshot() or Result.from_dict(empty)


class ThroughputMeter(Meter):
    """A `Meter` that knows its test's dataset, trainer, thresholds and baseline.

    Example:
        @pytest.mark.throughput(max_data_wait=0.05)
        def test_loader(s3_dataset, gpu_trainer, throughput_meter):
            throughput_meter.run(make_loader(s3_dataset.uri), gpu_trainer)
    """

    def __init__(self, session: MeterSession) -> None:
        self._session = session

    def script(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        loader: str | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Start a training command, take its training loader, and measure that alone.

        It is `s3throughput check` as a test. No training step runs, and no file of yours changes.

        Args:
            command: As you would type it in the current folder, or as a list of its words.
            loader: The variable of the DataLoader to take, or for code that has none the function
                that returns a batch or an iterable of them, as in "train.py:get_batch".
            options: Those of `run` that describe the batches, such as `count` or `key`.

        Example:
            throughput_meter.script("python train.py --config big.yaml")
        """
        from .script.sides import measure_in_test

        return measure_in_test(self._session, command, loader, options)

    def compare(
        self,
        baseline: Loader,
        candidate: Loader,
        step: Step | None = None,
        **options: Unpack[Options],
    ) -> Comparison:
        """Run two loaders in turn, until it is clear whether `candidate` is slower.

        The arguments are those of `run`. Afterwards, `result` is the candidate's.

        Example:
            assert throughput_meter.compare(old_loader, new_loader).ratio > 1
        """
        return self._session.compare([baseline, candidate], step, options)

    def checkpoint(
        self,
        state: Any,
        save: Callable[[Any, str], object] | None = None,
        load: Callable[[str], object] | None = None,
        *,
        method: str | None = None,
        interrupt: bool = False,
        name: str | None = None,
        rounds: int | None = None,
    ) -> Result:
        """Save a state under `s3_checkpoint`, load it again, and check that it came back whole.

        The result has `blocked_seconds`, `save_seconds` and `load_seconds`. After `save` has
        returned, a few bits of each tensor and counters such as `step` change for a while.

        Args:
            state: Tensors and plain values, in dicts, lists or objects with `state_dict()`.
            save: `save(state, uri)`. If it goes on in the background, it returns its future.
            load: `load(uri)` returns the state. Without both, the test's client does the work.
            method: For that client: "torch" (the default), "dcp" or "async-dcp".
            interrupt: Also cut a second save to the same `uri` off, and load the first.
            name: The result's name in `results` and in reports.
            rounds: Repetitions, of which the result has the medians.

        Example:
            throughput_meter.checkpoint(s3_checkpoint.state("1GB"), save=my_save, load=my_load)
        """
        from .checkpoints.side import measure_checkpoint

        given = {"name": name, "rounds": rounds}
        return measure_checkpoint(self._session, state, (save, load), method, interrupt, given)

    def tune(
        self,
        make_loader: Callable[..., Any],
        step: Step | None = None,
        vary: Vary | None = None,
        budget: float | str = "2min",
        **options: Unpack[Options],
    ) -> Tuning:
        """Search for better arguments of your own loader, confirm them, and print what to change.

        Args:
            make_loader: The function that makes the loader.
            step: Without it, or `min_samples_per_second`, the search is for the highest rate.
            vary: The arguments to vary, each with its values or None. By default the workers, the
                prefetch and the batch size, of the function or of the DataLoader that it returns.
            budget: About the most time to take.
            options: Those of `run`.

        Example:
            throughput_meter.tune(make_loader, gpu_trainer, vary={"threads": [1, 4, 16]})
        """
        from .tune.search import Tuner

        tuner = Tuner(self._session, make_loader, step, vary, options)
        tuning = tuner.run(parse_duration(budget), print)
        print(tuning)
        self._session.remark("tune: " + "; ".join([tuning.advice, *tuning.lines, *tuning.warnings]))
        return tuning
