import pytest
import torch
from torch.nn.functional import dropout

import torchstein as ts

MODEL = ts.Ising.lattice((3,))
ROWS = ts.sample(MODEL, 20, rng=0)
USES = [
    lambda model: ts.gof_test(model, ROWS, rng=0),
    lambda model: ts.sample(model, 3, rng=0),
    lambda model: ts.fit(model, ROWS, rng=0),
    lambda model: ts.compare({"a": model, "b": MODEL}, ROWS, rng=0),
    lambda model: ts.bound(model, model),
]


class Own(ts.Model):
    def __init__(self, function, states=(-1, 1)):
        super().__init__(3, states=states)
        self.function = function

    def logits(self, codes, sites):
        return self.function(codes, sites)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("use", USES)
def test_a_diverged_model_is_refused(use, value):
    model = ts.Ising.lattice((3,))
    model.fields.data[2] = value
    with pytest.raises(ValueError, match=r"fields.*diverged"):
        use(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Own(lambda codes, sites: MODEL.all_logits(codes)), r"not \(16, 3, 2\)"),
        (Own(lambda codes, sites: MODEL.log_odds(codes)[:, sites]), r"not \(16, 1\)"),
        (Own(lambda codes, sites: torch.eye(2)[codes[:, sites]]), "other sites alone"),
        (Own(lambda codes, sites: dropout(MODEL.logits(codes, sites) + 1)), "eval"),
        (
            Own(lambda codes, _: torch.zeros(len(codes), 1, 3), [range(3), range(2), range(3)]),
            "-inf beyond the 2 states of site '1'",
        ),
    ],
)
@pytest.mark.parametrize("use", USES)
def test_logits_that_are_no_conditionals_are_refused(use, model, message):
    with pytest.raises(ValueError, match=message):
        use(model)
