"""The simulator raises on planted faults as a card would, and stays out of the way of code that is right."""

import io
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.language.extra import libdevice

from tests.simulated_gpu import counts


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


@triton.jit
def add_kernel(total_ptr, step_ptr):
    column = tl.arange(0, 4)
    tl.store(total_ptr + column, tl.load(total_ptr + column) + tl.load(step_ptr + column))


@triton.jit
def expm1_kernel(x_ptr, count):
    for index in range(count):
        tl.store(x_ptr + index, libdevice.expm1(tl.load(x_ptr + index)))


class ForgetsTheDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * torch.ones(3)


def test_results_and_gradients_stay_on_their_device():
    host = torch.ones(3, requires_grad=True)
    x = host.cuda()
    x.retain_grad()
    (x[1:] * torch.tensor(2.0)).sum().backward()
    assert [t.device.type for t in (x, x.grad, x.new_zeros(2), torch.tensor([1], device=0))] == [
        "cuda"
    ] * 4
    assert [t.device.type for t in (host, x.cpu(), torch.empty(3).copy_(x), x.to(host))] == [
        "cpu"
    ] * 4
    assert host.grad.device.type == "cpu"
    assert host.grad.tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ones(3) + torch.arange(3), "same device"),
        (lambda: torch.cat([ones(3), torch.ones(3)]), "same device"),
        (lambda: torch.ones(3)[ones(1).long()], "same device"),
        (lambda: ForgetsTheDevice.apply(ones(3).requires_grad_()).sum().backward(), "same device"),
        (lambda: torch.randn(3, device="cuda", generator=torch.Generator()), "generator"),
        (lambda: torch.randn(3, generator=torch.Generator("cuda")), "generator"),
        (lambda: np.asarray(ones(3)), "numpy"),
        (lambda: add_kernel[(1,)](ones(4), torch.ones(4)), "cpu tensor"),
    ],
)
def test_a_mix_of_devices_raises(fault, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        fault()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[: x.sum().long()],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.Event().synchronize(),
    ],
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_a_wait_raises_under_capture_and_in_the_debug_mode(fault, grad_mode):
    with grad_mode():
        x = ones(3)
        fault(x)
        with pytest.raises(RuntimeError, match="capturing"):
            captured(lambda: fault(x))
        torch.cuda.set_sync_debug_mode("error")
        try:
            with pytest.raises(RuntimeError, match="synchronizing"):
                fault(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_a_graph_repeats_the_cards_work_and_none_of_pythons(grad_mode):
    with grad_mode():
        total, host, inputs = ones(4), torch.zeros(1), {"step": ones(4), "factor": 2}
        first_step, before = (
            inputs["step"],
            (counts.captures, counts.replays, counts.launches["add_kernel"]),
        )

        def step():
            host.add_(1)
            add_kernel[(1,)](total, (inputs["step"].half() * inputs["factor"]).float())

        graph = captured(step)
        assert total.tolist() == [1] * 4
        inputs.update(
            step=ones(4) * 100, factor=100
        )  # The graph holds the old address, and the old number.
        graph.replay()
        first_step.fill_(5)
        graph.replay()
    assert (total.tolist(), host.item()) == ([1 + 2 + 10] * 4, 1)
    assert (counts.captures, counts.replays, counts.launches["add_kernel"]) == tuple(
        np.add(before, (1, 2, 3))
    )
    graph.reset()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_the_card_has_random_numbers_of_its_own():
    host_state, card_state, noise = torch.get_rng_state(), torch.cuda.get_rng_state(), ones(8)
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.cuda.set_rng_state(card_state)
    graph = captured(noise.uniform_)
    for expected in (first, second):
        graph.replay()
        assert torch.equal(noise, expected)


def test_memory_is_counted_until_it_is_freed():
    torch.cuda.reset_peak_memory_stats()
    before, x = torch.cuda.memory_allocated(), ones(1000)
    (x + 1).view(10, 100).cpu()
    assert (torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before) == (
        4000,
        8000,
    )


def test_another_dispatch_mode_sees_the_card():
    devices = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            devices.add(result.device.type)
            return result

    with Spy():
        ones(2, 2).requires_grad_().gather(0, ones(1, 2).long()).sum().backward()
    assert devices == {"cuda"}


def test_half_products_are_summed_in_fp32():
    odd = ones(2, 2049).half()  # fp16 cannot hold the sum.
    assert torch.mm(odd, odd.T, out_dtype=torch.float32).unique().tolist() == [2049]
    assert (odd @ odd.T).unique().tolist() == [2048]


def test_a_kernel_may_call_libdevice_in_a_loop():
    expm1_kernel[(1,)](x := ones(3), 2)
    assert x.tolist() == pytest.approx([np.e - 1, np.e - 1, 1])


def test_a_saved_tensor_remembers_its_device():
    torch.save(ones(3), file := io.BytesIO())
    loaded = [
        torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in (None, "cpu")
    ]
    assert [tensor.device.type for tensor in loaded] == ["cuda", "cpu"]


def test_events_time_only_what_was_recorded():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    end.record()
    assert start.elapsed_time(end) > 0


def test_threads_and_child_processes_see_the_card(tmp_path):
    devices = []
    thread = threading.Thread(target=lambda: devices.append((ones(1) + 1).device.type))
    thread.start()
    thread.join()
    assert devices == ["cuda"]

    code = "import sys; assert 'torch' not in sys.modules; import torch; print(torch.cuda.get_device_name())"
    command = [sys.executable, "-m", "tests.simulated_gpu", "70", "-c", code]
    assert subprocess.check_output(command, text=True) == "Tesla V100-SXM2-16GB\n"
