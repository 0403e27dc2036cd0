import math

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts
from tests.models.contract import LEVEL, Enumeration
from tests.models.tilt.test_static import (
    TiltContract,
    constrained,
    counted,
    ising,
    noise,
    potts,
)
from torchstein._support.randomness import make_generator
from torchstein.models.factor_graph import summation
from torchstein.models.tilt import draws
from torchstein.sampling.imputation import impute


def ordinal():
    return ts.Ordinal(0.3 * (1 - torch.eye(3, dtype=torch.float64)), noise(3, 2) - 0.5)


def unlinked():
    return ts.Independent(0.3 * noise(4))


BASES = [ising, potts, ordinal, counted, constrained, unlinked]


def driven(base):
    table = noise(base.n_sites, base.n_states, seed=3)
    return ts.Conditional(base, lambda z: z[:, :1, None] * table.to(z.device)), table


def law_at(base, table, z):
    def log_weight(row):
        own = base.log_density(torch.tensor([row])).item()
        return own + z * sum(table[site, code].item() for site, code in enumerate(row))

    return Enumeration(base, log_weight)


class TestAtOneRowOfCovariates(TiltContract):
    base, saved = staticmethod(potts), False

    def build(self):
        return driven(self.base())[0].given([0.8])

    def log_weight(self, row):
        table = driven(self.base())[1]
        return self.base_weight(row) + 0.8 * sum(table[i, a].item() for i, a in enumerate(row))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("listed", [True, False])
def test_draws_copies_and_completions_follow_each_rows_own_law(base, listed, monkeypatch):
    monkeypatch.setattr(draws, "DRAWN_CELLS", 2**22 * listed)
    model, table = driven(base := base())
    z, generator = torch.tensor([-1.0, 0.2, 1.0]).repeat(1500), make_generator(0, "test")
    rows = model.encode(ts.sample(model, covariates=z, rng=0)).codes
    holed = rows.masked_fill(noise(*rows.shape) > 0, -1)
    law = model.given(z)
    others = [law.versions(rows, 2, generator).codes[2], law.leap(rows, generator)]
    for codes in [rows, *others, impute(law, holed, generator)]:
        for k in range(3):
            assert law_at(base, table, float(z[k])).fit_pvalue(codes[k::3]) > LEVEL


@pytest.mark.parametrize("base", BASES)
def test_the_likelihood_sums_out_each_rows_own_law(base, monkeypatch):
    model, table = driven(base := base())
    z = [-1.0, 0.5, 2.0]
    rows = torch.as_tensor(ts.sample(model, covariates=z, rng=0))
    rows[0, 1] = math.nan
    codes, expected = model.encode(rows).codes, 0.0
    for row, value in zip(codes, z, strict=True):
        truth = law_at(base, table, value)
        expected += truth.law()[((truth.codes == row) | (row < 0)).all(1)].sum().log().item() / 3
    found = ts.log_likelihood(model, rows, covariates=z)
    assert (found.value, found.exact) == (pytest.approx(expected), True)
    monkeypatch.setattr(draws, "SUMMED_CELLS", 0)
    if base.log_factors():
        found = ts.log_likelihood(model, rows, covariates=z)
        assert (found.value, found.exact) == (pytest.approx(expected), True)
    monkeypatch.setattr(summation, "ELIMINATED_CELLS", 0)
    rough = ts.log_likelihood(model, rows, covariates=z, rng=0, max_sweeps=64)
    assert rough.low - 1e-9 <= expected <= rough.high + 1e-9
    assert rough.high - rough.low < 0.5


def test_a_drive_that_fights_the_base_keeps_its_likelihood():
    model = ts.Conditional(ts.Ising([[0, 0.5], [0.5, 0]], [-900.0, 0]), lambda z: z.expand(-1, 2))
    rows, same = [[1, 1]], ts.Ising([[0, 0.5], [0.5, 0]], [0, 900.0])
    found = ts.log_likelihood(model, rows, covariates=[1800.0])
    assert found.value == pytest.approx(ts.log_likelihood(same, rows).value, abs=1e-3)


def people(n, seed=0):
    random = np.random.default_rng(seed)
    age = 20 + 10 * random.gamma(2, size=n)
    return pd.DataFrame({"age": age, "town": random.choice(["a", "b", "c"], n, p=[0.6, 0.3, 0.1])})


def ageing(z):
    """0.04 a year at site 0, and 0.8 in town b at site 1."""
    return torch.nn.functional.pad(torch.stack([0.04 * (z[:, 0] - 40), 0.8 * z[:, 2]], 1), (0, 2))


def test_a_fit_recovers_effects_in_their_own_units_and_survives_a_file(tmp_path):
    z = people(20_000)
    rows = ts.sample(ts.Conditional(ising(), ageing), covariates=z, rng=0)
    rows[noise(*rows.shape) > 1.5] = math.nan
    model = ts.fit(ts.Ising, rows, covariates=z, rng=0)
    expected = np.array([[0.04, 0, 0, 0], [0, 0.8, 0, 0], [0, 0, 0, 0]])
    errors = model.summary().filter(like="effect", axis=0)["error"].to_numpy().reshape(3, 4)
    assert list(model.effects.index) == ["age", "town = b", "town = c"]
    assert (abs(model.effects.to_numpy() - expected) < 4 * errors).all()
    assert errors[0].max() < 0.003
    torch.testing.assert_close(model.base.weights, ising().weights.float(), atol=0.05, rtol=0)
    ts.save(model, tmp_path / "model")
    new, row = people(5, 1)[["town", "age"]], [[1, 1, -1, 1]] * 5
    torch.testing.assert_close(
        ts.load(tmp_path / "model").prob_one(row, new), model.prob_one(row, people(5, 1))
    )


@pytest.mark.parametrize("n_levels", [3, 40])
@pytest.mark.parametrize("n_states", [2, 3])
def test_independent_sites_with_covariates_are_logistic_regressions(n_levels, n_states):
    regression = pytest.importorskip("sklearn.linear_model").LogisticRegression
    random = np.random.default_rng(0)
    z = pd.DataFrame({"day": 1.7e9 + random.normal(size=3000)})
    z["place"] = pd.Categorical(random.integers(n_levels, size=3000))
    design = pd.get_dummies(z, drop_first=True).astype(float).assign(day=z["day"] - 1.7e9)
    rows = random.integers(n_states, size=(3000, 2)) * (
        design[["day"]].to_numpy() > random.normal(size=(3000, 2))
    )
    found = ts.fit(ts.Independent, rows, covariates=z, l2=0).conditionals(rows, z).detach()
    reference = regression(C=1e6, tol=1e-8, max_iter=1000).fit(design, rows[:, 1])
    np.testing.assert_allclose(found[:, 1], reference.predict_proba(design), atol=2e-3)


def test_a_network_as_the_drive_is_trained():
    z = 2 * noise(1500, 1).float()
    truth = ts.Conditional(ising().float(), lambda z: (2 * z.abs() - 3).expand(-1, 4))
    rows = ts.sample(truth, covariates=z, rng=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.Linear(1, 6), torch.nn.Softplus(), torch.nn.Linear(6, 4)
        )
    start = ts.Conditional(ts.fit(ts.Ising, rows), network)
    neural = ts.fit(start, rows, covariates=z, epochs=30, lr=0.1, rng=0)
    linear = ts.fit(ts.Ising, rows, covariates=z)
    fresh = ts.sample(truth, covariates=z, rng=1)
    values = [ts.log_likelihood(m, fresh, covariates=z).value for m in (linear, neural, truth)]
    assert values[0] + 0.3 < values[1] == pytest.approx(values[2], abs=0.05)


def test_lags_are_recovered_and_never_cross_a_groups_edge():
    kinetic = ts.Conditional(
        ts.Independent([0.0] * 3), lambda past: 1.5 * past.roll(1, 1) - 1, lags=1
    )
    rows = ts.sample(kinetic, 3000, rng=0)
    model = ts.fit(ts.Independent, rows, lags=1)
    np.testing.assert_allclose(model.effects, 1.5 * np.roll(np.eye(3), 1, 1), atol=0.3)
    # Three series take turns, so a row's neighbour in the table says nothing of it.
    mixed, groups = rows.view(3, -1, 3).transpose(0, 1).flatten(0, 1), np.arange(3000) % 3
    grouped = ts.fit(ts.Independent, mixed, lags=1, groups=groups)
    np.testing.assert_allclose(grouped.effects, model.effects, atol=0.02)
    assert grouped.recipe.n_rows == ts.log_likelihood(grouped, mixed, groups=groups).n_rows == 2997
    assert model.prob_one(rows[:3]).isnan().any(1).tolist() == [True, False, False]
    plain = ts.fit(ts.Independent, rows)
    ranking = ts.compare({"none": plain, "one": model}, rows, rng=0)
    assert (ranking.best, ranking.significant, ranking.n_rows) == ("one", True, 2999)


@pytest.mark.parametrize("loss", ["pseudolikelihood", "likelihood"])
def test_a_comparison_gives_each_model_its_own_covariates(loss):
    z = people(1500)
    rows = ts.sample(ts.Conditional(ising(), ageing), covariates=z, rng=0)
    models = {"none": ts.fit(ts.Ising, rows), "age": ts.fit(ts.Ising, rows, covariates=z["age"])}
    ranking = ts.compare(models | {"both": ts.Ising}, rows, covariates=z, loss=loss, rng=0)
    assert list(ranking.table.index) == ["both", "age", "none"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda z: None, "depends on.*age.*needs covariates="),
        (lambda z: z[["age"]], "no column.*town"),
        (lambda z: z[:-1], "one row for each of the 50 rows"),
        (lambda z: z.assign(town="d"), "'town' has the label 'd'"),
        (lambda z: z.assign(age="old"), "'age' must be a number, not 'old'"),
        (lambda z: z.assign(age=z["age"].mask(z.index == 7)), "'age' is missing.* row 7"),
        (lambda z: z.assign(town=z["town"].mask(z.index == 7)), "'town' is missing.* row 7"),
    ],
)
def test_wrong_covariates_get_an_error_that_names_them(change, message):
    z, rows = people(50), noise(50, 3) > 0
    model = ts.fit(ts.Ising, rows, covariates=z)
    for call in (ts.gof_test, ts.log_likelihood, lambda m, x, **z: ts.sample(m, len(x), **z)):
        with pytest.raises(ValueError, match=message):
            call(model, rows, covariates=change(z))


def test_a_drive_of_the_wrong_shape_is_refused_and_a_drive_of_code_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match=r"log odds of shape \(2, 4\), not \(2, 1\)"):
        ts.sample(ts.Conditional(ising(), lambda z: z), covariates=[1.0, 2.0])
    with pytest.raises(ValueError, match="defined by code"):
        ts.save(driven(ising())[0], tmp_path / "model")


def test_a_subclass_may_add_to_the_model_but_not_override_its_law():
    class Named(ts.Conditional):
        title = "by age"

    class Halved(ts.Conditional):
        def logits(self, codes, sites):
            return super().logits(codes, sites) / 2

    parts, z = (ts.Independent([0.0, 0.0]), lambda z: z.expand(-1, 2)), torch.ones(4000, 1)
    rows = ts.sample(Named(*parts), covariates=z, rng=0)
    assert (rows == 1).float().mean() == pytest.approx(0.731, abs=0.02)
    with pytest.raises(ValueError, match="change its base or its drive"):
        ts.sample(Halved(*parts), covariates=z, rng=0)
