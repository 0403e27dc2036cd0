"""The door of a factor graph: its factors as users, fits and files give them."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstein._support.checks import check_shape, float_tensor
from torchstein._support.limits import MAX_STATES
from torchstein.models.factor_graph.elimination import Factor

# The most that a fit builds from scratch.
MAX_FACTORS, MAX_ENTRIES = 200_000, 2**27


def checked_cardinalities(cardinalities: Any) -> tuple[int, ...]:
    """Each site's number of states."""
    try:
        sizes = tuple(map(operator.index, cardinalities))
    except TypeError:
        raise ValueError("cardinalities must list a whole number for each site") from None
    for site, size in enumerate(sizes):
        if not 1 <= size <= MAX_STATES:
            raise ValueError(f"cardinalities must be 1 to {MAX_STATES}, but site {site} has {size}")
    return sizes


def checked_factors(
    factors: Iterable[Any], sizes: Sequence[int], names: Sequence[str]
) -> list[Factor]:
    """Factors with sites as indices, and private tables of one type. Constants are dropped."""
    given, index = list(factors), {name: site for site, name in enumerate(names)}
    for k, factor in enumerate(given):
        if not isinstance(factor, Sequence) or len(factor) != 2:
            raise ValueError(f"factor {k} must be a pair (sites, log_table)")
    tables = [table for _, table in given]
    wide = any(str(getattr(table, "dtype", "")).endswith("float64") for table in tables)
    device = next((table.device for table in tables if isinstance(table, Tensor)), None)
    like = torch.empty(0, dtype=torch.float64 if wide else None, device=device)
    checked = []
    for k, (sites, values) in enumerate(given):
        scope = _checked_scope(sites, index, f"factor {k}")
        argument = f"the table of factor {k}, on the sites {scope},"
        table = float_tensor(values, argument, like=like, allow_zeros=True)
        check_shape(table, argument, tuple(sizes[site] for site in scope))
        if table.max() == -torch.inf:
            raise ValueError(f"{argument} is all -inf, which rules out every row")
        if scope:
            checked.append((scope, table))
    return checked


def _checked_scope(sites: Any, index: Mapping[str, int], owner: str) -> tuple[int, ...]:
    sites = sites.tolist() if hasattr(sites, "tolist") else sites
    scope = []
    for site in sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]:
        if isinstance(site, str) and site in index:
            scope.append(index[site])
        elif hasattr(site, "__index__") and 0 <= site < len(index):
            scope.append(int(site))
        else:
            raise ValueError(f"{owner} lists {site!r}, which is not one of the {len(index)} sites")
    if len(set(scope)) < len(scope):
        raise ValueError(f"{owner} lists a site twice: {tuple(scope)}")
    return tuple(scope)


def zero_factors(
    sizes: Sequence[int],
    names: Sequence[str],
    edges: Tensor | None,
    scopes: Iterable[Any] | None,
    *,
    ordered: bool = False,
) -> list[Factor]:
    """Tables of zeros on the sites, edges and scopes; with neither of these, on every pair.

    Unless ``ordered``, scopes with the same sites are one.
    """
    index = {name: site for site, name in enumerate(names)}
    wanted: Iterable[Any] = [] if edges is None else edges.tolist()
    if scopes is not None:
        listed = (_checked_scope(scope, index, f"scope {k}") for k, scope in enumerate(scopes))
        wanted = itertools.chain(wanted, listed)
    elif edges is None:
        wanted = itertools.combinations(range(len(sizes)), 2)
    shapes: dict[tuple[int, ...], list[int]] = {}
    seen, entries = set(), 0
    for scope in itertools.chain(zip(range(len(sizes))), map(tuple, wanted)):
        if scope and (key := scope if ordered else tuple(sorted(scope))) not in seen:
            seen.add(key)
            shapes[scope] = [sizes[site] for site in scope]
            entries += math.prod(shapes[scope])
        if len(shapes) > MAX_FACTORS or entries > MAX_ENTRIES:
            raise ValueError(
                f"a fit builds at most {MAX_FACTORS:,} factors with {MAX_ENTRIES:,} entries in "
                "all; give a sparser graph, or fewer or smaller scopes"
            )
    return [(scope, torch.zeros(shape)) for scope, shape in shapes.items()]


def unpacked_factors(
    sizes: Sequence[int], orders: Tensor, sites: Tensor, entries: Tensor
) -> list[Factor]:
    """Factors from a file, which holds their sites and their entries end to end."""
    try:
        scopes = [tuple(scope.tolist()) for scope in sites.split(orders.tolist())]
        shapes = [[sizes[site] for site in scope] for scope in scopes]
        tables = entries.split(list(map(math.prod, shapes)))
        return list(zip(scopes, map(Tensor.view, tables, shapes), strict=True))
    except (IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"the factors' sites and entries do not agree: {error}") from None
