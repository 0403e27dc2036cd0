"""The question that a test answers and the route to its p-value, as data."""

import math
from dataclasses import dataclass, replace

from torch import Generator

from torchstein._support.pieces import pieces_of
from torchstein._support.wording import count
from torchstein.data.table import Data
from torchstein.data.units import FEWEST_UNITS, N_BUCKETS, Units
from torchstein.fitting.family import has_own_way, is_saturated
from torchstein.fitting.flat import n_parameters
from torchstein.goodness import cost
from torchstein.goodness.options import Options
from torchstein.goodness.question import Question
from torchstein.goodness.rows import Rows
from torchstein.goodness.tails.outliers import impossible_rows
from torchstein.model import Model
from torchstein.results.types import Route

#: Thresholds on the values (rows × sites) for each parameter, at which a family test's level
#: changes. With fewer than FEWEST, a fit can reproduce almost any rows. Below SCARCE, the highest
#: orders follow the fit's own errors. Below PLENTY, a fit is surer of itself than the truth is.
#: From AMPLE on, the jackknife is as good as simulation.
FEWEST, SCARCE, PLENTY, AMPLE = 4, 10, 36, 100
#: Beyond this many rows, KDSD takes its own bootstrap, which forms its kernel matrix only once.
EXACT_KDSD_ROWS = 200

_ROUTES: dict[Route, str] = {
    "exact": "exact bootstrap{of} for independent rows",
    "kdsd": "the published, asymptotic bootstrap{of}",
    "anytime": "bets on independent rows; its p-value holds however often it is read, and all "
    "else is for one look",
    "signs": "sign-flip bootstrap over {units}",
    "jackknife": "jackknife with a weak ridge, and sign flips over {units}",
    "simulation": "parametric bootstrap{of}, with every data set refitted {how}",
    "permutation": "exact test, by permuting {units}",
}


@dataclass(frozen=True)
class Plan:
    """Everything that is settled before the first draw.

    Attributes:
        question: What is asked, and of which model.
        rows: The rows that the route gets.
        options: What the user asked for.
        route: The null that gives the draws.
        n_draws: The most draws.
        obstacle: Why no p-value can be trusted, if that is so.
        refuted: Whether some row has probability zero, so that nothing else matters.
    """

    question: Question
    rows: Rows
    options: Options
    route: Route
    n_draws: int
    obstacle: str | None = None
    refuted: bool = False

    @property
    def model(self) -> Model:
        """The model under test, or a member of the family."""
        return self.question.model

    @property
    def values_per_parameter(self) -> float:
        """The independent values (rows × sites) for each of the family's parameters."""
        return self.rows.units.worth * self.model.n_sites / max(1, n_parameters(self.model))

    @property
    def hypothesis(self) -> str:
        """The question and the route in words, so that a pasted verdict stands alone."""
        statistic, units = self.options.statistic, self.rows.units
        named = {"groups": count(units.n_groups, "group"), "blocks": "blocks of rows"}
        route = _ROUTES[self.route].format(
            of=f" of {statistic.name}" if statistic else "",
            units=named.get(units.kind, "weighted rows" if units.weighted else "sets of rows"),
            how="by your own function" if self.question.refit else "with a weak ridge",
        )
        if self.route == "exact" and not self.model.exchangeable():
            route = "approximate bootstrap, which redraws each token after its own prefix"
        if self.refuted:
            route = "a row of probability zero refutes it, however the rows were gathered"
        return f"{self.question.claim} ({'not tested' if self.obstacle else route})."


def make_plan(
    question: Question, rows: Rows, options: Options, generator: Generator, asked: bool = True
) -> Plan:
    """Choose the route. A family test that was not ``asked`` for must be quick.

    Raises:
        TooSlowError: If the route would take too long.
    """
    model, units = question.model, rows.units
    plan = Plan(question, rows, options, "exact" if units.plain else "signs", options.n_draws)
    if rows.evidence:
        return replace(plan, route="anytime", obstacle=rows.evidence.obstacle)
    own_code = options.statistic or question.refit
    if own_code and rows.data.covariates:
        raise ValueError("statistic=, and a function as refit=, get no covariates; leave them out")
    if (
        (question.family or not units.plain)
        and not question.refit
        and _has_impossible(model.typical(), rows)
    ):
        # No fit removes a hard zero, and no dependence explains one.
        if not rows.tally:
            rows = replace(
                rows, data=replace(rows.data, weights=None), units=Units("rows", units.worth)
            )
        return replace(
            plan, rows=rows, options=replace(options, statistic=None), route="exact", refuted=True
        )
    plan = replace(plan, obstacle=_too_few_units(rows))
    if own_code:
        plan = replace(plan, rows=rows.thinned(generator), route="exact")
    if question.family:
        return _for_family(plan, asked)
    if options.statistic:
        if options.statistic.own_bootstrap and len(plan.rows.data) > EXACT_KDSD_ROWS:
            return replace(plan, route="kdsd")
        return replace(plan, n_draws=options.n_resamples or cost.N_RESAMPLES)
    return plan


def check_family_cost(model: Model, data: Data, n_resamples: int | None = None) -> None:
    """Raise ``TooSlowError`` where the family test would take hours. The model may be unfitted."""
    rows, options = Rows.of(model, model.encode(data), None), Options(True, n_resamples)
    if make_plan(Question(model, family=True), rows, options, Generator(model.device)).obstacle:
        # A long fit is not worth the news that its test cannot decide.
        cost.fits_within_reach(
            model, len(data), n_resamples, asked=True, insisted=bool(n_resamples)
        )


def without_chains(plan: Plan) -> Plan | None:
    """The plan for a family whose fit's chains do not mix, if there is one."""
    own_code = plan.options.statistic or plan.question.refit
    if own_code or has_own_way(plan.model) or len(plan.rows.data) < N_BUCKETS:
        return None
    return replace(plan, route="jackknife", n_draws=plan.options.n_draws)


def _for_family(plan: Plan, asked: bool) -> Plan:
    model, rows, n_resamples = plan.model, plan.rows, plan.options.n_resamples
    own_code = plan.options.statistic or plan.question.refit
    few = plan.values_per_parameter < AMPLE or len(rows.data) < 4 * N_BUCKETS
    simulate = rows.units.plain and (own_code or few or has_own_way(model))
    plan = replace(plan, route="simulation" if simulate else "jackknife")
    if not model.exchangeable():
        return replace(plan, obstacle="a sequence model can be tested only on held-out rows")
    if not plan.question.refit:
        plan = replace(plan, obstacle=plan.obstacle or _too_many_parameters(model, rows))
    if plan.obstacle:
        return plan
    n_fits = cost.fits_within_reach(
        model,
        len(rows.data),
        n_resamples if simulate else N_BUCKETS,
        asked=asked,
        insisted=bool(n_resamples),
    )
    return replace(plan, n_draws=n_fits) if simulate else plan


def _too_few_units(rows: Rows) -> str | None:
    units = rows.units
    if units.kind == "rows" and units.serial:
        return (
            "the rows' dependence showed only after the first of them had been taken as "
            "independent. If they were only sorted, pass independent=True; independent=False "
            "tests them in blocks"
        )
    n_units = units.n_groups or len(rows.data)
    if rows.tally:
        n_units = int(rows.tally.sizes.count_nonzero())
    if not units.plain and n_units < FEWEST_UNITS:
        kind = "groups" if units.n_groups else "rows"
        return f"there is too little independent data. It needs {FEWEST_UNITS} {kind}"
    return None


def _too_many_parameters(model: Model, rows: Rows) -> str | None:
    if not model.tabular():
        return None
    if not rows.data.covariates and is_saturated(model):
        return "the family is saturated. It can match any rows, so it cannot fail"
    needed = math.ceil(
        FEWEST * n_parameters(model) / max(1, sum(model.cardinalities) - model.n_sites)
    )
    # The jackknife grows cautious as rows grow few, so it needs only as many rows, of any worth.
    if len(rows.data) < needed:
        return (
            f"with so many parameters, it needs {needed:,} independent rows. One fit can still be "
            "tested on held-out rows, as the command does with --holdout"
        )
    return None


def _has_impossible(model: Model, rows: Rows) -> bool:
    """Whether the model gives some complete row probability zero."""
    if rows.tally:
        return rows.tally.outliers.n_impossible > 0
    if not model.tabular():
        return False
    codes = rows.data.codes
    pieces = filter(len, pieces_of(codes[codes.amin(1) >= 0] if rows.n_missing else codes, model))
    return any(impossible_rows(model, part, model.log_density(part)).any() for part in pieces)
