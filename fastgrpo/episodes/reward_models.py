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
from fastgrpo.policy.tokens import for_whole_turns
from fastgrpo.rewards.wrappers import RewardFunction

Reward = RewardFunction | nn.Module | str

_BATCH_SIZE = 8


def as_functions(
    rewards: Any, tokenizers: Any, device: torch.device, template_kwargs: Mapping[str, Any]
) -> list[Any]:
    """The trainer's `reward_funcs`, one or several, with each model or model name made a function."""
    rewards = [] if rewards is None else _as_list(rewards)
    tokenizers = [None] * len(rewards) if tokenizers is None else _as_list(tokenizers)
    if len(tokenizers) != len(rewards):
        raise ValueError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} reward functions. "
            "Give one each, with None for a plain function."
        )
    return [
        RewardModel(reward, tokenizer, device, template_kwargs)
        if isinstance(reward, str | nn.Module)
        else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class RewardModel:
    """The reward is the model's first logit for the prompt and the completion together."""

    def __init__(
        self,
        model: str | nn.Module,
        tokenizer: PreTrainedTokenizerBase | None,
        device: torch.device,
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self.model: Any = model
        if isinstance(model, str):
            with only_safetensors(model, "Load it yourself, and pass the model."):
                self.model = AutoModelForSequenceClassification.from_pretrained(
                    model,
                    num_labels=1,
                    use_safetensors=True,
                    trust_remote_code=False,
                    **without_hub_kernels(),
                )
        source: str = getattr(self.model.config, "name_or_path", "")
        if tokenizer is None and not source:
            raise ValueError(
                "A reward model that was not loaded by name needs its tokenizer in reward_processing_classes."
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
        wholes = map(self._joined, prompts, completions)
        texts = [
            whole
            if isinstance(whole, str)
            else self.tokenizer.apply_chat_template(
                whole, tokenize=False, **for_whole_turns(self.template_kwargs)
            )
            for whole in wholes
        ]
        rewards = []
        # The model scores the last token that is not padding.
        with replaced(
            self.model.config.get_text_config(), pad_token_id=self.tokenizer.pad_token_id
        ):
            for start in range(0, len(texts), _BATCH_SIZE):
                inputs = self.tokenizer(
                    texts[start : start + _BATCH_SIZE],
                    return_tensors="pt",
                    padding=True,
                    padding_side="right",
                    add_special_tokens=False,
                )
                rewards += self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()
        return rewards

    def _joined(self, prompt: Any, completion: Any) -> Any:
        if isinstance(prompt, str) or not self.template_kwargs.get("continue_final_message"):
            return prompt + completion
        return [
            *prompt[:-1],
            prompt[-1] | {"content": prompt[-1]["content"] + completion[0]["content"]},
            *completion[1:],
        ]
