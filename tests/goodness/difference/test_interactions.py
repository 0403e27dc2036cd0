"""``difference_test`` with a family: equal interactions, whatever the fields."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level

COUPLINGS = ts.Ising.lattice((2, 3), coupling=0.25, periodic=False).couplings.detach()


def draw(model, n_rows, rng):
    chances = ts.exact.probabilities(model).double().numpy()
    return ts.exact.states(model).numpy()[
        rng.choice(len(chances), n_rows, p=chances / chances.sum())
    ]


def ising(field, couplings=COUPLINGS):
    return ts.Ising(couplings, torch.full((len(couplings),), field))


def with_parity(n_rows, rng):
    """Rows that no Ising model fits: the last site mostly follows the parity of the first two."""
    rows = draw(ising(0.3), n_rows, rng)
    rows[:, 5] = rows[:, 0] ^ rows[:, 1] ^ (rng.random(n_rows) < 0.15)
    return rows


def test_neither_unequal_fields_nor_a_shared_misfit_is_a_difference():
    rng, pvalues = np.random.default_rng(0), []
    for trial in range(50):
        if trial % 2:
            samples = [with_parity(100, rng), with_parity(300, rng)]
        else:
            samples = [draw(ising(-0.5), 300, rng), draw(ising(0.2), 120, rng)]
        pvalues.append(
            ts.difference_test(samples, family="ising", n_resamples=99, rng=trial).pvalue
        )
    assert_level(pvalues, slack=1.4)


@pytest.mark.parametrize("options", [{}, {"paired": True}, {"groups": np.arange(600) // 6}])
def test_the_changed_edge_and_its_sample_are_named(options):
    rng, changed = np.random.default_rng(1), COUPLINGS.clone()
    changed[0, 5] = changed[5, 0] = 0.4
    models = {"a": ising(-0.3), "b": ising(0.1, changed), "c": ising(0.2)}
    samples = {name: draw(model, 600, rng) for name, model in models.items()}
    result = ts.difference_test(samples, family=ts.Ising, rng=0, **options)
    first = result.findings[0]
    assert (result.question, result.route) == ("interactions", "jackknife")
    assert (first.sites, first.sample, first.direction) == ((0, 5), "b", 1)
    assert first.observed == pytest.approx(
        np.cov(samples["b"][:, [0, 5]].T, ddof=0)[0, 1], abs=1e-5
    )
    assert first.expected < first.observed
    assert not result.site_scores.any()


def test_stronger_couplings_everywhere_are_named_as_one_finding():
    rng = np.random.default_rng(2)
    samples = [draw(ising(0.0, scale * COUPLINGS), 1000, rng) for scale in (1.5, 1.0)]
    first = ts.difference_test(samples, family=ts.Ising, rng=0).findings[0]
    assert (first.sites, first.direction) == ((), 1)


def test_ordered_items_with_gaps():
    rng, plain = np.random.default_rng(3), 0.1 * (1 - torch.eye(4))
    changed = plain.clone()
    changed[1, 2] = changed[2, 1] = -0.35
    models = ts.Ordinal(plain, torch.full((4, 2), -0.5)), ts.Ordinal(changed, torch.zeros(4, 2))
    samples = [draw(model, 700, rng).astype(float) for model in models]
    samples[0][rng.random((700, 4)) < 0.05] = np.nan
    result = ts.difference_test(samples, family=ts.Ordinal, rng=0)
    assert (result.findings[0].sites, result.findings[0].direction) == ((1, 2), 1)
    assert result.pair_scores[1, 2] == result.pair_scores.max()


def test_a_model_lends_its_graph():
    rng = np.random.default_rng(4)
    samples = [draw(ising(field), 200, rng) for field in (-0.2, 0.2)]
    family = ts.fit(ts.Ising, samples[0], graph=COUPLINGS != 0)
    scores = ts.difference_test(samples, family=family, rng=0).pair_scores
    assert np.array_equal(scores != 0, COUPLINGS != 0)


def test_what_cannot_be_compared():
    rows = draw(ising(0.0), 200, np.random.default_rng(5))
    with pytest.raises(ValueError, match="no interactions"):
        ts.difference_test([rows, rows], family=ts.Independent)
    assert "8 rows" in ts.difference_test([rows[:5], rows], family=ts.Ising).obstacle
    assert "parameters" in ts.difference_test([rows[:8], rows[8:16]], family=ts.Potts).obstacle


def test_the_adhd_groups_differ_in_their_symptoms_but_not_clearly_in_their_networks(shared):
    adhd = pd.read_csv(shared / "data" / "adhd" / "adhd.csv")
    assert ts.difference_test(adhd, by="group", rng=0).pvalue == 0.001
    assert ts.difference_test(adhd, by="group", family=ts.Ising, rng=0).pvalue > 0.01
