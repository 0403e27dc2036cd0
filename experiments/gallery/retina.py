"""How many retinal cells can a pairwise model describe?

Each model is fitted to half of the recording and tested on the other half. The halves are
alternate repeats of the movie, or alternate segments of it.

python -m experiments.gallery.retina [--data PATH]
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import torchstein as ts
from experiments.gallery.common import (
    COLOURS,
    figure,
    options,
    p_text,
    print_table,
    sizes,
    standing,
)
from experiments.gallery.sources import data_file
from torchstein._support.progress import progress

SIZES, PICTURED, BY_SEGMENT = (10, 20, 40, 160), (10, 40, 160), (10, 40)
MOVIE_BINS, SEGMENT_BINS, N_DRAWS = 953, 16, 10_000
# Maximum-entropy models are fitted by likelihood, so that they match the data's moments.
CANDIDATES = {
    "independent": (ts.Independent, "pseudolikelihood"),
    "Ising": (ts.Ising, "likelihood"),
    "K-pairwise": (ts.KPairwise, "likelihood"),
    "RBM": (ts.RBM, "pcd"),
}


def halves(data: ts.Data) -> tuple[ts.Data, ts.Data]:
    return data.take(data.groups % 2 == 0), data.take(data.groups % 2 == 1)


def count_law(rows: ts.Data | torch.Tensor) -> pd.Series:
    """P(K), the share of bins in which K cells fire."""
    counts = ts.as_data(rows, states=(0, 1)).codes.sum(1)
    return pd.Series(counts).value_counts(normalize=True).sort_index()


def compared(data: ts.Data) -> tuple[dict[str, ts.Model], ts.Comparison]:
    """The fits to one half, and their losses on the other."""
    training, held = halves(data)
    models = {
        name: ts.fit(family, training, method=method, rng=0)
        for name, (family, method) in CANDIDATES.items()
    }
    return models, ts.compare(models, held, refit=False, rng=0)


def synchrony(laws: pd.DataFrame) -> dict[str, object]:
    """The chance of silence, and the distances of P(K) from the data's."""
    distances = laws.fillna(0).sub(laws["data"].fillna(0), axis=0).abs().sum() / 2
    silence = {f"Silence, {name}": laws[name][0] for name in ("data", "Ising")}
    return silence | {f"Distance, {name}": f"{distances[name]:.3f}" for name in CANDIDATES}


def draw(laws: dict[int, pd.DataFrame]) -> None:
    with figure("retina") as canvas:
        for axes, size in zip(canvas.subplots(1, 3), PICTURED, strict=True):
            axes.semilogy(laws[size]["data"], "o", color="black", markersize=3.5, label="data")
            for name, colour in zip(CANDIDATES, COLOURS, strict=False):
                axes.plot(laws[size][name], color=colour, label=name)
            axes.set(title=f"{size} cells", xlabel="cells that fire in a bin, K", ylabel="P(K)")
            axes.set(
                ylim=(2 / N_DRAWS, 1), xlim=(-0.3, 1.2 * laws[size]["data"].dropna().index[-1])
            )
            axes.locator_params("x", integer=True)
        canvas.axes[0].legend(frameon=False)


def with_context(cells: ts.Data) -> None:
    """Do the couplings survive a field for each moment of the movie, and the cells' history?"""
    moments = {"moment": pd.Categorical(np.arange(len(cells)) % MOVIE_BINS)}
    # Each cell gets the repeats in an order of its own, so only the movie is left to join them.
    generator, repeats = (
        torch.Generator().manual_seed(0),
        cells.codes.unflatten(0, (-1, MOVIE_BINS)),
    )
    order = torch.rand(len(repeats), 1, cells.n_sites, generator=generator).argsort(0)
    shuffled = replace(cells, codes=repeats.gather(0, order.expand_as(repeats)).flatten(0, 1))
    settings = {
        "nothing": (cells, 0),
        "the moment": (cells.annotate(covariates=moments), 0),
        "the moment and 2 lags": (cells.annotate(covariates=moments), 2),
        "the moment, in shuffled repeats": (shuffled.annotate(covariates=moments), 0),
    }
    rows, models = [], {}
    for name, (data, lags) in settings.items():
        fits = [ts.fit(ts.Ising, half, lags=lags) for half in halves(data)]
        first, second = (4 * fit.typical().weights.detach() for fit in fits)
        models[name] = fits[0]
        rows.append(
            {
                "Held fixed": name,
                "Mean coupling": float(first.mean() + second.mean()) / 2,
                "Root mean square": float((first * second).mean().relu().sqrt()),
                "Correlation of the halves": float(np.corrcoef(first, second)[0, 1]),
                "Pairs above 0.5 in both": int((first.minimum(second) > 0.5).sum()),
            }
        )
    print_table(rows)
    training, held = halves(cells.annotate(covariates=moments))
    models = {name: models[name] for name in ("nothing", "the moment", "the moment and 2 lags")}
    models["the same without couplings"] = ts.fit(ts.Independent, training, lags=2)
    print(ts.compare(models, held, refit=False, rng=0))


def main() -> None:
    path = data_file(options(__doc__).data, "retina/bint_fishmovie32_100.mat")
    recording = ts.read(path, site_axis=1)
    segments = torch.arange(len(recording)) % MOVIE_BINS // SEGMENT_BINS
    order = torch.randperm(recording.n_sites, generator=torch.Generator().manual_seed(0))
    losses, verdicts, laws = [], [], {}
    for size in progress(SIZES, "Populations"):
        cells = recording.select(order[:size].sort().values)
        (models, comparison), held = compared(cells), halves(cells)[1]
        comparisons = {"repeats": comparison}
        if size in BY_SEGMENT:
            comparisons["segments"] = compared(cells.annotate(groups=segments))[1]
        for unit, own in comparisons.items():
            row = {"Held out": unit, "Cells": size}
            losses.append(row | {name: standing(own, name) for name in CANDIDATES})
        result = ts.gof_test(models["Ising"], held, refit=False, n_resamples=199, rng=0)
        print(f"Ising, {size} cells:\n{result}\n")
        verdicts.append({"Cells": size, "p": p_text(result)} | sizes(result))
        draws = {name: ts.sample(model, N_DRAWS, rng=0) for name, model in models.items()}
        rows = {"data": held, **draws}
        laws[size] = pd.DataFrame({name: count_law(values) for name, values in rows.items()})
    print_table(sorted(losses, key=lambda row: row["Held out"]))
    print_table([{"Cells": size} | synchrony(laws[size]) for size in SIZES])
    print_table(verdicts)
    draw(laws)

    # Estimation error alone can reject a fit on new rows, so ask about the whole family too.
    training, _ = halves(recording.select(order[:10].sort().values))
    print(f"Ising, 10 cells:\n{ts.gof_test(ts.fit(ts.Ising, training), training, rng=0)}\n")
    with_context(recording.select(order[:20].sort().values))


if __name__ == "__main__":
    main()
