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
from experiments.gallery.common import COLOURS, figure, options, p_text, print_table
from experiments.gallery.sources import data_file
from torchstein._support.progress import progress

SIZES, PICTURED = (10, 20, 40, 80, 160), (10, 40, 160)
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


def criticise(data: ts.Data) -> tuple[dict[str, ts.Model], pd.DataFrame]:
    """The fits to one half, and their verdicts and losses on the other."""
    training, held = halves(data)
    models, rows = {}, {}
    for name, (family, method) in CANDIDATES.items():
        model = models[name] = ts.fit(family, training, method=method, rng=0)
        result = ts.gof_test(model, held, refit=False, rng=0)
        rows[name] = {"result": result, "gap": result.gap, "verdict": f"p {p_text(result)}"}
    losses = ts.compare(models, held, refit=False, rng=0).table
    return models, pd.DataFrame.from_dict(rows, orient="index").join(losses)


def cell_text(row: pd.Series) -> str:
    loss = f"+{row.behind:.3f} ± {row.error:.2g}" if row.behind else f"**{row.loss:.3f}**"
    return f"{loss} ({row.verdict})"


def synchrony_row(laws: pd.DataFrame, ising: ts.Result) -> dict[str, object]:
    """The chance of silence, the distances of P(K) from the data's, and what the test says."""
    distances = laws.fillna(0).sub(laws["data"].fillna(0), axis=0).abs().sum() / 2
    counts = [abs(found.score) for found in ising.findings if found.kind == "population"]
    return {
        "Cells": len(ising.names),
        "Silence, data": laws["data"][0],
        "Silence, Ising": laws["Ising"][0],
        **{f"Distance, {name}": f"{distances[name]:.3f}" for name in CANDIDATES},
        "Ising's first finding": ising.findings[0].kind if ising.findings else None,
        "On the count, sd": max(counts, default=None),
    }


def draw(laws: dict[int, pd.DataFrame], tables: dict[str, pd.DataFrame]) -> None:
    with figure("retina", (11, 6.6)) as canvas:
        above, below = canvas.subplots(2, 3)
        for axes, size in zip(above, PICTURED, strict=True):
            axes.semilogy(laws[size]["data"], "o", color="black", markersize=3.5, label="data")
            for name, colour in zip(CANDIDATES, COLOURS, strict=False):
                axes.plot(laws[size][name], color=colour, label=name)
            axes.set(title=f"{size} cells", xlabel="cells that fire in a bin, K", ylabel="P(K)")
            axes.set(
                ylim=(2 / N_DRAWS, 1), xlim=(-0.3, 1.2 * laws[size]["data"].dropna().index[-1])
            )
            axes.locator_params("x", integer=True)
        above[0].legend(frameon=False)
        for name, colour in zip(CANDIDATES, COLOURS, strict=False):
            below[0].plot(tables["repeat"].gap.xs(name, level=1), "o-", color=colour)
            for axes, table in zip(below[1:], tables.values(), strict=True):
                own = table.xs(name, level=1)
                behind, error = own.behind / own.index, 2 * own.error / own.index
                axes.errorbar(own.index, behind, error, fmt="o-", color=colour, capsize=2)
        below[0].set(title="Misfit on new repeats", ylabel="gap (a lower bound)")
        for axes, unit in zip(below[1:], tables, strict=True):
            axes.set(title=f"Loss on new {unit}s", ylabel="excess, in nats a cell")
        below[2].sharey(below[1])
        for axes in below:
            axes.set(xscale="log", xlabel="cells")
            axes.set_xticks(SIZES, map(str, SIZES))
            axes.minorticks_off()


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
    by_repeat, by_segment, laws = {}, {}, {}
    for size in progress(SIZES, "Populations"):
        cells = recording.select(order[:size].sort().values)
        models, by_repeat[size] = criticise(cells)
        _, by_segment[size] = criticise(cells.annotate(groups=segments))
        draws = {name: ts.sample(model, N_DRAWS, rng=0) for name, model in models.items()}
        rows = {"data": halves(cells)[1], **draws}
        laws[size] = pd.DataFrame({name: count_law(values) for name, values in rows.items()})
    tables = {"repeat": pd.concat(by_repeat), "segment": pd.concat(by_segment)}
    for unit, table in tables.items():
        print(f"By {unit}: the best loss or the excess over it (p)")
        cells = table.apply(cell_text, axis=1).unstack()[list(CANDIDATES)]
        print_table(cells.rename_axis("Cells").reset_index())
    print("Synchrony on new repeats")
    print_table([synchrony_row(laws[size], by_repeat[size].result["Ising"]) for size in SIZES])
    for unit, table in tables.items():
        print(f"Ising, 40 cells, by {unit}:\n{table.result[40, 'Ising']}\n")

    # Estimation error alone can reject a fit on new rows, so ask about the whole family too.
    training, _ = halves(recording.select(order[:10].sort().values))
    print(f"Ising, 10 cells:\n{ts.gof_test(ts.fit(ts.Ising, training), training, rng=0)}\n")
    training, _ = halves(recording.select(order[:40].sort().values))
    silence = count_law(ts.sample(ts.fit(ts.Ising, training), 2000, rng=0))[0]
    print(f"Fitted to 40 cells by pseudolikelihood, Ising gives silence the chance {silence:.2f}.")
    draw(laws, tables)
    with_context(recording.select(order[:20].sort().values))


if __name__ == "__main__":
    main()
