"""What `python -m benchmarks --count` counts, against sums worked out by hand."""

import pytest
import torch
from torch.utils import flop_counter

from benchmarks import cards, counting, tables
from benchmarks.counter import Launch, WorkCounter
from benchmarks.meta_gpu import meta_gpu, standing_for
from fastgrpo.bench import results, shapes
from fastgrpo.kernels import layers_triton
from fastgrpo.kernels.cards import Rates

T4, V100 = (cards.CARDS[name] for name in ("T4", "V100"))


def meta(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="meta")


def test_the_counter():
    x = meta(10, 20)
    with WorkCounter("meta", [x]) as counter:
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
    with WorkCounter("meta") as counter:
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
    assert run(WorkCounter("meta"), 2).flops == run(WorkCounter("meta"), 4).flops == expected > 0


@pytest.mark.newest
def test_a_weight_that_bitsandbytes_dequantises_is_written_and_read_again():
    layer = (
        counting.hollow(counting.Job("SmolLM2-135M", 1, 1))[1]
        .model.model.layers[0]
        .mlp.up_proj.base_layer
    )
    x, moved = meta(8, 576, dtype=torch.float16), []
    for card in (T4, V100):
        with standing_for(card), torch.no_grad(), WorkCounter("meta") as counter:
            layer(x)
        moved.append(counter.moved_bytes)
    assert moved[0] == pytest.approx(576 * 1536 * (1 / 2 + 1 / 64) + 2 * 8 * (576 + 1536), rel=0.01)
    assert moved[1] - moved[0] == 576 * 1536 * 4


def test_the_model_takes_the_longer_of_bytes_and_arithmetic():
    launches = [Launch(300, 1000, True), Launch(100, 5000, True), Launch(100, 5000, False)]
    seconds = cards.modelled_seconds(launches, Rates(bytes=100, flops=1000, plain_flops=500))
    assert seconds == pytest.approx(3 + 5 + 10 + 3 * cards.LAUNCH_SECONDS, abs=1e-9)


@pytest.mark.slow
@pytest.mark.newest
def test_the_decode_step_on_a_t4_and_a_v100(monkeypatch):
    """Qwen2.5-1.5B with two of its 28 layers, which are all alike, and a vocabulary in proportion."""
    kind, (_, width, inner, _, *rest) = shapes.SHAPES["Qwen2.5-1.5B"]
    monkeypatch.setitem(shapes.SHAPES, "Qwen2.5-1.5B", (kind, (10_848, width, inner, 2, *rest)))
    monkeypatch.setattr(cards, "CARDS", {name: cards.CARDS[name] for name in ("T4", "V100")})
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
    assert "a model, not a measurement" in tables.markdown(
        results.heading("meta") | {"modelled": cases}
    )

    monkeypatch.setitem(shapes.SHAPES, "Qwen2.5-1.5B", (kind, (10_848, width, inner, 3, *rest)))
    with meta_gpu():
        assert (
            counting.decode_step(counting.Job("Qwen2.5-1.5B", 256, 384)).launches
            == cases[0]["launches"] + 15
        )


@pytest.mark.newest
def test_a_full_size_decode_step_counts_the_same_arithmetic_in_fewer_launches():
    job = counting.Job("SmolLM2-135M", 16, 16, quantised=False)
    with meta_gpu():
        ours, plain = counting.decode_step(job), counting.plain_decode_step(job)
    assert ours.flops == pytest.approx(plain.flops, rel=0.02)
    assert ours.flops == pytest.approx(2 * 8 * (134.5e6 + 4.88e6), rel=0.01)
    # Each of the 30 layers takes 15 launches, and the rest of the step about 20. One more in each layer is too many.
    assert ours.launches < 30 * 16 < plain.launches


@pytest.mark.slow
@pytest.mark.newest
def test_offloading_takes_the_layers_inputs_off_the_device():
    with meta_gpu():
        on, offloaded = (
            counting.whole_step(
                counting.Job("SmolLM2-135M", 500, 4000, checkpointing=setting, rows=2)
            )
            for setting in (True, "offload")
        )
    assert on.flops == pytest.approx(offloaded.flops)
    assert (
        25 <= (on.peak_bytes - offloaded.peak_bytes) / (8498 * 576 * 2) <= 30
    )  # of the 30 layers' inputs
