import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts

TRUTH = ts.Ising.lattice((2, 3), coupling=0.3, field=-0.2, names=list("abcdef"))


def table(n_rows, seed=0):
    return pd.DataFrame(ts.sample(TRUTH, n_rows, rng=seed).numpy(), columns=TRUTH.names)


@pytest.mark.parametrize("method", ["pseudolikelihood", "exact"])
def test_one_pair_has_the_error_of_a_log_odds_ratio(method):
    counts = np.array([400, 100, 150, 350])
    model = ts.fit(ts.Ising, [[0, 0], [0, 1], [1, 0], [1, 1]], counts=counts, method=method)
    row = model.summary().loc["coupling(0, 1)"]
    assert 4 * row.error == pytest.approx(np.sqrt((1 / counts).sum()), rel=0.01)
    assert row.high - row.estimate == pytest.approx(1.96 * row.error, rel=0.01)


@pytest.mark.parametrize("case", ["plain", "groups", "weights", "missing"])
def test_intervals_cover_the_truth(case):
    random, scores = np.random.default_rng(0), []
    truth = np.concatenate([TRUTH.couplings.detach()[tuple(np.triu_indices(6, 1))], [-0.2] * 6])
    for seed in range(12):
        rows, marks = table(800, seed), {"independent": True}
        if case == "groups":
            rows, marks = rows.loc[rows.index.repeat(4)], {"groups": np.arange(3200) // 4}
        if case == "weights":
            marks["weights"] = random.exponential(size=800) ** 1.5
        if case == "missing":
            rows = rows.mask(random.random(rows.shape) < 0.25)
        summary = ts.fit(ts.Ising, rows, rng=seed, **marks).summary()
        scores.append((summary.estimate - truth) / summary.error)
    assert 0.82 < np.sqrt(np.square(scores).mean()) < 1.18


def test_the_two_parameter_model_agrees_with_the_observed_information(shared):
    data = ts.read(shared / "data/lsat6/lsat6.csv")
    model = ts.fit(ts.LatentTrait, data, independent=True)
    codes, nodes = data.codes.double(), torch.linspace(-6, 6, 61).double()

    def loss(point):
        drives = nodes[:, None] * point[:5] + point[5:]
        each = codes @ drives.T - torch.nn.functional.softplus(drives).sum(1)
        return -(each + (-(nodes**2) / 2).log_softmax(0)).logsumexp(1).sum()

    summary = model.summary()
    information = torch.autograd.functional.hessian(loss, torch.tensor(summary.estimate.values))
    assert np.allclose(summary.error, information.inverse().diag().sqrt(), rtol=0.1)


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        (ts.Independent, {}, "field(b=2)"),
        (ts.Potts, {}, "coupling(a=1, b=2)"),
        (ts.Ordinal, {}, "threshold(b=2)"),
        (ts.FactorGraph, {}, "factor(a=1, b=2)"),
        (ts.LatentTrait, {}, "intercept(b≥2)"),
        (ts.LatentClass, {"n_classes": 2}, "probability(b=2 | class 1)"),
    ],
)
def test_rows_are_named_and_padding_is_left_out(family, options, name):
    rows = (table(600) > 0).astype(int)
    rows = rows.assign(b=rows.b + rows.f).drop(columns="f")
    summary = ts.fit(family, rows, rng=0, **options).summary()
    assert 0 < summary.loc[name, "error"] < 0.5
    assert summary.index.is_unique
    assert np.isfinite(summary.to_numpy()).all()
    assert not any("a=2" in label or "a≥2" in label for label in summary.index)


def test_an_edge_that_the_lasso_removed_has_no_error():
    summary = ts.fit(ts.Ising, table(2000), l1="ebic").summary()
    assert (summary.error.isna() == (summary.estimate == 0)).all()
    assert summary.error.isna().any()


def test_a_state_that_never_came_is_not_taken_as_certain():
    summary = ts.fit(ts.Ising, table(300).assign(a=-1.0), states=(-1, 1)).summary()
    assert summary.loc["field(a)", "error"] > 10 / 300**0.5


def test_errors_outlive_saving_but_rows_do_not(tmp_path):
    model = ts.fit(ts.Ising, table(5000))
    assert len(pickle.dumps(model)) < 5000 * 3
    ts.save(model, tmp_path / "model.safetensors")
    assert ts.load(tmp_path / "model.safetensors").summary().equals(copy.deepcopy(model).summary())


def test_only_an_unchanged_fit_has_a_summary():
    model = ts.fit(ts.Ising, table(100))
    model.fields.data += 1
    for other in (model, TRUTH):
        with pytest.raises(ValueError, match="a model that fit made"):
            other.summary()
