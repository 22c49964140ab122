"""An episode as text for a person to read."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastgrpo.episodes.types import Interaction, Prompt, Trajectory
from fastgrpo.runs.records import Said
from fastgrpo.util.text import without_tokens

LONGEST = 4000  # characters of a text that is kept


def conversation(trajectory: Trajectory, longest: int | None = LONGEST) -> list[Said]:
    """Every message with its thought and its calls, and the observation that ended the game."""
    interaction = trajectory.interaction
    messages = trajectory.messages
    if interaction and interaction.calls:
        messages = list(_calls_with_replies(trajectory, interaction))
    said = [
        Said(role=message["role"], text=shortened(_message_text(message), longest))
        for message in messages
    ]
    if interaction and interaction.last_observation:
        said.append(Said(role="user", text=shortened(interaction.last_observation, longest)))
    return said


def _calls_with_replies(
    trajectory: Trajectory, interaction: Interaction
) -> Iterator[Mapping[str, Any]]:
    """Each of an agent's calls has a heading, in the form of a message."""
    for turn, call in enumerate(interaction.calls or ()):
        start = "A new sequence" if call.continues is None else f"After call {call.continues + 1}"
        text = f"{start}: {call.prompt_tokens:,} tokens read, {call.completion_tokens:,} written"
        if interaction.turn_rewards[turn]:
            text += f", credit {interaction.turn_rewards[turn]:.3g}"
        yield {"role": f"call {turn + 1}", "content": text}
        yield from call.read
        yield trajectory.replies[turn].message


def prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    lines = [f"{each['role']}: {_content_text(each.get('content'))}" for each in prompt.content]
    return "\n".join(lines)


def shortened(text: str, longest: int | None = LONGEST) -> str:
    """Without its middle if it is too long, and without Hub tokens."""
    text = without_tokens(text)
    if longest is None or len(text) <= longest:
        return text
    return f"{text[: longest // 2]}\n[...]\n{text[-longest // 2 :]}"


def _message_text(message: Mapping[str, Any]) -> str:
    lines = []
    if message.get("reasoning_content"):
        lines.append(f"<think>{message['reasoning_content']}</think>")
    if message["content"]:
        lines.append(message["content"])
    for call in message.get("tool_calls", ()):
        lines.append(f"{call['function']['name']}({call['function']['arguments']})")
    return "\n".join(lines)


def _content_text(content: object) -> str:
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        return str(content)
    return " ".join(str(part.get("text") or f"[{part.get('type')}]") for part in content)
