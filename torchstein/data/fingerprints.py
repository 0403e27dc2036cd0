"""Digests by which rows and parameters are known again."""

import hashlib

import torch
from torch import Tensor, nn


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
