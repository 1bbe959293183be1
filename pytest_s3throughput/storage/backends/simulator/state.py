"""What all connections of one simulator share, and the calls that control it."""

from __future__ import annotations

import itertools
import os
from typing import Any

from ....model.traffic import Traffic
from ....runtime.scratch import MARK
from .. import control
from .conditions import FaultModel, Faults, Profile
from .folder import Folder
from .replies import Bucket
from .scratch_account import ScratchAccount
from .served import RequestLog, ServedLog
from .writable import WritableBucket


class State:
    def __init__(self, buckets: dict[str, str], profile: Profile) -> None:
        self.buckets: dict[str, Bucket] = {name: Folder(path) for name, path in buckets.items()}
        self.scratch: dict[str, tuple[WritableBucket, ScratchAccount]] = {}
        self.traffic, self.served = Traffic(), ServedLog()
        self.log, self.connections = RequestLog(), itertools.count()
        self.fault_model = FaultModel(profile, Faults(), 0.0)

    def control(self, path: str, asked: Any, now: float) -> object:
        if path == control.SERVED_PATH:
            return self.served.last(asked)
        if path == control.LOG_PATH:
            return self.log.take()
        if path == control.SCRATCH_PATH:
            return self._control_scratch(asked["bucket"], asked)
        if path == control.CONDITIONS_PATH:
            profile, faults = Profile(**asked["profile"]), Faults(**asked["faults"])
            self.fault_model = FaultModel(profile, faults, now, asked["round"])
        return vars(self.traffic)

    def _control_scratch(self, name: str, asked: dict[str, Any]) -> object:
        if (folder := asked.get("folder")) and os.path.isfile(os.path.join(folder, MARK)):
            self.scratch[name] = WritableBucket(folder), ScratchAccount()
            self.buckets[name] = self.scratch[name][0]
        bucket, account = self.scratch[name]
        if "close" in asked:
            del self.scratch[name], self.buckets[name]
            bucket.close()
        return account.control(asked)
