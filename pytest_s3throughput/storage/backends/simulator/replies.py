"""What the simulator's API answers with, and what it asks of a bucket."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from xml.sax.saxutils import escape

_XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'


class Segment(NamedTuple):
    """A stretch of a file."""

    path: str
    start: int
    length: int


class Entry(NamedTuple):
    """An object, or a part of an upload."""

    size: int
    etag: str
    modified: float
    segments: Sequence[Segment]
    headers: Mapping[str, str] = {}
    parts: Sequence[int] = ()
    """Their sizes, if it was uploaded in parts."""


class Bucket(Protocol):
    def entry(self, key: str) -> Entry | None: ...

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]: ...


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    segments: Sequence[Segment] = ()
    """An object to send in place of `body`, from `start` for `length` bytes."""
    start: int = 0
    length: int = 0


class Refusal(Exception):
    """Takes the arguments of `error`."""

    def __init__(self, status: int, code: str, message: str, **details: object) -> None:
        self.reply = error(status, code, message, **details)


def sliced(segments: Sequence[Segment], start: int, length: int) -> Iterator[Segment]:
    for one in segments:
        if (size := min(one.length - start, length)) > 0:
            yield Segment(one.path, one.start + start, size)
            length -= size
        start = max(0, start - one.length)


def matches(condition: str, etag: str) -> bool:
    return any(tag.strip(' "') in ("*", etag.strip('"')) for tag in condition.split(","))


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(seconds))


def error(status: int, code: str, message: str, **details: object) -> Reply:
    fields = tags(Code=code, Message=message, **details)
    return _document(f"<Error>{fields}</Error>", status)


def tags(**fields: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def result(tag: str, content: str) -> Reply:
    return _document(f"<{tag} {_NAMESPACE}>{content}</{tag}>")


def _document(xml: str, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": "application/xml"}, (_XML + xml).encode(errors="replace"))
