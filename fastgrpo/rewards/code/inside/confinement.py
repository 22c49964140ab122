"""Takes from a process what the code under test must not have. None of it can be undone."""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import signal
import struct
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")

_libc = ctypes.CDLL(None)
_NOBODY = 65534
_SPARE_THREADS = 64
_SPAWNING = ("os.fork", "os.forkpty", "os.system", "os.posix_spawn", "os.exec", "subprocess.Popen")

# prctl(2)
_SET_PARENT_DEATH_SIGNAL = 1
_SET_DUMPABLE = 4
_SET_SECCOMP = 22
_SET_CHILD_SUBREAPER = 36
_SET_NO_NEW_PRIVILEGES = 38

# landlock(7)
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_READ_FILE = 0b101  # and execute it
_WRITE_FILE = 0b10
_READ_FOLDER = 0b1000
_HARMLESS_FILES = ("/dev/zero", "/dev/random", "/dev/urandom", "/etc/localtime", "/proc/cpuinfo")

# For each CPU, seccomp's name for it and the number of the system call `socket`.
_ARCHITECTURES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP = 425  # which can open sockets too


def guard_the_runner() -> None:
    """No child can read this process's memory or a sibling's, or get away by leaving its parent."""
    _prctl(_SET_DUMPABLE, 0)
    _prctl(_SET_CHILD_SUBREAPER, 1)


def confine(job: Mapping[str, Any], folder: Path) -> None:
    """`folder` has the streams, and the code starts in its subfolder `work`."""
    work = str(folder / "work")
    os.chdir(work)
    os.environ.clear()
    os.environ.update(
        HOME=work, TMPDIR=work, PATH=os.defpath, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
    )
    tempfile.tempdir = work
    _set_limits(job)
    _become_nobody(folder)
    if job["sandbox"] in ("bubblewrap", "landlock", "nobody"):
        _give_up_privileges()
        _forbid_sockets()
    if job["sandbox"] in ("bubblewrap", "landlock"):
        _landlock(folder)
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    _limit_children(job["children"])


def _prctl(option: int, *values: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (*values, 0, 0, 0, 0)[:4]))


def _set_limits(job: Mapping[str, Any]) -> None:
    # Linux counts all of a user's processes and threads, so its limit on them only stops a flood.
    # `_limit_children` is exact.
    running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    for kind, value in (
        (resource.RLIMIT_AS, job["memory_mb"] * 2**20),
        (resource.RLIMIT_FSIZE, job["output_kb"] * 1024),
        (resource.RLIMIT_CPU, job["seconds"] * (job["children"] + 1) + 2),
        (resource.RLIMIT_NPROC, running + job["children"] + _SPARE_THREADS),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # The sandbox has set a lower limit.
            resource.setrlimit(kind, (int(value), int(value)))


def _limit_children(most: int) -> None:
    started = mmap.mmap(-1, 8)  # All descendants share this count.

    def count_children(event: str, _: object) -> None:
        if event in _SPAWNING:
            count = int.from_bytes(started[:], "big")
            if count >= most:
                raise PermissionError(
                    f"The code may start {most} other processes. max_children allows more."
                )
            started[:] = (count + 1).to_bytes(8, "big")

    sys.addaudithook(count_children)


def _become_nobody(folder: Path) -> None:
    """Notebooks run as root. It stays root if the user `nobody` could not import modules."""
    paths = [path for path in (*map(Path, sys.path), folder) if path.exists()]
    with suppress(OSError):  # This is not root, or the sandbox has only one user.
        for path in (folder, *folder.iterdir()):
            os.chown(path, _NOBODY, _NOBODY)
        os.seteuid(_NOBODY)
        can_import = all(os.access(path, os.R_OK, effective_ids=True) for path in paths)
        os.seteuid(0)
        if can_import:
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
        else:
            for path in (folder, *folder.iterdir()):
                os.chown(path, 0, 0)


def _give_up_privileges() -> None:
    """Root loses its capabilities, and no program can give any back."""
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)
    this_process = struct.pack("Ii", 0x20080522, 0)  # with the version of capset(2)
    _libc.capset(ctypes.create_string_buffer(this_process), bytes(24))


def _forbid_sockets() -> None:
    """That closes the network, and local services such as Docker's."""
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        return
    architecture, socket = _ARCHITECTURES[machine]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    # Each has an operation, the instructions to skip if it is true or false, and a value.
    instructions = [
        (load, 0, 0, 4),  # the architecture
        (if_equal, 0, 5, architecture),
        (load, 0, 0, 0),  # the system call
        (if_at_least, 3, 0, 0x40000000),  # one of x32's
        (if_equal, 2, 0, socket),
        (if_equal, 1, 0, _IO_URING_SETUP),
        (give, 0, 0, 0x7FFF0000),  # allowed
        (give, 0, 0, 0x00050001),  # EPERM
    ]
    packed = b"".join(struct.pack("HBBI", *each) for each in instructions)
    code = ctypes.create_string_buffer(packed)
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    _prctl(_SET_SECCOMP, 2, ctypes.addressof(program))  # 2 is for a filter.


def _landlock(folder: Path) -> None:
    """Leaves only `folder` to write, and Python and the system's programs to read.

    It does what this kernel can. Whether that is enough is for the probe to say.
    """
    version = _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return
    everything = 2 ** (12 + min(version, 3)) - 1  # Versions 2 and 3 each added a right.
    scopes = 0b11 if version >= 6 else 0  # no signals to other processes
    handled = struct.pack("QQQ", everything, 0, scopes)
    ruleset = _libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)

    rights = {folder: everything, Path(os.devnull): _READ_FILE | _WRITE_FILE}
    for path in map(Path, (*SYSTEM_PATHS, *_HARMLESS_FILES, sys.base_prefix, sys.prefix)):
        is_folder = os.path.isdir(path)  # noqa: PTH112  (It never raises.)
        rights[path] = _READ_FILE | _READ_FOLDER if is_folder else _READ_FILE
    for path, allowed in rights.items():
        with suppress(OSError):
            opened = os.open(path, os.O_PATH)
            _libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, opened), 0)
            os.close(opened)
    _libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
