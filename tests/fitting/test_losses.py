import pytest
import torch

import torchstein as ts
from tests.fitting.cases import random_levels
from torchstein.fitting import field_losses
from torchstein.fitting.flat import flatten
from torchstein.fitting.losses import ExactLoss, Loss, Rows, merged_rows

FAMILIES = [
    (ts.Independent, [2] * 6),
    (ts.Independent, [2, 5, 3]),
    (ts.Ising, [2] * 6),
    (ts.KPairwise, [2] * 6),
    (ts.Ordinal, [2, 5, 3, 5]),
    (ts.Potts, [2, 5, 3, 5]),
    (ts.Potts, [9, 2, 12]),
]


def blank_and_rows(family, sizes, sparse, device):
    data = ts.as_data(random_levels(600, sizes), states=[range(q) for q in sizes]).to(device)
    edges = (
        torch.tensor([[0, 2], [1, 2]], device=device)
        if sparse and family is not ts.Independent
        else None
    )
    model = family.blank(data, edges).double()
    n_sets = 2 if model.fast_loss(merged_rows(data.codes[None])).batched else 1
    rows = merged_rows(data.codes.view(n_sets, -1, len(sizes)))
    noise = torch.randn(
        2, n_sets, flatten(model).shape[1], generator=torch.Generator().manual_seed(0)
    )
    return model, rows, 0.3 * noise.to(device, torch.float64)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("family", "sizes"), FAMILIES)
def test_hand_written_gradients_match_automatic_ones(family, sizes, sparse, device, monkeypatch):
    monkeypatch.setattr(field_losses, "rows_per_piece", lambda cells: 1)
    model, rows, (point, _) = blank_and_rows(family, sizes, sparse, device)
    rows = Rows(rows.codes.repeat(1, 5, 1), rows.shares.repeat(1, 5) / 5)
    torch.testing.assert_close(model.fast_loss(rows)(point), Loss(model, rows)(point))


@pytest.mark.parametrize(("family", "sizes"), FAMILIES)
def test_metrics_are_symmetric_and_positive(family, sizes, device):
    model, rows, (first, second) = blank_and_rows(family, sizes, False, device)
    metric = model.fast_loss(rows).metric(first, torch.full_like(first[0], 0.01))
    across = (first * metric.inverse(second)).sum(1)
    torch.testing.assert_close(across, (second * metric.inverse(first)).sum(1))
    assert ((second * metric.inverse(second)).sum(1) > 0).all()


def test_the_exact_loss_is_the_same_in_pieces(device):
    model, rows, (point, _) = blank_and_rows(ts.Ising, [2] * 6, False, device)
    loss = ExactLoss(model, rows)
    whole = loss(point)
    loss.pieces = loss.pieces[0].split(20)
    torch.testing.assert_close(loss(point), whole)
