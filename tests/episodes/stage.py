"""A tiny model with ChatML's tokens, and a way to put words in its mouth, since a random model calls no tools."""

import json

from fastgrpo.policy.engines import AutoEngine
from tests import bpe, tiny
from tests.training.runs import make_trainer

# Like Qwen3's, it drops the thoughts of earlier turns, so rendering the conversation again would change their tokens.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}{% endif %}"
)
END = "<|im_end|>"
ROWS = [
    {"prompt": [{"role": "user", "content": f"Task {number}."}], "answer": number}
    for number in range(4)
]


def tokenizer(template=TEMPLATE):
    result = bpe.tokenizer("qwen")
    result.add_special_tokens({"eos_token": END, "additional_special_tokens": ["<|im_start|>"]})
    result.add_tokens(
        [
            "<tool_call>",
            "</tool_call>",
            "<tool_response>",
            "</tool_response>",
            "<think>",
            "</think>",
        ]
    )
    result.chat_template = template
    return result


def save(folder):
    own = tokenizer()
    tiny.save(
        folder, vocab_size=len(own), max_position_embeddings=2048, eos_token_id=own.eos_token_id
    )
    own.save_pretrained(folder)
    return str(folder)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def by_turn(*texts):
    """A script in which every episode says `texts`, one in each turn."""
    return lambda context, _: (
        texts[min(context.count("<|im_start|>assistant"), len(texts)) - 1] + END
    )


def put_words_in_its_mouth(monkeypatch, script):
    """`script(context, member)` gives the text that the engine then "samples", for that member of a group."""

    def advance(engine, rows):
        for row in rows:
            text = script(engine.tokenizer.decode(row.all_ids), row.request.id % row.params.n)
            row.extend(
                (token, 0.0) for token in engine.tokenizer.encode(text, add_special_tokens=False)
            )

    monkeypatch.setattr(AutoEngine, "advance", advance)


def lengths(completion_ids, **_):
    return [sum(ids) % 11 / 5 for ids in completion_ids]


def trainer_for(model, folder, rewards=lengths, rows=ROWS, *, agent, **settings):
    defaults = {
        "max_steps": 1,
        "max_completion_length": 400,
        "vllm_importance_sampling_correction": False,
    }
    return make_trainer(model, folder, rewards, rows, agent, **defaults | settings)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def as_tool(function):
    """Gives a function without arguments the docstring that a tool needs."""
    function.__doc__ = "Does something."
    return function


class Countdown:
    """A game of `turns` moves, each of which earns a tenth of its length."""

    turns = 3

    def reset(self, seed, **row):
        self.seed, self.row, self.moves, self.is_closed = seed, row, [], False
        return f" Game {seed % 1000}."

    def step(self, text):
        self.moves.append(text)
        return f"{self.turns - len(self.moves)} left", len(text) / 10, len(self.moves) == self.turns

    def close(self):
        self.is_closed = True
