"""What is remembered of a stream's order, in bounded memory: some rows, and sums over runs."""

import torch
from torch import Generator

from torchstein._support.limits import rows_per_piece
from torchstein.data import ordering
from torchstein.data.dependence import Dependence, serial_dependence
from torchstein.data.table import Data, joined

MOST_RUNS = 1024


class History:
    """A uniform sample of the rows so far, and the sums of their codes over runs of equal length.

    Args:
        n_kept: The size of the sample. With 0, as for sentences, it holds only the last batch.

    Attributes:
        sample: The sampled rows, in their order.
    """

    sample: Data

    def __init__(self, n_kept: int) -> None:
        self.n_kept, self.n_rows, self.run_length = n_kept, 0, 1
        self.weight = self.squares = 0.0

    @property
    def size(self) -> float:
        """How many equally weighted rows all rows so far are worth."""
        return self.weight**2 / self.squares if self.squares else float(self.n_rows)

    def update(self, data: Data, generator: Generator) -> None:
        """Add the next complete rows. Those with the smallest random keys are kept."""
        codes, first, self.n_rows = data.codes, self.n_rows, self.n_rows + len(data)
        if data.weights is not None:
            self.weight += float(data.weights.sum())
            self.squares += float(data.weights.square().sum())
        if not self.n_kept:
            self.sample = data
            return
        if not first:
            n_runs = 2 * max(1, min(MOST_RUNS, rows_per_piece(data.n_sites)) // 2)
            self.runs = codes.new_zeros(n_runs, data.n_sites, dtype=torch.long)
            self.sample, self.keys = data.take(slice(0)), codes.new_empty(0, dtype=torch.float64)
        while self.n_rows > len(self.runs) * self.run_length:
            halved = self.runs.unflatten(0, (-1, 2)).sum(1)
            self.runs = torch.cat([halved, torch.zeros_like(halved)])
            self.run_length *= 2
        positions = torch.arange(first, self.n_rows, device=codes.device)
        self.runs = self.runs.index_add(0, positions // self.run_length, codes.long())
        keys = torch.cat([self.keys, self.keys.new_empty(len(data)).uniform_(generator=generator)])
        kept = keys.topk(min(self.n_kept, len(keys)), largest=False).indices.sort().values
        self.keys, self.sample = keys[kept], joined([self.sample, data]).take(kept)

    def dependence(self) -> Dependence | None:
        """Dependence that is too slow to show in one piece of the stream."""
        codes = self.sample.codes
        found = [(serial_dependence(codes), self.n_rows / len(codes))]
        # Sums of sorted rows drift too, and only rows can show that they were sorted.
        if not ordering.is_sorted(codes) and next(ordering.strata(codes), None) is None:
            runs = self.runs[: self.n_rows // self.run_length]
            found.append((serial_dependence(runs), self.run_length))
        return longest(
            *(Dependence(1 + (own.tau - 1) * step, own.memory * step) for own, step in found if own)
        )


def longest(*found: Dependence | None) -> Dependence | None:
    """The dependence with the longest memory, if there is any."""
    return max(filter(None, found), key=lambda dependence: dependence.memory, default=None)
