"""The peak that `memory_gib` reports, from torch's counts as they would be on a GPU."""

import pytest
import torch

from fastgrpo.patches.vllm import peak
from fastgrpo.policy.memory import used_bytes

GPU = torch.device("cuda", 0)
WEIGHTS, CACHE = 100, 600


class Counts:
    """Like torch's, these include the KV cache whether or not it is released."""

    now = most = WEIGHTS + CACHE

    def use(self, size):
        self.most = max(self.most, self.now + size)


@pytest.fixture
def counts(monkeypatch):
    counts = Counts()
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: counts.now)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: counts.most)
    peak._peak_on.cache_clear()
    yield counts
    peak._peak_on.cache_clear()


@pytest.mark.parametrize("update", [5, 400, 800])
def test_it_is_the_larger_of_a_rollout_and_an_update(counts, update):
    for _ in range(3):
        peak.peak_on(GPU).set_released(0)
        counts.use(20)
        peak.peak_on(GPU).set_released(CACHE)
        counts.use(update)
        assert used_bytes(GPU) == WEIGHTS + max(CACHE + 20, update)


def test_without_a_release_it_is_torchs_peak_and_follows_a_reset(counts):
    counts.use(50)
    assert used_bytes(GPU) == 750
    counts.most = counts.now
    assert used_bytes(GPU) == 700
