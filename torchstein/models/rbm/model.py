"""The restricted Boltzmann machine, with its hidden units summed out."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Generator, Tensor, nn

from torchstein import _compiled
from torchstein._support.checks import check_count, check_shape, float_tensor
from torchstein._support.limits import check_size, rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein._support.randomness import make_generator, uniform
from torchstein.data.states import show
from torchstein.data.table import Data
from torchstein.fitting.losses import Loss, Rows
from torchstein.models.rbm.fitting import Machine, RBMLoss, persistent_contrastive_divergence
from torchstein.models.views import Readable
from torchstein.results.parameters import Estimates
from torchstein.sampling.survey import MOVE_SWEEPS

# With fewer terms than this, loading the compiled conditionals costs more than they save.
COMPILED_TERMS = 2**17
# The most terms in an exact log Z, which lists the states of the smaller layer.
LISTED_TERMS = 2**31


class RBM(Machine):
    """log p(v) = bᵀv + Σ_k softplus(c_k + Σ_i v_i W_ik), on units of 0 and 1.

    Args:
        weights: W, with shape (visible, hidden).
        visible_bias: b.
        hidden_bias: c.
        names: The names of the visible units.
        states: What the data calls a unit that is off, and one that is on.

    >>> model = RBM([[2.0], [2.0]], visible_bias=[-1.0, -1.0], hidden_bias=[-2.0])
    >>> model.prob_one([[0, 1]]).detach()
    tensor([[0.6068, 0.3932]])
    """

    def __init__(
        self,
        weights: Any,
        visible_bias: Any,
        hidden_bias: Any,
        *,
        names: Iterable[str] | None = None,
        states: Any = (0, 1),
    ) -> None:
        matrix = float_tensor(weights, "weights").contiguous()
        if matrix.ndim != 2:
            raise ValueError(
                f"weights must have shape (visible, hidden), not {tuple(matrix.shape)}"
            )
        super().__init__(len(matrix), states=states, names=names)
        for name, kind in zip(self.names, self.states, strict=True):
            if len(kind) != 2:
                raise ValueError(
                    f"an RBM needs two states at every site, but {name!r} has {show(kind)}"
                )

        def bias(values: Any, argument: str, size: int) -> nn.Parameter:
            vector = float_tensor(values, argument, like=matrix)
            where = f"{argument}, for (visible, hidden) weights of shape {tuple(matrix.shape)},"
            return Readable(check_shape(vector, where, (size,)))

        self.n_hidden = matrix.shape[1]
        self.weights = Readable(matrix)
        self.visible_bias = bias(visible_bias, "visible_bias", self.n_sites)
        self.hidden_bias = bias(hidden_bias, "hidden_bias", self.n_hidden)

    def extra_repr(self) -> str:
        return f"sites={self.n_sites}, hidden={self.n_hidden}"

    def _in_pieces(self, function: Callable[[Tensor], Tensor], codes: Tensor) -> Tensor:
        return in_pieces(function, codes, 4 * (self.n_sites + self.n_hidden))

    # Conditionals

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        return nn.functional.pad(self._log_odds(codes, sites)[..., None], (1, 0))

    def log_odds(self, codes: Tensor) -> Tensor:
        return self._log_odds(codes, slice(None))

    def _log_odds(self, codes: Tensor, sites: Tensor | slice) -> Tensor:
        weights, bias = self.weights[sites], self.visible_bias[sites]
        if _compiled.serves(codes) and len(codes) * weights.numel() >= COMPILED_TERMS:
            from torchstein._compiled.hidden_units import Evidence, safe_dtype

            if dtype := safe_dtype(weights):

                def compiled(rows: Tensor) -> Tensor:
                    inputs = self.hidden_inputs(rows).to(dtype)
                    return Evidence.apply(inputs, weights.to(dtype), rows[:, sites]).to(self.dtype)

                step = rows_per_piece(self.n_sites + self.n_hidden)
                return bias + torch.cat([compiled(rows) for rows in codes.split(step)])

        def evidence(rows: Tensor) -> Tensor:
            off = self.hidden_inputs(rows)[:, None] - rows[:, sites, None] * weights
            return (_softplus(off + weights) - _softplus(off)).sum(2)

        return bias + in_pieces(evidence, codes, 4 * weights.numel() + self.n_sites)

    def log_density(self, codes: Tensor) -> Tensor:
        def piece(rows: Tensor) -> Tensor:
            visible = rows.to(self.dtype)
            return visible @ self.visible_bias + _softplus(self.hidden_inputs(visible)).sum(1)

        return self._in_pieces(piece, codes)

    def log_z_share(self) -> float:
        listed, summed = sorted(self.weights.shape)
        return 2 ** min(listed, 64) * summed / LISTED_TERMS

    @torch.no_grad()
    def log_z(self) -> float | None:
        """The sum over the smaller layer's states, with the other layer summed out."""
        listed: Tensor
        summed: Tensor
        weights, listed, summed = self.weights.T, self.hidden_bias, self.visible_bias
        if self.n_sites < self.n_hidden:
            weights, listed, summed = self.weights, summed, listed
        if self.log_z_share() > 1:
            return None
        weights, listed, summed = weights.double(), listed.double(), summed.double()
        bits = torch.arange(len(listed), device=self.device)
        numbers = torch.arange(2 ** len(listed), device=self.device)

        def piece(some: Tensor) -> Tensor:
            units = (some[:, None] >> bits & 1).double()
            return units @ listed + _softplus(torch.addmm(summed, units, weights)).sum(1)

        return float(in_pieces(piece, numbers, 16 * len(summed)).logsumexp(0))

    # Moves

    def sweep_work(self) -> float:
        return 300 + 8 * (self.n_sites + self.n_hidden) + self.weights.numel() / 10

    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        """Whole sweeps become block Gibbs steps."""
        if beta is not None or len(classes) < self.n_sites:
            return super().refill(codes, free, classes, generator, beta)
        return self.anneal(codes, [1.0] * (len(classes) // self.n_sites + 2), generator, free)[0]

    @torch.no_grad()
    def anneal(
        self,
        codes: Tensor,
        betas: Sequence[float],
        generator: Generator,
        free: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Temper the joint law of both layers, whose block Gibbs steps stay exact."""
        rows = codes.to(self.dtype)
        weights = torch.zeros(len(codes), dtype=torch.float64, device=codes.device)
        inputs = self.hidden_inputs(rows)
        for step, (before, after) in enumerate(pairwise(betas)):
            if step:
                hidden = _switch(before * inputs, generator)
                pull = torch.addmm(
                    self.visible_bias, hidden, self.weights.T, beta=before, alpha=before
                )
                drawn = _switch(pull, generator)
                rows = drawn if free is None else drawn.where(free, rows)
                inputs = self.hidden_inputs(rows)
            weights.add_(rows @ self.visible_bias, alpha=after - before)
            weights += (_softplus(after * inputs) - _softplus(before * inputs)).sum(1)
        # At β = 0 each hidden unit still adds log 2.
        return rows.to(codes.dtype), weights + (betas[-1] - betas[0]) * self.n_hidden * math.log(2)

    @torch.no_grad()
    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        """Block Gibbs steps, visible → hidden → visible, each of which is reversible."""

        def run(rows: Tensor) -> Tensor:
            for _ in range(sweeps):
                hidden = _switch(self.hidden_inputs(rows), generator)
                rows = _switch(torch.addmm(self.visible_bias, hidden, self.weights.T), generator)
            return rows.to(codes.dtype, copy=True)

        return self._in_pieces(run, codes)

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        return self.advance(codes, MOVE_SWEEPS, generator)

    # The test

    @torch.no_grad()
    def summaries(self, codes: Tensor) -> dict[str, Tensor]:
        """The hidden units' activations, which are the gradient of log p in their biases."""
        if not self.n_hidden:
            return {}
        return {"hidden": self._in_pieces(lambda rows: self.hidden_inputs(rows).sigmoid_(), codes)}

    def summary_name(self, kind: str, index: int) -> str:
        return f"hidden unit {index}"

    def absorbed_probes(self) -> frozenset[str]:
        return frozenset({"site", "population", "scale", "hidden"})

    # Fitting

    @classmethod
    def blank(  # type: ignore[override]
        cls,
        data: Data,
        edges: Tensor | None = None,
        *,
        n_hidden: int | None = None,
        generator: Generator | None = None,
    ) -> Self:
        """Independent sites, and small random weights: at zero, their gradient would vanish.

        ``n_hidden`` is by default half the number of sites, and at most 64.
        """
        if edges is not None:
            raise ValueError("an RBM takes no graph: its hidden units join every pair of sites")
        if n_hidden is None:
            n_hidden = min(64, (data.n_sites + 1) // 2)
        check_count(n_hidden, "n_hidden")
        check_size(n_hidden, data.n_sites)
        generator = generator or make_generator(0, "start", data.codes.device)
        noise = torch.randn(data.n_sites, n_hidden, generator=generator, device=generator.device)
        weights = 0.1 * noise.to(data.codes.device)
        means = ((data.codes == 1).sum(0) + 0.5) / ((data.codes >= 0).sum(0) + 1)
        visible_bias = means.logit() - weights.sum(1) / 2
        return cls(weights, visible_bias, -means @ weights, names=data.names, states=data.states)

    def estimates(self) -> list[Estimates]:
        units = [self.summary_name("hidden", k) for k in range(self.n_hidden)]
        return [
            Estimates("weight", self.weights, (f"{a}, {b}" for a in self.names for b in units)),
            Estimates("visible_bias", self.visible_bias, self.names),
            Estimates("hidden_bias", self.hidden_bias, units),
        ]

    def penalised(self) -> list[nn.Parameter]:
        return [self.weights]

    def estimators(self) -> Mapping[str, Callable[..., Any]]:
        return {"pcd": partial(persistent_contrastive_divergence, self)}

    def fast_loss(self, rows: Rows) -> Loss:
        return RBMLoss(self, rows)

    def config(self) -> dict[str, Any]:
        return {**self.state_dict(), "names": self.names, "states": self.states}


def _switch(inputs: Tensor, generator: Generator) -> Tensor:
    """Units drawn from their log-odds, which are overwritten."""
    return inputs.sigmoid_().gt_(uniform(inputs.shape, generator))


def _softplus(inputs: Tensor) -> Tensor:
    # The usual threshold of 20 is too coarse for float64.
    return nn.functional.softplus(inputs, threshold=40)
