"""Rows, and sums over rows, for a model in which each row has fields of its own."""

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein._support.progress import progress
from torchstein._support.randomness import categorical
from torchstein.data.table import code_dtype
from torchstein.exact.enumeration import can_enumerate, states
from torchstein.model import Model
from torchstein.models.factor_graph.elimination import MOST_CELLS
from torchstein.models.factor_graph.summation import Summation, allowed_states
from torchstein.sampling.annealing import blank_row
from torchstein.sampling.entry import Sampler
from torchstein.sampling.imputation import complete
from torchstein.sampling.mixing import MixingError

#: The most rows × states that are listed for a draw, and for a sum.
DRAWN_CELLS, SUMMED_CELLS = 2**22, 2**31
#: Chains are tried at the rows whose drive lies at these quantiles.
TRIED = (0.0, 0.25, 0.5, 0.75, 1.0)
# Far below any log-density, and still a number in a matrix product.
_NEVER = -1e12


def exact_rows(base: Model, fields: Tensor, n_each: int, generator: Generator) -> Tensor | None:
    """``n_each`` stacks of a row for each of the (rows, d, q) fields, where no chain is needed."""
    if (logits := _unlinked(base, fields)) is not None:
        pieces = logits.expand(n_each, -1, -1, -1).split(rows_per_piece(logits.numel()))
        return torch.cat([categorical(piece, generator).flatten(0, 1) for piece in pieces])
    if not _is_listed(base, len(fields), DRAWN_CELLS):
        return None
    every, table = states(base), torch.cat(list(_tables(base, fields)), 1)
    if table.isnan().any():
        return None
    picks = torch.multinomial(table.softmax(1), n_each, replacement=True, generator=generator)
    return every.to(code_dtype(base.n_states))[picks.T.flatten()]


def rows_by_chains(model: Model, fields: Tensor, n_rows: int, generator: Generator) -> Tensor:
    """Each chain runs for as long as the slowest of some trial rows needs."""
    order = fields[..., -1].mean(1).argsort()
    tried = order[[round(share * (len(order) - 1)) for share in TRIED]].unique()
    samplers = [Sampler(model.at(row), generator).prepared() for row in tried.split(1)]
    pieces = torch.arange(n_rows, device=fields.device).split(rows_per_piece(model.n_sites))
    if all(sampler.ladder is None for sampler in samplers):
        slowest = max(samplers, key=lambda sampler: sampler.lag or 0)
        return torch.cat([slowest.run(model.at(rows), len(rows)) for rows in pieces])
    blank = blank_row(model).expand(n_rows, -1)
    codes, mixed = complete(model, blank.contiguous(), generator)
    if not mixed:
        raise MixingError(
            "the chains did not mix at these covariates, even with annealing; "
            "pass sweeps=n for rows that are not checked"
        )
    return codes


def log_sums(base: Model, fields: Tensor, holed: Tensor, effort: float) -> Tensor | None:
    """(rows,): log Σ exp(log_density + fields) over each row's completions, if they can be had.

    ``effort`` is the share of the limit on elimination that may be spent.
    """
    fields = fields.double().masked_fill(~allowed_states(holed, base.n_states), _NEVER)
    if (logits := _unlinked(base, fields)) is not None:
        best = base.all_logits(holed[:1].relu()).argmax(2)
        own = base.all_logits(best).gather(2, best[..., None]).double().sum()
        sums = logits.logsumexp(2).sum(1) + base.log_density(best).double() - own
    elif _is_listed(base, len(fields), SUMMED_CELLS):
        sums = _listed_sums(base, fields)
    elif (narrow := Summation.of(base, MOST_CELLS)) and narrow.affords(len(fields), effort):
        sums = narrow(fields)
    else:
        return None
    return sums.masked_fill(sums < _NEVER / 2, -torch.inf)


def _listed_sums(base: Model, fields: Tensor) -> Tensor:
    """The fields' factors split over two halves of the sites, so the sums are a matrix product."""
    every, half = states(base), base.n_sites // 2
    density = in_pieces(base.log_density, every, base.n_sites * base.n_states).double()
    grid = every.view(math.prod(base.cardinalities[:half]), -1, base.n_sites)
    odds, sums = (density - density.max()).exp().view(grid.shape[:2]), []
    left, right = (
        one_hot(codes, base.n_states).double() for codes in (grid[:, 0, :half], grid[0, :, half:])
    )
    for piece in fields.split(rows_per_piece(8 * max(odds.shape))):
        first = piece[:, :half].flatten(1) @ left.flatten(1).T
        second = piece[:, half:].flatten(1) @ right.flatten(1).T
        total = (first.softmax(1) @ odds * second.softmax(1)).sum(1)
        sums.append(total.log() + first.logsumexp(1) + second.logsumexp(1) + density.max())
        # Fields that pull hundreds of nats against the base need logarithms throughout.
        if (lost := total < 1e-250).any():
            parts = [table.logsumexp(1) for table in _tables(base, piece[lost])]
            sums[-1][lost] = torch.stack(parts).logsumexp(0)
    return torch.cat(sums)


def _unlinked(base: Model, fields: Tensor) -> Tensor | None:
    """The logits of all rows, if no sites interact."""
    if (graph := base.interactions()) is None or len(graph[0]):
        return None
    return base.all_logits(torch.zeros_like(fields[:1, :, 0], dtype=torch.long)) + fields


def _is_listed(base: Model, n_rows: int, most: int) -> bool:
    return (
        not base.costly and can_enumerate(base) and n_rows * math.prod(base.cardinalities) <= most
    )


def _tables(base: Model, fields: Tensor) -> Iterator[Tensor]:
    """(rows, some states): log-densities of all the base's states in turn."""
    width = base.n_sites * base.n_states
    pieces = states(base).split(rows_per_piece(max(len(fields), width)))
    for piece in progress(pieces, "summing") if len(pieces) > 1 else pieces:
        shown = one_hot(piece, base.n_states).flatten(1).to(fields.dtype)
        yield fields.flatten(1) @ shown.T + in_pieces(base.log_density, piece, width)
