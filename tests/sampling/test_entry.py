import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import torchstein as ts
from tests.models.contract import LEVEL, Enumeration
from tests.models.test_subclass import Crowding
from torchstein._support.randomness import make_generator
from torchstein.sampling.entry import Sampler, sample_codes
from torchstein.sampling.tempering import Ladders


class Table(ts.Model):
    """Any law on a few binary sites, with none of a family's shortcuts."""

    def __init__(self, table):
        super().__init__(table.ndim)
        self.register_buffer("table", table.flatten())
        self.register_buffer("places", 2 ** torch.arange(table.ndim).flip(0))

    def logits(self, codes, sites):
        lower = (codes * self.places).sum(1, keepdim=True) - (codes * self.places)[:, sites]
        return self.table[torch.stack([lower, lower + self.places[sites]], -1)]


def enumeration(model):
    return Enumeration(model, lambda row: ts.Model.log_density(model, torch.tensor([row])).detach())


def assert_follows(truth, model, rows):
    assert truth.fit_pvalue(model.complete_codes(rows).cpu()) > LEVEL


def two_frozen_pairs(free_sites=0):
    """A global flip mixes every site, but not one pair against the other."""
    edges, blocks = [(0, 1), (2, 3), (1, 2)], torch.eye(2) * torch.tensor([[[14]], [[14]], [[1.0]]])
    return ts.Potts(blocks, torch.zeros(4 + free_sites, 2), edges=edges)


@pytest.mark.parametrize("tempering", [None, True])
@pytest.mark.parametrize(
    "build",
    [
        Crowding,
        lambda: ts.Ising.lattice((2, 3), coupling=0.3, field=0.2),
        lambda: ts.Ising.lattice((2, 3), coupling=1.5, field=0.05),
        lambda: ts.Independent([[0, 1, 2], [1, 0, -np.inf]], states=[list("abc"), list("xy")]),
    ],
)
def test_rows_follow_the_model(build, tempering, device):
    model = build().to(device)
    assert_follows(enumeration(build()), model, ts.sample(model, 5000, rng=0, tempering=tempering))


@pytest.mark.parametrize(("side", "field"), [(10, 0.0), (10, 0.005), (24, 0.0)])
def test_a_cold_lattice_gives_both_modes_in_proportion_and_no_stripes(side, field, device):
    model = ts.Ising.lattice((side, side), coupling=1.0, field=field).to(device)
    magnetisation = ts.sample(model, 600, rng=0).mean(1)
    assert magnetisation.abs().min() > 0.9
    share = 1 / (1 + np.exp(-2 * field * side**2))
    assert binomtest(int((magnetisation > 0).sum()), 600, share).pvalue > LEVEL


def test_a_cold_potts_model_gives_all_its_modes():
    edges = ts.Ising.lattice((3, 3)).edges
    model = ts.Potts(3 * torch.eye(6).expand(len(edges), 6, 6), torch.zeros(9, 6), edges=edges)
    counts = ts.sample(model, 1200, rng=0, tempering=False)[:, 0].long().bincount()
    assert min(binomtest(int(count), 1200, 1 / 6).pvalue for count in counts) > LEVEL


def test_stuck_chains_turn_to_tempering():
    model = two_frozen_pairs()
    assert_follows(enumeration(model), model, ts.sample(model, 3000, rng=0))


@pytest.mark.parametrize("m", [1, 500])
def test_a_few_frozen_sites_are_noticed_among_many_free_ones(m):
    with pytest.raises(ts.MixingError, match="did not mix within 16 sweeps, without tempering"):
        ts.sample(two_frozen_pairs(200), m, rng=0, tempering=False, max_sweeps=16)


def test_hard_zeros_are_never_drawn():
    table = torch.tensor([[[0, 0.5], [1, -np.inf]], [[-0.5, 0.3], [-np.inf, -np.inf]]])
    model = Table(table)
    assert_follows(Enumeration(model, table.__getitem__), model, ts.sample(model, 5000, rng=0))


def test_hard_zeros_that_cut_the_space_in_two_are_an_error():
    table = torch.full((2, 2, 2), -np.inf)
    table[0, 0, 0], table[1, 1, 0] = 0.0, 1.0
    with pytest.raises(ts.MixingError, match="even with tempering"):
        ts.sample(Table(table), 10, rng=0, max_sweeps=32)


def test_a_cold_benchmark_has_its_published_marginals(shared):
    model = ts.load(shared / "data" / "uai" / "DBN_11.uai")
    listing = (shared / "data" / "uai" / "DBN_11.uai.MAR").read_text().split()
    ones = ts.sample(model, 200, rng=0, tempering=True).sum(0).long().tolist()
    pairs = zip(ones, map(float, listing[4::3]), strict=True)
    assert min(binomtest(count, 200, chance).pvalue for count, chance in pairs) > LEVEL


def test_cold_replicas_that_only_swap_among_themselves_are_not_trusted():
    model, generator = two_frozen_pairs(), make_generator(0, "sample")
    starts = torch.zeros(50, 4, dtype=torch.long)
    ladders = Ladders(model, starts, generator, torch.tensor([1e-6, 0.98, 0.99, 1]))
    with torch.no_grad():
        ladders.run(8)
    assert "never melted" in ladders.obstacle()


@pytest.mark.parametrize("sweeps", [0, 1, 2, 35])
def test_sweeps_is_the_exact_count(sweeps):
    class Counter(ts.Model):
        def initial_codes(self, n_rows, generator):
            return torch.zeros(n_rows, 2, dtype=torch.long)

        def logits(self, codes, sites):
            return torch.nn.functional.one_hot(codes[:, sites] + 1, 40).log()

    codes = sample_codes(Counter(2, states=40), 3, torch.Generator(), sweeps=sweeps)
    assert (codes == sweeps).all()


def test_a_seed_repeats_and_leaves_the_global_generator_alone(device):
    model, state = ts.Ising.lattice((4, 4)).to(device), torch.get_rng_state()
    first, again, other = (ts.sample(model, 20, rng=seed) for seed in (1, 1, 2))
    assert (first.device.type, first.dtype) == (device.type, torch.float32)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_sampler_looks_for_its_schedule_once(monkeypatch):
    model = ts.Ising.lattice((2, 2), coupling=0.4)
    sampler = Sampler(model, make_generator(0, "sample"))
    first = sampler.draw(2000)
    monkeypatch.delattr(Sampler, "_find_lag")
    second = sampler.draw(2000)
    assert not torch.equal(first, second)
    assert enumeration(model).fit_pvalue(second) > LEVEL


def test_a_glauber_step_changes_one_site_with_the_right_chance(device):
    model = Crowding().to(device)
    start = torch.tensor([[1, 0, 2]], device=device)
    rows = ts.glauber_step(model, start.repeat(9000, 1), rng=0)
    assert (rows != start).sum(1).max() == 1
    for site, state in [(0, 0), (1, 1), (1, 2), (2, 3)]:
        chance = model(start)[0, site, state].item() / 3
        assert binomtest(int((rows[:, site] == state).sum()), 9000, chance).pvalue > LEVEL


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": 0}, "m must be a whole number"),
        ({"m": 2.5}, "m must be a whole number"),
        ({"m": 10**10}, "more than the limit"),
        ({"m": 1, "sweeps": -1}, "sweeps must be"),
        ({"m": 1, "sweeps": 3, "tempering": True}, "cannot go with tempering"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ts.sample(Crowding(), **options)


def test_conditionals_with_no_joint_law_are_refused():
    class Incompatible(Crowding):
        check_joint = ts.MaskedLM.check_joint

    with pytest.raises(ValueError, match="no joint law"):
        ts.sample(Incompatible(), 1)


def test_chains_that_never_find_a_possible_row_are_an_error():
    class Lost(Table):
        def initial_codes(self, n_rows, generator):
            return torch.zeros(n_rows, 3, dtype=torch.long)

    table = torch.full((2, 2, 2), -np.inf)
    table[1, 1, 0] = 0.0
    with pytest.raises(ts.MixingError, match="initial_codes"):
        ts.sample(Lost(table), 10, rng=0)
