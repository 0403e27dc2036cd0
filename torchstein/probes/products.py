"""Probes on sites, pairs and larger sets of sites: products of centred indicators."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein import _compiled
from torchstein._support.limits import rows_per_piece
from torchstein.model import Model
from torchstein.probes.base import LEAST_VARIANCE, Batch, Label, Probes, Weights
from torchstein.probes.indicators import Indicators
from torchstein.probes.residuals import Residuals

#: The variance floor, as a share of the square of the largest value that one row can add.
RARE_EVENT = 0.25
#: The sites' covariance is whitened with this ridge, as a multiple of their mean variance.
RIDGE = 1.5

_MEASURES = {1: "frequency", 2: "covariance"}


def kind_of(sites: tuple[int, ...]) -> str:
    """What a finding on these sites is called."""
    return {1: "site", 2: "pair", 3: "triple"}.get(len(sites), "interaction")


class Products(Probes):
    """T = Π (1[x_i = a] − c_ia) over the indicators of each term. One site alone is not centred.

    Attributes:
        terms: (probes, order) indicators, padded with -1.
    """

    needs_rows = True

    def __init__(
        self,
        name: str,
        weights: Weights,
        indicators: Indicators,
        terms: Tensor,
        made_of: str | None = None,
    ) -> None:
        self.made_of, self.high_order = made_of, terms.shape[1] > 3
        self.name, self.weights, self.indicators, self.terms = name, weights, indicators, terms
        centres = indicators.centres
        self.centres = centres if terms.shape[1] > 1 else torch.zeros_like(centres)
        # The extra entry is the one that padding picks.
        reach = torch.cat([centres.maximum(1 - centres), centres.new_ones(1)])
        self.floor = self.residual_floor = RARE_EVENT * reach[terms].prod(1).square()

    def measure(self, batch: Batch) -> Tensor:
        if self not in batch.memo:
            batch.memo[self] = (self.compiled if _compiled.serves(batch.codes) else self.general)(
                batch
            )
        return batch.memo[self]

    def compiled(self, batch: Batch) -> Tensor:
        """The sums by counting bits, on the CPU."""
        from torchstein._compiled import products

        if "bits" not in batch.memo:
            batch.memo["bits"] = products.pack(batch.codes, batch.layout, self.indicators.planes)
        sums = products.centred_sums(batch.memo["bits"], self.terms, self.centres)
        return sums.view(len(sums), batch.n_buckets, -1)

    def general(self, batch: Batch) -> Tensor:
        """The same sums by tensor operations, on any device."""
        layout, sums = batch.layout, []
        present = (layout >= 0)[..., None]
        for codes in batch.codes:
            centred = (self.indicators.of(codes[layout]) - self.centres) * present
            if self.terms.shape[1] == 2 and 50 * len(self.terms) > len(self.centres) ** 2:
                sums.append((centred.mT @ centred)[:, self.terms[:, 0], self.terms[:, 1]].T)
                continue
            factors = torch.cat([centred, present], 2).permute(2, 0, 1).contiguous()
            tiles = self.terms.split(8 * rows_per_piece(layout.numel() * self.terms.shape[1]))
            sums.append(torch.cat([factors[tile].prod(1).sum(2) for tile in tiles]))
        return torch.stack(sums, 2)

    def residual(self, at: Residuals) -> Tensor:
        moments = general_moments
        if _compiled.serves(at.codes):
            from torchstein._compiled.residual_products import product_moments

            moments = product_moments
        sets = zip(*at.by_indicator, at.counts, strict=True)
        return torch.stack([moments(*one, self.terms) for one in sets]).float()

    def left_by_fit(self, model: Model) -> Probes | None:
        """Within a fitted table, a product would show only the pull of the ridge."""
        graph, free = model.allowed_edges(), super().left_by_fit(model)
        order, absorbed = self.terms.shape[1], model.absorbed_probes()
        sites = self.indicators.sites(self.terms.where(self.terms >= 0, self.terms[:, :1]))
        if free and graph and order == 2 and "edge" in absorbed:
            d, (low, high) = model.n_sites, sites.aminmax(dim=1)
            inside = torch.isin(low * d + high, graph[0][:, 0] * d + graph[0][:, 1])
        elif free and order > 2 and "factor" in absorbed:
            inside = _in_a_factor(sites, model.typical())
        else:
            return free
        terms = self.terms[~inside]
        return Products(self.name, self.weights, self.indicators, terms) if len(terms) else None

    def mapped_sites(self) -> Tensor | None:
        whole = self.made_of is None and self.terms.shape[1] <= 2
        return self.indicators.sites(self.terms) if whole else None

    def matrix_places(self) -> Tensor | None:
        return self.terms.unique(return_inverse=True)[1] if self.weights.shared else None

    def own_norm(self, sums: Tensor, slots: Tensor) -> Tensor:
        parts = (sums - sums.mean(2, keepdim=True)).flatten(1).T.float().contiguous()
        if self.terms.shape[1] == 1:
            return _whitened(parts, slots)
        variance = parts.square().sum(0) / sums.shape[2] + self.floor
        first, second = self.indicators.sites(self.terms).T
        tables = (first * self.indicators.model.n_sites + second).unique(return_inverse=True)[1]
        return _worst_table(parts / variance.sqrt(), tables, slots)

    def across_sets(self, totals: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        # So many probes are better ranked by their own squares than by their spread over few sets.
        centred = super().across_sets(totals, squares)[0]
        return centred, centred, LEAST_VARIANCE

    def label(self, index: int) -> Label:
        model = self.indicators.model
        members = sorted(
            (indicator % model.n_sites, indicator)
            for indicator in self.terms[index].tolist()
            if indicator >= 0
        )
        sites = tuple(site for site, _ in members)
        states = tuple(self.indicators.state(indicator) for _, indicator in members)
        kind = kind_of(sites)
        measure = _MEASURES.get(len(sites), "interaction")
        if model.n_states == 2 and len(set(states)) == 1:
            return Label(kind, f"{measure} of state {states[0]}", sites)
        listed = ", ".join(map(str, states))
        return Label(kind, f"{measure} of state{'s' * (len(sites) > 1)} {listed}", sites, states)


def _in_a_factor(sites: Tensor, model: Model) -> Tensor:
    """Whether each row of ``sites`` lies within the scope of one of the model's tables."""
    holders: list[set[tuple[int, ...]]] = [set() for _ in range(model.n_sites)]
    for scopes, _ in model.log_factors() or ():
        for scope in map(tuple, scopes.tolist() if scopes.shape[1] > 2 else ()):
            for site in scope:
                holders[site].add(scope)
    shared = (set.intersection(*(holders[site] for site in term)) for term in sites.tolist())
    return sites.new_tensor(list(map(bool, shared)), dtype=torch.bool)


def _whitened(parts: Tensor, slots: Tensor) -> Tensor:
    """The log Bayes factor against small errors in all fields, tᵀ (C + ridge)⁻¹ t, up to scale.

    Unlike a sum of squares, it is not ruled by sites that move together, or diluted by rare ones.
    """
    covariance = parts.T @ parts
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-6)
    root = torch.linalg.cholesky(covariance, upper=True)
    white = torch.linalg.solve_triangular(root, parts, upper=True, left=False)
    return len(parts) * embedding_bag(slots, white.contiguous(), mode="sum").square_().sum(1)


def _worst_table(parts: Tensor, tables: Tensor, slots: Tensor) -> Tensor:
    """The largest χ² of one pair's table of states. Its root varies alike at any size."""
    squares = parts.new_zeros(int(tables.max()) + 1, len(slots))
    step = rows_per_piece(len(slots))
    for tile, own in zip(parts.split(step, 1), tables.split(step), strict=True):
        squares.index_add_(0, own, embedding_bag(slots, tile.contiguous(), mode="sum").square_().T)
    roots = squares.sqrt_()
    return (roots - roots.mean(1, keepdim=True)).amax(0).relu_().square_()


def general_moments(centred: Tensor, residuals: Tensor, counts: Tensor, terms: Tensor) -> Tensor:
    """(2, terms): Σ φ and Σ φ² for φ = Σ_k r_k Π_{l≠k} c_l, from (indicators, rows) c and r."""
    # The extra rows are the ones that padding picks.
    centred = torch.cat([centred, torch.ones_like(centred[:1])])
    residuals = torch.cat([residuals, torch.zeros_like(residuals[:1])])
    moments = []
    for tile in terms.split(rows_per_piece(len(counts))):
        product, probe = centred[tile[:, 0]], residuals[tile[:, 0]]
        for members in tile.T[1:]:
            probe = probe * centred[members] + product * residuals[members]
            product = product * centred[members]
        moments.append(torch.stack([probe @ counts, probe.square() @ counts]))
    return torch.cat(moments, 1).double()
