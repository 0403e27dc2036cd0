import pytest
import torch

import torchstein as ts

MODEL = ts.Ising.lattice((2, 3), coupling=0.3, periodic=False)
ROWS = ts.sample(MODEL, 240, rng=0)
FITTED = ts.fit(ts.Ising, ROWS, rng=0)
HOLES = ROWS.masked_fill(torch.arange(ROWS.numel()).view(ROWS.shape) % 11 == 0, torch.nan)
ROUTES = {
    "plain": (ROWS, {}),
    "serial": (ROWS.repeat_interleave(4, 0), {}),
    "groups": (ROWS, {"groups": torch.arange(240) // 4}),
    "weights": (ROWS, {"weights": 1.0 + torch.arange(240) % 5}),
    "missing": (HOLES, {}),
    "kdsd": (ROWS, {"statistic": "kdsd"}),
    "stream": (ROWS.split(100), {}),
}


@pytest.fixture
def _doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_doubles")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("refit", [False, True])
def test_float64_may_be_the_default_type(route, refit):
    rows, options = ROUTES[route]
    for model in (MODEL, ts.Ising.lattice((2, 3), coupling=0.3, periodic=False)):
        result = ts.gof_test(model, rows, refit=refit, n_resamples=9, rng=0, **options)
        assert result.decided
        assert 0 < result.pvalue <= 1


def test_autocast_changes_no_answer():
    def answers():
        return (
            ts.fit(ts.Ising, ROWS, rng=0).couplings.tolist(),
            ts.gof_test(FITTED, ROWS, n_resamples=9, rng=0).statistic,
            ts.compare({"fit": FITTED, "truth": MODEL}, ROWS, rng=0).pvalue,
            ts.GlauberSteinDiscrepancy(MODEL)(ROWS).item(),
            ts.sample(ts.RBM(torch.ones(3, 2), -torch.ones(3), -torch.ones(2)), 9, rng=0).tolist(),
        )

    with torch.autocast("cpu"):
        mixed = answers()
    assert mixed == answers()


def test_a_wholly_frozen_fit_keeps_its_family():
    frozen = ts.fit(ts.Ising, ROWS, rng=0).requires_grad_(False)
    for rows in (ROWS, ROWS[:230]):
        ours, theirs = (ts.gof_test(fit, rows, n_resamples=9, rng=0) for fit in (frozen, FITTED))
        assert (ours.question, ours.statistic) == ("family", theirs.statistic)
    assert ts.compare({"a": frozen, "b": MODEL}, ROWS, rng=0).table["scored"]["a"] != "as given"
    assert torch.allclose(ts.fit(frozen, ROWS, rng=0).fields, FITTED.fields, atol=1e-2)
    assert not any(value.requires_grad for value in frozen.parameters())
