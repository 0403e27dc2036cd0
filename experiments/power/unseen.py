"""Problems that were written after the probes and their weights had been fixed.

There is one for each of eight common errors, on a model that no other problem uses. Each was run
once, as first written.
"""

import torch

import torchstein as ts
from experiments.power.problems import (
    Instance,
    changed,
    differ,
    noise,
    potts,
    random_graph,
    random_scopes,
    signs,
    with_products,
)


def ring_distances(n_sites: int) -> torch.Tensor:
    apart = (torch.arange(n_sites)[:, None] - torch.arange(n_sites)).abs()
    return apart.minimum(n_sites - apart)


def cubic_temperature() -> Instance:
    """A 3×4×4 lattice at 0.13 with fields of 0.05; the data are 7% colder."""
    model, truth = (ts.Ising.lattice((3, 4, 4), 0.13 * b, field=0.05 * b) for b in (1, 1.07))
    return differ(model, truth)


def lost_edge() -> Instance:
    """A random graph of 45 sites with couplings ±0.25; the data lack one of its edges."""
    model = random_graph(45, 4, 0.25)
    couplings, edges = model.couplings.detach().clone(), model.interactions()[0]
    first, second = edges[torch.randint(len(edges), ())].tolist()
    couplings[first, second] = couplings[second, first] = 0
    return differ(model, ts.Ising(couplings, model.fields.detach()))


def potts_fields() -> Instance:
    """A ring of 16 sites with 3 states; every field is off by 0.1 N."""
    ring, fields = 0.7 * (ring_distances(16) == 1), 0.4 * torch.randn(16, 3)
    return differ(potts(ring, fields), potts(ring, fields + 0.1 * torch.randn(16, 3)))


def tighter_module() -> Instance:
    """Four modules of 9 sites, shuffled; in the data, one module's couplings are 0.035 higher."""
    module = torch.randperm(36) // 9
    inside = (module[:, None] == module).float().fill_diagonal_(0)
    model = ts.Ising(0.06 * inside + 0.03 * noise(36), 0.2 * torch.randn(36))
    return differ(model, changed(model, 0.035 * inside * (module == 0)))


def long_range() -> Instance:
    """A ring of 48 sites at 0.35; in the data, sites k > 1 apart are coupled by 0.05 / k²."""
    apart = ring_distances(48)
    model = ts.Ising(0.35 * (apart == 1), torch.full((48,), -0.1))
    return differ(model, changed(model, 0.05 * (apart > 1) / apart.clamp(min=1) ** 2))


def shared_drive() -> Instance:
    """32 cells that fire in about a fifth of the rows; a drive shifts all fields by 0 or ±0.12."""
    model = changed(random_graph(32, 3, 0.15), fields=-0.7)
    shifts = {-0.12: 0.25, 0.0: 0.5, 0.12: 0.25}
    return Instance(model, [(share, changed(model, fields=h)) for h, share in shifts.items()])


def graph_triples() -> Instance:
    """A random graph of 28 sites; five triples of sites anywhere have strength ±0.2."""
    model = random_graph(28, 3, 0.25)
    return differ(model, with_products(model, random_scopes(28, 5, 3), 0.2 * signs(5)))


def careless_rows() -> Instance:
    """A ring of 20 sites with 3 states; 4% of the rows ignore its couplings."""
    ring, fields = 1.1 * (ring_distances(20) == 1), 0.5 * torch.randn(20, 3)
    model = potts(ring, fields)
    return Instance(model, [(0.96, model), (0.04, potts(0 * ring, fields))])


UNSEEN = [
    cubic_temperature,
    lost_edge,
    potts_fields,
    tighter_module,
    long_range,
    shared_drive,
    graph_triples,
    careless_rows,
]
