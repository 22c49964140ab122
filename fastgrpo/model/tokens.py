"""From text and chat messages to token ids, in one way for generation and for training."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastgrpo.rollout.types import TokenIds

Messages = Sequence[Mapping[str, Any]]


def encode(prompt: str | Messages, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> TokenIds:
    """A conversation is encoded up to the assistant's next turn. With `continue_final_message`, its last stays open."""
    if isinstance(prompt, str):  # Text that a chat template has already opened with BOS gets no second one.
        has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        return tuple(tokenizer.encode(prompt, add_special_tokens=not has_bos))
    if not tokenizer.chat_template and "chat_template" not in template_kwargs:
        raise ValueError(
            "The prompts are chat messages, and this tokenizer has no chat template. "
            "Use an instruction-tuned model, set tokenizer.chat_template, or give the prompts as strings."
        )
    options = {"add_generation_prompt": not template_kwargs.get("continue_final_message"), **template_kwargs}
    text = tokenizer.apply_chat_template(prompt, tokenize=False, **options)
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> int | None:
    """The special token with which the chat template closes an answer. A base model may not list it as an EOS."""
    answer = "The answer ends here."
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": answer}]
    options = for_whole_turns(template_kwargs)
    _, _, ending = tokenizer.apply_chat_template(messages, tokenize=False, **options).rpartition(answer)
    special = {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return next((index for text, index in special.items() if ending.lstrip().startswith(text)), None)


def for_whole_turns(template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The template's keywords for a conversation whose last message has ended."""
    return {name: value for name, value in template_kwargs.items() if name != "continue_final_message"}
