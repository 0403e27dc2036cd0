"""Bets on the weights of modes, which the copies of a row seldom leave.

A row and its image under a reversible move are exchangeable. A move that crosses between modes
is dear, so only the first few rows of each bucket make it, and only many at a time.
"""

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from torchstein._support.limits import rows_per_piece
from torchstein.goodness.anytime.bets import Bets
from torchstein.goodness.tails.crossings import FEWEST_ROWS, affordable_rows
from torchstein.model import Model
from torchstein.probes.base import Weights
from torchstein.probes.whole_row import Summaries
from torchstein.sampling.mixing import indicators
from torchstein.sampling.survey import Survey

#: The share of the false alarms that these bets may use.
FAR_SHARE = 0.1
WEIGHTS = {"mode": Weights(many=1, one=2), "site": Weights(many=0.5, one=0.5)}
N_TOGETHER = 64


class FarBets:
    """Rows that wait for the far move of ``survey``, and the bets on those that have made it."""

    def __init__(self, model: Model, survey: Survey) -> None:
        self.model, self.survey, self.waiting = model, survey, list[Tensor]()
        self.per_bucket = affordable_rows(model, survey) // FEWEST_ROWS
        any_row = torch.zeros(1, model.n_sites, dtype=torch.long, device=model.device)
        kinds = self._features(any_row).items()
        self.bets = Bets([Summaries(WEIGHTS[k], model, k, x) for k, x in kinds], model.device)

    def add(self, codes: Tensor, buckets: Tensor) -> None:
        """Keep the first rows of each bucket. ``buckets`` is sorted."""
        ranks = torch.arange(len(codes), device=codes.device) - torch.searchsorted(buckets, buckets)
        self.waiting.append(codes[ranks < self.per_bucket])

    def settle(self, generator: Generator, *, rest: bool) -> None:
        """Move the rows and bet on each, if there are enough or they are the ``rest``."""
        assert self.survey.far
        if sum(map(len, self.waiting)) < (1 if rest else N_TOGETHER):
            return
        model, rows, self.waiting = self.model, torch.cat(self.waiting), []
        for codes in rows.split(rows_per_piece(8 * model.n_sites * model.n_states)):
            before, after = map(self._features, (codes, self.survey.far(model, codes, generator)))
            sums = {kind: torch.stack([before[kind].T, after[kind].T], 2) for kind in before}
            self.bets.place(sums, codes.new_ones(len(codes), dtype=torch.float64))

    def _features(self, codes: Tensor) -> dict[str, Tensor]:
        found = {"site": indicators(codes, self.model.n_states).float()}
        if modes := self.survey.modes:
            found["mode"] = one_hot(modes.of(self.model, codes), len(modes.examples)).float()
        return found
