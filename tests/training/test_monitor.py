import copy
import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import torchstein as ts
from tests.calibration import assert_level
from tests.training.rows import SPINS, exact_rows, lattice, recording, watched
from torchstein.results.stopping import StoppingRule


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_any_batch_size_gives_the_result_of_gof_test(batch_size, device):
    model, rows = lattice(device=device), exact_rows(200, 0, coupling=0.5)
    result = watched(model, rows.split(batch_size), rng=3, likelihood=False)
    assert result.to_dict() == ts.gof_test(model, rows, rng=3).to_dict()
    assert result.findings


def test_a_long_stream_does_not_depend_on_its_batches(small_pieces, device):
    model, rows = lattice(device=device), exact_rows(900, 0, coupling=0.45)
    first, second = (watched(model, rows.split(size), rng=0) for size in (13, 700))
    assert first.to_dict() == second.to_dict()
    assert (first.n_rows, first.pvalue, first.findings[0].kind) == (900, 0.001, "scale")
    assert first.gap > 0


@pytest.mark.parametrize("order", ["random", "by total", "by class"])
def test_level_of_a_long_stream(order, small_pieces, device):
    def pvalue(seed):
        rows = exact_rows(700, seed)
        keys = {
            "random": torch.arange(700),
            "by total": rows.sum(1),
            "by class": rows[:, :4].prod(1),
        }
        batches = rows[keys[order].argsort(stable=True)].split(256)
        independent = True if order == "by class" else None
        return watched(model, batches, rng=seed, n_resamples=99, independent=independent).pvalue

    model = lattice(device=device)
    assert_level([pvalue(seed) for seed in range(80)])


def test_a_long_stream_has_the_power_of_gof_test(small_pieces, device):
    model, streamed, whole = lattice(device=device), 0, 0
    for seed in range(80):
        rows = exact_rows(700, seed, coupling=0.36)
        streamed += watched(model, [rows], rng=seed, n_resamples=99).pvalue <= 0.05
        whole += ts.gof_test(model, rows, rng=seed, n_resamples=99).pvalue <= 0.05
    assert whole > 40
    assert streamed >= whole - 10


def test_memory_does_not_grow(small_pieces):
    monitor, sizes = ts.Monitor(lattice(), rng=0), []
    for seed in range(2):
        monitor.update(exact_rows(25_000, seed))
        sizes.append(len(pickle.dumps(monitor)))
    assert sizes[1] < 1.01 * sizes[0]


@pytest.mark.parametrize("n_rows", [100, 600])
def test_compute_changes_nothing(n_rows, small_pieces, device):
    model, rows = lattice(device=device), exact_rows(2 * n_rows, 0)
    monitor = ts.Monitor(model, rng=0)
    with pytest.raises(ValueError, match="no rows yet"):
        monitor.compute()
    monitor.update(rows[:n_rows])
    assert monitor.compute().to_dict() == monitor.compute().to_dict()
    monitor.update(rows[n_rows:])
    assert monitor.compute().to_dict() == watched(model, [rows], rng=0).to_dict()
    monitor.reset()
    monitor.update(rows[:5])
    assert monitor.compute().n_rows == 5


@pytest.mark.parametrize("kind", ["ising", "module", "closure"])
def test_parameters_are_those_of_the_first_batch(kind, small_pieces):
    net, rows = lattice() if kind == "ising" else network(), exact_rows(300, 0)
    energy = net if kind == "module" else lambda x: net(x)
    model = net if kind == "ising" else ts.EnergyModel(energy, 6, states=(-1, 1))
    monitor = ts.Monitor(model, rng=0)
    monitor.update(rows)
    before = monitor.compute()
    parameter = next(net.parameters())
    parameter.data += 0.1
    stepped = parameter.detach().clone()
    with pytest.raises(ValueError, match="parameters have changed"):
        monitor.update(rows)
    assert monitor.compute().to_dict() == before.to_dict()
    assert next(net.parameters()) is parameter
    assert torch.equal(parameter, stepped)
    monitor.reset()
    monitor.update(rows)
    assert monitor.compute().statistic != before.statistic


@pytest.mark.parametrize("kind", ["bare tensor", "batch statistics", "compiled", "wrapped"])
def test_whatever_a_function_reads_is_kept(kind):
    weights, net = (
        torch.zeros(6),
        torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 1)),
    )
    fast = torch.compile(net, backend="eager") if kind in ("compiled", "wrapped") else net
    energy = fast if kind == "wrapped" else lambda x: x @ weights + fast(x)[:, 0]
    model = ts.EnergyModel(energy, 6, states=(-1, 1))
    monitor = ts.Monitor(model, rng=0)
    monitor.update(SPINS)
    before = monitor.compute().to_dict()
    changed = weights if kind == "bare tensor" else net[0].running_var
    after = changed.add_(torch.arange(6)).clone()
    assert monitor.compute().to_dict() == before
    assert torch.equal(changed, after)
    assert model.energy is energy


def test_a_change_that_cannot_be_undone_is_refused():
    scale = [0.0]
    monitor = ts.Monitor(ts.EnergyModel(lambda x: scale[0] * x.sum(1), 6, states=(-1, 1)))
    monitor.update(SPINS)
    scale[0] = 1.0
    with pytest.raises(ValueError, match="before the optimiser steps"):
        monitor.compute()


@pytest.mark.parametrize("costly", [False, True])
def test_training_is_the_same_bit_for_bit(costly):
    def train(watch):
        torch.manual_seed(0)
        net, rows = network(), exact_rows(64, 0)
        monitor = ts.Monitor(ts.EnergyModel(net, 6, states=(-1, 1), costly=costly), n_resamples=19)
        optimiser = torch.optim.Adam(net.parameters())
        for _ in range(2):
            (net(rows).mean() - net(torch.randn(64, 6).sign()).mean()).backward()
            if watch:
                monitor.reset()
                monitor.update(rows.where(torch.eye(64, 6) == 0, torch.nan))
                assert monitor.compute().n_missing == 6
            optimiser.step()
        assert all(module.training for module in net.modules())
        return [*net.state_dict().values(), *(p.grad for p in net.parameters()), torch.rand(3)]

    with torch.random.fork_rng():
        assert all(map(torch.equal, train(True), train(False)))


@pytest.mark.parametrize("costly", [False, True])
def test_inference_mode_and_autocast_change_nothing(costly, small_pieces, device):
    model = ts.EnergyModel(network(), 6, states=(-1, 1), costly=costly).to(device)
    rows = exact_rows(300, 0)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        inside = watched(copy.copy(model), [rows.bfloat16()], rng=0)
    assert inside.to_dict() == watched(model, [rows], rng=0).to_dict()


def test_batches_as_loaders_give_them(device):
    model, rows = lattice(device=device), exact_rows(41, 0)
    batches = [
        [rows[:20].view(20, 1, 2, 3), torch.zeros(20)],
        rows[:0],
        rows[20],
        rows[21:].numpy(),
    ]
    assert watched(model, batches, rng=0).to_dict() == watched(model, [rows], rng=0).to_dict()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="EnergyModel"):
        ts.Monitor(network())
    with pytest.raises(ValueError, match="rng"):
        ts.Monitor(lattice(), rng="a")
    with pytest.raises(ValueError, match="starts at row 64"):
        watched(lattice(), [SPINS, SPINS * 3])
    with pytest.raises(ValueError, match="process group"):
        watched(lattice(), [SPINS], distributed=True)
    model = lattice()
    model.fields.data[0] = torch.nan
    with pytest.raises(ValueError, match="diverged"):
        watched(model, [SPINS])
    monitor = ts.Monitor(lattice())
    with pytest.raises(ValueError, match="one entry for each"):
        monitor.update(SPINS, groups=[0, 1])
    monitor.update(SPINS, groups=range(64))
    with pytest.raises(ValueError, match="some batches have groups"):
        monitor.update(SPINS)


def chains(seed, coupling):
    """Twenty steps of forty sticky chains, as (steps, chains, sites)."""
    return recording(40 * 60, seed, coupling).view(40, 60, 6)[:, :20].transpose(0, 1)


def test_persistent_chains_keep_the_level_and_show_a_wrong_sampler(small_pieces, device):
    def pvalue(seed, coupling):
        monitor = ts.Monitor(lattice(device=device), rng=seed, n_resamples=99)
        for step in chains(seed, coupling).flatten(0, 1).split(400):
            monitor.update(step, groups=[f"chain {k}" for k in range(40)] * 10)
        return monitor.compute().pvalue

    assert_level([pvalue(seed, 0.3) for seed in range(100)], slack=1.5)
    assert np.mean([pvalue(seed, 0.7) <= 0.05 for seed in range(10)]) >= 0.8


def test_the_effect_size_outlives_the_p_value(device):
    rows = exact_rows(4000, 0, coupling=0.6)
    results = [watched(lattice(j, device), [rows], rng=0) for j in (0.0, 0.2, 0.4)]
    assert {result.pvalue for result in results} == {0.001}
    for worse, better in pairwise(results):
        assert worse.effect_size - better.effect_size > 3 * worse.effect_error


@pytest.mark.parametrize("coupling", [0.3, 0.5])
def test_the_effect_error_is_honest(coupling, device):
    model = lattice(device=device)
    results = [
        ts.gof_test(model, exact_rows(400, seed, coupling), rng=seed, n_resamples=19)
        for seed in range(100)
    ]
    sizes, errors = np.array([(r.effect_size, r.effect_error) for r in results]).T
    assert 0.8 < np.sqrt(np.mean(errors**2)) / sizes.std() < 1.8
    assert (abs(sizes.mean()) < 3 * sizes.std() / 10) == (coupling == 0.3)


def test_rows_that_cannot_decide_still_have_an_effect_size():
    monitor = ts.Monitor(lattice(), rng=0)
    monitor.update(exact_rows(600, 0, coupling=0.6), groups=torch.arange(600) % 5)
    result = monitor.compute()
    assert not result.decided
    assert result.effect_size > 0


def test_the_stopping_rule_adds_up_slow_progress():
    result = ts.gof_test(lattice(), SPINS, rng=0)

    def stops(rule, sizes):
        return [rule.should_stop(replace(result, effect_size=s, effect_error=1)) for s in sizes]

    assert not any(stops(StoppingRule(patience=3), np.arange(20, 0, -0.4)))
    rule = StoppingRule(patience=3)
    assert stops(rule, [9, 5, 4.5, 6]) == [False] * 4
    resumed = StoppingRule(patience=3)
    resumed.load_state_dict(rule.state_dict())
    assert stops(resumed, [4.2]) == [True]
    assert not resumed.improved


@pytest.mark.parametrize("stride", [1, 61, 64])
def test_groups_that_each_repeat_a_sparse_row_are_worth_one_row_each(stride, small_pieces):
    model, groups = ts.Independent(torch.full((6,), -1.6)), torch.arange(20).repeat_interleave(30)

    def watch(seed):
        monitor = ts.Monitor(model, n_resamples=99, rng=seed)
        monitor.update(ts.exact.sample(model, 20, rng=seed)[groups], groups=stride * groups)
        return monitor.compute()

    results = [watch(seed) for seed in range(200 if stride == 1 else 3)]
    assert_level([result.pvalue for result in results], levels=(0.05,), uniform=False)
    assert np.median([result.effective_rows for result in results]) == pytest.approx(20, rel=0.2)
    assert np.mean([result.decided for result in results]) > 0.95
