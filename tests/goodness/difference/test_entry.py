"""The level, power and findings of ``difference_test`` with no family."""

import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import torchstein as ts
from tests.calibration import assert_level
from torchstein.goodness.difference.pooled import pooled_model
from torchstein.report import write_report

MODEL = ts.Ising.lattice((2, 3), coupling=0.3, field=-0.2, periodic=False)
STATES = np.asarray(ts.exact.states(MODEL), dtype=float)
CHANCES = ts.exact.probabilities(MODEL).double().numpy()


def draw(n_rows, rng):
    return STATES[rng.choice(len(STATES), n_rows, p=CHANCES / CHANCES.sum())]


def echoed(rows, rng, keep=0.7):
    """Rows of the same law, most of which repeat the given ones."""
    return np.where(rng.random((len(rows), 1)) < keep, rows, draw(len(rows), rng))


def clustered(n_groups, size, rng):
    return echoed(draw(n_groups, rng).repeat(size, 0), rng), np.arange(n_groups).repeat(size)


def unequal(rng):
    return {"samples": [draw(20, rng), draw(300, rng), draw(150, rng)]}


def paired(rng):
    return {"samples": [rows := draw(100, rng), echoed(rows, rng)], "paired": True}


def like_groups(rng):
    rows, groups = zip(clustered(15, 10, rng), clustered(40, 10, rng), strict=True)
    return {"samples": rows, "groups": groups}


def unlike_groups(rng):
    rows, groups = clustered(30, 10, rng)
    return {"samples": [rows, draw(400, rng)], "groups": [groups, None]}


def weighted(rng):
    """Rows with a first site of 1 are drawn a third as often, and weigh three times as much."""
    rows = draw(500, rng)
    rows = rows[(rows[:, 0] == 0) | (rng.random(500) < 1 / 3)]
    return {"samples": [rows, draw(200, rng)], "weights": [1 + 2 * rows[:, 0], None]}


def serial(rng):
    chain = draw(1200, rng)[np.maximum.accumulate(np.arange(1200) * (rng.random(1200) < 0.3))]
    return {"samples": [chain, draw(300, rng)]}


@pytest.mark.parametrize(
    ("route", "designs"),
    [("permutation", [unequal, paired, like_groups]), ("signs", [unlike_groups, weighted, serial])],
)
def test_one_law_is_rejected_at_the_level(route, designs):
    rng, pvalues = np.random.default_rng(0), []
    for trial in range(150):
        result = ts.difference_test(**designs[trial % 3](rng), n_resamples=99, rng=trial)
        assert result.decided
        pvalues += [result.pvalue] * (result.route == route)
    assert len(pvalues) > 140
    assert_level(pvalues, slack=1.0 if route == "permutation" else 1.6)


@pytest.mark.parametrize(("family", "route"), [(None, "signs"), (ts.Ising, "jackknife")])
def test_the_noise_of_a_few_large_groups_is_not_learnt_as_a_difference(family, route):
    """Probes that are fitted to the pooled rows reject most of these."""
    rng, pvalues = np.random.default_rng(0), []
    for trial in range(20):
        rows = rng.integers(0, 2, (416, 8))
        samples = [rows[:16].repeat(25, 0), rows[16:]]
        groups = [np.arange(16).repeat(25), None]
        result = ts.difference_test(samples, family=family, groups=groups, rng=trial)
        assert (result.route, result.decided) == (route, True)
        pvalues.append(result.pvalue)
    assert_level(pvalues)


@pytest.mark.parametrize("design", [unequal, paired, like_groups, unlike_groups, weighted, serial])
def test_every_design_names_the_site_and_the_sample_that_has_more(design):
    rng = np.random.default_rng(1)
    options = design(rng)
    second = options["samples"][1]
    second[:, 4] = np.maximum(second[:, 4], rng.random(len(second)) < 0.8)
    result = ts.difference_test(**options, rng=0)
    finding = next(finding for finding in result.findings if finding.sites == (4,))
    more = 1 if finding.sample == "sample 2" else -1
    assert (result.question, finding.direction) == ("difference", more)
    assert (finding.observed if more > 0 else finding.expected) > 0.7


def test_a_finding_gives_each_samples_own_frequency():
    rng = np.random.default_rng(2)
    men, women = draw(333, rng), draw(1001, rng)
    women[:500, 2] = 1
    result = ts.difference_test({"men": men, "women": women}, independent=True, rng=0)
    first = result.findings[0]
    assert (first.sites, first.sample, result.rows_used) == ((2,), "men", 1334)
    assert [first.observed, first.expected] == pytest.approx([men[:, 2].mean(), women[:, 2].mean()])
    assert "higher in women" in str(result)
    assert "333 in men and 1,001 in women" in str(result)
    pooled = np.r_[men[:, 2], women[:, 2]].std()
    two_proportions = (first.observed - first.expected) / (pooled * (1 / 333 + 1 / 1001) ** 0.5)
    assert result.site_scores[2] == pytest.approx(two_proportions, rel=0.2)


def test_frequencies_count_only_the_values_that_are_known():
    rng = np.random.default_rng(2)
    first, second = draw(300, rng), draw(300, rng)
    second[:, 0] = np.maximum(second[:, 0], rng.random(300) < 0.7)
    first[rng.random(first.shape) < 0.2] = np.nan
    found = ts.difference_test([first, second], rng=0).findings[0]
    known = [np.nanmean(first[:, 0]), second[:, 0].mean()]
    assert [found.observed, found.expected] == pytest.approx(known)


def test_one_bent_coin_or_one_linked_pair_among_fair_coins_is_named():
    fair, bent, linked = np.random.default_rng(9).random((3, 400, 10)) < 0.5
    bent[:200, 3], linked[:200, 7] = True, linked[:200, 2]
    for rows, sites in ((bent, (3,)), (linked, (2, 7))):
        result = ts.difference_test([fair, rows], independent=True, rng=0)
        assert result.findings[0].sites == sites


@torch.no_grad()
def test_the_probes_graph_leaves_out_sites_that_are_correlated_only_through_others():
    ring = ts.Ising.lattice((12,), coupling=0.5)
    data = ts.as_data(ts.exact.sample(ring, 4000, rng=0))
    model, probes = pooled_model(replace(data, independent=True), torch.Generator().manual_seed(0))
    edges = next(family.terms for family in probes if family.name == "edge")
    assert len(model.interactions()[0]) >= 24
    assert sorted(edges.tolist()) == sorted(ring.edges.tolist())


def test_the_pvalue_of_separate_samples_is_that_of_enumeration():
    result = ts.difference_test([np.zeros((3, 1)), np.ones((5, 1))], n_resamples=19_999, rng=0)
    assert result.pvalue == pytest.approx(1 / len(list(combinations(range(8), 3))), rel=0.15)


def test_pairing_finds_what_the_spread_between_subjects_hides():
    rng = np.random.default_rng(3)
    before = draw(400, rng)
    after = echoed(before, rng, keep=0.97)
    after[np.flatnonzero(before[:, 1] == 0)[:24], 1] = 1
    assert ts.difference_test([before, after], rng=0).pvalue > 0.05
    assert ts.difference_test([before, after], paired=True, rng=0).pvalue <= 0.005


def test_rows_with_the_right_pairs_and_the_wrong_triple_are_told_apart():
    rows = np.random.default_rng(4).integers(0, 2, (400, 8))
    rows[:100, 5] = rows[:100, 1] ^ rows[:100, 3]
    result = ts.difference_test({"real": rows[:100], "generated": rows[100:]}, rng=0)
    assert result.findings[0].sites == (1, 3, 5)


def test_gaps_in_one_sample_are_no_difference_even_where_no_pairwise_model_fills_them():
    rng, pvalues = np.random.default_rng(5), []
    for trial in range(30):
        rows = rng.integers(0, 2, (600, 4)).astype(float)
        rows[:, 2] = rows[:, 0] != rows[:, 1]
        rows[:200][rng.random((200, 4)) < 0.2] = np.nan
        result = ts.difference_test([rows[:200], rows[200:]], n_resamples=99, rng=trial)
        pvalues.append(result.pvalue)
    assert_level(pvalues)
    assert any("others' gaps" in note for note in result.notes)


def test_a_shift_of_ordered_answers_is_named_as_one():
    rng = np.random.default_rng(6)
    low, high = rng.integers(1, 8, (2, 400, 5))
    high[:, 3] = 1 + rng.choice(7, 400, p=np.arange(3, 10) / 42)
    found = ts.difference_test({"low": low, "high": high}, rng=0).findings
    assert any(f.sites == (3,) and "mean rank" in f.description for f in found)


def test_too_few_units_leave_the_test_undecided():
    rows, groups = clustered(3, 50, np.random.default_rng(7))
    result = ts.difference_test([rows, 1 - rows], groups=groups, rng=0)
    assert (result.decided, result.pvalue) == (False, 1.0)
    assert "few groups" in result.obstacle


def test_a_result_repeats_and_travels(tmp_path):
    rng = np.random.default_rng(8)
    samples = {"$a$": draw(100, rng), "<b>": 1 - draw(100, rng), "c": draw(80, rng)}
    state, result = torch.get_rng_state(), ts.difference_test(samples, rng=0)
    assert torch.get_rng_state().equal(state)
    assert result.to_dict() == ts.difference_test(samples, rng=0).to_dict()
    assert json.loads(json.dumps(result.to_dict()))["findings"][0]["sample"] == "<b>"
    titles = [axes.get_title("left") for axes in result.plot(Figure()).axes]
    assert "Differences at pairs" in titles
    write_report(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "in &lt;b&gt;" in page
    assert "<b>" not in page
