"""The work that every contender gets: a model, a starting adapter, a prompt, and one group of fixed rollouts."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from fastgrpo.bench.shapes import SHAPES, config_of
from fastgrpo.data.rows import load_prompts
from fastgrpo.patches.architecture import auto_class
from fastgrpo.patches.loading import dtype_keyword, without_hub_kernels, without_mistral_format
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.policy import adapters
from fastgrpo.policy.precision import choose_dtype, default_device
from fastgrpo.policy.targets import Parts
from fastgrpo.policy.tokens import encode

GROUP_SIZE = 8
RANK = 16
PROMPT_TOKENS = 150
_SHORTEST, _LONGEST = 60, 200


@dataclass(frozen=True)
class Work:
    model: str
    adapter: str
    prompt_ids: list[int]
    completion_ids: list[list[int]]  # for the update
    new_tokens: int  # in each sampled completion

    @property
    def rewards(self) -> list[float]:
        """No reward equals the group's mean, so no advantage is zero and no library can skip a row."""
        return [float(index % 2) for index in range(len(self.completion_ids))]

    def prompts(self, rows: int) -> list[list[int]]:
        """One prompt per group. Each is a rotation of the first, so they are equally long and share no prefix."""
        shifts = (group % len(self.prompt_ids) for group in range(rows // GROUP_SIZE))
        return [self.prompt_ids[shift:] + self.prompt_ids[:shift] for shift in shifts]


def prepare(
    folder: Path,
    model: str,
    data: str | None,
    prompt_tokens: int = PROMPT_TOKENS,
    completion_tokens: int | None = None,
) -> Work:
    """A `model` that names a shape gets random weights. With no `data`, the tokens are random."""
    if data and model in SHAPES:
        raise ValueError(
            "--data needs a real --model, whose tokenizer encodes the text. Give both, or neither."
        )
    model = _save_random_model(folder / "model", model) if model in SHAPES else model
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, **without_mistral_format())
    prompt, completions = (
        _real_rollouts(data, tokenizer, prompt_tokens)
        if data
        else _random_rollouts(tokenizer, prompt_tokens)
    )
    if completion_tokens:
        completions = [
            [*(ids[:-1] * completion_tokens)[: completion_tokens - 1], ids[-1]]
            for ids in completions
        ]
    adapter = save_adapter(folder / "adapter", model)
    return Work(model, adapter, prompt, completions, completion_tokens or _LONGEST)


def _save_random_model(folder: Path, shape: str) -> str:
    config, device = config_of(shape), default_device()
    torch.manual_seed(0)
    with device:
        dtype = dtype_keyword(choose_dtype(None, device, config))
        transformers.AutoModelForCausalLM.from_config(config, **dtype).save_pretrained(folder)
    words = Tokenizer(
        models.WordLevel({f"t{index}x": index for index in range(config.vocab_size)}, "t0x")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="t0x",
        eos_token="t2x",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    return str(folder)


def save_adapter(folder: Path, model: str, seed: int = 0, b_std: float = 1e-3) -> str:
    """By default the adapter's B matrices are not zero, so that every matrix has a gradient to compare."""
    loader = auto_class(transformers.AutoConfig.from_pretrained(model))
    base = loader.from_pretrained(model, **without_hub_kernels(**dtype_keyword(torch.bfloat16)))
    torch.manual_seed(seed)
    ignore_old_torchao()
    config = adapters.lora_config(
        base, {"r": RANK, "lora_alpha": RANK, "target_modules": None}, Parts()
    )
    adapted = adapters.attach(base, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=b_std)
    adapted.save_pretrained(folder)
    return str(folder)


def _random_rollouts(
    tokenizer: transformers.PreTrainedTokenizerBase, prompt_tokens: int
) -> tuple[list[int], list[list[int]]]:
    generator, ordinary = (
        random.Random(0),
        sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids)),
    )
    lengths = range(_SHORTEST, _LONGEST + 1, (_LONGEST - _SHORTEST) // (GROUP_SIZE - 1))
    completions = [
        [*generator.choices(ordinary, k=length - 1), tokenizer.eos_token_id] for length in lengths
    ]
    return generator.choices(ordinary, k=prompt_tokens), completions


def _real_rollouts(
    data: str, tokenizer: transformers.PreTrainedTokenizerBase, prompt_tokens: int
) -> tuple[list[int], list[list[int]]]:
    """The prompt whose length is nearest to the target, and the first answers whose lengths are in range."""
    rows = load_prompts(data)
    if tokenizer.chat_template:
        prompts = [encode(row["prompt"], tokenizer, {}) for row in rows.as_chat()]
    else:
        prompts = [encode(str(row["prompt"]), tokenizer, {}) for row in rows]
    answers = (
        tokenizer.encode(str(row.get("answer", "")), add_special_tokens=False) for row in rows
    )
    completions = [
        [*ids, tokenizer.eos_token_id] for ids in answers if _SHORTEST <= len(ids) + 1 <= _LONGEST
    ]
    if len(completions) < GROUP_SIZE:
        raise ValueError(
            f"{data} has {len(completions)} answers of {_SHORTEST} to {_LONGEST} tokens, and the benchmark needs "
            f"{GROUP_SIZE}. Give a file of worked solutions, such as GSM8K, or leave out --data."
        )
    return list(min(prompts, key=lambda ids: abs(len(ids) - prompt_tokens))), completions[
        :GROUP_SIZE
    ]
