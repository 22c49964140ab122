"""What `fastgrpo bench --count` counts, against sums worked out by hand."""

import pytest
import torch
from torch.utils import flop_counter

from fastgrpo.bench import counting, decoding, results, roofline, shapes
from fastgrpo.bench.counter import Counter, Launch
from fastgrpo.kernels import layers_triton
from fastgrpo.kernels.cards import Rates, standing_for
from fastgrpo.patches.dispatch import fused_attention_on_meta
from fastgrpo.policy.policy import Policy

T4, V100 = (roofline.CARDS[name] for name in ("T4", "V100"))


def meta(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="meta")


def test_the_counter():
    x = meta(10, 20)
    with Counter("meta", [x]) as counter:
        (x.T @ x).add_(1).view(-1)
        x + 1
    assert (counter.flops, counter.launches, counter.peak_bytes, counter.live_bytes) == (
        8000,
        3,
        2400,
        800,
    )
    assert ([launch.bytes for launch in counter.launched], counter.needed_bytes) == (
        [3200, 3200, 1600],
        800,
    )


def test_only_the_bytes_that_are_touched_count():
    table, ids, row = meta(1000, 8), meta(3, dtype=torch.long), meta(8)
    with Counter("meta") as counter:
        rows = torch.nn.functional.embedding(ids, table)
        table.index_copy_(0, ids, rows)
        rows.copy_(row.expand(3, -1))
        layers_triton.rms_norm(rows, row, 1e-6, 0.0)
    assert [launch.bytes for launch in counter.launched] == [
        24 + 2 * 96,
        24 + 2 * 96,
        32 + 96,
        32 + 2 * 96,
    ]


def test_attention_with_grouped_heads_needs_no_formula_of_torchs(monkeypatch):
    """That of torch 2.11 refuses it. With equal heads, torch's count and ours are the same."""

    def run(counter, key_heads):
        query, key = (meta(2, heads, 5, 8).requires_grad_() for heads in (4, key_heads))
        with counter:
            output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, key)[0]
            torch.autograd.grad(output, query, output)
        return counter

    expected = run(flop_counter.FlopCounterMode(display=False), 4).get_total_flops()
    for name in ("sdpa_flop_count", "sdpa_backward_flop_count"):
        monkeypatch.setattr(flop_counter, name, None)
    assert run(Counter("meta"), 2).flops == run(Counter("meta"), 4).flops == expected > 0


@pytest.mark.newest
def test_a_weight_that_bitsandbytes_dequantises_is_written_and_read_again():
    layer = (
        counting.hollow(counting.Job("SmolLM2-135M", 1, 1))[1]
        .model.model.layers[0]
        .mlp.up_proj.base_layer
    )
    x, moved = meta(8, 576, dtype=torch.float16), []
    for card in (T4, V100):
        with standing_for(card), torch.no_grad(), Counter("meta") as counter:
            layer(x)
        moved.append(counter.moved_bytes)
    assert moved[0] == pytest.approx(576 * 1536 * (1 / 2 + 1 / 64) + 2 * 8 * (576 + 1536), rel=0.01)
    assert moved[1] - moved[0] == 576 * 1536 * 4


def test_the_products_that_are_timed_alone_are_those_with_weights(llama, monkeypatch):
    timed = []
    monkeypatch.setattr(decoding, "median_seconds", lambda work, _: timed.append(work) or 1.0)
    record = decoding.measure(Policy.of(llama), Rates(1, 1, 1), 8, 100, 2, 1)
    with torch.no_grad(), flop_counter.FlopCounterMode(display=False) as counter:
        timed[1]()
    base = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 128) + 46 * 64
    assert record["products_seconds"] == 1.0
    assert (
        record["graphs"] or 2 * 8 * base <= counter.get_total_flops() < 2 * 8 * base * 1.15
    )  # with the adapter


def test_the_model_takes_the_longer_of_bytes_and_arithmetic():
    launches = [Launch(300, 1000, True), Launch(100, 5000, True), Launch(100, 5000, False)]
    seconds = roofline.modelled_seconds(launches, Rates(bytes=100, flops=1000, plain_flops=500))
    assert seconds == pytest.approx(3 + 5 + 10 + 3 * roofline.LAUNCH_SECONDS, abs=1e-9)


@pytest.mark.slow
@pytest.mark.newest
def test_the_decode_step_on_a_t4_and_a_v100(monkeypatch):
    """Qwen2.5-1.5B with two of its 28 layers, which are all alike, and a vocabulary in proportion."""
    kind, (_, width, inner, _, *rest) = shapes.SHAPES["Qwen2.5-1.5B"]
    monkeypatch.setitem(shapes.SHAPES, "Qwen2.5-1.5B", (kind, (10_848, width, inner, 2, *rest)))
    monkeypatch.setattr(roofline, "CARDS", {name: roofline.CARDS[name] for name in ("T4", "V100")})
    cases = list(counting.decode_cases([8, 32, 128], [4]))
    weights, adapter = (
        2 * width * (2 * width + 2 * 256 + 3 * inner),
        2 * 16 * (9 * width + 2 * 256 + 3 * inner),
    )
    for case in cases:
        others = 2 * (10_848 * width + adapter) + case["rows"] * (256 // 8 + 384) * 2 * 2 * 256 * 2
        assert case["least_bytes_as_stored"] == pytest.approx(
            weights * (1 / 2 + 1 / 64) + others, rel=0.002
        )
        if case["card"] == "V100":  # It has no fused kernel from 8 rows on.
            assert case["least_bytes_in_use"] == pytest.approx(2 * weights + others, rel=0.002)
        assert case["least_bytes_as_stored"] < case["least_bytes_in_use"] < case["moved_bytes"]
        assert case["moved_bytes"] < 1.5 * case["least_bytes_in_use"]
        assert case["launches"] + 26 * 15 < 450
        assert case["roofline_seconds"] < case["modelled_seconds"]
    assert (
        cases[1]["least_bytes_in_use"] < 1.02 * cases[1]["least_bytes_as_stored"]
    )  # A T4 fuses all at 32 rows.
    assert "a model, not a measurement" in results.markdown(
        results.heading(counted=True) | {"modelled": cases}
    )

    monkeypatch.setitem(shapes.SHAPES, "Qwen2.5-1.5B", (kind, (10_848, width, inner, 3, *rest)))
    with fused_attention_on_meta():
        assert (
            counting.decode_step(counting.Job("Qwen2.5-1.5B", 256, 384)).launches
            == cases[0]["launches"] + 15
        )
