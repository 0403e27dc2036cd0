"""What summed-out hidden units say about each visible unit, without a logarithm for each pair.

If hidden unit k is on with chance p_k, flipping visible unit i multiplies the row's weight by
Π_k (1 − p_k + p_k exp(±W_ik)). Every term is positive, so nothing cancels.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.threads import in_threads

# Gradients add up in this many parts, whatever the number of threads.
_PARTS = 16
# A product lies within exp(±Σ_k |W_ik|). These are the exponents that each type can hold.
_REACH = {torch.float32: 70.0, torch.float64: 650.0}


def safe_dtype(weights: Tensor) -> torch.dtype | None:
    """The narrowest type, from the weights' own up, in which no product can overflow."""
    reach = float(weights.detach().abs().sum(1).max())
    fitting = (dtype for dtype in (weights.dtype, torch.float64) if reach < _REACH.get(dtype, 0))
    return next(fitting, None)


class Evidence(torch.autograd.Function):
    """(m, d): Σ_k softplus(input_k with unit i on) − softplus(input_k with unit i off).

    It takes (m, k) hidden inputs, (d, k) weights and (m, d) codes, and has first derivatives.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, codes: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weights, codes)
        ratios = inputs.new_ones(codes.shape)
        arguments = (*_arrays(inputs, weights, codes), ratios.numpy())
        in_threads(_ratios, len(codes), len(codes) * weights.numel() / 4, *arguments)
        return ratios.log_().mul_(1 - 2 * codes.to(torch.int8))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weights, codes = ctx.saved_tensors
        by_input = inputs.new_empty(inputs.shape)
        by_weight = weights.new_zeros(_PARTS, *weights.T.shape)
        arguments = (upstream.contiguous().numpy(), by_input.numpy(), by_weight.numpy())
        work = len(codes) * weights.numel() / 2
        in_threads(_gradients, _PARTS, work, *_arrays(inputs, weights, codes), *arguments)
        return by_input, by_weight.sum(0).T, None


def _arrays(inputs: Tensor, weights: Tensor, codes: Tensor) -> list[np.ndarray]:
    parts = (inputs.sigmoid(), (-inputs).sigmoid(), weights.T.exp(), (-weights.T).exp(), codes > 0)
    return [part.detach().contiguous().numpy() for part in parts]


@compiled(reorder=True)
def _ratios(
    first: int,
    last: int,
    on: np.ndarray,
    off: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    lit: np.ndarray,
    ratios: np.ndarray,
) -> None:
    for row in range(np.uint64(first), np.uint64(last)):
        for unit in range(len(up)):
            p, q = on[row, unit], off[row, unit]
            for site in range(lit.shape[1]):
                rise, fall = up[unit, site], down[unit, site]
                ratios[row, site] *= q + p * (fall if lit[row, site] else rise)


@compiled(reorder=True)
def _gradients(
    first: int,
    last: int,
    on: np.ndarray,
    off: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    lit: np.ndarray,
    upstream: np.ndarray,
    by_input: np.ndarray,
    by_weight: np.ndarray,
) -> None:
    for part in range(first, last):
        sums = by_weight[part]
        for row in range(np.uint64(part), np.uint64(len(lit)), np.uint64(_PARTS)):
            for unit in range(len(up)):
                p, q, total = on[row, unit], off[row, unit], on.dtype.type(0)
                for site in range(lit.shape[1]):
                    rise, fall, pull = up[unit, site], down[unit, site], upstream[row, site]
                    tilted = p * (fall if lit[row, site] else rise)
                    flipped = tilted / (q + tilted)
                    sums[unit, site] += pull * flipped
                    total += (-pull if lit[row, site] else pull) * (flipped - p)
                by_input[row, unit] = total
