"""Could some model of the family have produced these independent rows?

A parametric bootstrap: fit the family, draw data sets from the fit, refit each in the same way,
and measure every set at its own fit.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.fitting.family import family_fit, refit_many
from torchstein.goodness import combination
from torchstein.goodness.conclusion import conclude
from torchstein.goodness.diagnosis import diagnose
from torchstein.goodness.nulls.refitted import RefittedProbes
from torchstein.goodness.nulls.stand_in import stand_in
from torchstein.goodness.statistic import Statistic
from torchstein.model import Model
from torchstein.results.types import LEVEL, Result
from torchstein.sampling.entry import MAX_SWEEPS, Sampler
from torchstein.sampling.imputation import impute

#: A user's own fit, from complete codes to a model.
Refit = Callable[[Tensor], Model]

#: After Besag and Clifford (1991), draws stop once more than this many are as extreme as the data.
ENOUGH = 10
FIRST_LOOK = 19
#: Sets are drawn and refitted in batches of about this many values.
BATCH_CELLS = 2**22

SOME_MODEL = "The rows were drawn from some model of this family"


def family_test(
    model: Model,
    data: Data,
    n_resamples: int,
    generator: Generator,
    *,
    stop_early: bool,
    refit: Refit | None = None,
    statistic: Statistic | None = None,
) -> Result:
    """The family test on independent rows of equal weight, which may have missing values.

    Stopping at a look where p is above ``ENOUGH / (1 + draws)`` keeps p valid, because those
    thresholds fall from look to look.
    """
    codes = data.codes
    if data.n_missing:
        # Once completed by a fit of the family, the rows are as good as drawn from that fit.
        model = family_fit(model, data, generator)
        codes = impute(model, codes, generator)
    data = replace(data, codes=codes)
    fitted = refit(codes) if refit else family_fit(model, data, generator)
    source = fitted if refit else stand_in(fitted, data, generator)
    looks = looks_up_to(n_resamples) if stop_early else [n_resamples]
    simulated = simulate(source, len(codes), looks, generator, refit)
    sets = iter(progress(simulated, "Simulating and refitting", n_resamples))
    probes = None if statistic else RefittedProbes(fitted, codes, generator)
    values = [statistic.of(fitted, codes)] if statistic else []
    for done, look in zip([0, *looks], looks, strict=False):
        for fit, rows in islice(sets, look - done):
            if statistic:
                values.append(statistic.of(fit, rows))
            elif probes:
                probes.add(fit, rows)
        scored = probes.scored() if probes else []
        draws = combination.combine(scored) if scored else np.array(values or [0.0] * (1 + look))
        if combination.pvalue(draws) * len(draws) > ENOUGH + 0.5:
            break
    if probes and combination.pvalue(draws) <= LEVEL:
        scored = probes.described(scored)
    how = "by your own function" if refit else "with a weak ridge"
    what = f" of {statistic.name}" if statistic else ""
    route = f"parametric bootstrap{what}, with every data set refitted {how}"
    return conclude(
        fitted,
        scored,
        partial(diagnose, fitted, codes, generator),
        n_rows=len(codes),
        draws=draws,
        hypothesis=f"{SOME_MODEL} ({route}).",
        question="family",
    )


def looks_up_to(n_resamples: int) -> list[int]:
    """The numbers of draws at which the test may stop: 19, 39, 79, … and the last."""
    looks = [FIRST_LOOK]
    while 3 * looks[-1] < n_resamples:
        looks.append(2 * looks[-1] + 1)
    return [look for look in looks if look < n_resamples] + [n_resamples]


def simulate(
    fitted: Model, n_rows: int, looks: list[int], generator: Generator, refit: Refit | None
) -> Iterator[tuple[Model, Tensor]]:
    """Data sets from ``fitted``, each with its own fit. No batch reaches beyond a look."""
    # Chains that need longer than this could never draw all the sets, so give up soon.
    sampler = Sampler(
        fitted, generator, max_sweeps=min(MAX_SWEEPS, max(256, 2**16 // fitted.n_sites))
    )
    step = max(1, BATCH_CELLS // (n_rows * fitted.n_sites))
    for done, look in zip([0, *looks], looks, strict=False):
        for batch in torch.arange(done, look).split(step):
            sets = sampler.draw(len(batch) * n_rows).view(len(batch), n_rows, -1)
            fits = map(refit, sets) if refit else refit_many(fitted, sets, generator)
            yield from zip(fits, sets, strict=True)
