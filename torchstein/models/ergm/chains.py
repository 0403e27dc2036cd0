"""Markov chains on graphs, paced by the model alone so that they stay reversible."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from torchstein._compiled import networks as kernels
from torchstein._compiled.threads import in_threads
from torchstein._support.limits import rows_per_piece
from torchstein.data.table import MISSING
from torchstein.models.ergm.terms import Terms

# The work allowed for all the copies of one graph, in proposals.
_BUDGET = 2e8
#: The time in which a chain is taken to forget a start of about the right density.
SETTLING_TIME = 200.0


class Chain:
    """Tie-no-tie Metropolis for one set of coefficients. A unit of time is about a sweep."""

    def __init__(self, terms: Terms, coefficients: np.ndarray) -> None:
        self.terms, self.weights = terms, terms.combined(coefficients)

    @cached_property
    def density(self) -> float:
        """The model's rough density, from a short run that sees no data."""
        graph, rng = np.zeros((1, len(self.terms.ends)), np.int8), np.random.default_rng(0)
        for _ in range(3):
            pace = (self._rate(graph.mean()), np.full(1, 3.0), np.zeros((1, 0), bool))
            graph = kernels.walk(graph, self.terms.ends, self.weights, *pace, rng)[0]
        return float(graph.mean())

    def spacing(self, n_copies: int) -> float:
        """The time between copies: longer when they are few, and shorter when they are costly."""
        n_dyads = len(self.terms.ends)
        work = n_dyads * (self.density + self._rate(self.density))
        if self.weights.partners.any():
            work *= 1 + self.terms.n_nodes * self.density**2 / 2
        return min(max(150 / n_copies, 4), 20, _BUDGET / (n_copies * work))

    def run(
        self,
        codes: np.ndarray,
        durations: np.ndarray,
        rng: np.random.Generator,
        held: np.ndarray | None = None,
    ) -> np.ndarray:
        """(rows, steps, dyads): each row after each duration in turn, with ``held`` dyads fixed."""
        rate = self._rate(self.density)
        work = 50 * rate * codes.size * durations.sum()
        # Blocks have their own random numbers, so that results do not depend on the threads.
        blocks = np.array_split(codes, min(len(codes), 16, int(1 + work // 1e7)))
        fixed = np.array_split(
            np.zeros((len(codes), 0), bool) if held is None else held, len(blocks)
        )
        rngs = rng.spawn(len(blocks)) if len(blocks) > 1 else [rng]

        def walk(start: int, stop: int) -> None:
            for k in range(start, stop):
                blocks[k] = kernels.walk(
                    blocks[k], self.terms.ends, self.weights, rate, durations, fixed[k], rngs[k]
                )

        in_threads(walk, len(blocks), work)
        return np.concatenate(blocks)

    def trace(
        self,
        codes: np.ndarray,
        n_steps: int,
        spacing: float,
        rng: np.random.Generator,
        held: np.ndarray | None = None,
    ) -> Iterator[np.ndarray]:
        """``run`` at even steps, in pieces of bounded size."""
        size = rows_per_piece(codes.size)
        for start in range(0, n_steps, size):
            piece = self.run(codes, np.full(min(size, n_steps - start), float(spacing)), rng, held)
            codes = piece[:, -1].copy()
            yield piece

    def redraw(
        self, graphs: np.ndarray, held: np.ndarray, duration: float, rng: np.random.Generator
    ) -> np.ndarray:
        """The graphs with new dyads wherever they are not ``held``, given those that are."""
        graphs = graphs.copy()
        # A sweep is exact where dyads are independent, and brings in ties that are seldom proposed.
        for graph, fixed in zip(graphs, held, strict=True):
            free = np.flatnonzero(~fixed)
            kernels.gibbs(graph[None], self.terms.ends, free, self.weights, np.ones(1), rng)
        if self.terms.dyadic.all():
            return graphs
        return self.run(graphs, np.full(1, duration), rng, held)[:, 0]

    def copies(
        self, codes: np.ndarray, n_copies: int, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Pieces of (version numbers, row numbers, graphs), by Besag and Clifford's serial method.

        Each row takes a random place in one stationary chain, which runs forwards and backwards
        from it. Copies then wander far from their row even where the model mixes slowly.
        """
        spacing = self.spacing(n_copies)
        numbers = np.tile(np.arange(1, n_copies + 1), (len(codes), 1))
        numbers = rng.permuted(numbers, axis=1)
        places = rng.integers(n_copies + 1, size=len(codes))
        for place in np.unique(places):
            rows, done = np.flatnonzero(places == place), 0
            for n_steps in (place, n_copies - place):
                for piece in self.trace(codes[rows], n_steps, spacing, rng):
                    n_new = piece.shape[1]
                    versions = numbers[rows, done : done + n_new].ravel()
                    yield versions, rows.repeat(n_new), piece.reshape(-1, piece.shape[2])
                    done += n_new

    def _rate(self, density: float) -> float:
        """Additions are proposed a little more often than they happen."""
        return min(max(2 * density, 4 / self.terms.n_nodes), 1.0)


def scattered(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The graphs with their unknown ties drawn at the density of each one's known dyads."""
    unknown = codes == MISSING
    if not unknown.any():
        return codes
    densities = (codes == 1).sum(1) / np.maximum((~unknown).sum(1), 1)
    graphs = codes.copy()
    graphs[unknown] = rng.random(unknown.sum()) < densities.repeat(unknown.sum(1))
    return graphs


class Phase:
    """The graphs whose density is anything like that of some observed graphs."""

    def __init__(self, observed: np.ndarray) -> None:
        sizes = observed.sum(1)
        self.fewest, self.most = sizes.min(), sizes.max()
        #: The graphs that chains start from.
        self.starts = observed[:16].copy()

    def excludes(self, graphs: np.ndarray) -> np.ndarray:
        """Which graphs have odds of a tie over four times from the data's, and beyond chance."""
        n_dyads, sizes = graphs.shape[1], graphs.sum(1)
        nearest = sizes.clip(self.fewest, self.most)
        own, usual = (np.log((k + 0.5) / (n_dyads - k + 0.5)) for k in (sizes, nearest))
        chance = np.sqrt(1 + nearest * (1 - nearest / n_dyads))
        return (abs(own - usual) > np.log(4)) & (abs(sizes - nearest) > 4 * chance)

    def draw(self, chain: Chain, n_graphs: int, rng: np.random.Generator) -> np.ndarray:
        """Graphs from the chain's model within this phase."""
        starts = self.starts[np.arange(n_graphs) % len(self.starts)]
        return self.settle(
            starts, lambda graphs, time: chain.run(graphs, np.full(1, time), rng)[:, 0]
        )

    def settle(
        self, graphs: np.ndarray, move: Callable[[np.ndarray, float], np.ndarray]
    ) -> np.ndarray:
        """The graphs after a long time. Moves that leave this phase are refused."""
        for _ in range(20):
            moved = move(graphs, SETTLING_TIME / 20)
            graphs = np.where(self.excludes(moved)[:, None], graphs, moved)
        return graphs
