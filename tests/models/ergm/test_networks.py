import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchstein as ts

PATH = np.array([[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
FRAME = pd.DataFrame(PATH, list("abcd"), list("abcd"))
GRAPH = nx.from_pandas_adjacency(FRAME)


@pytest.fixture
def model(device):
    return ts.ERGM(4, {"edges": -1.0}, nodes="abcd").to(device)


@pytest.mark.parametrize(
    "graph",
    [
        PATH,
        PATH.tolist(),
        PATH.astype(bool)[None],
        torch.tensor(PATH).to_sparse(),
        nx.to_scipy_sparse_array(GRAPH),
        FRAME,
        FRAME.loc[list("dbac"), list("cadb")],
        ts.as_data(FRAME),
        GRAPH,
        [nx.Graph({"d": [], "c": ["b"], "a": ["b"]})],
    ],
)
def test_every_form_of_one_graph_is_the_same(model, graph):
    codes = model.encode(graph).codes
    assert codes.tolist() == [[1, 0, 0, 1, 0, 0]]
    assert model.decode(codes)[0].tolist() == PATH.tolist()


def test_numbered_nodes_are_matched_by_their_numbers():
    graph = nx.Graph([(2, 0), (1, 0)])
    assert ts.ERGM(3, {"edges": 0.0}).encode(graph).codes.tolist() == [[1, 1, 0]]
    named = ts.ERGM(3, {"edges": 0.0}, nodes="abc")
    assert named.encode(graph).codes.tolist() == [[1, 1, 0]]


def test_unknown_ties_are_missing(model):
    matrix = PATH.astype(float)
    matrix[[0, 3, 1], [3, 0, 1]] = np.nan
    assert model.encode(matrix).codes.tolist() == [[1, 0, -1, 1, 0, 0]]


def test_nullable_and_masked_matrices_have_unknown_ties(model):
    unknown = np.zeros((4, 4), bool)
    unknown[[0, 3], [3, 0]] = True
    frames = [FRAME.astype(kind).mask(unknown) for kind in ("Int64", "boolean")]
    for matrix in (*frames, np.ma.array(PATH, mask=unknown)):
        assert model.encode(matrix).codes.tolist() == [[1, 0, -1, 1, 0, 0]]


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([1, None, 2], dtype="Int64"),
        pd.Series(["a", None, "b"], dtype="string"),
        pd.Series(["a", None, "b"], dtype="category"),
        pd.to_datetime(["2020", None, "2021"]),
        {0: 1, 1: pd.NA, 2: 2},
        np.ma.array([1, 0, 2], mask=[0, 1, 0]),
        pa.array(["a", None, "b"]),
        pa.chunked_array([[1, None, 2]]),
        torch.tensor([1, torch.nan, 2]),
    ],
)
def test_every_mark_of_a_missing_attribute_is_refused(values):
    with pytest.raises(ValueError, match="attribute 'g' has no value for node 1"):
        ts.ERGM(3, {"nodematch(g)": 0.0}, attributes={"g": values})


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (np.triu(PATH), r"not symmetric.*\(0, 1\)"),
        (2 * FRAME, r"weighted.*\(a, b\) is 2"),
        ([PATH, PATH + np.eye(4)], "graph 1 has a self-loop"),
        (nx.DiGraph(GRAPH), "directed"),
        (nx.MultiGraph([*GRAPH.edges, "ab", "cd"]), "repeated"),
        (PATH[:3], "square"),
        (PATH[:3, :3], "3 nodes, but 4"),
        (nx.path_graph("abcx"), "no node 'd'"),
        ([], "no graphs"),
        ("ties.csv", "ts.read"),
    ],
)
def test_bad_graphs_are_refused(model, graph, message):
    with pytest.raises(ValueError, match=message):
        model.encode(graph)


def test_attributes_follow_the_names_of_the_nodes():
    ages = {"d": 8, "c": 4, "b": 2, "a": 1}
    for attributes in ({"age": ages}, pd.DataFrame({"age": ages}), {"age": [1, 2, 4, 8]}):
        model = ts.ERGM(4, {"nodecov(age)": 0.0}, attributes=attributes, nodes="abcd")
        assert model.statistics(GRAPH) == {"nodecov(age)": 9}


def test_a_file_keeps_its_names(shared, golden, tmp_path):
    data = ts.read(shared / "data" / "florentine" / "flo.csv")
    model = ts.fit(ts.ERGM, data, terms=["edges"])
    ts.save(model, tmp_path / "model.safetensors")
    loaded = ts.load(tmp_path / "model.safetensors")
    assert list(loaded.nodes) == golden["names"]
    assert loaded.coefficients == pytest.approx({"edges": np.log(20 / 100)})


def test_spins_and_unnamed_dyads_are_graphs_too(model):
    codes = model.encode(PATH).codes
    for graph in (2 * PATH - 1, 2 * PATH - 1 + np.eye(4), ts.as_data(codes)):
        assert torch.equal(model.encode(graph).codes, codes)
    with pytest.raises(ValueError, match="not a matrix of 0 and 1"):
        model.encode(-PATH)


@pytest.mark.parametrize("name", ["kstar2", "2-stars"])
def test_stars_go_by_their_usual_names(name):
    assert ts.ERGM(4, {name: 0.1}).statistics(PATH) == {name: 1}
