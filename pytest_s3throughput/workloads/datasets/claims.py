"""How a run tells `clean` that it is using a build.

In a folder, the run holds a shared lock on the build's owner.json, and the kernel drops that lock
however the run ends. A bucket has no locks and is used from many machines, so there the run writes
a lease into the build. Each test renews the lease, and the run deletes it when it ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ...model.errors import DataError, StoreError
from ...model.versions import DATASET_LEASES
from ...storage.backends.stores import FolderStore, Store

OWNER_FILE = "owner.json"
LEASES = "in-use/"
_LEASE_SECONDS = 24 * 3600
"""A lease must outlast one test, since nothing renews it while the test is being measured."""


class InUse(Exception):
    """A build may not be deleted now. The message says why."""


class Claims:
    """The builds that one run is using."""

    def __init__(self) -> None:
        self._lease_name = f"{LEASES}{uuid.uuid4().hex[:16]}.json"
        self._locks: dict[Path, int] = {}
        self._leased: dict[str, Store] = {}

    def take(self, build: Store) -> None:
        """Claim a build, or renew the claim. `clean` may have begun first, so check it afterwards.

        A run that cannot lock or write goes on without a claim, since it needs only to read.
        """
        with contextlib.suppress(OSError, StoreError):
            if isinstance(build, FolderStore):
                self._lock(build.root / OWNER_FILE)
            else:
                lease = {"version": DATASET_LEASES.version, "expires": time.time() + _LEASE_SECONDS}
                build.write(self._lease_name, json.dumps(lease).encode())
                self._leased[build.uri] = build

    def _lock(self, path: Path) -> None:
        if path not in self._locks:
            self._locks[path] = os.open(path, os.O_RDONLY)
            fcntl.flock(self._locks[path], fcntl.LOCK_SH)

    def close(self) -> None:
        while self._locks:
            _, descriptor = self._locks.popitem()
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Forked workers share the descriptor.
            os.close(descriptor)
        while self._leased:
            _, build = self._leased.popitem()
            with contextlib.suppress(StoreError):  # The lease then expires by itself.
                build.delete([self._lease_name])


@contextlib.contextmanager
def unclaimed(build: Store) -> Iterator[None]:
    """Raise `InUse` if a run has claimed the build. In a folder, new claims wait until the exit."""
    if not isinstance(build, FolderStore):
        refuse_if_leased(build)
        yield
        return
    path = build.root / OWNER_FILE
    with contextlib.ExitStack() as stack:
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            file = stack.enter_context(open(path, "r+b" if os.access(path, os.W_OK) else "rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass  # Another `clean` has just deleted the build.
        except BlockingIOError:
            raise InUse("is in use by a live run") from None
        except OSError as error:
            raise InUse(
                f"may be in use, since it cannot be locked ({error.strerror}); "
                "remove it yourself when no run is live"
            ) from None
        yield


def refuse_if_leased(build: Store) -> None:
    for item in build.list(LEASES):
        try:
            lease = DATASET_LEASES.read(json.loads(build.read(item.name) or b""), item.name)
            seconds_left = float(lease["expires"]) - time.time()
        except DataError as error:
            raise InUse(f"may be in use: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # Its run has just ended, or the object is not a lease.
        if seconds_left > 0:
            raise InUse(
                f"is in use by a run; if that run was killed, wait {seconds_left / 3600:.1f} hours "
                f"or delete {build.uri}{item.name}"
            )
