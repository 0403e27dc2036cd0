"""Are the pairs that an independent model of the Kunitz domain misses in contact?

python -m experiments.gallery.proteins [--data PATH]
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchstein as ts
from experiments.gallery.common import COLOURS, figure, options, p_text, print_table, sizes
from experiments.gallery.sources import data_file
from torchstein.results.sizes import size_of

#: Pairs count if they are this many columns apart, and touch if they are within these ångström.
SEPARATION, CONTACT = 5, 8.0
TOPS = (10, 26, 53)


def split(data: ts.Data, units: torch.Tensor) -> tuple[ts.Data, ts.Data]:
    """The sequences to fit, and those of a random quarter of the units."""
    shuffled = torch.randperm(int(units.max()) + 1, generator=torch.Generator().manual_seed(0))
    held = shuffled[units] % 4 == 0
    return data.take(~held), data.take(held)


def fit_all(training: ts.Data) -> dict[str, ts.Model]:
    return {
        "independent": ts.fit(ts.Independent, training),
        "Potts": ts.fit(ts.Potts, training),
        "Potts, weak ridge": ts.fit(ts.Potts, training, l2=1e-4),
    }


def distant_pairs(path: Path) -> pd.DataFrame:
    """The pairs that are far apart in the sequence, with their sites counted from 0."""
    first, second, _, distance = np.loadtxt(path).T
    pairs = pd.DataFrame({"i": first - 1, "j": second - 1}).astype(int).assign(distance=distance)
    return pairs[(pairs.i - pairs.j).abs() >= SEPARATION]


def coupling_scores(model: ts.Potts) -> np.ndarray:
    """The norms of the centred tables without the gap, less their average product."""
    tables = model.couplings.detach()[..., 1:, 1:]
    tables = tables - tables.mean(2, keepdim=True)
    norms = (tables - tables.mean(3, keepdim=True)).norm(dim=(2, 3)).numpy()
    return norms - np.outer(norms.mean(0), norms.mean(0)) / norms.mean()


def ranked(pairs: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    """The pairs from the highest score down, with the share of contacts so far."""
    # Pairs without a score would keep the order of the file, which puts contacts first.
    pairs = pairs.assign(score=scores[pairs.i, pairs.j]).query("score > 0")
    pairs = pairs.sort_values("score", ascending=False)
    pairs = pairs.set_axis(range(1, len(pairs) + 1))
    return pairs.assign(precision=(pairs.distance < CONTACT).expanding().mean())


def draw(
    pairs: pd.DataFrame, rankings: dict[str, pd.DataFrame], results: dict[str, ts.Result]
) -> None:
    with figure("proteins", (12, 4.1)) as canvas:
        contact_map, precision, calibration = canvas.subplots(1, 3)
        top = next(iter(rankings.values())).head(53)
        touching = top.distance < CONTACT
        for shown, style in [
            (pairs[pairs.distance < CONTACT], {"c": "#dddddd", "marker": "s", "label": "contact"}),
            (top[touching], {"c": "black", "s": 12, "label": "missed pair, in contact"}),
            (
                top[~touching],
                {"c": "#b2182b", "marker": "x", "s": 18, "label": "missed, not in contact"},
            ),
        ]:
            contact_map.scatter(shown.i + 1, shown.j + 1, **{"s": 20} | style)
        contact_map.set(
            title="The independent model's 53 worst pairs", xlabel="column", ylabel="column"
        )
        contact_map.set(xlim=(0, 54), ylim=(0, 54))
        for (name, ranking), colour in zip(rankings.items(), COLOURS, strict=False):
            precision.plot(ranking.precision.head(106), color=colour, label=name)
        precision.axhline((pairs.distance < CONTACT).mean(), c="black", ls=":", label="chance")
        precision.set(
            title="Contacts among the top pairs", xlabel="pairs", ylabel="share", ylim=(0, 1.02)
        )
        calibration.plot([0, 1], [0, 1], c="black", ls=":")
        for (name, result), colour in zip(results.items(), COLOURS, strict=False):
            calibration.plot(*result.calibration[:, :2].T, "o-", color=colour, label=name)
        calibration.set(
            title="Calibration on held-out sequences",
            xlabel="predicted chance of a residue",
            ylabel="its frequency",
        )
        for axes, place in zip(
            canvas.axes, ("lower right", "lower left", "upper left"), strict=True
        ):
            axes.legend(frameon=False, fontsize="small", loc=place)


def main() -> None:
    folder = options(__doc__).data
    pairs = distant_pairs(data_file(folder, "pf00014/PF00014_struct.dat"))
    alignment = ts.read(data_file(folder, "pf00014/PF00014_mgap6.fasta.gz"))
    training, held = split(alignment, alignment.groups)
    print(f"{alignment}\nFitting {len(training):,}, and testing on {len(held):,}.")
    models = fit_all(training)
    results = {name: ts.gof_test(model, held, refit=False, rng=0) for name, model in models.items()}
    comparison = ts.compare(models, held, refit=False)
    # The same with single sequences held out, so that relatives fall on both sides.
    seen, related = split(alignment, torch.arange(len(alignment)))
    leaky = ts.compare(fit_all(seen), related, refit=False)
    print_table(
        [
            {
                "Model": name,
                "Loss": f"{row.loss:.1f}",
                "Behind": f"{row.behind:.1f} ± {row.error:.1f}" if row.behind else None,
                "p": p_text(results[name]),
                "Loss after a random split": f"{leaky.table.loss[name]:.1f}",
            }
            | sizes(results[name])
            for name, row in comparison.table.iterrows()
        ]
    )
    scores = {f"errors of {name}": result.pair_scores for name, result in results.items()}
    scores["couplings of Potts"] = coupling_scores(models["Potts"])
    rankings = {name: ranked(pairs, values) for name, values in scores.items()}
    print(f"Of {len(pairs):,} distant pairs, {(pairs.distance < CONTACT).mean():.0%} are contacts.")
    print_table(
        [
            {"Pairs ranked by": name} | {f"Top {k}": f"{ranking.precision[k]:.0%}" for k in TOPS}
            for name, ranking in rankings.items()
        ]
    )
    distances = pairs.set_index(["i", "j"]).distance
    print("The independent model's findings on distant pairs")
    print_table(
        [
            {
                "Columns": ", ".join(found.names),
                "Residues": ", ".join(found.states),
                "sd": found.score,
                "Size": size_of(found),
                "Distance, Å": distances[found.sites],
            }
            for found in results["independent"].findings
            if found.kind == "pair" and found.sites in distances.index
        ]
    )
    for name, result in results.items():
        print(f"{name}:\n{result}\n")
    draw(pairs, rankings, results)


if __name__ == "__main__":
    main()
