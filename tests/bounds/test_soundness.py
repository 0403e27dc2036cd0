"""No certified bound is ever below the truth."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchstein as ts
from tests.bounds.pairs import KINDS, lipschitz_of, random_function, random_pair
from torchstein.bounds.distances import Pair, worst_distances
from torchstein.bounds.factors import Factors
from torchstein.bounds.influence import influence_by_enumeration, influence_of_factors

# The truth is itself a difference of two float64 sums.
NOISE = 1e-13


@pytest.mark.parametrize("kind", KINDS)
def test_no_bound_is_below_the_truth(kind, device):
    rng, ratios = np.random.default_rng(KINDS.index(kind)), []
    for _ in range(150):
        (reference, mu), (candidate, nu) = random_pair(kind, rng)
        f = random_function(mu.shape, rng)
        result = ts.bound(reference.to(device), candidate.to(device), lipschitz=lipschitz_of(f))
        truth = abs(((mu - nu) * f).sum())
        assert truth <= result.value + NOISE
        ratios.append(truth / (result.value + NOISE))
    # Infinite or slack bounds would pass too.
    assert np.mean(np.array(ratios) > 0) > 0.6
    assert max(ratios) > 0.25


@settings(max_examples=60)
@given(st.sampled_from(KINDS), st.integers(0, 2**32))
def test_no_bound_is_below_the_worst_lipschitz_function(kind, seed):
    rng = np.random.default_rng(seed)
    (reference, mu), (candidate, _) = random_pair(kind, rng)
    if mu.size <= 256:
        a = rng.random(mu.ndim) * (rng.random(mu.ndim) < 0.8)
        worst = ts.exact.worst_difference(reference, candidate, lipschitz=a)
        assert worst <= ts.bound(reference, candidate, lipschitz=a).value * (1 + 1e-6) + NOISE


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "black box"])
def test_what_the_tables_give_covers_every_row(kind, device):
    """Large models rest on these alone."""
    rng = np.random.default_rng(KINDS.index(kind))
    for _ in range(60):
        (reference, _), (candidate, nu) = random_pair(kind, rng)
        pair = Pair.of(reference.to(device), candidate.to(device))
        ours, theirs = Factors.of(reference), Factors.of(candidate, pair.matching)
        allowed = ts.exact.states(reference)[torch.from_numpy(nu.ravel() > 0)]
        seen = torch.cat(list(pair.distances(allowed))).amax(0)
        assert (seen <= worst_distances(ours, theirs) + NOISE).all()
        least = influence_by_enumeration(reference).toarray()
        assert (least <= influence_of_factors(ours).toarray() + NOISE).all()
