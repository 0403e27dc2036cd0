import pytest
import torch

import torchstein as ts
from torchstein.fitting.losses import row_losses


def excess_loss(family, rows, n_rows, **options):
    """The held-out loss of a fit, as a share of that of independence."""
    models = ts.fit(family, rows[:n_rows], rng=0, **options), ts.fit("independent", rows[:n_rows])
    own, plain = (row_losses(each, each.complete_codes(rows[n_rows:])).mean() for each in models)
    return (own / plain).item() - 1


@pytest.mark.parametrize(
    ("family", "n_states"),
    [("ising", 2), ("kpairwise", 2), ("rbm", 2), ("factorgraph", 2), ("potts", 3), ("ordinal", 3)],
)
def test_as_many_sites_as_rows_predict_no_worse_than_independence(family, n_states, device):
    rows = torch.randint(n_states, (600, 50), generator=torch.Generator().manual_seed(0))
    assert excess_loss(family, rows.to(device), 60) < 0.005


@pytest.mark.parametrize(("family", "n_states"), [("ising", 2), ("factorgraph", 2), ("potts", 3)])
def test_noise_is_not_learnt_from_many_rows_either(family, n_states):
    rows = torch.randint(n_states, (3000, 16), generator=torch.Generator().manual_seed(0))
    assert excess_loss(family, rows, 800) < 0.005 < excess_loss(family, rows, 800, l2=0.5 / 800)


def test_missing_values_count_against_the_rows():
    rows = ts.sample(ts.Ising.lattice((6, 6), 0.2), 2400, rng=0)
    gaps = torch.rand(400, 36, generator=torch.Generator().manual_seed(0)) < 0.3
    rows[:400][gaps] = torch.nan
    assert excess_loss("ising", rows, 400) < 0 < excess_loss("ising", rows, 400, l2=0.5 / 400)


def test_true_couplings_are_still_learnt_from_few_rows():
    rows = ts.sample(ts.Ising.lattice((10, 10), 0.3), 600, rng=0)
    assert excess_loss("ising", rows, 100) < -0.05
    assert excess_loss("ising", rows, 100, l2=0.5 / 100) > 1


def test_the_choice_survives_missing_values_and_ignores_the_order_of_rows():
    rows = ts.sample(ts.Ising.lattice((6, 6), 0.3), 60, rng=0)
    holed = rows.masked_fill(torch.eye(60, 36, dtype=torch.bool), torch.nan)
    plain, turned, filled = (
        ts.fit("ising", table, rng=0).recipe.report["l2"] for table in (rows, rows.flip(0), holed)
    )
    assert plain == turned > 10 * 0.5 / 60
    assert plain / 5 < filled < 5 * plain


def test_plentiful_rows_keep_the_weak_ridge():
    rows = ts.sample(ts.Ising.lattice((4, 4)), 200, rng=0)
    assert ts.fit("ising", rows).recipe.report["l2"] == 0.5 / 200
