"""Which question gof_test answers by default, and its arguments."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.fitting.flat import assign, flat_gradient, flatten
from torchstein.goodness.plan import check_family_cost
from torchstein.goodness.question import Question


@pytest.fixture
def truth(device):
    return ts.Ising.lattice((3, 3), coupling=0.25).to(device)


@pytest.fixture
def rows(truth):
    return ts.exact.sample(truth, 400, rng=0)


def test_a_model_built_from_parameters_is_tested_as_given(truth, rows):
    result = ts.gof_test(truth, rows, rng=0)
    assert (result.question, result.family_pvalue) == ("model", None)
    assert "this Ising model" in result.hypothesis
    assert result.n_rows == result.effective_rows == 400


def test_training_rows_ask_about_the_family_in_any_order_or_part(rows):
    fitted = ts.fit(ts.Ising, rows)
    for part in (rows, rows.flip(0), rows[:380]):
        result = ts.gof_test(fitted, part, rng=0)
        assert result.question == "family"
        assert "Ising family" in result.hypothesis
    assert ts.gof_test(fitted, rows, refit=False, rng=0).question == "model"


def test_a_changed_model_is_tested_as_given(rows):
    fitted = ts.fit(ts.Ising, rows)
    fitted.fields.data += 0.01
    result = ts.gof_test(fitted, rows, rng=0)
    assert result.question == "model"
    assert "changed" in result.notes[0]


def test_a_rejection_on_other_rows_is_followed_by_the_family(truth, rows):
    result = ts.gof_test(ts.fit(ts.Ising, rows[:80]), ts.exact.sample(truth, 2000, rng=1), rng=0)
    assert (result.question, result.pvalue) == ("model", 0.001)
    assert result.family_pvalue > 0.01
    assert result.family_resamples >= 19


def test_a_slow_follow_up_is_skipped_with_a_note(truth, rows, monkeypatch):
    monkeypatch.setattr("torchstein.goodness.cost.LONGEST_UNASKED", 1e-6)
    result = ts.gof_test(ts.fit(ts.Ising, rows[:80]), ts.exact.sample(truth, 2000, rng=1), rng=0)
    assert result.family_pvalue is None
    assert "family was not tested" in result.notes[0]


def test_another_tools_fit_must_say_which_question(truth, rows):
    imported = ts.convert.from_isingfit(
        4 * truth.couplings.detach().cpu(), -4 * torch.ones(9) / 2, responses=(-1, 1)
    )
    with pytest.raises(ValueError, match=r"refit=True.*refit=False"):
        ts.gof_test(imported, rows)
    assert ts.gof_test(imported, rows, refit=True, rng=0).question == "family"
    assert ts.gof_test(imported, rows, refit=False, rng=0).question == "model"


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray, pd.DataFrame, ts.as_data])
def test_a_users_fit_is_repeated_on_the_same_kind_of_table(truth, rows, kind):
    table, seen = kind(rows.cpu()), []

    def refit(x):
        seen.append((type(x), torch.is_grad_enabled()))
        return ts.fit(ts.Ising, x, l1=0.01)

    result = ts.gof_test(truth, table, refit=refit, n_resamples=4, rng=0)
    assert seen == [(type(table), True)] * 5
    assert "not known" in result.notes[0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_mode_changes_the_result_the_model_or_the_global_generator(truth, rows, mode):
    sticky, before, state = (
        rows.repeat_interleave(2, 0),
        parameter_fingerprint(truth),
        torch.get_rng_state(),
    )
    for data, refit in [(rows[:60], True), (sticky, False), (sticky, True)]:
        expected = ts.gof_test(truth, data, refit=refit, n_resamples=9, rng=3)
        with mode():
            result = ts.gof_test(truth, data.clone(), refit=refit, n_resamples=9, rng=3)
        assert result.statistic == expected.statistic
    assert parameter_fingerprint(truth) == before
    assert all(value.grad is None for value in truth.parameters())
    assert "jump" not in vars(truth)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_family_test_that_would_take_hours_is_refused_at_once():
    codes = torch.randint(21, (20_000, 60), generator=torch.Generator().manual_seed(0))
    data = ts.as_data(codes)
    blank = ts.Potts.blank(data)
    with pytest.raises(ts.TooSlowError, match="held-out") as error:
        check_family_cost(blank, data)
    assert error.value.seconds > 3600
    with pytest.raises(ts.TooSlowError):
        ts.gof_test(blank, data, refit=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_resamples": 0}, "n_resamples"),
        ({"n_resamples": 9.5}, "n_resamples"),
        ({"n_resamples": 10**10}, "limit"),
        ({"refit": "yes"}, "refit must be"),
        ({"refit": ts.Ising}, "refit must be"),
        ({"refit": lambda x: None}, "must return a torchstein Model"),
        ({"refit": lambda x: ts.Ising.lattice((2, 2))}, "same sites"),
        ({"independent": "no"}, "independent"),
        ({"groups": [0, 1]}, "groups must have one entry"),
        ({"weights": -np.ones(400)}, "weights"),
        ({"counts": np.full(400, 0.5)}, "whole numbers"),
        ({"statistic": "ksd"}, "statistic must be"),
        ({"statistic": lambda model, x: x.sum(0)}, "one number"),
        ({"statistic": lambda model, x: float("nan")}, "finite"),
    ],
)
def test_bad_arguments_are_named(truth, rows, options, message):
    with pytest.raises(ValueError, match=message):
        ts.gof_test(truth, rows, **options)


def test_a_class_is_not_a_model(rows):
    with pytest.raises(ValueError, match="fit the family first"):
        ts.gof_test(ts.Ising, rows)


def test_a_lasso_fit_says_that_its_graph_is_not_what_was_tested(rows):
    result = ts.gof_test(ts.fit(ts.Ising, rows, l1=0.05), rows, n_resamples=1, rng=0)
    assert "lasso" in result.notes[0]


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        (ts.Independent, (2, 2, 4, 3), {}),
        (ts.Potts, (2, 2, 4, 3), {}),
        (ts.Ordinal, (2, 2, 4, 3), {}),
        (ts.FactorGraph, (2, 2, 4, 3), {}),
        (ts.LatentClass, (2, 2, 4, 3), {"n_classes": 2}),
        (ts.KPairwise, (2,) * 6, {}),
        (ts.KPairwise, (2,) * 6, {"graph": torch.eye(6).flip(0)}),
    ],
)
def test_the_verdict_counts_the_dimension_of_the_family(family, sizes, options):
    every = torch.cartesian_prod(*map(torch.arange, sizes))
    model = ts.fit(family, every, rng=0, **options).double()
    generator = torch.Generator().manual_seed(0)
    assign(model, torch.randn(flatten(model).shape, generator=generator).double())
    slopes = torch.cat([flat_gradient(v, model, again=True) for v in model.log_density(every)])
    rank = int(torch.linalg.matrix_rank(slopes - slopes[0], rtol=1e-9))
    assert Question(model, family=True).claim.endswith(f"with {rank} parameters")
