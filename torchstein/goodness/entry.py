"""``gof_test``. Rows go one way: check, read, plan, draw, conclude."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Generator

from torchstein._support.modes import plain_modes, thawed
from torchstein._support.randomness import Rng, make_generator
from torchstein._support.ranks import Ranks
from torchstein._support.wording import duration
from torchstein.goodness.conclusion import conclude
from torchstein.goodness.cost import TooSlowError
from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls import evidence, jackknife, signs, simulation, versions
from torchstein.goodness.options import Options
from torchstein.goodness.plan import Plan, make_plan, without_chains
from torchstein.goodness.question import Question, choose_question
from torchstein.goodness.reading import read
from torchstein.goodness.rows import Rows
from torchstein.model import Model
from torchstein.results.types import LEVEL, Result, Route
from torchstein.sampling.mixing import MixingError
from torchstein.sampling.vetting import vet

NULLS: dict[Route, Callable[[Plan, Generator], Draws]] = {
    "exact": versions.draw,
    "kdsd": versions.draw,
    "anytime": evidence.draw,
    "signs": signs.draw,
    "jackknife": jackknife.draw,
    "simulation": simulation.draw,
}


@plain_modes()
@torch.no_grad()
def gof_test(
    model: Model,
    data: Any,
    *,
    covariates: Any = None,
    n_resamples: int | None = None,
    rng: Rng = None,
    refit: bool | Literal["graph"] | Callable[[Any], Model] | None = None,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    prompts: Any = None,
    independent: bool | None = None,
    statistic: Any = None,
    tolerance: float | None = None,
    distributed: bool = False,
) -> Result:
    """p = (1 + draws at least as extreme as the data) / (1 + draws), by a portfolio of probes.

    The result says which of two questions it answers: did *this model* produce the rows, or
    could *some model of its family*? Left alone, ``refit`` follows the model's history:

    - built from parameters, or changed since its fit: this model;
    - from ``fit``, on its training rows or rows that largely overlap them: the family;
    - from ``fit``, on other rows: this model, and if it is rejected the family too, in
      ``family_pvalue``;
    - fitted by another tool: there is no default.

    Rows that depend on their neighbours are noticed, and tested in blocks. Missing values are
    drawn from the model, which is right if they are missing at random.

    Args:
        model: The model, which is not changed. The work runs on its device.
        data: (rows, sites), in the order in which they were recorded. NaN means missing.
            A DataLoader, an iterable of batches or a memory-mapped array may exceed memory.
        covariates: For each row, numbers or labels that are held fixed. The model takes those
            that it depends on, and the test asks whether the rows depend on any in another way.
        n_resamples: The number of bootstrap draws. By default 999, or 199 where each needs a
            ``statistic`` or a simulated data set. Simulation stops early once p is clearly large.
        rng: A seed or a generator.
        refit: False tests this very model, and True its family. "graph" tests the family on only
            those edges that the model has, such as the ones that a lasso kept. A function from
            data to a model repeats your own fit on each simulated set; it gets the model's own
            states, in the same kind of table as ``data``.
        groups: For each row, the independent unit that it belongs to: a trial, subject or chain.
        weights: The share of each row in the population, which is then what the model must
            describe. They never raise the sample size.
        counts: How many times each row was seen.
        prompts: For sequences, what was given rather than drawn, and so is not tested.
        independent: True declares the rows independent, whatever their order or groups. False
            tests them in blocks even if no dependence shows.
        statistic: In place of the portfolio: "kdsd", a discrepancy module, or a function of
            ``(model, x)`` that returns a number, larger for a worse fit. It gives no findings.
        tolerance: The largest error that does not matter, in standard deviations of one row.
            ``result.close`` then says whether every error searched is shown to lie within it.
        distributed: Whether ``data`` is this rank's share of the rows. Every rank of
            ``torch.distributed`` must then make the call, and gets the same result.

    Raises:
        TooSlowError: If a family test would take hours. It is raised at once.

    >>> import torchstein as ts
    >>> model = ts.Ising.lattice((4, 4), coupling=0.2)
    >>> rows = ts.sample(ts.Ising.lattice((4, 4), coupling=0.3), 1000, rng=0)
    >>> result = gof_test(model, rows, rng=0)
    >>> result.question, result.route, result.pvalue, result.findings[0].kind
    ('model', 'exact', 0.001, 'scale')
    >>> gof_test(ts.fit(ts.Ising, rows), rows, rng=0).question
    'family'
    """
    vet(model)
    options = Options.checked(
        model,
        refit=refit,
        n_resamples=n_resamples,
        independent=independent,
        statistic=statistic,
        tolerance=tolerance,
        ranks=Ranks(distributed or False),
    )
    model = thawed(model) if options.refit in (True, "graph") or model.recipe else model
    data = data if prompts is None else model.prompted(data, prompts)
    model, covariates = model.placed(covariates)
    marks = {"groups": groups, "weights": weights, "counts": counts, "covariates": covariates}
    rows, generator = read(model, data, marks, options, make_generator(rng, "test", model.device))
    return judge(model, rows, options, generator, like=data)


def judge(
    model: Model, rows: Rows | None, options: Options, generator: Generator, like: Any = None
) -> Result:
    """The verdict on rows that have been read, which is the same on every rank.

    ``like`` is the kind of table that a user's own fit gets.
    """
    outcome: Result | ValueError | None = None
    if rows:
        try:
            question = choose_question(model, rows, options.refit, like, generator)
            outcome = _answer(make_plan(question, rows, options, generator), generator)
            if question.held_out and outcome.pvalue <= LEVEL:
                outcome = _with_family(outcome, model, rows, options, generator)
        except ValueError as error:
            if options.ranks.size == 1:
                raise
            outcome = error
    shared = next(filter(None, options.ranks.gather(outcome)))
    if isinstance(shared, ValueError):
        raise shared
    return shared


def _answer(plan: Plan, generator: Generator) -> Result:
    # Sign flips still give the size of the misfit, which a training loop can follow.
    skipped = plan.obstacle and plan.route != "signs"
    try:
        draws = Draws(plan.model, plan.rows) if skipped else NULLS[plan.route](plan, generator)
    except MixingError:
        if plan.route != "simulation" or not (other := without_chains(plan)):
            raise
        return _answer(other, generator)
    return conclude(plan, draws, generator)


def _with_family(
    result: Result, model: Model, rows: Rows, options: Options, generator: Generator
) -> Result:
    """Estimation error alone gets most fits rejected on held-out rows, so ask about the family."""
    reason: str | None = "the rows were streamed"
    try:
        if not rows.tally:
            options = replace(options, n_resamples=None, tolerance=None)
            plan = make_plan(Question(model, family=True), rows, options, generator, asked=False)
            family = _answer(plan, generator)
            if family.decided:
                n_draws = len(family.null_distribution)
                return replace(result, family_pvalue=family.pvalue, family_resamples=n_draws)
            reason = family.obstacle
    except TooSlowError as error:
        reason = f"it would take about {duration(error.seconds)}"
    except MixingError:
        reason = "the chains of its fit do not mix"
    note = (
        "Estimation error alone can get a fitted model rejected on other rows. "
        f"Its family was not tested, because {reason}."
    )
    return replace(result, notes=(note, *result.notes))
