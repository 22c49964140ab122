"""An agent that fails costs its own episode, and a call that is refused says why."""

import asyncio
import itertools
import math
import socket
import threading
import time
from urllib.parse import urlsplit

import openai
import pytest

from fastgrpo.episodes.task import ContractError
from fastgrpo.server import hosting, routes
from tests.agents.playing import (
    ADD,
    ask,
    async_client_for,
    client_for,
    episode_of,
    groups_of,
    post,
    say,
    user,
)
from tests.episodes.stage import END, Countdown, trainer_for


def raises(row, endpoint):
    say(endpoint, row["prompt"])
    raise KeyError("lost")


def exits(row, endpoint):
    raise SystemExit(1)


def makes_no_call(row, endpoint):
    return 1.0


def spins(row, endpoint):
    while True:
        time.sleep(0.01)


async def sleeps(row, endpoint):
    await asyncio.sleep(1e6)


def drops_a_stream(row, endpoint):
    with ask(endpoint, [user("Endless.")], stream=True) as stream:
        next(iter(stream))
    time.sleep(1e6)


async def leaves_a_call(row, endpoint):
    create = async_client_for(endpoint).chat.completions.create
    await create(model="m", messages=[user("Endless.")], stream=True)
    return 1.0


def returns_infinity(row, endpoint):
    say(endpoint, row["prompt"])
    return math.inf


def credits_another_call(row, endpoint):
    say(endpoint, row["prompt"])
    endpoint.credit(1, "chatcmpl-0")


@pytest.mark.parametrize(
    ("failing", "error"),
    [
        (raises, "KeyError: 'lost'"),
        (exits, "ended by SystemExit"),
        (makes_no_call, "never called the model"),
        (spins, "no result within 3 seconds"),
        (sleeps, "no result within 3 seconds"),
        (drops_a_stream, "left a call before"),
        (leaves_a_call, "left a call before"),
        (returns_infinity, "infinite"),
        (credits_another_call, "Pass reply.id"),
    ],
)
def test_it_costs_that_episode_and_is_counted(model, says, failing, error):
    says(lambda context, _: time.sleep(0.001) or ("" if "Endless" in context else f"Yes.{END}"))
    numbers = itertools.count()

    def agent(row, endpoint):
        if next(numbers) == 0:
            return failing(row, endpoint)
        return len(say(endpoint, row["prompt"]))

    timeout = 3 if failing in (spins, sleeps) else 60
    (group,) = groups_of(model, agent, n=3, tool_timeout=timeout)
    assert sorted(group.rewards.nan_to_num(-1).tolist()) == [-1, 4, 4]
    (found,) = [text for each in group.trajectories for text in each.interaction.errors]
    assert error in found


def test_waiting_for_the_model_is_not_hanging(model, says):
    says(lambda *_: time.sleep(3.5) or f"Yes.{END}")
    episode_of(model, lambda row, endpoint: len(say(endpoint, row["prompt"])), tool_timeout=3)


def test_a_run_in_which_every_episode_fails_ends_and_says_why(model, tmp_path, caplog):
    trainer = trainer_for(model, tmp_path, None, agent={"agent": makes_no_call}, max_steps=5)
    trainer.train()
    assert trainer.state.log_history[0]["episodes/errors"] == 1
    assert "Every episode met an error. The first was 'The agent: NoCallError" in caplog.text


def test_an_agent_that_is_written_wrongly_stops_the_run_and_its_server(model, tmp_path):
    with pytest.raises(TypeError, match=r"takes \(row, endpoint\)"):
        trainer_for(model, tmp_path, agent={"agent": lambda row: 1})
    with pytest.raises(ValueError, match="cannot be combined"):
        trainer_for(model, tmp_path, agent={"agent": raises, "environment": Countdown})
    with pytest.raises(ContractError, match="Return the episode's reward as a number"):
        groups_of(model, lambda row, endpoint: say(endpoint, row["prompt"]), n=4)
    assert "fastgrpo-server" not in [thread.name for thread in threading.enumerate()]


def test_without_the_server_it_says_what_to_install(model, monkeypatch):
    monkeypatch.setattr(hosting.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match="pip install starlette uvicorn"):
        groups_of(model, raises)


def test_a_key_works_only_during_its_episode_and_on_loopback(model):
    endpoints = []

    def agent(row, endpoint):
        endpoints.append(endpoint)
        body = {"messages": row["prompt"]}
        url = f"{endpoint.base_url}/chat/completions"
        assert post(url, body)[1]["error"]["code"] == "invalid_api_key"
        statuses = [post(url, body, Authorization=f"Bearer {e.api_key}")[0] for e in endpoints]
        assert statuses == [401] * (len(endpoints) - 1) + [200]
        assert endpoint.api_key not in repr(endpoint)
        return 1

    (group,) = groups_of(model, agent, n=2, max_concurrent_episodes=1)
    assert group.rewards.tolist() == [1, 1]
    address = urlsplit(endpoints[0].base_url)
    assert address.hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
REFUSED = {
    "n": {"n": 2},
    "logprobs": {"logprobs": True},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "response_format": {"response_format": {"type": "json_object"}},
    "tool_choice": {"tool_choice": "required"},
    "reasoning_effort": {"reasoning_effort": "low"},
    "max_tokens": {"max_tokens": 0},
    "temperature": {"temperature": -1},
    "stop.0": {"stop": ""},
    "tools.0.type": {"tools": [{"type": "web_search", "function": ADD}]},
    "messages.0.content": {"messages": [user([IMAGE])]},
    "messages.0.role": {"messages": [{"role": "king", "content": "x"}]},
    "messages": {"messages": [user("x"), {"role": "tool", "content": "3", "tool_call_id": "?"}]},
}


def test_what_cannot_be_honoured_is_refused_by_name_and_the_episode_goes_on(model):
    def agent(row, endpoint):
        client = client_for(endpoint)
        for name, changes in REFUSED.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                ask(endpoint, row["prompt"], extra_body=changes)
            assert refusal.value.param == name
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.responses.create(model="m", input="x", previous_response_id="resp_1")
        with pytest.raises(openai.NotFoundError, match="no model 'base'"):
            client.responses.create(model="base", input="x")
        with pytest.raises(openai.NotFoundError, match="has only POST"):
            client.embeddings.create(model="m", input="x")
        assert [each.id for each in client.models.list()] == [endpoint.model]
        say(endpoint, row["prompt"], n=1, presence_penalty=0.0, user="me", stop=None)

    assert episode_of(model, agent).turns == 1


def test_bodies_prompts_and_calls_have_limits(model):
    def agent(row, endpoint):
        def refusal(body):
            url = f"{endpoint.base_url}/chat/completions"
            status, said = post(url, body, Authorization=f"Bearer {endpoint.api_key}")
            return status, said["error"]["code"]

        assert refusal(b" " * (routes.LARGEST_BODY + 1)) == (413, None)
        for body in (b"{", b"[]", b"[" * 10**5, b'{"messages": "\\ud800"}', b"\xff"):
            assert refusal(body) == (400, None)
        for length in (3000, 10**6):
            assert refusal({"messages": [user("x " * length)]}) == (400, "context_length_exceeded")
        say(endpoint, row["prompt"])
        say(endpoint, row["prompt"])
        assert refusal({"messages": row["prompt"]}) == (400, "too_many_calls")

    assert episode_of(model, agent, max_turns=2).turns == 2


def test_tools_are_refused_if_the_template_would_not_show_them(model):
    plain = "{% for m in messages if m.role != 'tool' %}{{ m.content }}<|im_end|>{% endfor %}"

    def agent(row, endpoint):
        with pytest.raises(openai.BadRequestError, match=r"cannot write a tool call.*Leave out"):
            ask(endpoint, row["prompt"], tools=[{"type": "function", "function": ADD}])
        say(endpoint, row["prompt"])

    episode_of(model, agent, template={"chat_template": plain})
