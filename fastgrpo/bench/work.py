"""The work that every contender gets: a model, an adapter, a prompt and a group of rollouts."""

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
_SHORTEST = 60
_LONGEST = 200


@dataclass(frozen=True)
class Work:
    model: str
    adapter: str
    prompt_ids: list[int]
    completion_ids: list[list[int]]  # for the update
    new_tokens: int  # in each sampled completion

    @property
    def rewards(self) -> list[float]:
        """No reward equals the group's mean, so no library can skip a row."""
        return [float(index % 2) for index in range(len(self.completion_ids))]

    def prompts(self, rows: int) -> list[list[int]]:
        """One prompt per group. Each is a rotation of the first, so none shares a prefix."""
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
    if model in SHAPES:
        model = _save_random_model(folder / "model", model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, **without_mistral_format())
    if data:
        prompt, completions = _real_rollouts(data, tokenizer, prompt_tokens)
    else:
        prompt, completions = _random_rollouts(tokenizer, prompt_tokens)
    if completion_tokens:
        completions = [_resized(ids, completion_tokens) for ids in completions]
    adapter = save_adapter(folder / "adapter", model)
    return Work(model, adapter, prompt, completions, completion_tokens or _LONGEST)


def _resized(ids: list[int], length: int) -> list[int]:
    """Cuts or repeats a completion to `length` tokens. It keeps its end token."""
    *body, end = ids
    repeated = body * length
    return [*repeated[: length - 1], end]


def _save_random_model(folder: Path, shape: str) -> str:
    config = config_of(shape)
    device = default_device()
    torch.manual_seed(0)
    with device:
        dtype = dtype_keyword(choose_dtype(None, device, config))
        transformers.AutoModelForCausalLM.from_config(config, **dtype).save_pretrained(folder)
    vocabulary = {f"t{index}x": index for index in range(config.vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, "t0x"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="t0x",
        eos_token="t2x",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    return str(folder)


def save_adapter(folder: Path, model: str, seed: int = 0, b_std: float = 1e-3) -> str:
    """By default the B matrices are not zero, so that every matrix has a gradient to compare."""
    loader = auto_class(transformers.AutoConfig.from_pretrained(model))
    base = loader.from_pretrained(model, **without_hub_kernels(**dtype_keyword(torch.bfloat16)))
    torch.manual_seed(seed)
    ignore_old_torchao()
    settings = {"r": RANK, "lora_alpha": RANK, "target_modules": None}
    adapted = adapters.attach(base, adapters.lora_config(base, settings, Parts()))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=b_std)
    adapted.save_pretrained(folder)
    return str(folder)


def _random_rollouts(
    tokenizer: transformers.PreTrainedTokenizerBase, prompt_tokens: int
) -> tuple[list[int], list[list[int]]]:
    generator = random.Random(0)
    ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    lengths = range(_SHORTEST, _LONGEST + 1, (_LONGEST - _SHORTEST) // (GROUP_SIZE - 1))
    completions = [
        [*generator.choices(ordinary, k=length - 1), tokenizer.eos_token_id] for length in lengths
    ]
    return generator.choices(ordinary, k=prompt_tokens), completions


def _real_rollouts(
    data: str, tokenizer: transformers.PreTrainedTokenizerBase, prompt_tokens: int
) -> tuple[list[int], list[list[int]]]:
    """The prompt whose length is nearest the target, and the first answers of a usual length."""
    rows = load_prompts(data)
    if tokenizer.chat_template:
        prompts = [encode(row["prompt"], tokenizer, {}) for row in rows.as_chat()]
    else:
        prompts = [encode(str(row["prompt"]), tokenizer, {}) for row in rows]
    completions = []
    for row in rows:
        answer = tokenizer.encode(str(row.get("answer", "")), add_special_tokens=False)
        completion = [*answer, tokenizer.eos_token_id]
        if _SHORTEST <= len(completion) <= _LONGEST:
            completions.append(completion)
    if len(completions) < GROUP_SIZE:
        raise ValueError(
            f"{data} has {len(completions)} answers of {_SHORTEST} to {_LONGEST} tokens, and the "
            f"benchmark needs {GROUP_SIZE}. Give a file of worked solutions, such as GSM8K, or "
            "leave out --data."
        )
    prompt = min(prompts, key=lambda ids: abs(len(ids) - prompt_tokens))
    return list(prompt), completions[:GROUP_SIZE]
