"""From logits to the law that a decoder draws from: a temperature, then top-k, then top-p."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count

#: A decoder may run in bfloat16, and so be off by two of its steps in each logit.
COARSEST_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps


@dataclass(frozen=True)
class Decoding:
    """The settings of transformers' ``generate`` of the same names. None makes no cut."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        check_temperature(self.temperature)
        if self.top_k is not None:
            check_count(self.top_k, "top_k", 0)
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")

    @property
    def k(self) -> float:
        """The most tokens kept. As in transformers, ``top_k=0`` keeps all."""
        return self.top_k or math.inf

    @property
    def p(self) -> float:
        """The mass kept."""
        return self.top_p or 1.0


class Laws:
    """The laws of some tokens, each given its own prefix, from (n, vocabulary) logits.

    Attributes:
        uncut: The log-probabilities at the decoder's temperature, before any cut.
    """

    def __init__(self, logits: Tensor, decoding: Decoding) -> None:
        self.decoding, self.precision = decoding, torch.finfo(logits.dtype).eps
        self.logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scaled = self.logits / decoding.temperature if decoding.temperature != 1 else self.logits
        self.largest = scaled.detach().amax(1, keepdim=True)
        if not (self.largest < torch.inf).all():
            raise ValueError("the network gives logits that are not numbers")
        # After an impossible token, a model may allow no other.
        self.dead = self.largest.isneginf()
        self.uncut = (scaled.masked_fill(self.dead, 0) if self.dead.any() else scaled).log_softmax(
            1
        )
        self.size = logits.shape[1]
        self.is_cut = decoding.k < self.size or decoding.p < 1

    @cached_property
    def ordered(self) -> Tensor:
        """``uncut``, from the least likely token to the likeliest."""
        values = self.uncut.detach()
        # NumPy sorts twenty times faster than PyTorch does on a CPU.
        return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values

    @cached_property
    def below(self) -> Tensor:
        """(n, vocabulary + 1): the mass of the first so many of ``ordered``."""
        sums = self.ordered.new_zeros(len(self.ordered), self.size + 1)
        torch.exp(self.ordered, out=sums[:, 1:])
        return sums.cumsum_(1)

    @cached_property
    def least(self) -> Tensor:
        """(n, 1): the least of ``uncut`` that the decoder keeps."""
        first = self._count_up_to(torch.full_like(self.largest, -torch.inf))
        if self.decoding.p < 1:
            lost = self._lost_to_top_k.lerp(self.below[:, -1:], 1 - self.decoding.p)
            first = first.maximum(torch.searchsorted(self.below, lost, right=True) - 1)
        lowest = max(0, self.size - self.decoding.k)
        return self.ordered.gather(1, first.clamp(int(lowest), self.size - 1))

    @cached_property
    def log_chances(self) -> Tensor:
        """(n, vocabulary): the decoder's log-probabilities."""
        if not self.is_cut:
            return self.uncut
        return self.uncut.masked_fill(self.uncut < self.least, -torch.inf).log_softmax(1)

    def log_chance(self, tokens: Tensor) -> Tensor:
        """(n,) of (n,) tokens. One that only the logits' own rounding cuts off is kept."""
        own = self.uncut.gather(1, tokens[:, None])
        if self.is_cut:
            own = own + (self.log_chances.amax(1) - self.uncut.amax(1))[:, None]
        return own[:, 0].where(self.possible(tokens, max(2 * self.precision, 1e-5)), -torch.inf)

    def possible(self, tokens: Tensor, rounding: float = COARSEST_ROUNDING) -> Tensor:
        """(n,): whether a decoder whose logits are off by this share could draw each token."""
        own = self.uncut.detach().gather(1, tokens[:, None])
        possible = own.isfinite() & ~self.dead
        if self.is_cut:
            # Errors follow the size of the sums behind a logit, even where those cancel.
            slack = rounding * (self.largest.abs() + 4 / self.decoding.temperature)
            n_rivals = self._count_up_to(own + slack)
            rivals = self.below.gather(1, n_rivals)
            ahead = (self.below[:, -1:] - rivals) * (-slack).exp()
            share = ahead / (ahead + (rivals - self._lost_to_top_k).relu())
            possible &= (self.size - n_rivals < self.decoding.k) & (share <= self.decoding.p)
        return possible[:, 0]

    def places(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where (n, versions) tokens stand. One that is cut off stands with the last one kept.

        Returns:
            Their log-probabilities, the number of likelier tokens, and the mass of the tokens
            that are no likelier.
        """
        own = self.uncut.gather(1, tokens).maximum(self.least)
        lost = self.below.gather(1, torch.searchsorted(self.ordered, self.least))
        kept, n_up_to = self.below[:, -1:] - lost, self._count_up_to(own)
        return own - kept.log(), self.size - n_up_to, (self.below.gather(1, n_up_to) - lost) / kept

    def _count_up_to(self, values: Tensor) -> Tensor:
        return torch.searchsorted(self.ordered, values, right=True)

    @cached_property
    def _lost_to_top_k(self) -> Tensor:
        last = self.ordered[:, [int(max(0, self.size - self.decoding.k))]]
        return self.below.gather(1, torch.searchsorted(self.ordered, last))


def check_temperature(temperature: float) -> None:
    """Refuse anything but a positive number."""
    if not (isinstance(temperature, Real) and 0 < temperature < math.inf):
        raise ValueError(f"temperature must be a positive number, not {temperature!r}")


def draw_tokens(chances: Tensor, n_draws: int, generator: Generator) -> Tensor:
    """(rows, draws) tokens. Sums are float64, where the vocabulary's long tail survives."""
    cumulative = chances.cumsum(1, dtype=torch.float64)
    shape = (len(chances), n_draws)
    chance = torch.rand(shape, generator=generator, device=chances.device, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, chance * cumulative[:, -1:], right=True)
    return tokens.clamp_(max=chances.shape[1] - 1)
