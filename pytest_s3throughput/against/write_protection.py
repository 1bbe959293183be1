"""Runs a command so that neither it nor its children can change certain files. Linux only.

The kernel does the protecting, so it holds for native code and for any path that leads to those
files. This file is also the program that sets it up, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

# From linux/sched.h, mount.h, prctl.h, capability.h and landlock.h.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_RDONLY = 0x1
_MS_NOSUID_NODEV_NOEXEC = 0xE
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_SYS_ADMIN = 21
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_RULE_PATH_BENEATH = 1
_LANDLOCK_CHANGE_FILE = 0x4002
"""The rights to write to a file and to truncate it. Linux knows the second from 6.2."""
_LANDLOCK_CHANGE_ANYTHING = 0x7FF2
"""Those, and the rights to make, remove and move every kind of file."""

SHARED_MEMORY = Path("/dev/shm")
"""A loader must be able to write there, so it is protected only where it takes an overlay."""


class NoProtectionError(Exception):
    """This system offers no way to protect files. The message says what was tried."""


def launcher(protected: Sequence[Path], writable: Sequence[Path], scratch: Path) -> list[str]:
    """Return the words to put before a command, so that it cannot change the `protected` paths.

    Args:
        protected: real paths of files and folders.
        writable: folders within those that the command must share with other processes.
        scratch: a folder for what the command writes, which must outlive it.
    """
    if sys.platform != "linux":
        raise NoProtectionError("that takes Linux")
    plan = scratch / "protection.json"
    plan.write_text(json.dumps([protected, [*writable, scratch], scratch], default=str))
    causes = []
    # Each is tried in a process of its own, since one that fails halfway cannot be undone.
    for method in _METHODS:
        words = [sys.executable, "-I", "-S", "-B", __file__, method, str(plan)]
        trial = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if trial.returncode == 0:
            return words
        causes.append(trial.stderr.strip())
    raise NoProtectionError("; ".join(causes))


def _call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise its error."""
    converted = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument and os.fsencode(argument)
        for argument in arguments
    ]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _with_mounts(protected: list[Path], writable: list[Path], scratch: Path) -> None:
    """Give this process its own copy-on-write view of each path, in a mount namespace."""
    has_own_users = _enter_mount_namespace()
    # Our mounts must not spread to the host. The host's new ones may still arrive.
    _call("mount", None, "/", None, _MS_REC | _MS_SLAVE, None)
    # A mount hides the mounts below it, so each of those needs protecting in its turn.
    nested = [path for path in _mount_points() if _is_within(path, protected)]
    nested = list(filter(os.path.exists, nested))  # We may have no right to enter it.
    covered = sorted({*protected, *nested})
    on_disk = _handle(Path(tempfile.mkdtemp(prefix="writes-", dir=scratch)))
    in_memory = tempfile.mkdtemp(prefix="writes-", dir=scratch)
    _call("mount", "tmpfs", in_memory, "tmpfs", 0, None)
    places_for_writes = [on_disk, _handle(Path(in_memory))]
    shared = {path: _handle(path) for path in writable if _is_within(path, protected)}
    originals = {path: _handle(path) for path in covered if path.is_dir() or path in nested}
    for number, path in enumerate(covered):
        original = originals.get(path, str(path))
        # The disk will not do if it is an overlay itself, or if `path` holds the scratch folder.
        layers = [f"{place}/{number}" for place in places_for_writes]
        if path in scratch.parents or path == SHARED_MEMORY:
            del layers[0]
        is_covered = any(_overlay(original, path, layer, has_own_users) for layer in layers)
        if not is_covered and path != SHARED_MEMORY:
            _bind_read_only(original, path)
    for path, original in shared.items():
        _call("mount", original, str(path), None, _MS_BIND | _MS_REC, None)
    os.chdir(os.getcwd())  # It may have been covered.


def _enter_mount_namespace() -> bool:
    """Return whether that took a user namespace too, as it does for anyone but root."""
    try:
        _call("unshare", _CLONE_NEWNS)
        return False
    except PermissionError:
        pass
    user = os.geteuid()
    group = os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # Mountpoint mounts through a setuid program, which gains no rights in a user namespace. So
    # the command keeps the right to mount there.
    header = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    everything = 0xFFFFFFFF
    sets = struct.pack("6I", everything, everything, 1 << _CAP_SYS_ADMIN, 0, 0, 0)
    _call("capset", header, sets)
    _call("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_SYS_ADMIN, 0, 0)
    return True


def _handle(path: Path) -> str:
    """Return a name for `path` that no later mount hides, and that needs no escaping."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _overlay(original: str, path: Path, layer: str, has_own_users: bool) -> bool:
    """Return whether it worked. A single file takes no overlay, and nor does every file system."""
    os.makedirs(f"{layer}/upper")
    os.makedirs(f"{layer}/work")
    options = f"lowerdir={original},upperdir={layer}/upper,workdir={layer}/work"
    if has_own_users:
        options += ",userxattr"
    try:
        _call("mount", "overlay", str(path), "overlay", 0, options)
    except OSError:
        return False
    return True


def _bind_read_only(original: str, path: Path) -> None:
    _call("mount", original, str(path), None, _MS_BIND | _MS_REC, None)
    kept = os.statvfs(path).f_flag & _MS_NOSUID_NODEV_NOEXEC  # A user may not clear these.
    _call("mount", None, str(path), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept, None)


def _mount_points() -> list[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = [line.split(b" ")[4] for line in lines]
    plain = [re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), name) for name in escaped]
    return [Path(os.fsdecode(name)) for name in plain]


def _is_within(path: Path, folders: list[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _with_landlock(protected: list[Path], writable: list[Path], scratch: Path) -> None:
    """Make the paths read-only. Containers and Ubuntu allow this where they allow no namespace."""
    rights = struct.pack("Q", _LANDLOCK_CHANGE_ANYTHING)
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, rights, len(rights), 0)
    protected = [path for path in protected if path != SHARED_MEMORY]
    # Landlock can only allow, so everything else is named.
    for path in [*_everything_but(protected), *writable]:
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            continue
        allowed = _LANDLOCK_CHANGE_ANYTHING if os.path.isdir(path) else _LANDLOCK_CHANGE_FILE
        rule = struct.pack("=Qi", allowed, descriptor)
        _call("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _everything_but(protected: list[Path]) -> list[Path]:
    """Return what lies beside the protected paths, and beside the folders above them."""
    closed = set(protected)
    above = {folder for path in protected for folder in path.parents}
    listable = [
        folder
        for folder in above
        if closed.isdisjoint([folder, *folder.parents]) and os.access(folder, os.R_OK)
    ]
    beside = {path for folder in listable for path in folder.iterdir()} - closed - above
    return [path for path in beside if not os.path.islink(path)]


_METHODS = {"mount namespace": _with_mounts, "Landlock": _with_landlock}


def _main(method: str, plan: str, *command: str) -> None:
    protected, writable, scratch = json.loads(Path(plan).read_text())
    existing = [Path(name) for name in protected if os.path.exists(name)]
    try:
        _METHODS[method](existing, [Path(name) for name in writable], Path(scratch))
    except OSError as error:
        sys.exit(f"{method}: {error.strerror}")
    if command:
        os.execvp(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
