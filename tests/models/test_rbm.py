import itertools
import math

import numpy as np
import pytest
import torch

import torchstein as ts
from tests.models.contract import ModelContract
from torchstein.models.rbm import model as rbm


def random_rbm(n_visible, n_hidden, scale=1.0, seed=0):
    rng = np.random.default_rng(seed)
    weights = scale * rng.normal(size=(n_visible, n_hidden))
    return ts.RBM(weights, rng.normal(size=n_visible) - weights.sum(1) / 2, -weights.sum(0) / 2)


class TestRBM(ModelContract):
    def build(self):
        return random_rbm(6, 3)

    def log_weight(self, row):
        weights, visible, hidden = (value.detach().numpy() for value in self.build().parameters())
        units = np.array(list(itertools.product((0, 1), repeat=3)))
        return row @ visible + np.log(np.exp(units @ (row @ weights + hidden)).sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [0.3, 10.0, 500.0])
def test_conditionals_and_gradients_are_the_same_at_any_size(scale, dtype, device, monkeypatch):
    """The scales call for products in float32, products in float64, and logarithms."""
    model = random_rbm(19, 11, scale).to(device)
    rows = torch.from_numpy(np.random.default_rng(1).integers(2, size=(40, 19))).to(device)
    flipped = rows[:, None] ^ torch.eye(19, dtype=torch.long, device=device)
    gains = model.log_density(flipped.flatten(0, 1)).view(40, 19) - model.log_density(rows)[:, None]
    expected = gains * (1 - 2 * rows)
    pull = torch.linspace(-1, 2, 40 * 19, device=device).view(40, 19)
    gradients = torch.autograd.grad((pull * expected).sum(), list(model.parameters()))

    monkeypatch.setattr(rbm, "COMPILED_TERMS", 0)
    monkeypatch.setattr("torchstein._support.limits.WORKING_CELLS", 1000)
    found = model.to(dtype).log_odds(rows.to(torch.int8))
    close = {
        "atol": 500 * max(scale, 1) * torch.finfo(dtype).eps * 10,
        "rtol": 0,
        "check_dtype": False,
    }
    torch.testing.assert_close(found, expected, **close)
    sites = torch.tensor([7, 2], device=device)
    torch.testing.assert_close(model.logits(rows, sites)[..., 1], expected[:, sites], **close)
    found_gradients = torch.autograd.grad((pull * found).sum(), list(model.parameters()))
    torch.testing.assert_close(found_gradients, gradients, **close)


def test_matches_scikit_learn():
    networks = pytest.importorskip("sklearn.neural_network")
    rows = np.random.default_rng(0).integers(2, size=(50, 7)).astype(float)
    theirs = networks.BernoulliRBM(4, learning_rate=1.0, random_state=0).fit(rows)
    model = ts.RBM(theirs.components_.T, theirs.intercept_visible_, theirs.intercept_hidden_)
    codes = torch.from_numpy(rows).to(torch.int8)
    np.testing.assert_allclose(model.log_density(codes).detach(), -theirs._free_energy(rows))
    np.testing.assert_allclose(model.summaries(codes)["hidden"], theirs.transform(rows))


def divergence(truth, model):
    ours, theirs = (ts.exact.log_probabilities(each) for each in (truth, model))
    return float((ours.exp() * (ours - theirs)).sum())


@pytest.mark.parametrize(
    ("method", "options"), [("pseudolikelihood", {}), ("pcd", {"steps": 1000})]
)
def test_fits_recover_the_law(method, options, device):
    truth = random_rbm(8, 2, 2.0).to(device)
    rows = ts.exact.sample(truth, 5000, rng=0)
    state = torch.get_rng_state()
    model = ts.fit(ts.RBM, rows, n_hidden=3, method=method, rng=0, **options)
    assert torch.equal(state, torch.get_rng_state())
    # An efficient fit of p parameters is about p / 2n away.
    assert divergence(truth, model) < 3 * 35 / (2 * 5000)
    assert divergence(truth, ts.fit(ts.Independent, rows)) > 0.1


def test_pcd_honours_weights_the_lasso_and_the_seed(device):
    rows = torch.tensor([[1, 1, 0], [0, 0, 1]], device=device)
    options = {"weights": [9, 1], "method": "pcd", "steps": 300, "l1": 5.0}
    model, again, other = (ts.fit(ts.RBM, rows, rng=seed, **options) for seed in (0, 0, 1))
    assert not model.weights.any()
    assert model.visible_bias.sigmoid().tolist() == pytest.approx([0.9, 0.9, 0.1], abs=0.02)
    assert torch.equal(model.visible_bias, again.visible_bias)
    assert not torch.equal(model.visible_bias, other.visible_bias)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ts.RBM([1.0], [0.0], [0.0]), r"\(visible, hidden\)"),
        (lambda: ts.RBM(np.ones((2, 3)), np.ones(3), np.ones(2)), "visible_bias"),
        (lambda: ts.RBM([[1.0]], [0.0], [math.nan]), "hidden_bias must be finite"),
        (lambda: ts.fit(ts.RBM, [[0, 1], [2, 1], [1, 0]]), "two states"),
        (lambda: ts.fit(ts.RBM, [[0, 1], [1, 0]], n_hidden=0), "n_hidden"),
        (lambda: ts.fit(ts.RBM, [[0, 1], [1, 0]], graph=np.ones((2, 2))), "no graph"),
        (lambda: ts.fit(ts.RBM, [[0, 1], [1, 0]], method="pcd", steps=0.5), "steps"),
        (lambda: ts.fit(ts.RBM, [[0, 1], [1, 0]], method="pcd", l1="ebic"), "number for l1"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
