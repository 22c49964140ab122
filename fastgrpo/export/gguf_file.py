"""Writes a merged model for llama.cpp, with the `gguf` package. K-quants need `llama-quantize`."""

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
_TOLERANCES = {
    "f16": 1e-3,
    "q8_0": 0.02,
    "q6_k": 0.1,
    "q5_k_m": 0.15,
    "q5_k_s": 0.15,
    "q5_0": 0.15,
    "q4_k_m": 0.25,
    "q4_k_s": 0.25,
    "q4_0": 0.25,
    "q3_k_m": 0.4,
    "q2_k": 0.6,
}
_BLOCK = 32


def checked_methods(asked: str | Sequence[str]) -> list[str]:
    given = [asked] if isinstance(asked, str) else asked
    methods = list(dict.fromkeys(str(method).lower() for method in given))
    if not methods or not set(methods) <= _TOLERANCES.keys():
        raise ValueError(
            f"quantization_method={asked!r} is not known. Choose from {', '.join(_TOLERANCES)}."
        )
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("Writing GGUF needs the gguf package. Run `pip install gguf`.")
    others = [method for method in methods if method not in _BUILT_IN]
    if others and not shutil.which("llama-quantize"):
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
    # llama-quantize makes the other methods from an f16 file.
    sources = {method: method if method in _BUILT_IN else "f16" for method in methods}
    verifiers = {}
    for source in dict.fromkeys(sources.values()):
        verifiers[source] = _write(policy, tokenizer, paths[source], source)
    for method, source in sources.items():
        if method != source:
            _quantise(paths[source], paths[method], method)
        _check(verifiers[source], paths[method], method)
    if "f16" not in methods:
        paths["f16"].unlink(missing_ok=True)
    return [paths[method].name for method in methods]


def _write(policy: Policy, tokenizer: PreTrainedTokenizerBase, path: Path, method: str) -> Verifier:
    import gguf

    config = policy.model.config
    architecture = _ARCHITECTURES.get(config.model_type)
    if architecture is None:
        raise Unsupported(
            f"it is a {config.model_type} model, and only {', '.join(_ARCHITECTURES)} are supported"
        )
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{method.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    add_vocabulary(writer, tokenizer, config.vocab_size)
    if tokenizer.chat_template:
        end = end_of_turn_id(tokenizer, {})
        if end is not None:
            writer.add_eot_token_id(end)

    # The header lists every tensor, so tensors go to a temporary file first. That file is beside
    # the result, since the system's temporary folder may be in RAM.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        writer.use_temp_file = True
        writer.temp_file = spool
        _add_rotary(writer, policy, architecture)
        verifier = _add_tensors(writer, policy, architecture, method)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return verifier


def _add_tensors(writer: Any, policy: Policy, architecture: str, method: str) -> Verifier:
    import gguf

    config = policy.model.config
    known_as = gguf.MODEL_ARCH[architecture.upper()]
    names = gguf.get_tensor_name_map(known_as, config.num_hidden_layers)
    verifier = Verifier(has_adapter=hasattr(policy.model, "peft_config"))
    for weight in MergedWeights(policy):
        name = names.get_name(weight.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise Unsupported(f"GGUF has no known name for its tensor {weight.name}")
        value = _layout(name, weight.value, config, architecture).float().cpu()
        if weight.before is not None:
            verifier.record(name, value, _layout(name, weight.before, config, architecture))
        kind = gguf.GGMLQuantizationType[_stored_as(value, method).upper()]
        writer.add_tensor(name, gguf.quantize(value.contiguous().numpy(), kind), raw_dtype=kind)
    return verifier


def _stored_as(tensor: Tensor, method: str) -> str:
    if tensor.ndim == 1:
        return "f32"
    if tensor.shape[1] % _BLOCK:
        return "f16"
    return method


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
    kind = settings["rope_type"]
    size = head_size(policy.model.config)
    is_tuned = any(name in settings for name in ("attention_factor", "beta_fast", "mscale"))
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(settings["rope_theta"])
    if kind == "llama3" and architecture == "llama":
        plain = settings["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).numpy())
    elif kind == "linear" or (kind == "yarn" and not is_tuned):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
        length = settings.get("original_max_position_embeddings")
        if length:
            writer.add_rope_scaling_orig_ctx_len(length)
    elif kind != "default":
        raise Unsupported(f"its {kind} RoPE scaling is not supported")


def _layout(name: str, tensor: Tensor, config: PretrainedConfig, architecture: str) -> Tensor:
    """llama.cpp's Llama rotates pairs of neighbours in a head, where transformers pairs halves."""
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
        rows = gguf.dequantize(tensors[name].data[:ROWS], tensors[name].tensor_type)
        return torch.from_numpy(np.array(rows))

    verifier.check(read, method, _TOLERANCES[method])
