"""How the candidate's pytest was started, so that the base's can start alike."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_AS_A_SCRIPT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module('pytest', run_name='__main__', alter_sys=True)"
)


def _is_script() -> bool:
    return Path(sys.argv[0]).name in ("pytest", "py.test")


def _first_environment() -> dict[str, str]:
    """From before any conftest.py was imported: what the candidate's code sets is not the base's.

    A program that calls `pytest.main()` may have set variables for it, and the base needs those.
    """
    if _is_script() or Path(sys.argv[0]).parts[-2:] == ("pytest", "__main__.py"):
        with contextlib.suppress(psutil.Error, OSError):
            if "PATH" in (first := psutil.Process().environ()):  # a process title overwrites it
                return first
    return dict(os.environ)


def _launcher() -> list[str]:
    """The interpreter's arguments. Unlike `pytest`, `python -m` imports from the current folder."""
    options = sys._xoptions.items()  # noqa: SLF001
    flags = [f"-X{name}" + f"={value}" * (value is not True) for name, value in options]
    flags += ["-O"] * sys.flags.optimize
    is_safe = _is_script() or getattr(sys.flags, "safe_path", False)
    return [*flags, *(["-c", _AS_A_SCRIPT] if is_safe else ["-m", "pytest"])]


@dataclass(frozen=True)
class Invocation:
    arguments: Sequence[str]
    tests: Sequence[str]
    """The arguments that name folders, files and tests."""
    folder: Path
    root: Path
    has_cache: bool
    environment: Mapping[str, str] = field(default_factory=_first_environment)
    launcher: Sequence[str] = field(default_factory=_launcher)

    def anchored_arguments(self, tree: Path) -> list[str]:
        """A relative path into or out of the working tree would lead elsewhere for the base."""

        def anchored(argument: str) -> str:
            name, separator, test = argument.partition("::")
            path = Path(os.path.abspath(self.folder / name))
            is_inside = self.folder.resolve().is_relative_to(tree) and ".." not in Path(name).parts
            is_path = argument in self.tests or (os.sep in name and not name.startswith("-"))
            if is_path and not is_inside and os.path.exists(path):
                return f"{path}{separator}{test}"
            return argument

        return [*map(anchored, self.arguments)]
