"""Writes a tokenizer into a GGUF file's metadata."""

import json
import logging
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastgrpo.util.text import quoted

logger = logging.getLogger(__name__)

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|"
_TEKKEN_REST = _REST.replace(r"+[\r\n]*", r"+[\r\n/]*")
# llama.cpp's name for each pre-tokenizer.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_TEKKEN_WORDS + r"\p{N}" + _TEKKEN_REST,): "tekken",
}


class Unsupported(Exception):
    """fastgrpo cannot write this model as GGUF, though llama.cpp's own converter may."""


def add_vocabulary(writer: Any, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
    """`size` is the number of embeddings, which may exceed the number of tokens."""
    from gguf import TokenType

    description = None
    if tokenizer.is_fast:
        description = json.loads(tokenizer.backend_tokenizer.to_str())
    if description is None or description["model"]["type"] != "BPE":
        raise Unsupported("its tokenizer is not BPE")
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    merges = [_as_pair(merge) for merge in description["model"]["merges"]]
    is_sentencepiece = description["model"].get("byte_fallback")

    def kind(index: int) -> int:
        if index not in texts:
            return TokenType.UNUSED
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        is_byte = is_sentencepiece and len(texts[index]) == 6 and texts[index].startswith("<0x")
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    tokens = [texts.get(index, f"[PAD{index}]") for index in range(size)]
    writer.add_token_list(tokens)
    writer.add_token_types([kind(index) for index in range(size)])
    if is_sentencepiece:
        # llama.cpp merges the pair with the highest score first, so earlier merges score higher.
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(merges):
            ranks.setdefault("".join(merge), rank)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(description["pre_tokenizer"]))
        writer.add_token_merges([" ".join(merge) for merge in merges])

    for role in ("bos", "eos", "unk", "pad"):
        index = getattr(tokenizer, f"{role}_token_id")
        if index is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def add_endings(writer: Any, tokenizer: PreTrainedTokenizerBase, token_ids: list[int]) -> None:
    """Beside EOS, a GGUF file has a place for the end of a turn, and for that of a message."""
    others = [token for token in token_ids if token != tokenizer.eos_token_id]
    others = others or token_ids
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if others[2:]:
        logger.warning(
            "fastgrpo: a GGUF file has no place for the stop tokens %s. The Modelfile has them, "
            "and llama.cpp takes them as `stop`.",
            quoted(tokenizer.convert_ids_to_tokens(others[2:])),
        )


def _as_pair(merge: str | list[str]) -> list[str]:
    """Older releases of tokenizers write a merge as one string."""
    if isinstance(merge, str):
        return merge.split(" ")
    return merge


def _pre_tokenizer_name(pre_tokenizer: dict[str, Any] | None) -> str:
    stages = []
    if pre_tokenizer:
        stages = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    splitting = (stage for stage in stages if stage.get("use_regex", True))
    key = tuple(stage.get("pattern", {}).get("Regex", stage["type"]) for stage in splitting)
    if key not in _PRE_TOKENIZERS or any(stage.get("add_prefix_space") for stage in stages):
        raise Unsupported("its pre-tokenizer is not one that fastgrpo can name for llama.cpp")
    return _PRE_TOKENIZERS[key]
