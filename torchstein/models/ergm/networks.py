"""The door for networks: matrices, stacks of them and networkx graphs become rows of dyads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import MAX_SITES, check_size
from torchstein.data.states import plain, show
from torchstein.data.table import MISSING, Data, are_named, site_names

Nodes = tuple[str, ...]
MAX_NODES = int((2 * MAX_SITES) ** 0.5)


@dataclass(frozen=True, eq=False, repr=False)
class Networks(Data):
    """``Data`` with a row for each graph and a site for each pair of nodes.

    Attributes:
        nodes: The nodes' names.
        attributes: The nodes' values, where the graphs brought some.
    """

    nodes: Nodes = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


def check_nodes(n_nodes: int) -> None:
    """Refuse a graph too small to have a dyad, or too large to hold."""
    if not isinstance(n_nodes, int | np.integer) or not 2 <= n_nodes <= MAX_NODES:
        raise ValueError(f"a network has from 2 to {MAX_NODES:,} nodes, not n_nodes={n_nodes!r}")


@lru_cache(maxsize=4)
def dyad_names(nodes: Nodes) -> Nodes:
    """The name of each pair of nodes, in row-major order."""
    return tuple(map("–".join, combinations(nodes, 2)))


def as_networks(x: Any, nodes: Nodes | None = None) -> Networks:
    """Checked rows of dyads. Named nodes are matched to ``nodes``, or to the first graph's."""
    if isinstance(x, Networks) and nodes in (None, x.nodes):
        return x
    graphs = _graphs(x)
    if not graphs:
        raise ValueError("the data has no graphs")
    if nodes is None:
        nodes = _node_names(graphs[0])
        # networkx keeps numbered nodes in the order of their first mention.
        nodes = numbers if set(numbers := site_names(None, len(nodes))) == set(nodes) else nodes
    names = dyad_names(nodes)
    check_size(len(graphs), len(names))
    codes = np.empty((len(graphs), len(names)), np.int8)
    upper = np.triu_indices(len(nodes), 1)
    for k, graph in enumerate(graphs):
        which = f"graph {k}" if len(graphs) > 1 else "the graph"
        own = _node_names(graph)
        matrix, order = _adjacency(graph, own, which), _order(own, nodes, which)
        codes[k] = matrix[order[upper[0]], order[upper[1]]]
    return Networks(
        torch.from_numpy(codes),
        names,
        ((0, 1),) * len(names),
        (True,) * len(names),
        nodes=nodes,
        attributes=_own_attributes(graphs[0]),
    )


def adjacency(codes: Tensor, n_nodes: int, dtype: torch.dtype) -> Tensor:
    """(rows, nodes, nodes) symmetric matrices, with NaN for missing dyads."""
    first, second = torch.triu_indices(n_nodes, n_nodes, 1, device=codes.device)
    matrices = codes.new_zeros((len(codes), n_nodes, n_nodes), dtype=dtype)
    values = codes.to(dtype).masked_fill(codes == MISSING, torch.nan)
    matrices[:, first, second] = matrices[:, second, first] = values
    return matrices


def node_table(attributes: Any, nodes: Nodes) -> dict[str, list[Any]]:
    """Each attribute of a mapping or DataFrame in the order of ``nodes``, with None for gaps."""
    if attributes is not None and not hasattr(attributes, "items"):
        raise ValueError("attributes must map names to the nodes' values, as a dict or DataFrame")
    columns = () if attributes is None else attributes.items()
    return {str(name): _node_values(values, nodes, name) for name, values in columns}


def _node_values(values: Any, nodes: Nodes, name: str) -> list[Any]:
    """A mapping or Series is matched by the nodes' names, and anything else by position."""
    import pandas as pd

    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"attribute {name!r} must have a value for each node, not {values!r}")
    if hasattr(values, "items"):
        by_name = {str(node): value for node, value in values.items()}
        by_position = not isinstance(values, Mapping) and not are_named(list(by_name))
        values = by_name.values() if by_position else map(by_name.get, nodes)
    elif isinstance(values, Tensor):
        values = values.tolist()
    # pandas knows every mark of a gap: None, NaN, NA, NaT, a mask and an Arrow null.
    column = pd.Series(values if hasattr(values, "__array__") else list(values), dtype=object)
    return [None if gap else plain(value) for value, gap in zip(column, column.isna(), strict=True)]


def _is_networkx(x: Any) -> bool:
    return hasattr(x, "is_directed")


def _graphs(x: Any) -> list[Any]:
    """One entry for each graph."""
    if isinstance(x, Networks):
        import pandas as pd

        matrices = adjacency(x.codes, len(x.nodes), torch.float32).cpu().numpy()
        return [pd.DataFrame(matrix, columns=x.nodes) for matrix in matrices]
    if _is_networkx(x) or len(getattr(x, "shape", ())) == 2:
        return [x]
    if len(getattr(x, "shape", ())) == 3:
        return list(x)
    if isinstance(x, str) or not isinstance(x, Sequence):
        raise ValueError(
            "data must be an adjacency matrix, a stack of them, or networkx graphs, "
            f"not {getattr(x, 'shape', type(x).__name__)}; ts.read opens files"
        )
    return [x] if x and not _is_networkx(x[0]) and np.ndim(x[0]) < 2 else list(x)


def _node_names(graph: Any) -> Nodes:
    if _is_networkx(graph):
        check_nodes(len(graph))
        return site_names(graph, len(graph))
    shape = tuple(np.shape(graph))
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"an adjacency matrix must be square, not of shape {shape}")
    check_nodes(shape[0])
    names = graph.names if isinstance(graph, Data) else getattr(graph, "columns", None)
    return site_names(names, shape[0])


def _adjacency(graph: Any, nodes: Nodes, which: str) -> np.ndarray:
    """The checked matrix of codes."""
    matrix = _numbers(graph, nodes, which)
    unknown = np.isnan(matrix)
    # Without zeros, -1 is the lower spin, and not a hostile tie.
    if np.count_nonzero(matrix == 0) == np.count_nonzero(matrix.diagonal() == 0):
        matrix = np.where(matrix == -1, 0, matrix)
    problems = {
        "is not a matrix of 0 and 1; make weighted or repeated ties binary": (
            (matrix != 0) & (matrix != 1) & ~unknown
        ),
        "has a self-loop; set the diagonal to 0": np.diag(matrix.diagonal() == 1),
        "is not symmetric, and ERGM is for undirected graphs": (
            (matrix != matrix.T) & ~(unknown & unknown.T)
        ),
    }
    for problem, places in problems.items():
        if places.any():
            first, second = np.argwhere(places)[0]
            raise ValueError(
                f"{which} {problem}: entry ({nodes[first]}, {nodes[second]}) "
                f"is {matrix[first, second]:g}"
            )
    return np.where(unknown, MISSING, matrix)


def _numbers(graph: Any, nodes: Nodes, which: str) -> np.ndarray:
    if _is_networkx(graph):
        import networkx

        if graph.is_directed():
            raise ValueError(f"{which} is directed; use its .to_undirected()")
        # An edge is a tie, whatever attributes it has.
        return networkx.to_numpy_array(graph, weight=None)
    if isinstance(graph, Tensor):
        graph = graph.detach().to_dense().cpu().float()
    elif hasattr(graph, "toarray"):
        graph = graph.toarray()
    elif hasattr(graph, "columns") and set(map(str, graph.index)) == set(nodes):
        graph = graph.rename(index=str).loc[list(nodes)]
    try:
        matrix = np.asanyarray(graph)
        if matrix.dtype == object:
            import pandas as pd

            matrix = np.where(pd.isna(matrix), np.nan, matrix)
        return np.asarray(np.ma.filled(matrix.astype(np.float64), np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{which} must be a matrix of 0 and 1: {error}") from None


def _order(own: Nodes, nodes: Nodes, which: str) -> np.ndarray:
    """Where each of ``nodes`` lies among the graph's own."""
    places = {name: k for k, name in enumerate(own)}
    absent = [name for name in nodes if name not in places]
    numbers = site_names(None, len(own))
    numbered = set(own) == set(numbers)
    if absent and not numbered and are_named(nodes):
        raise ValueError(f"{which} has no node {show(absent)}; it has {show(own)}")
    if len(own) != len(nodes):
        raise ValueError(f"{which} has {len(own)} nodes, but {len(nodes)} are expected")
    wanted = nodes if not absent else numbers if numbered else own
    return np.array([places[name] for name in wanted])


def _own_attributes(graph: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for node, values in graph.nodes(data=True) if _is_networkx(graph) else ():
        for name, value in values.items():
            if isinstance(value, Real | str | np.generic):
                attributes.setdefault(str(name), {})[node] = value
    return attributes
