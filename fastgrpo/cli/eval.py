"""`fastgrpo eval`: scores a model on held-out prompts, with and without its adapter."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from fastgrpo.cli import names, prompts, trained
from fastgrpo.cli.numbers import positive_float, positive_int, without_exponents
from fastgrpo.cli.settings import json_object
from fastgrpo.data import demo
from fastgrpo.data.files import MAX_CHARACTERS
from fastgrpo.data.rows import Rows
from fastgrpo.episodes.types import EpisodeSettings
from fastgrpo.evaluation import evaluate
from fastgrpo.model.runtime import Runtime
from fastgrpo.report.records import or_none

_EVALUATE_OPTIONS = (
    "num_generations", "max_completion_length", "temperature", "pass_reward", "reward_weights", "generation_kwargs",
    "chat_template_kwargs", "seed", "warm_start", *vars(EpisodeSettings()),
)  # fmt: skip
_EPISODES = 100  # for an environment without data


def run(argv: Sequence[str]) -> None:
    args = _parse(without_exponents(argv))
    rewards, agent = names.find_rewards(args), names.find_agent(args)
    if args.data is not None:
        rows = prompts.read(args.data, args.split, args, rewards)
    else:
        rows = prompts.without_data(args.limit or _EPISODES) if names.has_environment(args) else Rows.of(demo.rows()[1])
    model = trained.load(args, max_seq_length=args.max_seq_length)
    rows = prompts.for_model(rows[: args.limit], args, Runtime.of(model).tokenizer)
    settings = {name: value for name in _EVALUATE_OPTIONS if (value := getattr(args, name)) is not None}
    result = evaluate(model, rewards, rows, **settings, **agent)
    plain = dataclasses.asdict(result, dict_factory=lambda pairs: {name: or_none(value) for name, value in pairs})
    print(json.dumps(plain, indent=2) if args.json else result)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fastgrpo eval", description="Mean reward and pass@k on held-out prompts, without the adapter and with it."
    )
    trained.add_flags(parser)
    add = parser.add_argument
    add("--data", help="a file or a Hub data set, as for train (default: the demo's held-out prompts)")
    add("--split", default="test", help="which split of a Hub data set to use (default: test)")
    add("--limit", type=positive_int, metavar="N", help="take only the first N prompts")
    add("--reward", nargs="+", action="extend", help="as for train; pass@k uses the first one")
    add("--reward-weights", nargs="+", type=float, metavar="X")
    add("--pass-reward", type=float, metavar="X", help="the lowest reward that counts as a pass (default: 1)")
    add("--prompt-column", metavar="NAME")
    add("--answer-column", metavar="NAME")
    add("--prompt-template", metavar="TEXT", help="as for train")
    add("--encoding", default="utf-8", help="of the data file (default: utf-8)")
    add("--max-row-characters", type=positive_int, default=MAX_CHARACTERS, metavar="N", help="default: a million")
    add("--system-prompt", metavar="TEXT", help="give the system prompt that the model was trained with")
    add("--no-chat", dest="chat", action="store_false", help="do not apply the chat template to plain prompts")
    add("--num-generations", type=positive_int, metavar="N", help="completions for each prompt (default: 4)")
    add("--max-completion-length", type=positive_int, metavar="N", help="default: 512")
    add("--max-seq-length", type=positive_int, default=2048, metavar="N", help="default: 2048")
    add("--temperature", type=float, metavar="X", help="default: 1; 0 is greedy")
    add("--generation-kwargs", type=json_object, metavar="JSON", help="more SamplingParams fields, such as stop")
    add("--chat-template-kwargs", type=json_object, metavar="JSON")
    add("--fetch-images", action="store_true", help="download the images that rows give by an address")
    add("--seed", type=int, help="default: 0")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--warm-start", metavar="FOLDER", help="also compare with this adapter, if the warm-up was not fastgrpo's own")
    add = parser.add_argument_group("tools, environments and thinking, as for train").add_argument
    add("--tools", nargs="+", action="extend", metavar="FILE.py:FUNC")
    add("--environment", metavar="FILE.py:CLASS", help=f"without --data, {_EPISODES} problems are played, or --limit")
    add("--environment-factory", metavar="FILE.py:CLASS")
    for flag in ("--max-turns", "--max-turn-length", "--thinking-budget", "--max-concurrent-episodes"):
        add(flag, type=positive_int, metavar="N")
    add("--max-tool-calling-iterations", type=int, metavar="N")
    add("--tool-timeout", type=positive_float, metavar="SECONDS", help="default: 60")
    add("--tools-in-threads", action=argparse.BooleanOptionalAction)
    args = parser.parse_args(argv)
    if args.data is None and not names.has_environment(args):
        parser.set_defaults(**{name: demo.SETTINGS[name] for name in ("system_prompt", "max_completion_length")})
        args = parser.parse_args(argv)
    return args
