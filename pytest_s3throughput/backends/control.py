"""Starts a local server as a child process, and talks to it outside S3's API."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import resource
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from ..hooks.tap import Sent
from ..results.errors import StoreError
from ..results.traffic import Ledger, Served, Traffic
from ..runtime.threads import when_orphaned

SIMULATOR_NAME = "s3throughput-simulator"
# No bucket's name starts with an underscore.
TRAFFIC_PATH = "/_s3throughput/traffic"
SERVED_PATH = "/_s3throughput/served"
CONDITIONS_PATH = "/_s3throughput/conditions"
LOG_PATH = "/_s3throughput/log"
SCRATCH_PATH = "/_s3throughput/scratch"
READS_PATH = "/_s3throughput/reads"
CONTROL_PATHS = (TRAFFIC_PATH, SERVED_PATH, CONDITIONS_PATH, LOG_PATH, SCRATCH_PATH, READS_PATH)


def live_as_child(parent: int) -> None:
    when_orphaned(lambda: os._exit(0), parent)


def allow_many_files() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def announce(port: int, helpers: Sequence[int] = ()) -> None:
    print(port, *helpers, flush=True)


class Server:
    """One that another process has started, and will stop."""

    def __init__(self, pid: int, port: int, *helpers: int) -> None:
        self.pid, self._port = pid, port
        self.pids = pid, *helpers
        self.endpoint_url = f"http://127.0.0.1:{port}"

    def __reduce__(self) -> tuple[object, ...]:
        return Server, (self.pid, self._port, *self.pids[1:])

    @property
    def alive(self) -> bool:
        return True

    def call(self, path: str, body: object = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request("POST", path, json.dumps(body).encode())
            return json.load(connection.getresponse())
        except (OSError, http.client.HTTPException) as error:
            raise StoreError(f"the local S3 server (pid {self.pid}) is gone: {error}") from None
        finally:
            connection.close()

    def traffic(self) -> Traffic:
        return Traffic.of(self.call(TRAFFIC_PATH))

    def served(self, seconds: float) -> list[Served]:
        """Only of the simulator, as is `take_log`."""
        return [Served(*point) for point in self.call(SERVED_PATH, seconds)]

    def take_log(self) -> list[Sent]:
        return [Sent(*row) for row in self.call(LOG_PATH)]

    def take_reads(self, pid: int | None = None) -> Ledger:
        """Return the account of the reads since it was last taken for this process, or that one."""
        ledger = Ledger()
        for part in self.call(READS_PATH, pid or os.getpid()):
            ledger.include(part)
        return ledger

    def stop(self) -> None:
        pass


class ServerProcess(Server):
    def __init__(self, module: str, *arguments: str) -> None:
        # The user's AWS set-up is none of a local server's business, and can break moto.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        environment["AWS_EC2_METADATA_DISABLED"] = "true"
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(os.getpid()), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes to pytest, which then stops us in order
            )
            with self._process.stdout as output, selectors.DefaultSelector() as ready:  # type: ignore[union-attr]
                ready.register(output, selectors.EVENT_READ)
                line = output.readline() if ready.select(60) else b""
            if not b"".join(line.split()).isdigit():
                self.stop()
                log.seek(0)
                raise StoreError(f"{module} did not start:\n{log.read().decode(errors='replace')}")
        super().__init__(self._process.pid, *map(int, line.split()))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
