import pytest
import torch
from torch.nn.functional import dropout

import torchstein as ts
from torchstein.sampling.vetting import vet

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


def pulled_by(matrix):
    def logits(codes, sites):
        field = ((2.0 * codes - 1) @ matrix)[:, sites]
        return torch.stack([-field, field], -1)

    return logits


def watch(model):
    ts.Monitor(model, rng=0).update(ROWS)


@pytest.mark.parametrize("use", [*USES, watch, lambda model: ts.sample(model, 3, sweeps=2)])
def test_conditionals_of_no_joint_law_are_refused(use):
    with pytest.raises(ValueError, match="no joint law: sites '0' and '1'"):
        use(Own(pulled_by(MODEL.couplings.detach().triu())))


def test_conditionals_that_a_fit_pulls_apart_are_refused():
    class Earlier(Own):
        def logits(self, codes, sites):
            return pulled_by(self.matrix.triu(1))(codes, sites)

    start = Earlier(None)
    start.matrix = torch.nn.Parameter(torch.zeros(3, 3))
    with pytest.raises(ValueError, match="no joint law"):
        ts.fit(start, ROWS)


@pytest.mark.parametrize("hook", ["log_density", "all_logits", "log_odds", "_local_fields"])
def test_a_law_changed_in_a_shortcut_alone_is_refused(hook):
    def doubled(self, *arguments):
        return 2 * getattr(ts.Ising, hook)(self, *arguments)

    with pytest.raises(ValueError, match="describe different laws"):
        ts.gof_test(type("Doubled", (ts.Ising,), {hook: doubled}).lattice((3,)), ROWS)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (MODEL.couplings != 0, r"must return None, or two tensors"),
        ((torch.tensor([[0, 1], [1, 2]]), torch.ones(2)), "leaves out sites '0' and '2'"),
    ],
)
def test_wrong_interactions_are_refused(graph, message):
    model = type("Listed", (Own,), {"interactions": lambda self: graph})(MODEL.logits)
    with pytest.raises(ValueError, match=message):
        ts.sample(model, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_true_laws_pass_the_trial(dtype):
    torch.manual_seed(0)
    couplings = torch.randn(300, 300).triu(1)
    zeros = [((i, i + 1), [[0, 1], [0.5, -torch.inf]]) for i in range(9)]
    for family, arguments in [
        (ts.Ising, (couplings + couplings.T, 3 * torch.randn(300))),
        (ts.RBM, (torch.randn(40, 9), torch.randn(40), torch.randn(9))),
        (ts.Ordinal, (MODEL.couplings, [[0, 1], [1, -torch.inf], [2, 0]])),
        (ts.FactorGraph, ([2] * 10, zeros)),
    ]:
        vet(type("Same", (family,), {})(*arguments).to(dtype))
