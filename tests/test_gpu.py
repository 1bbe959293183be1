"""NVML through the real binding and a stand-in library, and real training on the CPU."""

import ctypes
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from pytest_s3throughput.harness.trainer import make_trainer as make
from pytest_s3throughput.meter.nvml import NvmlProbe
from pytest_s3throughput.workloads.trainers import TrainerSpec

from .support.rig import Clock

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
    library, source = tmp_path / "libnvidia-ml.so.1", Path(__file__).parent / "support/nvml.c"
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def test_utilisation_covers_the_window_and_nothing_before_it(nvml):
    probe, now = NvmlProbe.open("sampled"), time.perf_counter()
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


class StandInCuda:
    """Initialised, as an earlier test leaves it. Events pass when the queued work is done."""

    def __init__(self, clock):
        self.clock, self.free_at, self.allocations = clock, 0.0, 0
        self.is_initialized, self.current_device = lambda: True, int

    def synchronize(self):
        self.clock.now = max(self.clock.now, self.free_at)

    def memory_stats(self):
        return {"allocation.all.allocated": self.allocations}

    def get_device_properties(self, number):
        return SimpleNamespace(name="stand-in")

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "at", max(self.clock.now, self.free_at))
        event.query = lambda: event.at <= self.clock.now
        event.elapsed_time = lambda later: 1000 * (later.at - event.at)
        return event


@pytest.mark.parametrize("work", ["on the CPU", "queued", "awaited"])
def test_the_label_follows_what_the_step_did(rig, monkeypatch, work):
    clock = Clock()
    cuda = StandInCuda(clock)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(NvmlProbe, "open", lambda uuid: None)

    def step(batch):
        if work == "queued":
            cuda.free_at = clock.now + 0.04
        else:
            clock.sleep(0.04)
            cuda.allocations += work == "awaited"

    loader = (clock.sleep(0.1 if work == "queued" else 0.06) or [0] for _ in range(40))
    result = rig.meter(clock=clock).run(loader, step)
    expected = ("own step on stand-in", pytest.approx(0.4))
    assert (result.accelerator, result.gpu_utilization) == (
        ("own step", None) if work == "on the CPU" else expected
    )
    assert result.data_wait == pytest.approx(0.6)
