import networkx as nx
import numpy as np
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.models.contract import LEVEL, Enumeration, ModelContract
from tests.models.ergm.reference import ATTRIBUTES, graph_of, reference_statistics
from torchstein._support.randomness import make_generator
from torchstein.models.ergm import model as model_module

COEFFICIENTS = {
    "edges": -0.5,
    "triangles": 0.5,
    "isolates": 0.25,
    "kstar(2)": -0.25,
    "kstar(3)": 0.5,
    "gwesp(0.7)": 0.25,
    "gwdegree(0.3)": 0.5,
    "nodecov(age)": 0.25,
    "absdiff(age)": -0.25,
    "nodematch(club)": 0.75,
}


def log_weight(row, n_nodes, coefficients=COEFFICIENTS):
    statistics = reference_statistics(graph_of(row, n_nodes), **ATTRIBUTES)
    return sum(value * statistics[term] for term, value in coefficients.items())


class TestERGM(ModelContract):
    def build(self):
        attributes = {name: values[:4] for name, values in ATTRIBUTES.items()}
        return ts.ERGM(4, COEFFICIENTS, attributes=attributes, nodes="wxyz")

    def log_weight(self, row):
        return log_weight(row, 4)


@pytest.mark.parametrize("coefficients", [COEFFICIENTS, {"edges": -1.0, "nodecov(age)": 0.5}])
def test_five_nodes_are_sampled_from_their_law(coefficients, device):
    model = ts.ERGM(5, coefficients, attributes=ATTRIBUTES).to(device)
    graphs = ts.sample(model, 20_000, rng=0)
    assert graphs.shape == (20_000, 5, 5)
    truth = Enumeration(model, lambda row: log_weight(row, 5, coefficients))
    assert truth.fit_pvalue(model.encode(graphs).codes) > LEVEL


def test_statistics_match_the_ergm_package(golden):
    terms = ["edges", "kstar(2)", "triangles", "gwesp(0.5)", "gwdegree", "nodecov(wealth)"]
    model = ts.ERGM(16, dict.fromkeys(terms, 0), attributes={"wealth": golden["wealth"]})
    found = model.statistics(golden["adjacency"])
    assert list(found.values()) == pytest.approx(list(golden["statistics"].values()), rel=1e-12)


@pytest.fixture
def large():
    """A graph and a model of more nodes than two words of bits hold."""
    graph = nx.gnp_random_graph(135, 0.03, seed=1)
    graph.add_edges_from(nx.complete_graph([0, 63, 64, 127, 128, 134]).edges)
    attributes = {name: values * 27 for name, values in ATTRIBUTES.items()}
    return graph, attributes, ts.ERGM(135, COEFFICIENTS, attributes=attributes).double()


def test_change_statistics_of_a_large_graph_match_networkx(large):
    graph, attributes, model = large
    before = reference_statistics(graph, **attributes)
    assert model.statistics(graph) == pytest.approx(before)
    odds = model.log_odds(model.encode(graph).codes)[0]
    for pair in [(63, 64), (0, 134), (127, 128), (5, 64), (64, 100), (133, 134)]:
        other = nx.symmetric_difference(graph, nx.compose(nx.empty_graph(135), nx.Graph([pair])))
        after = reference_statistics(other, **attributes)
        gain = sum(value * (after[term] - before[term]) for term, value in COEFFICIENTS.items())
        found = odds[model.names.index("{}–{}".format(*pair))].item()
        assert found == pytest.approx(-gain if graph.has_edge(*pair) else gain)


def test_summaries_are_what_their_names_say(large):
    graph, _, model = large
    found = {
        model.summary_name(kind, index): value
        for kind, values in model.summaries(model.encode(graph).codes).items()
        for index, value in enumerate(values[0].tolist())
    }
    degrees = np.array([degree for _, degree in graph.degree])
    partners = np.array([len(nx.common_neighbors(graph, *edge)) for edge in graph.edges])
    distances = nx.floyd_warshall_numpy(graph)
    expected = {
        "the largest degree": degrees.max(),
        "the variance of the degrees": degrees.var(),
        "the number of nodes of degree 1 or more": (degrees >= 1).sum(),
        "the number of nodes of degree 6 or more": (degrees >= 6).sum(),
        "the number of triangles": partners.sum() / 3,
        "the number of edges with 4 or more shared partners": (partners >= 4).sum(),
        "the nodes that the average node can reach": round(np.isfinite(distances).sum() / 135) - 1,
    }
    for k in range(2, 9):
        within = round((distances <= k).sum() / 135) - 1
        expected[f"the nodes within {k} steps of the average node"] = within
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_summaries_survive_when_copies_are_dropped(monkeypatch):
    model = ts.ERGM(8, {"edges": -1.0, "triangles": 0.2})
    codes = model.encode([nx.cycle_graph(8), nx.star_graph(7)]).codes
    kept = model.versions(codes, 9, make_generator(0, "test"))
    monkeypatch.setattr(model_module, "_MOST_KEPT", 0)
    dropped = model.versions(codes, 9, make_generator(0, "test"))
    assert torch.equal(dropped.codes, codes[None])
    for kind, values in model.summaries(kept.codes.flatten(0, 1)).items():
        torch.testing.assert_close(dropped.summaries[kind].flatten(0, 1), values)


def test_factors_add_up_to_the_log_density():
    terms = ["edges", "kstar(2)", "triangles", "nodematch(club)"]
    coefficients = {term: COEFFICIENTS[term] for term in terms}
    model = ts.ERGM(5, coefficients, attributes=ATTRIBUTES)
    for row in torch.randint(2, (20, 10), generator=make_generator(0, "rows")):
        total = sum(
            tables[(torch.arange(len(scopes)), *row[scopes].T)].sum()
            for scopes, tables in model.log_factors()
        )
        assert float(total) == pytest.approx(log_weight(row.tolist(), 5, coefficients))
    for term in ("gwesp", "gwdegree", "kstar(3)"):
        assert ts.ERGM(5, {term: 1.0}).log_factors() is None


def test_one_graph_gets_a_calibrated_pvalue(device):
    model = ts.ERGM(6, {"edges": -1.0, "gwesp": 0.5, "kstar(2)": -0.1}).to(device)
    graphs = ts.exact.sample(model, 250, rng=0)
    pvalues = [
        ts.gof_test(model, graph, n_resamples=99, rng=k).pvalue for k, graph in enumerate(graphs)
    ]
    assert_level(pvalues)


@pytest.mark.parametrize(
    ("graph", "kinds"),
    [
        (nx.barabasi_albert_graph(60, 3, seed=0), {"degree"}),
        (nx.watts_strogatz_graph(60, 6, 0.2, seed=0), {"partners"}),
    ],
)
def test_hubs_and_clustering_are_found_at_the_right_density(graph, kinds, device):
    density = nx.density(graph)
    model = ts.ERGM(60, {"edges": np.log(density / (1 - density))}).to(device)
    result = ts.gof_test(model, graph, rng=0)
    assert result.pvalue <= 0.01
    assert result.findings[0].kind in kinds
    assert result.findings[0].direction == 1


@pytest.mark.parametrize(
    ("coefficients", "attributes", "message"),
    [
        ({}, None, "at least one term"),
        ([1.0], None, "must map terms"),
        ({"stars": 1}, None, "no term 'stars'"),
        ({"kstar(1)": 1}, None, "at least 2"),
        ({"gwesp(-1)": 1}, None, "decay of 0 or more"),
        ({"edges": float("nan")}, None, "finite"),
        ({"nodecov(age)": 1}, None, "no attribute 'age'"),
        ({"nodecov(age)": 1}, {"age": [1, 2]}, "2 values for 3 nodes"),
        ({"nodecov(age)": 1}, {"age": [1, np.nan, 2]}, "no value for node 1"),
        ({"nodecov(age)": 1}, {"age": list("abc")}, "must hold numbers"),
    ],
)
def test_bad_terms_are_refused(coefficients, attributes, message):
    with pytest.raises(ValueError, match=message):
        ts.ERGM(3, coefficients, attributes=attributes)


def test_too_many_nodes_are_refused():
    with pytest.raises(ValueError, match="from 2 to 2,000 nodes"):
        ts.ERGM(10**6, {"edges": -9.0})


def test_columns_named_as_dyads_are_read_by_their_values():
    model = ts.ERGM(4, {"edges": 0.0})
    one_tie = ts.as_data([[1, 0, 0, 0, 0, 0]], names=model.names, states=(1, 0))
    assert model.statistics(one_tie) == {"edges": 1.0}
    with pytest.raises(ValueError, match="see 2 in row 0"):
        model.statistics(ts.as_data([[2, 0, 1, 0, 1, 0]], names=model.names))
