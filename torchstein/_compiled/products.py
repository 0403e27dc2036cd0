"""Sums of products of centred indicators, by counting bits.

A word holds one indicator for 32 rows of a bucket. Vector lanes run over buckets and versions.
"""

import numpy as np
import torch
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.threads import in_threads
from torchstein._compiled.vectors import count_bits

WORD = 32


def pack(codes: Tensor, layout: Tensor, planes: Tensor) -> np.ndarray:
    """(indicators + 1, words, buckets * versions) bits. The last marks the rows that exist."""
    n_versions, _, n_sites = codes.shape
    n_words = -(-layout.shape[1] // WORD)
    bits = np.empty((len(planes) * n_sites + 1, n_words, len(layout) * n_versions), np.uint32)
    dtype = torch.int8 if planes[-1] < 2**7 else torch.int32
    arrays = (codes.to(dtype).contiguous().numpy(), layout.numpy(), planes.to(dtype).numpy())
    in_threads(_pack, len(layout), codes.numel() * len(planes) / 2, *arrays, bits)
    return bits


def centred_sums(bits: np.ndarray, terms: Tensor, centres: Tensor) -> Tensor:
    """(terms, buckets * versions): Σ over rows of Π (indicator − centre)."""
    sums = torch.empty(len(terms), bits.shape[2], dtype=torch.float32)
    work = len(terms) * 2 ** min(terms.shape[1], 5) * bits[0].size / 2
    arrays = (terms.contiguous().numpy(), centres.float().numpy(), sums.numpy())
    in_threads(_centred_sums, len(terms), work, bits, *arrays)
    return sums


@compiled
def _pack(
    start: int,
    stop: int,
    codes: np.ndarray,
    layout: np.ndarray,
    planes: np.ndarray,
    bits: np.ndarray,
) -> None:
    n_versions, _, n_sites = codes.shape
    words = np.empty((n_versions, len(bits)), np.uint32)
    for bucket in range(start, stop):
        for word in range(bits.shape[1]):
            rows = layout[bucket, word * WORD : (word + 1) * WORD]
            words[:] = 0
            for version in range(n_versions):
                for k in range(len(rows)):
                    if rows[k] < 0:
                        break
                    row, bit = codes[version, rows[k]], np.uint32(1 << k)
                    words[version, -1] |= bit
                    for plane in range(len(planes)):
                        state, target = planes[plane], words[version, plane * n_sites :]
                        for site in range(n_sites):
                            target[site] |= bit if row[site] == state else np.uint32(0)
            for indicator in range(len(bits)):
                for version in range(n_versions):
                    bits[indicator, word, bucket * n_versions + version] = words[version, indicator]


@compiled
def _centred_sums(
    start: int,
    stop: int,
    bits: np.ndarray,
    terms: np.ndarray,
    centres: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Expand the product over subsets of all members but the last.

    Terms come in sorted order, so most share those members, and their masks, with the one before.
    """
    n_lanes, order = bits.shape[2], terms.shape[1]
    masks = np.empty((2 ** (order - 1), n_lanes), np.uint32)
    weights = np.empty(len(masks), np.float32)
    shared = np.empty(n_lanes, np.float32)
    first = start
    while first < stop:
        last = order - 1
        while terms[first, last] < 0:
            last -= 1
        end = first + 1
        while end < min(stop, first + 16) and _same_but_last(terms, first, end, last):
            end += 1
        sums[first:end] = 0
        for word in range(bits.shape[1]):
            for lane in range(n_lanes):
                masks[0, lane], shared[lane] = bits[-1, word, lane], 0
            weights[0] = 1
            for k in range(last):
                member = bits[terms[first, k], word]
                for subset in range(2**k):
                    weights[2**k + subset] = weights[subset]
                    weights[subset] *= -centres[terms[first, k]]
                    source, target = masks[subset], masks[2**k + subset]
                    for lane in range(n_lanes):
                        target[lane] = source[lane] & member[lane]
            for subset in range(2**last):
                _add_counts(shared, masks[subset], masks[0], weights[subset])
            for term in range(first, end):
                total, centre = sums[term], centres[terms[term, last]]
                member = bits[terms[term, last], word]
                for lane in range(n_lanes):
                    total[lane] -= centre * shared[lane]
                for subset in range(2**last):
                    _add_counts(total, masks[subset], member, weights[subset])
        first = end


@compiled
def _same_but_last(terms: np.ndarray, first: int, other: int, last: int) -> bool:
    for k in range(terms.shape[1]):
        if k != last and terms[first, k] != terms[other, k]:
            return False
    return terms[other, last] >= 0


@compiled
def _add_counts(total: np.ndarray, left: np.ndarray, right: np.ndarray, weight: float) -> None:
    for lane in range(len(total)):
        count = count_bits(np.uint32(left[lane] & right[lane]))
        total[lane] += weight * np.float32(np.int32(count))
