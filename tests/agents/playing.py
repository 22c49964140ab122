"""What the tests of agents share."""

import json
import urllib.error
import urllib.request

import openai
import torch

from fastgrpo import SamplingParams
from fastgrpo.episodes.agents import AgentTask
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.prompts import PromptRules, PromptSource
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.source import Source
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from tests import tiny
from tests.episodes.stage import ROWS, Countdown

ADD = {
    "name": "add",
    "description": "Adds two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    },
}
# Loading the certificates would take longer than a tiny model's episode.
_HTTP = openai.DefaultHttpxClient()


def client_for(endpoint):
    return openai.OpenAI(
        base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0, http_client=_HTTP
    )


def async_client_for(endpoint):
    return openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def ask(endpoint, messages, **options):
    create = client_for(endpoint).chat.completions.create
    return create(model=endpoint.model, messages=messages, **options)


def say(endpoint, messages, **options):
    return ask(endpoint, messages, **options).choices[0].message.content


def post(url, body, **headers):
    """The status and the JSON of the response."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def groups_of(model, agent, rows=ROWS[:1], n=1, max_tokens=12, template=None, **settings):
    policy = Policy.of(model.eval())
    task = AgentTask(agent, policy, template or {}, EpisodeSettings(**settings))
    prompts = list(PromptSource(rows, PromptRules(task)).once())
    params = SamplingParams(n=n, max_tokens=max_tokens, temperature=1.3, seed=0)
    with Source(policy, Rewards([], None, task.own_rewards), task) as source:
        (scored,) = score_prompts(source, [prompts], params, None)
    return scored.groups


def episode_of(model, agent, **options):
    """One episode, in which the agent's own assertions must have held."""
    (group,) = groups_of(model, agent, **options)
    (trajectory,) = group.trajectories
    assert trajectory.interaction.errors == []
    return trajectory


def assert_sampled_by(model, trajectory):
    for each in trajectory.sequences:
        plain = tiny.plain_logprobs(model, each.prompt_ids, each.completion_ids, 1.3)
        mask = list(each.mask)
        found = torch.tensor(each.logprobs)[mask]
        torch.testing.assert_close(found, plain.detach().cpu()[mask], rtol=0, atol=2e-4)


def countdown(row, endpoint):
    """`Countdown`, played from outside."""
    game = Countdown()
    messages = [user(row["prompt"][0]["content"] + game.reset(endpoint.seed))]
    is_done = False
    while not is_done:
        move = say(endpoint, messages)
        observation, reward, is_done = game.step(move)
        endpoint.credit(reward)
        messages += [assistant(move), user(observation)]
