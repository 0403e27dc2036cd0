"""Problems that were written after the probes and their weights had been fixed.

Each is a common error, and was run once, as first written.
"""

import torch

import torchstein as ts
from experiments.power.problems import (
    Instance,
    changed,
    differ,
    items,
    lattice,
    link,
    potts,
    questionnaire,
    random_graph,
    random_scopes,
    signs,
    spin_glass,
    with_products,
)


def glass_temperature() -> Instance:
    """A spin glass of 30 sites with fields; the data are 8% hotter."""
    model = spin_glass(30, 0.3)
    return differ(model, ts.Ising(model.couplings.detach() / 1.08, model.fields.detach() / 1.08))


def stronger_edge() -> Instance:
    """A 6×6 lattice at 0.2 with fields of −0.1; one edge is 0.3 higher."""
    model = ts.Ising.lattice((6, 6), 0.2, field=-0.1)
    edges = model.interactions()[0]
    first, second = edges[torch.randint(len(edges), ())].tolist()
    return differ(model, changed(model, 0.3 * link(36, first, second)))


def missed_contact() -> Instance:
    """A chain of 12 sites with 4 states; two far sites gain a coupling block of 0.4 N."""
    chain = torch.ones(11).diag(1) + torch.ones(11).diag(-1)
    model = potts(0.5 * chain, 0.7 * torch.randn(12, 4))
    couplings, block = model.couplings.detach().clone(), 0.4 * torch.randn(4, 4)
    couplings[1, 8], couplings[8, 1] = block, block.T
    return differ(model, ts.Potts(couplings, model.fields.detach()))


def item_thresholds() -> Instance:
    """10 items of 5 levels; every threshold is off by 0.12 N."""
    couplings, thresholds = questionnaire(10)
    shifted = thresholds + 0.12 * torch.randn(10, 4)
    return differ(items(couplings, thresholds), items(couplings, shifted))


def missed_hub() -> Instance:
    """A random graph of 40 sites; in the data, one site has ±0.09 more with each of 15 others."""
    model = random_graph(40, 3, 0.2)
    spokes = sum(0.09 * sign * link(40, 0, site) for site, sign in enumerate(signs(15), 1))
    return differ(model, changed(model, spokes))


def anisotropy() -> Instance:
    """A 7×7 lattice at 0.2; the data have 0.23 along its rows and 0.17 along its columns."""
    model, row = lattice(0.2, 7), torch.arange(49) // 7
    along = torch.where(row[:, None] == row, 0.15, -0.15)
    return differ(model, changed(model, along * model.couplings.detach()))


def pruned_couplings() -> Instance:
    """A spin glass of 24 sites; the model lacks the weaker half of its couplings."""
    truth = spin_glass(24, 0.3)
    couplings = truth.couplings.detach()
    weak = couplings.abs() < couplings[couplings != 0].abs().median()
    return differ(changed(truth, -couplings * weak), truth)


def response_style() -> Instance:
    """10 items of 5 levels; half of the people lean 0.1 a level up on all, and half down."""
    couplings, thresholds = questionnaire(10)
    lean = 0.1 * torch.arange(1, 5)
    halves = [(0.5, items(couplings, thresholds + sign * lean)) for sign in (-1, 1)]
    return Instance(items(couplings, thresholds), halves)


def cell_triples() -> Instance:
    """24 cells that fire in about a third of the rows; six triples have strength ±0.17."""
    model = changed(random_graph(24, 3, 0.15), fields=-0.35)
    return differ(model, with_products(model, random_scopes(24, 6, 3), 0.17 * signs(6)))


def reversed_rows() -> Instance:
    """A random graph of 36 sites; 4% of the rows have their two states exchanged."""
    model = random_graph(36, 3, 0.25)
    return Instance(
        model, [(0.96, model), (0.04, changed(model, fields=-2 * model.fields.detach()))]
    )


#: These differ from their models only in fields, couplings or temperature.
PAIRWISE = [
    glass_temperature,
    stronger_edge,
    missed_contact,
    item_thresholds,
    missed_hub,
    anisotropy,
    pruned_couplings,
]
HIGHER = [response_style, cell_triples, reversed_rows]
