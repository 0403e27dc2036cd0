"""A graph's model statistics, and its distributions of degree, shared partners and distance."""

import numpy as np

from torchstein._compiled import networks as kernels
from torchstein.models.ergm.terms import Terms

_LONGEST = 8


def statistics(terms: Terms, codes: np.ndarray) -> np.ndarray:
    """(rows, terms): g(y)."""
    return _measure(terms, codes, 0)[0]


def summaries(terms: Terms, codes: np.ndarray) -> dict[str, np.ndarray]:
    """The probes of each row, in the order of ``summary_names``.

    Distributions are cumulative, so that a shift adds up across their bins.
    """
    own, nodes, closed, within = _measure(terms, codes, _LONGEST + 2)
    counts, cuts = np.arange(terms.n_nodes), _cuts(terms.n_nodes)
    stars, triangles = nodes @ (counts * (counts - 1) // 2), closed @ counts / 3
    largest = ((nodes > 0) * counts).max(1)
    variance = nodes @ counts**2 / terms.n_nodes - (nodes @ counts / terms.n_nodes) ** 2
    at_least = (counts[:, None] >= cuts).astype(np.float64)
    return {
        "term": own,
        "degree": np.column_stack([stars, largest, variance, nodes @ at_least]),
        "partners": np.column_stack([triangles, closed @ at_least]),
        # Counted in whole nodes, lest one stray isolate look like hundreds of lost pairs.
        "distance": np.rint(2 * within[:, 2:] / terms.n_nodes),
    }


def summary_names(terms: Terms) -> dict[str, list[str]]:
    """What findings call the probes."""
    cuts = _cuts(terms.n_nodes)
    return {
        "term": [f"the model's own statistic {name}" for name in terms.names],
        "degree": [
            "the number of 2-stars",
            "the largest degree",
            "the variance of the degrees",
            *(f"the number of nodes of degree {cut} or more" for cut in cuts),
        ],
        "partners": [
            "the number of triangles",
            *(f"the number of edges with {cut} or more shared partners" for cut in cuts),
        ],
        "distance": [
            *(f"the nodes within {k} steps of the average node" for k in range(2, _LONGEST + 1)),
            "the nodes that the average node can reach",
        ],
    }


def _measure(terms: Terms, codes: np.ndarray, n_distances: int) -> tuple[np.ndarray, ...]:
    weights = terms.stacked
    own, nodes, closed, within = kernels.census(
        codes, terms.ends, weights.dyad, terms.n_nodes, n_distances
    )
    own += nodes @ weights.degree.T + closed @ weights.partners.T
    own += np.outer(closed @ np.arange(terms.n_nodes) / 3, weights.triangle)
    return own, nodes, closed, within


def _cuts(n_nodes: int) -> np.ndarray:
    """Every small count, and then counts about a seventh apart."""
    cuts = np.unique((1.15 ** np.arange(60)).astype(int))
    return cuts[cuts < n_nodes]
