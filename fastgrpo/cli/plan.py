"""`fastgrpo plan`: estimates a run's GPU memory from the model's config alone."""

import argparse
import dataclasses
import logging
from collections.abc import Sequence

import torch
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from fastgrpo.cli.numbers import positive_float, positive_int
from fastgrpo.layers import fusing
from fastgrpo.layers.activations import Keep
from fastgrpo.layers.states import has_known_layers
from fastgrpo.methods import checkpointing_setting
from fastgrpo.patches.architecture import context_limit, hollow_model
from fastgrpo.patches.dispatch import fused_attention_on_meta
from fastgrpo.patches.residual import can_have_fp32_residual, keep_residual_in_fp32
from fastgrpo.policy import memory
from fastgrpo.policy.loading import check_name
from fastgrpo.policy.memory import estimate, measuring
from fastgrpo.policy.memory.estimate import StepEstimate, gib
from fastgrpo.policy.memory.footprint import Footprint, Measured
from fastgrpo.policy.precision import choose_dtype, default_device
from fastgrpo.policy.quantisation import is_mxfp4, quantise_experts_on_meta
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_CUDA_CONTEXT_BYTES = 2**29
# If a step fills more of the free memory than this, fragmentation makes the run fail.
_MAX_FILL = 0.9


@dataclasses.dataclass(frozen=True)
class Forecast:
    name: str
    weights: int
    training: int  # the adapter, its gradients and the optimizer
    step: StepEstimate
    free: int  # what is left after `weights`, `training` and `teacher`
    longest_context: int
    context_limit: int
    teacher: int = 0  # its weights

    @property
    def peak(self) -> int:
        return self.weights + self.training + self.teacher + self._work

    @property
    def _work(self) -> int:
        return max(self.step.update_bytes, self.step.rollout_bytes)

    @property
    def fits(self) -> bool:
        return self._work <= _MAX_FILL * self.free


def run(argv: Sequence[str]) -> int:
    result = forecast(parse(argv))
    print(printable("\n".join(_describe(result))))
    return 0 if result.fits else 1


def _describe(result: Forecast) -> list[str]:
    step = result.step
    verdict = "That fits." if result.fits else "That does not fit."
    lines = [
        f"{result.name}: {step.group_size} completions of {step.completion_tokens:,} tokens "
        f"on a prompt of {step.prompt_tokens:,}",
        f"Weights:  {gib(result.weights)}, and {gib(result.training)} for training them",
    ]
    if result.teacher:
        lines.append(f"Teacher:  {gib(result.teacher)}")
    lines += [
        step.rollout_line(),
        step.update_line(),
        f"Peak:     {gib(result.peak)}. {verdict}",
    ]
    if result.longest_context:
        lines.append(_describe_longest_context(result))
    if result.fits:
        return lines
    if result.longest_context:
        return [*lines, "Lower --max-seq-length."]
    return [*lines, "Choose a smaller model, 4 bits or a lower --lora-rank."]


def _describe_longest_context(result: Forecast) -> str:
    longest = result.longest_context
    line = f"Longest context: {longest:,} tokens"
    if longest == result.context_limit:
        line += ", the model's own limit"
    else:
        line += ", running one sequence at a time"
    if result.step.plan.keep(longest) is Keep.INPUT_ON_HOST:
        line += f", with {gib(longest * result.step.footprint.host_token)} of pinned CPU memory"
    return line


def forecast(args: argparse.Namespace) -> Forecast:
    check_name(args.model)
    config = AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    device, dtype, total = _machine(args, config)
    on_gpu = device.type == "cuda"
    quantised = _is_quantised(args, config, on_gpu=on_gpu)
    model = _model_without_weights(args, config, dtype, quantised=quantised)
    weights, training = estimate.standing_bytes(
        model, quantised=quantised, has_reference=args.beta > 0
    )

    teacher = _teachers_bytes(args.teacher, dtype, on_gpu=on_gpu) if args.teacher else 0
    free = max(total - weights - training - teacher, 0)
    room = int(free * memory.USABLE[device.type])
    packed, measured = _looked_at(model)
    footprint = Footprint(
        config, dtype, lean_layers=fusing.has_lean_mlp(model), uses_triton=on_gpu, measured=measured
    )
    checkpointing = {"on": True, "off": False}.get(args.checkpointing, args.checkpointing)
    plan = memory.plan_update(footprint, device.type, room, checkpointing_setting(checkpointing))

    limit = context_limit(config)
    length = min(args.max_seq_length, limit)
    prompt = min(args.prompt_tokens or length // 4, length - 1)
    step = StepEstimate(
        footprint, plan, room, max(prompt, 1), length - prompt, args.num_generations, packed=packed
    )
    budget = int(_MAX_FILL * free)
    longest = min(footprint.most_tokens(budget, plan.leanest), budget // footprint.cache_token)
    precision = "4 bits" if quantised else str(dtype).removeprefix("torch.")
    return Forecast(
        name=f"{args.model} in {precision}",
        weights=weights,
        training=training,
        step=step,
        free=free,
        longest_context=min(longest // 256 * 256, limit),
        context_limit=limit,
        teacher=teacher,
    )


def _teachers_bytes(name: str, dtype: torch.dtype, *, on_gpu: bool) -> int:
    check_name(name)
    config = AutoConfig.from_pretrained(name)
    model = hollow_model(config, dtype).requires_grad_(False)
    if on_gpu:
        quantise_experts_on_meta(model, mxfp4=is_mxfp4(config))
    return estimate.standing_bytes(model, quantised=on_gpu, has_reference=False)[0]


def _is_quantised(args: argparse.Namespace, config: PretrainedConfig, *, on_gpu: bool) -> bool:
    if args.full_finetuning:
        return False
    if hasattr(config, "quantization_config"):
        return True
    return on_gpu if args.load_in_4bit is None else args.load_in_4bit


def _model_without_weights(
    args: argparse.Namespace, config: PretrainedConfig, dtype: torch.dtype, *, quantised: bool
) -> PreTrainedModel:
    model = hollow_model(config, dtype)
    if dtype == torch.float16 and can_have_fp32_residual(config):
        keep_residual_in_fp32(model)
    if quantised:
        quantise_experts_on_meta(model, mxfp4=is_mxfp4(config))
    if args.full_finetuning:
        return model
    adapted = estimate.with_adapter(model, args.lora_rank, on_experts=args.finetune_experts)
    return adapted.get_base_model()


def _looked_at(model: PreTrainedModel) -> tuple[bool, Measured | None]:
    """Whether the model can be packed, and what it keeps for each token."""
    if measuring.has_formula(model):
        return True, None
    try:
        with fused_attention_on_meta(), fusing.swapped(fusing.for_experts(model)):
            packed = has_known_layers(model.eval())
            return packed, measuring.measure(model, packed=packed, fused=True)
    except RuntimeError:
        logger.warning(
            "fastgrpo: this model cannot run without its weights, so the plan is only a rough one."
        )
        return True, None


def _machine(
    args: argparse.Namespace, config: PretrainedConfig
) -> tuple[torch.device, torch.dtype, int]:
    """Returns the device to plan for, the dtype to use on it, and its free bytes."""
    if args.gpu_memory:
        # Assume that this GPU has bf16. If it has only fp16, the sizes are the same.
        free = int(args.gpu_memory * 2**30) - _CUDA_CONTEXT_BYTES
        return torch.device("cuda"), getattr(torch, args.dtype or "bfloat16"), free
    device = default_device()
    free = int(memory.usable_bytes(device) / memory.USABLE[device.type])
    return device, choose_dtype(args.dtype, device, config, fp32_residual=True), free


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fastgrpo plan",
        description="Say whether a run fits, and the longest context that would. "
        "Only the model's config is read.",
        epilog="The exit status is 1 if it does not fit.",
    )
    add = parser.add_argument
    add("--model", required=True, help="a Hub name or a folder")
    add(
        "--gpu-memory",
        type=positive_float,
        metavar="GIB",
        help="plan for a GPU of this size (default: this machine)",
    )
    add(
        "--max-seq-length",
        type=positive_int,
        default=2048,
        help="tokens in prompt plus completion (default: 2048)",
    )
    add(
        "--prompt-tokens",
        type=positive_int,
        help="how many of those are the prompt (default: a quarter)",
    )
    add(
        "--num-generations",
        type=positive_int,
        default=8,
        help="completions for a prompt (default: 8)",
    )
    add("--load-in-4bit", action=argparse.BooleanOptionalAction, help="default: on a GPU only")
    add(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: chosen for the device"
    )
    add("--lora-rank", type=positive_int, default=16, help="default: 16")
    add(
        "--finetune-experts", action="store_true", help="put the adapter on a mixture's experts too"
    )
    add("--full-finetuning", action="store_true", help="train all weights instead of an adapter")
    add(
        "--beta",
        type=float,
        default=0.0,
        help="the KL coefficient; above 0, the reference weights take memory too",
    )
    add("--teacher", help="a model to distil from, which stays on the device")
    add("--checkpointing", choices=["auto", "off", "on", "offload"], default="auto")
    add(
        "--trust-remote-code",
        action="store_true",
        help="run the Python code that comes with the model",
    )
    return parser.parse_args(argv)
