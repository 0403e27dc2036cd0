"""``difference_test``. Rows go the same way as in ``gof_test``."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchstein._support.modes import plain_modes
from torchstein._support.randomness import Rng, make_generator
from torchstein.data.units import checked_independent
from torchstein.goodness.conclusion import conclude
from torchstein.goodness.difference import nulls
from torchstein.goodness.difference.contrasts import Sides
from torchstein.goodness.difference.design import Design
from torchstein.goodness.difference.interactions import compare_interactions, family_of
from torchstein.goodness.difference.pooled import pooled_model, with_known_means
from torchstein.goodness.difference.samples import read_samples
from torchstein.goodness.draws import Draws
from torchstein.goodness.options import Options
from torchstein.goodness.plan import Plan
from torchstein.goodness.question import Question
from torchstein.goodness.rows import Rows
from torchstein.model import Model
from torchstein.results.types import Result, Route

NULLS = {"permutation": nulls.permute, "signs": nulls.flip}


@plain_modes()
@torch.no_grad()
def difference_test(
    samples: Any,
    *,
    family: type[Model] | Model | str | None = None,
    paired: bool = False,
    by: Any = None,
    groups: Any = None,
    weights: Any = None,
    independent: bool | None = None,
    n_resamples: int | None = None,
    rng: Rng = None,
) -> Result:
    """Do the samples come from one law? If not, the findings say which has more of what.

    The samples' labels are permuted, which is exact. Weighted rows, rows that depend on their
    neighbours, and groups that are larger in one sample cannot change places, and get a
    sign-flip bootstrap. Missing values are not compared, only the values that are known.

    With a ``family``, the question is whether the samples share its interactions, while each has
    its own fields. That is tested by jackknife, and the family itself need not fit.

    Args:
        samples: A dict of two or more named tables, a list of tables, or one table with ``by``.
            Columns are matched by name. The work runs on the device of a model given as
            ``family``, or else of the first table.
        family: A class, its name in lower case, or a model whose graph and options it keeps.
        paired: Whether the same subjects are in every sample. Rows are paired by ``groups`` if
            they have any, else by a DataFrame's index if its labels agree, else by position.
        by: For one table, the name of the column that gives each row's sample, or those labels.
        groups: The independent unit of each row, such as a subject or trial: a column's name, or
            a dict with the labels for each sample. Unless ``paired``, samples share no group.
        weights: The share of each row in its sample's population, in the same forms.
        independent: True declares the rows independent, whatever their order or groups. False
            compares them in blocks even if no dependence shows.
        n_resamples: The number of draws, by default 999.
        rng: A seed or a generator.

    >>> import torchstein as ts
    >>> weak, strong = (ts.Ising.lattice((4, 4), coupling=J) for J in (0.2, 0.3))
    >>> x, y = ts.sample(weak, 1000, rng=0), ts.sample(strong, 500, rng=1)
    >>> result = difference_test({"weak": x, "strong": y}, rng=0)
    >>> result.route, result.pvalue, result.findings[0].sample, result.findings[0].direction
    ('permutation', 0.001, 'weak', -1)
    >>> difference_test({"weak": x, "strong": y}, family=ts.Ising, rng=0).findings[0].direction
    -1
    """
    if not isinstance(paired, bool | np.bool_):
        raise ValueError(f"paired must be True or False, not {paired!r}; groups= takes labels")
    given = read_samples(samples, by, {"groups": groups, "weights": weights}, bool(paired))
    if isinstance(family, Model):
        given = replace(given, tables=tuple(table.to(family.device) for table in given.tables))
    generator = make_generator(rng, "difference", given.tables[0].codes.device)
    design = Design.of(given, checked_independent(independent), generator, permute=family is None)
    if family is None:
        data, (model, probes) = design.data, pooled_model(design.data, generator)
    else:
        model, data = family_of(family, design.data, generator)
    options = Options.checked(model, refit=None, n_resamples=n_resamples, independent=independent)
    rows = Rows(
        data,
        torch.arange(len(data), device=data.codes.device),
        design.units,
        sum(given.n_given),
        given.n_missing,
        notes=design.notes,
        description=given.description,
    )
    question = Question(model, family is not None, samples=given.names)
    if question.family:
        return conclude(
            *compare_interactions(question, design, rows, options, generator), generator
        )
    route: Route = "permutation" if design.exchangeable else "signs"
    plan = Plan(question, rows, options, route, options.n_draws, design.obstacle)
    if plan.obstacle:
        return conclude(plan, Draws(model, rows), generator)
    draws = NULLS[route](plan, Sides(design, given.names), probes, generator)
    if len(data) != sum(given.n_given) or given.n_missing:
        scored = [with_known_means(one, model, given.tables) for one in draws.scored]
        draws = replace(draws, scored=scored)
    return conclude(plan, draws, generator)
