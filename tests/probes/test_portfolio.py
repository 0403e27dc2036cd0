import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchstein as ts
from torchstein.data.units import Units
from torchstein.goodness.combination import norms
from torchstein.goodness.nulls.picks import compiled_draws, general_draws, signed_norms
from torchstein.goodness.tails import parities
from torchstein.goodness.tally import Tally
from torchstein.model import Versions
from torchstein.probes.base import Batch
from torchstein.probes.portfolio import portfolio
from torchstein.probes.products import Products


def seeded(seed, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def random_batch(sizes, n_rows, seed):
    generator = seeded(seed)
    model = ts.FactorGraph(sizes, [((0,), torch.zeros(sizes[0]))])
    codes = model.initial_codes(3 * n_rows, generator).view(3, n_rows, -1).to(torch.int8)
    return Batch(model, Versions(codes, {}), torch.randint(2, (n_rows,), generator=generator), 2)


def products(batch):
    found = portfolio(batch.model, batch.versions)
    return {probes.name: probes for probes in found if isinstance(probes, Products)}


@settings(max_examples=15)
@given(st.lists(st.integers(2, 3), min_size=1, max_size=5), st.integers(1, 80), st.integers(0, 99))
def test_products_equal_their_definition(sizes, n_rows, seed):
    batch = random_batch(sizes, n_rows, seed)
    codes, buckets = batch.codes.numpy(), batch.buckets.numpy()
    for probes in products(batch).values():
        expected = np.zeros((len(probes.terms), 2, 3))
        for index in range(len(probes.terms)):
            label = probes.label(index)
            states = label.states or (1,) * len(label.sites)
            shown = codes[:, :, list(label.sites)] == np.array(states)
            values = (shown - shown.mean((0, 1)) * (len(states) > 1)).prod(2)
            expected[index] = [values[:, buckets == bucket].sum(1) for bucket in range(2)]
        np.testing.assert_allclose(probes.compiled(batch), expected, atol=1e-4)
        np.testing.assert_allclose(probes.general(batch), expected, atol=1e-4)


def test_a_small_model_has_every_set_of_sites_probed():
    found = products(random_batch([2] * 6, 50, 0)).values()
    probed = {probes.label(k).sites for probes in found for k in range(len(probes.terms))}
    assert probed == {s for k in range(1, 7) for s in itertools.combinations(range(6), k)}


@pytest.mark.parametrize("n_sites", [13, 20, 30, 80])
def test_the_parity_search_starts_where_the_portfolio_ends(n_sites):
    found = products(random_batch([2] * n_sites, 2, 0))
    widest = max(probes.terms.shape[1] for name, probes in found.items() if name != "path")
    assert parities.searched_orders(n_sites).start == widest + 1


def test_the_portfolio_cannot_tell_the_data_from_its_copies():
    batch = random_batch([2, 3, 2, 2, 3], 300, 1)
    batch.codes[0, :, 1] = batch.codes[0, :, 4]
    swapped = Versions(batch.codes.roll(1, 0), {})
    for ours, theirs in zip(
        portfolio(batch.model, batch.versions), portfolio(batch.model, swapped), strict=True
    ):
        again = Batch(batch.model, batch.versions, batch.buckets, 2)
        torch.testing.assert_close(ours.measure(batch), theirs.measure(again))


@pytest.mark.parametrize("shape", [(1, 1, 9), (45, 3, 4), (1100, 16, 16)])
def test_compiled_draws_equal_the_general_ones(shape):
    sums, floor = torch.randn(shape, generator=seeded(0)) + 5, torch.full(shape[:1], 0.25)
    picks = torch.randint(shape[2], (50, shape[1]), generator=seeded(1))
    slots = picks + shape[2] * torch.arange(shape[1])
    for ours, theirs in zip(
        compiled_draws(sums, floor, slots, 1.0), general_draws(sums, floor, slots, 1.0), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_compiled_parity_scores_equal_the_general_ones_where_they_matter():
    codes = torch.randint(2, (8, 300, 9), generator=seeded(0), dtype=torch.int8)
    codes[0, :200, 7] = codes[0, :200, 1] ^ codes[0, :200, 4]
    stems = torch.tensor(list(itertools.combinations(range(8), 2)))
    for scores in (parities.compiled_scores, parities.general_scores):
        score, last = scores(codes, stems)
        assert [*stems[score.argmax()].tolist(), int(last[score.argmax()])] == [1, 4, 7]
    torch.testing.assert_close(parities.compiled_scores(codes, stems)[0].max(), score.max())


def test_the_parity_bound_lies_just_above_the_binomial_tail():
    from scipy.stats import binom

    search = parities.Parities()
    search.n_searched = 1
    # 400 rows with two odd versions of four; the data is odd in 270.
    search.counts = {(0, 1, 2): torch.tensor([[0, 0], [0, 0], [130, 270], [0, 0], [0, 0]])}
    tail = 2 * binom.sf(269, 400, 0.5) / parities.LEVEL_SHARE
    assert tail < search.found()[0].pvalue < 20 * tail


def test_merged_tallies_equal_one_that_saw_all_rows(device):
    model = ts.Ising.lattice((3, 3), coupling=0.3).to(device)
    data = model.encode(ts.sample(model, 300, rng=0)).annotate(groups=torch.arange(300) % 9)
    codes, positions = data.codes, torch.arange(300, device=device)
    whole, first, second = (Tally.start(model, Units.of(data), None, 99) for _ in range(3))
    for part, rows, seed in [(first, slice(100), 1), (second, slice(100, None), 2)]:
        for tally in (part, whole):
            tally.update(data.take(rows), positions[rows], seeded(seed, device), part=True)
    first.merge(second)
    assert first.n_rows == 300
    torch.testing.assert_close(first.sums, whole.sums)
    assert math.isclose(first.sums["site"][..., 0].sum(), codes.sum())


def test_signs_taken_four_at_a_time_give_the_norms_of_the_product(device):
    generator = seeded(0, device)
    parts = torch.randn(70, 13, generator=generator, device=device) / 3
    signs = torch.randn(50, 13, generator=generator, device=device).sign()
    torch.testing.assert_close(
        signed_norms(parts, signs, 1.0), norms(signs @ parts.T, 1.0), rtol=1e-4, atol=1e-4
    )
