import copy
import math

import pytest
import torch
from torch import nn

import torchstein as ts
from tests.models.contract import ModelContract
from torchstein._support.randomness import make_generator
from torchstein.models.energy import model as energy
from torchstein.models.energy.moves import Schedule
from torchstein.probes.indicators import Indicators


def network(n_sites, *middle, width=8, scale=2.5):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(n_sites, width), *middle, nn.Tanh(), nn.Linear(width, 1))
    net[0].weight.data *= scale
    net[-1].weight.data *= scale
    return net


class TestNetwork(ModelContract):
    saved = False
    n_chains = 20_000
    states = ((-1, 1), (0, 0.5, 2), (3, 1), (0, 1, -1))
    net = network(4, nn.BatchNorm1d(8), nn.Dropout(0.5)).double()

    def build(self):
        return ts.EnergyModel(copy.deepcopy(self.net), 4, states=self.states)

    def log_weight(self, row):
        values = [kind[code] for kind, code in zip(self.states, row, strict=True)]
        return -self.net.eval()(torch.tensor([values], dtype=torch.float64)).item()

    @pytest.fixture(autouse=True)
    def training(self):
        self.net.train()


class TestCostly(TestNetwork):
    schedule = Schedule(steps=3, width=1)

    @pytest.fixture(autouse=True)
    def tight_budget(self, monkeypatch):
        monkeypatch.setattr(energy, "MOVE_WORK", 0)
        monkeypatch.setattr(energy, "choose_schedule", lambda *_: self.schedule)


class TestCostlyWithGradients(TestCostly):
    schedule = Schedule(steps=2, width=3)


class TestFunctionWithHardZeros(ModelContract):
    saved = trainable = False
    n_chains = 20_000

    def build(self):
        def at_most_three(x):
            return torch.where(x.sum(1) > 3, math.inf, x[:, 0] - x[:, 1] * x[:, 4])

        return ts.EnergyModel(at_most_three, 5, states=(0, 1))

    def log_weight(self, row):
        return -math.inf if sum(row) > 3 else row[1] * row[4] - row[0]

    def test_moves_lead_out_of_impossible_rows(self, model, generator):
        rows = torch.ones(200, 5, dtype=torch.int8, device=model.device)
        assert model.log_density(model.advance(rows, 20, generator)).isfinite().all()


class Holder(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def energy(self, x):
        return nn.functional.dropout(self.net(x), 0.5, self.training)


WRAPPERS = {
    "module": lambda holder: holder.net,
    "function": lambda holder: lambda x: holder.net(x).squeeze(1),
    "method": lambda holder: holder.energy,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_training_network_is_read_at_rest_and_left_as_found(wrap, device):
    holder = Holder(network(5, nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Dropout(0.1))).to(device)
    holder.net[3].eval()
    before, state = copy.deepcopy(holder), torch.get_rng_state()
    model = ts.EnergyModel(wrap(holder), 5, states=(0, 1)).to(device)
    rows = torch.eye(5, device=device)

    at_rest = ts.EnergyModel(copy.deepcopy(holder).eval().net, 5, states=(0, 1))
    torch.testing.assert_close(model(rows), at_rest(rows))
    torch.testing.assert_close(model(rows[:1]), at_rest(rows)[:1])
    model.versions(rows.to(torch.int8), 2, make_generator(0, "energy", device))

    assert [part.training for part in holder.modules()] == [p.training for p in before.modules()]
    torch.testing.assert_close(holder.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert all(value.grad is None and value.requires_grad for value in holder.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_modes_come_back_after_an_exception():
    net = network(3, nn.Dropout(0.5))
    with pytest.raises(RuntimeError, match="shapes"):
        ts.EnergyModel(net, 4, states=(0, 1))([[0, 1, 0, 1]])
    assert all(part.training for part in net.modules())
    net(torch.zeros(1, 3))
    assert all(part.training for part in net.modules())


def test_an_energy_may_overwrite_its_input():
    model = ts.EnergyModel(lambda x: x.mul_(2).sum(1), 2, states=(0, 1))
    assert model.prob_one([[1, 1]]).tolist() == [[pytest.approx(1 / (1 + math.e**2))] * 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (network(3, nn.BatchNorm1d(8, track_running_stats=False)), "other rows of its batch"),
        (lambda x: nn.functional.dropout(x).sum(1), "two answers"),
        (lambda x: x, r"shape \(8,\) or \(8, 1\)"),
        (lambda x: x.sum(), r"not \(\)"),
        (lambda x: x.sum(1).tolist(), "not list"),
        (lambda x: (x[:, 0] - 0.5).log(), r"returned nan for the values \(0, "),
        (lambda x: x[:, 0].log(), "returned -inf"),
        (3, "module or a function"),
    ],
)
def test_energies_that_define_no_model_are_refused(function, message):
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        ts.EnergyModel(function, 3, states=(0, 1))([[0, 1, 0]])
    assert torch.equal(state, torch.get_rng_state())


def test_states_are_required_numbers():
    with pytest.raises(TypeError, match="states"):
        ts.EnergyModel(network(3), 3)
    with pytest.raises(ValueError, match="not text"):
        ts.EnergyModel(network(3), 3, states=("no", "yes"))


def test_no_start_is_reported():
    model = ts.EnergyModel(lambda x: x.sum(1) + math.inf, 2, states=(0, 1))
    with pytest.raises(ValueError, match="found no row"):
        model.initial_codes(3, make_generator(0, "energy"))


def test_batches_are_bounded_and_gradients_survive_them(monkeypatch, device):
    net, batches = network(6, nn.Dropout(0.5)).to(device), []
    net.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    model, rows = ts.EnergyModel(net, 6, states=3), torch.eye(6, device=device).repeat(3, 1)

    def run():
        value = model(rows)
        return value, torch.autograd.grad(value[..., 0].sum(), list(net.parameters()))

    whole = run()
    assert batches[-2:] == [18, 18 * 6 * 2]
    batches.clear()
    monkeypatch.setattr("torchstein._support.limits.WORKING_CELLS", 500)
    torch.testing.assert_close(run(), whole)
    assert max(batches) <= 500 // (6 + 8)


def test_cost_decides_whether_sites_are_subsampled():
    large, small = network(784, width=256), network(20, width=64)
    image = nn.Sequential(nn.Unflatten(1, (1, 10, 10)), nn.Conv2d(1, 64, 3), nn.Conv2d(64, 64, 3))
    assert ts.EnergyModel(large, 784, states=(0, 1)).costly
    assert ts.EnergyModel(lambda x: image(x).sum((1, 2, 3)), 100, states=(0, 1)).costly
    assert not ts.EnergyModel(small, 20, states=(0, 1)).costly
    assert not ts.EnergyModel(large, 784, states=(0, 1), costly=False).costly
    assert ts.EnergyModel(small, 20, states=(0, 1), costly=True).costly


def test_saving_is_refused_with_the_reason(tmp_path):
    with pytest.raises(ValueError, match="energy is code"):
        ts.save(ts.EnergyModel(network(3), 3, states=(0, 1)), tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_gradients_are_used_only_where_they_carry_copies_further(device):
    net = network(784, width=256).to(device)
    generator = make_generator(0, "energy", device)

    def distance(function):
        model = ts.EnergyModel(function, 784, states=(0, 1)).to(device)
        rows = model.initial_codes(4, generator)
        with torch.inference_mode():
            copies = model.versions(rows, 1, generator).codes[1]
        changed = (copies != rows).sum(1)
        # A jump flips the whole row, and redraws nothing.
        return float(changed.minimum(784 - changed).sum()) / 4, model._schedule.width

    smooth, _ = distance(net)
    opaque, width = distance(lambda x: net(x.detach()))
    assert smooth > 1.5 * opaque > 200
    assert width == 1
    assert distance(lambda x: net(x.round()) + 3 * x.round().sum(1, keepdim=True))[1] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("asked", [torch.float32, torch.float64])
def test_a_function_gets_the_type_of_the_tensors_that_it_holds(dtype, asked):
    fields = torch.tensor([0.1, -0.7], dtype=dtype)
    model = ts.EnergyModel(lambda x: -x @ fields, 2, states=(0, 1)).to(asked)
    torch.testing.assert_close(model.prob_one([[0, 1]])[0], fields.sigmoid())
    assert ts.gof_test(model, ts.sample(model, 20, rng=0), rng=0).n_rows == 20


def test_a_function_that_fails_in_both_types_shows_its_own_error():
    model = ts.EnergyModel(lambda x: x @ torch.ones(3), 2, states=(0, 1))
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.prob_one([[0, 1]])


def test_only_the_commonest_of_a_large_vocabulary_get_probes():
    scores = torch.randn(50_000, generator=(generator := torch.Generator().manual_seed(0)))
    model = ts.EnergyModel(lambda x: -scores[x.long()].sum(1), 8, states=range(50_000), costly=True)
    rows = torch.multinomial(scores.softmax(0), 480, True, generator=generator).view(60, 8)
    rows[::2, 3] = 41_234
    assert len(Indicators(model, rows).centres) == 8 * 256
    assert any("41234" in f.description for f in ts.gof_test(model, rows, rng=0).findings)


def test_a_large_vocabulary_takes_bounded_work():
    scores, scored = torch.randn(50_000, generator=torch.Generator().manual_seed(0)), []

    def energy(x):
        scored.append(len(x))
        return -scores[x.long()].sum(1)

    model = ts.EnergyModel(energy, 8, states=range(50_000))
    rows = ts.sample(model, 60, sweeps=40, rng=0)
    # Under weights of exp(score), a normal score has mean 1.
    assert scores[rows.long()].mean() == pytest.approx(1, abs=0.2)
    with pytest.raises(ValueError, match="would take 23,999,520 energies"):
        model.conditionals(rows)
    assert sum(scored) < 100_000
