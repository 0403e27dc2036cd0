import pytest
import torch
from scipy.stats import chisquare

import torchstein as ts
from torchstein.sampling.imputation import impute


def ladder():
    return ts.Ising.lattice((2, 3), coupling=0.5, periodic=False)


def triples():
    tables = torch.randn(3, 3, 3, 3, generator=torch.Generator().manual_seed(0)) / 2
    return ts.FactorGraph([3] * 6, zip([(0, 1, 2), (1, 3, 4), (2, 4, 5)], tables, strict=True))


@pytest.mark.parametrize("by_chains", [False, True])
@pytest.mark.parametrize("build", [ladder, triples])
def test_missing_values_follow_the_model_given_the_rest(device, build, by_chains):
    model = build().to(device)
    model.costly = by_chains
    codes = torch.tensor([1, -1, -1, 0, -1, 1], dtype=torch.int8, device=device).repeat(20_000, 1)
    filled = impute(model, codes, torch.Generator(device).manual_seed(0))
    assert (filled == codes)[codes >= 0].all()
    states, chances = ts.exact.states(model), ts.exact.probabilities(model)
    fits = ((states == codes[0]) | (codes[0] < 0)).all(1)
    counts = (filled[:, None] == states[fits]).all(2).sum(0)
    assert (
        chisquare(counts.cpu(), (20_000 * chances[fits] / chances[fits].sum()).cpu()).pvalue > 1e-3
    )


def test_a_completion_crosses_barriers_that_single_sites_cannot():
    equal = torch.eye(2).log()
    factors = [((0, 1), equal), ((1, 2), equal), ((0,), torch.tensor([0.0, 2.0]))]
    model = ts.FactorGraph([2, 2, 2], factors)
    codes = torch.tensor([[-1, -1, -1], [0, -1, -1], [0, -1, 1]]).repeat(2000, 1)
    drawn = impute(model, codes, torch.Generator().manual_seed(0))
    assert abs(drawn[::3].float().mean() - torch.tensor(2.0).sigmoid()) < 0.03
    assert not drawn[1::3].any()
    assert drawn.min() == 0


@pytest.mark.parametrize("coupling", [0.15, 0.5])
def test_rows_with_many_gaps_follow_the_model(coupling):
    # With one end seen, the mean spin k sites along a chain is tanh(J)^k.
    model, n_rows = ts.Ising.lattice((60,), coupling, periodic=False), 4000
    codes = torch.full((n_rows, 60), -1)
    codes[:, 0] = 1
    spins = 2.0 * impute(model, codes, torch.Generator().manual_seed(0)) - 1
    bond = torch.tensor(coupling).tanh()
    assert (spins.mean(0) - bond ** torch.arange(60)).abs().max() < 4.5 / n_rows**0.5
    assert abs((spins[:, 1:] * spins[:, :-1]).mean() - bond) < 4 / (59 * n_rows) ** 0.5
