"""The one answer to what is independent, and that everything gives the same one."""

import numpy as np
import pytest
import torch

import torchstein as ts
from experiments.level import sources
from torchstein.data.units import Units

MODEL = sources.random_ising(8, 0.1, 0.2, 0.0, degree=3)


def test_units_are_rows_or_blocks_or_groups():
    assert Units.of(ts.as_data(sources.independent(MODEL, 500, 0))) == Units("rows", 500)
    chain = ts.as_data(sources.sticky(MODEL, 3000, 5, 0))
    blocks = Units.of(chain)
    assert (blocks.kind, blocks.worth) == ("blocks", pytest.approx(600, rel=0.25))
    assert (blocks.labels(chain).diff() >= 0).all()
    grouped = chain.annotate(groups=np.arange(3000) // 100)
    assert Units.of(grouped).labels(grouped).max() == 29
    assert Units.of(chain.annotate(counts=np.ones(3000))).kind == "rows"


def test_a_drifting_mean_or_a_slow_column_costs_no_rows():
    drifting = sources.driven(MODEL, sources.drifting(3000, 300, 0), 0)
    slow = torch.cat(
        [sources.independent(MODEL, 3000, 0), sources.sticky(MODEL, 3000, 100, 1)[:, :1]], 1
    )
    for rows in (drifting, slow):
        units = Units.of(ts.as_data(rows))
        assert units.serial.tau > 5
        assert units.worth > 1500


def test_declared_independence_beats_groups_everywhere():
    marks = {"groups": np.arange(600) // 10}
    rows = sources.independent(MODEL, 60, 0).repeat_interleave(10, 0)
    for independent, n_units in [(None, 60), (True, 600)]:
        options = marks | {"independent": independent, "rng": 0}
        sizes = [
            ts.gof_test(MODEL, rows, n_resamples=19, **options).effective_rows,
            ts.fit(ts.Ising, rows, l1="ebic", **options).recipe.report["effective_rows"],
            ts.compare(["independent", "ising"], rows, **options).n_units,
        ]
        assert sizes == pytest.approx([n_units] * 3, rel=0.15)


def test_the_graph_of_ebic_does_not_depend_on_an_order_that_only_moves_the_means():
    rows = sources.independent(MODEL, 800, 0)
    orders = (rows, sources.sorted_by_absent(rows, 0))
    first, second = (ts.fit(ts.Ising, x, l1="ebic").weights != 0 for x in orders)
    assert torch.equal(first, second)


def test_ebic_says_when_it_counts_fewer_rows():
    with pytest.warns(RuntimeWarning, match="EBIC counts"):
        fitted = ts.fit(ts.Ising, sources.sticky(MODEL, 2000, 5, 0), l1="ebic")
    assert fitted.recipe.report["effective_rows"] == pytest.approx(400, rel=0.3)


def test_an_item_that_one_wave_did_not_ask_costs_the_rows_no_worth():
    rows = ts.exact.sample(ts.Ising(0.3 * (1 - torch.eye(6))), 6000, rng=0)
    rows[:4000, 0] = torch.nan
    assert Units.of(ts.as_data(rows)).worth > 4000
