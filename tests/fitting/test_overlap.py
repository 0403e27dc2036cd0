import pytest
import torch

import torchstein as ts
from tests.fitting.cases import random_ising
from torchstein._support.randomness import make_generator
from torchstein.fitting.overlap import overlaps_training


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
        model = ts.fit(ts.Ising, table[:300])
        alarms += overlaps_training(model, model.encode(table[300:]), generator)
    # At one false alarm in 1,000, two in 40 trials have a chance of 0.0008.
    assert alarms <= 1


def test_a_model_without_a_recipe_has_no_training_rows():
    model = random_ising(3)
    assert not overlaps_training(model, model.encode(torch.ones(50, 3)), make_generator(0, "test"))
