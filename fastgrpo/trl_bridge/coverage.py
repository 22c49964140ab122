"""Says whether our scoring and engines can serve a TRL trainer.

An obstacle is the reason why they cannot, or None if they can.
"""

import importlib.util
from typing import Any

from torch import nn
from transformers import AutoConfig, PretrainedConfig, ProcessorMixin

from fastgrpo.patches import launch
from fastgrpo.patches.architecture import has_towers
from fastgrpo.patches.trl import generation, modules, scoring
from fastgrpo.patches.trl.configs import generation_kwargs, was_given
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy.prepare import adapter_reads_prompt
from fastgrpo.trl_bridge.sampler import OUR_NAMES, THEIR_NAMES

# In these losses a row's weight does not depend on which rows share its micro-batch.
_ORDER_FREE_LOSSES = ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "vespo")
_SERVER_FIELDS = ("vllm_mode", "vllm_server_base_url", "vllm_server_host", "vllm_server_port")
_ONLY_THEIR_VLLM = ("vllm_guided_decoding_regex", "vllm_structured_outputs_regex")
_OTHER_ENGINES = ("use_transformers_paged", "use_transformers_continuous_batching")


def zero_stage(args: Any) -> int | None:
    """DeepSpeed's ZeRO stage, or None without DeepSpeed."""
    if args.deepspeed_plugin:
        return args.deepspeed_plugin.zero_stage
    return None


def model_obstacle(model: nn.Module | str, processing_class: object, args: Any) -> str | None:
    if modules.is_first_release():
        return "this release samples and scores inside its loss"
    if args.fsdp or launch.asked_sharding() == "FSDP":
        return "FSDP holds the model"
    if args.device.type not in ("cpu", "cuda"):
        return f"it trains on {args.device.type}"
    config = _config(model, args)
    if config is None or config.is_encoder_decoder or isinstance(processing_class, ProcessorMixin):
        return "it is not a plain text model"
    if isinstance(model, str):
        if has_towers(config):
            return "it is not a plain text model"
        return None
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    if adapter_reads_prompt(model):
        return "the adapter acts on the prompt's tokens"
    return None


def scoring_obstacle(trainer: Any, config: PretrainedConfig) -> str | None:
    args = trainer.args
    config = config.get_text_config()
    if not scoring.is_applied():
        return "its patch failed"
    # Where TRL's entropies have a gradient, a subclass's loss may use it.
    if hasattr(args, "entropy_coef") and (args.entropy_coef or args.use_adaptive_entropy):
        return "an entropy bonus needs the entropy's gradient"
    if hasattr(args, "entropy_coef") and scoring.has_own_loss(trainer):
        return f"{type(trainer).__name__}'s loss may need the entropy's gradient"
    if getattr(args, "cast_lm_head_to_fp32", False):
        return "cast_lm_head_to_fp32 is set"
    if hasattr(args, "router_aux_loss_coef") and hasattr(config, "output_router_logits"):
        coefficient = args.router_aux_loss_coef
        if coefficient is None:
            coefficient = getattr(config, "router_aux_loss_coef", 0.0)
        if coefficient:
            return "the router has a loss of its own"
    return None


def sampling_obstacle(args: Any, *, is_ours: bool) -> str | None:
    """`is_ours` says whether fastgrpo loaded the model."""
    if not generation.is_applied():
        return "its patch failed"
    if zero_stage(args) == 3:
        return "ZeRO-3 has partitioned the weights"
    if zero_stage(args) is not None and args.use_vllm:
        return "DeepSpeed moves the weights that vLLM would share"
    unknown = generation_kwargs(args).keys() - OUR_NAMES - THEIR_NAMES
    if unknown:
        return f"generation_kwargs has {min(unknown)!r}"
    names = _ONLY_THEIR_VLLM if args.use_vllm else _OTHER_ENGINES
    for name in names:
        if getattr(args, name, None):
            return f"{name} is set"
    if args.use_vllm and _wants_a_server(args, is_ours=is_ours):
        return "vllm_mode is 'server'"
    if args.use_vllm and getattr(args, "vllm_tensor_parallel_size", 1) > 1:
        return "vllm_tensor_parallel_size is above 1"
    return None


def _wants_a_server(args: Any, *, is_ours: bool) -> bool:
    """Some releases default to vLLM's server, which a notebook for one GPU does not mean to use."""
    if getattr(args, "vllm_mode", None) != "server":
        return False
    if not is_ours and importlib.util.find_spec("vllm") is not None:
        return True
    return any(was_given(args, name) for name in _SERVER_FIELDS)


def order_is_free(trainer: Any) -> bool:
    """Whether the update is the same, however a generation batch is dealt out to micro-batches."""
    args = trainer.args
    return (
        hasattr(args, "steps_per_generation")
        and args.gradient_accumulation_steps % args.steps_per_generation == 0
        and args.loss_type in _ORDER_FREE_LOSSES
        and getattr(args, "top_entropy_quantile", 1.0) == 1.0
        and has_usual_loss(trainer)
    )


def has_usual_loss(trainer: Any) -> bool:
    """Whether the loss takes its log-probs from the call that we answer.

    Liger's loss and a subclass's may not.
    """
    uses_liger = trainer.args.use_liger_kernel or getattr(trainer.args, "use_liger_loss", False)
    return not uses_liger and not scoring.has_own_loss(trainer)


def _config(model: nn.Module | str, args: Any) -> PretrainedConfig | None:
    if not isinstance(model, str):
        return base_model(model).config
    options = getattr(args, "model_init_kwargs", None) or {}
    hub_options = ("revision", "token", "cache_dir", "subfolder")
    hub = {name: options[name] for name in hub_options if name in options}
    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=False, **hub)
    except (OSError, ValueError):  # TRL may know how to load it, and has the better error if not.
        return None
