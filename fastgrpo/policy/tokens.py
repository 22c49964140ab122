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
    """A conversation is encoded up to where the assistant goes on writing."""
    if isinstance(prompt, str):
        # Text that a chat template has already opened with BOS gets no second one.
        has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        return tuple(tokenizer.encode(prompt, add_special_tokens=not has_bos))
    if not tokenizer.chat_template and "chat_template" not in template_kwargs:
        raise ValueError(
            "The prompts are chat messages, and this tokenizer has no chat template. Use an "
            "instruction-tuned model, set tokenizer.chat_template, or give the prompts as strings."
        )
    text = render(tokenizer, prompt, for_next_turn(prompt, template_kwargs))
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def render(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, options: Mapping[str, Any]
) -> str:
    """The chat template's text for `messages`."""
    if _drops_plain_text(tokenizer, options):
        messages = [_with_text_as_a_part(message) for message in messages]
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


def _drops_plain_text(tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> bool:
    """Some vision models' templates silently drop any text that is not in a list of parts."""
    chosen = {}
    if "chat_template" in options:
        chosen["chat_template"] = options["chat_template"]
    if "image" not in str(chosen or tokenizer.chat_template):
        return False
    probe = [{"role": "user", "content": _PROBE}]
    return _PROBE not in tokenizer.apply_chat_template(probe, tokenize=False, **chosen)


def _with_text_as_a_part(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def end_of_turn_id(
    tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]
) -> int | None:
    """The special token that closes an answer in a chat. A base model may not list it as EOS."""
    thought = "The thought ends here."
    answer = "The answer ends here."
    options = for_whole_turns(template_kwargs)
    added = tokenizer.added_tokens_decoder
    special = {token.content: index for index, token in added.items() if token.special}

    def text_after(words: str, **fields: str) -> str:
        turn = {"role": "assistant", "content": answer, **fields}
        text = render(tokenizer, [{"role": "user", "content": "Hello."}, turn], options)
        return text.rpartition(words)[2].lstrip() if words in text else ""

    def first_token(text: str) -> str:
        return next((token for token in special if text.startswith(token)), "")

    ending = text_after(answer)
    token = first_token(ending)
    # Where a turn is several messages, the token that ends each of them does not end the turn.
    if token and token == first_token(text_after(thought, reasoning_content=thought)):
        token = first_token(ending.removeprefix(token)) or token
    return special.get(token)


def for_next_turn(messages: Messages, template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The template's keywords for a prompt."""
    if is_continued(messages, template_kwargs):
        return {**template_kwargs, "add_generation_prompt": False, "continue_final_message": True}
    return {"add_generation_prompt": True, **for_whole_turns(template_kwargs)}


def is_continued(messages: Messages, template_kwargs: Mapping[str, Any]) -> bool:
    """Whether the model goes on with the last message. By default it does with one of its own."""
    if "continue_final_message" in template_kwargs:
        return bool(template_kwargs["continue_final_message"])
    last = messages[-1]
    has_begun = last["role"] == "assistant" and last.get("content") and not last.get("tool_calls")
    return bool(has_begun) and not template_kwargs.get("add_generation_prompt")


def for_whole_turns(template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The template's keywords for a conversation whose last message has ended."""
    return {
        name: value for name, value in template_kwargs.items() if name != "continue_final_message"
    }
