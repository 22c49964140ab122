"""`python -m benchmarks.many_calls`: are an agent's calls lost or mixed up, and does memory grow?

The model is random and tiny, with SmolLM2's tokenizer, so that the calls are what is under load.
"""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import openai
import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fastgrpo.data import demo
from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.agents import AgentTask
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.types import Trajectory
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.policy import Policy
from fastgrpo.server.endpoint import Endpoint
from fastgrpo.settings.episodes import EpisodeSettings

_CALLS = 4  # in an episode


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_calls", description=__doc__)
    parser.add_argument("--episodes", type=int, default=256, help="at once")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--model", help="in place of the random one")
    options = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as folder:
        model, _ = FastModel.from_pretrained(options.model or _random_model(folder))
    policy = Policy.of(model)
    agent = _Agent()
    task = AgentTask(agent, policy, {}, EpisodeSettings())
    prompts = [task.prompt("", {"name": f"No. {number}"}) for number in range(options.episodes)]
    params = SamplingParams(max_tokens=4)

    print("Calls  Wrong episodes  Seconds  MiB")
    with Source(policy, Rewards([], None, task.own_rewards), task) as source:
        for _ in range(options.rounds):
            started = time.perf_counter()
            (scored,) = score_prompts(source, [prompts], params, title=None)
            seconds = time.perf_counter() - started
            ended = [group.trajectories[0] for group in scored.groups]
            wrong = sum(not _is_right(each, agent, policy) for each in ended)
            gc.collect()
            memory = psutil.Process().memory_info().rss >> 20
            print(f"{agent.calls:5}  {wrong:14}  {seconds:7.1f}  {memory}", flush=True)


class _Agent:
    def __init__(self) -> None:
        self.calls = 0
        self.heard: dict[str, list[str | None]] = {}  # by the name of the episode

    async def __call__(self, row: dict[str, Any], endpoint: Endpoint) -> float:
        address: dict[str, Any] = {"base_url": endpoint.base_url, "api_key": endpoint.api_key}
        client = openai.AsyncOpenAI(**address, max_retries=0)
        heard = self.heard[row["name"]] = []
        messages: list[Any] = []
        for turn in range(_CALLS):
            messages.append({"role": "user", "content": f"{row['name']}, turn {turn}."})
            reply = await client.chat.completions.create(model=endpoint.model, messages=messages)
            messages.append(reply.choices[0].message)
            heard.append(reply.choices[0].message.content)
            self.calls += 1
        return 0.0


def _is_right(trajectory: Trajectory, agent: _Agent, policy: Policy) -> bool:
    """Whether its one sequence has this episode's questions, and the replies that it heard."""
    name = trajectory.prompt.columns["name"]
    sequence, *others = trajectory.sequences
    text = policy.tokenizer.decode(sequence.prompt_ids + sequence.completion_ids)
    has_its_questions = all(f"{name}, turn {turn}." in text for turn in range(_CALLS))
    replies = [reply.answer for reply in trajectory.replies]
    return has_its_questions and not others and replies == agent.heard[name]


def _random_model(folder: str) -> str:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = AutoConfig.from_pretrained(demo.MODEL, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(demo.MODEL).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    main(sys.argv[1:])
