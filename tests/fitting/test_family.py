import pytest
import torch

import torchstein as ts
from tests.fitting.cases import Ring, distance, random_levels
from torchstein._support.randomness import make_generator
from torchstein.data.units import effective_size
from torchstein.fitting.family import family_fit, refit_many


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("ising", [2] * 12), ("kpairwise", [2] * 5), ("ordinal", [3, 4, 2]), ("potts", [3, 4, 2])],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_refits_have_the_weak_ridge_whatever_the_penalty_was(family, sizes, weighted, device):
    first, *others = sets = random_levels(4 * 300, sizes).view(4, 300, -1).to(device)
    weights = torch.linspace(1, 3, 300, dtype=torch.float64, device=device) if weighted else None
    start = ts.fit(family, first, l1=0.2)
    fits = refit_many(start, sets[1:], make_generator(0, "test", device), weights)
    for rows, fitted in zip(others, fits, strict=True):
        direct = ts.fit(family, rows, weights=weights, l2=0.5 / effective_size(300, weights))
        assert (fitted.conditionals(rows) - direct.conditionals(rows)).abs().max() < 0.005
        assert fitted.recipe is None
    assert start.recipe is not None


def test_the_family_fit_has_the_weak_ridge_and_keeps_the_graph(device):
    rows = random_levels(100, [2] * 4).to(device)
    start = ts.fit(ts.Ising, rows, graph=1 - torch.eye(4).flip(0), l2=10)
    model = family_fit(start, start.encode(rows), make_generator(0, "test", device))
    loss = -model.conditionals(rows).gather(2, rows[..., None]).log().sum()
    (loss + model.weights.square().sum() / 2).backward()
    assert torch.equal(model.edges, start.edges)
    assert model.weights.grad.abs().max() < 0.2


def test_any_family_is_refitted_through_missing_values(device):
    truth = ts.Ising.lattice((6,), 0.4).to(device)
    complete = truth.encode(ts.exact.sample(truth, 2000, rng=0)).codes.view(2, 1000, 6)
    holed, generator = complete.clone(), make_generator(0, "test", device)
    holed[:, ::3, 2] = -1
    fits = [refit_many(Ring(6).to(device), codes, generator) for codes in (complete, holed)]
    for whole, partial in zip(*fits, strict=True):
        assert whole.coupling.item() == pytest.approx(0.4, abs=0.05)
        assert 0 < distance(whole, partial) < 0.02
