import json
import math

import numpy as np
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.discrepancy.test_glauber import random_codes, small_model
from torchstein._support.randomness import make_generator
from torchstein.discrepancy import hamming
from torchstein.discrepancy.kdsd import _scores, _tiles, kdsd_test


@torch.no_grad()
def kdsd_gram(model, codes, bandwidth=1.0):
    """The whole (m, m) Stein kernel matrix, as one tile."""
    return _tiles(model, codes, _scores(model, codes), bandwidth)(slice(None), slice(None))


def test_it_matches_the_authors_program(shared, device, monkeypatch):
    monkeypatch.setattr(hamming, "_LARGEST_TILE", 3)
    golden = json.loads((shared / "golden" / "kdsd.json").read_text())
    model = ts.Ising(np.array(golden["couplings"]), golden["fields"]).to(device)
    codes = model.complete_codes(golden["rows"])
    np.testing.assert_allclose(kdsd_gram(model, codes).cpu(), golden["gram"], rtol=1e-10)
    statistic, _ = kdsd_test(model, codes, 9, make_generator(0, "kdsd", device))
    assert float(statistic) == pytest.approx(golden["u_statistic"], rel=1e-10)


@pytest.mark.parametrize("q", [2, 3, 10])
def test_it_matches_the_difference_operators_of_the_paper(q):
    model = small_model(q)
    codes, steps = random_codes(model, 12), torch.eye(3, dtype=torch.long)

    def kernel(x, y):
        return (-4 * (x[:, None] != y).double().mean(2)).exp()

    expected = 0
    for step in steps:
        score = 1 - (model.log_density((codes + step) % q) - model.log_density(codes)).exp()
        back, k = (codes - step) % q, kernel(codes, codes)
        left, right = k - kernel(back, codes), k - kernel(codes, back)
        expected += score[:, None] * (k * score - right) - left * score
        expected += left + right - k + kernel(back, back)
    torch.testing.assert_close(kdsd_gram(model, codes, 4.0), expected)


def test_bandwidths_share_their_weights():
    model = small_model(2)
    codes = random_codes(model, 30)
    alone = kdsd_test(model, codes, 20, make_generator(0, "kdsd"), 4.0)
    together = kdsd_test(model, codes, 20, make_generator(0, "kdsd"), (1.0, 4.0))
    torch.testing.assert_close(alone, tuple(result[..., 1] for result in together))


@pytest.mark.parametrize("q", [2, 3])
def test_level_and_power(q):
    model, generator = small_model(q), make_generator(0, "kdsd")

    def pvalue(codes):
        statistic, draws = kdsd_test(model, codes, 99, generator)
        return (1 + int((draws >= statistic).sum())) / 100

    rows = model.complete_codes(ts.exact.sample(model, 200 * 200, rng=0))
    assert_level([pvalue(codes) for codes in rows.split(200)], slack=1.3)
    assert pvalue(random_codes(model, 1000)) == 0.01


def test_hard_zeros_are_refused():
    model = ts.FactorGraph([2, 2], [((0, 1), [[0, 0], [0, -math.inf]])])
    with pytest.raises(ValueError, match="row 1 meets a hard zero"):
        kdsd_gram(model, torch.tensor([[0, 0], [0, 1]]))
