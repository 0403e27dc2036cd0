"""Probes that add up over all sites of a map, so that a single row can show an error."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein._support.limits import WORKING_CELLS, rows_per_piece
from torchstein.data.covariates import Covariates
from torchstein.model import Model
from torchstein.probes.base import Batch, Label, Probes, RowProbes, Weights
from torchstein.probes.features import Features
from torchstein.probes.indicators import Indicators
from torchstein.probes.residuals import Residuals
from torchstein.probes.whole_row import Summaries

#: Pairs are pooled in rings that end at these distances in the graph.
RINGS = (2, 4, 8)
#: Edges are pooled by the difference of their sites' indices, if few differences hold most of them.
MOST_DIRECTIONS = 4


class _OverSites(RowProbes):
    """Sums over sites of functions of the indicators, each centred on its state's frequency."""

    def __init__(self, name: str, weights: Weights, indicators: Indicators) -> None:
        self.name, self.weights, self.indicators = name, weights, indicators
        self.centres = indicators.centres.view(len(indicators.planes), -1).mean(1, keepdim=True)
        self.labels: list[Label] = []
        self.floor = 0.25

    @abstractmethod
    def of(self, centred: Tensor, residuals: Tensor | None) -> Tensor:
        """(rows, probes): T, or else its residual form, from (rows, planes, sites)."""

    def _in_pieces(self, codes: Tensor, residuals: Tensor | None) -> Tensor:
        flat, step = codes.flatten(0, 1), rows_per_piece(16 * len(self.indicators.centres))
        parts = []
        for at in range(0, len(flat), step):
            shown = self.indicators.of(flat[at : at + step]).unflatten(1, (len(self.centres), -1))
            own = None if residuals is None else residuals.flatten(0, 1)[at : at + step]
            parts.append(self.of(shown - self.centres, own))
        return torch.cat(parts).unflatten(0, codes.shape[:2])

    def values(self, batch: Batch) -> Tensor:
        return self._in_pieces(batch.codes, None)

    def residual(self, at: Residuals) -> Tensor:
        codes = at.codes.expand(len(at.residuals), -1, -1)
        return at.totals(self._in_pieces(codes, at.residuals))

    across_sets = Summaries.across_sets  # type: ignore[assignment]

    def label(self, index: int) -> Label:
        return self.labels[index]


class Agreement(_OverSites):
    """T = ½ Σ_ij M_ij u_i · u_j for some sparse matrices M, and the sum over paths of two edges.

    The first matrix is the graph's own, which only the paths use.
    """

    def __init__(self, indicators: Indicators, matrices: list[tuple[Label, Any]]) -> None:
        from scipy.sparse import vstack

        super().__init__("agreement", Weights(many=1, one=6), indicators)
        self.labels = [label for label, _ in matrices]
        stack, device = vstack([matrix for _, matrix in matrices], "csr"), self.centres.device
        self.starts = torch.tensor(stack.indptr[:-1], device=device).long()
        self.others = torch.tensor(stack.indices, device=device).long()
        self.entries = torch.tensor(stack.data, device=device).float()

    def _times(self, values: Tensor, n_matrices: int) -> Tensor:
        """(matrices, sites, k): the first matrices times (sites, k) values."""
        starts = self.starts[: n_matrices * len(values)]
        end = len(self.others) if n_matrices == len(self.labels) else int(self.starts[len(starts)])
        weights = self.entries[:end]
        sums = embedding_bag(
            self.others[:end], values, starts, mode="sum", per_sample_weights=weights
        )
        return sums.unflatten(0, (n_matrices, -1))

    def of(self, centred: Tensor, residuals: Tensor | None) -> Tensor:
        own = centred.flatten(0, 1).T.contiguous()
        pulls = self._times(own, len(self.labels))
        # What the pairs of a site's neighbours, and the paths that end at it, add to its field.
        pairs = (pulls[0].square() - self._times(own.square(), 1)[0]) / 2
        if residuals is None:
            sums = torch.cat([(pairs * own)[None], pulls[1:] * own / 2]).sum(1)
        else:
            pulls[0] = pairs + self._times(own * pulls[0], 1)[0] - own * pulls[0]
            sums = (pulls * residuals.flatten(0, 1).T).sum(1)
        return sums.T.unflatten(0, centred.shape[:2]).sum(1)


class SiteCovariates(_OverSites):
    """T = Σ_i f(w_i) u_i, for each feature f of the sites' covariates and each state."""

    def __init__(
        self, indicators: Indicators, covariates: Covariates, fitted: bool = False
    ) -> None:
        super().__init__("site covariate", Weights(many=1, one=6), indicators)
        self.covariates, features = covariates, Features(covariates)
        kept = [
            (k, feature)
            for k, feature in enumerate(features.features)
            if not fitted or feature.power > 1 or feature.column >= covariates.n_used
        ]
        self.table = features.of(covariates.values)[:, [k for k, _ in kept]]
        self.labels = [
            Label(
                "covariate",
                f"how the frequency of state {state} varies over the sites with {feature.text}",
                covariates=(covariates.columns[feature.column].title,),
            )
            for state in (indicators.model.states[0][plane] for plane in indicators.planes.tolist())
            for _, feature in kept
        ]

    def of(self, centred: Tensor, residuals: Tensor | None) -> Tensor:
        return ((centred if residuals is None else residuals) @ self.table).flatten(1)

    def left_by_fit(self, model: Model) -> Probes | None:
        left = SiteCovariates(
            self.indicators, self.covariates, "site drive" in model.absorbed_probes()
        )
        return left if left.labels else None


def map_probes(
    indicators: Indicators, edges: Tensor, covariates: Covariates | None
) -> list[Probes]:
    """The probes for a model on these (edges, 2) pairs, with these covariates of its sites."""
    from scipy.sparse import csr_array, eye_array

    d, (first, second) = indicators.model.n_sites, edges.T.cpu().numpy()

    def on_edges(values: np.ndarray) -> Any:
        upper = csr_array((values.astype(np.float32), (first, second)), shape=(d, d))
        return upper + upper.T

    graph = on_edges(np.ones(len(first)))
    matrices = [(Label("triple", "interaction of a site and two of its neighbours"), graph)]
    near = graph + eye_array(d, dtype=np.float32)
    for start, end in zip((1, *RINGS), RINGS, strict=False):
        if near.nnz**2 > 16 * WORKING_CELLS * d or near.nnz == d * d:
            break
        near, before = ((near @ near) > 0).astype(np.float32), near
        apart = f"{end}" if end == start + 1 else f"{start + 1} to {end}"
        matrices.append(
            (Label("distance", f"agreement of sites {apart} edges apart"), near - before)
        )
    steps, counts = np.unique(second - first, return_counts=True)
    if len(common := steps[counts * 2 * MOST_DIRECTIONS > len(first)]) > 1:
        for step in common[: len(common) - (len(common) == 2)]:
            along = second - first == step
            text = f"agreement of neighbours {step} apart in the row, beside that of the others"
            matrices.append((Label("direction", text), on_edges(along - along.mean())))
    if covariates:
        features = Features(covariates)
        table = features.of(covariates.values).cpu().numpy()
        for k, feature in enumerate(features.features[: features.n_lines]):
            text = f"how the agreement of neighbours varies with {feature.text}"
            label = Label("covariate", text, covariates=(covariates.columns[feature.column].title,))
            matrices.append((label, on_edges(table[first, k] + table[second, k])))
    probes: list[Probes] = [Agreement(indicators, matrices)] * bool(len(first))
    return probes + ([SiteCovariates(indicators, covariates)] if covariates else [])
