"""Loads a model from the Hub or a folder onto one device, in a dtype that suits the device."""

import gc
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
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
from fastgrpo.policy import checks, migration, note, quantisation
from fastgrpo.policy.image_prompts import processor_folder
from fastgrpo.policy.policy import Origin, Policy
from fastgrpo.policy.precision import Bits, choose_dtype, default_device, gains_from_cpu_bf16
from fastgrpo.runs import result
from fastgrpo.runs.run import Run
from fastgrpo.settings.job_file import JOB, read_job
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_ALLOW_PICKLE = (
    "If you trust it, load it with allow_pickle=True, or --allow-pickle on the command line."
)


@dataclass(frozen=True)
class _Source:
    """A Hub name or a folder, and the keywords with which to fetch from it."""

    name: str
    hub: Mapping[str, Any]

    @property
    def location(self) -> dict[str, Any]:
        """The keywords for functions that fetch a file, and run no code."""
        return {key: value for key, value in self.hub.items() if key != "trust_remote_code"}

    def find(self, file: str) -> Path | None:
        return note.find_file(self.name, file, self.location)

    def commit_of(self, file: str) -> str | None:
        """The Hub's cache keeps a file under the commit that it came from."""
        if Path(self.name).is_dir():
            return None
        path = self.find(file)
        found = re.search(r"snapshots/([0-9a-f]{40})/", path.as_posix() if path else "")
        return found[1] if found else None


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
    """A model with its `Policy`. If `name` holds an adapter, that is loaded ready to train."""
    check_name(name)
    ignore_old_torchao()
    source = _Source(result.openable(name), hub)
    is_adapter, base, config = _base_of(source)
    if not allow_pickle:
        model_kwargs.setdefault("use_safetensors", True)
        if is_adapter:
            with only_safetensors(name, _ALLOW_PICKLE):
                cached_file(source.name, "adapter_model.safetensors", **source.location)
    _check_stored_bits(base.name, config, bits)
    is_bf16_for_speed = gains_from_cpu_bf16(dtype, device, config)
    dtype = choose_dtype(dtype, device, config, fp32_residual=True)
    noted = note.read(source.name, source.location)

    model = _read_base(base, config, noted, dtype, bits, device, model_kwargs)
    needs_fp32_residual = dtype == torch.float16 and overflows_in_fp16(config)
    if needs_fp32_residual and not _works_with_fp32_residual(model):
        del model
        gc.collect()
        return load(
            name,
            max_seq_length=max_seq_length,
            dtype=torch.float32,
            bits=bits,
            device=device,
            hub=hub,
            allow_pickle=allow_pickle,
            **model_kwargs,
        )

    tokenizer = _saved_tokenizer(source, base, config)
    if has_towers(config):
        _find_processor(model, source, base)
    origin = Origin(
        commit=source.commit_of("adapter_config.json" if is_adapter else "config.json"),
        base_commit=base.commit_of("config.json"),
        base_subfolder=base.hub.get("subfolder"),
        base_vocabulary=model.get_input_embeddings().weight.shape[0],
    )
    if is_adapter:
        _as_in_training(model, noted)
    policy = Policy(
        model,
        tokenizer,
        dtype=torch.bfloat16 if is_bf16_for_speed else dtype,
        max_seq_length=_supported_length(name, model.config, max_seq_length),
        is_bf16_for_speed=is_bf16_for_speed,
        origin=origin,
    )
    policy.run = _run_of(name, source)
    if is_adapter and Path(name).is_dir():
        origin.adapter_folder = Path(source.name).resolve()
    policy.attach()
    if is_adapter:
        return _with_adapter(model, source)
    return model


def _run_of(name: str, source: _Source) -> Run:
    """`source` has the weights that `name` stands for."""
    if source.name != name:
        notice = f"the result of the run in {name} is {source.name}, so that is opened."
        logger.warning("fastgrpo: %s", printable(notice))
    if Path(name).is_dir():
        return Run.read(Path(name, source.hub.get("subfolder") or ""))
    job = source.find(JOB)
    return Run(read_job(job.parent)) if job else Run()


def _check_stored_bits(name: str, config: PretrainedConfig, bits: Bits) -> None:
    stored = quantisation.stored_bits(config)
    if stored in (None, bits):
        return
    asked = f"load_in_{bits}bit=True" if bits else "load_in_4bit=False or full_finetuning=True"
    raise ValueError(
        f"{name!r} is stored in {stored} bits, so it cannot be loaded with {asked}. Leave that "
        "out, or load the unquantised model that it was made from."
    )


def _read_base(
    base: _Source,
    config: PretrainedConfig,
    noted: Mapping[str, Any],
    dtype: torch.dtype,
    bits: Bits,
    device: torch.device,
    model_kwargs: Mapping[str, Any],
) -> PreTrainedModel:
    """Read the base model's weights, and quantise them on the way."""
    keywords = dict(model_kwargs)
    if has_attention_softcap(config):
        keywords.setdefault("attn_implementation", "eager")
    if "quantization_config" not in keywords:
        keywords = quantisation.keywords(config, bits, dtype) | keywords
    options = {
        "device_map": {"": device},
        **dtype_keyword(dtype),
        **base.hub,
        **without_hub_kernels(**keywords),
    }
    read = partial(auto_class(config).from_pretrained, base.name, **options)
    keeps_experts = migration.has_unquantised_experts(noted)
    with bitsandbytes_allowed_on_a_cpu(), only_safetensors(base.name, _ALLOW_PICKLE):
        if bits == 4 and not keeps_experts:
            model = quantisation.with_4bit_experts(read, config, dtype)
        else:
            model = read()
            if quantisation.is_mxfp4(config):
                quantisation.cast_dequantised_experts(model, dtype)
    if bits and not keeps_experts:
        quantisation.warn_of_unquantised_experts(model, bits)
    if quantisation.stored_bits(config):
        compute_in(model, dtype)  # The checkpoint's own dtype has overridden the one asked for.
    return model


def _saved_tokenizer(
    source: _Source, base: _Source, config: PretrainedConfig
) -> PreTrainedTokenizerBase:
    """An adapter's folder may hold the tokenizer and chat template that it was trained with."""
    if not source.find("tokenizer_config.json"):
        source = base
    # The config is passed, since an adapter has no config.json of its own.
    return _tokenizer(source.name, {"config": config, **source.hub})


def saved_tokenizer(name: str, hub: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    """The tokenizer that `load` would give the model. No weights are read."""
    check_name(name)
    source = _Source(result.openable(name), hub)
    _, base, config = _base_of(source)
    return _saved_tokenizer(source, base, config)


def _find_processor(model: PreTrainedModel, source: _Source, base: _Source) -> None:
    """Record where the processor's files are. It is loaded when a prompt first has an image."""
    own_folder = processor_folder(source.name, source.location)
    base_folder = processor_folder(base.name, base.location)
    vision = Vision.of(model)
    vision.folder = own_folder or base_folder
    vision.trust_remote_code = source.hub["trust_remote_code"]


def _supported_length(name: str, config: PretrainedConfig, asked: int | None) -> int:
    limit = context_limit(config)
    if asked is not None and asked > limit:
        logger.warning(
            "fastgrpo: %s supports only %d tokens, so max_seq_length is lowered to that.",
            name,
            limit,
        )
    return min(asked or limit, limit)


def _with_adapter(model: PreTrainedModel, source: _Source) -> PeftModel:
    weights = source.find("adapter_model.safetensors")
    if weights is None:
        return PeftModel.from_pretrained(model, source.name, is_trainable=True, **source.location)
    # PEFT is given the folder, since it ignores `local_files_only`.
    with migration.in_current_names(weights.parent, model) as folder:
        return PeftModel.from_pretrained(model, str(folder), is_trainable=True)


def _works_with_fp32_residual(model: PreTrainedModel) -> bool:
    keep_4bit_layout(model)
    check = partial(checks.check_fp32_residual, model)
    path = f"float16 products on {type(model).__name__}"
    return verified(path, check, model.device, fallback="float32", owner=model)


def bits_as_saved(name: str, hub: Mapping[str, Any], default: Bits) -> Bits:
    """The bits that a checkpoint is stored in, or that fastgrpo trained it in, or `default`."""
    check_name(name)
    source = _Source(result.openable(name), hub)
    _, _, config = _base_of(source)
    stored = quantisation.stored_bits(config)
    if stored:
        return stored
    return note.read(source.name, source.location).get("base_bits", default)


def tokenizer_for(model: torch.nn.Module, given: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer to give to `Policy.of`. A model that already has a policy needs none.

    If a processor is given, the model keeps it for its images.
    """
    if isinstance(given, ProcessorMixin):
        Vision.of(base_model(model)).processor = given
        given.tokenizer.chat_template = given.chat_template or given.tokenizer.chat_template
        return given.tokenizer
    if given is None and Policy.find(model) is None:
        return own_tokenizer(model)
    return given


def own_tokenizer(model: torch.nn.Module) -> PreTrainedTokenizerBase:
    """For a model that fastgrpo did not load, the tokenizer from where the model came."""
    source = base_model(model).name_or_path
    files = ("tokenizer_config.json", "tokenizer.json")
    if not source or not any(note.find_file(source, file, {}) for file in files):
        raise ValueError(
            "This model was not loaded from a place that has its tokenizer. Pass it as "
            "processing_class."
        )
    return _tokenizer(source, {"trust_remote_code": False})


def _tokenizer(source: str, hub: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(source, **without_mistral_format(**hub))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _base_of(source: _Source) -> tuple[bool, _Source, PretrainedConfig]:
    """Whether `source` holds an adapter, where the base model is, and that model's config."""
    is_adapter = find_adapter_config_file(source.name, **source.location) is not None
    base = source
    if is_adapter:
        adapter = PeftConfig.from_pretrained(source.name, **source.location)
        subfolder = note.read(source.name, source.location).get("base_subfolder", "")
        hub = {**source.hub, "revision": adapter.revision, "subfolder": subfolder}
        base = _Source(adapter.base_model_name_or_path, hub)
    return is_adapter, base, AutoConfig.from_pretrained(base.name, **base.hub)


def _as_in_training(model: PreTrainedModel, noted: Mapping[str, Any]) -> None:
    """Give a base model the vocabulary and the EOS ids that it had when its adapter was saved."""
    size = noted.get("vocab_size")
    if size not in (None, model.config.get_text_config().vocab_size):
        # The adapter's file has the new rows.
        model.resize_token_embeddings(size, mean_resizing=False)
    if noted.get("eos_token_id") is not None:
        model.generation_config.eos_token_id = noted["eos_token_id"]


@contextmanager
def only_safetensors(name: str, way_out: str) -> Iterator[None]:
    """If the block finds no safetensors file, say why .bin files are refused, and `way_out`."""
    try:
        yield
    except OSError as error:
        if "safetensors" not in str(error):
            raise
        raise OSError(
            f"The safetensors weights of {name!r} could not be loaded ({error}). If it has only a "
            f".bin file, that is a pickle, which can run code as it loads. {way_out}"
        ) from None


def check_name(name: str) -> None:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if not Path(name).exists() and is_path:
        raise FileNotFoundError(
            f"There is no model folder at {name!r}. Give a folder, or a Hub name like "
            "'Qwen/Qwen3-0.6B'."
        )


def one_device(device_map: object) -> torch.device:
    """The device that a transformers-style `device_map` names. One process uses one device."""
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        (device_map,) = set(device_map.values())
    if device_map in (None, "auto", "sequential", "balanced"):
        return default_device()
    if isinstance(device_map, int):
        return torch.device("cuda", device_map)
    if isinstance(device_map, str | torch.device):
        device_type = str(device_map).partition(":")[0]
        if device_type in ("cpu", "cuda"):
            return torch.device(device_map)
    raise ValueError(
        f"device_map={device_map!r} is not one CPU or CUDA device. Leave it out, or pass one like "
        "'cuda:0'."
    )
