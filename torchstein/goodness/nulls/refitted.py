"""What both tests of a family share: complete rows, and the probes that a fit leaves free."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from torchstein.data.units import FEWEST_UNITS
from torchstein.fitting.family import family_fit
from torchstein.goodness.plan import SCARCE, Plan
from torchstein.goodness.rows import Rows
from torchstein.model import Model, Versions
from torchstein.probes.base import Probes
from torchstein.probes.interactions import interaction_probes
from torchstein.probes.portfolio import PILOT_VERSIONS, portfolio


def completed(plan: Plan, generator: Generator) -> tuple[Model, Rows]:
    """A start, and the rows. Once a fit completes them, they are as good as drawn from it."""
    if not plan.rows.data.n_missing:
        return plan.model, plan.rows
    fitted = family_fit(plan.model, plan.rows.data, generator)
    return fitted, plan.rows.completed(fitted, generator)


def free_probes(plan: Plan, fitted: Model, codes: Tensor, generator: Generator) -> list[Probes]:
    """The portfolio, less what a fit absorbs and what too few rows cannot support."""
    order = torch.randperm(len(codes), generator=generator, device=codes.device)
    pilot = codes[order[:PILOT_VERSIONS]]
    summaries = {kind: values[None] for kind, values in fitted.summaries(pilot).items()}
    families = portfolio(fitted, Versions(pilot[None], summaries), plan.rows.data.covariates)
    families = [f for f in families if len(codes) >= FEWEST_UNITS or not f.needs_rows]
    if plan.question.samples:
        rows = replace(plan.rows.data, codes=codes)
        return interaction_probes(families, fitted, rows, plan.question.samples, generator)
    free = filter(None, (family.left_by_fit(fitted) for family in families))
    return [f for f in free if plan.values_per_parameter >= SCARCE or not f.high_order]
