import pytest
import torch

import torchstein as ts
from experiments.whole_law import N_ROWS, PROBLEMS, problem, trial
from tests.calibration import assert_level
from torchstein._support.randomness import make_generator
from torchstein.goodness import reading, stream
from torchstein.goodness.tails import crossings
from torchstein.sampling import imputation
from torchstein.sampling.survey import survey


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", PROBLEMS)
def test_what_short_moves_cannot_see_is_found(name):
    wrong = trial(name, "wrong", 0)
    assert wrong.pvalue <= 0.005
    assert (wrong.findings[0].kind == "mode") == (name.startswith(("cold", "Hopfield")))
    for result in (trial(name, "right", 0), trial(name, "missing", 0)):
        assert result.pvalue > 0.005
        assert (result.decided, result.rows_used) == (True, N_ROWS)


@pytest.mark.parametrize(("name", "kind"), [("one-hot groups", "right"), ("Hopfield", "missing")])
def test_level(name, kind):
    assert_level([trial(name, kind, seed, 60).pvalue for seed in range(60)])


def test_crossings_hold_their_level_with_all_of_it(monkeypatch):
    monkeypatch.setattr(crossings, "LEVEL_SHARE", 1.0)
    monkeypatch.setattr(crossings, "LEVEL", 1.0)
    model, right, _ = problem("Hopfield")
    pvalues = []
    with torch.no_grad():
        for seed in range(100):
            codes = model.complete_codes(right(64, seeded(seed)))
            far = crossings.Crossings(model, survey(model), codes, make_generator(seed, "test"))
            pvalues.append(far.pvalue())
    assert_level(pvalues, uniform=False)
    assert min(pvalues) < 0.5


def test_a_lost_mode_is_shown_with_its_share():
    result = trial("cold Potts", "wrong", 1)
    model, finding = problem("cold Potts").model, result.findings[0]
    assert (finding.direction, finding.observed) == (-1, 0)
    assert finding.expected == pytest.approx(1 / 3, abs=0.06)
    rows = problem("cold Potts").wrong(200, seeded())
    assert (rows == torch.tensor(finding.example)).sum(1).max() < 9
    densities = [model.log_density(x).max() for x in (rows, torch.tensor([finding.example]))]
    assert densities[0].item() == pytest.approx(densities[1].item())
    assert "mode: share of rows like" in repr(result)
    assert result.to_dict()["findings"][0]["example"] == list(finding.example)


def test_an_overweighted_mode_is_found_and_weights_can_mend_it(device):
    model = ts.Ising.lattice((4, 4), coupling=1.0).to(device)
    rows = ts.exact.sample(model, 3000, rng=0)
    up = rows.sum(1) > 0
    rows = rows[up | (torch.arange(3000, device=device) % 3 == 0)]
    heavy = next(f for f in ts.gof_test(model, rows, rng=0).findings if f.direction > 0)
    assert (heavy.kind, heavy.example) == ("mode", (1,) * 16)
    assert (heavy.observed, heavy.expected) == pytest.approx((0.75, 0.5), abs=0.05)
    assert ts.gof_test(model, rows, weights=2 - rows.sum(1).sign(), rng=0).pvalue > 0.01


def test_streams_groups_and_own_statistics_go_far(monkeypatch):
    model, _, wrong = problem("Hopfield")
    rows = wrong(600, seeded()).float()
    pattern = torch.tensor([1.0, -1, -1, 1]).repeat_interleave(8)
    own = ts.gof_test(model, rows, statistic=lambda _, x: -(x @ pattern).abs().mean(), rng=0)
    assert own.pvalue <= 0.01
    grouped = ts.gof_test(model, rows, groups=torch.arange(600) // 2, rng=0)
    monkeypatch.setattr(reading, "HELD_CELLS", 0)
    monkeypatch.setattr(stream, "MOST_WAITING", 128)
    streamed = ts.gof_test(model, iter(rows.split(50)), rng=0)
    assert grouped.findings[0].kind == streamed.findings[0].kind == "mode"


def test_rows_of_one_chain_say_nothing_of_other_modes():
    model, _, wrong = problem("Hopfield")
    result = ts.gof_test(model, wrong(600, seeded()), independent=False, rng=0)
    assert result.decided
    assert result.pvalue > 0.01


def test_frozen_pairs_are_weighed_site_by_site():
    edges, fields = torch.arange(24).view(12, 2), torch.zeros(24)
    model = ts.Ising(torch.full((12,), 8.0), fields, edges=edges)
    signs = (2.0 * torch.randint(2, (400, 12), generator=seeded()) - 1).repeat_interleave(2, 1)
    assert ts.gof_test(model, signs, rng=0).pvalue > 0.01
    signs[:, 2:4] = signs[:, :2]
    assert ts.gof_test(model, signs, rng=0).pvalue <= 0.001


def checks(x):
    """Each of three blocks of bits is all off or all on."""
    sums = x.unflatten(1, (3, 3)).sum(2)
    return torch.where((sums % 3 > 0).any(1), torch.inf, 0)


def test_islands_leave_the_test_undecided_unless_it_rejects(monkeypatch):
    monkeypatch.setattr("torchstein.sampling.survey.MOST_SWEEPS", 128)
    model = ts.EnergyModel(lambda x: checks(x[:, :9]) - x[:, 9], 10, states=(0, 1))
    free = torch.bernoulli(torch.full((400, 1), 0.731), generator=seeded())
    blocks = torch.randint(2, (400, 1), generator=seeded(1)).expand(-1, 9)
    result = ts.gof_test(model, torch.cat([blocks, free], 1), rng=0)
    assert (result.decided, result.pvalue) == (False, 1)
    assert "no move joins" in repr(result)
    assert ts.gof_test(model, torch.cat([blocks, 1 - free], 1), rng=0).pvalue <= 0.001


def test_rows_in_a_needle_are_not_passed():
    pattern = torch.tensor([1.0, 0] * 15)
    model = ts.EnergyModel(lambda x: -20.0 * (x == pattern).all(1), 30, states=(0, 1))
    assert not ts.gof_test(model, pattern.repeat(100, 1), independent=True, rng=0).decided


def test_missing_values_that_do_not_mix_reject_nothing(monkeypatch):
    monkeypatch.setattr(imputation, "ATTEMPTS", ())
    model = ts.Ising(0.4 * (1 - torch.eye(16)), torch.full((16,), 0.05))
    rows = ts.exact.sample(model, 600, rng=0)
    rows[::3, 1:] = torch.nan
    result = ts.gof_test(model, rows, rng=0)
    assert not result.decided
    assert "missing values did not reach" in repr(result)


@pytest.mark.parametrize("coupling", [0.2, 0.44, 0.9])
def test_ordinary_models_are_decided(device, coupling):
    model = ts.Ising.lattice((8, 8), coupling, field=0.02).to(device)
    rows = ts.sample(model, 103, rng=0)
    assert all(ts.gof_test(model, part, rng=0).decided for part in rows.split([1, 2, 100]))


def test_moves_follow_the_model_as_it_changes():
    model = ts.Ising.lattice((4, 4), coupling=0.1)
    easy = survey(model)
    assert (easy.times, easy.far, easy.exchanges) == (1, None, False)
    assert survey(model) is easy
    with torch.no_grad():
        model.weights.mul_(4)
    assert survey(model).times > 1 or survey(model).far
    with torch.no_grad():
        model.weights.mul_(3)
    assert len(survey(model).modes.examples) == 2


@pytest.mark.parametrize("fitted", [False, True])
def test_expected_is_the_models_own_mean(fitted):
    model = ts.Ising.lattice((3, 4), 0.45, field=0.1)
    rows = ts.exact.sample(ts.Ising.lattice((3, 4), 0.05, field=0.1), 4000, rng=0)
    if fitted:
        rows = ts.exact.sample(model, 4000, rng=0)
        rows[::2, 2] = rows[::2, 0] * rows[::2, 1]
        rows = rows[torch.randperm(4000, generator=seeded())]
        model = ts.fit(ts.Ising, rows)
    # Each mean comes from draws of the model, so one alone may be off by an eighth.
    results = [ts.gof_test(model, rows, rng=seed) for seed in range(6 if fitted else 1)]
    findings = [finding for result in results for finding in result.findings]
    codes, chances = ts.exact.states(model), ts.exact.probabilities(model)
    if fitted:
        findings = [f for f in findings if f.sites == (0, 1, 2)]
        values = (codes[:, :3] - (rows[:, :3] > 0).double().mean(0)).prod(1)
    else:
        findings = [f for f in findings if f.kind == "scale"]
        values = model.log_density(codes).double()
    own = float((chances @ values).detach())
    expected = sum(finding.expected for finding in findings) / len(results)
    assert abs(expected - own) < 0.1 * abs(findings[0].observed - own)
    assert "understate" not in repr(results[0])
