"""How often DistilBERT is rejected on sentences whose tested token it drew itself.

python -m experiments.language_level
"""

import re
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

import torchstein as ts
from experiments.network_level import report
from torchstein._support.progress import progress

NAME = "distilbert/distilbert-base-uncased"
TRIALS = {1: 1000, 5: 1000, 25: 1000, 300: 200}


def sentences(count: int) -> list[str]:
    """English that every Python has: sentences of its language reference."""
    text = " ".join(" ".join(topics.values()).split())
    found = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z][^.*=>|]{20,200}\.", text))
    return np.random.default_rng(0).choice(list(found), count, replace=False).tolist()


class Remembering(ts.MaskedLM):
    """The same model, which runs the network once for each context."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.known: dict[tuple, Tensor] = {}

    def masked_logits(self, codes: Tensor, positions: Tensor) -> Tensor:
        contexts = codes.scatter(1, positions[:, None], -1).tolist()
        keys = [tuple(row) for row in contexts]
        if not all(key in self.known for key in keys):
            self.known |= zip(keys, super().masked_logits(codes, positions), strict=True)
        return torch.stack([self.known[key] for key in keys])


def main() -> None:
    model = Remembering.from_pretrained(NAME)
    # Redrawing marks a position in each sentence, which later redraws keep.
    pool, rng = model.redraw(sentences(600), rng=0), np.random.default_rng(0)

    def pvalues(n_rows: int, trials: int, temperature: float) -> list[float]:
        found = []
        for k in progress(range(1, trials + 1), f"{n_rows} sentences"):
            rows = pool.take(rng.choice(len(pool), n_rows, replace=False))
            drawn = model.redraw(rows, temperature=temperature, rng=k)
            found.append(ts.gof_test(model, drawn, n_resamples=199, rng=k).pvalue)
        return found

    for n_rows, trials in TRIALS.items():
        report(f"{n_rows} sentences", pvalues(n_rows, trials, 1.0))
    report("300 sentences drawn at temperature 1.2", pvalues(300, 50, 1.2))


if __name__ == "__main__":
    main()
