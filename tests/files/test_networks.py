import networkx as nx
import numpy as np
import pytest

import torchstein as ts

PATH = [[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.csv", ",id,n,y,Al\nid,0,1,0,0\nn,1,0,1,0\ny,0,1,0,0\nAl,0,0,0,0\n"),
        ("g.csv", "who,id,n,y,Al\nAl,0,0,0,0\ny,0,1,0,0\nid,0,1,0,0\nn,1,0,1,0\n"),
        ("g.adj", "id n y Al\nid - 1 0 0\nn 1 - 1 0\ny 0 1 - 0\nAl 0 0 0 -\n"),
        ("g.edges", "# friends\nid n\ny n\nn id\nn y\nAl\n"),
        ("g.edges", "# a, b\nid\nn\ny\nAl\nid n {'a': 1, 'b': 2}\ny n\n"),
        ("g.csv", "# Exported: March\ntarget,source\nid,n\nn,y\nAl\n"),
        ("g.csv", "Friends in class 3,\n\nsource,target\nid,n\nn,y\nAl\n"),
        ("g.edges", "Friends in class 3\nfrom to\nid n\nn y\nAl\n"),
        ("g.csv", "Source,Target,Weight\nid,n,2\nn,y,1\ny,Al,0\n"),
    ],
)
def test_node_names_are_only_names(read, name, content):
    data = read(content, name)
    assert (data.names, data.codes.tolist()) == (("id", "n", "y", "Al"), PATH)


def test_what_networkx_writes(tmp_path):
    graph = nx.karate_club_graph()
    expected = nx.to_numpy_array(graph, weight=None)
    nx.write_edgelist(graph, tmp_path / "a.edgelist")
    nx.to_pandas_edgelist(graph).to_csv(tmp_path / "b.csv", index=False)
    nx.to_pandas_adjacency(graph, weight=None).to_csv(tmp_path / "c.csv")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(ts.read(path).codes, expected)


def test_gephis_tables(read):
    content = "Source,Target,Id,Type,Label,Weight\na,b,0,{0},,2\nb,c,1,{0},,1\nc,d,2,{0},,0\n"
    assert read(content.format("Undirected")).codes.tolist() == PATH
    with pytest.raises(ValueError, match="symmetrise="):
        read(content.format("Directed"))


def test_a_node_with_two_spellings(read):
    with pytest.raises(ValueError, match="'Bo' and 'BO' look like one node"):
        read("Al Bo\nBO Cy\n", "g.edges")
    assert read("Al Bo\nBO Cy\n", "g.edges", columns=["Bo", "BO"]).n_sites == 4


def test_numbered_nodes(read):
    assert read("u v\n10 9\n2 9\n", "g.edges").names == ("2", "9", "10")
    assert read("0,1\n2,1\n", format="edges", columns=range(4)).codes.tolist() == PATH


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.edges", "a b\nb b\n", "line 2 joins the node 'b' to itself"),
        ("g.edges", "".join(f"{k} {-k}\n" for k in range(1, 30_000)), "too many"),
        ("g.adj", "0 1 0\n1 0 0\n", "square"),
        ("g.adj", "0 3\n3 0\n", "column '0' holds"),
    ],
    ids=range(4),
)
def test_bad_networks_get_a_message(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


WRITERS = {
    "g.net": nx.write_pajek,
    "g.gml": nx.write_gml,
    "g.graphml": nx.write_graphml,
    "g.gexf": nx.write_gexf,
    "g.adjlist": nx.write_adjlist,
}


def ties(data):
    return {frozenset((data.names[i], data.names[j])) for i, j in data.codes.nonzero().tolist()}


@pytest.mark.parametrize("name", WRITERS)
def test_graph_formats(tmp_path, name):
    graph = nx.florentine_families_graph()
    graph.add_node("Pucci")
    WRITERS[name](graph, path := tmp_path / name)
    found = [ts.read(path), ts.read(path, format="edges")]
    path = path.rename(tmp_path / "unnamed.txt")
    if name == "g.adjlist":
        with pytest.raises(ValueError, match="format='adjlist'"):
            ts.read(path, format="edges")
    else:
        found.append(ts.read(path))
    for data in found:
        assert (set(data.names), ties(data)) == (set(graph), set(map(frozenset, graph.edges)))
        assert data.codes.equal(data.codes.T)


@pytest.mark.parametrize("name", [*WRITERS, "g.edges"])
def test_a_directed_network_needs_a_rule(tmp_path, name):
    WRITERS.get(name, nx.write_edgelist)(nx.DiGraph(["ab", "ba", "bc", "dc"]), tmp_path / name)
    with pytest.raises(ValueError, match=r"2 of its 4 arcs, such as 'b' → 'c'.*symmetrise="):
        ts.read(tmp_path / name)
    for rule, expected in [("either", ["ab", "bc", "cd"]), ("both", ["ab"])]:
        assert ties(ts.read(tmp_path / name, symmetrise=rule)) == set(map(frozenset, expected))


def test_a_matrix_is_symmetrised_as_far_as_it_is_known(read):
    content = "0 1 NA\n0 0 NA\n1 0 0\n"
    either, both = (read(content, "g.adj", symmetrise=rule).codes for rule in ("either", "both"))
    assert either.tolist() == [[0, 1, 1], [1, 0, -1], [1, -1, 0]]
    assert both.tolist() == [[0, 0, -1], [0, 0, 0], [-1, 0, 0]]


@pytest.mark.parametrize(
    "content",
    [
        "*Vertices 4\n*Edges\n1 2\n3 2 1.5\n3 4 0\n",
        '% a path\n*Vertices 4\n1 "x"\n2 "x"\n*Arcs\n*Edges\n1 2\n2 3\n',
        "*Network p\n*Vertices 4\n*Edges\n1 2\n*Arcs\n2 3\n3 2\n",
        "*vertices 4\n*Edgeslist\n2 1 3\n",
        "*Vertices 4\n*Matrix\n0 1.0 0 0\n1 0 2 0\n0 0.5 0 0\n0 0 0 0\n",
    ],
)
def test_the_layouts_of_pajek(read, content):
    data = read(content, "g.net")
    assert (data.names, data.codes.tolist()) == (("1", "2", "3", "4"), PATH)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("*Vertices 2\n*Edges\n1 3\n", {}, "none is '3'"),
        ("*Vertices 2\n*Edges\n1 1\n", {}, "to itself"),
        ("*Vertices 2\n*Arcs\n1 2\n", {}, "directed"),
        ("*Vertices 2000000000\n", {}, "too many"),
        ("*Vertices 2\n*Vertices 2\n", {}, "one network"),
        ("*Vertices 2\n", {"symmetrise": "yes"}, "'either' or 'both'"),
    ],
)
def test_bad_pajek_files_get_a_message(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, "g.net", **options)
