import numpy as np
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.models.tilt.test_static import TiltContract, noise
from torchstein._support.randomness import make_generator
from torchstein.data.covariates import as_covariates
from torchstein.probes.base import Batch
from torchstein.probes.indicators import Indicators
from torchstein.probes.residuals import Sets, residual_sums

SIDE = 20
GRID = ts.Ising.lattice((SIDE, SIDE), 0.25, periodic=False, field=-0.1)
GRAPH = GRID.couplings.detach() != 0
HEIGHT = noise(SIDE, SIDE).float()


def with_fields(fields):
    return ts.Ising(GRID.weights, GRID.fields + fields.flatten(), edges=GRID.edges)


class TestTiedPotts(TiltContract):
    def build(self):
        base = ts.Potts(torch.eye(3).repeat(2, 1, 1), torch.zeros(3, 3), edges=[(0, 1), (1, 2)])
        model = ts.Tied(base, as_covariates({"w": [-1, 0, 1]})).double()
        model.coupling.data.fill_(0.75)
        model.field.data = torch.tensor([0.5, -0.25]).double()
        model.drive.slopes.data = torch.tensor([[0.5, 1.0]]).double() * (2 / 3) ** 0.5
        return model

    def log_weight(self, row):
        own = sum([0, 0.5 + 0.5 * w, w - 0.25][a] for w, a in zip([-1, 0, 1], row, strict=True))
        return own + 0.75 * ((row[0] == row[1]) + (row[1] == row[2]))


def test_one_map_is_fitted_as_the_logistic_regression_on_its_neighbours(tmp_path):
    regression = pytest.importorskip("sklearn.linear_model").LogisticRegression
    spins = ts.sample(with_fields(0.3 * HEIGHT), 1, rng=0)[0]
    z = {"height": 100 + 10 * HEIGHT}
    ts.save(
        ts.fit(ts.Ising, spins.view(SIDE, SIDE), graph=GRAPH, tied=True, covariates=z),
        tmp_path / "m",
    )
    model, design = (
        ts.load(tmp_path / "m"),
        torch.stack([GRAPH.float() @ spins, 10 * HEIGHT.flatten()], 1),
    )
    slopes = regression(C=1e6, tol=1e-8).fit(design, spins).coef_[0]
    table = model.summary()
    assert table["estimate"][["coupling", "effect(height)"]].tolist() == pytest.approx(
        [slopes[0] / 2, slopes[1]], rel=0.01
    )
    assert table.loc["coupling", "low"] < 0.25 < table.loc["coupling", "high"] < 0.45
    assert model.couplings[0, 1] == model.coupling


def test_the_family_test_of_one_map_holds_its_level():
    maps = ts.sample(with_fields(0.3 * HEIGHT), 16, rng=0).split(1)
    options = {"covariates": HEIGHT, "rng": 0}
    fits = [ts.fit(ts.Ising, x, graph=GRAPH, tied=True, **options) for x in maps]
    results = [
        ts.gof_test(m, x, n_resamples=19, rng=k)
        for k, (m, x) in enumerate(zip(fits, maps, strict=True))
    ]
    assert {result.question for result in results} == {"family"}
    assert_level([result.pvalue for result in results], slack=1.5)


@pytest.mark.parametrize(
    ("truth", "fitted", "words"),
    [
        (with_fields(0.5 * HEIGHT), False, "with height"),
        (with_fields(0.5 * (HEIGHT.square() - 1)), True, "curved"),
        (
            ts.Ising(0.5 * (GRID.edges.diff()[:, 0] == 1), GRID.fields, edges=GRID.edges),
            True,
            "1 apart",
        ),
    ],
)
def test_one_map_shows_what_its_family_lacks(truth, fitted, words):
    x, z = ts.sample(truth, 1, rng=0), {"height": HEIGHT}
    model = ts.fit(ts.Ising, x, graph=GRAPH, tied=True, covariates=z if fitted else None)
    assert (
        words in ts.gof_test(model, x, covariates=z, n_resamples=59, rng=0).findings[0].description
    )


def test_a_covariate_of_the_rows_has_one_effect_on_all_sites():
    small, dose = ts.Ising.lattice((3, 3), 0.2), noise(500).float()
    rows = ts.sample(ts.Conditional(small, lambda z: 0.5 * z.expand(-1, 9)), covariates=dose, rng=0)
    model = ts.fit(ts.Ising, rows, graph=small.couplings != 0, tied=True, covariates=dose)
    np.testing.assert_allclose(model.effects, [[0.5]], atol=0.1)
    assert ts.gof_test(model, rows, covariates=dose, rng=0).pvalue > 0.01


def test_the_residual_form_of_each_probe_is_its_change_under_redraws():
    codes, generator = (noise(3, 12).abs() * 2).long().clamp(max=2), make_generator(0, "test")
    graph = ts.Ising.lattice((3, 4), periodic=False).couplings != 0
    model = ts.fit(ts.Potts, codes, graph=graph, tied=True, covariates=noise(12))
    probes, chances = model.own_probes(Indicators(model, codes)), model.conditionals(codes).detach()
    with torch.no_grad():
        sums = residual_sums(Sets([model], codes[None], torch.ones(1, 3)), probes, generator)
    for family, found in zip(probes, sums, strict=True):
        expected = 0
        for site in torch.arange(12):
            versions = torch.stack([codes, *(codes.index_fill(1, site, a) for a in range(3))])
            values = family.values(Batch.of(model, versions))
            expected += values[0] - (values[1:] * chances[:, site].T[..., None]).sum(0)
        torch.testing.assert_close(found[0, 0], expected.sum(0), atol=1e-4, rtol=1e-4)


def test_a_family_without_one_kind_of_coupling_cannot_be_tied():
    with pytest.raises(ValueError, match="needs Ising, Potts or Ordinal, not KPairwise"):
        ts.fit(ts.KPairwise, noise(5, 4) > 0, tied=True)


def test_a_tied_subclass_keeps_its_couplings_in_samples():
    class Doubled(ts.Ising):
        def logits(self, codes, sites):
            return 2 * super().logits(codes, sites)

    rows = ts.sample(ts.Ising.lattice((2,), 1.0), 2000, rng=0)
    drawn = ts.sample(ts.fit(Doubled, rows, tied=True), 2000, rng=1)
    assert drawn.prod(1).mean().item() == pytest.approx(np.tanh(1), abs=0.06)
