import io
import tarfile
from dataclasses import fields, replace

import numpy as np
from PIL import Image

from pytest_s3throughput import S3Dataset, ThroughputMeter
from pytest_s3throughput.harness.access import DatasetAccess
from pytest_s3throughput.harness.checkpoint_access import CheckpointAccess, CheckpointPrefix
from pytest_s3throughput.harness.resources import SessionResources
from pytest_s3throughput.harness.settings import CaseSpec, SessionSettings
from pytest_s3throughput.storage.backends.simulator.profile_file import parse_profile
from pytest_s3throughput.workloads.datasets.spec import DatasetSpec

CASE_FIELDS = {field.name for field in fields(CaseSpec)}


def make_resources(folder):
    return SessionResources(SessionSettings(latency=parse_profile("none"), data_dir=folder))


class Rig:
    def __init__(self, resources, stack, own_settings):
        self.resources, self._stack, self._own_settings = resources, stack, own_settings
        self.last, self.access, self._meters = None, None, []
        self.checkpoints = None

    def configure(self, latency="none", **settings):
        """Leave the shared resources for some with these settings and an empty data folder."""
        self.resources = SessionResources(
            replace(self._own_settings, latency=parse_profile(latency), **settings)
        )
        self._stack.callback(self.resources.close)
        return self

    def on(self, minio, **settings):
        return self.configure(bucket=minio.bucket, endpoint_url=minio.url, **settings)

    def dataset(self, **asked):
        case = {name: asked.pop(name) for name in CASE_FIELDS & asked.keys()}
        if "source" in asked:
            asked["source"] = str(asked["source"])
        else:
            asked = {"samples": 48, "sample_size": 4000} | asked
        case = CaseSpec(dataset=DatasetSpec(**asked), relaid="shard_size" in case, **case)
        self.access = self._stack.enter_context(DatasetAccess(self.resources, case).in_use())
        for meter in self._meters[-1:]:  # as in `rig.meter().run(rig.dataset().loader())`
            meter.use_dataset(self.access, self.access.sources())
        self.last = S3Dataset(self.access)
        return self.last

    def checkpoint(self, **case):
        access = CheckpointAccess(
            self.resources, CaseSpec(**case), self.access and self.access.backend
        )
        self.checkpoints = self._stack.enter_context(access.in_use())
        return CheckpointPrefix(access)

    def meter(self, trainer=None, history=None, clock=None, **case):
        meter = self.resources.meter(CaseSpec(**case), "test", history)
        meter.context.trainer = trainer
        if self.access is not None:
            meter.use_dataset(self.access, self.access.sources())
        if self.checkpoints:
            meter.use_checkpoints(self.checkpoints.place())
        if clock:
            meter.context.monitor.clock = clock
        self._stack.callback(meter.close)
        self._meters.append(meter)
        return ThroughputMeter(meter)


def contents(loader):
    """Each sample as (key, label, bytes), in order of key."""
    rows = (zip(b["key"], b["label"].tolist(), b["image"], strict=True) for b in loader)
    return sorted(row for batch in rows for row in batch)


def read_all(dataset, **options):
    return contents(dataset.loader(8, decode=False, **options))


def image_bytes(number=0, size=(40, 30), mode="RGB", format="JPEG", **options):
    pixels = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize(size).convert(mode).save(buffer, format, **options)
    return buffer.getvalue()


def tar_bytes(members, format=tarfile.PAX_FORMAT, mode="w"):
    """A member whose data is None is a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            header.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            header.size = len(data or b"")
            tar.addfile(header, io.BytesIO(data or b""))
    return buffer.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


class Clock:
    """Time that passes only when someone sleeps."""

    def __init__(self, oversleep=0.0):
        self.now, self._oversleep = 0.0, oversleep

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + self._oversleep
