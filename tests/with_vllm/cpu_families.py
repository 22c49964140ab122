"""The kernels of newer vLLM for experts, convolutions and recurrences, in plain torch. Import it after `cpu_platform`.

The layers around them, their adapters, and the cache of states are all vLLM's own.
"""

import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention

from tests.with_vllm.cpu_operators import operator

# vLLM's Qwen3.5 imports the image processors, which need torchvision. Only the language model is run.
for name in (
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
):
    sys.modules.setdefault(f"transformers.models.{name}", mock.MagicMock())


def mixed(_, layer, x, topk_weights, topk_ids, **__):
    gate, up = torch.einsum("tkoi,ti->tko", layer.w13_weight[topk_ids.long()], x).chunk(2, -1)
    return torch.einsum(
        "tkoi,tki,tk->to", layer.w2_weight[topk_ids.long()], F.silu(gate) * up, topk_weights
    )


def convolution_step(x, windows, weight, bias, activation, slots, *_):
    window = torch.cat([windows[slots.flatten()], x.view(*x.shape[:2], 1)], 2)
    windows[slots.flatten()] = window[:, :, 1:]
    out = (window * weight).sum(2) + (0 if bias is None else bias)
    return (F.silu(out) if activation else out).view_as(x)


@operator
def mamba_chunk_scan_fwd_cpu(
    out, states, x, dt, a, b, c, skip, _, starts, chunk_states=None, chunk_starts=None
):
    chunk_ending_at = (
        {}
        if chunk_states is None
        else {end - 1: i for i, end in enumerate(chunk_starts[1:].tolist())}
    )
    for row, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        for token in range(start, stop):
            own = (each[token] for each in (x, dt[..., None], b, c))
            states[row], out[token] = mamba_step(states[row], a[:, None, None], skip[:, None], *own)
            if token in chunk_ending_at:  # From 0.36, for its prefix cache.
                chunk_states[chunk_ending_at[token]] = states[row]


@operator
def selective_state_update_cpu(
    states, x, dt, a, b, c, skip, _, bias, __, sources, targets, ___, out, *____
):
    for row, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        step = F.softplus(dt[row] + bias)
        states[target], out[row] = mamba_step(states[source], a, skip, x[row], step, b[row], c[row])


def mamba_step(state, a, skip, x, dt, b, c):
    """The state is [heads, size, its own size], and `b` and `c` have one group."""
    state = state * (a * dt[..., None]).exp() + (dt * x)[..., None] * b
    return state, (state * c).sum(2) + skip * x


def delta_rule(mixed_qkv, b, a, out, name):
    """One token at a time, from and to each request's slot."""
    context, name = get_forward_context(), getattr(name, "value", name)
    if context.attn_metadata is None:
        return
    layer, batch = context.no_compile_layers[name], context.attn_metadata[name]
    windows, states = layer.kv_cache
    windows = windows if is_conv_state_dim_first() else windows.mT
    for row, (start, stop) in enumerate(
        itertools.pairwise(batch.non_spec_query_start_loc.tolist())
    ):
        slot = batch.non_spec_state_indices_tensor[row]
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            windows[slot], states[slot] = 0, 0
        for token in range(start, stop):
            window = torch.cat([windows[slot], mixed_qkv[token, :, None]], 1)
            windows[slot] = window[:, 1:]
            q, k, v = layer.rearrange_mixed_qkv(
                F.silu((window * layer.conv1d.weight[:, 0]).sum(1))[None]
            )
            q, k = (
                F.normalize(x[0, 0], dim=1).repeat_interleave(v.shape[2] // x.shape[2], 0)
                for x in (q, k)
            )
            state = (
                states[slot]
                * (-layer.A_log.exp() * F.softplus(a[token] + layer.dt_bias)).exp()[:, None, None]
            )
            change = (v[0, 0] - torch.einsum("hvk,hk->hv", state, k)) * b[token].sigmoid()[:, None]
            states[slot] = state = state + change[:, :, None] * k[:, None]
            out[token] = torch.einsum("hvk,hk->hv", state, q) / q.shape[1] ** 0.5


kind = SimpleNamespace(is_monolithic=lambda: False)
experts.select_unquantized_moe_backend = lambda **_: (experts.UnquantizedMoeBackend.OOT, kind)
experts.UnquantizedFusedMoEMethod.apply = mixed
gdn_attention.register_cpu_gdn_attention_ops = lambda: setattr(
    torch.ops.vllm, "cpu_gdn_attention_core", delta_rule
)
causal_conv1d.causal_conv1d_update_cpu_vec = convolution_step
