"""A result's sizes. Each is found when it is first read, so a test that needs only p stays fast."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Generator

from torchstein._support.later import Later
from torchstein._support.limits import MAX_STATES, WORKING_CELLS
from torchstein._support.modes import plain_modes
from torchstein.data.fingerprints import row_fingerprint
from torchstein.data.units import FEWEST_UNITS
from torchstein.goodness.draws import Draws
from torchstein.goodness.extent.cells import merged, with_lone_row
from torchstein.goodness.extent.errors import error_bounds
from torchstein.goodness.extent.evidence import Evidence, set_aside
from torchstein.goodness.extent.excess import excess_loss, gain_over_independence
from torchstein.goodness.extent.mending import finding_sizes
from torchstein.goodness.extent.moments import Moments, law_of
from torchstein.goodness.extent.network import network
from torchstein.goodness.plan import Plan
from torchstein.model import has_joint
from torchstein.results.types import Finding, Result, Size, Sizes

Value = TypeVar("Value")


def with_sizes(result: Result, plan: Plan, draws: Draws, generator: Generator) -> Result:
    """The result with one finding for each set of sites, and with all the sizes that it can have.

    Too large a model is not copied, so it has sizes only where a tolerance asks for them at once.
    """
    tolerance, found = plan.options.tolerance, merged(result.findings)
    several = not result.samples and len(draws.rows.data) >= FEWEST_UNITS
    if several:
        found = [with_lone_row(finding, draws.model, draws.rows) for finding in found]
    result, model = replace(result, findings=tuple(found), tolerance=tolerance), draws.model
    large = model.costly or sum(value.numel() for value in model.parameters()) > WORKING_CELLS
    measurable = model.tabular() and has_joint(model) and several and model.n_states <= MAX_STATES
    # Errors that follow a covariate have no bounds, so they could not be shown to be small.
    measurable &= model.typical() is model and not (tolerance and draws.rows.data.covariates)
    if not measurable or plan.refuted or not result.decided or (large and tolerance is None):
        return result
    extent = _Extent(plan, draws, found, generator.initial_seed())
    sizes = Sizes(*map(extent.later, (extent.bounds, extent.excess, extent.gain, extent.network)))
    each = extent.later(extent.of_findings)
    if tolerance is not None:
        # They are found from all the rows, which the result must not keep.
        for value in (*sizes, each):
            value.get()
    found = [replace(f, _size=Later(partial(_pick, each, k))) for k, f in enumerate(found)]
    return replace(result, findings=tuple(found), _sizes=sizes)


def _pick(sizes: Later[list[Size | None] | None], place: int) -> Size | None:
    return every[place] if (every := sizes.get()) else None


class _Extent:
    """Findings concern the model that was measured. The other sizes concern the user's own fit."""

    def __init__(self, plan: Plan, draws: Draws, found: list[Finding], seed: int) -> None:
        question = plan.question
        whole = plan.options.tolerance is not None
        self.evidence = Evidence.of(plan.rows, draws.rows, seed, whole=whole)
        self.found, self.family = found, question.family
        recipe, given = plan.model.recipe, plan.rows.given
        self.fitted = question.family or bool(
            recipe and given and recipe.rows == row_fingerprint(given.codes)
        )
        own = plan.model if plan.options.refit is None else draws.model
        self.snapshot = None if whole else set_aside(own)
        self.model = self.snapshot.model if self.snapshot else own
        self.measured = self.model if own is draws.model or not found else draws.model
        self.law = Later(partial(law_of, self.model, self.evidence))

    def later(self, method: Callable[[], Value]) -> Later[Value | None]:
        def run() -> Value | None:
            with plain_modes(), torch.no_grad(), ExitStack() as stack:
                try:
                    stack.enter_context(self.snapshot.restored() if self.snapshot else ExitStack())
                except ValueError:  # The model reads a Python number, which has changed.
                    return None
                return method()

        return Later(run)

    @cached_property
    def moments(self) -> Moments | None:
        law = self.law.get()
        return law and Moments(self.model, law, self.evidence, self.found)

    def bounds(self) -> Any:
        return self.moments and error_bounds(self.moments, self.evidence, fitted=self.fitted)

    def excess(self) -> Any:
        return self.moments and excess_loss(self.moments, self.evidence)

    def gain(self) -> Any:
        return self.moments and gain_over_independence(self.model, self.evidence)

    def network(self) -> Any:
        return network(self.model, self.evidence)

    def of_findings(self) -> Any:
        model = self.measured
        law = self.law if model is self.model else Later(partial(law_of, model, self.evidence))
        return finding_sizes(model, self.evidence, self.found, law.get, family=self.family)
