"""Populations of independent chains, and the loop that runs them."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.data.table import code_dtype
from torchstein.model import Model
from torchstein.sampling.moves import Exchange

# The most sweeps in one call to the model, between jumps and updates of the progress bar.
STRETCH = 32


class Chains:
    """Chains that make single-site sweeps and nothing else."""

    def __init__(self, model: Model, starts: Tensor, generator: Generator) -> None:
        self.model, self.generator = model, generator
        self.codes = starts.to(code_dtype(model.n_states))

    def run(self, sweeps: int) -> None:
        """Move every chain on."""
        classes = self.model.colour_classes() * sweeps
        self.codes = self.model.resample(self.codes, classes, self.generator)

    def mark(self) -> None:
        """Begin a lag over which mixing will be judged."""

    def obstacle(self) -> str | None:
        """A reason of their own why the chains have not mixed since the mark."""
        return None


class JumpingChains(Chains):
    """Chains that use the family's fastest moves, and its jumps between modes."""

    def run(self, sweeps: int) -> None:
        self.codes = self.model.advance(self.codes, sweeps, self.generator)
        # A jump swaps only two states, so long runs on many states take several.
        for _ in range(max(1, min(sweeps // 4, self.model.n_states - 1))):
            self.codes = self.model.jump(self.codes, self.generator)


class ExchangingChains(JumpingChains):
    """Those chains with exchanges too, for constraints that no single site can change under."""

    def run(self, sweeps: int) -> None:
        super().run(sweeps)
        self.codes = Exchange(sweeps * self.model.n_sites)(self.model, self.codes, self.generator)


def stretches(sweeps: int, longest: int = STRETCH) -> list[int]:
    """Lengths that add up to ``sweeps``.

    >>> stretches(70)
    [32, 32, 6]
    """
    return [min(longest, sweeps - done) for done in range(0, sweeps, longest)]


def run_rows(
    start: Callable[[int], Chains], n_rows: int, cells_per_row: int, lengths: list[int]
) -> Tensor:
    """The last rows of ``n_rows`` chains, which ``start`` makes a piece at a time."""
    sizes, pieces = stretches(n_rows, rows_per_piece(cells_per_row)), []
    stages = product(sizes, range(len(lengths) + 1))
    for size, stage in progress(stages, "sampling", len(sizes) * (len(lengths) + 1)):
        if stage == 0:
            chains = start(size)
        else:
            chains.run(lengths[stage - 1])
        if stage == len(lengths):
            pieces.append(chains.codes)
    return torch.cat(pieces)
