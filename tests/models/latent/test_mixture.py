import copy

import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from tests.models.latent.test_classes import PROBABILITIES, SHARES
from tests.models.latent.test_trait import INTERCEPTS, SLOPES
from torchstein._support.randomness import make_generator
from torchstein.fitting.family import refit_many
from torchstein.fitting.flat import assign, flat_gradient, flatten
from torchstein.fitting.losses import Rows

MODELS = {
    "graded": lambda: ts.LatentTrait(SLOPES * 2, INTERCEPTS * 2),
    "rasch": lambda: ts.LatentTrait(1.2, [-1.0, -0.5, 0.0, 0.5, 1.0]),
    "classes": lambda: ts.LatentClass(SHARES, [table * 2 for table in PROBABILITIES]),
}


@pytest.fixture(params=MODELS)
def model(request, device):
    return MODELS[request.param]().to(device)


def holed_sets(model, n_sets, n_rows):
    generator = make_generator(0, "sets", model.device)
    codes = model.draw(n_sets * n_rows, generator).view(n_sets, n_rows, -1)
    codes[:, ::3, 1] = codes[:, ::5, 2] = -1
    return codes, generator


def test_the_loss_is_the_likelihood_of_each_set(model):
    codes, generator = holed_sets(model.double(), 3, 40)
    like = {"generator": generator, "device": model.device, "dtype": torch.float64}
    shares = torch.rand(3, 40, **like).softmax(1)
    points = flatten(model) + torch.randn(3, flatten(model).shape[1], **like)
    values, gradients = model.fast_loss(Rows(codes, shares))(points)
    for k, point in enumerate(points):
        assign(moved := copy.deepcopy(model), point)
        value = -shares[k] @ moved.log_density(codes[k])
        torch.testing.assert_close(values[k], value)
        torch.testing.assert_close(gradients[k], flat_gradient(value, moved)[0])


def test_refits_side_by_side_reach_each_maximum(model):
    codes, generator = holed_sets(model, 3, 600)
    for fit, rows in zip(refit_many(model, codes, generator), codes, strict=True):
        data = ts.Data(rows, model.names, model.states, (True,) * model.n_sites)
        best = ts.fit(model, data, rng=0).recipe.report["log_likelihood"]
        assert fit.log_density(rows).sum().item() == pytest.approx(best, abs=0.05)


def test_missing_values_are_drawn_given_the_rest_of_their_row(model):
    generator = make_generator(0, "gaps", model.device)
    rows = model.draw(20_000, generator)
    holed = rows.clone()
    holed[:, 0] = -1
    filled = model.fast_impute(holed, generator)
    assert filled[:, 1:].equal(rows[:, 1:])
    chances = model.all_logits(rows)[:, 0].softmax(1)[:, 0].detach()
    terms = ((filled[:, 0] == 0).float() - chances) * (chances - chances.mean())
    assert terms.sum().abs() < 4 * terms.norm()


def test_weights_act_as_counts_do(model):
    rows = ts.sample(model, 500, rng=0)
    counts = 1 + torch.arange(500) % 3
    first, second = (ts.fit(model, rows, rng=0, **{how: counts}) for how in ("weights", "counts"))
    torch.testing.assert_close(
        first.conditionals(rows), second.conditionals(rows), atol=0.01, rtol=0
    )


def test_a_saved_fit_is_the_same_fit(model, tmp_path):
    fitted = ts.fit(model.double(), ts.sample(model, 200, rng=0), rng=0)
    ts.save(fitted, tmp_path / "model.safetensors")
    loaded = ts.load(tmp_path / "model.safetensors")
    assert flatten(loaded).equal(flatten(fitted).cpu())
    assert (loaded.recipe, loaded.states, str(loaded)) == (fitted.recipe, model.states, str(model))


@pytest.mark.parametrize("options", [{"l1": 0.1}, {"graph": torch.ones(2, 2)}])
@pytest.mark.parametrize("family", [ts.LatentTrait, ts.LatentClass])
def test_there_are_no_edges_to_choose(family, options):
    with pytest.raises(ValueError, match=r"no (edges|graph)"):
        ts.fit(family, [[0, 1], [1, 0], [1, 1]], **options)


def test_the_family_test_holds_its_level():
    truth, pvalues = MODELS["rasch"](), []
    for seed in range(40):
        rows = ts.sample(truth, 300, rng=seed)
        model = ts.fit(truth, rows, rng=seed)
        pvalues.append(ts.gof_test(model, rows, n_resamples=19, rng=seed).pvalue)
    assert_level(pvalues)
