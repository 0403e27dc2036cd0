"""Tests that need rows of the model. Each gets plenty, and does not pay for drawing them."""

import math
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import embedding_bag, one_hot

from experiments.power.problems import Instance
from torchstein.goodness.combination import pvalue, share_at_least

POOL, BLOCK, N_DRAWS = 100_000, 20, 199
#: The two-sample tests get this many of the model's rows for each row of the data.
MULTIPLE = 4
BANDWIDTHS = torch.tensor([1.0, 4.0, 16.0, 32.0], dtype=torch.float64)


class Reference:
    """Rows of a problem's model, and what the peers work out from them once."""

    def __init__(self, problem: Instance) -> None:
        self.model, self.generator = problem.model, Generator().manual_seed(1)
        self.rows = problem.rows_of(self.model, POOL, self.generator)
        self.nulls: dict[int, Tensor] = {}

    def some(self, n_rows: int, generator: Generator) -> Tensor:
        return self.rows[torch.randperm(POOL, generator=generator)[:n_rows]]

    def features(self, codes: Tensor) -> Tensor:
        """Spins, or one indicator for each state."""
        if self.model.n_states == 2:
            return 2.0 * codes - 1
        return one_hot(codes.long(), self.model.n_states).flatten(-2).float()

    @cached_property
    def _centres(self) -> Tensor:
        return self.features(self.rows[: POOL // 10]).mean(0)

    @torch.no_grad()
    def _moments(self, codes: Tensor) -> Tensor:
        """(blocks, moments): sums of the sites, the centred pairs' products and the energy."""
        centred = self.features(codes) - self._centres
        sites = torch.arange(centred.shape[2]) // (centred.shape[2] // self.model.n_sites)
        pairs = (sites[:, None] < sites).flatten().nonzero()[:, 0]
        energy = self.model.log_density(codes.flatten(0, 1)).view(len(codes), -1).float()
        products = (centred.mT @ centred).flatten(1).index_select(1, pairs)
        return torch.cat([centred.sum(1), products, energy.sum(1, keepdim=True)], 1)

    @cached_property
    def blocks(self) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised moments of blocks of the model's rows, their mean and their spread."""
        blocks = self.rows.view(-1, BLOCK, self.model.n_sites)
        sums = torch.cat([self._moments(some) for some in blocks.split(100)])
        spread = sums.sub_(mean := sums.mean(0)).norm(dim=0) / len(sums) ** 0.5 + 1e-6
        return sums.div_(spread), mean, spread

    def scores(self, codes: Tensor) -> Tensor:
        """The data's moments, standardised, allowing for the error of the model's own."""
        _, mean, spread = self.blocks
        n_blocks = len(codes) / BLOCK
        error = spread * (n_blocks * (1 + len(codes) / POOL)) ** 0.5
        return (self._moments(codes[None])[0] - n_blocks * mean) / error

    def norms(self, scores: Tensor) -> Tensor:
        """(sets, 5): the sites' and pairs' sums of squares and maxima, and the energy's square."""
        sites, pairs, energy = scores.square_().tensor_split([len(self._centres), -1], 1)
        return torch.stack([sites.sum(1), pairs.sum(1), sites.amax(1), pairs.amax(1), *energy.T], 1)

    def null(self, n_blocks: int) -> Tensor:
        """The ``norms`` of 999 simulated data sets of so many blocks."""
        if n_blocks not in self.nulls:
            picks = torch.randint(POOL // BLOCK, (999, n_blocks), generator=self.generator)
            sums = embedding_bag(picks, self.blocks[0], mode="sum")
            self.nulls[n_blocks] = self.norms(sums.div_(n_blocks**0.5))
        return self.nulls[n_blocks]

    def agreements(self, first: Tensor, second: Tensor) -> Tensor:
        """The number of sites at which each two rows agree, from their features."""
        products, d = first @ second.T, self.model.n_sites
        return (products.add_(d).div_(2) if self.model.n_states == 2 else products).short()

    @cached_property
    def kernels(self) -> Tensor:
        """(kernels, sites + 1): each kernel's value at each number of agreements."""
        return (BANDWIDTHS[:, None] * torch.linspace(-1, 0, self.model.n_sites + 1)).exp()

    @cached_property
    def mmd_null(self) -> Tensor:
        """(draws, kernels): n MMD² under the model, whose limiting law does not depend on n."""
        rows = self.features(self.rows[:1000])
        agreements, draws = self.agreements(rows, rows).long(), []
        flips = torch.randn(999, len(rows), generator=self.generator).sign()
        for values in self.kernels.float():
            kernel = values[agreements].fill_diagonal_(0)
            means = kernel.sum(1) / (len(rows) - 1)
            kernel = (kernel - means - means[:, None] + means.mean()).fill_diagonal_(0)
            draws.append(((flips @ kernel) * flips).sum(1) / len(rows))
        return torch.stack(draws, 1).double()


reference = lru_cache(maxsize=4)(Reference)


def moments(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """Site means, pair products and the mean energy, ranked among simulated data sets.

    One variant takes the sites and pairs together, and the other gives each its own norms.
    """
    known = reference(problem)
    # The null changes slowly with the rows, so sizes within a fifth share their simulated sets.
    n_blocks = max(1, round(2 ** (round(2 * math.log2(len(codes) / BLOCK)) / 2)))
    apart = list(torch.cat([known.norms(known.scores(codes)[None]), known.null(n_blocks)]).T)
    together = [apart[0] + apart[1], apart[2].maximum(apart[3]), apart[4]]
    return [
        pvalue(sum(1 / share_at_least(norm.numpy(), norm.numpy()) for norm in norms))
        for norms in (together, apart)
    ]


def mmd(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """The soft maximum of several standardised MMDs, after Biggs, Schrab and Gretton (2023)."""
    known, n = reference(problem), len(codes)
    data, own = known.features(codes), known.features(known.some(MULTIPLE * n, generator))
    size = problem.model.n_sites + 1

    def counts(first: Tensor, second: Tensor) -> Tensor:
        tiles = (known.agreements(some, second).flatten() for some in first.split(128))
        return sum(tile.bincount(minlength=size) for tile in tiles)

    def within(rows: Tensor) -> Tensor:
        total = torch.zeros(size, dtype=torch.long)
        total[-1] = -len(rows)
        for start in range(0, len(rows), 128):
            some = rows[start : start + 128]
            total += counts(some, some) + 2 * counts(some, rows[start + 128 :])
        return total.double() / total.sum()

    shares = within(data) + within(own) - 2 * counts(data, own).double() / (n * len(own))
    statistic = known.kernels @ shares / (1 / n + 1 / len(own))
    scores = torch.cat([statistic[None], known.mmd_null]) / known.mmd_null.std(0)
    return [pvalue((2**0.5 * scores).logsumexp(1).numpy())]


def classifier(problem: Instance, codes: Tensor, generator: Generator) -> list[float]:
    """Boosted trees that also see the energy and the count, with held-out scores permuted.

    The folds' scores are not independent, so it rejects a true model somewhat too often.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import cross_val_predict

    known, n = reference(problem), len(codes)
    both = torch.cat([codes, known.some(MULTIPLE * n, generator)])
    with torch.no_grad():
        extras = torch.stack([problem.model.log_density(both).float(), both.sum(1).float()], 1)
    trees = HistGradientBoostingClassifier(max_iter=40, max_leaf_nodes=8, early_stopping=False)
    inputs, labels = torch.cat([known.features(both), extras], 1).numpy(), np.arange(len(both)) < n
    scores = torch.tensor(
        cross_val_predict(trees, inputs, labels, cv=3, method="decision_function")
    )
    shuffled = [torch.randperm(len(both), generator=generator)[:n] for _ in range(N_DRAWS)]
    return [pvalue(scores[torch.stack([torch.arange(n), *shuffled])].sum(1).numpy())]
