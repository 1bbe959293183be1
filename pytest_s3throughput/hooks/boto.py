"""The one hook into botocore and aiobotocore, which the guard and the request tap share.

botocore announces each step of a request as an event. A handler would have to be registered on each
client, and clients that exist already cannot be found. So this wraps the emitter that all of them
use, and relies on nothing but the events' names and arguments.

Each Python of a simulated run loads this module, so it imports little.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import CoroutineType
from typing import Any

from ..runtime.roles import Role
from .imports import when_imported

FRAME_ROLE = Role.PASSES_THROUGH

_OWN_REQUEST = "s3throughput_own"
"""The key that marks a request of the plugin's own, in botocore's context of the request."""


class Attempt:
    """One HTTP request to S3. Each retry is an attempt of its own."""

    request: Any
    """botocore's prepared request, with the method, the URL and the headers."""
    began: float
    operation: str
    """The name of the API call, such as GetObject."""
    response: Any = None
    """The HTTP response, or None if none came."""
    parsed: dict[str, Any]
    """What the API call returns for that response."""
    is_async = False
    connection: object = None

    def __init__(self, context: dict[str, Any]) -> None:
        self.context = context


# These are global, as the patch is. A context variable serves both threads and asyncio's tasks.
_checks: list[Callable[[str, str], None]] = []
_listeners: list[Callable[[Attempt], None]] = []
_current: ContextVar[Attempt | None] = ContextVar("s3throughput_attempt", default=None)


def before_sending(check: Callable[[str, str], None]) -> None:
    """Call `check` with the method and the URL of each S3 request that is about to be sent.

    It stops the request by raising. It does not see those that a stub or a mock answers.
    """
    _install()
    if check not in _checks:
        _checks.append(check)


def after_each_attempt(listener: Callable[[Attempt], None]) -> None:
    """Call `listener` for each S3 request, once its reply's headers have come or it has failed."""
    _install()
    if listener not in _listeners:
        _listeners.append(listener)


def exempt(context: dict[str, Any], **_: object) -> None:
    """Hide a request from all checks and listeners. This is a handler for `before-call`."""
    context[_OWN_REQUEST] = True


def current_attempt() -> Attempt | None:
    """Return the S3 request that this thread or task is sending."""
    return _current.get()


@functools.cache
def _install() -> None:
    when_imported("botocore.hooks", _patch_emitter)


def _patch_emitter(module: Any) -> None:
    original = module.EventAliaser.emit

    @functools.wraps(original)
    def emit(self: object, event_name: str, *arguments: Any, **options: Any) -> Any:
        if event_name.startswith("needs-retry.s3."):
            # This goes before the handlers, one of which may send a request of its own.
            _end_attempt(event_name.rpartition(".")[2], options.get("response"))
        responses = original(self, event_name, *arguments, **options)
        if event_name.startswith("request-created.s3."):
            step = _begin_attempt
        elif event_name.startswith("before-send.s3."):
            step = _send_attempt
        else:
            return responses
        if isinstance(responses, CoroutineType):
            return _step_after(responses, step, options.get("request"))
        step(options.get("request"), responses, False)
        return responses

    module.EventAliaser.emit = emit


async def _step_after(handlers: Awaitable[Any], step: Callable[..., None], request: Any) -> Any:
    responses = await handlers
    step(request, responses, True)
    return responses


def _begin_attempt(request: Any, responses: Any, is_async: bool) -> None:
    """Keep the request's context, which the event that comes next does not carry."""
    _current.set(Attempt(getattr(request, "context", {})))


def _send_attempt(request: Any, responses: Any, is_async: bool) -> None:
    attempt = _current.get() or Attempt({})
    if attempt.context.get(_OWN_REQUEST):
        _current.set(None)
        return
    attempt.request = request
    attempt.is_async = is_async
    attempt.began = time.monotonic()
    _current.set(attempt)
    is_mocked = any(response is not None for _, response in responses)
    if not is_mocked:
        for check in _checks:
            check(request.method, request.url)


def _end_attempt(operation: str, outcome: Any) -> None:
    attempt = _current.get()
    _current.set(None)
    # An attempt has no request if one of the user's handlers raised before it was sent.
    if attempt and hasattr(attempt, "request"):
        attempt.operation = operation
        attempt.response, attempt.parsed = outcome or (None, {})
        for listener in _listeners:
            listener(attempt)
