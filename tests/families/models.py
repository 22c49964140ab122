"""A tiny random model of each family that people train now, with a byte tokenizer. Nothing is downloaded."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fastgrpo.patches.loading import without_hub_kernels

SPECIAL = ["<pad>", "<|im_start|>", "<|im_end|>"]
MEDIA = [
    "<|image_pad|>",
    "<|video_pad|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<audio>",
    "<boa>",
    "<eoa>",
]
IMAGE, VIDEO, BEGIN, END, AUDIO, BEGIN_AUDIO, END_AUDIO = range(
    len(SPECIAL) + 256, len(SPECIAL) + 256 + len(MEDIA)
)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def three_axes(section, **more):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": section,
        "mrope_interleaved": True,
    }
    return {"rope_parameters": rope | more}


WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = three_axes([2, 1, 1], partial_rotary_factor=0.5) | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 2**17}
# As in the small Gemma 4s: an embedding for each layer, and last layers that reuse the keys and values of earlier ones.
GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": WINDOW["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 272,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
}
# The original context is short, so that a prompt reaches the scaling of queries by their position.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 128.0,
    "original_max_position_embeddings": 16,
}
MINISTRAL3 = {
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
}
MAMBA = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "initializer_range": 0.1,
}
QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": BEGIN,
    "vision_end_token_id": END,
}
GEMMA3_IDS = {
    "image_token_index": IMAGE,
    "boi_token_index": BEGIN,
    "eoi_token_index": END,
    "mm_tokens_per_image": 16,
}
GEMMA4_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "boi_token_id": BEGIN,
    "eoi_token_id": END,
    "audio_token_id": AUDIO,
    "boa_token_id": BEGIN_AUDIO,
    "eoa_token_index": END_AUDIO,
}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}

# The model type, what its language model adds to TEXT and, with a tower, the tower's and the wrapper's own settings.
FAMILIES = {
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen3_5_text": ("qwen3_5_text", DELTA),
    "qwen3_5": ("qwen3_5", DELTA, QWEN_TOWER, QWEN_IDS),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        three_axes([4, 2, 2]),
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        QWEN_IDS,
    ),
    "gemma3": (
        "gemma3",
        WINDOW | {"query_pre_attn_scalar": 16},
        TOWER | {"image_size": 16},
        GEMMA3_IDS,
    ),
    "gemma4_text": ("gemma4_text", GEMMA4),
    "gemma4": (
        "gemma4",
        GEMMA4 | {"use_bidirectional_attention": "vision"},
        GEMMA4_TOWER,
        GEMMA4_IDS,
    ),
    "gpt_oss": ("gpt_oss", WINDOW | GPT_OSS),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "lfm3": (
        "lfm3",
        WINDOW | {"num_hidden_layers": 3, "layer_types": ["conv", *WINDOW["layer_types"]]},
    ),
    "granite_hybrid": (
        "granitemoehybrid",
        MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 64, "logits_scaling": 2.0},
    ),
    "phi4": ("phi3", {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 2048}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "ministral": ("ministral", WINDOW),
    "ministral3_text": ("ministral3", MINISTRAL3),
    "ministral3": (
        "mistral3",
        MINISTRAL3 | {"model_type": "ministral3"},
        TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 16},
        {"image_token_index": IMAGE},
    ),
    # With few heads in its indexer, scores would tie, and padding would change the choice.
    "qwen4_text": (
        "qwen4_text",
        DELTA
        | {"hc_lowrank": 8, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 16},
    ),
}
WITH_TOWERS = [name for name, entry in FAMILIES.items() if len(entry) > 2]
HYBRIDS = ["qwen3_5_text", "lfm2", "granite_hybrid"]
MIXTURES = ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "granite_hybrid"]
PADDED = ["qwen4_text"]

QWEN_PIXELS = {
    "patch_size": 4,
    "merge_size": 2,
    "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48},
}
QWEN_PROCESSOR = (
    {
        "processor_class": "Qwen3VLProcessor",
        "image_processor": {"image_processor_type": "Qwen2VLImageProcessor"} | QWEN_PIXELS,
        "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"},
    },
    "<|vision_start|><|image_pad|><|vision_end|>",
    {},
)
GEMMA_TOKENS = {
    "audio_token": "<audio>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "image_token": "<|image_pad|>",
    "boi_token": "<|vision_start|>",
    "eoi_token": "<|vision_end|>",
}
# The saved settings, what the chat template writes for an image, and the tokens that the processor asks for by name.
PROCESSORS = {
    "qwen3_vl": QWEN_PROCESSOR,
    "qwen3_5": QWEN_PROCESSOR,
    "gemma3": (
        {
            "processor_class": "Gemma3Processor",
            "image_seq_length": 16,
            "image_processor": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 16, "width": 16},
            },
        },
        "<|vision_start|>",
        GEMMA_TOKENS,
    ),
    "gemma4": (
        {
            "processor_class": "Gemma4Processor",
            "image_processor": {
                "image_processor_type": "Gemma4ImageProcessor",
                "patch_size": 4,
                "max_soft_tokens": 70,
            },
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        },
        "<|image_pad|>",
        GEMMA_TOKENS,
    ),
}


def tokenizer(image="<|image_pad|>", **more):
    words = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + MEDIA
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    core.add_special_tokens(SPECIAL + MEDIA)
    tokens = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    template = TEMPLATE.replace("IMAGE", image)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **tokens, **more
    )


def config(name, **changes):
    model_type, own, *tower = copy.deepcopy(FAMILIES[name])
    if model_type not in transformers.CONFIG_MAPPING or int(transformers.__version__[0]) < 5:
        pytest.skip(f"{name} is tested on releases of transformers 5 that have it")
    settings = TEXT | own | changes
    if tower:
        settings = {
            "text_config": settings,
            "vision_config": tower[0],
            "initializer_range": 0.1,
        } | tower[1]
    return transformers.AutoConfig.for_model(model_type, **settings)


def auto_class(name):
    return (
        transformers.AutoModelForImageTextToText
        if name in WITH_TOWERS
        else transformers.AutoModelForCausalLM
    )


def save(folder, name, **changes):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = auto_class(name).from_config(config(name, **changes))
        for key, weight in model.named_parameters():
            if key.endswith(
                "A_log"
            ):  # With a quick decay the state would forget the prompt, and a wrong one pass.
                weight.data.fill_(-3.0)
            elif key.endswith(
                ("sinks", "proj_bias", "mm_input_projection_weight")
            ):  # They start at or near zero.
                weight.data.normal_(0, 1.0 if key.endswith("sinks") else 0.1)
    model.save_pretrained(folder)
    if name not in PROCESSORS:
        tokenizer().save_pretrained(folder)
        return str(folder)
    settings, image, named = PROCESSORS[name]
    tokenizer(image, **{"extra_special_tokens": named} if named else {}).save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(settings))
    return str(folder)


def plain(name, folder, adapter=None, **options):
    """The checkpoint in transformers and PEFT alone, in fp32 on the CPU."""
    model = auto_class(name).from_pretrained(
        folder, **without_hub_kernels(dtype=torch.float32, **options)
    )
    return (
        model
        if adapter is None
        else peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    )
