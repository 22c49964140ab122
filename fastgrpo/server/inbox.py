"""`Inbox` hands calls from the server's thread to the one that has the model."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from fastgrpo.server.calls import ApiError, Pending


class Inbox:
    """A `Responder`."""

    def __init__(self, models: Sequence[str]) -> None:
        self.models = models
        self._lock = threading.Lock()
        self._calls: list[Pending] = []
        self._has_news = False
        self._news: Future[None] = Future()
        self._refusal: ApiError | None = None

    def submit(self, pending: Pending) -> None:
        with self._lock:
            if self._refusal:
                pending.send(self._refusal)
                return
            self._calls.append(pending)
        self.wake()

    def wake(self, *_: object) -> None:
        with self._lock:
            self._has_news = True
            news = self._news
        with suppress(InvalidStateError):
            news.set_result(None)

    def news(self) -> Future[None]:
        """It is done once anything has happened since the last `take`."""
        with self._lock:
            self._news = Future()
            if self._has_news:
                self._news.set_result(None)
            return self._news

    def take(self) -> list[Pending]:
        with self._lock:
            calls = self._calls
            self._calls = []
            self._has_news = False
        return calls

    def close(self, refusal: ApiError) -> None:
        """Refuses the calls that have not been taken, and all later ones."""
        with self._lock:
            self._refusal = refusal
        for pending in self.take():
            pending.send(refusal)
