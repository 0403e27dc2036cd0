"""Sums that are out of exact reach, between two runs of annealing.

Cooling from uniform rows is too low on average, and heating from the model's own rows is too high
(Grosse, Ghahramani and Adams, 2015). Longer runs close the gap.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein._support.randomness import categorical
from torchstein.data.table import MISSING
from torchstein.model import Model
from torchstein.sampling import annealing
from torchstein.sampling.annealing import Particles
from torchstein.sampling.mixing import MixingError

#: The chance that one end of one bracket is wrong. A likelihood has up to four such ends.
RISK = 0.0025
#: Particles are averaged in this many groups, whose scatter gives the error.
GROUPS = 8
#: The particles for log Z, and the fewest for each row with missing values.
MOST_PARTICLES, FEWEST_PARTICLES = 128, 16
FIRST_SWEEPS = 64
#: A bracket of so many nats is enough to check a ranking, and starts with a shorter run.
ROUGH = 1.0
#: The nanoseconds, by ``Model.sweep_work``, that the longest run may take by default.
WORK = 3e10
#: The rows that are tried, to count those that hard zeros allow.
COUNTED_ROWS = 2**16


class Bracket(NamedTuple):
    """(rows,) estimates of log sums, and bounds on their weighted mean."""

    values: Tensor
    low: float
    high: float


def bracket(
    model: Model,
    holed: Tensor,
    shares: Tensor,
    generator: Generator,
    *,
    tolerance: float,
    max_sweeps: int | None,
    effort: float = 1.0,
    seen: Tensor | None = None,
) -> Bracket:
    """Anneal for longer and longer, until the bounds are ``tolerance`` apart or the work is spent.

    Args:
        model: The law.
        holed: (rows, sites) codes, whose completions are summed over.
        shares: (rows,) weights that add up to at most 1.
        generator: The source of randomness.
        tolerance: The width that is narrow enough.
        max_sweeps: The length of the longest run. By default, what ``WORK`` allows.
        effort: The share of ``WORK`` to spend. Below 1, too little of it is an error.
        seen: For the blank row, possible rows of the data. Heating them too widens the bounds
            if they lie in a mode that cooling does not find.
    """
    n_particles = GROUPS * (max(FEWEST_PARTICLES, MOST_PARTICLES // len(holed)) // GROUPS)
    affordable = effort * WORK / (2 * n_particles * len(holed) * model.sweep_work())
    if effort < 1 and affordable < FIRST_SWEEPS:
        raise MixingError("annealing would take more work than was allowed")
    longest = max_sweeps or min(2**16, max(FIRST_SWEEPS, int(affordable)))
    sweeps = min(FIRST_SWEEPS if tolerance < ROUGH else FIRST_SWEEPS // 4, longest)
    ladder = annealing.EVEN
    while True:
        hot, error = _hot_end(model.typical(), holed, n_particles, generator, seen)
        exchanges = model.n_sites // 2 if error.any() else 0
        # Measuring a ladder costs as much as the first run, which is often enough.
        if ladder is annealing.EVEN and (sweeps > FIRST_SWEEPS or sweeps == longest):
            ladder = annealing.measure_ladder(model, holed, hot.codes, generator, exchanges)
        betas = ladder.rungs(sweeps)
        cold = annealing.cool(model, holed, hot, betas, generator, exchanges)
        starts = annealing.resampled(cold, n_particles, generator)
        if seen is not None and len(seen):
            shape = (n_particles // 2,)
            picks = torch.randint(len(seen), shape, generator=generator, device=seen.device)
            settling = [1.0] * (sweeps // 8 + 2)
            settled, _ = annealing.carry(
                model, holed, seen[picks, None], settling, generator, exchanges
            )
            starts = torch.cat([starts[: n_particles // 2], settled.to(starts.dtype)])
        _, heating = annealing.carry(model, holed, starts, betas[::-1], generator, exchanges)
        heating = heating - hot.log_weights
        sources = heating.chunk(2) if seen is not None and len(seen) else (heating,)
        # Halfway between the runs, their errors cancel (Meng and Wong, 1996).
        values = _log_mean(cold.log_weights / 2) - _log_mean(sources[0] / 2)
        if not values.isfinite().all():
            raise MixingError(
                "annealing found no possible completion of some rows, so their likelihood is "
                "unknown; the model's hard zeros rule out all of them, or nearly all"
            )
        slack = float(3 * (error * shares).norm() + error.square() @ shares)
        middle = float(values @ shares)
        low = min(middle, _lower_bound(cold.log_weights, shares)) - slack
        high = max(middle, *(-_lower_bound(source, shares) for source in sources)) + slack
        if high - low <= tolerance + 2 * slack or sweeps == longest:
            return Bracket(values, low, high)
        # The width falls as the root of the sweeps. A last run should not be barely longer.
        sweeps = int(sweeps * min(8, max(2, 1.3 * ((high - low) / tolerance) ** 2)))
        sweeps = longest if 3 * sweeps > longest else sweeps


def _log_mean(values: Tensor) -> Tensor:
    return values.logsumexp(0) - math.log(len(values))


def _lower_bound(log_weights: Tensor, shares: Tensor) -> float:
    """By Jensen's inequality, the log of a group's mean weight is too low on average."""
    from scipy.special import stdtrit

    groups = _log_mean(log_weights.unflatten(0, (-1, GROUPS))) @ shares
    error = groups.std() / math.sqrt(GROUPS)
    return float((groups.mean() + stdtrit(GROUPS - 1, RISK) * error).nan_to_num(-math.inf))


def _hot_end(
    model: Model, holed: Tensor, n_particles: int, generator: Generator, seen: Tensor | None
) -> tuple[Particles, Tensor]:
    """Uniform possible completions, weighted by their number, and the error of its log.

    With hard zeros the number is estimated, from independent sites with the margins of ``seen``.
    """
    cells = model.n_sites * model.n_states
    hot = annealing.hot_particles(model, holed, n_particles, generator)
    if in_pieces(model.log_density, hot.codes.flatten(0, 1), cells).isfinite().all():
        return hot, hot.log_weights.new_zeros(len(holed))
    states = torch.arange(model.n_states, device=holed.device)
    present = states < holed.new_tensor(model.cardinalities, dtype=torch.long)[:, None]
    logits = present.double()
    if seen is not None and len(seen):
        # Hot rows have forgotten all but the constraints.
        betas, exchanges = [1e-6] * 16, model.n_sites // 2
        heated = annealing.carry(model, holed, seen[:, None], betas, generator, exchanges)[0][:, 0]
        logits += torch.stack([(heated == state).sum(0) for state in states], 1)
    logits = logits.log().log_softmax(1)
    n_tries = max(4 * n_particles, min(COUNTED_ROWS, 16 * rows_per_piece(cells)) // len(holed))
    drawn = categorical(logits.expand(n_tries, len(holed), -1, -1), generator)
    missing = holed == MISSING
    chance = logits.T.gather(0, drawn.flatten(0, 1)).view_as(drawn).where(missing, 0).sum(2)
    codes = drawn.to(holed.dtype).where(missing, holed)
    possible = in_pieces(model.log_density, codes.flatten(0, 1), cells).isfinite().view_as(chance)
    weights = (-chance).where(possible, -torch.inf)
    effective = weights.softmax(0).square().sum(0).reciprocal()
    if not (effective >= GROUPS).all():
        raise MixingError(
            "the model's hard zeros allow too few rows for annealing to count them; "
            "give it a log_z method, or log_factors on a narrow graph"
        )
    starts = annealing.resampled(Particles(codes, weights), n_particles, generator)
    error = (1 / effective - 1 / n_tries).clamp(min=0).sqrt()
    return Particles(starts, _log_mean(weights).expand(n_particles, -1)), error
