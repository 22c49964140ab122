"""Writes a merged model for llama.cpp, with the `gguf` package. K-quants need `llama-quantize`."""

import importlib.util
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from fastgrpo.export.change import ROWS, Change, Kept, require
from fastgrpo.export.gguf_vocabulary import Unsupported, add_endings, add_vocabulary
from fastgrpo.export.verify import check_written
from fastgrpo.export.weights import ExportError, MergedWeights, Weight
from fastgrpo.patches.architecture import head_size, rotary_settings
from fastgrpo.policy.endings import Endings
from fastgrpo.policy.policy import Policy

logger = logging.getLogger(__name__)

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_BUILT_IN = ("q8_0", "f16", "f32")  # the smallest first
# The relative rounding error allowed for each method, with a margin.
_TOLERANCES = {
    "f32": 1e-6,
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


def checked_methods(asked: str | Sequence[str] | None) -> list[str]:
    given = [asked] if isinstance(asked, str) else asked or ()
    methods = list(dict.fromkeys(str(method).lower() for method in given))
    is_known = set(methods) <= _TOLERANCES.keys()
    if asked is not None and not (methods and is_known):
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
    policy: Policy,
    tokenizer: PreTrainedTokenizerBase,
    endings: Endings,
    folder: Path,
    methods: Sequence[str],
    *,
    force: bool,
) -> list[str]:
    """Returns the files' names. With no `methods`, it takes the first that keeps the training."""
    change = Change.of(_tensors(policy), has_adapter=hasattr(policy.model, "peft_config"))
    kept = {method: change.kept_by(partial(_rounded, method=method)) for method in _BUILT_IN}
    keeping = [method for method in _BUILT_IN if kept[method].is_enough]
    if not methods:
        methods = keeping[:1]
        if methods[0] != _BUILT_IN[0]:
            logger.warning(
                "fastgrpo: writing %s, since q8_0 would keep only %.0f%% of what training changed.",
                methods[0],
                100 * kept["q8_0"].share,
            )
    way_out = f"Choose {keeping[0]}, which keeps it."
    for method in methods:
        if method in _BUILT_IN:
            require(kept[method], method, way_out, force=force)

    # llama-quantize makes the other methods from a file that is not quantised.
    unquantised = "f16" if "f16" in keeping else "f32"
    sources = {method: method if method in _BUILT_IN else unquantised for method in methods}
    paths = {method: folder / f"model.{method.upper()}.gguf" for method in [*methods, unquantised]}
    for source in dict.fromkeys(sources.values()):
        _write(policy, tokenizer, endings, paths[source], source)
    for method, source in sources.items():
        if method != source:
            _quantise(paths[source], paths[method], method)
        kept_in_the_file = _read_back(change, paths[method], method)
        if method != source:
            require(kept_in_the_file, method, way_out, force=force)
    if unquantised not in methods:
        paths[unquantised].unlink(missing_ok=True)
    return [paths[method].name for method in methods]


def _architecture(config: PretrainedConfig) -> str:
    if config.model_type not in _ARCHITECTURES:
        raise Unsupported(
            f"it is a {config.model_type} model, and only {', '.join(_ARCHITECTURES)} are supported"
        )
    return _ARCHITECTURES[config.model_type]


def _write(
    policy: Policy, tokenizer: PreTrainedTokenizerBase, endings: Endings, path: Path, method: str
) -> None:
    import gguf

    config = policy.model.config
    architecture = _architecture(config)
    writer = gguf.GGUFWriter(path, architecture)
    file_type = "ALL_F32" if method == "f32" else f"MOSTLY_{method.upper()}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    add_vocabulary(writer, tokenizer, config.vocab_size)
    add_endings(writer, tokenizer, endings.token_ids)

    # The header lists every tensor, so tensors go to a temporary file first. That file is beside
    # the result, since the system's temporary folder may be in RAM.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        writer.use_temp_file = True
        writer.temp_file = spool
        _add_rotary(writer, policy, architecture)
        for weight in _tensors(policy):
            data, kind = _quantised(weight.value, method)
            writer.add_tensor(weight.name, data, raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _tensors(policy: Policy) -> Iterator[Weight]:
    """The merged weights, in llama.cpp's names and layout."""
    import gguf

    config = policy.model.config
    architecture = _architecture(config)
    known_as = gguf.MODEL_ARCH[architecture.upper()]
    names = gguf.get_tensor_name_map(known_as, config.num_hidden_layers)
    for weight in MergedWeights(policy):
        name = names.get_name(weight.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise Unsupported(f"GGUF has no known name for its tensor {weight.name}")
        layout = partial(_layout, name, config=config, architecture=architecture)
        yield replace(weight, name=name).mapped(layout)


def _quantised(tensor: Tensor, method: str) -> tuple[Any, Any]:
    """The tensor's bytes in a file, and their type."""
    import gguf

    kind = gguf.GGMLQuantizationType[_stored_as(tensor, method).upper()]
    return gguf.quantize(tensor.float().cpu().contiguous().numpy(), kind), kind


def _rounded(weight: Weight, method: str) -> Tensor:
    import gguf

    return torch.from_numpy(np.array(gguf.dequantize(*_quantised(weight.value, method))))


def _stored_as(tensor: Tensor, method: str) -> str:
    if tensor.ndim == 1:
        return "f32"
    if method == "q8_0" and tensor.shape[1] % _BLOCK:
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


def _read_back(change: Change, path: Path, method: str) -> Kept:
    """Checks the file, and says how much of the change it holds."""
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(sample: Weight) -> Tensor:
        tensor = tensors[sample.name]
        return torch.from_numpy(np.array(gguf.dequantize(tensor.data[:ROWS], tensor.tensor_type)))

    check_written(change, read, _TOLERANCES[method])
    return change.kept_in(lambda sample: read(sample) - sample.untrained().value)
