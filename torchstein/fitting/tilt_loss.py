"""The pseudolikelihood of a tilt, with the base's own curvature and its batches of fits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.functional import softplus

from torchstein._support.limits import rows_per_piece
from torchstein._support.randomness import make_generator
from torchstein.fitting.field_losses import FLOOR
from torchstein.fitting.flat import n_parameters
from torchstein.fitting.losses import Loss, Rows, pseudolikelihood_loss
from torchstein.fitting.optimisation import Metric

if TYPE_CHECKING:
    from torchstein.models.tilt.base import Tilt

#: The curvature in each parameter is estimated from this many random directions of the logits.
N_DIRECTIONS = 8


class Piece(NamedTuple):
    """Some rows of every set. Along the first axis, a size of 1 stands for all sets.

    Attributes:
        untilted: The base's logits, if no parameter changes them.
        inputs: What the tilt needs of the covariates.
    """

    shares: Tensor
    codes: Tensor
    untilted: Tensor | None
    inputs: list[Tensor]


class _Logits(nn.Module):
    """A tilt's logits as a module, whose parameters ``functional_call`` can replace."""

    def __init__(self, model: "Tilt") -> None:
        super().__init__()
        self.model = model

    def forward(self, codes: Tensor, untilted: Tensor | None, *inputs: Tensor) -> Tensor:
        untilted = self.model.untilted(codes) if untilted is None else untilted
        return self.model.tilted(untilted, codes, *inputs)


class TiltLoss(Loss):
    """The loss's slope in the logits is taken by hand, and carried back automatically."""

    model: "Tilt"

    def __init__(self, model: "Tilt", rows: Rows) -> None:
        super().__init__(model, rows)
        self.logits, self.n_base = _Logits(model), n_parameters(model.base)
        self.in_base = torch.cat(
            [torch.full((s.numel(),), name.startswith("base.")) for name, s in self.shapes.items()]
        ).to(model.device)
        self.inner = pseudolikelihood_loss(model.base, Rows(*rows[:2])) if self.n_base else None
        # A likelihood's curvature is not that of the conditionals.
        self.inner = None if self.inner and self.inner.is_likelihood else self.inner
        self.batched = model.vectorised and (
            not self.n_base or bool(self.inner and self.inner.batched)
        )
        codes = rows.codes[:1] if rows.codes.stride(0) == 0 else rows.codes
        step = max(256, rows_per_piece(4 * len(rows.codes) * model.n_sites * model.n_states))
        self.pieces = [
            self._piece(codes, slice(at, at + step)) for at in range(0, codes.shape[1], step)
        ]

    @torch.no_grad()
    def _piece(self, codes: Tensor, span: slice) -> Piece:
        model, codes, untilted = self.model, codes[:, span], None
        if not self.n_base:
            untilted = model.untilted(codes.flatten(0, 1)).unflatten(0, codes.shape[:2])
        own = self.rows.covariates
        own = own and replace(own, values=own.values[..., span, :].flatten(0, -2))
        inputs = [values.unflatten(0, (-1, codes.shape[1])) for values in model.inputs(own)]
        return Piece(self.shares[:, span], codes, untilted, inputs)

    @torch.enable_grad()
    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        value = point.new_zeros(len(point), dtype=torch.float64)
        gradient = torch.zeros_like(point)
        for logits, piece in self._logits(point):
            losses, slopes = _losses(logits.detach(), piece.codes)
            # The rows that pad a set may be impossible.
            value += (losses * piece.shares).masked_fill_(piece.shares == 0, 0).sum(1)
            slopes = slopes.mul_(piece.shares[..., None, None]).nan_to_num_()
            gradient += torch.autograd.grad(logits, point, slopes)[0]
        return value, gradient

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        own, base = ~self.in_base, None
        if self.inner and type(self.inner).metric is not Loss.metric:
            base = self.inner.metric(point[:, self.in_base], ridge[self.in_base])
        tilt = self.model.own_metric(self._bends(point.detach()), ridge[own])
        if tilt is None or (base is None and self.n_base):
            diagonal = self._diagonal(point) + 2 * ridge + FLOOR
            base, tilt = base or Metric(diagonal[:, ~own]), tilt or Metric(diagonal[:, own])
        return Blocks(point, [(own, tilt)] + ([(self.in_base, base)] if base else []))

    def _bends(self, point: Tensor) -> Iterator[tuple[list[Tensor], Tensor]]:
        for logits, piece in self._logits(point):
            chances = _chances(logits)
            bends = chances * (1 - chances) * piece.shares[..., None, None]
            yield [values[0] for values in piece.inputs], bends

    @torch.enable_grad()
    def _diagonal(self, point: Tensor) -> Tensor:
        point, total = point.detach().requires_grad_(), torch.zeros_like(point)
        generator = make_generator(0, "curvature", point.device)
        for logits, piece in self._logits(point):
            for root in _curvature_roots(logits.detach(), piece.shares, generator):
                total += torch.autograd.grad(logits, point, root, retain_graph=True)[0].square()
        return total / N_DIRECTIONS

    def settle(self, point: Tensor) -> Tensor:
        if self.inner:
            point = point.clone()
            point[:, self.in_base] = self.inner.settle(point[:, self.in_base])
        return point

    def _logits(self, point: Tensor) -> Iterator[tuple[Tensor, Piece]]:
        """For each piece, its (sets, rows, sites, planes) logits, with a graph of their own."""

        def one_set(parts: dict[str, Tensor], *arrays: Tensor | None) -> Tensor:
            return functional_call(self.logits, parts, arrays)

        for piece in self.pieces:
            parts = {f"model.{name}": part for name, part in self.split(point).items()}
            arrays = [piece.codes, piece.untilted, *piece.inputs]
            if self.batched and len(point) > 1:
                axes = [0 if array is not None and len(array) > 1 else None for array in arrays]
                own = [a if k == 0 else _of_set(a, 0) for a, k in zip(arrays, axes, strict=True)]
                yield vmap(one_set, (0, *axes))(parts, *own), piece
                continue
            sets = [
                one_set({n: part[k] for n, part in parts.items()}, *(_of_set(a, k) for a in arrays))
                for k in range(len(point))
            ]
            yield torch.stack(sets), piece


def _chances(logits: Tensor) -> Tensor:
    return (logits.sigmoid() if logits.shape[3] == 1 else logits.softmax(3)).nan_to_num_()


def _of_set(array: Tensor | None, index: int) -> Tensor | None:
    return None if array is None else array[index % len(array)]


def _losses(logits: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """(sets, rows) losses, and their slopes in the logits."""
    if logits.shape[3] == 1:
        signs = codes[..., None].to(logits.dtype).mul(-2).add_(1)
        against = logits * signs
        return softplus(against).sum((2, 3)), against.sigmoid_().mul_(signs)
    logs, seen = logits.log_softmax(3), codes.long().expand(logits.shape[:3])[..., None]
    losses = -logs.gather(3, seen).sum((2, 3))
    return losses, logs.exp_().scatter_add_(3, seen, logs.new_full((), -1).expand_as(seen))


def _curvature_roots(
    logits: Tensor, shares: Tensor, generator: torch.Generator
) -> Iterator[Tensor]:
    """Random vectors whose covariance is the loss's Hessian in the logits."""
    binary = logits.shape[3] == 1
    chances = _chances(logits)
    scale = ((chances * (1 - chances) if binary else chances) * shares[..., None, None]).sqrt_()
    for _ in range(N_DIRECTIONS):
        signs = torch.randint(2, logits.shape[1:], generator=generator, device=logits.device)
        root = scale * (2 * signs - 1)
        yield root if binary else root - chances * root.sum(3, keepdim=True)


class Blocks(Metric):
    """A metric for each of some disjoint masks, which together cover the parameters."""

    def __init__(self, like: Tensor, blocks: list[tuple[Tensor, Metric]]) -> None:
        self.blocks = blocks
        super().__init__(torch.empty_like(like))
        for mask, metric in blocks:
            self.diagonal[:, mask] = metric.diagonal

    def _each(self, method: str, values: Tensor) -> Tensor:
        result = torch.empty_like(values)
        for mask, metric in self.blocks:
            result[:, mask] = getattr(metric, method)(values[:, mask])
        return result

    def centre(self, gradient: Tensor) -> Tensor:
        return self._each("centre", gradient)

    def uncentre(self, step: Tensor) -> Tensor:
        return self._each("uncentre", step)

    def inverse(self, gradient: Tensor) -> Tensor:
        return self._each("inverse", gradient)
