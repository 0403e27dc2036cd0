import math

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.models.tilt.test_static import ising, noise, potts
from torchstein._support.randomness import make_generator
from torchstein.data.covariates import as_covariates
from torchstein.goodness import reading, stream
from torchstein.model import Versions
from torchstein.probes.base import Batch
from torchstein.probes.covariates import Crossed
from torchstein.probes.portfolio import portfolio
from torchstein.probes.residuals import Sets, residual_sums

D = 5
BASE, SLOPES = ising(D).float(), 0.5 * noise(2, D).float()


def table(n, seed):
    """Two skewed and correlated covariates."""
    first, second = noise(2, n, seed=seed).numpy()
    return pd.DataFrame({"dose": np.exp(0.6 * first), "ill": (first + second > 1).astype(float)})


def model(extra=lambda z: 0):
    return ts.Conditional(BASE, lambda z: z[:, :2] @ SLOPES + extra(z))


def at_site(site, values):
    return values[:, None] * torch.eye(D)[site]


def drawn(n, seed, truth=None):
    z = table(n, seed)
    return ts.sample(truth or model(), covariates=z, rng=seed), z


ROUTES = {
    "exact": (200, False, lambda n: {}),
    "signs": (600, False, lambda n: {"weights": 1 + np.arange(n) % 3}),
    "simulation": (200, True, lambda n: {"n_resamples": 19}),
    "jackknife": (600, True, lambda n: {"groups": np.arange(n) % 40}),
}


def result_of(route, seed, truth=None, scale=1, **options):
    n, family, marks = ROUTES[route]
    rows, z = drawn(n * scale, seed, truth)
    rows[noise(*rows.shape, seed=seed + 1) > (2 if seed % 4 == 0 else 9)] = math.nan
    tested = ts.fit(ts.Ising, rows, covariates=z, rng=seed) if family else model()
    result = ts.gof_test(tested, rows, covariates=z, rng=seed, **marks(n * scale) | options)
    assert result.route == route
    return result


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_holds_its_level(route):
    options = {} if route == "simulation" else {"n_resamples": 99}
    pvalues = [result_of(route, seed, **options).pvalue for seed in range(24)]
    assert_level(pvalues, slack=1 if route == "exact" else 1.5)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_names_a_curved_effect(route):
    truth = model(lambda z: at_site(2, 3 * (z[:, 0] - 1.3).abs().clamp(max=1.2) - 1.8))
    finding = result_of(route, 1, truth, 2, n_resamples=99).findings[0]
    assert (finding.kind, finding.covariates, finding.sites) == ("covariate", ("dose",), (2,))
    assert "curved" in finding.description


@pytest.mark.parametrize("refit", [False, True])
def test_a_model_without_covariates_is_tested_against_them_even_in_sorted_rows(refit):
    z = pd.DataFrame({"age": np.sort(noise(1500).numpy()), "shoe": noise(1500, seed=1)})
    rows = ts.sample(ts.Conditional(BASE, lambda z: at_site(3, 0.5 * z[:, 0])), covariates=z, rng=0)
    result = ts.gof_test(BASE, rows, covariates=z, refit=refit, rng=0)
    finding = result.findings[0]
    assert (finding.kind, finding.covariates, finding.sites) == ("covariate", ("age",), (3,))
    assert finding.observed > 0.05 > abs(finding.expected)
    assert result.effective_rows == 1500
    assert "covariate (age, acting on site 3)" in str(result)


@pytest.mark.parametrize("refit", [False, True])
def test_dependence_that_the_covariates_do_not_explain_is_still_found(refit):
    rows, z = drawn(400, 0)
    rows, z = rows.repeat_interleave(4, 0), z.iloc[np.arange(1600) // 4]
    tested = ts.fit(ts.Ising, rows, covariates=z) if refit else model()
    result = ts.gof_test(tested, rows, covariates=z, rng=0)
    assert result.decided
    assert result.pvalue > 0.01
    assert result.effective_rows < 800


def test_a_coupling_that_differs_by_label_is_named():
    other = ts.Tilted(BASE, [(1, 4)], [1.5])
    rows = torch.cat([ts.sample(BASE, 1500, rng=0), ts.sample(other, 500, rng=1)])
    z = {"sex": ["f"] * 1500 + ["m"] * 500}
    result = ts.gof_test(ts.fit(ts.Ising, rows, covariates=z), rows, covariates=z, rng=0)
    finding = result.findings[0]
    assert (finding.covariates, finding.sites, finding.direction) == (("sex",), (1, 4), 1)


def test_every_row_counts_with_lags_and_a_further_one_is_named():
    def drive(past):
        return 2 * past[:, :D] - 1 + at_site(0, past[:, D + 3])

    rows = ts.sample(ts.Conditional(ts.Independent([0.0] * D), drive, lags=2), 1500, rng=0)
    short = ts.gof_test(ts.fit(ts.Ising, rows, lags=1), rows, rng=0)
    assert (short.findings[0].covariates, short.findings[0].sites) == (("3 at lag 2",), (0,))
    assert short.rows_used == short.effective_rows == 1499
    model = ts.fit(ts.Ising, rows, lags=2)
    assert ts.gof_test(model, rows, rng=0).pvalue > 0.01
    monitor = ts.Monitor(model, rng=0)
    for batch in rows.split(7):
        monitor.update(batch)
    assert monitor.compute().statistic == ts.gof_test(model, rows, refit=False, rng=0).statistic


@pytest.mark.parametrize("anytime", [False, True])
def test_streams_keep_covariates_beside_their_rows(anytime, monkeypatch):
    monkeypatch.setattr(stream, "MOST_WAITING", 300)
    monkeypatch.setattr(reading, "HELD_CELLS", 100)
    for extra, wrong in ((lambda z: 0, False), (lambda z: at_site(1, 1.5 * z[:, 1]), True)):
        rows, z = drawn(1500, 0, model(extra))
        monitor = ts.Monitor(model(), anytime=anytime, rng=0)
        for first in range(0, 1500, 70):
            monitor.update(rows[first : first + 70], covariates=z[first : first + 70])
        for result in monitor.compute(), ts.gof_test(model(), rows.split(70), covariates=z, rng=0):
            assert (result.pvalue <= 0.01) == wrong
            assert not wrong or result.findings[0].covariates == ("ill",)


@pytest.mark.parametrize("base", [ising, potts])
def test_the_residual_form_of_each_probe_is_its_change_under_redraws(base):
    base, z = base().float(), as_covariates({"u": noise(6), "v": list("abcabc")})
    codes = base.initial_codes(6, generator := make_generator(0, "test"))
    probes = [p for p in portfolio(base, Versions(codes[None], {}), z) if isinstance(p, Crossed)]
    sets = Sets([base], codes[None], torch.ones(1, 6), covariates=z[None])
    chances = base.all_logits(codes).softmax(2).detach()
    for family, sums in zip(probes, residual_sums(sets, probes, generator), strict=True):
        expected = 0
        for site, size in enumerate(base.cardinalities):
            versions = torch.stack(
                [codes, *(codes.index_fill(1, torch.tensor(site), a) for a in range(size))]
            )
            values = family.measure(Batch(base, Versions(versions, {}), torch.arange(6), 6, z))
            expected += values[..., 0] - (values[..., 1:] * chances[:, site, :size]).sum(2)
        moments = torch.stack([expected.sum(1), expected.square().sum(1)])
        torch.testing.assert_close(sums[0].detach(), moments, atol=1e-4, rtol=1e-4)
