import json
import math

import pytest
import torch
from torch.nn.functional import softplus

import torchstein as ts
from torchstein.exact import enumeration
from torchstein.likelihood import sums


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def glass(d, scale=0.5):
    upper = scale * normal(d, d).triu(1)
    return ts.Ising(upper + upper.T, normal(d) / 2)


def with_holes(rows, share):
    holes = torch.rand(rows.shape, generator=torch.Generator().manual_seed(1)) < share
    return rows.float().masked_fill(holes.to(rows.device), torch.nan)


def by_brute_force(model, rows):
    codes, states = model.encode(rows).codes[:, None], ts.exact.states(model)
    fits = ((codes == states) | (codes < 0)).all(2)
    return (fits.double() @ ts.exact.probabilities(model)).log()


class OnlyLogits(ts.Model):
    """No two neighbours are both 0, which blocks the path from the row of zeros."""

    def logits(self, codes, sites):
        beside = torch.nn.functional.pad(codes, (1, 1), value=1)
        free = (beside[:, :-2] * beside[:, 2:])[:, sites].float()
        return torch.stack([free.log(), torch.full_like(free, 0.3)], 2)


def conserved(d):
    def energy(x):
        return (-0.4 * x * x.roll(1, 1)).sum(1).masked_fill(x.sum(1) != 2, torch.inf)

    return ts.EnergyModel(energy, d, states=(-1, 1))


MODELS = {
    "ising": lambda: glass(7),
    "independent": lambda: ts.Independent(normal(5, 3)),
    "potts": lambda: ts.Potts(
        normal(2, 3, 3), normal(3, 3), edges=[(0, 1), (1, 2)], states=[range(3), range(2), range(3)]
    ),
    "k-pairwise": lambda: ts.KPairwise(torch.zeros(5, 5), normal(5), normal(6)),
    "rbm": lambda: ts.RBM(normal(7, 3), normal(7), normal(3)),
    "wide rbm": lambda: ts.RBM(normal(4, 30), normal(4), normal(30)),
    "classes": lambda: ts.fit(ts.LatentClass, ts.exact.sample(glass(5), 300, rng=0), rng=0),
    "only logits": lambda: OnlyLogits(6),
    "hard zeros": lambda: conserved(8),
}


@pytest.mark.parametrize("listed", [0, 2**12])
@pytest.mark.parametrize("name", MODELS)
def test_exact_routes_agree_with_brute_force(device, monkeypatch, name, listed):
    monkeypatch.setattr(sums, "MOST_COMPLETIONS", listed)
    model = MODELS[name]().to(device)
    rows = with_holes(ts.exact.sample(model, 60, rng=0), 0.25)
    rows[0] = torch.nan
    result = ts.log_likelihood(model, rows)
    assert result.exact
    assert result.low == result.value == result.high
    assert result.value == pytest.approx(float(by_brute_force(model, rows).mean()), abs=1e-5)


def test_weights_counts_and_impossible_rows():
    model = conserved(4)
    rows = torch.tensor([[1, 1, 1, -1], [1, -1, 1, 1], [1, 1, 1, 1]])
    assert ts.log_likelihood(model, rows, weights=[1, 3, 0]).value == pytest.approx(-math.log(4))
    impossible = ts.log_likelihood(model, rows)
    assert impossible.value == impossible.high == -math.inf
    assert json.loads(json.dumps(impossible.to_dict(), allow_nan=False))["value"] is None
    model, rows = glass(4), rows.float()
    expected = float(by_brute_force(model, rows) @ torch.tensor([0.2, 0.3, 0.5]).double())
    assert ts.log_likelihood(model, rows, counts=[2, 3, 5]).value == pytest.approx(expected)
    assert ts.log_likelihood(model, rows, weights=[2, 3, 5]).value == pytest.approx(expected)


def test_a_lattice_has_its_published_log_z():
    result = ts.log_likelihood(ts.Ising.lattice((10, 10), 0.3), torch.ones(1, 100))
    assert result.exact
    assert result.log_z == pytest.approx(79.060017, abs=1e-4)
    assert result.value == pytest.approx(60 - 79.060017, abs=1e-4)


def test_a_competition_model_has_its_published_log_z(shared):
    model = ts.load(shared / "data/uai/Segmentation_11.uai")
    result = ts.log_likelihood(model, torch.zeros(1, 228))
    assert result.log_z / math.log(10) == pytest.approx(-23.9961, abs=1e-3)


@pytest.fixture
def annealed(monkeypatch):
    """The same call, with every exact sum over missing values out of reach."""

    def call(model, rows, **options):
        with monkeypatch.context() as patch:
            patch.setattr(enumeration, "MAX_ENUMERATED", 1)
            patch.setattr(sums, "ELIMINATED_CELLS", 1)
            patch.setattr(sums, "MOST_COMPLETIONS", 0)
            patch.setattr(ts.RBM, "log_z", ts.Model.log_z)
            return ts.log_likelihood(model, rows, **options)

    return call


@pytest.mark.parametrize("name", ["ising", "potts", "rbm", "hard zeros"])
def test_annealing_brackets_the_truth_with_missing_values(device, annealed, name):
    model = MODELS[name]().to(device)
    rows = with_holes(ts.exact.sample(model, 40, rng=0), 0.2)
    truth, result = ts.log_likelihood(model, rows), annealed(model, rows, max_sweeps=64, rng=0)
    assert not result.exact
    assert result.low <= truth.value <= result.high < result.low + 0.6
    assert result.value == pytest.approx(truth.value, abs=0.06)
    assert "between" in repr(result)


def test_short_runs_keep_their_coverage(annealed):
    model = glass(14, 1.0)
    rows = ts.exact.sample(model, 50, rng=0)
    truth = ts.log_likelihood(model, rows).value
    results = [annealed(model, rows, max_sweeps=8, rng=seed) for seed in range(40)]
    assert sum(not result.low <= truth <= result.high for result in results) <= 2


def test_the_data_reveals_a_mode_that_cooling_misses():
    model = ts.EnergyModel(lambda x: -25.0 * x.prod(1), 30, states=(0, 1))
    truth = 25 - math.log(math.exp(25) + 2**30 - 1)
    result = ts.log_likelihood(model, torch.ones(20, 30), max_sweeps=16, rng=0)
    assert result.value <= 0
    assert result.low <= truth <= result.high


def test_gradients_anneal_a_wide_opaque_energy(device):
    rbm = ts.RBM(0.15 * normal(500, 8), normal(500) / 2, normal(8)).to(device).requires_grad_(False)

    def energy(x):
        return -x @ rbm.visible_bias - softplus(x @ rbm.weights + rbm.hidden_bias).sum(1)

    model = ts.EnergyModel(energy, 500, states=(0, 1)).to(device)
    result = ts.log_likelihood(model, torch.zeros(1, 500), max_sweeps=300, rng=0)
    slack = result.high - result.low
    assert abs(result.log_z - rbm.log_z()) < slack / 2 < 1.5


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="tolerance"):
        ts.log_likelihood(glass(3), [[1, 1, 1]], tolerance=0)
    with pytest.raises(ValueError, match="fit the family first"):
        ts.log_likelihood(ts.Ising, [[1, 1, 1]])
