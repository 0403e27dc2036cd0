"""Functions of the covariates, by which probes weigh the rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchstein.data.covariates import Covariates

#: A label with more levels than this is probed in so many runs of neighbouring levels.
MOST_LEVELS = 32
#: Powers of a covariate are held level beyond this share of the rows at either end.
TAIL = 0.01
PILOT_ROWS = 2**14


class Feature(NamedTuple):
    """A function of one column: its line, an indicator of a run of levels, or a power."""

    column: int
    text: str
    levels: range = range(0)
    power: int = 1


class Features:
    """Features with mean 0 and variance 1 in some first rows. Curves are free of their line.

    Which features there are depends on the columns alone, so all ranks have the same.

    Attributes:
        features: The lines and indicators, and then the squares and the cubes.
        reach: (features,) about the square of what one influential row adds to a sum.
    """

    def __init__(self, covariates: Covariates) -> None:
        self.columns, self.n_used = covariates.columns, covariates.n_used
        self.features = [f for k in range(len(self.columns)) for f in self._lines(k)]
        curved = [
            (k, f)
            for k, f in enumerate(self.features)
            if not (f.levels or self.columns[f.column].lag)
        ]
        self.n_lines = len(self.features)
        for power, word in ((2, "square"), (3, "cube")):
            self.features += [
                Feature(f.column, f"the {word} of {f.text} (a curved effect)", power=power)
                for _, f in curved
            ]
        values = covariates.values[:: -(-len(covariates.values) // PILOT_ROWS)]
        self.curved = torch.tensor([k for k, _ in curved], dtype=torch.long, device=values.device)
        self.source, self.low, self.high = (
            values.new_tensor(
                [(f.column, f.levels.start, f.levels.stop) for f in self.features[: self.n_lines]]
            )
            .view(-1, 3)
            .T
        )
        lines = self._raw(values)
        self.centres = lines.nanmean(0).nan_to_num()
        spreads = (lines - self.centres).square().nanmean(0).sqrt()
        self.scales = torch.where(spreads > 1e-12 * self.centres.abs(), 1 / spreads, 1)
        lines = self._standardised(values)[:, self.curved]
        tail = int(TAIL * len(lines))
        self.ends = lines.sort(0).values[[tail, len(lines) - 1 - tail]]
        self.mixing = _orthonormal(self._powers(lines).double()).float()
        self.reach = self.of(values).square().square().mean(0).clamp(min=1)

    def _lines(self, k: int) -> list[Feature]:
        title, levels = self.columns[k].title, self.columns[k].levels
        title = f"covariate {title}" if title.isdecimal() else title
        if not levels:
            return [Feature(k, title)]
        step = -(-len(levels) // MOST_LEVELS)
        runs = [range(at, min(at + step, len(levels))) for at in range(0, len(levels), step)]
        return [
            Feature(
                k, f"{title} = {levels[run[0]]}" + f" … {levels[run[-1]]}" * (len(run) > 1), run
            )
            for run in runs[len(runs) <= 2 :]
        ]

    def _raw(self, values: Tensor) -> Tensor:
        own = values[:, self.source.long()]
        if not self.high.any():
            return own
        return own.where((self.high == 0) | own.isnan(), (own >= self.low) & (own < self.high))

    def _standardised(self, values: Tensor) -> Tensor:
        """An earlier row that is not known lies at the mean."""
        return (self._raw(values) - self.centres).mul_(self.scales).float().nan_to_num_()

    def _powers(self, lines: Tensor) -> Tensor:
        """(columns, rows, 4): 1, z, z² and z³."""
        held = lines.clamp(*self.ends)
        return torch.stack([torch.ones_like(lines), lines, held.square(), held**3], 2).transpose(
            0, 1
        )

    def of(self, values: Tensor) -> Tensor:
        """(rows, features) in float32, from the values of the covariates."""
        lines = self._standardised(values)
        curves = self._powers(lines[:, self.curved]) @ self.mixing
        return torch.cat([lines, curves.permute(1, 2, 0).flatten(1)], 1)


def _orthonormal(powers: Tensor) -> Tensor:
    """(columns, 4, 2): the mixtures that free each higher power of the lower, by Gram–Schmidt."""
    gram = powers.mT @ powers / powers.shape[1]
    basis = torch.eye(4, dtype=gram.dtype, device=gram.device).repeat(len(gram), 1, 1)
    for k in range(4):
        earlier, own = basis[..., :k], basis[..., k : k + 1]
        own = own - earlier @ (earlier.mT @ gram @ own)
        variance = own.mT @ gram @ own
        # A covariate of two values has no square, and one of three no cube.
        basis[..., k : k + 1] = own * torch.where(variance > 1e-6, variance.rsqrt(), 0)
    return basis[..., 2:]
