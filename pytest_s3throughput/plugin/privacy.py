"""What may be stored of a test's ID and parameters, which can hold secrets."""

from __future__ import annotations

import re
from collections.abc import Mapping

import pytest

from ..results.redaction import SECRET_NAME, redact

_RANDOM_TEXT = re.compile(r"[A-Za-z0-9+/]{24,}")
_DEEPEST = 4


def _is_secret(name: str, text: str) -> bool:
    return (
        bool(SECRET_NAME.search(name))
        or redact(text) != text
        or any(
            re.search(r"[a-z]", run) and re.search(r"\d", run) and sum(map(str.isupper, run)) > 4
            for run in _RANDOM_TEXT.findall(text)
        )
    )


def public_id(item: pytest.Item) -> str:
    """The node ID, with each secret parameter named as pytest names an object: `password0`.

    Other parameters stay, since baselines match on them.
    """
    callspec = getattr(item, "callspec", None)
    if callspec is None or not item.nodeid.endswith(suffix := f"[{callspec.id}]"):
        return item.nodeid
    shown = callspec.id
    for name, value in sorted(callspec.params.items(), key=lambda pair: -len(_as_id(pair[1]))):
        if (text := _as_id(value)) and _is_secret(name, text):
            whole = rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z])"
            shown = re.sub(whole, f"{name}{callspec.indices[name]}", shown)
    if redact(shown) != shown:  # Two IDs may differ only in what is hidden.
        shown = "-".join([*map(str, callspec.indices.values()), redact(shown)])
    return f"{item.nodeid.removesuffix(suffix)}[{shown}]"


def _as_id(value: object) -> str:
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return text.encode("unicode_escape").decode() if isinstance(text, str) else ""


def allowed(values: Mapping[str, object], test: str, depth: int = 0) -> dict[str, object]:
    """Numbers, and text that the public ID `test` shows anyway. Of the rest, only the type."""
    shown = f"-{test.partition('[')[2].removesuffix(']')}-"

    def kept(name: str, value: object) -> object:
        if not SECRET_NAME.search(name):
            if value is None or isinstance(value, int | float):
                return value
            if isinstance(value, str) and f"-{_as_id(value)}-" in shown:
                return value
            if isinstance(value, Mapping) and depth < _DEEPEST:
                return allowed(value, test, depth + 1)
            if isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value):
                return list(value)
        return f"<{type(value).__name__} withheld>"

    return {redact(str(name)): kept(str(name), value) for name, value in values.items()}
