"""The exact bootstrap, after Besag and Clifford (1989): a draw picks one version of each bucket."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.goodness.combination import Scored, combine, threshold
from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls.picks import pick_versions, picked_norms
from torchstein.goodness.patterns import top_eigenvalues
from torchstein.goodness.plan import Plan
from torchstein.goodness.rows import Rows
from torchstein.goodness.statistic import Statistic
from torchstein.goodness.tails import crossings
from torchstein.goodness.tally import N_SLOTS, Tally
from torchstein.model import Model
from torchstein.probes.base import Probes
from torchstein.sampling.survey import survey


def draw(plan: Plan, generator: Generator) -> Draws:
    """The test of this very model on independent rows, which is exact at any sample size."""
    model, statistic = plan.model, plan.options.statistic
    if statistic:
        rows = plan.rows.completed(model, generator)
        if plan.route == "kdsd" and statistic.own_bootstrap:
            values = statistic.own_bootstrap(model, rows.data.codes, plan.n_draws, generator)
        else:
            values = _of_statistic(model, rows.data.codes, statistic, plan.n_draws, generator)
        return Draws(model, rows, np.array(values))
    rows, tally = tallied(plan, generator)
    picks = pick_versions(tally.n_buckets, tally.n_versions, plan.n_draws, generator)
    slots = picks + tally.n_versions * torch.arange(tally.n_buckets, device=picks.device)
    scored = [
        _score(probes, tally.sums[probes.name], slots, tally.n_rows) for probes in tally.probes
    ]
    return Draws(model, rows, combine(scored), scored)


def tallied(plan: Plan, generator: Generator) -> tuple[Rows, Tally]:
    """The rows with their tally, which a stream has already."""
    if plan.rows.tally:
        return plan.rows, plan.rows.tally
    rows = plan.rows.completed(plan.model, generator)
    tally = Tally.start(
        plan.model, rows.units, len(rows.data), plan.n_draws, False, rows.data.covariates
    )
    tally.update(rows.data, rows.positions, generator)
    return replace(rows, tally=tally), tally


def among_copies(sums: Tensor, indices: Tensor) -> Tensor:
    """``Scored.noise``, from a tally's (probes, buckets, versions) sums."""
    chosen = sums[indices, :, 1:]
    return (chosen - chosen.mean(2, keepdim=True)).flatten(1)


def _of_statistic(
    model: Model, codes: Tensor, statistic: Statistic, n_resamples: int, generator: Generator
) -> list[float]:
    """The statistic of the data, and of draws that each pick one version of every row."""
    n_rows = len(codes)
    n_versions = n_resamples + 1 if n_rows == 1 else max(8, 2 * N_SLOTS // n_rows)
    pieces = codes.split(rows_per_piece(model.n_sites))
    moves = survey(model)
    versions = torch.cat(
        [moves.versions(model, p, n_versions - 1, generator).codes for p in pieces], 1
    )
    if far := moves.far:
        few = torch.randperm(n_rows, generator=generator, device=codes.device)
        few = few[: max(1, crossings.MOST_ROWS // n_versions)]
        move = partial(far, model, generator=generator)
        versions[:, few] = model.versions_by(move, codes[few], n_versions - 1).codes
    if len(versions) < n_versions:
        raise ValueError(
            f"the copies of these rows are too large for {type(model).__name__} to keep; "
            "lower n_resamples, or use the default statistic"
        )
    picks = pick_versions(n_rows, n_versions, n_resamples, generator)
    rows = torch.arange(n_rows, device=codes.device)
    return [statistic.of(model, versions[pick, rows]) for pick in progress(picks, "Resampling")]


def _score(probes: Probes, sums: Tensor, slots: Tensor, n_rows: int) -> Scored:
    n_probes, n_buckets, n_versions = sums.shape
    floor = torch.as_tensor(probes.floor, dtype=sums.dtype, device=sums.device).expand(n_probes)
    family_norms, moments = picked_norms(sums, floor + 1e-30, slots, threshold(n_probes))
    total, deviation, own, variance = moments
    inflation = n_versions / (n_versions - 1)
    copies = (n_versions * variance - inflation * own).relu() / max(1, n_versions - 2)
    # Under a gross misfit, rare products vary far more in the data than in the copies.
    scatter = inflation * (own - deviation.square() / n_buckets)
    spread = (inflation * copies.maximum(scatter / 2) + floor + 1e-30).sqrt()
    joint = None
    if (places := probes.matrix_places()) is not None:
        parts = (sums - sums.mean(2, keepdim=True)).flatten(1).T / (variance + floor).sqrt()
        joint = top_eigenvalues(places, parts, slots)
    return Scored(
        joint=joint,
        own=probes.own_norm(sums, slots) if probes.weights.own else None,
        probes=probes,
        norms=family_norms,
        standardised=deviation / (variance + floor + 1e-30).sqrt(),
        scores=inflation * deviation / spread,
        observed=total / n_rows,
        expected=(total - inflation * deviation) / n_rows,
        noise=partial(among_copies, sums),
    )
