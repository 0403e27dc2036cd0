"""One network, as its adjacency matrix: a row and a column for each node."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import TextIO

import numpy as np
import torch

from torchstein.data.encoding import as_data
from torchstein.data.states import State, fold
from torchstein.data.table import Data
from torchstein.files import graphs
from torchstein.files.labels import from_text, parse
from torchstein.files.options import Options
from torchstein.files.source import Source
from torchstein.files.tables import read_table, text_rows

EDGE_HEADERS = [
    ("source", "target"),
    ("target", "source"),
    ("from", "to"),
    ("to", "from"),
    ("node1", "node2"),
    ("src", "dst"),
    ("ego", "alter"),
]
#: The lines of a title above such a header.
MOST_TITLES = 4


def read_adjacency(source: Source, options: Options) -> Data:
    """A square table of 0 and 1, whose diagonal may be left blank."""
    data = read_table(source, options)
    if len(data) != data.n_sites:
        raise ValueError(f"an adjacency matrix is square, but this one has shape {data.shape}")
    data = as_data(data, states=(0, 1))
    data.codes.diagonal().clamp_(min=0)
    if options.symmetrise is None:
        return data
    return replace(data, codes=torch.from_numpy(_symmetrised(data.codes.numpy(), options)))


def read_edges(source: Source, options: Options) -> Data:
    """A pair of nodes on each line. A node alone on its line has no edge."""
    head = source.head(2**12)
    for name, (_, suffixes, start) in graphs.FORMATS.items():
        if source.suffix in suffixes.split() or (start and re.match(start, head)):
            return read_graph(source, replace(options, format=name))
    with source.text(options.encoding) as text:
        rows = (
            (number, list(map(from_text, row)))
            for number, row in text_rows(text, options.separator or _separator(text))
            if "".join(row).strip() and not row[0].lstrip().startswith(("#", "%"))
        )
        top = list(islice(rows, MOST_TITLES + 1))
        heads = [k for k, (_, row) in enumerate(top) if _is_header(row)]
        header = bool(heads) if options.header is None else options.header
        top = top[heads[0] :] if header and heads else top
        first = top[0] if top else (0, [])
        nodes: dict[str, None] = {}
        arcs, extras, lengths, directed = set(), set(), set(), False
        # Gephi's tables put a type and an ID before the weight.
        titled = [fold(cell) for cell in first[1]] if header else []
        for number, cells in chain(top[header:], rows):
            row, about = [cell for cell in cells if cell], dict(zip(titled, cells, strict=False))
            if len(row) > 1 and row[0] == row[1]:
                raise ValueError(f"line {number} joins the node {row[0]!r} to itself")
            nodes.update(dict.fromkeys(row[:2]))
            graphs.check_nodes(len(nodes))
            weight = about.get("weight", row[2] if len(row) > 2 and "id" not in about else "1")
            if len(row) > 1 and parse(weight or "1") != 0:
                kind = fold(about.get("type") or "")
                arcs.update([(row[0], row[1]), (row[1], row[0])][: 1 + (kind == "undirected")])
                directed |= kind == "directed"
            extras.update(row[2:])
            lengths.add(len(row))
    names = list(dict.fromkeys([*map(str, options.columns or ()), *nodes]))
    words = [name for name in names if not name.isdecimal()]
    only_first = words and words == [cell for cell in first[1] if cell][:2] and len(names) > 2
    if options.header is None and only_first:
        return read_edges(source, replace(options, header=True))
    if not header and len(lengths - {1}) > 1 and max(lengths) > 3 and extras <= nodes.keys():
        raise ValueError("its lines list a node and all of its neighbours; give format='adjlist'")
    data = _network(names, arcs, directed, options)
    note = f"the edge list names {len(names):,} nodes; a node without edges needs a line of its own"
    return replace(data, notes=(note, *data.notes))


def _is_header(row: list[str]) -> bool:
    return tuple(fold(cell) for cell in row if cell)[:2] in EDGE_HEADERS


def _separator(text: TextIO) -> str:
    """The mark on most lines, or else a space. Lone nodes leave a list no one width to go by."""
    start = text.tell()
    # Comments, quoted names and networkx's dicts of attributes may hold any mark.
    lines = re.sub(r'(?m)^\s*[#%].*|"[^"\n]*"|\{.*', "", text.read(2**16)).splitlines()
    text.seek(start)
    lines = [line.strip() for line in lines]
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,|"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else " "


def read_graph(source: Source, options: Options) -> Data:
    """One of the formats that networkx parses."""
    return _network(*graphs.FORMATS[str(options.format)][0](source, options.encoding), options)


def _network(
    nodes: list[str], arcs: Iterable[tuple[str, str]], directed: bool, options: Options
) -> Data:
    """The matrix of undirected ties. ``directed`` is whether the format gives each arc's way."""
    names = list(dict.fromkeys([*map(str, options.columns or ()), *nodes]))
    graphs.check_nodes(len(names))
    if not names:
        raise ValueError("it names no node")
    spellings: dict[State, str] = {}
    for name in names if options.columns is None else []:
        if (other := spellings.setdefault(fold(name), name)) != name and len(name) > 1:
            raise ValueError(
                f"{other!a} and {name!a} look like one node; spell them alike or, if they are two, "
                "list the nodes in columns="
            )
    if all(map(str.isdecimal, names)) and options.columns is None:
        names.sort(key=int)
    index = {name: k for k, name in enumerate(names)}
    matrix = np.zeros((len(names), len(names)), np.int8)
    for one, other in arcs:
        if one == other:
            raise ValueError(f"it joins the node {one!r} to itself")
        matrix[index[one], index[other]] = 1
    one_way, n_arcs = np.argwhere(matrix > matrix.T), int(matrix.sum())
    # An undirected list gives all its ties once, or all of them twice.
    directed = directed or len(one_way) < n_arcs
    if directed and len(one_way) and options.symmetrise is None:
        one, other = (names[k] for k in one_way[0])
        raise ValueError(
            f"the network is directed: {len(one_way):,} of its {n_arcs:,} arcs, such as {one!r} → "
            f"{other!r}, have no reverse. Give symmetrise='either' to count them as ties, or "
            "symmetrise='both' to keep only mutual ties"
        )
    ties = _symmetrised(matrix, options)
    note = f"{n_arcs:,} arcs became {int(ties.sum()) // 2:,} undirected ties"
    notes = (note,) if directed and len(one_way) else ()
    return replace(as_data(ties, names=names, states=(0, 1)), notes=notes)


def _symmetrised(arcs: np.ndarray, options: Options) -> np.ndarray:
    """A tie is missing where it depends on an arc that is missing."""
    if options.symmetrise not in (None, "either", "both"):
        raise ValueError(f"symmetrise= must be 'either' or 'both', not {options.symmetrise!r}")
    deciding = int(options.symmetrise != "both")
    decided = (arcs == deciding) | (deciding == arcs.T)
    return np.where(decided, deciding, np.minimum(arcs, arcs.T)).astype(np.int8)
