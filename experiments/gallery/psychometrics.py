"""Do network models fit test items and symptoms, and does the likelihood ratio agree?

python -m experiments.gallery.psychometrics
"""

from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import special, stats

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

BINARY = {
    "independent": (ts.Independent, {}),
    "sparse Ising": (ts.Ising, {"l1": "ebic"}),
    "full Ising": (ts.Ising, {}),
    "K-pairwise": (ts.KPairwise, {}),
}
GRADED = {
    "independent": (ts.Independent, {}),
    "ordinal": (ts.Ordinal, {}),
    "Potts": (ts.Potts, {}),
    "Potts, l2=0.05": (ts.Potts, {"l2": 0.05}),
}
N_TABLES, N_SEEDS = 50, 5
#: The columns of wenchuan: all, and the three clusters of symptoms in DSM-IV.
SCALES = {
    "all": slice(17),
    "intrusion": slice(5),
    "avoidance": slice(5, 12),
    "arousal": slice(12, 17),
}


def survey(title: str, data: ts.Data, candidates: dict) -> None:
    """Print the verdict on each candidate's family, and the candidates' ranking."""
    models = {name: ts.fit(kind, data, rng=0, **how) for name, (kind, how) in candidates.items()}
    comparison = ts.compare(models, data, rng=0)
    results = {}
    for name, model in models.items():
        kind, how = candidates[name]
        if "l2" in how:
            continue  # A ridge changes the fit, but not the family.
        if "l1" in how:
            model = ts.fit(kind, data, graph=model.couplings != 0)
        results[name] = ts.gof_test(model, data, rng=0)
        print(f"\n{title}: {model}\n{results[name]}")
    print_table(
        [
            {"data": title, "model": name}
            | ({"p": p_text(results[name])} if name in results else {})
            | ranking(comparison, name)
            | (sizes(results[name]) if name in results else {})
            for name in models
        ]
    )


def graded_trait(wenchuan: ts.Data) -> None:
    """Print whether one graded trait fits each scale, and how it predicts beside a network."""
    table = []
    for name, columns in SCALES.items():
        data = wenchuan.select(columns)
        result = ts.gof_test(ts.fit(ts.LatentTrait, data), data, rng=0)
        print(f"\nwenchuan, {name}\n{result}")
        comparison = ts.compare({"trait": ts.LatentTrait, "ordinal": ts.Ordinal}, data, rng=0)
        behind = {kind: ranking(comparison, kind)["behind"] for kind in ("trait", "ordinal")}
        row = {"scale": name, "items": data.n_sites, "p": p_text(result)}
        table.append(row | behind | {"cost": sizes(result).get("cost")})
    print_table(table)


def adhd_groups(adhd: ts.Data) -> None:
    """Print whether the diagnosed children differ from the others, and if their networks do."""
    print(ts.difference_test(adhd, by="group", rng=0))
    tests = (
        ts.difference_test(adhd, by="group", family=ts.Ising, rng=seed) for seed in range(N_SEEDS)
    )
    print("Equal networks, by seed:", sorted(result.pvalue for result in tests))


def both_tests(family: type[ts.Model], data: ts.Data) -> dict[str, float]:
    """The family test, and G² of the maximum-likelihood fit against the saturated table."""
    model = ts.fit(family, data, method="exact")
    expected = len(data) * ts.exact.probabilities(model).numpy()
    cells = np.ravel_multi_index(data.codes.T.numpy(), model.cardinalities)
    g_squared = 2 * special.rel_entr(np.bincount(cells, minlength=len(expected)), expected).sum()
    freedom = len(expected) - 1 - sum(value.numel() for value in model.parameters())
    return {
        "G²": g_squared,
        "df": freedom,
        "likelihood ratio's p": stats.chi2.sf(g_squared, freedom),
        "gof_test's p": ts.gof_test(model, data, n_resamples=199, rng=0).pvalue,
    }


def draw_counts(axes: Axes, data: ts.Data, state: int, families: list[type[ts.Model]]) -> None:
    """How many of a row's sites have this state, in the data and in maximum-likelihood fits."""

    def shares(rows: ArrayLike) -> np.ndarray:
        counts = (np.asarray(rows) == state).sum(1)
        return np.bincount(counts, minlength=data.n_sites + 1) / len(counts)

    axes.bar(range(data.n_sites + 1), shares(data), color="#dddddd", label="data")
    for family, colour in zip(families, COLOURS[1:], strict=False):
        model = ts.fit(family, data, method="likelihood", rng=0)
        drawn = ts.sample(model, 10_000, rng=0)
        axes.plot(shares(drawn), "o-", color=colour, markersize=3, label=family.__name__)
    axes.set(ylabel="share of rows", xticks=range(0, data.n_sites + 1, 3))
    axes.legend(frameon=False)


def main() -> None:
    folder = options(__doc__).data
    lsat = ts.read(data_file(folder, "lsat6/lsat6.csv"))
    adhd = ts.read(data_file(folder, "adhd/adhd.csv"), exclude="group")
    wenchuan = ts.read(data_file(folder, "wenchuan/wenchuan.csv"))
    survey("lsat6", lsat, BINARY)
    survey("adhd", adhd, BINARY)
    survey("wenchuan", wenchuan, GRADED)
    graded_trait(wenchuan)
    adhd_groups(ts.read(data_file(folder, "adhd/adhd.csv")))

    print_table([{"lsat6": f.__name__} | both_tests(f, lsat) for f in (ts.Independent, ts.Ising)])
    # 355 children cannot fill a table of 18 symptoms, but they can fill one of four.
    fours = np.random.default_rng(0).permutation(list(combinations(adhd.names, 4)))[:N_TABLES]
    tables = pd.DataFrame([both_tests(ts.Ising, adhd.select(four)) for four in fours])
    ratio, ours = tables["likelihood ratio's p"], tables["gof_test's p"]
    print(pd.crosstab(ratio <= 0.05, ours <= 0.05))
    print(f"The rank correlation of the p-values is {ratio.corr(ours, 'spearman'):.2f}.")

    with figure("psychometrics") as canvas:
        agreement, symptoms, answers = canvas.subplots(1, 3)
        agreement.loglog(ratio, ours, ".", color=COLOURS[1])
        for line in (agreement.axhline, agreement.axvline):
            line(0.05, color=COLOURS[0], linewidth=0.8)
        agreement.set(title="adhd: Ising on four symptoms", xlabel=ratio.name, ylabel=ours.name)
        draw_counts(symptoms, adhd, 1, [ts.Ising, ts.KPairwise])
        symptoms.set(title="adhd", xlabel="symptoms of a child")
        draw_counts(answers, wenchuan, 3, [ts.Ordinal, ts.Potts])
        answers.set(title="wenchuan", xlabel="items that a person answers with 3")


if __name__ == "__main__":
    main()
