"""The self-checks of a model's fast paths. Each raises if the path disagrees with the model's own padded forward pass.

The tolerance is measured. The plain pass runs again with its embeddings moved by one rounding error, and a fast
path may differ by a few times what that changes. A token that sees the wrong context differs by far more. That
pass is skipped if the difference is so small that it passes whatever is measured, as it usually is in fp32.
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
from fastgrpo.policy.packing import Batch, TokenSequence, pack, pad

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
    """A `packed` prefix tree, our `fused` layers, or both give the log-probs and gradients of the model's own pass."""
    draw = _token_source(model)
    try:
        _check_tree(model, dtype, _tree(draw), packed=packed, fused=fused)
    except ValueError:
        # Rounding may flip the choice of expert for a token that all the others see. A real fault shows again.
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
        with fusing.swapped(fusing.for_sequences(model) if fused else {}):
            logprobs, gradients = _score(model, pack(sequences, model.device) if packed else padded)
        plain, jittered = (
            _score(model, padded),
            cache(lambda: _score(model, padded, rounding_step(model, dtype))),
        )
        _compare("log-probs", logprobs, plain[0], lambda: jittered()[0])
        _compare("gradients", gradients, plain[1], lambda: jittered()[1])


def check_decoding(model: PreTrainedModel, engine: Engine, dtype: torch.dtype) -> None:
    with lively_adapter(model, _STRENGTH):
        check_engine(model, engine, dtype)


def _tree(draw: Callable[[int], TokenIds]) -> list[TokenSequence]:
    """Two prompts that begin alike, each with two completions that begin alike."""
    system, sequences = draw(1), []
    for length in _TREE_PROMPT_LENGTHS:
        prompt, start = system + draw(length - 1), draw(1)
        completions = [start + draw(_COMPLETION_LENGTH - 1) for _ in range(2)]
        sequences += [TokenSequence(prompt, ids, (True,) * len(ids)) for ids in completions]
    return sequences


@torch.no_grad()
def check_engine(
    model: PreTrainedModel,
    engine: Engine,
    dtype: torch.dtype,
    prompt_lengths: Sequence[int] = _PROMPT_LENGTHS,
    name: str = "log-probs",
    params: SamplingParams = _PARAMS,
    layout: Callable[..., Batch] = pad,
) -> None:
    """The log-probs that an engine reports are those of a forward pass over the text that it wrote."""
    draw = _token_source(model)
    prompts = [draw(length) for length in prompt_lengths]
    groups = zip(prompts, generate(engine, prompts, params), strict=True)
    pairs = [(prompt, completion) for prompt, group in groups for completion in group]
    sequences = [
        TokenSequence(prompt, c.token_ids, (True,) * len(c.token_ids)) for prompt, c in pairs
    ]
    batch = layout(sequences, model.device)
    reported = torch.tensor(
        [logprob for _, c in pairs for logprob in c.logprobs], device=model.device
    )
    _compare(
        name,
        reported,
        _score(model, batch)[0],
        lambda: _score(model, batch, rounding_step(model, dtype))[0],
    )


def long_prompt_length(model: PreTrainedModel, max_seq_length: int) -> int | None:
    """A length past a block of attention, and past every window that a row could outgrow. None if rows are too short.

    It is one more than a multiple of 32, so that the last query is alone in a tile of CUDA's attention kernel.
    """
    most = max_seq_length - _LONG_COMPLETION_LENGTH
    windows = [each.window or 0 for each in observe(model).options]
    window = max([0, *(window for window in windows if window < most)])
    tiles = min(math.ceil((window + SHORT) / _TILE), (most - 1) // _TILE)
    return tiles * _TILE + 1 if tiles > 0 else None


@torch.no_grad()
def check_long_row(model: PreTrainedModel, dtype: torch.dtype, length: int) -> None:
    """Packed attention gives the model's own hidden states at the end of a long prompt, and just after it."""
    draw = _token_source(model)
    sequence = TokenSequence(
        draw(length), draw(_LONG_COMPLETION_LENGTH), (True,) * _LONG_COMPLETION_LENGTH
    )

    def states(layout: Callable[..., Batch], jitter: float = 0.0) -> Tensor:
        with _disturbed(model, jitter):
            return forward.hidden_states(model, layout([sequence], model.device).inputs).float()

    name = f"hidden states after {length} tokens"
    _compare(name, states(pack), states(pad), partial(states, pad, rounding_step(model, dtype)))


def check_long_prompt(
    model: PreTrainedModel, engine: Engine, dtype: torch.dtype, *, packed: bool
) -> None:
    """`check_engine` after a long prompt. With `packed`, the pass that it is compared with runs that prompt once."""
    if length := long_prompt_length(model, engine.max_seq_length):
        params = dataclasses.replace(
            _PARAMS, n=2 * _COMPLETIONS, max_tokens=_LONG_COMPLETION_LENGTH
        )
        check_engine(
            model,
            engine,
            dtype,
            [length],
            f"log-probs after {length} tokens",
            params,
            pack if packed else pad,
        )


def padded_rows(model: PreTrainedModel) -> tuple[Tensor, Tensor, int]:
    """Two interleaved groups as a trainer pads them: ids, their mask, and the width of the completions."""
    draw = _token_source(model)
    prompts = [draw(max(_PROMPT_LENGTHS)) for _ in range(2)] * _COMPLETIONS
    ids = torch.tensor(
        [prompt + draw(_COMPLETION_LENGTH) for prompt in prompts], device=model.device
    )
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
    with _disturbed(
        model, rounding_step(model, dtype)
    ):  # It always runs, since DeepSpeed's ranks must keep in step.
        jittered = plain()
    # The plain way may round its logits, and its results, to the model's precision.
    _compare("log-probs", fast(), plain().float(), jittered.float, floor=torch.finfo(dtype).eps)


def check_images(
    model: PreTrainedModel, dtype: torch.dtype, prompt_ids: TokenIds, *, packed: bool
) -> None:
    """With the images placed by us, the language model ends in the states that it reaches on the model's own call."""
    vision, images, text = Vision.of(model), images_of(prompt_ids), language_model(model)
    assert images is not None
    ids, call = vision.language_inputs(model, images)
    vision.remember(images, read(model, ids, call))  # So the tower does not run again.
    sequence, found = TokenSequence(prompt_ids, (0,), (True,)), list[Tensor]()
    inputs = (pack if packed else pad)([sequence], model.device).inputs
    with text.register_forward_hook(lambda *args: found.append(args[2][0][0])):
        forward.hidden_states(model, inputs)

    def plain(jitter: float) -> Tensor:
        embeddings = call["inputs_embeds"]
        signs = (
            torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
            .sign()
            .to(embeddings)
        )
        with routed_recurrence(model, None):
            return text(**call | {"inputs_embeds": embeddings * (1 + jitter * signs)})[0][0].float()

    _compare(
        "hidden states", found[0].float(), plain(0.0), partial(plain, rounding_step(model, dtype))
    )


def check_adapters(model: PreTrainedModel, engine: VllmEngine, dtype: torch.dtype) -> None:
    """Sample with one adapter and then another, on the same prompts, so that a stale adapter or cache shows."""
    for seed, which in enumerate(("first", "second")):
        adapter = _random_adapter(model, seed)
        with ExitStack() as stack:
            for name, pair in adapter.items():
                stack.enter_context(
                    model.get_submodule(name).register_forward_hook(partial(_add_lora, *pair))
                )
            served = dataclasses.replace(engine, adapter=adapter)
            check_engine(
                model, served, dtype, _LONG_PROMPT_LENGTHS, f"log-probs with the {which} adapter"
            )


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
    """The model does nothing to its head's output but the scale and the cap that the fused kernels will apply."""
    ramps = []

    def substitute(_: nn.Module, __: object, output: Tensor) -> Tensor:
        # Wide enough to show a cap, which the logits of a short text may never come near.
        ramps.append(
            torch.linspace(-100, 100, output.shape[-1], device=output.device).expand_as(output)
        )
        return ramps[0].clone()

    with model.get_output_embeddings().register_forward_hook(substitute):
        actual = forward.logits(
            model, forward.ModelInput(torch.tensor([_token_source(model)(2)], device=model.device))
        )
    if not ramps:
        raise ValueError("the model never calls its output embeddings")
    scale, cap = logit_transform(model.config)
    expected = ramps[0][0] * scale
    torch.testing.assert_close(
        actual.float(), expected if cap is None else cap * torch.tanh(expected / cap)
    )


@torch.no_grad()
def check_fp32_residual(model: PreTrainedModel) -> None:
    """Gives a model in fp16 its fp32 residual stream, with which it must end in the states that it reaches in fp32."""
    first = (
        getattr(model.config.get_text_config(), "bos_token_id", None) or 0
    )  # Its activations are the largest.
    inputs = forward.ModelInput(
        torch.tensor([(first, *_token_source(model)(_TILE - 1))], device=model.device)
    )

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
    """An 8-bit model rounds its activations to 8 bits too, in a way that depends on the other tokens in the batch."""
    return 1 / 127 if getattr(model, "is_loaded_in_8bit", False) else torch.finfo(dtype).eps


def _token_source(model: PreTrainedModel) -> Callable[[int], TokenIds]:
    """Random ids from the lower half of the vocabulary, where the trained tokens are.

    The padding token is left out. Its embedding may be zero, and the gradient through a norm of zero overflows fp16.
    """
    generator, ids = random.Random(0), range(embedding_shape(model)[0] // 2)
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    return lambda length: tuple(
        token + (token == padding) for token in generator.choices(ids, k=length)
    )


def _score(model: PreTrainedModel, batch: Batch, jitter: float = 0.0) -> Sequence[Tensor]:
    """The log-probs and, if gradients are on, their gradient by the embeddings, summed by token id."""
    with _disturbed(model, jitter) as offsets:
        logprobs, _ = PlainPrediction.of(
            forward.logits(model, batch.inputs), _TEMPERATURE
        ).logprobs(batch.targets)
    logprobs = batch.per_token(logprobs)
    return (
        [logprobs.detach(), *torch.autograd.grad(logprobs.mean(), offsets)]
        if logprobs.requires_grad
        else [logprobs]
    )


@contextmanager
def _disturbed(model: PreTrainedModel, jitter: float) -> Iterator[Tensor]:
    """Moves the embeddings by the share `jitter`, and adds zeros that collect their gradient."""
    embeddings = model.get_input_embeddings()
    size = embedding_shape(model)[1]
    offsets = torch.zeros(_GRADIENT_ROWS, size, device=model.device, requires_grad=True)
    signs = (
        torch.randn(_GRADIENT_ROWS, size, generator=torch.Generator().manual_seed(0))
        .sign()
        .to(model.device)
    )

    def disturb(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = args[0] % _GRADIENT_ROWS
        return (output * (1 + jitter * signs[rows]) + offsets[rows]).to(output.dtype)

    with embeddings.register_forward_hook(disturb):
        yield offsets


def _compare(
    name: str, fast: Tensor, plain: Tensor, jittered: Callable[[], Tensor], *, floor: float = 0.0
) -> None:
    def size(rows: Tensor) -> float:
        # The upper quartile, because one flipped choice of expert moves a token a long way in either run.
        return rows.reshape(len(rows), -1).norm(dim=1).quantile(0.75).item()

    error, allowed = size(fast - plain), max(floor, 1e-5) * size(plain)
    if error > allowed:
        allowed += _TIMES_OWN_ERROR * size(jittered() - plain)
    if not error <= allowed:
        raise ValueError(
            f"its {name} are off by {error:.2g}, where rounding explains {allowed:.2g}"
        )
