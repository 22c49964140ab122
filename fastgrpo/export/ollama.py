"""Writes the Modelfile with which Ollama runs a GGUF file as the model was trained: template, system prompt and stop.

Ollama's templates are in Go's language. So the model's own is rendered on a sample chat, and cut at the messages.
"""

import re

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from fastgrpo.policy.tokens import end_of_turn_id
from fastgrpo.runs.card import MARK
from fastgrpo.runs.run import Run

MODELFILE = "Modelfile"
_SLOT = "\ue000"  # stands for a message's text


def modelfile(gguf: str, tokenizer: PreTrainedTokenizerBase, run: Run) -> str:
    lines = [f"# {MARK}", f"FROM ./{gguf}"]
    if tokenizer.chat_template and run.job.get("chat", True):
        system, options = run.job.get("system_prompt"), run.job.get("chat_template_kwargs") or {}
        if template := _template(tokenizer, system, options):
            lines.append(f'TEMPLATE """{template}"""')
        if system and not re.search(
            r'"""|^"|"$|\r', system
        ):  # A Modelfile has no escapes. The template has it anyway.
            lines.append(f'SYSTEM """{system}"""')
        if (end := end_of_turn_id(tokenizer, options)) is not None and '"' not in (
            stop := tokenizer.decode([end])
        ):
            lines.append(f'PARAMETER stop "{stop}"')
    else:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    lines.append(
        "PARAMETER repeat_penalty 1"
    )  # Ollama's default would change answers that repeat a digit.
    return "\n".join(lines) + "\n"


def _template(
    tokenizer: PreTrainedTokenizerBase, system: str | None, options: dict[str, object]
) -> str | None:
    """None if the chat template does more than put fixed text around each message. Ollama then chooses its own."""

    def between(*roles: str) -> list[str]:
        chat = [{"role": role, "content": _SLOT} for role in roles]
        text = tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **options
        )
        adds_bos = (
            tokenizer.encode("a")[0] == tokenizer.bos_token_id
        )  # as the GGUF file tells Ollama to do
        return str(text).removeprefix(tokenizer.bos_token if adds_bos else "").split(_SLOT)

    try:
        opening, _, after_answer, after_question = between("user", "assistant", "user")
    except (TemplateError, ValueError):
        return None
    try:
        before_system, after_system, _ = between("system", "user")
    except (TemplateError, ValueError):  # The model takes no system message.
        start = _literal(opening)
    else:
        own = before_system + system + after_system if system else opening
        given = _literal(before_system) + "{{ .System }}" + _literal(after_system)
        start = "{{ if .System }}" + given + "{{ else }}" + _literal(own) + "{{ end }}"
    return (
        start
        + "{{ range .Messages }}"
        + "{{ if eq .Role `user` }}{{ .Content }}"
        + _literal(after_question)
        + "{{ else if eq .Role `assistant` }}{{ .Content }}"
        + _literal(after_answer)
        + "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """A brace could open an action, and quotes could end the Modelfile's string."""
    return re.sub(r'[{"\r]', lambda found: f'{{{{ "\\x{ord(found[0]):02x}" }}}}', text)
