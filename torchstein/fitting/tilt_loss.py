"""The pseudolikelihood of a tilt, with the base's own curvature and its batches of fits."""

from collections.abc import Iterator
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
    """Some rows of every set, with the base's logits there if no parameter changes them."""

    rows: Rows
    untilted: Tensor | None


class _Logits(nn.Module):
    """A tilt's logits as a module, whose parameters ``functional_call`` can replace."""

    def __init__(self, model: "Tilt") -> None:
        super().__init__()
        self.model = model

    def forward(self, codes: Tensor, untilted: Tensor | None, rows: Rows) -> Tensor:
        model = self.model
        return model.tilted(model.untilted(codes) if untilted is None else untilted, codes)


class TiltLoss(Loss):
    """The loss's slope in the logits is taken by hand, and carried back automatically."""

    model: "Tilt"

    def __init__(self, model: "Tilt", rows: Rows) -> None:
        super().__init__(model, rows)
        self.logits, self.n_base = _Logits(model), n_parameters(model.base)
        self.in_base = torch.cat(
            [torch.full((s.numel(),), name.startswith("base.")) for name, s in self.shapes.items()]
        ).to(model.device)
        self.inner = pseudolikelihood_loss(model.base, rows) if self.n_base else None
        # A likelihood's curvature is not that of the conditionals.
        self.inner = None if self.inner and self.inner.is_likelihood else self.inner
        self.batched = model.vectorised and (
            not self.n_base or bool(self.inner and self.inner.batched)
        )
        codes = rows.codes[:1] if rows.codes.stride(0) == 0 else rows.codes
        step = max(256, rows_per_piece(4 * len(rows.codes) * model.n_sites * model.n_states))
        self.pieces = []
        for first in range(0, codes.shape[1], step):
            own, untilted = codes[:, first : first + step], None
            if not self.n_base:
                with torch.no_grad():
                    untilted = model.untilted(own.flatten(0, 1)).unflatten(0, own.shape[:2])
            self.pieces.append(Piece(Rows(own, self.shares[:, first : first + step]), untilted))

    @torch.enable_grad()
    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        value = point.new_zeros(len(point), dtype=torch.float64)
        gradient = torch.zeros_like(point)
        for logits, rows in self._logits(point):
            losses, slopes = _losses(logits.detach(), rows.codes)
            # The rows that pad a set may be impossible.
            value += (losses * rows.shares).masked_fill_(rows.shares == 0, 0).sum(1)
            slopes = slopes.mul_(rows.shares[..., None, None]).nan_to_num_()
            gradient += torch.autograd.grad(logits, point, slopes)[0]
        return value, gradient

    @torch.enable_grad()
    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        point = point.detach().requires_grad_()
        generator = make_generator(0, "curvature", point.device)
        diagonal = 2 * ridge.expand_as(point) + FLOOR
        for logits, rows in self._logits(point):
            for root in _curvature_roots(logits.detach(), rows.shares, generator):
                slope = torch.autograd.grad(logits, point, root, retain_graph=True)[0]
                diagonal = diagonal + slope.square() / N_DIRECTIONS
        if self.inner is None or type(self.inner).metric is Loss.metric:
            return Metric(diagonal)
        with torch.no_grad():
            base = self.inner.metric(point[:, self.in_base], ridge[self.in_base])
        return Blocks(
            diagonal, [(self.in_base, base), (~self.in_base, Metric(diagonal[:, ~self.in_base]))]
        )

    def settle(self, point: Tensor) -> Tensor:
        if self.inner:
            point = point.clone()
            point[:, self.in_base] = self.inner.settle(point[:, self.in_base])
        return point

    def _logits(self, point: Tensor) -> Iterator[tuple[Tensor, Rows]]:
        """For each piece, its (sets, rows, sites, planes) logits, with a graph of their own."""
        for rows, untilted in self.pieces:
            parts = {f"model.{name}": part for name, part in self.split(point).items()}

            def one_set(
                parts: dict[str, Tensor], *arrays: Tensor | None, rows: Rows = rows
            ) -> Tensor:
                return functional_call(self.logits, parts, (*arrays, rows))

            arrays = [rows.codes, untilted]
            if self.batched and len(point) > 1:
                axes = [0 if array is not None and len(array) > 1 else None for array in arrays]
                own = [
                    a if axis == 0 else _of_set(a, 0) for a, axis in zip(arrays, axes, strict=True)
                ]
                yield vmap(one_set, (0, *axes))(parts, *own), rows
                continue
            sets = [
                one_set(
                    {name: part[k] for name, part in parts.items()},
                    *(_of_set(a, k) for a in arrays),
                )
                for k in range(len(point))
            ]
            yield torch.stack(sets), rows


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
    chances = (logits.sigmoid() if binary else logits.softmax(3)).nan_to_num_()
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
