"""`agent_command`, for an agent that is a program in any language."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from fastgrpo.server.endpoint import Endpoint

_TAIL = 2**16  # bytes of the program's output that are read
_SHOWN = 300  # characters of its errors


def agent_command(command: str | Sequence[str]) -> "Program":
    """An `agent` that runs `command`, with no shell, for each episode. See docs/own-agent.md."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise ValueError(f"The agent's command {command!r:.200} cannot be read: {error}.") from None
    if not (words and shutil.which(words[0])):
        raise ValueError(
            f"The agent's command {command!r:.200} does not begin with a program that can be run. "
            "Name one, as in 'python agent.py'."
        )
    return Program(words)


class Program:
    max_concurrent_episodes = 32  # by default, since each process takes memory

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        # A resumed run may give the same files by their whole paths.
        self.task_definition = shlex.join(map(os.path.basename, words))

    async def __call__(self, row: Mapping[str, Any], endpoint: Endpoint) -> Any:
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            given.write(f"{json.dumps(row, default=str)}\n".encode())
            given.seek(0)
            process = await asyncio.create_subprocess_exec(
                *self._words,
                stdin=given,
                stdout=output,
                stderr=errors,
                env=_variables(endpoint),
                start_new_session=True,
            )
            try:
                status = await process.wait()
            finally:
                with suppress(ProcessLookupError):  # What it has started ends with it.
                    os.killpg(process.pid, signal.SIGKILL)
            if status:
                said = _tail(errors)[-_SHOWN:]
                raise RuntimeError(f"The program ended with status {status}. {said}".rstrip())
            return _reward(_tail(output).rpartition("\n")[2], endpoint)


def _variables(endpoint: Endpoint) -> dict[str, str]:
    exceptions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    no_proxy = f"{exceptions},127.0.0.1" if exceptions else "127.0.0.1"
    return os.environ | {
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,  # LangChain reads this one first.
        "OPENAI_API_KEY": endpoint.api_key,
        "OPENAI_MODEL": endpoint.model,
        "FASTGRPO_SEED": str(endpoint.seed),
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
    return file.read().decode(errors="replace").strip()


def _reward(last_line: str, endpoint: Endpoint) -> Any:
    """A bare number is not taken, since a program may well print the model's answer."""
    try:
        result = json.loads(last_line)
    except ValueError:
        return None
    if not isinstance(result, dict):
        return None
    for response_id, reward in result.get("credits", {}).items():
        endpoint.credit(reward, response_id)
    return result.get("reward")
