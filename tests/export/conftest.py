import pytest
import torch

from tests.device import DEVICE


@pytest.fixture
def ids():
    return torch.tensor([[5, 9, 12, 7, 30, 8, 21, 11]], device=DEVICE)
