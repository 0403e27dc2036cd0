"""The Glauber-Stein discrepancy: the largest mean residual that a kernel's unit ball can find."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torchstein._support.modes import full_precision
from torchstein._support.pieces import pieces_of
from torchstein.discrepancy.hamming import check_bandwidth, stein_gram, tile_rows, upper_tiles
from torchstein.model import Model

BLOCK_ROWS = 64


class GlauberSteinDiscrepancy(nn.Module):
    """D = mean over rows s ≠ t of (1/d) Σ_i k_~i(x_s, x_t) r_i(x_s) · r_i(x_t).

    Here r_i(x) = onehot(x_i) - μ_i(· | x), and k_~i(x, y) = exp(-c n), where x and y differ at n
    sites other than i and c = bandwidth / d. D is unbiased for a square that is zero only when
    the rows follow the model, so it can come out slightly negative. It is differentiable in the
    model's parameters. Time grows with the square of the rows, and memory in proportion to them.

    Args:
        model: The law μ.
        bandwidth: Larger values compare only rows that are more alike.

    >>> import torchstein as ts
    >>> discrepancy = GlauberSteinDiscrepancy(ts.Independent([0.0, 0.0]))
    >>> discrepancy([[1, 1], [1, 1], [1, 1]]).detach()
    tensor(0.5000)
    """

    def __init__(self, model: Model, bandwidth: float = 1.0) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise ValueError(f"model must be a torchstein Model, not {type(model).__name__}")
        model.check_joint("the discrepancy")
        self.model, self.bandwidth = model, check_bandwidth(bandwidth)

    def extra_repr(self) -> str:
        return f"bandwidth={self.bandwidth:g}"

    @full_precision()
    def forward(self, x: Any) -> Tensor:
        """The scalar D of the rows ``x``. A pair of weighted rows counts by both weights."""
        data = self.model.encode(x)
        if data.n_missing:
            self.model.complete_codes(x)
        return self.from_codes(data.codes, data.weights)

    def from_codes(self, codes: Tensor, weights: Tensor | None = None) -> Tensor:
        """D from complete (m, d) codes on the model's device."""
        if (len(codes) if weights is None else weights.count_nonzero()) < 2:
            raise ValueError("the discrepancy compares rows, so it needs at least two that count")
        features = _vectors(residuals(self.model, codes))
        n_pairs: Tensor | int = len(codes) * (len(codes) - 1)
        if weights is not None:
            weights = weights / weights.max()
            n_pairs = 2 * weights[1:] @ weights[:-1].cumsum(0)
            features = features * weights.to(features.dtype)[:, None, None]
        total = _PairSum.apply(features, codes, self.model.n_states, self.bandwidth)
        return (total / (n_pairs * self.model.n_sites)).to(features.dtype)


def residuals(model: Model, codes: Tensor) -> Tensor:
    """(m, d) values of 1[x_i = 1] - μ_i(1 | x) on binary sites, else (m, d, q) vectors r_i(x)."""
    pieces = []
    states = torch.arange(model.n_states, device=codes.device)
    for piece in pieces_of(codes, model):
        if model.n_states == 2:
            pieces.append(piece - model.log_odds(piece).sigmoid())
        else:
            chances = model.all_logits(piece).softmax(-1)
            pieces.append((piece[..., None] == states).to(chances.dtype) - chances)
    result = torch.cat(pieces)
    if result.sum().isnan():
        row, site = result.isnan().nonzero()[0, :2].tolist()
        raise ValueError(f"row {row} leaves column {model.names[site]!r} no conditional law")
    return result


@torch.no_grad()
def block_discrepancy(
    codes: Tensor, residuals: Tensor, n_states: int, bandwidth: float = 1.0
) -> Tensor:
    """D over the pairs within blocks of 64 consecutive rows, in time linear in the rows.

    It is unbiased if the rows are in random order, and zero for a single row. ``residuals`` are
    as the function of that name gives them.
    """
    features, (m, d) = _vectors(residuals), codes.shape
    size = min(BLOCK_ROWS, m)
    whole = m - m % size
    batch = size * max(1, (tile_rows(d, n_states, features.shape[2]) // size) ** 2 // 8)
    spans = [(start, min(start + batch, whole), size) for start in range(0, whole, batch)]
    total, n_pairs = torch.zeros((), dtype=torch.float64, device=codes.device), 0
    for start, stop, rows in spans + [(whole, m, m - whole)] * (m > whole):
        blocks = (
            codes[start:stop].unflatten(0, (-1, rows)),
            features[start:stop].unflatten(0, (-1, rows)),
        )
        total += stein_gram(*blocks, *blocks, n_states, bandwidth).triu(1).sum()
        n_pairs += (stop - start) * (rows - 1) // 2
    return (total / (max(n_pairs, 1) * d)).to(features.dtype)


def _vectors(residuals: Tensor) -> Tensor:
    """On a binary site r = (-e, e), which has the inner products of the one number √2 e."""
    return residuals if residuals.ndim == 3 else residuals[..., None] * 2**0.5


class _PairSum(torch.autograd.Function):
    """The sum of ``stein_gram`` off its diagonal. The backward pass makes each tile again."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, codes: Tensor, n_states: int, bandwidth: float) -> Any:
        ctx.save_for_backward(features, codes)
        ctx.kernel = (n_states, bandwidth)
        total = torch.zeros((), dtype=torch.float64, device=codes.device)
        for rows, columns in upper_tiles(features.shape, n_states, "discrepancy"):
            gram = stein_gram(
                codes[rows], features[rows], codes[columns], features[columns], *ctx.kernel
            )
            total += (gram.triu(1) if rows == columns else gram).sum()
        return 2 * total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        features, codes = ctx.saved_tensors
        gradient = torch.zeros_like(features)
        for rows, columns in upper_tiles(features.shape, ctx.kernel[0], "gradient"):
            left, right = (features[span].detach().requires_grad_() for span in (rows, columns))
            with torch.enable_grad():
                gram = stein_gram(codes[rows], left, codes[columns], right, *ctx.kernel)
                total = (gram.triu(1) if rows == columns else gram).sum()
            by_row, by_column = torch.autograd.grad(total, (left, right))
            gradient[rows] += by_row
            gradient[columns] += by_column
        return 2 * upstream * gradient, None, None, None
