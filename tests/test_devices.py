"""Every family and route on a second device: a simulated one, or a real one by `--device cuda`."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchstein as ts
from tests.far_device import FAR, FarDevice

N_ROWS = 83


def ising(coupling=0.2):
    return ts.Ising.lattice((2, 3), coupling=coupling, periodic=False)


def energy(costly):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
    return ts.EnergyModel(network, 6, states=(0, 1), costly=costly)


FAMILIES = {
    "independent": lambda: ts.Independent(torch.zeros(6)),
    "ising": ising,
    "potts": lambda: ts.Potts(0.3 * torch.eye(3)[None], torch.zeros(3, 3), edges=[(0, 1)]),
    "kpairwise": lambda: ts.KPairwise(ising().couplings, torch.zeros(6), torch.zeros(7)),
    "ordinal": lambda: ts.Ordinal(0.1 * (1 - torch.eye(3)), torch.zeros(3, 2)),
    "rbm": lambda: ts.RBM(torch.linspace(-1, 1, 12).view(6, 2), torch.zeros(6), torch.zeros(2)),
    "trait": lambda: ts.LatentTrait([1.0, 2.0, 1.5], [[1.0, -1.0]] * 3),
    "classes": lambda: ts.LatentClass([0.4, 0.6], [[0.2] * 6, [0.7] * 6]),
    "factorgraph": lambda: ts.FactorGraph([2, 3, 2], [((0, 1, 2), torch.eye(4, 3).view(2, 3, 2))]),
    "energy": lambda: energy(False),
    "costly energy": lambda: energy(True),
}


@pytest.fixture
def simulated(monkeypatch):
    for module in pkgutil.walk_packages(ts.__path__, "torchstein."):
        if module.name.split(".")[1] not in ("__main__", "cli", "integrations"):
            importlib.import_module(module.name)
    with FarDevice(monkeypatch) as mode:
        yield mode


@pytest.fixture
def far(device, request):
    """The second device, and the shapes that left it, which only the simulation can see."""
    if device.type != "cpu":
        return SimpleNamespace(device=torch.empty(0, device=device).device, fetched=[])
    return SimpleNamespace(device=FAR, fetched=request.getfixturevalue("simulated").fetched)


def test_the_simulation_catches_mistakes(simulated):
    there = torch.ones(3, device=FAR)
    assert (there.device, there.cpu().sum().item(), simulated.fetched) == (FAR, 3, [(3,)])
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        there.uniform_(generator=torch.Generator())
    with pytest.raises(TypeError, match="NumPy"):
        there.numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_testing_and_fitting_keep_rows_on_the_device(family, far):
    model = FAMILIES[family]().to(far.device)
    rows = ts.sample(model, N_ROWS, rng=0, sweeps=3)
    assert rows.device == ts.glauber_step(model, rows, rng=0).device == far.device
    ts.GlauberSteinDiscrepancy(model)(rows).backward()
    rows[:40], rows[0, 2] = 1, torch.nan
    assert ts.gof_test(model, rows, rng=0, n_resamples=39, independent=True).findings
    options = {"epochs": 1} if model.costly else {}
    assert ts.fit(model, rows[40:], rng=0, **options).device == far.device
    assert (N_ROWS, model.n_sites) not in far.fetched


@pytest.mark.parametrize("family", [name for name in FAMILIES if "energy" not in name])
def test_family_tests(family, far):
    model = FAMILIES[family]().to(far.device)
    rows = ts.sample(model, N_ROWS, rng=0)
    assert ts.gof_test(model, rows, rng=0, refit=True, n_resamples=2).question == "family"
    assert (N_ROWS, model.n_sites) not in far.fetched


@pytest.mark.parametrize("route", ["groups", "weights", "blocks", "kdsd", "held out"])
def test_other_routes(route, far):
    model, rows = ising(0.0).to(far.device), ts.sample(ising(0.5).to(far.device), 400, rng=0)
    options = {
        "groups": {"groups": torch.arange(400) // 4},
        "weights": {"weights": torch.arange(400) % 7 + 1},
        "blocks": {"independent": False},
        "kdsd": {"statistic": "kdsd"},
    }.get(route, {})
    if route == "held out":
        model = ts.fit(ts.Ising, ts.sample(model, 200, rng=0), l1="ebic", rng=0)
    assert ts.gof_test(model, rows, rng=0, n_resamples=39, **options).pvalue <= 0.05


@pytest.mark.parametrize("independent", [None, False])
def test_long_streams(independent, far, monkeypatch):
    monkeypatch.setattr("torchstein.goodness.stream.MOST_WAITING", 128)
    monitor = ts.Monitor(ising().to(far.device), rng=0, n_resamples=39, independent=independent)
    monitor.update(ts.sample(ising(0.6), 400, rng=0))
    assert monitor.compute().pvalue <= 0.05


def test_comparisons_and_bounds(far):
    first, second = ising().to(far.device), ising(0.25).to(far.device)
    rows = ts.sample(first, N_ROWS, rng=0, tempering=True)
    assert ts.compare({"a": first, "b": ts.fit(ts.Independent, rows)}, rows, rng=0).best
    assert ts.bound(first, second, lipschitz=1.0, rng=0).value > 0
    large = [ts.Ising.lattice((5, 6), coupling=j).to(far.device) for j in (0.1, 0.11)]
    assert ts.bound(*large, lipschitz=1.0, rng=0).value > 0


@pytest.mark.parametrize("options", [{}, {"paired": True}, {"weights": torch.arange(200) % 7 + 1}])
def test_differences(options, far):
    samples = [ts.sample(ising(coupling).to(far.device), 200, rng=0) for coupling in (0.0, 0.6)]
    samples[0][0, 2] = torch.nan
    assert ts.difference_test(samples, rng=0, n_resamples=39, **options).findings


def test_networks(far):
    model = ts.ERGM(6, {"edges": -0.5, "triangles": 0.1}).to(far.device)
    graphs = ts.sample(model, 3, rng=0, sweeps=3)
    assert graphs.device == far.device
    assert ts.gof_test(model, graphs, rng=0, n_resamples=19).n_rows == 3
