"""Network files that networkx parses. An undirected tie comes out as an arc each way."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchstein._support import limits
from torchstein.files.source import Source


class Graph(NamedTuple):
    """Nodes, arcs, and whether the format tells an arc from its reverse."""

    nodes: list[str]
    arcs: list[tuple[str, str]]
    directed: bool = True


def check_nodes(n_nodes: int) -> None:
    """Refuse a network whose matrix would be too large."""
    if n_nodes**2 > limits.MAX_CELLS:
        raise ValueError(f"{n_nodes:,} nodes or more are too many for one matrix")


def _named(graph: Any) -> Graph:
    """Nodes take their names or labels, if those tell them apart, and else keep their ids."""
    names: Mapping[Any, str] = {node: str(node) for node in graph}
    for key in ("label", "name"):
        given = {node: str(value) for node, value in graph.nodes(data=key) if value is not None}
        names = given if len(set(given.values())) == len(graph) else names
    arcs = [(names[u], names[v]) for u, v, weight in graph.edges(data="weight") if weight != 0]
    reverses = [] if graph.is_directed() else [(v, u) for u, v in arcs]
    return Graph(list(names.values()), arcs + reverses)


def _gml(source: Source, encoding: str | None) -> Graph:
    import networkx as nx

    with source.text(encoding) as text:
        return _named(nx.parse_gml(text, label=None))


def _graphml(source: Source, encoding: str | None) -> Graph:
    import networkx as nx

    with source.path.open("rb") as file:
        return _named(nx.read_graphml(file))


def _gexf(source: Source, encoding: str | None) -> Graph:
    import networkx as nx

    with source.path.open("rb") as file:
        return _named(nx.read_gexf(file))


def _adjlist(source: Source, encoding: str | None) -> Graph:
    import networkx as nx

    with source.text(encoding) as text:
        lines = filter(None, (re.sub("[,;]|#.*", " ", line).strip() for line in text))
        return _named(nx.parse_adjlist(lines, create_using=nx.DiGraph))._replace(directed=False)


def _pajek(source: Source, encoding: str | None) -> Graph:
    """networkx gets one section at a time, because it takes all later ones for the first's kind."""
    import networkx as nx

    sections: list[tuple[list[str], list[str]]] = []
    with source.text(encoding) as text:
        for line in map(str.strip, text):
            if line.startswith("*"):
                sections.append((line.lower().split(), []))
            elif sections and line and not line.startswith("%"):
                sections[-1][1].append(line)
    sections = [section for section in sections if section[0][0] != "*network"]
    kinds = [head[0] for head, _ in sections]
    if kinds.count("*vertices") != 1 or kinds[0] != "*vertices":
        raise ValueError("a Pajek file of one network has one line '*Vertices n', before its ties")
    (head, listed), *ties = sections
    check_nodes(n_nodes := int(head[1]))
    labels = {str(k): str(k) for k in range(1, n_nodes + 1)}
    ids = [f"*vertices {n_nodes}", *(f"{k} {k}" for k in labels)]
    for line in listed:
        if match := re.match(r'(\S+)\s+(?:"([^"]*)"|(\S+))', line):
            labels[match[1]] = match[2] or match[3]
    graph = nx.DiGraph()
    graph.add_nodes_from((k, {"label": label}) for k, label in labels.items())
    for (kind, *_), lines in ties:
        if kind not in ("*edges", "*arcs", "*edgeslist", "*arcslist", "*matrix"):
            raise ValueError(f"its section {kind} is not one of edges, arcs or a matrix")
        if kind.endswith("list"):
            lines = [f"{first} {k}" for first, *others in map(str.split, lines) for k in others]
        elif kind == "*matrix":
            lines = [" ".join(str(int(float(x) != 0)) for x in line.split()) for line in lines]
        part = nx.parse_pajek([*ids, kind.removesuffix("list"), *lines])
        graph.add_edges_from(_named(part).arcs)
    if len(graph) > n_nodes:
        raise ValueError(f"it has {n_nodes:,} vertices, and none is {list(graph)[n_nodes]!r}")
    return _named(graph)


_START = rb"(\xef\xbb\xbf)?\s*"
_XML = _START + rb"(<[?!][^>]*>\s*)*"
#: For each format: its parser, its suffixes, and its first bytes.
FORMATS: dict[str, tuple[Callable[[Source, str | None], Graph], str, bytes]] = {
    "pajek": (_pajek, ".net .paj", rb"(?i)" + _START + rb"(%[^\n]*\n\s*)*\*(network|vertices)\s"),
    "gml": (_gml, ".gml", _START + rb"((Creator|Version|#)[^\n]*\n\s*)*graph\s*\["),
    "graphml": (_graphml, ".graphml", _XML + rb"<graphml"),
    "gexf": (_gexf, ".gexf", _XML + rb"<gexf"),
    "adjlist": (_adjlist, ".adjlist", b""),
}
