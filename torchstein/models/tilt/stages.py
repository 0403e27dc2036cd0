"""The fit that chooses a tilt's terms, in stages that held-out rows accept or refuse."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein.data.table import Data
from torchstein.data.units import FEWEST_UNITS, Units, effective_size
from torchstein.fitting.entry import estimate
from torchstein.fitting.family import bare_copy
from torchstein.fitting.flat import n_parameters
from torchstein.fitting.methods import default_method
from torchstein.fitting.penalties import WEAK_RIDGE
from torchstein.fitting.ridge import weak_ridge
from torchstein.fitting.scoring import PairedLosses, deal_folds, held_out_losses
from torchstein.model import Model
from torchstein.models.tilt.search import Search, Term
from torchstein.sampling.imputation import impute

if TYPE_CHECKING:
    from torchstein.models.tilt.static import Tilted

#: Each stage's threshold on scores, and its ridge on the summed loss. The first takes only what
#: survives the whole search. Later ones take weaker terms, and shrink them.
STAGES = ((None, WEAK_RIDGE), (2.25, 5.0), (1.5, 15.0))
MOST_ROUNDS = 4
#: The gain of weaker terms on held-out rows must exceed so many standard errors.
PROOF = 1.0
#: Fits within the search stop after so many steps. The last is not limited.
ROUGH_ITER = 25


@torch.no_grad()
def select(
    model: "Tilted",
    data: Data,
    *,
    generator: Generator,
    l1: float | str = 0.0,
    l2: float | None = None,
    holdout: float = 0.2,
    max_terms: int = 500,
) -> dict[str, Any]:
    """The method behind ``refine``. It replaces the model's terms, so a repeat chooses afresh."""
    if l1:
        raise ValueError("method='refine' chooses its terms without a lasso; leave out l1")
    if n_parameters(model.base):
        with torch.enable_grad():
            estimate(model.base, data, generator, default_method(model.base), l2=l2)
    rows = (
        replace(data, codes=impute(model.base, data.codes, generator)) if data.n_missing else data
    )
    units = Units.of(data)
    labels = units.labels(data)
    if (n_units := int(labels.max()) + 1) < FEWEST_UNITS:
        raise ValueError(f"refine needs {FEWEST_UNITS} independent rows or groups, not {n_units}")
    n_held = min(max(2, round(holdout * n_units)), n_units - 2)
    held = deal_folds(labels, n_units, generator) < n_held
    stages = _Stages(model, rows.take(~held), units, generator, l2)
    test, labels = rows.take(held), labels[held].unique(return_inverse=True)[1]

    def gain(before: Model, after: Model) -> tuple[float, float]:
        losses = torch.stack([held_out_losses(m, test.codes, generator) for m in (before, after)])
        paired = PairedLosses.of(losses, labels, test.weights, [False, False])
        return float(paired.loss[0] - paired.loss[1]), float(paired.error.max())

    terms, own = list[Term](), list[Term]()
    first = best = tried = stages.fitted(model.base, {})
    ridge = stages.ridge
    for threshold, shrinkage in progress(STAGES, "Refining"):
        stages.ridge = shrinkage
        tried, own = stages.settled(tried, own, threshold, max_terms)
        nats, error = gain(best, tried)
        if not own or nats < 0:
            break
        # Strict terms have proved themselves already. Weaker ones must do so here.
        if threshold is None or nats > PROOF * error:
            best, terms, ridge = tried, own, stages.ridge
    stages.ridge = ridge
    best = stages.simplest(best, terms)
    nats, error = gain(first, best) if terms else (0.0, 0.0)
    if terms:
        model.base = best.base
    model.take_terms(best)
    report = {"method": default_method(model.base), "n_terms": len(best.sites)}
    if terms:
        report |= {"method": "pseudolikelihood"} | stages.refit(model, data)
    return report | {"held_out_rows": len(test), "held_out_gain": nats, "held_out_error": error}


class _Stages:
    """Searches and fits, on the rows that choose."""

    def __init__(
        self, model: "Tilted", data: Data, units: Units, generator: Generator, l2: float | None
    ) -> None:
        self.data, self.generator, self.l2 = data, generator, l2
        self.ridge = WEAK_RIDGE
        self.kind, base = type(model), model.base
        self.search = Search(base, data, units, generator)
        means = self.search.indicators.centres.view(-1, base.n_sites).T
        self.centres = torch.cat([1 - means, means], 1) if base.n_states == 2 else means

    @torch.enable_grad()
    def refit(self, model: Model, data: Data, **options: Any) -> dict[str, Any]:
        """Fit in place, with the stage's ridge or the base's own, whichever is stronger."""
        size = effective_size(len(data), data.weights)
        l2 = max(self.ridge / size, weak_ridge(model, size) if self.l2 is None else self.l2)
        return estimate(model, data, self.generator, "pseudolikelihood", l2=l2, **options)

    def fitted(
        self, base: Model, sizes: dict[Term, float], centres: Tensor | None = None
    ) -> "Tilted":
        """A rough fit of these terms, which starts from these sizes."""
        d, planes = base.n_sites, self.search.indicators.planes.tolist()
        sites = [[member % d for member in term] for term in sizes]
        codes = [[planes[member // d] for member in term] for term in sizes]
        centres = self.centres if centres is None else centres
        model = self.kind(
            bare_copy(base), sites, list(sizes.values()), codes=codes, centres=centres
        )
        if n_parameters(model):
            self.refit(model, self.data, max_iter=ROUGH_ITER)
        return model

    def settled(
        self, model: "Tilted", terms: list[Term], threshold: float | None, most: int
    ) -> tuple["Tilted", list[Term]]:
        """Rounds of choosing and refitting, until the terms stay the same."""
        for _ in range(MOST_ROUNDS):
            sizes = self.search.step(model, terms, threshold, self.ridge)
            sizes = {term: sizes[term] for term in [*sizes][:most]}
            if set(sizes) == set(terms):
                break
            model, terms = self.fitted(model.base, sizes), list(sizes)
        return model, terms

    def simplest(self, model: "Tilted", terms: list[Term]) -> "Tilted":
        """A term may need its subsets only because of its centres, so try spins and plain 0/1."""
        widest = {t: 0.0 for t in terms if not any(set(t) < set(other) for other in terms)}
        if len(widest) == len(terms):
            return model
        size = self.search.size

        def criterion(one: "Tilted") -> float:
            losses = held_out_losses(one, self.search.codes, self.generator)
            charge = math.log(size) * sum(map(len, one.sites)) / 2
            return size * float(self.search.shares.double() @ losses) + charge

        centres = (torch.full_like(self.centres, c) for c in (1 / model.n_states, 0))
        return min([model, *(self.fitted(model.base, widest, c) for c in centres)], key=criterion)
