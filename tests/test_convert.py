"""Each converter against the other tool's own numbers."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

import torchstein as ts
from torchstein import convert

RANDOM = np.random.default_rng(0)


def assert_conditionals(model, log_weight):
    """``log_weight`` takes a dict from names to values."""
    rows = [dict(zip(model.names, row, strict=True)) for row in itertools.product(*model.states)]
    found = model.conditionals(pd.DataFrame(rows).iloc[:, ::-1]).detach().cpu()
    for site, (name, states) in enumerate(zip(model.names, model.states, strict=True)):
        logits = [[log_weight(row | {name: state}) for state in states] for row in rows]
        np.testing.assert_allclose(found[:, site, : len(states)], softmax(logits, 1), atol=1e-9)


@pytest.mark.parametrize(("vartype", "states"), [("SPIN", (-1, 1)), ("BINARY", (0, 1))])
def test_dimod(device, vartype, states):
    dimod = pytest.importorskip("dimod")
    quadratic = {("c", "a"): 0.7, ("a", "b"): -1.1}
    bqm = dimod.BQM({"c": 0.3, "a": -0.5, "lone": 1.0}, quadratic, 2.0, vartype)
    model = convert.from_dimod(bqm, beta=0.6).to(device)
    assert_conditionals(model, lambda row: -0.6 * bqm.energy(row))
    assert (model.states[0], model.recipe) == (states, None)
    assert convert.from_dimod(bqm, fitted=True).recipe.tool == "dimod"


def test_numbered_variables_follow_the_columns_of_an_array():
    dimod = pytest.importorskip("dimod")
    model = convert.from_dimod(dimod.BQM({2: 3.0, 0: 1.0, 1: 2.0}, {}, 0, "SPIN"))
    assert model.fields.tolist() == [-1, -2, -3]


def test_networkx(device):
    nx, dimod = pytest.importorskip("networkx"), pytest.importorskip("dimod")
    graph = nx.Graph([("b", "a", {"weight": -0.4}), ("a", "c")])
    graph.add_node("c", field=0.9)
    assert_conditionals(
        convert.from_networkx(graph, beta=0.5).to(device),
        lambda row: 0.5 * dimod.ising_energy(row, {"c": 0.9}, {("a", "b"): -0.4, ("a", "c"): 1}),
    )
    with pytest.raises(ValueError, match="undirected"):
        convert.from_networkx(graph.to_directed())


def test_sklearn(device):
    networks = pytest.importorskip("sklearn.neural_network")
    frame = pd.DataFrame(RANDOM.integers(0, 2, (50, 3)).astype(float), columns=[*"xyz"])
    # As many hidden units as visible, so that only the numbers can show a transposition.
    rbm = networks.BernoulliRBM(3, learning_rate=2.0, n_iter=5, random_state=0).fit(frame)
    model = convert.from_sklearn(rbm).to(device)
    assert_conditionals(model, lambda row: -rbm._free_energy(np.array([[*row.values()]]))[0])
    assert model.recipe.tool == "scikit-learn"
    with pytest.raises(ValueError, match="a fitted scikit-learn"):
        convert.from_sklearn(networks.BernoulliRBM())


@pytest.mark.parametrize("kind", ["DiscreteMarkovNetwork", "FactorGraph"])
def test_pgmpy_undirected(device, kind):
    models = pytest.importorskip("pgmpy.models")
    from pgmpy.factors.discrete import DiscreteFactor

    names = {"a": ["lo", "hi"], "b": [*"xyz"], "c": [0, 1]}
    factors = [
        DiscreteFactor(["b", "a"], [3, 2], RANDOM.random(6), {"a": names["a"], "b": names["b"]}),
        DiscreteFactor(["c", "b"], [2, 3], RANDOM.random(6), {"c": names["c"], "b": [*"yzx"]}),
    ]
    links = [(variable, factor) for factor in factors for variable in factor.variables]
    network = getattr(models, kind)(links if kind == "FactorGraph" else ["ab", "bc"])
    network.add_factors(*factors)
    model = convert.from_pgmpy(network).to(device)
    assert dict(zip(model.names, map(list, model.states), strict=True)) == names
    assert_conditionals(
        model,
        lambda row: sum(np.log(f.get_value(**{v: row[v] for v in f.variables})) for f in factors),
    )


def test_pgmpy_bayesian_network_with_a_zero():
    models = pytest.importorskip("pgmpy.models")
    from pgmpy.factors.discrete import TabularCPD

    network = models.DiscreteBayesianNetwork([("rain", "wet")])
    network.add_cpds(TabularCPD("wet", 3, [[0.5, 0], [0.3, 0.2], [0.2, 0.8]], ["rain"], [2]))
    with pytest.raises(ValueError, match="no table for 'rain'"):
        convert.from_pgmpy(network)
    network.add_cpds(TabularCPD("rain", 2, [[0.6], [0.4]]))
    rows = [{"rain": rain, "wet": wet} for rain in range(2) for wet in range(3)]
    found = ts.exact.probabilities(convert.from_pgmpy(network))
    np.testing.assert_allclose(found, [network.get_state_probability(row) for row in rows])


def test_coniii():
    multipliers = np.array([0.3, -0.2, 0.1, 0.5, 0.4, -0.7, 0.2, 0.9, -0.1, 0.6])
    # ising_eqn_4_sym.calc_observables(multipliers), in ConIII 1.2.2: means, then pair moments.
    expected = [0.2526779383, -0.039394222, 0.089346749, 0.4571389695, 0.0010368421]
    expected += [-0.2874981169, 0.1008915398, 0.5702399575, 0.1562980848, 0.3800909942]
    model = convert.from_coniii(multipliers)
    spins = 2.0 * ts.exact.states(model) - 1
    pairs = [spins[:, i] * spins[:, j] for i, j in itertools.combinations(range(4), 2)]
    found = ts.exact.probabilities(model) @ torch.column_stack([spins, *pairs]).double()
    np.testing.assert_allclose(found, expected, atol=1e-9)
    assert model.recipe.tool == "ConIII"
    with pytest.raises(ValueError, match=r"not shape \(9,\)"):
        convert.from_coniii(multipliers[1:])


def test_isingfit_is_a_logistic_regression_at_each_site():
    names = ["sad", "tired", "tense"]
    weiadj = pd.DataFrame([[0, 1.2, -0.4], [1.2, 0, 0], [-0.4, 0, 0]], names, names)
    thresholds = pd.Series([-1.0, 0.5, -2.0], names)
    model = convert.from_isingfit(weiadj[::-1], thresholds[::-1].to_frame())
    rows = pd.DataFrame(itertools.product([0, 1], repeat=3), columns=names)
    np.testing.assert_allclose(model.prob_one(rows).detach(), expit(rows @ weiadj + thresholds))
    assert (model.names, model.recipe.tool) == (tuple(names), "IsingFit")


@pytest.mark.parametrize("responses", [(-1, 1), (1, 2), (0, 1)])
def test_bootnet_numbers_are_for_the_datas_own_values(responses):
    graph, intercepts = np.array([[0, 0.5, 0], [0.5, 0, -0.3], [0, -0.3, 0]]), np.array([1, 0, -1])

    def log_weight(row):
        y = np.array([row[name] for name in "abc"])
        return y @ graph @ y / 2 + intercepts @ y

    model = convert.from_isingfit(graph, intercepts, responses=responses, names="abc")
    assert_conditionals(model, log_weight)
    if responses != (0, 1):
        with pytest.raises(ValueError, match="responses="):
            convert.from_isingfit(graph, intercepts).encode([[*responses, 1]] * 2)
    own = convert.from_isingfit(graph, intercepts, responses=(0, 1))
    assert own.encode([[-1, 1, 1]]).codes.tolist() == [[0, 1, 1]]


def test_isingfit_nodes_without_a_threshold_are_left_out():
    weiadj, thresholds = [[0, 0, 2], [0, 0, 0], [2, 0, 0]], [-1, np.inf, 0]
    with pytest.warns(UserWarning, match="could not fit 'rare'"):
        model = convert.from_isingfit(weiadj, thresholds, names=["sad", "rare", "tired"])
    rows = pd.DataFrame({"sad": [1], "rare": [0], "tired": [0]})
    np.testing.assert_allclose(model.prob_one(rows).detach(), [expit([-1, 2])], 1e-6)
    with pytest.raises(ValueError, match=r"could not fit '1'.*names="):
        convert.from_isingfit(weiadj, thresholds)
