import math

import pytest
import torch

import torchstein as ts
from tests.models.contract import ModelContract
from torchstein.fitting.flat import flatten
from torchstein.fitting.losses import Loss, merged_rows, pseudolikelihood_loss
from torchstein.models.tilt.folding import equivalent


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def ising(d=4, family=ts.Ising, **options):
    upper = 0.4 * noise(d, d).triu(1)
    return family(upper + upper.T, 0.3 * noise(d, seed=1), **options)


def potts():
    fields = 0.5 * noise(3, 3)
    fields[2, 2] = -math.inf
    return ts.Potts(0.5 * noise(2, 3, 3), fields, edges=[(0, 1), (1, 2)])


def constrained():
    never_both = torch.tensor([[0.0, 0.4], [0.0, -math.inf]], dtype=torch.float64)
    return ts.FactorGraph([2] * 4, [((1, 0), never_both), ((1, 2, 3), noise(2, 2, 2))])


def counted():
    return ising(family=ts.KPairwise, potential=[0, 0.5, -0.3, 0.2, 1])


class TiltContract(ModelContract):
    n_chains = 8000

    def base_weight(self, row):
        return self.base().log_density(torch.tensor([row])).item()


class TestTemperedIsing(TiltContract):
    base, beta = staticmethod(ising), 1.7

    def build(self):
        return ts.Tempered(self.base(), self.beta)

    def log_weight(self, row):
        weight = self.base_weight(row)
        return self.beta * weight if weight > -math.inf else weight


class TestHardZerosStayAtANegativeTemperature(TestTemperedIsing):
    base, beta = staticmethod(constrained), -0.6


class TestTemperedWithoutFactors(TestTemperedIsing):
    base, beta = staticmethod(counted), 0.7


class TestPairsOnIsing(TiltContract):
    base, sites, codes = staticmethod(ising), ((3,), (2, 0), (0, 2)), ((1,), (0, 1), (1, 1))

    def build(self):
        base = self.base()
        centres = torch.full((base.n_sites, base.n_states), 0.25)
        return ts.Tilted(base, self.sites, [0.5, -1, 1.5], codes=self.codes, centres=centres)

    def log_weight(self, row):
        return self.base_weight(row) + sum(
            size * math.prod((row[i] == a) - 0.25 for i, a in zip(*term, strict=True))
            for size, *term in zip([0.5, -1, 1.5], self.sites, self.codes, strict=True)
        )


class TestPairsOnPotts(TestPairsOnIsing):
    base, sites, codes = staticmethod(potts), ((0,), (2, 0), (1, 2)), ((2,), (1, 2), (0, 1))


class TestTriplesOnPotts(TestPairsOnPotts):
    sites, codes = ((0,), (2, 0), (1, 2, 0)), ((2,), (1, 2), (0, 1, 1))


class TestTermsWithoutFactors(TestPairsOnIsing):
    base = staticmethod(counted)


def test_a_tilt_that_stays_in_its_family_moves_as_that_family_and_follows_its_parameters():
    model = ts.Tilted(ts.Ising.lattice((3, 3)), [(0, 4)], [1.0])
    assert type(equivalent(model)) is ts.Ising
    model.sizes.data.fill_(2.0)
    assert equivalent(model).couplings[0, 4].item() == pytest.approx(0.5)


@pytest.mark.parametrize("base", [ising, potts, counted, constrained])
@pytest.mark.parametrize("tilt", [ts.Tempered, lambda base: ts.Tilted(base, [(0, 1, 2)], [0.5])])
def test_the_loss_of_many_sets_equals_the_general_one(base, tilt):
    model = tilt(base())
    codes = model.encode(ts.exact.sample(model, 150, rng=0)).codes.view(3, 50, -1)
    rows, point = merged_rows(codes), flatten(model)
    points = point + 0.1 * noise(3, point.shape[1])
    found = pseudolikelihood_loss(model, rows)(points)
    torch.testing.assert_close(found, Loss(model, rows)(points))


def test_a_fit_learns_the_terms_and_the_base_and_survives_a_file(tmp_path):
    truth = ts.Tilted(ising(5, names="abcde"), ["abc", "cde"], [1.0, -1.0])
    rows = ts.sample(truth, 20_000, rng=0)
    start = ts.Tilted(ts.fit(ts.Ising, rows), [(0, 1, 2), (2, 3, 4)])
    fitted = ts.fit(start, rows)
    assert fitted.terms["size"].tolist() == pytest.approx([1, -1], abs=0.3)
    assert fitted.terms["sites"].tolist() == [(0, 1, 2), (2, 3, 4)]
    ts.save(fitted, tmp_path / "model")
    result = ts.gof_test(ts.load(tmp_path / "model"), rows, rng=0)
    assert (result.question, result.pvalue > 0.01) == ("family", True)
    assert ts.gof_test(start.base, rows, rng=0).pvalue <= 0.01


def test_a_temperature_alone_is_fitted_and_cannot_mend_other_errors(tmp_path):
    base = ts.Ising.lattice((3, 3), coupling=0.1)
    rows = ts.exact.sample(ts.Ising.lattice((3, 3), coupling=0.25), 3000, rng=0)
    ts.save(ts.fit(ts.Tempered(base), rows), tmp_path / "model")
    fitted = ts.load(tmp_path / "model")
    assert fitted.beta.item() == pytest.approx(2.5, abs=0.15)
    assert torch.equal(fitted.base.weights, base.weights)
    assert base.weights.requires_grad
    assert ts.gof_test(fitted, rows, rng=0).pvalue > 0.01
    biased = ts.exact.sample(ts.Ising.lattice((3, 3), coupling=0.25, field=0.1), 3000, rng=0)
    assert ts.gof_test(fitted, biased, refit=True, rng=0).pvalue <= 0.01


@pytest.mark.parametrize("term", [(), (0, 0), (9,), ("z",)])
def test_a_term_needs_distinct_sites_of_the_model(term):
    with pytest.raises(ValueError, match="distinct sites"):
        ts.Tilted(ising(), [term])
