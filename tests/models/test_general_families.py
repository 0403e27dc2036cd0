"""The families that users bring, through every function that users call."""

import copy
import math

import pytest
import torch
from torch import nn

import torchstein as ts
from tests.calibration import assert_level
from tests.models.contract import LEVEL, Enumeration, ModelContract
from tests.models.test_energy import network
from tests.models.test_factor_graph import EQUAL, NEVER, random_factors
from tests.models.test_rbm import random_rbm
from torchstein.models.energy import model as energy
from torchstein.models.factor_graph import model as factor_graph


class Ring(ts.Model):
    """A user's subclass with nothing but ``logits``: neighbours on a ring tend to agree."""

    def __init__(self, n_sites=4, agreement=0.8):
        super().__init__(n_sites, states=("red", "green", "blue"))
        self.agreement = nn.Parameter(torch.tensor(agreement))

    def logits(self, codes, sites):
        seen = nn.functional.one_hot(codes, 3)
        return self.agreement * (seen[:, sites - 1] + seen[:, (sites + 1) % self.n_sites])


class TestOwnSubclass(ModelContract):
    saved = False
    n_chains = 20_000

    def build(self):
        return Ring()

    def log_weight(self, row):
        return 0.8 * sum(row[site] == row[site - 1] for site in range(4))


def constrained_graph():
    sizes = (2, 3, 2, 4, 2)
    soft = random_factors(sizes, [(3, 0), (1,), (2, 0, 1), (4, 3)])
    return ts.FactorGraph(sizes, [*soft, ((1, 0), [[0, 0], [NEVER, 0], [0, 0]])], names="abcde")


def energy_model(**options):
    return ts.EnergyModel(network(6, nn.Dropout(0.3)), 6, states=(-1, 1), **options)


FAMILIES = {
    "factor graph": constrained_graph,
    "wide factor graph": constrained_graph,
    "rbm": lambda: random_rbm(7, 3),
    "energy": energy_model,
    "costly energy": lambda: energy_model(costly=True),
    "own subclass": Ring,
}


@pytest.fixture(params=FAMILIES)
def model(request, device, monkeypatch):
    if request.param == "wide factor graph":
        monkeypatch.setattr(factor_graph, "plan_elimination", lambda *_: None)
    monkeypatch.setattr(energy, "MOVE_WORK", 0 if "costly" in request.param else energy.MOVE_WORK)
    monkeypatch.setattr(energy, "FEWEST_UPDATES", 4)
    return FAMILIES[request.param]().to(device)


def scaled(model, factor):
    twin = copy.deepcopy(model)
    for value in twin.parameters():
        value.data *= factor
    return twin


def test_true_models_keep_the_level(model):
    rows = ts.exact.sample(model, 60 * 25, rng=0)
    assert_level(
        [
            ts.gof_test(model, rows[25 * k : 25 * (k + 1)], n_resamples=99, rng=k).pvalue
            for k in range(60)
        ]
    )


def test_a_wrong_scale_is_found(model):
    rows = ts.exact.sample(scaled(model, 0.6), 1500, rng=0)
    assert ts.gof_test(model, rows, rng=0).pvalue <= 0.01


def test_samples_match_enumeration(model):
    codes = model.encode(ts.sample(model, 3000, rng=0)).codes
    weights = iter(ts.exact.log_probabilities(model).tolist())
    assert Enumeration(model, lambda _: next(weights)).fit_pvalue(codes) > LEVEL


def test_the_discrepancy_prefers_the_true_model_and_has_gradients(model):
    rows, wrong = ts.exact.sample(model, 1500, rng=0), scaled(model, 0.3)
    true, false = (ts.GlauberSteinDiscrepancy(each)(rows) for each in (model, wrong))
    assert 5 * true.abs() < false
    gradients = torch.autograd.grad(false, list(wrong.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert any(gradient.any() for gradient in gradients)


def test_a_fit_from_a_given_start_nears_the_truth(model):
    start = scaled(model, 0.3)
    before = copy.deepcopy(start.state_dict())
    fitted = ts.fit(start, ts.exact.sample(model, 3000, rng=0), rng=0)
    assert ts.exact.gap(model, fitted) < ts.exact.gap(model, start) / 3
    torch.testing.assert_close(start.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["factor graph", "rbm"])
def test_a_saved_fit_is_the_same_fit(family, tmp_path):
    rows = ts.exact.sample(FAMILIES[family](), 200, rng=0)
    model = ts.fit(FAMILIES[family](), rows, rng=0)
    ts.save(model, tmp_path / "model.safetensors")
    loaded = ts.load(tmp_path / "model.safetensors")
    assert (type(loaded), loaded.names, loaded.recipe) == (type(model), model.names, model.recipe)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ts.FactorGraph([2] * 3, [((0, 2), EQUAL), ((1, 2), EQUAL)]),
        lambda: ts.EnergyModel(lambda x: torch.where(x.std(1) > 0, math.inf, 0), 3, states=(0, 1)),
    ],
)
def test_an_impossible_row_is_reported_by_its_index(build, device):
    rows = [[0, 0, 0], [1, 1, 1]] * 20
    rows[17] = [0, 0, 1]
    result = ts.gof_test(build().to(device), rows, n_resamples=199, rng=0)
    assert result.pvalue <= 1 / 200
    assert (result.findings[0].kind, result.findings[0].rows) == ("impossible", (17,))
    assert not math.isnan(result.statistic + result.discrepancy + result.gap)


def test_a_fit_refuses_an_impossible_row():
    start = ts.FactorGraph([3] * 3, [((0, 1, 2), torch.eye(3).diag_embed().log())])
    with pytest.raises(ValueError, match="row 1"):
        ts.fit(start, [[0, 0, 0], [0, 1, 2], [2, 2, 2]])


def test_wrong_weights_between_islands_are_found(device):
    model = ts.FactorGraph([2] * 3, [((0, 1), EQUAL), ((1, 2), EQUAL), ((0,), [0, 3.0])])
    assert ts.gof_test(model.to(device), [[0, 0, 0], [1, 1, 1]] * 20, rng=0).pvalue <= 0.01


def test_the_family_test_of_a_factor_graph_keeps_the_level(device):
    truth = constrained_graph().to(device)
    assert_level(
        [
            ts.gof_test(truth, rows, refit=True, n_resamples=9, rng=k).pvalue
            for k, rows in enumerate(ts.exact.sample(truth, 20 * 100, rng=0).split(100))
        ],
        levels=(0.2, 0.5),
    )


@pytest.mark.parametrize(("family", "options"), [(ts.FactorGraph, {}), (ts.RBM, {"n_hidden": 1})])
def test_the_family_test_finds_a_parity_that_the_family_lacks(family, options, device):
    spins = torch.tensor([-1.0, 1.0])
    parity = ts.FactorGraph([2] * 5, [((0, 2, 3), spins[:, None, None] * spins.outer(spins))])
    rows = ts.sample(parity.to(device), 300, rng=0)
    result = ts.gof_test(ts.fit(family, rows, rng=0, **options), rows, n_resamples=39, rng=0)
    assert result.pvalue <= 0.05
    assert result.findings[0].sites == (0, 2, 3)
