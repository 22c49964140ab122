"""The work that every contender gets: a model, a starting adapter, and one group of fixed rollouts."""

import dataclasses
import json
import random
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, models

from fastgrpo.data.rows import as_chat, load_rows
from fastgrpo.model.tokens import encode_chat, encode_text
from fastgrpo.patches.loading import dtype_keyword

GROUP_SIZE = 8
RANK = 16
_PROMPT_TOKENS = 150
_SHORTEST, _LONGEST = 60, 200
_SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Work:
    model: str
    adapter: str
    prompt_ids: list[int]
    completion_ids: list[list[int]]

    @property
    def rewards(self) -> list[float]:
        """None is the mean, so that no contender can skip a row."""
        return [float(index % 2) for index in range(len(self.completion_ids))]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Work":
        return cls(**json.loads(path.read_text()))


def prepare(folder: Path, model: str | None, data: str | None) -> Work:
    """With no `model`, random weights in SmolLM2-135M's shape. With no `data`, random tokens."""
    if data and not model:
        raise ValueError("--data needs --model, whose tokenizer turns the text into tokens. Give both, or neither.")
    model = model or _save_random_model(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rollouts = _real_rollouts(data, tokenizer) if data else _random_rollouts(tokenizer)
    return Work(model, _save_adapter(folder / "adapter", model), *rollouts)


def _save_random_model(folder: Path) -> str:
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMOLLM2_135M)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"<{index}>": index for index in range(_SMOLLM2_135M["vocab_size"])}, "<0>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<2>").save_pretrained(
        folder
    )
    return str(folder)


def _save_adapter(folder: Path, model: str) -> str:
    """Its B matrices are not zero, so that every matrix has a gradient to compare."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, **dtype_keyword(torch.bfloat16))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=1e-3)
    adapted.save_pretrained(folder)
    return str(folder)


def _random_rollouts(tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[list[int], list[list[int]]]:
    generator, ordinary = random.Random(0), sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    lengths = range(_SHORTEST, _LONGEST + 1, (_LONGEST - _SHORTEST) // (GROUP_SIZE - 1))
    completions = [[*generator.choices(ordinary, k=length - 1), tokenizer.eos_token_id] for length in lengths]
    return generator.choices(ordinary, k=_PROMPT_TOKENS), completions


def _real_rollouts(data: str, tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[list[int], list[list[int]]]:
    """The prompt whose length is nearest to the target, and the first answers whose lengths are in range."""
    rows = load_rows(data)
    if tokenizer.chat_template:
        prompts = [encode_chat(row["prompt"], tokenizer, {}) for row in as_chat(rows, None)]
    else:
        prompts = [encode_text(str(row["prompt"]), tokenizer) for row in rows]
    answers = (tokenizer.encode(str(row.get("answer", "")), add_special_tokens=False) for row in rows)
    completions = [[*ids, tokenizer.eos_token_id] for ids in answers if _SHORTEST <= len(ids) + 1 <= _LONGEST]
    if len(completions) < GROUP_SIZE:
        raise ValueError(
            f"{data} has {len(completions)} answers of {_SHORTEST} to {_LONGEST} tokens, and the benchmark needs "
            f"{GROUP_SIZE}. Give a file of worked solutions, such as GSM8K, or leave out --data."
        )
    return list(min(prompts, key=lambda ids: abs(len(ids) - _PROMPT_TOKENS))), completions[:GROUP_SIZE]
