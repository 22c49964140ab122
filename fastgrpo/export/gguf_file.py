"""Writes a merged model in llama.cpp's format, with the `gguf` package and, for K-quants, `llama-quantize`."""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from fastgrpo.export.gguf_vocabulary import Unsupported, add_vocabulary
from fastgrpo.export.verify import ROWS, ExportError, Verifier
from fastgrpo.export.weights import MergedWeights
from fastgrpo.patches.architecture import head_size, rotary_settings
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.tokens import end_of_turn_id

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_BUILT_IN = ("f16", "q8_0")
# The relative rounding error allowed for each method, with a margin.
_TOLERANCES = {"f16": 1e-3, "q8_0": 0.02, "q6_k": 0.1, "q5_k_m": 0.15, "q5_k_s": 0.15, "q5_0": 0.15}
_TOLERANCES |= {"q4_k_m": 0.25, "q4_k_s": 0.25, "q4_0": 0.25, "q3_k_m": 0.4, "q2_k": 0.6}
_BLOCK = 32


def checked_methods(asked: str | Sequence[str]) -> list[str]:
    methods = list(
        dict.fromkeys(
            str(method).lower() for method in ([asked] if isinstance(asked, str) else asked)
        )
    )
    if not methods or not set(methods) <= _TOLERANCES.keys():
        raise ValueError(
            f"quantization_method={asked!r} is not known. Choose from {', '.join(_TOLERANCES)}."
        )
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("Writing GGUF needs the gguf package. Run `pip install gguf`.")
    if (others := [method for method in methods if method not in _BUILT_IN]) and not shutil.which(
        "llama-quantize"
    ):
        raise FileNotFoundError(
            f"{others[0]} needs llama.cpp's llama-quantize, which is not on the PATH. "
            "Install llama.cpp, or pass quantization_method='q8_0' or 'f16'."
        )
    return methods


def write(
    policy: Policy, tokenizer: PreTrainedTokenizerBase, folder: Path, methods: Sequence[str]
) -> list[str]:
    """Returns the files' names."""
    paths = {method: folder / f"model.{method.upper()}.gguf" for method in [*methods, "f16"]}
    sources = {method: method if method in _BUILT_IN else "f16" for method in methods}
    verifier = {
        source: _write(policy, tokenizer, paths[source], source)
        for source in dict.fromkeys(sources.values())
    }
    for method, source in sources.items():
        if method != source:
            _quantise(paths[source], paths[method], method)
        _check(verifier[source], paths[method], method)
    if "f16" not in methods:
        paths["f16"].unlink(missing_ok=True)
    return [paths[method].name for method in methods]


def _write(policy: Policy, tokenizer: PreTrainedTokenizerBase, path: Path, method: str) -> Verifier:
    import gguf

    config = policy.model.config
    if (architecture := _ARCHITECTURES.get(config.model_type)) is None:
        raise Unsupported(
            f"it is a {config.model_type} model, and only {', '.join(_ARCHITECTURES)} are supported"
        )
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    writer, verifier = (
        gguf.GGUFWriter(path, architecture),
        Verifier(hasattr(policy.model, "peft_config")),
    )
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{method.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    add_vocabulary(writer, tokenizer, config.vocab_size)
    if tokenizer.chat_template and (end := end_of_turn_id(tokenizer, {})) is not None:
        writer.add_eot_token_id(end)

    # The header lists every tensor, so tensors go to a temporary file first. It is not in /tmp, which may be RAM.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        writer.use_temp_file, writer.temp_file = True, spool
        _add_rotary(writer, policy, architecture)
        for weight in MergedWeights(policy):
            if (name := names.get_name(weight.name, try_suffixes=(".weight", ".bias"))) is None:
                raise Unsupported(f"GGUF has no known name for its tensor {weight.name}")
            value = _layout(name, weight.value, config, architecture).float().cpu()
            before = (
                None
                if weight.before is None
                else _layout(name, weight.before, config, architecture)
            )
            verifier.record(name, value, before)
            kind = "f32" if value.ndim == 1 else method if value.shape[1] % _BLOCK == 0 else "f16"
            raw = gguf.GGMLQuantizationType[kind.upper()]
            writer.add_tensor(name, gguf.quantize(value.contiguous().numpy(), raw), raw_dtype=raw)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return verifier


def _add_shape(writer: Any, config: PretrainedConfig) -> None:
    writer.add_name(Path(config.name_or_path).name or config.model_type)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_rotary(writer: Any, policy: Policy, architecture: str) -> None:
    from gguf import RopeScalingType

    settings, frequencies = rotary_settings(policy.model)
    kind, size = settings["rope_type"], head_size(policy.model.config)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(settings["rope_theta"])
    if kind == "llama3" and architecture == "llama":
        plain = settings["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).numpy())
    elif kind == "linear" or (
        kind == "yarn" and not {"attention_factor", "beta_fast", "mscale"} & settings.keys()
    ):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
        if length := settings.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(length)
    elif kind != "default":
        raise Unsupported(f"its {kind} RoPE scaling is not supported")


def _layout(name: str, tensor: Tensor, config: PretrainedConfig, architecture: str) -> Tensor:
    """llama.cpp's Llama rotates neighbouring pairs of a head's values, where transformers pairs its two halves."""
    if architecture != "llama" or not (".attn_q." in name or ".attn_k." in name):
        return tensor
    return tensor.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2)


def _quantise(source: Path, target: Path, method: str) -> None:
    command = ["llama-quantize", str(source.resolve()), str(target.resolve()), method]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        raise ExportError(
            f"llama-quantize failed: {process.stderr.strip()[-300:]!r}. Try q8_0, which doesn't "
            "use it."
        )


def _check(verifier: Verifier, path: Path, method: str) -> None:
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(name: str) -> Tensor:
        return torch.from_numpy(
            np.array(gguf.dequantize(tensors[name].data[:ROWS], tensors[name].tensor_type))
        )

    verifier.check(read, method, _TOLERANCES[method])
