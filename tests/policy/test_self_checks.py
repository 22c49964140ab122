"""A self-check's verdict depends on the path that it checks, and not on the state that the process is in."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.kernels import layers
from fastgrpo.kernels.selfcheck import recorded, try_to_start, verified
from fastgrpo.policy import checks, fast_paths
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE


def short_of_memory(monkeypatch, times):
    check, left = checks.check_decoding, [times]

    def failing(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        check(*arguments)

    monkeypatch.setattr(checks, "check_decoding", failing)
    monkeypatch.delenv("FASTGRPO_STRICT")


def test_a_passing_shortage_of_memory_is_no_failure(llama, monkeypatch, caplog):
    short_of_memory(monkeypatch, 1)
    assert isinstance(best_engine(Policy.of(llama)), BuiltinEngine)
    assert "self-check" not in caplog.text


def test_a_lasting_shortage_is_named_and_not_remembered(llama, monkeypatch):
    short_of_memory(monkeypatch, 2)
    with pytest.raises(
        MemoryError, match=r"free memory to check the built-in engine's cache.*try again"
    ):
        llama.fast_generate("a")
    assert isinstance(best_engine(Policy.of(llama)), BuiltinEngine)


def test_a_path_that_needs_much_memory_of_its_own_gives_way(monkeypatch):
    def start():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.delenv("FASTGRPO_STRICT")
    assert not try_to_start("vLLM", start, fallback="the built-in engine")


def test_each_precision_is_checked_for_itself(llama):
    policy, names = Policy.of(llama), []
    for dtype in (torch.float32, torch.float32, torch.bfloat16):
        policy.dtype = dtype if DEVICE.type == "cpu" or dtype == torch.float32 else torch.float16
        with recorded() as verdicts:
            assert best_engine(policy)
            assert fast_paths.fuses_head(policy)
            assert fast_paths.packs(policy)
        names.append({verdict.name for verdict in verdicts if "Llama" in verdict.name})
    assert len(names[0]) >= 5
    assert names[1:] == [set(), names[0]]


def test_paths_that_work_together_are_checked_once_and_not_alone(llama, monkeypatch):
    calls, training, decoding = [], checks.check_training, checks.check_decoding
    monkeypatch.setattr(
        checks,
        "check_training",
        lambda *args, **paths: calls.append(paths) or training(*args, **paths),
    )
    monkeypatch.setattr(
        checks, "check_decoding", lambda *args: calls.append(args[1]) or decoding(*args)
    )
    policy = Policy.of(llama)
    assert best_engine(policy).fused_dtype
    assert fast_paths.packs(policy)
    update, engine, *with_graphs = calls
    assert (update, engine.fused_dtype) == ({"packed": True, "fused": True}, torch.float32)
    assert all(each.graphs for each in with_graphs)


def test_if_they_fail_together_only_the_culprit_is_left_out(llama, monkeypatch):
    norm = layers.rms_norm
    monkeypatch.setattr(layers, "rms_norm", lambda *args: 1.01 * norm(*args))
    monkeypatch.delenv("FASTGRPO_STRICT")
    policy = Policy.of(llama)
    with recorded() as verdicts:
        assert best_engine(policy).fused_dtype is None
        assert fast_paths.packs(policy)
    assert [each.name for each in verdicts if each.status == "failed"] == [
        "the fused layers on LlamaForCausalLM"
    ]


def test_a_padding_token_whose_embedding_is_zero_overflows_no_check(folder_of):
    model = tiny.load(folder_of("lfm2"), dtype=torch.float16)
    assert not model.get_input_embeddings().weight[tiny.PAD].any()
    assert fast_paths.fuses_layers(Policy.of(model))


def allows_tf32():
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )


class RoundsToTf32(TorchDispatchMode):
    """What a card from sm_80 does to the operands of `mm`. Other products stay exact, as some of cuBLAS's do."""

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and allows_tf32():
            args = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args]
        return func(*args, **kwargs or {})


@pytest.fixture(params=["allow_tf32", "fp32_precision"])
def tf32(request):
    """Asked for in torch's older way, and in its newer one."""
    if request.param == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    elif hasattr(torch.backends, "fp32_precision"):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    else:
        pytest.skip("this torch has only the older way")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_is_off_during_a_check_and_on_again_after_it(llama, tf32):
    with RoundsToTf32():
        assert best_engine(Policy.of(llama)).fused_dtype == torch.float32
    during = []
    assert verified(
        "a path", lambda: during.append(allows_tf32()), DEVICE, object(), fallback="its twin"
    )
    assert (during, allows_tf32()) == ([False], True)
