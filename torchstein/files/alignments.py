"""Alignments of proteins, RNA and DNA, and which of their sequences are relatives."""

import re
from collections.abc import Sequence
from dataclasses import replace
from io import StringIO
from typing import Any

import numpy as np
import torch

from torchstein._support import limits
from torchstein._support.progress import progress
from torchstein._support.wording import count
from torchstein.data.encoding import as_data
from torchstein.data.imported import twins
from torchstein.data.states import GAP, per_site
from torchstein.data.table import MISSING, Data
from torchstein.files.options import Options
from torchstein.files.roles import assign_roles
from torchstein.files.source import Source

PROTEIN, DNA, RNA = "-ACDEFGHIKLMNPQRSTVWY", "-ACGT", "-ACGU"
_UNKNOWN_RESIDUES, _UNKNOWN_BASES = "XBZJUO*?", "NRYSWKMBDHVX?"
_INSERTIONS = str.maketrans("", "", "abcdefghijklmnopqrstuvwxyz.")

USUAL_IDENTITY = 0.8
# In shorter alignments, unrelated sequences are often this alike, and weights would distort them.
SHORTEST_REWEIGHTED = 30


def as_states(alphabet: Sequence[str]) -> list[Any]:
    """An alphabet of digits stands for numbers, as it does in a data file."""
    return list(map(int, alphabet)) if all(map(str.isdecimal, alphabet)) else list(alphabet)


def read_fasta(source: Source, options: Options) -> Data:
    """FASTA, A2M or A3M. The last two mark insertions by lower case and dots."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    with source.text(options.encoding) as text:
        records = list(SimpleFastaParser(line.lstrip() for line in text if line.strip()))
    if not records:
        raise ValueError("it holds no sequence; each starts with a line that begins with '>'")
    titles = [title for title, _ in records]
    sequences = ["".join(sequence.split()) for _, sequence in records]
    inserts = _marks_insertions(sequences, options.format == "a2m")
    numbers = _focus_numbers(titles, sequences, inserts, options.focus)
    if inserts:
        sequences = [sequence.translate(_INSERTIONS) for sequence in sequences]
    return _from_letters(_letters(titles, sequences), numbers, options)


def read_aln(source: Source, options: Options) -> Data:
    """A sequence on each line, as PSICOV and CCMpred take them, or Clustal's blocks."""
    from Bio import Align

    with source.text(options.encoding) as text:
        lines = [(number, line.strip()) for number, line in enumerate(text, 1) if line.strip()]
    if not lines or lines[0][1].startswith(">"):
        return read_fasta(source, options)
    if len(lines[0][1].split()) == 1:
        titles, sequences = [f"line {k}" for k, _ in lines], [line for _, line in lines]
    else:
        with source.text(options.encoding) as text:
            # The parser insists on a whole line of consensus marks, which editors trim.
            kept = (line for line in text if line.isspace() or line.strip(" *:.\n"))
            alignment = Align.read(StringIO("".join(kept)), "clustal")
        titles, sequences = [r.id for r in alignment.sequences], list(alignment)
    return _from_letters(_letters(titles, sequences), None, options)


def read_stockholm(source: Source, options: Options) -> Data:
    """Stockholm, less the columns that its reference line or lower case marks as insertions."""
    from Bio import AlignIO

    with source.text(options.encoding) as text:
        alignment = AlignIO.read(text, "stockholm")
    letters = _letters([r.id for r in alignment], [str(r.seq) for r in alignment])
    lower, upper = _cases(letters)
    if reference := alignment.column_annotations.get("reference_annotation"):
        letters = letters[:, [mark not in ".-_~" for mark in reference]]
    elif upper.any():
        letters = letters[:, upper | ~lower]
    return _from_letters(letters, None, options)


def _cases(letters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which columns hold a lower-case letter, and which an upper-case one."""
    lower, upper = (((letters >= first) & (letters < first + 26)).any(0) for first in b"aA")
    return np.asarray(lower), np.asarray(upper)


def _marks_insertions(sequences: list[str], declared: bool) -> bool:
    """Whether lower case and dots are insertions. In some files a dot is the gap, as in Rfam's."""
    lengths = {len(sequence.translate(_INSERTIONS)) for sequence in sequences}
    if len(set(map(len, sequences))) > 1:
        return declared or (len(lengths) == 1 and lengths != {0})
    letters = _letters([], sequences)
    lower, upper = _cases(letters)
    if declared:
        return bool(lower.any() or not (upper & (letters == ord(".")).any(0)).any())
    return bool(lower.any() and upper.any() and not (lower & upper).any())


def _focus_numbers(
    titles: list[str], sequences: list[str], inserts: bool, focus: str | None
) -> list[int] | None:
    """The sites' numbers as ``plmc -f`` gives them: a column's place, from the focus's start.

    A title such as P12345/24-286 starts at 24. Gaps and insertions take up a number too.
    """
    spans = [re.match(r"\S+?/(\d+)-\d+", title) for title in titles]
    if focus is not None:
        row = next((k for k, title in enumerate(titles) if title.startswith(focus)), None)
        if row is None:
            raise ValueError(f"no sequence has a title that starts with focus={focus!r}")
    elif spans[0] and (inserts or not all(spans)):
        row = 0
    else:
        return None  # In a family's plain alignment every title has a span, and none stands out.
    start = int(span[1]) if (span := spans[row]) else 1
    columns = enumerate(sequences[row], start)
    return [k for k, letter in columns if not inserts or letter.translate(_INSERTIONS)]


def _letters(titles: list[str], sequences: list[str]) -> np.ndarray:
    length = len(sequences[0])
    for title, sequence in zip(titles, sequences, strict=False):
        if len(sequence) != length:
            raise ValueError(
                f"sequence {title!r} has {len(sequence)} columns, but the first has {length}; "
                "the sequences must be aligned"
            )
    limits.check_size(len(sequences), length)
    joined = "".join(sequences).encode("ascii", "replace")
    return np.frombuffer(joined, np.uint8).reshape(len(sequences), length)


def _from_letters(letters: np.ndarray, numbers: list[int] | None, options: Options) -> Data:
    if not letters.size:
        raise ValueError("the alignment has no columns besides insertions")
    names = list(map(str, numbers or range(1, letters.shape[1] + 1)))
    roles = assign_roles(names, len(names), None, options)
    tidy = np.frombuffer(bytes(range(256)).upper().replace(b".", b"-").replace(b"~", b"-"), "u1")
    letters = tidy[letters]
    alphabet, unknown = _alphabet(letters)
    if alphabet in (DNA, RNA):
        letters[(letters == ord("T")) | (letters == ord("U"))] = ord(alphabet[-1])
    if options.states is not None:
        alphabet = "".join(map(str, per_site(options.states, 1)[0]))
    alphabet = alphabet if options.gap else alphabet.replace(GAP, "").replace(".", "")
    lookup = np.full(256, MISSING - 1, np.int8)
    lookup[list((unknown + GAP).encode())] = MISSING
    for letter, twin in twins(tuple(alphabet)).items():
        lookup[ord(letter)] = alphabet.index(twin)
    lookup[list(alphabet.upper().encode())] = range(len(alphabet))
    lookup[[ord(mark) for mark in map(str, options.missing) if len(mark) == 1]] = MISSING
    codes = lookup[letters][:, roles.sites]
    if codes.min() < MISSING:
        row, site = np.argwhere(codes < MISSING)[0]
        raise ValueError(
            f"sequence {row} has {chr(letters[row, roles.sites[site]])!r} in column "
            f"{roles.site_names[site]!r}, which is not in the alphabet {alphabet}; give states="
        )
    states, ordered = (tuple(as_states(alphabet)),) * len(roles.sites), (True,) * len(roles.sites)
    data = as_data(Data(torch.from_numpy(codes).contiguous(), roles.site_names, states, ordered))
    identity = options.reweight
    if identity is None or identity is True:
        identity = USUAL_IDENTITY if identity or len(names) >= SHORTEST_REWEIGHTED else 0
    if identity == 0:
        return data
    weights, groups = relatives(letters, identity)
    if weights.min() == 1:
        return data
    note = (
        f"sequences are reweighted at {identity:.0%} identity: "
        f"the file's {len(data):,} weigh as {weights.sum():,.0f}, "
        f"and form {count(int(groups.max()) + 1, 'group')} of relatives"
    )
    return replace(data.annotate(weights=weights, groups=groups), notes=(note,))


def _alphabet(letters: np.ndarray) -> tuple[str, str]:
    """The alphabet, and its letters for an unknown state."""
    counts = torch.bincount(torch.from_numpy(letters).flatten(), minlength=256).numpy()

    def share(kinds: str) -> float:
        return counts[list(set(kinds.encode()))].sum() / max(1, letters.size - counts[ord(GAP)])

    if share("01") == 1:
        return "01", ""
    if share("ACGTU" + _UNKNOWN_BASES) < 1 or share("ACGTUN") < 0.9:
        return PROTEIN, _UNKNOWN_RESIDUES
    return RNA if share("U") > share("T") else DNA, _UNKNOWN_BASES


def relatives(letters: np.ndarray, identity: float) -> tuple[np.ndarray, np.ndarray]:
    """Each row's weight and group. Relatives agree in at least this share of the columns.

    A weight is 1 / (the number of a row's relatives, itself included). Groups are the smallest
    that never part two relatives.

    >>> weights, groups = relatives(np.array([[0, 0, 0], [0, 0, 1], [2, 2, 2]]), 0.6)
    >>> weights.tolist(), groups.tolist()
    ([0.5, 0.5, 1.0], [0, 0, 1])
    """
    if not 0 < identity <= 1:
        raise ValueError(f"reweight= is a share of identical columns, from 0 to 1, not {identity}")
    rows, inverse, copies = np.unique(letters, axis=0, return_inverse=True, return_counts=True)
    n_rows, length = rows.shape
    if n_rows**2 * length > limits.MAX_COMPARISONS:
        raise ValueError(
            f"{n_rows:,} sequences of {length:,} columns are too many to reweight; give reweight=0"
        )
    columns, needed = np.ascontiguousarray(rows.T), np.ceil(identity * length - 1e-9)
    neighbours, step = np.zeros(n_rows), max(1, 2**19 // n_rows)
    groups = np.arange(n_rows)
    for start in progress(range(0, n_rows, step), "reweighting"):
        # Each pair is compared once: a block of rows with itself and all later rows.
        block = slice(start, start + step)
        matches = np.zeros((len(rows[block]), n_rows - start), np.min_scalar_type(length))
        for column in columns:
            matches += (column[block, None] == column[start:]).view(np.uint8)
        first, second = (index + start for index in np.nonzero(matches >= int(needed)))
        later = second >= start + step
        neighbours += np.bincount(first, copies[second], n_rows)
        neighbours += np.bincount(second[later], copies[first[later]], n_rows)
        groups = _joined(groups, groups[first], groups[second])
    return 1 / neighbours[inverse.ravel()], groups[inverse.ravel()]


def _joined(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The groups, numbered without gaps, once each of ``first`` is merged with its ``second``."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not (apart := first != second).any():
        return groups
    n_groups = groups.max() + 1
    links = coo_array((apart[apart], (first[apart], second[apart])), shape=(n_groups, n_groups))
    return connected_components(links, directed=False)[1][groups]
