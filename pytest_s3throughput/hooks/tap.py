"""Notes what botocore and aiobotocore send to S3, in any process, while an epoch is open.

The requests come from the hook in `boto`. What botocore has no event for takes a patch here, and
each patch passes any arguments on as they are. Between epochs, the tap notes only which objects
came, and only in a test on a real store.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ..results.traffic import (
    ABSENT,
    ANY_SIZE,
    MOST_FAILURES,
    NOT_MODIFIED,
    Failure,
    Traffic,
    first_byte,
)
from ..runtime.roles import Role
from . import agent, boto
from .channel import Channel, Slot
from .imports import before_calls, when_imported

FRAME_ROLE = Role.PASSES_THROUGH

MAX_LOGGED = 10_000
"""The most requests of an epoch that are logged. Findings need no more, and the rest is counted."""
OPERATIONS = (Slot.GET, Slot.HEAD, Slot.LIST, Slot.PUT, Slot.POST, Slot.DELETE)
WRITES = ("PUT", "POST", "DELETE")
_SLOT_OF = {slot.name: slot for slot in OPERATIONS}
_READS = ("GetObject", "HeadObject")

# The attributes that we set on other libraries' objects.
_CONNECTION = "_s3throughput_connection"
_COUNTED = "_s3throughput_counted"
_BEGAN = "_s3throughput_began"
_RECEIPT = "_s3throughput_receipt"

_thread = threading.local()
_connection_numbers = itertools.count()
_failed_keys: set[str] = set()
"""The keys of failed reads. The audit always hears if one of them is read after all."""
batch_in_work: int | None = None
"""The number of the batch that a DataLoader is fetching in this process."""


class Sent(NamedTuple):
    """One request. Its `end` is when the reply's headers had come."""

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


class Found(NamedTuple):
    """A HEAD has succeeded for an object of which a read had failed."""

    key: str
    at: float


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
    boto.after_each_attempt(_note_attempt)
    when_imported("botocore.client", lambda module: _count_clients(module.BaseClient))
    when_imported("botocore.awsrequest", lambda module: _follow_connections(module.AWSConnection))
    when_imported("botocore.response", lambda module: _refund_unread(module.StreamingBody))
    when_imported("botocore.client", lambda module: _watch_calls(module.BaseClient))
    when_imported("aiobotocore.client", lambda module: _watch_calls(module.AioBaseClient))
    when_imported("botocore.response", lambda module: _watch_body(module.StreamingBody))
    when_imported("aiobotocore.response", lambda module: _watch_body(module.StreamingBody))
    # `with reply["Body"] as stream` gives urllib3's own response.
    when_imported("urllib3.response", lambda module: _watch_body(module.HTTPResponse))
    when_imported("s3torchconnector._s3client", lambda module: _flag_reads(module.S3Client))
    when_imported("s3torchconnector.s3writer", lambda module: _time_writer(module.S3Writer))


def _note_attempt(attempt: boto.Attempt) -> None:
    if channel := agent.listening():
        _note_request(channel, attempt)
    elif channel := agent.auditing():  # A test's set-up is counted, and not logged.
        operation, size = _operation_and_size(attempt)
        channel.send(None, (_SLOT_OF.get(operation, Slot.POST), 1), (Slot.BYTES, size))
    if attempt.operation in _READS and attempt.response and (channel := agent.auditing()):
        _note_receipt(channel, attempt)


def seconds_in_requests() -> float:
    """Return for how long this thread has waited for botocore's replies, in all."""
    seconds: float = getattr(_thread, "in_requests", 0.0)
    return seconds


def totals() -> Traffic | None:
    """Return what botocore has sent so far, or None unless it is counted between epochs too."""
    channel = agent.auditing()
    if not channel or not channel.slots[Slot.LISTENERS]:
        return None
    requests = Counter({slot.name: channel.slots[slot] for slot in OPERATIONS})
    return Traffic(requests, channel.slots[Slot.BYTES])


def _operation_and_size(attempt: boto.Attempt) -> tuple[str, int]:
    operation = "LIST" if attempt.operation.startswith("List") else attempt.request.method
    if attempt.operation != "GetObject":
        return operation, 0
    return operation, attempt.parsed.get("ContentLength") or 0


def _note_request(channel: Channel, attempt: boto.Attempt) -> None:
    ended = time.monotonic()
    operation, size = _operation_and_size(attempt)
    if not attempt.is_async:
        _thread.in_requests = seconds_in_requests() + ended - attempt.began
    body = attempt.parsed.get("Body")
    if size and not attempt.is_async and hasattr(body, "__dict__"):
        vars(body)[_COUNTED] = channel.slots[Slot.EPOCH], size
    note = None
    if channel.slots[Slot.LOGGED] < MAX_LOGGED:
        note = agent.attributed(channel, _as_sent(attempt, operation, ended, size))
    channel.send(
        note,
        (_SLOT_OF.get(operation, Slot.POST), 1),
        (Slot.BYTES, size),
        (Slot.LOGGED, 1),
        (Slot.NANOSECONDS, int((ended - attempt.began) * 1e9)),
    )
    if operation in WRITES:
        headers = attempt.request.headers
        length = headers.get("X-Amz-Decoded-Content-Length") or headers.get("Content-Length") or 0
        channel.send(Upload(os.getpid(), attempt.began, ended, int(length)))


def _as_sent(attempt: boto.Attempt, operation: str, ended: float, size: int) -> Sent:
    parameters = attempt.context.get("input_params", {})
    key = parameters.get("Key", parameters.get("Prefix"))
    content_range = attempt.parsed.get("ContentRange")
    return Sent(
        pid=os.getpid(),
        operation=operation,
        key=str(key or unquote(urlsplit(attempt.request.url).path)),
        start=attempt.began,
        end=ended,
        connection=attempt.connection,
        offset=first_byte(content_range) if content_range else None,
        size=size,
        status=attempt.response.status_code if attempt.response else 0,
        is_async=attempt.is_async,
    )


def _note_receipt(channel: Channel, attempt: boto.Attempt) -> None:
    parsed = attempt.parsed
    status = attempt.response.status_code
    key = str(attempt.context.get("input_params", {}).get("Key"))
    if attempt.operation == "HeadObject":
        if status < 300 and key in _failed_keys:
            channel.send(Found(key, time.monotonic()))
        return
    if status == NOT_MODIFIED:  # The client has shown that it has the object.
        receipt = Receipt(key, 0, ANY_SIZE)
    elif status < 300:
        start = first_byte(parsed.get("ContentRange")) or 0
        receipt = Receipt(key, start, start + (parsed.get("ContentLength") or ANY_SIZE))
        with contextlib.suppress(AttributeError, KeyError):
            setattr(parsed["Body"], _RECEIPT, receipt)
            setattr(attempt.response.raw, _RECEIPT, receipt)
    else:
        return
    if channel.slots[Slot.RECEIPTS] > 0 or key in _failed_keys:
        channel.send(receipt, (Slot.RECEIPTS, -1))


def _note_failure(channel: Channel, failure: Failure) -> None:
    """Note a failed read. Only so many absent keys are noted, since side files may be optional."""
    has_room = len(_failed_keys) < MOST_FAILURES or failure.key in _failed_keys
    if has_room or failure.status not in ABSENT:
        _failed_keys.add(failure.key)
        failure = failure._replace(pid=os.getpid(), batch=batch_in_work)
        agent.send(channel, failure)


def _note_failed_call(error: Exception, *arguments: Any) -> None:
    """Note a read that has used up its retries, or has raised before it sent anything."""
    # The method is private, so its arguments are known by their types and not by their places.
    operation = next((value for value in arguments if isinstance(value, str)), None)
    parameters = next((value for value in arguments if isinstance(value, dict)), None)
    channel = agent.auditing()
    if not channel or operation not in _READS or parameters is None:
        return
    reply = getattr(error, "response", None)
    metadata = reply.get("ResponseMetadata", {}) if isinstance(reply, dict) else {}
    status = metadata.get("HTTPStatusCode", 0)
    if status == NOT_MODIFIED:
        return
    is_get = operation == "GetObject"
    has_position = is_get and "PartNumber" not in parameters
    failure = Failure(
        key=str(parameters.get("Key")),
        position=first_byte(parameters.get("Range")) if has_position else None,
        status=status,
        cause=f"HTTP {status}" if status else type(error).__name__,
        at=time.monotonic(),
        is_get=is_get,
        is_final=True,
    )
    _note_failure(channel, failure)


def _note_broken_body(error: Exception, body: Any, *_: Any) -> None:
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
    kind._make_api_call = _noting_errors(kind._make_api_call, _note_failed_call)


def _watch_body(kind: Any) -> None:
    kind.read = _noting_errors(kind.read, _note_broken_body)


def _noting_errors(method: Any, note: Callable[..., None]) -> Any:
    """Wrap `method`, so that `note` gets each of its errors, followed by its arguments."""

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Exception as error:
            note(error, *arguments, *options.values())
            raise

    @functools.wraps(method)
    async def call_async(*arguments: Any, **options: Any) -> Any:
        try:
            return await method(*arguments, **options)
        except Exception as error:
            note(error, *arguments, *options.values())
            raise

    return call_async if inspect.iscoroutinefunction(inspect.unwrap(method)) else call


def _flag_reads(kind: Any) -> None:
    def flag(*_: object) -> None:
        if channel := agent.auditing():
            channel.slots[Slot.CONNECTOR] = 1

    before_calls(kind, "get_object", flag)


def _time_writer(kind: Any) -> None:
    """Note the connector's uploads at its writer, since native code sends its requests."""
    original_close = kind.close

    def note_start(arguments: list[Any], _: object) -> None:
        vars(arguments[0]).setdefault(_BEGAN, time.monotonic())

    @functools.wraps(original_close)
    def close(self: Any, *arguments: Any, **options: Any) -> Any:
        began = vars(self).pop(_BEGAN, None)
        size = getattr(self, "_position", 0)
        try:
            return original_close(self, *arguments, **options)
        finally:
            if began and (channel := agent.listening()):
                channel.send(Upload(os.getpid(), began, time.monotonic(), size))

    before_calls(kind, "write", note_start)
    kind.close = close


def _refund_unread(kind: Any) -> None:
    """Take unread bytes off the count. A reader that seeks drops its reply part-way."""

    def refund(arguments: list[Any], _: object) -> None:
        body = arguments[0]
        epoch, size = vars(body).pop(_COUNTED, (0, 0))
        unread = size - getattr(body, "_amount_read", size)
        # A body that was never read may have been handed on as its raw stream.
        channel = agent.listening() if 0 < unread < size else None
        if channel and channel.slots[Slot.EPOCH] == epoch:
            channel.send(None, (Slot.BYTES, -unread))

    before_calls(kind, "close", refund)
    before_calls(kind, "__del__", refund)


def _count_clients(kind: Any) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def initialise(self: Any, *arguments: object, **options: object) -> None:
        original(self, *arguments, **options)
        channel = agent.listening()
        if channel and self.meta.service_model.service_name == "s3":
            made_in = os.getpid(), channel.slots[Slot.EPOCH]
            is_another = getattr(_thread, "made_in", None) == made_in
            if is_another and channel.slots[Slot.LOGGED] < MAX_LOGGED:
                note = AnotherClient(os.getpid(), agent.callers(inspect.currentframe()))
                channel.send(agent.attributed(channel, note), (Slot.LOGGED, 1))
            _thread.made_in = made_in

    kind.__init__ = initialise


def _follow_connections(kind: Any) -> None:
    """Mark each socket with its process and a number, and note one that crosses a fork."""
    original = kind.request
    first_pid = os.getpid()

    def connect(self: Any, *arguments: object, **options: object) -> Any:
        vars(self)[_CONNECTION] = os.getpid(), next(_connection_numbers)
        return super(kind, self)._new_conn(*arguments, **options)

    @functools.wraps(original)
    def request(self: Any, *arguments: object, **options: object) -> Any:
        channel = agent.listening()
        if not channel:
            return original(self, *arguments, **options)
        # A connection without a mark was opened before this patch, and so in its process.
        pid, number = vars(self).setdefault(_CONNECTION, (first_pid, next(_connection_numbers)))
        if self.sock is not None and pid != os.getpid():
            vars(self)[_CONNECTION] = os.getpid(), number  # One note for each socket is enough.
            note = InheritedConnection(os.getpid(), agent.callers(inspect.currentframe()))
            agent.send(channel, note)
        try:
            return original(self, *arguments, **options)
        finally:
            if attempt := boto.current_attempt():
                attempt.connection = vars(self)[_CONNECTION]

    kind._new_conn = connect
    kind.request = request
