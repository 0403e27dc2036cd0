"""Dobrushin's matrix: C_ij bounds how far site j moves μ_i in total variation."""

from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from torchstein._support.pieces import in_pieces
from torchstein.bounds.factors import Factors, label_rows
from torchstein.bounds.norms import sparse_matrix
from torchstein.exact.enumeration import along, states
from torchstein.model import Model


def least_log_odds(factors: Factors) -> Tensor:
    """(d, q): a floor under log μ_i(s | x) / (1 − μ_i(s | x)), whatever the other sites are."""
    advantages = factors.advantages(undefined=torch.inf)
    sometimes_impossible = advantages.diagonal(dim1=1, dim2=2) > 0
    advantages.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    return (-advantages.logsumexp(2)).masked_fill(sometimes_impossible, -torch.inf)


def largest_shift(tilt: Tensor, floor: Tensor) -> Tensor:
    """The most total variation between two laws whose logits differ over a range of ``tilt``.

    Every event's log-odds then moves by at most ``tilt``, which gives tanh(tilt / 4) at even
    odds. It is less where both laws give one state log-odds of at least ``floor``.
    """
    low, high = floor.fmax(-tilt / 2), (floor + tilt).fmax(tilt / 2)
    return high.sigmoid() * (-low).sigmoid() * -(-tilt).expm1()


def influence_of_factors(factors: Factors) -> Any:
    """C as a sparse array, from the tables. It is at most tanh |L_ij| for an Ising model."""
    pairs, tilts = [], []
    for scopes, tables in factors.batches:
        for first, second in permutations(range(scopes.shape[1]), 2):
            pairs.append(scopes[:, [first, second]])
            tilts.append(_tilts(tables.movedim((first + 1, second + 1), (1, 2))))
    if not pairs:
        return sparse_matrix(factors.sizes.new_zeros(0, 2), torch.zeros(0), len(factors.sizes))
    edges, tilt = torch.cat(pairs), torch.cat(tilts)
    labels, examples = label_rows(edges)
    edges, tilt = edges[examples], tilt.new_zeros(len(examples)).index_add_(0, labels, tilt)
    floor = least_log_odds(factors).amax(1)
    return sparse_matrix(edges, largest_shift(tilt, floor[edges[:, 0]]), len(factors.sizes))


def _tilts(tables: Tensor) -> Tensor:
    """(n,): the widest range, over a table's first site, of the change that its second makes."""
    widest = tables.new_zeros(len(tables))
    for state in range(1, tables.shape[2]):
        low, high = (tables[:, :, :state] - tables[:, :, state, None]).aminmax(dim=1)
        widest = widest.maximum((high - low).flatten(1).amax(1))
    return widest.masked_fill(tables.isinf().flatten(1).any(1), torch.inf)


@torch.no_grad()
def influence_by_enumeration(model: Model) -> Any:
    """The least C, from every conditional of a small model."""
    from scipy import sparse

    codes = states(model)
    influence = codes.new_zeros(model.n_sites, model.n_sites, dtype=torch.float64)
    for site in range(model.n_sites):
        at_site = partial(model.logits, sites=codes.new_tensor([site]))
        logits = in_pieces(at_site, codes, model.n_sites * model.n_states)
        laws = logits[:, 0].double().softmax(1)
        # Any law will do where hard zeros leave none, since b_i counts those rows in full.
        undefined = laws[:, 0].isnan()
        laws[undefined], laws[undefined, 0] = 0, 1
        for other, size in enumerate(model.cardinalities):
            view = along(other, laws, model)
            for state in range(1, size):
                distance = (view[:, :state] - view[:, state, None]).abs().sum(-1).max() / 2
                influence[site, other] = influence[site, other].maximum(distance)
    return sparse.csr_array(influence.cpu().numpy())
