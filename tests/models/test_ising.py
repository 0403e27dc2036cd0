import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import torchstein as ts
from tests.models.contract import ModelContract

COUPLINGS = np.array(
    [[0, 0.7, -0.4, 0.3], [0.7, 0, 0.5, -0.6], [-0.4, 0.5, 0, 0.2], [0.3, -0.6, 0.2, 0]]
)
PATH = np.triu(np.tril(COUPLINGS, 1), -1)
FIELDS = np.array([0.3, -0.2, 0.1, 0.4])


def log_weight(couplings, row):
    spins = 2 * np.array(row) - 1
    return spins @ couplings @ spins / 2 + FIELDS @ spins


class TestDense(ModelContract):
    def build(self):
        return ts.Ising(COUPLINGS, FIELDS, names="abcd", states=("no", "yes"))

    def log_weight(self, row):
        return log_weight(COUPLINGS, row)


class TestWithoutKernels(TestDense):
    @pytest.fixture(autouse=True)
    def _as_if_on_a_gpu(self, monkeypatch):
        monkeypatch.setenv("TORCHSTEIN_COMPILED", "0")


class TestSparse(ModelContract):
    @pytest.fixture(autouse=True)
    def _as_if_large(self, monkeypatch):
        monkeypatch.setattr(ts.Ising, "_is_dense", lambda self: False)

    def build(self):
        return ts.Ising(scipy.sparse.csr_array(PATH), FIELDS)

    def log_weight(self, row):
        return log_weight(PATH, row)


class TestFromBinary(ModelContract):
    def build(self):
        return ts.Ising.from_binary(2 * COUPLINGS, FIELDS)

    def log_weight(self, row):
        return np.array(row) @ COUPLINGS @ row + FIELDS @ row


class Tilted(ts.Ising):
    def logits(self, codes, sites):
        return super().logits(codes, sites) + torch.tensor([0, 1], device=codes.device)


class TestSubclassWithItsOwnLogits(ModelContract):
    def build(self):
        return Tilted(COUPLINGS, FIELDS)

    def log_weight(self, row):
        return log_weight(COUPLINGS, row) + sum(row)


def test_a_dense_matrix_allows_all_pairs_and_a_sparse_one_its_own():
    dense, sparse = ts.Ising(PATH), ts.Ising(torch.tensor(PATH).to_sparse())
    assert len(dense.edges) == 6
    assert dense.interactions()[0].tolist() == sparse.edges.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert torch.equal(dense.couplings, sparse.couplings)
    assert dense.absorbed_probes() - sparse.absorbed_probes() == {"pair", "population"}


def test_a_data_frame_names_the_sites():
    assert ts.Ising(pd.DataFrame(PATH, columns=list("wxyz"))).names == tuple("wxyz")


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("shape", [(3, 4), (2, 5), (1, 3), (3, 3, 4), (1,)])
def test_lattice_matches_networkx(shape, periodic):
    nx = pytest.importorskip("networkx")
    grid = nx.grid_graph(shape[::-1], periodic=periodic)
    grid.remove_edges_from(list(nx.selfloop_edges(grid)))
    expected = 0.25 * nx.to_numpy_array(grid, sorted(grid))
    found = ts.Ising.lattice(shape, coupling=0.25, periodic=periodic).couplings
    np.testing.assert_array_equal(found.detach(), expected)


def test_a_lattice_too_large_for_a_dense_matrix_trains(device):
    model = ts.Ising.lattice((400, 400), coupling=0.25).to(device)
    log_odds = model.log_odds(torch.ones(2, 160_000, dtype=torch.int8, device=device))
    log_odds.sum().backward()
    assert model.couplings.is_sparse
    assert (log_odds == 2).all()
    assert (model.weights.grad == 8).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ts.Ising([[0, 1], [2, 0]]), r"symmetric, but entry \[0, 1\] is 1"),
        (lambda: ts.Ising(scipy.sparse.coo_array(np.triu(PATH))), "symmetric"),
        (lambda: ts.Ising([[0, 0], [0, 1]]), r"zero diagonal, but entry \[1, 1\]"),
        (lambda: ts.Ising(torch.eye(2).to_sparse()), "zero diagonal"),
        (lambda: ts.Ising([[0, np.nan], [np.nan, 0]]), "couplings must be finite"),
        (lambda: ts.Ising(np.zeros((2, 3))), "square"),
        (lambda: ts.Ising(np.zeros((0, 0))), "at least one site"),
        (lambda: ts.Ising(PATH, [0, 0]), r"fields must have shape \(4,\)"),
        (lambda: ts.Ising([1], [0, 0], edges=[(0, 2)]), r"one is \[0, 2\]"),
        (lambda: ts.Ising([1, 1], [0, 0], edges=[(0, 1), (1, 0)]), "more than once"),
        (lambda: ts.Ising.lattice((0, 3)), "shape must"),
        (lambda: ts.Ising.blank(ts.as_data([[0, 0], [1, 1], [1, 2]])), "column '1' has 3"),
    ],
)
def test_bad_parameters_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_sparse_model_prints_how_many_of_its_edges_it_uses():
    couplings = torch.zeros(4, 4)
    couplings[0, 1] = couplings[1, 0] = 0.5
    assert "edges=1 of 6" in repr(ts.Ising(couplings))


def test_named_fields_follow_named_couplings():
    couplings = pd.DataFrame(COUPLINGS, index=list("abcd"), columns=list("abcd"))
    model = ts.Ising(couplings, pd.Series(FIELDS, index=list("abcd")).iloc[::-1])
    assert model.fields.tolist() == FIELDS.tolist()
