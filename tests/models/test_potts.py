import itertools

import numpy as np
import pytest
import torch

import torchstein as ts
from tests.models.contract import ModelContract

RANDOM = np.random.default_rng(0)
UPPER = 0.7 * RANDOM.normal(size=(3, 3, 3, 3)) * np.triu(np.ones((3, 3)), 1)[..., None, None]
FIELDS = 0.5 * RANDOM.normal(size=(3, 3))
WIDE_BLOCKS, WIDE_FIELDS = 0.7 * RANDOM.normal(size=(2, 9, 9)), 0.5 * RANDOM.normal(size=(3, 9))


class TestDense(ModelContract):
    def build(self):
        return ts.Potts(UPPER + UPPER.transpose(1, 0, 3, 2), FIELDS, names="xyz", states="abc")

    def log_weight(self, row):
        pairs = sum(UPPER[i, j, row[i], row[j]] for i, j in itertools.combinations(range(3), 2))
        return pairs + FIELDS[range(3), row].sum()


class TestWithoutKernels(TestDense):
    @pytest.fixture(autouse=True)
    def _as_if_on_a_gpu(self, monkeypatch):
        monkeypatch.setenv("TORCHSTEIN_COMPILED", "0")


class TestGraphWithUnequalSites(ModelContract):
    def build(self):
        fields = np.where(np.arange(9) < np.array([[2], [9], [3]]), WIDE_FIELDS, -np.inf)
        return ts.Potts(WIDE_BLOCKS, fields, edges=[(0, 1), (2, 1)])

    def log_weight(self, row):
        a, b, c = row
        return WIDE_BLOCKS[0, a, b] + WIDE_BLOCKS[1, c, b] + WIDE_FIELDS[range(3), row].sum()


def test_the_upper_blocks_alone_will_do():
    found = ts.Potts(UPPER, FIELDS).couplings.detach()
    np.testing.assert_array_equal(found, UPPER + UPPER.transpose(1, 0, 3, 2))


@pytest.mark.parametrize("edges", [[], [(0, 29_999)]])
def test_a_large_sparse_model_needs_no_dense_table(edges, device):
    blocks = torch.eye(5).expand(len(edges), 5, 5)
    model = ts.Potts(blocks, torch.zeros(30_000, 5), edges=edges).to(device)
    logits = model.all_logits(torch.full((2, 30_000), 3, device=device))
    assert logits.sum() == logits[:, [0, -1], 3].sum() == 4 * len(edges)


def test_blank_takes_the_states_and_the_graph():
    data = ts.as_data([["a", "x", "p"], ["b", "y", "q"], ["c", "x", "q"]])
    model = ts.Potts.blank(data, torch.tensor([[0, 2]]))
    assert (model.cardinalities, model.edges.tolist()) == ((3, 2, 2), [[0, 2]])
    assert model.conditionals(data)[0, 1].tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("couplings", "fields", "message"),
    [
        (UPPER + UPPER.transpose(1, 0, 2, 3), FIELDS, "symmetric"),
        (UPPER[0], FIELDS, "couplings must have shape"),
        (UPPER, FIELDS[:2], "couplings must have shape"),
        (UPPER, np.where(np.eye(3, k=-2), -np.inf, 0), "-inf only after a site's last state"),
    ],
)
def test_bad_parameters_are_refused(couplings, fields, message):
    with pytest.raises(ValueError, match=message):
        ts.Potts(couplings, fields)


def test_blocks_on_the_diagonal_are_no_part_of_the_law():
    full = UPPER + UPPER.transpose(1, 0, 3, 2) + np.eye(3)[..., None, None] * FIELDS
    assert torch.equal(ts.Potts(full, FIELDS)([[0, 2, 1]]), ts.Potts(UPPER, FIELDS)([[0, 2, 1]]))
