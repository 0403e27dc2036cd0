import gc
import json
import math
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom

import torchstein as ts
from experiments.sizes import base, coverage, draw, largest_errors, planted
from tests.calibration import FALSE_ALARM
from torchstein._support.later import Later
from torchstein.goodness.extent import evidence
from torchstein.goodness.extent.mending import _selected
from torchstein.report import write_report
from torchstein.results.sizes import size_of
from torchstein.results.types import Finding

MODEL = base(6)
TRUTH = planted(MODEL, {(0, 5): 0.8})


def words(result):
    return " ".join(str(result).split())


def judged(model=MODEL, truth=TRUTH, n_rows=3000, **options):
    return ts.gof_test(model, draw(truth, n_rows, 0)[0], rng=0, n_resamples=199, **options)


@pytest.mark.parametrize(("fitted", "group", "n_trials"), [(False, 1, 40), (True, 5, 16)])
def test_intervals_cover_what_enumeration_gives(fitted, group, n_trials):
    found = coverage(n_trials, fitted=fitted, group=group, n_sites=6)
    assert len(found["term 1"]) > n_trials / 2
    for name in ("site", "pair", "triple", "scale", "population", "excess", "term 1"):
        assert sum(found[name]) >= binom.ppf(FALSE_ALARM, len(found[name]), 0.95), name
    assert max(found["pair width"]) < 0.13 * group**0.5


def test_a_large_sample_pins_every_size():
    result, errors = judged(n_rows=60_000), largest_errors(MODEL, TRUTH)
    assert result.error_bounds["pair"] == pytest.approx([errors["pair"]] * 2, abs=0.025)
    assert result.excess_loss == pytest.approx([errors["KL"]] * 2, rel=0.3)
    assert result.findings[0].size == pytest.approx(0.8, abs=0.06)
    chances = ts.exact.probabilities(TRUTH)
    ones = chances @ ts.exact.states(TRUTH).double()
    entropy = torch.special.entr(torch.stack([ones, 1 - ones])).sum()
    gain = float(chances @ ts.exact.probabilities(MODEL).log() + entropy)
    assert result.excess_share == pytest.approx(errors["KL"] / gain, rel=0.2)


def test_a_model_too_large_to_list_is_drawn_from():
    model = ts.Independent(torch.zeros(30))
    rows = ts.sample(planted(model, {(3, 20): 1.2}), 4000, rng=0)
    result, correlation = ts.gof_test(model, rows, rng=0), math.tanh(0.3)
    low, high = result.error_bounds["pair"]
    assert low < correlation < high < low + 0.15
    assert 0 < result.excess_loss[1] < 0.3 * correlation - math.log(math.cosh(0.3))


def test_rows_far_beyond_the_models_own_still_show_a_cost():
    rows = ts.sample(ts.Ising.lattice((3, 6), coupling=0.5, field=0.05), 400, rng=0)
    result = ts.gof_test(ts.Independent(torch.zeros(18)), rows, rng=0, n_resamples=39)
    assert 1 < result.excess_loss[1] < 18 * math.log(2)


def test_a_gross_misfit_shows_a_cost_although_some_rows_look_like_the_models():
    random = np.random.default_rng(0)
    rows = np.where(random.random((600, 96)) < random.random((600, 1)), 1, -1)
    result = ts.gof_test(ts.Independent(torch.zeros(96)), rows, rng=0, n_resamples=19)
    assert result.excess_loss[1] > 1


def test_hundreds_of_right_pairs_do_not_drown_the_cost_of_two_errors():
    model = ts.Ising.lattice((5, 5), coupling=0.2)
    couplings, fields = model.couplings.detach().clone(), model.fields.detach().clone()
    couplings[3, 16] = couplings[16, 3] = 0.25
    fields[7] = -0.25
    rows = ts.sample(ts.Ising(couplings, fields), 1500, rng=0)
    # Each error costs a little under 0.25² / 2 nats.
    assert 0.03 < ts.gof_test(model, rows, rng=0).excess_loss[0] < 0.08


def test_many_errors_too_small_to_name_still_show_a_cost():
    model, noise = base(10), 0.04 * torch.randn(10, 10, generator=torch.Generator().manual_seed(0))
    truth = ts.Ising(model.couplings.detach() + noise.triu(1) + noise.triu(1).T, model.fields.data)
    divergence = largest_errors(model, truth)["KL"]
    assert 0.35 * divergence < judged(model, truth).excess_loss[0] < 1.3 * divergence


def test_a_weak_finding_is_covered_among_the_trials_that_report_it():
    class Rows:
        def point(self, tail):
            return 1.96

    scores = 2.5 + np.random.default_rng(0).normal(size=8000)
    finding = Finding("pair", (0, 1), (), 0.01, 1, 0.0, "", 0.0, 0.0)
    intervals = [
        _selected(score, 1.0, replace(finding, score=score), 45, Rows()).interval
        for score in scores[scores > 3.87]
    ]
    assert np.mean([low <= 2.5 <= high for low, high in intervals]) > 0.95
    assert np.mean(scores[scores > 3.87] - 1.96 <= 2.5) < 0.8
    barely, clearly = (
        _selected(4.0, 1.0, replace(finding, score=4.0, pvalue=p), 45, Rows())
        for p in (0.03, 0.005)
    )
    assert barely.interval[0] == 0 < clearly.interval[0]
    assert "(at most 390, but perhaps near 1)" in size_of(
        replace(finding, _size=Later(lambda: barely))
    )


class TestTolerance:
    def test_a_rejected_model_can_be_close(self):
        result = judged(truth=planted(MODEL, {(0, 5): 0.2}), n_rows=30_000, tolerance=0.1)
        assert (result.pvalue, result.close) == (0.005, True)
        assert "The model is close" in words(result)

    def test_few_rows_and_large_errors_are_told_apart(self):
        few, wrong = judged(truth=MODEL, n_rows=200, tolerance=0.1), judged(tolerance=0.08)
        assert (few.close, wrong.close, judged().close) == (False, False, None)
        assert "More rows could tell" in words(few)
        assert "exceeds 0.08 in a pair's correlation" in words(wrong)

    def test_missing_values_do_not_hide_an_error(self):
        rows = draw(TRUTH, 20_000, 0)[0].astype(float)
        rows[np.random.default_rng(0).random(rows.shape) < 0.4] = np.nan
        result = ts.gof_test(MODEL, rows, rng=0, tolerance=0.15)
        assert result.error_bounds["pair"][1] > largest_errors(MODEL, TRUTH)["pair"] > 0.15
        pair = next(finding for finding in result.findings if finding.sites == (0, 5))
        assert pair.size == pytest.approx(0.8, abs=0.15)

    def test_an_impossible_row_is_never_close(self):
        model = ts.FactorGraph([3, 3], [((0,), torch.tensor([0, 0, -math.inf]))])
        rows = np.vstack([ts.sample(model, 2000, rng=0), [[2, 0]]])
        assert ts.gof_test(model, rows, rng=0, tolerance=0.5).close is False

    @pytest.mark.parametrize("tolerance", [0, -1, math.nan, True, "small"])
    def test_it_is_a_positive_number(self, tolerance):
        with pytest.raises(ValueError, match="tolerance must be a positive number"):
            judged(tolerance=tolerance)


class TestLater:
    def test_sizes_are_those_of_the_model_and_rows_as_tested(self):
        model, rows = base(6), torch.from_numpy(draw(TRUTH, 3000, 0)[0])
        result = ts.gof_test(model, rows, rng=0, n_resamples=199)
        model.weights.data.zero_()
        rows.fill_(1)
        assert result.to_dict() == judged().to_dict()

    def test_a_function_that_has_changed_gives_no_size_rather_than_a_wrong_one(self):
        strength = [0.0]
        model = ts.EnergyModel(lambda x: strength[0] * x.sum(1), 6, states=(-1, 1))
        result = judged(model)
        strength[0] = 1.0
        assert result.error_bounds is None

    def test_a_result_keeps_a_bounded_number_of_rows(self, monkeypatch):
        monkeypatch.setattr(evidence, "MOST_ROWS", 500)
        data = MODEL.encode(draw(MODEL, 20_000, 0)[0])
        alive, result = weakref.ref(data.codes), ts.gof_test(MODEL, data, rng=0)
        whole = ts.gof_test(MODEL, data, rng=0, tolerance=0.1)
        del data
        gc.collect()
        assert alive() is None
        assert result.error_bounds["pair"][1] > 3 * whole.error_bounds["pair"][1]

    def test_pickles_and_json_hold_them(self):
        result = judged()
        values = json.loads(json.dumps(pickle.loads(pickle.dumps(result)).to_dict()))
        assert values["error_bounds"]["pair"] == list(result.error_bounds["pair"])
        assert values["findings"][0]["interval"] == list(result.findings[0].interval)

    def test_a_monitor_has_them_after_the_optimiser_has_stepped(self):
        model = base(6)
        monitor = ts.Monitor(model, rng=0)
        monitor.update(draw(TRUTH, 3000, 0)[0])
        model.weights.data += 1
        assert monitor.compute().error_bounds == judged().error_bounds


class TestFindings:
    @pytest.mark.parametrize(("beta", "word"), [(1.4, "too hot"), (0.6, "too cold")])
    def test_a_wrong_temperature_is_named_and_measured(self, beta, word):
        model = base(10)
        result = judged(model, ts.Tempered(model, beta), 6000)
        scale = next(finding for finding in result.findings if finding.kind == "scale")
        assert 1 + scale.size == pytest.approx(beta, abs=0.07)
        assert word in words(result)
        assert "Tempered" in words(result)

    def test_a_term_that_only_the_margins_call_for_is_sized_by_them(self):
        from torchstein.goodness.extent.mending import finding_sizes
        from torchstein.goodness.extent.moments import law_of
        from torchstein.goodness.rows import Rows

        model = ts.Ising.lattice((4,), coupling=2.0)
        rows = Rows.of(model, model.encode([[1] * 4] * 800 + [[-1] * 4] * 200), True)
        held = evidence.Evidence.of(rows, rows, 0, whole=True)
        found = [Finding("site", (0,), (), 0.001, 1, 19.0, "", 0.8, 0.5)]
        with torch.no_grad():
            (size,) = finding_sizes(model, held, found, lambda: law_of(model, held), family=False)
        assert size.estimate == pytest.approx(math.log(4), abs=0.01)
        assert 1.1 < size.interval[0] < size.interval[1] < 1.7

    def test_cells_of_one_pair_are_one_finding(self):
        model = ts.Independent(torch.zeros(4, 5))
        truth = ts.Tilted(model, [(0, 2)] * 3, [1.5, 1.2, -2], codes=[(0, 0), (3, 1), (4, 4)])
        result = ts.gof_test(model, ts.sample(truth, 6000, rng=0), rng=0)
        (pair,) = (finding for finding in result.findings if finding.sites == (0, 2))
        assert {((0, 0), 1), ((3, 1), 1)} <= set(pair.cells)
        assert "also off at 3, 1 (more)" in words(result)

    def test_a_strong_pair_does_not_hide_weaker_ones_in_grouped_rows(self):
        model, pairs = ts.Ising.lattice((4, 4), coupling=0.2), [(0, 10), (3, 9), (5, 15)]
        truth = ts.Tilted(model, pairs, [3, 1, 1], centres=torch.full((16, 2), 0.5))
        rows = ts.sample(truth, 3000, rng=0)
        result = ts.gof_test(model, rows, groups=np.arange(3000) // 5, rng=0, n_resamples=199)
        assert {finding.sites for finding in result.findings} == set(pairs)

    def test_a_finding_that_rests_on_one_row_names_it(self):
        from torchstein.goodness.extent.cells import with_lone_row
        from torchstein.goodness.rows import Rows

        model, table = ts.Independent(torch.full((3,), -3.0)), -np.ones((500, 3))
        finding = Finding("triple", (0, 1, 2), (), 0.01, 1, 5.0, "", 0.002, 0.0)
        for rows, named in (([41], (41,)), ([41, 300], ())):
            table[rows] = 1
            held = Rows.of(model, model.encode(table), True)
            assert with_lone_row(finding, model, held).rows == named

    def test_the_senates_numbers_agree(self, shared):
        votes = pd.read_csv(shared / "data/senate/s109.csv")
        model = ts.fit(ts.Ising, votes, rng=0)
        finding = ts.gof_test(model, votes, rng=0, independent=True, n_resamples=39).findings[0]
        spread = math.sqrt(finding.expected * (1 - finding.expected) / len(votes))
        assert 0.5 < (finding.observed - finding.expected) / spread / finding.score < 2


def test_a_verdict_that_does_not_reject_says_what_it_ruled_out():
    assert "no error exceeds 0.0" in words(judged(truth=MODEL))


def test_a_family_that_passes_does_not_vouch_for_a_poor_fit():
    rows = draw(MODEL, 3000, 0)[0]
    shrunk, plain = (judged(ts.fit(ts.Ising, rows, l2=l2), MODEL) for l2 in (2.0, None))
    assert "this fit's error is 0.1" in words(shrunk)
    assert "this fit's error" not in words(plain)


def test_the_report_has_the_network_the_sizes_and_the_methods(tmp_path):
    write_report(result := judged(), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"odds ratio × {math.exp(result.findings[0].size):.3g}<br>(" in page
    for part in ("The largest errors", "Besag and Clifford, 1989", "Biometrika"):
        assert part in page
    assert "Hemerik" not in page
    from matplotlib.figure import Figure

    texts = [text.get_text() for text in result.plot_network(Figure()).axes[0].texts]
    assert sorted(texts) == sorted([*MODEL.names, "1"])
