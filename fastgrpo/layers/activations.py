"""How much of a forward pass is stored for the backward pass.

Storing less saves memory and costs time.
"""

import enum


class Keep(enum.Enum):
    """What is kept of each layer.

    The values finish the memory plan's sentence, as in "with layers stored".
    """

    ALL = "stored"
    BLOCK_INPUTS = "stored, except for their MLPs' intermediates"
    INPUT = "recomputed"
    INPUT_ON_HOST = "recomputed from the host's memory"

    @property
    def recomputes(self) -> bool:
        return self in (Keep.INPUT, Keep.INPUT_ON_HOST)
