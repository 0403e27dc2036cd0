"""The parities of many sets of sites, in the data and its copies, by counting bits."""

import numpy as np
import torch
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.products import pack
from torchstein._compiled.threads import in_threads
from torchstein._compiled.vectors import count_bits

#: A set is looked at closely if it lies this many standard deviations from the first copy.
WORTH_A_LOOK = 2.5


def best_extensions(codes: Tensor, stems: Tensor) -> tuple[Tensor, Tensor]:
    """For each stem, the best score of a later site that extends it, and that site."""
    n_rows, n_sites = codes.shape[1:]
    layout = torch.nn.functional.pad(torch.arange(n_rows), (0, -n_rows % 256), value=-1)
    words = pack(codes, layout[None], torch.ones(1))[:-1]
    bits = words.transpose(0, 2, 1).copy().view(np.uint64)
    scores, last = np.zeros(len(stems), np.float32), np.zeros(len(stems), np.int64)
    work = len(stems) * n_sites * bits.shape[2]
    in_threads(_best_extensions, len(stems), work, bits, stems.numpy(), scores, last)
    return torch.from_numpy(scores), torch.from_numpy(last)


@compiled
def _best_extensions(
    start: int,
    stop: int,
    bits: np.ndarray,
    stems: np.ndarray,
    scores: np.ndarray,
    last: np.ndarray,
) -> None:
    n_sites, n_versions, n_words = bits.shape
    flat = bits.reshape(n_sites, -1)
    stem = np.empty(n_versions * n_words, np.uint64)
    for k in range(start, stop):
        stem[:] = 0
        for site in stems[k]:
            for word in range(len(stem)):
                stem[word] ^= flat[site, word]
        for site in range(stems[k, -1] + 1, n_sites):
            more, differing = _compare(stem, flat[site], n_words, n_words)
            if (2 * more - differing) ** 2 < WORTH_A_LOOK**2 * differing or not differing:
                continue
            for version in range(2, n_versions):
                counts = _compare(stem, flat[site], version * n_words, n_words)
                more, differing = more + counts[0], differing + counts[1]
            score = abs(2 * more - differing) / np.sqrt(differing * n_versions / 2 + 1)
            if score > scores[k]:
                scores[k], last[k] = score, site


@compiled
def _compare(stem: np.ndarray, site: np.ndarray, copy: int, n_words: int) -> tuple[int, int]:
    """The rows in which only the data is odd, and those in which data and copy differ."""
    more = differing = np.int64(0)
    for word in range(np.uint64(n_words)):
        other = np.uint64(copy) + word
        odd = stem[word] ^ site[word]
        differs = odd ^ stem[other] ^ site[other]
        more += np.int64(count_bits(differs & odd))
        differing += np.int64(count_bits(differs))
    return int(more), int(differing)
