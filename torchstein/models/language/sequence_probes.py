"""What is measured on every token of a sequence, and on fresh draws after the same prefix."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from torchstein.models.language.probes import Vocabulary
from torchstein.probes.ratios import RATIO

_TAILS = (0.01, 0.02, 0.05, 0.1, 0.2)
_RANKS = (1, 5, 10, 20, 50, 100, 1000)
#: Stretches are counted from the prompt, since a sequence's length depends on what was drawn.
_STRETCHES = (0, 1, 4, 16, 64, 256)
_RECENT = 8
_MOST_LAGS = 32
#: Other decoders, whose likelihood ratios are probes. They add a multiple of a token's
#: log-probability to its logit, or an amount if it is a repeat, or if it lies beyond a cut.
_SHARPENINGS = (-0.3, -0.12, -0.05, -0.02, 0.02, 0.05, 0.12, 0.3)
_PENALTIES = (-3.0, -1.0, -0.3, 0.5)
_CUT = -10.0
#: The most probes of a kind that counts each of some tokens, or each in some context.
_MOST_COUNTS = 512


class Tokens(NamedTuple):
    """Tested tokens. The fields from ``tokens`` on are (n, versions), with the data first.

    Attributes:
        rows: (n,) the sequence of each.
        sites: (n,) its position there.
        steps: (n,) how many tokens were drawn before it.
        earlier: (n, lags) the tokens before it, nearest first, and -1 before the start.
        tokens: The token, and fresh draws.
        log_chances: Their log-probabilities.
        ranks: How many tokens are likelier.
        tails: The mass of the tokens that are no likelier.
        ages: How many places back each was last seen, or 0.
        echoes: Whether each has followed the token before it already.
    """

    rows: Tensor
    sites: Tensor
    steps: Tensor
    earlier: Tensor
    tokens: Tensor
    log_chances: Tensor
    ranks: Tensor
    tails: Tensor
    ages: Tensor
    echoes: Tensor


class Past:
    """What came before the tokens at (n,) ``sites`` of (n, width) ``sequences``."""

    def __init__(self, sequences: Tensor, sites: Tensor, size: int) -> None:
        self.sequences, self.sites = sequences, sites[:, None]
        places = torch.arange(1, sequences.shape[1] + 1, device=sites.device, dtype=torch.int32)
        self.places = places * (places <= self.sites)
        back = self.sites - torch.arange(1, _MOST_LAGS + 1, device=sites.device)
        self.earlier = sequences.gather(1, back.relu()).where(back >= 0, -1)
        self.last = self._latest(self.places, size)

    def distinct(self) -> Tensor:
        """(n, width): each earlier token once, and otherwise -1."""
        is_latest = self.last.gather(1, self.sequences) == self.places
        return self.sequences.where(is_latest & (self.places > 0), -1)

    def ages(self, tokens: Tensor) -> Tensor:
        """``Tokens.ages``."""
        last = self.last.gather(1, tokens)
        return (self.sites + 1 - last) * (last > 0)

    def echoes(self, tokens: Tensor) -> Tensor:
        """``Tokens.echoes``."""
        follows = self.sequences.roll(1, 1) == self.earlier[:, :1]
        return self._latest(self.places * follows, self.last.shape[1]).gather(1, tokens) > 1

    def _latest(self, places: Tensor, size: int) -> Tensor:
        return places.new_zeros(len(places), size).scatter_reduce_(
            1, self.sequences, places, "amax"
        )


class SequenceProbes:
    """Sums over each sequence's tokens, with the names that findings give them.

    Args:
        labels: What each token is called.
        sites: The names of the positions, if each has a meaning of its own.
        vocabulary: What is known of the tokens of a language.
    """

    def __init__(
        self, labels: Sequence[str], sites: Sequence[str] = (), vocabulary: Vocabulary | None = None
    ) -> None:
        size = len(labels)
        self.size, self.vocabulary = size, vocabulary
        self.ranks = [rank for rank in _RANKS if rank < size]
        self.n_lags = min(_MOST_LAGS, len(sites) - 1) if sites else 1
        counted = torch.tensor((vocabulary.commonest if vocabulary else range(size))[:_MOST_COUNTS])
        self.counts = torch.full((size,), -1).index_put_((counted,), torch.arange(len(counted)))
        spans = [
            "the first token",
            *(f"tokens {a + 1} to {b}" for a, b in pairwise(_STRETCHES[1:])),
        ]
        lags = range(1, self.n_lags + 1)
        self.names = {
            "confidence": ["the log-probability of the tokens"],
            "tail": [f"the number of tokens from the least likely {cut:.0%}" for cut in _TAILS],
            "rank": [f"the number of tokens beyond rank {rank:,}" for rank in self.ranks],
            "position": [f"the log-probability of {span}" for span in [*spans, "later tokens"]],
            "repetition": [
                "the number of tokens that repeat an earlier one",
                f"the number of tokens that repeat one of the last {_RECENT}",
                "the number of pairs of tokens that repeat an earlier pair",
                *(f"the number of tokens that equal the one at lag {lag}" for lag in lags),
            ],
            "token": [f"the count of {labels[token]}" for token in counted.tolist()],
        }
        others = len(_SHARPENINGS) + len(_PENALTIES) + len(_TAILS) + len(self.ranks)
        self.names[RATIO] = ["the log-likelihood ratio of another decoder"] * others
        if size**2 <= _MOST_COUNTS:
            self.names["transition"] = [
                f"the count of {second} after {first}" for first in labels for second in labels
            ]
        if 0 < len(sites) * size <= 2 * _MOST_COUNTS:
            self.names["state"] = [
                f"the share of {label} at site {site}" for site in sites for label in labels
            ]
        self.names |= vocabulary.names("the count") if vocabulary else {}
        self.names = {kind: names for kind, names in self.names.items() if names}

    def empty(self, n_rows: int, n_versions: int, device: torch.device) -> dict[str, Tensor]:
        """For each kind, (rows, versions, probes) zeros."""
        return {
            kind: torch.zeros(n_rows, n_versions, len(names), device=device)
            for kind, names in self.names.items()
        }

    def add(self, sums: dict[str, Tensor], at: Tokens) -> None:
        """Add these tokens to the sums of their rows."""
        own, tokens, ages = at.log_chances[..., None], at.tokens, at.ages[..., None]
        stretch = torch.bucketize(at.steps, at.steps.new_tensor(_STRETCHES), right=True) - 1
        repeats = [ages > 0, (ages > 0) & (ages <= _RECENT), at.echoes[..., None]]
        repeats.append(tokens[..., None] == at.earlier[:, None, : self.n_lags])
        values = {
            "confidence": own,
            "tail": at.tails[..., None] <= own.new_tensor(_TAILS),
            "rank": at.ranks[..., None] >= at.ranks.new_tensor(self.ranks),
            "repetition": torch.cat(repeats, 2),
        } | (self.vocabulary.measure(tokens) if self.vocabulary else {})
        smooth = own * own.new_tensor(_SHARPENINGS), repeats[0] * own.new_tensor(_PENALTIES)
        tilts = torch.cat([*smooth, _CUT * values["tail"], _CUT * values["rank"]], 2)
        # A token's versions stand in for its law, and all of them alike.
        values[RATIO] = tilts.log_softmax(1) + math.log(tokens.shape[1])
        for kind in values.keys() & sums.keys():
            sums[kind].index_add_(0, at.rows, values[kind].to(sums[kind].dtype))
        # In these kinds a token adds to one probe at most, and to none at a negative index.
        single: dict[str, tuple[Tensor, Tensor | int]] = {
            "position": (stretch[:, None].expand_as(tokens), at.log_chances),
            "token": (self.counts.to(tokens.device)[tokens], 1),
            "transition": (at.earlier[:, :1] * self.size + tokens, 1),
            "state": (at.sites[:, None] * self.size + tokens, 1),
        }
        versions = torch.arange(tokens.shape[1], device=tokens.device)
        cells = at.rows[:, None] * len(versions) + versions
        for kind in single.keys() & sums.keys():
            (index, value), total = single[kind], sums[kind]
            flat, value = cells * total.shape[2] + index.relu(), value * (index >= 0)
            total.view(-1).index_add_(0, flat.flatten(), value.flatten().to(total.dtype))
