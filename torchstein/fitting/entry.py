"""``fit``: its arguments, the model that it starts from, and the recipe that it leaves."""

import copy
import inspect
import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count, float_tensor
from torchstein._support.jsonable import jsonable
from torchstein._support.modes import plain_modes, thawed
from torchstein._support.pieces import pieces_of
from torchstein._support.randomness import Rng, draw_seed, make_generator
from torchstein.data.covariates import Covariates
from torchstein.data.fingerprints import parameter_fingerprint, row_fingerprint, row_sketch
from torchstein.data.lags import with_known_history
from torchstein.data.maps import as_rows, by_site, shared_states
from torchstein.data.recipe import Recipe
from torchstein.data.states import show
from torchstein.data.table import Data, are_named
from torchstein.data.units import checked_independent
from torchstein.fitting import methods as estimators
from torchstein.fitting.errors import Training
from torchstein.fitting.flat import trainable
from torchstein.fitting.missing import Completions
from torchstein.model import Model
from torchstein.models import driven, family_named, tied_form
from torchstein.sampling.vetting import vet


@plain_modes()
def fit(
    family: type[Model] | Model | str,
    data: Any,
    *,
    covariates: Any = None,
    lags: int = 0,
    tied: bool = False,
    graph: Any = None,
    method: str | None = None,
    l1: float | str = 0.0,
    l2: float | None = None,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    independent: bool | None = None,
    states: Any = None,
    rng: Rng = None,
    **options: Any,
) -> Model:
    """Minimise mean_rows [−Σ_i log μ_i(x_i | rest)] + l1 Σ|θ| + l2 Σθ², and return a new model.

    θ are the family's interactions, each edge once. Unless ``l2=0``, the other parameters get a
    ridge of 0.01 / n, which keeps the field of a constant column finite. Missing values are drawn
    from the fit as it proceeds, which is right if they are missing at random.

    Args:
        family: A class, its name in lower case, or a model to start from, which is not changed.
        data: (rows, sites). The fit runs on its device, or on that of the model to start from.
        covariates: For each row, numbers or labels on which the fields depend linearly. The
            result is then a ``Conditional`` model, with the family as its ``base``.
        lags: The fields also depend on so many earlier rows of the same group. Rows that lack
            them serve only as history.
        tied: One coupling and one field for all sites, so that ``data`` may be a single map or
            image. ``covariates`` may then have a row for each site instead.
        graph: A boolean (d, d) matrix of the pairs that may interact. By default, all.
        method: "pseudolikelihood", "exact" (the likelihood, for small models), "likelihood"
            (by Monte Carlo), "discrepancy", or one of the family's own.
        l1: The lasso, which sets weak edges to exactly zero. "ebic" lets EBIC choose the lasso,
            and then fits the edges that it keeps without shrinking them.
        l2: The ridge. By default 0.5 / n for n rows, or more for many tables of q × q
            couplings, or 0.01 / n for the exact likelihood. Where so weak a ridge would learn
            mostly noise, held-out rows choose it.
        groups: For each row, the independent unit that it belongs to. EBIC then counts fewer rows.
        weights: The share of each row in the population.
        counts: How many times each row was seen.
        independent: True declares the rows independent, whatever their order or groups. Otherwise
            EBIC counts fewer rows where neighbours or groups share their covariances.
        states: The values of the sites in their order. By default, those seen.
        rng: The seed for missing values, minibatches and random starts.
        **options: For the family, such as ``n_hidden``, or the method, such as ``gamma``,
            ``max_iter``, ``epochs``, ``batch_size`` and ``lr``.

    Returns:
        The fitted model. ``model.recipe.report`` holds the loss, the penalties and the
        ``effective_rows`` that were used,
        and whether the search converged; if it did not, there is also a warning.

    >>> model = fit("ising", [[0, 0], [0, 1], [1, 0], [1, 1]], counts=[40, 10, 10, 40], l2=0)
    >>> round(model.couplings[0, 1].item(), 2)
    0.69
    """
    _check_numbers(l1=l1, l2=l2, **options)
    of_sites = None
    if tied:
        data, states, of_sites = _as_maps(family, data, graph, states, covariates, lags)
        covariates = None if of_sites else covariates
    elif isinstance(family, Model):
        family, covariates = family.placed(covariates)
    marks = {"weights": weights, "groups": groups, "counts": counts, "covariates": covariates}
    given = options | ({} if states is None else {"states": states})
    model, rows, generator, rest = _prepare(family, data, graph, rng, marks, given)
    model = tied_form(model, of_sites and of_sites.to(model.device)) if tied else model
    if check_count(lags, "lags", 0) not in (0, model.lags) and model.typical() is not model:
        raise ValueError(
            f"the model to start from has lags={model.lags}, which a fit cannot change"
        )
    if (rows.covariates or lags) and model.typical() is model:
        model = driven(model, rows, lags)
    settings = {"method": method or estimators.default_method(model), "l1": l1, "l2": l2} | rest
    settings |= {"independent": True} if checked_independent(independent) else {}
    _run(model, rows, generator, jsonable(settings))
    if model.recipe and not model.recipe.report.get("converged", True):
        warnings.warn(
            f"the fit of {type(model).__name__} stopped before it converged; "
            "give it a larger max_iter or l2",
            RuntimeWarning,
            stacklevel=3,
        )
    return model


def starting_model(
    family: type[Model] | Model | str,
    data: Any,
    *,
    graph: Any = None,
    rng: Rng = None,
    **options: Any,
) -> tuple[Model, Data]:
    """The unfitted model and the rows that ``fit`` would begin with."""
    return _prepare(family, data, graph, rng, {}, options)[:2]


@torch.inference_mode(False)
def repeat_fit(model: Model, data: Data, generator: Generator) -> Model:
    """The fit that made ``model``, on other rows, from a start that knows nothing of the first."""
    if model.recipe is None or model.recipe.tool:
        raise ValueError("only a model made by fit has a recipe that can be repeated")
    fresh = copy.deepcopy(model)
    forget(fresh, generator)
    _run(fresh, data, generator, model.recipe.options)
    return fresh


def estimate(
    model: Model, data: Data, generator: Generator, method: str, **options: Any
) -> dict[str, Any]:
    """Fit ``model`` in place by the named method, and return its report."""
    own = model.estimators()
    model.check_joint("fit")
    general = {name: partial(function, model) for name, function in estimators.GENERAL.items()}
    methods: dict[str, Callable[..., Any]] = {**general, **own}
    if method not in methods:
        offered = [name for name in methods if name != "family"]
        raise ValueError(f"method must be one of {show(offered)}, not {method!r}")
    accepted = inspect.signature(methods[method]).parameters
    if not any(entry.kind is entry.VAR_KEYWORD for entry in accepted.values()) and (
        unknown := [name for name in options if name not in accepted]
    ):
        raise ValueError(
            f"neither {type(model).__name__} nor method={method!r} has the option {unknown[0]!r}"
        )
    if model.typical() is not model and method != "pseudolikelihood":
        raise ValueError(f"covariates and lags need method='pseudolikelihood', not {method!r}")
    if not trainable(model):
        raise ValueError(f"this {type(model).__name__} has no parameters to fit")
    if (dtype := model.dtype) in (torch.float16, torch.bfloat16):
        # A search cannot see its own progress through the rounding of half precision.
        report = estimate(model.float(), data, generator, method, **options)
        model.to(dtype)
        return report
    if method in own and data.n_missing and model.tabular() and not model.sums_out_missing():
        estimators.pseudolikelihood(model, data, generator=generator)
        data = replace(data, codes=Completions(model, data, generator).codes)
    return methods[method](data, generator=generator, **options) or {}


def _prepare(
    family: Any, table: Any, graph: Any, rng: Rng, marks: dict[str, Any], options: dict[str, Any]
) -> tuple[Model, Data, Generator, dict[str, Any]]:
    """A private model, its rows, a generator, and the options that the family did not take."""
    family = family_named(family) if isinstance(family, str) else family
    kind = type(family) if isinstance(family, Model) else family
    if not (isinstance(kind, type) and issubclass(kind, Model)):
        raise ValueError(f"family must be a model class, its name or a model, not {family!r}")
    if isinstance(family, Model):
        if "states" in options:
            raise ValueError("states= cannot change the states of the model to start from")
        vet(family)
        data, taken = family.encode(table), {}
    else:
        taken = _named_by(kind.training_data, options, also=("states", "names"))
        data = kind.training_data(table, **taken)
    data = data.annotate(**marks)
    generator = make_generator(rng, "fit", data.codes.device)
    if isinstance(family, Model) and graph is None:
        model = thawed(copy.deepcopy(family))
    else:
        building = _named_by(kind.blank, options | {"generator": generator})
        model = kind.blank(data, None if graph is None else _edges(graph, data), **building)
        model.to(data.codes.device, family.dtype if isinstance(family, Model) else None)
        taken |= building
    return model, data, generator, {name: options[name] for name in options if name not in taken}


def _as_maps(
    family: Any, table: Any, graph: Any, states: Any, covariates: Any, lags: int
) -> tuple[Any, Any, Covariates | None]:
    """For a tied fit: the maps as rows, the states of all sites, and any covariates of those."""
    if isinstance(family, Model) or lags:
        raise ValueError("tied=True needs a family to start from, not a model, and takes no lags")
    table = table if graph is None else as_rows(table, np.shape(graph)[0])
    n_rows, n_sites = len(table), np.shape(table)[-1]
    of_sites = by_site(covariates, n_sites)
    if of_sites and n_rows == n_sites and np.ndim(covariates) < 3:
        raise ValueError(
            "there are as many rows as sites, so covariates could belong to either; "
            "give those of the sites in shape (1, sites, k), or leave out a row"
        )
    return table, shared_states(table) if states is None else states, of_sites


def _run(model: Model, data: Data, generator: Generator, options: dict[str, Any]) -> None:
    if data.n_missing == data.codes.numel():
        raise ValueError("every value in the data is missing")
    data = with_known_history(model.with_inputs(data))
    _refuse_impossible(model.typical(), data)
    settings = dict(options)
    if settings.pop("independent", False):
        data = replace(data, groups=None, independent=True)
    report = estimate(model, data, generator, **settings)
    vet(model)  # At a start of zeros, any conditionals come from a joint law.
    model.recipe = Recipe(
        parameters=parameter_fingerprint(model),
        options=options,
        rows=row_fingerprint(data.codes),
        sketch=row_sketch(data.codes),
        n_rows=len(data),
        report=report | {"n_missing": data.n_missing},
    )
    model._training = Training.of(model, data)


@torch.no_grad()
def _refuse_impossible(model: Model, data: Data) -> None:
    """No fit removes a hard zero, and conditionals alone can miss a row that breaks two."""
    if model.tabular():
        pieces = pieces_of(data.codes, model)
        ruled_out = [
            model.log_density(p.clamp(min=0)).isneginf() & (p.amin(1) >= 0) for p in pieces
        ]
        if len(rows := torch.cat(ruled_out).nonzero()):
            raise ValueError(f"row {int(rows[0])} is impossible under the model to start from")


def _named_by(
    function: Callable[..., Any], options: dict[str, Any], also: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The options that ``function`` lists by name."""
    names = {*inspect.signature(function).parameters, *also}
    return {name: value for name, value in options.items() if name in names}


def _check_numbers(**options: Any) -> None:
    for name in ("l1", "l2", "gamma", "lr", "max_iter", "epochs", "batch_size"):
        value = options.get(name)
        if (value is None and name != "l1") or (name, value) == ("l1", "ebic"):
            continue
        if name in ("max_iter", "epochs", "batch_size"):
            check_count(value, name)
        elif (name, value) == ("lr", 0):
            raise ValueError("lr must be above zero, or no step would change the model")
        elif not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            also = " or 'ebic'" if name == "l1" else ""
            raise ValueError(f"{name} must be a number from zero up{also}, not {value!r}")


def _edges(graph: Any, data: Data) -> Tensor:
    """The (edges, 2) pairs i < j that a symmetric matrix allows. Its diagonal is ignored."""
    if hasattr(graph, "columns") and are_named(data.names):
        order = {str(name): k for k, name in enumerate(graph.columns)}
        if are_named(list(order)):
            if absent := [name for name in data.names if name not in order]:
                raise ValueError(f"graph has no column {show(absent)}")
            index = [order[name] for name in data.names]
            graph = graph.iloc[index, index]
    if hasattr(graph, "tocoo"):
        where = torch.from_numpy(np.stack(graph.nonzero()))
        ones = torch.ones(where.shape[1])
        graph = torch.sparse_coo_tensor(where, ones, graph.shape, check_invariants=False)
    sparse = isinstance(graph, Tensor) and graph.layout != torch.strided
    matrix = graph.detach() if sparse else float_tensor(graph, "graph")
    if matrix.shape != (shape := (data.n_sites, data.n_sites)):
        raise ValueError(f"graph must have shape {shape}, not {tuple(matrix.shape)}")
    entries = matrix.to_sparse_coo().coalesce()
    first, second = entries.indices()[:, entries.values() != 0]
    lonely = ~torch.isin(second * data.n_sites + first, first * data.n_sites + second)
    if lonely.any():
        i, j = int(first[lonely][0]), int(second[lonely][0])
        raise ValueError(f"graph must be symmetric, but it allows ({i}, {j}) and not ({j}, {i})")
    return torch.stack([first, second], 1)[first < second].to(data.codes.device)


@torch.no_grad()
def forget(model: Model, generator: Generator) -> None:
    """Small random parameters, or a layer's own usual start. Hard zeros stay."""
    for value in trainable(model).values():
        noise = torch.randn(value.shape, generator=generator, device=value.device)
        value.copy_(torch.where(value.isfinite(), 0.01 * noise, value))
    for layer in model.modules():
        own = [value.requires_grad for value in layer.parameters(recurse=False)]
        if (reset := getattr(layer, "reset_parameters", None)) and own and all(own):
            # Layers draw from the global generator, which is put back as it was.
            with torch.random.fork_rng():
                torch.manual_seed(draw_seed(generator))
                reset()
