"""Keeps two runs out of one folder.

The lock is a file that its run keeps touching. So it needs no locking from the file system, which a
mounted drive may lack, and it expires if the run is killed.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

logger = logging.getLogger(__name__)

_FILE = "_fastgrpo.lock"
LEASE_SECONDS = 30.0


@dataclass(frozen=True)
class RunLock:
    _folder: Path
    _lease: filelock.SoftFileLease
    _token: str | None

    def check(self) -> None:
        """A process that was suspended for longer than the lease may have lost the folder."""
        owner = self._lease.owner
        if owner and owner.token != self._token:
            raise FileExistsError(
                f"Another run took over {self._folder} while this one was paused, so this one "
                "writes no more there. Give each run an output_dir of its own."
            )


@contextmanager
def locked(folder: Path) -> Iterator[RunLock]:
    folder.mkdir(parents=True, exist_ok=True)
    lease = filelock.SoftFileLease(folder.resolve() / _FILE, lease_duration=LEASE_SECONDS)
    try:
        lease.acquire(timeout=LEASE_SECONDS / 30)
    except filelock.Timeout:
        _wait_for_expiry(lease, folder)
    try:
        yield RunLock(folder, lease, lease.token)
    finally:
        lease.release()


def _wait_for_expiry(lease: filelock.SoftFileLease, folder: Path) -> None:
    logger.warning(
        "fastgrpo: %s is locked. Waiting %.0f s to see if its run is alive.", folder, LEASE_SECONDS
    )
    try:
        lease.acquire(timeout=1.2 * LEASE_SECONDS)
    except filelock.Timeout:
        owner = lease.owner
        who = f" (process {owner.pid} on {owner.hostname})" if owner else ""
        raise FileExistsError(
            f"Another run{who} is writing to {folder}. Stop that run, or choose another output_dir."
        ) from None
