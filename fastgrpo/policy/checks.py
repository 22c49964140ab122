"""The self-checks of a model's fast paths.

Each raises if the path disagrees with the model's own padded forward pass.

The tolerance is measured. The plain pass runs again with its embeddings moved by one rounding
error, and a fast path may differ by a few times what that changes. A token that sees the wrong
context differs by far more. That pass is skipped if the difference is so small that it passes
whatever is measured, as it usually is in fp32.
"""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.engine.base import Engine, generate
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.types import TokenIds
from fastgrpo.engine.vllm import VllmEngine
from fastgrpo.kernels.attention import SHORT
from fastgrpo.layers import forward, fusing
from fastgrpo.layers.image_tokens import images_of
from fastgrpo.layers.lora import lively_adapter
from fastgrpo.layers.states import observe
from fastgrpo.layers.vision import Vision, read
from fastgrpo.patches import residual
from fastgrpo.patches.architecture import embedding_shape, language_model, logit_transform
from fastgrpo.patches.recurrence import routed_recurrence
from fastgrpo.patches.vllm import text_model
from fastgrpo.patches.vllm.lora import Adapter
from fastgrpo.patches.wrappers import adaptable_layers
from fastgrpo.policy.heads import PlainPrediction
from fastgrpo.policy.packing import Batch, TokenSequence, lay_out, pack, pad

_TIMES_OWN_ERROR = 4
_PROMPT_LENGTHS = (3, 6)
_LONG_PROMPT_LENGTHS = (35, 40)  # over a block of vLLM's prefix cache
_COMPLETIONS = 4
_TREE_PROMPT_LENGTHS = (2, 3)
_COMPLETION_LENGTH = 4
_GRADIENT_ROWS = 8  # fewer than the distinct tokens, so that each row has a gradient
_TEMPERATURE = 1.5
_RANK = 8
_STRENGTH = 0.3  # of a probing adapter's output, over its input
_LONG_COMPLETION_LENGTH = 3  # so few that a fault in the first token alone moves the upper quartile
_TILE = 32
_PARAMS = SamplingParams(
    n=_COMPLETIONS,
    max_tokens=_COMPLETION_LENGTH,
    temperature=_TEMPERATURE,
    top_p=0.8,
    ignore_eos=True,
    seed=0,
)

CONTEXT_NEEDED = max(_PROMPT_LENGTHS) + _COMPLETION_LENGTH
ADAPTER_CONTEXT_NEEDED = 64


def check_training(
    model: PreTrainedModel, dtype: torch.dtype, *, packed: bool = False, fused: bool = False
) -> None:
    """A `packed` tree and our `fused` layers give the model's own log-probs and gradients."""
    draw = _token_source(model)
    try:
        _check_tree(model, dtype, _tree(draw), packed=packed, fused=fused)
    except ValueError:
        # Rounding may flip the choice of expert for a token that all the others see. A real fault
        # shows on other tokens too.
        _check_tree(model, dtype, _tree(draw), packed=packed, fused=fused)


def _check_tree(
    model: PreTrainedModel,
    dtype: torch.dtype,
    sequences: Sequence[TokenSequence],
    *,
    packed: bool,
    fused: bool,
) -> None:
    padded = pad(sequences, model.device)
    with torch.enable_grad(), lively_adapter(model, _STRENGTH):
        batch = pack(sequences, model.device) if packed else padded
        forwards = fusing.for_sequences(model) if fused else {}
        with fusing.swapped(forwards):
            logprobs, gradients = _score(model, batch)
        plain_logprobs, plain_gradients = _score(model, padded)
        jittered = cache(partial(_score, model, padded, rounding_step(model, dtype)))
        _compare("log-probs", logprobs, plain_logprobs, lambda: jittered()[0])
        _compare("gradients", gradients, plain_gradients, lambda: jittered()[1])


def check_decoding(model: PreTrainedModel, engine: Engine, dtype: torch.dtype) -> None:
    with lively_adapter(model, _STRENGTH):
        check_engine(model, engine, dtype)


def _tree(draw: Callable[[int], TokenIds]) -> list[TokenSequence]:
    """Two prompts that begin alike, each with two completions that begin alike."""
    system = draw(1)
    sequences = []
    for length in _TREE_PROMPT_LENGTHS:
        prompt = system + draw(length - 1)
        start = draw(1)
        for _ in range(2):
            sequences.append(_all_scored(prompt, start + draw(_COMPLETION_LENGTH - 1)))
    return sequences


def _all_scored(prompt_ids: TokenIds, completion_ids: TokenIds) -> TokenSequence:
    return TokenSequence(prompt_ids, completion_ids, mask=(True,) * len(completion_ids))


@torch.no_grad()
def check_engine(
    model: PreTrainedModel,
    engine: Engine,
    dtype: torch.dtype,
    prompt_lengths: Sequence[int] = _PROMPT_LENGTHS,
    name: str = "log-probs",
    params: SamplingParams = _PARAMS,
    packed: bool = False,
) -> None:
    """The log-probs that an engine reports are those of a forward pass over what it wrote."""
    draw = _token_source(model)
    prompts = [draw(length) for length in prompt_lengths]
    sequences = []
    logprobs: list[float] = []
    for prompt, group in zip(prompts, generate(engine, prompts, params), strict=True):
        for completion in group:
            sequences.append(_all_scored(prompt, completion.token_ids))
            logprobs += completion.logprobs
    batch = lay_out(sequences, model.device, packed=packed)

    def plain(jitter: float = 0.0) -> Tensor:
        return _score(model, batch, jitter)[0]

    reported = torch.tensor(logprobs, device=model.device)
    _compare(name, reported, plain(), partial(plain, rounding_step(model, dtype)))


def long_prompt_length(model: PreTrainedModel, max_seq_length: int) -> int | None:
    """A length past a block of attention, and past every window that a row could outgrow.

    It is one more than a multiple of 32, so that the last query is alone in a tile of CUDA's
    attention kernel. It is None if `max_seq_length` leaves no room for such a prompt.
    """
    most = max_seq_length - _LONG_COMPLETION_LENGTH
    windows = [each.window or 0 for each in observe(model).options]
    widest = max((window for window in windows if window < most), default=0)
    tiles = min(math.ceil((widest + SHORT) / _TILE), (most - 1) // _TILE)
    if tiles <= 0:
        return None
    return tiles * _TILE + 1


@torch.no_grad()
def check_long_row(model: PreTrainedModel, dtype: torch.dtype, length: int) -> None:
    """Packed attention gives the model's own hidden states around the end of a long prompt."""
    draw = _token_source(model)
    sequence = _all_scored(draw(length), draw(_LONG_COMPLETION_LENGTH))

    def states(layout: Callable[..., Batch], jitter: float = 0.0) -> Tensor:
        with _disturbed(model, jitter):
            return forward.hidden_states(model, layout([sequence], model.device).inputs).float()

    name = f"hidden states after {length} tokens"
    _compare(name, states(pack), states(pad), partial(states, pad, rounding_step(model, dtype)))


def check_long_prompt(
    model: PreTrainedModel, engine: Engine, dtype: torch.dtype, *, packed: bool
) -> None:
    """`check_engine` after a long prompt. With `packed`, the plain pass runs that prompt once."""
    length = long_prompt_length(model, engine.max_seq_length)
    if length is None:
        return
    params = dataclasses.replace(_PARAMS, n=2 * _COMPLETIONS, max_tokens=_LONG_COMPLETION_LENGTH)
    name = f"log-probs after {length} tokens"
    check_engine(model, engine, dtype, [length], name=name, params=params, packed=packed)


def padded_rows(model: PreTrainedModel) -> tuple[Tensor, Tensor, int]:
    """Two interleaved groups as a trainer pads them: ids, mask and the completions' width."""
    draw = _token_source(model)
    prompts = [draw(max(_PROMPT_LENGTHS)) for _ in range(2)] * _COMPLETIONS
    rows = [prompt + draw(_COMPLETION_LENGTH) for prompt in prompts]
    ids = torch.tensor(rows, device=model.device)
    mask = torch.ones_like(ids)
    mask[::3, -1] = 0
    return ids, mask, _COMPLETION_LENGTH


@torch.no_grad()
def check_scores(
    model: PreTrainedModel,
    dtype: torch.dtype,
    fast: Callable[[], Tensor],
    plain: Callable[[], Tensor],
) -> None:
    """Two ways of running the model give the same log-probs."""
    # This pass always runs, since DeepSpeed's ranks must keep in step.
    with _disturbed(model, rounding_step(model, dtype)):
        jittered = plain()
    # The plain way may round its logits, and its results, to the model's precision.
    _compare("log-probs", fast(), plain().float(), jittered.float, floor=torch.finfo(dtype).eps)


def check_images(
    model: PreTrainedModel, dtype: torch.dtype, prompt_ids: TokenIds, *, packed: bool
) -> None:
    """The language model ends in the same states, whether we place the images or the model does."""
    vision = Vision.of(model)
    text = language_model(model)
    images = images_of(prompt_ids)
    assert images is not None
    ids, call = vision.language_inputs(model, images)
    vision.remember(images, read(model, ids, call))  # So the tower does not run again.
    inputs = lay_out([_all_scored(prompt_ids, (0,))], model.device, packed=packed).inputs
    found: list[Tensor] = []

    def record(_: nn.Module, __: object, output: Sequence[Tensor]) -> None:
        hidden_states = output[0]
        found.append(hidden_states[0])

    with text.register_forward_hook(record):
        forward.hidden_states(model, inputs)

    def plain(jitter: float) -> Tensor:
        embeddings = call["inputs_embeds"]
        signs = _random_signs(*embeddings.shape).to(embeddings)
        keywords = call | {"inputs_embeds": embeddings * (1 + jitter * signs)}
        with routed_recurrence(model, None):
            hidden_states = text(**keywords)[0]
        return hidden_states[0].float()

    jittered = partial(plain, rounding_step(model, dtype))
    _compare("hidden states", found[0].float(), plain(0.0), jittered)


def check_adapters(model: PreTrainedModel, engine: VllmEngine, dtype: torch.dtype) -> None:
    """Sample the same prompts with two adapters in turn, so that a stale adapter or cache shows."""
    for seed, which in enumerate(("first", "second")):
        adapter = _random_adapter(model, seed)
        with ExitStack() as stack:
            for name, (a, b) in adapter.items():
                layer = model.get_submodule(name)
                stack.enter_context(layer.register_forward_hook(partial(_add_lora, a, b)))
            served = dataclasses.replace(engine, adapter=adapter)
            what = f"log-probs with the {which} adapter"
            check_engine(model, served, dtype, _LONG_PROMPT_LENGTHS, name=what)


def _random_adapter(model: PreTrainedModel, seed: int) -> Adapter:
    generator = torch.Generator().manual_seed(seed)

    def draw(rows: int, columns: int) -> Tensor:
        return (torch.randn(rows, columns, generator=generator) / columns**0.5).to(model.device)

    return {
        name: (draw(_RANK, layer.in_features), draw(layer.out_features, _RANK) * _STRENGTH)
        for name, layer in text_model.without_towers(model, adaptable_layers(model)).items()
    }


def _add_lora(
    a: Tensor, b: Tensor, _: nn.Module, args: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    return output + (args[0].float() @ a.T @ b.T).to(output.dtype)


@torch.no_grad()
def check_head(model: PreTrainedModel) -> None:
    """The model only scales and caps its head's output, as the fused kernels do."""
    ramps = []

    def substitute(_: nn.Module, __: object, output: Tensor) -> Tensor:
        # Wide enough to show a cap, which the logits of a short text may never come near.
        ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device)
        ramps.append(ramp.expand_as(output))
        return ramps[0].clone()

    draw = _token_source(model)
    inputs = forward.ModelInput(torch.tensor([draw(2)], device=model.device))
    with model.get_output_embeddings().register_forward_hook(substitute):
        actual = forward.logits(model, inputs)
    if not ramps:
        raise ValueError("the model never calls its output embeddings")
    scale, cap = logit_transform(model.config)
    expected = ramps[0][0] * scale
    if cap is not None:
        expected = cap * torch.tanh(expected / cap)
    torch.testing.assert_close(actual.float(), expected)


@torch.no_grad()
def check_fp32_residual(model: PreTrainedModel) -> None:
    """Give a model in fp16 an fp32 residual stream, and compare its states with those in fp32."""
    # The text begins with BOS, whose activations are the largest.
    bos = getattr(model.config.get_text_config(), "bos_token_id", None) or 0
    draw = _token_source(model)
    ids = (bos, *draw(_TILE - 1))
    inputs = forward.ModelInput(torch.tensor([ids], device=model.device))

    def states(jitter: float = 0.0) -> Tensor:
        with _disturbed(model, jitter):
            return forward.hidden_states(model, inputs).float()

    if not residual.has_fp32_residual(model):  # The check runs again after running out of memory.
        residual.keep_residual_in_fp32(model)
    with residual.each_layer_in_fp32(model):
        plain = states()
    # Only in fp16 does the jitter show what the rounding in each layer adds up to.
    _compare("hidden states", plain, states(), partial(states, torch.finfo(torch.float16).eps))


def rounding_step(model: PreTrainedModel, dtype: torch.dtype) -> float:
    """The relative size of one rounding error in the model's activations."""
    if getattr(model, "is_loaded_in_8bit", False):
        # It rounds its activations to 8 bits too, in a way that depends on the rest of the batch.
        return 1 / 127
    return torch.finfo(dtype).eps


def _token_source(model: PreTrainedModel) -> Callable[[int], TokenIds]:
    """Random ids from the lower half of the vocabulary, where the trained tokens are.

    The padding token is left out. Its embedding may be zero, and the gradient through a norm of
    zero overflows fp16.
    """
    generator = random.Random(0)
    ids = range(embedding_shape(model)[0] // 2)
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)

    def draw(length: int) -> TokenIds:
        tokens = generator.choices(ids, k=length)
        return tuple(token + 1 if token == padding else token for token in tokens)

    return draw


def _random_signs(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).sign()


def _score(model: PreTrainedModel, batch: Batch, jitter: float = 0.0) -> Sequence[Tensor]:
    """The log-probs and, if gradients are on, their gradient by the embeddings, summed by id."""
    with _disturbed(model, jitter) as offsets:
        prediction = PlainPrediction.of(forward.logits(model, batch.inputs), _TEMPERATURE)
        logprobs, _ = prediction.logprobs(batch.targets)
    logprobs = batch.per_token(logprobs)
    if not logprobs.requires_grad:
        return [logprobs]
    (gradient,) = torch.autograd.grad(logprobs.mean(), offsets)
    return [logprobs.detach(), gradient]


@contextmanager
def _disturbed(model: PreTrainedModel, jitter: float) -> Iterator[Tensor]:
    """Moves the embeddings by the share `jitter`, and adds zeros that collect their gradient."""
    embeddings = model.get_input_embeddings()
    size = embedding_shape(model)[1]
    offsets = torch.zeros(_GRADIENT_ROWS, size, device=model.device, requires_grad=True)
    signs = _random_signs(_GRADIENT_ROWS, size).to(model.device)

    def disturb(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = args[0] % _GRADIENT_ROWS
        return (output * (1 + jitter * signs[rows]) + offsets[rows]).to(output.dtype)

    with embeddings.register_forward_hook(disturb):
        yield offsets


def _compare(
    name: str, fast: Tensor, plain: Tensor, jittered: Callable[[], Tensor], *, floor: float = 0.0
) -> None:
    def size(rows: Tensor) -> float:
        # The upper quartile, because one flipped choice of expert moves a token a long way.
        return rows.reshape(len(rows), -1).norm(dim=1).quantile(0.75).item()

    error = size(fast - plain)
    allowed = max(floor, 1e-5) * size(plain)
    if error > allowed:
        allowed += _TIMES_OWN_ERROR * size(jittered() - plain)
    if not error <= allowed:
        raise ValueError(
            f"its {name} are off by {error:.2g}, where rounding explains {allowed:.2g}"
        )
