"""Common statistics, each with its Lipschitz constants."""

import torch
from torch import Tensor

from torchstein.bounds.factors import Factors
from torchstein.data.states import State, plain, positions, show
from torchstein.exact.enumeration import along, in_double, log_probabilities
from torchstein.exact.functions import Statistic, site_index
from torchstein.model import Model


def marginal(model: Model, site: int | str, state: State | None = None) -> Statistic:
    """f(x) = 1[x_site = state], by default the site's last state. a is 1 there and 0 elsewhere.

    >>> import torchstein as ts
    >>> marginal(ts.Ising(torch.zeros(2, 2)), 0)([[1, -1], [-1, -1]])
    tensor([1., 0.], dtype=torch.float64)
    """
    index = site_index(site, model)
    name, states = model.names[index], model.states[index]
    (code,) = positions((states[-1] if state is None else plain(state),), states)
    if code is None:
        raise ValueError(f"site {name!r} has the states {show(states)}, not {state!r}")
    lipschitz = torch.zeros(model.n_sites, dtype=torch.float64, device=model.device)
    lipschitz[index] = 1
    description = f"the indicator of {states[code]!r} at site {name!r}"
    return Statistic(description, lipschitz, model, lambda x: (x[:, index] == code).double())


def magnetisation(model: Model) -> Statistic:
    """f(x) = (1/d) Σ_i x_i, so a_i = 2/d for spins. Text labels count as 0, 1, ... in order.

    >>> import torchstein as ts
    >>> magnetisation(ts.Ising(torch.zeros(2, 2))).lipschitz
    tensor([1., 1.], dtype=torch.float64)
    """
    values = _values(model)
    lipschitz = (values.amax(1) - values.amin(1)) / model.n_sites
    return Statistic("the magnetisation", lipschitz, model, lambda x: values.T.gather(0, x).mean(1))


def pair_moment(model: Model, first: int | str, second: int | str) -> Statistic:
    """f(x) = x_i x_j, so a_i = a_j = 2 for spins. Text labels count as 0, 1, ... in order.

    >>> import torchstein as ts
    >>> pair_moment(ts.Ising(torch.zeros(3, 3)), 0, 2).lipschitz
    tensor([2., 0., 2.], dtype=torch.float64)
    """
    i, j = site_index(first, model), site_index(second, model)
    values = _values(model)
    lipschitz = values.new_zeros(model.n_sites)
    for site, other in ((i, j), (j, i)):
        lipschitz[site] += (values[site].max() - values[site].min()) * values[other].abs().max()
    name = f"the product of sites {model.names[i]!r} and {model.names[j]!r}"
    return Statistic(name, lipschitz, model, lambda x: values[i, x[:, i]] * values[j, x[:, j]])


def energy(model: Model) -> Statistic:
    """f(x) = −log μ(x), up to a constant. For an Ising model a_i = 2 (|h_i| + Σ_j |J_ij|).

    >>> import torchstein as ts
    >>> energy(ts.Ising([[0, 0.5], [0.5, 0]], [1, 0])).lipschitz
    tensor([3., 1.], dtype=torch.float64)
    """
    if (factors := Factors.of(model)) is not None:
        lipschitz = factors.advantages(undefined=-torch.inf).amax((1, 2))
    else:
        law = log_probabilities(model)
        views = (along(site, law, model) for site in range(model.n_sites))
        lipschitz = torch.stack([(view.amax(1) - view.amin(1)).max() for view in views])
    if len(unbounded := (~lipschitz.isfinite()).nonzero()):
        raise ValueError(
            "the energy has no Lipschitz constant: a hard zero makes it infinite at site "
            f"{model.names[int(unbounded[0])]!r}"
        )
    double = in_double(model)
    return Statistic("the energy", lipschitz, model, lambda x: -double.log_density(x).detach())


def _values(model: Model) -> Tensor:
    """(d, q) the number that each state stands for. Short lists repeat their last."""
    rows = {}
    for states in set(model.states):
        numbers = range(len(states)) if any(isinstance(s, str) for s in states) else states
        rows[states] = [*numbers, *[numbers[-1]] * (model.n_states - len(states))]
    table = [rows[states] for states in model.states]
    return torch.tensor(table, dtype=torch.float64, device=model.device)


NAMED = {"magnetisation": magnetisation, "energy": energy}


def named(name: str, model: Model) -> Statistic:
    """The statistic that needs no more than its name."""
    if name not in NAMED:
        raise ValueError(f"there is no statistic {name!r}; those with a name are {show([*NAMED])}")
    return NAMED[name](model)
