"""Decode attention and packed attention, against fp64 attention over one sequence at a time."""

import dataclasses
import weakref

import pytest
import torch

from fastgrpo.bench.counter import Counter
from fastgrpo.kernels import attention, decode_cpu, decode_torch, decode_triton, selfcheck
from fastgrpo.kernels.attention import AttentionOptions, PackedAttention, Segment
from fastgrpo.kernels.cards import Card
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.kernels.selfcheck import SelfCheckError
from tests import interpreter
from tests.device import DEVICE
from tests.kernels.reference import DTYPES

OPTIONS = [
    AttentionOptions(0.3),
    AttentionOptions(0.3, window=9),
    AttentionOptions(0.3, softcap=1.5),
]
WITH_SINKS = pytest.param(
    AttentionOptions(0.3, window=40, sinks=torch.linspace(-1, 3, 10, device=DEVICE)), id="sinks"
)
SEGMENTS = [
    Segment(range(70)),
    Segment(range(70, 150), range(70)),
    Segment(range(150, 153), range(70)),
    Segment(range(153, 155), (*range(70), 150, 151), overlap=2),
    Segment(range(155, 157), (*range(70), 150, 151, 153)),
    Segment(range(157, 160)),
]


def exact(query, key, value, options):
    """Each is [tokens, heads, size], and the queries are the last of the keys' places."""
    key, value = (
        x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * options.scale
    scores = (
        scores if options.softcap is None else options.softcap * (scores / options.softcap).tanh()
    )
    behind = (torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))).to(
        DEVICE
    )
    scores = scores.masked_fill((behind < 0) | (behind >= (options.window or len(key))), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat(
            [scores, options.sinks.double()[:, None, None].expand(-1, len(query), 1)], 2
        )
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def for_heads(options, heads):
    return (
        options
        if options.sinks is None
        else dataclasses.replace(options, sinks=options.sinks[-heads:])
    )


def shuffled_table(pages):
    return torch.randperm(pages).to(DEVICE, torch.int32)


@pytest.fixture(params=["torch", "cpu", "sums", "dots"])
def code(request, monkeypatch):
    """The torch versions, and the kernels for a card without tensor cores and with them."""
    if (
        request.param == "dots"
        and DEVICE.type == "cuda"
        and torch.cuda.get_device_capability() < (8, 0)
    ):
        pytest.skip("Triton has no tensor cores on this GPU")
    if request.param == "cpu" and DEVICE.type != "cpu":
        pytest.skip("this version is for a CPU")
    card = Card((9, 0) if request.param == "dots" else (7, 5), 40)
    monkeypatch.setattr(decode_triton, "card_of", lambda _: card)
    return {"torch": decode_torch, "cpu": decode_cpu}.get(request.param, decode_triton)


@pytest.mark.parametrize("options", [*OPTIONS, WITH_SINKS], ids=str)
@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size"),
    list(zip(DTYPES, (6, 10, 2), (2, 1, 2), (16, 24, 128), strict=True)),
    ids=str,
)
def test_decode_attention(code, monkeypatch, options, dtype, heads, key_heads, size):
    if code is decode_cpu and options.sinks is not None:
        code = decode_torch  # The engine makes the same choice.
    monkeypatch.setattr(decode_triton, "_MOST_SLOTS", 2)  # so that a split takes several rounds
    dtype, options = torch.float32 if code is decode_cpu else dtype, for_heads(options, heads)
    # Two rows share a prompt. The last has none, like a row that only fills a batch. The rest of the cache is garbage.
    rows = [(10, 70, 100, 85), (10, 70, 130, 70), (0, 3, 160, 4), (0, 0, 190, 0)]
    table = shuffled_table(200)
    seen = [
        [*range(p, p + length), *range(own, own + position - length + 1)]
        for p, length, own, position in rows
    ]
    seen = [table[entries].tolist() for entries in seen]
    cache = torch.full((2, 200, key_heads, size), torch.nan, device=DEVICE, dtype=dtype)
    for places in seen:
        cache[:, places[:-1]] = torch.randn_like(cache[:, places[:-1]])
    query, (key, value) = (
        torch.randn(4, heads, size).to(cache),
        torch.randn(2, 4, key_heads, size).to(cache),
    )

    fields = torch.tensor(rows * 2, device=DEVICE).T.contiguous()[:, :4]
    output = code.decode_attention(query, key, value, *cache, Contexts(table, fields, 99), options)
    assert torch.equal(cache[:, [places[-1] for places in seen]], torch.stack([key, value]))
    assert (~cache.isnan()).all(-1).all(-1).sum() == 2 * len(
        {place for places in seen for place in places}
    )
    for row, places in enumerate(seen):
        expected = exact(query[row, None], *cache[:, places], options)[0]
        assert (output[row] - expected).norm() < max(
            4 * torch.finfo(dtype).eps, 1e-5
        ) * expected.norm()


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_groups_that_straddle_tiles_and_rows_of_any_length(code, options):
    prompts = [(0, 37), (40, 5), (0, 37), (50, 20)]
    owners = [0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 1]
    rows = [
        (*prompts[owner], 70 + 20 * row, prompts[owner][1] + row * 7 % 19)
        for row, owner in enumerate(owners)
    ]
    dtype = torch.float32 if code is decode_cpu else torch.float16
    cache, table = torch.randn(2, 300, 1, 16).to(DEVICE, dtype), shuffled_table(300)
    query, (key, value) = torch.randn(11, 3, 16).to(cache), torch.randn(2, 11, 1, 16).to(cache)
    contexts = Contexts(table, torch.tensor(rows, device=DEVICE).T.contiguous(), 64)
    output = code.decode_attention(query, key, value, *cache, contexts, options)
    for row, (start, length, own, position) in enumerate(rows):
        places = table[
            [*range(start, start + length), *range(own, own + position - length + 1)]
        ].tolist()
        expected = exact(query[row, None], *cache[:, places], options)[0]
        assert (output[row] - expected).norm() < max(
            4 * torch.finfo(dtype).eps, 1e-5
        ) * expected.norm()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches the loads of Triton's interpreter")
@pytest.mark.parametrize("code", ["sums", "dots"], indirect=True)
def test_a_groups_prompt_is_read_once(code):
    """This is what lets `benchmarks --count` count each place of the cache once."""
    keys, values = (torch.randn(40 + 8 * 10, 2, 16).half() for _ in range(2))
    query, key = torch.randn(8, 12, 16).half(), torch.randn(8, 2, 16).half()
    rows = torch.tensor([[0, 40, 40 + 10 * row, 49] for row in range(8)]).T.contiguous()
    with interpreter.loads_of(keys) as loads:
        code.decode_attention(
            query, key, key, keys, values, Contexts(shuffled_table(120), rows, 50), OPTIONS[0]
        )
    assert sum(loads) == keys.numel() - key.numel()


def assert_exact(way, options):
    inputs = [torch.randn(160, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, 2, 2)]
    actual = way(*(x.transpose(0, 1)[None] for x in inputs), options)[0]
    query, key, value = inputs
    expected = torch.cat(
        [
            exact(query[own], key[[*prefix, *own]], value[[*prefix, *own]], options)
            for own, prefix, _ in SEGMENTS
        ]
    )
    upstream = torch.randn_like(actual)
    results = (
        [out.float(), *torch.autograd.grad(out, inputs, upstream.to(out))]
        for out in (actual, expected)
    )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [*OPTIONS, WITH_SINKS], ids=str)
@pytest.mark.parametrize("pairs", [2**20, 100], ids=["whole", "in parts"])
def test_packed_attention(monkeypatch, options, pairs):
    monkeypatch.setattr(attention, "MASKED_PAIRS", pairs)
    assert_exact(PackedAttention(SEGMENTS, DEVICE).by_sdpa, for_heads(options, 4))


def test_the_corner_mask_that_a_gpu_gets(monkeypatch):
    """SDPA is given no grouped heads and no tensor of a mask, either of which can force its quadratic back end."""
    calls, sdpa = [], attention.F.scaled_dot_product_attention

    def recording(query, key, value, mask, *args, **kwargs):
        calls.append(
            (
                query.shape[1] == key.shape[1],
                0 if mask is None else mask.numel(),
                kwargs.get("enable_gqa"),
            )
        )
        with monkeypatch.context() as inside:
            inside.setattr(attention.F, "scaled_dot_product_attention", sdpa)
            return sdpa(query, key, value, mask, *args, **kwargs)

    monkeypatch.setattr(attention, "_needs_no_mask", lambda *_: True)
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", recording)
    assert_exact(PackedAttention(SEGMENTS, DEVICE).by_sdpa, OPTIONS[0])
    assert set(calls) == {(True, 0, None)}


def test_the_corner_mask_can_be_made_while_operations_are_counted(monkeypatch):
    monkeypatch.setattr(attention, "_needs_no_mask", lambda *_: True)
    with Counter(DEVICE.type):
        assert_exact(PackedAttention(SEGMENTS, DEVICE).by_sdpa, OPTIONS[0])


@pytest.fixture
def xformers(monkeypatch):
    """Its own mask. A CPU has no kernel for that, so there it is written out."""
    operators = pytest.importorskip("xformers.ops")

    def materialised(query, key, value, mask, dropout, scale):
        bias = mask.materialize((query.shape[1], key.shape[1]))
        heads = (x.transpose(1, 2) for x in (query, key, value))
        return attention.F.scaled_dot_product_attention(
            *heads, bias, dropout, scale=scale
        ).transpose(1, 2)

    if DEVICE.type == "cpu":
        monkeypatch.setattr(operators, "memory_efficient_attention", materialised)
    monkeypatch.setattr(attention, "_xformers_applies", lambda device: True)
    monkeypatch.setattr(selfcheck, "_results", weakref.WeakKeyDictionary())
    return operators


def test_xformers_takes_the_segments_unpadded(xformers, monkeypatch):
    calls, operator = [], xformers.memory_efficient_attention
    monkeypatch.setattr(
        xformers,
        "memory_efficient_attention",
        lambda q, k, *rest: calls.append((q.shape[1], k.shape[1])) or operator(q, k, *rest),
    )
    for options in OPTIONS:  # It has neither our window nor a cap.
        assert_exact(PackedAttention(SEGMENTS, DEVICE), options)
    assert calls[1:] == [(160, 160 + 2 * 70 + 72 + 73)]


def test_an_xformers_that_is_wrong_is_caught(xformers, monkeypatch):
    monkeypatch.setattr(
        xformers, "memory_efficient_attention", lambda q, k, v, *_: q + k.mean() + v.mean()
    )
    with pytest.raises(SelfCheckError, match="xformers' attention"):
        assert_exact(PackedAttention(SEGMENTS, DEVICE), OPTIONS[0])
    monkeypatch.delenv("FASTGRPO_STRICT")
    assert_exact(PackedAttention(SEGMENTS, DEVICE), OPTIONS[0])
