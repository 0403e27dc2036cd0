"""Giving a table's codes new meanings, without looking at what the values are."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.states import State
from torchstein.data.table import MISSING, Data, code_dtype


def relabel(data: Data, labels: Sequence[Sequence[State | None]]) -> Data:
    """``data`` with a new value for each state. Equal values merge, and None is missing."""
    if all(new is old for new, old in zip(labels, data.states, strict=True)):
        return data
    states, lookups = {}, {}
    for kind in set(map(tuple, labels)):
        states[kind] = tuple(dict.fromkeys(value for value in kind if value is not None))
        index = {value: k for k, value in enumerate(states[kind])}
        lookups[kind] = [MISSING if value is None else index[value] for value in kind]
    kinds = list(map(tuple, labels))
    n_states = max(map(len, states.values()))
    codes = translate(data.codes, [lookups[kind] for kind in kinds], n_states)
    return replace(data, codes=codes, states=tuple(states[kind] for kind in kinds))


def without_unseen(data: Data) -> Data:
    """Each column keeps only the states that it shows."""
    n_states = max(map(len, data.states))
    if not n_states:
        return data
    if n_states > 32:
        return _without_unseen_of_many(data)
    shown = torch.stack([(data.codes == k).view(torch.uint8).amax(0) for k in range(n_states)], 1)
    columns = list(zip(data.states, map(tuple, shown.tolist()), strict=True))
    seen, lookups = {}, {}
    for column in set(columns):
        kind, flags = column
        seen[column] = tuple(state for state, flag in zip(kind, flags, strict=False) if flag)
        lookups[column] = [sum(flags[:k]) if flags[k] else None for k in range(len(kind))]
    codes = translate(data.codes, [lookups[column] for column in columns], n_states)
    return replace(data, codes=codes, states=tuple(seen[column] for column in columns))


def _without_unseen_of_many(data: Data) -> Data:
    """A column at a time, so that the work does not grow with the number of states."""
    columns, seen = [], []
    for column, kind in zip(data.codes.T, data.states, strict=True):
        shown, codes = column.unique(return_inverse=True)
        seen.append(tuple(kind[code] for code in shown.tolist() if code != MISSING))
        columns.append((codes - (len(shown) - len(seen[-1]))).to(code_dtype(len(seen[-1]))))
    return replace(data, codes=torch.stack(columns, 1), states=tuple(seen))


def translate(codes: Tensor, lookups: Sequence[Sequence[int | None]], n_states: int) -> Tensor:
    """Replace each code by its entry in its column's lookup. None marks codes that are absent."""
    dtype = code_dtype(n_states)
    kinds = set(map(tuple, lookups))
    if all(new in (old, None) for kind in kinds for old, new in enumerate(kind)):
        return codes.to(dtype)
    if kinds == {(0, None, 1)}:
        return codes.clamp(max=1).to(dtype)
    width = max(map(len, kinds)) + 1
    padded = [[new or 0 for new in kind] + [MISSING] * (width - len(kind)) for kind in lookups]
    table = torch.tensor(padded, dtype=dtype, device=codes.device)
    sites = torch.arange(len(table), device=codes.device)
    result, step = torch.empty_like(codes, dtype=dtype), rows_per_piece(8 * len(table))
    for part, target in zip(codes.split(step), result.split(step), strict=True):
        target.copy_(table[sites, part.long()])
    return result
