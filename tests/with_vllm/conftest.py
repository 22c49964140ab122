import pytest
import torch
import transformers

from tests import tiny
from tests.with_vllm import RELEASE

if not torch.cuda.is_available():
    import tests.with_vllm.cpu_platform

    if RELEASE >= (0, 35):
        import tests.with_vllm.cpu_families  # noqa: F401

# 0.6.6 refuses LoRA on a CPU, so there it has a file of its own.
if RELEASE >= (0, 7) or torch.cuda.is_available():
    collect_ignore = ["test_0_6_6.py"]
else:
    needs_lora = (
        "adapters",
        "lifetime",
        "ranks",
        "sampling",
        "sampling_ahead",
        "starting_again",
        "trl",
        "weights",
    )
    collect_ignore = [f"test_{name}.py" for name in needs_lora]
if RELEASE < (0, 35):  # These releases run beside transformers 4, which lacks most of the families.
    collect_ignore.append("test_families.py")


@pytest.fixture
def wide(folder_of):
    """Saves a tiny model whose heads are as wide as vLLM's attention needs."""

    def save(name="llama", **changes):
        _, own = tiny.ARCHITECTURES[name]
        if (
            (0, 9) <= RELEASE < (0, 12)
            and name in ("gemma2", "gemma3")
            and not torch.cuda.is_available()
        ):
            pytest.skip("on a CPU this release refuses a model with a window")
        if RELEASE < (0, 12):  # On a CPU these releases have neither windows nor a soft cap.
            window = {"gemma2": 128, "gemma3": 128}.get(name)
            plain = {"sliding_window": window, "attn_logit_softcapping": None}
            changes |= {key: value for key, value in plain.items() if key in own}
        if name == "qwen2":  # vLLM refuses its window.
            changes["use_sliding_window"] = False
        if name.startswith(
            "gemma"
        ):  # Its embeddings are scaled up, and real checkpoints name the activation twice.
            changes |= {"initializer_range": 0.015, "hidden_act": "gelu_pytorch_tanh"}
        if "layer_types" in own and not hasattr(transformers.Gemma2Config(), "layer_types"):
            changes["layer_types"] = None
        return folder_of(
            name, **{"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1} | changes
        )

    return save


@pytest.fixture
def served(wide):
    return tiny.load(wide(), engine="vllm").eval()
