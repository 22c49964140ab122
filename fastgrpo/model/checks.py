"""The self-checks of a model's fast paths. Each raises if the path disagrees with the model's own padded forward pass.

The tolerance is measured. The plain pass runs again with its embeddings moved by one rounding error, and a fast
path may differ by a few times what that changes. A token that sees the wrong context differs by far more.
"""

import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.model.heads import PlainPrediction
from fastgrpo.model.packing import Batch, TokenSequence, pack, pad
from fastgrpo.modeling import forward, layers
from fastgrpo.modeling.lora import lively_adapter
from fastgrpo.patches.architecture import embedding_shape, logit_transform
from fastgrpo.patches.vllm.lora import Adapter
from fastgrpo.patches.wrappers import adaptable_layers
from fastgrpo.rollout.engine import Engine, generate
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import TokenIds
from fastgrpo.rollout.vllm import VllmEngine

_TIMES_OWN_ERROR = 4
_PROMPT_LENGTHS = (3, 6)
_LONG_PROMPT_LENGTHS = (35, 40)  # over a block of vLLM's prefix cache
_COMPLETIONS = 4
_COMPLETION_LENGTH = 4
_GRADIENT_ROWS = 32
_TEMPERATURE = 1.5
_RANK = 8
_STRENGTH = 0.3  # of a probing adapter's output, over its input

CONTEXT_NEEDED = max(_PROMPT_LENGTHS) + _COMPLETION_LENGTH
ADAPTER_CONTEXT_NEEDED = 64


def check_packing(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """A packed prefix tree gives the padded log-probs and gradients."""
    _check_training(model, dtype, lambda sequences: _score(model, pack(sequences, model.device)))


def check_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Our layers give the log-probs and gradients of the model's own."""

    def fused(sequences: Sequence[TokenSequence]) -> Sequence[Tensor]:
        with layers.swapped(layers.for_sequences(model)):
            return _score(model, pad(sequences, model.device))

    with lively_adapter(model, _STRENGTH):
        _check_training(model, dtype, fused)


def check_decoding(model: PreTrainedModel, engine: Engine, dtype: torch.dtype) -> None:
    with lively_adapter(model, _STRENGTH):
        check_engine(model, engine, dtype)


def _check_training(
    model: PreTrainedModel, dtype: torch.dtype, fast: Callable[[Sequence[TokenSequence]], Sequence[Tensor]]
) -> None:
    sequences = _tree(model)
    with torch.enable_grad():
        result = fast(sequences)
        batch = pad(sequences, model.device)
        padded, jittered = (_score(model, batch, jitter) for jitter in (0.0, rounding_step(model, dtype)))
    for name, *results in zip(("log-probs", "gradients"), result, padded, jittered, strict=True):
        _compare(name, *results)


def _tree(model: PreTrainedModel) -> list[TokenSequence]:
    """Two prompts that begin alike. Each has completions that part at once, later, and never."""
    draw, sequences = _token_source(model), []
    system = draw(2)
    for length in _PROMPT_LENGTHS:
        prompt, first = system + draw(length - len(system)), draw(_COMPLETION_LENGTH)
        completions = (first, draw(_COMPLETION_LENGTH - 1), first[:1] + draw(_COMPLETION_LENGTH - 1), first[:2])
        sequences += [TokenSequence(prompt, ids, (True,) * len(ids)) for ids in completions]
    return sequences


@torch.no_grad()
def check_engine(
    model: PreTrainedModel,
    engine: Engine,
    dtype: torch.dtype,
    prompt_lengths: Sequence[int] = _PROMPT_LENGTHS,
    name: str = "log-probs",
) -> None:
    """The log-probs that an engine reports are those of a forward pass over the text that it wrote."""
    draw = _token_source(model)
    params = SamplingParams(
        n=_COMPLETIONS, max_tokens=_COMPLETION_LENGTH, temperature=_TEMPERATURE, top_p=0.8, ignore_eos=True, seed=0
    )
    prompts = [draw(length) for length in prompt_lengths]
    groups = zip(prompts, generate(engine, prompts, params), strict=True)
    pairs = [(prompt, completion) for prompt, group in groups for completion in group]
    batch = pad([TokenSequence(prompt, c.token_ids, (True,) * len(c.token_ids)) for prompt, c in pairs], model.device)
    reported = torch.tensor([logprob for _, c in pairs for logprob in c.logprobs], device=model.device)
    _compare(name, reported, *(_score(model, batch, step)[0] for step in (0.0, rounding_step(model, dtype))))


def padded_rows(model: PreTrainedModel) -> tuple[Tensor, Tensor, int]:
    """Two interleaved groups as a trainer pads them: ids, their mask, and the width of the completions."""
    draw = _token_source(model)
    prompts = [draw(max(_PROMPT_LENGTHS)) for _ in range(2)] * _COMPLETIONS
    ids = torch.tensor([prompt + draw(_COMPLETION_LENGTH) for prompt in prompts], device=model.device)
    mask = torch.ones_like(ids)
    mask[::3, -1] = 0
    return ids, mask, _COMPLETION_LENGTH


@torch.no_grad()
def check_scores(
    model: PreTrainedModel, dtype: torch.dtype, fast: Callable[[], Tensor], plain: Callable[[], Tensor]
) -> None:
    """Two ways of running the model give the same log-probs."""
    with _disturbed(model, rounding_step(model, dtype)):
        jittered = plain()
    # The plain way may round its logits, and its results, to the model's precision.
    _compare("log-probs", fast(), plain().float(), jittered.float(), floor=torch.finfo(dtype).eps)


def check_adapters(model: PreTrainedModel, engine: VllmEngine, dtype: torch.dtype) -> None:
    """Sample with one adapter and then another, on the same prompts, so that a stale adapter or cache shows."""
    for seed, which in enumerate(("first", "second")):
        adapter = _random_adapter(model, seed)
        with ExitStack() as stack:
            for name, pair in adapter.items():
                stack.enter_context(model.get_submodule(name).register_forward_hook(partial(_add_lora, *pair)))
            served = dataclasses.replace(engine, adapter=adapter)
            check_engine(model, served, dtype, _LONG_PROMPT_LENGTHS, f"log-probs with the {which} adapter")


def _random_adapter(model: PreTrainedModel, seed: int) -> Adapter:
    generator = torch.Generator().manual_seed(seed)

    def draw(rows: int, columns: int) -> Tensor:
        return (torch.randn(rows, columns, generator=generator) / columns**0.5).to(model.device)

    return {
        name: (draw(_RANK, layer.in_features), draw(layer.out_features, _RANK) * _STRENGTH)
        for name, layer in adaptable_layers(model).items()
    }


def _add_lora(a: Tensor, b: Tensor, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + (args[0].float() @ a.T @ b.T).to(output.dtype)


@torch.no_grad()
def check_head(model: PreTrainedModel) -> None:
    """The model does nothing to its head's output but the scale and the cap that the fused kernels will apply."""
    ramps = []

    def substitute(_: nn.Module, __: object, output: Tensor) -> Tensor:
        # Wide enough to show a cap, which the logits of a short text may never come near.
        ramps.append(torch.linspace(-100, 100, output.shape[-1], device=output.device).expand_as(output))
        return ramps[0].clone()

    with model.get_output_embeddings().register_forward_hook(substitute):
        actual = forward.logits(model, forward.ModelInput(torch.tensor([_token_source(model)(2)], device=model.device)))
    if not ramps:
        raise ValueError("the model never calls its output embeddings")
    scale, cap = logit_transform(model.config)
    expected = ramps[0][0] * scale
    torch.testing.assert_close(actual.float(), expected if cap is None else cap * torch.tanh(expected / cap))


def rounding_step(model: PreTrainedModel, dtype: torch.dtype) -> float:
    """An 8-bit model rounds its activations to 8 bits too, in a way that depends on the other tokens in the batch."""
    return 1 / 127 if getattr(model, "is_loaded_in_8bit", False) else torch.finfo(dtype).eps


def _token_source(model: PreTrainedModel) -> Callable[[int], TokenIds]:
    """Random ids from the lower half of the vocabulary, where the trained tokens are.

    The padding token is left out. Its embedding may be zero, and the gradient through a norm of zero overflows fp16.
    """
    generator, ids = random.Random(0), range(embedding_shape(model)[0] // 2)
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    return lambda length: tuple(token + (token == padding) for token in generator.choices(ids, k=length))


def _score(model: PreTrainedModel, batch: Batch, jitter: float = 0.0) -> Sequence[Tensor]:
    """The log-probs and, if gradients are on, their gradient by the embeddings, summed by token id."""
    with _disturbed(model, jitter) as offsets:
        logprobs, _ = PlainPrediction.of(forward.logits(model, batch.inputs), _TEMPERATURE).logprobs(batch.targets)
    logprobs = batch.per_token(logprobs)
    return [logprobs.detach(), *torch.autograd.grad(logprobs.mean(), offsets)] if logprobs.requires_grad else [logprobs]


@contextmanager
def _disturbed(model: PreTrainedModel, jitter: float) -> Iterator[Tensor]:
    """Moves the embeddings by the share `jitter`, and adds zeros that collect their gradient."""
    embeddings = model.get_input_embeddings()
    size = embedding_shape(model)[1]
    offsets = torch.zeros(_GRADIENT_ROWS, size, device=model.device, requires_grad=True)
    signs = torch.randn(_GRADIENT_ROWS, size, generator=torch.Generator().manual_seed(0)).sign().to(model.device)

    def disturb(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = args[0] % _GRADIENT_ROWS
        return (output * (1 + jitter * signs[rows]) + offsets[rows]).to(output.dtype)

    with embeddings.register_forward_hook(disturb):
        yield offsets


def _compare(name: str, fast: Tensor, plain: Tensor, jittered: Tensor, *, floor: float = 0.0) -> None:
    def size(rows: Tensor) -> float:
        # The upper quartile, because one flipped choice of expert moves a token a long way in either run.
        return rows.reshape(len(rows), -1).norm(dim=1).quantile(0.75).item()

    error = size(fast - plain)
    allowed = _TIMES_OWN_ERROR * size(jittered - plain) + max(floor, 1e-5) * size(plain)
    if not error <= allowed:
        raise ValueError(f"its {name} are off by {error:.2g}, where rounding explains {allowed:.2g}")
