"""What all connections of one of the simulator's processes share, and the calls that control it.

A call goes through `begin` once, `control` in every process, and `merged`.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import time
from collections.abc import Sequence
from typing import Any

from ..backends import control
from ..results.traffic import Traffic
from ..runtime.scratch import MARK
from .api import ANY_BUCKET, Bucket, Target
from .buckets import Folder, Layers, WritableBucket
from .conditions import FaultModel, Faults, Profile, SharedNumbers
from .served import ReadLedgers, RequestLog, ScratchAccount, ServedLog, merged_logs, merged_totals


class State:
    def __init__(self, buckets: dict[str, str], profile: Profile, shared: SharedNumbers) -> None:
        self.buckets: dict[str, Bucket] = {name: Folder(path) for name, path in buckets.items()}
        self.scratch: dict[str, tuple[WritableBucket, ScratchAccount]] = {}
        self.traffic, self.served = Traffic(), ServedLog()
        self.log, self.connections = RequestLog(), itertools.count()
        self.reads = ReadLedgers()
        self.fault_model = FaultModel(profile, Faults(), 0.0, shared=shared)
        self.peers: Sequence[int] = ()
        """The ports on which the other processes take their share of a call."""
        self._shared = shared
        self._layers: tuple[Layers, ScratchAccount] | None = None

    def scratch_for(
        self, target: Target, is_write: bool
    ) -> tuple[WritableBucket | None, ScratchAccount | None]:
        """Return the request's writable bucket, and its account unless it reads the dataset."""
        if not self._layers:
            return self.scratch.get(target.bucket, (None, None))
        layers, account = self._layers
        if not (bucket := layers.find(target.bucket, create=is_write)):
            return None, None
        self.buckets[target.bucket] = bucket
        return bucket, account if is_write or bucket.written(target.key) else None

    def begin(self, path: str, asked: Any) -> dict[str, Any]:
        """Changes what the processes share. Returns what each must be told."""
        call = {"asked": asked, "now": time.monotonic()}
        if path == control.CONDITIONS_PATH:
            self._conditions(asked, call["now"]).reset()
        elif path == control.SCRATCH_PATH:
            if (folder := asked.get("folder")) and os.path.isfile(os.path.join(folder, MARK)):
                call["counter"] = self._shared.new_counter()
            elif asked["bucket"] not in self.scratch and not self._layers:
                raise KeyError(asked["bucket"])
        return call

    def control(self, path: str, call: dict[str, Any]) -> Any:
        asked, now = call["asked"], call["now"]
        if path == control.SERVED_PATH:
            return self.served.last(asked, now)
        if path == control.LOG_PATH:
            return self.log.take()
        if path == control.READS_PATH:
            return self.reads.take(asked)
        if path == control.SCRATCH_PATH:
            return self._control_scratch(asked, call.get("counter"))
        if path == control.CONDITIONS_PATH:
            self.fault_model = self._conditions(asked, now)
        return self.traffic.plain()

    def _conditions(self, asked: dict[str, Any], now: float) -> FaultModel:
        profile, faults = Profile(**asked["profile"]), Faults(**asked["faults"])
        return FaultModel(profile, faults, now, asked["round"], self._shared)

    def _control_scratch(self, asked: dict[str, Any], counter: int | None) -> object:
        name = asked["bucket"]
        if name == ANY_BUCKET:
            if not self._layers:
                layers = Layers(asked["folder"], self.buckets[ANY_BUCKET])
                self._layers = layers, ScratchAccount(self._shared, counter or 0)
            return self._layers[1].control(asked)
        if counter is not None:
            account = ScratchAccount(self._shared, counter)
            self.scratch[name] = WritableBucket(asked["folder"]), account
            self.buckets[name] = self.scratch[name][0]
        bucket, account = self.scratch[name]
        if "close" in asked:
            del self.scratch[name], self.buckets[name]
            bucket.close()
        return account.control(asked)


def merged(path: str, answers: Sequence[Any]) -> object:
    """The first answer is that of the process that began the call."""
    if not answers[1:]:
        return answers[0]
    if path == control.SERVED_PATH:
        return merged_totals(answers)
    if path == control.LOG_PATH:
        return merged_logs(answers)
    if path == control.READS_PATH:
        return [part for answer in answers for part in answer]
    if path == control.SCRATCH_PATH:
        return {
            "traffic": merged(control.TRAFFIC_PATH, [one["traffic"] for one in answers]),
            "changes": answers[0]["changes"],
            "log": merged_logs([one["log"] for one in answers], most=None),
        }
    return vars(sum(map(Traffic.of, answers), Traffic()))


# Carries a control call to every process of a simulator, so that they answer as one.


async def call_all(state: State, path: str, asked: Any) -> object:
    call = state.begin(path, asked)
    own = state.control(path, call)
    others = await asyncio.gather(*(_call(port, path, call) for port in state.peers))
    return merged(path, [own, *others])


async def _call(port: int, path: str, call: dict[str, Any]) -> Any:
    body = json.dumps(call)
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write((head + body).encode())
        return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
    finally:
        writer.close()
