import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import torchstein as ts
from tests.models.contract import ModelContract

SLOPES = [1.6, -0.7, 2.1]
INTERCEPTS = [[1.5, 0.2, -1.4], [0.3, math.nan, math.nan], [0.9, -0.8, math.nan]]


def given_trait(slopes, intercepts, row, trait):
    chance = 1.0
    for slope, cuts, state in zip(slopes, intercepts, row, strict=True):
        if state is not None:
            at_least = [1, *(special.expit(slope * trait + d) for d in cuts if d == d), 0]
            chance *= at_least[state] - at_least[state + 1]
    return chance


def integral(slopes, intercepts, row, power=0):
    def integrand(trait):
        weight = trait**power * math.exp(-(trait**2) / 2) / math.sqrt(2 * math.pi)
        return weight * given_trait(slopes, intercepts, row, trait)

    return integrate.quad(integrand, -9, 9, epsabs=0, epsrel=1e-7)[0]


class TestGraded(ModelContract):
    def build(self):
        return ts.LatentTrait(np.array(SLOPES), INTERCEPTS)

    def log_weight(self, row):
        return math.log(integral(SLOPES, INTERCEPTS, row))


class TestRasch(ModelContract):
    difficulties = (-1.0, 0.2, 0.5, 1.1)

    def build(self):
        return ts.LatentTrait(1.5, difficulties=self.difficulties, states=["no", "yes"])

    def log_weight(self, row):
        return math.log(integral([1.5] * 4, [[-1.5 * b] for b in self.difficulties], row))


def test_scores_and_likelihood_sum_out_missing_values():
    model, row = ts.LatentTrait(np.array(SLOPES), INTERCEPTS), [2, None, 0]
    total, first, second = (integral(SLOPES, INTERCEPTS, row, power) for power in range(3))
    density = model.log_density(model.encode([row]).codes) - model.log_z()
    assert density.item() == pytest.approx(math.log(total), abs=1e-6)
    estimate, error = model.scores([row, [None] * 3])
    assert estimate.tolist() == pytest.approx([first / total, 0], abs=1e-6)
    assert error.tolist() == pytest.approx([(second / total - (first / total) ** 2) ** 0.5, 1])


def test_the_grid_is_fine_enough_for_a_long_test():
    slopes, difficulties = np.full(400, 2.0), np.linspace(-1, 1, 400)
    model = ts.LatentTrait(slopes, difficulties=difficulties)
    fine = ts.LatentTrait(slopes, difficulties=difficulties, n_nodes=2001)
    codes = fine.encode(ts.sample(fine, 20, rng=0)).codes
    torch.testing.assert_close(model.log_density(codes), fine.log_density(codes), atol=1e-5, rtol=0)


def test_conditionals_hold_for_rows_that_steep_items_all_but_rule_out():
    model = ts.LatentTrait([30.0] * 4, difficulties=[-2.0, -1.0, 1.0, 2.0])
    codes = torch.tensor([[0, 0, 1, 1], [1, 1, 0, 0]])
    flipped = codes[:, None] ^ torch.eye(4, dtype=torch.long)
    gain = model.log_density(flipped.flatten(0, 1)).view(2, 4) - model.log_density(codes)[:, None]
    for found in (model.log_odds(codes), model.all_logits(codes).diff()[..., 0]):
        torch.testing.assert_close(found, gain * (1 - 2 * codes), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("equal_slopes", "value"), [(False, -2466.653), (True, -2466.938)])
def test_lsat6_has_its_published_likelihood(shared, equal_slopes, value):
    data = ts.read(shared / "data/lsat6/lsat6.csv")
    model = ts.fit(ts.LatentTrait, data, equal_slopes=equal_slopes)
    assert model.recipe.report["log_likelihood"] == pytest.approx(value, abs=1e-3)
    assert model.log_density(data.codes).sum().item() == pytest.approx(value, abs=2e-3)


def test_a_fit_recovers_graded_and_reversed_items_through_gaps_that_depend_on_an_answer():
    truth = ts.LatentTrait(SLOPES * 2, INTERCEPTS * 2)
    rows = ts.sample(truth, 30_000, rng=0)
    rows[rows[:, 0] >= 2, 2:4] = torch.nan
    model = ts.fit(ts.LatentTrait, rows, states=truth.states)
    torch.testing.assert_close(model.slopes, truth.slopes, atol=0.2, rtol=0)
    for name in ("intercepts", "difficulties"):
        found, true = getattr(model, name), getattr(truth, name)
        torch.testing.assert_close(found, true, atol=0.15, rtol=0, equal_nan=True)


def test_frozen_slopes_stay_and_a_ridge_shrinks_free_ones():
    truth = ts.LatentTrait([-1.0, -2.0, -1.5, -1.0], [0.0, 1.0, -1.0, 0.5])
    rows = ts.sample(truth, 4000, rng=0)
    free, shrunk = (ts.fit(ts.LatentTrait, rows, l2=l2) for l2 in (None, 0.01))
    assert (free.slopes > 0).all()
    assert 0 < shrunk.slopes.norm() < 0.7 * free.slopes.norm()
    start = ts.LatentTrait(truth.slopes, torch.zeros(4))
    start.slopes.requires_grad_(False)
    anchored = ts.fit(start, rows)
    assert anchored.slopes.equal(truth.slopes)
    torch.testing.assert_close(anchored.intercepts, truth.intercepts, atol=0.15, rtol=0)


def test_slopes_can_be_kept_positive_by_a_parametrisation():
    rows = ts.sample(ts.LatentTrait([1.5, 1.5, 1.5, -1.0], torch.zeros(4)), 1000, rng=0)
    start = ts.LatentTrait(torch.ones(4), torch.zeros(4))
    torch.nn.utils.parametrize.register_parametrization(start, "slopes", torch.nn.Softplus())
    assert ts.fit(start, rows).slopes.tolist() == pytest.approx([1.5, 1.5, 1.5, 0], abs=0.5)


def test_the_family_test_names_a_dependent_pair():
    truth = ts.LatentTrait(torch.linspace(1, 2, 8), stats.norm.ppf(np.linspace(0.2, 0.8, 8)))
    rows = ts.sample(truth, 1000, rng=0)
    rows[::4, 5] = rows[::4, 2]
    result = ts.gof_test(ts.fit(ts.LatentTrait, rows), rows, n_resamples=39, rng=0)
    assert result.pvalue <= 0.05
    assert result.findings[0].sites == (2, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slopes": [1, 1]}, "either intercepts or difficulties"),
        ({"slopes": [1, 1], "intercepts": [0, 0, 0]}, "for 3 items"),
        ({"slopes": 1, "intercepts": [[1, 0], [0, 1]]}, "item '1' are out of order"),
        ({"slopes": 1, "intercepts": [[1, 0], [math.nan, 1]]}, "NaN only after"),
        ({"slopes": 1, "intercepts": [[1, 0], [1]]}, "padded with NaN"),
        ({"slopes": 1, "intercepts": [0, 0], "states": 3}, "one number for each state"),
    ],
)
def test_bad_parameters_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ts.LatentTrait(**arguments)


def test_labels_need_an_order():
    with pytest.raises(ValueError, match="or fit LatentClass"):
        ts.fit(ts.LatentTrait, [["red", "oak"], ["green", "ash"], ["blue", "elm"]])
