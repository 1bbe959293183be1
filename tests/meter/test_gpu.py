"""NVML through the real binding and a stand-in library, and real training on the CPU."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from pytest_s3throughput import ThroughputError
from pytest_s3throughput.meter import cuda as device_clock
from pytest_s3throughput.meter.context import Trainer
from pytest_s3throughput.meter.nvml import NvmlProbe
from pytest_s3throughput.trainers import TrainerSpec, model
from pytest_s3throughput.trainers.choice import describe_auto, has_cuda, wants_pinned_memory
from pytest_s3throughput.trainers.choice import make_trainer as make

from ..support import saving
from ..support.cuda import DeviceTensor, StandInCuda
from ..support.rig import Clock

SMALL_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "patch_size": 56,
}


def make_trainer(asked):
    return make(TrainerSpec(**asked))


@pytest.fixture
def nvml(program, tmp_path, monkeypatch):
    library = tmp_path / "libnvidia-ml.so.1"
    source = Path(__file__).parents[1] / "support/nvml.c"
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def test_utilisation_covers_the_window_and_nothing_before_it(nvml):
    probe = NvmlProbe.open("sampled")
    now = time.perf_counter()
    probe.read(now)
    assert probe.utilization(now - 4, now) == pytest.approx(0.8, abs=0.01)
    assert probe.utilization(now - 8, now - 2) == pytest.approx(0.4, abs=0.02)
    assert probe.utilization(now - 1, now) is None
    assert (probe.memory.values, probe.power.values) == ([3e9], [250])


@pytest.mark.parametrize(("uuid", "utilization"), [("polled", 0.3), ("MIG-slice", None)])
def test_devices_without_samples_or_without_utilisation(nvml, uuid, utilization):
    probe = NvmlProbe.open(uuid)
    for second in range(6):
        probe.read(second)
    assert probe.utilization(0, 5) == utilization
    assert NvmlProbe.open("another-machines") is None


@pytest.mark.slow
def test_a_small_vit_learns(rig):
    torch.manual_seed(0)
    trainer = make_trainer({"model": "vit", "config": SMALL_VIT | {"num_labels": 4}})
    batch = next(iter(rig.dataset().loader(8)))
    losses = [float(trainer(batch)) for _ in range(60)]
    assert losses[-1] < 0.8 * losses[0]
    trainer.module.save_pretrained(rig.resources.settings.data_dir / "vit")
    loaded = make_trainer(
        {
            "model": "vit",
            "pretrained": str(rig.resources.settings.data_dir / "vit"),
            "config": {"num_labels": 4},
        }
    )
    assert float(loaded(batch)) == pytest.approx(losses[-1], rel=0.05)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_without_a_gpu_auto_is_emulated_and_a_real_model_has_no_utilisation(rig):
    assert make_trainer({}).label == "emulated 138/s"
    module = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 5)
    )
    before = module[2].weight.clone()
    result = rig.meter().run(rig.dataset().loader(4), make_trainer({"model": module}))
    assert (result.accelerator, result.gpu_utilization) == ("Sequential float32 on CPU", None)
    assert not torch.equal(before, module[2].weight)


def test_presets_and_a_users_step():
    assert make_trainer({"model": "resnet50-h100"}).samples_per_second == 400 / 0.224
    assert make_trainer({"model": len})([1, 2]) == 2


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def cuda(monkeypatch, clock):
    return StandInCuda(monkeypatch, clock)


def paced(clock, seconds, batches=40):
    for _ in range(batches):
        clock.sleep(seconds)
        yield [0]


@pytest.mark.parametrize("work", ["on the CPU", "queued", "awaited"])
def test_the_label_follows_what_the_step_did(rig, clock, cuda, work):
    cuda.contexts.add(0)

    def step(batch):
        if work == "queued":
            cuda.launch(0, 0.04, allocates=False)
        else:
            clock.sleep(0.04)
            cuda.allocations[0] += work == "awaited"

    result = rig.meter(clock=clock).run(paced(clock, 0.1 if work == "queued" else 0.06), step)
    expected = ("own step on stand-in 0", pytest.approx(0.4))
    assert (result.accelerator, result.gpu_utilization) == (
        ("own step", None) if work == "on the CPU" else expected
    )
    assert result.data_wait == pytest.approx(0.6)


@pytest.mark.parametrize("earlier", [[], [1], [0], [0, 1]], ids=str)
def test_the_meter_follows_the_models_device(rig, clock, cuda, earlier):
    for device in earlier:
        cuda.launch(device)
    result = rig.meter(clock=clock).run(paced(clock, 0.1), lambda batch: cuda.launch(1, 0.04))
    assert result.accelerator == "own step on stand-in 1"
    assert (result.gpu_utilization, result.data_wait) == pytest.approx((0.4, 0.6), abs=0.02)
    assert cuda.contexts == {1, *earlier}


def test_a_step_on_the_cpu_creates_no_context(rig, clock, cuda):
    result = rig.meter(clock=clock).run(paced(clock, 0.1), lambda batch: clock.sleep(0.1))
    assert result.accelerator == "own step" and not cuda.contexts


def test_another_thread_closes_the_epoch(rig, clock, cuda):
    torch.cuda.set_device(1)
    meter = rig.meter(clock=clock)
    loop = iter(meter.watch(paced(clock, 0.1)))
    for _ in range(20):
        next(loop)
        cuda.launch(1)
    closer = threading.Thread(target=loop.close)
    closer.start()
    closer.join()
    assert (meter.result.samples, meter.result.accelerator) == (20, "own step on stand-in 1")
    assert cuda.contexts == {1}


@pytest.mark.parametrize(("device", "where"), [(1, "stand-in 1"), (None, "CPU")])
def test_a_users_step_is_labelled_by_where_it_ran(rig, clock, cuda, monkeypatch, device, where):
    def train(batch):
        if device is not None:
            cuda.launch(device, 0.04)

    monkeypatch.setattr(model, "choose_device", lambda: torch.device("cuda", 0))
    result = rig.meter(clock=clock).run(paced(clock, 0.1), make_trainer({"model": train}))
    assert result.accelerator == f"train on {where}" and 0 not in cuda.contexts


def test_a_users_module_stays_on_its_own_device(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    weight = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))
    assert model.choose_device(SimpleNamespace(parameters=lambda: [weight])) == weight.device


@pytest.mark.parametrize("loop", ["run", "watch"])
def test_an_error_does_not_wait_for_a_device_that_is_stuck(rig, clock, cuda, monkeypatch, loop):
    def step(batch):
        cuda.launch(0)
        if cuda.allocations[0] == 3:
            cuda.has_nccl_kernel = True
            raise KeyError("mine")

    def synchronize(device=None):
        waited_while_stuck.append(cuda.has_nccl_kernel)

    waited_while_stuck = []
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(device_clock, "_PATIENCE", 0.01, raising=False)
    meter = rig.meter(clock=clock)
    with pytest.raises(KeyError, match="mine"):
        if loop == "run":
            meter.run(paced(clock, 0.1), step)
        else:
            for batch in meter.watch(paced(clock, 0.1)):
                step(batch)
    assert waited_while_stuck == [False]


def test_keys_and_tokens_on_the_device_are_not_read_at_each_batch(rig, monkeypatch):
    def batches(numbers):
        buffer = torch.zeros(2, dtype=torch.int64).as_subclass(DeviceTensor)
        for number in numbers:
            yield {"id": buffer.copy_(torch.tensor([2 * number, 2 * number + 1]))}

    reads = []
    monkeypatch.setattr(DeviceTensor, "reads", 0)
    options = {"key": "id", "tokens": lambda batch: batch["id"].sum(), "expect": 600}
    result = rig.meter().run(
        batches(range(300)), lambda batch: reads.append(DeviceTensor.reads), **options
    )
    assert (result.samples, result.tokens) == (600, sum(range(600)))
    assert len(set(reads)) <= 3
    with pytest.raises(ThroughputError, match="duplicated"):
        rig.meter().run(batches([*range(299), 0]), **options)


def test_a_save_blocks_until_its_non_blocking_copies_have_ended(rig, clock, cuda):
    def save(state, uri):
        cuda.launch(1, 3)
        saving.save(state, uri)

    state = rig.checkpoint().state("8KB")
    result = rig.meter(clock=clock).checkpoint(state, save, saving.load, rounds=2)
    assert (result.blocked_seconds, result.load_seconds) == (3, 0)
    assert cuda.contexts == {1}


IMAGES = torch.zeros(2, 3, 224, 224, dtype=torch.uint8)
LABELS = torch.zeros(2, dtype=torch.int64)
ON_THE_GPU = "ViT-B/16 float32 on stand-in 0"
EMULATED = "emulated 138/s"


@pytest.fixture
def gpu_machine(monkeypatch):
    """The default trainer finds a GPU. Its ViT is tiny, and has room for two images."""
    cuda = StandInCuda(monkeypatch)

    class Vit(torch.nn.Linear):
        def forward(self, images):
            if len(images) > 2:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            cuda.launch(0)
            return super().forward(images[:, :, 0, 0])

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(model, "choose_device", lambda module=None: torch.device("cpu"))
    monkeypatch.setattr(model, "device_name", lambda device: "stand-in 0")
    monkeypatch.setattr(model, "build_vit", lambda *arguments: Vit(3, 2))
    monkeypatch.setattr(Trainer, "uses_cuda", property(lambda self: self.device is not None))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    cuda.contexts.add(0)
    return cuda


@pytest.mark.parametrize("loop", ["run", "watch"])
@pytest.mark.parametrize(
    "batch",
    [
        [["a", "b"], [b"jpeg", b"jpeg"]],
        {"image": [b"jpeg", b"jpeg"], "label": LABELS},
        {"image": IMAGES},
        {"image": IMAGES.numpy(), "label": LABELS.numpy()},
        [IMAGES[:, :, :32, :32], LABELS],
        [IMAGES, ["cat", "dog"]],
        IMAGES,
        range(2),
        [IMAGES.repeat(2, 1, 1, 1), LABELS.repeat(2)],
    ],
    ids="keys bytes unlabelled numpy small names bare range too-large".split(),
)
def test_the_default_emulates_for_batches_that_the_vit_cannot_take(rig, gpu_machine, batch, loop):
    trainer = make_trainer({})
    meter = rig.meter(trainer)
    if loop == "run":
        meter.run([batch] * 3, trainer, count=1, rounds=1)
    else:
        for given in meter.watch([batch] * 3, count=1):
            trainer(given)
    result = meter.result
    assert (result.accelerator, result.gpu_utilization_source) == (EMULATED, "emulated")
    assert result.gpu_utilization > 0 and trainer.busy_seconds == pytest.approx(3 / 138)


def test_the_default_says_what_took_each_epochs_batches(rig, gpu_machine):
    def accelerator(*batches):
        result = rig.meter().run(batches, trainer, count=1, rounds=1)
        return result.accelerator, result.gpu_utilization_source

    trainer = make_trainer({})
    fits = {"image": IMAGES, "label": LABELS}
    assert accelerator(fits, fits) == (ON_THE_GPU, "cuda-events")
    assert accelerator(fits, [0], fits) == (f"{ON_THE_GPU}, then {EMULATED}", "emulated")
    assert accelerator([0]) == (EMULATED, "emulated")
    assert accelerator(fits, fits) == (ON_THE_GPU, "cuda-events")


def test_a_trainer_that_the_loop_never_calls_is_not_named(rig, gpu_machine):
    meter = rig.meter(make_trainer({}))
    for _ in meter.watch([[0]] * 3):
        gpu_machine.launch(1)
    assert meter.result.accelerator == "own step on stand-in 1"


@pytest.mark.parametrize("lack", ["the extra", "a usable device", "memory for the ViT"])
def test_the_default_emulates_where_the_vit_cannot_run(gpu_machine, monkeypatch, lack):
    def fail(*arguments):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    if lack == "the extra":
        monkeypatch.setitem(sys.modules, "transformers", None)
        assert "needs the 'vit' extra" in describe_auto()
    else:
        monkeypatch.setattr(model, "choose_device" if "device" in lack else "build_vit", fail)
    assert make_trainer({}).label == EMULATED
    assert wants_pinned_memory(TrainerSpec()) == (lack == "memory for the ViT")


def test_the_default_draws_no_random_number(gpu_machine):
    before = torch.get_rng_state()
    assert make_trainer({}).label == ON_THE_GPU
    assert torch.equal(before, torch.get_rng_state())


def test_the_header_does_not_initialise_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it calls cuInit"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert describe_auto().startswith("ViT-B/16 on CUDA")


@pytest.mark.parametrize("driver", ["/dev/nvidiactl", "/dev/kfd", None])
def test_each_vendors_driver_is_looked_for(monkeypatch, driver):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with monkeypatch.context() as patch:
        patch.setattr("pytest_s3throughput.trainers.choice.sys", SimpleNamespace(modules={}))
        patch.setattr(os.path, "exists", lambda path: path == driver)
        found = has_cuda()
    assert found == (driver is not None)
