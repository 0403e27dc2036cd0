"""Models, and data that differ from them in known ways.

All of them were at hand while the probes and their weights were chosen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Generator, Tensor

import torchstein as ts
from torchstein.sampling.entry import Sampler


@dataclass(eq=False)
class Instance:
    """A model, and the mixture of models that the data really come from."""

    model: ts.Model
    truth: list[tuple[float, ts.Model]]
    samplers: dict[ts.Model, Sampler] = field(default_factory=dict)

    def rows_of(self, source: ts.Model, n_rows: int, generator: Generator) -> Tensor:
        if source not in self.samplers:
            self.samplers[source] = Sampler(source, Generator().manual_seed(len(self.samplers)))
        sampler = self.samplers[source]
        sampler.generator = generator
        return sampler.draw(n_rows).to(torch.int8)

    def draw(self, n_rows: int, generator: Generator) -> Tensor:
        """Codes of fresh rows of the data."""
        shares = torch.tensor([share for share, _ in self.truth])
        sources = torch.multinomial(shares, n_rows, replacement=True, generator=generator)
        codes = torch.empty(n_rows, self.model.n_sites, dtype=torch.int8)
        for k, (_, source) in enumerate(self.truth):
            if count := int((sources == k).sum()):
                codes[sources == k] = self.rows_of(source, count, generator)
        return codes


def differ(model: ts.Model, truth: ts.Model) -> Instance:
    return Instance(model, [(1.0, truth)])


def lattice(coupling: float = 0.2, side: int = 10) -> ts.Ising:
    return ts.Ising.lattice((side, side), coupling=coupling, periodic=True)


def noise(n_sites: int) -> Tensor:
    upper = torch.randn(n_sites, n_sites).triu(1)
    return upper + upper.T


def signs(*shape: int) -> Tensor:
    return torch.randn(shape).sign()


def link(n_sites: int, first: int, second: int) -> Tensor:
    matrix = torch.zeros(n_sites, n_sites)
    matrix[first, second] = matrix[second, first] = 1
    return matrix


def changed(model: ts.Ising, couplings: Tensor | float = 0, fields: Tensor | float = 0) -> ts.Ising:
    return ts.Ising(model.couplings.detach() + couplings, model.fields.detach() + fields)


def with_products(model: ts.Ising, scopes: list[list[int]], strengths: Tensor) -> ts.FactorGraph:
    """The model times exp(strength × the product of the spins) on each scope."""
    spins = torch.tensor([-1.0, 1.0])
    edges = model.interactions()[0].tolist()
    couplings = model.couplings.detach()
    terms = [([site], h) for site, h in enumerate(model.fields.detach()) if h]
    terms += [(edge, couplings[edge[0], edge[1]]) for edge in edges]
    terms += zip(scopes, strengths, strict=True)
    factors = [
        (scope, value * torch.stack(torch.meshgrid([spins] * len(scope), indexing="ij")).prod(0))
        for scope, value in terms
    ]
    return ts.FactorGraph([2] * model.n_sites, factors, states=(-1, 1))


def random_scopes(n_sites: int, count: int, order: int) -> list[list[int]]:
    return [torch.randperm(n_sites)[:order].tolist() for _ in range(count)]


def spin_glass(n_sites: int, field: float = 0.0) -> ts.Ising:
    return ts.Ising(0.5 * noise(n_sites) / n_sites**0.5, field * torch.randn(n_sites))


def random_graph(n_sites: int, degree: float, strength: float) -> ts.Ising:
    upper = (torch.rand(n_sites, n_sites) < degree / n_sites).triu(1) * signs(n_sites, n_sites)
    return ts.Ising(strength * (upper + upper.T), 0.3 * torch.randn(n_sites))


def spikes(n_sites: int) -> tuple[Tensor, Tensor]:
    """Weights and thresholds of cells that fire in about 2.5% of the rows."""
    return 2 * noise(n_sites) / n_sites**0.5, -3.8 + 0.4 * torch.randn(n_sites)


def ring_distances(n_sites: int) -> torch.Tensor:
    apart = (torch.arange(n_sites)[:, None] - torch.arange(n_sites)).abs()
    return apart.minimum(n_sites - apart)


def items(couplings: Tensor, thresholds: Tensor) -> ts.Ordinal:
    """Items of 5 levels, whose couplings act about the middle level."""
    levels = torch.arange(1.0, 5)
    return ts.Ordinal(couplings, thresholds - 2 * couplings.sum(1, keepdim=True) * levels)


def questionnaire(n_items: int) -> tuple[Tensor, Tensor]:
    """Couplings and thresholds for ``items``."""
    couplings, levels = (0.04 + 0.03 * noise(n_items)).fill_diagonal_(0), torch.arange(1.0, 5)
    return couplings, 0.35 * levels * (4 - levels) + 0.3 * torch.randn(n_items, 4)


def potts(couplings: Tensor, fields: Tensor) -> ts.Potts:
    """A Potts model that rewards equal states."""
    return ts.Potts(couplings[..., None, None] * torch.eye(fields.shape[1]), fields)


def rbm_pair(change: Callable[[], Tensor | float]) -> Instance:
    weights, visible, hidden = torch.randn(50, 25) / 50, torch.randn(50), torch.randn(25)
    return differ(ts.RBM(weights, visible, hidden), ts.RBM(weights + change(), visible, hidden))


def fitted_to(truth: ts.Model) -> Instance:
    """The best Ising model for data that no Ising model fits."""
    return differ(ts.fit(ts.Ising, ts.sample(truth, 400_000, sweeps=20)), truth)


def temperature() -> Instance:
    return differ(lattice(), lattice(1 / 5.4))


def cold() -> Instance:
    return differ(lattice(1 / 2.6), lattice(1 / 2.5))


def one_edge() -> Instance:
    return differ(lattice(), changed(lattice(), 0.3 * link(100, 0, 55)))


def one_field() -> Instance:
    return differ(lattice(), changed(lattice(), fields=0.3 * torch.eye(100)[7]))


def edge_noise() -> Instance:
    return differ(lattice(), changed(lattice(), 0.04 * noise(100) * (lattice().couplings != 0)))


def dense_noise() -> Instance:
    return differ(lattice(), changed(lattice(), 0.012 * noise(100)))


def local_triples() -> Instance:
    corners = [[k, k // 10 * 10 + (k + 1) % 10, (k + 10) % 100] for k in range(100)]
    return differ(lattice(), with_products(lattice(), corners, 0.06 * signs(100)))


def dense_triples() -> Instance:
    model = spin_glass(20)
    return differ(model, with_products(model, random_scopes(20, 8, 3), torch.full((8,), 0.15)))


def rbm_noise() -> Instance:
    return rbm_pair(lambda: 0.015 * torch.randn(50, 25))


def rbm_shift() -> Instance:
    return rbm_pair(lambda: 0.003)


def potts_temperature() -> Instance:
    """36 sites of 4 states on a lattice: coupling 0.6 in the model, 0.66 in the data."""
    graph, fields = lattice(1.0, 6).couplings.detach(), torch.zeros(36, 4)
    return differ(potts(0.6 * graph, fields), potts(0.66 * graph, fields))


def spike_synchrony() -> Instance:
    """40 cells that fire rarely; every weight is 0.06 higher, at the same rates."""
    weights, thresholds = spikes(40)
    truth = ts.Ising.from_binary(weights + 0.06 * (1 - torch.eye(40)), thresholds - 0.06)
    return differ(ts.Ising.from_binary(weights, thresholds), truth)


def weak_edges() -> Instance:
    """A random graph of 50 sites with couplings ±0.3; a tenth of the edges are halved."""
    model = random_graph(50, 3, 0.3)
    weakened = noise(50) > 1.28
    return differ(model, changed(model, -0.5 * model.couplings.detach() * weakened))


def two_temperatures() -> Instance:
    """The lattice at 0.2; the data mix couplings of 0.16 and 0.235."""
    return Instance(lattice(), [(0.5, lattice(0.16)), (0.5, lattice(0.235))])


def corrupted_rows() -> Instance:
    """An 8×8 lattice at 0.33; 2% of the rows are coin flips."""
    model = lattice(0.33, 8)
    return Instance(model, [(0.98, model), (0.02, lattice(0.0, 8))])


def small_parity() -> Instance:
    """10 sites; one product of four spins has strength 0.25."""
    model = spin_glass(10, 0.3)
    return differ(model, with_products(model, random_scopes(10, 1, 4), torch.tensor([0.25])))


def wide_fields() -> Instance:
    """A random graph of 400 sites; every field is off by 0.03 N."""
    model = random_graph(400, 3, 0.2)
    return differ(model, changed(model, fields=0.03 * torch.randn(400)))


def fitted_rbm() -> Instance:
    """An Ising model fitted to an RBM of 12 visible and 3 hidden units."""
    weights = 1.3 * torch.randn(12, 3)
    return fitted_to(ts.RBM(weights, -weights.sum(1) / 2 - 0.5, -weights.sum(0) / 2))


def potts_block() -> Instance:
    """A ring of 20 sites with 5 states; two far sites gain a coupling block of 0.35 N."""
    ring = torch.eye(20).roll(1, 0) + torch.eye(20).roll(-1, 0)
    model = potts(0.8 * ring, 0.5 * torch.randn(20, 5))
    couplings, block = model.couplings.detach().clone(), 0.35 * torch.randn(5, 5)
    block = block - block.mean(0) - block.mean(1, keepdim=True) + block.mean()
    couplings[2, 11], couplings[11, 2] = block, block.T
    return differ(model, ts.Potts(couplings, model.fields.detach()))


def hidden_cause() -> Instance:
    """A random graph of 60 sites; a hidden coin adds ±0.12 N to the fields."""
    model, loadings = random_graph(60, 3, 0.2), 0.12 * torch.randn(60)
    return Instance(model, [(0.5, changed(model, fields=sign * loadings)) for sign in (-1, 1)])


def wide_parity() -> Instance:
    """24 sites; three products of four spins have strength 0.25."""
    model = spin_glass(24)
    return differ(model, with_products(model, random_scopes(24, 3, 4), 0.25 * signs(3)))


def spike_pair() -> Instance:
    """100 cells that fire rarely; one weight is 2.5 higher."""
    weights, thresholds = spikes(100)
    truth = ts.Ising.from_binary(weights + 2.5 * link(100, 3, 60), thresholds)
    return differ(ts.Ising.from_binary(weights, thresholds), truth)


def large_lattice() -> Instance:
    """A 32×32 lattice: coupling 0.2 in the model, 0.195 in the data."""
    return differ(lattice(0.2, 32), lattice(0.195, 32))


def far_triples() -> Instance:
    """The 10×10 lattice; ten triples of sites anywhere have strength ±0.25."""
    return differ(lattice(), with_products(lattice(), random_scopes(100, 10, 3), 0.25 * signs(10)))


def weaker_subgroup() -> Instance:
    """A random graph of 30 sites; a tenth of the rows come from one with half the couplings."""
    model = random_graph(30, 4, 0.45)
    return Instance(model, [(0.9, model), (0.1, changed(model, -0.5 * model.couplings.detach()))])


def fitted_triples() -> Instance:
    """An Ising model fitted to 16 sites with twelve triples of ±0.1."""
    return fitted_to(with_products(spin_glass(16, 0.4), random_scopes(16, 12, 3), 0.1 * signs(12)))


def diagonals() -> Instance:
    """An 8×8 lattice at 0.25; in the data, diagonal neighbours have 0.015 and edges 0.235."""
    steps = lattice(1.0, 8).couplings.detach()
    corners = (steps @ steps == 2) & (steps == 0)
    return differ(lattice(0.25, 8), changed(lattice(0.25, 8), 0.015 * (corners.float() - steps)))


def shifted_edges() -> Instance:
    """A random graph of 50 sites with couplings ±0.3; every edge is 0.02 higher."""
    model = random_graph(50, 3, 0.3)
    return differ(model, changed(model, 0.02 * (model.couplings != 0)))


def warm_patch() -> Instance:
    """The 10×10 lattice; the couplings inside a 4×4 patch are 0.15."""
    inside = ((torch.arange(100) // 10 < 4) & (torch.arange(100) % 10 < 4)).float()
    return differ(
        lattice(), changed(lattice(), -0.25 * lattice().couplings.detach() * inside.outer(inside))
    )


def field_wave() -> Instance:
    """The 10×10 lattice; the fields follow one sine wave of height 0.015 across it."""
    wave = (torch.arange(100) // 10 * torch.pi / 5).sin()
    return differ(lattice(), changed(lattice(), fields=0.015 * wave))


def extra_memory() -> Instance:
    """A spin glass of 40 sites; the data also store one pattern, with couplings ±0.012."""
    model, pattern = spin_glass(40, 0.2), signs(40)
    return differ(model, changed(model, 0.012 * (pattern.outer(pattern) - torch.eye(40))))


def strong_rbm() -> Instance:
    """An RBM of 40 visible and 6 hidden units, with weights 0.8 N; the data's are off by 0.1 N."""
    weights = 0.8 * torch.randn(40, 6)
    model, truth = (
        ts.RBM(w, -w.sum(1) / 2, -w.sum(0) / 2)
        for w in (weights, weights + 0.1 * torch.randn(40, 6))
    )
    return differ(model, truth)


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


def shrunk_couplings() -> Instance:
    """40 cells that fire in a fifth of the rows; every weight is a fifth larger, at like rates."""
    weights, thresholds = spikes(40)
    model = ts.Ising.from_binary(1.5 * weights, thresholds + 2)
    rates = (ts.sample(model, 20_000, sweeps=20) > 0).float().mean(0)
    truth = ts.Ising.from_binary(1.8 * weights, thresholds + 2 - 0.3 * weights @ rates)
    return differ(model, truth)


def item_pair() -> Instance:
    """15 items of 5 levels; two of them have a coupling that is 0.15 higher."""
    couplings, thresholds = questionnaire(15)
    return differ(
        items(couplings, thresholds), items(couplings + 0.15 * link(15, 2, 9), thresholds)
    )


COMMON = [
    cubic_temperature,
    lost_edge,
    potts_fields,
    tighter_module,
    long_range,
    shared_drive,
    graph_triples,
    careless_rows,
]
GENERAL = [
    temperature,
    cold,
    one_edge,
    one_field,
    edge_noise,
    dense_noise,
    local_triples,
    dense_triples,
    rbm_noise,
    rbm_shift,
    potts_temperature,
    spike_synchrony,
    weak_edges,
    two_temperatures,
    corrupted_rows,
    small_parity,
    wide_fields,
    fitted_rbm,
    potts_block,
    hidden_cause,
    wide_parity,
    spike_pair,
    large_lattice,
    far_triples,
    weaker_subgroup,
    fitted_triples,
    shrunk_couplings,
    item_pair,
]
STRUCTURED = [diagonals, shifted_edges, warm_patch, field_wave, extra_memory, strong_rbm]


@cache
def instance(problem: Callable[[], Instance], number: int) -> Instance:
    """One of a problem's instances, the same on every run."""
    with torch.random.fork_rng():
        torch.manual_seed(number)
        return problem()
