"""Loads a model from the Hub or a folder onto one device, in a dtype that suits the device."""

import gc
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file, find_adapter_config_file

from fastgrpo.kernels.selfcheck import verified
from fastgrpo.layers.vision import Vision
from fastgrpo.patches.architecture import (
    auto_class,
    context_limit,
    has_attention_softcap,
    has_towers,
    overflows_in_fp16,
)
from fastgrpo.patches.loading import (
    bitsandbytes_allowed_on_a_cpu,
    compute_in,
    dtype_keyword,
    keep_4bit_layout,
    without_hub_kernels,
    without_mistral_format,
)
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import checks, note, quantisation
from fastgrpo.policy.image_prompts import processor_folder
from fastgrpo.policy.migration import in_current_names
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import Bits, choose_dtype, default_device, gains_from_cpu_bf16
from fastgrpo.runs.run import Run

logger = logging.getLogger(__name__)

_ALLOW_PICKLE = (
    "If you trust it, load it with allow_pickle=True, or --allow-pickle on the command line."
)


def load(
    name: str,
    *,
    max_seq_length: int | None,
    dtype: torch.dtype | str | None,
    bits: Bits,
    device: torch.device,
    hub: dict[str, Any],
    allow_pickle: bool = False,
    **model_kwargs: Any,
) -> torch.nn.Module:
    """A model with its `Policy`. If `name` holds an adapter, that adapter on its base model, ready to train on."""
    check_name(name)
    ignore_old_torchao()
    location = _location(hub)
    is_adapter, base_name, base_hub, config = _base_of(name, hub)
    if is_adapter and not allow_pickle:
        with only_safetensors(name, _ALLOW_PICKLE):
            cached_file(name, "adapter_model.safetensors", **location)
    if (stored := quantisation.stored_bits(config)) not in (None, bits):
        asked = f"load_in_{bits}bit=True" if bits else "load_in_4bit=False or full_finetuning=True"
        raise ValueError(
            f"{base_name!r} is stored in {stored} bits, so it cannot be loaded with {asked}. Leave that out, or load "
            "the unquantised model that it was made from."
        )
    is_bf16_for_speed = gains_from_cpu_bf16(dtype, device, config)
    dtype = choose_dtype(dtype, device, config, fp32_residual=True)
    in_fp32 = partial(
        load,
        name,
        max_seq_length=max_seq_length,
        dtype=torch.float32,
        bits=bits,
        device=device,
        hub=hub,
        allow_pickle=allow_pickle,
        **model_kwargs,
    )
    if has_attention_softcap(config):
        model_kwargs.setdefault("attn_implementation", "eager")
    if "quantization_config" not in model_kwargs:
        model_kwargs = quantisation.keywords(config, bits, dtype) | model_kwargs
    if not allow_pickle:
        model_kwargs.setdefault("use_safetensors", True)
    noted = note.read(name, location)
    options = {
        "device_map": {"": device},
        **dtype_keyword(dtype),
        **base_hub,
        **without_hub_kernels(**model_kwargs),
    }
    read = partial(auto_class(config).from_pretrained, base_name, **options)
    with bitsandbytes_allowed_on_a_cpu(), only_safetensors(base_name, _ALLOW_PICKLE):
        if bits == 4 and note.has_4bit_experts(noted):
            model = quantisation.with_4bit_experts(read, config, dtype)
        else:
            model = read()
            if quantisation.is_mxfp4(config):
                quantisation.cast_dequantised_experts(model, dtype)
    if bits and note.has_4bit_experts(noted):
        quantisation.warn_of_unquantised_experts(model, bits)
    if stored:  # The checkpoint sets a dtype, which has overridden the one asked for.
        compute_in(model, dtype)
    if (
        dtype == torch.float16
        and overflows_in_fp16(config)
        and not _works_with_fp32_residual(model)
    ):
        del model
        gc.collect()
        return in_fp32()

    # An adapter's folder may hold the tokenizer that it was trained with, chat template and all.
    source, source_hub = (
        (name, hub)
        if note.find_file(name, "tokenizer_config.json", location)
        else (base_name, base_hub)
    )
    tokenizer = _tokenizer(
        source, {"config": config, **source_hub}
    )  # An adapter has no config.json of its own.
    if has_towers(config):
        folders = (
            processor_folder(name, location),
            processor_folder(base_name, _location(base_hub)),
        )
        Vision.of(model).folder, Vision.of(model).trust_remote_code = (
            folders[0] or folders[1],
            hub["trust_remote_code"],
        )

    size_of_base = model.get_input_embeddings().weight.shape[0]
    if is_adapter:
        _as_in_training(model, noted)

    limit = context_limit(model.config)
    if max_seq_length is not None and max_seq_length > limit:
        logger.warning(
            "fastgrpo: %s supports only %d tokens, so max_seq_length is lowered to that.",
            name,
            limit,
        )
    folder = Path(name).resolve() if is_adapter and Path(name).is_dir() else None
    Policy(
        model,
        tokenizer,
        torch.bfloat16 if is_bf16_for_speed else dtype,
        min(max_seq_length or limit, limit),
        adapter_folder=folder,
        base_vocabulary=size_of_base,
        is_bf16_for_speed=is_bf16_for_speed,
        run=Run.read(Path(name)) if Path(name).is_dir() else Run(),
    ).attach()
    if not is_adapter:
        return model
    if (weights := note.find_file(name, "adapter_model.safetensors", location)) is None:
        return PeftModel.from_pretrained(model, name, is_trainable=True, **location)
    with in_current_names(
        weights.parent, model
    ) as renamed:  # By its folder, since PEFT ignores `local_files_only`.
        return PeftModel.from_pretrained(model, str(renamed), is_trainable=True)


def _works_with_fp32_residual(model: PreTrainedModel) -> bool:
    keep_4bit_layout(model)
    check = partial(checks.check_fp32_residual, model)
    path = f"float16 products on {type(model).__name__}"
    return verified(path, check, model.device, fallback="float32", owner=model)


def bits_as_saved(name: str, hub: Mapping[str, Any], default: Bits) -> Bits:
    """The bits that a checkpoint is stored in or, if fastgrpo saved it, that it was trained in. Otherwise `default`."""
    check_name(name)
    return quantisation.stored_bits(_base_of(name, hub)[3]) or note.read(name, _location(hub)).get(
        "base_bits", default
    )


def tokenizer_for(model: torch.nn.Module, given: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer to give to `Policy.of`. A model that already has a policy needs none.

    If a processor is given, the model keeps it for its images.
    """
    if isinstance(given, ProcessorMixin):
        Vision.of(base_model(model)).processor = given
        given.tokenizer.chat_template = given.chat_template or given.tokenizer.chat_template
        return given.tokenizer
    return own_tokenizer(model) if given is None and Policy.find(model) is None else given


def own_tokenizer(model: torch.nn.Module) -> PreTrainedTokenizerBase:
    """For a model that fastgrpo did not load, the tokenizer from where the model came."""
    source = base_model(model).name_or_path
    if not (
        source
        and any(
            note.find_file(source, file, {}) for file in ("tokenizer_config.json", "tokenizer.json")
        )
    ):
        raise ValueError(
            "This model was not loaded from a place that has its tokenizer. Pass it as processing_class."
        )
    return _tokenizer(source, {"trust_remote_code": False})


def _tokenizer(source: str, hub: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(source, **without_mistral_format(**hub))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _location(hub: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in hub.items() if key != "trust_remote_code"}


def _base_of(
    name: str, hub: Mapping[str, Any]
) -> tuple[bool, str, Mapping[str, Any], PretrainedConfig]:
    """Whether `name` is an adapter, and the base model's name, Hub keywords and config."""
    if is_adapter := find_adapter_config_file(name, **_location(hub)) is not None:
        adapter = PeftConfig.from_pretrained(name, **_location(hub))
        name, hub = (
            adapter.base_model_name_or_path,
            {**hub, "revision": adapter.revision, "subfolder": ""},
        )
    return is_adapter, name, hub, AutoConfig.from_pretrained(name, **hub)


def _as_in_training(model: PreTrainedModel, noted: Mapping[str, Any]) -> None:
    """Gives a base model the vocabulary and the stopping that it had when its adapter was saved."""
    if (size := noted.get("vocab_size")) not in (None, model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(
            size, mean_resizing=False
        )  # The adapter's file has the new rows.
    if noted.get("eos_token_id") is not None:
        model.generation_config.eos_token_id = noted["eos_token_id"]


@contextmanager
def only_safetensors(name: str, way_out: str) -> Iterator[None]:
    """If the block finds no safetensors file, explains why .bin files are refused. `way_out` ends the message."""
    try:
        yield
    except OSError as error:
        if "safetensors" not in str(error):
            raise
        raise OSError(
            f"The safetensors weights of {name!r} could not be loaded ({error}). If it has only a .bin file, that is "
            f"a pickle, which can run code as it loads. {way_out}"
        ) from None


def check_name(name: str) -> None:
    if not Path(name).exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(
            f"There is no model folder at {name!r}. Give a folder, or a Hub name like 'Qwen/Qwen3-0.6B'."
        )


def one_device(device_map: object) -> torch.device:
    """The device that a transformers-style `device_map` names. One process uses one device."""
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        device_map = next(iter(device_map.values()))
    if device_map in (None, "auto", "sequential", "balanced"):
        return default_device()
    if isinstance(device_map, int):
        return torch.device("cuda", device_map)
    if isinstance(device_map, str | torch.device) and str(device_map).partition(":")[0] in (
        "cpu",
        "cuda",
    ):
        return torch.device(device_map)
    raise ValueError(
        f"device_map={device_map!r} is not one CPU or CUDA device. Leave it out, or pass one like 'cuda:0'."
    )
