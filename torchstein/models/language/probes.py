"""What is measured on a tested token: confidence, frequency, position and embedding."""

import unicodedata
from collections.abc import Sequence

import torch
from torch import Tensor

_RANKS = (200, 1_000, 10_000)
_UNLIKELY = (1e-2, 1e-4)
_PLACES = ("first token", "first third", "middle third", "last third", "last token")
_DIRECTIONS = 16
_COMMON = 5_000


class Vocabulary:
    """Statistics of a token that need no context: its frequency and its embedding.

    Args:
        texts: The text of each token, in the vocabulary's order; empty for special tokens.
        embeddings: (vocabulary, width) the tokens' input embeddings.

    Attributes:
        commonest: The tokens, roughly from common to rare.
    """

    def __init__(self, texts: Sequence[str], embeddings: Tensor) -> None:
        words = [text.strip() for text in texts]
        ranks = _frequency_ranks([word or text for word, text in zip(words, texts, strict=True)])
        self.commonest: list[int] = ranks.argsort().tolist()
        ranks = ranks.to(embeddings.device)
        # Zipf's law, flattened over the alphabet, whose order says nothing.
        frequencies = 1 / (ranks + 100).to(embeddings.dtype)
        frequencies /= frequencies.sum()
        self.cuts = [cut for cut in _RANKS if cut < len(words)]
        classes = torch.tensor([(_is_punctuation(word), word.isdigit()) for word in words])
        columns = [frequencies.log(), *(ranks < cut for cut in self.cuts)]
        self.frequency = torch.cat([torch.stack(columns, 1), classes.to(ranks.device)], 1)
        self.embedding = _principal_scores(embeddings, frequencies)
        # Words name a direction better than letters do, but a protein has only letters.
        shortest = 2 if 2 * sum(len(word) > 1 for word in words) > len(words) else 1
        telling = torch.tensor([len(word) >= shortest for word in words], device=ranks.device)
        well_known = ((ranks < _COMMON) & telling).nonzero()[:, 0]
        self.leanings = [
            f"the lean towards tokens like {_examples(words, order[::-1])} "
            f"and away from {_examples(words, order)}"
            for order in well_known[self.embedding[well_known].argsort(0)].T.tolist()
        ]

    def names(self, amount: str) -> dict[str, list[str]]:
        """What findings call the probes, where a class of tokens is measured by ``amount``."""
        classes = [*(f"the {cut:,} most common tokens" for cut in self.cuts), "punctuation"]
        amounts = [f"{amount} of {name}" for name in [*classes, "numbers"]]
        return {
            "frequency": ["the log-frequency of the token", *amounts],
            "embedding": self.leanings,
        }

    def measure(self, tokens: Tensor) -> dict[str, Tensor]:
        """For each kind, (rows, versions, probes), from (rows, versions) tokens."""
        tables = {"frequency": self.frequency, "embedding": self.embedding}
        return {kind: table.to(tokens.device)[tokens] for kind, table in tables.items()}


class TokenProbes:
    """Statistics of a masked token in its context, with the names that findings give them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.names = {
            "confidence": [
                "the log-probability of the token",
                "the share of tokens that are the model's first choice",
                *(f"the share of tokens with a probability below {cut:g}" for cut in _UNLIKELY),
            ],
            "position": [f"the log-probability in a sentence's {place}" for place in _PLACES],
        } | vocabulary.names("the share")

    def measure(
        self, log_chances: Tensor, tokens: Tensor, positions: Tensor, lengths: Tensor
    ) -> dict[str, Tensor]:
        """For each kind, (rows, versions, probes), from the (rows, versions) tested tokens."""
        own = log_chances.gather(1, tokens)
        first_choice = tokens == log_chances.argmax(1, keepdim=True)
        unlikely = [own.exp() < cut for cut in _UNLIKELY]
        third = 3 * positions // lengths
        places = [positions == 0, third == 0, third == 1, third == 2, positions == lengths - 1]
        return {
            "confidence": torch.stack([own, first_choice, *unlikely], 2),
            "position": own[..., None] * torch.stack(places, 1)[:, None],
        } | self.vocabulary.measure(tokens)


def _frequency_ranks(words: Sequence[str]) -> Tensor:
    """Subword vocabularies list their alphabet, and then their pieces from common to rare."""
    start = next((k for k, word in enumerate(words) if len(word) > 1 and word.isalpha()), 0)
    rare = [
        not word or (k < start and not (len(word) == 1 and word.isascii()))
        for k, word in enumerate(words)
    ]
    return torch.tensor(rare).int().argsort(stable=True).argsort()


def _principal_scores(embeddings: Tensor, frequencies: Tensor) -> Tensor:
    """Each token's place along the directions in which running text varies most."""
    weights, common = frequencies.topk(min(_COMMON, len(frequencies)))
    spread = embeddings[common].T.cov(correction=0, aweights=weights)
    directions = torch.linalg.eigh(spread).eigenvectors.flip(1)[:, :_DIRECTIONS]
    scores = embeddings @ directions
    return scores - frequencies @ scores


def _is_punctuation(word: str) -> bool:
    return bool(word) and all(unicodedata.category(letter).startswith("P") for letter in word)


def _examples(words: Sequence[str], order: Sequence[int]) -> str:
    return ", ".join(repr(words[token]) for token in order[:3])
