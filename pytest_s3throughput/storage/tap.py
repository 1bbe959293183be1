"""Notes what botocore and aiobotocore send to S3, in any process, while an epoch is open.

botocore has no hook for clients that exist already, hence the patches. They pass everything on
as it is, and do nothing between epochs.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import re
import threading
import time
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

from ..runtime import agent
from ..runtime.channel import Channel, Slot
from ..runtime.imports import when_imported

MAX_LOGGED = 10_000
OPERATIONS = (Slot.GET, Slot.HEAD, Slot.LIST, Slot.PUT, Slot.POST, Slot.DELETE)
WRITES = ("PUT", "POST", "DELETE")
OWN_REQUEST = "s3throughput_own"
"""In the context of a request of the plugin's own."""
_CONNECTION, _COUNTED = "_s3throughput_connection", "_s3throughput_counted"
_BEGAN = "_s3throughput_began"
_RANGE = re.compile(r"bytes (\d+)-")
_local = threading.local()
_numbers = itertools.count()


class Sent(NamedTuple):
    """`end` is when the reply's headers had come."""

    pid: int
    operation: str
    key: str
    start: float
    end: float
    connection: object
    offset: int | None
    size: int
    status: int
    is_async: bool = False


class Upload(NamedTuple):
    """A request that writes, or an object that the connector wrote."""

    pid: int
    start: float
    end: float
    size: int


class AnotherClient(NamedTuple):
    """A thread has made a client, and not its first of the epoch."""

    pid: int
    callers: tuple[agent.Caller, ...]


class InheritedConnection(NamedTuple):
    """A forked process has sent a request on a socket that was open before the fork."""

    pid: int
    callers: tuple[agent.Caller, ...]


@functools.cache
def install() -> None:
    when_imported("botocore.endpoint", lambda module: _time(module.Endpoint))
    when_imported("aiobotocore.endpoint", lambda module: _time_async(module.AioEndpoint))
    when_imported("botocore.client", lambda module: _count_clients(module.BaseClient))
    when_imported("botocore.awsrequest", lambda module: _follow(module.AWSConnection))
    when_imported("botocore.response", lambda module: _refund(module.StreamingBody))
    when_imported("s3torchconnector.s3writer", lambda module: _time_writer(module.S3Writer))


def _channel_for(operation: Any, context: Any) -> Channel | None:
    is_s3 = operation.service_model.service_name == "s3" and not context.get(OWN_REQUEST)
    return agent.listening() if is_s3 else None


def _time(kind: Any) -> None:
    attempt = kind._do_get_response

    @functools.wraps(attempt)
    def timed(self: object, request: Any, operation_model: Any, context: Any) -> Any:
        if not (channel := _channel_for(operation_model, context)):
            return attempt(self, request, operation_model, context)
        _local.connection, began = None, time.monotonic()
        outcome = attempt(self, request, operation_model, context)
        _note(channel, request, operation_model, context, outcome, began, False)
        return outcome

    kind._do_get_response = timed


def _time_async(kind: Any) -> None:
    attempt = kind._do_get_response

    @functools.wraps(attempt)
    async def timed(self: object, request: Any, operation_model: Any, context: Any) -> Any:
        channel, began = _channel_for(operation_model, context), time.monotonic()
        outcome = await attempt(self, request, operation_model, context)
        if channel:
            _note(channel, request, operation_model, context, outcome, began, True)
        return outcome

    kind._do_get_response = timed


def _note(
    channel: Channel,
    request: Any,
    model: Any,
    context: Any,
    outcome: Any,
    began: float,
    is_async: bool,
) -> None:
    ended, answer = time.monotonic(), cast(Any, outcome[0] or (None, {}))
    response, parsed = answer
    operation = "LIST" if model.name.startswith("List") else request.method
    size = parsed.get("ContentLength") or 0 if model.name == "GetObject" else 0
    if size and not is_async and hasattr(body := parsed.get("Body"), "__dict__"):
        vars(body)[_COUNTED] = channel.slots[Slot.EPOCH], size
    note = None
    if channel.slots[Slot.LOGGED] < MAX_LOGGED:
        given = context.get("input_params", {})
        key = given.get("Key", given.get("Prefix")) or unquote(urlsplit(request.url).path)
        span = _RANGE.match(parsed.get("ContentRange") or "")
        connection = None if is_async else _local.connection
        reply = span and int(span[1]), size, response.status_code if response else 0
        sent = Sent(os.getpid(), operation, str(key), began, ended, connection, *reply, is_async)
        note = agent.attributed(channel, sent)
    slot = Slot.__members__.get(operation, Slot.POST)
    time_taken = Slot.NANOSECONDS, int((ended - began) * 1e9)
    channel.send(note, (slot, 1), (Slot.BYTES, size), (Slot.LOGGED, 1), time_taken)
    if operation in WRITES:
        headers = request.headers
        size = headers.get("X-Amz-Decoded-Content-Length") or headers.get("Content-Length") or 0
        channel.send(Upload(os.getpid(), began, ended, int(size)))


def _time_writer(kind: Any) -> None:
    """The connector's requests are native code's, and only its writer shows them."""
    write, close = kind.write, kind.close

    @functools.wraps(write)
    def writing(self: Any, data: Any) -> Any:
        vars(self).setdefault(_BEGAN, time.monotonic())
        return write(self, data)

    @functools.wraps(close)
    def closing(self: Any) -> Any:
        began, size = vars(self).pop(_BEGAN, None), getattr(self, "_position", 0)
        try:
            return close(self)
        finally:
            if began and (channel := agent.listening()):
                channel.send(Upload(os.getpid(), began, time.monotonic(), size))

    kind.write, kind.close = writing, closing


def _refund(kind: Any) -> None:
    """Readers that seek ask for the rest of an object, and drop the reply part-way."""

    def refunding(end: Any) -> Any:
        @functools.wraps(end)
        def ending(self: Any) -> Any:
            epoch, size = vars(self).pop(_COUNTED, (0, 0))
            unread = size - getattr(self, "_amount_read", size)
            # A body that was never read may have been handed on as its raw stream.
            channel = agent.listening() if 0 < unread < size else None
            if channel and channel.slots[Slot.EPOCH] == epoch:
                channel.send(None, (Slot.BYTES, -unread))
            return end(self)

        return ending

    kind.close, kind.__del__ = refunding(kind.close), refunding(kind.__del__)


def _count_clients(kind: Any) -> None:
    initialise = kind.__init__

    @functools.wraps(initialise)
    def counted(self: Any, *arguments: object, **options: object) -> None:
        initialise(self, *arguments, **options)
        if (channel := agent.listening()) and self.meta.service_model.service_name == "s3":
            made_in = os.getpid(), channel.slots[Slot.EPOCH]
            is_another = getattr(_local, "made_in", None) == made_in
            if is_another and channel.slots[Slot.LOGGED] < MAX_LOGGED:
                note = AnotherClient(os.getpid(), agent.callers(inspect.currentframe()))
                channel.send(agent.attributed(channel, note), (Slot.LOGGED, 1))
            _local.made_in = made_in

    kind.__init__ = counted


def _follow(kind: Any) -> None:
    """A connection without a mark was opened before these patches, and so in this process."""
    send, first_pid = kind.request, os.getpid()

    def connect(self: Any) -> Any:
        vars(self)[_CONNECTION] = os.getpid(), next(_numbers)
        return super(kind, self)._new_conn()

    @functools.wraps(send)
    def request(self: Any, *arguments: object, **options: object) -> Any:
        if not (channel := agent.listening()):
            return send(self, *arguments, **options)
        mark = vars(self).setdefault(_CONNECTION, (first_pid, next(_numbers)))
        if self.sock is not None and mark[0] != os.getpid():
            vars(self)[_CONNECTION] = os.getpid(), mark[1]  # once is enough
            note = InheritedConnection(os.getpid(), agent.callers(inspect.currentframe()))
            channel.send(agent.attributed(channel, note))
        try:
            return send(self, *arguments, **options)
        finally:
            _local.connection = vars(self)[_CONNECTION]

    kind._new_conn, kind.request = connect, request
