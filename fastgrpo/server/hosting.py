"""Runs the application under uvicorn, in a thread of its own."""

import importlib.util
import socket
import threading
from contextlib import AbstractContextManager

from fastgrpo.server.keys import Keys

LOOPBACK = "127.0.0.1"
_BACKLOG = 4096  # connections
_SECONDS_TO_STOP = 2  # for responses that are still being sent


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise ImportError(
            "An agent and `fastgrpo serve` need a web server. Run `pip install starlette uvicorn`."
        )


class Server(AbstractContextManager["Server"]):
    """It listens as soon as it is made. A port of 0 takes any that is free."""

    def __init__(self, keys: Keys, host: str = LOOPBACK, port: int = 0) -> None:
        import uvicorn

        from fastgrpo.server.routes import application

        config = uvicorn.Config(
            application(keys),
            loop="asyncio",  # uvloop would set a policy for the whole process.
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            # Agents seldom close their clients, whose idle connections would use up the files.
            headers=[("connection", "close")],
            timeout_graceful_shutdown=_SECONDS_TO_STOP,
        )
        is_ipv6 = ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        # Connections inherit it. Without it, a response's body would wait for its header's receipt.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"[{host}]" if is_ipv6 else host
        self.base_url = f"http://{address}:{listener.getsockname()[1]}/v1"
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=[[listener]], name="fastgrpo-server", daemon=True
        )
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()
