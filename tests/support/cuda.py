"""A stand-in for torch.cuda, with several devices, that notes what a real one would punish."""

import os
import threading
import time
from types import SimpleNamespace

import torch

from pytest_s3throughput.meter.nvml import NvmlProbe


class StandInCuda:
    """It is initialised, as an earlier test leaves it. Events pass when the queued work is done."""

    def __init__(self, monkeypatch, clock=None, devices=2, evidence=None):
        self.now = clock or time.perf_counter
        self.sleep = clock.sleep if clock else time.sleep
        self.free_at = [0.0] * devices
        self.allocations = [0] * devices
        self.contexts = set()
        self.waits = 0
        self.events = 0
        self.has_nccl_kernel = False
        """While this is true, no queued work ends."""
        self._thread = threading.local()
        self._pid = os.getpid()
        self._evidence = evidence
        stand_ins = {
            "Event": lambda enable_timing: Event(self),
            "current_device": self.current_device,
            "current_stream": self.current_stream,
            "device_count": lambda: devices,
            "get_device_properties": lambda device: SimpleNamespace(name=f"stand-in {device}"),
            "is_initialized": lambda: True,
            "manual_seed_all": lambda seed: None,
            "memory_stats": lambda device=None: {
                "allocation.all.allocated": self.allocations[self.index(device)]
            },
            "set_device": lambda device: setattr(self._thread, "device", device),
            "synchronize": self.synchronize,
        }
        for name, value in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, value)
        has_context = self.contexts.__contains__
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", has_context, raising=False)
        monkeypatch.setattr(NvmlProbe, "open", lambda uuid: None)

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def index(self, device):
        return self.current_device() if device is None else device

    def current_stream(self, device):
        self.contexts.add(device)
        return SimpleNamespace(device=device, synchronize=lambda: self.synchronize(device))

    def launch(self, device, seconds=0.0, allocates=True):
        """Queue a kernel, and return at once."""
        self.contexts.add(device)
        self.allocations[device] += allocates
        self.free_at[device] = max(self.free_at[device], self.now()) + seconds

    def synchronize(self, device=None):
        device = self.index(device)
        self.contexts.add(device)
        self.waits += 1
        while self.has_nccl_kernel:
            time.sleep(0.01)
        self.sleep(max(0.0, self.free_at[device] - self.now()))

    def note_freed(self, what):
        if self._evidence and os.getpid() != self._pid:
            (self._evidence / what).touch()


class Event:
    def __init__(self, cuda):
        self._cuda = cuda
        self._device = None
        cuda.events += 1

    def record(self, stream=None):
        device = stream.device if stream else self._cuda.current_device()
        if self._device not in (None, device):
            raise RuntimeError("the event's device does not match the recording stream's")
        self._device = device
        self._cuda.contexts.add(device)
        self._is_behind_nccl = self._cuda.has_nccl_kernel
        self.time = max(self._cuda.now(), self._cuda.free_at[device])

    def query(self):
        is_stuck = self._is_behind_nccl and self._cuda.has_nccl_kernel
        return not is_stuck and self.time <= self._cuda.now() + 1e-9

    def synchronize(self):
        self._cuda.sleep(max(0.0, self.time - self._cuda.now()))

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)

    def __del__(self):
        self._cuda.note_freed("event")


class DeviceTensor(torch.Tensor):
    """It poses as a tensor on a GPU, and counts the reads that would wait for the device."""

    is_cuda = True
    reads = 0

    def tolist(self):
        DeviceTensor.reads += 1
        return self.as_subclass(torch.Tensor).tolist()

    def __int__(self):
        return int(self.tolist())
