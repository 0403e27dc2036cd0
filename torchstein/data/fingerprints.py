"""Digests by which rows and parameters are known again."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from torchstein._support.limits import rows_per_piece


def parameter_fingerprint(module: nn.Module) -> str:
    """A digest of the parameters that is the same on every device, in float32 and float64."""
    digest = hashlib.blake2b(digest_size=16)
    for value in module.parameters():
        digest.update(value.detach().float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def row_hashes(codes: Tensor) -> Tensor:
    """A 64-bit hash of each row. Integer overflow wraps, which is what a hash wants."""
    sites = torch.arange(1, codes.shape[1] + 1, device=codes.device)
    multipliers = scramble(sites)
    pieces = codes.split(rows_per_piece(4 * codes.shape[1]))
    return scramble(torch.cat([((piece + 2) * multipliers).sum(1) for piece in pieces]))


def row_fingerprint(codes: Tensor) -> str:
    """A digest of the rows that does not depend on their order."""
    return f"{int(row_hashes(codes).sum()) % 2**64:016x}"


def row_sketch(codes: Tensor) -> list[int]:
    """Sums over the rows of random signs, with at most half as many sums as distinct rows.

    So the sums do not determine the rows, and each row is lost in the noise of the others.
    """
    hashes, counts = row_hashes(codes).unique(return_counts=True)
    return sign_sums(hashes, counts)[: len(hashes) // 2].long().tolist()


def sign_sums(hashes: Tensor, counts: Tensor) -> Tensor:
    """(256,) on the CPU: for each of a hash's signs, its sum over rows that have these counts."""
    words = scramble(hashes.cpu()[:, None] + torch.arange(1, 5)).numpy()
    weights = counts.cpu().double().numpy()
    tallies = [np.bincount(byte, weights, 256) for byte in words.view(np.uint8).T]
    signs = 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) - 1
    return torch.from_numpy(np.stack(tallies) @ signs).flatten()


def scramble(values: Tensor) -> Tensor:
    """A 64-bit hash of each whole number."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        values = values * multiplier
        values = values ^ ((values >> 32) & 0xFFFFFFFF)
    return values
