"""The door: users' tables become checked ``Data``, in their own states or in a model's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchstein.data import conventions, imported
from torchstein.data.containers import as_seen, check_shape, unwrap
from torchstein.data.recoding import relabel, translate, without_unseen
from torchstein.data.states import (
    GAP,
    States,
    as_numbers,
    fold,
    infer,
    is_ordered,
    per_site,
    positions,
    show,
    usual_pair,
)
from torchstein.data.table import Data, are_named, site_names


def as_data(
    table: Any,
    *,
    names: Iterable[str] | None = None,
    states: Any = None,
    missing: Any = (),
    keep: Any = (),
    ticks: bool | None = None,
    labels: Any = None,
    weights: Any = None,
    groups: Any = None,
    counts: Any = None,
    covariates: Any = None,
) -> Data:
    """``Data`` from a (rows, sites) tensor, array, DataFrame or list. NaN and None are missing.

    Args:
        table: The values. It may also be an Arrow or Polars table, a dict of columns, a list of
            dicts or a dimod sample set. A list of strings has one site for each character.
        names: The sites' names, in place of a DataFrame's own.
        states: The values in their order, for all sites or for each. By default, those seen.
        missing: Values that stand for a missing one, such as -99, or a dict of them by column.
        keep: Values that are answers, although they look like codes for a missing one.
        ticks: Whether columns that show only one value are tick boxes, where a blank means 0.
        labels: What the numbers 0, 1, … stand for, or a dict of such lists by column.
        weights: The share of each row in the population.
        groups: For each row, a label of the independent unit that it belongs to.
        counts: How many times each row was seen.
        covariates: For each row, numbers or labels that fits and tests hold fixed.

    >>> data = as_data([["no", "yes"], ["yes", None]], names=["cough", "fever"])
    >>> data.states[0], data.codes.tolist()
    (('no', 'yes'), [[0, 1], [1, -1]])
    """
    names = None if names is None else list(names)
    table, own_counts = unwrap(table, names or ())
    data = as_seen(table)
    if names is not None:
        data = replace(data, names=site_names(names, data.n_sites))
    fresh = not isinstance(table, Data)
    changed = fresh or ticks or labels is not None or conventions.listed(missing)
    if states is None and fresh:
        kinds = zip(data.states, data.ordered, strict=True)
        data = relabel(data, [kind if declared else as_numbers(kind) for kind, declared in kinds])
    if changed:
        if not fresh:
            data = replace(without_unseen(data), ordered=_declared(data))
        data = conventions.without_values(data, missing)
        if states is None and fresh:
            conventions.refuse_unclear(data, keep, ticks)
        data = conventions.with_ticks(data) if ticks else data
        data = conventions.with_labels(data, labels)
    if states is not None or changed:
        data = settle(data, states, truths=_holds_truths(table))
    return data.repeated(own_counts).annotate(
        weights=weights, groups=groups, counts=counts, covariates=covariates
    )


def _declared(data: Data) -> tuple[bool, ...]:
    """For each site, whether it has an order that its values alone would not give it."""
    return tuple(o and not is_ordered(s) for o, s in zip(data.ordered, data.states, strict=True))


def settle(seen: Data, states: Any = None, *, truths: bool = False) -> Data:
    """Data whose columns have only the values that they show, in the states given or inferred."""
    if states is not None:
        given = per_site(states, seen.n_sites)
        return _recode(conventions.with_marks_among(seen, given), given, "states=", truths)
    if not any(seen.states):
        raise ValueError("every value in the data is missing")
    # An ordered Categorical brings its own states.
    columns = list(zip(seen.states, infer(seen.states, seen.names), seen.ordered, strict=True))
    target = tuple(own if declared else inferred for own, inferred, declared in columns)
    known = {kind: is_ordered(kind) for kind in set(target)}
    ordered = tuple(declared or known[inferred] for _, inferred, declared in columns)
    return replace(_recode(seen, target, "the table"), ordered=ordered)


def conform(
    table: Any, names: tuple[str, ...], states: tuple[States, ...], coding: str = ""
) -> Data:
    """``table`` in a model's column order and states. Named columns are matched by name."""
    if isinstance(table, Data) and table.names == names and table.states == states:
        check_shape(table.shape)
        return table if table.marks is None else replace(table, marks=None)
    table, counts = unwrap(table, names)
    if hasattr(table, "columns") and _go_by_name(columns := list(map(str, table.columns)), names):
        table = table.iloc[:, _match(columns, names)]
    data = imported.lined_up(as_seen(table), names, states, coding)
    if are_named(data.names) and _go_by_name(data.names, names):
        data = data.select(_match(data.names, names))
    if data.n_sites != len(names):
        raise ValueError(
            f"the data has {data.n_sites} columns, but the model has {len(names)} sites"
        )
    if are_named(names):
        data = replace(data, names=names)
    data = replace(conventions.with_marks_among(data, states), marks=None)
    data = imported.respelled(data, states, coding)
    return _recode(data, states, "the model", _holds_truths(table)).repeated(counts)


def _holds_truths(table: Any) -> bool:
    """Whether its type is boolean, which ``as_seen`` shows as 0 and 1."""
    kinds = table.dtypes if hasattr(table, "columns") else [getattr(table, "dtype", None)]
    return all(kind is torch.bool or getattr(kind, "kind", None) == "b" for kind in kinds)


def _go_by_name(columns: Sequence[str], names: Sequence[str]) -> bool:
    """Whether both sides have names, or the same numbers in some order."""
    return (are_named(columns) and are_named(names)) or set(columns) == set(names)


def _match(columns: Sequence[str], names: Sequence[str]) -> list[int]:
    site_names(columns, len(columns))
    index = {fold(name): k for k, name in enumerate(columns)}
    index |= {name: k for k, name in enumerate(columns)}
    if absent := [name for name in names if name not in index and fold(name) not in index]:
        if _are_residue_numbers(columns, names) or _are_residue_numbers(names, columns):
            return list(range(len(names)))
        raise ValueError(
            f"the data has no column {show(absent)}, which the model needs; it has {show(columns)}"
        )
    return [index[name if name in index else fold(name)] for name in names]


def _are_residue_numbers(places: Sequence[str], numbers: Sequence[str]) -> bool:
    """Whether one side counts an alignment's columns from 1, and the other in its protein."""
    counted = list(places) == [str(k + 1) for k in range(len(numbers))]
    return counted and imported.are_places(numbers)


def _recode(data: Data, states: tuple[States, ...], owner: str, truths: bool = False) -> Data:
    lookups = {pair: positions(*pair) for pair in set(zip(data.states, states, strict=True))}
    if any(None in lookup for lookup in lookups.values()):
        data = _in_other_conventions(without_unseen(data), states)
        lookups = {pair: positions(*pair) for pair in set(zip(data.states, states, strict=True))}
    pairs = list(zip(data.states, states, strict=True))
    for site, (values, target) in enumerate(pairs):
        if None in (lookup := lookups[values, target]):
            column = data.codes[:, site]
            counts = (column.long() + 1).bincount()[1:].tolist()
            # Among 0, 1 and 2, a model on -1 and 1 lacks two values, and the stray is the rarer.
            code = min((k for k, new in enumerate(lookup) if new is None), key=counts.__getitem__)
            row = int((column == code).nonzero()[0])
            raise ValueError(
                f"column {data.names[site]!r} holds the values {show(values)}, but {owner} has "
                f"the states {show(target)} there; see {values[code]!r} in row {row}"
                + conventions.hint(values[code], target)
            )
    if not truths:
        _refuse_unclear_numbers(data, pairs, owner)
    _refuse_mixed_conventions(data, pairs)
    codes = translate(data.codes, [lookups[pair] for pair in pairs], max(map(len, set(states))))
    return replace(data, codes=codes, states=states, ordered=(True,) * len(states))


def _in_other_conventions(data: Data, states: tuple[States, ...]) -> Data:
    """The table's values as ``states`` would spell them.

    "1" and 1 are alike, a table of only 1 and 2 suits a binary model, and a gap is missing to a
    model without it.
    """
    pairs = list(zip(data.states, states, strict=True))
    spellings = {pair: _respelled(*pair) for pair in set(pairs)}
    data = relabel(data, [spellings[pair] for pair in pairs])
    if all(None not in positions(*pair) for pair in set(zip(data.states, states, strict=True))):
        return data
    values, targets = set().union(*set(data.states)), set(states)
    # One stray 2 among ones is a mistake, and not a coding.
    twos = 2 * sum(2 in kind for kind in data.states) > data.n_sites
    if values == {1, 2} and twos and all(len(kind) == 2 and usual_pair(kind) for kind in targets):
        return relabel(data, [[int(value == 2) for value in kind] for kind in data.states])
    letters = all(len(kind) > 2 and GAP not in kind and "A" in kind for kind in targets)
    if GAP in values and letters:
        return relabel(data, [[None if v == GAP else v for v in kind] for kind in data.states])
    return data


def _respelled(values: States, states: States) -> Sequence[Any]:
    if None not in positions(values, states):
        return values
    spelling = dict(zip(as_numbers(states), states, strict=True))
    return [None if v is None else spelling.get(v, v) for v in as_numbers(values)]


def _refuse_unclear_numbers(data: Data, pairs: list[tuple[States, States]], owner: str) -> None:
    """Beside the states yes and no, in that order, 0 is either the first of them or "no"."""
    backwards = {kind for _, kind in set(pairs) if positions((0, 1), kind) == [1, 0]}
    for name, (values, target) in zip(data.names, pairs, strict=True):
        numbers = target in backwards and all(type(v) is int and v >= 0 for v in values)
        if numbers and not set(values) <= set(target):
            raise ValueError(
                f"column {name!r} holds numbers, but {owner} has the states {show(target)} there, "
                "so it is unclear which is which. Say what 0 and 1 stand for with labels= in "
                f"ts.as_data or ts.read: {list(target)} if they count the states, as pgmpy's "
                f"samplers do, or else {list(target[::-1])}"
            )


def _refuse_mixed_conventions(data: Data, pairs: list[tuple[States, States]]) -> None:
    """A 0 among -1 and +1 is a third value, even when it has a column to itself."""
    first: dict[tuple[Any, States], int] = {}
    for site, (values, target) in enumerate(pairs):
        if target in ((0, 1), (-1, 1)):
            for low in {0, -1}.intersection(values):
                first.setdefault((low, target), site)
    for (low, target), site in first.items():
        if low == 0 and (-1, target) in first:
            raise ValueError(
                f"column {data.names[site]!r} holds 0 and column "
                f"{data.names[first[-1, target]]!r} holds -1; binary data is either 0/1 or -1/+1"
            )
