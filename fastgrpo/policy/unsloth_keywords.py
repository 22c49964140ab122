"""Handles the keywords of Unsloth's API that fastgrpo has no setting for."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger(__name__)

# These tune Unsloth's own machinery, as do all that begin with unsloth_. The trained model is the
# same without them.
_IGNORED = (
    "disable_log_stats",
    "fix_tokenizer",
    "float32_mixed_precision",
    "fullgraph",
    "max_seq_length",
    "random_state",
    "return_logits",
    "temporary_location",
    "text_only",
    "use_exact_model_name",
)
# An export ignores these, since it holds one shard at a time.
FOR_SAVING = ("maximum_memory_usage", "temporary_location")
_WITH_A_NOTICE = {"float8_kv_cache": "the KV cache keeps the model's own precision"}
# These are refused unless they are False or None. The text tells the user what to do instead.
_REFUSED = {
    "load_in_fp8": (
        "Pass load_in_4bit=True, which takes less memory and runs on every GPU, or "
        "load_in_4bit=False for 16 bits. Name the unquantised model, not an FP8 copy of it"
    ),
    "qat_scheme": (
        "Leave it out. With load_in_4bit=True, the adapter is trained on the weights as they are "
        "quantised"
    ),
    "resize_model_vocab": (
        "Leave it out, and call model.resize_token_embeddings(size) after loading"
    ),
    "auto_model": "Leave it out, since the class is chosen from the model's config",
    "finetune_audio_layers": "Leave it out, since rows hold no sound",
    "finetune_last_n_layers": (
        "Give the layers' numbers instead, as in layers_to_transform=[22, 23]"
    ),
    "whisper_language": "Leave it out, since speech models are not supported",
    "whisper_task": "Leave it out, since speech models are not supported",
}


def without_unsloths(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are left for transformers or PEFT. It raises for a feature that we lack."""
    for name, value in keywords.items():
        if value and name in _REFUSED:
            raise ValueError(f"fastgrpo does not implement {name}={value!r}. {_REFUSED[name]}.")
        if value and name in _WITH_A_NOTICE:
            logger.warning("fastgrpo: %s has no effect, so %s.", name, _WITH_A_NOTICE[name])
    dropped = {*_IGNORED, *_WITH_A_NOTICE, *_REFUSED}
    if keywords.get("rope_scaling") is None:
        # That is Unsloth's default, but transformers would erase the model's own settings.
        dropped.add("rope_scaling")
    return {
        name: value
        for name, value in keywords.items()
        if name not in dropped and not name.startswith("unsloth_")
    }


@contextmanager
def naming_unknown_keywords(
    passed_on: Iterable[str], own: Iterable[str], library: str | None
) -> Iterator[None]:
    """If the block rejects one of the keywords that were `passed_on`, say what to do instead.

    `library` is where they were passed on to, or None if they stayed in fastgrpo.
    """
    try:
        yield
    except TypeError as error:
        found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not found or found[1] not in passed_on:
            raise
        keyword = found[1]
        who = "fastgrpo does not implement"
        if library:
            who = f"Neither fastgrpo nor the installed {library} knows"
        advice = "Leave it out."
        similar = difflib.get_close_matches(keyword, list(own), n=1, cutoff=0.8)
        if similar:
            advice = f"Did you mean {similar[0]!r}? If not, leave it out."
        raise TypeError(f"{who} {keyword!r}. {advice}") from None
