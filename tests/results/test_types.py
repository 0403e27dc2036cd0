import json
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import sparse

import torchstein as ts
from tests.results.examples import AWKWARD_NAMES, make_result
from torchstein._support.wording import rounded
from torchstein.results.types import Finding, Result
from torchstein.results.verdict import p_phrase


def words(result):
    return " ".join(str(result).split())


class TestVerdict:
    def test_a_rejection_says_what_where_and_how_much(self):
        result = make_result(n_missing=22, effective_rows=340.2, notes=("Blocks were used.",))
        for part in (
            "This model is rejected",
            result.hypothesis,
            "p at most 0.001",
            "at least 0.012",
            "pair (s0, s2): agreement observed 0.52, expected 0.45",
            "22 missing values",
            "about 340 independent rows",
            "Blocks were used.",
        ):
            assert part in words(result)

    def test_a_p_value_above_the_floor_is_exact(self):
        assert "(p = 0.002," in words(make_result(pvalue=0.002))

    def test_not_rejecting_is_no_proof(self):
        text = words(make_result(pvalue=0.4, question="family", findings=(), gap=0.0))
        assert "The model family is not rejected" in text
        assert "does not show that the model is right" in text

    def test_too_few_draws_to_reject_are_pointed_out(self):
        result = make_result(pvalue=0.1, null_distribution=np.ones(9), findings=())
        assert "raise n_resamples" in words(result)

    def test_an_undecided_test_gives_no_verdict(self):
        text = words(
            make_result(obstacle="there is too little independent data", pvalue=1.0, findings=())
        )
        assert "cannot decide" in text
        assert "rejected" not in text

    def test_the_family_has_its_own_floor(self):
        rejected = make_result(family_pvalue=0.005, family_resamples=199)
        assert "family is rejected (p at most 0.005)" in words(rejected)
        assert "family is not rejected (p = 0.3)" in words(make_result(family_pvalue=0.3))

    def test_only_leading_findings_are_listed(self):
        text = words(make_result(findings=make_result().findings * 8))
        assert text.count("agreement") == 5
        assert "and 3 more" in text

    def test_names_stay_text(self):
        result = make_result(names=AWKWARD_NAMES)
        assert "\x1b" not in str(result)
        assert "<script>" not in result._repr_html_()
        assert "&lt;script&gt;" in result._repr_html_()

    @given(st.floats(1e-9, 1))
    def test_rounding_never_crosses_the_level(self, pvalue):
        shown = float(p_phrase(pvalue, 0, 0.05).split()[-1])
        assert (shown <= 0.05) == (pvalue <= 0.05)

    @given(st.floats(1e-12, 1e3))
    def test_rounded_bounds_stay_true(self, bound):
        low, high = (float(rounded(bound, up=up).replace(",", "")) for up in (False, True))
        assert 0.9 * bound <= low <= bound * (1 + 1e-6)
        assert bound * (1 - 1e-6) <= high <= 1.101 * bound


class TestToDict:
    def test_keys_are_the_attributes(self):
        result = make_result()
        values = result.to_dict()
        assert json.loads(json.dumps(values)) == values
        assert {field.name for field in fields(Result)} - set(values) == {"_sizes"}
        assert {"decided", "error_bounds", "close", "excess_loss"} < set(values)
        assert all(hasattr(result, name) for name in values)
        assert values["pair_scores"] == result.pair_scores.tolist()
        assert values["findings"][0]["names"] == ["s0", "s2"]

    def test_infinities_become_null(self):
        finding = Finding("impossible", (), (), 0.001, 1, np.inf, "", 1.0, 0.0, (np.int64(1),))
        values = make_result(statistic=np.inf, findings=(finding,)).to_dict()
        json.dumps(values, allow_nan=False)
        assert values["statistic"] is None

    @pytest.mark.parametrize("n_sites", [600, 10_000])
    def test_a_large_matrix_lists_its_strongest_pairs(self, n_sites):
        pairs = make_result(n_sites).to_dict()["pair_scores"]
        assert pairs["shape"] == [n_sites, n_sites]
        assert len(pairs["values"]) <= 10_000
        assert (pairs["rows"][0], pairs["columns"][0], pairs["values"][0]) == (0, n_sites // 2, 9)


class TestPlot:
    def test_it_returns_a_figure_that_pyplot_can_show(self):
        pyplot.switch_backend("agg")
        figure = make_result().plot()
        assert figure is pyplot.gcf()
        pyplot.close(figure)

    @pytest.mark.filterwarnings("ignore:Glyph")
    def test_names_are_drawn_as_they_are(self):
        figure = make_result(names=AWKWARD_NAMES).plot(Figure())
        figure.draw_without_rendering()
        labels = [label.get_text() for label in figure.axes[2].get_yticklabels()]
        assert labels[1] == "$x^$"
        assert max(map(len, labels)) <= 18

    def test_one_wrong_pair_survives_among_ten_thousand_sites(self):
        axes = make_result(10_000).plot(Figure()).axes[3]
        assert axes.images[0].get_array().max() == 9
        assert [text.get_text() for text in axes.texts] == ["s0, s5000"]

    @pytest.mark.parametrize(
        ("statistic", "draws", "scale"),
        [
            (1e300, np.geomspace(1, 1e4, 99), "log"),
            (np.inf, np.geomspace(1, 1e4, 99), "log"),
            (-3.0, np.linspace(-1, 1, 99), "linear"),
            (0.0, np.zeros(99), "linear"),
        ],
    )
    def test_any_statistic_is_in_view(self, statistic, draws, scale):
        axes = make_result(statistic=statistic, null_distribution=draws).plot(Figure()).axes[0]
        low, high = axes.get_xlim()
        assert axes.get_xscale() == scale
        assert low <= axes.lines[0].get_xdata()[0] <= high < 1e8
        assert sum(bar.get_height() for bar in axes.patches) == 99

    @pytest.mark.parametrize("pairs", [np.zeros((0, 0)), np.zeros(0), sparse.csr_array((5, 5))])
    def test_empty_panels_say_so(self, pairs):
        empty = {"site_scores": np.zeros(0), "null_distribution": np.zeros(0), "findings": ()}
        result = make_result(pair_scores=pairs, calibration=np.zeros((0, 3)), **empty)
        figure = result.plot(Figure())
        assert [axes.texts[0].get_text()[:3] for axes in figure.axes] == ["No "] * 3

    def test_findings_stand_in_for_what_a_fit_absorbs(self):
        result = make_result(site_scores=np.zeros(5), pair_scores=np.zeros((5, 5)))
        axes = result.plot(Figure()).axes[2]
        assert [text.get_text() for text in axes.texts] == ["pair (s0, s2): agreement"]
        assert [bar.get_width() for bar in axes.patches] == [9]

    def test_the_anytime_test_shows_its_evidence(self):
        bets = {"statistic": np.log(1e4), "pvalue": 1e-4, "null_distribution": np.zeros(0)}
        axes = make_result(route="anytime", **bets).plot(Figure()).axes[0]
        assert axes.patches[0].get_width() == pytest.approx(4)
        assert 10 ** axes.lines[0].get_xdata()[0] == pytest.approx(20)


def test_pooled_scores_are_not_drawn_as_signed_differences():
    def labels(result):
        return {axes.get_xlabel() for axes in result.plot(Figure()).axes}

    signed = make_result()
    pooled = replace(
        signed, site_scores=abs(signed.site_scores), pair_scores=abs(signed.pair_scores)
    )
    assert "data − model, in standard deviations (band: ± 2)" in labels(signed) - labels(pooled)


def test_advice_does_not_offer_the_family_that_was_rejected():
    total = Finding("population", (), (), 0.001, 1, 9.0, "variance of the total", 0.52, 0.45)
    result = make_result(findings=(total,), hypothesis="This LatentTrait family.")
    assert "Try a covariate, LatentClass or KPairwise for binary sites." in words(result)


def test_a_model_with_covariates_is_named_by_its_base_and_not_sent_to_refine():
    rows = ts.sample(ts.Ising([[0, 1.0], [1.0, 0]]), 200, rng=0)
    base, age = ts.Independent(np.zeros((2, 2))), np.linspace(-1, 1, 200)[:, None]
    model = ts.Conditional(base, lambda z: 0.01 * z.expand(-1, 2))
    text = words(ts.gof_test(model, rows, covariates=age, rng=0))
    assert "this conditional Independent model" in text
    assert "Let the named pairs depend" in text
    assert "ts.refine adds" not in text
    assert "ts.refine adds" in words(ts.gof_test(base, rows, rng=0))
