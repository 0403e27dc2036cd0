"""Losses per row as functions of a model's flattened parameters, for any model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import pad_sequence

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import pieces_of
from torchstein.data.covariates import Covariates
from torchstein.data.fingerprints import row_hashes
from torchstein.exact.enumeration import MAX_ENUMERATED, can_enumerate, states
from torchstein.fitting.flat import assign, flat_gradient, trainable
from torchstein.fitting.optimisation import Metric
from torchstein.model import Model


class Rows(NamedTuple):
    """One or more sets of complete rows, each to be fitted by itself.

    Attributes:
        codes: (sets, rows, sites).
        shares: (sets, rows), in float64; each set's add up to one.
        covariates: With (rows, k) values for all sets, or (sets, rows, k).
    """

    codes: Tensor
    shares: Tensor
    covariates: Covariates | None = None


def merged_rows(
    codes: Tensor,
    weights: Tensor | None = None,
    covariates: Covariates | None = None,
    *,
    merge: bool = True,
) -> Rows:
    """(sets, rows, sites) codes with each set's equal rows merged, where that saves work.

    >>> merged_rows(torch.tensor([[[0, 1], [0, 1], [0, 1], [1, 1]]])).shares.sort().values
    tensor([[0.2500, 0.7500]], dtype=torch.float64)
    """
    n_sets, n_rows, _ = codes.shape
    if weights is None:
        weights = torch.ones(n_rows, dtype=torch.float64, device=codes.device)
    shares = weights / weights.sum()
    if not merge or (covariates and covariates.n_used):
        return Rows(codes, shares.expand(n_sets, -1), covariates)
    tables: list[Tensor] = []
    totals = []
    for table in codes:
        distinct, kind = distinct_rows(table)
        if not tables and len(distinct) > 0.8 * n_rows:
            return Rows(codes, shares.expand(n_sets, -1))
        tables.append(distinct)
        totals.append(shares.new_zeros(len(distinct)).index_add_(0, kind, shares))
    return Rows(pad_sequence(tables, batch_first=True), pad_sequence(totals, batch_first=True))


def distinct_rows(codes: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of (rows, sites) codes, and which of them each row is."""
    distinct, kinds = row_hashes(codes).unique(return_inverse=True)
    example = torch.empty_like(distinct)
    example[kinds] = torch.arange(len(codes), device=codes.device)
    return codes[example], kinds


def site_losses(model: Model, codes: Tensor, sites: Tensor | None = None) -> Tensor:
    """(m, sites): −log μ_i(x_i | rest), at all sites or at those given."""
    if sites is None and model.n_states == 2:
        return nn.functional.softplus((1 - 2 * codes) * model.log_odds(codes))
    logits = model.all_logits(codes) if sites is None else model.logits(codes.long(), sites)
    seen = codes if sites is None else codes[:, sites]
    # With the states first, the sum over so few of them fills the processor's vectors.
    return -logits.movedim(2, 0).contiguous().log_softmax(0).gather(0, seen.long()[None])[0]


def row_losses(model: Model, codes: Tensor, sites: Tensor | None = None) -> Tensor:
    """(m,): the sum of ``site_losses``."""
    return site_losses(model, codes, sites).sum(1)


class Loss:
    """The negative log pseudolikelihood per row, by automatic differentiation.

    Called on (sets, size) parameters, it gives each set's loss, in float64, and its gradient. It
    uses the model as scratch space. Subclasses for particular families differentiate by hand.
    """

    #: Whether many sets at once cost less than one after another.
    batched = False
    #: Whether the whole row is its only term, which makes it the likelihood itself.
    is_likelihood = False

    def __init__(self, model: Model, rows: Rows) -> None:
        self.model, self.codes, self.rows = model, rows.codes, rows
        self.shares = rows.shares.to(model.dtype)
        self.shapes = {name: value.shape for name, value in trainable(model).items()}

    @torch.enable_grad()
    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = (
            point.new_zeros(len(point), dtype=torch.float64),
            torch.zeros_like(point),
        )
        for index, row in enumerate(point):
            assign(self.model, row)
            for term in self.terms(self.codes[index], self.rows.shares[index]):
                gradients[index] += flat_gradient(term, self.model)[0]
                values[index] += term.detach()
        return values, gradients

    def terms(self, codes: Tensor, shares: Tensor) -> Iterator[Tensor]:
        """Scalars that add up to one set's loss, each small enough to differentiate."""
        codes, shares = codes[shares > 0], shares[shares > 0]
        step = rows_per_piece(self.model.n_sites * self.model.n_states)
        for piece, share in zip(codes.split(step), shares.split(step), strict=True):
            yield (share * row_losses(self.model, piece)).sum()

    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        """An approximate Hessian of the loss plus Σ ridge·θ²."""
        return Metric(1 + 2 * ridge.expand_as(point))

    def settle(self, point: Tensor) -> Tensor:
        """The minimum, with safe values for parameters that the rows say nothing about."""
        return point

    def split(self, point: Tensor) -> dict[str, Tensor]:
        """Views of (sets, size) values, by the name and in the shape of each parameter."""
        pieces = point.split([shape.numel() for shape in self.shapes.values()], 1)
        return {
            name: piece.view(len(point), *shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def join(self, parts: dict[str, Tensor]) -> Tensor:
        """The inverse of ``split``."""
        return torch.cat([parts[name].flatten(1) for name in self.shapes], 1)


class ExactLoss(Loss):
    """The negative log likelihood per row, with the normalising constant by enumeration."""

    def __init__(self, model: Model, rows: Rows) -> None:
        super().__init__(model, rows)
        if not can_enumerate(model):
            raise ValueError(
                f"method='exact' adds up at most {MAX_ENUMERATED:,} possible rows, and these "
                f"{model.n_sites} sites have more; use method='pseudolikelihood'"
            )
        self.pieces = pieces_of(states(model).to(rows.codes.dtype), model)

    def terms(self, codes: Tensor, shares: Tensor) -> Iterator[Tensor]:
        def density(rows: Tensor) -> Tensor:
            # log Z and the mean log density nearly cancel.
            return self.model.log_density(rows).double()

        yield -(shares * density(codes))[shares > 0].sum()
        if len(self.pieces) == 1:
            yield density(self.pieces[0]).logsumexp(0)
            return
        with torch.no_grad():
            log_z = torch.cat([density(piece) for piece in self.pieces]).logsumexp(0)
        # These terms add up to one, and their gradients to that of log Z.
        yield from ((density(piece) - log_z).exp().sum() for piece in self.pieces)
        yield log_z - 1 + 0 * density(codes[:1]).sum()


def pseudolikelihood_loss(model: Model, rows: Rows) -> Loss:
    """The family's ``fast_loss(rows)``, unless its parameters are frozen or reparametrised.

    A family's ``general_loss(rows)`` allows both.
    """
    if general := getattr(model, "general_loss", None):
        return general(rows)
    whole = all(value.requires_grad for value in model.parameters()) and not is_parametrized(model)
    own, whole = getattr(model, "fast_loss", None), whole or model.sums_out_missing()
    return (own(rows) if own and whole else None) or Loss(model, rows)
