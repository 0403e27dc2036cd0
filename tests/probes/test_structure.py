"""Sums along the graph, and the top eigenvalue of the pairs' scores."""

import pickle

import networkx as nx
import numpy as np
import pytest
import torch

import torchstein as ts
from experiments.power import problems
from tests.calibration import assert_level
from torchstein.goodness.patterns import general_eigenvalues, top_eigenvalues
from torchstein.probes import terms
from torchstein.probes.base import Batch
from torchstein.probes.portfolio import portfolio


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_rings_and_regions_follow_shortest_paths():
    graph = nx.gnm_random_graph(60, 70, seed=0)
    lengths = dict(nx.all_pairs_shortest_path_length(graph))
    rings = terms.rings(torch.tensor(list(graph.edges)), 60)
    for distance, ring in enumerate(rings, 1):
        keys = [
            60 * i + j for i in lengths for j, k in lengths[i].items() if k == distance and i < j
        ]
        assert ring.tolist() == sorted(keys)
    balls = [{j for j, k in lengths[i].items() if k <= 2} for i in range(60)]
    found = [set(row) - {-1} for row in terms.regions(rings[:2], 60).tolist()]
    assert found == [ball for ball in balls if 2 < len(ball) <= 15]


@pytest.mark.parametrize("spike", [0.0, 0.1, -0.1, 50.0])
def test_the_iteration_comes_close_to_the_top_eigenvalue(spike):
    places = torch.triu_indices(30, 30, 1).T
    pattern = torch.randn(30, generator=seeded(0)).sign()[places].prod(1)
    parts = torch.randn(40, len(places), generator=seeded(1)) / 6**0.5 + spike * pattern
    slots = torch.randint(40, (50, 6), generator=seeded(2))
    upper = torch.zeros(50, 30, 30)
    upper[:, places[:, 0], places[:, 1]] = parts[slots].sum(1)
    ratios = (found := top_eigenvalues(places, parts, slots)) / torch.linalg.matrix_norm(
        upper + upper.mT, 2
    )
    assert ratios.max() < 1.0001
    assert ratios.median() > (0.995 if spike else 0.93)
    torch.testing.assert_close(found, general_eigenvalues(places, parts, slots), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("name", "n_rows", "kind"),
    [
        ("diagonals", 2500, "distance"),
        ("warm_patch", 900, "region"),
        ("shifted_edges", 1200, "distance"),
    ],
)
def test_errors_that_lean_one_way_are_added_up(name, n_rows, kind):
    case = problems.instance(getattr(problems, name), 0)
    result = ts.gof_test(case.model, case.model.decode(case.draw(n_rows, seeded(0))), rng=0)
    assert result.findings[0].kind == kind


def test_the_eigenvalue_finds_a_hidden_cause_sooner_than_the_sum_of_squares(monkeypatch):
    def rejected():
        tests = (ts.gof_test(model, rows, n_resamples=99, rng=0) for rows in samples)
        return sum(result.pvalue <= 0.05 for result in tests)

    model, loadings = ts.Independent(torch.zeros(80)), torch.randn(80, generator=seeded(0)).sign()
    drive = 0.3 * torch.randn(20, 130, 1, generator=seeded(1)).sign() * loadings
    samples = drive.sigmoid().bernoulli(generator=seeded(2))
    with_eigenvalue = rejected()
    monkeypatch.setattr("torchstein.probes.portfolio.LARGEST_MATRIX", 0)
    assert with_eigenvalue >= rejected() + 5


def families_and_batch(model, device):
    model = model.to(device)
    generator = torch.Generator(device).manual_seed(0)
    versions = model.versions(model.encode(ts.sample(model, 60, rng=0)).codes, 7, generator)
    batch = Batch(model, versions, torch.arange(60, device=device) % 4, 4)
    return {family.name: family for family in portfolio(model, versions)}, batch


def items(n_sites=5):
    couplings = (
        0.2 * (1 - torch.eye(n_sites)) * (torch.arange(n_sites) % 2).outer(torch.ones(n_sites))
    )
    return ts.Ordinal(couplings + couplings.T, -torch.tensor([[1.0, 3.0, 6.0]] * n_sites))


def test_own_norms_equal_their_definitions(device):
    families, batch = families_and_batch(items(), device)
    slots = torch.randint(8, (30, 4), generator=seeded(0)).to(device) + 8 * batch.buckets[:4]
    sites, pairs = (families[name].measure(batch) for name in ("site", "pair"))
    found = families["site"].own_norm(sites, slots), families["pair"].own_norm(pairs, slots)
    sites, pairs = ((x - x.mean(2, keepdim=True)).flatten(1) for x in (sites, pairs))
    spread, totals = sites @ sites.T / 8, sites[:, slots].sum(2)
    spread += 1.5 * spread.diagonal().mean() * torch.eye(20, device=device)
    whitened = (totals * torch.linalg.solve(spread, totals)).sum(0)
    torch.testing.assert_close(found[0], 4 * whitened, rtol=1e-3, atol=0)
    variances = pairs.square().sum(1) / 8 + families["pair"].floor
    squares = pairs[:, slots].sum(2).square() / variances[:, None]
    named = [families["pair"].label(k).sites for k in range(len(pairs))]
    roots = torch.stack([squares[[s == pair for s in named]].sum(0).sqrt() for pair in set(named)])
    worst = (roots - roots.mean(1, keepdim=True)).amax(0).relu().square()
    torch.testing.assert_close(found[1], worst, rtol=1e-3, atol=1e-4)


def test_ranks_and_strength_are_sums_of_centred_products(device):
    families, batch = families_and_batch(items(), device)
    model, codes = batch.model, batch.codes.float()

    def products(rows):
        centred = codes - rows.float().mean(0)
        first, second = torch.triu_indices(5, 5, 1)
        values = centred[..., first] * centred[..., second]
        return values, values @ model.couplings.detach()[first, second][:, None]

    pilot = families["site"].indicators.pilot
    ranks = batch.totals(products(pilot)[0])
    torch.testing.assert_close(families["ranks"].measure(batch).double(), ranks, atol=1e-3, rtol=0)
    strength = families["strength"].measure(batch) - batch.totals(products(pilot[:256])[1])
    assert strength.std() < 1e-3


@pytest.mark.parametrize("model", [problems.lattice(0.2, 5), ts.Independent(torch.arange(-3.0, 3))])
def test_strength_is_left_out_where_it_adds_nothing(model):
    assert "strength" not in families_and_batch(model, "cpu")[0]


def test_the_level_holds_for_ordered_items():
    samples = ts.sample(model := items(4), 150 * 30, rng=0).split(30)
    tests = (ts.gof_test(model, x, n_resamples=19, rng=k) for k, x in enumerate(samples))
    assert_level([result.pvalue for result in tests])


@pytest.mark.parametrize(
    ("name", "n_rows", "finding"),
    [("shrunk_couplings", 60, ("strength", ())), ("item_pair", 1500, ("pair", (2, 9)))],
)
def test_errors_that_are_spread_over_many_probes_are_named(name, n_rows, finding):
    case = problems.instance(getattr(problems, name), 0)
    result = ts.gof_test(case.model, case.model.decode(case.draw(n_rows, seeded(0))), rng=0)
    assert (result.findings[0].kind, result.findings[0].sites) == finding


@pytest.mark.parametrize("coupling", [0.0, 0.001])
def test_one_clustered_map_is_not_independent(coupling, device):
    clustered = ts.sample(ts.Ising.lattice((20, 20), 0.25, field=-0.05), 1, rng=0)
    model = ts.Ising.lattice((20, 20), coupling, field=float(clustered.mean().atanh())).to(device)
    result = ts.gof_test(model, clustered, rng=0)
    assert (result.findings[0].kind, result.findings[0].direction) == ("distance", 1)


def test_the_level_holds_for_one_map():
    model = ts.Ising.lattice((9, 9), 0.1, field=-0.3)
    maps = ts.sample(model, 150, rng=0).split(1)
    assert_level([ts.gof_test(model, x, n_resamples=19, rng=k).pvalue for k, x in enumerate(maps)])


@pytest.mark.parametrize("coupling", [0.2, 0.4])
def test_a_wrong_temperature_is_one_finding(coupling):
    truth, model = ts.Ising.lattice((6, 6), 0.3), ts.Ising.lattice((6, 6), coupling)
    results = [ts.gof_test(model, ts.sample(truth, 1000, rng=k), rng=k) for k in range(8)]
    assert np.sum([[f.kind for f in result.findings] == ["scale"] for result in results]) >= 7


def test_a_wrong_temperature_does_not_hide_a_missing_edge():
    truth = problems.changed(ts.Ising.lattice((6, 6), 0.27), 0.3 * problems.link(36, 0, 21))
    result = ts.gof_test(ts.Ising.lattice((6, 6), 0.2), ts.sample(truth, 2000, rng=0), rng=0)
    assert {(f.kind, f.sites) for f in result.findings} == {("scale", ()), ("pair", (0, 21))}


def test_pooled_probes_survive_pickling():
    model = ts.Ising.lattice((8, 8))
    probes = portfolio(model, model.versions(model.initial_codes(20, seeded(0)), 3, seeded(1)))
    labels = [family.label(0) for family in pickle.loads(pickle.dumps(probes))]
    assert labels == [family.label(0) for family in probes]
    assert {"distance", "slope", "region"} <= {label.kind for label in labels}
