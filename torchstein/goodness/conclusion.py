"""From a plan and its draws to a ``Result``. Nothing else builds one."""

import math
from dataclasses import replace

from torch import Generator

from torchstein.data.table import are_named
from torchstein.goodness import combination, reach
from torchstein.goodness.diagnosis import NO_DIAGNOSIS, diagnose
from torchstein.goodness.draws import Draws
from torchstein.goodness.effect import effect_size
from torchstein.goodness.extent.entry import with_sizes
from torchstein.goodness.findings import findings, score_maps
from torchstein.goodness.plan import Plan
from torchstein.goodness.sizes import (
    at_its_clearer_end,
    described,
    model_rows,
    population,
    with_own_means,
)
from torchstein.goodness.tails import parities
from torchstein.goodness.tails.crossings import Crossings
from torchstein.results.types import LEVEL, Finding, Result

FROM_COPIES = (
    "Rows could not be drawn from this model, so the expected values are those of the data's "
    "copies, and can understate the misfit."
)


def conclude(plan: Plan, draws: Draws, generator: Generator) -> Result:
    """The verdict. A p-value from a tail bound leaves the bootstrap's own statistic as it is."""
    model, rows, tally = draws.model, draws.rows, draws.rows.tally
    ranked, bounded = combination.pvalue(draws.statistics), _bounded(plan, draws)
    plan = replace(plan, refuted=bool(tally and tally.outliers.n_impossible))
    plan = replace(plan, obstacle=plan.obstacle or (None if rows.mixed else reach.UNMIXED))
    # Bets have weighed the modes already, so their crossings serve only for findings.
    passed = rows.evidence and rows.evidence.pvalue > LEVEL
    crossed = None if passed else reach.crossings(plan, rows, generator)
    pvalue = min([ranked, *(finding.pvalue for finding in bounded)])
    pvalue = min(pvalue, _on_grid(crossed.pvalue(), draws)) if crossed else pvalue
    if rows.evidence:
        ranked = pvalue = rows.evidence.pvalue
    obstacle = None if plan.refuted else plan.obstacle
    if pvalue > LEVEL and not plan.refuted:
        obstacle = obstacle or draws.obstacle or reach.obstacle(plan, rows, generator)
    rejected, scored = pvalue <= LEVEL and not obstacle, () if obstacle else draws.scored
    # Whatever else was found may only be the work of the impossible rows.
    found, caveat = bounded[:1] if plan.refuted else [], None
    if rejected and not plan.refuted:
        found, caveat = _explained(plan, draws, bounded, crossed, generator)
    if rejected and tally and tally.evidence.ndim:
        cause = model.likely_cause(tally.evidence, found[0].score if found else 0.0)
        found[:1] = [_with_cause(finding, cause) for finding in found[:1]]
        caveat = f"The likely cause is {cause}." if cause and not found else caveat
    names = rows.data.names if model.tabular() and not are_named(model.names) else model.names
    site_scores, pair_scores = score_maps(model, scored)
    size, error = effect_size(tally) if tally else (None, None)
    diagnosis = NO_DIAGNOSIS
    if not (obstacle or plan.question.samples):
        diagnosis = diagnose(model, rows, generator, rejected=rejected)
    notes = [*plan.question.notes, *rows.notes, rows.units.note, caveat]
    if rows.n_missing:
        source = "the fitted family" if plan.question.family else "the model"
        source = "a fit to all samples" if plan.question.samples else source
        notes.append(f"Missing values were drawn from {source}, given the rest of their row.")
    if pvalue < ranked and not plan.refuted:
        notes.append("The p-value comes from a tail bound, on evidence that the bootstrap misses.")
    result = Result(
        statistic=float(draws.statistics[0]),
        pvalue=1.0 if obstacle else pvalue,
        null_distribution=draws.statistics[1 : 1 if obstacle else None],
        hypothesis=replace(plan, obstacle=obstacle).hypothesis,
        question=plan.question.word,
        samples=plan.question.samples,
        route=plan.route,
        n_rows=rows.n_given,
        rows_used=tally.n_used if tally else len(rows.data) * (len(draws.statistics) > 1),
        effective_rows=rows.units.worth,
        n_missing=rows.n_missing,
        names=names,
        data_description=rows.description or model.describe_rows(rows.n_given),
        findings=tuple(replace(f, names=tuple(names[site] for site in f.sites)) for f in found),
        site_scores=site_scores,
        pair_scores=pair_scores,
        obstacle=obstacle,
        notes=tuple(filter(None, notes)),
        effect_size=size,
        effect_error=error,
        **diagnosis._asdict(),
    )
    return with_sizes(result, plan, draws, generator)


def _bounded(plan: Plan, draws: Draws) -> list[Finding]:
    """Findings from tail bounds, which need independent rows unless a row is impossible."""
    tally = draws.rows.tally
    if not tally or not (plan.route in ("exact", "anytime") or tally.outliers.n_impossible):
        return []
    found = tally.outliers.findings(tally.n_rows) + tally.parities.findings()
    return [replace(f, pvalue=_on_grid(f.pvalue, draws)) for f in found]


def _with_cause(finding: Finding, cause: str) -> Finding:
    described = f"{finding.description}; the likely cause is {cause}"
    return replace(finding, description=described) if cause else finding


def _on_grid(pvalue: float, draws: Draws) -> float:
    """The next p-value that the bootstrap itself could give. Bets have no grid."""
    if draws.rows.evidence:
        return pvalue
    return max(1, math.ceil(pvalue * len(draws.statistics) - 1e-9)) / len(draws.statistics)


def _explained(
    plan: Plan,
    draws: Draws,
    bounded: list[Finding],
    crossed: Crossings | None,
    generator: Generator,
) -> tuple[list[Finding], str | None]:
    """The findings of a rejection, with the model's own means, or else a note that says so."""
    model, rows, scored = draws.model, draws.rows, draws.scored
    if scored and plan.question.word == "family":
        scored = described(model, scored, rows, generator)
    ranked = findings(scored, rows.units.worth) if scored else []
    if plan.question.samples:
        return ranked, None
    wanted = ranked or crossed or any(finding.sites for finding in bounded)
    z = population(rows, generator)
    own = model_rows(model, ranked, rows.units.worth, generator, z) if wanted else None
    if own is not None:
        n_versions = min(32, rows.tally.n_versions) if rows.tally else 4
        ranked = ranked and findings(
            with_own_means(model, scored, own, n_versions, generator, z), rows.units.worth
        )
        if plan.question.family:
            ranked = [at_its_clearer_end(finding, model, rows, own) for finding in ranked]
        bounded = [parities.with_mean(f, own) if f.sites else f for f in bounded]
    found = _in_order(ranked, bounded)
    far = crossed.findings(crossed.after if own is None else own) if crossed else []
    far = [replace(f, pvalue=_on_grid(f.pvalue, draws)) for f in far if f.example or not found]
    # A wrong share of a sealed mode explains other findings. That of a leaky one may be their echo.
    sealed = crossed and crossed.modes and crossed.modes.sealed
    found = far + found if sealed else found + far
    return found, FROM_COPIES if wanted and own is None and model.tabular() else None


def _in_order(ranked: list[Finding], bounded: list[Finding]) -> list[Finding]:
    strongest = max((abs(f.score) for f in ranked if f.kind != "row"), default=0)
    significant = [f for f in bounded if f.pvalue <= LEVEL]
    leading = [f for f in significant if abs(f.score) > strongest]
    # A parity that is weaker than a probe of fewer sites is most likely its echo.
    return [*leading, *ranked, *(f for f in significant if f.rows and f not in leading)]
