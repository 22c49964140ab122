"""Tiny random models and a character tokenizer, which need no download."""

import string

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from fastgrpo import FastModel
from fastgrpo.patches.loading import without_hub_kernels
from fastgrpo.policy import fast_paths, packing

SPECIAL = ["<pad>", "<s>", "</s>", "<end>"]
VOCABULARY = {
    token: index
    for index, token in enumerate([*SPECIAL, *string.ascii_lowercase, *string.digits, *" .:+=?"])
}
PAD, BOS, EOS, END = range(4)
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

# Shorter than the tests' prompts and completions.
WINDOW = {"sliding_window": 5}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
# Each is a model type and what it adds to the shared config.
PACKED = {
    "llama": ("llama", {}),
    "qwen2": (
        "qwen2",
        WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", WINDOW),
    "gemma": ("gemma", {}),
    "gemma2": (
        "gemma2",
        ALTERNATING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", ALTERNATING),
    "phi3": ("phi3", WINDOW),
    "granite": (
        "granite",
        {"logits_scaling": 3.0, "attention_multiplier": 0.4, "embedding_multiplier": 2.0},
    ),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": (
        "gpt2",
        {
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
}
PADDED = {"bloom": ("bloom", {})}  # Its attention is its own.
ARCHITECTURES = PACKED | PADDED
HYBRID = {
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]})
}  # packed from transformers 5.15 on


def tokenizer():
    characters = Tokenizer(models.WordLevel(VOCABULARY, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    characters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        additional_special_tokens=["<end>"],
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )


def config(name="llama", **changes):
    model_type, own = (ARCHITECTURES | HYBRID)[name]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    if name == "qwen2" and not hasattr(transformers.Qwen2Config(), "layer_types"):
        own = own | {
            "use_sliding_window": False
        }  # Those releases leave the window out of the mask.
    shared = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "initializer_range": 0.15,  # large enough for a token's context to matter
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    if name not in ("gpt2", "bloom"):
        shared |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    return transformers.AutoConfig.for_model(model_type, **shared | own | changes)


def save(folder, name="llama", **changes):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(
            config(name, **changes), attn_implementation="eager"
        )
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder, lora=None, **options):
    """The model with an adapter whose B matrices are not zero, since a broken adapter path would not show otherwise."""
    options = {"max_seq_length": 128, "load_in_4bit": False, "dtype": torch.float32} | options
    if options["load_in_4bit"] or options.get("load_in_8bit"):
        pytest.importorskip("bitsandbytes")
    model, _ = FastModel.from_pretrained(folder, **options)
    return warm_up(FastModel.get_peft_model(model, r=4, **lora or {}))


def plain(folder, **options):
    """transformers' own model, to compare with. On a GPU it would otherwise fetch kernels from the Hub."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, **without_hub_kernels(**options)
    )


def warm_up(model, seed=2):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.03)
    return model


def trainable(model):
    """Every trainable parameter, in one vector."""
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def gradient(model):
    """Every trainable parameter's gradient, in one vector. They are cleared."""
    parts = [
        torch.zeros_like(p) if p.grad is None else p.grad
        for p in model.parameters()
        if p.requires_grad
    ]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def plain_log_softmax(model, prompt_ids, completion_ids, temperature=1.0):
    """The distribution of each completion token, by the model's ordinary forward pass over this one sequence."""
    ids = torch.tensor([[*prompt_ids, *completion_ids]], device=model.device)
    return (
        model(input_ids=ids, use_cache=False).logits[0, len(prompt_ids) - 1 : -1].float()
        / temperature
    ).log_softmax(1)


def plain_logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    everything = plain_log_softmax(model, prompt_ids, completion_ids, temperature)
    return everything[range(len(completion_ids)), list(completion_ids)]


def batch(policy, sequences):
    """Laid out as the trainer would, packed or padded."""
    return (packing.pack if fast_paths.packs(policy) else packing.pad)(sequences, policy.device)


def scored(scorer, sequences):
    """Each sequence's log-probs, from the micro-batches that the scorer makes of them."""
    with torch.no_grad(), scorer.policy.evaluating():
        parts = [scorer.score(batch, 1.0).logprobs for batch in scorer.micro_batches(sequences)]
    return [own.tolist() for own in torch.cat(parts).split([each.scored for each in sequences])]
