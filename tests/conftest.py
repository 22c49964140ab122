import functools
import importlib.util
import os
import sys
import weakref

import pytest
import torch

import fastgrpo
from tests import interpreter, simulated_gpu

simulated_gpu.activate()
# No fallback may hide a broken fast path.
os.environ["FASTGRPO_STRICT"] = "1"
os.environ.setdefault(
    "OMP_NUM_THREADS", str(torch.get_num_threads())
)  # So the load on the CPU changes no rounding.
os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_TELEMETRY="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.improve(importlib.import_module("triton.runtime.interpreter"))

# `make matrix` runs each of these folders by name, in environments that have its library.
collect_ignore = [
    f"with_{name}" for name in ("vllm", "trl", "deepspeed") if not importlib.util.find_spec(name)
]
# The Makefile runs these two by name, on simulated cards.
if not torch.cuda.is_available():
    collect_ignore.append("gpu")
if not simulated_gpu.is_active():
    collect_ignore.append("simulated_gpu")
# A GPU machine may lack it. The tests of the GPU then say so.
if not importlib.util.find_spec("PIL"):
    collect_ignore += ["families/test_images.py", "families/test_image_files.py"]
if not importlib.util.find_spec("openai"):  # So may it lack this.
    collect_ignore.append("agents")
# `make matrix` runs these two by name.
collect_ignore += ["gpu_check/test_wheels.py", "export/test_in_ollama.py"]


# `make test` runs the tests under these paths that are not slow. It must stay under ten minutes.
CORE = (
    "agents/",
    "cli/",
    "data/",
    "engine/",
    "episodes/test_games",
    "episodes/test_replies",
    "episodes/test_tools.py",
    "export/",
    "policy/test_fast_model",
    "policy/test_scoring",
    "release/",
    "rewards/",
    "runs/",
    "training/test_advantages",
    "training/test_against_trl",
    "training/test_batch",
    "training/test_checkpoints",
    "training/test_collapse",
    "training/test_dry_run",
    "training/test_evaluation",
    "training/test_held_out",
    "training/test_hints",
    "training/test_loop",
    "training/test_nothing_is_lost",
    "training/test_step_size",
    "training/test_teacher",
    "training/test_trainer",
    "with_trl/test_generation",
    "with_trl/test_protection",
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marks
def pytest_collection_modifyitems(items):
    for item in items:
        is_core = item.nodeid.removeprefix("tests/").startswith(CORE)
        if is_core and not item.get_closest_marker("slow"):
            item.add_marker("core")


def pytest_report_header():
    import triton

    where = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else "the CPU, in Triton's interpreter"
    )
    simulated = "a simulated " if simulated_gpu.is_active() else ""
    return f"torch {torch.__version__}, Triton {triton.__version__}, on {simulated}{where}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """The Hub's cache stays where it is."""
    from fastgrpo.kernels import cpu
    from fastgrpo.util import user_cache

    os.environ.setdefault("HF_HOME", importlib.import_module("huggingface_hub.constants").HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # Tests compare in fp32 on any CPU, in the processes that they start too.
    user_cache.remembered(cpu.question(), lambda: False)


@pytest.fixture(autouse=True)
def _trl_as_installed():
    """Loading a model patches TRL."""
    yield
    if "fastgrpo.trl_bridge.patching" in sys.modules:
        fastgrpo.unpatch()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Saves a tiny model once, and gives its folder."""
    from tests import tiny

    return functools.cache(
        lambda name="llama", **changes: tiny.save(tmp_path_factory.mktemp(name), name, **changes)
    )


@pytest.fixture
def llama(folder_of):
    from tests import tiny

    return tiny.load(folder_of("llama"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub import serving

    with serving(tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The Triton kernels are chosen, and without a GPU run in the interpreter."""
    from fastgrpo.kernels import backends, selfcheck

    monkeypatch.setattr(backends, "_triton_applies", lambda device: True)
    monkeypatch.setattr(selfcheck, "_results", weakref.WeakKeyDictionary())
