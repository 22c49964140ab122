import functools
import importlib.util
import os

import pytest
import torch

# No fallback may hide a broken fast path.
os.environ["FASTGRPO_STRICT"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# `make test` and `make matrix` run these in environments of their own.
collect_ignore = [] if importlib.util.find_spec("vllm") else ["with_vllm"]


def pytest_report_header():
    import triton

    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, in Triton's interpreter"
    return f"torch {torch.__version__}, Triton {triton.__version__}, on {where}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def allow_bitsandbytes_on_a_cpu():
    """Older transformers allows that only beside Intel's extension, which bitsandbytes no longer needs."""
    from transformers.integrations import bitsandbytes

    if hasattr(bitsandbytes, "is_ipex_available"):
        bitsandbytes.is_ipex_available = lambda: True


@pytest.fixture(scope="session", autouse=True)
def _bitsandbytes():
    allow_bitsandbytes_on_a_cpu()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Saves a tiny model once, and gives its folder."""
    from tests import tiny

    return functools.cache(lambda name="llama", **changes: tiny.save(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture
def llama(folder_of):
    from tests import tiny

    return tiny.load(folder_of("llama"))
