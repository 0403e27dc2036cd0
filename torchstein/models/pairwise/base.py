"""What the Ising and Potts models share: a list of allowed pairs, with parameters on each."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn

from torchstein import _compiled
from torchstein._support.graphs import all_pairs
from torchstein._support.randomness import draw_seed
from torchstein.data.table import Data
from torchstein.model import Model
from torchstein.models.views import Readable
from torchstein.results.parameters import Estimates

# A dense matrix of couplings has at most this many rows, one for each state of each site.
MAX_DENSE_STATES = 16_384


class Neighbours(NamedTuple):
    """The edges that lead into some sites, as compressed rows.

    Attributes:
        starts: Where each site's run of entries begins, and then the number of entries.
        sources: The site at the other end of each entry.
        arcs: Its edge e if the source is that edge's first site, and E + e if the second.
    """

    starts: Tensor
    sources: Tensor
    arcs: Tensor


class Pairwise(Model):
    """log p(x) = Σ_e weights_e(x_i, x_j) + Σ_i fields_i(x_i), over the edges e = (i, j).

    Each pair has one parameter, so no optimiser can break the couplings' symmetry.
    """

    edges: Tensor

    def __init__(
        self,
        edges: Tensor,
        weights: Tensor,
        fields: Tensor,
        *,
        states: Any,
        names: Iterable[str] | None,
    ) -> None:
        super().__init__(len(fields), states=states, names=names)
        self.register_buffer("edges", edges)
        self.weights = Readable(weights)
        self.fields = Readable(fields)
        self.to(weights.device, weights.dtype)

    @property
    def device(self) -> torch.device:
        """Where the model's work runs."""
        return self.fields.device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of its parameters."""
        return self.fields.dtype

    def extra_repr(self) -> str:
        allowed, used = len(self.edges), len(Pairwise.interactions(self)[0])
        edges = f"{used} of {allowed}" if 0 < used < allowed else allowed
        return f"{super().extra_repr()}, edges={edges}"

    def interactions(self) -> tuple[Tensor, Tensor]:
        strengths = self.weights.detach().abs()
        strengths = strengths.amax((1, 2)) if strengths.ndim == 3 else strengths
        present = strengths > 0
        if present.all():
            return self.edges, strengths
        return self.edges[present], strengths[present]

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if self._runs_compiled() and classes:
            return self._sweep(codes, classes, 1, generator, beta)
        return super().resample(codes, classes, generator, beta)

    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if self._runs_compiled() and classes:
            return self._sweep(codes, classes, 1, generator, beta, free)
        return super().refill(codes, free, classes, generator, beta)

    def shifted_sweep(
        self,
        codes: Tensor,
        shifts: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None,
        free: Tensor | None,
    ) -> Tensor | None:
        if self._runs_compiled() and classes:
            return self._sweep(codes, classes, 1, generator, beta, free, shifts)
        return None

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        if self._runs_compiled():
            return self._sweep(codes, self.colour_classes(), sweeps, generator)
        return super().advance(codes, sweeps, generator)

    def sweep_work(self) -> float:
        if not self._runs_compiled():
            return super().sweep_work()
        return (
            1000
            + self.n_sites * self.n_states
            + self.weights[:1].numel() ** 0.5 * len(self.edges) / 4
        )

    def penalised(self) -> list[nn.Parameter]:
        return [self.weights]

    def estimates(self) -> list[Estimates]:
        return [self._coupling_estimates(), Estimates("field", self.fields, self.names)]

    def _coupling_estimates(self) -> Estimates:
        names, edges = self.names, map(Tensor.tolist, [self.edges])
        pairs = (f"{names[i]}, {names[j]}" for every in edges for i, j in every)
        return Estimates("coupling", self.weights, pairs)

    def allowed_edges(self) -> tuple[Tensor, Tensor]:
        used = self.weights.detach() != 0
        return self.edges, used.flatten(1).any(1) if used.ndim == 3 else used

    def absorbed_probes(self) -> frozenset[str]:
        kinds = frozenset({"site", "slope", "scale", "edge"})
        complete = 2 * len(self.edges) == self.n_sites * (self.n_sites - 1)
        return kinds | {"pair", "population"} if complete else kinds

    def config(self) -> dict[str, Any]:
        return {
            "couplings": self.weights.detach(),
            "fields": self.fields.detach(),
            "edges": self.edges,
            "names": list(self.names),
            "states": [list(states) for states in self.states],
        }

    def _runs_compiled(self) -> bool:
        return _compiled.serves(self.fields)

    def _compiles_density(self) -> bool:
        """Kernels know no half precision, and carry no gradient."""
        return self._runs_compiled() and self.dtype.itemsize >= 4 and not torch.is_grad_enabled()

    @abstractmethod
    def _kernel(self) -> tuple[Callable[..., Tensor], Tensor]:
        """The family's compiled sweep, and the fields that it takes."""

    def _arrays(self, codes: Tensor, fields: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Edges, weights and fields for a kernel, which checks no index, to run on ``codes``."""
        if codes.shape[1:] != (self.n_sites,):
            raise ValueError(f"codes must have {self.n_sites} columns, not {tuple(codes.shape)}")
        return self.edges.numpy(), single(self.weights), single(fields)

    def _sweep(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        repeats: int,
        generator: Generator,
        beta: Tensor | None = None,
        free: Tensor | None = None,
        shifts: Tensor | None = None,
    ) -> Tensor:
        kernel, fields = self._kernel()
        parameters = self._arrays(codes, fields)
        order = torch.cat(tuple(classes)).numpy()
        betas = np.ones(len(codes), np.float32) if beta is None else single(beta.expand(len(codes)))
        loose = mask_of(free, codes)
        added = np.zeros((0, 0, 0), np.float32) if shifts is None else single(shifts)
        return kernel(codes, *parameters, order, repeats, betas, draw_seed(generator), loose, added)

    def _matrix(self) -> Tensor:
        """The symmetric (d, d) matrix, where each edge has one weight."""
        upper = self.weights.new_zeros(self.n_sites, self.n_sites)
        upper = upper.index_put(tuple(self.edges.T), self.weights)
        return upper + upper.T

    def _is_dense(self) -> bool:
        """Whether one matrix product beats a pass over the edges."""
        crowded = 40 * len(self.edges) > self.n_sites**2
        return (self.n_sites <= 256 or crowded) and (
            self.n_sites * self.n_states <= MAX_DENSE_STATES
        )

    def _neighbours(self, sites: Tensor) -> Neighbours:
        first, second = self.edges.T
        targets, order = torch.cat([second, first]).sort(stable=True)
        begin = torch.searchsorted(targets, sites.contiguous())
        counts = torch.searchsorted(targets, sites + 1) - begin
        starts = nn.functional.pad(counts.cumsum(0), (1, 0))
        shifts = (begin - starts[:-1]).repeat_interleave(counts)
        arcs = order[torch.arange(len(shifts), device=sites.device) + shifts]
        return Neighbours(starts, torch.cat([first, second])[arcs], arcs)


def single(values: Tensor) -> np.ndarray:
    """A float32 array for a compiled kernel, with no copy where none is needed."""
    return values.detach().float().contiguous().numpy()


def mask_of(free: Tensor | None, codes: Tensor) -> np.ndarray:
    """The cells that a compiled kernel may change. Without rows, the mask allows all."""
    return np.zeros((0, 0), bool) if free is None else free.expand_as(codes).numpy()


def allowed_pairs(data: Data, edges: Tensor | None, n_states: int) -> Tensor:
    """The edges of a model that is about to be fitted to ``data``."""
    if edges is not None:
        return edges
    if data.n_sites * n_states > MAX_DENSE_STATES:
        raise ValueError(
            f"all pairs of {data.n_sites:,} sites with {n_states} states are too many to fit; "
            "name the pairs that may interact with graph="
        )
    return all_pairs(data.n_sites, data.codes.device)


def checked_edges(edges: Any, n_sites: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Distinct pairs of sites with the smaller first, and which of them were given reversed."""
    pairs = torch.as_tensor(edges, device=device)
    pairs = pairs if pairs.numel() else pairs.long().reshape(0, 2)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.is_floating_point():
        raise ValueError(
            f"edges must be whole numbers of shape (edges, 2), not {pairs.dtype} "
            f"of shape {tuple(pairs.shape)}"
        )
    low, high = pairs.long().aminmax(dim=1)
    if len(bad := ((low < 0) | (high >= n_sites) | (low == high)).nonzero()):
        raise ValueError(
            f"edges must join two of the {n_sites} sites, but one is {pairs[bad[0, 0]].tolist()}"
        )
    keys, counts = (low * n_sites + high).unique(return_counts=True)
    if len(keys) < len(pairs):
        twice = divmod(int(keys[counts.argmax()]), n_sites)
        raise ValueError(f"edges lists the pair {twice} more than once")
    return torch.stack([low, high], 1), pairs[:, 0] > pairs[:, 1]


def check_symmetry(edges: Tensor, upper: Tensor, lower: Tensor) -> None:
    """Refuse couplings that differ, beyond rounding, between the two directions of an edge."""
    if len(bad := (~torch.isclose(upper, lower, rtol=1e-5, atol=1e-6)).nonzero()):
        edge, *states = bad[0].tolist()
        (i, j), where = edges[edge].tolist(), tuple(bad[0])
        raise ValueError(
            f"couplings must be symmetric, but entry {[i, j, *states]} is {upper[where]:g} "
            f"and entry {[j, i, *states[::-1]]} is {lower[where]:g}"
        )


def refuse_self_couplings(sites: Tensor) -> None:
    """Refuse couplings whose diagonal is not zero at these sites."""
    if len(sites):
        raise ValueError(
            f"couplings must have a zero diagonal, but entry {[int(sites[0])] * 2} is not zero"
        )
