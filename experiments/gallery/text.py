"""What do character chains, a Potts model and DistilBERT miss in English?

python -m experiments.gallery.text

The text is Python's own language reference, unless --data names a text file.
"""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import torchstein as ts
from experiments.gallery.common import COLOURS, figure, options, p_text, print_table, ranking, sizes
from torchstein.results.sizes import size_of

ALPHABET = "_abcdefghijklmnopqrstuvwxyz"
WIDTH = 6
NETWORK = "distilbert/distilbert-base-uncased"
N_SENTENCES = 400
N_SAMPLES = 20


def sentences(path: Path) -> list[str]:
    """The distinct plain sentences of a text file, or else of Python's language reference."""
    text = path.read_text(encoding="utf-8") if path.is_file() else " ".join(topics.values())
    found = re.findall(r"(?<=\. )[A-Z][a-z][^.*=>|]{20,200}\.", " ".join(text.split()))
    return np.random.default_rng(0).permutation(sorted(set(found))).tolist()


def windows(texts: list[str]) -> ts.Data:
    """Each sentence's letters and spaces, cut into windows that form one group."""
    rows, groups = [], []
    for number, text in enumerate(texts):
        # Windows must not all begin where a sentence does.
        letters = re.sub("[^a-z]+", "_", text.lower())[number % WIDTH :]
        cut = re.findall("." * WIDTH, letters)
        rows += cut
        groups += [number] * len(cut)
    return ts.as_data(rows, states=list(ALPHABET), groups=groups)


def chain(order: int, data: ts.Data) -> ts.FactorGraph:
    """A Markov chain from counts. Each context borrows five letters from the next shorter one."""
    chances, tables = np.full(len(ALPHABET), 1 / len(ALPHABET)), []
    for size in range(1, order + 2):
        counts = np.zeros((len(ALPHABET),) * size)
        np.add.at(counts, tuple(data.codes.unfold(1, size, 1).reshape(-1, size).T.numpy()), 1)
        chances = (counts + 5 * chances) / (counts.sum(-1, keepdims=True) + 5)
        tables.append(np.log(chances, dtype=np.float32))
    factors = [(range(max(0, i - order), i + 1), tables[min(i, order)]) for i in range(WIDTH)]
    return ts.FactorGraph([len(ALPHABET)] * WIDTH, factors, states=list(ALPHABET))


def pattern(finding: ts.Finding) -> str:
    """A finding's letters, with ? for any letter between them, as in "_?h"."""
    letters = dict(zip(finding.sites, finding.states, strict=True))
    return "".join(letters.get(site, "?") for site in range(WIDTH)).strip("?")


def main() -> None:
    texts = sentences(options(__doc__).data)
    train, held = windows(texts[len(texts) // 4 :]), windows(texts[: len(texts) // 4])
    print(f"{len(texts):,} sentences: {len(train):,} windows to fit, and {len(held):,} to test.")
    models = {
        "chain of order 1": chain(1, train),
        "chain of order 2": chain(2, train),
        "Potts": ts.fit(ts.Potts, train, rng=0),
    }
    comparison = ts.compare(models, held, refit=False, rng=0)
    results, rows = {}, []
    for name, model in models.items():
        result = results[name] = ts.gof_test(model, held, refit=False, rng=0)
        own = [
            ts.gof_test(model, ts.sample(model, 500, rng=k), refit=False, n_resamples=99, rng=k)
            for k in range(N_SAMPLES)
        ]
        print(f"\n{name}\n{result}")
        print([(pattern(found), size_of(found)) for found in result.findings if found.states])
        rows.append(
            {
                "model": name,
                "own samples rejected": f"{sum(one.pvalue <= 0.05 for one in own)} of {N_SAMPLES}",
                "p on English": p_text(result),
            }
            | ranking(comparison, name)
            | sizes(result)
        )
    print_table(rows)

    network = ts.MaskedLM.from_pretrained(NETWORK)
    real = ts.gof_test(network, texts[:N_SENTENCES], rng=0)
    drawn = ts.gof_test(network, network.redraw(texts[:N_SENTENCES], rng=0), rng=0)
    print(f"\nDistilBERT\n{real}\n\nOn its own tokens, p is {p_text(drawn)}.")

    with figure("text") as canvas:
        *panels, tokens = canvas.subplots(1, 4)
        for axes, (name, result) in zip(panels, results.items(), strict=True):
            scores: dict[str, float] = {}
            for finding in result.findings:
                if finding.states and len(scores) < 8:
                    scores.setdefault(pattern(finding), finding.score)
            colours = [COLOURS[2 if score > 0 else 1] for score in scores.values()]
            axes.barh(list(scores), list(scores.values()), color=colours)
            axes.tick_params("y", labelfontfamily="monospace", labelsize=12)
            axes.set(title=name, xlabel="standard deviations", ylim=(7.6, -0.6))
        for label, result, colour in [("own tokens", drawn, 0), ("English", real, 2)]:
            chance, frequency, cases = result.calibration.T
            errors = np.sqrt(chance * (1 - chance) / cases)
            tokens.errorbar(chance, frequency, errors, fmt="o", color=COLOURS[colour], label=label)
        tokens.axline((0, 0), slope=1, color="black", linewidth=0.8)
        tokens.set(
            title="DistilBERT", xlabel="chance of its first choice", ylabel="how often right"
        )
        tokens.legend(frameon=False)


if __name__ == "__main__":
    main()
