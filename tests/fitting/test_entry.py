import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchstein as ts
from tests.fitting.cases import Ring, distance, random_ising, random_levels, with_gaps
from torchstein._support.randomness import make_generator
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.fitting.entry import repeat_fit, starting_model

TRUTH = random_ising(6)


@pytest.fixture
def rows(device):
    return ts.exact.sample(TRUTH, 4000, rng=0).to(device)


def summed_loss(model, rows):
    chances = model.conditionals(rows).gather(2, model.encode(rows).codes.long()[..., None])
    return -chances.log().sum()


# Outside references


def test_exact_fits_reach_the_published_likelihoods(shared):
    votes = (shared / "data/scotus/SCOTUS_n9_N895_Data.dat").read_text().split()
    court = ts.fit(ts.Ising, [list(map(int, row)) for row in votes], method="exact")
    assert court.recipe.report["log_likelihood"] == pytest.approx(-2934.218, abs=5e-4)
    items = pd.read_csv(shared / "data/lsat6/lsat6.csv", index_col=0)
    counts = items.value_counts().to_numpy()
    fitted = ts.fit(ts.Ising, items, method="exact").recipe.report["log_likelihood"]
    assert 2 * (counts @ np.log(counts / 1000) - fitted) == pytest.approx(16.48, abs=0.005)


def test_potts_reaches_the_optimum_of_plmc(shared):
    sequences = (shared / "golden/plmc/alignment.fasta").read_text().split()[1::2]
    expected = json.loads((shared / "golden/plmc/expected.json").read_text())
    model = ts.fit(ts.Potts, sequences, states="-ACDE", l2=1 / 200).requires_grad_(False)
    penalty = model.weights.square().sum() + 0.01 * model.fields.square().sum()
    assert float(summed_loss(model, sequences) + penalty) == pytest.approx(1379.3388, abs=0.005)
    found = model.conditionals(expected["sequences"])
    np.testing.assert_allclose(found, expected["conditionals"], atol=1e-3)


@pytest.mark.parametrize("l1", [0.0, 0.15])
def test_spins_match_one_stacked_logistic_regression(l1):
    linear_model = pytest.importorskip("sklearn.linear_model")
    spins = ts.exact.sample(TRUTH, 300, rng=0).numpy()
    design = np.zeros((6, 300, 15 + 6))
    for edge, (i, j) in enumerate(TRUTH.edges.tolist()):
        design[i, :, edge], design[j, :, edge] = 2 * spins[:, j], 2 * spins[:, i]
    # Fields on a large scale escape the penalty.
    design[range(6), :, range(15, 21)] = 2000
    peer = linear_model.LogisticRegression(
        l1_ratio=1, C=1 / (300 * l1 + 1e-6), solver="liblinear", fit_intercept=False, tol=1e-9
    )
    expected = peer.fit(design.reshape(-1, 21), spins.T.flatten()).coef_[0]
    found = ts.fit(ts.Ising, spins, l1=l1, l2=0).weights.detach().numpy()
    np.testing.assert_allclose(found, expected[:15], atol=1e-3)
    assert np.array_equal(found == 0, expected[:15] == 0)
    assert (found == 0).any() == bool(l1)


# Methods and penalties


@pytest.mark.parametrize("method", ["pseudolikelihood", "exact", "discrepancy"])
def test_every_method_recovers_the_model(method, rows):
    model = ts.fit("ising", rows, method=method, rng=0)
    assert model.device == rows.device
    assert distance(model.cpu(), TRUTH) < 0.1


def test_the_loss_is_the_documented_one(rows):
    model = ts.fit(ts.Ising, rows, l2=0.3)
    loss = summed_loss(model, rows) / len(rows)
    assert model.recipe.report["loss"] == pytest.approx(loss.item(), rel=1e-5)
    (loss + 0.3 * model.weights.square().sum()).backward()
    assert max(value.grad.abs().max() for value in model.parameters()) < 1e-3


@pytest.mark.parametrize("options", [{}, {"epochs": 30}])
def test_the_lasso_gives_true_zeros(options, rows):
    model = ts.fit(ts.Ising, rows, l1=0.3, rng=0, **options)
    assert 0 < model.weights.count_nonzero() < 15
    assert distance(model, ts.fit(ts.Ising, rows, l1=0.3)) < 0.03


@pytest.mark.parametrize(
    ("family", "truth"),
    [
        (ts.Ising, ts.Ising.lattice((6,), 0.3, periodic=False)),
        (
            ts.Potts,
            ts.Potts(torch.eye(3).expand(2, 3, 3), torch.zeros(5, 3), edges=[(0, 1), (1, 3)]),
        ),
        (ts.Ordinal, ts.Ordinal([0.4, -0.4], torch.zeros(5, 3), edges=[(0, 1), (1, 3)])),
    ],
)
def test_ebic_finds_the_graph(family, truth, device):
    model = ts.fit(family, ts.exact.sample(truth, 1500, rng=0).to(device), l1="ebic")
    assert model.interactions()[0].tolist() == truth.edges.tolist()
    assert model.recipe.report["chosen_l1"] > 0


def test_ebic_keeps_fewer_edges_with_more_gamma_or_with_groups():
    rows = ts.exact.sample(random_ising(8), 200, rng=0)

    def edges(rows, **options):
        return ts.fit(ts.Ising, rows, l1="ebic", **options).weights.count_nonzero()

    assert edges(rows, gamma=5) < edges(rows, gamma=0)
    repeated = rows.repeat(10, 1)
    assert edges(repeated, groups=torch.arange(2000) % 200) == edges(rows) < edges(repeated)


def test_a_graph_is_kept_and_matched_by_name(rows):
    table = pd.DataFrame(rows.cpu().numpy(), columns=list("abcdef"))
    graph = pd.DataFrame(False, index=list("fedcba"), columns=list("fedcba"))
    graph.loc["a", "c"] = graph.loc["c", "a"] = True
    assert ts.fit(ts.Ising, table, graph=graph).edges.tolist() == [[0, 2]]
    assert ts.fit(TRUTH, rows, graph=graph.to_numpy()).edges.tolist() == [[3, 5]]
    empty = ts.fit(ts.Ising, rows, graph=np.zeros((6, 6), bool), l1="ebic")
    torch.testing.assert_close(empty.fields.detach().tanh(), rows.mean(0), atol=1e-3, rtol=0)


def test_a_long_sparse_graph_needs_no_dense_matrix():
    truth = ts.Ising.lattice((5000,), 0.3)
    model = ts.fit(ts.Ising, ts.sample(truth, 100, sweeps=20, rng=0), graph=truth.couplings)
    assert model.weights.mean().item() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("method", ["pseudolikelihood", "exact"])
@pytest.mark.parametrize("family", ["independent", "ising", "kpairwise", "potts", "ordinal"])
def test_degenerate_columns_give_finite_parameters(family, method, rows):
    awkward = rows[:200].clone()
    awkward[:, 0], awkward[:, 1], awkward[1:, 3] = 1, awkward[:, 2], -1
    for table in (awkward, awkward[:1]):
        model = ts.fit(family, table, method=method)
        assert model.recipe.report["converged"]
        assert max(value.abs().max() for value in model.parameters()) < 20
        assert model.prob_one(table)[:, 0].min() > 0.9


def test_a_search_that_is_cut_short_says_so(rows):
    with pytest.warns(RuntimeWarning, match="before it converged") as caught:
        assert not ts.fit(ts.Ising, rows, max_iter=1).recipe.report["converged"]
    assert caught[0].filename == __file__


# Rows as they come


def test_counts_are_repeated_rows_and_weights_are_shares(rows):
    patterns, counts = rows.unique(dim=0, return_counts=True)
    counted = ts.fit(ts.Ising, patterns, counts=counts)
    assert distance(counted, ts.fit(ts.Ising, rows)) < 1e-4
    assert counted.recipe.rows == ts.fit(ts.Ising, rows).recipe.rows
    weighted = ts.fit(ts.Ising, patterns, weights=counts * 1e6, l2=0)
    assert distance(weighted, ts.fit(ts.Ising, rows, l2=0)) < 0.01
    assert weighted.recipe.report["effective_rows"] < len(patterns)


@pytest.mark.parametrize("options", [{}, {"method": "exact"}, {"epochs": 20, "batch_size": 1000}])
def test_values_missing_at_random_leave_no_bias(options, device):
    rows = ts.exact.sample(TRUTH, 16_000, rng=0).to(device)
    # Complete rows mostly have site 0 down, so dropping the others would be far off.
    holed = torch.where(rows[:, :1] > 0, with_gaps(rows, 0.4), rows)
    holed[:, 0], holed[0] = rows[:, 0], torch.nan
    model = ts.fit(ts.Ising, holed, rng=0, **options)
    assert model.recipe.report["n_missing"] == holed.isnan().sum()
    assert distance(model.cpu(), TRUTH) < 0.12
    assert distance(ts.fit(ts.Ising, holed[~holed.isnan().any(1)]).cpu(), TRUTH) > 0.5


def test_ebic_finds_the_graph_through_missing_values():
    truth = ts.Ising.lattice((8,), 0.3, periodic=False)
    model = ts.fit(ts.Ising, with_gaps(ts.exact.sample(truth, 2000, rng=0), 0.3), l1="ebic", rng=0)
    assert model.interactions()[0].tolist() == truth.edges.tolist()


# Other families


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", ["pseudolikelihood", "exact"])
def test_a_users_subclass_is_fitted_from_a_copy(method, mode, device):
    start = Ring(6).to(device)
    with mode():
        model = ts.fit(
            start, ts.exact.sample(ts.Ising.lattice((6,), 0.4), 2000, rng=0), method=method
        )
    assert model.coupling.item() == pytest.approx(0.4, abs=0.04)
    assert (start.coupling.item(), start.recipe, model.coupling.grad) == (0, None, None)


def test_frozen_parameters_stay(rows):
    start = copy.deepcopy(TRUTH).to(rows.device)
    start.weights.requires_grad_(False)
    model = ts.fit(start, rows)
    assert torch.equal(model.weights, start.weights)
    assert not torch.equal(model.fields, start.fields)


class Quadratic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(20, 20)

    def forward(self, x):
        return -(x * self.layer(x)).sum(1)


@pytest.mark.parametrize("costly", [False, True])
def test_an_energy_network_learns_the_conditionals(costly, device):
    truth = ts.Ising.lattice((20,), 0.4).to(device)
    rows = ts.sample(truth, 1000, sweeps=30, rng=0)
    start = ts.EnergyModel(Quadratic(), 20, states=(-1, 1), costly=costly).to(device)
    model = ts.fit(start, rows, rng=0, **({"epochs": 15, "lr": 0.02} if costly else {}))
    assert (model.prob_one(rows) - truth.prob_one(rows)).abs().mean() < 0.07


# Recipes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ising", {"l1": 0.1, "graph": 1 - np.eye(6)[::-1]}),
        ("kpairwise", {"l2": np.float32(0.1)}),
        ("ordinal", {"l1": "ebic", "gamma": 1}),
        ("potts", {"method": "exact", "l2": 0.1}),
    ],
)
def test_a_saved_recipe_repeats_the_fit_on_other_rows(family, options, tmp_path):
    first, second = random_levels(1000, [2] * 6).chunk(2)
    ts.save(ts.fit(family, first, **options), tmp_path / "model.safetensors")
    model = ts.load(tmp_path / "model.safetensors")
    assert model.recipe.parameters == parameter_fingerprint(model)
    repeated = repeat_fit(model, model.encode(second), make_generator(0, "test"))
    direct = ts.fit(family, second, **options)
    assert (repeated.prob_one(second) - direct.prob_one(second)).abs().max() < 0.005
    assert repeated.recipe.rows == direct.recipe.rows != model.recipe.rows


def test_seeds_repeat_and_leave_the_global_generator_alone(rows):
    holed, start = with_gaps(rows[:200], 0.1), ts.EnergyModel(nn.Linear(6, 1), 6, states=(-1, 1))
    state = torch.get_rng_state()
    first, again, other = (ts.fit(ts.Ising, holed, rng=seed) for seed in (0, 0, 1))
    assert distance(first, again) == 0 < distance(first, other)
    model = ts.fit(start, rows[:200], rng=0)
    repeat_fit(model, model.encode(rows[200:400]), make_generator(0, "test"))
    assert torch.equal(state, torch.get_rng_state())


def test_the_starting_model_takes_the_familys_options(rows):
    model, data = starting_model("rbm", rows, n_hidden=2, max_iter=5, rng=0)
    assert (model.weights.shape, len(data), model.recipe) == ((6, 2), 4000, None)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("isnig", {}, "there is no family"),
        (int, {}, "family must be"),
        (Ring, {}, "a model to start from"),
        (TRUTH, {"states": (0, 1)}, "states="),
        ("ising", {"method": "magic"}, "method must be one of"),
        ("ising", {"n_hidden": 3}, "option 'n_hidden'"),
        ("ising", {"l1": -1}, "l1 must be"),
        ("ising", {"l1": "cv"}, "l1 must be"),
        ("ising", {"l2": float("nan")}, "l2 must be"),
        ("ising", {"lr": 0}, "lr must be above zero"),
        ("ising", {"epochs": 0}, "epochs must be"),
        ("ising", {"l1": "ebic", "method": "discrepancy"}, "ebic"),
        ("ising", {"graph": np.ones((5, 5))}, "graph must have shape"),
        ("ising", {"graph": np.eye(6, k=1)}, r"allows \(0, 1\) and not \(1, 0\)"),
        ("ising", {"weights": [1, 2]}, "weights must have one entry"),
    ],
)
def test_bad_arguments_are_refused(family, options, message, rows):
    with pytest.raises(ValueError, match=message):
        ts.fit(family, rows, **options)


def test_impossible_jobs_are_refused():
    with pytest.raises(ValueError, match="method='exact' adds up at most"):
        ts.fit(ts.Ising, torch.eye(40), method="exact")
    with pytest.raises(ValueError, match="every value"):
        ts.fit(TRUTH, torch.full((3, 6), torch.nan))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_fitted_as_single_precision_is(dtype):
    start = ts.Ising.lattice((3, 3), 0.125)
    rows = ts.sample(start, 500, rng=0)
    single = ts.fit(start, rows)
    half = ts.fit(start.to(dtype), rows)
    assert half.weights.equal(single.weights.to(dtype))
    assert half.recipe.report == single.recipe.report


def test_a_graph_may_be_a_scipy_matrix():
    from scipy import sparse

    truth = ts.Ising.lattice((2, 3))
    graph = sparse.csr_array(np.asarray(truth.couplings))
    assert ts.fit(ts.Ising, ts.sample(truth, 100, rng=0), graph=graph).edges.equal(truth.edges)
