"""``refine``: add the terms that a model lacks, for as long as held-out rows gain by them."""

import copy
from typing import Any

from torchstein._support.checks import check_count
from torchstein._support.modes import plain_modes, thawed
from torchstein._support.randomness import Rng
from torchstein.data.table import Data
from torchstein.fitting.entry import fit
from torchstein.fitting.family import on_own_graph
from torchstein.model import Model
from torchstein.models.tilt.static import Tilted
from torchstein.sampling.vetting import vet


@plain_modes()
def refine(
    model: Model,
    data: Any,
    *,
    holdout: float = 0.2,
    max_terms: int = 500,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    independent: bool | None = None,
    rng: Rng = None,
) -> Model:
    """log p(x) = log model(x) + Σ_t size_t · term_t(x), for the products of sites that it lacks.

    Most of the rows choose terms, among the probes of ``gof_test``. The others choose none: they
    say when to stop, and measure the gain. The sizes are then fitted to all rows, by
    pseudolikelihood. A fitted model is refitted along with them, and a given one stays as it is.

    Args:
        model: Any model of rows in a table, without covariates. It is not changed.
        data: (rows, sites). NaN means missing.
        holdout: The share of the rows that is held out, in whole groups or blocks.
        max_terms: The most terms to add.
        groups: For each row, the independent unit that it belongs to.
        weights: The share of each row in the population.
        counts: How many times each row was seen.
        independent: True declares the rows independent, whatever their order or groups.
        rng: A seed or a generator.

    Returns:
        A fitted ``Tilted`` model, whose ``terms`` is a table. ``recipe.report`` has the
        ``held_out_gain`` in pseudolikelihood, in nats a row, and its ``held_out_error``.

    >>> import torchstein as ts
    >>> truth = ts.Tilted(ts.Ising.lattice((2, 3)), [(0, 2, 4)], [2.0])
    >>> rows = ts.sample(truth, 5000, rng=0)
    >>> refine(ts.fit(ts.Ising, rows), rows, rng=0).terms.sites.tolist()
    [(0, 2, 4)]
    """
    vet(model)
    if model.typical() is not model or (isinstance(data, Data) and data.covariates):
        raise ValueError("refine takes a model and rows without covariates or lags")
    if not (isinstance(holdout, float) and 0 < holdout < 1):
        raise ValueError(f"holdout must lie between 0 and 1, not {holdout!r}")
    start = Tilted(copy.deepcopy(model), [])
    base, recipe = thawed(start.base), model.recipe
    if recipe and recipe.options.get("l1") and base.allowed_edges():
        # Without the lasso, a refit would bring back every edge that it removed.
        base = on_own_graph(base, model.encode(data))
    start.base = base if recipe and not model.costly else base.requires_grad_(False)
    options: dict[str, Any] = {"holdout": holdout, "max_terms": check_count(max_terms, "max_terms")}
    marks = {"groups": groups, "weights": weights, "counts": counts, "independent": independent}
    own = None if recipe is None else recipe.options.get("l2")
    return fit(start, data, method="refine", l2=own, rng=rng, **options, **marks)
