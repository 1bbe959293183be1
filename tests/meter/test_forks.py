"""A CUDA object that is freed in a forked worker aborts it. The stand-ins note that instead."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter
from pytest_s3throughput.trainers import TrainerSpec
from pytest_s3throughput.trainers.choice import make_trainer

from ..support import saving
from ..support.cuda import StandInCuda


@pytest.fixture
def freed(tmp_path):
    """The folder in which children note what they have freed."""
    (tmp_path / "freed").mkdir()
    return tmp_path / "freed"


@pytest.fixture
def cuda(monkeypatch, freed):
    """Garbage stays until a child collects it. Freezing the older objects makes that quick."""
    gc.freeze()
    gc.disable()
    yield StandInCuda(monkeypatch, evidence=freed)
    gc.enable()
    gc.unfreeze()


def collect(number):
    gc.collect()
    return number


def collecting_loader():
    return DataLoader(
        range(4), 2, num_workers=1, collate_fn=collect, multiprocessing_context="fork"
    )


def collect_in_a_child():
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        gc.collect()
        os._exit(0)


def watched(cuda, value, what):
    weakref.finalize(value, cuda.note_freed, what).atexit = False
    return value


def test_later_rounds_free_no_event(cuda, freed):
    Meter().run(collecting_loader(), lambda batch: cuda.launch(0), rounds=3)
    assert cuda.events and not os.listdir(freed)


def test_a_validation_loader_forks_while_the_training_epoch_is_open(cuda, freed):
    meter = Meter()
    for _ in meter.watch([[0]] * 3, name="train"):
        cuda.launch(0)
        for _ in meter.watch(collecting_loader(), name="val"):
            cuda.launch(0)
    assert cuda.events and not os.listdir(freed)


@pytest.mark.parametrize("ending", ["break", "error in the step", "error in the loader"])
def test_an_epoch_that_ended_early_frees_nothing(cuda, freed, ending):
    def batches():
        for number in range(4):
            if number == 3 and ending == "error in the loader":
                raise KeyError
            yield watched(cuda, torch.full([2], number), "batch")

    def measure():
        model = watched(cuda, torch.ones(1), "model")

        def step(batch):
            cuda.launch(0)
            if batch[0] * model == 2 and ending == "error in the step":
                raise KeyError

        if ending == "break":
            for batch in Meter().watch(batches()):
                step(batch)
                if batch[0] == 2:
                    break
        else:
            with pytest.raises(KeyError):
                Meter().run(batches, step)

    measure()
    collect_in_a_child()
    assert cuda.events and not os.listdir(freed)


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_trainer_that_failed_frees_nothing(cuda, freed, is_closed):
    class Model(torch.nn.Linear):
        def forward(self, images):
            activations = watched(cuda, super().forward(images), "activations")
            raise MemoryError(activations.shape)

    def fail():
        trainer = make_trainer(TrainerSpec(Model(2, 2)))
        watched(cuda, trainer.module.weight, "weight")
        try:
            trainer([watched(cuda, torch.ones(1, 2), "batch"), torch.zeros(1)])
        except MemoryError as error:
            error.cycle = error  # pytest makes one too.
        if is_closed:
            trainer.close()

    fail()
    collect_in_a_child()
    assert not os.listdir(freed)


def test_a_checkpoints_state_is_not_freed(rig, cuda, freed):
    state = rig.checkpoint().state("8KB")
    for tensor in state.values():
        watched(cuda, tensor, "state")
    rig.meter().checkpoint(state, saving.save, saving.load, rounds=1)
    state["cycle"] = state
    del state, tensor
    collect_in_a_child()
    assert not os.listdir(freed)


def test_the_parent_still_frees_its_garbage_and_a_child_its_own(cuda, freed):
    class Cycle:
        def __init__(self):
            self.cycle = self

        def __call__(self, batch):
            cuda.launch(0)

    step = Cycle()
    Meter().run([[0]] * 3, step, rounds=1)
    reference = weakref.ref(step)
    del step
    watched(cuda, Cycle(), "unrelated")
    collect_in_a_child()
    gc.collect()
    assert os.listdir(freed) == ["unrelated"] and reference() is None


@pytest.mark.slow
def test_a_child_that_exits_normally_frees_nothing(freed):
    script = f"""
import os, pathlib, sys, pytest
from pytest_s3throughput import Meter
from tests.support.cuda import StandInCuda

cuda = StandInCuda(pytest.MonkeyPatch(), evidence=pathlib.Path({str(freed)!r}))
Meter().run([[0]] * 4, lambda batch: cuda.launch(0), rounds=1)
if pid := os.fork():
    sys.exit(os.waitpid(pid, 0)[1] or not cuda.events)
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)
    assert not os.listdir(freed)
