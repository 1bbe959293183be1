"""What the connections of one simulator process share, and the control calls that change it."""

from __future__ import annotations

import hashlib
import itertools
import os
import time
from typing import Any

from ..runtime.scratch import MARK
from .api import ANY_BUCKET, Bucket, Target
from .buckets import OBJECTS, Folder, WritableBucket
from .conditions import FaultModel, Faults, Profile, SharedNumbers
from .counter import RequestCounter


class State(RequestCounter):
    """The buckets, conditions and counts that the connections of one simulator process share."""

    def __init__(self, buckets: dict[str, str], profile: Profile, shared: SharedNumbers) -> None:
        super().__init__(shared)
        self.buckets: dict[str, Bucket] = {name: Folder(path) for name, path in buckets.items()}
        self.fault_model = FaultModel(profile, Faults(), 0.0, shared=shared)
        self.connection_numbers = itertools.count()
        self._layers_folder: str | None = None
        """If every bucket takes writes, this holds a writable layer for each that got some."""

    def route(self, target: Target, is_write: bool) -> tuple[WritableBucket | None, str | None]:
        """Return a request's bucket if that is writable, and the scratch account that it is for."""
        name = target.bucket
        if self._layers_folder and not isinstance(self.buckets.get(name), WritableBucket):
            root = os.path.join(self._layers_folder, hashlib.sha256(name.encode()).hexdigest())
            if is_write or os.path.isdir(root):  # Another process may have made it.
                os.makedirs(root, exist_ok=True)
                self.buckets[name] = WritableBucket(root, self.buckets[ANY_BUCKET])
        bucket = self.buckets.get(name)
        if not isinstance(bucket, WritableBucket):
            return None, None
        if not self._layers_folder:
            return bucket, name
        if is_write or bucket.get(OBJECTS, target.key):
            return bucket, ANY_BUCKET
        return bucket, None  # It reads the dataset that shows through the layer.

    def set_conditions(self, profile: dict[str, Any], faults: dict[str, Any], round: int) -> None:
        self.fault_model = FaultModel(
            Profile(**profile), Faults(**faults), time.monotonic(), round, self._shared
        )

    def open_scratch(self, bucket: str, folder: str) -> None:
        if not os.path.isfile(os.path.join(folder, MARK)):
            raise ValueError("The simulator writes only into the plugin's scratch folders.")
        if bucket == ANY_BUCKET:
            self._layers_folder = folder
        else:
            self.buckets[bucket] = WritableBucket(folder)
        super().open_scratch(bucket, folder)

    def close_scratch(self, bucket: str) -> None:
        super().close_scratch(bucket)
        closed = self.buckets.pop(bucket)
        assert isinstance(closed, WritableBucket)
        closed.close()
