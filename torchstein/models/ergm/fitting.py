"""Monte Carlo likelihood for networks, and the check for degeneracy.

With unknown ties it is the likelihood of the known dyads (Handcock and Gile, 2010). Its gradient
is E[g | known] − E[g], and its curvature is Cov[g] − Cov[g | known].
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchstein._support.progress import progress
from torchstein.data.table import MISSING
from torchstein.models.ergm.boundary import outward
from torchstein.models.ergm.chains import Chain, Phase, scattered
from torchstein.models.ergm.regression import Estimate, Regression, tabulate
from torchstein.models.ergm.statistics import statistics
from torchstein.models.ergm.terms import Terms

_BURN_IN, _SPACING = 20.0, 2.0
#: A fit is close when the graphs lie this many standard deviations from the model's mean.
_CLOSE = 0.6
#: Pseudolikelihood draws unknown ties this many times to forget its start, and as many to average.
_ROUNDS = 8
#: Unknown ties raise the number of simulated graphs by at most this factor.
_MOST_EFFORT = 16


class DegeneracyWarning(RuntimeWarning):
    """A fitted network model cannot produce graphs like those that it was fitted to."""


class _Moments(NamedTuple):
    """The gradient and curvature of the penalised log-likelihood, from simulated graphs."""

    gradient: np.ndarray
    information: np.ndarray
    step: np.ndarray
    distance: float
    close: bool
    reached: np.ndarray


class Fit:
    """The fits of some terms to some graphs.

    Args:
        terms: The statistics.
        codes: (graphs, dyads), with ``MISSING`` for unknown ties.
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
        self.terms, self.rng = terms, rng
        counted = (shares > 0) & (codes != MISSING).any(1)
        self.shares, self.known = shares[counted], codes[counted] != MISSING
        self.holed = ~self.known.all(1)
        #: The graphs, with the latest draw of their unknown ties.
        self.codes = scattered(codes[counted], rng)
        whole = ~self.holed
        self.observed = self.shares[whole] @ statistics(terms, self.codes[whole])
        self.regression = table = tabulate(terms, self.codes, self.known, self.shares)
        #: The size of each term's change statistic, which makes tolerances free of units.
        self.units = np.sqrt(table.counts @ table.changes**2 / table.counts.sum())
        self.units[self.units == 0] = 1
        self.penalised = bool(ridge.any())
        # The slightest ridge keeps a coefficient finite where the graphs push it to infinity.
        self.ridge = ridge + 1e-7 * self.units**2
        self.phase = Phase(self.codes)

    def pseudolikelihood(self) -> Estimate:
        """The regression of the known dyads, whose unknown neighbours are drawn from the fit."""
        estimate = self.regression.solve(self.ridge)
        if self.terms.dyadic.all() or not self.holed.any():
            return estimate
        tables = []
        for _ in progress(range(2 * _ROUNDS), "Drawing unknown ties"):
            chain = Chain(self.terms, estimate.coefficients)
            graphs = chain.redraw(self.codes, self.known, _SPACING, self.rng)
            graphs = np.where(self.phase.excludes(graphs)[:, None], self.codes, graphs)
            tables.append(tabulate(self.terms, graphs, self.known, self.shares))
            self.codes, estimate = graphs, tables[-1].solve(self.ridge)
        changes, ties, counts = map(np.concatenate, zip(*tables[_ROUNDS:], strict=True))
        self.regression = Regression(changes, ties, counts / _ROUNDS)
        self.phase = Phase(self.codes)
        return self.regression.solve(self.ridge)

    def likelihood(self, n_draws: int, max_iter: int, guess: np.ndarray) -> Estimate:
        """Newton's method on simulated moments, within a region of trust.

        A full step can cross into coefficients whose graphs are complete. The likelihood is
        concave, so such a step shows itself by a gradient that points steeply back.
        """
        rough = self.pseudolikelihood()
        if self.terms.dyadic.all():
            return rough
        # The curvature is a difference, which is smaller and so noisier the less is known.
        n_draws = round(n_draws * min(self.known.mean() ** -2, _MOST_EFFORT))
        few, theta, here = max(n_draws // 4, 64), rough.coefficients, None
        for start in self._first_guesses(guess, rough):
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
                return Estimate(theta + step + there.step, there.information, True, there.reached)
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
        if (loose := self._undetermined(estimate)).any():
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

    def _undetermined(self, estimate: Estimate) -> np.ndarray:
        """The terms that have no finite estimate, or no single one."""
        # Simulated information is never quite nil, but the known dyads alone show when it is.
        dyadic = self.regression.solve(self.ridge, self.terms.dyadic)
        loose = self._is_flat(estimate) | (self._is_flat(dyadic) & self.terms.dyadic)
        if loose.any() or self.penalised or not estimate.converged:
            return loose
        moves = self.regression.toggles
        if estimate.reached is not None:
            moves = np.concatenate([moves, estimate.reached])
        direction = outward(moves / self.units)
        return loose if direction is None else abs(direction) > 1e-6

    def _is_flat(self, estimate: Estimate) -> np.ndarray:
        return np.sqrt(np.linalg.inv(estimate.information).diagonal()) * self.units > 100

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

    def _first_guesses(self, given: np.ndarray, rough: Estimate) -> Iterator[np.ndarray]:
        """Coefficients to start from. The last has independent dyads, and is never degenerate."""
        if given.any():
            yield given
        # The likelihood may have a maximum where the pseudolikelihood has run off to infinity.
        if not self._is_flat(rough).any():
            yield rough.coefficients
        yield self.regression.solve(self.ridge, self.terms.dyadic).coefficients

    def _moments(self, theta: np.ndarray, n_draws: int) -> _Moments | None:
        """None where the chains run off to graphs of quite another density."""
        chain, n = Chain(self.terms, theta), self.shares.sum()
        starts = chain.run(self.phase.starts, np.full(1, _BURN_IN), self.rng)[:, 0]
        if (draws := self._draws(chain, starts, n_draws)) is None:
            return None
        sample = draws.reshape(-1, len(theta))
        observed, parts = self.observed, n * _quarters(sample)
        information = n * np.atleast_2d(np.cov(sample.T)) + 2 * np.diag(self.ridge)
        if self.holed.any():
            held, shares = self.known[self.holed], self.shares[self.holed]
            starts = chain.redraw(self.codes[self.holed], held, _BURN_IN, self.rng)
            n_steps = max(len(sample) // len(self.codes), 64)
            if (given := self._draws(chain, starts, n_steps, held)) is None:
                return None
            observed = observed + shares @ given.mean(1)
            parts -= _quarters(np.tensordot(shares, given, 1))
            centred = given - given.mean(1, keepdims=True)
            hidden = np.einsum("g,gsi,gsj->ij", shares, centred, centred) / (n_steps - 1)
            information = _less(information, hidden, 1 / np.sqrt(len(sample)))
        gradient = observed - n * sample.mean(0) - 2 * self.ridge * theta
        step = np.linalg.solve(information, gradient)
        distance = float(np.sqrt(abs(gradient @ step) / n))
        # Slow chains measure the distance with an error, which the spread of their parts shows.
        noise = np.sum(parts.T * np.linalg.solve(information, parts.T)) / (12 * n)
        close = distance**2 < _CLOSE**2 + min(3 * noise, 1.0)
        return _Moments(gradient, information, step, distance, close, sample - observed / n)

    def _draws(
        self, chain: Chain, starts: np.ndarray, n_steps: int, held: np.ndarray | None = None
    ) -> np.ndarray | None:
        """(chains, steps, terms) statistics, or None if the chains leave the data's phase."""
        draws = []
        for piece in chain.trace(starts, n_steps, _SPACING, self.rng, held):
            graphs = piece.reshape(-1, piece.shape[2])
            if self.phase.excludes(graphs).mean() > 0.9:
                return None
            draws.append(statistics(self.terms, graphs).reshape(*piece.shape[:2], -1))
        return np.concatenate(draws, 1)

    def _mass(self, theta: np.ndarray, graph: np.ndarray) -> float:
        """The rough log-mass of the graphs like this one: their log-weight, and their number."""
        sizes = np.bincount(graph[0])
        entropy = -sizes @ np.log(np.maximum(sizes, 1) / graph.size)
        return statistics(self.terms, graph)[0] @ theta + entropy


def _quarters(sample: np.ndarray) -> np.ndarray:
    """How the mean of each quarter of the rows differs from that of all."""
    return np.stack([part.mean(0) for part in np.array_split(sample, 4)]) - sample.mean(0)


def _less(whole: np.ndarray, hidden: np.ndarray, floor: float) -> np.ndarray:
    """``whole − hidden``, but at least the share ``floor`` of ``whole`` in every direction."""
    from scipy.linalg import eigh

    lost, directions = eigh(hidden, whole)
    basis = whole @ directions
    return (basis * np.maximum(1 - lost, floor)) @ basis.T
