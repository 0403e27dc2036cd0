import math

import pytest
import torch

import torchstein as ts
from torchstein._support.randomness import make_generator
from torchstein.discrepancy import hamming
from torchstein.discrepancy.glauber import block_discrepancy, residuals


def small_model(q, device="cpu", d=3):
    generator = make_generator(q, "model")
    edges = torch.triu_indices(d, d, 1).T
    shape = () if q == 2 else (q, q)
    weights = torch.randn((len(edges), *shape), generator=generator, dtype=torch.float64) / 2
    fields = torch.randn((d, *shape[:1]), generator=generator, dtype=torch.float64) / 2
    return (ts.Ising if q == 2 else ts.Potts)(weights, fields, edges=edges).to(device)


def random_codes(model, m):
    return model.initial_codes(m, make_generator(0, "rows", model.device))


def summands(model, codes, bandwidth):
    """The (m, m) terms of D, straight from the definition."""
    r = torch.nn.functional.one_hot(codes, model.n_states) - model(model.decode(codes))
    differ = (codes[:, None] != codes).double()
    kernel = (-bandwidth / model.n_sites * (differ.sum(2, keepdim=True) - differ)).exp()
    return (kernel * (r[:, None] * r).sum(3)).mean(2)


@pytest.mark.parametrize("q", [2, 3, 10])
@pytest.mark.parametrize("bandwidth", [1.0, 12.0, 500.0])
def test_value_and_gradient_match_the_definition(q, bandwidth, device, monkeypatch):
    monkeypatch.setattr(hamming, "_LARGEST_TILE", 7)
    model = small_model(q, device)
    codes = random_codes(model, 20)
    expected = summands(model, codes, bandwidth).triu(1).sum() / math.comb(20, 2)
    found = ts.GlauberSteinDiscrepancy(model, bandwidth)(model.decode(codes))
    torch.testing.assert_close(found, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(d, parameters) for d in (found, expected)))


def test_weights_count_for_both_rows_of_a_pair(device):
    model = small_model(3, device)
    codes, weights = random_codes(model, 9), torch.arange(9.0, device=device).double()
    both = weights.outer(weights).triu(1)
    expected = (both * summands(model, codes, 1.0)).sum() / both.sum()
    data = model.encode(codes).annotate(weights=weights)
    torch.testing.assert_close(ts.GlauberSteinDiscrepancy(model)(data), expected)


@pytest.mark.parametrize("q", [2, 3])
def test_its_mean_under_the_model_is_zero(q):
    model = small_model(q)
    codes, law = ts.exact.states(model), ts.exact.probabilities(model)
    r = residuals(model, codes).view(*codes.shape, -1)
    assert (hamming.stein_gram(codes, r, codes, r, q, 1.0) @ law).abs().max() < 1e-12


@pytest.mark.parametrize("q", [2, 3, 10])
def test_blocks_average_their_own_pairs(q, device):
    model = small_model(q, device)
    codes = random_codes(model, 150)
    block = torch.arange(150, device=device) // 64
    expected = summands(model, codes, 2.0)[(block[:, None] == block).triu(1)].mean()
    torch.testing.assert_close(block_discrepancy(codes, residuals(model, codes), q, 2.0), expected)
    assert block_discrepancy(codes[:1], residuals(model, codes[:1]), q) == 0


def test_the_backward_pass_keeps_nothing_that_grows_with_pairs():
    model, sizes = small_model(2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        ts.GlauberSteinDiscrepancy(model).from_codes(random_codes(model, 2000))
    assert sum(sizes) < 20 * 2000 * model.n_sites


def test_minimising_it_recovers_the_couplings():
    truth = small_model(2)
    rows = ts.exact.sample(truth, 1000, rng=0)
    model = ts.Ising(torch.zeros(3, 3))
    loss = ts.GlauberSteinDiscrepancy(model)
    optimiser = torch.optim.LBFGS(loss.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        value = 100 * loss(rows)
        value.backward()
        return value

    optimiser.step(closure)
    assert (model.weights - truth.weights).abs().max() < 0.2 < truth.weights.abs().max()


def test_bad_input_is_refused():
    model = small_model(2)
    with pytest.raises(ValueError, match="bandwidth must be a positive"):
        ts.GlauberSteinDiscrepancy(model, bandwidth=0)
    with pytest.raises(ValueError, match="at least two"):
        ts.GlauberSteinDiscrepancy(model)([[1, 1, -1]])
    with pytest.raises(ValueError, match="row 1 has a missing value"):
        ts.GlauberSteinDiscrepancy(model)([[1, 1, -1], [1, math.nan, 1]])
