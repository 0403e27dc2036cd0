"""Elimination's log Z, and fits to factor graphs whose hard zeros cut the rows into islands."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from scipy.sparse.csgraph import connected_components

import torchstein as ts
from tests.models.test_factor_graph import EQUAL, NEVER, graphs, random_factors
from torchstein._support.randomness import make_generator
from torchstein.fitting.family import refit_many
from torchstein.models.factor_graph import model as factor_graph
from torchstein.models.factor_graph.constraints import tied_sites
from torchstein.models.factor_graph.elimination import MOST_CELLS, log_sums, plan_elimination


def log_partition(model):
    plan = plan_elimination(model.cardinalities, (scope for scope, _ in model.factors), MOST_CELLS)
    factors = [(scope, table[..., None]) for scope, table in model.factors]
    return log_sums(model.cardinalities, factors, plan.order, model.device)[0]


@settings(max_examples=60)
@given(graphs())
def test_log_z_and_blocks_of_any_small_graph(graph):
    model = ts.FactorGraph(*graph).double()
    rows = ts.exact.states(model).long()
    densities = model.log_density(rows)
    found = log_partition(model)
    torch.testing.assert_close(found, densities.logsumexp(0))
    if parameters := list(model.parameters()):
        torch.testing.assert_close(
            *(torch.autograd.grad(value, parameters) for value in (found, densities.logsumexp(0)))
        )
    rows = rows[densities.isfinite()]
    differ = rows[:, None] != rows
    joined = differ.sum(2) <= 1
    for block in tied_sites(model.factors):
        joined |= differ.sum(2) == differ[..., block].sum(2)
    assert connected_components(joined.numpy())[0] == 1


@pytest.mark.parametrize("name", ["Grids_11", "Segmentation_11"])
def test_log_z_of_competition_models(shared, name):
    model = ts.load(shared / f"data/uai/{name}.uai").requires_grad_(False)
    published = float((shared / f"data/uai/{name}.uai.PR").read_text().split()[-1])
    found = log_partition(model)
    assert found.item() / math.log(10) == pytest.approx(published, abs=1e-3)


def test_draws_eliminate_again_only_when_the_tables_change(monkeypatch, device):
    calls, eliminate = [], factor_graph.as_chain
    monkeypatch.setattr(factor_graph, "as_chain", lambda *a: calls.append(a) or eliminate(*a))
    model = ts.FactorGraph([2, 2], [((0, 1), EQUAL)]).to(device)
    generator = make_generator(0, "islands", device)
    model.move(model.draw(50, generator), generator)
    assert len(calls) == 1
    next(model.parameters()).data[3] = 50
    assert model.draw(50, generator).all()


def islands(strength):
    """Sites 0 to 2 are equal, and site 3 is the OR of sites 4 and 5, but not both of them."""
    gate = torch.full((2, 2, 2), NEVER)
    gate[0, 0, 0] = gate[1, 0, 1] = gate[0, 1, 1] = 0
    soft = random_factors([2] * 7, [(6, 1), (2, 4, 6), (3,)], scale=strength / 2)
    rules = [((0, 1), EQUAL), ((2, 1), EQUAL), ((4, 5, 3), gate)]
    return ts.FactorGraph([2] * 7, [*rules, ((0,), [0.0, 2.5 * strength]), *soft])


def distance(one, other):
    return float((ts.exact.probabilities(one) - ts.exact.probabilities(other)).abs().sum() / 2)


@pytest.mark.parametrize("narrow", [True, False])
def test_fits_and_refits_weigh_islands(narrow, monkeypatch, device):
    if not narrow:
        monkeypatch.setattr(factor_graph, "plan_elimination", lambda *_: None)
    truth, start = islands(1).to(device), islands(0).to(device)
    sets = ts.exact.sample(truth, 10_000, rng=0).to(torch.int8).view(2, 5000, 7)
    fits = [ts.fit(start, sets[0]), *refit_many(start, sets, make_generator(0, "islands", device))]
    assert distance(truth, start) > 0.3
    assert max(distance(truth, fit) for fit in fits) < 0.03
    if narrow:
        for method in ("exact", "likelihood"):
            assert distance(fits[0], ts.fit(start, sets[0], method=method, rng=0)) < 0.003


def test_a_block_too_wide_to_sum_over_is_named():
    pairs = itertools.combinations(range(24), 2)
    start = ts.FactorGraph([2] * 24, [(pair, EQUAL) for pair in pairs])
    with pytest.warns(RuntimeWarning, match="tie the sites '0', '1'"):
        ts.fit(start, [[0] * 24, [1] * 24])
