import pytest
import torch

import torchstein as ts
from tests.fitting.cases import random_ising
from torchstein._support.randomness import make_generator
from torchstein.data.fingerprints import row_sketch
from torchstein.data.recipe import Recipe
from torchstein.fitting.overlap import _shares_sketch, overlaps_training


@pytest.mark.parametrize(
    "options", [{}, {"l1": 0.05}, {"l2": 0.2}, {"l1": "ebic"}, {"method": "exact"}]
)
def test_rows_that_are_mostly_the_training_rows_are_noticed(options, device):
    rows = ts.exact.sample(random_ising(9), 1000, rng=0).to(device)
    model, generator = ts.fit(ts.Ising, rows[:500], **options), make_generator(0, "test", device)
    found = [
        overlaps_training(model, model.encode(part), generator)
        for part in (rows[:500].flip(0), rows[:450], rows[:600], rows[500:])
    ]
    assert found == [True, True, True, False]


@pytest.mark.parametrize(
    ("n_sites", "field", "n_fresh"), [(3, 0.2, 300), (10, 0.2, 40), (10, -1.8, 300)]
)
def test_fresh_rows_raise_few_false_alarms(n_sites, field, n_fresh):
    rows = ts.exact.sample(random_ising(n_sites, field=field), 40 * (300 + n_fresh), rng=0)
    generator, alarms = make_generator(0, "test"), 0
    for table in rows.chunk(40):
        model = ts.fit(ts.Ising, table[:300], l2=0.002)
        alarms += overlaps_training(model, model.encode(table[300:]), generator)
    # At one false alarm in 1,000, two in 40 trials have a chance of 0.0008.
    assert alarms <= 1


def test_a_model_without_a_recipe_has_no_training_rows():
    model = random_ising(3)
    assert not overlaps_training(model, model.encode(torch.ones(50, 3)), make_generator(0, "test"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ising", {"epochs": 1}),
        ("ising", {"method": "likelihood", "steps": 5}),
        ("ising", {"method": "discrepancy", "epochs": 1}),
        ("rbm", {"method": "pcd", "steps": 5}),
    ],
)
def test_overlap_is_noticed_after_fits_that_reach_no_minimum(family, options, tmp_path):
    rows = ts.exact.sample(random_ising(9), 1000, rng=0)
    ts.save(ts.fit(family, rows[:500], rng=0, **options), tmp_path / "model")
    model, generator = ts.load(tmp_path / "model"), make_generator(0, "test")
    found = [
        overlaps_training(model, model.encode(part), generator)
        for part in (rows[1:500], rows[:400], rows[:650], rows[500:])
    ]
    assert found == [True, True, True, False]
    assert len(model.recipe.sketch) <= len(rows[:500].unique(dim=0)) / 2


@pytest.mark.parametrize(
    ("n_sites", "field", "n_rows"), [(3, 0.2, 100), (4, -2.0, 40), (10, 0.2, 12), (10, -1.8, 300)]
)
def test_the_sketch_raises_few_false_alarms(n_sites, field, n_rows):
    model, alarms = random_ising(n_sites, field=field), 0
    codes = model.complete_codes(ts.exact.sample(model, 500 * 2 * n_rows, rng=0))
    for training, fresh in codes.view(500, 2, n_rows, -1):
        alarms += _shares_sketch(Recipe("", n_rows=n_rows, sketch=row_sketch(training)), fresh)
    # At one false alarm in 1,000, five in 500 trials have a chance of 0.0002.
    assert alarms <= 4
