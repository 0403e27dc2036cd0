import json
import math

import pytest
import torch
from torch.nn.functional import softplus
from typer.testing import CliRunner

import torchstein as ts
from torchstein.cli.commands import app
from torchstein.exact import enumeration
from torchstein.likelihood import sums
from torchstein.models.factor_graph import summation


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
    "tilted": lambda: ts.Tilted(glass(7), [(0, 1), (2,)], [1.5, -1.0]),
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
            patch.setattr(summation, "ELIMINATED_CELLS", 1)
            patch.setattr(sums, "MOST_COMPLETIONS", 0)
            patch.setattr(ts.RBM, "log_z", ts.Model.log_z)
            return ts.log_likelihood(model, rows, **options)

    return call


@pytest.mark.parametrize("name", ["ising", "potts", "rbm", "hard zeros", "tilted"])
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


def two_modes(coupling, field):
    return ts.Ising(coupling * (1 - torch.eye(10)), torch.full((10,), field))


def test_a_comparison_ranks_by_either_loss_and_says_when_they_disagree(device):
    rows = ts.exact.sample(two_modes(0.3, 0.0), 3000, rng=0)
    rows = rows * rows.sum(1, keepdim=True).sign().add(0.5).sign()
    candidates = {
        "wrong mode": two_modes(0.33, -0.2).to(device),
        "no couplings": ts.Independent(torch.full((10,), 1.0)).to(device),
    }
    default = ts.compare(candidates, rows, rng=0)
    whole = ts.compare(candidates, rows, loss="likelihood", rng=0)
    assert (default.best, whole.best) == ("wrong mode", "no couplings")
    assert "by the likelihood, no couplings is ahead" in default.notes[-1]
    assert "by the pseudolikelihood, wrong mode is ahead" in whole.notes[-1]
    for name, model in candidates.items():
        assert whole.table.loss[name] == pytest.approx(-ts.log_likelihood(model, rows).value)
    agreed = ts.compare(["ising", "independent"], ts.exact.sample(glass(5), 300, rng=0), rng=0)
    assert not any("disagree" in note for note in agreed.notes)


def test_a_comparison_of_some_sites_conditions_on_the_others():
    candidates = {"a": glass(5), "b": glass(5, 0.1)}
    rows = ts.exact.sample(glass(5), 100, rng=0)
    result = ts.compare(candidates, rows, loss="likelihood", sites=[0, 1], rng=0)
    hidden = rows.index_fill(1, torch.tensor([0, 1]), torch.nan)
    expected = by_brute_force(glass(5), hidden) - by_brute_force(glass(5), rows)
    assert result.table.loss["a"] == pytest.approx(float(expected.mean()), abs=1e-5)
    with pytest.raises(ValueError, match="loss must be"):
        ts.compare(candidates, rows, loss="squares")


def test_the_error_of_annealing_makes_no_lead():
    model = glass(40, 0.1)
    rows = ts.sample(model, 200, rng=0)
    results = [
        ts.compare({"a": model, "b": model}, rows, loss="likelihood", rng=k) for k in range(3)
    ]
    assert all(result.table.behind.max() > 0 and not result.significant for result in results)


def test_the_command_prints_it(tmp_path):
    ts.save(glass(3), tmp_path / "model.safetensors")
    (tmp_path / "rows.csv").write_text("1,1,-1\n-1,1,1\n")
    words = [str(tmp_path / "rows.csv"), "--model", str(tmp_path / "model.safetensors"), "--json"]
    printed = json.loads(CliRunner().invoke(app, ["likelihood", *words]).stdout)
    assert printed == ts.log_likelihood(glass(3), [[1, 1, -1], [-1, 1, 1]]).to_dict()
