"""What the connections of one simulator process share, and the control calls that change it."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import time
from collections.abc import Sequence
from typing import Any

from ..runtime.scratch import MARK
from .api import ANY_BUCKET, Bucket, Target
from .buckets import Folder, Layers, WritableBucket
from .conditions import FaultModel, Faults, Profile, SharedNumbers
from .control import Call
from .counter import RequestCounter


class State:
    def __init__(self, buckets: dict[str, str], profile: Profile, shared: SharedNumbers) -> None:
        self.buckets: dict[str, Bucket] = {name: Folder(path) for name, path in buckets.items()}
        self.counter = RequestCounter(shared)
        self.fault_model = FaultModel(profile, Faults(), 0.0, shared=shared)
        self.connection_numbers = itertools.count()
        self.peers: Sequence[int] = ()
        """The ports on which the other processes take control calls."""
        self._shared = shared
        self._scratch: dict[str, WritableBucket] = {}
        self._layers: Layers | None = None

    def route(self, target: Target, is_write: bool) -> tuple[WritableBucket | None, str | None]:
        """Return a request's bucket if that is writable, and the scratch account that it is for."""
        if not self._layers:
            return self._scratch.get(target.bucket), target.bucket
        layer = self._layers.find(target.bucket, create=is_write)
        if not layer:
            return None, None
        self.buckets[target.bucket] = layer
        if is_write or layer.written(target.key):
            return layer, ANY_BUCKET
        return layer, None  # It reads the dataset that shows through the layer.

    async def answer_for_all(self, call: Call, arguments: dict[str, Any]) -> list[object]:
        """Change what the processes share, and return all their answers, this one's first."""
        arguments = {**arguments, "now": time.monotonic()}
        if call is Call.CONDITIONS:
            self._fault_model_of(arguments).reset()
        elif call is Call.OPEN_SCRATCH:
            if not os.path.isfile(os.path.join(arguments["folder"], MARK)):
                raise ValueError("The simulator writes only into the plugin's scratch folders.")
            arguments["cell"] = self._shared.new_cell()
        own = self.answer(call, arguments)
        others = await asyncio.gather(*(_ask_peer(port, call, arguments) for port in self.peers))
        return [own, *others]

    def answer(self, call: Call, arguments: dict[str, Any]) -> object:
        if call is Call.CONDITIONS:
            self.fault_model = self._fault_model_of(arguments)
            return None
        if call is Call.OPEN_SCRATCH:
            self._open_scratch(arguments["bucket"], arguments["folder"])
        elif call is Call.CLOSE_SCRATCH:
            self._scratch.pop(arguments["bucket"]).close()
            del self.buckets[arguments["bucket"]]
        return self.counter.answer(call, arguments, arguments["now"])

    def _fault_model_of(self, arguments: dict[str, Any]) -> FaultModel:
        profile = Profile(**arguments["profile"])
        faults = Faults(**arguments["faults"])
        return FaultModel(profile, faults, arguments["now"], arguments["round"], self._shared)

    def _open_scratch(self, name: str, folder: str) -> None:
        if name == ANY_BUCKET:
            self._layers = Layers(folder, self.buckets[ANY_BUCKET])
        else:
            self._scratch[name] = WritableBucket(folder)
            self.buckets[name] = self._scratch[name]


async def _ask_peer(port: int, call: Call, arguments: dict[str, Any]) -> object:
    body = json.dumps(arguments)
    head = f"POST {call.path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write((head + body).encode())
        _, _, answer = (await reader.read()).partition(b"\r\n\r\n")
        return json.loads(answer)
    finally:
        writer.close()
