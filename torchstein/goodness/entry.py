"""``gof_test``: its arguments, and the route from them to a p-value."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Generator

from torchstein._support.checks import check_count
from torchstein._support.modes import plain_modes, thawed
from torchstein._support.pieces import pieces_of
from torchstein._support.randomness import Rng, make_generator
from torchstein._support.wording import duration
from torchstein.data.batches import is_stream
from torchstein.data.table import Data, are_named
from torchstein.goodness import cost
from torchstein.goodness.conclusion import THIS_MODEL, undecided
from torchstein.goodness.dependent import dependent_test, without_jumps
from torchstein.goodness.family import SOME_MODEL, Refit, family_test
from torchstein.goodness.given import given_test
from torchstein.goodness.nulls.stand_in import rows_needed
from torchstein.goodness.question import choose_question, own_refit
from torchstein.goodness.rows import Rows, examine, prefers_thinning, thinned
from torchstein.goodness.statistic import Statistic, as_statistic, statistic_test
from torchstein.goodness.streamed import many_process_test, table_or_test
from torchstein.goodness.tails.outliers import impossible_rows
from torchstein.model import Model
from torchstein.results.types import LEVEL, Result, renamed, renumbered
from torchstein.sampling.entry import MixingError
from torchstein.sampling.imputation import impute
from torchstein.vetting import vet

#: A family test on less than this share of the effective rows cannot explain a rejection.
LEAST_SHARE = 0.1


@plain_modes()
@torch.no_grad()
def gof_test(
    model: Model,
    data: Any,
    *,
    n_resamples: int | None = None,
    rng: Rng = None,
    refit: bool | Callable[[Any], Model] | None = None,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    independent: bool | None = None,
    statistic: Any = None,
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
        n_resamples: The number of bootstrap draws. By default 999 for this model, and 199 for
            ``statistic``. A family test takes up to 199, and stops early once p is clearly large.
        rng: A seed or a generator.
        refit: False tests this very model, and True its family. A function from data to a model
            repeats your own fit on each simulated set; it gets the model's own states, in the same
            kind of table as ``data``.
        groups: For each row, the independent unit that it belongs to: a trial, subject or chain.
        weights: The share of each row in the population, which is then what the model must
            describe. They never raise the sample size.
        counts: How many times each row was seen.
        independent: True declares the rows independent, whatever their order or groups. False
            tests them in blocks even if no dependence shows.
        statistic: In place of the portfolio: "kdsd", a discrepancy module, or a function of
            ``(model, x)`` that returns a number, larger for a worse fit. It gives no findings.
        distributed: Whether ``data`` is this rank's share of the rows. Every rank of
            ``torch.distributed`` must then make the call, and gets the same result.

    Raises:
        TooSlowError: If a family test would take hours. It is raised at once.

    >>> import torchstein as ts
    >>> model = ts.Ising.lattice((4, 4), coupling=0.2)
    >>> rows = ts.sample(ts.Ising.lattice((4, 4), coupling=0.3), 1000, rng=0)
    >>> result = gof_test(model, rows, rng=0)
    >>> result.question, result.pvalue, result.findings[0].kind
    ('model', 0.001, 'scale')
    >>> gof_test(ts.fit(ts.Ising, rows), rows, rng=0).question
    'family'
    """
    _check(model, refit, independent)
    n_resamples = None if n_resamples is None else check_count(n_resamples, "n_resamples")
    refit = bool(refit) if isinstance(refit, np.bool_) else refit
    model = thawed(model) if refit is True or model.recipe else model
    own_statistic = as_statistic(statistic, model)
    generator = make_generator(rng, "test", model.device)
    needs_table = callable(refit) or any(x is not None for x in (weights, counts, statistic))
    options: dict[str, Any] = {"refit": refit, "groups": groups}
    options |= {"n_resamples": n_resamples, "independent": independent}
    if distributed and needs_table:
        raise ValueError("distributed=True cannot go with weights, counts, statistic or own refits")
    if distributed:
        data = many_process_test(model, data, generator, **options)
    elif is_stream(model, data):
        data = table_or_test(model, data, generator, needs_table=needs_table, **options)
    if isinstance(data, Result):
        return replace(data, hypothesis=named(data.hypothesis, model))
    given = model.encode(data)
    table = given.annotate(weights=weights, groups=groups, counts=counts)
    question, notes = choose_question(model, table, refit, generator)
    rows = examine(model, table, None if independent is None else bool(independent))
    if question == "family":
        own_fit = own_refit(refit, model, table, data) if callable(refit) else None
        result = _family(model, rows, n_resamples, generator, own_statistic, own_fit)
    else:
        result = _this_model(model, rows, n_resamples, generator, own_statistic)
    if question == "held out":
        result = _with_family(result, model, rows, generator, own_statistic)
    if counts is not None:
        repeats = given.amounts(counts, "counts").long()
        result = renumbered(result, torch.repeat_interleave(repeats))
    if are_named(table.names) and not are_named(model.names) and model.tabular():
        result = renamed(result, table.names)
    if table.n_missing:
        source = "the fitted family" if question == "family" else "the model"
        notes.append(f"Missing values were drawn from {source}, given the rest of their row.")
    return replace(
        result,
        hypothesis=named(result.hypothesis, model),
        n_rows=len(table),
        n_missing=table.n_missing,
        notes=(*result.notes, *notes),
    )


def named(hypothesis: str, model: Model) -> str:
    """The hypothesis with the name of the family, so that a pasted verdict stands alone."""
    name = type(model).__name__
    noun = name if name.endswith("Model") else f"{name} model"
    return hypothesis.replace("this model", f"this {noun}").replace(
        "this family", f"this {name} family"
    )


def _check(model: Any, refit: Any, independent: Any) -> None:
    vet(model)
    is_function = callable(refit) and not isinstance(refit, type | Model)
    if not (refit is None or isinstance(refit, bool | np.bool_) or is_function):
        raise ValueError(
            f"refit must be True, False or a function from data to a model, not {refit!r}"
        )
    if not (independent is None or isinstance(independent, bool | np.bool_)):
        raise ValueError(f"independent must be True, False or None, not {independent!r}")


def _this_model(
    model: Model,
    rows: Rows,
    n_resamples: int | None,
    generator: Generator,
    statistic: Statistic | None,
) -> Result:
    if rows.data.n_missing:
        rows = replace(
            rows, data=replace(rows.data, codes=impute(model, rows.data.codes, generator))
        )
    if rows.serial:
        model = without_jumps(model)
    plain = rows.n_units is None and rows.data.weights is None and not statistic
    if not plain and _has_impossible(model, rows.data):
        result = given_test(model, rows.data.codes, n_resamples, generator)
        route = "a row of probability zero refutes it, however the rows were gathered"
        result = replace(result, hypothesis=f"{THIS_MODEL} ({route}).")
    elif not rows.enough:
        result = _undecided(model, rows, THIS_MODEL, "model")
    elif statistic:
        rows = thinned(rows, generator)
        result = statistic_test(model, rows.data.codes, statistic, n_resamples, generator)
    elif prefers_thinning(model, rows):
        rows = thinned(rows, generator)
        result = given_test(model, rows.data.codes, n_resamples, generator)
    else:
        result = dependent_test(model, rows, n_resamples, generator)
    return replace(
        renumbered(result, rows.index), effective_rows=float(rows.worth), notes=rows.notes
    )


def _family(
    model: Model,
    rows: Rows,
    n_resamples: int | None,
    generator: Generator,
    statistic: Statistic | None,
    refit: Refit | None = None,
    longest: float | None = None,
) -> Result:
    if not refit and _has_impossible(model, rows.data):
        # No fit removes a hard zero.
        result = _this_model(model, rows, n_resamples, generator, None)
        return replace(
            result, hypothesis=result.hypothesis.replace(THIS_MODEL, SOME_MODEL), question="family"
        )
    if not rows.enough:
        return _undecided(model, rows, SOME_MODEL, "family")
    rows = thinned(rows, generator, None if statistic else model)
    if not refit and len(rows.data) < (needed := rows_needed(model)):
        note = (
            f"With so many parameters, a test of the family needs {needed:,} independent rows. "
            "One fit can still be tested on held-out rows, as the command does with --holdout."
        )
        return _undecided(model, rows.noting(note), SOME_MODEL, "family")
    n_draws = cost.draws_within_reach(model, len(rows.data), n_resamples, longest)
    options = {"stop_early": n_resamples is None, "refit": refit, "statistic": statistic}
    result = family_test(model, rows.data, n_draws, generator, **options)  # type: ignore[arg-type]
    return replace(result, effective_rows=float(rows.worth), notes=rows.notes)


def _with_family(
    result: Result, model: Model, rows: Rows, generator: Generator, statistic: Statistic | None
) -> Result:
    """Estimation error alone gets most fits rejected on held-out rows, so ask about the family."""
    if result.pvalue > LEVEL:
        return result
    try:
        family = _family(model, rows, None, generator, statistic, longest=cost.LONGEST_UNASKED)
    except cost.TooSlowError as error:
        reason = f"it would take about {duration(error.seconds)}"
    except MixingError:
        reason = "the chains of its fit do not mix"
    else:
        if family.decided and family.effective_rows >= LEAST_SHARE * result.effective_rows:
            more = [f"For the family: {note}" for note in family.notes if note not in result.notes]
            return replace(
                result,
                family_pvalue=family.pvalue,
                family_resamples=len(family.null_distribution),
                notes=(*result.notes, *more),
            )
        reason = f"that test could use only {family.effective_rows:,.0f} independent rows"
    note = (
        "Estimation error alone can get a fitted model rejected on other rows. "
        f"Its family was not tested, because {reason}."
    )
    return replace(result, notes=(*result.notes, note))


def _has_impossible(model: Model, data: Data) -> bool:
    """Whether the model gives some complete row probability zero."""
    if not model.tabular():
        return False
    pieces = filter(len, pieces_of(data.codes[data.codes.amin(1) >= 0], model))
    return any(impossible_rows(model, rows, model.log_density(rows)).any() for rows in pieces)


def _undecided(model: Model, rows: Rows, hypothesis: str, question: str) -> Result:
    fields = {"effective_rows": float(rows.worth), "notes": rows.notes}
    return undecided(model, hypothesis, n_rows=len(rows.data), question=question, **fields)
