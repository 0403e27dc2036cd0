import warnings

import networkx as nx
import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial import ConvexHull
from scipy.special import logsumexp
from scipy.stats import chisquare

import torchstein as ts
from tests.calibration import assert_level
from torchstein._support.randomness import make_generator
from torchstein.fitting.family import family_fit
from torchstein.models.ergm import DegeneracyWarning
from torchstein.sampling.entry import sample_codes

pytestmark = pytest.mark.filterwarnings("error::torchstein.models.ergm.DegeneracyWarning")


@pytest.mark.parametrize(("key", "term"), [("triangle", "triangles"), ("gwesp", "gwesp(0.5)")])
def test_pseudolikelihood_matches_the_ergm_package(golden, key, term):
    model = ts.fit(ts.ERGM, golden["adjacency"], terms=["edges", term], method="pseudolikelihood")
    expected = list(golden["mple"][f"edges+{key}"].values())
    assert model.theta.tolist() == pytest.approx(expected, rel=1e-5)


def test_likelihood_matches_the_ergm_package_with_attributes_from_networkx(golden):
    graph = nx.from_numpy_array(np.array(golden["adjacency"]), nodelist=golden["names"])
    nx.set_node_attributes(graph, dict(zip(graph, golden["wealth"], strict=True)), "wealth")
    model = ts.fit(ts.ERGM, graph, terms=["edges", "nodecov(wealth)"])
    expected = list(golden["mle"]["edges+nodecov"].values())
    assert model.theta.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("n_graphs", [1, 20])
def test_monte_carlo_likelihood_matches_enumeration(n_graphs):
    truth = ts.ERGM(6, {"edges": -1.0, "gwesp": 0.5})
    one = nx.Graph([(0, 1), (1, 2), (0, 2), (2, 3), (1, 3), (3, 4), (4, 5)])
    graphs = [one] if n_graphs == 1 else ts.exact.sample(truth, n_graphs, rng=0)
    every = truth.summaries(ts.exact.states(truth))["term"].numpy()
    observed = truth.summaries(truth.encode(graphs).codes)["term"].mean(0).numpy()
    best = minimize(lambda theta: logsumexp(every @ theta) - observed @ theta, np.zeros(2)).x
    chances = np.exp(every @ best - logsumexp(every @ best))
    errors = np.sqrt(np.linalg.inv(np.cov(every.T, aweights=chances, ddof=0)).diagonal() / n_graphs)

    model = ts.fit(ts.ERGM, graphs, terms=list(truth.coefficients), rng=0)
    assert (abs(model.theta.detach().numpy() - best) < 0.15 * errors).all()
    assert list(model.recipe.report["standard_errors"].values()) == pytest.approx(errors, rel=0.15)


def hidden(graphs, share, seed):
    graphs = np.asarray(graphs)
    unknown = np.triu(np.random.default_rng(seed).random(graphs.shape) < share, 1)
    return np.where(unknown | unknown.swapaxes(-1, -2), np.nan, graphs)


@pytest.mark.parametrize("method", ["pseudolikelihood", "likelihood"])
def test_independent_dyads_are_fitted_to_the_known_ones_exactly(method):
    graph = hidden(nx.to_numpy_array(nx.gnp_random_graph(30, 0.2, seed=0)), 0.8, 0)
    ties, gaps = np.nansum(graph) / 2, ((graph == 0).sum() - 30) / 2
    model = ts.fit(ts.ERGM, graph, terms=["edges"], method=method)
    assert model.coefficients["edges"] == pytest.approx(np.log(ties / gaps), rel=1e-5)
    if method == "likelihood":
        error = model.recipe.report["standard_errors"]["edges"]
        assert error == pytest.approx(np.sqrt(1 / ties + 1 / gaps), rel=1e-5)


@pytest.mark.parametrize("n_graphs", [1, 40])
def test_the_likelihood_of_the_known_dyads_matches_enumeration(n_graphs):
    truth = ts.ERGM(6, {"edges": -1.0, "gwesp": 0.5})
    one = nx.to_numpy_array(nx.Graph([(0, 1), (1, 2), (0, 2), (2, 3), (1, 3), (3, 4), (4, 5)]))
    one[[0, 4, 2, 5, 1, 3], [4, 0, 5, 2, 3, 1]] = np.nan
    graphs = one if n_graphs == 1 else hidden(ts.exact.sample(truth, n_graphs, rng=0), 0.4, 0)
    states, codes = ts.exact.states(truth), truth.encode(graphs).codes
    every = truth.summaries(states)["term"].double()
    fitting = [every[((states == row) | (row < 0)).all(1)] for row in codes]

    def loss(theta):
        seen = sum((part @ theta).logsumexp(0) for part in fitting)
        return n_graphs * (every @ theta).logsumexp(0) - seen

    best = minimize(lambda theta: float(loss(torch.tensor(theta))), np.zeros(2)).x
    errors = torch.autograd.functional.hessian(loss, torch.tensor(best)).inverse().diag().sqrt()

    model = ts.fit(ts.ERGM, graphs, terms=list(truth.coefficients), rng=0)
    assert (abs(model.theta.detach().numpy() - best) < 0.15 * errors.numpy()).all()
    found = list(model.recipe.report["standard_errors"].values())
    assert found == pytest.approx(errors.tolist(), rel=0.15)


def test_pseudolikelihood_with_unknown_ties_recovers_the_coefficients():
    truth = ts.ERGM(6, {"edges": -1.5, "gwesp": 0.7})
    graphs = hidden(ts.exact.sample(truth, 3000, rng=0), 0.3, 0)
    model = ts.fit(ts.ERGM, graphs, terms=["edges", "gwesp"], method="pseudolikelihood", rng=0)
    assert model.theta.tolist() == pytest.approx([-1.5, 0.7], abs=0.06)


def test_unknown_ties_are_drawn_given_the_known_ones():
    model = ts.ERGM(5, {"edges": -1.5, "triangles": 1.0})
    row, states = torch.tensor([1, 1, -1, 0, -1, -1, 1, -1, 0, -1]), ts.exact.states(model)
    allowed = states[((states == row) | (row < 0)).all(1)]
    drawn = model.fast_impute(row.repeat(4000, 1), make_generator(0, "test"))
    counts = (drawn[:, None] == allowed).all(2).sum(0)
    chances = model.log_density(allowed).detach().double().softmax(0)
    assert chisquare(counts, 4000 * chances).pvalue > 0.001


def test_a_given_model_with_unknown_ties_holds_its_level():
    truth = ts.ERGM(12, {"edges": -2.0, "gwesp": 0.5})
    graphs = hidden(ts.sample(truth, 150, rng=0), 0.4, 0)
    assert_level(
        [ts.gof_test(truth, x, n_resamples=39, rng=k).pvalue for k, x in enumerate(graphs)]
    )


def test_the_family_test_finds_clustering_despite_unknown_ties():
    graph = hidden(nx.to_numpy_array(nx.watts_strogatz_graph(60, 6, 0.1, seed=0)), 0.2, 0)
    result = ts.gof_test(ts.fit(ts.ERGM, graph, terms=["edges"]), graph, n_resamples=99, rng=0)
    assert (result.question, result.findings[0].kind) == ("family", "partners")
    assert result.pvalue <= 0.02


@pytest.mark.parametrize("term", ["isolates", "gwdegree(0)", "kstar(2)", "gwesp(0)", "triangles"])
def test_a_fit_is_undetermined_just_where_its_graph_lies_on_the_hull(term):
    graphs = [graph for graph in nx.graph_atlas_g() if len(graph) == 6]
    model = ts.ERGM(6, {"edges": 0.0, term: 0.0})
    points = np.column_stack(list(model.statistics(graphs).values()))
    faces = ConvexHull(points).equations
    for k in np.unique(points, axis=0, return_index=True)[1][::3]:
        on_hull = (faces[:, :2] @ points[k] + faces[:, 2]).max() > -1e-9
        with warnings.catch_warnings(action="ignore"):
            report = ts.fit(model, graphs[k], n_draws=512, rng=int(k)).recipe.report
        if on_hull:
            assert report["degenerate"]
            assert "standard_errors" not in report
        else:
            assert "do not determine" not in (report["reason"] or "")


def test_a_term_whose_dyads_are_all_unknown_is_undetermined():
    graph, clubs = (
        nx.to_numpy_array(nx.gnp_random_graph(16, 0.3, seed=0)),
        [0] * 4 + [*range(1, 13)],
    )
    graph[:4, :4] = np.nan
    terms = ["edges", "gwesp", "nodematch(club)"]
    with pytest.warns(DegeneracyWarning, match="do not determine nodematch"):
        ts.fit(ts.ERGM, graph, terms=terms, attributes={"club": clubs}, rng=0)


def test_weights_count_graphs():
    graphs = [nx.wheel_graph(7), nx.path_graph(7)]
    options = {"terms": ["edges", "triangles"], "method": "pseudolikelihood"}
    weighted = ts.fit(ts.ERGM, graphs, weights=[1, 3], **options)
    repeated = ts.fit(ts.ERGM, graphs, counts=[1, 3], **options)
    torch.testing.assert_close(weighted.theta, repeated.theta)


@pytest.mark.parametrize("method", ["pseudolikelihood", "likelihood"])
def test_triangles_on_a_clustered_network_are_degenerate(method):
    graph = nx.watts_strogatz_graph(40, 6, 0.2, seed=0)
    with pytest.warns(DegeneracyWarning, match="degenerate"):
        model = ts.fit(ts.ERGM, graph, terms=["edges", "triangles"], method=method, rng=0)
    assert model.recipe.report["degenerate"]
    assert "degenerate" in repr(model)


def test_gwesp_on_a_clustered_network_reproduces_its_statistics():
    graph = nx.karate_club_graph()
    model = ts.fit(ts.ERGM, graph, terms=["edges", "gwesp(0.25)", "nodematch(club)"], rng=0)
    assert not model.recipe.report["degenerate"]
    simulated = model.statistics(ts.sample(model, 400, rng=0))
    for term, value in model.statistics(graph).items():
        assert abs(simulated[term].mean() - value) < 0.3 * simulated[term].std()


@pytest.mark.parametrize("method", ["pseudolikelihood", "likelihood"])
def test_a_statistic_at_the_end_of_its_range_is_reported(method):
    with pytest.warns(DegeneracyWarning, match="do not determine triangles"):
        model = ts.fit(ts.ERGM, nx.cycle_graph(9), terms=["edges", "triangles"], method=method)
    assert model.theta.isfinite().all()


@pytest.mark.parametrize("option", [{"l1": 0.1}, {"states": (0, 1)}, {"graph": np.ones((6, 6))}])
def test_options_without_a_meaning_are_refused(option):
    with pytest.raises(ValueError, match="does not apply to ERGM"):
        ts.fit(ts.ERGM, nx.cycle_graph(4), **option)


def test_the_family_test_of_one_graph_holds_its_level():
    truth = ts.ERGM(12, {"edges": -1.5, "triangles": 0.1})
    pvalues = []
    for k, graph in enumerate(ts.sample(truth, 40, rng=0)):
        result = ts.gof_test(truth, graph, refit=True, n_resamples=19, rng=k)
        pvalues.append(result.pvalue)
    assert_level(pvalues, slack=1.5)


def test_the_family_test_stays_in_the_phase_that_was_fitted():
    # Seven triangles are a few more than chance, which tips the fit to complete graphs.
    graph = nx.cycle_graph(24)
    graph.add_edges_from([(k, k + 2) for k in range(0, 21, 3)])
    graph.add_edges_from([(k, k + 12) for k in range(1, 11, 2)])
    with pytest.warns(DegeneracyWarning, match="276 of 276"):
        model = ts.fit(ts.ERGM, graph, terms=["edges", "triangles"], rng=0)
    generator = make_generator(0, "test")
    fitted = family_fit(model, model.encode(graph), generator)
    sizes = sample_codes(fitted, 200, generator).sum(1).float()
    assert sizes.mean() == pytest.approx(graph.number_of_edges(), rel=0.1)


def test_the_family_test_finds_the_clustering_that_a_fit_left_out():
    graph = nx.watts_strogatz_graph(40, 6, 0.2, seed=0)
    result = ts.gof_test(ts.fit(ts.ERGM, graph, terms=["edges"]), graph, n_resamples=99, rng=0)
    assert (result.question, result.findings[0].kind) == ("family", "partners")
    assert result.pvalue <= 0.02
