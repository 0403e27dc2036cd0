import math

import numpy as np
import pytest
import torch

import torchstein as ts
from tests.models.contract import ModelContract

SHARES = [0.5, 0.3, 0.2]
PROBABILITIES = [
    [[0.7, 0.2, 0.1], [0.9, 0.1, 0], [0.1, 0.1, 0.8]],
    [[0.1, 0.8, 0.1], [0.4, 0.6, 0], [0.6, 0.3, 0.1]],
    [[0.2, 0.1, 0.7], [0.2, 0.8, 0], [0.1, 0.7, 0.2]],
]


class TestClasses(ModelContract):
    def build(self):
        return ts.LatentClass(SHARES, np.array(PROBABILITIES))

    def log_weight(self, row):
        chances = np.array(PROBABILITIES)[:, range(3), row].prod(1)
        return math.log(chances @ SHARES)


def separated():
    chances = 0.1 + 0.8 * torch.eye(3).repeat_interleave(3, 1)
    return ts.LatentClass([0.6, 0.3, 0.1], chances)


def test_a_fit_finds_the_classes_in_order_of_size_despite_gaps():
    truth = separated()
    rows = ts.sample(truth, 5000, rng=0)
    rows[torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) < 0.3] = torch.nan
    model = ts.fit(ts.LatentClass, rows, n_classes=3, rng=0)
    torch.testing.assert_close(model.shares, truth.shares, atol=0.03, rtol=0)
    torch.testing.assert_close(model.probabilities, truth.probabilities, atol=0.06, rtol=0)
    assert (model.posterior(rows) - truth.posterior(rows)).abs().mean() < 0.01


def test_a_single_search_also_parts_the_classes():
    rows = ts.sample(ts.LatentClass([0.5, 0.5], [[0.2] * 5, [0.8] * 5]), 500, rng=0)
    fits = [ts.fit(ts.LatentClass, rows, method=how, rng=0) for how in (None, "pseudolikelihood")]
    assert fits[1].recipe.report["loss"] == pytest.approx(fits[0].recipe.report["loss"], abs=1e-4)


def test_one_class_is_the_independent_model():
    rows = [["a", "x"], ["a", "y"], ["b", "y"], ["c", "y"]]
    model = ts.fit(ts.LatentClass, rows, n_classes=1, l2=0)
    expected = torch.tensor([[[0.5, 0.25, 0.25], [0.25, 0.75, 0]]])
    torch.testing.assert_close(model.probabilities, expected, atol=1e-3, rtol=0)


def test_the_test_sees_wrong_sizes_of_classes_that_never_overlap():
    chances = torch.tensor([[0.02] * 20, [0.98] * 20])
    rows = ts.sample(ts.LatentClass([0.7, 0.3], chances), 400, rng=0)
    assert ts.gof_test(ts.LatentClass([0.5, 0.5], chances), rows, rng=0).pvalue < 0.01


def test_the_family_test_rejects_too_few_classes():
    rows = ts.sample(separated(), 500, rng=0)
    model = ts.fit(ts.LatentClass, rows, n_classes=2, rng=0)
    assert ts.gof_test(model, rows, n_resamples=39, rng=0).pvalue <= 0.05


def test_printed_zeros_and_rounding_are_accepted():
    model = ts.LatentClass([0.33, 0.33, 0.33], [[0.0, 1.0], [1.0, 0.5], [0.5, 0.0]])
    assert model.shares.tolist() == pytest.approx([1 / 3] * 3)
    assert model.posterior([[1, 1]])[0].tolist() == pytest.approx([0, 1, 0], abs=1e-9)


@pytest.mark.parametrize(
    ("shares", "probabilities", "message"),
    [
        ([1], [0.5, 0.5], "must have shape"),
        ([1], [[0.5], [0.5]], "for 2 classes"),
        ([0.5, 0.6], [[0.5], [0.5]], "shares must lie from 0 to 1"),
        ([0.5, 0.5], [[0.5], [1.5]], r"probabilities\[1, 0\]"),
    ],
)
def test_bad_parameters_are_named(shares, probabilities, message):
    with pytest.raises(ValueError, match=message):
        ts.LatentClass(shares, probabilities)
