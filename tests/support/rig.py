import copy
import io
import tarfile
from dataclasses import fields, replace

import numpy as np
from PIL import Image

from pytest_s3throughput import ThroughputMeter
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.harness import Harness
from pytest_s3throughput.runtime.progress import Progress
from pytest_s3throughput.settings import SessionSettings
from pytest_s3throughput.simulator.conditions import parse_profile
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources
from pytest_s3throughput.staging.s3_dataset import DatasetAccess
from pytest_s3throughput.staging.transfers import TransferBudget

CASE_FIELDS = {field.name for field in fields(CaseSpec)}


def make_resources(folder):
    return SessionResources(SessionSettings(latency=parse_profile("none"), data_dir=folder))


class SourceUsedTwice(DatasetAccess):
    """Checks that the next run, which has only what this one stored, finds the same dataset.

    A run remembers what it has staged, and each test has a source of its own. Without this
    check, tests would only ever see an index that had just been made in memory.
    """

    def __init__(self, resources, case):
        super().__init__(resources, case)
        next_run = copy.copy(resources.stager)
        next_run._staged = {}
        next_run._progress = Progress()
        next_run._transfers = TransferBudget(resources.settings, Progress())
        self._again = next_run.stage(case)  # now, since a test may go on to damage its source
        assert self._again.location == self.staged.location
        assert self._again.format == self.staged.format

    def outline(self):
        outline = super().outline()
        assert objects_in(self._again.outline()) == objects_in(outline)
        return outline

    def loader(self, client, config):
        assert samples_in(self.staged.index()) == samples_in(self._again.index())
        assert self._again.warnings == self.staged.warnings
        return super().loader(client, config)


def objects_in(outline):
    return list(outline.files()), outline.sample_ends.tolist(), outline.remarks


def samples_in(index):
    entries = [index.entry(number, with_parts=True) for number in range(len(index))]
    return objects_in(index), index.stored_bytes, entries


class Rig:
    """Opens a test's parts through the harness that the fixtures use, until `stack` closes."""

    def __init__(self, resources, stack, own_settings):
        self._harness = Harness(resources)
        self._stack = stack
        self._own_settings = own_settings
        self.last = None

    @property
    def resources(self):
        return self._harness.resources

    @property
    def access(self):
        return self._harness.dataset

    @property
    def checkpoints(self):
        return self._harness.checkpoints

    def configure(self, latency="none", **settings):
        """Begin another run, with these settings and the test's own data folder."""
        self._harness.resources = SessionResources(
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
        kind = SourceUsedTwice if case.dataset.source else DatasetAccess
        opening = self._harness.open_dataset(kind(self.resources, case))
        self.last = self._stack.enter_context(opening)
        return self.last

    def checkpoint(self, **case):
        return self._stack.enter_context(self._harness.open_checkpoints(CaseSpec(**case)))

    def meter(self, trainer=None, history=None, clock=None, **case):
        opening = self._harness.open_meter(CaseSpec(**case), "test", history=history)
        meter = self._stack.enter_context(opening)
        self._harness.use_trainer(trainer)
        if clock:
            meter.context.monitor.clock = clock
        meter.end_setup()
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
        self.now = 0.0
        self._oversleep = oversleep

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + self._oversleep
