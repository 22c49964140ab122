"""The self-checks of a model's fast paths. Each raises if the path disagrees with the model's own padded forward pass.

The tolerance is measured. The twin runs a second time with its embeddings moved by one rounding step, and a fast
path may differ from it by a few times what that changes. A token that sees the wrong context differs by far more.
"""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.model.heads import PlainPrediction
from fastgrpo.model.packing import Batch, Episode, pack, pad
from fastgrpo.patches import forward
from fastgrpo.patches.architecture import logit_transform
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import Engine, TokenIds

_TIMES_OWN_ERROR = 4
_PROMPT_LENGTHS = (3, 6)
_COMPLETIONS = 4
_COMPLETION_LENGTH = 4
_GRADIENT_ROWS = 32

CONTEXT_NEEDED = max(_PROMPT_LENGTHS) + _COMPLETION_LENGTH


def check_packing(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Packed groups give the padded log-probs and gradients."""
    draw = _token_source(model)
    prompts = [draw(length) for length in _PROMPT_LENGTHS]
    lengths = [_COMPLETION_LENGTH - index % 2 for index in range(_COMPLETIONS)]
    episodes = [Episode(prompt, draw(length), (True,) * length) for prompt in prompts for length in lengths]
    with torch.enable_grad():
        packed = _score(model, pack(episodes, model.device))
        padded, jittered = (
            _score(model, pad(episodes, model.device), step) for step in (0.0, _rounding_step(model, dtype))
        )
    for name, *results in zip(("log-probs", "gradients"), packed, padded, jittered, strict=True):
        _compare(name, *results)


@torch.no_grad()
def check_engine(model: PreTrainedModel, engine: Engine, dtype: torch.dtype) -> None:
    """The log-probs that an engine reports are those of a forward pass over the text that it wrote."""
    draw = _token_source(model)
    params = SamplingParams(n=_COMPLETIONS, max_tokens=_COMPLETION_LENGTH, ignore_eos=True, seed=0)
    groups = engine.generate([draw(length) for length in _PROMPT_LENGTHS], params)
    pairs = [(group.prompt_ids, completion) for group in groups for completion in group.completions]
    batch = pad([Episode(prompt, c.token_ids, (True,) * len(c.token_ids)) for prompt, c in pairs], model.device)
    reported = torch.tensor(
        [logprob for _, completion in pairs for logprob in completion.logprobs], device=model.device
    )
    _compare("log-probs", reported, *(_score(model, batch, step)[0] for step in (0.0, _rounding_step(model, dtype))))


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


def _rounding_step(model: PreTrainedModel, dtype: torch.dtype) -> float:
    """An 8-bit model rounds its activations to 8 bits too, in a way that depends on the other tokens in the batch."""
    return 1 / 127 if getattr(model, "is_loaded_in_8bit", False) else torch.finfo(dtype).eps


def _token_source(model: PreTrainedModel) -> Callable[[int], TokenIds]:
    """Random ids from the lower half of the vocabulary, where the trained tokens are."""
    generator, ids = random.Random(0), range(model.get_input_embeddings().weight.shape[0] // 2)
    return lambda length: tuple(generator.choices(ids, k=length))


def _score(model: PreTrainedModel, batch: Batch, jitter: float = 0.0) -> Sequence[Tensor]:
    """The log-probs and, if gradients are on, their gradient by the embeddings, summed by token id."""
    embeddings = model.get_input_embeddings()
    size = embeddings.weight.shape[1]
    offsets = torch.zeros(_GRADIENT_ROWS, size, device=model.device, requires_grad=True)
    signs = torch.randn(_GRADIENT_ROWS, size, generator=torch.Generator().manual_seed(0)).sign().to(model.device)

    def disturb(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = args[0] % _GRADIENT_ROWS
        return (output * (1 + jitter * signs[rows]) + offsets[rows]).to(output.dtype)

    with embeddings.register_forward_hook(disturb):
        logprobs, _ = PlainPrediction.of(model, batch.inputs, 1.0).logprobs(batch.targets)
    return [logprobs.detach(), *torch.autograd.grad(logprobs.mean(), offsets)] if logprobs.requires_grad else [logprobs]


def _compare(name: str, fast: Tensor, plain: Tensor, jittered: Tensor) -> None:
    def size(rows: Tensor) -> float:
        # The upper quartile, because one flipped choice of expert moves a token a long way in either run.
        return rows.reshape(len(rows), -1).norm(dim=1).quantile(0.75).item()

    error = size(fast - plain)
    allowed = _TIMES_OWN_ERROR * size(jittered - plain) + 1e-5 * size(plain)
    if not error <= allowed:
        raise ValueError(f"its {name} are off by {error:.2g}, where rounding explains {allowed:.2g}")
