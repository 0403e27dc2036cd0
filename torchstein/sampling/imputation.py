"""Missing values, drawn from the model given the rest of their row."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import pieces_of
from torchstein._support.randomness import categorical, draw_seed
from torchstein.data.table import MISSING
from torchstein.model import Model

WARM_SWEEPS = 2
MOST_SWEEPS = 500
#: A row's completions are listed if they are this few, or if all rows' fit in a working array.
FEW_COMPLETIONS = 8


@torch.no_grad()
def impute(
    model: Model, codes: Tensor, generator: Generator, start: Tensor | None = None
) -> Tensor:
    """``codes`` with each missing value drawn from μ(missing sites | observed sites).

    A row with few completions is drawn exactly, since chains can stick in a cold model. For the
    others, two chains share their random numbers until they all but meet, which shows how long a
    start is remembered, and one then runs twice as long again. With ``start``, an earlier
    completion of the same rows, a few sweeps go on from there.
    A family's own ``fast_impute(codes, generator)`` replaces the chains.
    """
    incomplete = (codes == MISSING).any(1).nonzero()[:, 0]
    result = codes.clone()
    for rows in pieces_of(incomplete, model):
        if len(rows) and start is None and not model.costly:
            most = max(FEW_COMPLETIONS, rows_per_piece(len(incomplete) * model.n_sites))
            result[rows] = _from_lists(model, codes[rows].long(), most, generator).to(codes.dtype)
            rows = rows[(result[rows] == MISSING).any(1)]
        if len(rows) and (own := getattr(model, "fast_impute", None)):
            result[rows] = own(codes[rows], generator)
        elif len(rows):
            earlier = None if start is None else start[rows]
            result[rows] = _complete(model, codes[rows].long(), generator, earlier).to(codes.dtype)
    return result


def _from_lists(model: Model, codes: Tensor, most: int, generator: Generator) -> Tensor:
    """Complete the rows that have at most ``most`` completions, where their odds are known."""
    sizes = torch.where(codes == MISSING, torch.tensor(model.cardinalities, device=codes.device), 1)
    counts, result = sizes.double().prod(1), codes.clone()
    listed = (counts <= most).nonzero()[:, 0]
    if not len(listed):
        return result
    width = int(counts[listed].max())
    for rows in listed.split(rows_per_piece(width * model.n_sites * model.n_states)):
        numbers = torch.arange(width, device=codes.device)
        owners, numbers = (numbers < counts[rows, None]).nonzero().T
        own = sizes[rows]
        digits = numbers[:, None] // (own.cumprod(1) // own)[owners] % own[owners]
        completions = codes[rows].clamp(min=0)[owners] + digits
        densities = model.log_density(completions)
        table = densities.new_full((len(rows), width), -torch.inf)
        table[owners, numbers] = densities
        known = table.amax(1).isfinite()
        chosen = known[owners] & (numbers == categorical(table, generator)[owners])
        result[rows[owners[chosen]]] = completions[chosen]
    return result


def _sweeper(model: Model, missing: Tensor) -> Callable[[Tensor, int, Generator], Tensor]:
    """``(codes, sweeps, generator)`` to codes, by the family's ``fast_redraw`` if it has one."""
    own = getattr(model, "fast_redraw", None)
    if fast := own and own(missing):
        return fast
    steps = []
    for sites in model.colour_classes():
        rows = missing[:, sites].any(1).nonzero()[:, 0]
        if len(rows):
            steps.append((rows, sites, missing[rows[:, None], sites]))

    def sweep(chain: Tensor, sweeps: int, source: Generator) -> Tensor:
        for rows, sites, free in steps * sweeps:
            current = chain[rows]
            drawn = categorical(model.logits(current, sites), source)
            chain[rows[:, None], sites] = torch.where(free, drawn, current[:, sites])
        return chain

    return sweep


def _complete(model: Model, codes: Tensor, generator: Generator, start: Tensor | None) -> Tensor:
    missing = codes == MISSING
    sweep = _sweeper(model, missing)
    if start is not None:
        chain, n_sweeps = torch.where(missing, start, codes), WARM_SWEEPS
    else:
        chain = torch.where(missing, model.initial_codes(len(codes), generator), codes)
        sizes = torch.tensor(model.cardinalities, device=codes.device)
        other = torch.where(missing, (chain + 1) % sizes, codes)
        seed = draw_seed(generator)
        sources = [Generator(codes.device).manual_seed(seed) for _ in range(2)]
        n_sweeps, streak, apart = 0, torch.zeros_like(codes, dtype=torch.int16), len(codes)
        while n_sweeps < MOST_SWEEPS and apart > len(codes) // 100:
            before = chain.clone()
            chain, other = sweep(chain, 1, sources[0]), sweep(other, 1, sources[1])
            n_sweeps, differ = n_sweeps + 2, chain != other
            # Among many missing values a few always differ. They count as memory only if they
            # stay the same few, or are many beside those that a sweep changes.
            streak = (streak + 1) * differ
            many = 2 * differ.sum(1) > (chain != before).sum(1)
            apart = int((many | (4 * streak.amax(1) > n_sweeps)).sum())
    return sweep(chain, n_sweeps, generator)
