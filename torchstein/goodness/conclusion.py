"""From a bootstrap's scores to a ``Result``."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Generator, Tensor

from torchstein.goodness import combination
from torchstein.goodness.combination import Scored
from torchstein.goodness.diagnosis import Diagnosis, diagnose, diagnose_choices
from torchstein.goodness.effect import effect_size
from torchstein.goodness.findings import findings, score_maps
from torchstein.goodness.nulls.versions import exact_bootstrap
from torchstein.goodness.tails.outliers import Outliers
from torchstein.goodness.tails.parities import Parities
from torchstein.goodness.tally import Accumulator
from torchstein.model import Model
from torchstein.probes.products import kind_of
from torchstein.results.types import LEVEL, Finding, Result

THIS_MODEL = "The rows were drawn from this model, with its parameters as given"


def conclude(
    model: Model,
    scored: Sequence[Scored],
    diagnosis: Callable[..., Diagnosis],
    *,
    n_rows: int,
    draws: np.ndarray | None = None,
    **fields: Any,
) -> Result:
    """The result of any bootstrap.

    Args:
        model: The model whose sites are named.
        scored: Its families of probes.
        diagnosis: Called with ``rejected=``, once that is known.
        n_rows: The number of rows tested.
        draws: The statistic in the data and in each draw; by default, that of ``scored``.
        fields: Further fields of the result, ``hypothesis`` and ``question`` among them.
    """
    draws = combination.combine(scored) if draws is None else draws
    pvalue = combination.pvalue(draws)
    rejected = pvalue <= LEVEL
    found = tuple(findings(model, scored)) if rejected and scored else ()
    site_scores, pair_scores = score_maps(model, scored)
    fields.setdefault("effective_rows", float(n_rows))
    return Result(
        statistic=float(draws[0]),
        pvalue=pvalue,
        null_distribution=draws[1:],
        names=model.names,
        data_description=model.describe_rows(n_rows),
        n_rows=n_rows,
        findings=found,
        site_scores=site_scores,
        pair_scores=pair_scores,
        **diagnosis(rejected=rejected)._asdict(),
        **fields,
    )


def undecided(model: Model, hypothesis: str, **fields: Any) -> Result:
    """The result where there is too little independent data."""
    return conclude(
        model,
        [],
        lambda rejected: Diagnosis(0.0, 0.0, np.zeros((0, 3))),
        draws=np.zeros(1),
        hypothesis=f"{hypothesis} (not tested).",
        decided=False,
        **fields,
    )


def conclude_exactly(
    sums: Accumulator, codes: Tensor, n_resamples: int, generator: Generator
) -> Result:
    """The exact test of independent rows. ``codes`` are all or some of them, for the diagnosis."""
    model = sums.model

    def diagnosis(*, rejected: bool) -> Diagnosis:
        if not len(sums.conditionals):
            return diagnose(model, codes, generator, rejected=rejected)
        return diagnose_choices(sums.conditionals, rejected=rejected)

    scored = exact_bootstrap(sums, n_resamples, generator)
    bounded = _row_findings(sums.outliers, sums.n_rows) + _parity_findings(model, sums.parities)
    draws = combination.combine(scored)
    bounded = [replace(f, pvalue=_rank(f.pvalue, draws) / len(draws)) for f in bounded]
    size, error = effect_size(sums)
    result = conclude(
        model,
        scored,
        diagnosis,
        n_rows=sums.n_rows,
        draws=_raised(draws, min(f.pvalue for f in bounded)) if bounded else draws,
        hypothesis=f"{THIS_MODEL} (exact bootstrap for independent rows).",
        question="model",
        effect_size=size,
        effect_error=error,
    )
    if sums.outliers.n_impossible:
        # Whatever else was found may only be the work of the impossible rows.
        return replace(result, findings=tuple(bounded[:1]))
    strongest = max((abs(f.score) for f in result.findings if f.kind != "row"), default=0)
    significant = [f for f in bounded if f.pvalue <= LEVEL]
    leading = [f for f in significant if abs(f.score) > strongest]
    # A parity that is weaker than a probe of fewer sites is most likely its echo.
    trailing = [f for f in significant if f.rows and f not in leading]
    return replace(result, findings=(*leading, *result.findings, *trailing))


def _rank(pvalue: float, draws: np.ndarray) -> int:
    return max(1, math.ceil(pvalue * len(draws) - 1e-9))


def _raised(draws: np.ndarray, pvalue: float) -> np.ndarray:
    """The draws, with the data's statistic raised to the rank of a p-value from a tail bound."""
    beaten = np.sort(draws[1:])[-_rank(pvalue, draws)]
    return np.concatenate([[max(draws[0], beaten + 1e-3 * (1 + abs(beaten)))], draws[1:]])


def _row_findings(outliers: Outliers, n_rows: int) -> list[Finding]:
    bounds = outliers.pvalues(n_rows)
    rows = [outlier for outlier, p in zip(outliers.rows, bounds, strict=True) if p <= LEVEL]
    if not rows:
        return []
    if outliers.n_impossible:
        rows = [outlier for outlier in rows if outlier.evidence == math.inf]
        kind, score = "impossible", 0.0
        description = "share of rows that the model gives probability zero"
    else:
        kind, score = "row", math.sqrt(2 * rows[0].evidence)
        description = "share of rows that are each too unlikely to come from the model"
    share = (outliers.n_impossible or len(rows)) / n_rows
    indices = tuple(outlier.row for outlier in rows)
    return [
        Finding(kind, (), (), float(bounds[0]), 1, score, description, share, 0.0, rows=indices)
    ]


def _parity_findings(model: Model, parities: Parities) -> list[Finding]:
    """A parity that is one site away from a stronger one is its echo, and is left out."""
    found: list[Finding] = []
    for parity in parities.found():
        sites = parity.sites
        if parity.pvalue > LEVEL or any(len({*sites} ^ {*f.sites}) <= 2 for f in found):
            continue
        sign = (-1) ** len(sites)
        observed, expected = (sign * (1 - 2 * odd) for odd in (parity.observed, parity.expected))
        finding = Finding(
            kind=kind_of(sites),
            sites=sites,
            names=tuple(model.names[site] for site in sites),
            pvalue=parity.pvalue,
            direction=1 if observed > expected else -1,
            score=-sign * parity.score,
            description="mean product of the sites as spins of ±1",
            observed=float(observed),
            expected=float(expected),
        )
        found.append(finding)
    return found
