"""Lists a release's public names, signatures, settings and flags. The tests read today's with the same functions.

Run it as a file, so that `fastgrpo` and `tests` both come from the release's checkout:

    PYTHONPATH=CHECKOUT python tests/release/interface.py tests/release/COMMIT/interface.json
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from transformers import TrainingArguments

import fastgrpo
import fastgrpo.kernels
import fastgrpo.rewards
from tests import tiny

MODULES = (fastgrpo, fastgrpo.rewards, fastgrpo.kernels)
# These defaults depend on the GPU, on the installed packages or on the version of transformers.
VARYING = {
    "bench --model",
    "bench --peers",
    "bench --micro-batches",
    "bench --minutes",
    "warmup_ratio",
}


def examples(folder):
    """One object of each kind that a program gets from fastgrpo. Each name in the list starts at one of them."""
    model, _ = fastgrpo.FastModel.from_pretrained(folder, load_in_4bit=False, dtype="float32")
    peft_model = tiny.load(folder)
    (request,) = peft_model.fast_generate(
        "a", fastgrpo.SamplingParams(max_tokens=2, ignore_eos=True, seed=0)
    )
    completion = request.outputs[0]
    rewards = [fastgrpo.rewards.length_penalty, fastgrpo.rewards.tag_format]
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    evaluation = fastgrpo.evaluate(
        peft_model, rewards, rows, num_generations=2, max_completion_length=2
    )
    results = {
        "request_output": request,
        "completion_output": completion,
        "logprob": completion.logprobs[0][completion.token_ids[0]],
        "evaluation": evaluation,
        "estimate": evaluation.base["reward"],
    }
    return SimpleNamespace(fastgrpo=fastgrpo, model=model, peft_model=peft_model, **results), list(
        results
    )


def is_ours(value):
    """Whether fastgrpo defines this class, function, method or partial."""
    return (getattr(getattr(value, "func", value), "__module__", None) or "").partition(".")[
        0
    ] == "fastgrpo"


def signature(function):
    """The signature as text, without types. `...` stands for a default that is a private object."""

    def plain(parameter):
        is_literal = isinstance(parameter.default, str | int | float | tuple | list | dict | None)
        default = parameter.default if is_literal or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(plain, inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(parameters))).replace("=Ellipsis", "=...")


def config_defaults():
    """The default of each keyword of `GRPOConfig`, as text. Their order is transformers' affair."""
    parameters = inspect.signature(fastgrpo.GRPOConfig.__init__).parameters
    return {
        name: "required" if parameter.default is parameter.empty else repr(parameter.default)
        for name, parameter in list(parameters.items())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


class Caught(BaseException):
    """Carries an object out of a command, and so ends the command before it does any work."""


def caught(owner, method, argv):
    """Runs the command line up to its first call of this method, and returns that call's arguments."""

    def stop(*args, **kwargs):
        raise Caught(*args, *kwargs.values())

    with (
        mock.patch.object(owner, method, stop),
        mock.patch.object(sys, "argv", ["fastgrpo", *argv]),
    ):
        try:
            runpy.run_module("fastgrpo", run_name="__main__")
        except Caught as call:
            return call.args
    raise AssertionError(f"`fastgrpo {' '.join(argv)}` never called {method}.")


def actions(command):
    """The command's argparse actions, by flag. The command "" is `fastgrpo` itself."""
    parser, *_ = caught(argparse.ArgumentParser, "print_help", [*command.split(), "--help"])
    return {
        flag: action
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def flag(action):
    """What a script relies on in a flag. A flag that takes one value and has no default gives an empty dict."""
    default = action.default
    if (
        default is None or default is argparse.SUPPRESS
    ):  # The command fills it in later, and its help says with what.
        stated = re.search(r"Default: (.*)\.$|default: ([\d.]+)(?:[;)]|$)", action.help or "")
        default = stated and (stated[1] or stated[2])
    elif action.nargs == 0:
        default = None  # Leaving a switch out is the opposite of giving it.
    elif (
        action.choices
        and isinstance(default, list | tuple)
        and list(default) == list(action.choices)
    ):
        default = "all"  # It grows with the choices.
    facts = {
        "values": action.nargs,
        "required": action.required or None,
        "choices": action.choices and list(action.choices),
        "default": " ".join(map(str, default)) if isinstance(default, list | tuple) else default,
    }
    return {
        name: str(fact) if name == "default" else fact
        for name, fact in facts.items()
        if fact is not None
    }


@contextlib.contextmanager
def inside(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def train_settings(folder):
    """The settings that `fastgrpo train` gives the trainer, where it has defaults of its own."""
    with tempfile.TemporaryDirectory() as scratch, inside(scratch):
        Path("rows.jsonl").write_text('{"prompt": "a", "answer": "1"}\n')
        arguments = caught(
            fastgrpo.GRPOTrainer, "__init__", ["train", "--model", folder, "--data", "rows.jsonl"]
        )
    (config,) = (argument for argument in arguments if isinstance(argument, fastgrpo.GRPOConfig))
    names = (
        "output_dir",
        "learning_rate",
        "logging_steps",
        "save_steps",
        "per_device_eval_batch_size",
        "report_to",
    )
    return {name: getattr(config, name) for name in names}


def _members(cls):
    """The public attributes that fastgrpo defines on this class, and not those that it only inherits."""
    return sorted(
        {
            name
            for base in filter(is_ours, cls.__mro__)
            for name in vars(base)
            if not name.startswith("_")
        }
    )


def _callables(objects):
    for module in MODULES:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if value is not fastgrpo.GRPOConfig:
                yield path, value
            for member in _members(value) if inspect.isclass(value) else ():
                if callable(getattr(value, member)):
                    yield f"{path}.{member}", getattr(value, member)
    for kind in ("model", "peft_model"):
        for name in sorted(vars(objects.model)):
            if (
                not name.startswith("_")
                and callable(method := getattr(objects.model, name))
                and is_ours(method)
            ):
                yield f"{kind}.{name}", getattr(getattr(objects, kind), name)


def _attributes(objects, results):
    yield "fastgrpo.__version__"
    for name in fastgrpo.__all__:
        if inspect.isclass(cls := getattr(fastgrpo, name)):
            yield from (
                f"fastgrpo.{name}.{m}"
                for m in _members(cls)
                if isinstance(getattr(cls, m), property)
            )
    for kind in results:
        yield from (f"{kind}.{field.name}" for field in dataclasses.fields(getattr(objects, kind)))


def _flags(command, own_settings):
    """`train` also has a flag for each of transformers' settings. Those count only if its help lists them."""
    inherited = {field.name for field in dataclasses.fields(TrainingArguments)} - set(own_settings)
    found = actions(command)
    listed = {action.dest for action in found.values() if action.help != argparse.SUPPRESS}
    for name, action in found.items():
        if name.startswith("-") and (command != "train" or action.dest not in inherited - listed):
            facts = flag(action)
            if VARYING & {f"{command} {name}", action.dest}:
                facts["default"] = "varies"
            yield name, facts


def describe(folder):
    objects, results = examples(folder)
    own = fastgrpo.GRPOConfig.__annotations__
    defaults = config_defaults()
    commands = ["", *actions("")["command"].choices]
    return {
        "exports": {module.__name__: sorted(module.__all__) for module in MODULES},
        "signatures": {name: signature(function) for name, function in _callables(objects)},
        "attributes": list(_attributes(objects, results)),
        "estimates": list(objects.evaluation.base),
        "config": {name: "varies" if name in VARYING else defaults[name] for name in own},
        "train_settings": train_settings(folder),
        **{f"fastgrpo {command}".strip(): dict(_flags(command, own)) for command in commands},
    }


def as_json(sections):
    """JSON with one entry on each line, which is easy to read and to search."""

    def section(entries):
        if isinstance(entries, list):
            return json.dumps(entries, indent=4)[:-1] + "  ]"
        lines = (f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        return "{\n" + ",\n".join(lines) + "\n  }"

    return (
        "{\n"
        + ",\n".join(f'  "{title}": {section(entries)}' for title, entries in sections.items())
        + "\n}\n"
    )


if __name__ == "__main__":
    print(f"Listing {fastgrpo.__file__}")
    with tempfile.TemporaryDirectory() as model_folder:
        Path(sys.argv[1]).write_text(as_json(describe(tiny.save(model_folder))))
