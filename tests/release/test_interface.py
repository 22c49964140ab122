"""A program that follows the latest release's user docs keeps working, or the changelog says how.

Whatever those docs do not show may change freely.
"""

import dataclasses
import importlib
import json
from operator import attrgetter
from pathlib import Path

import pytest
from transformers import Trainer, TrainingArguments

import fastgrpo
from tests.release import LATEST_RELEASE, interface

STORED = json.loads((LATEST_RELEASE / "interface.json").read_text())
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"

# The deliberate breaks since the release. The changelog must hold each key, with its upgrade step.
# The values are what the tests below then let go, in the words in which they would report it.
BREAKS = {
    "probe_generations": ["GRPOConfig(probe_generations)"],
    "--model": ["fastgrpo eval --model", "fastgrpo chat --model", "fastgrpo export --model"],
    "--count": ["fastgrpo bench --count"],
    "python -m benchmarks": [
        "fastgrpo bench --parts agents",
        "fastgrpo bench --parts ahead",
        "fastgrpo bench --parts images",
        "fastgrpo bench --parts learning",
        "fastgrpo bench --config",
        "fastgrpo bench --judge-seconds",
        "fastgrpo bench --run-minutes",
        "fastgrpo bench --seeds",
        "fastgrpo bench --settings",
        "fastgrpo bench --target",
        "fastgrpo bench --task",
        "fastgrpo bench --task largest",
        "fastgrpo bench --task last-word",
        "fastgrpo bench --tool-seconds",
        "fastgrpo bench --trl-settings",
    ],
    # Changed defaults. Where the docs gave no value, there is nothing to let go.
    "learning_rate": ["GRPOConfig(learning_rate=1e-06)"],
    "logging_steps": [],
    "save_steps": [],
    "per_device_eval_batch_size": [],
    "output_dir": [],
    "report_to": [],
    "--lora-alpha": [],
    "--engine": [],
}


def unannounced(breaks):
    announced = set().union(*BREAKS.values())
    return [each for each in breaks if each not in announced]


@pytest.fixture(scope="module")
def objects(folder_of):
    return interface.examples(folder_of())


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call_breaks(call, function):
    """Says why the documented `call` might fail with this function, or mean something else."""
    positions = []
    keywords = []
    required = []
    takes_other_keywords = False
    parameters = interface.parameters_of(function)
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_other_keywords = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                positions.append(name)
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                keywords.append(name)
            if parameter.default is parameter.empty:
                required.append(name)

    for index, name in enumerate(call.get("by position", [])):
        # An argument that is given only by position may get another name.
        has_moved = name in parameters and positions[index : index + 1] != [name]
        if has_moved or index >= len(positions):
            yield f"{name} is no longer argument {index + 1}"
    for name in call.get("by keyword", []):
        if name not in keywords:
            yield f"{name} is no longer a keyword"
    for name, default in call.get("defaults", {}).items():
        if name in parameters and repr(parameters[name].default) != default:
            yield f"{name} no longer defaults to {default}"
    were_required = call.get("required", [])
    for name in required:
        if name not in were_required and name not in positions[: len(were_required)]:
            yield f"{name} is now required"
    if call.get("other keywords") and not takes_other_keywords:
        yield "other keywords are no longer taken"


def flag_breaks(command, flags):
    """A flag with a choice, such as `--parts step`, needs both of its words in the help."""
    words = interface.words(interface.help_of(command))
    return [f"fastgrpo {command} {flag}" for flag in flags if not words.issuperset(flag.split())]


@pytest.mark.parametrize("name", BREAKS)
def test_the_changelog_names_each_deliberate_break(name):
    assert name in CHANGELOG.read_text()


def test_every_name_is_still_there(objects):
    breaks = []
    for name in STORED["names"]:
        try:
            attrgetter(name)(objects)
        except AttributeError:
            breaks.append(name)
    assert unannounced(breaks) == []


@pytest.mark.parametrize("module", [module.__name__ for module in interface.MODULES])
def test_every_name_is_still_exported(module):
    names = [name for name in STORED["names"] if name.rpartition(".")[0] == module]
    exported = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    assert names
    assert unannounced(name for name in names if name not in exported) == []


def test_every_function_and_method_takes_the_same_calls(objects):
    breaks = []
    for name in unannounced(STORED["calls"]):
        function = attrgetter(name)(objects)
        breaks += [f"{name}: {why}" for why in call_breaks(STORED["calls"][name], function)]
    assert unannounced(breaks) == []


def test_an_evaluation_keeps_its_estimates(objects):
    evaluation = objects.evaluation
    for estimates in (evaluation.base, evaluation.adapter, evaluation.change):
        assert set(STORED["estimates"]) <= set(estimates)


def test_the_classes_still_extend_those_of_transformers():
    assert issubclass(fastgrpo.GRPOTrainer, Trainer)
    assert issubclass(fastgrpo.GRPOConfig, TrainingArguments)


def test_the_config_keeps_its_fields_and_defaults():
    config = interface.default_config()
    fields = [field.name for field in dataclasses.fields(config) if field.init]
    breaks = [f"GRPOConfig({name})" for name in STORED["config fields"] if name not in fields]
    for name, default in STORED["config defaults"].items():
        if name in fields and repr(getattr(config, name)) != default:
            breaks.append(f"GRPOConfig({name}={default})")
    assert unannounced(breaks) == []


@pytest.mark.parametrize("command", STORED["flags"])
def test_every_command_keeps_its_flags(command):
    assert unannounced(flag_breaks(command, STORED["flags"][command])) == []


def test_the_check_of_flags_notices_one_that_is_gone():
    flags = ["--to", "--to lora", "--to floppy", "--t", "--no-such-flag"]
    assert flag_breaks("export", flags) == [f"fastgrpo export {flag}" for flag in flags[2:]]


def test_train_has_a_flag_for_each_field_of_the_config():
    """The help leaves most of transformers' fields out, so this asks the parser."""

    def is_unknown(flag):
        # The second flag stops the command, if the first does not.
        return f"{flag!r} is not a setting" in interface.output_of("train", flag, "--no-such-flag")

    assert is_unknown("--no_such_field")
    fields = [field.name for field in dataclasses.fields(fastgrpo.GRPOConfig) if field.init]
    assert [name for name in fields if is_unknown(f"--{name}")] == []


def test_train_takes_flags_with_hyphens_or_underscores(folder_of, in_an_empty_folder):
    flags = ["--eval-strategy", "steps", "--eval_steps", "5", "--num_generations", "2"]
    config = interface.train_config(folder_of(), "--eval-data", "rows.jsonl", *flags)
    assert (config.eval_strategy, config.eval_steps, config.num_generations) == ("steps", 5, 2)


def test_train_keeps_its_defaults(folder_of, in_an_empty_folder):
    config = interface.train_config(folder_of())
    breaks = []
    for name, default in STORED["train defaults"].items():
        if getattr(config, name) != default:
            breaks.append(f"fastgrpo train {name}={default}")
    assert unannounced(breaks) == []


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda a, b=1, *, c=2, hidden=3, **more: 0, []),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: 0, []),
        (lambda a=0, b=1, c=2, **others: 0, []),
        (lambda z, b=1, *, c=2, **more: 0, []),
        (lambda a, b=1, *, c=5, **more: 0, []),
        (lambda a, b=1, **more: 0, ["c is no longer a keyword"]),
        (lambda a, d=3, b=1, *, c=2, **more: 0, ["b is no longer argument 2"]),
        (lambda a, *, b=1, c=2, **more: 0, ["b is no longer argument 2"]),
        (lambda a, b=1, /, *, c=2, **more: 0, ["b is no longer a keyword"]),
        (lambda a, b=5, *, c=2, **more: 0, ["b no longer defaults to 1"]),
        (lambda a, b=1, *, c, **more: 0, ["c is now required"]),
        (lambda a, b=1, *, c=2, d, **more: 0, ["d is now required"]),
        (lambda a, b=1, *, c=2: 0, ["other keywords are no longer taken"]),
    ],
)
def test_a_signature_may_change_only_where_the_docs_do_not_show_it(function, breaks):
    def released(a, b=1, *, c=2, hidden=3, **more):
        pass

    docs = [interface.Section("By default `b=1`.", ["released(0, 1, c=7)"])]
    count = interface.positional_counts(docs)["released"]
    call = interface.documented_call(released, docs, count)
    assert list(call_breaks(call, function)) == breaks
