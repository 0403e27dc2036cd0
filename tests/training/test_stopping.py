from dataclasses import replace

import pytest
import torch

import torchstein as ts
from experiments.training import stopping


def checked(model, rows, **options):
    monitor = ts.Monitor(model, rng=0, n_resamples=19)
    monitor.update(rows, **options)
    return monitor.compute()


def test_a_check_has_the_exact_likelihood_of_weighted_rows_with_gaps(device):
    model = ts.Ising.lattice((3, 3), 0.3, field=0.1).to(device)
    rows, weights = ts.sample(model, 200, rng=0), torch.linspace(1, 3, 200)
    rows[::3, 2] = torch.nan
    result = checked(model, rows, weights=weights)
    assert result.log_likelihood == pytest.approx(
        ts.log_likelihood(model, rows, weights=weights).value
    )
    assert result.likelihood_error == 0


def test_a_dear_sum_is_annealed_instead():
    weights = 0.3 * torch.randn(70, 18, generator=torch.Generator().manual_seed(0))
    model = ts.RBM(weights, -weights.sum(1) / 2, -weights.sum(0) / 2)
    rows = ts.sample(model, 100, sweeps=20, rng=0)
    result = checked(model, rows)
    assert 0 < result.likelihood_error < 0.1
    assert result.log_likelihood == pytest.approx(ts.log_likelihood(model, rows).value, abs=0.1)


def test_the_rule_keeps_to_its_first_signal_and_resumes():
    model = ts.Ising.lattice((3, 3), 0.3)
    result, rule = checked(model, ts.sample(model, 50, rng=0)), ts.StoppingRule(patience=3)
    # The effect size gets better all along, and the third gain is within its error.
    for k, (value, improved) in enumerate([(-9, True), (-8, True), (-7.9, False), (None, False)]):
        shown = replace(result, log_likelihood=value, likelihood_error=0.2, effect_size=-10.0 * k)
        assert (rule.should_stop(shown), rule.improved) == (False, improved)
    resumed = ts.StoppingRule(patience=3)
    resumed.load_state_dict(rule.state_dict())
    assert resumed.should_stop(replace(result, log_likelihood=-8.5))


def test_the_rule_keeps_the_best_checkpoint_on_bars_and_stripes():
    run = stopping.bars_and_stripes(torch.Generator().manual_seed(0))
    assert stopping.shortfalls(*run, seed=0)[0] < 0.3
