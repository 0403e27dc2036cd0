"""Which tokens wrote a text. A decoder can draw other ones than the tokenizer would choose.

So they are drawn from the model, given the text, by a particle filter that goes along its letters.
If the model wrote the text, they then follow the model as the lost tokens did.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

#: A spelling with less than this share of the weight survives only by chance, and gains if it does.
_LEAST_SHARE = 0.1


class Path(NamedTuple):
    """Some tokens, their log weight, and where the network's cache holds all but the last."""

    tokens: tuple[int, ...]
    slots: tuple[int, ...]
    weight: float


#: It yields a path with the tokens that could come next, and is sent their log-probabilities.
Search = Generator[tuple[Path, list[int]], list[float], list[int] | None]


def search(
    prompt: Sequence[int], text: str, pieces: Mapping[str, int], longest: int, rng: Any
) -> Search:
    """Draw the tokens of ``text``, which is in the letters of ``pieces``. None if none was found.

    No piece has more than ``longest`` letters.
    """
    for n_fed in range(1, len(prompt)):
        yield Path(tuple(prompt[:n_fed]), tuple(range(n_fed - 1)), 0.0), []
    n_fed = len(prompt) - 1
    waiting: dict[int, list[Path]] = defaultdict(list)
    waiting[0].append(Path(tuple(prompt), tuple(range(n_fed)), 0.0))
    while waiting and (start := min(waiting)) < len(text):
        # Every rival has paid for at least as much of the text.
        total = np.logaddexp.reduce([path.weight for paths in waiting.values() for path in paths])
        stops = range(start + 1, min(start + longest, len(text)) + 1)
        options = {stop: pieces[text[start:stop]] for stop in stops if text[start:stop] in pieces}
        for path in _survivors(waiting.pop(start), total + math.log(_LEAST_SHARE), rng):
            log_chances = yield path, list(options.values())
            slots, n_fed = (*path.slots, n_fed), n_fed + 1
            for (stop, token), own in zip(options.items(), log_chances, strict=True):
                waiting[stop].append(Path((*path.tokens, token), slots, path.weight + own))
    if not waiting:
        return None
    paths = waiting[len(text)]
    best = np.argmax([path.weight for path in paths] + rng.gumbel(size=len(paths)))
    return list(paths[best].tokens[len(prompt) :])


def _survivors(paths: list[Path], bar: float, rng: Any) -> list[Path]:
    """Systematic resampling of the paths below the bar, which keeps each one's expected weight."""
    chances = np.exp(np.minimum([path.weight - bar for path in paths], 0))
    kept = np.diff(np.floor(np.cumsum([rng.random(), *chances]))) > 0
    return [p._replace(weight=max(p.weight, bar)) for p, k in zip(paths, kept, strict=True) if k]


def run(
    searches: list[Search], network: Any, weigh: Callable[[Tensor, Tensor], Tensor], window: int
) -> list[list[int] | None]:
    """Answer all the searches, with one token of each in a step.

    All of a search's paths share one row of the cache, and the mask shows each its own tokens.
    ``weigh`` takes (n, q) logits and (n, options) tokens to their log-probabilities.
    """
    results: list[list[int] | None] = [None] * len(searches)
    answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
    cache, n_fed = None, 0
    while True:
        asked, kept = {}, []
        for row, (number, answer) in enumerate(answers.items()):
            try:
                asked[number] = searches[number].send(answer)
                kept.append(row)
            except StopIteration as stop:
                results[number] = stop.value
        if not asked:
            return results
        if cache is not None and len(kept) < len(answers):
            cache.batch_select_indices(torch.tensor(kept, device=network.device))
        mask = np.zeros((len(asked), n_fed + 1), np.int64)
        options = np.zeros((len(asked), max(1, *(len(o) for _, o in asked.values()))), np.int64)
        for row, (path, tokens) in enumerate(asked.values()):
            mask[row, [*path.slots, n_fed]], options[row, : len(tokens)] = 1, tokens
        inputs = {
            "input_ids": [path.tokens[-1:] for path, _ in asked.values()],
            "position_ids": [[min(len(path.slots), window - 1)] for path, _ in asked.values()],
            "attention_mask": mask,
        }
        inputs = {name: torch.tensor(v, device=network.device) for name, v in inputs.items()}
        output = network(**inputs, cache=cache, use_cache=True, return_dict=True)
        if (cache := output.get("cache")) is None or any(cache.is_linear):
            raise ValueError("a recurrent network cannot compare spellings; give it token ids")
        weights = weigh(output.logits[:, 0], torch.tensor(options, device=network.device)).tolist()
        pairs = zip(asked.items(), weights, strict=True)
        answers, n_fed = {number: own[: len(ask[1])] for (number, ask), own in pairs}, n_fed + 1
