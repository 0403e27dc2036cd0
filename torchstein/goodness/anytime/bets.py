"""Bets that a bucket of rows can be told from its copies, in the ways that earlier rows could.

Under the model a bucket's versions are exchangeable. So for any f that is chosen from earlier
buckets, and from all of this one's versions alike, exp f(data) / mean exp f(version) has mean 1.
A product of such factors is a martingale, and so is a weighted mean of products. By Ville's
inequality it ever reaches 1 / α with chance at most α. How f is chosen affects only the power.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchstein._support.ranks import Ranks
from torchstein.probes.base import Probes

#: A bet trusts an error seen in n rows by n / (n + scale). The scales are 2, 8, 32, … rows.
N_SCALES = 14
#: The share of a large score that is taken to be real, when the probe to bet on is chosen.
TRUST = 0.85


class Record(NamedTuple):
    """What one family's bets have learnt, and won. The records of separate rows add up.

    Attributes:
        n_rows: How many rows there were.
        deviation: (probes,) the data's sums, less the mean of all versions.
        variance: (probes,) the variance of those under the model.
        overlap: (2, norms): the variance of each f, and what uncorrelated probes would give.
        wealth: (norms, scales): the log of each bet's product.
    """

    n_rows: Tensor
    deviation: Tensor
    variance: Tensor
    overlap: Tensor
    wealth: Tensor

    def plus(self, other: "Record") -> "Record":
        """The sum, on this one's device."""
        return Record(*(own + more.to(own) for own, more in zip(self, other, strict=True)))


class Bets:
    """For each family of probes, bets on many errors, on some and on one, at every scale.

    Attributes:
        records: By family, of the rows that came here.
        abroad: By family, of the rows of other ranks at the last look. They guide the bets too.
        peak: The most ``evidence`` so far.
    """

    def __init__(self, probes: Sequence[Probes], device: torch.device) -> None:
        self.probes = probes
        steps = torch.arange(N_SCALES, dtype=torch.float64, device=device)
        self.scales = 2 * 4**steps
        # Small errors take many rows anyway, so they can wait a little longer.
        shares = 1 / ((steps + 3) * (steps + 4))
        weights = [(f.weights.many, f.weights.some, f.weights.one) for f in probes]
        stakes = shares.new_tensor(weights)[..., None] * shares
        self.stakes = (stakes / stakes.sum()).log()
        self.records: dict[str, Record] = {}
        self.abroad: dict[str, Record] = {}
        self.peak = 0.0

    def place(self, sums: dict[str, Tensor], sizes: Tensor) -> None:
        """Bet on each family's (probes, buckets, versions) sums, one bucket after another."""
        paths = torch.stack([self._place(f, sums[f.name], sizes) for f in self.probes], 1)
        self.peak = max(self.peak, float((paths + self.stakes).flatten(1).logsumexp(1).max()))

    def evidence(self) -> float:
        """The log of the bets' weighted mean, with the winnings of other ranks."""
        wealth = torch.stack([self._known(family).wealth for family in self.probes])
        return float((wealth + self.stakes).flatten().logsumexp(0))

    def _known(self, family: Probes) -> Record:
        zero = self.scales.new_zeros
        known = Record(zero(()), zero(1), zero(1), zero(2, 3), zero(3, N_SCALES))
        for records in (self.records, self.abroad):
            known = known.plus(records[family.name]) if family.name in records else known
        return known

    def _place(self, family: Probes, sums: Tensor, sizes: Tensor) -> Tensor:
        """(buckets, norms, scales): the log wealth after each bucket."""
        known = self._known(family)
        centred = (sums - sums.mean(2, keepdim=True)).float().nan_to_num_(0, 0, 0)
        own, spread = centred[..., 0], centred.square().mean(2)
        before = known.deviation.float()[:, None] + _earlier(own)
        variance = (known.variance + family.floor + 1e-30).float()[:, None] + spread.cumsum(1)
        slopes = before / variance
        # Each probe's chance of being wrong, if all are, or about the root of their number, or one.
        odds = TRUST / 2 * before * slopes
        chances = [torch.ones_like(odds), (odds - math.log(len(sums)) / 2 - 1).sigmoid()]
        tilts = torch.stack([*chances, odds.softmax(0)]) * slopes
        witness = torch.einsum("kpb,pbv->kbv", tilts, centred).double()
        # Probes that move together would all stake on one error.
        overlap = torch.stack([witness.square().mean(2), (tilts * slopes * spread).sum(1)])
        found, apart = known.overlap[..., None] + overlap.cumsum(2)
        n_rows = (known.n_rows + _earlier(sizes))[:, None]
        trust = n_rows / ((found / (apart + 1e-30)).clamp(min=1)[..., None] * n_rows + self.scales)
        gains = (trust[..., None] * witness[:, :, None]).log_softmax(3)[..., 0]
        gains = (gains + math.log(sums.shape[2])).nan_to_num(0).transpose(0, 1)
        sums_of = [own.double().sum(1), spread.double().sum(1), overlap.sum(2), gains.sum(0)]
        new = Record(sizes.sum(), *sums_of)
        self.records[family.name] = new.plus(old) if (old := self.records.get(family.name)) else new
        return known.wealth + gains.cumsum(0)


def pooled_evidence(bets: Bets | None, ranks: Ranks, counted: list[int]) -> float:
    """The evidence of the ``counted`` ranks, whose rows are independent, so that winnings multiply.

    Alone, it is the peak. Several ranks know their winnings together only now.
    """
    if ranks.size == 1:
        return bets.peak if bets else 0.0
    own = bets.records if bets else {}
    shares = ranks.gather({name: Record(*(x.cpu() for x in one)) for name, one in own.items()})
    found = -math.inf
    if bets and ranks.rank in counted:
        abroad = bets.abroad = dict[str, Record]()
        for rank in set(counted) - {ranks.rank}:
            for name, record in shares[rank].items():
                abroad[name] = record.plus(abroad[name]) if name in abroad else record
        found = bets.evidence()
    return max(ranks.gather(found))


def _earlier(values: Tensor) -> Tensor:
    """The sum of the values before each, along the last axis."""
    return pad(values[..., :-1].cumsum(-1), (1, 0))
