"""Pseudolikelihood and Monte Carlo likelihood for networks, and the check for degeneracy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchstein._compiled import networks as kernels
from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.models.ergm.chains import Chain, Phase
from torchstein.models.ergm.statistics import statistics
from torchstein.models.ergm.terms import Terms

_BURN_IN, _SPACING = 20.0, 2.0
#: A fit is close when the graphs lie this many standard deviations from the model's mean.
_CLOSE = 0.6


class DegeneracyWarning(RuntimeWarning):
    """A fitted network model cannot produce graphs like those that it was fitted to."""


class Estimate(NamedTuple):
    """Coefficients, the curvature of the summed loss there, and whether the search ended."""

    coefficients: np.ndarray
    information: np.ndarray
    converged: bool


class _Moments(NamedTuple):
    """The gradient and curvature of the penalised log-likelihood, from simulated graphs."""

    gradient: np.ndarray
    information: np.ndarray
    step: np.ndarray
    distance: float
    close: bool


class Fit:
    """The fits of some terms to some graphs.

    Args:
        terms: The statistics.
        codes: (graphs, dyads).
        shares: The graphs' weights, which add up to how many graphs they are worth.
        ridge: (terms,) the penalty on each squared coefficient, added to the summed loss.
        rng: The source of random numbers.
    """

    def __init__(
        self,
        terms: Terms,
        codes: np.ndarray,
        shares: np.ndarray,
        ridge: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.terms, self.codes, self.shares, self.rng = terms, codes, shares, rng
        self.observed = shares @ statistics(terms, codes)
        self.changes, self.ties, self.counts = self._regression()
        #: The size of each term's change statistic, which makes tolerances free of units.
        self.units = np.sqrt(self.counts @ self.changes**2 / self.counts.sum())
        self.units[self.units == 0] = 1
        # The slightest ridge keeps a coefficient finite where the graphs push it to infinity.
        self.ridge = ridge + 1e-7 * self.units**2
        self.phase = Phase(codes[shares > 0])

    def pseudolikelihood(self, free: np.ndarray | None = None) -> Estimate:
        """Logistic regression of the dyads on their change statistics, by Newton's method."""
        changes = self.changes if free is None else self.changes * free

        def loss(theta: np.ndarray) -> float:
            odds = changes @ theta
            return self.counts @ (np.logaddexp(0, odds) - self.ties * odds) + self.ridge @ theta**2

        theta = np.zeros(len(self.ridge))
        for _ in range(100):
            chances = (1 + np.tanh(changes @ theta / 2)) / 2
            gradient = (self.counts * (self.ties - chances)) @ changes - 2 * self.ridge * theta
            information = (changes.T * self.counts * chances * (1 - chances)) @ changes
            information += 2 * np.diag(self.ridge)
            step = np.linalg.solve(information, gradient)
            if gradient @ step < 1e-9:
                return Estimate(theta + step, information, True)
            before = loss(theta)
            while gradient @ step > 1e-3 and loss(theta + step) > before:
                step /= 2
            theta = theta + step
        return Estimate(theta, information, False)

    def likelihood(self, n_draws: int, max_iter: int, guess: np.ndarray) -> Estimate:
        """Newton's method on simulated moments, within a region of trust.

        A full step can cross into coefficients whose graphs are complete. The likelihood is
        concave, so such a step shows itself by a gradient that points steeply back.
        """
        rough = self.pseudolikelihood()
        if self.terms.dyadic.all():
            return rough
        few, theta, here = max(n_draws // 4, 64), rough.coefficients, None
        for start in self._first_guesses(guess, rough.coefficients):
            there = self._moments(start, few)
            if there and (here is None or there.distance < here.distance):
                theta, here = start, there
            if here and here.distance < 3:
                break
        if here is None:
            return rough._replace(converged=False)
        radius = 2.0
        for _ in progress(range(max_iter), "Fitting"):
            last = here.close and here.distance < radius
            step = here.step * radius / max(here.distance, radius)
            there = self._moments(theta + step, n_draws if last else few)
            if last and there and there.close:
                return Estimate(theta + step + there.step, there.information, True)
            if there and step @ there.gradient > -0.5 * step @ here.gradient:
                theta, here, radius = theta + step, there, 2 * radius
            elif (radius := min(radius, here.distance) / 3) < 0.01:
                break
            else:
                # The direction may have been mere noise, so it is measured again.
                here = self._moments(theta, few) or here
        return Estimate(theta, here.information, False)

    def degeneracy(self, estimate: Estimate) -> str | None:
        """Why the fit is degenerate, or None."""
        errors = np.sqrt(np.linalg.inv(estimate.information).diagonal()) * self.units
        if (loose := errors > 100).any():
            return (
                f"the graphs do not determine {', '.join(np.array(self.terms.names)[loose])}: "
                "a statistic is at the end of its range, or repeats the others"
            )
        if self.terms.dyadic.all():
            return None
        if (size := self._escape(estimate.coefficients)) is not None:
            return (
                f"it gives graphs with {size:,} of {self.codes.shape[1]:,} possible edges, "
                f"where the data has {self.phase.starts[0].sum():,}"
            )
        if not estimate.converged:
            return "no coefficients were found whose graphs have the data's statistics"
        return None

    def _escape(self, theta: np.ndarray) -> int | None:
        """The number of edges in a phase of the model that is unlike the data, if it has one."""
        chain, own = Chain(self.terms, theta), self.phase.starts[:1]
        strays: list[int] = []
        for piece in chain.trace(own, 200, 5, self.rng):
            strays += piece[0, self.phase.excludes(piece[0])].sum(1).tolist()
            if len(strays) > 50:
                return strays[-1]
        # A phase that the data's chain never reaches matters only if it has the greater mass.
        extremes = np.concatenate([np.zeros_like(own), np.ones_like(own)])
        settled = chain.run(extremes, np.full(1, _BURN_IN), self.rng)[:, 0]
        for graph in settled[self.phase.excludes(settled)]:
            # With its edges scattered at random, a graph gives a lower bound on the mass.
            if self._mass(theta, self.rng.permutation(graph)[None]) > self._mass(theta, own):
                return int(graph.sum())
        return None

    def _regression(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct pairs of change statistics and tie, and how often each occurs."""
        n_graphs, n_dyads = self.codes.shape
        sites, size = np.arange(n_dyads), rows_per_piece(n_dyads * len(self.terms.names))
        projection = np.random.default_rng(0).random(len(self.terms.names) + 1)
        tables, counts = [], []
        for start in range(0, n_graphs, size):
            codes, shares = self.codes[start : start + size], self.shares[start : start + size]
            columns = [kernels.changes(codes, self.terms.ends, sites, w) for w in self.terms.each]
            table = np.stack([*columns, codes], 2).reshape(codes.size, -1)
            _, first, kinds = np.unique(table @ projection, return_index=True, return_inverse=True)
            tables.append(table[first])
            counts.append(np.bincount(kinds, shares.repeat(n_dyads)))
        table = np.concatenate(tables)
        return table[:, :-1], table[:, -1], np.concatenate(counts)

    def _first_guesses(self, given: np.ndarray, rough: np.ndarray) -> Iterator[np.ndarray]:
        """Coefficients to start from. The last has independent dyads, and is never degenerate."""
        if given.any():
            yield given
        yield rough
        yield self.pseudolikelihood(self.terms.dyadic).coefficients

    def _moments(self, theta: np.ndarray, n_draws: int) -> _Moments | None:
        """None where the chains run off to graphs of quite another density."""
        chain, draws = Chain(self.terms, theta), []
        starts = chain.run(self.phase.starts, np.full(1, _BURN_IN), self.rng)[:, 0]
        for piece in chain.trace(starts, n_draws, _SPACING, self.rng):
            graphs = piece.reshape(-1, piece.shape[2])
            if self.phase.excludes(graphs).mean() > 0.9:
                return None
            draws.append(statistics(self.terms, graphs).reshape(*piece.shape[:2], -1))
        sample, n = np.concatenate(draws, 1).reshape(-1, len(theta)), self.shares.sum()
        gradient = self.observed - n * sample.mean(0) - 2 * self.ridge * theta
        information = n * np.atleast_2d(np.cov(sample.T)) + 2 * np.diag(self.ridge)
        step = np.linalg.solve(information, gradient)
        distance = float(np.sqrt(abs(gradient @ step) / n))
        # Slow chains measure the distance with an error, which the spread of their parts shows.
        parts = np.stack([part.mean(0) for part in np.array_split(sample, 4)]) - sample.mean(0)
        noise = n * np.sum(parts.T * np.linalg.solve(information, parts.T)) / 12
        close = distance**2 < _CLOSE**2 + min(3 * noise, 1.0)
        return _Moments(gradient, information, step, distance, close)

    def _mass(self, theta: np.ndarray, graph: np.ndarray) -> float:
        """The rough log-mass of the graphs like this one: their log-weight, and their number."""
        sizes = np.bincount(graph[0])
        entropy = -sizes @ np.log(np.maximum(sizes, 1) / graph.size)
        return statistics(self.terms, graph)[0] @ theta + entropy
