"""The compiled sweeps, against outside references. The model contract covers small models."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.stats import chi2, norm

import torchstein as ts
from tests.models.contract import LEVEL, Enumeration
from torchstein._compiled import lanes, threads
from torchstein._compiled.clusters import redraw_clusters
from torchstein._support.randomness import make_generator


def ising():
    return ts.Ising.lattice((6, 6), coupling=0.3, field=0.1)


def potts():
    generator = make_generator(0, "potts")
    edges = torch.triu_indices(12, 12, 1).T
    blocks = 0.3 * torch.randn(len(edges), 21, 21, generator=generator)
    return ts.Potts(blocks, torch.randn(12, 21, generator=generator), edges=edges)


def run(model, n_rows=300, sweeps=3, seed=0):
    generator = make_generator(seed, "kernels")
    return model.advance(model.initial_codes(n_rows, generator), sweeps, generator)


def test_the_generator_gives_the_reference_output_of_xoshiro128_plus_plus():
    state = np.repeat(np.array([1, 2, 3, 4], np.uint32), lanes.LANES)
    words = [lanes.next_word(state, 5) for _ in range(6)]
    assert words == [641, 1573767, 3222811527, 3517856514, 836907274, 4247214768]


def test_neighbouring_rows_and_seeds_get_unrelated_streams():
    fair = ts.Ising(torch.zeros(8, 8))
    first, second = (2.0 * run(fair, 20_000, 1, seed) - 1 for seed in (0, 1))
    for other in (second, first.roll(1, 0), first.roll(lanes.LANES, 0)):
        assert chi2.sf(float((first.T @ other).square().sum()) / len(first), 64) > LEVEL


def test_decay_is_exp():
    points = np.linspace(0, 79, 2000, dtype=np.float32)
    found = [lanes.decay(x) for x in points]
    np.testing.assert_allclose(found, np.exp(-points.astype(np.float64)), rtol=1e-5)
    assert lanes.decay(np.float32(np.inf)) == 0


def test_the_lattice_matches_exact_tree_decomposition():
    samplers = pytest.importorskip("dwave.samplers")
    fields = np.random.default_rng(0).normal(size=100) / 5
    edges = ts.Ising.lattice((10, 10), periodic=False).edges
    model = ts.Ising(np.full(len(edges), 0.3), fields, edges=edges)
    couplings = dict.fromkeys(map(tuple, edges.tolist()), -0.3)
    exact = samplers.TreeDecompositionSampler().sample_ising(
        dict(enumerate(-fields)), couplings, beta=1, marginals=True, elimination_order=range(100)
    )
    expected = np.array([exact.info["variable_marginals"][site] for site in range(100)])
    found = model.encode(ts.sample(model, 40_000, rng=0, sweeps=60)).codes.double().mean(0).numpy()
    errors = np.sqrt(expected * (1 - expected) / 40_000)
    assert (abs(found - expected) / errors).max() < norm.isf(LEVEL / 200)


@pytest.mark.parametrize("build", [ising, potts])
def test_one_sweep_has_the_law_of_the_torch_path(build):
    model, generator = build(), make_generator(0, "kernels")
    start = model.initial_codes(1, generator).repeat(10_000, 1)
    ours, theirs = (
        torch.nn.functional.one_hot(resample(model, start, model.colour_classes(), generator))
        .sum(0)
        .double()
        for resample in (type(model).resample, ts.Model.resample)
    )
    assert ((ours - theirs).abs() / (ours + theirs + 1).sqrt()).max() < norm.isf(LEVEL / 500)


def test_a_cluster_update_is_reversible():
    model = ts.Ising([[0, 0.6, -0.4], [0.6, 0, 0.3], [-0.4, 0.3, 0]], [0.3, -0.2, 0.5])
    truth = Enumeration(model, lambda row: model.log_density(torch.tensor([row])).detach())
    before = truth.draw(50_000, make_generator(0, "clusters"))
    parameters = (value.detach().numpy() for value in (model.edges, model.weights, model.fields))
    after = redraw_clusters(before, *parameters, 0)
    assert truth.fit_pvalue(after) > LEVEL
    assert truth.balance_pvalue(before, after) > LEVEL


@pytest.mark.parametrize("build", [ising, potts])
def test_log_density_is_the_same_without_gradients(build):
    model = build()
    codes = run(model)
    expected = model.log_density(codes)
    with torch.no_grad():
        torch.testing.assert_close(model.log_density(codes), expected)


def test_codes_that_would_index_outside_the_table_are_refused():
    with pytest.raises(ValueError, match="between 0 and 20"):
        potts().advance(torch.full((2, 12), -1), 1, make_generator(0, "kernels"))


@pytest.mark.parametrize("build", [ising, potts])
def test_threads_and_concurrent_callers_change_nothing(build, monkeypatch):
    model = build()
    alone = run(model)
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with ThreadPoolExecutor(4) as callers:
        assert all(torch.equal(alone, codes) for codes in callers.map(run, [model] * 8))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_loader_workers_can_sweep_after_their_parent(monkeypatch):
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = ising()
    expected = run(model)
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: run(model),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), expected)
