"""What every model family must do, checked against enumeration of a small model.

A family's test file subclasses ``ModelContract`` under a name that starts with ``Test``::

    class TestCoins(ModelContract):
        def build(self):
            return Coins(...)

        def log_weight(self, row):
            return ...
"""

import copy
import itertools
import json

import pytest
import torch
from scipy.stats import chi2

from tests.calibration import FALSE_ALARM
from torchstein._support.randomness import make_generator

# One seed faces some hundred checks of this kind across the families.
LEVEL = FALSE_ALARM / 100


def as_in_a_file(value):
    if isinstance(value, dict):
        return {key: as_in_a_file(item) for key, item in value.items()}
    return value.clone() if torch.is_tensor(value) else json.loads(json.dumps(value))


class Enumeration:
    """Every row of a small model, with its probability under ``log_weight``."""

    def __init__(self, model, log_weight):
        rows = list(itertools.product(*map(range, model.cardinalities)))
        self.sizes = model.cardinalities
        self.codes = torch.tensor(rows, device=model.device)
        weights = [float(log_weight(row)) for row in rows]
        self.log_weights = torch.tensor(weights, dtype=torch.float64, device=model.device)
        self.possible = self.log_weights.isfinite()

    def law(self, beta=1.0):
        return (beta * self.log_weights).softmax(0)

    def index(self, codes):
        position = torch.zeros_like(codes[:, 0], dtype=torch.long)
        for site, size in enumerate(self.sizes):
            assert 0 <= codes[:, site].min() <= codes[:, site].max() < size
            position = position * size + codes[:, site]
        return position

    def draw(self, n_rows, generator, beta=1.0):
        picks = torch.multinomial(self.law(beta), n_rows, replacement=True, generator=generator)
        return self.codes[picks].to(torch.int8)

    def conditionals(self):
        """(possible rows, d, q)."""
        rows = self.codes[self.possible]
        shape = (*rows.shape, max(self.sizes))
        logits = self.log_weights.new_full(shape, -torch.inf)
        for site, size in enumerate(self.sizes):
            for state in range(size):
                changed = rows.clone()
                changed[:, site] = state
                logits[:, site, state] = self.log_weights[self.index(changed)]
        return logits.softmax(-1)

    def fit_pvalue(self, codes, beta=1.0):
        """Pearson's test that the rows follow the law, with rare rows pooled."""
        seen = self.index(codes).bincount(minlength=len(self.codes)).double()
        assert not seen[~self.possible].any(), "an impossible row was drawn"
        expected = len(codes) * self.law(beta)
        rare = expected < 10
        statistic = ((seen - expected).square() / expected)[~rare].sum()
        statistic += (seen - expected)[rare].sum().square() / expected[rare].sum().clamp(min=10)
        return chi2.sf(float(statistic), int((~rare).sum()))

    def balance_pvalue(self, before, after):
        """Bowker's test that each transition is as common as its reverse."""
        n = len(self.codes)
        counts = (self.index(before) * n + self.index(after)).bincount(minlength=n * n).view(n, n)
        both = (counts + counts.T).triu(1)
        terms = ((counts - counts.T).square() / both)[both >= 10]
        assert len(terms), "the move changed too few rows to judge"
        return chi2.sf(float(terms.sum()), len(terms))


class ModelContract:
    """The tests. Keep the model to about 64 rows, with couplings of order 1."""

    #: Chains in each test of a move.
    n_chains = 40_000
    #: Whether the family has ``config``, and whether it has parameters.
    saved = True
    trainable = True

    def build(self):
        """A small model, the same on every call."""
        raise NotImplementedError

    def log_weight(self, row):
        """log p up to a constant for a tuple of codes, written without the model's methods."""
        raise NotImplementedError

    @pytest.fixture
    def model(self, device):
        return self.build().to(device, torch.float64)

    @pytest.fixture
    def truth(self, model):
        return Enumeration(model, self.log_weight)

    @pytest.fixture
    def rows(self, truth):
        return truth.codes[truth.possible]

    @pytest.fixture
    def generator(self, device):
        return make_generator(0, "contract", device)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_conditionals_match_enumeration(self, model, truth, rows, dtype, device):
        model = model.to(dtype)
        found = model.conditionals(model.decode(rows))
        assert (found.dtype, found.device.type) == (dtype, device.type)
        assert (model.dtype, model.device.type) == (dtype, device.type)
        torch.testing.assert_close(found.double(), truth.conditionals(), atol=1e-5, rtol=0)

    def test_logits_at_any_sites_and_shortcuts_agree(self, model, rows):
        every = model.all_logits(rows.to(torch.int8)).softmax(-1)
        last = model.n_sites - 1
        for sites in ([last], [last, 0], list(range(last, -1, -1))):
            logits = model.logits(rows, torch.tensor(sites, device=rows.device))
            torch.testing.assert_close(logits.softmax(-1), every[:, sites])
        if model.n_states == 2:
            torch.testing.assert_close(model.log_odds(rows.to(torch.int8)).sigmoid(), every[..., 1])

    def test_log_density_matches_enumeration(self, model, truth):
        found = model.log_density(truth.codes.to(torch.int8))
        torch.testing.assert_close(found.log_softmax(0), truth.law().log(), atol=1e-5, rtol=0)

    def test_factors_if_any_add_up_to_the_log_density(self, model, truth):
        factors = getattr(model, "log_factors", lambda: None)()
        if factors is None:
            return
        total = 0
        for scopes, tables in factors:
            each = torch.arange(len(scopes), device=scopes.device)
            total = total + tables[(each, *truth.codes[:, scopes].unbind(2))].sum(1)
        torch.testing.assert_close(total.log_softmax(0), truth.law().log(), atol=1e-5, rtol=0)

    def test_sites_of_one_colour_ignore_each_other(self, model, truth, rows):
        classes = model.colour_classes()
        assert sorted(torch.cat(classes).tolist()) == list(range(model.n_sites))
        conditionals = truth.conditionals()
        for sites in classes:
            outside = rows.index_fill(1, sites, 0)
            alike = (outside[:, None] == outside).all(-1).int().argmax(1)
            torch.testing.assert_close(conditionals[:, sites], conditionals[alike][:, sites])

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_move_is_stationary_and_reversible(self, model, truth, generator, dtype):
        before = truth.draw(self.n_chains, generator)
        kept = before.clone()
        after = model.to(dtype).move(before, generator)
        assert torch.equal(before, kept)
        assert (after.dtype, after.device) == (before.dtype, before.device)
        assert truth.fit_pvalue(after) > LEVEL
        assert truth.balance_pvalue(before, after) > LEVEL

    def test_jump_is_stationary(self, model, truth, generator):
        before = truth.draw(self.n_chains, generator)
        after = model.jump(before, generator)
        assert after.dtype == before.dtype
        assert truth.fit_pvalue(after) > LEVEL

    def test_versions_are_exchangeable(self, model, truth, generator):
        rows = truth.draw(self.n_chains, generator)
        versions = model.versions(rows, 2, generator).codes
        assert versions.shape == (3, *rows.shape)
        assert torch.equal(versions[0], rows)
        assert truth.fit_pvalue(versions[2]) > LEVEL
        assert truth.balance_pvalue(versions[0], versions[1]) > LEVEL
        # A copy is as far from the row as from another copy.
        excess = (
            (versions[0] != versions[1]).double() - (versions[2] != versions[1]).double()
        ).sum(1)
        assert excess.sum().square() < chi2.isf(LEVEL, 1) * excess.square().sum()

    def test_advance_reaches_the_law(self, model, truth, generator):
        start = model.initial_codes(self.n_chains // 8, generator)
        assert truth.fit_pvalue(model.advance(start, 30, generator)) > LEVEL

    def test_resample_gives_each_row_its_temperature(self, model, truth, generator):
        n = self.n_chains // 4
        start = torch.cat([truth.draw(n, generator, 0.3), truth.draw(n, generator)])
        beta = torch.tensor([0.3, 1.0], dtype=model.dtype, device=model.device)
        end = model.resample(
            start, model.colour_classes() * 2, generator, beta.repeat_interleave(n)
        )
        assert not torch.equal(start, end)
        assert truth.fit_pvalue(end[:n], 0.3) > LEVEL
        assert truth.fit_pvalue(end[n:]) > LEVEL

    def test_moves_depend_on_their_generator_alone(self, model, rows, device):
        state = torch.get_rng_state()
        first, again, other = (
            model.move(rows.repeat(4, 1), make_generator(seed, "contract", device))
            for seed in (0, 0, 1)
        )
        assert torch.equal(first, again)
        assert not torch.equal(first, other)
        assert torch.equal(state, torch.get_rng_state())

    def test_gradients_match_finite_differences(self, model, rows, generator):
        parameters = [value for value in model.parameters() if value.requires_grad]
        assert bool(parameters) == self.trainable

        def loss():
            # The first row counts more, so that no gradient vanishes by symmetry.
            seen = torch.cat([rows[:1].expand(5, -1), rows])
            return model.all_logits(seen).log_softmax(-1).gather(2, seen[..., None]).mean()

        # Nothing that an earlier call kept may go stale, or block the backward pass.
        with torch.inference_mode():
            loss()
            model.move(rows, generator)
        for value in parameters:
            (gradient,) = torch.autograd.grad(loss(), value, materialize_grads=True)
            step = 1e-6 * torch.randn(value.shape, generator=generator, device=value.device)
            value.data += step
            above = loss().item()
            value.data -= 2 * step.double()
            change = above - loss().item()
            assert float(2 * (gradient * step).sum()) == pytest.approx(change, rel=1e-3, abs=1e-12)

    def test_copies_are_the_same_model(self, model, rows):
        copies = [copy.deepcopy(model)]
        if self.saved:
            config = as_in_a_file(model.config())
            copies.append(type(model).from_config(config).to(model.device))
        for twin in copies:
            assert (twin.names, twin.states, twin.dtype) == (model.names, model.states, model.dtype)
            torch.testing.assert_close(twin.all_logits(rows), model.all_logits(rows))
