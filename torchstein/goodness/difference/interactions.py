"""Do the samples share a family's interactions? A family test, with the sample as a covariate.

The jackknife takes its spread from the rows and not from the family, which may therefore misfit.
"""

from dataclasses import replace
from typing import Any

from torch import Generator

from torchstein.data.covariates import Column, Covariates
from torchstein.data.table import Data
from torchstein.data.units import Units
from torchstein.fitting.entry import starting_model
from torchstein.fitting.family import family_fit
from torchstein.goodness.combination import Scored
from torchstein.goodness.difference.design import Design
from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls import jackknife
from torchstein.goodness.options import Options
from torchstein.goodness.plan import Plan, make_plan
from torchstein.goodness.question import Question
from torchstein.goodness.rows import Rows
from torchstein.model import Model
from torchstein.models import driven
from torchstein.probes.interactions import FittedContrasts


def family_of(family: Any, data: Data, generator: Generator) -> tuple[Model, Data]:
    """A member of the family, and the rows in its sites and states."""
    model, rows = starting_model(family, data, rng=generator)
    name = type(model).__name__
    if not model.tabular() or model.typical() is not model:
        raise ValueError(f"family must be of plain rows in a table, which {name} is not")
    if model.n_sites < 2 or ((graph := model.allowed_edges()) and not len(graph[0])):
        raise ValueError(
            f"this {name} family has no interactions to compare; leave out family to compare "
            "the samples in every way"
        )
    return model, rows


def compare_interactions(
    question: Question, design: Design, rows: Rows, options: Options, generator: Generator
) -> tuple[Plan, Draws]:
    """The plan and its draws. Each stratum, with its part of every sample, is left out in turn."""
    members, strata = design.members[design.cells], design.strata[design.cells]
    labels = Covariates(members[:, None].double(), (Column("sample", question.samples),), 1)
    units = Units("groups", design.units.worth, n_groups=len(design.table))
    stratified = replace(
        rows,
        data=replace(rows.data, groups=strata, covariates=labels),
        units=replace(design.units, weighted=False) if design.units.serial else units,
    )
    planned = make_plan(question, stratified, options, generator)
    if planned.refuted:
        raise ValueError("some rows are impossible in every model of this family")
    # What follows the first sentence is advice on testing one fit.
    obstacle = design.obstacle or (planned.obstacle and planned.obstacle.split(". ")[0])
    plan = replace(planned, rows=rows, obstacle=obstacle)
    if obstacle:
        return plan, Draws(question.model, rows)
    # A family that is not convex knows best how to find its own start.
    start = driven(family_fit(question.model, rows.data, generator), stratified.data, 0)
    draws = jackknife.draw(replace(planned, question=replace(question, model=start)), generator)
    scored = [_described(family, draws.model.typical()) for family in draws.scored]
    return plan, replace(draws, rows=replace(rows, data=draws.rows.data), scored=scored)


def _described(family: Scored, model: Model) -> Scored:
    assert isinstance(family.probes, FittedContrasts)
    observed, expected = family.probes.raw_means(model)
    return replace(family, observed=observed, expected=expected)
