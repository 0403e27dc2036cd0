"""Other tools' factor graphs and Bayesian networks: UAI and BIF files, and pgmpy's objects."""

import math
import re
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein.data.states import show
from torchstein.files.alignments import as_states
from torchstein.files.imports import require, site_numbers
from torchstein.files.source import Source
from torchstein.model import Model
from torchstein.models.factor_graph.bayesian import ROUNDING, BayesianNetwork, worst_total
from torchstein.models.factor_graph.elimination import Factor
from torchstein.models.factor_graph.model import FactorGraph


class _Numbers:
    """The numbers of a UAI file, handed out in order."""

    def __init__(self, values: np.ndarray) -> None:
        self.rest = values

    def take(self, count: int, what: str) -> np.ndarray:
        if count > len(self.rest):
            raise ValueError(f"it ends before {what}: {len(self.rest):,} of {count:,} numbers")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def whole(self, count: int, what: str) -> list[int]:
        values = self.take(count, what).tolist()
        if bad := [value for value in values if not (0 <= value < 2**53 and value.is_integer())]:
            raise ValueError(f"{what} must be whole and not negative, unlike {bad[0]:g}")
        return list(map(int, values))

    def counted(self, what: str) -> list[int]:
        return self.whole(self.whole(1, f"the count of {what}")[0], what)


def load_uai(source: Source) -> Model:
    """p(x) ∝ Π_f table_f[x], where the last site of a scope varies fastest in its table."""
    with source.path.open(encoding="utf-8-sig", errors="replace") as text:
        words = chain.from_iterable(line.partition("#")[0].split() for line in text)
        directed = next(words).upper() == "BAYES"
        numbers = _Numbers(np.fromiter(map(float, words), np.float64))
    sizes = numbers.counted("the cardinalities")
    (n_factors,) = numbers.whole(1, "the count of factors")
    scopes = [tuple(numbers.counted(f"the sites of factor {k}")) for k in range(n_factors)]
    factors = []
    for k, scope in enumerate(scopes):
        if any(site >= len(sizes) for site in scope):
            raise ValueError(f"factor {k} lists site {max(scope)}, but there are {len(sizes)}")
        shape = [sizes[site] for site in scope]
        (count,) = numbers.whole(1, f"the size of table {k}")
        if count != math.prod(shape):
            raise ValueError(f"table {k} has {count:,} entries, but its sites need {shape}")
        factors.append((scope, log_potentials(numbers.take(count, f"table {k}").reshape(shape), k)))
    if len(numbers.rest):
        raise ValueError(f"{len(numbers.rest):,} numbers follow the last table")
    return BayesianNetwork(sizes, _child_last(factors)) if directed else FactorGraph(sizes, factors)


def _child_last(factors: list[Factor]) -> list[Factor]:
    """A BAYES file's tables. pgmpy writes them with the first site fastest, against the format."""
    turned = [(s, t.reshape(t.shape[::-1]).permute([*range(t.ndim)][::-1])) for s, t in factors]
    for tables in (factors, turned):
        if all(abs(worst_total(table) - 1) <= ROUNDING for _, table in tables):
            return tables
    totals = [worst_total(table) for _, table in factors]
    k = max(range(len(totals)), key=lambda k: abs(totals[k] - 1))
    raise ValueError(
        f"it is a BAYES file, but table {k} sums to {totals[k]:.3g} over its last site, not to 1; "
        "if its tables are mere potentials, change its first word to MARKOV"
    )


def load_bif(source: Source) -> Model:
    """A Bayesian network in the Interchange Format, by pgmpy's parser."""
    try:
        from pgmpy.readwrite import BIFReader
    except ImportError as error:
        raise ImportError("BIF files need pgmpy: pip install 'torchstein[bif]'") from error

    with source.text() as file:
        # The parser finds the end of a block only as a brace at the very end of a line.
        text = "".join(f"{line.rstrip()}\n" for line in file)
    if re.search(r"[{;]\s*default\s+[\d.]", text):
        raise ValueError("it has a 'default' row, which pgmpy misreads; list every row")
    reader = BIFReader(string=text)
    if (n_entries := sum(table.size for table in reader.variable_cpds.values())) > len(text):
        raise ValueError(f"its tables need {n_entries:,} probabilities, more than it can hold")
    if not reader.variable_names:
        raise ValueError("it declares no variable")
    return pgmpy_model(reader.get_model(), as_states)


def pgmpy_model(network: Any, spelled: Callable[[list[Any]], list[Any]] = list) -> FactorGraph:
    """A pgmpy network's law, with each variable's states as ``spelled`` gives them."""
    directed = hasattr(network, "cpds")
    tables = list(network.cpds if directed else require(network, "factors", "a pgmpy network"))
    states: dict[Hashable, list[Any]] = {}
    for table in tables:
        require(table, "state_names", "a network of discrete tables")
        for variable in table.variables:
            own = list(table.state_names[variable])
            if set(states.setdefault(variable, own)) != set(own):
                raise ValueError(
                    f"variable {variable!r} has the states {show(states[variable])} in one "
                    f"factor and {show(own)} in another"
                )
    nodes = [node for node in network.nodes if not hasattr(node, "state_names")]
    if bare := [node for node in nodes if node not in states]:
        raise ValueError(f"the network has no table for {show(bare)}")
    sites = site_numbers([*nodes, *states])
    factors = []
    for k, table in enumerate(tables):
        # Factors may list the states of one variable in different orders.
        order = [list(map(list(table.state_names[v]).index, states[v])) for v in table.variables]
        scope = [sites[variable] for variable in table.variables]
        values = log_potentials(np.asarray(table.values)[np.ix_(*order)], k)
        factors.append(
            (scope[1:] + scope[:1], values.movedim(0, -1)) if directed else (scope, values)
        )
    return (BayesianNetwork if directed else FactorGraph)(
        [len(states[variable]) for variable in sites],
        factors,
        names=map(str, sites),
        states=[spelled(states[variable]) for variable in sites],
    )


def log_potentials(table: np.ndarray, factor: Any) -> Tensor:
    """The logarithm of a factor's table, with -inf for its zeros."""
    if len(bad := table[~(np.isfinite(table) & (table >= 0))]):
        raise ValueError(f"factor {factor} holds {bad[0]:g}; a potential is finite and >= 0")
    return torch.tensor(table, dtype=torch.float64).log()
