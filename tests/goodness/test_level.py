"""Each route's level, from trials that are pooled over its settings so that a fault must show."""

import numpy as np
import pytest
import torch
from scipy.stats import binom

import torchstein as ts
from experiments.level import given_rows, sources
from tests.calibration import FALSE_ALARM, POOLED_TRIALS, assert_level
from torchstein.goodness.nulls import memory

ISING = sources.random_ising(6, 0.1, 0.3, 0.0, degree=3)
SPARSE = sources.random_ising(6, 0.1, 0.1, -1.3, degree=3)
POTTS = sources.random_potts(3, 3)
UNEVEN = (300 / torch.arange(1, 61)).ceil().long()
CHAIN = given_rows.sticky(1500, 6)

SETTINGS = {
    "exact": [
        (ISING, given_rows.missing(20, 0)),
        (SPARSE, given_rows.missing(200, 0)),
        (ISING, given_rows.missing(200, 0.3)),
        (POTTS, given_rows.counts(200)),
    ],
    "signs": [
        (ISING, CHAIN),
        (ISING, given_rows.groups([20] * 40, 0.5)),
        (ISING, given_rows.groups(UNEVEN, 0.5)),
        (SPARSE, given_rows.groups([10] * 60, 0.5)),
        (POTTS, given_rows.weights(600, 0.8)),
        (ISING, given_rows.importance(600, ts.Independent(torch.zeros(6)))),
    ],
    "jackknife": [
        (ISING, CHAIN),
        (ISING, given_rows.groups([20] * 40, 0.5)),
        (ISING, given_rows.groups(UNEVEN, 0.5)),
        (ISING, given_rows.missing(600, 0.1)),
        (ISING, given_rows.weights(1000, 0.8)),
    ],
    "simulation": [(ISING, given_rows.missing(140, 0)), (ISING, given_rows.counts(250))],
}


def pvalues(route, settings):
    refit, found = route in ("jackknife", "simulation"), []
    for seed in range(POOLED_TRIALS):
        model, source = settings[seed % len(settings)]
        n_resamples = 19 if route == "simulation" else 99
        result = ts.gof_test(
            model, **source(model, seed), refit=refit, n_resamples=n_resamples, rng=seed
        )
        found.append((result.pvalue, result.route == route))
    values, took_route = np.array(found).T
    assert took_route.mean() > 0.95
    return values


@pytest.mark.parametrize("route", SETTINGS)
def test_level(route):
    assert_level(pvalues(route, SETTINGS[route]), levels=(0.05,))


def test_so_many_trials_catch_a_level_of_a_tenth():
    assert binom.sf(binom.isf(FALSE_ALARM, POOLED_TRIALS, 0.05), POOLED_TRIALS, 0.1) > 0.9


def test_a_planted_fault_is_caught(monkeypatch):
    """Shares that are a twentieth too narrow about double the level."""
    monkeypatch.setattr(memory.Memory, "widened", lambda self, spread: 0.95 * self.merged(spread))
    found = pvalues("signs", SETTINGS["signs"])
    assert np.mean(found <= 0.05) < 0.15
    with pytest.raises(AssertionError, match="rejected at"):
        assert_level(found, levels=(0.05,))


@pytest.mark.parametrize("refit", [False, True])
def test_slow_signals_do_not_get_true_models_rejected(refit):
    drifts = [
        given_rows.drift(1500, 150),
        given_rows.drift(1500, 150, by_pairs=True),
        given_rows.waves(1500, 8),
    ]
    results = [
        ts.gof_test(ISING, **drifts[seed % 3](ISING, seed), refit=refit, n_resamples=99, rng=seed)
        for seed in range(120)
    ]
    assert_level([result.pvalue for result in results], levels=(0.05,), uniform=False)
    assert np.mean([result.decided for result in results]) > 0.95
