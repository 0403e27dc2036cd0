"""Compiled loops for the CPU. Import them only when used: numba is slow to load."""

import os

from torch import Tensor


def serves(tensor: Tensor) -> bool:
    """Whether compiled loops may work on this tensor. ``TORCHSTEIN_COMPILED=0`` turns them off."""
    return tensor.is_cpu and os.environ.get("TORCHSTEIN_COMPILED") != "0"
