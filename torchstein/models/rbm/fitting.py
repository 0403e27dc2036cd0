"""Fitting an RBM: a preconditioner for the pseudolikelihood, and contrastive divergence."""

import torch
from torch import Generator, Tensor, nn

from torchstein._support.checks import check_count
from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.data.units import effective_size
from torchstein.fitting.flat import assign
from torchstein.fitting.losses import Loss
from torchstein.fitting.minibatches import random_rows
from torchstein.fitting.optimisation import Metric
from torchstein.fitting.penalties import WEAK_RIDGE
from torchstein.model import Model

# The loss is not convex, and its flat directions must not get huge steps.
DAMPING = 0.1


class Machine(Model):
    """The parts of an RBM that its fits work on."""

    n_hidden: int
    weights: nn.Parameter
    visible_bias: nn.Parameter
    hidden_bias: nn.Parameter

    def hidden_inputs(self, codes: Tensor) -> Tensor:
        """(m, k): the log-odds that each hidden unit is on."""
        return torch.addmm(self.hidden_bias, codes.to(self.dtype), self.weights)


class RBMLoss(Loss):
    """The pseudolikelihood of one set of rows, with a metric that suits rarely active units."""

    model: Machine

    @torch.no_grad()
    def metric(self, point: Tensor, ridge: Tensor) -> Metric:
        """Gauss-Newton's diagonal, once each weight is centred on the two biases that it moves.

        W_ik moves the log-odds at i by the activation p_k, and at every other site j by about
        v_i W_jk p_k (1 − p_k).
        """
        model = self.model
        assign(model, point)
        step = rows_per_piece(4 * (model.n_sites + model.n_hidden))
        sums: list[list[Tensor]] = []
        for codes, shares in zip(
            self.codes[0].split(step), self.shares[0].split(step), strict=True
        ):
            on, hidden = model.log_odds(codes).sigmoid(), model.hidden_inputs(codes).sigmoid()
            own = shares[:, None] * on * (1 - on)
            shared = (hidden * (1 - hidden)).square() * (own @ model.weights.square())
            visible = codes.to(own.dtype)
            sums.append(
                [
                    own.sum(0),
                    own.T @ hidden,
                    own.T @ hidden.square(),
                    shared.sum(0),
                    visible.T @ shared,
                ]
            )
        totals = (torch.stack(part).sum(0) for part in zip(*sums, strict=True))
        by_visible, first, second, by_hidden, lit = totals
        tiny = torch.finfo(point.dtype).tiny
        hidden_centres = first / (by_visible[:, None] + tiny)
        visible_centres = lit / (by_hidden + tiny)
        by_weight = (second - first * hidden_centres + lit * (1 - visible_centres)).relu()
        parts = {
            "weights": by_weight + DAMPING * by_visible[:, None] / 4,
            "visible_bias": by_visible,
            "hidden_bias": by_hidden + DAMPING * by_visible.mean(),
        }
        diagonal = self.join({name: part[None] for name, part in parts.items()})
        return _CentredMetric(diagonal + 2 * ridge + 1e-8, self, visible_centres, hidden_centres)


class _CentredMetric(Metric):
    def __init__(self, diagonal: Tensor, loss: Loss, visible: Tensor, hidden: Tensor) -> None:
        super().__init__(diagonal)
        self.loss, self.visible, self.hidden = loss, visible, hidden

    def centre(self, gradient: Tensor) -> Tensor:
        parts = self.loss.split(gradient.clone())
        parts["weights"] -= parts["visible_bias"][..., None] * self.hidden
        parts["weights"] -= parts["hidden_bias"][:, None] * self.visible
        return self.loss.join(parts)

    def uncentre(self, step: Tensor) -> Tensor:
        parts = self.loss.split(step.clone())
        parts["visible_bias"] -= (parts["weights"] * self.hidden).sum(2)
        parts["hidden_bias"] -= (parts["weights"] * self.visible).sum(1)
        return self.loss.join(parts)


@torch.no_grad()
def persistent_contrastive_divergence(
    model: Machine,
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    steps: int = 4000,
    batch_size: int = 256,
    lr: float = 0.03,
) -> None:
    """Fit in place by stochastic likelihood (Tieleman, 2008), at a rate that falls to zero."""
    check_count(steps, "steps")
    if isinstance(l1, str):
        raise ValueError(f"method='pcd' needs a number for l1, not {l1!r}")
    l2 = WEAK_RIDGE / effective_size(len(data), data.weights) if l2 is None else l2
    batches = (
        data.codes[rows].to(model.dtype) for rows in random_rows(data, batch_size, generator)
    )
    chains = next(batches)
    # Centred units (Montavon and Müller, 2012) keep the weights from doing the biases' work.
    visible_mean = chains.mean(0)
    hidden_mean = model.hidden_inputs(chains).sigmoid().mean(0)
    squares = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for step in progress(range(steps), "Fitting"):
        chains = model.advance(chains, 2, generator)
        visible = torch.cat([next(batches), chains])
        hidden = model.hidden_inputs(visible).sigmoid_()
        visible_mean.lerp_(visible[:batch_size].mean(0), 0.05)
        hidden_mean.lerp_(hidden[:batch_size].mean(0), 0.05)
        visible, hidden = visible - visible_mean, hidden - hidden_mean
        signs = visible.new_tensor([1, -1]).repeat_interleave(batch_size) / batch_size
        ascent = (visible.T * signs) @ hidden - 2 * l2 * model.weights
        gradients = (ascent, signs @ visible, signs @ hidden)
        rates = []
        for square, gradient in zip(squares, gradients, strict=True):
            square.lerp_(gradient.square(), max(0.01, 1 / (step + 1)))
            rates.append(lr * (1 - step / steps) / (square.sqrt() + 1e-4))
        moved = model.weights + rates[0] * ascent
        change = moved.sign() * (moved.abs() - l1 * rates[0]).relu() - model.weights
        model.weights.add_(change)
        model.visible_bias.add_(rates[1] * gradients[1] - change @ hidden_mean)
        model.hidden_bias.add_(rates[2] * gradients[2] - visible_mean @ change)
