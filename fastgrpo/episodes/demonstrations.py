"""Turns a row with a worked answer into the tokens of an episode, as the model would write it."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from fastgrpo.data import chats
from fastgrpo.data.columns import WHOLE_CHATS
from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.channels import layout_of
from fastgrpo.episodes.chat import DUMMY_USER, CallStyle, Chat, shared_length
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Message
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.rewards.answers import structures
from fastgrpo.util import thinking
from fastgrpo.util.replies import assistant_message

_EMPTY_THOUGHT = re.compile(r"\A\s*(?:<think>)?\s*</think>")


def demonstration(row: object, task: Task) -> TokenSequence:
    """The mask is True on the assistant's tokens. A ValueError says what is wrong with the row."""
    if not isinstance(row, Mapping):
        raise ValueError(f"found a {type(row).__name__}. Each row must be a dict.")
    content, completion = _prompt_and_completion(row)
    columns = {name: value for name, value in row.items() if name != "prompt"}
    prompt = task.prompt(content, columns)
    chat = task.chat

    if isinstance(prompt.content, str):
        if not isinstance(completion, str):
            raise ValueError(
                "the prompt is plain text, and the completion is messages. "
                "Write both in the same way."
            )
        ids = chat.encode(completion) + _ending(chat.tokenizer.eos_token_id)
        return TokenSequence(prompt.token_ids, ids, (True,) * len(ids))

    if isinstance(completion, str):
        completion = [assistant_message(completion)]
    return _conversation(prompt.token_ids, completion, task)


def with_its_prompt(row: Any) -> Mapping[str, Any]:
    """A row of whole `messages` has its prompt in those."""
    prompt, _ = _prompt_and_completion(row)
    return {**row, "prompt": prompt}


def turn_ids(message: Message, opened: str | None, chat: Chat) -> TokenIds:
    """The tokens that the model would sample to write `message`, with the one that ends it.

    `opened` is the tag with which the template has opened a thought before it.
    """
    if layout_of(chat):  # Only the template knows the headers.
        thought = message.get("reasoning_content")
        keys = {"thinking": thought, "reasoning_content": thought} if thought else {}
        ids, ending = _rendered(_for_the_template(message, chat) | keys, chat)
        return ids + ending
    if message.get("tool_calls"):
        ids, ending = _rendered(_for_the_template(message, chat), chat)
        text = _EMPTY_THOUGHT.sub("", chat.tokenizer.decode(ids)).strip()
    else:
        text = str(message.get("content") or "")
        token = chat.tokenizer.eos_token_id if chat.end_of_turn is None else chat.end_of_turn
        ending = _ending(token)

    tag = opened or "<think>"
    closing = thinking.TAGS[tag]
    thought = message.get("reasoning_content")
    if thought:
        text = f"{tag}\n{thought}\n{closing}\n\n{text}"
    has_thought = bool(thought) or (not message.get("tool_calls") and closing in text)
    if opened and has_thought:  # The template has written the opening tag already.
        text = text.lstrip().removeprefix(opened).lstrip()
    elif opened:
        text = f"\n{closing}\n\n{text}"
    return chat.encode(text) + ending


def _conversation(prompt_ids: TokenIds, messages: Sequence[Message], task: Task) -> TokenSequence:
    ids: TokenIds = ()
    mask: tuple[bool, ...] = ()
    for is_own, run in groupby(messages, key=_is_assistants):
        said = list(run)
        if not is_own:
            added = _context_ids(said, task.chat)
        elif len(said) == 1:
            added = turn_ids(said[0], task.format.opened_by(prompt_ids + ids), task.chat)
        else:
            raise ValueError(
                "two messages in a row are the assistant's. Join them, or put a reply between them."
            )
        ids += added
        mask += (is_own,) * len(added)
    return TokenSequence(prompt_ids, ids, mask)


def _prompt_and_completion(row: Mapping[str, Any]) -> tuple[Any, str | list[Message]]:
    prompt = chats.as_messages(row.get("prompt"))
    answer = _answer(row)
    whole = _whole_chat(row)
    if "completion" not in row and chats.is_chat(whole) and _is_assistants(whole[-1]):
        # `load_prompts` has put all but the last message in the prompt, perhaps after a system
        # prompt.
        if chats.is_chat(prompt) and not _is_assistants(prompt[-1]):
            whole = [*prompt, whole[-1]]
        first_turn = [_is_assistants(message) for message in whole].index(True)
        prompt = whole[:first_turn]
        answer = whole[first_turn:]

    if not (isinstance(prompt, str) or chats.is_chat(prompt)) or not prompt or answer is None:
        raise ValueError(
            f"the columns are {list(row)}. A row needs a 'prompt' and a 'completion' or an "
            "'answer', or else 'messages' that end with the assistant's."
        )
    if chats.is_chat(answer) and not _is_assistants(answer[0]):
        raise ValueError(
            "the completion does not begin with a message of the assistant's. "
            "Move that to the prompt."
        )
    if chats.is_chat(answer):
        return prompt, answer
    structure = structures.in_cell(answer)
    if row.get("tools") and _are_calls(structure):
        return prompt, [{"role": "assistant", "content": "", "tool_calls": structure}]
    if structures.has_fields(structure) and not _is_json(answer):
        return prompt, json.dumps(structure, ensure_ascii=False)
    if isinstance(answer, list):
        answer = answer[0]  # Any of several accepted answers will do.
    return prompt, str(answer)


def _are_calls(value: object) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(call, Mapping) and {"name", "arguments"} <= call.keys() for call in value)


def _is_json(answer: object) -> bool:
    """Whether it is text that holds JSON. A table's cell may have a dict as Python prints it."""
    return isinstance(answer, str) and structures.in_answer(answer) is not None


def _answer(row: Mapping[str, Any]) -> Any:
    for name in ("completion", "answer"):
        if is_filled(row.get(name)):
            return chats.as_messages(row[name])
    return None


def _whole_chat(row: Mapping[str, Any]) -> Any:
    for name in WHOLE_CHATS:
        if name in row:
            return chats.as_messages(row[name])
    return None


def _for_the_template(message: Message, chat: Chat) -> Message:
    content = message.get("content") or ""
    if not message.get("tool_calls"):
        return assistant_message(content)
    calls = [chats.standard_call(call) for call in message["tool_calls"]]
    return (chat.call_style or CallStyle()).message(calls, content)


def _rendered(message: Message, chat: Chat) -> tuple[TokenIds, TokenIds]:
    """The tokens of the message as the template writes it, and the token that ends it."""
    start = chat.encode(chat.render([DUMMY_USER], add_generation_prompt=True))
    whole = chat.encode(chat.render([DUMMY_USER, message]).rstrip())
    ids = whole[shared_length(start, whole) :]
    if ids[-1] in chat.endings:
        return ids[:-1], ids[-1:]
    return ids, _ending(min(chat.endings, default=None))


def _context_ids(messages: Sequence[Message], chat: Chat) -> TokenIds:
    """The tokens of the user's messages, or the tools' results, between two turns."""
    plain = []
    for message in messages:
        own = {"role": message["role"], "content": str(message["content"])}
        if message["role"] == "tool":
            own["name"] = str(message.get("name") or "tool")
        plain.append(own)
    return chat.ids_between_turns(plain, is_closed=True)


def _is_assistants(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant"


def _ending(token: int | None) -> TokenIds:
    if token is None:
        return ()
    return (token,)


def is_filled(value: object) -> bool:
    if value is None:
        return False
    is_itself = value == value  # False for NaN
    return is_itself and bool(str(value).strip()) and value != []
