import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.fitting.cases import random_ising, with_gaps
from torchstein._support.randomness import make_generator
from torchstein.fitting.scoring import deal_folds, held_out_losses, hold_out

COINS = ts.Independent(torch.zeros(4))
# By symmetry, these are equally wrong about fair coins.
TIED = {f"site {site}": ts.Independent(0.3 * torch.eye(4)[site]) for site in range(4)}


def only_edge(i, j):
    graph = np.zeros((4, 4), bool)
    graph[i, j] = graph[j, i] = True
    return graph


@pytest.mark.parametrize("n_candidates", [2, 4])
@pytest.mark.parametrize("kind", ["plain", "groups", "weights"])
def test_a_lead_among_tied_models_is_rarely_significant(kind, n_candidates):
    candidates, pvalues = dict(list(TIED.items())[:n_candidates]), []
    for seed, rows in enumerate(ts.exact.sample(COINS, 150 * 100, rng=0).chunk(150)):
        options = {"weights": torch.linspace(0.1, 2, 100) ** 2} if kind == "weights" else {}
        if kind == "groups":
            rows, options = rows[:25].repeat(4, 1), {"groups": torch.arange(100) % 25}
        pvalues.append(ts.compare(candidates, rows, rng=seed, **options).pvalue)
    assert_level(pvalues, uniform=n_candidates == 2, slack=1.2)


def test_a_lead_among_tied_recipes_is_rarely_significant():
    pvalues = []
    for seed, rows in enumerate(ts.exact.sample(COINS, 60 * 100, rng=0).chunk(60)):
        fits = {
            str(pair): ts.fit(ts.Ising, rows, graph=only_edge(*pair), l2=0.005)
            for pair in [(0, 1), (2, 3)]
        }
        pvalues.append(ts.compare(fits, rows, n_folds=3, rng=seed).pvalue)
    assert_level(pvalues, uniform=False)


def test_a_real_lead_is_found(device):
    truth = ts.Ising.lattice((4,), 0.3).to(device)
    tables = ts.exact.sample(truth, 10 * 400, rng=0).chunk(10)
    results = [ts.compare([ts.Independent, "ising"], rows, rng=0) for rows in tables]
    assert sum(result.best == "ising" and result.significant for result in results) >= 9


def test_training_rows_do_not_flatter_the_larger_model(device):
    rows = ts.exact.sample(ts.Independent(torch.zeros(12)), 300, rng=0).to(device)
    fits = {"all pairs": ts.fit(ts.Ising, rows[:150]), "none": ts.fit(ts.Independent, rows[:150])}
    for part, scored in [(rows[:150], "cross-validated"), (rows[150:], "as given")]:
        result = ts.compare(fits, part, rng=0)
        assert (result.best, set(result.table["scored"])) == ("none", {scored})
    assert ts.compare(fits, rows[:150], refit=False).best == "all pairs"


def test_groups_stay_whole_so_that_copies_cannot_leak():
    rows = ts.exact.sample(ts.Independent(torch.zeros(10)), 40, rng=0).repeat(10, 1)
    groups, families = torch.arange(400) % 40, ["independent", "ising"]
    assert ts.compare(families, rows, independent=True, rng=0).best == "ising"
    result = ts.compare(families, rows, groups=groups, rng=0)
    assert (result.best, result.n_units) == ("independent", 40)
    generator = make_generator(0, "test")
    assert (deal_folds(groups, 5, generator).view(10, 40).diff(dim=0) == 0).all()
    held = hold_out(ts.as_data(rows, groups=groups), 0.25, generator)
    assert (held.sum(), set(groups[~held].tolist()) & set(groups[held].tolist())) == (100, set())


def test_blocks_of_a_sticky_recording_stay_whole():
    rows = ts.exact.sample(ts.Independent(torch.zeros(10)), 300, rng=0).repeat_interleave(10, 0)
    result = ts.compare(["independent", "ising"], rows, rng=0)
    assert result.best == "independent"
    assert result.n_units <= 64
    assert "blocks" in str(result)


def test_sorted_rows_are_independent(shared):
    items = pd.read_csv(shared / "data/lsat6/lsat6.csv", index_col=0)
    result = ts.compare(["independent", "ising"], items, rng=0)
    assert (result.best, result.n_units) == ("ising", 1000)


def test_missing_values_are_summed_out(device):
    truth = random_ising(3, strength=1.5).to(device)
    pair = ts.exact.probabilities(truth).view(2, 2, 2).sum(2)
    expected = -(pair[0, 1] / pair[0].sum()).log() - (pair[0, 1] / pair[:, 1].sum()).log()
    codes = torch.tensor([[0, 1, -1]] * 5000 + [[-1, -1, -1]], device=device)
    losses = held_out_losses(truth, codes, make_generator(0, "test", device))
    assert (float(losses[:-1].mean()), losses[-1]) == (pytest.approx(float(expected), rel=0.01), 0)
    rows = with_gaps(ts.exact.sample(truth, 2000, rng=0), 0.4)
    bolder = ts.Ising(3 * truth.couplings, truth.fields)
    assert ts.compare({"true": truth, "bolder": bolder}, rows, rng=0).best == "true"


def test_models_of_unknown_history_need_a_word():
    rows = ts.exact.sample(COINS, 100, rng=0)
    imported, changed = ts.fit(ts.Ising, rows), ts.fit(ts.Ising, rows)
    imported.recipe = replace(imported.recipe, tool="IsingFit", options={}, rows="")
    changed.fields.data += 0.1
    for model, reason in [(imported, "fitted by IsingFit"), (changed, "has changed")]:
        candidates = {"theirs": model, "coins": COINS}
        with pytest.raises(ValueError, match=f"{reason}.*refit=True"):
            ts.compare(candidates, rows)
        given, crossed = (
            ts.compare(candidates, rows, refit=flag, rng=0).table for flag in (False, True)
        )
        assert given.loc["theirs", "loss"] < crossed.loc["theirs", "loss"]


def test_impossible_rows_and_equal_models_give_no_nan():
    never = ts.FactorGraph([2] * 4, [((0,), torch.tensor([0, -torch.inf]))])
    rows = (ts.exact.sample(COINS, 50, rng=0) + 1) / 2
    for candidates, pvalue in [((never, COINS), 0), ((never, never), 1), ((COINS, COINS), 1)]:
        result = ts.compare(dict(zip("ab", candidates, strict=True)), rows, rng=0)
        assert result.pvalue == pvalue
        assert not result.table.isna().any(axis=None)
        json.dumps(result.to_dict(), allow_nan=False)
    assert ts.compare(TIED, rows[:1]).pvalue == 1


def test_names_stay_text():
    result = ts.compare(
        {"<b>\x1b": COINS, "off": TIED["site 0"]}, ts.exact.sample(COINS, 999, rng=0)
    )
    assert str(result).startswith("<b>\\x1b predicts best, and its lead is significant")
    assert "<b>" not in result._repr_html_()
    assert [row["model"] for row in result.to_dict()["table"]] == ["<b>\x1b", "off"]


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ("ising", {}, "at least two"),
        ([COINS, COINS], {}, "distinct names"),
        (["ising", 3], {}, "no model or family"),
        (["ising", "potts"], {"n_folds": 1}, "n_folds"),
        (["ising", "potts"], {"groups": [0] * 4}, "at least two independent"),
        (["ising", ts.Independent(torch.zeros(2), names="ab")], {}, "the same columns"),
    ],
)
def test_bad_arguments_are_refused(candidates, options, message):
    with pytest.raises(ValueError, match=message):
        ts.compare(candidates, pd.DataFrame(np.eye(4), columns=list("abcd")), **options)


def test_only_the_chosen_sites_are_scored(device):
    chain = ts.Ising([1.0], torch.zeros(3), edges=[(0, 1)], names="abc").to(device)
    coins = ts.Independent(torch.zeros(3), names="cba").to(device)
    rows = pd.DataFrame(ts.exact.sample(chain, 200, rng=0).cpu().numpy(), columns=list("abc"))
    models = {"chain": chain, "coins": coins}
    # Given its neighbour, a spin has the log-odds ±2.
    by_hand = np.logaddexp(0, -2 * rows.a * rows.b).mean()
    losses = ts.compare(models, rows, sites=["a"]).table.loss
    assert losses.to_dict() == pytest.approx({"chain": by_hand, "coins": np.log(2)})
    rows.loc[::2, "c"] = np.nan
    losses = ts.compare(models, rows, sites=["a", "c"], rng=0).table.loss
    assert losses["chain"] == pytest.approx(by_hand + np.log(2) / 2, rel=1e-5)
    assert losses["coins"] == pytest.approx(1.5 * np.log(2), rel=1e-5)
    with pytest.raises(ValueError, match="no column 'z'"):
        ts.compare(models, rows, sites=["z"])


def test_one_network_is_cross_validated_over_its_dyads():
    team = np.arange(20) // 5
    ties = np.triu(
        np.random.default_rng(0).random((20, 20)) < 0.1 + 0.7 * (team[:, None] == team), 1
    )
    graph = (ties | ties.T).astype(int)
    fits = {
        name: ts.fit(ts.ERGM, graph, terms=terms, attributes={"team": team})
        for name, terms in {"flat": ["edges"], "teams": ["edges", "nodematch(team)"]}.items()
    }
    crossed, seen = ts.compare(fits, graph, rng=0), ts.compare(fits, graph, refit=False)
    assert (crossed.best, crossed.significant) == ("teams", False)
    assert "cannot show" in crossed.headline
    # A fit does best on the dyads that it saw, and one or two coefficients gain only a few nats.
    assert (crossed.table.loss - seen.table.loss).between(0.01, 10).all()
