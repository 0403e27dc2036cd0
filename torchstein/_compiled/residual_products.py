"""Residual probes on sets of sites, and their squares, without a (terms, rows) array."""

import numpy as np
import torch
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.threads import in_threads

#: Rows in one tile, so that the indicators in use stay in the cache.
TILE = 512


def product_moments(centred: Tensor, residuals: Tensor, counts: Tensor, terms: Tensor) -> Tensor:
    """(2, terms): Σ φ and Σ φ² over rows, as in ``products.general_moments``."""
    moments = np.zeros((2, len(terms)))
    arrays = [tensor.contiguous().numpy() for tensor in (centred, residuals, counts, terms)]
    in_threads(_moments, len(terms), len(terms) * len(counts) / 4, *arrays, moments)
    return torch.from_numpy(moments)


@compiled(reorder=True)
def _moments(
    start: int,
    stop: int,
    centred: np.ndarray,
    residuals: np.ndarray,
    counts: np.ndarray,
    terms: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Level k holds the product of a term's first k members, and its φ. Sorted terms share them."""
    order = terms.shape[1]
    products, probes = np.ones((order, TILE), np.float32), np.zeros((order, TILE), np.float32)
    members = np.empty(order, np.int64)
    for first in range(0, len(counts), TILE):
        count = counts[first : first + TILE]
        members[:] = -1
        for term in range(start, stop):
            last = order - 1
            while terms[term, last] < 0:
                last -= 1
            for k in range(last):
                if members[k] != terms[term, k]:
                    members[k], members[k + 1] = terms[term, k], -1
                    value, residual = centred[members[k], first:], residuals[members[k], first:]
                    product, probe = products[k], probes[k]
                    next_product, next_probe = products[k + 1], probes[k + 1]
                    for row in range(len(count)):
                        next_product[row] = product[row] * value[row]
                    for row in range(len(count)):
                        next_probe[row] = probe[row] * value[row] + product[row] * residual[row]
            member, product, probe = terms[term, last], products[last], probes[last]
            value, residual = centred[member, first:], residuals[member, first:]
            total = squares = np.float32(0)
            for row in range(len(count)):
                phi = probe[row] * value[row] + product[row] * residual[row]
                total += count[row] * phi
                squares += count[row] * phi * phi
            moments[0, term] += total
            moments[1, term] += squares
