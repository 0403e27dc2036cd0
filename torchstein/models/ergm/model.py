"""The exponential random graph model, with a site for each pair of nodes."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from torchstein._compiled import networks as kernels
from torchstein._support.checks import check_count, check_shape, float_tensor
from torchstein._support.progress import progress
from torchstein._support.randomness import draw_seed, uniform
from torchstein._support.wording import count
from torchstein.data.table import MISSING, Data, site_names
from torchstein.fitting.penalties import FIELD_RIDGE, WEAK_RIDGE
from torchstein.model import Model, Versions
from torchstein.models.ergm import networks, statistics
from torchstein.models.ergm.chains import SETTLING_TIME, Chain, Phase, scattered
from torchstein.models.ergm.fitting import DegeneracyWarning, Fit
from torchstein.models.ergm.terms import Terms
from torchstein.results.parameters import Estimates
from torchstein.sampling.survey import MOVE_SWEEPS

# Beyond this many bytes, the test's copies are dropped once they are summarised.
_MOST_KEPT = 2**27
_CURE = "gwesp and gwdegree with small decays, and node attributes, are the safest terms"


class ERGM(Model):
    """log p(y) = θ · g(y) on undirected graphs, where g holds the terms' statistics.

    Data is an adjacency matrix, a stack of them, or networkx graphs. One graph is enough.

    Args:
        n_nodes: The number of nodes.
        coefficients: θ for each term: ``edges``, ``triangles``, ``isolates``, ``kstar(k)``,
            ``gwesp(decay)``, ``gwdegree(decay)``, ``nodecov(attribute)``,
            ``absdiff(attribute)`` or ``nodematch(attribute)``. The default decay is 0.5.
        attributes: For each attribute, its values: in the nodes' order, or by their names.
        nodes: The nodes' names. By default, their indices.

    >>> model = ERGM(3, {"edges": -2.0, "triangles": 2.0})
    >>> model.statistics([[0, 1, 1], [1, 0, 0], [1, 0, 0]])
    {'edges': 2.0, 'triangles': 0.0}
    >>> model.prob_one([[0, 1, 1], [1, 0, 0], [1, 0, 0]]).detach()
    tensor([[0.1192, 0.1192, 0.5000]])
    """

    def __init__(
        self,
        n_nodes: int,
        coefficients: Mapping[str, float],
        *,
        attributes: Any = None,
        nodes: Iterable[Any] | None = None,
    ) -> None:
        networks.check_nodes(n_nodes)
        if not isinstance(coefficients, Mapping):
            raise ValueError("coefficients must map terms to numbers, such as {'edges': -2.0}")
        self.nodes = site_names(nodes, n_nodes)
        names = networks.dyad_names(self.nodes)
        super().__init__(len(names), states=(0, 1), names=names)
        self.terms = Terms(coefficients, n_nodes, networks.node_table(attributes, self.nodes))
        theta = float_tensor(list(coefficients.values()), "coefficients")
        self.theta = nn.Parameter(check_shape(theta, "coefficients", (len(coefficients),)))
        self._phase: Phase | None = None

    @property
    def n_nodes(self) -> int:
        """The number of nodes."""
        return len(self.nodes)

    @property
    def coefficients(self) -> dict[str, float]:
        """θ by term. ``theta`` is the same as a trainable tensor."""
        return dict(zip(self.terms.names, self.theta.tolist(), strict=True))

    def estimates(self) -> list[Estimates]:
        return [Estimates("", self.theta, self.terms.names)]

    def statistics(self, graphs: Any) -> dict[str, Any]:
        """g(y) by term: a number for one graph, and an array for several."""
        values = statistics.statistics(self.terms, _on_host(self.complete_codes(graphs)))
        columns = values[0].tolist() if len(values) == 1 else values.T
        return dict(zip(self.terms.names, columns, strict=True))

    def extra_repr(self) -> str:
        terms = ", ".join(f"{name}={value:.4g}" for name, value in self.coefficients.items())
        degenerate = self.recipe and self.recipe.report.get("degenerate")
        return f"nodes={self.n_nodes}, {terms}" + (", degenerate" if degenerate else "")

    def encode(self, x: Any) -> Data:
        # Samples that went through a file have a column for each dyad, and may lack names.
        by_dyad = type(x) is Data and x.n_sites == self.n_sites != self.n_nodes
        if by_dyad or (isinstance(x, Data) and x.names == self.names):
            return super().encode(x)
        return networks.as_networks(x, self.nodes).to(self.device)

    def decode(self, codes: Tensor) -> Tensor:
        return networks.adjacency(codes, self.n_nodes, self.dtype)

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        rows, dyads = _on_host(codes), sites.cpu().contiguous().numpy()
        changes = [kernels.changes(rows, self.terms.ends, dyads, term) for term in self.terms.each]
        odds = torch.from_numpy(np.stack(changes, 2)).to(self.theta) @ self.theta
        return torch.stack([torch.zeros_like(odds), odds], 2)

    def log_density(self, codes: Tensor) -> Tensor:
        values = statistics.statistics(self.terms, _on_host(codes))
        return torch.from_numpy(values).to(self.theta) @ self.theta

    def interactions(self) -> tuple[Tensor, Tensor] | None:
        if not self.terms.dyadic.all():
            return None
        return self.theta.new_zeros((0, 2), dtype=torch.long), self.theta.new_zeros(0)

    def log_factors(self) -> list[tuple[Tensor, Tensor]] | None:
        if (factors := self.terms.factors(self._chain().weights)) is None:
            return None
        return [
            (torch.from_numpy(scopes).to(self.device), torch.from_numpy(tables).to(self.device))
            for scopes, tables in factors
        ]

    def draw(self, n_rows: int, generator: Generator) -> Tensor | None:
        if self.terms.dyadic.all():
            empty = torch.zeros(n_rows, self.n_sites, dtype=torch.int8, device=self.device)
            return self.resample(empty, self.colour_classes(), generator)
        if self._phase is None:
            return None
        graphs = self._phase.draw(self._chain(), n_rows, _rng(generator))
        return torch.from_numpy(graphs).to(self.device)

    def fast_impute(self, codes: Tensor, generator: Generator) -> Tensor:
        """The graphs with their unknown ties drawn from the model, given the known ones."""
        rows, chain, rng = _on_host(codes), self._chain(), _rng(generator)
        graphs, held = scattered(rows, rng), rows != MISSING

        def move(graphs: np.ndarray, time: float) -> np.ndarray:
            return chain.redraw(graphs, held, time, rng)

        phase = self._phase
        graphs = move(graphs, SETTLING_TIME) if phase is None else phase.settle(graphs, move)
        return torch.from_numpy(graphs).to(codes)

    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        # Densities run from nearly empty to complete, so that a second phase shows itself.
        densities = self.n_nodes ** (0.1 - 1.3 * uniform((n_rows, 1), generator))
        return (uniform((n_rows, self.n_sites), generator) < densities).to(torch.int8)

    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        if not classes:
            return codes.clone()
        rows, sites = _on_host(codes).copy(), torch.cat(list(classes)).cpu().numpy()
        heat = np.ones(len(rows)) if beta is None else beta.double().cpu().contiguous().numpy()
        kernels.gibbs(rows, self.terms.ends, sites, self._chain().weights, heat, _rng(generator))
        return torch.from_numpy(rows).to(codes)

    def sweep_work(self) -> float:
        return 1000 + 60 * self.n_sites

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        rows = self._chain().run(_on_host(codes), np.full(1, float(sweeps)), _rng(generator))
        return torch.from_numpy(rows[:, 0]).to(codes)

    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        # The complement of a large graph is costly to weigh, and all but never accepted.
        return super().jump(codes, generator) if self.n_nodes <= 32 else codes.clone()

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        return self.advance(codes, MOVE_SWEEPS, generator)

    def versions(
        self, codes: Tensor, n_copies: int, generator: Generator, *, local: bool = False
    ) -> Versions:
        rows, n_versions = _on_host(codes), n_copies + 1
        keep = n_versions * rows.size <= _MOST_KEPT
        graphs = np.repeat(rows[None], n_versions if keep else 1, 0)
        own = statistics.summaries(self.terms, rows)
        summaries = {kind: np.repeat(values[None], n_versions, 0) for kind, values in own.items()}
        copies = self._chain().copies(rows, n_copies, _rng(generator))
        for versions, numbers, piece in progress(copies, "Simulating networks"):
            if self._phase is not None:
                strays = self._phase.excludes(piece)
                piece[strays] = rows[numbers[strays]]
            for kind, values in statistics.summaries(self.terms, piece).items():
                summaries[kind][versions, numbers] = values
            if keep:
                graphs[versions, numbers] = piece
        return Versions(torch.from_numpy(graphs).to(codes), self._on_device(summaries))

    def summaries(self, codes: Tensor) -> dict[str, Tensor]:
        return self._on_device(statistics.summaries(self.terms, _on_host(codes)))

    def summary_name(self, kind: str, index: int) -> str:
        return statistics.summary_names(self.terms)[kind][index]

    @classmethod
    def tabular(cls) -> bool:
        return False

    def describe_rows(self, n_rows: int) -> str:
        return f"{count(n_rows, 'network')} of {self.n_nodes:,} nodes"

    @classmethod
    def training_data(cls, x: Any, **options: Any) -> Data:
        if options:
            raise ValueError(
                f"{next(iter(options))}= does not apply to ERGM, whose ties are 0 or 1"
            )
        return networks.as_networks(x)

    @classmethod
    def blank(
        cls,
        data: Data,
        edges: Tensor | None = None,
        terms: Iterable[str] = ("edges", "gwesp(0.5)"),
        attributes: Any = None,
        **options: Any,
    ) -> Self:
        if edges is not None:
            raise ValueError("graph= does not apply to ERGM, whose terms say which dyads interact")
        graphs = networks.as_networks(data)
        table = {**graphs.attributes, **networks.node_table(attributes, graphs.nodes)}
        zeros = dict.fromkeys([terms] if isinstance(terms, str) else terms, 0.0)
        return cls(len(graphs.nodes), zeros, attributes=table, nodes=graphs.nodes)

    def estimators(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "likelihood": partial(self._estimate, True),
            "pseudolikelihood": partial(self._estimate, False),
            "family": self._estimate_for_family,
        }

    def absorbed_probes(self) -> frozenset[str]:
        return frozenset({"term"})

    def config(self) -> dict[str, Any]:
        return {
            "nodes": self.nodes,
            "terms": self.terms.names,
            "theta": self.theta.detach(),
            "attributes": self.terms.attributes,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        nodes, zeros = config["nodes"], dict.fromkeys(config["terms"], 0.0)
        model = cls(len(nodes), zeros, attributes=config["attributes"], nodes=nodes)
        theta = check_shape(float_tensor(config["theta"], "theta"), "theta", (len(zeros),))
        model.theta = nn.Parameter(theta)
        return model

    def _estimate(
        self,
        simulate: bool,
        /,
        data: Data,
        *,
        generator: Generator,
        l1: float | str = 0.0,
        l2: float | None = None,
        n_draws: int = 2048,
        max_iter: int = 60,
    ) -> dict[str, Any]:
        if l1:
            raise ValueError("l1 does not apply to ERGM; leave terms out, or give l2")
        n_draws = check_count(n_draws, "n_draws", 64)
        fit = self._fit(data, l2 or 0.0, generator)
        estimate = (
            fit.likelihood(n_draws, max_iter, self._theta()) if simulate else fit.pseudolikelihood()
        )
        self.theta.data.copy_(torch.from_numpy(estimate.coefficients))
        reason = fit.degeneracy(estimate)
        report: dict[str, Any] = {"degenerate": bool(reason), "reason": reason}
        if reason:
            message = f"the fitted ERGM is degenerate: {reason}. {_CURE}"
            warnings.warn(message, DegeneracyWarning, stacklevel=6)
        elif simulate:
            errors = np.sqrt(np.linalg.inv(estimate.information).diagonal()).tolist()
            report["standard_errors"] = dict(zip(self.terms.names, errors, strict=True))
            report["errors"] = errors
        return report

    def _estimate_for_family(self, data: Data, *, generator: Generator, **penalties: Any) -> None:
        """A rougher likelihood fit, with the weak ridge that any simulated graph can bear.

        It sees only the data's own phase, and by chance may give a far one the greater mass.
        The family test's graphs are therefore drawn within the phase that was fitted.
        """
        fit = self._fit(data, WEAK_RIDGE / len(data), generator)
        estimate = fit.likelihood(256, 30, self._theta())
        self._phase = fit.phase
        self.theta.data.copy_(torch.from_numpy(estimate.coefficients))

    def _fit(self, data: Data, l2: float, generator: Generator) -> Fit:
        weights = np.ones(len(data)) if data.weights is None else data.weights.cpu().numpy()
        shares = weights * weights.sum() / (weights @ weights)
        ridge = l2 * shares.sum() * np.where(self.terms.dyadic, FIELD_RIDGE / WEAK_RIDGE, 1.0)
        return Fit(self.terms, _on_host(data.codes), shares, ridge, _rng(generator))

    def _chain(self) -> Chain:
        return Chain(self.terms, self._theta())

    def _theta(self) -> np.ndarray:
        if not self.theta.isfinite().all():
            raise ValueError(f"the coefficients must be finite, not {self.coefficients}")
        return self.theta.detach().to("cpu", torch.float64, copy=True).numpy()

    def _on_device(self, arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
        return {kind: torch.from_numpy(array).to(self.device) for kind, array in arrays.items()}


def _on_host(codes: Tensor) -> np.ndarray:
    """A chain on one graph changes one dyad at a time, which is work for the CPU."""
    return codes.to("cpu", torch.int8).contiguous().numpy()


def _rng(generator: Generator) -> np.random.Generator:
    return np.random.default_rng(draw_seed(generator))
