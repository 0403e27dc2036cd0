"""Noticing serial dependence, and not mistaking sorted rows for it."""

import numpy as np
import pytest
import torch

from torchstein.data import dependence
from torchstein.data.dependence import serial_dependence


def coins(n_rows, n_sites, seed=0, chance=0.5):
    return (np.random.default_rng(seed).random((n_rows, n_sites)) < chance).astype(np.int8)


def chain(n_rows, n_sites, tau, seed=0):
    runs = (np.random.default_rng(seed + 1).random(n_rows) < 2 / (tau + 1)).cumsum()
    return coins(n_rows + 1, n_sites, seed)[runs]


def found(rows):
    return serial_dependence(torch.from_numpy(np.ascontiguousarray(rows)))


@pytest.mark.parametrize(
    ("n_rows", "n_sites", "chance"),
    [(8, 5, 0.5), (25, 40, 0.025), (60, 3, 0.3), (300, 40, 0.025), (1000, 20, 0.5)],
)
def test_independent_rows_seldom_raise_an_alarm(n_rows, n_sites, chance):
    assert sum(found(coins(n_rows, n_sites, s, chance)) is not None for s in range(400)) <= 4


@pytest.mark.parametrize("tau", [2, 10, 50])
def test_the_autocorrelation_time_is_estimated(tau):
    estimates = [found(chain(200 * tau, 20, tau, seed)).tau for seed in range(10)]
    assert np.median(estimates) == pytest.approx(tau, rel=0.15)


@pytest.mark.parametrize(
    ("n_rows", "n_sites", "tau"), [(100, 20, 2), (300, 5, 2), (40, 50, 8), (200, 100, 50)]
)
def test_short_chains_are_noticed(n_rows, n_sites, tau):
    assert sum(found(chain(n_rows, n_sites, tau, seed)) is not None for seed in range(30)) >= 27


def test_dependence_shows_through_flips_of_the_whole_row():
    assert found(chain(2000, 20, 10) ^ coins(2000, 1, seed=5)).tau > 6


def test_interleaved_chains_are_noticed():
    rows = np.stack([chain(500, 20, 10, seed) for seed in range(0, 20, 2)], 1).reshape(-1, 20)
    assert found(rows).memory > 50


def test_a_weak_drift_has_a_memory_far_beyond_its_tau():
    rows = np.where(
        coins(20_000, 20, seed=3, chance=0.1), chain(20_000, 20, 100), coins(20_000, 20, seed=4)
    )
    drift = found(rows)
    assert drift.tau < 3
    assert drift.memory > 30


def test_missing_values_neither_hide_dependence_nor_make_it():
    holes = np.repeat(coins(100, 20, seed=7, chance=0.3), 20, 0).astype(bool)
    assert found(np.where(holes, np.int8(-1), coins(2000, 20))) is None
    assert found(np.where(holes, np.int8(-1), chain(2000, 20, 5))).tau > 3


def test_a_long_table_is_read_at_every_scale(monkeypatch):
    monkeypatch.setattr(dependence, "MOST_CELLS", 2**15)
    assert found(coins(50_000, 10)) is None
    assert found(chain(50_000, 10, 3)).tau == pytest.approx(3, rel=0.3)
    assert found(chain(50_000, 10, 400)).memory == pytest.approx(400, rel=0.5)


@pytest.mark.parametrize(
    ("n_sites", "chance"), [(2, 0.5), (5, 0.7), (12, 0.3), (60, 0.5), (40, 0.025)]
)
def test_sorted_and_tabulated_rows_are_independent(n_sites, chance):
    rows = coins(1000, n_sites, chance=chance)
    ascending = rows[np.lexsort(rows.T[::-1])]
    patterns, counts = np.unique(rows, axis=0, return_counts=True)
    by_frequency = np.repeat(patterns[np.argsort(-counts, kind="stable")], np.sort(counts)[::-1], 0)
    shuffled_keys = ascending[:, np.random.default_rng(0).permutation(n_sites)]
    by_total, by_column = (rows[np.argsort(k, kind="stable")] for k in (rows.sum(1), rows[:, 1]))
    for ordered in (ascending, ascending[::-1], shuffled_keys, by_frequency, by_total, by_column):
        assert found(ordered) is None


def test_a_chain_beside_a_sorted_column_is_still_dependent():
    rows = chain(2000, 10, 5)
    rows[:, 0] = np.arange(2000) >= 900
    assert found(rows) is not None
