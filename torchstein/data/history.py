"""What is remembered of a stream's order, in bounded memory: some rows, and sums over runs."""

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data import ordering
from torchstein.data.dependence import Dependence, serial_dependence

MOST_RUNS = 1024


class History:
    """A uniform sample of the rows so far, and the sums of their codes over runs of equal length.

    Attributes:
        codes: The sampled rows, in their order.
        marks: The number that each of them came with.
    """

    def __init__(self, n_kept: int, like: Tensor) -> None:
        self.n_kept, self.n_rows, self.run_length = n_kept, 0, 1
        self.codes = like.new_empty(0, like.shape[1])
        self.marks = like.new_empty(0, dtype=torch.long)
        self.keys = like.new_empty(0, dtype=torch.float64)
        n_runs = 2 * max(1, min(MOST_RUNS, rows_per_piece(like.shape[1])) // 2)
        self.runs = like.new_zeros(n_runs, like.shape[1], dtype=torch.long)

    def update(self, codes: Tensor, marks: Tensor, generator: Generator) -> None:
        """Add the next complete rows. Those with the smallest random keys are kept."""
        positions = torch.arange(self.n_rows, self.n_rows + len(codes), device=codes.device)
        self.n_rows += len(codes)
        while self.n_rows > len(self.runs) * self.run_length:
            halved = self.runs.unflatten(0, (-1, 2)).sum(1)
            self.runs = torch.cat([halved, torch.zeros_like(halved)])
            self.run_length *= 2
        self.runs = self.runs.index_add(0, positions // self.run_length, codes.long())
        fresh = self.keys.new_empty(len(codes)).uniform_(generator=generator)
        keys = torch.cat([self.keys, fresh])
        kept = keys.topk(min(self.n_kept, len(keys)), largest=False).indices.sort().values
        self.keys, self.marks = keys[kept], torch.cat([self.marks, marks])[kept]
        self.codes = torch.cat([self.codes, codes])[kept]

    def dependence(self) -> Dependence | None:
        """Dependence that is too slow to show in one piece of the stream."""
        found = [(serial_dependence(self.codes), self.n_rows / len(self.codes))]
        # Sums of sorted rows drift too, and only rows can show that they were sorted.
        if not ordering.is_sorted(self.codes) and next(ordering.strata(self.codes), None) is None:
            runs = self.runs[: self.n_rows // self.run_length]
            found.append((serial_dependence(runs), self.run_length))
        return longest(
            *(Dependence(1 + (own.tau - 1) * step, own.memory * step) for own, step in found if own)
        )


def longest(*found: Dependence | None) -> Dependence | None:
    """The dependence with the longest memory, if there is any."""
    return max(filter(None, found), key=lambda dependence: dependence.memory, default=None)
