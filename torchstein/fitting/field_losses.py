"""Pseudolikelihoods in which each site feels the others through one number, its local field.

A gradient costs two matrix products. The Hessian in the couplings V is close to V ↦ CVS + SVC,
with C the covariance of the sites and S their conditional variances, which one
eigendecomposition inverts. That leaves L-BFGS only a few steps to take.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchstein._support.limits import rows_per_piece
from torchstein.fitting.losses import Loss, Rows
from torchstein.fitting.optimisation import Metric
from torchstein.model import Model

# Curvature is never taken to be below this, so that a constant column has a finite step.
FLOOR = 1e-7

Parts = dict[str, Tensor]


class Piece(NamedTuple):
    """Some rows of every set: (sets, rows, sites) codes and scores, and (sets, rows, 1) shares."""

    codes: Tensor
    scores: Tensor
    shares: Tensor


class FieldLoss(Loss):
    """Local fields are scores @ J, where the parameter ``weights`` holds J at ``edges``.

    A subclass turns fields into conditionals, with the help of the parameter ``fields``.
    """

    batched = True

    def __init__(self, model: Model, rows: Rows, edges: Tensor) -> None:
        super().__init__(model, rows)
        d, (first, second) = model.n_sites, edges.T
        self.upper = first * d + second
        # The temporaries of a piece stay in the cache.
        step = max(256, rows_per_piece(16 * len(rows.codes) * d))
        self.pieces = [
            Piece(codes, self.scores(codes), shares[..., None])
            for codes, shares in zip(
                self.codes.split(step, 1), self.shares.split(step, 1), strict=True
            )
        ]

    def scores(self, codes: Tensor) -> Tensor:
        """The number by which each state pulls on other sites."""
        raise NotImplementedError

    def slopes(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Tensor, Parts]:
        """The (sets,) loss of a piece, and its gradients in the field and in the other parts."""
        raise NotImplementedError

    def bends(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Parts]:
        """The loss's second derivatives in the field, and in each of the other parameters."""
        raise NotImplementedError

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        value = point.new_zeros(len(point), dtype=torch.float64)
        totals: dict[str, Tensor] = defaultdict(lambda: point.new_zeros(()))
        for field, piece, parts in self._fields(point):
            loss, residual, gradients = self.slopes(field, piece, parts)
            value += loss
            for name, gradient in (gradients | {"weights": piece.scores.mT @ residual}).items():
                totals[name] = totals[name] + gradient
        totals["weights"] = self.at_edges(totals["weights"])
        return value, self.join(totals)

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        sums: dict[str, Tensor] = defaultdict(lambda: point.new_zeros(()))
        # Moments about the plain means lose less to rounding when a state is rare.
        origin = self.pieces[0].scores.mean(1, keepdim=True)
        for field, piece, parts in self._fields(point):
            bend, own = self.bends(field, piece, parts)
            scores, weight = piece.scores - origin, bend.sum(2, keepdim=True)
            own |= {
                "variance": bend.sum(1, keepdim=True),
                "product": scores.mT @ (weight * scores),
                "first": scores.mT @ bend,
                "second": scores.square().mT @ bend,
            }
            for name, total in own.items():
                sums[name] = sums[name] + total
        variance = sums["variance"] + FLOOR
        mass = variance.sum(2, keepdim=True)
        mean = sums["first"].sum(2, keepdim=True) / mass
        covariance = sums["product"] / mass - mean * mean.mT
        spread = sums["second"] - 2 * mean * sums["first"] + mean.square() * variance
        sums["weights"] = self.at_edges(spread).clamp(min=0)
        diagonal = self.join(sums) + 2 * ridge + FLOOR
        return FieldMetric(self, diagonal, origin + mean.mT, covariance, variance, ridge.max())

    def shift(self, change: Tensor) -> Tensor:
        """The change in ``fields`` that does the same as this (sets, d) change in local fields."""
        return change

    def unshift(self, gradient: Tensor) -> Tensor:
        """The transpose of ``shift``."""
        return gradient

    def matrix(self, weights: Tensor) -> Tensor:
        """(sets, d, d) symmetric matrices from their (sets, edges) entries."""
        d = self.model.n_sites
        upper = weights.new_zeros(len(weights), d * d).index_copy_(1, self.upper, weights)
        return upper.view(-1, d, d) + upper.view(-1, d, d).mT

    def at_edges(self, matrix: Tensor) -> Tensor:
        """The transpose of ``matrix``: each edge's two entries, added."""
        return (matrix + matrix.mT).flatten(1).index_select(1, self.upper)

    def _fields(self, point: Tensor) -> Iterator[tuple[Tensor, Piece, Parts]]:
        parts = self.split(point)
        couplings = self.matrix(parts["weights"])
        return ((piece.scores @ couplings, piece, parts) for piece in self.pieces)


class FieldMetric(Metric):
    """Centred scores, and the inverse of V ↦ CVS + SVC rescaled to the Hessian's true diagonal."""

    def __init__(
        self,
        loss: FieldLoss,
        diagonal: Tensor,
        mean: Tensor,
        covariance: Tensor,
        variance: Tensor,
        ridge: Tensor,
    ) -> None:
        super().__init__(diagonal)
        self.loss, self.mean = loss, mean
        self.covariance, self.variance, self.ridge = covariance, variance, ridge
        # The inverse on all pairs says little about that on a few, and a strong ridge hides it.
        coupled = torch.linalg.matrix_norm(covariance).max() * variance.max()
        few_pairs = 3 * len(loss.upper) <= loss.model.n_sites**2
        self.is_diagonal = few_pairs or bool(coupled < 10 * ridge)
        self.factors: tuple[Tensor, Tensor, Tensor] | None = None

    def centre(self, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        parts = self.loss.split(gradient)
        parts["weights"] -= self.loss.at_edges(
            self.loss.unshift(parts["fields"])[..., None] * self.mean
        )
        return gradient

    def uncentre(self, step: Tensor) -> Tensor:
        step = step.clone()
        parts = self.loss.split(step)
        parts["fields"] -= self.loss.shift((self.mean @ self.loss.matrix(parts["weights"]))[:, 0])
        return step

    def solve(self, gradient: Tensor) -> Tensor:
        loss, step = self.loss, gradient / self.diagonal
        if not self.is_diagonal:
            vectors, gains, scale = self.factors = self.factors or self._factorise()
            turned = vectors.mT @ loss.matrix(scale * loss.split(gradient)["weights"]) @ vectors
            solved = loss.at_edges(vectors @ (turned * gains) @ vectors.mT)
            loss.split(step)["weights"].copy_(scale * solved)
        return step

    def _factorise(self) -> tuple[Tensor, Tensor, Tensor]:
        root = self.variance.sqrt()
        matrix = self.covariance / (root * root.mT)
        own = matrix.diagonal(dim1=1, dim2=2)
        own += (self.ridge + FLOOR) / (self.variance[:, 0] * self.variance.mean(2)) + FLOOR
        values, vectors = torch.linalg.eigh(matrix)
        values = values.maximum(1e-3 * own.amin(1, keepdim=True))
        model_diagonal = self.loss.at_edges(own[..., None].expand_as(matrix))
        scale = (model_diagonal / self.loss.split(self.diagonal)["weights"]).sqrt()
        return vectors, 0.5 / (values[:, :, None] + values[:, None, :]), scale


class SpinLoss(FieldLoss):
    """Spins of ±1, whose log-odds are twice the local field plus ``fields``."""

    def scores(self, codes: Tensor) -> Tensor:
        return codes.to(self.model.dtype).mul(2).sub_(1)

    def slopes(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Tensor, Parts]:
        against = field.add_(parts["fields"][:, None]).mul_(piece.scores).mul_(-2)
        loss = (softplus(against).sum(2) * piece.shares[..., 0]).sum(1)
        residual = against.sigmoid_().mul_(piece.scores).mul_(-2 * piece.shares)
        return loss, residual, {"fields": residual.sum(1)}

    def bends(self, field: Tensor, piece: Piece, parts: Parts) -> tuple[Tensor, Parts]:
        rarer = field.add_(parts["fields"][:, None]).abs_().mul_(-2).sigmoid_()
        bend = rarer.addcmul_(rarer, rarer, value=-1).mul_(4 * piece.shares)
        return bend, {"fields": bend.sum(1)}
