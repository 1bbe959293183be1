"""What a local server keeps about a scratch bucket, apart from the counts of its datasets."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from ....model.traffic import Traffic
from .api import Target
from .served import Exchange

HOUSEKEEPING = "s3throughput-housekeeping"
"""In the User-Agent of the plugin's own requests, which meet no delay, fault, cut or count."""
CUT_OFF = "The save was cut off here on purpose."
_MOST_LOGGED = 50_000


class ScratchAccount:
    def __init__(self) -> None:
        self.traffic = Traffic()
        self.log: deque[Exchange] = deque(maxlen=_MOST_LOGGED)
        self._changes = 0
        self._cut_after: int | None = None

    def admits(self, method: str, target: Target) -> bool:
        """Once it is cut off, nothing more can be written, as if the writer had died."""
        if method in ("GET", "HEAD"):
            return True
        is_in_upload = "uploads" in target.query or (
            "uploadId" in target.query and method != "POST"
        )
        self._changes += not is_in_upload
        return self._cut_after is None or self._changes <= self._cut_after

    def control(self, asked: Mapping[str, Any]) -> object:
        changes, now = self._changes, time.monotonic()
        if "cut_after" in asked:
            self._changes, self._cut_after = 0, asked["cut_after"]
        since = asked.get("since", now)
        log = [one.as_sent(now) for one in self.log if (one.end or now) > since]
        return {"traffic": vars(self.traffic), "changes": changes, "log": log}
