"""Residual probes against their definition, Σ_i (T − E[T | all sites but i])."""

import pytest
import torch

import torchstein as ts
from experiments.level import sources
from torchstein._compiled.residual_products import product_moments
from torchstein.model import Versions
from torchstein.probes.base import Batch
from torchstein.probes.portfolio import portfolio
from torchstein.probes.products import general_moments
from torchstein.probes.residuals import Sets, residual_sums

MODELS = {
    "binary": sources.random_ising(5, 0.1, 0.4, 0.2, degree=3),
    "ring": ts.Ising.lattice((8,), 0.3, field=0.2),
    "categorical": sources.random_potts(4, 3),
    "mixed": ts.FactorGraph([2, 4, 3], [((0, 1, 2), torch.arange(24.0).sin().view(2, 4, 3))]),
}


def per_row(model, probes, codes):
    batch = Batch(model, Versions(codes[None], {}), torch.arange(len(codes)), len(codes))
    return probes.measure(batch)[..., 0].double()


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_sums_and_squares_match_the_definition(name):
    model = MODELS[name]
    codes = model.encode(ts.exact.sample(model, 60, rng=0)).codes
    probes = [
        p
        for p in portfolio(model, Versions(codes[None], {}))
        if p.name not in ("row", "slope", "strength", "ranks") and not p.needs_copies
    ]
    assert {"scale", "site", "pair", "triple"} <= {family.name for family in probes}
    chances, (distinct, counts) = (
        model.all_logits(codes).softmax(2),
        codes.unique(dim=0, return_counts=True),
    )
    sums = residual_sums(Sets([model], distinct[None], counts[None].float()), probes, None)
    for family, ((total, squares),) in zip(probes, sums, strict=True):
        own = per_row(model, family, codes)
        phi = torch.zeros_like(own)
        for site, n_states in enumerate(model.cardinalities):
            for state in range(n_states):
                changed = codes.index_fill(1, torch.tensor(site), state)
                phi += chances[:, site, state] * (own - per_row(model, family, changed))
        torch.testing.assert_close(total, phi.sum(1).float(), atol=2e-3, rtol=1e-3)
        torch.testing.assert_close(squares, phi.square().sum(1).float(), atol=2e-3, rtol=1e-3)


def test_the_compiled_moments_match_the_general_ones():
    generator = torch.Generator().manual_seed(0)
    centred, residuals = torch.randn(2, 7, 1100, generator=generator)
    counts = torch.randint(5, (1100,), generator=generator).float()
    terms = torch.rand(200, 7, generator=generator).argsort(1)[:, :4].sort(1).values
    terms[::3, 3], terms[::6, 1:] = -1, -1
    arguments = (centred, residuals, counts, terms.unique(dim=0))
    torch.testing.assert_close(
        product_moments(*arguments), general_moments(*arguments), atol=0.05, rtol=1e-4
    )


def test_a_full_ising_fit_leaves_only_higher_orders():
    model = ts.Ising(0.1 * (1 - torch.eye(6)))
    probes = portfolio(model, Versions(ts.exact.states(model)[None], {}))
    left = {family.name for family in probes if family.left_by_fit(model)}
    assert left == {"shape", "triple", "quadruple", "interaction"}


@torch.no_grad()
def test_summaries_have_mean_zero_at_a_fit_that_did_not_draw_the_copies():
    class Counted(ts.Ising):
        def summaries(self, codes):
            return {"ones": codes.sum(1, keepdim=True).float()}

    first, second = (Counted.lattice((2, 2), 0.3, field=field) for field in (0.0, 0.3))
    codes = second.encode(ts.exact.sample(second, 20_000, rng=0)).codes
    ones = portfolio(first, first.versions(codes[:50], 1, sources.seeded(0)))[:1]
    sets = Sets([first, second], codes[None], torch.ones(2, len(codes)))
    totals, squares = residual_sums(sets, ones, sources.seeded(1))[0][..., 0].T
    wrong, right = totals / squares.sqrt()
    assert wrong > 20
    assert abs(right) < 3.5
