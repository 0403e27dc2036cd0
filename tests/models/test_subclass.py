"""A subclass that supplies only ``logits`` keeps the contract, and the contract can fail."""

import math

import torch

import torchstein as ts
from tests.models.contract import LEVEL, Enumeration, ModelContract
from torchstein._support.randomness import make_generator


class Crowding(ts.Model):
    """log p(x) = strength · cos(Σx), on sites of two, three and four states."""

    def __init__(self):
        super().__init__(3, states=[range(2), range(3), range(4)])
        self.strength = torch.nn.Parameter(torch.tensor(1.25))

    def logits(self, codes, sites):
        states = torch.arange(4, device=codes.device)
        others = codes.sum(1, keepdim=True) - codes[:, sites]
        logits = self.strength * (others[..., None] + states).to(self.dtype).cos()
        return logits.masked_fill(states >= sites[:, None] + 2, -torch.inf)


class TestMinimalSubclass(ModelContract):
    saved = False

    def build(self):
        return Crowding()

    def log_weight(self, row):
        return 1.25 * math.cos(sum(row))

    def test_a_systematic_sweep_is_stationary_but_not_reversible(self, model, truth, generator):
        before = truth.draw(self.n_chains, generator)
        after = model.resample(before, model.colour_classes(), generator)
        assert truth.fit_pvalue(after) > LEVEL
        assert truth.balance_pvalue(before, after) < LEVEL


def test_a_slightly_wrong_law_is_noticed():
    truth = Enumeration(Crowding(), lambda row: 1.25 * math.cos(sum(row)))
    rows = truth.draw(ModelContract.n_chains, make_generator(0, "contract"), beta=0.9)
    assert truth.fit_pvalue(rows) < LEVEL
