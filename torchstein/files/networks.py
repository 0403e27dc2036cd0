"""One network, as its adjacency matrix: a row and a column for each node."""

from dataclasses import replace
from itertools import chain

import numpy as np

from torchstein._support import limits
from torchstein.data.encoding import as_data
from torchstein.data.states import fold
from torchstein.data.table import Data
from torchstein.files.labels import from_text, parse
from torchstein.files.options import Options
from torchstein.files.source import Source
from torchstein.files.tables import read_table, text_rows

EDGE_HEADERS = [
    ("source", "target"),
    ("from", "to"),
    ("node1", "node2"),
    ("src", "dst"),
    ("ego", "alter"),
]


def read_adjacency(source: Source, options: Options) -> Data:
    """A square table of 0 and 1, whose diagonal may be left blank."""
    data = read_table(source, options)
    if len(data) != data.n_sites:
        raise ValueError(f"an adjacency matrix is square, but this one has shape {data.shape}")
    data = as_data(data, states=(0, 1))
    data.codes.diagonal().clamp_(min=0)
    return data


def read_edges(source: Source, options: Options) -> Data:
    """Undirected edges, a pair of nodes on each line. A node alone on its line has no edge."""
    with source.text(options.encoding) as text:
        rows = (
            (number, [cell for cell in map(from_text, row) if cell])
            for number, row in text_rows(text, options.separator)
            if "".join(row).strip() and not row[0].lstrip().startswith(("#", "%"))
        )
        first = next(rows, (0, []))
        nodes = dict.fromkeys(map(str, options.columns or ()))
        edges = set()
        header = options.header
        if header is None:
            header = tuple(map(fold, first[1][:2])) in EDGE_HEADERS
        for number, row in rows if header else chain([first], rows):
            if len(row) > 1 and row[0] == row[1]:
                raise ValueError(f"line {number} joins the node {row[0]!r} to itself")
            nodes.update(dict.fromkeys(row[:2]))
            if len(nodes) ** 2 > limits.MAX_CELLS:
                raise ValueError(f"{len(nodes):,} nodes or more are too many for one matrix")
            if len(row) == 2 or (len(row) > 2 and parse(row[2]) != 0):
                edges.add((row[0], row[1]))
    names = list(nodes)
    words = [name for name in names if not name.isdecimal()]
    if options.header is None and words and words == first[1][:2] and len(names) > 2:
        return read_edges(source, replace(options, header=True))
    if not words and options.columns is None:
        names.sort(key=int)
    index = {name: k for k, name in enumerate(names)}
    matrix = np.zeros((len(names), len(names)), np.int8)
    for one, other in edges:
        matrix[index[one], index[other]] = matrix[index[other], index[one]] = 1
    note = f"the edge list names {len(names):,} nodes; a node without edges needs a line of its own"
    return replace(as_data(matrix, names=names, states=(0, 1)), notes=(note,))
