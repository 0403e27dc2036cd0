"""Parallel tempering, with a ladder of replicas for each row so that rows stay independent.

Swaps alternate between even and odd rungs (Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022).
"""

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import uniform
from torchstein.model import Model
from torchstein.sampling.chains import Chains, stretches
from torchstein.sampling.mixing import MixingError

MAX_RUNGS = 64
_SWEEPS_PER_SWAP = 4
# The share of the coldest replicas that may go a whole lag without reaching the hottest rung.
_MOST_STALE = 0.6
# Not zero, so that hard zeros stay impossible.
_HOTTEST = 1e-6
# Rungs this many standard deviations of the energy apart swap about half of the time.
_SPACING = 1.0


def find_ladder(model: Model, generator: Generator, n_chains: int = 64) -> Tensor:
    """Inverse temperatures from about 0 up to 1, spaced by the energy's spread while cooling."""
    codes, classes = model.initial_codes(n_chains, generator), model.colour_classes()
    ladder = [_HOTTEST]
    while ladder[-1] < 1:
        if len(ladder) == MAX_RUNGS:
            raise MixingError(
                f"the chains did not mix, and tempering would need more than {MAX_RUNGS} "
                "temperatures for a model this large and cold; sweeps=n gives unchecked rows"
            )
        beta = torch.full((n_chains,), ladder[-1], dtype=model.dtype, device=model.device)
        codes = model.resample(codes, classes * 16, generator, beta)
        energy = model.log_density(codes)
        energy = energy[energy.isfinite()]
        spread = float(energy.std()) if len(energy) > 1 else 0.0
        ladder.append(min(1.0, ladder[-1] + _SPACING / max(spread, 2.0)))
    return torch.tensor(ladder, dtype=model.dtype, device=model.device)


class Ladders(Chains):
    """Replicas of each chain at every temperature. ``codes`` holds the coldest.

    Attributes:
        replicas: (rungs, rows, sites), hottest first.
        stale: (rungs, rows): whether a replica has stayed off the hottest rung since the mark.
    """

    def __init__(self, model: Model, starts: Tensor, generator: Generator, ladder: Tensor) -> None:
        super().__init__(model, starts, generator)
        self.ladder, self.parity = ladder, 0
        self.replicas = self.codes.repeat(len(ladder), 1, 1)
        self.mark()

    def run(self, sweeps: int) -> None:
        model, shape = self.model, self.replicas.shape
        classes, beta = model.colour_classes(), self.ladder.repeat_interleave(shape[1])
        for length in stretches(sweeps, _SWEEPS_PER_SWAP):
            self._swap()
            rows = model.resample(
                self.replicas.flatten(0, 1), classes * length, self.generator, beta
            )
            self.replicas = rows.reshape(shape)
            self.replicas[-1] = self.codes = model.jump(self.replicas[-1], self.generator)
            self.stale[0] = False

    def mark(self) -> None:
        self.stale = torch.ones_like(self.replicas[..., 0], dtype=torch.bool)

    def obstacle(self) -> str | None:
        """Cold replicas that only swap among themselves look mixed, and are not."""
        share = float(self.stale[-1].float().mean())
        return f"{share:.0%} of them never melted" if share > _MOST_STALE else None

    def _swap(self) -> None:
        (n_rungs, n_rows), device = self.stale.shape, self.stale.device
        rows = self.replicas.flatten(0, 1)
        density = self.model.log_density(rows).view(n_rungs, n_rows)
        self.parity ^= 1
        hot, cold = slice(self.parity, -1, 2), slice(self.parity + 1, None, 2)
        gain = (self.ladder[cold] - self.ladder[hot])[:, None] * (density[hot] - density[cold])
        accept = gain.isfinite() & (uniform(gain.shape, self.generator) < gain.exp())
        source = torch.arange(len(rows), device=device).view(n_rungs, n_rows)
        source[hot] += n_rows * accept
        source[cold] -= n_rows * accept
        self.replicas = rows.index_select(0, source.flatten()).view_as(self.replicas)
        self.stale = self.stale.take(source)
