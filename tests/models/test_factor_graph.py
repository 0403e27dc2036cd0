import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import torchstein as ts
from tests.models.contract import LEVEL, Enumeration, ModelContract
from torchstein._support.randomness import make_generator
from torchstein.models.factor_graph import model as factor_graph
from torchstein.models.factor_graph import tables as factor_tables

NEVER = -math.inf
EQUAL = [[0.0, NEVER], [NEVER, 0.0]]


def random_factors(sizes, scopes, seed=0, scale=0.7):
    rng = np.random.default_rng(seed)
    return [(scope, scale * rng.normal(size=[sizes[site] for site in scope])) for scope in scopes]


def log_weight_of(factors):
    return lambda row: sum(
        np.asarray(table)[tuple(row[site] for site in scope)] for scope, table in factors
    )


@pytest.fixture
def generator(device):
    return make_generator(0, "factor graphs", device)


@pytest.fixture
def wide(monkeypatch):
    """Small graphs behave as those too wide for elimination do."""
    monkeypatch.setattr(factor_graph, "plan_elimination", lambda *_: None)


class TestMixedStates(ModelContract):
    sizes = (2, 3, 2, 4)
    factors = random_factors(sizes, [(3, 0), (1,), (2, 0, 1), (0, 3), (3, 2)])

    def build(self):
        return ts.FactorGraph(self.sizes, self.factors, names="abcd")

    def log_weight(self, row):
        return log_weight_of(self.factors)(row)


@pytest.mark.usefixtures("wide")
class TestHardZerosCompiled(TestMixedStates):
    factors = (*TestMixedStates.factors, ((1, 0), [[0, 0], [NEVER, 0.5], [0, NEVER]]))

    @pytest.fixture(autouse=True)
    def route(self, monkeypatch):
        monkeypatch.setattr(factor_tables, "COMPILED_LOOKUPS", 1)


class TestHardZerosInTorch(TestHardZerosCompiled):
    n_chains = 16_000

    @pytest.fixture(autouse=True)
    def route(self, monkeypatch):
        monkeypatch.setattr(factor_tables, "COMPILED_LOOKUPS", math.inf)


@pytest.mark.usefixtures("wide")
class TestBinary(TestMixedStates):
    sizes = (2,) * 6
    factors = random_factors(sizes, [(4, 0, 2), (1,), (3, 1, 0, 2), (5, 4), (4, 5), (5, 1, 3)])

    def build(self):
        return ts.FactorGraph(self.sizes, self.factors, states=(-1, 1))


@st.composite
def graphs(draw):
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    sites = st.lists(st.integers(0, len(sizes) - 1), min_size=1, unique=True)
    factors = random_factors(sizes, draw(st.lists(sites, max_size=4)))
    for _, table in factors:
        # The row of zeros stays possible.
        table.flat[[k for k in draw(st.sets(st.integers(1, 8))) if k < table.size]] = NEVER
    return sizes, factors


@settings(max_examples=40)
@given(graphs())
def test_any_small_graph_matches_enumeration(graph):
    model = ts.FactorGraph(*graph).double()
    truth = Enumeration(model, log_weight_of(graph[1]))
    torch.testing.assert_close(model.log_density(truth.codes), truth.log_weights)
    torch.testing.assert_close(model(truth.codes[truth.possible]), truth.conditionals())
    assert model(truth.codes).isfinite().all()
    generator = make_generator(0, "factor graphs")
    for rows in (model.draw(20, generator), model.initial_codes(20, generator)):
        assert truth.possible[truth.index(rows)].all()
    twin = ts.FactorGraph.from_config(model.config())
    assert [scope for scope, _ in twin.factors] == [tuple(scope) for scope, _ in graph[1]]


def test_tables_are_read_as_pgmpy_reads_them():
    discrete = pytest.importorskip("pgmpy.factors.discrete.DiscreteFactor")
    sizes, factors = TestMixedStates.sizes, TestMixedStates.factors
    joint = math.prod(
        discrete.DiscreteFactor(scope, table.shape, np.exp(table)) for scope, table in factors
    )
    row = [1, 2, 0, 3]
    found = ts.FactorGraph(sizes, factors)([row])[0].detach()
    for site, size in enumerate(sizes):
        rest = [(other, state) for other, state in enumerate(row) if other != site]
        expected = joint.reduce(rest, inplace=False).normalize(inplace=False).values
        np.testing.assert_allclose(found[site, :size], expected)


def test_training_keeps_zeros_and_gradients_finite(device):
    model = ts.FactorGraph([2, 2, 2], [((0, 1), [[0, 0], [0, NEVER]]), ((2, 1), EQUAL)]).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1)
    rows = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 1, 0]], device=device)
    for _ in range(3):
        optimiser.zero_grad()
        model(rows)[..., 0].sum().backward()
        optimiser.step()
    assert all(value.isfinite().all() and value.any() for value in model.parameters())
    assert model.log_density(rows).isinf().tolist() == [False, False, True]


@pytest.mark.usefixtures("wide")
@pytest.mark.parametrize("n_rows", [1, 5000])
def test_moves_lead_out_of_impossible_rows(n_rows, device, generator):
    differ = torch.eye(3).neg().add(1).log()
    model = ts.FactorGraph([3] * 4, [((k, (k + 1) % 4), differ) for k in range(4)]).to(device)
    rows = torch.zeros(n_rows, 4, dtype=torch.int8, device=device)
    assert model.log_density(model.move(rows, generator)).isfinite().all()


def islands():
    """Single-site moves never change sites 0 to 2, whose two patterns have unequal weights."""
    soft = random_factors([2] * 4, [(3, 1)])
    return [((0, 1), EQUAL), ((2, 1), EQUAL), ((0,), [0.0, 1.5]), *soft]


@pytest.mark.parametrize("narrow", [True, False])
def test_samples_weigh_islands_rightly(narrow, request, device):
    if not narrow:
        request.getfixturevalue("wide")
    model = ts.FactorGraph([2] * 4, islands()).to(device)
    rows = ts.sample(model, 4000, rng=0).long()
    assert Enumeration(model, log_weight_of(islands())).fit_pvalue(rows) > LEVEL


@pytest.mark.parametrize("name", ["Segmentation_11", "DBN_11"])
def test_elimination_reproduces_published_marginals(name, shared, device):
    path = shared / "data" / "uai" / f"{name}.uai"
    expected = np.array(path.with_suffix(".uai.MAR").read_text().split()[2:], float)[2::3]
    counts = ts.sample(ts.load(path).to(device), 5000, rng=0).sum(0).cpu().numpy()
    law = binom(5000, expected)
    assert np.minimum(law.cdf(counts), law.sf(counts - 1)).min() > LEVEL / len(counts)


def test_a_wide_graph_of_hard_squares_has_baxters_density(device):
    edges = ts.Ising.lattice((20, 20)).edges.tolist()
    model = ts.FactorGraph([2] * 400, [(edge, [[0, 0], [0, NEVER]]) for edge in edges]).to(device)
    densities = ts.sample(model, 1000, rng=0).mean(1)
    assert model._plan is None
    assert abs(densities.mean() - 0.226571) < 4 * densities.std() / 1000**0.5


def test_starts_are_possible_and_spread_on_a_wide_graph(device, generator):
    edges = [(k, (k + step) % 200) for k in range(200) for step in (1, 31)]
    differ = torch.eye(4).neg().add(1).log()
    model = ts.FactorGraph([4] * 200, [(edge, differ) for edge in edges]).to(device)
    assert model._plan is None
    starts = model.initial_codes(50, generator)
    assert all((starts[:, i] != starts[:, j]).all() for i, j in edges)
    assert len(starts.unique(dim=0)) == 50


@pytest.mark.parametrize("narrow", [True, False])
def test_contradictions_are_reported(narrow, request, device):
    if not narrow:
        request.getfixturevalue("wide")
    differ = [[NEVER, 0], [0, NEVER]]
    model = ts.FactorGraph([2] * 3, [(e, differ) for e in itertools.combinations(range(3), 2)])
    with pytest.raises(ValueError, match="hard zeros"):
        ts.sample(model.to(device), 5, rng=0)


def test_factors_come_back_as_given_and_may_name_their_sites():
    table = np.arange(6.0).reshape(3, 2)
    model = ts.FactorGraph([2, 3], [(("b", "a"), table), (0, [0.1, 0.2])], names=["a", "b"])
    (pair, first), (single, second) = model.factors
    assert (pair, single) == ((1, 0), (0,))
    assert (first.tolist(), second.tolist()) == (table.tolist(), [0.1, 0.2])


@pytest.mark.parametrize(
    ("sizes", "factors", "message"),
    [
        ([2, 0], [], "site 1 has 0"),
        ([2.5], [], "whole number"),
        ([], [], "at least one site"),
        ([2], [(0, 1, 2)], "factor 0 must be a pair"),
        ([2, 2], [((0, 2), EQUAL)], "factor 0 lists 2"),
        ([2, 2], [((0, -1), EQUAL)], "factor 0 lists -1"),
        ([2, 2], [((1, 1), EQUAL)], "site twice"),
        ([2, 3], [((0, 1), np.zeros((3, 2)))], r"shape \(2, 3\)"),
        ([2], [((0,), [0, math.nan])], "finite"),
        ([2], [((0,), [0, math.inf])], "finite"),
        ([2], [((0,), [NEVER, NEVER])], "every row"),
    ],
)
def test_bad_factors_are_named(sizes, factors, message):
    with pytest.raises(ValueError, match=message):
        ts.FactorGraph(sizes, factors)


@pytest.mark.parametrize(
    "change",
    [
        {"orders": torch.tensor([1, 1, 1, 1, 1])},
        {"orders": torch.tensor([1])},
        {"sites": torch.full((10,), 9)},
        {"entries": torch.zeros(1)},
    ],
)
def test_damaged_configs_are_refused(change):
    with pytest.raises(ValueError, match="do not agree"):
        ts.FactorGraph.from_config(TestMixedStates().build().config() | change)


def test_blank_has_the_scopes_that_were_asked_for():
    data = ts.as_data([[0, 1, 2], [1, 0, 0]], names="abc", states=[(0, 1), (0, 1), (0, 1, 2)])

    def scopes(*edges, **options):
        return [scope for scope, _ in ts.FactorGraph.blank(data, *edges, **options).factors][3:]

    assert scopes() == [(0, 1), (0, 2), (1, 2)]
    assert scopes(torch.tensor([[0, 2]])) == [(0, 2)]
    assert scopes(scopes=[("c", "a", "b"), (0, 1, 2)]) == [(2, 0, 1)]
    assert "pair" not in ts.FactorGraph.blank(data, torch.tensor([[0, 2]])).absorbed_probes()
    assert {"site", "pair", "triple"} <= ts.FactorGraph.blank(
        data, scopes=[range(3)]
    ).absorbed_probes()


def test_the_ridge_on_sparse_tables_does_not_get_the_family_rejected():
    scopes, generator = [(0, 1, 2), (2, 3, 4)], torch.Generator().manual_seed(0)
    tables = 2.5 * torch.randn(2, 4, 4, 4, generator=generator)
    rows = ts.sample(ts.FactorGraph([4] * 5, zip(scopes, tables, strict=True)), 4000, rng=0)
    result = ts.gof_test(ts.fit(ts.FactorGraph, rows, scopes=scopes, states=4), rows, rng=0)
    assert (result.route, result.decided) == ("jackknife", True)
    assert result.pvalue > 0.01
