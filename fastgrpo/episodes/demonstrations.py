"""Turns a row with a worked answer into the tokens of an episode, as if the model had sampled them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from fastgrpo.data import chats
from fastgrpo.data.columns import WHOLE_CHATS
from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.chat import DUMMY_USER, Chat
from fastgrpo.episodes.formats import ReplyFormat
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Message
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.util import thinking


def demonstration(row: object, task: Task) -> TokenSequence:
    """The mask is True on the assistant's tokens. The message of a ValueError says what is wrong with the row."""
    content, completion, columns = _parts(row)
    prompt, chat = task.prompt(content, columns), task.chat
    if isinstance(prompt.content, str):
        if not isinstance(completion, str):
            raise ValueError(
                "the prompt is plain text, and the completion is messages. Write both in the same way."
            )
        ids = (*chat.encode(completion), *_ending(chat.tokenizer.eos_token_id))
        return TokenSequence(prompt.token_ids, ids, (True,) * len(ids))

    messages = (
        [{"role": "assistant", "content": completion}]
        if isinstance(completion, str)
        else completion
    )
    ids, mask = (), ()
    for is_own, run in groupby(messages, lambda message: message["role"] == "assistant"):
        said = list(run)
        added = _turn(said, prompt.token_ids + ids, chat) if is_own else _replies(said, chat)
        ids, mask = ids + added, mask + (is_own,) * len(added)
    return TokenSequence(prompt.token_ids, ids, mask)


def _parts(row: Any) -> tuple[Any, str | list[Message], dict[str, Any]]:
    """The prompt, what follows it, and the other columns."""
    if not isinstance(row, Mapping):
        raise ValueError(f"found a {type(row).__name__}. Each row must be a dict.")
    prompt = chats.as_messages(row.get("prompt"))
    answer = next(
        (
            chats.as_messages(row[name])
            for name in ("completion", "answer")
            if _is_filled(row.get(name))
        ),
        None,
    )
    whole: Any = next((chats.as_messages(row[name]) for name in WHOLE_CHATS if name in row), None)
    columns = {name: value for name, value in row.items() if name != "prompt"}
    if "completion" not in row and chats.is_chat(whole) and whole[-1]["role"] == "assistant":
        # `load_prompts` has put all but the last message in the prompt, perhaps after a system prompt.
        whole = (
            [*prompt, whole[-1]]
            if chats.is_chat(prompt) and prompt[-1]["role"] != "assistant"
            else whole
        )
        first = next(index for index, message in enumerate(whole) if message["role"] == "assistant")
        prompt, answer = whole[:first], whole[first:]
    if not (isinstance(prompt, str) or chats.is_chat(prompt)) or not prompt or answer is None:
        raise ValueError(
            f"the columns are {list(row)}. A row needs a 'prompt' and a 'completion' or an 'answer', or else "
            "'messages' that end with the assistant's."
        )
    if chats.is_chat(answer) and answer[0]["role"] != "assistant":
        raise ValueError(
            "the completion does not begin with a message of the assistant's. Move that to the prompt."
        )
    if isinstance(answer, list) and not chats.is_chat(answer):
        answer = answer[0]  # Any of several accepted answers will do.
    return prompt, answer if chats.is_chat(answer) else str(answer), columns


def _turn(messages: Sequence[Message], context: TokenIds, chat: Chat) -> TokenIds:
    message, *others = messages
    if others:
        raise ValueError(
            "two messages in a row are the assistant's. Join them, or put a reply between them."
        )
    text, opened = str(message.get("content") or ""), ReplyFormat(chat).opened_by(context)
    ending = _ending(chat.tokenizer.eos_token_id if chat.end_of_turn is None else chat.end_of_turn)
    if message.get("tool_calls"):
        text, ending = _with_calls(message, chat)
    if thought := message.get("reasoning_content"):
        text = f"{opened or '<think>'}\n{thought}\n{thinking.TAGS[opened or '<think>']}\n\n{text}"
    if opened:  # The template has written the opening tag already.
        closing = thinking.TAGS[opened]
        text = (
            text.lstrip().removeprefix(opened).lstrip()
            if closing in text
            else f"\n{closing}\n\n{text}"
        )
    return (*chat.encode(text), *ending)


def _with_calls(message: Message, chat: Chat) -> tuple[str, TokenIds]:
    """The message as the template writes it, without its thought, and the token that ends it."""
    plain = {
        "role": "assistant",
        "content": message.get("content") or "",
        "tool_calls": [*_calls(message)],
    }
    start, whole = (
        chat.render([DUMMY_USER], add_generation_prompt=True),
        chat.render([DUMMY_USER, plain]),
    )
    start_ids, ids = chat.encode(start), chat.encode(whole.rstrip())
    ids = ids[next((i for i, token in enumerate(start_ids) if token != ids[i]), len(start_ids)) :]
    ending = ids[-1:] if ids[-1] in chat.endings else _ending(min(chat.endings, default=None))
    text = chat.tokenizer.decode(ids[:-1] if ids[-1] in chat.endings else ids)
    return thinking.split(text)[1], ending


def _calls(message: Message) -> Iterator[Message]:
    """OpenAI's format holds the arguments as JSON text."""
    for call in message["tool_calls"]:
        name, arguments = (call.get("function", call).get(key) for key in ("name", "arguments"))
        arguments = chats.from_cell(arguments) if isinstance(arguments, str) else arguments
        yield {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _replies(messages: Sequence[Message], chat: Chat) -> TokenIds:
    names = (
        {"name": str(each.get("name") or "tool")} if each["role"] == "tool" else {}
        for each in messages
    )
    replies = [
        {"role": x["role"], "content": str(x["content"])} | name
        for x, name in zip(messages, names, strict=True)
    ]
    return chat.ids_between_turns(replies, is_closed=True)


def _ending(token: int | None) -> TokenIds:
    return () if token is None else (token,)


def _is_filled(value: object) -> bool:
    return (
        value is not None and value == value and bool(str(value).strip()) and value != []
    )  # NaN differs from itself.
