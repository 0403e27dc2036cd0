"""Pseudolikelihood for networks: logistic regression of the dyads on their change statistics."""

from typing import NamedTuple

import numpy as np

from torchstein._compiled import networks as kernels
from torchstein._support.limits import rows_per_piece
from torchstein.models.ergm.terms import Terms


class Estimate(NamedTuple):
    """Coefficients, and what the search found there.

    Attributes:
        coefficients: θ.
        information: The curvature of the summed loss.
        converged: Whether the search ended.
        reached: (graphs, terms) how the statistics of simulated graphs differ from the data's.
    """

    coefficients: np.ndarray
    information: np.ndarray
    converged: bool
    reached: np.ndarray | None = None


class Regression(NamedTuple):
    """The distinct pairs of change statistics and tie, and how often each occurs."""

    changes: np.ndarray
    ties: np.ndarray
    counts: np.ndarray

    @property
    def toggles(self) -> np.ndarray:
        """How the statistics move when one of the dyads is changed."""
        return self.changes * (1 - 2 * self.ties[:, None])

    def solve(self, ridge: np.ndarray, free: np.ndarray | None = None) -> Estimate:
        """Newton's method on the terms that are ``free``, which by default are all."""
        changes = self.changes if free is None else self.changes * free

        def loss(theta: np.ndarray) -> float:
            odds = changes @ theta
            return self.counts @ (np.logaddexp(0, odds) - self.ties * odds) + ridge @ theta**2

        theta = np.zeros(len(ridge))
        for _ in range(100):
            chances = (1 + np.tanh(changes @ theta / 2)) / 2
            gradient = (self.counts * (self.ties - chances)) @ changes - 2 * ridge * theta
            information = (changes.T * self.counts * chances * (1 - chances)) @ changes
            information += 2 * np.diag(ridge)
            step = np.linalg.solve(information, gradient)
            if gradient @ step < 1e-9:
                return Estimate(theta + step, information, True)
            before = loss(theta)
            while gradient @ step > 1e-3 and loss(theta + step) > before:
                step /= 2
            theta = theta + step
        return Estimate(theta, information, False)


def tabulate(terms: Terms, graphs: np.ndarray, known: np.ndarray, shares: np.ndarray) -> Regression:
    """The regression of the ``known`` dyads of complete graphs, which have these weights."""
    n_graphs, n_dyads = graphs.shape
    sites, size = np.arange(n_dyads), rows_per_piece(n_dyads * len(terms.names))
    projection = np.random.default_rng(0).random(len(terms.names) + 1)
    tables, counts = [], []
    for start in range(0, n_graphs, size):
        codes, seen, weights = (part[start : start + size] for part in (graphs, known, shares))
        columns = [kernels.changes(codes, terms.ends, sites, w) for w in terms.each]
        table = np.stack([*columns, codes], 2)[seen]
        _, first, kinds = np.unique(table @ projection, return_index=True, return_inverse=True)
        tables.append(table[first])
        counts.append(np.bincount(kinds, weights.repeat(seen.sum(1))))
    table = np.concatenate(tables)
    return Regression(table[:, :-1], table[:, -1], np.concatenate(counts))
