"""moto as a backend: all of S3's API, on loopback, at no particular speed.

As a program, this module is moto's server. It takes the parent's PID.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..results.labels import BackendKind
from ..results.traffic import first_byte
from ..simulator.api import Refusal, Target
from ..simulator.conditions import SharedNumbers
from ..simulator.control import (
    HOUSEKEEPING,
    Call,
    Server,
    allow_many_files,
    report_ready,
    start_server,
)
from ..simulator.counter import Exchange, RequestCounter
from . import aws
from .aws import BucketStore
from .base import LocalBackend

Application = Callable[..., Iterable[bytes]]
Headers = list[tuple[str, str]]


class MotoBackend(LocalBackend):
    label = BackendKind.MOTO

    def __init__(self) -> None:
        super().__init__(*start_server(__name__))
        with self.environment():
            # The pool has room for the threads of two transfers at once.
            self._client = aws.connect(
                self.location, max_pool_connections=32, user_agent_extra=HOUSEKEEPING
            )
            self._client.create_bucket(Bucket=self.location.bucket)
        self.location = self.location.under("datasets")
        self.store = BucketStore(self.location, self._client)

    def open_scratch(self, bucket: str, folder: Path) -> None:
        super().open_scratch(bucket, folder)
        self._client.create_bucket(Bucket=bucket)

    def undo_writes(self) -> None:
        """Empty moto if a test has written to it. Datasets are then built again when needed."""
        (was_emptied,) = self.server.call(Call.RESET)
        if was_emptied:
            self._client.create_bucket(Bucket=self.location.bucket)


class _CountingMiddleware(RequestCounter):
    """Wraps moto's WSGI application, to count its requests and to answer control calls."""

    def __init__(self, application: Application, empty_moto: Callable[[], object]) -> None:
        super().__init__(SharedNumbers())
        self._application = application
        self._empty_moto = empty_moto
        self._has_test_written = False

    def reset(self) -> bool:
        """Empty moto if a test has written to it, and return whether one had."""
        if not self._has_test_written:
            return False
        self._has_test_written = False
        self._empty_moto()
        return True

    def open_scratch(self, bucket: str, folder: str) -> None:
        self._has_test_written = True  # The next test must not find this one's bucket.
        super().open_scratch(bucket, folder)

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        method = environ["REQUEST_METHOD"]
        target = Target.of(environ["RAW_URI"])
        agent = environ.get("HTTP_USER_AGENT", "")
        with self.lock:
            exchange = self.begin(method, target, agent, target.bucket, time.monotonic())
        if method not in ("GET", "HEAD") and not exchange.is_housekeeping:
            self._has_test_written = True

        def count_and_start(status: str, headers: Headers, *rest: Any) -> Any:
            with self.lock:
                _count_reply(exchange, environ, int(status[:3]), headers)
            return start(status, headers, *rest)

        try:
            with self.lock:
                exchange.account.admit(method, target)
        except Refusal as refusal:
            # A client that is still sending would miss the reply.
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            count_and_start("403 Forbidden", [])
            return [refusal.reply.body]
        return self._application(environ, count_and_start)


def _count_reply(
    exchange: Exchange, environ: dict[str, Any], status: int, headers: Headers
) -> None:
    exchange.status = status
    if exchange.operation == "GET" and status < 300:
        values = {name.lower(): value for name, value in headers}
        if "content-range" in values:
            exchange.offset = first_byte(values["content-range"])
        exchange.count_sent(int(values.get("content-length", 0)))
    else:
        exchange.note_reply_without_object(environ.get("HTTP_RANGE"))
    size = environ.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or environ.get("CONTENT_LENGTH")
    exchange.count_written(int(size or 0))
    exchange.end = time.monotonic()


def main(parent: int) -> None:
    # Importing moto takes a second, which only the server's process should pay.
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    allow_many_files()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto_api = create_backend_app("moto_api").test_client()
    application = _CountingMiddleware(
        create_backend_app("s3"), lambda: moto_api.post("/moto-api/reset")
    )
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    control = socket.create_server(("127.0.0.1", 0))
    control_port = control.getsockname()[1]
    report_ready(parent, Server(server.server_port, (os.getpid(),), (control_port,)))
    asyncio.run(application.take_calls(control))


if __name__ == "__main__":
    main(int(sys.argv[1]))
