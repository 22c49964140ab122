"""A program that was written against the release keeps working. Additions are allowed, and nothing else is."""

import argparse
import dataclasses
import importlib
import inspect
import json
from operator import attrgetter

import pytest
from transformers import Trainer, TrainingArguments

import fastgrpo
from tests.release import FIRST_RELEASE, interface

STORED = json.loads((FIRST_RELEASE / "interface.json").read_text())
COMMANDS = [title for title in STORED if title.startswith("fastgrpo")]


@pytest.fixture(scope="module")
def objects(folder_of):
    return interface.examples(folder_of())[0]


def signature_breaks(before, now):
    """Says why a call that suited the signature `before` might fail, or mean something else, with `now`."""
    old, new = (
        inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters for text in (before, now)
    )
    kinds = inspect.Parameter
    by_position, by_name = (
        (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD),
        (kinds.POSITIONAL_OR_KEYWORD, kinds.KEYWORD_ONLY),
    )
    variadic = (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
    positions = [parameter.name for parameter in new.values() if parameter.kind in by_position]
    for index, (name, was) in enumerate(old.items()):
        if was.kind in variadic:
            if was.kind not in (parameter.kind for parameter in new.values()):
                yield f"{was} is gone"
        elif name not in new or new[name].kind in variadic:
            yield f"{name} is gone"
        elif was.kind in by_position and positions[index : index + 1] != [name]:
            yield f"{name} is no longer argument {index + 1}"
        elif was.kind in by_name and new[name].kind not in by_name:
            yield f"{name} can no longer be given by name"
        elif was.default is not was.empty and new[name].default != was.default:
            yield f"{was} became {new[name]}"
    for name, parameter in new.items():
        if (
            name not in old
            and parameter.kind not in variadic
            and parameter.default is parameter.empty
        ):
            yield f"{name} is new and has no default"


def flag_breaks(before, now):
    """Says why a command line that suited the flags `before` might fail, or mean something else, with `now`."""
    wider = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",), 0: ("?",)}
    for name, was in before.items():
        if (facts := now.get(name)) is None:
            yield f"{name} is gone"
            continue
        if facts.get("values") not in (was.get("values"), *wider.get(was.get("values"), ())):
            yield f"{name} takes another number of values"
        if "choices" in facts and not (
            "choices" in was and set(was["choices"]) <= set(facts["choices"])
        ):
            yield f"{name} now takes only {facts['choices']}"
        keeps_all = was.get("default") == "all" and set(was["choices"]) <= set(
            facts.get("default", "").split()
        )
        if not (was.get("required") or keeps_all) and was.get("default") not in (
            "varies",
            facts.get("default"),
        ):
            yield f"{name} had the default {was.get('default')}, and has {facts.get('default')}"
    for name, facts in now.items():
        if (
            name.startswith("-")
            and facts.get("required")
            and not before.get(name, {}).get("required")
        ):
            yield f"{name} is now required"
        elif not name.startswith("-") and facts.get("values") not in ("?", "*"):
            yield f"the argument {name} is now required"


@pytest.mark.parametrize("module", STORED["exports"])
def test_every_name_is_still_exported(module):
    imported = importlib.import_module(module)
    assert [name for name in STORED["exports"][module] if name not in imported.__all__] == []
    assert [name for name in STORED["exports"][module] if not hasattr(imported, name)] == []


def test_every_function_and_method_takes_the_same_calls(objects):
    breaks = []
    for name, before in STORED["signatures"].items():
        function = attrgetter(name)(objects)
        # fastgrpo may stop overriding a method of `Trainer`. Its signature is then transformers' affair.
        if function is not getattr(Trainer, name.rpartition(".")[2], None):
            breaks += [
                f"{name}: {why}" for why in signature_breaks(before, interface.signature(function))
            ]
    assert breaks == []


def test_results_keep_their_fields(objects):
    for name in STORED["attributes"]:
        attrgetter(name)(objects)
    for estimates in (
        objects.evaluation.base,
        objects.evaluation.adapter,
        objects.evaluation.change,
    ):
        assert set(STORED["estimates"]) <= set(estimates)


def test_the_classes_still_extend_those_of_transformers():
    assert issubclass(fastgrpo.GRPOTrainer, Trainer)
    assert issubclass(fastgrpo.GRPOConfig, TrainingArguments)


def test_the_config_keeps_its_fields_and_defaults():
    now = interface.config_defaults()
    assert STORED["config"].keys() - now.keys() == set()
    fixed = {name: default for name, default in STORED["config"].items() if default != "varies"}
    assert {name: now[name] for name in fixed} == fixed
    inherited = {field.name for field in dataclasses.fields(TrainingArguments)}
    assert [
        name for name, default in now.items() if default == "required" and name not in inherited
    ] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_keeps_its_flags(command):
    actions = interface.actions(command.removeprefix("fastgrpo"))
    # The positional arguments of `fastgrpo` itself are the command and that command's flags.
    now = {
        name: interface.flag(a)
        for name, a in actions.items()
        if name.startswith("-") or command != "fastgrpo"
    }
    assert list(flag_breaks(STORED[command], now)) == []


def test_train_has_a_flag_for_each_setting_of_transformers():
    names = {f"--{field.name}" for field in dataclasses.fields(TrainingArguments) if field.init}
    assert names - interface.actions("train").keys() == set()


def test_train_keeps_its_own_defaults(folder_of):
    assert interface.train_settings(folder_of()) == STORED["train_settings"]


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda a, b=1, *, c=2, **more: 0, []),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: 0, []),
        (lambda a=0, b=1, c=2, **others: 0, []),
        (lambda a, b=1, **more: 0, ["c is gone"]),
        (lambda z, b=1, *, c=2, **more: 0, ["a is gone", "z is new and has no default"]),
        (lambda a, d=3, b=1, *, c=2, **more: 0, ["b is no longer argument 2"]),
        (lambda a, *, b=1, c=2, **more: 0, ["b is no longer argument 2"]),
        (lambda a, /, b=1, *, c=2, **more: 0, ["a can no longer be given by name"]),
        (lambda a, b=5, *, c=2, **more: 0, ["b=1 became b=5"]),
        (lambda a, b=1, *, c, **more: 0, ["c=2 became c"]),
        (lambda a, b=1, *, c=2, d, **more: 0, ["d is new and has no default"]),
        (lambda a, b=1, *, c=2: 0, ["**more is gone"]),
    ],
)
def test_a_signature_may_grow_but_not_change(now, breaks):
    assert list(signature_breaks("(a, b=1, *, c=2, **more)", interface.signature(now))) == breaks


@pytest.mark.parametrize(
    ("name", "options", "breaks"),
    [
        ("--size", {}, []),
        ("--size", {"choices": [1, 2, 3], "nargs": "+"}, []),
        ("--new", {}, []),
        ("--size", None, ["--size is gone"]),
        ("--size", {"choices": [1]}, ["--size now takes only [1]"]),
        ("--size", {"default": 2}, ["--size had the default 1, and has 2"]),
        ("--size", {"nargs": 2}, ["--size takes another number of values"]),
        ("--size", {"required": True}, ["--size is now required"]),
        ("--new", {"required": True}, ["--new is now required"]),
        ("folder", {}, ["the argument folder is now required"]),
    ],
)
def test_flags_may_grow_but_not_change(name, options, breaks):
    def facts(name, **options):
        options = {"choices": [1, 2], "default": 1} | options
        return {name: interface.flag(argparse.ArgumentParser().add_argument(name, **options))}

    before = facts("--size")
    assert (
        list(flag_breaks(before, {} if options is None else before | facts(name, **options)))
        == breaks
    )
