"""Residual probes against their definition, Σ_i (T − E[T | all sites but i])."""

import pytest
import torch

import torchstein as ts
from experiments.level import sources
from torchstein._compiled.residual_products import product_moments
from torchstein.model import Versions
from torchstein.probes.base import Batch
from torchstein.probes.portfolio import portfolio
from torchstein.probes.products import Products
from torchstein.probes.residuals import (
    FLOOR,
    general_moments,
    has_residual_form,
    residual_sums,
    unabsorbed,
)

MODELS = {
    "binary": sources.random_ising(5, 0.1, 0.4, 0.2, degree=3),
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
    probes = [p for p in portfolio(model, Versions(codes[None], {})) if has_residual_form(p)]
    assert {"scale", "site", "pair", "triple"} <= {family.name for family in probes}
    chances, (distinct, counts) = (
        model.all_logits(codes).softmax(2),
        codes.unique(dim=0, return_counts=True),
    )
    for family, (total, scale) in zip(
        probes, residual_sums(model, distinct, counts, probes), strict=True
    ):
        own = per_row(model, family, codes)
        phi = torch.zeros_like(own)
        for site, n_states in enumerate(model.cardinalities):
            for state in range(n_states):
                changed = codes.index_fill(1, torch.tensor(site), state)
                phi += chances[:, site, state] * (own - per_row(model, family, changed))
        floor = family.floor if isinstance(family, Products) else FLOOR
        torch.testing.assert_close(total, phi.sum(1).float(), atol=2e-3, rtol=1e-3)
        torch.testing.assert_close(
            scale, (phi.square().sum(1) + floor).sqrt().float(), atol=1e-3, rtol=1e-3
        )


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
    left = {family.name for family in unabsorbed(model, probes) if has_residual_form(family)}
    assert left == {"shape", "triple", "quadruple", "interaction"}
