"""Small BPE tokenizers of the kinds that real models have, trained on a few sentences, and tiny models for them."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests import tiny

TEXT = [
    "Twelve boxes hold 1234 pencils, and they're all sharp.\n\nHow many pencils are in three boxes?",
    "The answer is 56789. We'll check it: THE SUM of the parts / the whole,  with care!\n",
]
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
SPLITS = {
    "qwen": _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama3": _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}
SIZE = 448


def tokenizer(kind):
    backend = _sentencepiece() if kind == "sentencepiece" else _byte_level(SPLITS[kind])
    if kind != "qwen":
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tiny.BOS)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=tiny.CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def save(folder, name, kind, **changes):
    tiny.save(folder, name, **{"vocab_size": SIZE, "max_position_embeddings": 512} | changes)
    tokenizer(kind).save_pretrained(folder)
    return str(folder)


def _byte_level(split):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(TEXT, _trainer(SIZE - 8, tiny.SPECIAL, initial_alphabet=alphabet))
    return backend


def _sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        TEXT, _trainer(SIZE - 8, [*tiny.SPECIAL, *(f"<0x{b:02X}>" for b in range(256))])
    )
    description = json.loads(trained.to_str())["model"]
    backend = Tokenizer(
        models.BPE(
            description["vocab"], list(map(tuple, description["merges"])), byte_fallback=True
        )
    )
    backend.add_special_tokens(tiny.SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def _trainer(size, special, **options):
    return trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, show_progress=False, **options
    )
