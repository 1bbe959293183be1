"""Notes what botocore and aiobotocore send to S3, in any process, while an epoch is open.

botocore has no hook for clients that exist already, hence the patches. They pass everything on
as it is. Between epochs they note only which objects came, and only in a test on a real store.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

from ..results.traffic import ABSENT, ANY_SIZE, MOST_FAILURES, NOT_MODIFIED, Failure, first_byte
from ..runtime.roles import Role
from . import agent
from .channel import Channel, Slot
from .imports import when_imported

FRAME_ROLE = Role.PASSES_THROUGH

MAX_LOGGED = 10_000
OPERATIONS = (Slot.GET, Slot.HEAD, Slot.LIST, Slot.PUT, Slot.POST, Slot.DELETE)
WRITES = ("PUT", "POST", "DELETE")
OWN_REQUEST = "s3throughput_own"
"""In the context of a request of the plugin's own."""
_CONNECTION, _COUNTED = "_s3throughput_connection", "_s3throughput_counted"
_BEGAN = "_s3throughput_began"
_RECEIPT = "_s3throughput_receipt"
_READS = ("GetObject", "HeadObject")
_local = threading.local()
_numbers = itertools.count()
_failed_keys: set[str] = set()
"""The audit always hears when one of these comes after all."""
batch_in_work: int | None = None
"""The number of the batch that a DataLoader is fetching in this process."""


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


class Receipt(NamedTuple):
    """A range of an object has begun to come, or else its body has broken off."""

    key: str
    start: int
    stop: int
    has_come: bool = True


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
    when_imported("botocore.client", lambda module: _watch_calls(module.BaseClient))
    when_imported("aiobotocore.client", lambda module: _watch_calls(module.AioBaseClient))
    when_imported("botocore.response", lambda module: _watch_body(module.StreamingBody))
    when_imported("aiobotocore.response", lambda module: _watch_body(module.StreamingBody))
    # `with reply["Body"] as stream` gives urllib3's own response.
    when_imported("urllib3.response", lambda module: _watch_body(module.HTTPResponse))
    when_imported("s3torchconnector._s3client", lambda module: _flag_reads(module.S3Client))
    when_imported("s3torchconnector.s3writer", lambda module: _time_writer(module.S3Writer))


def _channel_for(operation: Any, context: Any) -> Channel | None:
    is_s3 = operation.service_model.service_name == "s3" and not context.get(OWN_REQUEST)
    return agent.listening() if is_s3 else None


def _time(kind: Any) -> None:
    attempt = kind._do_get_response

    @functools.wraps(attempt)
    def timed(self: object, request: Any, operation_model: Any, context: Any) -> Any:
        channel = _channel_for(operation_model, context)
        _local.connection, began = None, time.monotonic()
        outcome = attempt(self, request, operation_model, context)
        if channel:
            _note(channel, request, operation_model, context, outcome, began, False)
        _note_receipt(operation_model, context, outcome)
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
        _note_receipt(operation_model, context, outcome)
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
        span = parsed.get("ContentRange")
        connection = None if is_async else _local.connection
        reply = first_byte(span) if span else None, size, response.status_code if response else 0
        sent = Sent(os.getpid(), operation, str(key), began, ended, connection, *reply, is_async)
        note = agent.attributed(channel, sent)
    slot = Slot.__members__.get(operation, Slot.POST)
    time_taken = Slot.NANOSECONDS, int((ended - began) * 1e9)
    channel.send(note, (slot, 1), (Slot.BYTES, size), (Slot.LOGGED, 1), time_taken)
    if operation in WRITES:
        headers = request.headers
        size = headers.get("X-Amz-Decoded-Content-Length") or headers.get("Content-Length") or 0
        channel.send(Upload(os.getpid(), began, ended, int(size)))


def _note_receipt(model: Any, context: Any, outcome: Any) -> None:
    channel = agent.auditing()
    if not channel or model.name != "GetObject" or not outcome[0] or context.get(OWN_REQUEST):
        return
    response, parsed = outcome[0]
    key = str(context.get("input_params", {}).get("Key"))
    if response.status_code == NOT_MODIFIED:  # The client has shown that it has the object.
        receipt = Receipt(key, 0, ANY_SIZE)
    elif response.status_code < 300:
        start = first_byte(parsed.get("ContentRange")) or 0
        receipt = Receipt(key, start, start + (parsed.get("ContentLength") or ANY_SIZE))
        with contextlib.suppress(AttributeError, KeyError):
            setattr(parsed["Body"], _RECEIPT, receipt)
            setattr(response.raw, _RECEIPT, receipt)
    else:
        return
    if channel.slots[Slot.RECEIPTS] > 0 or key in _failed_keys:
        channel.send(receipt, (Slot.RECEIPTS, -1))


def _note_failure(channel: Channel, failure: Failure) -> None:
    has_room = len(_failed_keys) < MOST_FAILURES or failure.key in _failed_keys
    if has_room or failure.status not in ABSENT:
        _failed_keys.add(failure.key)
        failure = failure._replace(pid=os.getpid(), batch=batch_in_work)
        channel.send(agent.attributed(channel, failure))


def _note_failed_call(
    error: Exception, operation_name: object = None, api_params: Any = None, *_: Any, **__: Any
) -> None:
    """The call has used up its retries, or has raised before it sent anything."""
    channel = agent.auditing()
    if not channel or operation_name not in _READS or not isinstance(api_params, dict):
        return
    reply = getattr(error, "response", None)
    about = reply.get("ResponseMetadata", {}) if isinstance(reply, dict) else {}
    status = about.get("HTTPStatusCode", 0)
    if status == NOT_MODIFIED:
        return
    is_get = operation_name == "GetObject"
    has_position = is_get and "PartNumber" not in api_params
    failure = Failure(
        key=str(api_params.get("Key")),
        position=first_byte(api_params.get("Range")) if has_position else None,
        status=status,
        cause=f"HTTP {status}" if status else type(error).__name__,
        at=time.monotonic(),
        is_get=is_get,
        is_final=True,
    )
    _note_failure(channel, failure)


def _note_broken_body(error: Exception, body: Any, *_: Any, **__: Any) -> None:
    receipt = getattr(body, _RECEIPT, None)
    if not receipt or not (channel := agent.auditing()):
        return
    position = receipt.start
    with contextlib.suppress(Exception):  # A stream that has failed may refuse to tell.
        position += body.tell()
    if position < receipt.stop:
        channel.send(receipt._replace(start=position, has_come=False))
        cause = f"its body broke off with {type(error).__name__}"
        _note_failure(channel, Failure(receipt.key, position, 0, cause, time.monotonic()))


def _watch_calls(kind: Any) -> None:
    def note(error: Exception, _client: object, *arguments: Any, **options: Any) -> None:
        _note_failed_call(error, *arguments, **options)

    kind._make_api_call = _noting_errors(kind._make_api_call, note)


def _watch_body(kind: Any) -> None:
    kind.read = _noting_errors(kind.read, _note_broken_body)


def _noting_errors(method: Any, note: Callable[..., None]) -> Any:
    """Wrap `method`, so that `note` gets each of its errors, followed by its arguments."""

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Exception as error:
            note(error, *arguments, **options)
            raise

    @functools.wraps(method)
    async def call_async(*arguments: Any, **options: Any) -> Any:
        try:
            return await method(*arguments, **options)
        except Exception as error:
            note(error, *arguments, **options)
            raise

    return call_async if inspect.iscoroutinefunction(inspect.unwrap(method)) else call


def _flag_reads(kind: Any) -> None:
    get_object = kind.get_object

    @functools.wraps(get_object)
    def flagged(*arguments: Any, **options: Any) -> Any:
        if channel := agent.auditing():
            channel.slots[Slot.CONNECTOR] = 1
        return get_object(*arguments, **options)

    kind.get_object = flagged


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
