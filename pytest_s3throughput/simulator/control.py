"""How the plugin starts a local server, the simulator or moto, and talks to it outside S3's API.

Each process of a server has a control port. A call goes to all of them, as one line of JSON with
its name and arguments, and each answers for itself with another line.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import resource
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass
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
# A server starts in about a second and answers in milliseconds. These limits only end a hang.
_START_SECONDS = 60
_CALL_SECONDS = 30


class Call(Enum):
    """A control call. Its value names the method of `RequestCounter` that answers it."""

    TRAFFIC = "traffic"
    SERVED = "served"
    LOG = "take_log"
    READS = "take_reads"
    OPEN_SCRATCH = "open_scratch"
    SCRATCH_LOG = "scratch_log"
    CUT = "cut_after"
    CLOSE_SCRATCH = "close_scratch"
    CONDITIONS = "set_conditions"  # Only the simulator answers this.
    RESET = "reset"  # Only moto answers this.


@dataclass(frozen=True)
class Server:
    """The address of a running server. Any process that is given it can use the server."""

    port: int
    pids: tuple[int, ...]
    control_ports: tuple[int, ...]

    @property
    def endpoint_url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def pid(self) -> int:
        return self.pids[0]

    def call(self, call: Call, **arguments: object) -> list[Any]:
        """Return the answer of each of the server's processes."""
        request = json.dumps([call.value, arguments]).encode() + b"\n"
        try:
            with contextlib.ExitStack() as stack:
                replies = []
                for port in self.control_ports:  # All are asked first, so that they work at once.
                    connection = socket.create_connection(("127.0.0.1", port), _CALL_SECONDS)
                    stack.enter_context(connection).sendall(request)
                    replies.append(stack.enter_context(connection.makefile("rb")))
                lines = [reply.readline() for reply in replies]
            if not all(line.endswith(b"\n") for line in lines):
                raise ConnectionError("it gave no answer")
        except OSError as error:
            raise StoreError(f"the local S3 server (pid {self.pid}) is gone: {error}") from None
        return [json.loads(line) for line in lines]

    def traffic(self, bucket: str | None = None) -> Traffic:
        """Return the requests to the datasets so far, or those to a scratch bucket."""
        return sum(map(Traffic.of, self.call(Call.TRAFFIC, bucket=bucket)), Traffic())

    def served(self, seconds: float) -> list[Served]:
        """Return the running totals of the datasets' bytes over the last `seconds`."""
        return merged_totals(self.call(Call.SERVED, seconds=seconds, now=time.monotonic()))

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
        """Return the requests to a scratch bucket that were in flight since that moment."""
        return _merged_logs(self.call(Call.SCRATCH_LOG, bucket=bucket, since=since))

    def cut_after(self, bucket: str, changes: int | None) -> int:
        """Refuse all writes after that many changes. Return those tried since the last call."""
        return sum(self.call(Call.CUT, bucket=bucket, changes=changes))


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


def start_server(module: str, *arguments: str) -> tuple[Server, subprocess.Popen[bytes]]:
    """Run `python -m module PARENT_PID ARGUMENTS...`, and wait until it calls `report_ready`."""
    # A local server needs none of the user's AWS settings, and they can break moto.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("AWS_")}
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", module, str(os.getpid()), *arguments],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,  # Ctrl-C goes to pytest, which then stops the server.
        )
        assert process.stdout
        with process.stdout as output, selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            line = output.readline() if selector.select(_START_SECONDS) else b""
        with contextlib.suppress(ValueError, TypeError):
            port, pids, control_ports = json.loads(line)
            return Server(port, tuple(pids), tuple(control_ports)), process
        process.kill()
        process.wait()
        log.seek(0)
        raise StoreError(f"{module} did not start:\n{log.read().decode(errors='replace')}")


def report_ready(parent: int, server: Server) -> None:
    """In a server's process, tell the parent where it listens, and arrange to end with it."""
    when_orphaned(lambda: os._exit(0), parent)
    print(json.dumps(astuple(server)), flush=True)


def allow_many_files() -> None:
    """Raise the limit on open files, since each connection of each worker takes one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
