"""One launch of a training command, in a workspace of its own, as the measuring process sees it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..against.base_imports import SITE
from ..against.checkout import Revision
from ..against.workspace import Workspace
from ..backends.base import SimulatedBackend
from ..hooks.children import SITE_VARIABLE
from ..hooks.guard import Guard
from ..meter.options import ReadingOptions
from ..meter.recording import Recording, Turn
from ..results.errors import AuditError, PipelineError, SettingError
from ..results.result import Difference
from ..results.units import format_seconds
from ..runtime import POLL_SECONDS
from ..runtime.progress import Progress
from ..settings import SessionSettings
from . import functions, isolation
from .records import Cause, Failure, Folder, Orders, Ready, State, Topic
from .source import Source

_SECONDS_TO_CLOSE = 2.0
"""In this time the script's workers release their semaphores, which a kill would leave behind."""
_LAST_LINES = 25
"""This much of a crashed script's output holds its error and the frames that matter."""
_LAUNCHERS_ERROR = re.compile(
    r"^Traceback (?:(?!^Traceback ).)*(ChildFailedError|CalledProcessError).*", re.S | re.M
)
_LAUNCHERS_LOG = re.compile(r"^[WE]\d{4} .*torch/distributed/.*\n", re.M)
_ABOUT_GPUS = re.compile(r"cuda|gpu|nccl|nvidia|nvml|device|triton|no_gpu|Parallel|Shard", re.I)
_ABOUT_WRITING = re.compile(r"PermissionError|Read-only file system|Permission denied")


@dataclass(frozen=True)
class Command:
    """What to launch, which is the same for every revision."""

    words: Sequence[str]
    root: Path
    """The top of the user's tree."""
    loader: str | None
    options: ReadingOptions
    source: Source | None
    settings: SessionSettings
    timeout: float
    """The longest wait for a batch."""
    is_in_test: bool = False

    def spell(self, option: str) -> str:
        """Return what the user writes before the value of an option, for the messages."""
        return f"{option}=" if self.is_in_test else f"--{option} "


class NotMeasured(PipelineError):
    """The script did not get as far as its loader, or its loader failed."""


class Launch:
    """Call `prepare`, `start`, `wait_until_ready` and `ask` in that order, and always `close`."""

    def __init__(self, command: Command, revision: Revision | None, progress: Progress) -> None:
        self._command = command
        self._revision = revision
        self._progress = progress
        self._stack = contextlib.ExitStack()
        self._is_ready = False
        self._backend: SimulatedBackend | None = None
        self._guard: Guard | None = None
        self.changed_packages: list[Difference] = []
        self.setup_seconds = 0.0
        self.setup_requests: int | None = None

    def prepare(self) -> None:
        """Make the workspace, and start the simulator if there is a source."""
        command = self._command
        stack = self._stack
        workspace = Workspace(command.root, self._revision, command.settings)
        self._workspace = stack.enter_context(contextlib.closing(workspace))
        workspace.install_packages(python_of(command.words))
        self.changed_packages = workspace.packages.changes
        self._variables = isolation.without_trackers(workspace.environment(os.environ))
        if source := command.source:
            self._backend, self._guard = stack.enter_context(source.served(workspace.folder))
            self._variables = source.pointed_at(self._backend, self._guard, self._variables)
        self._folder = Folder(workspace.folder / SITE)
        self._variables[SITE_VARIABLE] = str(self._folder.path)
        self._emptied = workspace.empty_lent_caches(but=command.words)
        self._give_orders()
        self._pipes = self._folder.connection(is_command=True)
        for pipe in self._pipes:
            stack.callback(pipe.close)
        stack.callback(workspace.stop)  # The script must end before its simulator does.

    def _give_orders(self) -> None:
        command = self._command
        workspace = self._workspace
        orders = Orders(
            root=workspace.checkout,
            server=self._backend.server if self._backend else None,
            loader=command.loader,
            options=command.options,
            timeout=command.timeout,
        )
        self._folder.give(orders, functions.find(command.loader, workspace.moved))

    def start(self) -> None:
        """Start the script without waiting, so that both sides set up at the same time."""
        workspace = self._workspace
        words = [workspace.moved(word) for word in self._command.words]
        if not shutil.which(self._command.words[0]):
            raise SettingError(f"{self._command.words[0]}: command not found, or not executable")
        if self._revision and (python := self._command.settings.base_python):
            programs = os.path.dirname(python)
            self._variables["PATH"] = os.pathsep.join([programs, self._variables.get("PATH", "")])
            name = os.path.basename(words[0])
            own = python if name.startswith("python") else shutil.which(name, path=programs)
            words[0] = own or words[0]
        self._process = workspace.start(
            words, Path.cwd().resolve(), self._variables, protects_everything=True
        )
        self._started_at = time.monotonic()

    def wait_until_ready(self, seconds: float) -> None:
        try:
            ready: Ready = self._receive(seconds, "waiting for the script's training loader")
        except TimeoutError:
            raise NotMeasured(self._too_slow(seconds)) from None
        self._is_ready = True
        if ready.foreign_script and self._revision:
            raise SettingError(
                f"the command runs {ready.foreign_script} and no code of {self._command.root}, "
                "so both sides would be the same. Run it from the script's own repository"
            )
        self.setup_seconds = ready.set_up_at - self._started_at
        if self._backend:
            self.setup_requests = self._backend.traffic().requests.total()

    def ask(self, turn: Turn, title: str) -> Recording:
        """Have the script take a turn. `title` is for the line of progress."""
        if self._backend:  # Both sides get the same slow replies in the same turn, so those cancel.
            slices_before = (turn.plan.round + 1) << 20 if turn.plan else 0
            self._backend.reseed(slices_before + turn.number)
        self._pipes.outgoing.send(turn)
        # The script notices a stall itself, unless its loader is in another thread than the main.
        patience = 2 * self._command.timeout + (self._command.options.most_seconds or 0)
        try:
            recording: Recording = self._receive(patience, title)
        except TimeoutError:
            raise NotMeasured(f"the loader gave no batch in {format_seconds(patience)}") from None
        return recording

    def _receive(self, seconds: float, title: str) -> Any:
        deadline = time.monotonic() + seconds
        while not self._pipes.incoming.poll(POLL_SECONDS):
            self._progress.update(f"{title}, {time.monotonic() - self._started_at:.0f} s")
            if self._has_ended() and not self._pipes.incoming.poll():
                raise NotMeasured(self._why_it_ended())
            if time.monotonic() > deadline:
                raise TimeoutError
        message = self._pipes.incoming.recv()
        if isinstance(message, Failure):
            self._is_ready = False
            kind = AuditError if message.cause is Cause.AUDIT else NotMeasured
            raise kind(self._workspace.as_in_tree(self._explain(message)))
        return message

    def _has_ended(self) -> bool:
        """Return whether the script has ended. Its launcher may have left it in the background."""
        code = self._process.poll()
        return code is not None and bool(code or not self._workspace.orphans())

    # What went wrong.

    def _explain(self, failure: Failure) -> str:
        match failure.cause:
            case Cause.AUDIT:
                return failure.text
            case Cause.LOADER:
                error = _last_lines(failure.text)
                return f"the loader failed:\n{error}\n{self._about_stand_ins(error)}"
            case Cause.UNCLEAR:
                return f"it is unclear which loader trains.\n{self._choices(failure.loaders)}"
            case Cause.TRAINS:
                place = f" at {failure.text}" if failure.text else ""
                return (
                    f"the script was stopped before its first training step{place}, since "
                    f"{self._what_is_missing()}.\n{self._choices(failure.loaders)}"
                )

    def _why_it_ended(self) -> str:
        code = self._process.returncode
        output = _last_lines(self._workspace.output())
        if code:
            how = f"with status {code}" if code > 0 else f"on signal {-code}"
            when = "while its loader was read" if self._is_ready else "before it reached its loader"
            return f"the script ended {how} {when}:\n{output}\n{self._about_stand_ins(output)}"
        return (
            f"the script ended, and {self._what_is_missing()}.\n"
            f"{self._choices(self._folder.loaders())}\nIts last output was:\n{output}"
        )

    def _too_slow(self, seconds: float) -> str:
        return (
            f"after {format_seconds(round(seconds))}, {self._what_is_missing()}. If the script "
            f"needs longer to set up, give it a larger budget.\n"
            f"{self._choices(self._folder.loaders())}\n"
            f"Its last output was:\n{_last_lines(self._workspace.output())}"
        )

    def _what_is_missing(self) -> str:
        if name := self._command.loader:
            return f"the loader {name} was not used for training"
        return "no training DataLoader was seen"

    def _choices(self, loaders: Mapping[str, str]) -> str:
        flag = self._command.spell("loader")
        if not loaders and self._command.loader:
            return "A Python that is started with -I, -E or -S is not seen."
        if not loaders:
            return (
                "If it has no DataLoader, name the function that returns its batches, as in "
                f"{flag}train.py:get_batch. A Python that is started with -I, -E or -S is not seen."
            )
        rows = [f"  {flag}{name}   ({about})" for name, about in loaders.items()]
        return "\n".join(["Name the one to measure:", *rows])

    def _stand_ins(self) -> str:
        """Return the names of the stand-ins for a GPU that the script has used."""
        return ", ".join(sorted(self._folder.notes(Topic.STAND_IN), key=str.lower))

    def _about_stand_ins(self, error: str) -> str:
        """Say whether anything that we changed for the script may have caused this error."""
        for_gpu = self._stand_ins()
        # The last lines of a traceback name the error, and the call that raised it.
        end = "\n".join(error.splitlines()[-6:])
        if for_gpu and _ABOUT_GPUS.search(end):
            return (
                "One of our stand-ins may be the cause: this machine has no GPU, so we stood in "
                f"for {for_gpu}. Set CUDA_VISIBLE_DEVICES=0,1 to stand in for two GPUs, "
                "or run the script on the CPU or on a real GPU."
            )
        if _ABOUT_WRITING.search(end):
            return (
                "Our protection of your files may be the cause: on this system the script can "
                "write only to new paths in its own folder, in its home and in $TMPDIR."
            )
        caches = [f"{self._workspace.folder}/home", *self._emptied]
        if any(cache in end for cache in caches):
            emptied = ", ".join(["~/.cache", *self._emptied])
            return f"Our cold caches may be the cause: the script starts with an empty {emptied}."
        if "EOFError" in end:
            return "We may be the cause: the script gets no input from the keyboard."
        if self._folder.pids(State.SHORT_LOOP):
            return (
                "One of our stand-ins may be the cause: a loop over another loader than the "
                "training one was ended after two batches."
            )
        if for_gpu:
            return f"Our stand-ins for {for_gpu} were in use, but the error does not point to them."
        return "The script had used none of our stand-ins, so they are unlikely to be the cause."

    def notes(self) -> list[str]:
        """Return what a reader of the figures must know about how the script was run."""
        notes = [*self._workspace.warnings]
        if for_gpu := self._stand_ins():
            notes.append(f"this machine has no GPU, so we stood in for {for_gpu}")
        if self._emptied:
            notes.append(f"each side starts with an empty {', '.join(self._emptied)}, as a cache")
        if self._guard:
            notes += self._guard.take_notes()
        source = self._command.source
        if source and self._backend and not self._backend.traffic().bytes_fetched:
            notes.append(f"the script read nothing of {source.folder.name} from S3")
        return notes

    def close(self) -> None:
        was_ready = self._is_ready
        self._is_ready = False
        with self._stack:
            if was_ready and not self._has_ended():
                self._pipes.outgoing.send(None)
                self._pipes.incoming.poll(_SECONDS_TO_CLOSE)


def python_of(words: Sequence[str]) -> str:
    """Return the command's interpreter. A launcher such as torchrun lies beside its own."""
    program = Path(shutil.which(words[0]) or "")
    if program.name.startswith("python"):
        return os.path.abspath(program)
    beside = program.with_name("python") if program.name else None
    return str(beside) if beside and beside.exists() else shutil.which("python") or sys.executable


def _last_lines(output: str) -> str:
    """Return the end of a script's output, without what its launcher added when it had failed."""
    own = _LAUNCHERS_LOG.sub("", _LAUNCHERS_ERROR.sub("", output))
    if "Error" not in own:
        own = output
    lines = [line for line in own.splitlines() if line.strip()]
    return "\n".join(f"  {line}" for line in lines[-_LAST_LINES:]) or "  (nothing)"
