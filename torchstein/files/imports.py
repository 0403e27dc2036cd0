"""Other tools' model files. No count in a header is believed until the file has borne it out."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from torchstein._support import limits
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.data.recipe import Recipe
from torchstein.files.alignments import PROTEIN, RNA, as_states
from torchstein.files.source import Source
from torchstein.model import Model
from torchstein.models.pairwise.ising import Ising
from torchstein.models.pairwise.potts import Potts

Imported = TypeVar("Imported", bound=Model)


def mark_fitted(model: Imported, tool: str, coding: str = "") -> Imported:
    """The model, with the record that another tool fitted it to rows that are not known."""
    model.recipe = Recipe(parameters=parameter_fingerprint(model), tool=tool, coding=coding)
    return model


def require(given: Any, attribute: str, expected: str) -> Any:
    """An attribute that only the ``expected`` kind of object has."""
    if not hasattr(given, attribute):
        raise ValueError(f"expected {expected}, not this {type(given).__name__}")
    return getattr(given, attribute)


def site_numbers(variables: Iterable[Any]) -> Mapping[Any, int]:
    """Each variable's site. Numbered variables go in order, as the columns of an array do."""
    labels = list(dict.fromkeys(variables))
    if all(isinstance(label, int | np.integer) for label in labels):
        labels.sort()
    return {label: site for site, label in enumerate(labels)}


def load_plmc(source: Source) -> Model:
    """The parameters that plmc writes with ``-o``, as EVcouplings reads them."""
    d, q, n_valid, n_skipped = struct.unpack("<4i", source.head(16))
    n_pairs = d * (d - 1) // 2
    numbers_at = 40 + q + 4 * (n_valid + n_skipped) + d
    fields_at = numbers_at + 4 * d + 4 * d * q
    couplings_at = fields_at + 4 * d * q + 4 * n_pairs * q * q
    size, expected = source.path.stat().st_size, couplings_at + 4 * n_pairs * q * q
    if min(d - 1, n_valid, n_skipped) < 0 or size != expected:
        raise ValueError(
            f"it is not a whole plmc file: {d:,} sites of {q} states, as its header claims, "
            f"take {expected:,} bytes, and it has {size:,}"
        )

    def section(dtype: str, offset: int, *shape: int) -> np.ndarray:
        return np.fromfile(source.path, dtype, math.prod(shape), offset=offset).reshape(shape)

    model = Potts(
        section("<f4", couplings_at, n_pairs, q, q),
        section("<f4", fields_at, d, q),
        edges=np.stack(np.triu_indices(d, 1), 1),
        names=map(str, section("<i4", numbers_at, d)),
        states=as_states(list(map(chr, section("u1", 40, q)))),
    )
    return mark_fitted(model, "plmc", "focus")


def load_adabmdca(source: Source) -> Model:
    """Lines ``J i j a b v`` and ``h i a v``, or for spins ``J i j v`` and ``h i v``.

    A coupling that is left out is zero.
    """
    field_lines: list[str] = []

    def coupling_lines(text: Iterable[str]) -> Iterator[str]:
        # loadtxt warns if it gets no line, and a model may have no coupling.
        yield "J 0 0 0" if spins else "J 0 0 - - 0"
        for number, line in enumerate(map(str.strip, text), 1):
            if line.startswith(("J ", "J\t")):
                yield line
            elif line.startswith(("h ", "h\t")):
                field_lines.append(line)
            elif line:
                raise ValueError(f"line {number} is neither {pair_form!r} nor {field_form!r}")

    with source.text() as text:
        first = next(filter(None, map(str.split, text)))
    spins = (first[0], len(first)) in (("J", 4), ("h", 3))
    pair_form, field_form = ("J i j v", "h i v") if spins else ("J i j a b v", "h i a v")
    with source.text() as text:
        pairs = _records(coupling_lines(text), pair_form)[1:]
    if not field_lines:
        raise ValueError(f"it has no line {field_form!r}; is it cut short?")
    h = _records(field_lines, field_form)
    i, j, d = pairs["i"].astype(np.int64), pairs["j"].astype(np.int64), int(h["i"].max()) + 1
    if len(outside := pairs[(np.minimum(i, j) < 0) | (np.maximum(i, j) >= d)]):
        raise ValueError(
            f"it couples sites {outside['i'][0]} and {outside['j'][0]}, but has fields for "
            f"only {d} sites; is it cut short?"
        )
    return _adabmdca_spins(pairs, h) if spins else _adabmdca_potts(pairs, h)


def _adabmdca_spins(pairs: np.ndarray, h: np.ndarray) -> Model:
    """Its alignments hold 0 and 1, and its parameters are for -1 and +1."""
    order = h["i"].argsort()
    if not np.array_equal(h["i"][order], range(len(h))):
        raise ValueError("it needs one line 'h i v' for each site; is it cut short?")
    model = Ising(
        pairs["v"],
        h["v"][order],
        edges=np.stack([pairs["i"], pairs["j"]], 1),
        names=map(str, range(1, len(h) + 1)),
        states=(0, 1),
    )
    return mark_fitted(model, "adabmDCA")


def _adabmdca_potts(pairs: np.ndarray, h: np.ndarray) -> Model:
    letters = list(dict.fromkeys(h["a"].tolist()))
    if all(map(bytes.isdigit, letters)):
        letters.sort(key=int)
    alphabet, d, q = list(map(bytes.decode, letters)), int(h["i"].max()) + 1, len(letters)
    known, order = np.array(letters), np.argsort(letters)

    def codes(states: np.ndarray) -> np.ndarray:
        found = order[np.searchsorted(known, states, sorter=order).clip(max=q - 1)]
        if len(unknown := states[known[found] != states]):
            raise ValueError(f"it couples the state {unknown[0].decode()!r}, which has no field")
        return found

    slots = h["i"] * np.int64(q) + codes(h["a"])
    if not len(slots) == len(np.unique(slots)) == d * q or slots.min() < 0:
        raise ValueError("it needs one line 'h i a v' for each site and state; is it cut short?")
    fields = h["v"][slots.argsort()].reshape(d, q)

    i, j = pairs["i"].astype(np.int64), pairs["j"].astype(np.int64)
    a, b = codes(pairs["a"]), codes(pairs["b"])
    keys, edge = np.unique(np.minimum(i, j) * d + np.maximum(i, j), return_inverse=True)
    limits.check_unpacked(4 * len(keys) * q * q)
    slots = edge * q * q + np.where(i < j, a * q + b, b * q + a)
    blocks, given = np.zeros(len(keys) * q * q, np.float32), np.zeros(len(keys) * q * q, bool)
    blocks[slots], given[slots] = pairs["v"], True
    if given.sum() < len(slots):
        raise ValueError("it gives some coupling more than once")
    # Older versions write a state's position in the usual alphabet, not its letter.
    usual = {len(PROTEIN): PROTEIN, len(RNA): RNA}
    numbered = alphabet == list(map(str, range(q)))
    model = Potts(
        blocks.reshape(-1, q, q),
        fields,
        edges=np.stack(np.divmod(keys, d), 1),
        names=map(str, range(1, d + 1)),
        states=usual[q] if numbered and q in usual else as_states(alphabet),
    )
    return mark_fitted(model, "adabmDCA", "positions" if numbered else "")


def _records(lines: Iterable[str], form: str) -> np.ndarray:
    kinds = {"i": "i4", "j": "i4", "v": "f4"}
    try:
        dtype = [(name, kinds.get(name, "S4")) for name in form.split()]
        return np.loadtxt(lines, dtype, comments=None, ndmin=1)
    except ValueError as error:
        raise ValueError(f"expected lines {form!r}: {str(error).partition(';')[0]}") from None
