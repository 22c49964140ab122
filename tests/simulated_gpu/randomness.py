"""The card's random numbers. They are a stream apart from the host's, so code that saves only one of the two fails."""

import torch

_HostGenerator = torch.Generator


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """It draws on the CPU, and reports the device that it was made for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


default_generator = Generator("cuda:0")
# Added to a seed, so that `torch.manual_seed` gives the host and the card different numbers.
_OFFSET = 0x5EED


def manual_seed(seed):
    default_generator.manual_seed((int(seed) + _OFFSET) % 2**64)


def draw(operator, *args, **kwargs):
    """Runs a random operator. Not all of them take a generator, so the host's is lent the card's state."""
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(default_generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        default_generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)
