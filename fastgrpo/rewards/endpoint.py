"""Sends the judge's requests to a server that speaks OpenAI's chat protocol."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from fastgrpo.rewards.wrappers import LONGEST_PAUSE, AlreadyRetriedError, GaveUpError, pause_after
from fastgrpo.util.background import Worker

_REFUSALS = {401, 403, 404}  # Before any answer, these mean a wrong address, model or key.


class RequestError(AlreadyRetriedError):
    """A request has failed, and urllib3 has used up its retries."""


class _Retry(Retry):
    """Pauses as `with_limits` does, where urllib3 would retry at once, or might wait for hours."""

    def get_backoff_time(self) -> float:
        return pause_after(len(self.history))

    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return min(super().parse_retry_after(retry_after), LONGEST_PAUSE)
        except InvalidHeader:
            return 0


class Endpoint:
    """The only holder of the key. A server may echo the key, so its text goes through `hidden`."""

    def __init__(
        self,
        base_url: str | None,
        key: str,
        options: Mapping[str, Any],
        *,
        timeout: float | None,
        retries: int,
    ) -> None:
        url = urlsplit(base_url or os.environ.get("OPENAI_BASE_URL", ""))
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError(
                "llm_judge needs the endpoint's address, such as "
                "base_url='http://localhost:8000/v1'."
            )
        key = key.strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise ValueError(
                "The judge's API key has a space or a character that is not ASCII in it. "
                "Copy it again."
            )
        base_path = url.path.rstrip("/").removesuffix("/chat/completions")
        self._url = url._replace(path=base_path + "/chat/completions")
        self._headers = {}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        options = {"temperature": 0, **options}
        self._options = {name: value for name, value in options.items() if value is not None}
        self._timeout = timeout
        self._retries = retries
        self._has_answered = False
        self._secrets = [secret for secret in (key, url.password, url.query) if secret]
        if url.query:  # It may hold a key, and urllib3 logs the address when it retries.
            for name in ("urllib3.connectionpool", "urllib3.util.retry"):
                logging.getLogger(name).addFilter(self._hide_query)

    def ask(self, messages: list[dict[str, str]]) -> str:
        """The text of the model's reply."""
        error_type: type[Exception] = RequestError
        try:
            with self._session() as session:
                response = session.post(
                    self._url.geturl(),
                    json=self._options | {"messages": messages},
                    headers=self._headers,
                    timeout=self._timeout,
                    allow_redirects=False,
                    stream=True,
                )
                error_type = RuntimeError  # urllib3 does not retry once the body has begun.
                # Some servers send spaces while they work, so the socket never times out.
                Worker().submit(lambda: response.content, self._timeout).result()
            return self._text_of(response)
        except (requests.RequestException, LookupError, TypeError) as error:
            cause = f"{type(error).__name__}: {self.hidden(str(error))}"
        # Raised out here, it does not carry the first error, which may show the key.
        raise error_type(f"The request to {self._url.hostname} failed: {cause}")

    def hidden(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _session(self) -> requests.Session:
        """Each request has its own, since a session must not be shared between threads."""
        statuses = set(range(400, 600))
        if not self._has_answered:
            statuses -= _REFUSALS
        retry = _Retry(
            total=self._retries,
            status_forcelist=statuses,
            allowed_methods=["POST"],
            raise_on_status=False,
        )
        session = requests.Session()
        session.mount(f"{self._url.scheme}://", HTTPAdapter(max_retries=retry))
        return session

    def _text_of(self, response: requests.Response) -> str:
        status = response.status_code
        if status == 200:
            self._has_answered = True
            return response.json()["choices"][0]["message"]["content"] or ""
        failure = f"{self._url.hostname} answered {status}: {self.hidden(response.text)[:300]}"
        if status in _REFUSALS and not self._has_answered:
            raise GaveUpError(f"was refused. Check base_url, model and the API key. {failure}")
        raise RequestError(failure)

    def _hide_query(self, record: logging.LogRecord) -> bool:
        record.msg = record.getMessage().replace(f"?{self._url.query}", "?[key]")
        record.args = ()
        return True
