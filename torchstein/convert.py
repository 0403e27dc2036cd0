"""Models from other tools' objects.

Each function takes ``fitted``: whether the tool fitted the model to data. ``gof_test`` must then
be told which question to ask, because a fit tested as given on its own rows is misjudged.
"""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from torchstein._support.checks import check_shape, float_tensor
from torchstein.data.states import show
from torchstein.data.table import are_named, site_names
from torchstein.files.graphical import pgmpy_model
from torchstein.files.imports import mark_fitted, require, site_numbers
from torchstein.models.factor_graph.model import FactorGraph
from torchstein.models.pairwise.ising import Ising
from torchstein.models.rbm.model import RBM

__all__ = [
    "from_coniii",
    "from_dimod",
    "from_isingfit",
    "from_networkx",
    "from_pgmpy",
    "from_sklearn",
]


def from_dimod(bqm: Any, *, beta: float = 1.0, fitted: bool = False) -> Ising:
    """log p(s) = -β (h·s + Σ_{i<j} J_ij s_i s_j), from a ``BinaryQuadraticModel``.

    The states are those of its vartype, and the sites take its variables' names.
    """
    require(bqm, "spin", "a dimod BinaryQuadraticModel")
    sites, spin = site_numbers(bqm.variables), bqm.spin
    model = Ising(
        -beta * np.array(list(spin.quadratic.values()), np.float64),
        -beta * np.array([spin.linear[variable] for variable in sites], np.float64),
        edges=[(sites[u], sites[v]) for u, v in spin.quadratic],
        names=map(str, sites),
        states=sorted(bqm.vartype.value),
    )
    return mark_fitted(model, "dimod") if fitted else model


def from_networkx(
    graph: Any,
    *,
    weight: str | None = "weight",
    field: str | None = "field",
    beta: float = 1.0,
    fitted: bool = False,
) -> Ising:
    """log p(s) = β (Σ_edges w_ij s_i s_j + Σ_i h_i s_i) on ±1, from an undirected graph.

    Args:
        graph: Its nodes are the sites.
        weight: The edge attribute that holds w. An edge without it has w = 1.
        field: The node attribute that holds h. A node without it has h = 0.
        beta: The inverse temperature.
        fitted: Whether the weights were fitted to data.
    """
    require(graph, "is_multigraph", "a networkx graph")
    if graph.is_directed() or graph.is_multigraph():
        raise ValueError("an Ising model needs an undirected graph without parallel edges")
    sites, edges = site_numbers(graph.nodes), list(graph.edges(data=True))
    model = Ising(
        beta * np.array([about.get(weight, 1) for _, _, about in edges], np.float64),
        beta * np.array([graph.nodes[node].get(field, 0) for node in sites], np.float64),
        edges=[(sites[u], sites[v]) for u, v, _ in edges],
        names=map(str, sites),
    )
    return mark_fitted(model, "another tool") if fitted else model


def from_sklearn(rbm: Any, *, fitted: bool = True) -> RBM:
    """log p(v) = bᵀv + Σ_k softplus(c_k + components_[k]·v), from a fitted ``BernoulliRBM``."""
    require(rbm, "intercept_hidden_", "a fitted scikit-learn BernoulliRBM")
    names = getattr(rbm, "feature_names_in_", None)
    model = RBM(rbm.components_.T, rbm.intercept_visible_, rbm.intercept_hidden_, names=names)
    return mark_fitted(model, "scikit-learn") if fitted else model


def from_pgmpy(network: Any, *, fitted: bool = False) -> FactorGraph:
    """p(x) ∝ Π_f table_f[x], from a discrete Markov network, Bayesian network or factor graph.

    The sites keep their variables' names and the names of their states. A Bayesian network
    gives a ``BayesianNetwork``, whose refits keep its independences.
    """
    model = pgmpy_model(network)
    return mark_fitted(model, "pgmpy") if fitted else model


def from_coniii(
    multipliers: Any, *, names: Iterable[str] | None = None, fitted: bool = True
) -> Ising:
    """log p(s) = h·s + Σ_{i<j} J_ij s_i s_j on ±1, from one vector: h, then J's upper triangle.

    >>> from_coniii([0.1, 0.2, 0.5]).couplings.detach()
    tensor([[0.0000, 0.5000],
            [0.5000, 0.0000]])
    """
    vector = float_tensor(getattr(multipliers, "multipliers", multipliers), "multipliers")
    d = math.isqrt(2 * vector.numel())
    if vector.shape != (d * (d + 1) // 2,):
        raise ValueError(
            f"multipliers must be d + d(d-1)/2 numbers for d sites, not shape {tuple(vector.shape)}"
        )
    model = Ising(vector[d:], vector[:d], edges=np.stack(np.triu_indices(d, 1), 1), names=names)
    return mark_fitted(model, "ConIII") if fitted else model


def from_isingfit(
    weiadj: Any,
    thresholds: Any,
    *,
    responses: tuple[float, float] | None = None,
    names: Iterable[str] | None = None,
    fitted: bool = True,
) -> Ising:
    """log p(y) = ½ yᵀWy + tᵀy, from IsingFit's ``weiadj`` and ``thresholds``.

    Args:
        weiadj: W, which bootnet calls ``graph``. A DataFrame's columns name the sites, and
            labelled rows and thresholds are matched to them.
        thresholds: t, which bootnet calls ``intercepts``. IsingFit gives up on a node that hardly
            varies, and makes its threshold infinite. A named node of that kind is left out.
        responses: The two values of y that the numbers are for: (0, 1) from IsingFit itself, and
            the data's own from bootnet. By default 0 and 1, and other numbers in rows are refused.
        names: The names of the sites.
        fitted: Whether the numbers were fitted to data.

    >>> from_isingfit([[0, 2], [2, 0]], [-1, -1]).prob_one([[0, 1]]).detach()
    tensor([[0.7311, 0.2689]])
    """
    if hasattr(weiadj, "columns"):
        order = list(weiadj.columns)
        names = map(str, order) if names is None else names
        weiadj, thresholds = (_in_order(table, order) for table in (weiadj, thresholds))
    values = [0, 1] if responses is None else float_tensor(responses, "responses").tolist()
    if np.shape(values) != (2,) or values[0] == values[1]:
        raise ValueError(f"responses must be two different numbers, not {responses!r}")
    thresholds = thresholds.detach().cpu() if isinstance(thresholds, Tensor) else thresholds
    given = np.asarray(thresholds, np.float64).flatten()
    weights = float_tensor(weiadj, "weiadj")
    check_shape(weights, "weiadj", (len(given), len(given)))
    sites, kept = site_names(names, len(given)), np.flatnonzero(~np.isinf(given))
    if lost := [name for name, value in zip(sites, given, strict=True) if np.isinf(value)]:
        reason = f"IsingFit could not fit {show(lost)}, whose threshold is infinite"
        if not are_named(sites):
            raise ValueError(f"{reason}; give names=, and the model will be of the other nodes")
        warnings.warn(f"{reason}, so the model is of the other nodes", stacklevel=2)
    # With y = low + step·x, this is a law of x in {0, 1}.
    weights, low, step = weights[kept][:, kept], min(values), max(values) - min(values)
    model = Ising.from_binary(
        step**2 * weights,
        step * (weights.new_tensor(given[kept]) + low * weights.sum(1)),
        names=[sites[site] for site in kept],
        states=sorted(values),
    )
    coding = "assumed" if responses is None else ""
    return mark_fitted(model, "IsingFit", coding) if fitted else model


def _in_order(table: Any, labels: list[Any]) -> Any:
    return table.loc[labels] if hasattr(table, "loc") and set(table.index) == set(labels) else table
