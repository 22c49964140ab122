"""Lists the names, keywords, defaults and flags that a release has and that its user docs show.

Run it as a file, so that `fastgrpo`, `tests` and the docs all come from the release's checkout:

    PYTHONPATH=CHECKOUT python tests/release/interface.py tests/release/COMMIT/interface.json

The docs show a name or a flag if it appears in their code. They show a keyword if it appears in a
section that also names its function, and a default if that section's text or tables give it.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import sys
import tempfile
from collections import Counter
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from transformers import TrainingArguments

import fastgrpo
import fastgrpo.environments
import fastgrpo.kernels
import fastgrpo.rewards
from tests import tiny

MODULES = (fastgrpo, fastgrpo.rewards, fastgrpo.environments, fastgrpo.kernels)
DEVELOPERS_PAGES = ("architecture.md", "contributing.md")
COMMANDS = ("", "train", "eval", "chat", "compare", "export", "doctor", "plan", "bench")
FLAGS_WITH_CHOICES = ("--engine", "--parts", "--peers", "--recipe", "--reward", "--task", "--to")
# These take `**kwargs`, but the docs offer no keywords beyond those that they list.
ALL_KEYWORDS_LISTED = ("ask", "train")
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"
BLOCK = re.compile(r"```\w*\n(.*?)```", re.DOTALL)


@dataclasses.dataclass
class Section:
    """The text under one heading, or a whole example or notebook."""

    text: str
    blocks: list[str]

    @property
    def spans(self):
        return re.findall(r"`([^`]+)`", self.text)

    @property
    def code(self):
        return "\n".join(self.spans + self.blocks)

    @property
    def names(self):
        """A flag counts too, since `load_prompts` "takes the same options as keywords"."""
        flags = [flag[2:].replace("-", "_") for flag in re.findall(FLAG, self.code)]
        return {*re.findall(r"\w+", self.code), *flags}

    def shows_default(self, name, default):
        """As in the text `name=default`, or in the cell after the name in a table."""
        shown = re.findall(rf"\b{name}=(\([^)]*\)|[^,)\s]+)", "\n".join(self.spans))
        shown += re.findall(rf"^\| `{name}` \| `?([^|`]+?)`? \|", self.text, re.MULTILINE)
        return any(literal(text) == default for text in shown)


def literal(text):
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def read_docs(root):
    sections = []
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        if page.name in DEVELOPERS_PAGES:
            continue
        for text in re.split(r"\n(?=##+ )", page.read_text()):
            sections.append(Section(BLOCK.sub("", text), BLOCK.findall(text)))
    for example in sorted(root.glob("examples/*.*")):
        sections.append(Section("", [example.read_text()]))
    for notebook in sorted(root.glob("notebooks/*.ipynb")):
        cells = {"markdown": [], "code": []}
        for cell in json.loads(notebook.read_text())["cells"]:
            cells[cell["cell_type"]].append("".join(cell["source"]))
        sections.append(Section("\n".join(cells["markdown"]), cells["code"]))
    return sections


def positional_counts(sections):
    """The most arguments that the docs pass by position, by the last name of what they call."""
    counts = Counter()
    for section in sections:
        for code in section.spans + section.blocks:
            try:
                tree = ast.parse(code.replace(", ...)", ")").removeprefix("@"))
            except SyntaxError:  # a shell command, or YAML
                continue
            for call in ast.walk(tree):
                if isinstance(call, ast.Call):
                    name = ast.unparse(call.func).rpartition(".")[2]
                    counts[name] = max(counts[name], len(call.args))
    return counts


def examples(folder):
    """One object of each kind that a program gets from fastgrpo. Each listed name starts at one."""
    model = tiny.load(folder)
    params = fastgrpo.SamplingParams(max_tokens=2, ignore_eos=True, seed=0)
    (request_output,) = model.fast_generate("a", params)
    rows = fastgrpo.load_prompts([{"prompt": "a"}, {"prompt": "b"}])
    rewards = [fastgrpo.rewards.length_penalty, fastgrpo.rewards.tag_format]
    evaluation = fastgrpo.evaluate(model, rewards, rows, num_generations=4, max_completion_length=2)
    answers = fastgrpo.ask(
        model,
        "a",
        system_prompt="b",
        max_completion_length=2,
        temperature=0,
        image=None,
        tools=None,
    )
    return SimpleNamespace(
        fastgrpo=fastgrpo,
        base_model=fastgrpo.FastModel.from_pretrained(folder, load_in_4bit=False)[0],
        model=model,
        rows=rows,
        request_output=request_output,
        completion_output=request_output.outputs[0],
        evaluation=evaluation,
        estimate=evaluation.base["reward"],
        answers=answers,
    )


def is_ours(value):
    """Whether fastgrpo defines this class, function, method or partial."""
    module = getattr(getattr(value, "func", value), "__module__", None) or ""
    return module.partition(".")[0] == "fastgrpo"


def own_methods(cls):
    """The methods that fastgrpo defines on this class, and not those that it only inherits."""
    names = [name for name in dir(cls) if not name.startswith("_")]
    return [name for name in names if callable(getattr(cls, name)) and is_ours(getattr(cls, name))]


def public_names(objects):
    for module in MODULES:
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            yield path
            value = getattr(module, name)
            if inspect.isclass(value) and value is not fastgrpo.GRPOConfig:
                yield from (f"{path}.{method}" for method in own_methods(value))
    for name, value in sorted(vars(objects.base_model).items()):
        if not name.startswith("_") and callable(value) and is_ours(value):
            yield from (f"base_model.{name}", f"model.{name}")
    yield from ("rows.as_chat", "rows.hold_out")
    for kind in ("request_output", "completion_output", "evaluation", "estimate", "answers"):
        yield from (f"{kind}.{field.name}" for field in dataclasses.fields(getattr(objects, kind)))


def parameters_of(function):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    return parameters


def documented_call(function, sections, positional_count):
    """How the docs let a program call this function. `sections` are those that name it."""
    call = {"by position": [], "by keyword": [], "required": [], "defaults": {}}
    for index, (name, parameter) in enumerate(parameters_of(function).items()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            call["other keywords"] = getattr(function, "__name__", None) not in ALL_KEYWORDS_LISTED
            continue
        if parameter.default is parameter.empty:
            call["required"].append(name)
        elif any(section.shows_default(name, parameter.default) for section in sections):
            call["defaults"][name] = repr(parameter.default)
        if index < positional_count and parameter.kind is not parameter.KEYWORD_ONLY:
            call["by position"].append(name)
        is_shown = any(name in section.names for section in sections)
        if is_shown and parameter.kind is not parameter.POSITIONAL_ONLY:
            call["by keyword"].append(name)
    return {kind: found for kind, found in call.items() if found}


def default_config():
    return fastgrpo.GRPOConfig(output_dir="out", use_cpu=True)


def documented_config(sections, names):
    """The fields that the docs name, and the defaults that they give or say are TRL's."""
    config = default_config()
    fields = [field.name for field in dataclasses.fields(config)]
    (reference,) = [section for section in sections if section.text.startswith("## GRPOConfig")]
    as_in_trl = Section(reference.text.partition("These fields are our own")[0], []).names
    corrections = [name for name in fields if name.startswith("vllm_importance_sampling_")]

    defaults = {}
    for name in fields:
        default = getattr(config, name)
        is_given = any(section.shows_default(name, default) for section in sections)
        is_trls = name in as_in_trl and name not in TrainingArguments.__dataclass_fields__
        if is_given or is_trls or name in corrections:
            defaults[name] = repr(default)
    # These two are Unsloth's, and what the config holds for them is private.
    for name in ("warmup_ratio", "vllm_sampling_params"):
        defaults.pop(name, None)
    shown = [name for name in fields if name in names or name in corrections]
    return shown, defaults


def output_of(*arguments):
    """All that `fastgrpo` prints with these arguments. It runs in this process."""
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["fastgrpo", *arguments]),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("fastgrpo", run_name="__main__")
    return printed.getvalue()


def help_of(command):
    with mock.patch.dict(os.environ, COLUMNS="1000"):  # so that no flag is broken at a hyphen
        return output_of(*command.split(), "--help")


def words(text):
    return set(re.findall(r"[\w-]+", text))


def documented_flags(command, code):
    """The command's flags that appear in the docs' code, and such choices as `--parts step`."""
    # Other programs have flags too, such as `accelerate launch --cpu`.
    ours = "\n".join(re.findall(r"^(?: *--|.*\bfastgrpo ).*", code, re.MULTILINE))
    text = help_of(command)
    listed = "\n".join(re.findall(r"^  -.*?(?=  |$)", text, re.MULTILINE))
    flags = set(re.findall(FLAG, ours)) & words(listed)
    for flag in flags & set(FLAGS_WITH_CHOICES):
        values = " ".join(re.findall(rf"{flag}((?: [a-z][\w-]*)+)", ours))
        choices = words(values) & words(text) - {"for"}  # as in "--to q8_0 for llama.cpp"
        flags |= {f"{flag} {choice}" for choice in choices}
    return sorted(flags)


class TrainerAskedFor(BaseException):
    """Carries the trainer's arguments out of a command, and so ends it before it trains."""


def train_config(folder, *flags):
    """The config that `fastgrpo train` gives the trainer. It writes into the working folder."""

    def stop(*args, **kwargs):
        raise TrainerAskedFor(*args, *kwargs.values())

    Path("rows.jsonl").write_text('{"prompt": "a", "answer": "1"}\n')
    try:
        with mock.patch.object(fastgrpo.GRPOTrainer, "__init__", stop):
            printed = output_of("train", "--model", folder, "--data", "rows.jsonl", *flags)
    except TrainerAskedFor as call:
        (config,) = [value for value in call.args if isinstance(value, fastgrpo.GRPOConfig)]
        return config
    raise AssertionError(f"`fastgrpo train` made no trainer:\n{printed}")


def documented_train_defaults(folder, sections):
    (table,) = [section for section in sections if "Default in fastgrpo" in section.text]
    names = re.findall(r"^\| `(\w+)` \|", table.text, re.MULTILINE)
    config = train_config(folder)
    return {name: getattr(config, name) for name in names if hasattr(config, name)}


def describe(folder, sections):
    objects = examples(folder)
    code = "\n".join(section.code for section in sections)
    names = set().union(*(section.names for section in sections))
    counts = positional_counts(sections)

    paths = []
    calls = {}
    for path in public_names(objects):
        name = path.rpartition(".")[2]
        if name not in names:
            continue
        paths.append(path)
        value = attrgetter(path)(objects)
        if callable(value) and value is not fastgrpo.GRPOConfig:
            about_it = [
                each for each in sections if re.search(rf"\b{name}\b", each.text + each.code)
            ]
            calls[path] = documented_call(value, about_it, counts[name])

    fields, defaults = documented_config(sections, names)
    return {
        "names": paths,
        "calls": calls,
        "estimates": [name for name in objects.evaluation.base if name in code],
        "config fields": fields,
        "config defaults": defaults,
        "train defaults": documented_train_defaults(folder, sections),
        "flags": {command: documented_flags(command, code) for command in COMMANDS},
    }


def as_json(parts):
    """JSON with one entry on each line, which is easy to read and to search."""
    texts = []
    for title, entries in parts.items():
        if isinstance(entries, dict):
            lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
            opening, closing = "{}"
        else:
            lines = map(json.dumps, entries)
            opening, closing = "[]"
        body = ",\n    ".join(lines)
        texts.append(f'  "{title}": {opening}\n    {body}\n  {closing}')
    return "{\n" + ",\n".join(texts) + "\n}\n"


if __name__ == "__main__":
    print(f"Listing {fastgrpo.__file__}")
    target = Path(sys.argv[1]).resolve()
    docs = read_docs(Path(fastgrpo.__file__).parents[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        target.write_text(as_json(describe(tiny.save("base"), docs)))
