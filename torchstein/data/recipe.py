"""What a model remembers about its fit. It holds no training rows."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Recipe:
    """How a model was fitted. Every field can be written as JSON.

    The family and the allowed graph are those of the model that carries the recipe.

    Attributes:
        parameters: The ``parameter_fingerprint`` just after the fit.
        tool: The program that made the fit, where it was not ``ts.fit``.
        options: The options of ``ts.fit`` that repeat the fit, from the model itself.
        rows: The ``row_fingerprint`` of the training rows.
        n_rows: The number of training rows.
        report: What the fit found out, such as the penalty that it chose.
    """

    parameters: str
    tool: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    rows: str = ""
    n_rows: int = 0
    report: dict[str, Any] = field(default_factory=dict)


def parameter_fingerprint(module: nn.Module) -> str:
    """A digest of the parameters that is the same on every device, in float32 and float64."""
    digest = hashlib.blake2b(digest_size=16)
    for value in module.parameters():
        digest.update(value.detach().float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def row_hashes(codes: Tensor) -> Tensor:
    """A 64-bit hash of each row. Integer overflow wraps, which is what a hash wants."""
    sites = torch.arange(1, codes.shape[1] + 1, device=codes.device)
    multipliers = _scramble(sites)
    pieces = codes.split(max(1, 2**20 // codes.shape[1]))
    return _scramble(torch.cat([((piece + 2) * multipliers).sum(1) for piece in pieces]))


def row_fingerprint(codes: Tensor) -> str:
    """A digest of the rows that does not depend on their order."""
    return f"{int(row_hashes(codes).sum()) % 2**64:016x}"


def _scramble(values: Tensor) -> Tensor:
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        values = values * multiplier
        values = values ^ ((values >> 32) & 0xFFFFFFFF)
    return values
