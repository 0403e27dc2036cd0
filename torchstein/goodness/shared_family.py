"""The family test on many ranks: the data's fit sums gradients, and the refits are shared out."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import check_size
from torchstein._support.randomness import make_generator
from torchstein._support.ranks import Ranks
from torchstein.data.dependence import FEWEST_UNITS
from torchstein.data.fingerprints import parameter_fingerprint, row_fingerprint
from torchstein.data.table import Data, code_dtype
from torchstein.fitting.family import has_own_way
from torchstein.fitting.flat import flatten, with_parameters
from torchstein.fitting.losses import Loss
from torchstein.fitting.penalties import WEAK_RIDGE
from torchstein.fitting.shared_fit import SharedLoss
from torchstein.goodness import combination, cost
from torchstein.goodness.conclusion import conclude, undecided
from torchstein.goodness.diagnosis import diagnose
from torchstein.goodness.family import ENOUGH, SOME_MODEL, looks_up_to, simulate
from torchstein.goodness.nulls.refitted import RefittedProbes
from torchstein.goodness.nulls.stand_in import overfits, ridged, rows_needed
from torchstein.goodness.pooled import REPEATED, check_same_model, counted_once, pooled_diagnosis
from torchstein.goodness.rows import examine, thinned
from torchstein.model import Model
from torchstein.probes.portfolio import PILOT_VERSIONS
from torchstein.results.types import LEVEL, Result
from torchstein.sampling.entry import Sampler
from torchstein.sampling.imputation import impute

#: Missing values are drawn and the family fitted this many times in turn.
IMPUTATIONS = 10


def shared_family_test(
    model: Model,
    data: Data | None,
    ranks: Ranks,
    seed: int,
    n_resamples: int | None,
    independent: bool | None,
) -> Result:
    """The family test of all ranks' rows. Each simulated set is whole, and lies on one rank."""
    generator = make_generator(seed, f"family {ranks.rank}", model.device)
    check_same_model(ranks.gather(parameter_fingerprint(model)))
    own = (len(data), int(row_fingerprint(data.codes), 16)) if data else (0, 0)
    counted = counted_once(shares := ranks.gather(own))
    if not counted:
        raise ValueError("there are no rows to test")
    notes = [REPEATED] * (len(counted) < sum(size > 0 for size, _ in shares))
    codes = torch.empty(0, model.n_sites, dtype=code_dtype(model.n_states), device=model.device)
    counts, own_notes = (0, 0, 0), tuple[str, ...]()
    if data and ranks.rank in counted:
        rows = examine(model, data, independent)
        counts = (len(data), data.n_missing, FEWEST_UNITS if rows.n_units is None else rows.n_units)
        rows = thinned(rows, generator, model)
        codes, own_notes = rows.data.codes, rows.notes
    n_rows, n_missing, n_units = np.sum(ranks.gather(counts), 0).tolist()
    notes += [
        f"Rank {k}: {note}" for k, part in enumerate(ranks.gather(own_notes)) for note in part
    ]
    scarce = sum(ranks.gather(len(codes))) < (needed := rows_needed(model))
    notes += [f"A test of the family needs {needed:,} independent rows."] * scarce
    if scarce or n_units < FEWEST_UNITS:
        result = undecided(model, SOME_MODEL, n_rows=n_rows, question="family")
        return replace(result, notes=tuple(notes))
    if n_missing:
        notes.append(
            "Missing values were drawn from the fitted family, given the rest of their row."
        )
        holed = codes
        for _ in range(IMPUTATIONS):
            model = _fits(model, impute(model, holed, generator), ranks, None)[0]
        codes = impute(model, holed, generator)
    result = _bootstrap(model, codes, ranks, generator, n_resamples)
    return replace(result, n_rows=n_rows, n_missing=n_missing, notes=tuple(notes))


def _fits(model: Model, codes: Tensor, ranks: Ranks, generator: Generator | None) -> list[Model]:
    """The family's fit to all ranks' rows and, with a generator, the model to draw sets from."""
    loss = SharedLoss(model, codes, ranks)
    if has_own_way(model) or type(loss.own).settle is not Loss.settle:
        raise ValueError(
            f"the fit of {type(model).__name__} needs all rows in one process; test its family "
            "without distributed=True, or pass refit=False"
        )

    def work() -> list[Tensor]:
        fits = [fitted := loss.fitted(model, WEAK_RIDGE / loss.n_rows)]
        if generator and overfits(fitted, loss.n_rows):
            value = float(loss(flatten(fitted))[0])
            fits.append(ridged(fitted, loss.n_rows, value, loss.fitted, generator))
        return [flatten(fit).cpu() for fit in fits]

    return [with_parameters(model, point) for point in loss.lead(work)]


def _bootstrap(
    model: Model, codes: Tensor, ranks: Ranks, generator: Generator, n_resamples: int | None
) -> Result:
    sizes = ranks.gather(len(codes))
    n_rows, leader = sum(sizes), sizes.index(max(sizes))
    check_size(n_rows, model.n_sites)
    n_draws = cost.draws_within_reach(model, -(-n_rows // ranks.size), n_resamples)
    fits = _fits(model, codes, ranks, generator)
    fitted, source = fits[0], fits[-1]
    pilot = Sampler(source, generator).draw(PILOT_VERSIONS).cpu() if ranks.rank == leader else None
    pilot = ranks.share(pilot, leader).to(model.device)
    probes = RefittedProbes(fitted, codes, generator, ranks, pilot)
    looks = [n_draws] if n_resamples else looks_up_to(n_draws)
    own_looks = [len(range(ranks.rank, look, ranks.size)) for look in looks]
    sets = simulate(source, n_rows, sorted(set(own_looks) - {0}), generator, None)
    for done, look in zip([0, *looks], looks, strict=False):
        own = [draw for draw in range(done, look) if draw % ranks.size == ranks.rank]
        for _ in own:
            probes.add(*next(sets))
        probes.exchange(own, range(done, look))
        scored = probes.scored()
        draws = combination.combine(scored) if scored else np.zeros(1 + look)
        pvalue = ranks.share(combination.pvalue(draws), leader)
        if pvalue * len(draws) > ENOUGH + 0.5:
            break
    if pvalue <= LEVEL:
        scored = probes.described(scored)
    diagnosis = partial(diagnose, fitted, codes, generator)
    pooled = pooled_diagnosis(ranks, len(codes), partial(diagnosis, rejected=pvalue <= LEVEL))
    route = "parametric bootstrap, with every data set refitted with a weak ridge"
    result = conclude(
        fitted,
        scored,
        lambda rejected: pooled,
        n_rows=n_rows,
        draws=draws,
        hypothesis=f"{SOME_MODEL} ({route}).",
        question="family",
    )
    return ranks.share(result, leader)
