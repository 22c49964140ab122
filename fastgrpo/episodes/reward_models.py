"""A sequence-classification model as a reward function."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.loading import without_hub_kernels, without_mistral_format
from fastgrpo.policy.loading import only_safetensors
from fastgrpo.policy.tokens import for_whole_turns, is_continued
from fastgrpo.rewards.wrappers import RewardFunction

Reward = RewardFunction | nn.Module | str

_BATCH_SIZE = 8


def as_functions(
    rewards: Any, tokenizers: Any, device: torch.device, template_kwargs: Mapping[str, Any]
) -> list[Any]:
    """The trainer's `reward_funcs`, one or several, with each model or name made a function."""
    if rewards is None:
        rewards = []
    rewards = _as_list(rewards)
    if tokenizers is None:
        tokenizers = [None] * len(rewards)
    tokenizers = _as_list(tokenizers)
    if len(tokenizers) != len(rewards):
        raise ValueError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} reward "
            "functions. Give one each, with None for a plain function."
        )
    functions = []
    for reward, tokenizer in zip(rewards, tokenizers, strict=True):
        if isinstance(reward, str | nn.Module):
            reward = RewardModel(reward, tokenizer, device, template_kwargs)
        functions.append(reward)
    return functions


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


class RewardModel:
    """The reward is the model's first logit for the prompt and the completion together."""

    def __init__(
        self,
        model: str | nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        device: torch.device,
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self.model: Any = _load(model) if isinstance(model, str) else model
        source: str = getattr(self.model.config, "name_or_path", "")
        if tokenizer is None and not source:
            raise ValueError(
                "A reward model that was not loaded by name needs its tokenizer in "
                "reward_processing_classes."
            )
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **without_mistral_format()
        )
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if getattr(self.model, "hf_device_map", None) is None:
            self.model.to(device)
        self.model.eval()
        self.template_kwargs = template_kwargs
        self.__name__ = PurePath(source).name or type(self.model).__name__

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        texts = list(map(self._text, prompts, completions))
        rewards = []
        # The model scores the last token that is not padding.
        config = self.model.config.get_text_config()
        with replaced(config, pad_token_id=self.tokenizer.pad_token_id):
            for start in range(0, len(texts), _BATCH_SIZE):
                rewards += self._score(texts[start : start + _BATCH_SIZE])
        return rewards

    def _score(self, texts: list[str]) -> list[float]:
        inputs = self.tokenizer(
            texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
        )
        return self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        if is_continued(prompt, self.template_kwargs):
            continued = prompt[-1] | {"content": prompt[-1]["content"] + completion[0]["content"]}
            messages = [*prompt[:-1], continued, *completion[1:]]
        else:
            messages = prompt + completion
        options = for_whole_turns(self.template_kwargs)
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def _load(name: str) -> nn.Module:
    with only_safetensors(name, "Load it yourself, and pass the model."):
        return AutoModelForSequenceClassification.from_pretrained(
            name,
            num_labels=1,
            use_safetensors=True,
            trust_remote_code=False,
            **without_hub_kernels(),
        )
