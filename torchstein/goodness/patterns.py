"""The largest eigenvalue of the pairs' scores, which finds a cause that many sites share.

Such a cause adds u uᵀ to the matrix of scores. The eigenvalue gathers that into one number, where
a sum of squares dilutes it among all pairs.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein import _compiled
from torchstein._support.limits import rows_per_piece

#: Steps of Chebyshev's iteration. Any number is exact, since every draw gets the same.
STEPS = 8
#: The iteration damps eigenvalues below this many root mean squares. Noise ends at about 2.
BULK = 1.8


def top_eigenvalues(places: Tensor, parts: Tensor, slots: Tensor | None = None) -> Tensor:
    """(draws,): the size of the largest eigenvalue of each draw's symmetric matrix, from below.

    Args:
        places: (probes, 2): each probe's row and column.
        parts: (parts, probes) standardised sums.
        slots: (draws, n): the parts that each draw adds up. By default, each part is a draw.
    """
    if slots is None:
        slots = torch.arange(len(parts), device=parts.device)[:, None]
    parts = parts.float().contiguous()
    if not _compiled.serves(parts):
        return general_eigenvalues(places, parts, slots)
    from torchstein._compiled.patterns import top_eigenvalues

    return top_eigenvalues(places, parts, slots, STEPS, BULK)


def general_eigenvalues(places: Tensor, parts: Tensor, slots: Tensor) -> Tensor:
    """The same by tensor operations, on any device."""
    side, values = int(places.max()) + 1, []
    for some in slots.split(rows_per_piece(side**2)):
        upper = parts.new_zeros(len(some), side, side)
        upper[:, places[:, 0], places[:, 1]] = embedding_bag(some, parts, mode="sum")
        matrix = upper + upper.mT
        lengths = matrix.square().sum(2)
        edge = BULK * lengths.mean(1).sqrt() + 1e-12
        matrix /= edge[:, None, None]
        before = torch.eye(side, device=parts.device)[lengths.argmax(1), :, None]
        vector = matrix @ before
        for _ in range(STEPS - 1):
            before, vector = vector, 2 * matrix @ vector - before
        values.append(edge * (matrix @ vector).norm(dim=(1, 2)) / (vector.norm(dim=(1, 2)) + 1e-12))
    return torch.cat(values)
