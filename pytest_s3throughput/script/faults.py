"""Keeps an error of ours from reaching a script, and leaves it for the report instead."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_path = os.devnull  # This is global, as the patches that may fail are.


def leave_faults_in(folder: str) -> None:
    global _path
    _path = os.path.join(folder, "faults")


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note_fault(error)


def note_fault(error: Exception) -> None:
    from ..results.redaction import redact  # Only this process knows the secrets of its .env file.

    with contextlib.suppress(OSError), open(_path, "a") as file:
        text = " ".join(redact(f"{type(error).__name__}: {error}").split())
        file.write(f"measuring failed, and the script went on without it: {text}\n")
