"""moto's S3 as a child of the plugin, with its requests counted. Argument: the parent's PID."""

from __future__ import annotations

import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..results.traffic import Traffic, first_byte
from ..simulator.api import Target, error
from ..simulator.served import CUT_OFF, HOUSEKEEPING, Exchange, ReadLedgers, ScratchAccount
from .control import (
    READS_PATH,
    SCRATCH_PATH,
    TRAFFIC_PATH,
    allow_many_files,
    announce,
    live_as_child,
)

Application = Callable[..., Iterable[bytes]]
RESET_PATH = "/_s3throughput/reset"
"""Empties moto if anything but our own staging has written to it, and answers whether it did."""


class _Counting:
    def __init__(self, application: Application, reset: Callable[[], object]) -> None:
        self._reset = reset
        self._was_written = False
        self._application, self._lock = application, threading.Lock()
        self._traffic = Traffic()
        self._reads = ReadLedgers()
        self._accounts: dict[str, ScratchAccount] = {}

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        size = int(environ.get("CONTENT_LENGTH") or 0)
        if environ["PATH_INFO"] == RESET_PATH:
            environ["wsgi.input"].read(size)
            start("200 OK", [])
            return [json.dumps(self._reset_if_written()).encode()]
        if environ["PATH_INFO"] in (TRAFFIC_PATH, SCRATCH_PATH, READS_PATH):
            asked = json.loads(environ["wsgi.input"].read(size))
            start("200 OK", [])
            with self._lock:
                if environ["PATH_INFO"] == READS_PATH:
                    return [json.dumps(self._reads.take(asked)).encode()]
                return [json.dumps(self._control(asked)).encode()]
        method, target = environ["REQUEST_METHOD"], Target.of(environ["RAW_URI"])
        if HOUSEKEEPING in environ.get("HTTP_USER_AGENT", ""):
            return self._application(environ, start)
        if method not in ("GET", "HEAD"):
            self._was_written = True
        account = self._accounts.get(target.bucket)
        logged = Exchange(target.operation(method), target.subject, 0, None, 0)

        def count(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            traffic, logged.status = account.traffic if account else self._traffic, int(status[:3])
            with self._lock:
                traffic.requests[logged.operation] += 1
                self._reads.answered(logged, environ.get("HTTP_RANGE"))
                if logged.operation == "GET" and logged.status < 300:
                    sizes = (value for key, value in headers if key.lower() == "content-length")
                    logged.size = int(next(sizes, 0))
                    traffic.bytes_fetched += logged.size
                    spans = (value for key, value in headers if key.lower() == "content-range")
                    self._reads.sent(target.key, first_byte(next(spans, "")) or 0, logged.size)
                elif method == "PUT":
                    logged.size = int(environ.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH", size))
                    traffic.bytes_written += logged.size
            logged.end = time.monotonic()
            return start(status, headers, *rest)

        if account:
            with self._lock:
                account.log.append(logged)
                is_admitted = account.admits(method, target)
            if not is_admitted:
                environ["wsgi.input"].read(size)
                count("403 Forbidden", [])
                return [error(403, "AccessDenied", CUT_OFF).body]
        return self._application(environ, count)

    def _reset_if_written(self) -> bool:
        if not self._was_written:
            return False
        self._was_written = False
        self._reset()
        return True

    def _control(self, asked: dict[str, Any] | None) -> object:
        if asked is None:
            return vars(self._traffic)
        if asked.get("folder"):
            self._accounts[asked["bucket"]] = ScratchAccount()
            self._was_written = True  # The test gets a bucket for its checkpoints.
        find = self._accounts.pop if "close" in asked else self._accounts.__getitem__
        return find(asked["bucket"]).control(asked)


if __name__ == "__main__":
    live_as_child(int(sys.argv[1]))
    allow_many_files()
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto_api = create_backend_app("moto_api").test_client()
    application = _Counting(create_backend_app("s3"), lambda: moto_api.post("/moto-api/reset"))
    server = make_server("127.0.0.1", 0, application, threaded=True)
    announce(server.server_port)
    server.serve_forever()
