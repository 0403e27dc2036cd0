"""Could some model of the family have produced these independent rows?

A parametric bootstrap: fit the family, draw data sets from the fit, refit each in the same way,
and measure every set at its own fit.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.fitting.family import family_fit, refit_many
from torchstein.fitting.losses import merged_rows
from torchstein.goodness import combination
from torchstein.goodness.combination import Scored
from torchstein.goodness.draws import NOTHING_LEFT, Draws
from torchstein.goodness.nulls.refitted import completed, free_probes
from torchstein.goodness.nulls.stand_in import stand_in
from torchstein.goodness.patterns import top_eigenvalues
from torchstein.goodness.plan import Plan
from torchstein.model import Model
from torchstein.probes.base import Probes
from torchstein.probes.residuals import Sets, residual_sums
from torchstein.sampling.entry import MAX_SWEEPS, Sampler

#: After Besag and Clifford (1991), draws stop once more than this many are as extreme as the data.
ENOUGH = 10
FIRST_LOOK = 19


def draw(plan: Plan, generator: Generator) -> Draws:
    """The family test on independent rows of equal weight.

    Stopping at a look where p is above ``ENOUGH / (1 + draws)`` keeps p valid, because those
    thresholds fall from look to look.
    """
    refit, statistic = plan.question.refit, plan.options.statistic
    start, rows = completed(plan, generator)
    codes, z = rows.data.codes, rows.data.covariates
    fitted = refit(codes) if refit else family_fit(start, rows.data, generator)
    source = fitted if refit else stand_in(fitted, rows.data, plan.values_per_parameter, generator)
    probes = [] if statistic else free_probes(plan, fitted, codes, generator)

    if not probes and not statistic:
        return Draws(fitted, rows, obstacle=NOTHING_LEFT)

    def measured(fits: Sequence[Model], sets: Tensor) -> list[Tensor]:
        if statistic:
            return [torch.tensor(list(map(statistic.of, fits, sets)), dtype=torch.float64)]
        # Equal rows must not share their copies.
        merged = merged_rows(sets, merge=not (z or any(family.needs_copies for family in probes)))
        counts = (merged.shares * len(codes)).float()
        return residual_sums(
            Sets(fits, merged.codes, counts, covariates=z and z[None]), probes, generator
        )

    # Chains that need longer than this could never draw all the sets, so give up soon.
    sampler = Sampler(
        source.given(z), generator, max_sweeps=min(MAX_SWEEPS, max(256, 2**16 // source.n_sites))
    )
    batches, scored, statistics = [measured([fitted], codes[None])], [], np.zeros(1)
    for size, is_look in progress(list(_batches(plan)), "Simulating and refitting"):
        sets = sampler.draw(size * len(codes)).view(size, len(codes), -1)
        fits = list(map(refit, sets)) if refit else refit_many(fitted, sets, generator, None, z)
        batches.append(measured(fits, sets))
        if is_look:
            sums = [torch.cat(parts) for parts in zip(*batches, strict=True)]
            scored = list(map(_score, probes, sums))
            statistics = sums[0].numpy() if statistic else combination.combine(scored)
            if combination.pvalue(statistics) * len(statistics) > ENOUGH + 0.5:
                break
    return Draws(fitted, rows, statistics, scored)


def _batches(plan: Plan) -> Iterator[tuple[int, bool]]:
    """The sizes of the batches of sets, and whether each ends at a look: 19, 39, 79, … the last."""
    done, step = 0, rows_per_piece(plan.rows.data.codes.numel())
    look = plan.n_draws if plan.options.n_resamples else min(FIRST_LOOK, plan.n_draws)
    while done < plan.n_draws:
        size = min(step, look - done)
        done += size
        yield size, done == look
        if done == look:
            look = 2 * look + 1 if 3 * look < plan.n_draws else plan.n_draws


def _score(probes: Probes, sums: Tensor) -> Scored:
    """From (sets, 2, probes) sums of φ and of φ². The data is the first set."""
    centred, standardised, floor = probes.across_sets(sums[:, 0], sums[:, 1])
    simulated = centred[1:] - centred[1:].mean(0)
    scores = (centred[0] - centred[1:].mean(0)) / (simulated.square().mean(0) + floor).sqrt()
    places = probes.matrix_places()
    return Scored(
        joint=None if places is None else top_eigenvalues(places, standardised),
        probes=probes,
        norms=combination.tiled_norms(standardised),
        standardised=standardised[0],
        scores=scores,
        noise=lambda indices: simulated[:, indices].T,
    )
