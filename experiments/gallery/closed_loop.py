"""Test a model, add the terms that it lacks, and refit: does it do better on fresh rows?

python -m experiments.gallery.closed_loop [--data PATH]
"""

import numpy as np

import torchstein as ts
from experiments.gallery.common import (
    COLOURS,
    figure,
    options,
    p_text,
    print_table,
    ranking,
    sizes,
)
from experiments.gallery.sources import data_file


def main() -> None:
    folder = options(__doc__).data
    train, *others = (
        ts.read(data_file(folder, f"nltcs/nltcs.{part}.data"))
        for part in ("train", "valid", "test")
    )
    fresh = np.concatenate(others)
    ising = ts.fit(ts.Ising, train)
    refined = ts.refine(ising, train, rng=0)
    print(refined.terms.head(10), refined.terms.sites.map(len).value_counts(), sep="\n")
    shuffle = np.random.default_rng(0).permutation
    guessed = {tuple(sorted(shuffle(train.n_sites)[: len(term)])) for term in refined.terms.sites}
    models = {
        "Ising": ising,
        "refined": refined,
        "random terms": ts.fit(ts.Tilted(ts.fit(ts.Ising, train), sorted(guessed)), train),
        "K-pairwise": ts.fit(ts.KPairwise, train),
    }
    comparison = ts.compare(models, fresh, loss="likelihood", rng=0)
    results = {name: ts.gof_test(m, fresh, refit=False, rng=0) for name, m in models.items()}
    print(results["Ising"], results["refined"], sep="\n\n")
    print_table(
        [
            {"model": name, "p": p_text(result)} | ranking(comparison, name) | sizes(result)
            for name, result in results.items()
        ]
    )

    with figure("closed_loop") as canvas:
        losses, counts = canvas.subplots(1, 2)
        shown = comparison.table.loc[list(models)]
        losses.barh(shown.index, shown.behind, xerr=1.96 * shown.error, color=COLOURS[0])
        losses.annotate(" best", (0, comparison.best), va="center")
        losses.invert_yaxis()
        losses.set(title="Loss on fresh rows", xlabel="nats behind the best, with 95% limits")
        shares = np.bincount(fresh.sum(1).astype(int)) / len(fresh)
        counts.bar(range(len(shares)), shares, color="#dddddd", label="fresh rows")
        for name, colour in [("Ising", COLOURS[2]), ("refined", COLOURS[1])]:
            totals = ts.exact.states(models[name]).sum(1)
            law = np.bincount(totals, ts.exact.probabilities(models[name]))
            counts.plot(law, "o-", color=colour, markersize=4, label=name)
        counts.set(title="Number of disabilities", xlabel="indicators that are 1", ylabel="share")
        counts.set_xticks(range(0, len(shares), 2))
        counts.legend(frameon=False)


if __name__ == "__main__":
    main()
