import dataclasses

import pytest

from fastgrpo.kernels import kl, logprob, tiling


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes a few rows and a few hundred token ids span several tiles, with ragged last ones."""

    def plan(*args, **kwargs):
        return dataclasses.replace(tiling.plan_tiles(*args, **kwargs), height=4, width=128)

    for module in (logprob, kl):
        monkeypatch.setattr(module, "plan_tiles", plan)
