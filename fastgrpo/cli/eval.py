"""`fastgrpo eval`: scores a model on held-out prompts, with and without its adapter."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastgrpo.cli import default_reward, eval_defaults, names, prompts, trained
from fastgrpo.data import demo
from fastgrpo.data.rows import Rows
from fastgrpo.evaluation import constant
from fastgrpo.evaluation.before_and_after import SETTINGS, evaluate
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.records import or_none
from fastgrpo.settings.catalog import OWN_SETTINGS, Job
from fastgrpo.settings.commands import EvalSettings
from fastgrpo.settings.declaring import Trait, declared, filled, having

_TRAINED_ROWS = 200  # how many are scored, if a run held none out


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="fastgrpo eval",
        description="Mean reward and pass@k on held-out prompts, without the adapter and with it. "
        "For a run's folder, the data, the rewards, the system prompt and the limits are by "
        "default those of the run.",
    )
    settings = having(Trait.EVAL, OWN_SETTINGS) | dict(declared(EvalSettings))
    args, given = trained.parse(parser, argv, settings)
    of_the_run, trained_split = eval_defaults.from_the_run(given)
    values = _with_demo_settings(of_the_run | given)
    job = filled(Job, values)
    options = filled(EvalSettings, values)

    rewards = names.find_rewards(job)
    agent = names.find_agent(job)
    rows, is_held_out = _rows(job, options, trained_split, rewards)
    if not job.reward:
        job = default_reward.with_reward(job, rows)
        rewards = names.find_rewards(job)
    model = trained.load(job, on_cpu=args.cpu)
    rows = prompts.for_model(rows[: options.limit], job, Policy.of(model).tokenizer)
    keywords = _keywords(values, options)
    result = evaluate(model, rewards, rows, held_out=is_held_out, **keywords, **agent)

    if options.json:
        figures = dataclasses.replace(result, completions={})
        fields = dataclasses.asdict(figures, dict_factory=_for_json)
        print(json.dumps(fields, indent=2, default=str))
        return
    print(result)
    scored = sorted({completion["row"] for completion in result.completions["base"]})
    comparison = constant.describe(rewards, [rows[place] for place in scored])
    if comparison:
        print(comparison)


def _with_demo_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Without a task of its own, the model is asked the demo's questions in the demo's way."""
    if any(name in values for name in having(Trait.TASK, OWN_SETTINGS)):
        return values
    prompting = having(Trait.PROMPTING, OWN_SETTINGS)
    return {name: value for name, value in demo.SETTINGS.items() if name in prompting} | values


def _keywords(values: dict[str, Any], options: EvalSettings) -> dict[str, Any]:
    """`evaluate` has a keyword for each of the trainer's settings that `eval` follows."""
    keywords = {name: value for name, value in values.items() if name in SETTINGS}
    return keywords | {
        "num_generations": options.num_generations,
        "temperature": options.temperature,
        "pass_reward": options.pass_reward,
        "seed": options.seed,
        "warm_start": options.warm_start,
        "against": options.against,
        "by": options.by,
        "everyday": options.everyday,
    }


def _rows(
    job: Job,
    options: EvalSettings,
    trained_split: str | None,
    rewards: Sequence[Callable[..., Any]],
) -> tuple[Rows, bool]:
    """The rows to score, and whether they are held out."""
    if job.data is None and job.makes_problems:
        return prompts.without_data(options.limit or job.eval_episodes), True
    if job.data is None:
        _, held_out = demo.rows()
        return Rows.of(held_out), True

    rows = prompts.read_held_out(job.data, options.split, job, rewards)
    if job.eval_share:
        return rows.hold_out(job.eval_share, exact=job.exact_eval_share)[1], True
    if not trained_split:
        return rows, True
    unseen = rows.without(prompts.read(job.data, trained_split, job, rewards))
    if unseen:
        return unseen, True
    print(
        "fastgrpo: the run held no prompts out, so these are some that it was trained on, and the "
        "score may be too good. Give others with --data, or train with --eval-share 0.1.",
        file=sys.stderr,
    )
    return rows[: options.limit or _TRAINED_ROWS], False


def _for_json(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: or_none(value) for name, value in pairs if name != "completions"}
