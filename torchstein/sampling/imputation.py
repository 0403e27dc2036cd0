"""Missing values, drawn from the model given the rest of their row."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces, pieces_of
from torchstein._support.randomness import categorical, draw_seed, uniform
from torchstein.data.table import MISSING
from torchstein.model import Model, has_joint
from torchstein.sampling import annealing
from torchstein.sampling.moves import Around, Exchange, Repeated, Short, needs_exchanges

WARM_SWEEPS = 2
MOST_SWEEPS = 128
TRIAL_ROWS = 128
#: A row's completions are listed if they are this few, or if all rows' fit in a working array.
FEW_COMPLETIONS = 8
#: The particles for each row and their sweeps, in each attempt at annealing.
ATTEMPTS = ((16, 32), (16, 128), (32, 256), (64, 1024))
#: Annealing has mixed once all but a few rows' particles are worth this many.
EFFECTIVE_PARTICLES = 4
#: The nanoseconds, by ``Model.sweep_work``, that one attempt may take for one row.
WORK = 2e8


class Completed(NamedTuple):
    """Complete rows, and False if their chains were seen not to reach the conditional law."""

    codes: Tensor
    mixed: bool


class Listing(NamedTuple):
    """Every completion of some rows that have equally many.

    Attributes:
        rows: The rows' positions.
        densities: (rows, completions) log-densities.
        codes: (rows, completions, sites).
    """

    rows: Tensor
    densities: Tensor
    codes: Tensor


def impute(
    model: Model, codes: Tensor, generator: Generator, start: Tensor | None = None
) -> Tensor:
    """The codes of ``complete``, for work that goes on whether or not they have mixed."""
    return complete(model, codes, generator, start).codes


@torch.no_grad()
def complete(
    model: Model, codes: Tensor, generator: Generator, start: Tensor | None = None
) -> Completed:
    """``codes`` with each missing value drawn from μ(missing sites | observed sites).

    A row with few completions is drawn exactly. The others get sweeps, and where those stick,
    annealing or exchanges. With ``start``, an earlier completion of the same rows, a few sweeps
    go on from there. A family's own ``fast_impute(codes, generator)`` replaces the chains.
    """
    incomplete = (codes.amin(1) == MISSING).nonzero()[:, 0]
    result, mixed = codes.clone(), True
    for rows in pieces_of(incomplete, model):
        if len(rows) and start is None and not model.costly:
            most = max(FEW_COMPLETIONS, rows_per_piece(len(incomplete) * model.n_sites))
            result[rows] = _from_lists(model.at(rows), codes[rows], most, generator)
            rows = rows[result[rows].amin(1) == MISSING]
        if not len(rows):
            continue
        holed = codes.index_select(0, rows)
        if own := getattr(model, "fast_impute", None):
            result[rows] = own(holed, generator)
        elif start is not None:
            earlier = start.index_select(0, rows).to(codes.dtype).maximum(holed)
            sweeps = model.colour_classes() * WARM_SWEEPS
            drawn = model.at(rows).refill(earlier, holed == MISSING, sweeps, generator)
            result.index_copy_(0, rows, drawn)
        else:
            result[rows], done = _by_chains(model.at(rows), holed, generator)
            mixed &= done
    return Completed(result, mixed)


def completions(model: Model, codes: Tensor, most: float) -> Iterator[Listing]:
    """The rows that have at most ``most`` completions, a piece at a time."""
    sizes = torch.where(codes == MISSING, torch.tensor(model.cardinalities, device=codes.device), 1)
    counts = sizes.double().prod(1)
    for count in map(int, counts[counts <= most].unique()):
        alike, numbers = (counts == count).nonzero()[:, 0], torch.arange(count, device=codes.device)
        for rows in alike.split(rows_per_piece(count * model.n_sites * model.n_states)):
            own, sites = sizes[rows].topk(min(count.bit_length() - 1, model.n_sites))
            # Where all sites have as many states, one table of digits serves every row.
            own = (own[:1] if (own == own[0]).all() else own)[:, None]
            digits = (numbers[:, None] // (own.cumprod(2) // own) % own).to(codes.dtype)
            filled = codes[rows, None].clamp(min=0).repeat(1, count, 1)
            filled.scatter_add_(2, *torch.broadcast_tensors(sites[:, None], digits))
            densities = model.at(rows.repeat_interleave(count)).log_density(filled.flatten(0, 1))
            yield Listing(rows, densities.view(-1, count), filled)


def _from_lists(model: Model, codes: Tensor, most: int, generator: Generator) -> Tensor:
    """Complete the rows that have at most ``most`` completions, where their odds are known."""
    result = codes.clone()
    for rows, densities, filled in completions(model, codes, most):
        known = densities.amax(1).isfinite().nonzero()[:, 0]
        result[rows[known]] = filled[known, categorical(densities[known], generator)]
    return result


def _by_chains(model: Model, holed: Tensor, generator: Generator) -> Completed:
    free = holed == MISSING
    starts = model.initial_codes(len(holed), generator).to(holed.dtype).where(free, holed)
    if model.costly or not has_joint(model):
        return _by_sweeps(model, starts, free, generator)._replace(mixed=True)
    if _density(model, annealing.hot_particles(model, holed, 1, generator).codes[0]).isinf().any():
        return _by_exchanges(model, starts, free, generator)
    swept = _by_sweeps(model, starts, free, generator)
    if not swept.mixed and needs_exchanges(model.typical(), swept.codes[:TRIAL_ROWS], generator):
        swept = _by_exchanges(model, swept.codes, free, generator)
    return swept if swept.mixed else _by_annealing(model, holed, swept.codes, generator)


def _density(model: Model, codes: Tensor) -> Tensor:
    return in_pieces(model.typical().log_density, codes, model.n_sites * model.n_states)


def _by_sweeps(model: Model, chain: Tensor, free: Tensor, generator: Generator) -> Completed:
    """Two chains share their random numbers until they all but meet, and one then runs on."""
    sizes = torch.tensor(model.cardinalities, device=chain.device)
    other = ((chain + 1) % sizes).to(chain.dtype).where(free, chain)
    seed, classes = draw_seed(generator), model.colour_classes()
    sources = [Generator(chain.device).manual_seed(seed) for _ in range(2)]
    n_sweeps, streak, met = 0, torch.zeros_like(chain, dtype=torch.int16), False
    while n_sweeps < MOST_SWEEPS and not met:
        before, chain = chain, model.refill(chain, free, classes, sources[0])
        other = model.refill(other, free, classes, sources[1])
        n_sweeps, differ = n_sweeps + 2, chain != other
        # Among many missing values a few always differ. They count as memory only if they
        # stay the same few, or are many beside those that a sweep changes.
        streak = (streak + 1) * differ
        many = 2 * differ.sum(1) > (chain != before).sum(1)
        met = int((many | (4 * streak.amax(1) > n_sweeps)).sum()) <= len(chain) // 100
    return Completed(model.refill(chain, free, classes * n_sweeps, generator), met)


def _by_annealing(model: Model, holed: Tensor, swept: Tensor, generator: Generator) -> Completed:
    """Each row's particles are the proposals of an independence sampler, which weighs the modes."""
    result, ladder = Completed(swept, False), None
    for n_particles, sweeps in ATTEMPTS:
        if result.mixed or (ladder and n_particles * sweeps * model.sweep_work() > WORK):
            break
        hot = annealing.hot_particles(model, holed, n_particles, generator)
        ladder = ladder or annealing.measure_ladder(model, holed, hot.codes, generator)
        codes, weights = annealing.cool(model, holed, hot, ladder.rungs(sweeps), generator)
        chain, held = codes[0], weights[0]
        for offered, weight in zip(codes[1:], weights[1:], strict=True):
            accept = uniform(held.shape, generator) < (weight - held).exp()
            chain, held = offered.where(accept[:, None], chain), weight.where(accept, held)
        few = ~(weights.softmax(0).square().sum(0) * EFFECTIVE_PARTICLES <= 1)
        result = Completed(chain, int(few.sum()) <= len(holed) // 50)
    return result


def _by_exchanges(model: Model, starts: Tensor, free: Tensor, generator: Generator) -> Completed:
    """Under constraints, run two chains until each is as far from its past as from the other."""
    others = model.initial_codes(len(starts), generator).to(starts.dtype).where(free, starts)
    chains, free = torch.cat([starts, others]), free.repeat(2, 1)
    for _ in range(MOST_SWEEPS):
        if not len(lost := _density(model, chains).isneginf().nonzero()[:, 0]):
            break
        fresh = model.initial_codes(len(lost), generator).to(chains.dtype)
        offered = fresh.where(free[lost], chains[lost])
        chains[lost] = model.at(lost).refill(offered, free[lost], model.colour_classes(), generator)
    step = Around(Short(), Exchange(int(free.sum(1).max())))
    for times in (2, 8, 32):
        before, chains = chains, Repeated(step, times)(model, chains, generator, free)
        first, second = chains.chunk(2)
        changed, apart = (chains != before).sum(0) / 2, (first != second).sum(0)
        each = (changed >= apart / 2 - 2).all()
        if mixed := bool(each and changed.sum() >= 0.9 * apart.sum()):
            break
    return Completed(Repeated(step, 2 * times)(model, first, generator, free.chunk(2)[0]), mixed)
