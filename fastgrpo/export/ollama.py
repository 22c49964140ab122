"""Writes the Modelfile with which Ollama prompts and stops a GGUF model as in training.

Ollama's templates are in Go's language. So the model's own is rendered on a sample chat, and cut at
the messages.
"""

import logging
import re

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from fastgrpo.engine.params import sampling_of
from fastgrpo.policy.endings import Endings
from fastgrpo.runs.card import MARK
from fastgrpo.runs.run import Run
from fastgrpo.util.text import quoted

logger = logging.getLogger(__name__)

MODELFILE = "Modelfile"
_SLOT = "\ue000"  # stands for a message's text


def modelfile(gguf: str, tokenizer: PreTrainedTokenizerBase, run: Run, endings: Endings) -> str:
    lines = [f"# {MARK}", f"FROM ./{gguf}"]
    if tokenizer.chat_template and run.job.get("chat", True):
        options = run.job.get("chat_template_kwargs") or {}
        lines += _chat_lines(tokenizer, run.job.get("system_prompt"), options)
    else:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    stops = [tokenizer.decode([token]) for token in endings.token_ids]
    lines += _stop_lines([*stops, *endings.strings])
    # Ollama's default would change answers that repeat a digit.
    lines.append(f"PARAMETER repeat_penalty {sampling_of(run.job).repetition_penalty:g}")
    return "\n".join(lines) + "\n"


def _stop_lines(stops: list[str]) -> list[str]:
    lines = []
    for stop in filter(None, stops):
        if '"""' in stop or "\r" in stop:
            logger.warning(
                "fastgrpo: a Modelfile cannot hold the stop string %s. Send it in each request.",
                quoted(stop),
            )
        elif '"' in stop or "\n" in stop:
            lines.append(f'PARAMETER stop """{stop}"""')
        else:
            lines.append(f'PARAMETER stop "{stop}"')
    return lines


def _chat_lines(
    tokenizer: PreTrainedTokenizerBase, system: str | None, options: dict[str, object]
) -> list[str]:
    lines = []
    template = _template(tokenizer, system, options)
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    # A Modelfile has no escapes. A system prompt that would need them is in the template anyway.
    if system and not re.search(r'"""|^"|"$|\r', system):
        lines.append(f'SYSTEM """{system}"""')
    return lines


def _template(
    tokenizer: PreTrainedTokenizerBase, system: str | None, options: dict[str, object]
) -> str | None:
    """None if the template does more than wrap messages in fixed text. Ollama then chooses one."""

    def between(*roles: str) -> list[str]:
        chat = [{"role": role, "content": _SLOT} for role in roles]
        text = tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **options
        )
        if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
            # The GGUF file tells Ollama to add BOS itself.
            text = str(text).removeprefix(tokenizer.bos_token)
        return str(text).split(_SLOT)

    try:
        opening, before_answer, after_answer, at_the_end = between("user", "assistant", "user")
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
    # Only the last question is followed by the generation prompt, which may open a thought.
    return (
        start
        + "{{ range $place, $_ := .Messages }}"
        + "{{ if eq .Role `user` }}{{ .Content }}"
        + "{{ if eq (len (slice $.Messages $place)) 1 }}"
        + _literal(at_the_end)
        + "{{ else }}"
        + _literal(before_answer)
        + "{{ end }}"
        + "{{ else if eq .Role `assistant` }}{{ .Content }}"
        + _literal(after_answer)
        + "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """A brace could open an action, and quotes could end the Modelfile's string."""

    def as_action(found: re.Match[str]) -> str:
        escape = f"\\x{ord(found[0]):02x}"
        return '{{ "' + escape + '" }}'

    return re.sub(r'[{"\r]', as_action, text)
