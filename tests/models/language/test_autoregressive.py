import itertools
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torchstein as ts
from tests.calibration import assert_level
from tests.models.contract import LEVEL, Enumeration
from torchstein._support.randomness import make_generator


class Chain(nn.Module):
    """A Markov chain. Some states leave a wide choice and others a narrow one."""

    def __init__(self, size, spread=1.0, penalty=0.0):
        super().__init__()
        table = torch.randn(size + 1, size, generator=torch.Generator().manual_seed(0))
        self.table = nn.Parameter(spread * table * torch.linspace(0.5, 3, size + 1)[:, None])
        self.penalty = penalty

    def forward(self, codes):
        before = torch.cat([torch.full_like(codes[:, :1], -1), codes[:, :-1]], 1)
        if not self.penalty:
            return self.table[before]
        shown = nn.functional.one_hot(codes, self.table.shape[1])
        return self.table[before] - self.penalty * (shown.cumsum(1) > shown)


def chain(size=6, n_sites=12, penalty=0.0, **options):
    return ts.Autoregressive(Chain(size, penalty=penalty), n_sites, states=size, **options)


def test_density_draws_and_conditionals_match_enumeration(device):
    model = chain(3, 4).to(device)
    table = model.next_logits.table.detach().log_softmax(1)
    truth = Enumeration(
        model, lambda row: sum(table[a, b] for a, b in itertools.pairwise((-1, *row)))
    )
    torch.testing.assert_close(model.log_density(truth.codes), truth.law().log(), atol=1e-5, rtol=0)
    assert truth.fit_pvalue(ts.sample(model, 20_000, rng=0).long()) > LEVEL
    found = model.conditionals(truth.codes).double()
    torch.testing.assert_close(found, truth.conditionals(), atol=1e-5, rtol=0)


def test_likelihood_counts_only_what_was_drawn():
    model = chain()
    table = model.next_logits.table.detach().log_softmax(1)
    short = ts.log_likelihood(model, [[1, 2, 3], [4]])
    assert short.exact
    assert 2 * short.value == pytest.approx(table[-1, 1] + table[1, 2] + table[2, 3] + table[-1, 4])
    for rows, prompts in [([1, 2, 3], 2), ([[1, 2, 3]], [1, 2]), ([[3], [3]], [[1, 2], [2]])]:
        assert ts.log_likelihood(model, rows, prompts=prompts).value == pytest.approx(table[2, 3])


def test_strings_of_letters_are_sequences():
    model = ts.Autoregressive(Chain(4), 5, states=list("ACGT"))
    assert torch.equal(model.encode(["ACG", "TTTTT"]).codes[1], torch.full((5,), 3))
    assert ts.log_likelihood(model, ["ACG"]).value == ts.log_likelihood(model, list("ACG")).value


@pytest.mark.parametrize(("n_rows", "options"), [(1, {}), (3, {"top_p": 0.9}), (40, {"top_k": 4})])
def test_sequences_that_stop_at_a_token_hold_the_level(n_rows, options):
    model = chain(**options)
    rows = ts.sample(model, 200 * n_rows, rng=0)
    ended = (rows == 0).cumsum(1) > (rows == 0).long()
    data = model.encode(rows.masked_fill(ended, torch.nan))
    pvalues = [
        ts.gof_test(model, data.take(own), n_resamples=99, independent=True, rng=k).pvalue
        for k, own in enumerate(torch.arange(len(rows)).split(n_rows))
    ]
    assert_level(pvalues, uniform=n_rows > 3, slack=1.2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": 0.9}, "a temperature near 0.9"),
        ({"temperature": 1.5}, "a temperature near 1.5"),
        ({"top_k": 50}, "a tail cut near rank 50"),
        ({"top_p": 0.9}, "a tail cut near top-p 0.9"),
        ({"temperature": 0.7, "top_k": 20}, "a temperature near 0.7 with a tail cut near rank 20"),
        ({"penalty": 1.0}, "a penalty on repeats, near 1 off their logits"),
    ],
)
def test_findings_name_the_cause(options, cause):
    rows = ts.sample(chain(120, 20, **options), 300, rng=0)
    result = ts.gof_test(chain(120, 20), rows, rng=0)
    assert result.pvalue == 0.001
    assert result.findings[0].description.endswith(f"; the likely cause is {cause}")
    assert "approximate" in result.hypothesis


def test_a_misfit_that_no_decoder_explains_gets_no_cause():
    other = chain(120, 20)
    other.next_logits.table.data[:, 7] += 2
    found = ts.gof_test(chain(120, 20), ts.sample(other, 300, rng=0), rng=0).findings[0]
    assert (found.description, found.direction) == ("the count of 7", 1)


def test_a_tail_that_is_never_seen_counts_in_full():
    # The model keeps 30 tokens in 50 of 64 states with chance (50 / 64)³⁰ = 0.0006.
    logits = torch.linspace(0.01, 0, 64)
    model, cut = (
        ts.Autoregressive(lambda codes: logits.expand(*codes.shape, 64), 15, 64, top_k=k)
        for k in (None, 50)
    )
    results = [ts.gof_test(model, ts.sample(cut, 2, rng=k), rng=k) for k in range(20)]
    assert sum(result.pvalue <= 0.05 for result in results) >= 18
    assert sum("a tail cut near" in " ".join(str(result).split()) for result in results) >= 15


def test_one_long_sequence_is_enough():
    row = ts.sample(chain(6, 400, temperature=0.6), 1, rng=0)[0]
    assert ts.gof_test(chain(6, 400), row, rng=0).pvalue <= 0.01


def test_only_tokens_well_beyond_a_cut_are_impossible():
    logits = torch.tensor([1.0, 0.5, 0.0, -0.01, -2.0])
    for cut in ({"top_k": 3}, {"top_p": 0.8}):
        model = ts.Autoregressive(lambda codes: logits.expand(*codes.shape, 5), 4, 5, **cut)
        assert set(ts.sample(model, 200, rng=0).unique().tolist()) == {0, 1, 2}
        assert ts.gof_test(model, [[0, 1, 3, 0], [0, 2, 0, 1]], rng=0).pvalue > 0.05
        (found,) = ts.gof_test(model, [[0, 1, 3, 0], [0, 4, 0, 1]], rng=0).findings
        assert (found.kind, found.rows) == ("impossible", (1,))
        assert ts.gof_test(model, [[4, 1, 0, 0]], prompts=1, rng=0).pvalue > 0.05


def test_prompts_are_not_tested_by_any_entry():
    model = chain()
    rows = ts.sample(model, 3000, rng=0)
    rows = rows[rows[:, 0] == rows[:, 0].long().bincount().argsort()[-2]][:300]
    for prompts, rejected in [(None, True), (1, False), (rows[0, :1], False)]:
        monitor = ts.Monitor(model, rng=0)
        for batch in rows.split(70):
            monitor.update(batch, prompts=prompts)
        assert (monitor.compute().pvalue <= 0.01) == rejected
        assert (ts.gof_test(model, rows, prompts=prompts, rng=0).pvalue <= 0.01) == rejected
        with pytest.raises(AssertionError) if rejected else nullcontext():
            ts.assert_follows(model, lambda n: rows, prompts=prompts, max_rows=len(rows), rng=0)
    with pytest.raises(ValueError, match="prompts= is for"):
        ts.gof_test(ts.Independent([0.0]), [[1]], prompts=1)


def test_bets_are_fair_though_the_sampler_stops_when_it_is_ahead():
    coins = ts.Autoregressive(lambda codes: torch.zeros(*codes.shape, 2), 40)
    rows = ts.sample(coins, 6000, rng=0)
    ahead = ((2 * rows - 1).cumsum(1) > 0).cumsum(1)
    data = coins.encode(rows.masked_fill(ahead.cumsum(1) > 1, torch.nan))
    generator = make_generator(0, "test")

    def won(ones):
        return ones.softmax(-1)[..., 0] * ones.shape[-1]

    # Whole rows beat their copies, so bets on them would not be fair.
    heads = coins.versions(data.codes, 7, generator).summaries["token"][..., 1]
    assert won(heads.T).mean() > 1 + 4 * won(heads.T).std() / len(rows) ** 0.5
    sums, sizes = coins.steps(data.codes, 7, generator)
    assert sizes.sum() == (data.codes < 2).sum()
    assert won(sums["token"][1] / sizes[:, None].sqrt()).mean() == pytest.approx(1, abs=0.05)
    assert ts.assert_follows(coins, data, false_alarm=0.01, rng=0).route == "anytime"


def test_a_fit_finds_the_chain():
    truth = chain(3, 8)
    start = ts.Autoregressive(Chain(3, spread=0), 8, states=3)
    rows = [row[: 2 + k % 7] for k, row in enumerate(ts.sample(truth, 2000, rng=0).tolist())]
    fitted = ts.fit(start, rows, rng=0, epochs=10, lr=0.1)
    found, wanted = (model.next_logits.table.softmax(1) for model in (fitted, truth))
    torch.testing.assert_close(found, wanted, atol=0.05, rtol=0)
    assert "held-out" in ts.gof_test(fitted, rows, rng=0).obstacle
    assert not start.next_logits.table.any()
    assert ts.gof_test(fitted, ts.sample(truth, 100, rng=1), rng=0).pvalue > 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.sample(ts.Autoregressive(nn.Embedding(3, 3), 5, 3), 1), "shift it right"),
        (lambda: ts.sample(ts.Autoregressive(Chain(4), 5, 3), 1), r"shape \(7, 5, 3\)"),
        (lambda: chain().encode([[1, None, 2]]), "goes on after a missing value"),
        (lambda: ts.gof_test(chain(), [[1, 2]], prompts=2), "no tokens"),
        (lambda: ts.gof_test(chain(), [[1], [2], [3]], prompts=[[1], [2]]), "2 entries for 3"),
        (lambda: chain(top_p=0), "top_p must be"),
        (lambda: chain(temperature=0), "temperature must be"),
        (lambda: type("Mine", (ts.Autoregressive,), {"logits": None}), "overrides logits"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
