"""From text and chat messages to token ids, in one way for generation and for training."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastgrpo.engine.types import TokenIds

Messages = Sequence[Mapping[str, Any]]
_PROBE = "Is this text kept?"


def encode(
    prompt: str | Messages, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]
) -> TokenIds:
    """A conversation is encoded up to the assistant's next turn. With `continue_final_message`, its last stays open."""
    if isinstance(
        prompt, str
    ):  # Text that a chat template has already opened with BOS gets no second one.
        has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        return tuple(tokenizer.encode(prompt, add_special_tokens=not has_bos))
    if not tokenizer.chat_template and "chat_template" not in template_kwargs:
        raise ValueError(
            "The prompts are chat messages, and this tokenizer has no chat template. Use an "
            "instruction-tuned model, set tokenizer.chat_template, or give the prompts as strings."
        )
    options = {
        "add_generation_prompt": not template_kwargs.get("continue_final_message"),
        **template_kwargs,
    }
    text = render(tokenizer, prompt, options)
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def render(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, options: Mapping[str, Any]
) -> str:
    """Some vision models' templates silently drop any text that is not in a list of parts, so those get it in one."""

    def apply(messages: Messages, **options: Any) -> str:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)

    chosen = {name: options[name] for name in ["chat_template"] if name in options}
    if "image" in str(chosen or tokenizer.chat_template) and _PROBE not in apply(
        [_user(_PROBE)], **chosen
    ):
        messages = [
            {**each, "content": [{"type": "text", "text": each["content"]}]}
            if isinstance(each.get("content"), str)
            else each
            for each in messages
        ]
    return apply(messages, **options)


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def end_of_turn_id(
    tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]
) -> int | None:
    """The special token with which the chat template closes an answer. A base model may not list it as an EOS."""
    answer = "The answer ends here."
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": answer}]
    options = for_whole_turns(template_kwargs)
    _, _, ending = render(tokenizer, messages, options).rpartition(answer)
    special = {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special
    }
    return next(
        (index for text, index in special.items() if ending.lstrip().startswith(text)), None
    )


def for_whole_turns(template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The template's keywords for a conversation whose last message has ended."""
    return {
        name: value for name, value in template_kwargs.items() if name != "continue_final_message"
    }
