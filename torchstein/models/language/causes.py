"""Which other decoder would explain the tokens: the likelihood of each on a grid of settings."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchstein.models.language.decoding import Decoding, Laws

_TEMPERATURES: tuple[float, ...] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)
_TEMPERATURES += (0.98, 1.0, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0)
_RANKS = (1, 2, 3, 5, 10, 20, 30, 40, 50, 64, 100, 200, 500, 1000)
_MASSES = (0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99)
#: Penalties that scale a repeated token's logit, as transformers' does, and that subtract from it.
_SCALINGS = (1.005, 1.01, 1.02, 1.03, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0)
_SUBTRACTIONS = (0.1, 0.2, 0.3, 0.5, 1.0, 1.5, 2.0, 4.0)
#: The log-probability of a token that a decoder cuts off, so that one such token is not fatal.
_STRAY = -20.0
#: Ranks are pooled into bins that are this much wider each.
_GROWTH = 1.05


class Causes:
    """Decoders that differ from the ``declared`` one, on a vocabulary of ``size`` tokens."""

    def __init__(self, declared: Decoding, size: int) -> None:
        self.declared, self.size = declared, size
        self.temperatures = sorted({*_TEMPERATURES, declared.temperature})
        self.ranks = sorted({int(min(k, size)) for k in (*_RANKS, declared.k, size)})
        self.masses = sorted({*_MASSES, declared.p, 1.0})
        widening = (round(_GROWTH**n) for n in range(int(math.log(size, _GROWTH))))
        self.edges = sorted({0, *widening, *self.ranks})
        self.own = (
            self.temperatures.index(declared.temperature),
            self.ranks.index(int(min(declared.k, size))),
            self.masses.index(declared.p),
        )
        self.shape = (len(self.temperatures), len(self.ranks), len(self.masses))

    def evidence(self, laws: Laws, tokens: Tensor, repeated: Tensor) -> Tensor:
        """(causes,): the log-likelihood ratio of each to the declared decoder, over (n,) tokens.

        ``repeated`` is (n, any): the distinct earlier tokens, padded with -1.
        """
        settings = self._of_settings(laws, tokens)
        penalties = self._of_penalties(laws, tokens, repeated)
        return torch.cat([(settings - settings[self.own]).flatten(), penalties]).double()

    def likeliest(self, evidence: Tensor, score: float) -> str:
        """The best cause in words, if it explains most of a misfit of ``score`` deviations."""
        # Each setting that differs must pay for the search among its values.
        prices = [
            math.log(20 * n) * (torch.arange(n) != own)
            for n, own in zip(self.shape, self.own, strict=True)
        ]
        gains = evidence.cpu().clone()
        n_settings = math.prod(self.shape)
        gains[:n_settings] -= (prices[0][:, None, None] + prices[1][:, None] + prices[2]).flatten()
        gains[n_settings:] -= math.log(20 * (len(gains) - n_settings))
        # Of cuts that the tokens cannot tell apart, the widest claims least.
        best = len(gains) - 1 - int(gains.flip(0).argmax())
        if gains[best] <= 0 or 4 * evidence[best] < score**2:
            return ""
        if best >= n_settings:
            sizes = [f"repetition_penalty={value:g}" for value in _SCALINGS]
            sizes += [f"{value:g} off their logits" for value in _SUBTRACTIONS]
            return f"a penalty on repeats, near {sizes[best - n_settings]}"
        t, k, p = chosen = [int(at) for at in torch.unravel_index(torch.tensor(best), self.shape)]
        rank, mass = self.ranks[k], self.masses[p]
        phrases = [
            f"a temperature near {self.temperatures[t]:g}",
            f"a tail cut near rank {rank:,}" if rank < self.size else "no top-k cut",
            f"a tail cut near top-p {mass:g}" if mass < 1 else "no top-p cut",
        ]
        parts = zip(phrases, chosen, self.own, strict=True)
        return " with ".join(phrase for phrase, at, own in parts if at != own)

    def _of_settings(self, laws: Laws, tokens: Tensor) -> Tensor:
        """(temperatures, ranks, masses) log-likelihoods, with each bin's tokens taken as equal."""
        # A cut keeps all tokens that tie with its last one, so no bin may part them.
        last = laws.ordered[:, self.size - tokens.new_tensor(self.edges[1:])]
        edges = pad(self.size - torch.searchsorted(laws.ordered, last), (1, 0))
        sizes = edges.diff()
        means = (-laws.below.gather(1, self.size - edges).diff()).relu() / sizes.clamp(min=1)
        levels = means.log() - means[:, :1].log()
        own = laws.uncut.gather(1, tokens[:, None])
        rank = self.size - torch.searchsorted(laws.ordered, own, right=True)
        place = torch.searchsorted(edges, rank, right=True) - 1
        betas = self.declared.temperature / own.new_tensor(self.temperatures)[:, None]
        above = pad(((betas * levels[:, None]).exp() * sizes[:, None]).cumsum(2), (1, 0))
        in_top_k = above[..., [self.edges.index(k) for k in self.ranks]]
        wanted = (in_top_k[..., None] * own.new_tensor(self.masses)).flatten(2)
        n_bins = torch.searchsorted(above, wanted)
        chances = betas * (own - laws.ordered[:, -1:])[:, None] - above.gather(2, n_bins).log()
        chances = chances.where(place[:, None] < n_bins, _STRAY).clamp(min=_STRAY)
        return chances.sum(0).view(self.shape)

    def _of_penalties(self, laws: Laws, tokens: Tensor, repeated: Tensor) -> Tensor:
        """(penalties,) log-likelihood ratios, which leave the cut where it was."""
        columns = repeated.clamp(min=0)
        logits = laws.logits.gather(1, columns).nan_to_num(neginf=0)[..., None]
        chances = laws.log_chances.gather(1, columns).exp() * (repeated >= 0)
        scalings = logits.new_tensor(_SCALINGS)
        scaled = torch.where(logits < 0, logits * scalings, logits / scalings) - logits
        subtracted = -logits.new_tensor(_SUBTRACTIONS).expand(*columns.shape, -1)
        shifts = torch.cat([scaled, subtracted], 2) / self.declared.temperature
        left = (1 + (chances[..., None] * shifts.expm1()).sum(1)).clamp(min=1e-6)
        own = (shifts * (repeated == tokens[:, None])[..., None]).sum(1)
        return (own - left.log()).sum(0)
