"""The test that may be read at any time, and the assertion that is built on it."""

import itertools
import json
import math

import numpy as np
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.training.rows import exact_rows, lattice, recording, watched
from torchstein.data.succession import Succession
from torchstein.goodness.anytime.bets import Bets
from torchstein.probes.base import Weights
from torchstein.probes.whole_row import Scale


def anytime(batches, model=None, **options):
    return watched(model or lattice(), batches, anytime=True, **{"rng": 0} | options)


def sampler(coupling=0.3):
    seeds = itertools.count()
    return lambda n_rows: exact_rows(n_rows, next(seeds), coupling).numpy()


def test_the_winnings_have_mean_one_over_every_choice_of_the_data():
    """Whichever version of each bucket is the data, the bets may learn from the earlier ones."""
    sums = torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0)).exp()
    family, winnings = Scale(Weights(1, 1, 1)), []
    for picks in itertools.product(range(3), repeat=4):
        rolled = torch.stack([sums[:, k].roll(pick, 1) for k, pick in enumerate(picks)], 1)
        bets = Bets([family], sums.device)
        for part in rolled.split(2, 1):
            bets.place({family.name: part}, torch.full((2,), 50.0, dtype=torch.float64))
        winnings.append(math.exp(bets.evidence()))
    assert np.mean(winnings) == pytest.approx(1, abs=1e-5)
    assert max(winnings) > 2


def test_level_and_power():
    def pvalues(coupling, n_trials):
        tables = (exact_rows(200, seed, coupling) for seed in range(n_trials))
        return [anytime([x], rng=k, n_resamples=9).pvalue for k, x in enumerate(tables)]

    assert_level(pvalues(0.3, 80), uniform=False)
    assert np.mean(np.array(pvalues(0.45, 10)) <= 0.05) >= 0.8


def test_p_only_falls_and_the_findings_name_the_fault():
    monitor, pvalues = ts.Monitor(lattice(), anytime=True, rng=0), []
    for batch in exact_rows(600, 0, 0.45).split(40):
        monitor.update(batch)
        pvalues.append(monitor.compute().pvalue)
    result = monitor.compute()
    assert pvalues == sorted(pvalues, reverse=True)
    assert pvalues[0] > 0.05
    assert result.pvalue == pvalues[-1] < 1e-6
    assert (result.route, result.findings[0].kind) == ("anytime", "scale")
    assert monitor.n_rows == result.n_rows == 600 >= result.rows_used > 600 * 31 / 32
    assert json.loads(json.dumps(result.to_dict()))["null_distribution"] == []


def test_an_alarm_stays_when_right_rows_follow():
    wrong, right = exact_rows(100, 0, 0.7), exact_rows(2000, 1)
    assert anytime([wrong, right], independent=True).pvalue < 1e-3


def test_the_cuts_between_batches_do_not_matter():
    rows = exact_rows(300, 0, 0.4)
    assert anytime(rows.split(1)).pvalue == anytime([rows]).pvalue


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr("torchstein.goodness.anytime.ledger.MOST_WAITING", 256)
    monkeypatch.setattr("torchstein.data.succession.MOST_ROWS", 512)
    monitor = ts.Monitor(lattice(), anytime=True, rng=0)
    for batch in exact_rows(6000, 0).split(100):
        monitor.update(batch)
        assert sum(len(rows) for rows, _ in monitor._stream.waiting) < 256 + 16
    assert len(monitor._stream.succession.recent) == 512


def test_missing_values_and_empty_rows():
    rows = exact_rows(500, 0, 0.5)
    rows[::3, 1] = rows[:2] = torch.nan
    result = anytime([rows])
    assert result.pvalue < 1e-6
    assert result.n_rows == 500 > result.rows_used


def test_an_impossible_row_is_named():
    model = ts.EnergyModel(lambda x: torch.where(x.sum(1) == 4, torch.inf, 0.0), 4, states=(0, 1))
    rows = ts.sample(model, 100, rng=0)
    rows[37] = 1
    with pytest.raises(AssertionError, match=r"impossible \(row 37"):
        ts.assert_follows(model, rows, rng=0)


@pytest.mark.parametrize("seed", range(5))
def test_one_chain_gets_an_error_and_never_an_alarm(seed):
    monitor = ts.Monitor(lattice(), anytime=True, rng=0)

    def watch():
        for batch in recording(2000, seed, stay=0.9).split(10):
            monitor.update(batch)
            assert monitor.compute().pvalue > 0.05

    with pytest.raises(ValueError, match="one chain"):
        watch()


def test_chains_that_go_on_from_batch_to_batch_are_refused():
    steps = torch.stack([recording(40, seed) for seed in range(70)], 1)
    with pytest.raises(ValueError, match="one chain"):
        anytime(steps)


def test_rows_that_follow_a_slow_covariate_are_no_chain():
    model = ts.Conditional(lattice(), lambda z: z.expand(-1, 6))
    drive = torch.linspace(-2, 2, 400)[:, None]
    monitor = ts.Monitor(model, anytime=True, rng=0)
    monitor.update(ts.sample(model, covariates=drive, rng=0), covariates=drive)
    assert monitor.compute().pvalue > 0.05


def test_the_bound_on_dependence_holds_for_independent_rows():
    bounds = []
    for seed in range(100):
        succession = Succession()
        for batch in (exact_rows(150, seed, 0.6) > 0).to(torch.int8).split(50):
            succession.update(batch)
        bounds.append(succession.bound)
    assert_level(bounds, uniform=False)


def test_batches_that_are_sorted_need_to_be_declared():
    batches = [x[x[:, :3].sum(1).argsort()] for x in exact_rows(1500, 0).split(500)]
    with pytest.raises(ValueError, match="independent=True"):
        anytime(batches)
    assert anytime(batches, independent=True).pvalue > 0.05


@pytest.mark.parametrize("marks", [{"groups": [0, 0, 1]}, {"weights": [1, 2, 3]}])
def test_groups_and_weights_are_refused(marks):
    with pytest.raises(ValueError, match="no groups or weights"):
        ts.Monitor(lattice(), anytime=True).update(exact_rows(3, 0), **marks)


def test_a_right_sampler_spends_the_budget():
    result = ts.assert_follows(lattice(), sampler(), rng=0)
    assert result.rows_used == 20_000
    assert ts.assert_follows(lattice(), sampler(), max_rows=300, rng=0).rows_used == 300


def test_a_wrong_sampler_fails_early_with_its_findings():
    with pytest.raises(AssertionError, match=r"(?s)rate of 1e-06.*Data +(256|512) rows.*scale"):
        ts.assert_follows(lattice(), sampler(0.5), rng=0)


def test_a_sampler_that_misses_a_mode_fails():
    """Two cold blocks give four modes. Flipping the whole row joins only two at a time."""
    model = ts.Ising(torch.block_diag(*[0.8 * (1 - torch.eye(6))] * 2))
    rows = ts.sample(model, 400, rng=0)
    assert ts.assert_follows(model, rows, false_alarm=1e-3, rng=0).decided
    rows[:, 6:] *= (rows[:, :6].sum(1) * rows[:, 6:].sum(1) >= 0)[:, None] * 2 - 1
    with pytest.raises(AssertionError, match="mode: share"):
        ts.assert_follows(model, rows, rng=0)


def test_a_sampler_that_always_gives_one_row_fails():
    with pytest.raises(AssertionError):
        ts.assert_follows(lattice(), lambda n: np.ones((n, 6)), rng=0)


def test_tables_in_any_order_and_endless_batches_pass():
    rows = exact_rows(1000, 0).numpy()
    assert ts.assert_follows(lattice(), rows[np.lexsort(rows.T)], rng=0).rows_used == 1000
    endless = map(sampler(), itertools.repeat(700))
    assert ts.assert_follows(lattice(), endless, max_rows=1000, rng=0).rows_used == 1000


def test_a_pass_on_a_few_rows_says_how_little_it_shows():
    with pytest.warns(UserWarning, match="20 rows can show only a gross error"):
        ts.assert_follows(lattice(), exact_rows(20, 0), rng=0)


def test_a_sampler_may_use_gradients():
    def draw(n_rows):
        assert torch.is_grad_enabled()
        return exact_rows(n_rows, n_rows).requires_grad_()

    ts.assert_follows(lattice(), draw, max_rows=300, rng=0)


@pytest.mark.parametrize(
    "source", [recording(3000, 0), lambda n: recording(n, n), lambda n: exact_rows(n, 0)]
)
def test_a_chain_or_a_repeated_seed_is_refused(source):
    with pytest.raises(ValueError, match="one chain"):
        ts.assert_follows(lattice(), source, rng=0)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (sampler(), {"false_alarm": 0}, "false_alarm"),
        (sampler(), {"max_rows": 0}, "max_rows"),
        (sampler(), {"independent": False}, "needs independent rows"),
        (lambda n: None, {}, "returned none"),
        (lambda n: np.full((n, 6), 7), {}, "batch that starts at row 0"),
        (iter([]), {}, "no rows"),
        (np.full((5, 6), np.nan), {}, "every value in the data is missing"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises(ValueError, match=message):
        ts.assert_follows(lattice(), source, **options)
