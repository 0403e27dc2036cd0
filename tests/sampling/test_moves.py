import pytest
import torch
from scipy.stats import chi2

import torchstein as ts
from torchstein._support.randomness import make_generator
from torchstein.exact.enumeration import strides
from torchstein.sampling.moves import Around, Exchange, Jump, Repeated, Short, TemperedTransition


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def couplings(d):
    upper = normal(d, d).triu(1)
    return upper + upper.T


def energy(x):
    return (x @ couplings(4).to(x) * x).sum(1) / 3 + x[:, 0] * x[:, 1] * x[:, 2]


MODELS = {
    "ising": lambda: ts.Ising(couplings(4) / 2, normal(4) / 2),
    "k-pairwise": lambda: ts.KPairwise(couplings(4) / 2, normal(4) / 2, [0, 1, -1, 0, 2]),
    "potts": lambda: ts.Potts(
        normal(2, 3, 3), normal(3, 3), edges=[(0, 1), (1, 2)], states=[range(3), range(2), range(3)]
    ),
    "rbm": lambda: ts.RBM(2 * normal(4, 2), normal(4), normal(2)),
    "gradients": lambda: ts.EnergyModel(
        energy, 4, states=[(0, 1, 2), (0, 1), (0, 1), (0, 1)], costly=True
    ),
    "hard zeros": lambda: ts.EnergyModel(
        lambda x: energy(x).masked_fill(x.sum(1) == 1, torch.inf), 4, states=(0, 1)
    ),
}
TEMPERED = TemperedTransition((0.0, 0.2, 0.6, 0.8, 1.0))
MOVES = {
    "exchange": Exchange(3),
    "tempered": TEMPERED,
    "nested": Repeated(Around(Exchange(1), Around(Jump(), Short(leaps=True))), 2),
}


def imbalance(model, move, masked=False):
    """The p-value of Bowker's test that flows between states are equal both ways."""
    generator = make_generator(0, "moves", model.device)
    before = model.complete_codes(ts.exact.sample(model, 12_000, rng=0))
    free = None
    if masked:
        free = torch.rand(before.shape, generator=generator, device=model.device) < 0.7
    with torch.no_grad():
        after = move(model, before, generator, free)
    assert after.dtype == before.dtype
    assert free is None or (after == before)[~free].all()
    n = len(ts.exact.states(model))
    start, end = ((codes * strides(model)).sum(1) for codes in (before, after))
    flows = (start * n + end).bincount(minlength=n * n).view(n, n).double()
    both = (flows + flows.T).triu(1)
    assert both.sum() > 100
    terms = ((flows - flows.T).square() / both)[both > 0]
    return chi2.sf(float(terms.sum()), len(terms))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("model", MODELS)
def test_moves_keep_detailed_balance(device, model, move, masked):
    assert imbalance(MODELS[model]().to(device), MOVES[move], masked) > 1e-4


def test_the_check_notices_a_move_that_is_only_stationary():
    def one_way(model, codes, generator, free):
        return model.resample(codes, model.colour_classes(), generator)

    assert imbalance(MODELS["ising"](), one_way) < 1e-6


def test_long_runs_of_a_k_pairwise_model_respect_its_potential():
    model = ts.KPairwise(0.8 * (1 - torch.eye(8)), potential=[30, 20, 10, 0, 0, 0, 0, 0, 0])
    low = torch.zeros(200, 8, dtype=torch.int8)
    assert model.advance(low, 64, make_generator(0, "moves")).float().mean() < 0.01


def test_sampling_crosses_a_conserved_sum():
    def ring(x):
        return (-0.5 * x * x.roll(1, 1)).sum(1).masked_fill(x.sum(1) != 0, torch.inf)

    model = ts.EnergyModel(ring, 8, states=(-1, 1))
    chances, energies = ts.exact.probabilities(model), ring(model.decode(ts.exact.states(model)))
    drawn = ring(ts.sample(model, 1000, rng=0))
    assert abs(drawn.mean() - chances @ energies.nan_to_num(posinf=0).double()) < drawn.std() / 8
