"""A change to a model takes effect everywhere, or raises."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization

import torchstein as ts

CHAIN = torch.tensor([[0, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0]])
DERIVED = [
    (ts.Ising(CHAIN), "couplings"),
    (ts.Potts(torch.ones(3, 3, 2, 2)), "couplings"),
    (ts.Ordinal(CHAIN, torch.ones(3, 2)), "couplings"),
    (ts.Ordinal(CHAIN, torch.ones(3, 2)), "thresholds"),
    (ts.KPairwise(CHAIN, potential=[0, 1, 0, 2]), "potential"),
]


class Halved:
    def logits(self, codes, sites):
        return super().logits(codes, sites) / 2


class Plain(ts.Ising):
    pass


@pytest.mark.parametrize("family", [ts.Ising, ts.KPairwise, Plain])
def test_a_mixin_changes_the_law_everywhere(family):
    mixed = type("Mixed", (Halved, family), {})
    model, same = type("Child", (mixed,), {})(CHAIN), ts.Ising(CHAIN / 2)
    torch.testing.assert_close(ts.exact.probabilities(model), ts.exact.probabilities(same))
    rows = ts.sample(model, 2000, rng=0)
    assert ts.gof_test(model, rows, rng=0).pvalue > 0.01
    assert ts.gof_test(same, rows, rng=0).pvalue > 0.01
    assert ts.gof_test(family(CHAIN), rows, rng=0).pvalue == 0.001


def test_the_law_cannot_be_replaced_on_an_instance():
    with pytest.raises(ValueError, match="subclass of Ising"):
        ts.Ising(CHAIN).logits = ts.Ising(-CHAIN).logits


def test_a_parametrization_is_sampled_fitted_and_penalised():
    class Tied(torch.nn.Module):
        def forward(self, weights):
            return weights.mean().expand_as(weights)

    start = register_parametrization(ts.Ising(CHAIN), "weights", Tied())
    rows = ts.sample(start, 4000, rng=0)
    assert ts.gof_test(ts.Ising((1 - torch.eye(3)) / 3), rows, rng=0).pvalue > 0.01
    assert ts.fit(start, rows).weights.tolist() == pytest.approx([1 / 3] * 3, abs=0.03)
    assert ts.fit(start, rows, l2=100).weights.abs().max() < 0.02


@pytest.mark.parametrize(("model", "name"), DERIVED)
@pytest.mark.parametrize(
    "edit",
    [
        lambda values: values.__setitem__(1, 0.7),
        lambda values: values[1:][0].zero_(),
        lambda values: values.data.mul_(2),
        lambda values: values.__imul__(2),
        lambda values: setattr(values, "data", values * 2),
        lambda values: torch.nn.init.normal_(values),
        lambda values: torch.neg(values, out=values),
    ],
)
def test_edits_that_would_be_lost_raise(model, name, edit):
    with torch.no_grad(), pytest.raises(ValueError, match=f"{name} is built afresh"):
        edit(getattr(model, name))


@pytest.mark.parametrize(("model", "name"), DERIVED)
def test_derived_values_are_otherwise_ordinary_tensors(model, name):
    values, file = getattr(model, name), io.BytesIO()
    assert np.asarray(values).tolist() == values.tolist()
    assert repr(values).startswith("tensor(")
    assert type(values.clone().zero_()) is type(torch.cat([values, values])) is torch.Tensor
    gradients = torch.autograd.grad(values.square().sum(), model.parameters(), allow_unused=True)
    assert any(part is not None and part.any() for part in gradients)
    torch.save(values, file)
    assert torch.load(io.BytesIO(file.getvalue())).equal(values)


def test_pandas_reads_couplings_and_fields():
    model = copy.deepcopy(ts.Ising(CHAIN, [1, 2, 3])).double()
    assert pd.DataFrame(model.couplings).to_numpy().tolist() == CHAIN.tolist()
    assert pd.Series(model.fields).tolist() == [1, 2, 3]


def test_sparse_couplings_are_guarded_too():
    model = ts.Ising.lattice((70, 70))
    assert "periodic=True" in repr(model)
    assert model.couplings.is_sparse
    assert ts.Ising(model.couplings).edges.equal(model.edges)
    with pytest.raises(ValueError, match="built afresh"):
        model.couplings.mul_(2)
