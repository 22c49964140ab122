"""The tokens and strings that ended a completion in training, which must end one anywhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.engine.params import sampling_of
from fastgrpo.engine.rows import eos_token_ids
from fastgrpo.policy.tokens import end_of_turn_id


@dataclass(frozen=True)
class Endings:
    token_ids: list[int]  # The tokenizer's EOS comes first, and then the end of a turn.
    strings: list[str]

    @classmethod
    def of(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, job: Mapping[str, Any]
    ) -> "Endings":
        params = sampling_of(job)
        ids = [tokenizer.eos_token_id, _end_of_turn(tokenizer, job)]
        ids += params.stop_token_ids or ()
        strings = []
        added = tokenizer.get_added_vocab()
        for text in params.stop_strings:
            if text in added:  # As an id, it needs no tokenizer in `generate`.
                ids.append(added[text])
            else:
                strings.append(text)
        ids += sorted(eos_token_ids(model, tokenizer))
        return cls([token for token in dict.fromkeys(ids) if token is not None], strings)

    def beyond(self, model: PreTrainedModel) -> dict[str, Any]:
        """The settings of `generate` that the model's own generation config lacks."""
        own = getattr(model.generation_config, "eos_token_id", None)
        settings: dict[str, Any] = {}
        if set(self.token_ids) != set(own if isinstance(own, list) else [own]):
            settings["eos_token_id"] = self.token_ids
        if self.strings:
            settings["stop_strings"] = self.strings
        return settings


def _end_of_turn(tokenizer: PreTrainedTokenizerBase, job: Mapping[str, Any]) -> int | None:
    options = job.get("chat_template_kwargs") or {}
    has_template = tokenizer.chat_template or "chat_template" in options
    if not (has_template and job.get("chat", True)):
        return None
    try:
        return end_of_turn_id(tokenizer, options)
    except TemplateError:  # It needs more than a plain chat, such as a system message.
        return None
