"""On the same sampled turns, tools and environments give TRL's tokens, messages, metrics and gradient."""

import re
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest

import fastgrpo
from fastgrpo.episodes.chat import Chat
from tests import bpe, tiny
from tests.device import DEVICE
from tests.episodes import stage
from tests.episodes.stage import END, ROWS, add, call, lengths
from tests.training.runs import SETTINGS, Spy, logs, moved

pytestmark = pytest.mark.newest


def template(name):
    import trl

    return (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()


async def shout(text: str) -> str:
    """Shouts.

    Args:
        text: What to shout.
    """
    return text.upper() + "."


class Counter:
    def reset(self, answer=0, **_):
        self.total = answer
        return f" Start at {answer}."

    def add(self, a: int, b: int) -> dict:
        """Adds to the total.

        Args:
            a: One number.
            b: Another.
        """
        self.total += a + b
        return {"total": self.total}

    def get_reward(self):
        return self.total / 7


class Silent:
    def reset(self, **_):
        return None

    async def get_reward(self):
        return 0.25


def script(context, member):
    """Plain answers, several calls at once, wrong calls, a malformed one, and one that goes on to the limit."""
    task, turn = (
        int(re.search(r"Task (\d)", context)[1]),
        context.count("<|im_start|>assistant") - 1,
    )
    turns = [
        ["It is 3."],
        ["<think>\nhm\n</think>\n\n" + call("add", a=task, b=2), call("shout", text="hi"), "Done."],
        [
            call("add", a=1, b=1) + "\n" + call("add", a=2, b=2),
            call("add", c=1),
            call("other"),
            "Oh.",
        ],
        ['<tool_call>{"name": </tool_call>'] if task % 2 else [call("add", a=turn, b=1)] * 99,
    ][member]
    return turns[turn] + END


@pytest.mark.parametrize(
    ("name", "agent", "settings"),
    [
        ("qwen2_5", {"tools": [add, shout]}, {"max_completion_length": 400}),
        (
            "qwen3",
            {"tools": [add, shout]},
            {"max_tool_calling_iterations": 2, "beta": 0.3, "loss_type": "grpo"},
        ),
        (
            "qwen3",
            {"tools": [add]},
            {"max_completion_length": 120, "mask_truncated_completions": True},
        ),
        (
            "qwen3",
            {"tools": [shout], "environment_factory": Counter},
            {"max_tool_calling_iterations": 3},
        ),
        (
            "qwen2_5",
            {"environment_factory": {"a": Counter, "b": Silent}},
            {"max_tool_calling_iterations": 1},
        ),
    ],
)
def test_the_gradient_is_trls(folder, model, tmp_path, says, name, agent, settings):
    import datasets
    import trl

    rows = [row | {"environment": "ab"[row["answer"] % 2]} for row in ROWS]
    settings = {"max_steps": 2, "max_completion_length": 400} | settings
    model.save_pretrained(tmp_path / "start")
    plain = peft.PeftModel.from_pretrained(
        tiny.plain(folder).to(DEVICE), tmp_path / "start", is_trainable=True
    )
    says(script)
    spies, own = [Spy(lengths), Spy(lengths)], {"processing_class": stage.tokenizer(template(name))}
    ours = stage.trainer_for(
        model, tmp_path / "ours", spies[0], rows, agent=agent | own, **settings
    )
    fastgrpo.unpatch()
    args = trl.GRPOConfig(output_dir=str(tmp_path / "trl"), bf16=False, **SETTINGS | settings)
    tokenizer, members = stage.tokenizer(template(name)), {}
    data = datasets.Dataset.from_list(rows)
    theirs = trl.GRPOTrainer(plain, spies[1], args, data, processing_class=tokenizer, **agent)

    def generate(prompt_ids, *_, **__):
        """A later turn's member is known by its tokens so far, since the members' first turns all differ."""
        completions = []
        for index, ids in enumerate(prompt_ids):
            context = tokenizer.decode(ids)
            is_first = context.count("<|im_start|>assistant") == 1
            member = (
                index % 4
                if is_first
                else next(m for start, m in members.items() if context.startswith(start))
            )
            text = script(context, member)
            members[context + text] = member
            completions.append(tokenizer.encode(text)[: args.max_completion_length])
        return completions, None, None

    theirs._generate_single_turn = generate
    assert tiny.distance(moved(ours), moved(theirs)) < 1e-3
    for mine, expected in zip(*(spy.calls for spy in spies), strict=True):
        for key in ("completion_ids", "prompts", "completions"):
            assert mine[key] == expected[key], key
        assert list(map(type, mine.get("environments", ()))) == list(
            map(type, expected.get("environments", ()))
        )
    for mine, expected in zip(logs(ours), logs(theirs), strict=True):
        names = [name for name in expected if name.startswith(("tools/", "reward", "completions/"))]
        assert {name: mine[name] for name in names} == pytest.approx(
            {name: expected[name] for name in names}, rel=1e-5
        )
        assert mine["tools/call_frequency"] > 0


FAMILIES = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_coder": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "lfm2_2_5": ["<|im_end|>"],
}


def chat_of(name):
    tokenizer, text = bpe.tokenizer("qwen"), template(name)
    special = {*re.findall(r"<\|\w+\|>", text), *FAMILIES[name]}
    tokenizer.add_special_tokens(
        {"eos_token": FAMILIES[name][0], "additional_special_tokens": sorted(special)}
    )
    tokenizer.chat_template = text
    return Chat(tokenizer, {}, set(tokenizer.convert_tokens_to_ids(FAMILIES[name])))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_has_trls_tokens_in_each_family(name):
    import trl
    from trl.chat_template_utils import get_training_chat_template

    chat, results = chat_of(name), [{"role": "tool", "name": "add", "content": "It is 3."}]
    tokenizer = chat.tokenizer
    theirs = SimpleNamespace(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        _is_vlm=False,
        chat_template_kwargs={},
        chat_template=get_training_chat_template(tokenizer),
        eos_token_ids=chat.eos_ids,
    )
    assert list(
        chat.ids_between_turns(results, is_closed=True)
    ) == trl.GRPOTrainer._get_tool_suffix_ids(theirs, results)


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen3", "llama3_1", "gemma3", "phi4", "glm4moe", "mistral"]
)
def test_an_observation_continues_the_conversation_as_the_template_would(name):
    tokenizer, text = bpe.tokenizer("qwen"), template(name)
    special = sorted({*re.findall(r"<\|\w+\|>|<\w+_of_turn>", text)})
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.chat_template = text
    chat, reply = (
        Chat(tokenizer, {}, {tokenizer.eos_token_id}),
        {"role": "user", "content": "Go on."},
    )
    whole = chat.render(
        [*ROWS[0]["prompt"], {"role": "assistant", "content": "North"}, reply],
        add_generation_prompt=True,
    )
    assert (
        tokenizer.decode(chat.ids_between_turns([reply], is_closed=False))
        == whole.partition("North")[2]
    )
