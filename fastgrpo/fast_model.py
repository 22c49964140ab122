"""`FastModel`, the way in: load a model, and attach an adapter."""

import inspect
import logging
import os
from collections.abc import Sequence
from typing import Any, Literal

import peft
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.layers import host_embedding
from fastgrpo.methods import attach_methods, checkpointing_setting, for_inference, for_training
from fastgrpo.patches.architecture import has_towers
from fastgrpo.policy import adapters, migration, warm_weights
from fastgrpo.policy.image_prompts import processor_of
from fastgrpo.policy.loading import bits_as_saved, load, one_device
from fastgrpo.policy.policy import Policy, VllmSettings
from fastgrpo.policy.precision import Bits, default_bits
from fastgrpo.policy.serving import make_way_for, vllm_engine
from fastgrpo.policy.targets import ALL, Parts
from fastgrpo.policy.unsloth_keywords import naming_unknown_keywords, without_unsloths
from fastgrpo.trl_bridge.patching import patch_on_import

logger = logging.getLogger(__name__)

Checkpointing = bool | Literal["auto", "offload", "unsloth"]

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "subfolder")


class FastModel:
    """Makes ordinary transformers and PEFT models, plus `fast_generate` and Unsloth's exports."""

    for_inference = staticmethod(for_inference)
    for_training = staticmethod(for_training)

    @staticmethod
    def from_pretrained(
        model_name: str | os.PathLike[str],
        max_seq_length: int = 2048,
        dtype: torch.dtype | str | None = None,
        load_in_4bit: bool | None = None,
        *,
        load_in_8bit: bool = False,
        load_in_16bit: bool = False,
        full_finetuning: bool = False,
        engine: Literal["auto", "builtin", "vllm"] = "auto",
        fast_inference: bool = False,
        max_lora_rank: int | None = None,
        gpu_memory_utilization: float | None = None,
        use_gradient_checkpointing: Checkpointing = "auto",
        offload_embedding: bool = False,
        device_map: object = None,
        token: str | bool | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """Load a model, or an adapter with its base model, from a Hub name or a folder.

        Returns the model and its tokenizer. Weights that are stored quantised, or that fastgrpo
        saved, open in the bits that they were saved or trained in. Others are quantised to 4-bit
        NF4 on a GPU, and left unquantised on a CPU. `load_in_4bit`, `load_in_8bit`,
        `load_in_16bit` and `full_finetuning` override that. `dtype=None` follows the device.

        `engine="vllm"` starts vLLM on the same weights or raises, and `fast_inference=True` tries
        it. `max_lora_rank` limits only vLLM. Weights in a pickle need `allow_pickle`.
        `offload_embedding` keeps the input embeddings in the host's memory, unless the output layer
        shares them. Other keywords go to transformers' `from_pretrained`. TRL is patched, now or
        when it is imported.
        """
        kwargs = without_unsloths(kwargs)
        _check_one_mode(
            load_in_4bit=load_in_4bit,
            load_in_8bit=load_in_8bit,
            load_in_16bit=load_in_16bit and not full_finetuning,  # The two agree.
            full_finetuning=full_finetuning,
        )
        if not isinstance(max_seq_length, int) or max_seq_length < 2:
            raise ValueError(
                f"max_seq_length={max_seq_length!r} must be a whole number: prompt and "
                "completion, in tokens."
            )
        if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
            raise ValueError(
                f"gpu_memory_utilization={gpu_memory_utilization!r} must be above 0 and at most 1."
            )
        vllm = _vllm_settings(engine, fast_inference, max_lora_rank)
        checkpointing = checkpointing_setting(use_gradient_checkpointing)

        hub = {
            "token": None if token == "" else token,
            "revision": revision,
            "trust_remote_code": trust_remote_code,
        }
        hub |= {name: kwargs.pop(name) for name in _HUB_KEYWORDS if name in kwargs}
        if vllm:
            make_way_for(vllm)
        # `Path` would rewrite a Hub name's slash on Windows.
        name = os.path.expanduser(model_name)  # noqa: PTH111
        device = one_device(device_map)
        bits: Bits = None
        if load_in_8bit:
            bits = 8
        elif load_in_4bit:
            bits = 4
        elif load_in_4bit is None and not (load_in_16bit or full_finetuning):
            bits = bits_as_saved(name, hub, default=default_bits(device))
        own_keywords = inspect.signature(FastModel.from_pretrained).parameters
        with naming_unknown_keywords(kwargs, own_keywords, "transformers"):
            model = load(
                name,
                max_seq_length=max_seq_length,
                dtype=kwargs.pop("torch_dtype", dtype),
                bits=bits,
                device=device,
                hub=hub,
                allow_pickle=allow_pickle,
                **kwargs,
            )
        policy = Policy.of(model)
        policy.gpu_memory_utilization = gpu_memory_utilization
        policy.checkpointing = checkpointing
        policy.vllm = vllm
        vllm_engine(policy, training=full_finetuning)
        if offload_embedding:
            _offload_embedding(policy, is_trained=full_finetuning)
        attach_methods(model)
        if policy.origin.adapter_folder:
            warm_weights.restore(policy, policy.origin.adapter_folder)
        patch_on_import()
        return model, policy.tokenizer

    @staticmethod
    def get_peft_model(
        model: PreTrainedModel,
        r: int = 16,
        target_modules: str | Sequence[str] | None = None,
        lora_alpha: float = 16,
        lora_dropout: float = 0.0,
        bias: Literal["none", "all", "lora_only"] = "none",
        *,
        use_gradient_checkpointing: Checkpointing | None = None,
        random_state: int = 3407,
        use_rslora: bool = False,
        loftq_config: Any = None,
        finetune_vision_layers: bool = False,
        finetune_language_layers: bool = True,
        finetune_attention_modules: bool = True,
        finetune_mlp_modules: bool = True,
        finetune_experts: bool = False,
        **kwargs: Any,
    ) -> peft.PeftModel:
        """Attach a LoRA adapter, by default to the language model's linear layers.

        The head and any router get none. The `finetune_` keywords add a vision tower or a mixture's
        experts, or leave parts out. Other keywords go to PEFT's `LoraConfig`.

        A model that already has an adapter with these settings is returned as it is, so a
        notebook's cell can be run again.
        """
        policy = Policy.of(model)
        kwargs = without_unsloths(kwargs)
        if use_gradient_checkpointing is not None:
            policy.checkpointing = checkpointing_setting(use_gradient_checkpointing)
        if loftq_config:
            kwargs |= {"loftq_config": loftq_config, "init_lora_weights": "loftq"}
        settings = {
            "r": r,
            "target_modules": target_modules,
            "lora_alpha": lora_alpha,
            "lora_dropout": lora_dropout,
            "bias": bias,
            "use_rslora": use_rslora,
            **kwargs,
        }
        parts = Parts(
            vision_layers=finetune_vision_layers,
            language_layers=finetune_language_layers,
            attention_modules=finetune_attention_modules,
            mlp_modules=finetune_mlp_modules,
            experts=finetune_experts,
        )
        own_keywords = inspect.signature(FastModel.get_peft_model).parameters
        with naming_unknown_keywords(kwargs, own_keywords, "PEFT"):
            config = adapters.lora_config(model, settings, parts)
        is_default = target_modules in (None, ALL) and parts == Parts()
        if hasattr(model, "peft_config"):
            may_be_wider = is_default and migration.may_have_wider_default(policy)
            adapters.check_is_the_same(model, config, settings, allows_more_layers=may_be_wider)
            return model

        # The adapter may be on the embeddings too.
        was_offloaded = host_embedding.bring_back(policy.model)
        with torch.random.fork_rng(devices=[]):
            # PEFT draws the first weights on the CPU.
            torch.default_generator.manual_seed(random_state)
            adapted = adapters.attach(model, config)
        if was_offloaded:
            _offload_embedding(policy)
        policy.origin.has_default_targets = is_default
        vllm_engine(policy)  # to learn now whether vLLM can serve this adapter
        attach_methods(adapted)
        return adapted


class FastVisionModel(FastModel):
    """`FastModel` for a model that reads images. It gives a processor in place of a tokenizer."""

    @staticmethod
    def from_pretrained(
        model_name: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> tuple[PreTrainedModel, Any]:
        """`FastModel.from_pretrained`, which here returns the model and its processor."""
        model, _ = FastModel.from_pretrained(model_name, *args, **kwargs)
        if not has_towers(model.config):
            raise ValueError(
                f"{os.fspath(model_name)} is a text model, and has no vision tower. Load it with "
                "FastModel."
            )
        return model, processor_of(Policy.of(model))


FastLanguageModel = FastModel  # Unsloth's other name


def _check_one_mode(**modes: bool | None) -> None:
    chosen = [name for name, value in modes.items() if value]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(chosen)} exclude each other. Set only one of them.")


def _offload_embedding(policy: Policy, *, is_trained: bool = False) -> None:
    obstacle: str | None
    if is_trained:
        obstacle = "full_finetuning trains the embeddings"
    elif policy.uses_vllm:
        obstacle = "vLLM reads the embeddings on the GPU"
    else:
        obstacle = host_embedding.obstacle(policy.model)
    if obstacle:
        logger.warning("fastgrpo: offload_embedding has no effect, since %s.", obstacle)
    elif policy.device.type != "cpu":
        host_embedding.move_to_host(policy.model)


def _vllm_settings(
    engine: str, fast_inference: bool, max_lora_rank: int | None
) -> VllmSettings | None:
    if engine not in ("auto", "builtin", "vllm"):
        raise ValueError(f"engine={engine!r} is not known. Pass 'auto', 'builtin' or 'vllm'.")
    if engine == "builtin" or (engine == "auto" and not fast_inference):
        return None
    rank = VllmSettings.max_lora_rank if max_lora_rank is None else max_lora_rank
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"max_lora_rank={rank!r} must be a whole number, at least 1.")
    return VllmSettings(required=engine == "vllm", max_lora_rank=rank)
