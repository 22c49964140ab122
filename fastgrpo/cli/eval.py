"""`fastgrpo eval`: scores a model on held-out prompts, with and without its adapter."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from fastgrpo.cli import eval_defaults, jobs, names, prompts, trained
from fastgrpo.cli.numbers import positive_float, positive_int, without_exponents
from fastgrpo.cli.settings import json_object
from fastgrpo.data import demo
from fastgrpo.data.files import MAX_CHARACTERS
from fastgrpo.data.rows import Rows
from fastgrpo.evaluation import constant, evaluate
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.records import or_none
from fastgrpo.settings.episodes import EpisodeSettings

_EVALUATE_OPTIONS = (
    "num_generations",
    "max_completion_length",
    "temperature",
    "pass_reward",
    "reward_weights",
    "generation_kwargs",
    "chat_template_kwargs",
    "seed",
    "warm_start",
    *vars(EpisodeSettings()),
)
_EPISODES = 100  # for an environment without data
_TRAINED_ROWS = 200  # that are scored, if a run held none out


def run(argv: Sequence[str]) -> None:
    args = _parse(argv)
    rewards, agent = names.find_rewards(args), names.find_agent(args)
    rows = _rows(args, rewards)
    model = trained.load(args, max_seq_length=args.max_seq_length)
    rows = prompts.for_model(rows[: args.limit], args, Policy.of(model).tokenizer)
    settings = {
        name: value for name in _EVALUATE_OPTIONS if (value := getattr(args, name)) is not None
    }
    result = evaluate(model, rewards, rows, **settings, **agent)
    plain = dataclasses.asdict(
        result, dict_factory=lambda pairs: {name: or_none(value) for name, value in pairs}
    )
    print(json.dumps(plain, indent=2) if args.json else result)
    if not args.json and (line := constant.describe(rewards, rows)):
        print(line)


def _rows(args: argparse.Namespace, rewards: Sequence[Callable[..., Any]]) -> Rows:
    if args.data is None and names.has_environment(args):
        return prompts.without_data(args.limit or args.eval_episodes)
    if args.data is None:
        return Rows.of(demo.rows()[1])
    rows = prompts.read(args.data, args.split, args, rewards)
    if args.eval_share:
        return rows.hold_out(args.eval_share)[1]
    if args.trained_split and not rows[:_TRAINED_ROWS].without(
        prompts.read(args.data, args.trained_split, args, rewards)
    ):
        print(
            "fastgrpo: the run held no prompts out, so these are some that it was trained on, and the score may be too "
            "good. Give others with --data, or train with --eval-share 0.1.",
            file=sys.stderr,
        )
        return rows[: args.limit or _TRAINED_ROWS]
    return rows


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fastgrpo eval",
        description="Mean reward and pass@k on held-out prompts, without the adapter and with it. "
        "For a run's folder, the data, the rewards, the system prompt and the limits are by default those of the run.",
    )
    trained.add_flags(parser)
    add = parser.add_argument
    add(
        "--data",
        help="a file or a Hub data set, as for train (default: the run's held-out prompts, or the demo's)",
    )
    add("--split", default="test", help="which split of a Hub data set to use (default: test)")
    add("--limit", type=positive_int, metavar="N", help="take only the first N prompts")
    add("--reward", nargs="+", action="extend", help="as for train; pass@k uses the first one")
    add("--reward-weights", nargs="+", type=float, metavar="X")
    add(
        "--pass-reward",
        type=float,
        metavar="X",
        help="the lowest reward that counts as a pass (default: 1)",
    )
    add("--prompt-column", metavar="NAME")
    add("--answer-column", metavar="NAME")
    add("--prompt-template", metavar="TEXT", help="as for train")
    add("--encoding", default="utf-8", help="of the data file (default: utf-8)")
    add(
        "--max-row-characters",
        type=positive_int,
        default=MAX_CHARACTERS,
        metavar="N",
        help="default: a million",
    )
    add("--system-prompt", metavar="TEXT", help="default: the one that the model was trained with")
    add(
        "--no-chat",
        dest="chat",
        action="store_false",
        help="do not apply the chat template to plain prompts",
    )
    add(
        "--num-generations",
        type=positive_int,
        metavar="N",
        help="completions for each prompt (default: 4)",
    )
    add("--max-completion-length", type=positive_int, metavar="N", help="default: 512")
    add("--max-seq-length", type=positive_int, default=2048, metavar="N", help="default: 2048")
    add("--temperature", type=float, metavar="X", help="default: 1; 0 is greedy")
    add(
        "--generation-kwargs",
        type=json_object,
        metavar="JSON",
        help="more SamplingParams fields, such as stop",
    )
    add("--chat-template-kwargs", type=json_object, metavar="JSON")
    add(
        "--fetch-images",
        action="store_true",
        help="download the images that rows give by an address",
    )
    add("--seed", type=int, help="default: 0")
    add("--trust-job", action="store_true", help=jobs.TRUST_HELP)
    add("--json", action="store_true", help="print JSON in place of a table")
    add(
        "--warm-start",
        metavar="FOLDER",
        help="also compare with this adapter, if the warm-up was not fastgrpo's own",
    )
    add = parser.add_argument_group("tools, environments and thinking, as for train").add_argument
    add("--tools", nargs="+", action="extend", metavar="FILE.py:FUNC")
    add(
        "--environment",
        metavar="FILE.py:CLASS",
        help=f"without --data, {_EPISODES} problems are played, or --limit",
    )
    add("--environment-factory", metavar="FILE.py:CLASS")
    for flag in (
        "--max-turns",
        "--max-turn-length",
        "--thinking-budget",
        "--max-concurrent-episodes",
    ):
        add(flag, type=positive_int, metavar="N")
    add("--max-tool-calling-iterations", type=int, metavar="N")
    add("--tool-timeout", type=positive_float, metavar="SECONDS", help="default: 60")
    add("--tools-in-threads", action=argparse.BooleanOptionalAction)
    args = trained.parse(parser, argv)
    # argparse gives no default to a name that the namespace has already, so only the flags fill this one.
    flags = parser.parse_args(
        without_exponents(argv), argparse.Namespace(**dict.fromkeys(vars(args)))
    )
    given = [name for name, value in vars(flags).items() if value is not None]
    vars(args).update(eval_share=None, trained_split=None, eval_episodes=_EPISODES)
    vars(args).update(eval_defaults.from_the_run(args, given))
    if args.data is None and not names.has_environment(args):
        for name in ("system_prompt", "max_completion_length"):
            setattr(
                args,
                name,
                demo.SETTINGS[name] if getattr(args, name) is None else getattr(args, name),
            )
    return args
