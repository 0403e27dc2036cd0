"""Rows under a model from another tool, which numbers and spells things in its own way.

A recipe's ``coding`` may be one of these:

- "focus": the sites are the columns in which one sequence of the alignment has a residue.
- "positions": numbers in the rows count the states from 0.
- "assumed": the parameters may be for other numbers than the model's states.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchstein.data.recoding import relabel, without_unseen
from torchstein.data.states import GAP, States, show
from torchstein.data.table import MISSING, Data


def twins(alphabet: States) -> dict[str, str]:
    """Other spellings of an alphabet's letters: a dot and a dash, and among bases T and U.

    >>> twins(tuple(".ACGU"))
    {'-': '.', 'T': 'U'}
    """
    if not _is_alphabet(alphabet):
        return {}
    pairs = [GAP + ".", "." + GAP] + ["TU", "UT"] * (set(alphabet) <= set("-.ACGTU"))
    return {
        one: other for one, other in map(tuple, pairs) if other in alphabet and one not in alphabet
    }


def _is_alphabet(states: States) -> bool:
    return all(isinstance(s, str) and len(s) == 1 for s in states) and set("ACG") <= set(states)


def are_places(names: Sequence[str]) -> bool:
    """Whether the names are rising numbers, as those of an alignment's columns are."""
    return all(map(str.isdecimal, names)) and list(names) == sorted(names, key=int)


def lined_up(data: Data, names: tuple[str, ...], states: Sequence[States], coding: str) -> Data:
    """An alignment as long as the model is matched in order, however either is numbered."""
    if not (_is_alphabet(states[0]) and are_places(names) and are_places(data.names)):
        return data
    if data.n_sites == len(names):
        return replace(data, names=names)
    if coding == "focus" and data.n_sites > len(names):
        # Only the focus sequence can show that both sides count from the same place.
        gaps = [kind.index(GAP) if GAP in kind else MISSING for kind in data.states]
        blank = (data.codes == data.codes.new_tensor(gaps)) | data.missing
        unused = torch.tensor([name not in names for name in data.names], device=blank.device)
        if not set(names) <= set(data.names) or not (blank == unused).all(1).any():
            raise ValueError(
                f"the model has {len(names)} of the alignment's {data.n_sites} columns, and no "
                f"sequence has residues in just those numbered {show(names)}. Read the alignment "
                "with focus= as plmc's -f had it, or pick the model's columns with columns="
            )
    return data


def respelled(data: Data, states: Sequence[States], coding: str) -> Data:
    """``data``, whose columns are the model's sites, with its values as the model spells them."""
    spellings: dict[States, dict[Any, Any]] = {kind: twins(kind) for kind in set(states)}
    if coding == "positions":
        spellings = {kind: other | dict(enumerate(kind)) for kind, other in spellings.items()}
    if coding == "assumed":
        values = set().union(*set(without_unseen(data).states))
        numbers = sorted(value for value in values if not isinstance(value, str))
        if len(numbers) <= 2 and not set(numbers) <= set(states[0]):
            raise ValueError(
                f"the rows hold {show(numbers)}, so it is unclear what the model's numbers are "
                "for. Give from_isingfit responses=(0, 1) if they are IsingFit's own, or "
                "responses= the data's two values if they are bootnet's graph and intercepts"
            )
    if not any(spellings.values()):
        return data
    pairs = zip(data.states, states, strict=True)
    return relabel(data, [[spellings[kind].get(v, v) for v in own] for own, kind in pairs])
