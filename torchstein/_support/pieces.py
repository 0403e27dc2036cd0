"""Large evaluations in bounded memory, with or without gradients."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchstein._support.limits import rows_per_piece

if TYPE_CHECKING:
    from torchstein.model import Model


def pieces_of(rows: Tensor, model: "Model") -> tuple[Tensor, ...]:
    """``rows`` in pieces whose conditionals at every site fit in a working array."""
    return rows.split(rows_per_piece(model.n_sites * model.n_states))


def in_pieces(function: Callable[[Tensor], Tensor], rows: Tensor, cells_per_row: int) -> Tensor:
    """``function(rows)``, a piece at a time. A backward pass computes each piece again."""
    first, *others = rows.split(rows_per_piece(cells_per_row))
    result = function(first)
    if not others:
        return result
    if result.requires_grad:
        rest = [checkpoint(function, piece, use_reentrant=False) for piece in others]
        return torch.cat([result, *rest])
    # Small results kept between large temporaries would fragment the heap.
    whole = result.new_empty(len(rows), *result.shape[1:])
    whole[: len(first)] = result
    for piece, target in zip(others, whole.split(len(first))[1:], strict=True):
        target.copy_(function(piece))
    return whole
