"""Sends the judge's requests to a server that speaks OpenAI's chat protocol."""

import itertools
import json
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from fastgrpo.rewards.texts import text_of
from fastgrpo.rewards.wrappers import GaveUpError, pause_after
from fastgrpo.util.background import Worker

_REFUSALS = {401, 403, 404}  # Before any answer, these mean a wrong address, model or key.
_LONGEST_WAIT = 300.0  # seconds for which one request waits out a rate limit
_LOGGERS = ("httpx", "httpx2", "openai._base_client")  # They log each request's address.


class Endpoint:
    """The only holder of the key. A server may echo the key, so its text goes through `hidden`."""

    def __init__(
        self, base_url: str | None, key: str, options: Mapping[str, Any], *, timeout: float | None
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
        path = url.path.rstrip("/").removesuffix("/chat/completions")
        query = parse_qsl(url.query, keep_blank_values=True)
        self._client = openai.OpenAI(
            base_url=url._replace(path=path, query="").geturl(),
            api_key=key or "none",  # The client demands one, and a local server ignores it.
            default_query=dict(query),
            timeout=timeout,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._host = url.hostname
        self._options = {name: value for name, value in options.items() if value is not None}
        # The same completion should get the same score, but reasoning models take no temperature.
        self._defaults = {} if "temperature" in options else {"temperature": 0}
        self._timeout = timeout
        self._has_answered = False
        secrets = (key, url.password, url.query, *(value for _, value in query if len(value) > 11))
        self._secrets = [secret for secret in secrets if secret]
        if url.query or url.password:
            for name in _LOGGERS:
                logging.getLogger(name).addFilter(self._hide_in_log)

    def ask(self, messages: list[dict[str, str]]) -> str:
        """The text of the model's reply. A rate limit is waited out, and is no failure."""
        waited = 0.0
        for attempt in itertools.count(1):
            defaults = self._defaults
            try:
                # Some servers send spaces while they work, so the socket never times out.
                request = partial(self._request, messages, defaults | self._options)
                return Worker().submit(request, self._timeout).result()
            except openai.APIStatusError as error:
                if defaults and error.status_code == 400 and "temperature" in error.response.text:
                    self._defaults = {}
                    continue
                pause = _pause_for(error, attempt)
                if pause is None or waited + pause > _LONGEST_WAIT:
                    failure = self._failure(error)
                    break
                waited += pause
                time.sleep(pause)
            except (openai.OpenAIError, LookupError, TypeError, ValueError) as error:
                cause = f"{type(error).__name__}: {self.hidden(str(error.__cause__ or error))}"
                failure = RuntimeError(f"The request to {self._host} failed: {cause}")
                break
        raise failure  # Raised out here, it does not carry the first error, which may show the key.

    def hidden(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _request(self, messages: Any, options: dict[str, Any]) -> str:
        create = self._client.chat.completions.with_raw_response.create
        response = create(model=options["model"], messages=messages, extra_body=options)
        self._has_answered = True
        return text_of(json.loads(response.text)["choices"][0]["message"])

    def _failure(self, error: openai.APIStatusError) -> Exception:
        text = self.hidden(error.response.text)[:300]
        failure = f"{self._host} answered {error.status_code}: {text}"
        if error.status_code in _REFUSALS and not self._has_answered:
            return GaveUpError(f"was refused. Check base_url, model and the API key. {failure}")
        return RuntimeError(failure)

    def _hide_in_log(self, record: logging.LogRecord) -> bool:
        record.msg = self.hidden(record.getMessage())
        record.args = ()
        return True


def _pause_for(error: openai.APIStatusError, attempt: int) -> float | None:
    """None unless the server only asks for patience. An empty account gets status 429 too."""
    named = error.response.headers.get("Retry-After", "")
    if not (error.status_code == 429 or named) or "insufficient_quota" in error.response.text:
        return None
    least = pause_after(attempt)
    with suppress(ValueError):
        return max(least, float(named))
    return least
