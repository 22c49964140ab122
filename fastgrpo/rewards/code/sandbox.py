"""Starts `runner.py` in another Python, which may be inside a sandbox."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# A sandbox's own command may need the user's settings, such as DOCKER_HOST. It gets no others.
_PASSED_VARIABLES = re.compile("PATH|HOME|DOCKER_.*|XDG_.*")
_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")


def python_command(sandbox: object) -> list[str]:
    """The command that starts a Python, for the `sandbox` option of `unit_tests`."""
    if sys.platform != "linux":
        raise OSError("unit_tests needs Linux, for its limits. On Windows, use WSL")
    if not isinstance(sandbox, str | None):
        raise TypeError(
            f'sandbox is a {type(sandbox).__name__}. Give "bubblewrap", or a command as one string'
        )
    if not sandbox:
        return [sys.executable]
    if sandbox == "bubblewrap":
        return _bubblewrap()
    return shlex.split(sandbox)


def _bubblewrap() -> list[str]:
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    command += ["--tmpfs", "/tmp", "--setenv", "TMPDIR", "/tmp"]
    command += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/tmp"]
    for path in (*_SYSTEM_PATHS, sys.base_prefix, sys.prefix):
        command += ["--ro-bind-try", path, path]
    return [*command, sys.executable]


def run_job(job: str, command: list[str], timeout: float) -> tuple[str, str]:
    """Gives `job` to a new runner, and returns its output and its errors."""
    variables = {
        name: value for name, value in os.environ.items() if _PASSED_VARIABLES.fullmatch(name)
    }
    source = Path(__file__).with_name("runner.py").read_text()
    with (
        tempfile.TemporaryDirectory(prefix="fastgrpo-tests-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [*command, "-I", "-X", "utf8", "-c", source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=variables | {"TMPDIR": folder},
            start_new_session=True,
            text=True,
            errors="replace",
        ) as process,
    ):
        Path(folder).chmod(0o711)  # The tests may run as another user.
        try:
            return process.communicate(job, timeout)
        except subprocess.TimeoutExpired as error:
            output = (error.output or b"").decode(errors="replace")
            return output, f"It gave no result in {timeout:g} seconds."
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
