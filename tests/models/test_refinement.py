import json

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import torchstein as ts
from experiments.refining import TERMS, found
from experiments.sizes import base, draw, planted
from torchstein._support.randomness import make_generator
from torchstein.cli.commands import app
from torchstein.fitting.entry import repeat_fit
from torchstein.fitting.losses import row_losses

TRUTH = planted(base(6), {(0, 2, 5): 2.0})
ROWS = draw(TRUTH, 3000, 0)[0]


@pytest.mark.parametrize("fitted", [True, False])
def test_planted_terms_are_found_and_nothing_else(fitted):
    assert found(TERMS, 100, fitted=fitted) == set(TERMS)


def test_a_true_model_gets_nothing_even_from_repeated_rows():
    added = 0
    for seed in range(15):
        rows, marks = draw(base(6), 2000, seed, group=10)
        added += len(ts.refine(ts.fit(ts.Ising, rows), rows, rng=seed, **marks).terms) > 0
    assert added <= 2


def test_the_result_is_a_fitted_model_like_any_other(tmp_path):
    model = ts.fit(ts.Ising, ROWS)
    before = model.weights.detach().clone()
    refined = ts.refine(model, ROWS, rng=0)
    assert torch.equal(model.weights, before)
    assert refined.terms["size"].tolist() == pytest.approx([2.0], abs=0.4)
    gain, error = (refined.recipe.report[f"held_out_{key}"] for key in ("gain", "error"))
    codes, chances = ts.exact.states(TRUTH), ts.exact.probabilities(TRUTH).float()
    truth = (chances @ (row_losses(model, codes) - row_losses(refined, codes))).item()
    assert gain == pytest.approx(truth, abs=3 * error)
    assert 0 < error < gain
    term = refined.summary().loc["term(0=1, 2=1, 5=1)"]
    assert term.low < 2 < term.high
    ts.save(refined, tmp_path / "model.safetensors")
    loaded = ts.load(tmp_path / "model.safetensors")
    assert loaded.terms.equals(refined.terms)
    assert loaded.recipe == refined.recipe
    result = ts.gof_test(refined, ROWS, rng=0, n_resamples=39)
    assert result.pvalue > 0.05
    assert "chose the model's terms" in " ".join(result.notes)


def test_its_recipe_chooses_afresh_on_other_rows():
    refined = ts.refine(ts.fit(ts.Ising, ROWS), ROWS, rng=0)
    other = refined.encode(draw(planted(base(6), {(1, 3, 4): -2.0}), 3000, 1)[0])
    assert repeat_fit(refined, other, make_generator(0, "repeat")).sites == [(1, 3, 4)]


def test_a_given_model_stays_as_it_is_and_can_be_tested_with_no_terms():
    rows = draw(base(6), 1000, 0)[0]
    refined = ts.refine(base(6), rows, rng=0)
    assert refined.terms.empty
    assert torch.equal(refined.base.weights, base(6).weights)
    assert ts.gof_test(refined, rows, rng=0, n_resamples=39).pvalue > 0.05


def test_a_latent_trait_gets_its_dependent_pair():
    trait = ts.LatentTrait(torch.ones(6), torch.zeros(6))
    rows = ts.sample(
        ts.Tilted(trait, [(1, 4)], [1.5], centres=torch.full((6, 2), 0.5)), 3000, rng=0
    )
    assert ts.refine(ts.fit(ts.LatentTrait, rows), rows, rng=0).sites == [(1, 4)]


def test_a_function_with_three_states_and_missing_values():
    model = ts.EnergyModel(lambda x: 0.2 * x.sum(1), 4, states=3)
    truth = ts.Tilted(model, [(0, 3)], [1.5], codes=[(2, 0)], centres=torch.full((4, 3), 1 / 3))
    rows = ts.sample(truth, 3000, rng=0).numpy()
    rows[np.random.default_rng(0).random(rows.shape) < 0.05] = np.nan
    terms = ts.refine(model, rows, rng=0).terms
    assert terms[["sites", "states"]].to_numpy().tolist() == [[(0, 3), (2, 0)]]


def test_a_lassos_graph_is_kept():
    sparse = ts.fit(ts.Ising, ROWS, l1="ebic")
    refined = ts.refine(sparse, ROWS, rng=0)
    assert torch.equal(refined.base.couplings != 0, sparse.couplings != 0)
    assert (0, 2, 5) in refined.sites


@pytest.mark.parametrize(
    ("options", "message"),
    [({"holdout": 1.0}, "between 0 and 1"), ({"groups": np.arange(3000) % 3}, "8 independent")],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ts.refine(base(6), ROWS, **options)


def test_the_commands(tmp_path):
    pd.DataFrame(ROWS, columns=list("abcdef")).to_csv(data := tmp_path / "rows.csv", index=False)
    words = [str(data), "--fit", "ising", "--seed", "0"]
    done = CliRunner().invoke(app, ["refine", *words, "-o", str(tmp_path / "model.safetensors")])
    assert "Added 1 term" in done.stdout
    assert "a=1, c=1, f=1" in done.stdout
    done = CliRunner().invoke(app, ["test", *words, "--tolerance", "0.05", "--json"])
    assert json.loads(done.stdout)["close"] is False
