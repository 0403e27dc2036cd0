"""Settings that a training loop may have left behind, and that must not reach the work here."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torchstein.model import Model


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, whose rounding swamps small differences and ruins a search."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def plain_modes() -> Iterator[None]:
    """``full_precision``, and no inference mode, which forbids fitting."""
    with torch.inference_mode(False), full_precision():
        yield


def thawed(model: "Model") -> "Model":
    """A model to refit. Freezing some parameters fixes them, but freezing all only saves memory."""
    flags = [value.requires_grad for value in model.parameters()]
    return copy.deepcopy(model).requires_grad_() if flags and not any(flags) else model
