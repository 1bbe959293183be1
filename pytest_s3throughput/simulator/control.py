"""How the plugin starts a local server, the simulator or moto, and talks to it outside S3's API.

A call is a POST whose body holds its arguments as JSON. The reply is a list, with one answer from
each of the server's processes.
"""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import os
import resource
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from enum import Enum
from typing import Any

from ..hooks.tap import MAX_LOGGED, Sent
from ..results.errors import StoreError
from ..results.traffic import Ledger, Served, Traffic
from ..runtime.threads import when_orphaned

SIMULATOR_NAME = "s3throughput-simulator"
"""The simulator's Server header, which tells `s3throughput serve` from a real store."""
HOUSEKEEPING = "s3throughput-housekeeping"
"""In the User-Agent of the plugin's own requests, which meet no delay, fault, cut or count."""
CONTROL_PREFIX = "/_s3throughput/"
"""No bucket's name starts with an underscore."""
# A server starts in about a second and answers in milliseconds. These limits only end a hang.
_START_SECONDS = 60
_CALL_SECONDS = 30


class Call(Enum):
    TRAFFIC = "traffic"
    SERVED = "served"
    LOG = "log"
    READS = "reads"
    OPEN_SCRATCH = "open-scratch"
    SCRATCH_LOG = "scratch-log"
    CUT = "cut"
    CLOSE_SCRATCH = "close-scratch"
    CONDITIONS = "conditions"  # Only the simulator answers this.
    RESET = "reset"  # Only moto answers this.

    @property
    def path(self) -> str:
        return CONTROL_PREFIX + self.value

    @classmethod
    def at(cls, path: str) -> Call:
        return cls(path.removeprefix(CONTROL_PREFIX))


class Server:
    """A handle on a running server. It can be pickled, so that other processes share the server."""

    def __init__(self, pid: int, port: int, *helpers: int) -> None:
        self.pid = pid
        self.pids = (pid, *helpers)
        self.endpoint_url = f"http://127.0.0.1:{port}"
        self._port = port

    def __reduce__(self) -> tuple[object, ...]:
        return Server, (self.pid, self._port, *self.pids[1:])

    @property
    def alive(self) -> bool:
        return True

    def stop(self) -> None:
        """Do nothing, since only the process that started the server may stop it."""

    def call(self, call: Call, **arguments: object) -> list[Any]:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_CALL_SECONDS)
        try:
            connection.request("POST", call.path, json.dumps(arguments).encode())
            return list(json.load(connection.getresponse()))
        except (OSError, http.client.HTTPException) as error:
            raise StoreError(f"the local S3 server (pid {self.pid}) is gone: {error}") from None
        finally:
            connection.close()

    def traffic(self, bucket: str | None = None) -> Traffic:
        """Return the requests to the datasets so far, or those to a scratch bucket."""
        return total_traffic(self.call(Call.TRAFFIC, bucket=bucket))

    def served(self, seconds: float) -> list[Served]:
        """Return the running totals of the datasets' bytes over the last `seconds`."""
        return merged_totals(self.call(Call.SERVED, seconds=seconds))

    def take_log(self) -> list[Sent]:
        """Return the first requests to the datasets since the last call."""
        return _merged_logs(self.call(Call.LOG))[:MAX_LOGGED]

    def take_reads(self, pid: int | None = None) -> Ledger:
        """Return the ledger of the reads since it was last taken for this process, or for `pid`."""
        ledger = Ledger()
        for part in self.call(Call.READS, pid=pid or os.getpid()):
            ledger.include(part)
        return ledger

    def scratch_log(self, bucket: str, since: float) -> list[Sent]:
        return _merged_logs(self.call(Call.SCRATCH_LOG, bucket=bucket, since=since))

    def cut_after(self, bucket: str, changes: int | None) -> int:
        # The processes share this count, and the first to answer sets it back to 0.
        return int(self.call(Call.CUT, bucket=bucket, changes=changes)[0])


def total_traffic(answers: Sequence[Any]) -> Traffic:
    return sum(map(Traffic.of, answers), Traffic())


def merged_totals(answers: Sequence[Sequence[Any]]) -> list[Served]:
    """Add up the running totals of several processes."""
    series = [[Served(*point) for point in answer] for answer in answers]
    if len(series) == 1:
        return series[0]
    asked = sum(points[0].asked for points in series)
    sent = sum(points[0].sent for points in series)
    totals = [Served(min(points[0].seconds_ago for points in series), asked, sent)]
    steps = [
        Served(later.seconds_ago, later.asked - earlier.asked, later.sent - earlier.sent)
        for points in series
        for earlier, later in itertools.pairwise(points)
    ]
    for step in sorted(steps, reverse=True):
        asked += step.asked
        sent += step.sent
        totals.append(Served(step.seconds_ago, asked, sent))
    return totals


def _merged_logs(answers: Sequence[Sequence[Any]]) -> list[Sent]:
    requests = [Sent(*row) for answer in answers for row in answer]
    return sorted(requests, key=lambda request: request.start)


class ServerProcess(Server):
    """Runs `python -m module PARENT_PID ARGUMENTS...`, and waits until it calls `report_ready`."""

    def __init__(self, module: str, *arguments: str) -> None:
        # A local server needs none of the user's AWS settings, and they can break moto.
        variables = {name: text for name, text in os.environ.items() if not name.startswith("AWS_")}
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(os.getpid()), *arguments],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes to pytest, which then stops the server.
            )
            assert self._process.stdout
            with self._process.stdout as output, selectors.DefaultSelector() as selector:
                selector.register(output, selectors.EVENT_READ)
                numbers = output.readline().split() if selector.select(_START_SECONDS) else []
            if not b"".join(numbers).isdigit():
                self.stop()
                log.seek(0)
                raise StoreError(f"{module} did not start:\n{log.read().decode(errors='replace')}")
        super().__init__(self._process.pid, *map(int, numbers))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def report_ready(parent: int, port: int, helpers: Sequence[int] = ()) -> None:
    """In a server's process, tell the parent where it listens, and arrange to end with it."""
    when_orphaned(lambda: os._exit(0), parent)
    print(port, *helpers, flush=True)


def allow_many_files() -> None:
    """Raise the limit on open files, since each connection of each worker takes one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
